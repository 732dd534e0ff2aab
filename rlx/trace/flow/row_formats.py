"""How the items of a growing list are kept in arrays.

All the items have one structure, such as a pair of a float and a vector. Each leaf of that
structure gets a *stack*: an array with one row for each item. A leaf is a number, an array, or a
*label*, which is a string or a member of an enum.

A leaf may have several *variants*: `0` in one row and `0.5` in the next, or different labels. A
further stack, of small integer *codes*, then says which variant each row has.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir.types import FLOAT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.storage import Storage, entangle, with_hubs
from rlx.trace.arrays.tracer import PYTHON_TYPES, Kind, Tracer, new_array
from rlx.trace.arrays.views import Start, Strides
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import current, now
from rlx.trace.flow.signatures import (
    PYTHON_INT,
    ArraySignature,
    EqualSignature,
    ScalarSignature,
    Signature,
    signature_of,
)
from rlx.trace.host.results import TreeTemplate

_CODE = np.dtype(np.int8)
#: How many variants one leaf may have.
_MOST_VARIANTS = 64
_Stack = TypeVar("_Stack")


class RowFormat:
    """The structure of one list's items. It learns their variants as items are written."""

    def __init__(self, item: Any, *, strict: bool) -> None:
        """A `strict` format allows no variants, and so needs no codes."""
        self.item, self.strict, self.born = containers.map_tree(typical, item), strict, now()
        self._nodes = list(map(signature_of, containers.nodes(self.item)))
        #: For each leaf, the signatures that it has had so far.
        self._variants = [[signature_of(x)] for x in _stored_leaves(self.item)]
        self.leaf_types = list(map(_type_of, _stored_leaves(self.item)))
        #: The leaves that are arrays.
        self.arrays = [i for i, (x,) in enumerate(self._variants) if isinstance(x, ArraySignature)]
        #: The leaves that have a stack of codes. Those stacks follow the leaves' own.
        self._coded = [i for i in range(len(self._variants)) if i not in self.arrays and not strict]
        #: Each array's memory order in NumPy, or None once two rows have differed in it.
        self._strides = list(map(_strides, _stored_leaves(self.item)))
        #: The storages of the arrays that have been written, and whether one may have come twice.
        self._sources: set[Storage] = set()
        self.repeats = False
        #: Whether the stacks must keep their size, rather than be enlarged for a later loop.
        self.is_sized = strict
        # The rows may be ragged, if all have a length that no branch or loop has computed.
        lengths = (axes.length(dim) for x in self.leaf_types for dim in x.shape)
        scopes = {x.scope for x in lengths if isinstance(x, ir.Value)}
        if not scopes <= {current().scope} or not self._fits(item):
            raise _mismatch()
        dtypes = (x.dtype for x in self.leaf_types)
        self.room = Room("the length of this list", self.row_bytes, *dtypes, len(self.arrays))

    @property
    def row_bytes(self) -> int:
        return sum(x._replace(shape=axes.padded(x.shape)).nbytes for x in self.leaf_types)

    def empty_stacks(self, rows: int) -> list[Tracer]:
        shapes = [(x.dtype, (rows, *x.shape)) for x in self.leaf_types]
        stacks = [new_array(ir.unspecified(ir.Type(x, axes.padded(y))), y) for x, y in shapes]
        return stacks + [operations.full((rows,), 0, _CODE) for _ in self._coded]

    def write(self, stacks: Sequence[Tracer], row: Start, item: Any) -> None:
        """Copy `item` into a row that nothing has been read from."""
        trace = current()
        # The row is a copy, so it cannot stand for a container that other paths can still reach.
        older = (
            trace.birth(x) <= trace.conditional.start
            for x in containers.nodes(item)
            if containers.is_mutable(x)
        )
        if not self._fits(item) or any(older):
            raise _mismatch()
        leaves = list(map(without_none, _stored_leaves(freeze(item))))
        self._learn_variants(leaves)
        for i, codes in self._codes(stacks).items():
            _set_row(codes, row, _code(leaves[i], self._variants[i]))
        for stack, x in zip(stacks, leaves):
            if is_numeric(x):
                _set_row(stack, row, _converted(x, stack.dtype))
            for array in options_of(x):
                if isinstance(array, Tracer) and array.kind is Kind.ARRAY:
                    self._note_source(array.storage, stack.storage)
                    # Python's list holds the array itself, and would see a later write to it.
                    entangle(stack.storage, array.storage)

    def read(self, stacks: Sequence[Tracer], row: Start) -> Any:
        """The item in a row. Its arrays are views of the stacks."""
        codes = self._codes(stacks)

        def variant(leaf: int, signature: Signature) -> Any:
            if not isinstance(signature, ArraySignature | ScalarSignature):
                return _label(signature)
            view = _row(stacks[leaf], row)
            if isinstance(signature, ArraySignature):
                # A storage that is its own twin refuses writes, which might reach two rows.
                if self.repeats and view.storage not in view.storage.twins:
                    view.storage.twins.append(view.storage)
                return Tracer(view.storage, view.map._replace(strides=self._strides[leaf]))
            # A number at a known row stays a view, so that `np.array` of many is one slice. Any
            # other is copied out now, so that later writes to the stack can be done in place.
            if signature.dtype != view.dtype or not isinstance(row, int):
                view = new_array(ir.astype(view.value, signature.dtype))
            return Tracer(view.storage, view.map, signature.kind)

        def leaf(position: int, signatures: list[Signature]) -> Any:
            options = {x: variant(position, x) for x in signatures}
            selector: ir.Value = current().label(signatures[0])
            for code, signature in enumerate(signatures[1:], 1):
                taken = ir.ops.equal(_row(codes[position], row).value, code)
                selector = ir.select(taken, current().label(signature), selector)
            return either(selector, options)

        return self._item_of([leaf(*pair) for pair in enumerate(self._variants)])

    def read_on_host(self, stacks: Sequence[Any], head: int, count: int) -> list[Any]:
        """The real items in `count` rows from `head` on, once the program has run."""
        columns = [
            np.asarray(x) if isinstance(variants[0], ScalarSignature) else x
            for x, variants in zip(stacks, self._variants)
        ]
        codes = {i: np.asarray(x) for i, x in self._codes(stacks).items()}

        if (
            not codes
            and self._nodes == [first := self._nodes[0]]
            and type(first) is ScalarSignature
        ):
            numbers = columns[0].take(np.arange(head, head + count), mode="wrap")
            return numbers.tolist() if first.kind is Kind.PYTHON else list(numbers)

        def leaf(row: int, i: int) -> Any:
            row = (head + row) % len(columns[i])
            signature = self._variants[i][codes[i][row] if i in codes else 0]
            if isinstance(signature, ArraySignature):
                return columns[i][row, ...]
            if not isinstance(signature, ScalarSignature):
                return _label(signature)
            x = columns[i][row]
            return PYTHON_TYPES[signature.dtype](x) if signature.kind is Kind.PYTHON else x

        items = [self._item_of([leaf(row, i) for i in range(len(columns))]) for row in range(count)]
        has_text = any(isinstance(x, containers.Text) for x in containers.nodes(self.item))
        return TreeTemplate(items)() if has_text else items

    def int_codes(self, stacks: Sequence[Tracer]) -> list[tuple[Tracer, int]]:
        """If every float64 leaf may hold Python ints: its stack of codes, and the ints' code."""
        floats = [i for i, x in enumerate(self.leaf_types) if x.dtype == FLOAT64]
        if not all(PYTHON_INT in self._variants[i] for i in floats):
            return []
        return [(self._codes(stacks)[i], self._variants[i].index(PYTHON_INT)) for i in floats]

    def _fits(self, item: Any) -> bool:
        found = [options_of(node) for node in containers.nodes(item)]
        if len(found) != len(self._nodes) or not all(map(self._node_fits, self._nodes, found)):
            return False
        leaves = _stored_leaves(item)
        shapes = (
            (x.dims, self.leaf_types[i].shape) for i in self.arrays for x in options_of(leaves[i])
        )
        return all(dims == usual for dims, usual in shapes)

    def _node_fits(self, usual: Signature, options: list[Any]) -> bool:
        if not self.strict and _is_label(usual):
            return all(_is_label(signature_of(x)) for x in options)
        if self.strict or not isinstance(usual, ScalarSignature):
            return all(signature_of(x) == usual for x in options)
        allowed = [ScalarSignature(kind, usual.dtype) for kind in (Kind.PYTHON, Kind.SCALAR)]
        allowed += [PYTHON_INT] * (usual.dtype == FLOAT64)
        present = [x for x in options if x is not None]  # `without_none` checks the rest.
        return bool(present) and all(signature_of(x) in allowed for x in present)

    def _item_of(self, leaves: list[Any]) -> Any:
        rest = iter(leaves)
        return containers.map_tree(lambda x: next(rest) if _is_stored(x) else x, self.item)

    def _codes(self, stacks: Sequence[_Stack]) -> dict[int, _Stack]:
        """The stack of codes of each leaf that has more than one variant."""
        pairs = zip(self._coded, stacks[len(self.leaf_types) :])
        return {i: stack for i, stack in pairs if len(self._variants[i]) > 1}

    def _learn_variants(self, leaves: list[Any]) -> None:
        before = self._strides, self._variants
        pairs = zip(self._strides, map(_strides, leaves))
        self._strides = [old if old == new else None for old, new in pairs]
        self._variants = [
            list(dict.fromkeys([*known, *map(signature_of, options_of(x))]))
            for known, x in zip(self._variants, leaves)
        ]
        if any(len(found) > _MOST_VARIANTS for found in self._variants):
            raise _mismatch()
        if (self._strides, self._variants) != before:
            current().revised_formats.append(self.born)

    def _note_source(self, storage: Storage, stack: Storage) -> None:
        """An array may be in two rows if it was written before, or is older than the loop."""
        trace, sources = current(), {y for x in with_hubs(storage) for y in (x, *x.twins)}
        start = max((region.start for region in trace.regions if region.is_loop), default=0)
        is_older = any(x.born < start for x in with_hubs(storage))
        again = is_older or stack in sources or sources & self._sources
        self._sources.update(with_hubs(storage))
        if again and not self.repeats:
            self.repeats = True
            trace.revised_formats.append(self.born)


def typical(*items: Any) -> Any:
    """Of the things that `items` may be, the one whose stack can best hold the others."""

    def width(x: Any) -> tuple[bool, ...]:
        signature = signature_of(x)
        return x is not None, isinstance(signature, ScalarSignature) and signature.dtype == FLOAT64

    return max((option for x in items for option in options_of(x)), key=width)


def is_numeric(x: Any) -> bool:
    return isinstance(signature_of(typical(x)), ArraySignature | ScalarSignature)


def is_flat(item: Any) -> bool:
    """Whether `item` is a number or an array, or a tuple or a list of those."""
    return all(map(is_numeric, item if isinstance(item, tuple | list) else [item]))


def without_none(x: Any) -> Any:
    """`x`, with a run-time check that it is not None.

    `if x is not None:` does not narrow an `Either`, so None is still among its options there.
    """
    if not isinstance(x, Either):
        return x
    what = "A list of numbers has None in it on this path."
    refuse_unless(x.holds(lambda option: option is not None), what, "Use NaN in place of None.")
    return x.only(lambda option: option is not None)


def freeze(item: Any) -> Any:
    """Refuse later changes to the containers in `item`, which a copy of it would not follow."""
    current().doubles |= {id(x): (x,) for x in containers.nodes(item) if containers.is_mutable(x)}
    return item


def read_only(copy: Any) -> Any:
    """`freeze`, which also refuses writes to the arrays in `copy`."""
    for x in (option for part in containers.nodes(copy) for option in options_of(part)):
        if isinstance(x, Tracer) and x.kind is Kind.ARRAY:
            x.writeable = None
    return freeze(copy)


def _strides(x: Any) -> Strides:
    found = {option.map.strides if isinstance(option, Tracer) else () for option in options_of(x)}
    return found.pop() if len(found) == 1 else None


def _label(signature: Signature) -> Any:
    """The one object that has this signature, or None if there are many."""
    if isinstance(signature, ByIdentity):
        return signature.thing
    return signature.value if isinstance(signature, EqualSignature) else None


def _is_label(signature: Signature) -> bool:
    return isinstance(_label(signature), str | enum.Enum)


def _is_stored(x: Any) -> bool:
    """Whether a leaf has a stack. Any other, such as a function, is the same in every item."""
    return is_numeric(x) or _is_label(signature_of(typical(x)))


def _stored_leaves(item: Any) -> list[Any]:
    return list(filter(_is_stored, containers.leaves(item)))


def _type_of(leaf: Any) -> ir.Type:
    if isinstance(signature := signature_of(leaf), ArraySignature):
        return ir.Type(leaf.dtype, leaf.dims)
    return ir.Type(signature.dtype if isinstance(signature, ScalarSignature) else _CODE)


def _code(x: Any, variants: list[Signature]) -> ir.Value:
    def code(option: Any) -> ir.Value:
        return ir.constant(variants.index(signature_of(option)), _CODE)

    return x.select(code) if isinstance(x, Either) else code(x)


def _converted(x: Any, dtype: np.dtype) -> ir.Value:
    """A leaf in its stack's dtype. A Python int among floats has to survive the round trip."""
    value = operations.asarray(x, dtype).value
    if dtype == FLOAT64 and PYTHON_INT in map(signature_of, options_of(x)):
        whole = (
            x.holds(lambda y: signature_of(y) == PYTHON_INT) if isinstance(x, Either) else ir.TRUE
        )
        what = "A list whose length depends on the data gets floats, and an int past 2**53."
        refuse_unless(~whole | (ir.ops.absolute(value) < 2.0**53), what, "Make it a float.")
    return value


def _mismatch() -> TraceError:
    return TraceError(
        "The items of a list whose length or order depends on the data differ in type or in shape.",
        hint="Allocate an array at its full size, fill it in, and slice it at the end.",
    )


def _row(stack: Tracer, i: Start) -> Tracer:
    """`stack[i, ...]`, with no bounds check."""
    rank = stack.ndim - 1
    steps = ([int(axis == source - 1) for axis in range(rank)] for source in range(rank + 1))
    return Tracer(stack.storage, stack.map.mapped([i, *[0] * rank], steps, stack.dims[1:]))


def _set_row(stack: Tracer, i: Start, value: ir.Value) -> None:
    # Bypass `Storage.write`, which would make the arrays that were appended before unreadable.
    stack.storage.replace(_row(stack, i).map.write(stack.storage.read(), value))
