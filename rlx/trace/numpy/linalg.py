"""`numpy.linalg`: solving and factorising. Like NumPy, it works in double precision throughout."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError, _linalg  # type: ignore[attr-defined]

from rlx.ir import ops
from rlx.ir.types import (
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    kind,
    real_dtype,
)
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array, number, result
from rlx.trace.flow import branches
from rlx.trace.numpy import matrices
from rlx.trace.numpy.conversion import flat
from rlx.trace.numpy.einsum import chained
from rlx.trace.numpy.matrices import adjoint, square, stacked
from rlx.trace.numpy.products import check_out, promoted, swap
from rlx.trace.numpy.registry import Array, implements, since, unsupported
from rlx.trace.numpy.sorting import argsort, reordered


def widen(a: Array, *others: Array) -> Tracer:
    """`a` in the dtype that NumPy hands to LAPACK for it and the other operands."""
    tracers = [operations.asarray(x) for x in (a, *others)]
    for x in tracers:
        if x.dtype in HALVES:
            raise TypeError(f"array type {x.dtype} is unsupported in linalg")
    return operations.asarray(tracers[0], dtypes.promote(FLOAT64, *(x.dtype for x in tracers)))


def narrow(x: Tracer, *operands: Array) -> Array:
    """A result in C order, and in single precision if all the operands are."""
    single = all(operations.asarray(a).dtype in (FLOAT32, COMPLEX64) for a in operands)
    dtype = {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}[x.dtype] if single else x.dtype
    return result(operations.convert(x, dtype), x.dims)


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Tracer:
    matrix, sides = widen(a, b), widen(b, a)
    if not sides.ndim:
        raise ValueError("solve: Input operand 1 does not have enough dimensions")
    x = matrices.solve(square(matrix), sides[:, None] if sides.ndim == 1 else sides)
    return narrow(x[..., 0] if sides.ndim == 1 else x, a, b)


@implements(np.linalg.inv)
def inv(a: Array) -> Tracer:
    matrix = square(widen(a))
    return narrow(matrices.solve(matrix, matrices.identity(matrix)), a)


@implements(np.linalg.det)
def det(a: Array) -> Tracer:
    return narrow(matrices.determinant(square(widen(a))), a)


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> Any:
    parts = matrices.log_determinant(square(widen(a)))
    return _linalg.SlogdetResult(*(narrow(part, a) for part in parts))


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Tracer:
    return narrow(matrices.cholesky(square(widen(a)), lower=not upper), a)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode in ("raw", "full", "f", "economic", "e"):
        raise unsupported(f"`numpy.linalg.qr` with `mode={mode!r}`")
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"Unrecognized mode '{mode}'")
    value = operations.static(stacked(widen(a)), "numpy.linalg.qr")
    q, r = (narrow(new_array(part), a) for part in ops.qr.bind(value, full=mode == "complete"))
    return r if mode == "r" else _linalg.QRResult(q, r)


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    parts = matrices.eigh(square(widen(a)), lower=UPLO.upper() == "L")
    return _linalg.EighResult(*(narrow(part, a) for part in parts))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Tracer:
    return eigh(a, UPLO).eigenvalues


def complex_eig(a: Array) -> list[Array]:
    matrix = square(widen(a))
    operations.check_all(
        np.isfinite(matrix), lambda: LinAlgError("Array must not contain infs or NaNs")
    )
    parts = [new_array(x) for x in ops.eig.bind(operations.static(matrix, "numpy.linalg.eig"))]
    operations.check_all(~np.isnan(parts[0]), lambda: LinAlgError("Eigenvalues did not converge"))
    return [narrow(part, a) for part in parts]


def real_if(condition: Tracer, *parts: Tracer) -> tuple[Array, ...]:
    """The real parts on calls where `condition` holds. Whatever uses them is traced both ways."""
    return branches.branch(
        condition.value,
        lambda: tuple(operations.astype(part, real_dtype(part.dtype)) for part in parts),
        lambda: tuple(map(arranging.copy, parts)),
    )


#: Until version 2.5, NumPy's eigenvalues were real whenever they could be.
_EIG_MAY_BE_REAL = not since("2.5")


@implements(np.linalg.eig)
def eig(a: Array) -> Any:
    values, vectors = complex_eig(a)
    if _EIG_MAY_BE_REAL and kind(operations.asarray(a).dtype) != "c":
        values, vectors = real_if((values.imag == 0).all(), values, vectors)
    return _linalg.EigResult(values, vectors)


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Array:
    return eig(a).eigenvalues


def _svd(a: Tracer, hermitian: bool, full: bool = False) -> tuple[Tracer, Tracer, Tracer]:
    if not hermitian:
        return matrices.svd(stacked(a), full=full)
    values, vectors = matrices.eigh(square(a), lower=True)
    order = argsort(abs(values))[..., ::-1]
    values = reordered(values, order, order.ndim - 1)
    u = swap(matrices.take_rows(swap(vectors), order))
    return u, abs(values), adjoint(np.where(values[..., None, :] < 0, -u, u))


@implements(np.linalg.svd)
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    matrix = widen(a)
    if not compute_uv:
        return narrow(_svd(matrix, hermitian)[1], a)
    operations.static(matrix, "numpy.linalg.svd")
    parts = _svd(matrix, hermitian, bool(full_matrices))
    return _linalg.SVDResult(*(narrow(part, a) for part in parts))


@implements(np.linalg.svdvals)
def svdvals(x: Array) -> Tracer:
    return svd(x, compute_uv=False)


def _rounding(a: Tracer, dtype: np.dtype) -> Any:
    """The share of the largest singular value that is lost to rounding."""
    rows, columns = a.shape[-2:]
    return np.maximum(rows, columns) * float(np.finfo(dtype).eps)


def _significant(values: Tracer, share: Array) -> Tracer:
    return values > operations.asarray(share)[..., None] * values.max(-1, keepdims=True, initial=0)


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: Array, tol: Array = None, hermitian: bool = False, *, rtol: Array = None
) -> Tracer:
    if rtol is not None and tol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    A = operations.asarray(A)
    if A.ndim < 2:
        return number(operations.convert(A.any(), INT64))
    values = svd(A, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return (values > operations.asarray(tol)[..., None]).sum(axis=-1)
    return _significant(values, _rounding(A, values.dtype) if rtol is None else rtol).sum(axis=-1)


#: NumPy's cut-off for a pseudo-inverse when it is given none.
_PINV_SHARE = 1e-15


@implements(np.linalg.pinv)
def pinv(a: Array, rcond: Array = None, hermitian: bool = False, *, rtol: Array = ...) -> Tracer:
    if rcond is not None and rtol is not ...:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    a = operations.asarray(a)
    if 0 in a.dims[-2:]:
        whole = since("2.6") and a.dtype.kind in "biu"
        return arranging.copy(operations.asarray(swap(stacked(a)), FLOAT64 if whole else None))
    matrix = matrices.hermitian(square(widen(a)), lower=True) if hermitian else widen(a)
    u, values, vh = _svd(matrix, True) if hermitian else matrices.svd(stacked(matrix), inverts=True)
    if rcond is None:
        rcond = _PINV_SHARE if rtol is ... else _rounding(a, a.dtype) if rtol is None else rtol
    return narrow(matrices.pseudo_inverse(matrix, u, values, vh, _significant(values, rcond)), a)


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: Array = None) -> tuple[Tracer, ...]:
    matrix, given = widen(a, b), widen(b, a)
    sides = given[:, None] if given.ndim == 1 else given
    if matrix.ndim != 2 or sides.ndim != 2:
        raise LinAlgError("Array must be two-dimensional")
    rows, columns = matrix.shape
    operations.check_all(rows == sides.shape[0], lambda: LinAlgError("Incompatible dimensions"))
    share = operations.asarray(_rounding(matrix, FLOAT64) if rcond is None else rcond, FLOAT64)
    u, values, vh = matrices.svd(matrix, inverts=True)
    # LAPACK reads a cut-off outside (0, 1) as the unit round-off.
    kept = _significant(values, np.where((share > 0) & (share < 1), share, np.finfo(float).epsneg))
    # The factors give the more accurate solution, and the inverse its derivative in `a`.
    inverse = matrices.pseudo_inverse(matrix, u, values, vh, kept)
    u, s, vh, fixed = (operations.pointwise(ops.stop_gradient, y) for y in (u, values, vh, inverse))
    x = adjoint(vh) @ (np.where(kept, 1 / s, 0)[:, None] * (adjoint(u) @ sides))
    x = x + (inverse - fixed) @ np.where(np.isfinite(sides), sides, 0)
    rank, residuals = kept.sum(), (abs(sides - matrix @ x) ** 2).sum(axis=0)
    residuals = residuals[: residuals.size * ((rank == columns) & (rows > columns))]
    x = x[:, 0] if given.ndim == 1 else x
    x, residuals, values = (narrow(part, a, b) for part in (x, residuals, values))
    return x, residuals, rank.astype(INT32), values


@implements(np.linalg.matrix_power, exact_order=True)
def matrix_power(a: Array, n: int) -> Tracer:
    matrix, n = square(operations.asarray(a)), operator.index(n)
    if n == 0:
        return arranging.copy(arranging.broadcast_to(matrices.identity(matrix), matrix.dims))
    power, factors = inv(matrix) if n < 0 else operations.asarray(a), []
    for bit in range(abs(n).bit_length()):
        power = power @ power if bit else power
        factors += [power] * (abs(n) >> bit & 1)
    return functools.reduce(operator.matmul, factors)


@implements(np.linalg.multi_dot, exact_order=True)
def multi_dot(arrays: Sequence[Array], *, out: Array = None) -> Tracer:
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    first, *middle, last = promoted(*arrays)
    if not middle:
        return np.dot(first, last, out)
    if {first.ndim, last.ndim} - {1, 2} or any(x.ndim != 2 for x in middle):
        raise LinAlgError("Array must be two-dimensional")
    return check_out(out, chained([first, *middle, last]))


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Tracer:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    a = operations.asarray(a)
    shape = operations.static(a, "numpy.linalg.tensorinv").shape
    return inv(a.reshape(math.prod(shape[ind:]), -1)).reshape(shape[ind:] + shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Sequence[int] | None = None) -> Tracer:
    a, b = operations.asarray(a), operations.asarray(b)
    if axes is not None:
        a = np.moveaxis(a, tuple(axes), range(-len(axes), 0))
    shape = operations.static(a, "numpy.linalg.tensorsolve").shape[b.ndim - a.ndim :]
    size = math.prod(shape)
    if a.size != size**2:
        raise LinAlgError("Input arrays must satisfy prod(a.shape[b.ndim:]) == prod(b.shape)")
    return solve(a.reshape(size, size), flat(b)).reshape(shape)
