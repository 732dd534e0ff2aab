"""Lists that a loop or a branch appends to. Their last item, a `Rows`, stands for all it added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir, passes
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.ir.types import BOOL
from rlx.trace import arrays, control, indexing, trees
from rlx.trace import dims as axes
from rlx.trace.checks import check, refuse_unless
from rlx.trace.either import Either, options_of
from rlx.trace.joins import signature_of
from rlx.trace.places import will_change
from rlx.trace.state import current, now
from rlx.trace.storage import Storage, entangle
from rlx.trace.tracer import Kind, Tracer, number
from rlx.trace.trees import Rows, is_open
from rlx.trace.views import Start, Strides

_FLOAT = signature_of(np.float64(0))
_OTHER_FLOAT = {Kind.PYTHON: Kind.SCALAR, Kind.SCALAR: Kind.PYTHON}


class _Model:
    """What each row is like: a number, an array, or a tree of those."""

    def __init__(self, item: Any, *, strict: bool) -> None:
        self.item, self.strict = item, strict
        self.outline = self._outline(item)
        self.signatures = [s for s in self.outline if s[0] in ("array", "scalar")]
        self.kinds = [Kind.ARRAY if s[0] == "array" else s[1] for s in map(_widest, _numbers(item))]
        #: Where NumPy would have put each array's elements, if that is the same in every row.
        self.strides = list(map(_strides, _numbers(item)))
        #: A Python float and a float64 share a stack. After the stacks of the numbers, each such
        #: leaf has one of flags, which are set where a row is not of its usual kind.
        self.floats = [i for i, s in enumerate(self.signatures) if s == _FLOAT and not strict]
        #: Those whose flags may be set.
        self.mixed: set[int] = set()
        self.born = now()
        if any(s[0] == "array" and axes.is_ragged(s[2]) for s in self.signatures):
            raise _mismatch()

    def _outline(self, item: Any) -> list[Any]:
        found = []
        for node in trees.nodes(item):
            signatures = {self._signature(option) for option in options_of(node)}
            if len(signatures) > 1:
                raise _mismatch()
            found.append(signatures.pop())
        return found

    def _signature(self, x: Any) -> Any:
        signature = signature_of(x)
        either_float = not self.strict and signature == signature_of(0.0)
        return _FLOAT if either_float else signature

    def fits(self, item: Any) -> bool:
        return self._outline(item) == self.outline

    def made_of(self, leaves: list[Any]) -> Any:
        rest = iter(leaves)
        return trees.map_tree(lambda x: next(rest) if _is_number(x) else x, self.item)

    def __call__(self, count: Any, *stacks: Any) -> list[Any]:
        """The items, on the host."""
        columns = [
            stack if kind is Kind.ARRAY else np.asarray(stack)
            for stack, kind in zip(stacks, self.kinds)
        ]
        flags = {i: np.asarray(x) for i, x in self.flags(stacks).items() if i in self.mixed}

        def leaf(row: int, i: int, kind: Kind) -> Any:
            unusual = i in flags and flags[i][row]
            return _host(columns[i], row, _OTHER_FLOAT[kind] if unusual else kind)

        return [
            self.made_of([leaf(row, *pair) for pair in enumerate(self.kinds)])
            for row in range(count)
        ]

    def flags(self, stacks: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(self.floats, stacks[len(self.kinds) :]))

    def include(self, numbers: list[Any]) -> None:
        """Allow for a row of these. A loop that has read rows before must then be traced again."""
        pairs = zip(self.strides, map(_strides, numbers))
        strides = [old if old == new else None for old, new in pairs]
        unusual = {i for i in self.floats if _is_unusual(numbers[i], self.kinds[i]) is not ir.FALSE}
        if strides != self.strides or unusual - self.mixed:
            self.strides, self.mixed = strides, self.mixed | unusual
            current().revised.append(self.born)


def _is_unusual(x: Any, usual: Kind) -> ir.Value:
    def test(option: Any) -> bool:
        return signature_of(option)[1] is not usual

    return x.holds(test) if isinstance(x, Either) else ir.constant(test(x))


def _host(column: Any, i: int, kind: Kind) -> Any:
    return (
        column[i, ...]
        if kind is Kind.ARRAY
        else column[i]
        if kind is Kind.SCALAR
        else column[i].item()
    )


def _strides(x: Any) -> Strides:
    found = {option.map.strides if isinstance(option, Tracer) else () for option in options_of(x)}
    return found.pop() if len(found) == 1 else None


def _widest(x: Any) -> Any:
    return min(map(signature_of, options_of(x)), key=lambda s: s[1] is Kind.PYTHON)


def _is_number(x: Any) -> bool:
    return signature_of(options_of(x)[0])[0] in ("array", "scalar")


def _numbers(item: Any) -> list[Any]:
    return list(filter(_is_number, trees.leaves(item)))


def _mismatch() -> TraceError:
    return TraceError(
        "The items of a list whose length or order depends on the data differ in type or in shape.",
        hint="Allocate an array at its full size, fill it in, and slice it at the end.",
    )


def _row(stack: Tracer, i: Start, kind: Kind = Kind.ARRAY) -> Tracer:
    rank = stack.ndim - 1
    steps = ([int(axis == source - 1) for axis in range(rank)] for source in range(rank + 1))
    return Tracer(stack.storage, stack.map.mapped([i, *[0] * rank], steps, stack.dims[1:]), kind)


def row_at(rows: Rows, i: Start) -> Any:
    leaves = [_row(x, i, kind) for x, kind in zip(rows.stacks, rows.model.kinds)]
    for leaf, strides in zip(leaves, rows.model.strides):
        leaf.map = leaf.map._replace(strides=strides)
        if leaf.kind is not Kind.ARRAY:  # A number stays as it is when its row is used again.
            leaf.storage = Storage(leaf.storage.read())
    for position, flags in rows.model.flags(rows.stacks).items():
        if position in rows.model.mixed:
            usual = leaves[position]
            other = Tracer(usual.storage, usual.map, _OTHER_FLOAT[usual.kind])
            labels = (current().label(signature_of(x)) for x in (other, usual))
            selector = ir.select(_row(flags, i).value, *labels)
            leaves[position] = Either(selector, {signature_of(x): x for x in (usual, other)})
    return rows.model.made_of(leaves)


def _freeze(item: Any) -> Any:
    """A container among the rows is a copy, so neither it nor the original may change."""
    current().doubles |= {id(x): (x,) for x in trees.nodes(item) if trees.is_mutable(x)}
    return item


def capacity(rows: Rows) -> int:
    return axes.bound(rows.stacks[0].dims[0]) if rows.stacks else 1 << 62


def open_rows(items: list[Any], like: Any, room: Callable[[int], int], *, strict: bool) -> None:
    """Make ready for items `like` one, as many as `room(the bytes of one)`."""
    model = like.model if isinstance(like, Rows) else _Model(like, strict=strict)
    types = [ir.Type(s[1], s[2]) if s[0] == "array" else ir.Type(s[2]) for s in model.signatures]
    size = max(room(sum(x.nbytes for x in types)), 1)
    types += [ir.Type(BOOL)] * len(model.floats)
    will_change(items)
    items.append(Rows(model, 0, *(arrays.full((size, *x.shape), 0, x.dtype) for x in types)))


def enlarge(items: list[Any], room: Callable[[int], int]) -> None:
    """Make ready for `room(the bytes of one)` more items."""
    will_change(items)
    rows = items[-1]
    extra = room(sum(x.storage.type.nbytes for x in rows.stacks) // capacity(rows))
    stacks = [
        arrays.concatenate([x, arrays.full((extra, *x.shape[1:]), 0, x.dtype)], 0)
        for x in rows.stacks
    ]
    for new, old in zip(stacks, rows.stacks):
        entangle(new.storage, old.storage)
    items[-1] = Rows(rows.model, rows.count, *stacks)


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
    position, numbers = indexing.integer(rows.count), _numbers(_freeze(item))
    rows.model.include(numbers)
    for i, flags in rows.model.flags(rows.stacks).items():
        if i in rows.model.mixed:
            _set_row(flags, position, _is_unusual(numbers[i], rows.model.kinds[i]))
    for stack, x in zip(rows.stacks, numbers):
        _set_row(stack, position, arrays.asarray(x).value)
        for array in options_of(x):
            if isinstance(array, Tracer) and array.kind is Kind.ARRAY:
                entangle(stack.storage, array.storage)
    items[-1] = Rows(rows.model, number(integers.linear((1, position), (1, 1))), *rows.stacks)
    if not rows.model.strict and integers.bounds(position)[1] >= capacity(rows):
        refuse_unless(
            ir.index(position) < capacity(rows),
            f"A list gets more than the {capacity(rows):,} items that there is room for.",
            "Loop over a `range` with a `break`, or fill in an array.",
        )
    return None


def pop(items: list[Any]) -> Any:
    will_change(items)
    rows = items[-1]
    count = ir.index(indexing.integer(rows.count))
    if len(items) == 1:
        check(count > 0, lambda: IndexError("pop from empty list"))
    else:
        what = "An item is popped that the list had before its length came to depend on the data."
        refuse_unless(count > 0, what, "Keep the items in an array, and count them.")
    last = integers.clamp(count - 1, 0, capacity(rows) - 1)
    items[-1] = Rows(rows.model, number(last), *rows.stacks)
    # The next item will take the row's place.
    kept = Rows(rows.model, 0, *(arrays.maybe_copy(x) for x in rows.stacks))
    return _freeze(row_at(kept, last))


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
    items[-1:] = [row_at(items[-1], i) for i in range(count)]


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
            return _freeze(row_at(items[-1], integers.linear((1, position), (-1, fixed))))
        here = ir.ops.equal(ir.index(position), first)
        return control.branch(here, lambda: items[first], lambda: among(first + 1))

    return among(0)


def as_array(items: list[Any], function: Callable[[Any], Any]) -> Any:
    """`function` of the list as a ragged array. An empty list has no dtype, so it goes as it is."""
    *fixed, rows = items
    if len(rows.model.kinds) != 1 or trees.container_of(rows.model.item):
        trees.look_at(items)
    count = integers.linear((1, length(items)), (-1, len(fixed)))

    def with_rows() -> Any:
        added = rows.stacks[0][: number(count)]
        parts = [arrays.asarray(fixed), added] if fixed else [added]
        return function(arrays.concatenate(parts, 0))

    return control.branch(ir.index(count) > 0, with_rows, lambda: function(fixed))
