"""Arrays that differ in length from item to item of a growing list or a table.

A row holds such an array padded to the room of the longest, and its lengths as further leaves.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import integers
from rlx.trace.arrays import arranging, indexing, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, number
from rlx.trace.core import containers
from rlx.trace.core.guards import room_for
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import has_tail
from rlx.trace.core.state import current
from rlx.trace.flow.row_leaves import mismatch

#: The way down to a part of an item, as a child's position at each step.
Path = tuple[int, ...]

#: The most room that an axis gets before a run has shown that it needs more.
_FIRST_ROOM = 1024


class _Axis(NamedTuple):
    position: int
    room: Room


class Padded:
    """In an item, this stands for an array whose `uneven` axes have these `lengths`."""

    __slots__ = ("contents", "lengths", "uneven")

    def __init__(self, uneven: tuple[_Axis, ...], contents: Tracer, *lengths: Any) -> None:
        self.uneven, self.contents, self.lengths = uneven, contents, lengths

    def holding(self, x: Any) -> Padded:
        """`x` in the form of this model."""
        if not all(self._can_hold(option) for option in options_of(x)):
            raise mismatch()

        def length(axis: _Axis) -> Any:
            def of(option: Tracer) -> ir.Value:
                return ir.index(axes.length(option.dims[axis.position]))

            found = x.select(of) if isinstance(x, Either) else axes.length(x.dims[axis.position])
            return number(axis.room.fitted(found, self.contents.shape[axis.position]))

        if isinstance(x, Either):
            contents = new_array(
                x.select(lambda y: self._widened(y).value), self.contents.dims, None
            )
            contents.writeable = None  # So it is taken to be in other rows too.
            for option in options_of(x):
                entangle(contents.storage, option.storage)
        else:
            contents = self._widened(x)
        return Padded(self.uneven, contents, *map(length, self.uneven))

    def _can_hold(self, x: Any) -> bool:
        return _are_akin(self.contents, x) and not any(uneven_axes(self, x))

    def _widened(self, x: Tracer) -> Tracer:
        """A view that reaches past the end of `x`."""
        dims = self.contents.dims
        view = x.map.picked(range(x.ndim), dims)
        last = view.stages[-1]._replace(ragged=True)
        strides = views.dense_strides(axes.padded(dims)) if arranging.is_contiguous(x) else None
        return x.viewed(view._replace(stages=(*view.stages[:-1], last), strides=strides))

    def array(self) -> Tracer:
        """What it stands for, as a view of its `contents`."""
        return self.part_of(self.contents, self.lengths)

    def part_of(self, contents: Tracer, lengths: Iterable[Any]) -> Tracer:
        """What exists of `contents` like its own, if the first of `lengths` are theirs."""
        dims = list(contents.dims)
        for (i, _), length in zip(self.uneven, lengths):
            room = axes.bound(dims[i])
            dims[i] = axes.extent(integers.clamp(indexing.integer(length), 0, room), room)
        return contents.viewed(contents.map.picked(range(len(dims)), tuple(dims)))

    def on_host(self, contents: Any, *lengths: int) -> Any:
        key = [slice(None)] * contents.ndim
        for axis, length in zip(self.uneven, lengths):
            key[axis.position] = slice(max(length, 0))
        if not isinstance(part := contents[tuple(key)], np.ndarray) or part.flags.c_contiguous:
            return part
        (dense := part.copy()).flags.writeable = part.flags.writeable
        return dense

    def stacked(self, stack: Tracer, *lengths: Tracer, apart_from: int | None = None) -> Tracer:
        """`np.array` of those in some rows, given their `stack` and all their `lengths`."""
        key: list[Any] = [slice(None)] * self.contents.ndim
        for axis, column in zip(self.uneven, lengths):
            if axis.position != apart_from:
                key[axis.position] = slice(common_length(column))
        return stack[(..., *key)]

    def joined(self, along: int, stack: Tracer, *lengths: Tracer) -> Tracer:
        """`np.concatenate` of the same, `along` an uneven axis. All are placed at once."""
        stack = self.stacked(stack, *lengths, apart_from=along)
        order = [along, *(i for i in range(self.contents.ndim) if i != along)]
        parts = arranging.transpose(stack, [0, *(i + 1 for i in order)])
        (count, most), rest = axes.padded(parts.dims[:2]), parts.dims[2:]
        (column,) = (x for axis, x in zip(self.uneven, lengths) if axis.position == along)
        sizes = operations.masked(column, 0)
        ends = operations.scan(column, ir.ops.add, 0).value
        total = operations.reduce(column, ir.ops.add, [0]).value

        row_bytes = math.prod(axes.padded(rest)) * stack.dtype.itemsize
        room = Room("the length of the joined arrays", row_bytes, enough=count * most)
        rows = count * most if current().world.closed_to else min(room.rows(most), count * most)
        if rows < count * most:
            room.check(total, rows, grows=False)

        def by_part(x: ir.Value) -> ir.Value:
            return ir.broadcast_to(ir.reshape_to(x, (count, 1)), (count, most))

        within = ir.positions((count, most), 1)
        exists = within < by_part(sizes)
        if (is_part := axes.mask(parts.dims[:2])) is not None:
            exists = is_part & exists
        places = ir.ops.where(exists, by_part(ends - sizes) + within, -1)
        blank = ir.unspecified(ir.Type(stack.dtype, (rows, *axes.padded(rest))))
        whole = ir.ops.scatter(blank, parts.value, places, combine=None, unique=True)
        dims = axes.extent(integers.clamp(total, 0, rows), rows), *rest
        return arranging.transpose(new_array(whole, dims), [*map(order.index, sorted(order))])


containers.CONTAINERS[Padded] = containers.Container(
    lambda x: (x.uneven, [x.contents, *x.lengths]), lambda cls, uneven, parts: cls(uneven, *parts)
)


def model_of(x: Tracer | Padded, uneven: Collection[int], name: Hashable) -> Tracer | Padded:
    """What stands for arrays like `x`, but for the lengths of their `uneven` axes.

    All may have one ragged axis in common, if no branch or loop has computed its length.
    """
    trace = current()
    if isinstance(x, Padded):
        x, uneven = x.contents, {*uneven, *(axis.position for axis in x.uneven)}
    is_common = [isinstance(dim, int) or dim.length.scope is trace.scope for dim in x.dims]
    if all(is_common) and not uneven:
        return x
    dims, rooms = [dim if kept else axes.bound(dim) for dim, kept in zip(x.dims, is_common)], []
    for i in sorted(set(uneven)):
        bound = axes.bound(dims[i])
        room = Room("the length of these arrays", x.dtype.itemsize, name, i, enough=bound)
        least = bound if trace.world.closed_to else min(bound, _FIRST_ROOM)
        dims[i] = room.rows(max(least, room_for(0)))
        rooms.append(_Axis(i, room))
    blank = new_array(ir.unspecified(ir.Type(x.dtype, axes.padded(dims))), tuple(dims))
    return Padded(tuple(rooms), blank, *[0] * len(rooms)) if rooms else blank


def common_length(lengths: Tracer) -> Any:
    """That of the items which are to become the rows of an array."""
    message = "setting an array element with a sequence: the shape is inhomogeneous"
    operations.check_all(lengths == (longest := lengths.max()), lambda: ValueError(message))
    return longest


def _are_akin(model: Any, x: Any) -> bool:
    are_arrays = all(isinstance(y, Tracer) and y.kind is Kind.ARRAY for y in (model, x))
    return are_arrays and (model.dtype, model.ndim) == (x.dtype, x.ndim)


def uneven_axes(model: Any, x: Any, path: Path = ()) -> Iterator[tuple[Path, int]]:
    """The axes of the arrays in an item whose lengths the `model` does not allow for."""
    allowed: Sequence[int] = ()
    if isinstance(model, Padded):
        model, allowed = model.contents, [axis.position for axis in model.uneven]
    container = containers.container_of(model)
    for option in options_of(x):
        if _are_akin(model, option):
            pairs = enumerate(zip(model.dims, option.dims))
            yield from ((path, i) for i, (a, b) in pairs if a != b and i not in allowed)
        elif container and type(option) is type(model) and not has_tail(model):
            parts = zip(container.split(model)[1], container.split(option)[1])
            for i, (inner, part) in enumerate(parts):
                yield from uneven_axes(inner, part, (*path, i))
