"""Distinct values and operations on sets. They sort, and their results are ragged."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rlx import ir
from rlx.ir import integers, ops, types
from rlx.trace.arrays import arranging, compaction, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.numpy.conversion import flat
from rlx.trace.numpy.joining import concatenate
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sorting import argsort, order_of_rows, pick, searchsorted, sort


def _previous(x: Tracer) -> Tracer:
    """Each element's predecessor along the first axis. That of the first is zero."""
    starts = map(ir.index, [-1] + [0] * (x.ndim - 1))
    value = ops.window(x.value, *starts, shape=x.value.shape, steps=(1,) * x.ndim, overhang=True)
    return new_array(value, x.dims)


def _run_starts(ordered: Tracer, equal_nan: bool) -> Tracer:
    """Which elements, or rows, differ from the one before."""
    before = _previous(ordered)
    differs = ordered != before
    if ordered.ndim > 1:
        differs = differs.any(axis=1)
    elif equal_nan and types.kind(ordered.dtype) in "fc":
        differs = differs & ~np.isnan(before)
    return differs | (operations.arange(ordered.dims[0]) == 0)


def _run_numbers(starts: Tracer, order: Tracer) -> Tracer:
    """For each element before sorting, the run that it is in."""
    runs = operations.scan(operations.astype(starts, types.INT64), ops.add, 0) - 1
    places = operations.masked(order, -1)
    value = ops.scatter(ir.zeros(places.type), runs.value, places, combine=None, unique=True)
    return new_array(integers.assume(value, 0, max(value.type.size - 1, 0)), order.dims)


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    ar = operations.asarray(ar)
    axis = None if axis is None else normalize_axis_index(axis, ar.ndim)
    if axis is None or ar.ndim == 1:
        table = flat(ar)
        items: Array = table
        order, ordered = argsort(table), sort(table)
    else:
        items = np.moveaxis(ar, axis, 0)
        table = arranging.reshape(items, (items.dims[0], axes.product(items.dims[1:])))
        order = order_of_rows(table)
        ordered = pick(table, order)
    starts = _run_starts(ordered, equal_nan)
    (firsts,) = compaction.nonzero(starts)
    index = pick(order, firsts)
    values = pick(ordered, firsts) if items is table else pick(items, index)
    results = [np.moveaxis(values, 0, axis) if axis else values]
    if return_index:
        results.append(index)
    if return_inverse:
        inverse = _run_numbers(starts, order)
        results.append(arranging.reshape(inverse, ar.dims) if axis is None else inverse)
    if return_counts:
        following = operations.arange(firsts.dims[0]) + 1
        ends: Array = np.where(following < firsts.size, pick(firsts, following), order.size)
        counts = integers.assume((ends - firsts).value, 0, axes.bound(order.dims[0]))
        results.append(new_array(counts, firsts.dims))
    return tuple(results) if len(results) > 1 else results[0]


@implements(np.unique_values)
def unique_values(x: Array) -> Tracer:
    return unique(x, equal_nan=False)


@implements(np.unique_counts)
def unique_counts(x: Array) -> Any:
    return type(np.unique_counts([]))(*unique(x, return_counts=True, equal_nan=False))


@implements(np.unique_inverse)
def unique_inverse(x: Array) -> Any:
    return type(np.unique_inverse([]))(*unique(x, return_inverse=True, equal_nan=False))


@implements(np.unique_all)
def unique_all(x: Array) -> Any:
    return type(np.unique_all([]))(*unique(x, True, True, True, equal_nan=False))


@implements(np.isin, exact_order=True)
def isin(
    element: Array,
    test_elements: Array,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Tracer:
    """`assume_unique` and `kind` only choose among NumPy's algorithms."""
    element, tests = operations.asarray(element), flat(test_elements)
    np.isin(np.empty(0, element.dtype), np.empty(0, tests.dtype), kind=kind)  # It checks `kind`.
    # Signed and unsigned integers would meet in float64, which tells fewer of them apart.
    whole = {element.dtype.kind, tests.dtype.kind} == {"i", "u"}
    common = types.INT64 if whole else dtypes.promote(element.dtype, tests.dtype)
    tests = pick(tests, argsort(operations.asarray(tests, common))) if whole else sort(tests)
    place = searchsorted(operations.asarray(tests, common), operations.asarray(element, common))
    found = (pick(tests, place) == element) & (place < tests.size)
    return arranging.copy(~found if invert else found)


def _as_set(x: Array, assume_unique: bool) -> Tracer:
    return flat(x) if assume_unique else unique(x)


@implements(np.union1d)
def union1d(ar1: Array, ar2: Array) -> Tracer:
    return unique(concatenate([ar1, ar2], None))


@implements(np.intersect1d)
def intersect1d(
    ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    (a, left), (b, right) = (
        (x, operations.arange(x.dims[0])) if assume_unique else unique(x, return_index=True)
        for x in (flat(ar1), flat(ar2))
    )
    joined = arranging.concatenate([a, b], 0)
    order = argsort(joined)
    (seconds,) = compaction.nonzero(~_run_starts(pick(joined, order), equal_nan=False))
    in_a, in_b = pick(order, seconds - 1), pick(order, seconds) - a.size
    common = pick(joined, in_a)
    return (common, pick(left, in_a), pick(right, in_b)) if return_indices else common


@implements(np.setxor1d)
def setxor1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Tracer:
    joined = sort(arranging.concatenate([_as_set(x, assume_unique) for x in (ar1, ar2)], 0))
    starts = _run_starts(joined, equal_nan=False)
    following = operations.arange(joined.dims[0]) + 1
    return joined[starts & (pick(starts, following) | (following == joined.size))]


@implements(np.setdiff1d)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Tracer:
    values = _as_set(ar1, assume_unique)
    return values[isin(values, ar2, invert=True)]
