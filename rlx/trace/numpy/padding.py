"""`np.pad`. Axes are padded in turn, so that corners come from earlier axes' padding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import kind
from rlx.trace.arrays import arranging, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer, as_dim, new_array, size_of
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.numpy import ranges, shapes
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.sizes import along, checked_dim, replaced

# Each mode gives what follows an array along an axis. What precedes it is the mirror image.


def _constant(x: Tracer, axis: int, width: Dim, value: Array) -> Tracer:
    dims = replaced(x.dims, axis, width)
    value = operations.as_assigned(operations.asarray(value), x.dtype)
    return new_array(indexing.fitted(value, x.dtype, dims), dims)


def _last(x: Tracer, axis: int) -> Tracer:
    return shapes.expand_dims(along(x, axis, -1), axis)


def _edge(x: Tracer, axis: int, width: Dim, option: None = None) -> Tracer:
    return _constant(x, axis, width, _last(x, axis))


def _linear_ramp(x: Tracer, axis: int, width: Dim, end: Array) -> Tracer:
    ramp = ranges.linspace(operations.asarray(end), along(x, axis, -1), width, False, dtype=x.dtype)
    return shapes.moveaxis(ramp[::-1], 0, axis)


def _statistic(
    function: Callable[..., Any], x: Tracer, axis: int, width: Dim, count: Any
) -> Tracer:
    if count is not None and (count := round(float(count))) < 0:
        raise ValueError("index can't contain negative values")
    nearest = along(shapes.flip(x, axis), axis, slice(count))
    value = function(nearest, axis=axis, keepdims=True)
    rounded = kind(x.dtype) in "iu" and kind(value.dtype) == "f"
    return _constant(x, axis, width, np.rint(value) if rounded else value)


def _periodic(skip: int | None, x: Tracer, axis: int, width: Dim, parity: str | None) -> Tracer:
    """Copies of `x`, which are mirror images without their first `skip` elements, if given."""
    if x.dims[axis] == 1:
        return _edge(x, axis, width)

    def image(y: Tracer) -> Tracer:
        z = y if skip is None else along(shapes.flip(y, axis), axis, slice(skip, None))
        return operations.asarray(2 * _last(y, axis) - z, x.dtype) if parity == "odd" else z

    following = image(x)
    if axes.is_ragged((x.dims[axis], width)):
        refuse_unless(
            operations.asarray(size_of(width) <= following.shape[axis]).value,
            "The padding here is wider than an axis whose length depends on the data.",
            "Pad in several steps.",
        )
        return following[(*[slice(None)] * axis, operations.arange(width))]
    while following.shape[axis] < width:
        whole = arranging.concatenate([x, following], axis)
        following = arranging.concatenate([following, image(whole)], axis)
    return along(following, axis, slice(width))


#: For each mode: the function, the name of its option, and that option's default.
_MODES: dict[str, tuple[Callable[..., Tracer], str | None, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, None, 0),
    "edge": (_edge, None, None),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "maximum": (functools.partial(_statistic, np.max), "stat_length", None),
    "minimum": (functools.partial(_statistic, np.min), "stat_length", None),
    "mean": (functools.partial(_statistic, np.mean), "stat_length", None),
    "median": (functools.partial(_statistic, np.median), "stat_length", None),
    "wrap": (functools.partial(_periodic, None), None, None),
    "symmetric": (functools.partial(_periodic, 0), "reflect_type", "even"),
    "reflect": (functools.partial(_periodic, 1), "reflect_type", "even"),
}


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """A parameter broadcast to one pair for each axis. Its items stay as they are."""
    items: list[Any] = []

    def numbered(x: Any) -> Any:
        if isinstance(x, list | tuple) or getattr(x, "ndim", False):
            return list(map(numbered, x))
        items.append(x)
        return len(items) - 1

    return [[items[i] for i in pair] for pair in np.broadcast_to(numbered(given), (rank, 2))]


def _framed(x: Tracer, widths: list[list[Dim]], value: Array) -> Tracer:
    """One write into a constant is quicker than joining parts at places that only a run knows."""
    sizes = [(size_of(before), n, size_of(after)) for (before, after), n in zip(widths, x.shape)]
    dims = tuple(as_dim(sum(parts)) for parts in sizes)
    value = operations.as_assigned(operations.asarray(value), x.dtype)
    inner = ops.where(axes.mask(x.dims), x.value, indexing.fitted(value, x.dtype, x.dims))
    starts = (ir.index(axes.length(before)) for before, _ in widths)
    frame = indexing.fitted(value, x.dtype, dims)
    return new_array(ops.update(frame, inner, *starts, steps=(1,) * x.ndim, overhang=True), dims)


def _ordered(padded: Tracer, given: Tracer) -> Tracer:
    return new_array(padded.value, padded.dims, arranging.strides_like(given, "A", padded.dims))


@implements(np.pad, exact_order=True)
def pad(array: Array, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Tracer:
    if callable(mode):
        raise unsupported("A function as the `mode` of `numpy.pad`")
    if mode not in _MODES:
        raise ValueError(f"mode {mode!r} is not supported")
    x, (following, option, default) = as_ndarray(array), _MODES[mode]
    if others := set(kwargs) - {option}:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {others}")
    if isinstance(pad_width, dict):
        by_axis = {range(x.ndim)[axis]: width for axis, width in pad_width.items()}
        pad_width = [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    settings = _pairs(kwargs.get(option or "", default), x.ndim)
    message = "index can't contain negative values"
    widths = [[checked_dim(n, message) for n in pair] for pair in _pairs(pad_width, x.ndim)]
    given, is_ragged = x, axes.is_ragged(x.dims)
    if is_ragged and following is _constant and len({id(y) for z in settings for y in z}) == 1:
        return _ordered(_framed(x, widths, settings[0][0]), given)
    for axis, (before, after) in enumerate(widths):
        parts = [x]
        if following is not _constant and (before, after) != (0, 0):
            message = f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'"
            operations.check_all(x.shape[axis] > 0, functools.partial(ValueError, message))
        if before != 0:
            mirrored = following(shapes.flip(x, axis), axis, before, settings[axis][0])
            parts.insert(0, shapes.flip(mirrored, axis))
        if after != 0:
            parts.append(following(x, axis, after, settings[axis][1]))
        x = arranging.concatenate(parts, axis)
    return _ordered(x, given)
