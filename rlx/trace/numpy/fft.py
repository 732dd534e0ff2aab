"""`numpy.fft`, over the one complex transform of a last axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import FLOAT64, complex_dtype, kind, real_dtype
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.indexing import integer
from rlx.trace.arrays.routines import with_routine
from rlx.trace.arrays.tracer import Tracer, as_dim, new_array, number, size_of
from rlx.trace.core.guards import room_for
from rlx.trace.core.known import insist
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.products import check_out, conjugate, from_last, to_last
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sizes import checked_dim

#: Takes an array, a number of points and a `norm`, and transforms the last axis.
Transform = Callable[[Tracer, Dim, "str | None"], Tracer]

#: Under a transform, a ragged axis takes 25 times as long as a fixed one. Past this many elements
#: that is dearer than a compilation for each size, which is made if the data allows it.
_LONG = 1 << 15
#: The power of the length by which each `norm` divides a forward transform.
_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _resized(x: Tracer, size: Dim) -> Tracer:
    """The last axis cut to `size`, or filled up with zeros."""
    value, dims = operations.masked(x, 0, [x.ndim - 1]), (*x.dims[:-1], size)
    return new_array(axes.resized(value, axes.padded(dims)), dims)


def _half(n: Dim) -> Dim:
    """How many frequencies a real signal has."""
    return axes.extent(axes.length(n) // 2 + 1, axes.bound(n) // 2 + 1)


def _by_convolution(x: Tracer, *, inverse: bool) -> Tracer:
    """Bluestein's transform of a ragged axis: a convolution with a chirp, at a fixed size."""
    dim = x.dims[-1]
    room, count = room_for(2 * axes.bound(dim) - 1, 1), ops.maximum(ir.index(axes.length(dim)), 1)
    distance = ops.minimum(ops.iota(size=room), room - ops.iota(size=room))
    # Reduced as integers, the angles lose no digits to their size.
    turns = ir.astype(distance * distance % (2 * count), FLOAT64) / ir.astype(count, FLOAT64)
    angles = turns * (-math.pi if inverse else math.pi)
    chirp = new_array(ir.astype(ops.complex_(ops.cos(angles), ops.sin(angles)), x.dtype))
    weights = _resized(conjugate(chirp), dim)
    found = np.fft.ifft(np.fft.fft(x * weights, room) * np.fft.fft(chirp))
    return _resized(operations.asarray(found), dim) * (
        weights / size_of(dim) if inverse else weights
    )


def _complex(x: Tracer, n: Dim, norm: str | None, *, inverse: bool = False) -> Tracer:
    x = _resized(operations.asarray(x, complex_dtype(dtypes.inexact(x.dtype))), n)
    power = _FORWARD_POWERS[norm] * (1 if inverse else -1)
    if isinstance(n, int):
        found = new_array(ops.fft(x.value, inverse=inverse), x.dims)
        return found * math.pow(n, power) if power else found
    found = _by_convolution(x, inverse=inverse)
    return found * number(ops.power(ir.astype(n.length, FLOAT64), power)) if power else found


def _from_real(x: Tracer, n: Dim, norm: str | None, *, inverse: bool = False) -> Tracer:
    if kind(x.dtype) == "c":
        raise TypeError("a real transform cannot take complex input")
    return _resized(_complex(x, n, norm, inverse=inverse), _half(n))


def _to_real(x: Tracer, n: Dim, norm: str | None, *, inverse: bool = False) -> Tracer:
    half = _resized(x, _half(n))
    mirror = conjugate(half[..., (size_of(n) - 1) // 2 : 0 : -1])
    whole = arranging.concatenate([half, mirror], x.ndim - 1)
    found = _complex(whole, n, norm, inverse=inverse).real
    return operations.asarray(found, real_dtype(dtypes.inexact(x.dtype)))


def _points(n: Any) -> Dim:
    """A number of points that was rounded up to a power of two is fixed, as it seldom changes."""
    length, guards = ir.index(integer(n)), current().guards
    is_power = (example := guards.example(length) or 0) > 0 and not example & (example - 1)
    if is_power and guards.fix_if_coarse(length):
        return example
    message = "Invalid number of FFT data points ({}) specified."
    check(length >= 1, lambda n: ValueError(message.format(n)), length)
    return as_dim(n)


def _along(transform: Transform, x: Tracer, n: Any, axis: int, norm: str | None) -> Tracer:
    if norm not in _FORWARD_POWERS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    x = to_last(x, axis)
    if n is None:
        n = 2 * (x.shape[-1] - 1) if transform in (_HFFT, _IRFFT) else x.shape[-1]
    if isinstance(points := _points(n), int):
        return from_last(transform(x, points, norm), axis)
    if current().world.recording and math.prod(axes.padded(x.dims[:-1])) * points.bound > _LONG:
        insist(points.length)

    def on_host(out: np.ndarray, x: np.ndarray, line: np.ndarray) -> None:
        if len(line):  # Otherwise the call has failed already.
            out[...] = _NUMPYS[transform](x, len(line), norm=norm)

    def compute(x: Tracer, line: Tracer) -> Tracer:
        return transform(x, line.dims[0], norm)

    line = operations.full((points, 0), 0, FLOAT64)  # It has nothing but the number of points.
    dims = (*x.dims[:-1], _half(points) if transform in (_RFFT, _IHFFT) else points)
    return from_last(with_routine(on_host, compute, x, line, dims=dims), axis)


def _in_batches(x: Tracer, along: Sequence[int]) -> Tracer:
    """`x` with zeros in the padding of its other axes, which tells a CPU to skip that."""
    others = [axis for axis in range(x.ndim) if {axis, axis - x.ndim}.isdisjoint(along)]
    is_ragged = axes.is_ragged(x.dims[axis] for axis in others)
    return new_array(operations.masked(x, 0, others), x.dims) if is_ragged else x


def _register_line(function: Any, transform: Transform) -> None:
    @implements(function)
    def line(
        a: Array, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array = None
    ) -> Tracer:
        return check_out(
            out, _along(transform, _in_batches(operations.asarray(a), [axis]), n, axis, norm)
        )


def _register_grid(function: Any, last: Transform, others: Transform, default: Any) -> None:
    """`last` transforms the last of the axes, first of all unless its result is real."""

    @implements(function)
    def grid(
        a: Array,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default,
        norm: str | None = None,
        out: Array = None,
    ) -> Tracer:
        a = as_ndarray(a)
        along = list(range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes)
        if s is not None and len(s) != len(along):
            raise ValueError("Shape and axes have different lengths.")
        given = [None] * len(along) if s is None else s
        sizes = [
            a.shape[axis] if type(n) is int and n == -1 else n for n, axis in zip(given, along)
        ]
        steps = list(zip([*[others] * (len(along) - 1), last], sizes, along))
        a = _in_batches(a, along)
        for transform, n, axis in steps if last is _IRFFT else reversed(steps):
            a = _along(transform, a, n, axis, norm)
        return check_out(out, a)


_FFT, _RFFT, _HFFT = _complex, _from_real, _to_real
_IFFT, _IHFFT, _IRFFT = (functools.partial(f, inverse=True) for f in (_FFT, _RFFT, _HFFT))

_NUMPYS: dict[Transform, Any] = {_FFT: np.fft.fft, _RFFT: np.fft.rfft, _HFFT: np.fft.hfft}
_NUMPYS |= {_IFFT: np.fft.ifft, _IHFFT: np.fft.ihfft, _IRFFT: np.fft.irfft}

for _name, _last, _others in (
    ("fft", _FFT, _FFT),
    ("ifft", _IFFT, _IFFT),
    ("rfft", _RFFT, _FFT),
    ("irfft", _IRFFT, _IFFT),
):
    _register_line(getattr(np.fft, _name), _last)
    _register_grid(getattr(np.fft, f"{_name}2"), _last, _others, (-2, -1))
    _register_grid(getattr(np.fft, f"{_name}n"), _last, _others, None)
_register_line(np.fft.hfft, _HFFT)
_register_line(np.fft.ihfft, _IHFFT)


def _shifted(x: Array, along: Any, direction: int) -> Tracer:
    x = operations.asarray(x)
    along = range(x.ndim) if along is None else along if np.ndim(along) else [along]
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in along], tuple(along))


@implements(np.fft.fftshift)
def fftshift(x: Array, axes: Any = None) -> Tracer:
    return _shifted(x, axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Array, axes: Any = None) -> Tracer:
    return _shifted(x, axes, -1)


@implements(np.fft.fftfreq)
def fftfreq(n: int, d: Array = 1.0) -> Tracer:
    places = operations.arange(checked_dim(n))
    return np.where(2 * places < n, places, places - n) * (1.0 / (n * d))


@implements(np.fft.rfftfreq)
def rfftfreq(n: int, d: Array = 1.0) -> Tracer:
    return operations.arange(_half(checked_dim(n))) * (1.0 / (n * d))
