"""Sorting and searching. Every sort is stable, which is one of the orders that NumPy allows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rlx import ir
from rlx.ir import integers, ops, types
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.arrays.routines import with_routine
from rlx.trace.arrays.tracer import Tracer, new_array, result
from rlx.trace.core.known import peek
from rlx.trace.numpy.calculus import neighbours
from rlx.trace.numpy.conversion import flat, with_axes
from rlx.trace.numpy.products import promoted
from rlx.trace.numpy.registry import Array, implements, since

#: Selecting from a shorter row is no quicker than sorting it.
MIN_SELECTED_ROW = 256


def pick(x: Tracer, index: Array) -> Array:
    """`x[index]` without the check: an index outside `x` reads something of no meaning."""
    picked = ops.gather(operations.to_pick_from(x), index.value)
    return result(picked, (*index.dims, *x.dims[1:]))


def reordered(x: Tracer, order: Tracer, axis: int) -> Tracer:
    """`np.take_along_axis`, for an `order` of the shape of `x` that needs no check."""
    value = axes.fit(x.value, x.dims, order.dims)
    indices = [order.value if a == axis else ir.positions(value.shape, a) for a in range(x.ndim)]
    return new_array(ops.gather(value, *indices), order.dims)


def _real_keys(x: Tracer) -> list[Tracer]:
    """Real arrays that order as `x` does, the last of them counting most."""
    if types.kind(x.dtype) != "c":
        return [x]
    return [x.imag, x.real, 2 * np.isnan(x.real) + np.isnan(x.imag)]


def _refined(order: Tracer | None, keys: Iterable[Tracer], axis: int) -> Tracer:
    """`order`, sorted again by each key in turn."""
    for key in (part for given in keys for part in _real_keys(given)):
        if order is None:
            order = operations.argsort(key, axis)
        else:
            order = reordered(order, operations.argsort(reordered(key, order, axis), axis), axis)
    assert order is not None
    return order


def order_of_rows(table: Tracer) -> Tracer:
    """The order that sorts the rows of a matrix as words are sorted."""
    dims, last = table.dims[:1], axes.length(table.dims[1]) - 1

    def by_column(trip: ir.Value, order: ir.Value) -> list[ir.Value]:
        column = ir.slice_axis(table.value, 1, last - trip, 1)
        key = new_array(ir.reshape_to(column, order.shape), dims)
        return [_refined(new_array(order, dims), [key], 0).value]

    order = operations.arange(dims[0])
    if table.dims[1] == 0:
        return order
    return new_array(ir.repeat(last + 1, by_column, [order.value])[0], dims)


def _along(a: Array, axis: int | None) -> tuple[Tracer, int]:
    a = flat(a) if axis is None else operations.asarray(a)
    return a, normalize_axis_index(-1 if axis is None else operator.index(axis), a.ndim)


@implements(np.argsort, method="argsort", exact_order=True)
def argsort(
    a: Array,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: bool | None = None,
    descending: bool | None = None,
) -> Tracer:
    np.empty(0).sort(kind=kind, order=order, stable=stable)  # NumPy checks the options.
    a, axis = _along(with_axes(operations.asarray(a), 1), axis)
    if descending:
        a = -a if types.kind(a.dtype) in "fc" else ~a
    return _refined(None, [a], axis)


@implements(np.sort)
def sort(
    a: Array,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: bool | None = None,
    descending: bool | None = None,
) -> Tracer:
    a, axis = _along(a, axis)
    places = argsort(a, axis, kind, order, stable=stable, descending=descending)
    if types.kind(a.dtype) != "c":  # An array in its own order is sorted without the order.
        a = new_array(operations.padded_to_sort(a, axis), a.dims)
    return reordered(a, places, axis)


@implements(method="sort")
def sort_in_place(a: Tracer, axis: int = -1, *args: Any, **kwargs: Any) -> None:
    a[...] = sort(a, operator.index(axis), *args, **kwargs)


@implements(np.sort_complex)
def sort_complex(a: Array) -> Tracer:
    a = sort(a)
    return operations.asarray(a, np.sort_complex(np.empty(0, a.dtype)).dtype)


@implements(np.lexsort, exact_order=True)
def lexsort(keys: Any, axis: int = -1) -> Tracer:
    keys, axis = [operations.asarray(key) for key in keys], operator.index(axis)
    if not keys:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    message = "all keys need to be the same shape"
    for key in keys:
        if key.ndim != keys[0].ndim:
            raise ValueError(message)
        for a, b in zip(key.dims, keys[0].dims):
            axes.agree(a, b, message)
    if not keys[0].ndim:
        return operations.asarray(0)
    return _refined(None, keys, _along(keys[0], axis)[1])


def _check_partition(a: Tracer, kth: Array, axis: int, kind: Any, order: Any) -> None:
    np.empty(1).partition(0, kind=kind, order=order)
    kth, size = operations.asarray(kth), a.shape[axis]
    if types.kind(kth.dtype) not in "iu":
        raise TypeError("Partition index must be integer")
    if kth.ndim > 1:
        raise ValueError("object too deep for desired array")
    inside = (kth >= -size) & (kth < size)
    operations.check_all(inside | (a.size == 0), lambda: ValueError("kth out of bounds"))


def _selected(
    select: Callable[..., np.ndarray], sort: Callable[..., Tracer], a: Tracer, kth: Array, axis: int
) -> Tracer:
    """A sorted array is partitioned. A CPU leaves long rows to NumPy, which does less."""
    ranks = peek(operations.asarray(kth).value)
    is_short = axes.bound(a.dims[axis]) < MIN_SELECTED_ROW or 0 in a.dims
    is_ragged_complex = axes.is_ragged(a.dims) and types.kind(a.dtype) == "c"
    if ranks is None or a.dtype in types.HALVES or is_short or is_ragged_complex:
        return sort(a, axis)

    def routine(result: np.ndarray, x: np.ndarray) -> None:
        if length := x.shape[axis]:  # A rank past a ragged end has been reported already.
            result[...] = select(x, np.clip(ranks.astype(int), -length, length - 1), axis)

    return with_routine(routine, lambda a: sort(a, axis), a, dims=a.dims)


@implements(np.partition)
def partition(
    a: Array, kth: Array, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> Tracer:
    a, axis = _along(a, axis)
    _check_partition(a, kth, axis, kind, order)
    return _selected(np.partition, sort, a, kth, axis)


@implements(method="partition")
def partition_in_place(a: Tracer, kth: Array, axis: int = -1, *args: Any, **kwargs: Any) -> None:
    a[...] = partition(a, kth, operator.index(axis), *args, **kwargs)


@implements(np.argpartition, method="argpartition", exact_order=True)
def argpartition(
    a: Array, kth: Array, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> Tracer:
    a, axis = _along(with_axes(operations.asarray(a), 1), axis)
    _check_partition(a, kth, axis, kind, order)
    return _selected(np.argpartition, argsort, a, kth, axis)


def _precedes(a: Tracer, b: Tracer) -> Tracer:
    """Whether `a` comes strictly before `b` in sorted order, where NaNs are last."""
    if types.kind(a.dtype) == "c":
        before: Array = np.False_
        for x, y in zip(_real_keys(a), _real_keys(b)):
            before = _precedes(x, y) | (before & ~_precedes(y, x))
        return before
    return ~(a >= b) & (a == a) if types.kind(a.dtype) == "f" else a < b


@implements(np.searchsorted, method="searchsorted", exact_order=True)
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Tracer:
    """A binary search that finds the answer bit by bit. Unrolled, it is one pointwise kernel."""
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    a, v = promoted(a, v)
    if a.ndim != 1:
        raise ValueError("the array to search must be one-dimensional")
    if sorter is not None:
        sorter = operations.asarray(sorter)
        axes.agree(axes.product(sorter.dims), a.dims[0], "sorter.size must equal a.size")
        inside = (sorter >= 0) & (sorter < a.size)
        operations.check_all(inside, lambda: ValueError("Sorter index out of range."))
        a = a[sorter]
    if a.value.op not in (ops.window, ops.reshape):  # No pass can tell where a search will look.
        a = new_array(axes.without_padding(a.value, a.dims), a.dims)
    most = axes.bound(a.dims[0])
    count = operations.full(v.dims, 0, types.INT64)
    for bit in reversed(range(most.bit_length())):
        last = count + ((1 << bit) - 1)
        below = _precedes(pick(a, last), v) if side == "left" else ~_precedes(v, pick(a, last))
        count = count + ((below & (last < a.size)).astype(types.INT64) << bit)
    return result(integers.assume(count.value, 0, most), v.dims)


@implements(np.digitize, exact_order=True)
def digitize(x: Array, bins: Array, right: bool = False) -> Tracer:
    x, bins = operations.asarray(x), operations.asarray(bins)
    if "c" in (x.dtype.kind, bins.dtype.kind):
        raise TypeError("x and bins may not be complex")
    if bins.ndim != 1:
        raise ValueError("bins must be one-dimensional")
    before, after = neighbours(bins, 0, 2)
    # The first step that is not level decides, and one to or from a NaN counts as a fall.
    falls = np.any((np.cumsum(before != after) == 1) & ~(before <= after))
    against = np.where(falls, before < after, before > after)
    if since("2.6"):
        against = against | np.isnan(before) | np.isnan(after)
    message = "bins must be monotonically increasing or decreasing"
    operations.check_all(~against, lambda: ValueError(message))
    found = searchsorted(np.where(falls, bins[::-1], bins), x, "left" if right else "right")
    found = operations.asarray(np.where(falls, bins.size - found, found))
    return result(integers.assume(found.value, 0, axes.bound(bins.dims[0])), x.dims)
