"""Writes through a reshaped view, in a loop, as writes to the array itself.

XLA copies the whole array for the reshape that follows such a write.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rlx import ir
from rlx.ir import Graph, Value, ops
from rlx.ir.types import Shape
from rlx.lower.xla.fences import LEAST_SIZE
from rlx.passes.expand import flat_places
from rlx.passes.rewrite import Replacement, rewrite, rewrites
from rlx.passes.views import merge_reshapes


@rewrites(ops.while_)
def write_through_reshapes(*operands: Value, body: Graph) -> Replacement:
    writes = (x for x in body.walk() if x.op in (ops.update, ops.scatter))
    if not any(_is_worthwhile(*x.inputs[:2]) for x in writes):
        return None
    body = rewrite(body, [_update, _scatter, merge_reshapes], repeat=True)
    return ops.while_.bind(*operands, body=body)


def _is_worthwhile(x: Value, new: Value) -> bool:
    is_reshaped = x.op is ops.reshape and x.inputs[0].op not in (ops.reshape, ops.broadcast)
    return is_reshaped and 0 < new.type.size * LEAST_SIZE <= x.type.size


@rewrites(ops.update)
def _update(x: Value, new: Value, *starts: Value, steps: Shape, overhang: bool) -> Replacement:
    if not _is_worthwhile(x, new):
        return None
    places = []
    for axis, (start, step) in enumerate(zip(starts, steps)):
        low, high = ops.start_limits(x.shape[axis], new.shape[axis], step)
        if overhang:  # Far enough to miss the array, and near enough not to overflow.
            reach = abs(step) * new.shape[axis]
            low, high = -reach, x.shape[axis] + reach
        places.append(
            ops.minimum(ops.maximum(start, low), high) + ir.positions(new.shape, axis) * step
        )
    return _store(x, new, places, combine=None, unique=True)


@rewrites(ops.scatter)
def _scatter(x: Value, new: Value, *indices: Value, **how: Any) -> Replacement:
    if not _is_worthwhile(x, new):
        return None
    rest = range(indices[0].ndim, new.ndim)
    leading = [ir.reshape_to(index, (*index.shape, *(1 for _ in rest))) for index in indices]
    return _store(x, new, [*leading, *(ir.positions(new.shape, axis) for axis in rest)], **how)


def _store(x: Value, new: Value, places: Sequence[Value], **how: Any) -> Value:
    """Scatter `new` to `x[*places]`, by way of the array that `x` is a reshape of."""
    (source,) = x.inputs
    whole = [i if i.shape == new.shape else ops.broadcast(i, shape=new.shape) for i in places]
    offset = ir.reshape_to(flat_places(x.shape, whole), new.shape)
    indices = (
        ops.where(offset < 0, -1, offset // math.prod(source.shape[axis + 1 :]) % size)
        for axis, size in enumerate(source.shape)
    )
    return ir.reshape_to(ops.scatter(source, new, *indices, **how), x.shape)
