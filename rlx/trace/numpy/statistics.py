"""Weighted means, covariances, and the statistics that need the data in order."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import BOOL, FLOAT64, INT64, kind, real_dtype
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array, result, supported_dtype
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.numpy.conversion import as_ndarray, check_cast
from rlx.trace.numpy.folds import for_out, merged_first
from rlx.trace.numpy.pointwise import each_part
from rlx.trace.numpy.reductions import chosen_axes
from rlx.trace.numpy.registry import Array, implements


def _fitted_weights(weights: Array, a: Tracer, axis: Any) -> Tracer:
    """Weights that are given for all elements, or for those along `axis`, with `a`'s axes."""
    weights = operations.asarray(weights)
    ragged = axes.is_ragged((*a.dims, *weights.dims))
    whole = weights.dims == a.dims or (ragged and weights.ndim == a.ndim and np.ndim(axis) == 0)
    if not whole and axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    along = chosen_axes(None if whole else axis, a.ndim)
    message = "Shape of weights must be consistent with shape of a along specified axis."
    for given, wanted in zip(
        (weights.ndim, *weights.dims), (len(along), *(a.dims[i] for i in along))
    ):
        axes.agree(given, wanted, message)
    sources = [along.index(i) if i in along else None for i in range(a.ndim)]
    dims = tuple(dim if i in along else 1 for i, dim in enumerate(a.dims))
    return weights.viewed(weights.map.picked(sources, dims))


@implements(np.average)
def average(
    a: Array,
    axis: Any = None,
    weights: Array = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = operations.asarray(a)
    along = chosen_axes(axis, a.ndim)
    if weights is None:
        mean = np.mean(a, along, keepdims=keepdims)
        total = operations.asarray(a.size / mean.size, mean.dtype)
    else:
        weights = _fitted_weights(weights, a, axis)
        dtype = dtypes.promote(dtypes.inexact(a.dtype), weights.dtype)
        total = np.sum(weights, along, dtype, keepdims=keepdims)
        message = "Weights sum to zero, can't be normalized"
        operations.check_all(total != 0, lambda: ZeroDivisionError(message))
        mean = np.sum(np.multiply(a, weights, dtype=dtype), along, keepdims=keepdims) / total
    return (mean, np.positive(arranging.broadcast_to(total, mean.dims))) if returned else mean


def _variables(data: Tracer, transposed: bool) -> Tracer:
    """One variable in each row."""
    if data.ndim > 2:
        raise ValueError("the data have more than 2 dimensions")
    rows = arranging.reshape(data, (1, 1, *data.dims)[-2:])
    return arranging.transpose(rows, (1, 0)) if transposed else rows


def _observation_weights(weights: Array, name: str, x: Tracer) -> Tracer:
    weights = operations.asarray(weights, FLOAT64)
    if name == "fweights":
        operations.check_all(
            weights == np.rint(weights), lambda: TypeError("fweights must be integer")
        )
    mismatch = f"{name} must hold one weight for each observation"
    fits = weights.ndim == 1 and weights.shape[0] == x.shape[1]
    operations.check_all(fits, lambda: RuntimeError(mismatch))
    operations.check_all(~(weights < 0), lambda: ValueError(f"{name} cannot be negative"))
    return weights


@implements(np.cov)
def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Any:
    ddof = int(not bias) if ddof is None else ddof
    operations.check_all(ddof % 1 == 0, lambda: ValueError("ddof must be integer"))
    m = operations.asarray(m)
    parts = [_variables(m, not rowvar and m.ndim != 1)]
    if parts[0].dims[0] == 0:
        return np.empty((0, 0))
    if y is not None:
        y = operations.asarray(y)
        parts.append(_variables(y, not rowvar and y.ndim == 2 and y.dims[0] != 1))
    usual = dtypes.promote(FLOAT64, *(part.dtype for part in parts))
    x = arranging.concatenate(parts, 0, usual if dtype is None else supported_dtype(dtype))
    named = {"fweights": fweights, "aweights": aweights}
    given = [_observation_weights(w, name, x) for name, w in named.items() if w is not None]
    weights: Array = functools.reduce(operator.mul, given) if given else None
    centre = x.mean(1, keepdims=True) if weights is None else average(x, 1, weights, keepdims=True)
    x = np.subtract(x, centre, dtype=x.dtype)
    total = x.shape[1] if weights is None else np.sum(weights)
    if aweights is not None:
        ddof = ddof * np.sum(weights * given[-1]) / total
    weighted = np.conjugate(x if weights is None else x * weights)
    sums = operations.matmul(
        operations.asarray(x, weighted.dtype), arranging.transpose(weighted, (1, 0))
    )
    c = sums / operations.asarray(np.maximum(total - ddof, 0), real_dtype(sums.dtype))
    return np.squeeze(c)


@implements(np.corrcoef)
def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = operations.asarray(cov(x, y, rowvar, dtype=dtype))
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    return each_part(lambda part: np.clip(part, -1, 1), c / deviations[:, None] / deviations)


class _Sample:
    """The data in ascending order along a first axis, which stands for all those reduced."""

    def __init__(self, a: Tracer, axis: Any, skip_nan: bool) -> None:
        self.along, self.dims = sorted(chosen_axes(axis, a.ndim)), a.dims
        self.unsorted = merged_first(a, self.along)
        self.ordered: Array = np.sort(self.unsorted, axis=0)
        self.count = self.ordered.shape[0]
        #: Where the statistic is NaN: for a NaN in the data, or for want of any other data.
        self.undefined: Any = self.count == 0
        if kind(a.dtype) in "fc" and skip_nan:
            self.count = np.count_nonzero(~np.isnan(self.unsorted), axis=0)
            self.undefined = self.count == 0
        elif kind(a.dtype) in "fc":
            self.undefined |= np.any(np.isnan(self.unsorted), axis=0)

    def ranked(self, rank: Any) -> Tracer:
        """The elements of a rank, which is kept in range, and broadcasts over the other axes."""
        rank = operations.asarray(np.maximum(np.minimum(rank, self.count - 1), 0), INT64)
        lanes = self.ordered.dims[1:]
        dims = axes.broadcast_dims(rank.dims, lanes)
        others = (ir.positions(axes.padded(dims), axis) for axis in range(-len(lanes), 0))
        ranks = axes.fit(rank.value, rank.dims, dims)
        return result(ops.gather(operations.to_pick_from(self.ordered), ranks, *others), dims)

    def finish(self, found: Array, keepdims: bool, out: Any) -> Tracer:
        if kind(found.dtype) in "fc":
            found = np.where(self.undefined, math.nan, found)
        if keepdims:
            front = found.dims[: found.ndim - self.ordered.ndim + 1]
            kept = (1 if axis in self.along else dim for axis, dim in enumerate(self.dims))
            found = arranging.reshape(as_ndarray(found), (*front, *kept))
            if not found.dims:  # NumPy gives an array even then.
                return for_out(found, out)
        return for_out(result(found.value, found.dims), out)


def _median(
    skip_nan: bool,
    a: Array,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tracer:
    """`overwrite_input` only permits a write, of contents that NumPy leaves undefined."""
    sample = _Sample(operations.asarray(a), axis, skip_nan)
    dtype = dtypes.inexact(sample.ordered.dtype)
    low, high = (
        operations.widened(operations.asarray(sample.ranked(rank), dtype))
        for rank in ((sample.count - 1) // 2, sample.count // 2)
    )
    middle = np.where(sample.count % 2 == 1, low, (low + high) / 2)
    return sample.finish(operations.asarray(middle, dtype), keepdims, out)


implements(np.median)(functools.partial(_median, False))
implements(np.nanmedian)(functools.partial(_median, True))

#: For the methods that pick one element: its rank, from the number of elements and the quantile.
_RANKS = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}


def _halfway(rank: Tracer) -> Tracer:
    return (np.floor(rank) + np.ceil(rank)) / 2


def _plotting_position(alpha: float, beta: float) -> Any:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


#: For the methods that interpolate: a rank that may lie between two elements.
_FRACTIONAL_RANKS = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: _halfway((n - 1) * q),
    "averaged_inverted_cdf": lambda n, q: _halfway(n * q) - 0.5,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


def _weighted_rank(sample: _Sample, weights: Array, q: Tracer, skip_nan: bool) -> Tracer:
    """How many elements it takes for their share of the weight to reach `q`."""
    operations.check_all(~(weights < 0), lambda: ValueError("Weights must be non-negative."))
    weights = merged_first(arranging.broadcast_to(weights, sample.dims), sample.along)
    if skip_nan:
        weights = np.where(np.isnan(sample.unsorted), 0, weights)
    order: Array = operations.argsort(sample.unsorted, 0)
    running: Array = np.cumsum(np.take_along_axis(weights, order, 0), 0, FLOAT64)
    shares = running / running[-1]
    usable = ~np.isnan(shares[-1]) | (sample.count == 0)
    operations.check_all(usable, lambda: ValueError("Weights included NaN, inf or were all zero."))
    shares = operations.asarray(shares, dtypes.inexact(q.dtype))
    q = arranging.reshape(q, (*q.dims, 1))
    return np.count_nonzero((shares < q) | (shares == 0), axis=-shares.ndim)


def _quantile(
    skip_nan: bool,
    whole: int,
    a: Array,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Array = None,
) -> Tracer:
    a, weak, q = operations.asarray(a), dtypes.is_python(q), operations.asarray(q)
    if kind(a.dtype) == "c":
        raise TypeError("a must be an array of real numbers")
    q = q if whole == 1 else q / whole
    message = f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
    operations.check_all((q >= 0) & (q <= 1), lambda: ValueError(message))
    sample = _Sample(a, axis, skip_nan)
    if skip_nan and 0 in a.dims:
        return np.mean(a, axis, out=out, keepdims=keepdims)
    if skip_nan and (q.ndim or kind(a.dtype) != "f"):
        what = "There are no data here, which changes the shape or the dtype of the quantiles."
        refuse_unless(operations.asarray(a.size > 0).value, what, "Check the size first.")
    if not skip_nan:
        operations.check_all(
            sample.count > 0, lambda: IndexError("an empty array has no quantiles")
        )
    q, n = arranging.reshape(q, (*q.dims, *[1] * (sample.ordered.ndim - 1))), sample.count
    if weights is not None:
        if method != "inverted_cdf":
            raise ValueError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
        found = sample.ranked(
            _weighted_rank(sample, _fitted_weights(weights, a, axis), q, skip_nan)
        )
    elif method in _RANKS:
        found = sample.ranked(_RANKS[method](n, q))
    elif method == "linear" and kind(q.dtype) != "f":
        found = sample.ranked((n - 1) * operations.asarray(q, INT64))
    elif method in _FRACTIONAL_RANKS:
        integral = method in ("weibull", "interpolated_inverted_cdf", "averaged_inverted_cdf")
        share = q.dtype if integral else dtypes.inexact(q.dtype)
        dtype = dtypes.promote(a.dtype, float if weak else share)
        rank = _FRACTIONAL_RANKS[method](n, q)
        # Which neighbour a whole rank is paired with shows if that neighbour is infinite.
        below = np.ceil(rank) - 1 if method == "averaged_inverted_cdf" else np.floor(rank)
        found = _interpolated(sample, rank, below, dtype)
        if out is not None and not skip_nan:
            check_cast(found.dtype, out.dtype, "same_kind")
    else:
        known = ", ".join([*_RANKS, *_FRACTIONAL_RANKS])
        raise ValueError(f"{method!r} is not a valid method. Use one of: {known}")
    found = sample.finish(found, keepdims, out)
    if skip_nan and found.ndim > 1:  # NumPy works along the axis, and moves that of `q` in front.
        return new_array(found.value, found.dims, None)
    return found if weights is None else as_ndarray(found)


def _interpolated(sample: _Sample, rank: Tracer, below: Tracer, dtype: np.dtype) -> Tracer:
    if sample.ordered.dtype == BOOL:
        raise TypeError("booleans cannot be interpolated")
    low, high = sample.ranked(below), sample.ranked(below + 1)
    gap, fraction = high - low, operations.asarray(rank - below, dtype)
    # Starting from the nearer end keeps the result monotonic, and exact at both.
    return np.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))


implements(np.quantile)(functools.partial(_quantile, False, 1))
implements(np.percentile)(functools.partial(_quantile, False, 100))
implements(np.nanquantile, exact_order=True)(functools.partial(_quantile, True, 1))
implements(np.nanpercentile, exact_order=True)(functools.partial(_quantile, True, 100))
