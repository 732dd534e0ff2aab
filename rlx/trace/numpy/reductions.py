"""Sums, extremes, moments and the other reductions along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import BOOL, FLOAT32, HALVES, INT64, kind, real_dtype
from rlx.trace.arrays import arranging, dtypes, operations, repacking
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.extremes import assume_positions
from rlx.trace.arrays.tracer import Tracer, result, size_of, supported_dtype
from rlx.trace.numpy.conversion import check_cast, flat
from rlx.trace.numpy.folds import MISSING, fold, for_out, require_elements
from rlx.trace.numpy.registry import Array, implements, since


def chosen_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def one_axis(a: Array, axis: Any) -> tuple[Tracer, int]:
    """The array and axis for a function that flattens its argument when given no axis."""
    a = operations.asarray(a)
    if axis is None or not a.ndim:
        a = flat(a)
    return a, normalize_axis_index(0 if axis is None else axis, a.ndim)


def _total(function: np.ufunc) -> Callable[..., Tracer]:
    def total(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = MISSING,
        where: Any = True,
    ) -> Tracer:
        return fold(function, a, axis, dtype, out, keepdims, initial, where)

    return total


def extreme_by(function: np.ufunc) -> Callable[..., Tracer]:
    def extreme(
        a: Array,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = MISSING,
        where: Any = True,
    ) -> Tracer:
        return fold(function, a, axis, None, out, keepdims, initial, where)

    return extreme


def _verdict(function: np.ufunc) -> Callable[..., Tracer]:
    def verdict(
        a: Array, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Tracer:
        return fold(function, a, axis, BOOL, out, keepdims, where=where)

    return verdict


sum_ = implements(np.sum, method="sum")(_total(np.add))
prod = implements(np.prod, method="prod")(_total(np.multiply))
max_ = implements(np.max, np.amax, method="max")(extreme_by(np.maximum))
min_ = implements(np.min, np.amin, method="min")(extreme_by(np.minimum))
implements(np.any, method="any")(_verdict(np.logical_or))
implements(np.all, method="all")(_verdict(np.logical_and))


@implements(np.ptp)
def ptp(a: Array, axis: Any = None, out: Any = None, keepdims: bool = False) -> Array:
    x = operations.asarray(a)
    before = arranging.copy(x) if since("2.6") else x  # `out` may be a part of it.
    return np.subtract(np.max(x, axis, out, keepdims), min_(before, axis, None, keepdims))


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return sum_(operations.asarray(a, BOOL), axis, keepdims=keepdims)


def _count(a: Tracer, along: tuple[int, ...], keepdims: bool, where: Any) -> Any:
    """How many elements each result of a reduction stands for."""
    if where is True:
        return size_of(axes.product([a.dims[axis] for axis in along]))
    return sum_(arranging.broadcast_to(operations.asarray(where), a.dims), along, keepdims=keepdims)


def _divided(total: Tracer, count: Any) -> Tracer:
    """`total / count`, without the count widening the dtype."""
    return total / operations.asarray(count, real_dtype(dtypes.inexact(total.dtype)))


def _moment_dtypes(a: Tracer, dtype: Any) -> tuple[np.dtype, np.dtype]:
    """The dtype in which a mean is worked out, and the one that it is given in."""
    given = dtypes.inexact(a.dtype) if dtype is None else supported_dtype(dtype)
    return FLOAT32 if given in HALVES else given, given


@implements(np.mean, method="mean")
def mean(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    a = operations.asarray(a)
    along, (working, given) = chosen_axes(axis, a.ndim), _moment_dtypes(a, dtype)
    total = sum_(a, along, working, keepdims=keepdims, where=where)
    return for_out(_divided(total, _count(a, along, keepdims, where)), out, given)


def squared_size(x: Tracer) -> Tracer:
    """`abs(x) ** 2`, with no square root on the way."""
    return x.real * x.real + x.imag * x.imag if kind(x.dtype) == "c" else x * x


def _spread(
    finish: Callable[[Tracer], Tracer],
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Array = None,
    correction: Any = None,
) -> Tracer:
    if correction is not None:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = correction
    a = operations.asarray(a)
    along, (working, given) = chosen_axes(axis, a.ndim), _moment_dtypes(a, dtype)
    if mean is None:
        total = sum_(a, along, working, keepdims=True, where=where)
        mean = operations.asarray(_divided(total, _count(a, along, True, where)), working)
    elif dtype is None and kind(a.dtype) in "fc":
        given = (a - mean).dtype
    squares = squared_size(operations.widened(a) - mean)
    natural = dtype is None and kind(a.dtype) in "fc"
    total = sum_(squares, along, None if natural else working, keepdims=keepdims, where=where)
    freedom = np.maximum(_count(a, along, keepdims, where) - ddof, 0)
    given = real_dtype(given) if dtype is None else given
    found = finish(_divided(total, freedom))
    if finish is np.sqrt and found.ndim:  # NumPy takes the root in place.
        check_cast(found.dtype, given if out is None else out.dtype, "same_kind")
    return for_out(found, out, given)


var = implements(np.var, method="var")(functools.partial(_spread, lambda variance: variance))
std = implements(np.std, method="std")(functools.partial(_spread, np.sqrt))


def _position(
    extreme: Callable[..., Tracer],
    a: Array,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: bool = False,
) -> Tracer:
    """The first position that holds the extreme, or a NaN."""
    a = operations.asarray(a)
    if axis is None and axes.is_ragged(a.dims[1:]):  # Flattening it would take a copy.
        x, along, places = a, tuple(range(a.ndim)), repacking.flat_positions(a.dims)
    else:
        x, axis = one_axis(a, axis)
        along, places = (axis,), ir.positions(axes.padded(x.dims), axis)
    require_elements(x, along, "attempt to get the position of an extreme of an empty sequence")
    best = extreme(x, along, keepdims=True)
    if kind(x.dtype) != "c":  # A GPU finds both in one pass, if they are of the same elements.
        fill = ops.identity(ops.maximum if extreme is max_ else ops.minimum, x.dtype)
        x = result(operations.masked(x, fill, along), x.dims)
    hits, last = (x == best) | np.isnan(x), math.prod(places.shape[i] for i in along) - 1
    candidates = result(ops.where(hits.value, places, last), x.dims)
    first = operations.reduce(candidates, ops.minimum, along).value
    if axes.is_ragged(x.dims[i] for i in along):  # After an error, it may have found nothing.
        first = ops.minimum(first, last)
    integers.assume(first, 0, last)
    dims = x.dims[: along[0]] + x.dims[along[-1] + 1 :]
    if keepdims:
        dims = (*dims[: along[0]], *[1] * (a.ndim - len(dims)), *dims[along[0] :])
    first = ir.reshape_to(first, axes.padded(dims))
    if dims and len(along) == 1:
        assume_positions(first, dims, x.dims[along[0]])
    found = for_out(result(first, dims), out)
    check_cast(found.dtype, INT64, "safe")
    return found


argmax = implements(np.argmax, method="argmax")(functools.partial(_position, max_))
argmin = implements(np.argmin, method="argmin")(functools.partial(_position, min_))
