"""`scipy.signal`: convolutions, correlations and recursive filters."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.fft
import scipy.signal
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rlx import ir
from rlx.ir import Value, ops
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.dims import padded
from rlx.trace.arrays.routines import with_routine
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.products import conjugate
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.shapes import moveaxis
from rlx.trace.scipy.routines import decided, fixed_shape, has_no_elements, windowed_sum
from rlx.transforms.common import align_left, get_row, set_row, shift

_BOUNDARIES: dict[str, Any] = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}
#: From this many samples on, SciPy's recursive filter repays the cost of calling it.
_LEAST_FOR_SCIPY = 256


def _pair(name: str, in1: Array, in2: Array, mode: str, axes: Any = None) -> tuple[Tracer, Tracer]:
    """Two arrays of one rank and dtype. In "valid" mode the first is the larger along `axes`."""
    a, b = operations.asarray(in1), operations.asarray(in2)
    dtype, is_empty = dtypes.promote(a.dtype, b.dtype), has_no_elements(a) or has_no_elements(b)
    if a.ndim != b.ndim or not a.ndim or is_empty or dtype.char not in "ilfdFD":
        raise NotCovered(f"scipy.signal.{name}", "narrow dtypes, no elements, or ranks that differ")
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    excess = [a.shape[axis] - b.shape[axis] for axis in (range(a.ndim) if axes is None else axes)]
    if mode == "valid" and any(decided(x < 0) for x in excess):
        if any(decided(x > 0) for x in excess):
            raise ValueError(
                "For 'valid' mode, one must be at least as large as the other in every dimension"
            )
        a, b = b, a
    return operations.asarray(a, dtype), operations.asarray(b, dtype)


def _directly(
    image: Tracer, kernel: Array, mode: str, padding: Any = "constant", late: int = 0, **fill: Any
) -> Tracer:
    """With `late`, a "same" result that cannot be centred starts one later."""
    margins = {
        "full": [(k - 1, k - 1) for k in kernel.shape],
        "same": [((k - late) // 2, (k - 1 + late) // 2) for k in kernel.shape],
        "valid": [(0, 0)] * kernel.ndim,
    }
    return windowed_sum(np.pad(image, margins[mode], padding, **fill), np.flip(kernel))


def _by_transforms(a: Array, b: Array, mode: str, along: Sequence[int]) -> Array:
    is_real = a.dtype.kind != "c"
    forward, back = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
    full = [
        n + k - 1 if axis in along else max(n, k)
        for axis, (n, k) in enumerate(zip(a.shape, b.shape))
    ]
    sizes = [scipy.fft.next_fast_len(full[axis], is_real) for axis in along]
    found = (
        back(forward(a, sizes, along) * forward(b, sizes, along), sizes, along) if along else a * b
    )
    valid = [
        n - k + 1 if axis in along else full[axis]
        for axis, (n, k) in enumerate(zip(a.shape, b.shape))
    ]
    wanted = {"full": full, "same": a.shape, "valid": valid}[mode]
    return found[tuple(slice((n - k) // 2, (n + k) // 2) for n, k in zip(full, wanted))]


def _fftconvolve(name: str, in1: Array, in2: Array, mode: str = "full", axes: Any = None) -> Tracer:
    a, b = operations.asarray(in1), operations.asarray(in2)
    _pair(name, a, b, "full")
    along = normalize_axis_tuple(range(a.ndim) if axes is None else axes, a.ndim)
    sides = list(zip(*(fixed_shape(x, name) for x in (a, b))))
    fits = all(axis in along or n == k or 1 in (n, k) for axis, (n, k) in enumerate(sides))
    is_inexact = all(x.dtype.char in "fdFD" for x in (a, b))
    if not along or a.ndim != b.ndim or not fits or any(1 in sides[axis] for axis in along):
        raise NotCovered(f"scipy.signal.{name}", "these shapes")
    a, b = (
        x if is_inexact else operations.asarray(x, dtypes.promote(x.dtype, np.dtype(float)))
        for x in (a, b)
    )

    def on_host(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        out[...] = getattr(scipy.signal, name)(a, b, mode, along)

    compute = functools.partial(_by_transforms, mode=mode, along=along)
    return with_routine(on_host, compute, *_pair(name, a, b, mode, along))


for _name in ("fftconvolve", "oaconvolve"):
    implements(f"scipy.signal.{_name}")(functools.partial(_fftconvolve, _name))


@implements("scipy.signal.convolve")
def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    a, b = _pair("convolve", in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    if method == "auto":  # Of floats it reads only the shapes.
        blanks = (np.broadcast_to(0.0, padded(x.dims)) for x in (a, b))
        method = scipy.signal.choose_conv_method(*blanks, mode)
    if method == "fft" and a.dtype.kind in "fc":
        return _fftconvolve("fftconvolve", a, b, mode)
    if a.ndim == 1 and (mode != "same" or decided(a.size >= b.size)):
        return np.convolve(a, b, mode)  # type: ignore[call-overload]
    return _directly(a, b, mode)


@implements("scipy.signal.correlate")
def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    return convolve(
        in1, conjugate(operations.asarray(np.flip(operations.asarray(in2)))), mode, method
    )


def _in_a_plane(
    is_correlation: bool,
    in1: Array,
    in2: Array,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: Array = 0,
) -> Tracer:
    in2 = operations.asarray(in2)
    image, kernel = _pair(
        "convolve2d", in1, np.flip(conjugate(in2)) if is_correlation else in2, mode
    )
    if image.ndim != 2:
        raise ValueError("convolve2d inputs must both be 2-D arrays")
    is_wide = boundary == "symm" and any(decided(k > n) for k, n in zip(kernel.shape, image.shape))
    if boundary not in _BOUNDARIES or is_wide or np.ndim(fillvalue):
        raise NotCovered("scipy.signal.convolve2d", "this boundary")
    fill: Any = {"constant_values": fillvalue} if boundary == "fill" else {}
    return _directly(image, kernel, mode, _BOUNDARIES[boundary], is_correlation, **fill)


implements("scipy.signal.convolve2d", exact_order=True)(functools.partial(_in_a_plane, False))
implements("scipy.signal.correlate2d", exact_order=True)(functools.partial(_in_a_plane, True))


def _recur(b: Value, a: Value, x: Value, delays: Value) -> Value:
    """The transposed direct form II along the first axis: the outputs, and then the last delays."""
    first = get_row(b, 0)
    b, a = (align_left(ir.slice_axis(y, 0, 1, delays.shape[0]), x.ndim) for y in (b, a))

    def step(trip: Value, y: Value, delays: Value) -> list[Value]:
        sample = get_row(x, trip)
        output = get_row(delays, 0) + first * sample
        return [set_row(y, trip, output), shift(delays, 0, -1) + b * sample - a * output]

    return ops.concatenate(*ir.repeat(x.shape[0], step, [ir.zeros(x.type), delays]), axis=0)


@implements("scipy.signal.lfilter")
def lfilter(b: Array, a: Array, x: Array, axis: int = -1, zi: Array = None) -> Any:
    given: list[Array] = [
        *map(np.atleast_1d, map(operations.asarray, (b, a))),
        operations.asarray(x),
    ]
    given += [] if zi is None else [operations.asarray(zi)]
    dtype = dtypes.promote(*(y.dtype for y in given))
    shapes = [fixed_shape(y, "lfilter") for y in given]
    is_plain = all(y and 0 not in y for y in shapes) and len(shapes[0]) == len(shapes[1]) == 1
    if dtype.char not in "fdFD" or not is_plain:
        raise NotCovered("scipy.signal.lfilter", "integers, or arrays of these shapes")
    b, a, x, *start = (operations.asarray(y, dtype) for y in given)
    axis, order = normalize_axis_index(operator.index(axis), x.ndim), max(len(a), len(b)) - 1
    shape = (*x.shape[:axis], order, *x.shape[axis + 1 :])
    if start and start[0].shape != shape:
        raise NotCovered("scipy.signal.lfilter", "a `zi` that would broadcast")
    if len(a) > 1:
        operations.check_all(a[0] != 0, lambda: ValueError("BUG: filter coefficient a[0] == 0"))
        a = np.where(a[0] == 0, 1, a)  # SciPy's routine may still run, and must not raise.
    count, delays = x.shape[axis], start[0] if start else operations.full(shape, 0, dtype)

    def on_host(out: np.ndarray, b: Any, a: Any, x: np.ndarray, delays: np.ndarray) -> None:
        np.concatenate(scipy.signal.lfilter(b, a, x, axis, delays), axis, out=out)

    def compute(b: Array, a: Array, x: Array, delays: Array) -> Array:
        b, a = (np.pad(y / a[0], (0, order + 1 - len(y))) for y in (b, a))
        lines = (moveaxis(y, axis, 0).value for y in (x, delays))
        return moveaxis(new_array(_recur(b.value, a.value, *lines)), 0, axis)

    if len(a) == 1:
        taps = (b / a[0]).reshape([len(b) if i == axis else 1 for i in range(x.ndim)])
        found = _directly(x, taps, "full")
        found[(*[slice(None)] * axis, slice(order))] += delays
    elif x.size < _LEAST_FOR_SCIPY:
        found = compute(b, a, x, delays)
    else:
        found = with_routine(on_host, compute, b, a, x, delays)
    y, last = (part.copy() for part in np.split(found, [count], axis))
    return y if zi is None else (y, last)
