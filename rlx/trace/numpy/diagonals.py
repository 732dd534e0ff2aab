"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import BOOL
from rlx.trace.arrays import arranging, compaction, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer, new_array, number, supported_dtype
from rlx.trace.numpy import flat, shapes
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sizes import check_device, checked_dim, dim_of, memory_order


def _offsets(rows: Dim, columns: Dim) -> Tracer:
    """For each element of a matrix, how far it lies above the main diagonal."""
    shape = axes.padded((rows, columns))
    return new_array(ir.positions(shape, 1) - ir.positions(shape, 0), (rows, columns))


@implements(np.eye, creates=True, exact_order=True)
def eye(
    N: Any,
    M: Any = None,
    k: Any = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Tracer:
    check_device(device)
    offsets = _offsets(checked_dim(N), checked_dim(N if M is None else M))
    ones: Any = offsets == number(indexing.integer(k))
    return arranging.copy(
        operations.astype(ones, supported_dtype(dtype)), memory_order(order, "C", "CF")
    )


@implements(np.identity, creates=True)
def identity(n: Any, dtype: Any = None, *, like: Any = None) -> Tracer:
    return eye(n, dtype=dtype)


@implements(np.tri, creates=True)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, like: Any = None) -> Tracer:
    rows, columns = (dim_of((1, indexing.integer(size))) for size in (N, N if M is None else M))
    return operations.astype(_offsets(rows, columns) <= k, supported_dtype(dtype))


def _offsets_in(x: Tracer) -> Tracer:
    if not x.ndim:
        raise TypeError("a triangle needs an array with at least one axis")
    return _offsets(x.dims[-2:][0], x.dims[-1])


def _kept(mask: Tracer, x: Tracer) -> Tracer:
    return operations.pointwise(lambda keep, value: ops.where(keep, value, 0), mask, x)


@implements(np.tril)
def tril(m: Array, k: Any = 0) -> Tracer:
    return _kept(_offsets_in(x := operations.asarray(m)) <= k, x)


@implements(np.triu)
def triu(m: Array, k: Any = 0) -> Tracer:
    return _kept(_offsets_in(x := operations.asarray(m)) >= k, x)


def _main_diagonal(x: Tracer, count: int) -> Tracer:
    """The writeable view along which the last `count` indices are equal."""
    rank = x.ndim - count
    length, *others = map(axes.length, x.dims[rank:])
    for other in others:
        length = integers.clamp(length, None, other)
    dims = (*x.dims[:rank], axes.extent(length, min(axes.padded(x.dims[rank:]))))
    steps = ([int(i == min(axis, rank)) for i in range(rank + 1)] for axis in range(x.ndim))
    return x.viewed(x.map.mapped([0] * x.ndim, steps, dims))


@implements(np.diagonal, method="diagonal", exact_order=True)
def diagonal(a: Array, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    if (x := operations.asarray(a)).ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    if normalize_axis_index(axis1, x.ndim) == normalize_axis_index(axis2, x.ndim):
        raise ValueError("axis1 and axis2 cannot be the same")
    shift = indexing.integer(offset)
    row, column = (number(integers.clamp(start, 0, None)) for start in (-shift, shift))
    view = _main_diagonal(shapes.moveaxis(x, (axis1, axis2), (-2, -1))[..., row:, column:], 2)
    return view.viewed(view.map, writeable=False)


@implements(np.linalg.diagonal, exact_order=True)
def linalg_diagonal(x: Array, /, *, offset: Any = 0) -> Tracer:
    return diagonal(x, offset, -2, -1)


@implements(np.diag, exact_order=True)
def diag(v: Array, k: Any = 0) -> Tracer:
    if (x := operations.asarray(v)).ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


@implements(np.diagflat, exact_order=True)
def diagflat(v: Array, k: Any = 0) -> Tracer:
    x, k = shapes.flatten(v), range(k).stop
    margin = operations.full((abs(k),), 0, x.dtype)
    by_column = arranging.concatenate([margin, x] if k > 0 else [x, margin], 0) if k else x
    mask: Any = _offsets(*by_column.dims * 2) == k
    return _kept(mask, by_column)


def _check_cube(x: Tracer) -> None:
    if x.ndim < 2:
        raise ValueError("array must be at least 2-d")
    for dim in x.dims[1:]:
        axes.agree(x.dims[0], dim, "All dimensions of input must be of equal length")


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Array, wrap: bool = False) -> None:
    if flat.written(a).ndim != 2:
        _check_cube(a)
    if wrap and a.ndim == 2:
        flat.store_cycled(flat.line(a), slice(None, None, a.shape[1] + 1), val)
    else:
        flat.store_cycled(_main_diagonal(a, a.ndim), ..., val)


@implements(np.diag_indices, exact_order=True)
def diag_indices(n: Any, ndim: int = 2) -> tuple[Tracer, ...]:
    return (operations.arange(dim_of((1, indexing.integer(n)))),) * ndim


@implements(np.diag_indices_from, exact_order=True)
def diag_indices_from(arr: Tracer) -> tuple[Tracer, ...]:
    _check_cube(arr)
    return diag_indices(arr.shape[0], arr.ndim)


@implements(np.tril_indices)
def tril_indices(n: Any, k: Any = 0, m: Any = None) -> tuple[Tracer, ...]:
    return compaction.nonzero(tri(n, m, k, BOOL))


@implements(np.triu_indices)
def triu_indices(n: Any, k: Any = 0, m: Any = None) -> tuple[Tracer, ...]:
    return compaction.nonzero(~tri(n, m, k - 1, BOOL))


def _matrix_shape(x: Tracer) -> dict[str, Any]:
    if x.ndim != 2:
        raise ValueError("input array must be 2-d")
    return dict(zip("nm", x.shape))


@implements(np.tril_indices_from)
def tril_indices_from(arr: Tracer, k: Any = 0) -> tuple[Tracer, ...]:
    return tril_indices(k=k, **_matrix_shape(arr))


@implements(np.triu_indices_from)
def triu_indices_from(arr: Tracer, k: Any = 0) -> tuple[Tracer, ...]:
    return triu_indices(k=k, **_matrix_shape(arr))
