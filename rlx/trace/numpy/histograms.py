"""Counting values into bins: a search among the edges, then one scatter."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import FLOAT64, INT64, kind
from rlx.trace.arrays import arranging, dtypes, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.indexing import integer
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.tracer import Tracer, as_dim, new_array, number
from rlx.trace.core.known import insist
from rlx.trace.core.state import current
from rlx.trace.numpy.conversion import flat
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.sorting import searchsorted

#: The bins that `bincount` makes room for when nothing bounds them, unless it has more values.
DEFAULT_BINS = 1 << 16
#: No memory holds this many, and one more does not overflow.
_MOST_BINS = 1 << 59


def _count(bins: Tracer, weights: Tracer | None, size: Dim) -> Tracer:
    """The total weight in each of `size` bins. Those of a bin outside them are dropped."""
    new = ir.full(bins.value.type, 1) if weights is None else weights.value
    new = new if weights is None else axes.fit(new, weights.dims, bins.dims)
    start = ir.zeros(ir.Type(new.dtype, (axes.bound(size),)))
    totals = ops.scatter(start, new, operations.masked(bins, -1), combine=ops.add, unique=False)
    return new_array(totals, (size,))


def _weights(weights: Array, values: Tracer, dtype: np.dtype | None = None) -> Tracer | None:
    if weights is None:
        return None
    weights, message = (
        operations.asarray(weights),
        "weights should have the same shape as the values",
    )
    if weights.ndim != values.ndim:
        raise ValueError(message)
    for a, b in zip(weights.dims, values.dims):
        axes.agree(a, b, message)
    if dtype is not None and not dtypes.can_cast(weights.dtype, dtype, "safe"):
        raise TypeError(f"Cannot cast weights from {weights.dtype!r} to {dtype!r}")
    return flat(operations.asarray(weights, dtype))


def _bin_count(x: Tracer, minlength: Any) -> Dim:
    """The length of `bincount`'s result. Its bound is a guess if the values have no small one."""
    least = indexing.integer(minlength)
    if isinstance(least, ir.Value) and current().guards.example(least) is not None:
        least = axes.length(dim := as_dim(number(least)))
        if current().guards.assure(ir.index(least) > 0) and indexing.are_positions(x, least):
            return dim
    elif isinstance(least, ir.Value) and (known := insist(least)) is not None:
        least = int(known)
    operations.check_all(minlength >= 0, lambda: ValueError("'minlength' must not be negative"))
    largest = x.max(initial=-1).value
    needed, fixed = ops.maximum(largest + 1, least), least if isinstance(least, int) else 0
    room = max(integers.bounds(x.value)[1] + 1, integers.bounds(least)[1])
    if room > max(fixed, DEFAULT_BINS, axes.bound(x.dims[0])):
        guess = Room("the number of these bins", INT64.itemsize)
        room = guess.rows(fixed or max(DEFAULT_BINS, axes.bound(x.dims[0])))
        guess.check(ops.maximum(ops.minimum(largest, _MOST_BINS) + 1, least), room, grows=False)
    return room if room == fixed else axes.extent(integers.clamp(needed, 0, room), room)


@implements(np.bincount)
def bincount(x: Array, weights: Array = None, minlength: Any = 0) -> Tracer:
    x = operations.asarray(x, INT64 if isinstance(x, list | tuple) and not x else None)
    if x.ndim != 1:
        raise ValueError("the values to count must be one-dimensional")
    if kind(x.dtype) not in "biu":
        raise TypeError(f"Cannot cast array data from {x.dtype!r} to {INT64!r}")
    x = operations.asarray(x, INT64)
    weights = _weights(weights, x, FLOAT64)
    if integers.bounds(x.value)[0] < 0:
        operations.check_all(
            x >= 0, lambda: ValueError("the values must have no negative elements")
        )
    return _count(x, None if x.dims == (0,) else weights, _bin_count(x, minlength))


def _outer_edges(x: Tracer, span: Any) -> tuple[Any, Any]:
    """The ends of the range. Python numbers stay such, so that they promote as in NumPy."""
    if kind(x.dtype) == "c":
        raise unsupported("A histogram of complex numbers")
    if span is not None:
        first, last = span
    elif axes.is_ragged(x.dims) or x.dims == (0,):
        least, greatest = (operations.reduce(x, end, [0]) for end in (ops.minimum, ops.maximum))
        first, last = np.where(x.size == 0, 0, least), np.where(x.size == 0, 1, greatest)
        first, last = (operations.asarray(end, x.dtype) for end in (first, last))
    else:
        first, last = x.min(), x.max()
    ordered = np.isfinite(first) & np.isfinite(last) & (first <= last)
    operations.check_all(ordered, lambda: ValueError("the range must be finite and increasing"))
    return first, last


def _even_edges(first: Any, last: Any, count: Any) -> Tracer:
    """`np.linspace` to the last bit, as a value on an edge must fall on NumPy's side of it."""
    message, count = "`bins` must be positive, when an integer", number(integer(count))
    operations.check_all(count > 0, lambda: ValueError(message))
    ends = [end if dtypes.is_python(end) else operations.asarray(end) for end in (first, last)]
    dtype = dtypes.promote(*map(dtypes.operand_type, ends), float)
    first, last = (operations.asarray(end, dtype) for end in ends)
    first, last = (
        np.where(first == last, first - 0.5, first),
        np.where(first == last, last + 0.5, last),
    )
    # The maximum changes nothing, but keeps the product from being fused with the sum.
    offsets = np.maximum(
        operations.astype(operations.arange(as_dim(count)), dtype) * ((last - first) / count), 0
    )
    return arranging.concatenate([offsets + first, last[None]], 0)


def _given_edges(bins: Array) -> Tracer:
    edges = operations.asarray(bins)
    if edges.ndim != 1:
        raise ValueError("`bins` must be 1d, when an array")
    message = "`bins` must increase monotonically, when an array"
    operations.check_all(~(edges[:-1] > edges[1:]), lambda: ValueError(message))
    return edges


def _is_count(bins: Any) -> bool:
    if isinstance(bins, str):
        raise unsupported(f"A histogram with `bins={bins!r}`, a number that depends on the data,")
    return not isinstance(bins, list | tuple) and not np.ndim(bins)


def _samples(a: Array) -> Tracer:
    x = flat(a)
    return operations.astype(x, np.dtype(np.uint8)) if kind(x.dtype) == "b" else x


@implements(np.histogram_bin_edges)
def histogram_bin_edges(
    a: Array, bins: Any = 10, range: Any = None, weights: Array = None
) -> Tracer:
    _weights(weights, operations.asarray(a))
    if not _is_count(bins):
        return _given_edges(bins)
    x = _samples(a)
    ends = _outer_edges(x, range)
    given = [type(end) if type(end) in (int, float) else dtypes.operand_type(end) for end in ends]
    edges = operations.asarray(_even_edges(*ends, bins), dtypes.promote(x.dtype, *given, float))
    message = "Too many bins for data range. Cannot create so many finite-sized bins."
    operations.check_all(edges[:-1] < edges[1:], lambda: ValueError(message))
    return edges


def _bin_of(x: Tracer, edges: Tracer, *, even: bool = False) -> Array:
    """Each value's bin, or -1 for none. The last bin includes its right edge."""
    if "c" in (kind(x.dtype), kind(edges.dtype)) or edges.dims == (0,):
        raise unsupported("A histogram of complex numbers, or with no edges,")
    inside = (x >= edges[0]) & (x <= edges[-1])
    if not even or kind(x.dtype) != "f":
        return np.where(inside, searchsorted(edges[1:-1], x, "right"), -1)
    # Scaling finds the bin but for rounding, which the edges on either side settle.
    last, ends = edges.shape[0] - 2, operations.asarray(edges, FLOAT64)
    scaled = np.where(inside, (x - ends[0]) / (ends[-1] - ends[0]) * (last + 1), 0)
    guess: Array = np.clip(scaled.astype(INT64), 0, last)
    found = guess - (x < edges[guess]) + ((x >= edges[guess + 1]) & (guess < last))
    return np.where(inside, found, -1)


def _widths(edges: Tracer) -> Tracer:
    return edges[1:] - edges[:-1]


@implements(np.histogram)
def histogram(
    a: Array, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array = None
) -> tuple[Tracer, Tracer]:
    edges, weights = histogram_bin_edges(a, bins, range), _weights(weights, operations.asarray(a))
    dtype = INT64 if weights is None else weights.dtype
    if weights is not None and kind(dtype) not in "iu":
        weights = operations.asarray(weights, dtypes.promote(dtype, FLOAT64))
    counts = _count(_bin_of(_samples(a), edges, even=_is_count(bins)), weights, edges[1:].dims[0])
    counts = operations.asarray(counts, dtype)
    if density:
        counts = counts / operations.asarray(_widths(edges), FLOAT64) / counts.sum()
    return counts, edges


@implements(np.histogramdd, exact_order=True)
def histogramdd(
    sample: Array,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Array = None,
) -> tuple[Tracer, list[Tracer]]:
    table = operations.asarray(sample)
    by_rows = table.ndim == 2 and not isinstance(sample, list | tuple)
    columns = list(table.T if by_rows else table if table.ndim == 2 else [table])
    bins = [bins] * len(columns) if _is_count(bins) else list(bins)
    spans = [None] * len(columns) if range is None else list(range)
    if table.ndim > 2 or not len(bins) == len(spans) == len(columns):
        raise ValueError("`bins` and `range` must have one entry for each dimension of the sample")
    edges = [
        _even_edges(*_outer_edges(x, span), count) if _is_count(count) else _given_edges(count)
        for x, count, span in zip(columns, bins, spans)
    ]
    shape = tuple(operations.static(line, "numpy.histogramdd").shape[0] - 1 for line in edges)
    cell: Array = operations.full(columns[0].dims, 0, INT64)
    for x, line, size in zip(columns, edges, shape):
        place = _bin_of(x, line)
        cell = np.where((cell < 0) | (place < 0), -1, cell * size + place)
    counts = _count(cell, _weights(weights, columns[0], FLOAT64), math.prod(shape))
    counts = operations.astype(counts, FLOAT64).reshape(shape)
    if density:
        total = counts.sum()
        for axis, line in enumerate(edges):
            counts = counts / _widths(line).reshape(-1, *[1] * (len(shape) - axis - 1))
        counts = counts / total
    return counts, edges


@implements(np.histogram2d, exact_order=True)
def histogram2d(
    x: Array,
    y: Array,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Array = None,
) -> tuple[Tracer, Tracer, Tracer]:
    if not _is_count(bins) and len(bins) > 2:
        bins = [operations.asarray(bins)] * 2
    counts, edges = histogramdd(
        [operations.asarray(x), operations.asarray(y)], bins, range, density, weights
    )
    return counts, edges[0], edges[1]
