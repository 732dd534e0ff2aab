"""Cholesky and LU factors, and triangular solves, as cuSOLVER and cuBLAS take them.

The libraries' matrices are column-major, so the routines take and give transposes.
"""

from __future__ import annotations

import numpy as np

from rlx import ir
from rlx.ir import Type, Value, ops
from rlx.ir.types import INT32, INT64
from rlx.lower.gpu.libraries.routines import routine
from rlx.passes.rewrite import Replacement, rewrites
from rlx.passes.windows import affine

#: The libraries count in 32 bits.
MAX_ELEMENTS = (1 << 31) - 1


def _cholesky(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (lower,) = ops.cholesky.reference(a.mT)
    has_failed = np.isnan(lower[..., -1, -1])
    is_written = np.tri(a.shape[-1], dtype=bool) & ~has_failed[..., None, None]
    return np.where(is_written, lower, a.mT).mT, has_failed


@routine(_cholesky)
def cusolver_cholesky(a: Type) -> tuple[Type, Type]:
    """The factor in place of one triangle, and for each matrix a status, which is zero if it is."""
    return a, Type(INT32, a.shape[:-2])


def _lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    packed, rows = ops.lu.reference(a.mT)
    return packed.mT, rows


@routine(_lu)
def cusolver_lu(a: Type) -> tuple[Type, Type]:
    return a, Type(INT64, a.shape[:-1])


def _solve(a: np.ndarray, b: np.ndarray, *, lower: bool, unit: bool, flip: bool) -> np.ndarray:
    a = np.where(np.eye(a.shape[-1], dtype=bool) & unit, 1, a.mT if not flip else a)
    return ops.triangular_solve.reference(a, b.mT, lower=lower).mT


@routine(_solve)
def cublas_solve(a: Type, b: Type, *, lower: bool, unit: bool, flip: bool) -> Type:
    """With `unit`, the diagonal counts as ones. With `flip`, `a` is row-major after all."""
    return b


def _swap(x: Value) -> Value:
    return ir.move_axis(x, -1, -2)


def _fits(*arrays: Value) -> bool:
    return all(0 < x.type.size <= MAX_ELEMENTS for x in arrays)


@rewrites(ops.cholesky)
def _call_cholesky(a: Value) -> Replacement:
    if not _fits(a):
        return None
    factor, status = cusolver_cholesky.bind(_swap(a))
    row, column = (ir.positions(a.shape, axis) for axis in (a.ndim - 2, a.ndim - 1))
    has_factor = ops.equal(ir.reshape_to(status, (*status.shape, 1, 1)), 0)
    return ops.where(has_factor, ops.where(column <= row, _swap(factor), 0), np.nan)


@rewrites(ops.lu)
def _call_lu(a: Value) -> Replacement:
    if not _fits(a):
        return None
    packed, rows = cusolver_lu.bind(_swap(a))
    return _swap(packed), rows


@rewrites(ops.triangular_solve)
def _call_solve(a: Value, b: Value, *, lower: bool) -> Replacement:
    """The matrix is read where it lies, even if it is transposed or given a diagonal of ones."""
    if not _fits(a, b):
        return None
    unit, flip, order = False, True, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    while True:
        if a.op is ops.permute and a.attrs["axes"] == order:
            a, flip = a.inputs[0], not flip
        elif a.op is ops.where and _is_diagonal(a.inputs[0]) and ir.uniform(a.inputs[1]) == 1:
            a, unit = a.inputs[2], True
        else:
            return _swap(cublas_solve(a, _swap(b), lower=lower, unit=unit, flip=flip))


def _is_diagonal(mask: Value) -> bool:
    mask = mask.inputs[0] if mask.op is ops.broadcast else mask
    if mask.op is not ops.equal or mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    gap = affine(ops.subtract(*mask.inputs)) if mask.inputs[0].dtype == INT64 else None
    return gap is not None and gap[-2] == -gap[-3] != 0 and np.count_nonzero(gap) == 2


RULES = _call_cholesky, _call_lu, _call_solve
ROUTINES = cusolver_cholesky, cusolver_lu, cublas_solve
