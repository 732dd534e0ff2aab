"""Reductions in the forms that XLA's own loops run well on a CPU.

Those compute the operand in passing, and vectorise along the last axis. But they finish one result
before they start the next, keep a single running total, and give a result to one thread.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Op, Value, integers, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import FLOAT32, HALVES, kind
from rlx.lower.xla.blocks import Block, Blocks, whole
from rlx.passes.rewrite import rewrites

#: Up to this many elements, a step gains more from being called directly than from threads.
SMALL_STEP = 1 << 16
#: Up to this many elements, the order in which they are read hardly matters.
_FEW_ELEMENTS = 1 << 12
#: A longer reduction goes by stages of this length, for accuracy and so that threads can share it.
_LONGEST, _STAGE = 1 << 13, 1 << 10
#: Rows of at least this length fill a vector, and so many are combined in one trip.
_LEAST_ROW, _ROWS = 8, 4
#: So many slabs are combined in one step, each of few enough bytes to stay in the caches.
_SLABS, _SLAB_BYTES = 8, 1 << 21


def widened(x: Value) -> Value:
    return ir.astype(x, FLOAT32) if x.dtype in HALVES else x


def multiply_and_sum(a: Value, b: Value, *, dtype: np.dtype, **_: Any) -> Value:
    left = ir.reshape_to(widened(a), (*a.shape, 1))
    right = ir.reshape_to(widened(b), (*b.shape[:-2], 1, *b.shape[-2:]))
    return ir.astype(ops.reduce(left * right, combine=ops.add, axes=(a.ndim - 1,)), dtype)


def _arranged(x: Value, *, combine: Op, axes: tuple[int, ...]) -> Value | None:
    if x.type.size < _FEW_ELEMENTS:
        return None
    if x.op is ops.permute:
        order, source = x.attrs["axes"], x.inputs[0]
        how: dict[str, Any] = {"combine": combine, "axes": tuple(sorted(order[a] for a in axes))}
        kept = [axis for axis in order if axis not in how["axes"]]
        total = _arranged(source, **how) or ops.reduce(source, **how)
        return ir.transpose(total, map(sorted(kept).index, kept))
    (type,) = ops.reduce.infer(x.type, combine=combine, axes=axes)
    long = [axis for axis in axes if x.shape[axis] > 1]
    if long and math.prod(x.shape[long[-1] + 1 :]) >= _LEAST_ROW:
        total = _by_slabs(widened(x), combine, sorted(long, key=x.shape.__getitem__))
        return ir.reshape_to(ir.astype(total, x.dtype), type.shape)
    if x.type.size > _LONGEST * type.size:
        return ir.astype(_in_stages(widened(x), combine, axes), x.dtype)
    return None


arrange = rewrites(ops.reduce)(_arranged)


def _by_slabs(x: Value, combine: Op, axes: Sequence[int]) -> Value:
    """Threads share the work of folding a large array into one slab, whose rows then remain."""
    blocks, axis = Blocks(current_scope(), {}, hopeful=False), axes[-1]
    length = x.shape[axis]
    trips = -(-x.type.nbytes // (_SLABS * _SLAB_BYTES))
    height = length // (_SLABS * trips)
    if height < _ROWS or x.type.size < _SLABS * SMALL_STEP:
        return _by_rows(blocks, x, combine, axes)
    block = whole(x.shape).along(axis, 0, height)
    slab = _fold(blocks, x, combine, block, axis, trips, _SLABS, _neutral(x, combine, block))
    if combine is ops.add and kind(x.dtype) == "f" and len(axes) == 1:
        total = _sum_by_product(slab, axis)
    else:
        total = _by_rows(dataclasses.replace(blocks, scope=None, known={}), slab, combine, axes)
    if rest := length % (_SLABS * trips):
        tail = blocks.of(x, block.along(axis, length - rest, rest))
        total = combine(total, _by_rows(blocks, tail, combine, axes))
    return total


def _sum_by_product(x: Value, axis: int) -> Value:
    """This compiles much faster than a loop."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    ones = ir.full(ir.Type(x.dtype, (math.prod(before), 1, length)), 1)
    total = ones @ ir.reshape_to(x, (math.prod(before), length, math.prod(after)))
    return ir.reshape_to(total, (*before, 1, *after))


def _by_rows(blocks: Blocks, x: Value, combine: Op, axes: Sequence[int]) -> Value:
    """A loop nest over `axes`, each trip of which combines a few whole rows with the totals."""
    *outer, last = axes
    trips, rest = divmod(x.shape[last], _ROWS)

    def along(axes: Sequence[int], block: Block, total: Value) -> Value:
        def one(trip: Value, total: Value) -> list[Value]:
            return [along(axes[1:], block.along(axes[0], trip, 1), total)]

        if axes:
            return ir.repeat(x.shape[axes[0]], one, [total])[0]
        total = _fold(blocks, x, combine, block, last, trips, _ROWS, total)
        return _fold(blocks, x, combine, block.along(last, trips * _ROWS, 1), last, 1, rest, total)

    row = whole(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    return along(outer, row, _neutral(x, combine, row))


def _neutral(x: Value, combine: Op, block: Block) -> Value:
    return ir.full(ir.Type(x.dtype, block.shape), ops.identity(combine, x.dtype))


def _fold(
    blocks: Blocks,
    x: Value,
    combine: Op,
    first: Block,
    axis: int,
    trips: int,
    count: int,
    total: Value,
) -> Value:
    """`total` combined with `trips` times `count` blocks in a row.

    Those of one trip lie far apart, as memory serves several streams faster than one.
    """
    start, size = first.starts[axis], first.shape[axis]

    def step(trip: Value | int, total: Value) -> list[Value]:
        inside = dataclasses.replace(blocks, known={})
        places = (
            integers.linear((1, start), (size, trip), (size, i * trips)) for i in range(count)
        )
        parts = (inside.of(x, first.along(axis, place, size)) for place in places)
        return [functools.reduce(combine, [*parts, total])]

    if trips < 2:
        return step(0, total)[0] if trips else total
    return ir.repeat(trips, step, [total])[0]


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
