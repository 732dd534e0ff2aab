"""Windows, updates, gathers and scatters in `jax.lax`. None costs more than the block it moves."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, INT64, Shape

#: A start is an int if it is known now.
Start = Any

#: A strided update rewrites the block that it spans, unless that is this many times its size.
_SPARSE_UPDATE = 16


class _Axis(NamedTuple):
    """One axis of a window, running forwards."""

    length: int
    start: Start
    size: int
    step: int
    may_overhang: bool

    @property
    def span(self) -> int:
        return (self.size - 1) * self.step + 1


def clamp(x: Start, low: int, high: int) -> Start:
    return min(max(x, low), high) if isinstance(x, int) else lax.clamp(low, x, high)


def _forward_axes(
    base: Shape, starts: Sequence[Start], shape: Shape, steps: Sequence[int], overhang: bool
) -> list[_Axis]:
    axes = []
    for length, start, size, step in zip(base, starts, shape, steps):
        start = int(start) if isinstance(start, np.ndarray) else start
        known, reach = isinstance(start, int), (size - 1) * abs(step)
        low, high = ops.start_limits(length, size, step)
        may_overhang = overhang and not (known and low <= start <= high)
        if may_overhang:  # Far enough to miss the array, and near enough not to overflow.
            start = clamp(start, -reach - 1, length + reach)
        elif known or step < 0:  # XLA clamps the others.
            start = clamp(start, low, high)
        first = start - reach if step < 0 else start
        axes.append(_Axis(length, first, size, abs(step) if size > 1 else 1, may_overhang))
    return axes


def _reverse(x: Array, steps: Sequence[int]) -> Array:
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    return lax.rev(x, backwards) if backwards else x


def block(x: Array, starts: Sequence[Start], shape: Sequence[int]) -> Array:
    if all(isinstance(start, int) for start in starts):
        return lax.slice(x, starts, [start + size for start, size in zip(starts, shape)])
    return lax.dynamic_slice(x, _as_indices(starts), shape, allow_negative_indices=False)


def _as_indices(starts: Sequence[Start]) -> list[Any]:
    return [np.int64(start) if isinstance(start, int) else start for start in starts]


def _places(axis: _Axis) -> Array:
    return lax.iota(INT64, axis.size) * axis.step + axis.start


def _inside(places: Array, length: int) -> Array:
    return (places >= 0) & (places < length)


def _keep_along(axis: int, mask: Array, x: Array, otherwise: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(mask, x.shape, (axis,)), x, otherwise)


def _clamped(axis: _Axis) -> Start:
    """The start of the nearest dense block that lies within the array."""
    return clamp(axis.start, 0, max(axis.length - axis.span, 0))


def _nearest_block(x: Array, axes: Sequence[_Axis]) -> tuple[list[Start], Array]:
    """The corner and the contents of a dense block of `x` that covers the window's part in it."""
    corner = [_clamped(axis) if axis.may_overhang or axis.step > 1 else axis.start for axis in axes]
    return corner, block(x, corner, [min(axis.span, axis.length) for axis in axes])


def _take(x: Array, position: int, axis: _Axis) -> Array:
    """A window that may overhang, along one axis."""
    if isinstance(axis.start, int):
        edges = [(0, 0, 0)] * x.ndim
        edges[position] = (-axis.start, axis.start + axis.span - axis.length, 0)
        padded = lax.pad(x, np.zeros((), x.dtype), edges)
        return lax.slice_in_dim(padded, 0, axis.span, axis.step, position)
    places = _places(axis)
    if (axis.size, axis.length) != (1, 1):
        others = tuple(i for i in range(x.ndim) if i != position)
        numbers = lax.GatherDimensionNumbers(others, (position,), (position,))
        sizes = [1 if i == position else size for i, size in enumerate(x.shape)]
        x = lax.gather(x, lax.expand_dims(places, [1]), numbers, sizes, mode="clip")
    return _keep_along(position, _inside(places, axis.length), x, lax.full_like(x, 0))


def _read(x: Array, axes: Sequence[_Axis]) -> Array:
    corner, x = _nearest_block(x, axes)
    for position, (axis, first) in enumerate(zip(axes, corner)):
        if axis.may_overhang:
            x = _take(
                x, position, axis._replace(length=x.shape[position], start=axis.start - first)
            )
        elif axis.step > 1:
            x = lax.slice_in_dim(x, 0, axis.span, axis.step, position)
    return x


def window(x: Array, *starts: Start, shape: Shape, steps: Sequence[int], overhang: bool) -> Array:
    if not x.size:
        return lax.full(shape, 0, x.dtype)
    return _reverse(_read(x, _forward_axes(x.shape, starts, shape, steps, overhang)), steps)


def update(x: Array, new: Array, *starts: Start, steps: Sequence[int], overhang: bool) -> Array:
    if not new.size:
        return x
    axes = _forward_axes(x.shape, starts, new.shape, steps, overhang)
    new = _reverse(new, steps)
    if math.prod(axis.step for axis in axes) >= _SPARSE_UPDATE:
        return _update_sparsely(x, new, axes)
    corner = [axis.start for axis in axes]
    if any(axis.may_overhang or axis.step > 1 for axis in axes):
        corner, new = _merge(x, new, axes)
    return lax.dynamic_update_slice(x, new, _as_indices(corner), allow_negative_indices=False)


def _merge(x: Array, new: Array, axes: Sequence[_Axis]) -> tuple[list[Start], Array]:
    """The `_nearest_block`, as it is after the update."""
    corner, old = _nearest_block(x, axes)
    if any(axis.step > 1 for axis in axes):
        new = lax.pad(new, np.zeros((), x.dtype), [(0, 0, axis.step - 1) for axis in axes])
    for position, (axis, first, size) in enumerate(zip(axes, corner, old.shape)):
        if axis.may_overhang and axis.size > 1:
            new = _take(new, position, _Axis(axis.span, first - axis.start, size, 1, True))
    for position, (axis, first, size) in enumerate(zip(axes, corner, old.shape)):
        if axis.may_overhang:
            places = lax.iota(INT64, size) + (first - axis.start)
            new = _keep_along(position, _inside(places, axis.span), new, old)
        if axis.step > 1:
            places = lax.iota(INT64, size) + (first - axis.start if axis.may_overhang else 0)
            new = _keep_along(position, lax.rem(places, axis.step) == 0, new, old)
    return corner, new


def _update_sparsely(x: Array, new: Array, axes: Sequence[_Axis]) -> Array:
    axes = [axis if axis.may_overhang else axis._replace(start=_clamped(axis)) for axis in axes]
    indices = [lax.broadcast_in_dim(_places(axis), new.shape, (i,)) for i, axis in enumerate(axes)]
    return scatter(x, new, *indices, combine=None, unique=True)


def _stack(indices: Sequence[Array]) -> Array:
    return lax.concatenate([lax.expand_dims(i, [i.ndim]) for i in indices], indices[0].ndim)


def rows(x: Array, indices: Sequence[Array]) -> Array:
    """`x[*indices]`, or the nearest rows that exist."""
    batch, count, rest = indices[0].ndim, len(indices), x.shape[len(indices) :]
    leading = tuple(range(count))
    numbers = lax.GatherDimensionNumbers(tuple(range(batch, batch + len(rest))), leading, leading)
    return lax.gather(x, _stack(indices), numbers, (1,) * count + rest, mode="clip")


def gather(x: Array, *indices: Array) -> Array:
    batch, count = indices[0].shape, len(indices)
    shape = batch + x.shape[count:]
    zeros = lax.full(shape, 0, x.dtype)
    if not x.size:
        return zeros
    inside = functools.reduce(lax.bitwise_and, map(_inside, indices, x.shape))
    return lax.select(
        lax.broadcast_in_dim(inside, shape, range(len(batch))), rows(x, indices), zeros
    )


_SCATTERS = {
    None: lax.scatter,
    ops.add: lax.scatter_add,
    ops.multiply: lax.scatter_mul,
    ops.maximum: lax.scatter_max,
    ops.minimum: lax.scatter_min,
}


def scatter(x: Array, new: Array, *indices: Array, combine: Op | None, unique: bool) -> Array:
    """Without a combiner no two values may go to one place, as XLA stores in any order."""
    if not new.size:
        return x
    if combine not in _SCATTERS:
        return _scatter_bits(x, new, indices, combine)
    leading = tuple(range(len(indices)))
    # Before jax 0.12, XLA aborts if it has to split 64-bit indices unevenly over a mesh.
    if max(x.shape, default=0) <= np.iinfo(np.int32).max:
        indices = tuple(clamp(i, -1, size).astype(np.int32) for i, size in zip(indices, x.shape))
    numbers = lax.ScatterDimensionNumbers(tuple(range(indices[0].ndim, new.ndim)), leading, leading)
    return _SCATTERS[combine](x, _stack(indices), new, numbers, mode="drop")


def _scatter_bits(x: Array, new: Array, indices: Sequence[Array], combine: Op | None) -> Array:
    """XLA has no bitwise scatter, so count the ones that each bit receives."""
    dtype = np.dtype(np.uint8) if x.dtype == BOOL else x.dtype
    shifts = np.arange(1 if x.dtype == BOOL else 8 * dtype.itemsize, dtype=dtype)

    def bits(array: Array) -> Array:
        array = ~array if combine is ops.bitwise_and else array
        return ((array.astype(dtype)[..., None] >> shifts) & 1).astype(np.uint8)

    gathers = ops.add if combine is ops.bitwise_xor else ops.maximum
    ones = scatter(bits(x), bits(new), *indices, combine=gathers, unique=False) & 1
    result = lax.reduce_or(ones.astype(dtype) << shifts, [x.ndim]).astype(x.dtype)
    return ~result if combine is ops.bitwise_and else result
