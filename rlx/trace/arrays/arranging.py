"""Copying, reshaping and joining tracers, with the memory order and the sharing of NumPy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import dtypes, repacking, views
from rlx.trace.arrays.dims import Dim, Dims, Extent
from rlx.trace.arrays.storage import Link, Storage, entangle, with_hubs
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.known import need_fixed_sizes
from rlx.trace.core.state import current


def copy(x: Tracer, order: str = "C") -> Tracer:
    """A new array in NumPy's `order`: "C", "F", "A" or "K"."""
    return new_array(x.value, x.dims, strides_like(x, order, x.dims))


def strides_like(x: Tracer, order: str, dims: Dims) -> views.Strides:
    """The strides of a new array of `dims` in NumPy's `order`, where "A" and "K" follow `x`."""
    shape, ranks, strides = axes.padded(dims), range(len(dims)), x.map.strides
    if order == "C" or len(dims) < 2 or (order == "K" and len(dims) != x.ndim):
        return views.dense_strides(shape)
    if order == "F":
        return views.dense_strides(shape, reversed(ranks))
    if strides is None:
        return None
    if _is_dense(x, "C"):
        return views.dense_strides(shape)
    if order == "A":
        fortran = not views.is_row_major(x.map) and is_contiguous(x, "F")
        return None if fortran is None else strides_like(x, "F" if fortran else "C", dims)
    if _is_dense(x, "F"):
        return strides_like(x, "F", dims)
    return views.dense_strides(shape, sorted(ranks, key=lambda axis: -abs(strides[axis])))


def is_contiguous(x: Tracer, order: str = "C") -> bool | None:
    """NumPy's contiguity flag, or None if the memory order is not known."""
    found = _is_dense(x, order)
    return None if found is False and _may_lose_gaps(x) else found


def padded_strides(x: Tracer) -> int:
    """The `View.padded_strides` of the array that `x` is part of."""
    return max(storage.padded_strides for storage in with_hubs(x.storage))


def _may_lose_gaps(x: Tracer) -> bool:
    """Whether a view that has gaps at the bounds of ragged axes may have none at their lengths.

    `m[:, :6]` has none if `m` is six wide, and neither has an axis with one element.
    """
    lengths = (dim.length for dim in x.dims if isinstance(dim, Extent))
    is_cut = x.map.padded_strides < padded_strides(x)
    return is_cut or any(current().guards.decide(length <= 1) for length in lengths)


def _is_dense(x: Tracer, order: str) -> bool | None:
    """`is_contiguous`, if each ragged axis were as long as its bound."""
    shape = axes.padded(x.dims)
    if math.prod(shape) <= 1:
        return True
    moving = [dim for dim in x.dims if dim != 1]
    if x.map.strides is None or axes.is_ragged(moving[1:] if order == "C" else moving[:-1]):
        return None
    dense = views.dense_strides(shape, range(x.ndim)[:: 1 if order == "C" else -1])
    return all(size == 1 or a == b for size, a, b in zip(shape, x.map.strides, dense))


def has_gaps(x: Tracer) -> bool:
    """Whether `x` is known not to be contiguous in C order."""
    if (contiguous := is_contiguous(x)) is None:
        need_fixed_sizes()
    return contiguous is False


def maybe_copy(x: Tracer, order: str = "C") -> Tracer:
    """For when NumPy might return a view or a copy: a copy that is a twin of `x`."""
    twin = copy(x, order)
    entangle(twin.storage, x.storage)
    return twin


class Twin(NamedTuple):
    """A copy that NumPy would get by `make(source, shape)`, and what it held at first."""

    source: Tracer
    make: Callable[[np.ndarray, tuple[int, ...]], np.ndarray]
    dims: Dims
    contents: ir.Value


def noted(twin: Tracer, source: Tracer, make: Callable[..., np.ndarray]) -> Tracer:
    """`twin`. If it is returned, the host may be able to `make` the real thing."""
    made = Twin(source.viewed(source.map), make, twin.dims, twin.storage.read())
    current().twins_made[twin.storage] = made
    return twin


def transpose(x: Tracer, order: Sequence[int]) -> Tracer:
    return x.viewed(x.map.picked(order, tuple(x.dims[axis] for axis in order)))


def broadcast_to(x: Tracer, dims: Dims) -> Tracer:
    """A read-only view."""
    message = f"could not broadcast from shape {axes.describe(x.dims)} into {axes.describe(dims)}"
    if (extra := len(dims) - x.ndim) < 0:
        raise ValueError(message)
    for old, new in zip(x.dims, dims[extra:]):
        if old != 1:
            axes.agree(old, new, message, broadcasting=True)
    sources = [None] * extra + [None if old == 1 else axis for axis, old in enumerate(x.dims)]
    view = x.map.picked(sources, dims)
    if axes.is_ragged(x.dims):
        view = view._replace(stages=(*view.stages[:-1], view.stages[-1]._replace(ragged=True)))
    return x.viewed(view, writeable=False)


def reshape(x: Tracer, dims: Dims) -> Tracer:
    """The elements in row-major order under `dims`: a view wherever NumPy's would be."""
    old, new = ([a for a, dim in enumerate(shape) if dim != 1] for shape in (x.dims, dims))
    if [x.dims[a] for a in old] == [dims[a] for a in new]:
        sources = dict(zip(new, old))
        return x.viewed(x.map.picked([sources.get(a) for a in range(len(dims))], dims))
    message = f"cannot reshape array of shape {axes.describe(x.dims)} into {axes.describe(dims)}"
    axes.agree(axes.product(x.dims), axes.product(dims), message)
    shape = axes.padded(dims)
    if repacking.moves_padding(x.dims, dims):
        return noted(repacking.reshaped(x, dims), x, np.reshape)
    if x.map.strides is None:
        x = x if len(old) < 2 else maybe_copy(x)  # One axis can always be split in place.
        return x.viewed(x.map.through(views.whole(dims, None)))
    strides = views.reshaped_strides(x.map, shape)
    if strides is None:
        copied = new_array(ir.reshape_to(x.value, shape), dims)
        if _may_lose_gaps(x):
            entangle(copied.storage, x.storage)
            return copied
        return unless_one_row(x, copied, functools.partial(_reshaped_row, dims))
    return x.viewed(x.map.through(views.whole(dims, strides)))


def _reshaped_row(dims: Dims, row: Tracer) -> Tracer | None:
    """NumPy's view of `row` under `dims`, whose ragged axis takes up what the others leave."""
    shape = [-1 if isinstance(dim, Extent) else dim for dim in dims]
    size, others = math.prod(axes.padded(row.dims)), -math.prod(shape)
    if shape.count(-1) != 1 or axes.is_ragged(row.dims) or not others or size % others:
        return None
    shape[shape.index(-1)] = size // others
    return reshape(row, (*shape,)) if views.reshaped_strides(row.map, (*shape,)) else None


def unless_one_row(x: Tracer, copied: Tracer, view_of: Callable[[Tracer], Tracer | None]) -> Tracer:
    """`copied`, linked to `x` on the calls where a ragged axis has one element, and so no gaps.

    `view_of` gives the view that NumPy would make instead of a copy, of an `x` that is cut down so.
    """
    links = []
    for axis, dim in enumerate(x.dims if x.writeable else ()):
        if isinstance(dim, Extent) and current().guards.decide(dim.length <= 1) is None:
            row = x.viewed(x.map.picked(range(x.ndim), (*x.dims[:axis], 1, *x.dims[axis + 1 :])))
            if (view := view_of(row)) is not None:
                # A stage of its own makes the padding lie outside the row, where no write goes.
                stages = (*view.map.stages, views.identity(axes.padded(view.dims)))
                whole = view.map._replace(stages=stages).picked(range(view.ndim), copied.dims)
                links.append(Link(ops.equal(dim.length, 1), x.storage, whole))
    if links:
        copied.storage = Storage(copied.value, tuple(links))
    return copied


def _join_rows(parts: Sequence[Tracer], axis: int) -> list[Tracer]:
    """`parts`, with each run of consecutive rows of one array as a single view of it.

    This makes `np.array(list(x))` one slice, however long `x` is.
    """

    def run_of(numbered: tuple[int, Tracer]) -> Any:
        position, part = numbered
        stage, *others = part.map.stages
        if (
            others
            or not stage.starts
            or part.dims[axis] != 1
            or not isinstance(stage.starts[0], int)
        ):
            return position
        return (
            part.storage.read(),
            part.dims,
            stage._replace(starts=(stage.starts[0] - position, *stage.starts[1:])),
        )

    joined = []
    for _, numbered in itertools.groupby(enumerate(parts), run_of):
        first, *rest = (part for _, part in numbered)
        if rest:
            (stage,), dims = (
                first.map.stages,
                (*first.dims[:axis], len(rest) + 1, *first.dims[axis + 1 :]),
            )
            steps = tuple(
                (*row[:axis], int(not i), *row[axis + 1 :]) for i, row in enumerate(stage.steps)
            )
            stage = stage._replace(steps=steps, shape=axes.padded(dims))
            first = Tracer(first.storage, views.View((stage,), dims, None))
        joined.append(first)
    return joined


def _end_to_end(
    values: Sequence[ir.Value], sizes: Sequence[Dim], axis: int
) -> tuple[ir.Value, views.Start]:
    """Arrays with these `sizes` along an axis, joined without their padding, and the new length."""
    lengths, first, rank = [*map(axes.length, sizes)], sizes[0], values[0].ndim
    total = integers.linear(*((1, length) for length in lengths))
    # An array that a loop makes longer has room for the rest, so that takes no copy of it.
    room = isinstance(first, Extent) and current().rooms.get(first.bound)
    # Many ragged parts are written one by one, and none is to spend work on its padding.
    are_apart = not room and len(sizes) > 2 and sum(isinstance(x, Extent) for x in sizes) > 1
    placed = 0 if are_apart else 1 if axes.is_ragged(sizes[:-1]) else len(values)
    if room:
        joined, total = values[0], room.fitted(total, axes.bound(first))
    else:
        blanks = (ir.unspecified(x.type) for x in values[placed:])
        joined = ops.concatenate(*values[:placed], *blanks, axis=axis) if values[1:] else values[0]
    starts, place = [ir.index(0)] * rank, {"steps": (1,) * rank, "overhang": bool(room)}
    for i, value in [*enumerate(values)][placed:]:
        starts[axis] = ir.index(integers.linear(*((1, length) for length in lengths[:i])))
        dims = (*value.shape[:axis], sizes[i], *value.shape[axis + 1 :])
        if are_apart and values[i + 1 :] and (exists := axes.mask(dims)) is not None:
            old = ops.window(joined, *starts, shape=value.shape, **place)
            value = ops.where(exists, value, old)
        joined = ops.update(joined, value, *starts, **place)
    return joined, total


def concatenate(parts: Sequence[Tracer], axis: int, dtype: np.dtype | None = None) -> Tracer:
    dtype = dtypes.promote(*(part.dtype for part in parts)) if dtype is None else dtype
    if len({part.ndim for part in parts}) > 1:
        raise ValueError("all the input arrays must have same number of dimensions")
    maps, parts = [part.map for part in parts], _join_rows(parts, axis)
    dims = list(parts[0].dims)
    message = "all the input array dimensions except for the concatenation axis must match exactly"
    for part in parts[1:]:
        dims = [
            a if i == axis else axes.agree(a, b, message)
            for i, (a, b) in enumerate(zip(dims, part.dims))
        ]
    values = []
    for part in parts:
        dims[axis] = part.dims[axis]
        values.append(axes.fit(ir.astype(part.value, dtype), part.dims, tuple(dims)))
    joined, total = _end_to_end(values, [part.dims[axis] for part in parts], axis)
    dims[axis] = axes.extent(total, joined.shape[axis])
    if axes.bound(dims[axis]) < joined.shape[axis]:
        joined = ir.slice_axis(joined, axis, 0, axes.bound(dims[axis]))
    repeats = any(views.is_row_major(view) and not views.is_dense_order(view) for view in maps)
    strides = None if repeats else views.kept_strides(joined.shape, maps)
    return new_array(joined, tuple(dims), strides)


def stack(parts: Sequence[Tracer]) -> Tracer:
    """Arrays of one shape, joined along a new first axis."""
    return copy(concatenate([reshape(part, (1, *part.dims)) for part in parts], 0))
