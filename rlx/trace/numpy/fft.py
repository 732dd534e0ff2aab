"""`numpy.fft`, over the one complex transform of a last axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import complex_dtype, kind, real_dtype
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.products import check_out, conjugate, from_last, to_last
from rlx.trace.numpy.registry import Array, implements, unsupported

#: Takes an array, a number of points and a `norm`, and transforms the last axis.
Transform = Callable[[Tracer, int, "str | None"], Tracer]

#: The power of the length by which each `norm` divides a forward transform.
_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _resized(x: Tracer, size: int) -> Tracer:
    """The last axis cut to `size`, or filled up with zeros."""
    value, dims = operations.masked(x, 0), (*x.dims[:-1], size)
    if value.shape[-1] != size:
        starts, grows = [ir.index(0)] * x.ndim, size > value.shape[-1]
        value = ops.window(
            value, *starts, shape=axes.padded(dims), steps=(1,) * x.ndim, overhang=grows
        )
    return new_array(value, dims)


def _complex(x: Tracer, n: int, norm: str | None, *, inverse: bool = False) -> Tracer:
    if norm not in _FORWARD_POWERS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    x = _resized(operations.asarray(x, complex_dtype(dtypes.inexact(x.dtype))), n)
    found = new_array(ops.fft(x.value, inverse=inverse), x.dims)
    power = _FORWARD_POWERS[norm]
    return found * math.pow(n, power if inverse else -power) if power else found


def _from_real(x: Tracer, n: int, norm: str | None, *, inverse: bool = False) -> Tracer:
    if kind(x.dtype) == "c":
        raise TypeError("a real transform cannot take complex input")
    return _complex(x, n, norm, inverse=inverse)[..., : n // 2 + 1]


def _to_real(x: Tracer, n: int, norm: str | None, *, inverse: bool = False) -> Tracer:
    half = _resized(x, n // 2 + 1)
    whole = operations.concatenate([half, conjugate(half[..., (n - 1) // 2 : 0 : -1])], x.ndim - 1)
    found = _complex(whole, n, norm, inverse=inverse).real
    return operations.asarray(found, real_dtype(dtypes.inexact(x.dtype)))


def _along(transform: Transform, x: Tracer, n: int | None, axis: int, norm: str | None) -> Tracer:
    x = to_last(x, axis)
    if n is None:
        if axes.is_ragged(x.dims[-1:]):
            raise unsupported("A Fourier transform whose length depends on the data")
        n = 2 * (x.shape[-1] - 1) if transform in (_HFFT, _IRFFT) else x.shape[-1]
    if (n := operator.index(n)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    return from_last(transform(x, n, norm), axis)


def _register_line(function: Any, transform: Transform) -> None:
    @implements(function)
    def line(
        a: Array, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array = None
    ) -> Tracer:
        return check_out(out, _along(transform, operations.asarray(a), n, axis, norm))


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
        sizes = [a.shape[axis] if n == -1 else n for n, axis in zip(given, along)]
        steps = list(zip([*[others] * (len(along) - 1), last], sizes, along))
        for transform, n, axis in steps if last is _IRFFT else reversed(steps):
            a = _along(transform, a, n, axis, norm)
        return check_out(out, a)


_FFT, _RFFT, _HFFT = _complex, _from_real, _to_real
_IFFT, _IHFFT, _IRFFT = (functools.partial(f, inverse=True) for f in (_FFT, _RFFT, _HFFT))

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
    n = operator.index(n)
    return ((operations.arange(n) + n // 2) % n - n // 2) * (1.0 / (n * d))


@implements(np.fft.rfftfreq)
def rfftfreq(n: int, d: Array = 1.0) -> Tracer:
    n = operator.index(n)
    return operations.arange(n // 2 + 1) * (1.0 / (n * d))
