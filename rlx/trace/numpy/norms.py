"""The norms of `numpy.linalg`, and the condition number."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from rlx.ir.types import kind, real_dtype
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.numpy import linalg, matrices
from rlx.trace.numpy.registry import Array, implements

Axes = tuple[int, ...]


def _euclidean(x: Tracer, along: Axes) -> Array:
    wide = operations.widened(x)
    squares = wide.real**2 + wide.imag**2 if kind(x.dtype) == "c" else wide * wide
    return np.sqrt(operations.asarray(squares.sum(along), real_dtype(x.dtype)))


def _of_vectors(x: Tracer, along: Axes, order: Any) -> Tracer:
    if order is None or order == 2:
        return _euclidean(x, along)
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    order, sizes = float(order), abs(x)
    if np.isinf(order):
        return sizes.max(along, initial=0) if order > 0 else sizes.min(along)
    if order == 0:
        return operations.astype(x != 0, sizes.dtype).sum(along)
    return (sizes**order).sum(along) ** (1 / order)


def _of_matrices(x: Array, along: Axes, order: Any) -> Tracer:
    if order in (None, "fro", "f"):
        return _euclidean(x, along)
    x = np.moveaxis(x, along, (-2, -1))
    if order == "nuc":
        return linalg.svdvals(x).sum(-1)
    if order not in (1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    sizes = linalg.svdvals(x) if order in (2, -2) else abs(x).sum(-2 if order in (1, -1) else -1)
    return sizes.max(-1, initial=0) if order > 0 else sizes.min(-1)


def _norm(x: Array, order: Any, axis: Any, keepdims: bool, *, of_matrices: bool) -> Tracer:
    x = operations.asarray(x)
    x = operations.asarray(x, dtypes.inexact(x.dtype))
    along = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    found = (_of_matrices if of_matrices else _of_vectors)(x, along, order)
    kept = tuple(1 if axis in along else dim for axis, dim in enumerate(x.dims))
    return arranging.reshape(found, kept) if keepdims and kept else found


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
    count = (
        operations.asarray(x).ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1
    )
    if count not in (1, 2) and (axis is not None or ord is not None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(x, ord, axis, keepdims, of_matrices=count == 2)


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tracer:
    return _norm(x, ord, axis, keepdims, of_matrices=False)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Tracer:
    return _norm(x, ord, (-2, -1), keepdims, of_matrices=True)


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Array:
    x = matrices.stacked(operations.asarray(x))
    if 0 in x.dims[-2:]:
        raise LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        values = linalg.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        a = matrices.square(linalg.widen(x))
        packed, rows = matrices.lu(a)
        inverse = matrices.solve_factored(packed, rows, matrices.identity(a))
        ratio = linalg.narrow(matrix_norm(a, ord=p) * matrix_norm(inverse, ord=p), x)
        ratio = np.where((matrices.diagonal(packed) == 0).any(-1), np.nan, ratio)
    return np.where(np.isnan(ratio) & ~np.isnan(x).any((-2, -1)), np.inf, ratio)[()]
