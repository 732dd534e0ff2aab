"""Lists that a loop or a branch appends to. Their last item, a `Rows`, stands for all it added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir, passes
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.ir.types import FLOAT64
from rlx.trace import arrays, control, indexing, trees
from rlx.trace import dims as axes
from rlx.trace.checks import check, refuse_unless
from rlx.trace.either import Either, either, options_of
from rlx.trace.joins import Signature, signature_of
from rlx.trace.places import will_change
from rlx.trace.state import current, now
from rlx.trace.storage import Storage, entangle, with_hubs
from rlx.trace.tracer import PYTHON_TYPES, Kind, Tracer, new_array, number
from rlx.trace.trees import Rows, is_open
from rlx.trace.views import Start, Strides

_CODE = np.dtype(np.int8)


class Uneven(TraceError):
    """The trips of a loop do not all append as many items."""


class _Model:
    """What each row is like: a number, an array, or a tree of those.

    Unless it is `strict`, rows may differ in the kind of a number, as `0`, `0.5` and a float64 do.
    The stacks of the leaves are then followed by one for each number, which tells its variant.
    """

    def __init__(self, item: Any, *, strict: bool) -> None:
        self.item, self.strict, self.born = trees.map_tree(typical, item), strict, now()
        self.outline = list(map(signature_of, trees.nodes(self.item)))
        #: For each leaf, the signatures that it has had.
        self.variants = [[signature_of(x)] for x in _numbers(self.item)]
        self.types = [
            ir.Type(*s[1:]) if s[0] == "array" else ir.Type(s[2]) for (s,) in self.variants
        ]
        self.coded = [i for i, (s,) in enumerate(self.variants) if s[0] == "scalar" and not strict]
        #: Where NumPy would have put each array's elements, if that is the same in every row.
        self.strides = list(map(_strides, _numbers(self.item)))
        #: The storages of the arrays appended, and whether two rows may be one array.
        self.sources: set[Storage] = set()
        self.repeats = False
        if any(axes.is_ragged(x.shape) for x in self.types) or not self.fits(item):
            raise _mismatch()

    def fits(self, item: Any) -> bool:
        found = [options_of(node) for node in trees.nodes(item)]
        return len(found) == len(self.outline) and all(map(self._holds, self.outline, found))

    def _holds(self, usual: Signature, options: list[Any]) -> bool:
        if self.strict or usual[0] != "scalar":
            return all(signature_of(x) == usual for x in options)
        allowed = [("scalar", kind, usual[2]) for kind in (Kind.PYTHON, Kind.SCALAR)]
        allowed += [signature_of(0)] * (usual[2] == FLOAT64)
        # A None that a test has ruled out is still among the options.
        present = [x for x in options if x is not None]
        return bool(present) and all(signature_of(x) in allowed for x in present)

    def made_of(self, leaves: list[Any]) -> Any:
        rest = iter(leaves)
        return trees.map_tree(lambda x: next(rest) if _is_number(x) else x, self.item)

    def __call__(self, count: Any, *stacks: Any) -> list[Any]:
        """The items, on the host."""
        columns = [
            np.asarray(x) if s[0] == "scalar" else x for x, (s, *_) in zip(stacks, self.variants)
        ]
        codes = {i: np.asarray(x) for i, x in self.codes(stacks).items()}

        def leaf(row: int, i: int) -> Any:
            tag, kind, dtype = self.variants[i][codes[i][row] if i in codes else 0]
            if tag == "array":
                return columns[i][row, ...]
            return PYTHON_TYPES[dtype](columns[i][row]) if kind is Kind.PYTHON else columns[i][row]

        return [self.made_of([leaf(row, i) for i in range(len(columns))]) for row in range(count)]

    def codes(self, stacks: Sequence[Any]) -> dict[int, Any]:
        """The stacks that tell variants apart, for the leaves that have several."""
        pairs = zip(self.coded, stacks[len(self.types) :])
        return {i: stack for i, stack in pairs if len(self.variants[i]) > 1}

    def include(self, numbers: list[Any]) -> None:
        """Allow for a row of these. A loop that has read rows before must then be traced again."""
        before = self.strides, self.variants
        pairs = zip(self.strides, map(_strides, numbers))
        self.strides = [old if old == new else None for old, new in pairs]
        self.variants = [
            list(dict.fromkeys([*known, *map(signature_of, options_of(x))]))
            for known, x in zip(self.variants, numbers)
        ]
        if (self.strides, self.variants) != before:
            current().revised.append(self.born)

    def note_source(self, storage: Storage) -> None:
        trace, sources = current(), {*with_hubs(storage), *storage.twins}
        start = max((region.start for region in trace.regions if region.is_loop), default=0)
        again = sources & self.sources or any(x.born < start for x in with_hubs(storage))
        self.sources.update(with_hubs(storage))
        if again and not self.repeats:
            self.repeats = True
            trace.revised.append(self.born)


def typical(*items: Any) -> Any:
    """Of the things that `items` may be, the one whose stack can best hold the others."""

    def width(x: Any) -> tuple[bool, ...]:
        tag, *details = signature_of(x)
        return x is not None, tag == "scalar" and details[1] == FLOAT64

    return max((option for x in items for option in options_of(x)), key=width)


def _strides(x: Any) -> Strides:
    found = {option.map.strides if isinstance(option, Tracer) else () for option in options_of(x)}
    return found.pop() if len(found) == 1 else None


def _is_number(x: Any) -> bool:
    return signature_of(typical(x))[0] in ("array", "scalar")


def _numbers(item: Any) -> list[Any]:
    return list(filter(_is_number, trees.leaves(item)))


def _code(x: Any, variants: list[Signature]) -> ir.Value:
    def code(option: Any) -> ir.Value:
        return ir.constant(variants.index(signature_of(option)), _CODE)

    return x.select(code) if isinstance(x, Either) else code(x)


def _present(x: Any) -> Any:
    if not isinstance(x, Either):
        return x
    what = "A list whose length depends on the data gets both None and numbers."
    refuse_unless(x.holds(lambda option: option is not None), what, "Use NaN in place of None.")
    return x.only(lambda option: option is not None)


def _stored(x: Any, dtype: np.dtype) -> ir.Value:
    value = arrays.asarray(x, dtype).value
    if dtype == FLOAT64 and signature_of(0) in map(signature_of, options_of(x)):
        whole = (
            x.holds(lambda y: signature_of(y) == signature_of(0))
            if isinstance(x, Either)
            else ir.TRUE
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
    rank = stack.ndim - 1
    steps = ([int(axis == source - 1) for axis in range(rank)] for source in range(rank + 1))
    return Tracer(stack.storage, stack.map.mapped([i, *[0] * rank], steps, stack.dims[1:]))


def _item(rows: Rows, i: Start) -> Any:
    model, codes = rows.model, rows.model.codes(rows.stacks)

    def variant(leaf: int, signature: Signature) -> Tracer:
        row = _row(rows.stacks[leaf], i)
        if signature[0] == "array":
            if model.repeats and row.storage not in row.storage.twins:
                row.storage.twins.append(row.storage)
            return Tracer(row.storage, row.map._replace(strides=model.strides[leaf]))
        # Neighbouring rows stay views of one stack, which makes an array of them cheap.
        view = row if signature[2] == row.dtype else arrays.astype(row, signature[2])
        return Tracer(view.storage, view.map, signature[1])

    def leaf(position: int, signatures: list[Signature]) -> Any:
        options: dict[Any, Any] = {x: variant(position, x) for x in signatures}
        selector: ir.Value = current().label(signatures[0])
        for code, signature in enumerate(signatures[1:], 1):
            taken = ir.ops.equal(_row(codes[position], i).value, code)
            selector = ir.select(taken, current().label(signature), selector)
        return either(selector, options)

    return model.made_of([leaf(*pair) for pair in enumerate(model.variants)])


def freeze(item: Any) -> Any:
    """A container among the rows is a copy, so neither it nor the original may change."""
    current().doubles |= {id(x): (x,) for x in trees.nodes(item) if trees.is_mutable(x)}
    return item


def capacity(rows: Rows) -> int:
    return axes.bound(rows.stacks[0].dims[0]) if rows.stacks else 1 << 62


def open_rows(items: list[Any], like: Any, room: Callable[[int], int], *, strict: bool) -> None:
    """Make ready for items `like` one, as many as `room(the bytes of one)`."""
    model = like.model if isinstance(like, Rows) else _Model(like, strict=strict)
    size = max(room(_row_bytes(model)), 1)
    types = model.types + [ir.Type(_CODE)] * len(model.coded)
    will_change(items)
    items.append(Rows(model, 0, *(arrays.full((size, *x.shape), 0, x.dtype) for x in types)))


def _row_bytes(model: _Model) -> int:
    return sum(x.nbytes for x in model.types)


def _restack(items: list[Any], count: Start, remake: Callable[[int, Tracer], Tracer]) -> None:
    """Give the rows new stacks, so that the items that have been read stay as they are."""
    rows = items[-1]
    if rows.model.strict:
        raise Uneven("This loop does more than append to a list.")
    stacks = [remake(*pair) for pair in enumerate(rows.stacks)]
    for new, old in zip(stacks, rows.stacks):
        entangle(new.storage, old.storage)
    will_change(items)
    items[-1] = Rows(rows.model, number(count), *stacks)


def enlarge(items: list[Any], room: Callable[[int], int]) -> None:
    """Make ready for `room(the bytes of one)` more items."""
    spare = current().made([])
    open_rows(spare, items[-1], room, strict=False)
    count = indexing.integer(items[-1].count)
    _restack(items, count, lambda i, x: arrays.concatenate([x, spare[0].stacks[i]], 0))


def absorb(items: list[Any], room: Callable[[int], int] = lambda size: 0) -> None:
    """Make rows of all the items, so that their positions can depend on the data."""
    if not is_open(items):
        open_rows(items, typical(*items), room, strict=False)
    *fixed, rows = items
    if fixed:
        first = current().made([])
        open_rows(first, rows, lambda _: len(fixed), strict=False)
        for item in fixed:
            append(first, item)
        _restack(items, length(items), lambda i, x: arrays.concatenate([first[0].stacks[i], x], 0))
        for new, old in zip(items[-1].stacks, first[0].stacks):
            entangle(new.storage, old.storage)
        del items[:-1]


def rearrange(items: list[Any], sources: ir.Value | None, change: int = 0) -> None:
    """Move the rows at `sources` to the front, if given, and add `change` to their number."""
    count = integers.clamp(integers.linear((1, length(items)), (1, change)), 0, None)

    def moved(_: int, stack: Tracer) -> Tracer:
        return new_array(stack.value if sources is None else ir.ops.gather(stack.value, sources))

    _restack(items, count, moved)


def _set_row(stack: Tracer, i: Start, value: ir.Value) -> None:
    # Not an ordinary write, which would put the stack's twins in doubt.
    stack.storage.replace(_row(stack, i).map.write(stack.storage.read(), value))


def append(items: list[Any], item: Any) -> None:
    will_change(items)
    if not is_open(items):
        return items.append(item)
    trace, rows = current(), items[-1]
    older = (
        trace.birth(x) <= trace.conditional.start for x in trees.nodes(item) if trees.is_mutable(x)
    )
    if not rows.model.fits(item) or any(older):
        raise _mismatch()
    position = indexing.integer(rows.count)
    numbers = list(map(_present, _numbers(freeze(item))))
    rows.model.include(numbers)
    for i, codes in rows.model.codes(rows.stacks).items():
        _set_row(codes, position, _code(numbers[i], rows.model.variants[i]))
    for stack, x in zip(rows.stacks, numbers):
        _set_row(stack, position, _stored(x, stack.dtype))
        for array in options_of(x):
            if isinstance(array, Tracer) and array.kind is Kind.ARRAY:
                entangle(stack.storage, array.storage)
                rows.model.note_source(array.storage)
    items[-1] = Rows(rows.model, number(integers.linear((1, position), (1, 1))), *rows.stacks)
    if not rows.model.strict and integers.bounds(position)[1] >= capacity(rows):
        refuse_unless(
            ir.index(position) < capacity(rows),
            f"A list gets more than the {capacity(rows):,} items that there is room for.",
            "Loop over a `range` with a `break`, or fill in an array.",
        )
    return None


def counted(rows: Rows) -> int | None:
    """How many rows a loop has added, if that follows from constants alone."""
    count = indexing.integer(rows.count)
    if not isinstance(count, ir.Value) or count.node is None:
        return count if isinstance(count, int) else None
    node, position = count.node, count.node.outputs.index(count)
    alone = ir.build(
        lambda *inputs: [ir.copy_node(node, inputs)[position]], [x.type for x in node.inputs]
    )
    known = ir.known(ir.inline(passes.eliminate_dead_code(alone), node.inputs)[0])
    return None if known is None else int(known)


def close_rows(items: list[Any], count: int) -> None:
    """Put real items, views of the rows, in the place of `count` rows."""
    for stack in items[-1].stacks:
        stack.storage.read()  # It is in doubt if an array was written after it was appended.
    items[-1:] = [_item(items[-1], i) for i in range(count)]


def length(items: list[Any]) -> Start:
    rows = items[-1]
    count = integers.clamp(indexing.integer(rows.count), 0, capacity(rows))
    return integers.linear((1, len(items) - 1), (1, count))


def item_at(items: list[Any], key: Any) -> Any:
    fixed, size, given = len(items) - 1, ir.index(length(items)), ir.index(indexing.integer(key))
    check((given < size) & (given >= -size), lambda: IndexError("list index out of range"))
    position = (
        indexing.integer(number(ir.select(given < 0, given + size, given)))
        if integers.bounds(given)[0] < 0
        else given
    )

    def among(first: int) -> Any:
        if first == fixed:
            return freeze(_item(items[-1], integers.linear((1, position), (-1, fixed))))
        here = ir.ops.equal(ir.index(position), first)
        return control.branch(here, lambda: items[first], lambda: among(first + 1))

    return among(0)


def columns(items: list[Any]) -> list[Tracer]:
    """Each leaf of the rows, as a ragged array."""
    rows = items[-1]
    count = number(integers.linear((1, length(items)), (-1, len(items) - 1)))
    return [stack[:count] for stack in rows.stacks[: len(rows.model.types)]]


def is_flat(item: Any) -> bool:
    """Whether `item` is a number or an array, or a tuple or a list of those."""
    return all(map(_is_number, item if type(item) in (tuple, list) else [item]))


def as_array(items: list[Any], function: Callable[[Any], Any]) -> Any:
    """`function` of the list as a ragged array. An empty list has no dtype, so it goes as it is."""
    *fixed, rows = items
    if not rows.stacks or not is_flat(rows.model.item):
        trees.look_at(items)

    def with_rows() -> Any:
        parts, leaves = [arrays.asarray(fixed)] if fixed else [], columns(items)
        added: Any = leaves[0] if _is_number(rows.model.item) else np.stack(leaves, 1)
        if not any(x.dtype == FLOAT64 for x in parts):
            _require_a_float(rows, leaves)
        return function(arrays.concatenate([*parts, added], 0))

    return control.branch(ir.index(length(items)) > len(fixed), with_rows, lambda: function(fixed))


def _require_a_float(rows: Rows, leaves: list[Tracer]) -> None:
    """Stacks of floats that hold only ints would give an array the wrong dtype."""
    floats = [i for i, x in enumerate(leaves) if x.dtype == FLOAT64]
    whole, variants, codes = signature_of(0), rows.model.variants, rows.model.codes(rows.stacks)
    if floats and all(whole in variants[i] for i in floats):
        is_float = [codes[i][: leaves[i].shape[0]] != variants[i].index(whole) for i in floats]
        what = "This array is of floats on some paths, but here its items are all ints."
        refuse_unless(
            arrays.asarray(np.stack(is_float).any()).value, what, "Append `0.0` rather than `0`."
        )
