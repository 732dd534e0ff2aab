"""Interpolation, convolution and correlation of one-dimensional arrays, and windows."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import COMPLEX128, FLOAT64, INT64, kind
from rlx.trace.arrays import arranging, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array, result
from rlx.trace.numpy.pointwise import each_part
from rlx.trace.numpy.products import conjugate, promoted
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.sizes import dim_of
from rlx.trace.numpy.sorting import argsort, pick, searchsorted

#: The shifted products that one trip of a convolution's loop adds up. They fuse into one pass.
_TAPS_PER_TRIP = 32


def _wrapped_around(xp: Tracer, fp: Tracer, period: Any) -> tuple[Tracer, Tracer]:
    """One period of the samples in order, with a neighbour on either side."""
    order = argsort(xp % period)
    xp, fp = pick(xp % period, order), pick(fp, order)
    points = arranging.concatenate([xp[-1:] - period, xp, xp[:1] + period], 0)
    return points, arranging.concatenate([fp[-1:], fp, fp[:1]], 0)


@implements(np.interp, exact_order=True)
def interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: Any = None
) -> Tracer:
    x, xp = promoted(x, xp, dtype=FLOAT64)
    fp = operations.asarray(fp)
    fp = operations.asarray(fp, COMPLEX128 if kind(fp.dtype) == "c" else FLOAT64)
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("Data points must be 1-D sequences")
    axes.agree(xp.dims[0], fp.dims[0], "fp and xp are not of the same length")
    operations.check_all((xp.size > 0) | (x.size == 0), lambda: ValueError("no sample points"))
    if period is not None:
        operations.check_all(period != 0, lambda: ValueError("period must be a non-zero value"))
        x, left, right = x % abs(period), None, None
        xp, fp = _wrapped_around(xp, fp, abs(period))
    count, last = searchsorted(xp, x, "right"), operations.asarray(xp.size - 1)
    below, above = np.maximum(count - 1, 0), np.minimum(count, last)
    x0, x1, y0, y1 = pick(xp, below), pick(xp, above), pick(fp, below), pick(fp, above)

    def line(y0: Tracer, y1: Tracer) -> Array:
        slope = (y1 - y0) / (x1 - x0)
        y = slope * (x - x0) + y0
        # Next to an infinite sample, what is undefined from one end may not be from the other.
        y = np.where(np.isnan(y), slope * (x - x1) + y1, y)
        return np.where((np.isnan(y) & (y0 == y1)) | ((x == x0) & ~np.isfinite(slope)), y0, y)

    y = each_part(line, y0, y1)
    for outside, fill in ((count == 0, left), (x > pick(xp, last), right)):
        y = np.where(outside, y0 if fill is None else operations.asarray(fill, fp.dtype), y)
    y = np.where(np.isnan(x) & (last > 0), x, y)
    return result(y.value, y.dims)


def _full_convolution(signal: Tracer, kernel: Tracer, first: Any, size: axes.Dim) -> Tracer:
    """`size` elements of the full convolution, from `first` on."""
    room, taps = axes.bound(size), axes.bound(kernel.dims[0])
    length, count = (ir.index(axes.length(x.dims[0])) for x in (signal, kernel))

    def add_taps(total: ir.Value, start: Any, number: int) -> ir.Value:
        for step in range(number):
            tap = integers.linear((1, start), (1, step))
            shift = ir.index(integers.linear((1, first), (-1, tap)))
            low, high = integers.bounds(shift)
            overhang = low < 0 or high + room > integers.bounds(length)[0]
            shifted = ops.window(signal.value, shift, shape=(room,), steps=(1,), overhang=overhang)
            product = shifted * ir.slice_axis(kernel.value, 0, tap, 1)
            if overhang:  # The zeros beyond the ends must not meet an infinite tap.
                place = ops.iota(size=room) + shift
                product = ops.where((place >= 0) & (place < length), product, 0)
            if axes.is_ragged(kernel.dims):
                product = ops.where(count > ir.index(tap), product, 0)
            total = total + product
        return total

    total, trips = ir.zeros(ir.Type(signal.dtype, (room,))), (taps - 1) // _TAPS_PER_TRIP
    if trips:
        (total,) = ir.repeat(
            trips, lambda trip, x: [add_taps(x, trip * _TAPS_PER_TRIP, _TAPS_PER_TRIP)], [total]
        )
    done = trips * _TAPS_PER_TRIP
    return new_array(add_taps(total, done, taps - done), (size,))


def _convolve(a: Tracer, v: Tracer, mode: Any, *, late: Any = False) -> Tracer:
    """With `late`, a "same" result that cannot be centred starts later rather than earlier."""
    mode = {0: "valid", 1: "same", 2: "full"}.get(mode, mode)
    if mode not in ("valid", "same", "full"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    operations.check_all((a.size > 0) & (v.size > 0), lambda: ValueError("an array is empty"))
    short, long = np.minimum(a.size, v.size), np.maximum(a.size, v.size)
    first, length = {
        "full": (0, long + short - 1),
        "same": ((short - 1 + late) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    kernel, signal = sorted((a, v), key=lambda x: axes.bound(x.dims[0]))
    room = axes.bound(signal.dims[0]) + (axes.bound(kernel.dims[0]) - 1) * (mode == "full")
    size = axes.extent(indexing.integer(length), room)
    wide = [
        operations.asarray(x, np.int64) if a.dtype == bool else operations.widened(x)
        for x in (signal, kernel)
    ]
    return operations.asarray(
        _full_convolution(wide[0], wide[1], indexing.integer(first), size), a.dtype
    )


def _sequences(*operands: Array) -> list[Tracer]:
    tracers = promoted(*operands)
    if any(x.ndim > 1 for x in tracers):
        raise ValueError("object too deep for desired array")
    return tracers


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: Any = "full") -> Tracer:
    a, v = (x if x.ndim else x[None] for x in _sequences(a, v))
    return _convolve(a, v, mode)


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: Any = "valid") -> Tracer:
    a, v = _sequences(a, v)
    if not a.ndim or not v.ndim:
        raise ValueError("object of too small depth for desired array")
    return _convolve(a, conjugate(v[::-1]), mode, late=a.size < v.size)


def _cosine_window(weights: tuple[float, ...], M: Array) -> Array:
    """A sum of cosines, for a length that is known only when the program runs."""
    if not isinstance(M, Tracer) or M.ndim or kind(M.dtype) != "i":
        raise unsupported("A window whose length is not an integer")
    count, places = (
        operations.asarray(M, INT64),
        operations.arange(dim_of((1, indexing.integer(M)))),
    )
    angles = np.pi * (2 * places + 1 - count) / np.maximum(count - 1, 1)
    waves = (x * np.cos(i * angles) for i, x in enumerate(weights[1:], 1))
    return np.where(count == 1, 1.0, sum(waves, weights[0]))


_WINDOWS = {np.hanning: (0.5, 0.5), np.hamming: (0.54, 0.46), np.blackman: (0.42, 0.5, 0.08)}
for _function, _weights in _WINDOWS.items():
    implements(_function)(functools.partial(_cosine_window, _weights))
