"""`scipy.linalg`: factorisations of dense matrices, and solving with them.

The `overwrite_*` arguments permit SciPy to destroy an operand. Here it is left as it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import FLOAT32, FLOAT64, INT32, INT64
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array, number, result
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy import matrices, norms
from rlx.trace.numpy.conversion import with_axes
from rlx.trace.numpy.linalg import real_if
from rlx.trace.numpy.matrices import adjoint, height
from rlx.trace.numpy.products import promoted, swap
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sorting import argsort
from rlx.trace.scipy.routines import fixed_shape, writing


def require_finite(*operands: Tracer) -> None:
    for x in operands:
        operations.check_all(
            np.isfinite(x), lambda: ValueError("array must not contain infs or NaNs")
        )


def require_solved(x: Tracer, failure: str, *operands: Tracer) -> None:
    """A solver that fails gives NaNs or infinities, which is an error unless it was given some."""
    ok = np.isfinite(x).all()
    for operand in operands:
        ok = ok | ~np.isfinite(operand).all()
    operations.check_all(ok, lambda: np.linalg.LinAlgError(failure))


def _operands(a: Array, *others: Array, check_finite: bool) -> list[Tracer]:
    """A square matrix and further arrays, in the one dtype that SciPy hands to LAPACK."""
    tracers = [operations.asarray(x) for x in (a, *others)]
    tracers = promoted(*tracers, dtype=dtypes.promote(FLOAT32, *(x.dtype for x in tracers)))
    if check_finite:
        require_finite(*tracers)
    return [matrices.square(tracers[0], ValueError), *tracers[1:]]


def _inexact(x: Array) -> Tracer:
    """Some routines take all integers as float64, where others make narrow ones float32."""
    x = operations.asarray(x)
    return operations.asarray(x, dtypes.inexact(x.dtype))


def _returned(x: Array) -> Tracer:
    """A result. The memory order of SciPy's matrices varies with the routine and the version."""
    return result(x.value, x.dims, "C" if x.ndim < 2 else None)


def _by_columns(solver: Callable[[Tracer], Tracer], b: Tracer) -> Tracer:
    if not b.ndim:
        raise ValueError("the right-hand side must have at least one dimension")
    return _returned(solver(b[:, None])[..., 0] if b.ndim == 1 else solver(b))


def _transposer(trans: int | str) -> Callable[[Tracer], Tracer] | None:
    choices = {0: None, "N": None, 1: swap, "T": swap, 2: adjoint, "C": adjoint}
    if trans not in choices:
        raise ValueError(f"illegal value {trans!r} for `trans`")
    return choices[trans]


@implements("scipy.linalg.solve_triangular", exact_order=True)
def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    a, b = _operands(a, b, check_finite=check_finite)
    if transposed := _transposer(trans):
        a, lower = transposed(a), not lower
    if not unit_diagonal:
        matrices.check_pivots(a)
    return _by_columns(
        lambda b: matrices.solve_triangular(a, b, lower=bool(lower), unit=unit_diagonal), b
    )


@implements("scipy.linalg.cholesky", exact_order=True)
def cholesky(
    a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Tracer:
    return _returned(matrices.cholesky(*_operands(a, check_finite=check_finite), lower=lower))


@implements("scipy.linalg.cho_factor", exact_order=True)
def cho_factor(
    a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tracer, Any]:
    (a,) = _operands(a, check_finite=check_finite)
    if a.ndim > 2:
        raise NotCovered("scipy.linalg.cho_factor", "a stack of matrices")
    inside = height(a) <= 0 if lower else height(a) >= 0
    _, flag = scipy.linalg.cho_factor(np.eye(1), bool(lower))  # Versions differ in its type.
    return _returned(np.where(inside, matrices.cholesky(a, lower=lower), a)), flag


def _solve_cholesky(factor: Tracer, b: Tracer) -> Tracer:
    half = matrices.solve_triangular(factor, b, lower=True)
    return matrices.solve_triangular(adjoint(factor), half, lower=False)


@implements("scipy.linalg.cho_solve", exact_order=True)
def cho_solve(
    c_and_lower: tuple[Array, bool], b: Array, overwrite_b: bool = False, check_finite: bool = True
) -> Tracer:
    factor, lower = c_and_lower
    factor, b = _operands(factor, b, check_finite=check_finite)
    return _by_columns(lambda b: _solve_cholesky(factor if lower else adjoint(factor), b), b)


def _solve_structured(a: Array, b: Tracer, structure: str | None, lower: bool) -> Tracer:
    """Solve, reading only the part of `a` that its structure calls for."""
    above = height(a)
    match structure:
        case "pos" | "positive definite":
            factor = matrices.cholesky(matrices.hermitian(a, lower=lower), lower=True)
            return _solve_cholesky(factor, b)
        case "her" | "hermitian":
            a = matrices.hermitian(a, lower=lower)
        case "sym" | "symmetric":
            a = np.where(above <= 0 if lower else above >= 0, a, swap(a))
        case "diagonal" | "tridiagonal":
            a = np.where(abs(above) <= (structure == "tridiagonal"), a, 0)
        case "lower triangular" | "upper triangular":
            a = np.where(above <= 0 if structure == "lower triangular" else above >= 0, a, 0)
        case _ if structure not in (None, "gen", "general", "banded"):
            raise ValueError(f"{structure} is not a recognized matrix structure")
    return matrices.solve(a, b)


@implements("scipy.linalg.solve", exact_order=True)
def solve(
    a: Array,
    b: Array,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Tracer:
    a, b = map(_inexact, promoted(a, b))
    a, b = _operands(a, with_axes(b, 1), check_finite=check_finite)
    if transposed and (a.dtype.kind == "c" or assume_a not in (None, "gen", "general")):
        raise NotCovered("scipy.linalg.solve", "`transposed` and a complex or special matrix")
    a = swap(a) if transposed else a
    return _by_columns(lambda b: _solve_structured(a, b, assume_a, lower), b)


@implements("scipy.linalg.inv", exact_order=True)
def inv(
    a: Array,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Tracer:
    (a,) = _operands(a, check_finite=check_finite)
    return _returned(_solve_structured(a, matrices.identity(a), assume_a, lower))


@implements("scipy.linalg.det")
def det(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    (a,) = _operands(a, check_finite=check_finite)
    return matrices.determinant(operations.asarray(a, dtypes.promote(a.dtype, FLOAT64)))


def _exchange(rows: ir.Value, i: ir.Value, j: ir.Value) -> ir.Value:
    place = ir.positions(rows.shape, 0)
    return ops.gather(
        rows, ops.where(ops.equal(place, i), j, ops.where(ops.equal(place, j), i, place))
    )


def _single(a: Tracer, function: str) -> int:
    if operations.static(a, function).ndim > 2:
        raise NotCovered(function, "a stack of matrices")
    return a.shape[0]


@implements("scipy.linalg.lu_factor", exact_order=True)
def lu_factor(
    a: Array, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tracer, Tracer]:
    if len(set(operations.asarray(a).dims[-2:])) > 1:
        raise NotCovered("scipy.linalg.lu_factor", "a matrix that is not square")
    (a,) = _operands(a, check_finite=check_finite)
    size = _single(a, "scipy.linalg.lu_factor")
    packed, wanted = matrices.lu(a)
    place = ops.iota(size=size)

    def find_pivot(step: ir.Value, rows: ir.Value, pivots: ir.Value) -> list[ir.Value]:
        there = ops.where(ops.equal(rows, ops.gather(wanted.value, step)), place, 0)
        pivot = ops.reduce(there, combine=ops.add, axes=(0,))
        return [_exchange(rows, step, pivot), ops.where(ops.equal(place, step), pivot, pivots)]

    _, pivots = ir.repeat(size, find_pivot, [place, place])
    return _returned(packed), new_array(ir.astype(pivots, INT32))


@implements("scipy.linalg.lu_solve", exact_order=True)
def lu_solve(
    lu_and_piv: tuple[Array, Array],
    b: Array,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    packed, b = _operands(lu_and_piv[0], b, check_finite=False)
    if check_finite:
        require_finite(b)
    size, pivots = (
        _single(packed, "scipy.linalg.lu_solve"),
        operations.asarray(lu_and_piv[1], INT64),
    )
    (order,) = ir.repeat(
        size,
        lambda step, rows: [_exchange(rows, step, ops.gather(pivots.value, step))],
        [ops.iota(size=size)],
    )
    rows, transposed = new_array(order), _transposer(trans)

    def solver(b: Tracer) -> Tracer:
        if transposed is None:
            return matrices.solve_factored(packed, rows, b)
        half = matrices.solve_triangular(transposed(packed), b, lower=True)
        mixed = matrices.solve_triangular(transposed(packed), half, lower=False, unit=True)
        return matrices.take_rows(mixed, argsort(rows))

    return _by_columns(solver, b)


@implements("scipy.linalg.eigh", exact_order=True)
def eigh(
    a: Array,
    b: Array = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    subset_by_index: Any = None,
) -> Any:
    a, *metric = _operands(a, *([] if b is None else [b]), check_finite=check_finite)
    if metric:  # With b = l @ l.H, solve the ordinary problem for inv(l) @ a @ inv(l).H.
        b = matrices.hermitian(matrices.square(metric[0], ValueError), lower=lower)
        factor = matrices.cholesky(b, lower=True)
        half = matrices.solve_triangular(factor, matrices.hermitian(a, lower=lower), lower=True)
        a = matrices.solve_triangular(factor, adjoint(half), lower=True)
    values, vectors = matrices.eigh(a, lower=lower)
    if metric:
        vectors = matrices.solve_triangular(adjoint(factor), vectors, lower=False)
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < a.shape[-1]:
            raise ValueError("Requested eigenvalue indices are not valid")
        values, vectors = values[..., first : last + 1], vectors[..., first : last + 1]
    return _returned(values) if eigvals_only else (_returned(values), _returned(vectors))


@implements("scipy.linalg.eigvalsh", exact_order=True)
def eigvalsh(
    a: Array,
    b: Array = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    subset_by_index: Any = None,
) -> Tracer:
    subset = {"subset_by_index": subset_by_index}
    return eigh(a, b, lower=lower, eigvals_only=True, check_finite=check_finite, **subset)


@implements("scipy.linalg.eigvals")
def eigvals(
    a: Array, b: None = None, overwrite_a: bool = False, check_finite: bool = True
) -> Tracer:
    if b is not None:
        raise NotCovered("scipy.linalg.eigvals", "a second matrix")
    (a,) = _operands(a, check_finite=check_finite)
    fixed_shape(a, "scipy.linalg.eigvals")
    return new_array(
        ir.with_routine(writing(scipy.linalg.eigvals), lambda a: ops.eig.bind(a)[0], a.value)
    )


@implements("scipy.linalg.eig", exact_order=True)
def eig(
    a: Array,
    b: None = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    if left or b is not None:
        raise NotCovered("scipy.linalg.eig", "left eigenvectors, or a second matrix")
    if not right:
        return eigvals(a, check_finite=check_finite)
    (a,) = _operands(a, check_finite=check_finite)
    fixed_shape(a, "scipy.linalg.eig")
    values, vectors = (_returned(new_array(x)) for x in ops.eig.bind(a.value))
    if a.dtype.kind != "c":
        (vectors,) = real_if((values.imag == 0).all(), vectors)
    return values, vectors


@implements("scipy.linalg.norm")
def norm(
    a: Array, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    a = operations.asarray(a)
    if check_finite:
        require_finite(a)
    # SciPy leaves some norms to LAPACK and BLAS, which give a Python float.
    plain = a.dtype.char in "fdFD" and 0 not in a.dims and axis is None and not keepdims
    if plain and a.ndim == 2 and ord in (1, np.inf):
        orders = [arranging.is_contiguous(a, order) for order in "CF"]
        plain = None in orders or orders[0] != orders[1]
        return norms.norm(a, ord).item() if plain else norms.norm(a, ord)
    if not plain or a.ndim != 1 or ord not in (None, 2):
        return norms.norm(a, ord, axis, keepdims)
    # BLAS scales a vector against overflow.
    largest = abs(a).max(initial=0)
    scale = operations.pointwise(
        ops.stop_gradient, np.where((largest > 0) & (largest < np.inf), largest, 1)
    )
    return number(operations.convert(scale * norms.norm(a / scale), FLOAT64))


#: The degree of the Pade approximant to `exp`, and the norm up to which it is exact in float64.
_PADE_DEGREE, _PADE_NORM = 13, 5.37


@implements("scipy.linalg.expm", exact_order=True)
def expm(A: Array) -> Tracer:
    """Halve the matrix until it is small, approximate, and square as often."""
    (a,) = _operands(_inexact(A), check_finite=False)
    size = norms.matrix_norm(a, ord=1, keepdims=True)
    halvings: Array = np.where(np.isfinite(size), np.ceil(np.log2(size / _PADE_NORM)), 0).clip(0)
    halvings = operations.pointwise(ops.stop_gradient, halvings)
    small, n = a * 0.5**halvings, _PADE_DEGREE
    squared, eye = small @ small, matrices.identity(a)

    def series(first: int) -> Tracer:
        terms = [math.comb(n, k) / math.perm(2 * n, k) * eye for k in range(first, n + 1, 2)]
        total = terms.pop()
        while terms:
            total = squared @ total + terms.pop()
        return total

    def square_again(trip: ir.Value, value: ir.Value) -> list[ir.Value]:
        power = new_array(value, a.dims)
        return [operations.asarray(np.where(result(trip) < halvings, power @ power, power)).value]

    even, odd = series(0), small @ series(1)
    start = matrices.solve_factored(*matrices.lu(even - odd), even + odd)
    count = ir.astype(halvings.max(initial=0).value, INT64)
    return _returned(new_array(ir.repeat(count, square_again, [start.value])[0], a.dims))
