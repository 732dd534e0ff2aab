"""Cholesky and LU factors, and triangular solves, as cuSOLVER and cuBLAS take them.

The libraries' matrices are column-major, so the routines take and give transposes. Each works on
the corner of some `order`, and leaves the rest as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Op, Type, Value, ops
from rlx.ir.types import INT32, INT64
from rlx.lower.gpu.libraries.routines import routine
from rlx.passes.corners import Lengths, corner_of, padded, row_order, seen_through
from rlx.passes.rewrite import Replacement, rewrites

#: The libraries count in 32 bits.
MAX_ELEMENTS = (1 << 31) - 1
#: A ragged matrix of at least this bound is cut to the least of these shares that holds it.
MIN_CUT_ORDER, CORNERS = 256, (1, 2, 4, 6, 8, 11, 14, 16, 18, 20, 22, 24, 26, 28, 30, 32)


def _cholesky(a: np.ndarray, *, order: int) -> tuple[np.ndarray, np.ndarray]:
    factor = a.mT.copy()
    (lower,) = ops.cholesky.reference(corner := factor[..., :order, :order])
    has_failed = np.isnan(lower[..., -1, -1])
    np.copyto(corner, lower, where=np.tri(order, dtype=bool) & ~has_failed[..., None, None])
    return factor.mT, has_failed


@routine(_cholesky)
def cusolver_cholesky(a: Type, *, order: int) -> tuple[Type, Type]:
    """The factor in place of one triangle, and for each matrix a status, which is zero if it is."""
    return a, Type(INT32, a.shape[:-2])


def _lu(a: np.ndarray, *, order: int) -> tuple[np.ndarray, np.ndarray]:
    packed, rows = a.mT.copy(), np.full(a.shape[:-1], -1)
    corner = packed[..., :order, :order]
    corner[...], rows[..., :order] = ops.lu.reference(corner)
    return packed.mT, rows


@routine(_lu)
def cusolver_lu(a: Type, *, order: int) -> tuple[Type, Type]:
    """The order of the rows is undefined from `order` on."""
    return a, Type(INT64, a.shape[:-1])


def _solve(
    a: np.ndarray, b: np.ndarray, *, lower: bool, unit: bool, flip: bool, order: int
) -> np.ndarray:
    a = np.where(np.eye(a.shape[-1], dtype=bool) & unit, 1, a.mT if not flip else a)
    top = (x := b.mT.copy())[..., :order, :]
    top[...] = ops.triangular_solve.reference(a[..., :order, :order], top, lower=lower)
    return x.mT


@routine(_solve)
def cublas_solve(a: Type, b: Type, *, lower: bool, unit: bool, flip: bool, order: int) -> Type:
    """With `unit`, the diagonal counts as ones. With `flip`, `a` is row-major after all."""
    return b


def _on_corner(corner: Lengths, op: Op, *operands: Value, **settings: bool) -> Sequence[Value]:
    """Call a routine on a part of the matrix that holds its `corner`.

    The size of a call is fixed when it is captured, so the GPU chooses among several.
    """
    size, length = operands[0].shape[-1], corner.get(operands[0].ndim - 1)

    def choose(orders: Sequence[int]) -> Sequence[Value]:
        if len(orders) == 1:
            return op.bind(*operands, **settings, order=orders[0])
        less, more = orders[: len(orders) // 2], orders[len(orders) // 2 :]
        return ir.cond(ops.less_equal(length, less[-1]), lambda: choose(less), lambda: choose(more))

    return choose([size * x // CORNERS[-1] for x in CORNERS] if length else [size])


def _corner(a: Value) -> Lengths:
    """That of one large ragged matrix."""
    is_one = a.shape[-1] >= MIN_CUT_ORDER and a.type.size == a.shape[-1] ** 2
    return corner_of(a) if is_one else {}


def _swap(x: Value) -> Value:
    return ir.move_axis(x, -1, -2)


def _fits(*arrays: Value) -> bool:
    return all(0 < x.type.size <= MAX_ELEMENTS for x in arrays)


@rewrites(ops.cholesky)
def _call_cholesky(a: Value) -> Replacement:
    if not _fits(a):
        return None
    factor, status = _on_corner(corner := _corner(a), cusolver_cholesky, _swap(a))
    row, column = (ir.positions(a.shape, axis) for axis in (a.ndim - 2, a.ndim - 1))
    has_factor = ops.equal(ir.reshape_to(status, (*status.shape, 1, 1)), 0)
    lower = ops.where(has_factor, ops.where(column <= row, _swap(factor), 0), np.nan)
    return padded(corner, lower)


@rewrites(ops.lu)
def _call_lu(a: Value) -> Replacement:
    if not _fits(a):
        return None
    packed, rows = _on_corner(corner := _corner(a), cusolver_lu, _swap(a))
    return padded(corner, _swap(packed)), row_order(corner, rows)


@rewrites(ops.triangular_solve)
def _call_solve(a: Value, b: Value, *, lower: bool) -> Replacement:
    """The matrix is read where it lies, even if it is transposed or given a diagonal of ones."""
    if not _fits(a, b):
        return None
    source, is_transposed, is_unit = seen_through(a)
    settings = {"lower": lower, "unit": is_unit, "flip": not is_transposed}
    return _swap(_on_corner(_corner(source), cublas_solve, source, _swap(b), **settings)[0])


RULES = _call_cholesky, _call_lu, _call_solve
ROUTINES = cusolver_cholesky, cusolver_lu, cublas_solve
