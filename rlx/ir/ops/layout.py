"""Ops that arrange elements without computing on them."""

from __future__ import annotations

import math

import numpy as np

from rlx.ir.graph import Value
from rlx.ir.op import op, require
from rlx.ir.types import INT64, Shape, Type


@op(lambda *, size: np.arange(size, dtype=INT64))
def iota(*, size: int) -> Type:
    """0, 1, ... `size - 1`."""
    return Type(INT64, (size,))


@op(lambda x, *, shape: np.broadcast_to(x, shape))
def broadcast(x: Type, *, shape: Shape) -> Type:
    """Repeat `x` by NumPy's rule: along new leading axes, and along its axes of size one."""
    fits = all(old in (1, new) for old, new in zip(reversed(x.shape), reversed(shape)))
    require(fits and x.ndim <= len(shape), f"cannot broadcast to {shape}")
    return Type(x.dtype, shape)


@op(lambda x, *, shape: x.reshape(shape))
def reshape(x: Type, *, shape: Shape) -> Type:
    """The same elements in row-major order, under another shape."""
    require(math.prod(shape) == x.size, f"cannot reshape to {shape}")
    return Type(x.dtype, shape)


@op(lambda x, *, axes: x.transpose(axes))
def permute(x: Type, *, axes: tuple[int, ...]) -> Type:
    """Reorder axes: axis `i` of the result is axis `axes[i]` of `x`."""
    require(sorted(axes) == list(range(x.ndim)), f"{axes} is not an ordering of the axes")
    return Type(x.dtype, tuple(x.shape[axis] for axis in axes))


@op(lambda *parts, axis: np.concatenate(parts, axis))
def concatenate(*parts: Type, axis: int) -> Type:
    """Join arrays along an existing axis."""
    rests = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rests) == 1 and 0 <= axis < parts[0].ndim, f"cannot join along axis {axis}")
    dtype, before, after = rests.pop()
    return Type(dtype, (*before, sum(part.shape[axis] for part in parts), *after))


def broadcast_to(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else broadcast(x, shape=shape)
