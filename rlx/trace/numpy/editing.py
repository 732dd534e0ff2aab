"""Arrays made by repeating, rotating, inserting or removing another's elements."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rlx.ir import ops
from rlx.ir.types import BOOL, INT64, kind
from rlx.trace.arrays import arranging, compaction, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dims, Extent
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, number
from rlx.trace.core.state import current
from rlx.trace.numpy import shapes
from rlx.trace.numpy.conversion import as_ndarray, check_cast, with_axes
from rlx.trace.numpy.registry import INDEX_CASTING, Array, implements
from rlx.trace.numpy.selection import gathered, with_axis
from rlx.trace.numpy.sizes import along, checked_dim, checked_dims, dim_of, listed, replaced


def _repeated(x: Tracer, outer: Dims, inner: Dims) -> Tracer:
    """Along each axis, `outer` copies of the whole, with `inner` copies of each element."""
    groups = list(zip(outer, x.dims, inner))
    spread = arranging.reshape(x, tuple(dim for old in x.dims for dim in (1, old, 1)))
    copies = arranging.copy(arranging.broadcast_to(spread, tuple(itertools.chain(*groups))))
    return arranging.copy(arranging.reshape(copies, tuple(map(axes.product, groups))))


@implements(np.tile, exact_order=True)
def tile(A: Array, reps: Any) -> Tracer:
    counts = checked_dims(reps)
    x = with_axes(as_ndarray(A), len(counts))
    if set(counts) <= {1}:
        return arranging.copy(x, "K")
    return _repeated(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


@implements(np.repeat, method="repeat", exact_order=True)
def repeat(a: Array, repeats: Array, axis: int | None = None) -> Tracer:
    x, axis = with_axis(a, axis)
    if isinstance(repeats, Tracer) and repeats.kind is Kind.ARRAY:
        check_cast(repeats.dtype, INT64, INDEX_CASTING)
    counts, once = operations.asarray(repeats, INT64), (1,) * x.ndim
    if counts.dims in ((), (1,)):
        return _repeated(x, once, replaced(once, axis, checked_dim(arranging.reshape(counts, ()))))
    counts = arranging.broadcast_to(counts, (x.dims[axis],))
    operations.check_all(
        counts >= 0, lambda: ValueError("repeats may not contain negative values.")
    )
    total = checked_dim(operations.reduce(counts, ops.add, [0]))
    ends: Any = operations.scan(counts, ops.add, 0)
    return gathered(
        x, operations.asarray(np.searchsorted(ends, operations.arange(total), "right")), axis
    )


def _rolled(x: Tracer, shift: Any, axis: int) -> Tracer:
    dim, shift = x.dims[axis], number(indexing.integer(shift))
    if isinstance(dim, Extent):
        is_short = isinstance(shift, int) and current().guards.decide(dim.length > abs(shift))
        start = -shift if is_short else -shift % number(ops.maximum(dim.length, 1))
    elif isinstance(start := -shift % max(dim, 1), Tracer):
        return along(arranging.concatenate([x, x], axis), axis, slice(start, start + dim))
    halves = [along(x, axis, slice(start, None)), along(x, axis, slice(start))]
    return arranging.concatenate(halves, axis) if isinstance(start, Tracer) or start else x


@implements(np.roll, exact_order=True)
def roll(a: Array, shift: Any, axis: Any = None) -> Tracer:
    given = as_ndarray(a)
    x = shapes.flatten(given) if axis is None else given
    shifts = [operations.asarray(amount, INT64) for amount in listed(shift)]
    chosen = normalize_axis_tuple(0 if axis is None else axis, x.ndim, allow_duplicate=True)
    for i, j in np.broadcast(range(len(shifts)), chosen):
        x = _rolled(x, shifts[i], j)
    order = "C" if axis is None else "K"
    value = arranging.reshape(x, given.dims).value
    return new_array(value, given.dims, arranging.strides_like(given, order, given.dims))


def _places(obj: Any, size: Any) -> Tracer:
    """The positions that `insert` and `delete` are given, as an array of integers or a mask."""
    if isinstance(obj, slice):
        return operations.arange(checked_dim(size))[obj]
    places = operations.asarray(obj, INT64 if isinstance(obj, list | tuple) and not obj else None)
    if kind(places.dtype) not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return places if places.dtype == BOOL else operations.asarray(places, INT64)


def _from_start(places: Tracer, size: Any, last: Any) -> Any:
    """Positions that are not negative, which may be `last` at most."""
    valid = (places >= -size) & (places <= last)
    operations.check_all(valid, lambda: IndexError("an index is out of bounds for its axis"))
    return np.where(places < 0, places + size, places)


@implements(np.delete, exact_order=True)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Tracer:
    x, axis = with_axis(arr, axis)
    dim, size = x.dims[axis], x.shape[axis]
    places = _places(obj, size)
    if places.dtype == BOOL:
        message = "boolean array argument obj to delete must match the axis length"
        if places.ndim != 1:
            raise ValueError(message)
        axes.agree(places.dims[0], dim, message)
        (kept,) = compaction.nonzero(~places)
    elif set(places.dims) <= {1}:
        index = operations.arange(dim_of((1, axes.length(dim)), (1, -1)))
        kept = index + (index >= _from_start(arranging.reshape(places, ()), size, size - 1))
    else:
        keep = operations.full((dim,), True, BOOL)
        keep[places] = False
        (kept,) = compaction.nonzero(keep)
    y = gathered(x, kept, axis)
    # Along a later axis, NumPy's memory order depends on how the positions were given.
    plain = x.ndim < 2 or (arranging.is_contiguous(x) and (not axis or not places.ndim))
    return new_array(y.value, y.dims, "C" if plain else None)


@implements(np.insert)
def insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Tracer:
    x, axis = with_axis(arr, axis)
    size, values = x.shape[axis], operations.asarray(values, x.dtype)
    if (places := _places(obj, size)).ndim > 1:
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    places = _from_start(
        compaction.nonzero(places)[0] if places.dtype == BOOL else places, size, size
    )
    if places.dims in ((), (1,)):
        values = with_axes(values, x.ndim)
        values = values if places.ndim else shapes.moveaxis(values, 0, axis)
        dims = replaced(x.dims, axis, values.dims[axis])
        middle = new_array(indexing.fitted(values, x.dtype, dims), dims)
        cut = arranging.reshape(places, ())
        parts = [along(x, axis, slice(cut)), middle, along(x, axis, slice(cut, None))]
        return arranging.concatenate(parts, axis)
    places = places + operations.argsort(operations.argsort(places, 0), 0)
    total = dim_of((1, axes.length(x.dims[axis])), (1, axes.length(places.dims[0])))
    old = operations.full((total,), True, BOOL)
    old[places] = False
    y = gathered(x, operations.scan(operations.astype(old, INT64), ops.add, 0) - 1, axis)
    y[(*[slice(None)] * axis, places)] = values
    return y


@implements(np.trim_zeros, exact_order=True)
def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Any:
    if (trim := trim.lower()) not in ("fb", "bf", "f", "b"):
        raise ValueError(f"unexpected character(s) in `trim`: {trim!r}")
    x = operations.asarray(filt)
    key = [slice(None)] * x.ndim
    for i in range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim):
        used = operations.reduce(x != 0, ops.bitwise_or, [j for j in range(x.ndim) if j != i])
        # How many elements lie from the first that is used on, and up to the last.
        onward, up_to = (
            operations.reduce(
                operations.astype(operations.scan(side, ops.add, 0), INT64), ops.add, [0]
            )
            for side in (used, used[::-1])
        )
        key[i] = slice(x.shape[i] - onward if "f" in trim else None, up_to if "b" in trim else None)
    return filt[tuple(key) if x.ndim != 1 else key[0]] if x.ndim else filt
