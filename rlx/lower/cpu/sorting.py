"""Sorts on a CPU: short rows in generated code, and longer ones by NumPy, without their padding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Value, integers, ops
from rlx.ir.ops.axes import sort_into
from rlx.ir.types import FLOAT32, HALVES, INT32, INT64
from rlx.lower.cpu import corners
from rlx.passes.axes import sorted_axis, sorted_length, underneath
from rlx.passes.corners import Lengths, within, zeros_from
from rlx.passes.rewrite import Replacement, rewrites

#: Rows this short are sorted by counting smaller elements, which needs no call of NumPy.
MAX_COUNTED_ROW = 16
#: So is one ragged row, on the runs that find it this short.
MAX_LONE_COUNTED_ROW = 48


class _Rows(NamedTuple):
    """What is sorted along `axis`. Past the `corner`, all is in order already."""

    given: Value
    axis: int
    corner: Lengths

    def through(
        self, name: str, routine: Callable[..., None], compute: Callable[[Value], Value]
    ) -> Value:
        """`compute(given)`, in whose place `routine(result, given, axis)` runs on the corner."""

        def body(x: Value, *lengths: Value) -> Sequence[Value]:
            own = dict(zip(dict.fromkeys(self.corner.values()), lengths))
            end = {i: own[y] for i, y in self.corner.items() if i == self.axis}
            return [compute(within(end, x, ops.sorts_last(x.dtype)))]

        bound = functools.partial(routine, axis=self.axis)
        return corners.call(bound, body, [self.given], [self.corner] * 2, name)[0]

    def unless_short(self, short: Callable[[Value], Value], long: Callable[[], Value]) -> Value:
        """`long()`, or `short` of the start of a lone row, if that is all there is of it."""
        x, end = self.given, self.corner.get(self.axis)
        if x.ndim > 1 or end is None or integers.bounds(end)[0] > MAX_LONE_COUNTED_ROW:
            return long()

        def counted() -> list[Value]:
            start = ir.slice_axis(x, 0, 0, min(x.shape[0], MAX_LONE_COUNTED_ROW))
            found = short(within(self.corner, start, ops.sorts_last(x.dtype)))
            whole = ops.window(found, ir.index(0), shape=x.shape, steps=(1,), overhang=True)
            return [within(self.corner, whole, ir.unspecified(whole.type))]

        return ir.cond(end <= MAX_LONE_COUNTED_ROW, counted, lambda: [long()])[0]


def _rows(x: Value, axis: int) -> _Rows:
    end = sorted_length(x, axis)
    x = x.inputs[1] if end else x
    others = {} if axis in (zeros := zeros_from(x)) else zeros
    return _Rows(x.inputs[1] if others else x, axis, {**others, **({axis: end} if end else {})})


def _argsort(x: Value, axis: int) -> Value:
    return ir.move_axis(ops.argsort(ir.move_axis(x, axis, -1)), -1, axis)


def _in_order(x: Value, order: Value, axis: int) -> Value:
    return ops.gather(x, *(order if i == axis else ir.positions(x.shape, i) for i in range(x.ndim)))


@rewrites(ops.argsort)
def _rank(x: Value) -> Replacement:
    return _counted_order(x) if x.shape[-1] <= MAX_COUNTED_ROW and x.type.size else None


def _counted_order(x: Value) -> Value:
    length = x.shape[-1]
    rows = ir.reshape_to(
        ir.astype(x, FLOAT32) if x.dtype in HALVES else x, (x.type.size // length, length)
    )
    shape = (*rows.shape, length)
    mine, theirs = ir.reshape_to(rows, (*rows.shape, 1)), ir.reshape_to(rows, (shape[0], 1, length))
    is_earlier = ir.positions(shape, 2) < ir.positions(shape, 1)
    # A NaN comes after every number.
    before = ops.where(
        is_earlier,
        (theirs <= mine) | ops.not_equal(mine, mine),
        ~(mine <= theirs) & ops.equal(theirs, theirs),
    )
    ranks = ir.astype(ops.reduce(ir.astype(before, INT32), combine=ops.add, axes=(2,)), INT64)
    row, column = (ir.positions(rows.shape, axis) for axis in range(2))
    order = ops.scatter(ir.zeros(column.type), column, row, ranks, combine=None, unique=True)
    return ir.reshape_to(order, x.shape)


@rewrites(ops.argsort)
def _order_unstably(x: Value) -> Replacement:
    """NumPy's unstable sort is much the faster, and gives the same order if there are no ties."""
    if not x.type.size:
        return None
    source, axis = underneath(x, x.ndim - 1)
    is_moved = x.op is ops.permute and ir.move_axis(source, axis, -1) is x
    source, axis = (source, axis) if is_moved else (x, x.ndim - 1)
    rows, length = _rows(source, axis), x.shape[-1]

    def ordered(*, stable: bool) -> list[Value]:
        def routine(order: np.ndarray, x: np.ndarray, axis: int) -> None:
            order[...] = np.argsort(
                x.astype(FLOAT32) if x.dtype in HALVES else x, axis, stable=stable
            )

        return [rows.through("argsort", routine, lambda x: _argsort(x, axis))]

    def by_numpy() -> Value:
        (order,) = ordered(stable=x.dtype.itemsize <= 2)
        if x.dtype.itemsize <= 2:
            return order
        found = _in_order(within(rows.corner, rows.given, 0), order, axis)
        before, after = (ir.slice_axis(found, axis, start, length - 1) for start in (0, 1))
        pairs = {i: end - (i == axis) for i, end in rows.corner.items()}
        rises = within(pairs, before < after, True)
        has_no_ties = ops.reduce(rises, combine=ops.bitwise_and, axes=tuple(range(x.ndim)))
        return ir.cond(has_no_ties, lambda: [order], lambda: ordered(stable=True))[0]

    order = rows.unless_short(_counted_order, by_numpy)
    return ir.move_axis(within(rows.corner, order, ir.positions(order.shape, axis)), axis, -1)


@rewrites(ops.gather)
def sort_directly(x: Value, *indices: Value) -> Replacement:
    """Sorting the numbers themselves is several times quicker than finding their order."""
    axis = None if x.dtype in HALVES else sorted_axis(x, indices)
    if axis is None or x.shape[axis] <= MAX_COUNTED_ROW:
        return None
    rows = _rows(x, axis)
    found = rows.unless_short(
        lambda x: ops.gather(x, _counted_order(x)),
        lambda: rows.through("sort", sort_into, lambda x: _in_order(x, _argsort(x, axis), axis)),
    )
    return within(rows.corner, found, x)


ORDERS = _rank, _order_unstably
