"""`scipy.ndimage`: linear filters, and linear interpolation.

Images of integers are left to SciPy, since truncating a sum makes its last bit matter.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import where
from rlx.ir.types import FLOAT64, INT64
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.routines import with_routine
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core import guesses
from rlx.trace.core.coverage import NotCovered
from rlx.trace.core.known import peek
from rlx.trace.numpy.elementary import isfinite
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy.routines import (
    Formula,
    any_of,
    decided,
    fixed_shape,
    has_no_elements,
    windowed_sum,
)
from rlx.transforms.common import held

#: NumPy's name for each way of extending an image beyond its edges.
_PADDINGS: dict[str, Any] = {
    **dict.fromkeys(("reflect", "grid-mirror"), "symmetric"),
    **dict.fromkeys(("constant", "grid-constant"), "constant"),
    **dict.fromkeys(("wrap", "grid-wrap"), "wrap"),
    "nearest": "edge",
    "mirror": "reflect",
}
#: A Gaussian no wider than this leaves its axis alone.
_NO_WIDTH = 1e-15
#: From this width on, SciPy's running sum is quicker than adding up each window.
_WIDE_WINDOW = 48


def _image(name: str, input: Array, output: Any) -> tuple[Tracer, np.dtype]:
    """The image, and the dtype of the result."""
    x = operations.asarray(input)
    is_dtype = output is None or isinstance(output, type | np.dtype)
    dtype = np.dtype(output) if is_dtype and output is not None else x.dtype
    if not is_dtype or dtype.char not in "fd" or x.dtype.char not in "fdbBhHiIlL":
        raise NotCovered(f"scipy.ndimage.{name}", "an `output` array, or a result but real floats")
    if not x.ndim or has_no_elements(x):
        raise NotCovered(f"scipy.ndimage.{name}", "no axes or no elements")
    return x, dtype


def _real(name: str, x: Array) -> Array:
    if (x := operations.asarray(x)).dtype.kind == "c":
        raise NotCovered(f"scipy.ndimage.{name}", "complex numbers")
    return operations.asarray(x, FLOAT64)


def _each(option: Any, count: int) -> list[Any]:
    """An option for each of `count` axes."""
    is_sequence = isinstance(option, list | tuple) or getattr(option, "ndim", 0) > 0
    if len(options := list(option) if is_sequence else [option] * count) != count:
        raise RuntimeError("sequence argument must have length equal to input rank")
    return options


def _axes(x: Tracer, axes: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)


def _padded(x: Tracer, sizes: Sequence[int], origins: Sequence[int], mode: str, cval: Array) -> Any:
    """`x` in float64, with the margins that windows of these sizes need."""
    if not isinstance(mode, str) or mode not in _PADDINGS:
        raise RuntimeError("boundary mode not supported")
    margins = [(k // 2 + origin, (k - 1) // 2 - origin) for k, origin in zip(sizes, origins)]
    if min(map(min, margins)) < 0:
        raise ValueError(
            "Invalid origin; it must satisfy -(size // 2) <= origin <= (size - 1) // 2"
        )
    fill: Any = {"constant_values": _real("filters", cval)} if "constant" in mode else {}
    return np.pad(operations.asarray(x, FLOAT64), margins, _PADDINGS[mode], **fill)


def _on_axis(x: Tracer, axis: int, option: int, others: int) -> list[int]:
    axis = normalize_axis_index(axis, x.ndim)
    return [operator.index(option) if i == axis else others for i in range(x.ndim)]


def _along(
    x: Tracer,
    weights: Array,
    axis: int,
    dtype: np.dtype,
    mode: str,
    cval: Array,
    origin: int = 0,
    product: Formula = ops.multiply,
) -> Tracer:
    sizes = _on_axis(x, axis, len(weights), 1)
    padded = _padded(x, sizes, _on_axis(x, axis, origin, 0), mode, cval)
    kernel = operations.asarray(weights, FLOAT64).reshape(sizes)
    return operations.asarray(windowed_sum(padded, kernel, product), dtype)


def _reversed_origin(size: int, origin: Any) -> int:
    return -operator.index(origin) - (size % 2 == 0)


def _filter_line(
    is_convolution: bool,
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Array = 0.0,
    origin: int = 0,
) -> Tracer:
    (x, dtype), weights = _image("correlate1d", input, output), _real("correlate1d", weights)
    if weights.ndim != 1 or not len(weights):
        raise RuntimeError("no filter weights given")
    if is_convolution:
        weights, origin = weights[::-1], _reversed_origin(len(weights), origin)
    return _along(x, weights, axis, dtype, mode, cval, origin)


def _skipping_zeros(x: Value, weight: Value) -> Value:
    """A product in which a weight of zero hides even a NaN."""
    return where(ops.equal(held(weight), 0), ops.scale(x, weight), x * weight)


def _ignoring_tiny(weight: Value) -> Value:
    """SciPy skips the weights that are below one ulp. They keep their derivatives."""
    is_kept = ops.absolute(held(weight)) > float(np.finfo(FLOAT64).eps)
    return where(is_kept, weight, where(isfinite(held(weight)), weight - held(weight), 0))


def _filter(
    is_convolution: bool,
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: Array = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Tracer:
    (x, dtype), weights = _image("correlate", input, output), _real("correlate", weights)
    along, sizes = _axes(x, axes), fixed_shape(weights, "correlate")
    if len(sizes) != len(along) or 0 in sizes or list(along) != sorted(along):
        raise NotCovered("scipy.ndimage.correlate", "these axes, or weights of this shape")
    origins = [*map(operator.index, _each(origin, len(along)))]
    if is_convolution:
        weights, origins = np.flip(weights), [*map(_reversed_origin, sizes, origins)]
    whole = [dict(zip(along, sizes)).get(axis, 1) for axis in range(x.ndim)]
    if any(decided(k > 2 * n) for k, n in zip(whole, x.shape)):
        raise NotCovered("scipy.ndimage.correlate", "weights over twice as wide as the image")
    origins = [dict(zip(along, origins)).get(axis, 0) for axis in range(x.ndim)]
    kernel = operations.pointwise(_ignoring_tiny, weights.reshape(whole))
    known = peek(kernel.value)
    product = ops.multiply if known is not None and known.all() else _skipping_zeros
    found = windowed_sum(_padded(x, whole, origins, mode, cval), kernel, product)
    return operations.asarray(found, dtype)


for _name, _is_convolution in (("correlate", False), ("convolve", True)):
    implements(f"scipy.ndimage.{_name}", exact_order=True)(
        functools.partial(_filter, _is_convolution)
    )
    implements(f"scipy.ndimage.{_name}1d", exact_order=True)(
        functools.partial(_filter_line, _is_convolution)
    )


def _gaussian(sigma: Array, order: int, truncate: Array, radius: Any) -> tuple[Array, Formula]:
    """The weights, and how to multiply by them. A width that the data decides leaves zeros."""
    if order < 0 or (radius is not None and operator.index(radius) < 0):
        raise ValueError("order and radius must be non-negative")
    reach = operations.asarray(truncate * sigma + 0.5 if radius is None else radius)
    operations.check_all((reach > -1) & (reach < 2**31), lambda: ValueError("invalid radius"))
    reach = operations.asarray(np.maximum(reach, 0), INT64)
    known = peek(reach.value)
    room = guesses.bound(reach.value, 4, "the filter's radius") if known is None else int(known)
    places = room - operations.arange(2 * room + 1)
    scores = places / sigma
    weights = np.where(abs(places) <= reach, np.exp(-scores * scores / 2), 0)
    # The derivatives of a Gaussian are its products with Hermite's polynomials.
    before, hermite = 0, 1
    for degree in range(order):
        before, hermite = hermite, scores * hermite - degree * before
    weights = weights / weights.sum() * hermite * (-1 / sigma) ** order
    return weights, _skipping_zeros if known is None else ops.multiply


@implements("scipy.ndimage.gaussian_filter1d", exact_order=True)
def gaussian_filter1d(
    input: Array,
    sigma: Array,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Array = 0.0,
    truncate: Array = 4.0,
    *,
    radius: Any = None,
) -> Tracer:
    x, dtype = _image("gaussian_filter1d", input, output)
    if dtypes.is_python(sigma):
        operations.check_all(sigma != 0, lambda: ZeroDivisionError("float division by zero"))
    sigma = _real("gaussian_filter", sigma)
    weights, product = _gaussian(sigma[()], operator.index(order), truncate, radius)
    return _along(x, weights, axis, dtype, mode, cval, product=product)


@implements("scipy.ndimage.gaussian_filter", exact_order=True)
def gaussian_filter(
    input: Array,
    sigma: Array,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Array = 0.0,
    truncate: Array = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Tracer:
    x, dtype = _image("gaussian_filter", input, output)
    along = _axes(x, axes)
    for axis, width, *options in zip(
        along, *(_each(y, len(along)) for y in (sigma, order, mode, radius))
    ):
        is_wide = (width := _real("gaussian_filter", width)[()]) > _NO_WIDTH
        if (known := peek(is_wide.value)) is None or known:
            width = np.where(is_wide, width, 1)
            found = gaussian_filter1d(
                x, width, axis, options[0], dtype, options[1], cval, truncate, radius=options[2]
            )
            x = operations.asarray(np.where(is_wide, found, operations.asarray(x, dtype)))
    return arranging.copy(operations.asarray(x, dtype))


@implements("scipy.ndimage.uniform_filter1d", exact_order=True)
def uniform_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Array = 0.0,
    origin: int = 0,
) -> Tracer:
    x, dtype = _image("uniform_filter1d", input, output)
    size, axis, origin = map(operator.index, (size, axis, origin))
    if size < 1:
        raise RuntimeError("incorrect filter size")

    def on_host(out: np.ndarray, x: np.ndarray, cval: np.ndarray) -> None:
        scipy.ndimage.uniform_filter1d(x, size, axis, out, mode, float(cval), origin)

    def compute(x: Tracer, cval: Tracer) -> Array:
        sizes = _on_axis(x, axis, size, 1)
        padded = _padded(x, sizes, _on_axis(x, axis, origin, 0), mode, cval)
        means = windowed_sum(padded, operations.asarray(np.ones(sizes))) / size

        def spread() -> list[Value]:
            """SciPy keeps a running sum, which never recovers from an infinity or a NaN."""
            is_lost = np.moveaxis(~np.isfinite(padded), axis, 0)[: x.shape[axis]]
            is_late = np.moveaxis(np.cumsum(is_lost, 0) > is_lost, 0, axis)
            return [operations.asarray(np.where(is_late, math.nan, means)).value]

        (found,) = ir.cond(
            any_of(~isfinite(operations.masked(means, 0))), spread, lambda: [means.value]
        )
        return operations.asarray(new_array(found, means.dims), dtype)

    cval = _real("uniform_filter", cval)
    if size < _WIDE_WINDOW:
        return compute(x, cval)
    fixed_shape(x, "uniform_filter1d")
    return with_routine(on_host, compute, x, cval)


@implements("scipy.ndimage.uniform_filter", exact_order=True)
def uniform_filter(
    input: Array,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Array = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Tracer:
    x, dtype = _image("uniform_filter", input, output)
    along = _axes(x, axes)
    for axis, side, way, shift in zip(along, *(_each(y, len(along)) for y in (size, mode, origin))):
        if side > 1:
            x = uniform_filter1d(x, int(side), axis, dtype, way, cval, shift)
    return arranging.copy(operations.asarray(x, dtype))


@implements("scipy.ndimage.laplace", exact_order=True)
def laplace(
    input: Array, output: Any = None, mode: Any = "reflect", cval: Array = 0.0, *, axes: Any = None
) -> Tracer:
    x, dtype = _image("laplace", input, output)
    along = _axes(x, axes)
    terms = [
        _along(x, [1, -2, 1], axis, dtype, way, cval)
        for axis, way in zip(along, _each(mode, len(along)))
    ]
    return functools.reduce(operator.add, terms) if terms else operations.astype(x, dtype)


def _edges(
    smoothing: list[int],
    input: Array,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Array = 0.0,
) -> Tracer:
    x, dtype = _image("sobel", input, output)
    axis, modes = normalize_axis_index(axis, x.ndim), _each(mode, x.ndim)
    for other in sorted(range(x.ndim), key=lambda other: other != axis):
        x = _along(x, [-1, 0, 1] if other == axis else smoothing, other, dtype, modes[other], cval)
    return x


implements("scipy.ndimage.sobel", exact_order=True)(functools.partial(_edges, [1, 2, 1]))
implements("scipy.ndimage.prewitt", exact_order=True)(functools.partial(_edges, [1, 1, 1]))


def _folded(i: Value, period: int, turn: int) -> Value:
    """An index that goes up and then down again, as `turn - i`."""
    i %= max(period, 1)
    return where(2 * i > turn, turn - i, i)


#: From any index and a length, the index that lies within it.
_INDICES: dict[str, Callable[[Value, int], Value]] = {
    **dict.fromkeys(("reflect", "grid-mirror"), lambda i, n: _folded(i, 2 * n, 2 * n - 1)),
    **dict.fromkeys(("mirror", "constant", "wrap"), lambda i, n: _folded(i, 2 * n - 2, 2 * n - 2)),
    "nearest": lambda i, n: ops.minimum(ops.maximum(i, 0), n - 1),
    "grid-wrap": lambda i, n: i % n,
    "grid-constant": lambda i, n: i,
}


def _neighbours(place: Value, length: int, mode: str) -> list[tuple[Value, Value]]:
    """The two samples around each place along one axis, with their weights."""
    fixed, last = held(place), length - 1
    if mode == "wrap" and last:  # The first sample and the last are one.
        turns = where(fixed < 0, ops.ceil(fixed / last) - 1, ops.floor(fixed / last))
        place -= where((fixed < 0) | (fixed > last), turns * last, 0)
    elif mode in ("nearest", "grid-constant"):
        place = where(fixed < -2, -2, where(fixed > length, length, place))
    below = ops.floor(held(place))
    if mode in ("constant", "wrap"):  # At the last sample, the only slope is that before it.
        below = where(ops.equal(below, last) & (below > 0), below - 1, below)
    index, share = ir.astype(where(isfinite(below), below, 0), INT64), place - below
    return [(_INDICES[mode](index, length), 1 - share), (_INDICES[mode](index + 1, length), share)]


@implements("scipy.ndimage.map_coordinates", exact_order=True)
def map_coordinates(
    input: Array,
    coordinates: Array,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Array = 0.0,
    prefilter: bool = True,
) -> Tracer:
    (x, dtype), places = (
        _image("map_coordinates", input, output),
        _real("map_coordinates", coordinates),
    )
    if order != 1 or mode not in _INDICES or places.ndim < 2 or places.dims[0] != x.ndim:
        raise NotCovered("scipy.ndimage.map_coordinates", "an order but 1, or these coordinates")
    image = operations.static(x, "map_coordinates")

    def interpolate(fill: Value, *places: Value) -> Value:
        total, is_known = ir.zeros(fill.type), ir.full(ir.Type(np.dtype(bool), fill.shape), True)
        for corner in itertools.product(
            *(_neighbours(*pair, mode) for pair in zip(places, x.shape))
        ):
            term = ir.astype(ops.gather(image, *(index for index, _ in corner)), FLOAT64)
            for (index, _), length in zip(corner, x.shape) if mode == "grid-constant" else ():
                term = where((index < 0) | (index >= length), fill, term)
            total += functools.reduce(ops.multiply, (weight for _, weight in corner), term)
        for place, length in zip(map(held, places), x.shape):
            is_known &= (
                (place >= 0) & (place <= length - 1) if mode == "constant" else isfinite(place)
            )
        return total if mode in ("nearest", "grid-constant") else where(is_known, total, fill)

    found = operations.pointwise(interpolate, _real("map_coordinates", cval), *places)
    return arranging.copy(operations.asarray(found, dtype))
