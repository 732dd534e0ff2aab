"""Running totals, differences and the derivatives and integrals made of them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rlx.ir import integers
from rlx.ir.types import BOOL, kind
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.numpy import sizes
from rlx.trace.numpy.conversion import flat
from rlx.trace.numpy.folds import accumulate
from rlx.trace.numpy.reductions import chosen_axes, one_axis
from rlx.trace.numpy.registry import Array, implements, since


def _running(
    function: np.ufunc, a: Array, axis: Any = None, dtype: Any = None, out: Any = None
) -> Tracer:
    return accumulate(function, *one_axis(a, axis), dtype, out)


cumsum = implements(np.cumsum, method="cumsum")(functools.partial(_running, np.add))
cumprod = implements(np.cumprod, method="cumprod")(functools.partial(_running, np.multiply))


def _edge(x: Tracer, axis: int, fill: Any) -> Tracer:
    """A layer to put before or after `x` along an axis. A scalar fills the layer."""
    fill = operations.asarray(fill)
    return fill if fill.ndim else arranging.broadcast_to(fill, sizes.replaced(x.dims, axis, 1))


def _cumulative(
    function: np.ufunc,
    x: Array,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Tracer:
    if axis is None and np.ndim(x) > 1:
        raise ValueError("For arrays which have more than one dimension `axis` is required.")
    x, axis = one_axis(x, axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis)
    if include_initial:
        start = _edge(x, axis, operations.asarray(function.identity, x.dtype))
        x = arranging.concatenate([start, x], axis)
    return accumulate(function, x, axis, dtype, out)


implements(np.cumulative_sum)(functools.partial(_cumulative, np.add))
implements(np.cumulative_prod)(functools.partial(_cumulative, np.multiply))


def neighbours(x: Tracer, axis: int, count: int) -> list[Tracer]:
    """`x[:-1], x[1:]` and the like along an axis, which share their length if it is ragged."""
    dim = x.dims[axis]
    length = integers.clamp(integers.linear((1, axes.length(dim)), (1, 1 - count)), 0, None)
    shorter: Dim = axes.extent(length, max(axes.bound(dim) + 1 - count, 0))
    dims = sizes.replaced(x.dims, axis, shorter)
    shifted = (sizes.along(x, axis, slice(start, None)) for start in range(count))
    return [part.viewed(part.map.picked(range(x.ndim), dims)) for part in shifted]


@implements(np.diff)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Any:
    n = operator.index(n)
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    a = operations.asarray(a)
    if not a.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        parts = [_edge(a, axis, part) for part in (prepend, a, append) if part is not None]
        a = arranging.concatenate(parts, axis)
    for _ in range(n):
        before, after = neighbours(a, axis, 2)
        a = after != before if a.dtype == BOOL else after - before
    return a


@implements(np.ediff1d)
def ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Tracer:
    before, after = neighbours(flat(ary), 0, 2)
    steps = after - before
    parts = [flat(x) for x in (to_begin, steps, to_end) if x is not None]
    if not all(dtypes.can_cast(part.dtype, steps.dtype, "same_kind") for part in parts):
        raise TypeError("`to_begin` and `to_end` must be of the same kind as the array")
    return arranging.concatenate(parts, 0, steps.dtype)


def _lying_along(x: Tracer, axis: int, ndim: int) -> Tracer:
    return arranging.reshape(x, (*x.dims, *[1] * (ndim - axis - 1)))


@implements(np.trapezoid)
def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: int = -1) -> Tracer:
    y = operations.asarray(y)
    along = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = operations.asarray(x)
        dx = _lying_along(diff(x), along, y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    before, after = neighbours(y, along, 2)
    return np.sum(dx * (after + before) / 2.0, axis)


@implements(np.unwrap)
def unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Tracer:
    p = operations.asarray(p)
    if since("2.6"):
        p = operations.astype(p, (p + period).dtype)
        if kind(p.dtype) == "u":
            raise TypeError(f"unwrap has no loop for {p.dtype}")
    steps, axis = diff(p, axis=axis), normalize_axis_index(axis, p.ndim)
    dtype = (steps + period).dtype
    half = period // 2 if kind(dtype) in "iu" else period / 2
    wrapped = (steps - (low := -half)) % period + low
    # A step of exactly half a period could go either way, and keeps its direction.
    wrapped = np.where((wrapped == low) & (steps > 0) & (2 * half == period), half, wrapped)
    small = abs(steps) < (period / 2 if discont is None else discont)
    corrections = cumsum(np.where(small, 0, wrapped - steps), axis)
    return arranging.concatenate(
        [sizes.along(p, axis, slice(0, 1)), sizes.along(p, axis, slice(1, None)) + corrections],
        axis,
        dtype,
    )


def _parabola_slope(values: list[Tracer], left: Any, right: Any, at: int) -> Tracer:
    """At one of three points, the slope of the parabola through them. The gaps are given."""
    both = left + right
    first, second, third = (
        (-(both + left), both, -left),
        (-right, right - left, left),
        (right, -both, both + right),
    )[at]
    weights = first / (left * both), second / (left * right), third / (right * both)
    return weights[0] * values[0] + weights[1] * values[1] + weights[2] * values[2]


def _slopes(f: Tracer, axis: int, spacing: Any, edge_order: int) -> Tracer:
    message = "Shape of array too small to calculate a numerical gradient"
    operations.check_all(f.shape[axis] > edge_order, lambda: ValueError(message))
    around = neighbours(f, axis, 3)
    middle: Array
    if np.ndim(spacing):
        spacing = operations.asarray(spacing)
        if spacing.ndim != 1:
            raise ValueError("distances must be either scalars or 1d")
        axes.agree(spacing.dims[0], f.dims[axis], "distances must match the length of their axis")
        gaps = _lying_along(
            diff(operations.asarray(spacing, dtypes.inexact(spacing.dtype))), axis, f.ndim
        )
        left, right = neighbours(gaps, 0, 2)
        # With even gaps NumPy leaves out the middle point, which shows if that is NaN.
        even = (around[2] - around[0]) / (2.0 * gaps[0])
        middle = np.where((gaps == gaps[0]).all(), even, _parabola_slope(around, left, right, 1))
        head, tail = (
            [gaps[i] for i in range(start, start + edge_order)] for start in (0, -edge_order)
        )
    else:
        middle = (around[2] - around[0]) / (2.0 * spacing)
        head = tail = [spacing * 1.0] * edge_order

    def end(start: int, gaps: list[Any], at: int) -> Tracer:
        values = [f[(*[slice(None)] * axis, start + i, None)] for i in range(edge_order + 1)]
        if edge_order == 1:
            return (values[1] - values[0]) / gaps[0]
        return _parabola_slope(values, gaps[0], gaps[1], at)

    joined = arranging.concatenate(
        [end(0, head, 0), middle, end(-edge_order - 1, tail, 2)], axis, f.dtype
    )
    return joined.viewed(joined.map.picked(range(f.ndim), f.dims))


@implements(np.gradient)
def gradient(f: Array, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = operations.asarray(f)
    if f.dtype == BOOL:
        raise TypeError("booleans cannot be subtracted")
    f, along = operations.asarray(f, dtypes.inexact(f.dtype)), chosen_axes(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(along)
    if len(spacings) != len(along):
        raise TypeError("invalid number of arguments")
    if edge_order not in (1, 2):
        raise ValueError("'edge_order' must be 1 or 2")
    slopes = tuple(_slopes(f, *pair, int(edge_order)) for pair in zip(along, spacings))
    return slopes[0] if len(slopes) == 1 else slopes
