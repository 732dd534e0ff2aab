"""Reductions in the forms that XLA's own loops run well on a CPU.

Those compute the operand in passing, and vectorise along the last axis. But they finish one result
before they start the next, keep a single running total, and give a result to one thread.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Op, Value, integers, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import FLOAT32, HALVES
from rlx.lower.xla.blocks import Block, Blocks, whole
from rlx.passes.rewrite import Replacement, rewrites

#: Up to this many elements, the order in which they are read hardly matters.
FEW_ELEMENTS = 1 << 12
#: A longer reduction goes by stages of this length, for accuracy and so that threads can share it.
_LONGEST, _STAGE = 1 << 13, 1 << 10
#: Rows of at least this length fill a vector, and so many are combined in one trip.
_LEAST_ROW, _ROWS = 8, 4


def widened(x: Value) -> Value:
    return ir.astype(x, FLOAT32) if x.dtype in HALVES else x


def multiply_and_sum(a: Value, b: Value, *, dtype: np.dtype, **_: Any) -> Value:
    left = ir.reshape_to(widened(a), (*a.shape, 1))
    right = ir.reshape_to(widened(b), (*b.shape[:-2], 1, *b.shape[-2:]))
    return ir.astype(ops.reduce(left * right, combine=ops.add, axes=(a.ndim - 1,)), dtype)


@rewrites(ops.reduce)
def arrange(x: Value, *, combine: Op, axes: tuple[int, ...]) -> Replacement:
    if x.type.size < FEW_ELEMENTS:
        return None
    (type,) = ops.reduce.infer(x.type, combine=combine, axes=axes)
    long = [axis for axis in axes if x.shape[axis] > 1]
    if long and math.prod(x.shape[long[-1] + 1 :]) >= _LEAST_ROW:
        return ir.reshape_to(ir.astype(_row_by_row(widened(x), combine, long), x.dtype), type.shape)
    if x.type.size > _LONGEST * type.size:
        return ir.astype(_in_stages(widened(x), combine, axes), x.dtype)
    return None


def _row_by_row(x: Value, combine: Op, axes: Sequence[int]) -> Value:
    """Each trip of a loop nest over `axes` combines a few whole rows with the totals."""
    scope = current_scope()
    *outer, last = sorted(axes, key=x.shape.__getitem__)

    def rows(block: Block, start: Value | int, count: int, total: Value) -> Value:
        blocks = Blocks(scope, {}, hopeful=False)
        places = (integers.linear((1, start), (1, i)) for i in range(count))
        parts = (blocks.of(x, block.along(last, place, 1)) for place in places)
        return functools.reduce(combine, [*parts, total])

    def along(axes: Sequence[int], block: Block, total: Value) -> Value:
        def one(trip: Value, total: Value) -> list[Value]:
            return [along(axes[1:], block.along(axes[0], trip, 1), total)]

        def several(trip: Value, total: Value) -> list[Value]:
            return [rows(block, integers.linear((_ROWS, trip)), _ROWS, total)]

        if axes:
            return ir.repeat(x.shape[axes[0]], one, [total])[0]
        trips, rest = divmod(x.shape[last], _ROWS)
        (total,) = ir.repeat(trips, several, [total])
        return rows(block, trips * _ROWS, rest, total)

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    first = ir.full(ir.Type(x.dtype, shape), ops.identity(combine, x.dtype))
    return along(outer, whole(x.shape), first)


def _in_stages(x: Value, combine: Op, axes: tuple[int, ...]) -> Value:
    """Split the axis at which the reduced elements, counted from the last, outgrow a stage."""

    def after(axis: int) -> int:
        return math.prod(x.shape[later] for later in axes if later > axis)

    def finish(x: Value, axes: tuple[int, ...]) -> Value:
        is_long = math.prod(x.shape[axis] for axis in axes) > _LONGEST
        return (
            _in_stages(x, combine, axes) if is_long else ops.reduce(x, combine=combine, axes=axes)
        )

    axis = min(axis for axis in axes if after(axis) <= _STAGE)
    size, blocks = _STAGE // after(axis), Blocks(current_scope(), {}, hopeful=False)
    count, rest = divmod(x.shape[axis], size)
    head = blocks.of(x, whole(x.shape).along(axis, 0, count * size))
    groups = ir.reshape_to(head, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    parts = ops.reduce(groups, combine=combine, axes=tuple(a + 1 for a in axes if a >= axis))
    total = finish(parts, tuple(a for a in axes if a <= axis))
    if not rest:
        return total
    tail = blocks.of(x, whole(x.shape).along(axis, count * size, rest))
    return combine(total, finish(tail, axes))
