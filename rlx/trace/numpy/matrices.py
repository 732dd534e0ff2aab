"""The factorisations on tracers, which `numpy.linalg` and `scipy.linalg` share.

A ragged square matrix is padded with the identity, which leaves its factors as they are.
"""

from __future__ import annotations

import numpy as np
from numpy.linalg import LinAlgError

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import kind
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer, new_array, result
from rlx.trace.core.known import need_fixed_sizes
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current
from rlx.trace.numpy.products import conjugate, swap
from rlx.trace.numpy.registry import Array
from rlx.trace.numpy.sorting import reordered
from rlx.transforms.factorisations import with_unit_diagonal
from rlx.transforms.matrix_functions import as_determinant, as_pseudo_inverse, solution


def stacked(a: Tracer, error: type[Exception] = LinAlgError) -> Tracer:
    if a.ndim < 2:
        raise error(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    return a


def square(a: Tracer, error: type[Exception] = LinAlgError) -> Tracer:
    """`a`, checked to be a stack of square matrices."""
    rows, columns = (ir.index(axes.length(dim)) for dim in stacked(a, error).dims[-2:])
    message = "Last 2 dimensions of the array must be square"
    if rows is not columns:
        check(ops.equal(rows, columns), lambda: error(message))
    dims = (*a.dims[:-2], *[min(a.dims[-2:], key=axes.bound)] * 2)
    return new_array(axes.fit(a.value, a.dims, dims), dims)


def height(a: Tracer) -> Tracer:
    """How far above the diagonal each element of a matrix lies."""
    return operations.arange(a.dims[-1]) - operations.arange(a.dims[-2])[:, None]


def identity(a: Tracer) -> Tracer:
    """The identity matrix of the size and dtype of those in `a`."""
    return operations.astype(height(a) == 0, a.dtype)


def adjoint(a: Array) -> Tracer:
    return conjugate(swap(a))


def diagonal(a: Tracer) -> Array:
    return np.diagonal(a, 0, -2, -1)


def hermitian(a: Tracer, *, lower: bool) -> Array:
    """The Hermitian matrix of which `a` holds one triangle."""
    whole = np.where(height(a) <= 0 if lower else height(a) >= 0, a, adjoint(a))
    return np.where(height(a) == 0, a.real, whole) if kind(a.dtype) == "c" else whole


def _padded(a: Tracer) -> Value:
    if (inside := axes.mask(a.dims)) is None:
        return a.value
    return ops.where(inside, a.value, identity(a).value)


def lu(a: Tracer) -> tuple[Tracer, Tracer]:
    """Both factors in one matrix, and the order that the rows of `a` have in their product."""
    packed, rows = ops.lu.bind(_padded(a))
    return new_array(packed, a.dims), new_array(rows, a.dims[:-1])


def check_pivots(factor: Tracer) -> None:
    operations.check_all(diagonal(factor) != 0, lambda: LinAlgError("Singular matrix"))


def _harmless(a: Tracer, ok: Array) -> Array:
    """The identity for each matrix that fails, whose NaNs would reach a handler's gradient."""
    return np.where(ok.all(axis=-1)[..., None, None], a, identity(a))


def _cholesky(a: Tracer) -> Tracer:
    return new_array(ops.cholesky(_padded(a)), a.dims)


def cholesky(a: Tracer, *, lower: bool) -> Tracer:
    """One factor, from the same triangle of `a`. A NaN there spreads and is no error."""
    a = a if lower else swap(a)
    factor = _cholesky(a)
    spread = (np.isnan(a) & (height(a) <= 0)).any(axis=(-2, -1))
    ok = spread[..., None] | ~np.isnan(diagonal(factor))
    operations.check_all(ok, lambda: LinAlgError("Matrix is not positive definite"))
    if current().catching:
        factor = _cholesky(_harmless(a, ok))
    return factor if lower else swap(factor)


def _fitted(b: Tracer, a: Tracer) -> Tracer:
    """The right-hand sides `b`, with the stacking axes and the rows of their solutions."""
    message = f"matrices of shape {axes.describe(a.dims)} do not match {axes.describe(b.dims)}"
    axes.agree(a.dims[-1], b.dims[-2], message)
    dims: tuple[Dim, ...] = (*axes.broadcast_dims(a.dims[:-2], b.dims[:-2]), a.dims[-1], b.dims[-1])
    return new_array(axes.fit(b.value, b.dims, dims), dims)


def solve_triangular(a: Array, b: Tracer, *, lower: bool, unit: bool = False) -> Tracer:
    b = _fitted(b, a)
    matrix = _padded(_stacked_like(a, b))
    matrix = with_unit_diagonal(matrix) if unit else matrix
    return new_array(ops.triangular_solve(matrix, operations.masked(b, 0), lower=lower), b.dims)


def _stacked_like(a: Tracer, b: Tracer, own: int = 2) -> Tracer:
    """`a`, with the stacking axes of `b` before its `own` last axes."""
    dims = (*b.dims[:-2], *a.dims[-own:])
    return new_array(axes.fit(a.value, a.dims, dims), dims)


def take_rows(b: Tracer, rows: Tracer) -> Tracer:
    return reordered(b, arranging.broadcast_to(rows[..., None], b.dims), b.ndim - 2)


def solve_factored(packed: Tracer, rows: Tracer, b: Tracer) -> Tracer:
    half = solve_triangular(packed, take_rows(_fitted(b, packed), rows), lower=True, unit=True)
    return solve_triangular(packed, half, lower=False)


def solve(a: Tracer, b: Tracer) -> Tracer:
    (packed, rows), b = lu(a), _fitted(b, a)
    factors = packed
    if current().catching:
        a = _harmless(a, diagonal(packed) != 0)
        factors, rows = lu(a)
    check_pivots(packed)
    matrix, both = (_padded(_stacked_like(x, b)) for x in (a, factors))
    x = solution(matrix, operations.masked(b, 0), both, _stacked_like(rows, b, 1).value)
    return new_array(x, b.dims)


def _signed_pivots(a: Tracer) -> tuple[Tracer, Tracer]:
    """The sign of the row exchanges and the pivots, whose product is the determinant."""
    packed, rows = lu(a)
    inversions = (rows[..., :, None] > rows[..., None, :]) & (height(a) > 0)
    return operations.asarray(1 - 2 * (inversions.sum(axis=(-2, -1)) % 2), a.dtype), diagonal(
        packed
    )


def _in_logarithms(sign: Tracer, pivots: Tracer) -> tuple[Array, Array]:
    sizes, singular = abs(pivots), (pivots == 0).any(axis=-1)
    phases = pivots / sizes if kind(pivots.dtype) == "c" else np.where(pivots < 0, -1, 1)
    sign = sign * operations.asarray(phases, sign.dtype).prod(axis=-1)
    logarithm = np.where(singular, -np.inf, np.log(sizes).sum(axis=-1))
    return np.where(singular, 0, sign)[()], logarithm[()]


def log_determinant(a: Tracer) -> tuple[Tracer, Tracer]:
    return _in_logarithms(*_signed_pivots(a))


def determinant(a: Tracer) -> Tracer:
    """The product of the pivots, or logarithms where a partial product leaves the range."""
    sign, pivots = _signed_pivots(a)
    product = sign * pivots.prod(axis=-1)
    exact = np.isfinite(product) & ((product != 0) | (pivots == 0).any(axis=-1))
    sign, logarithm = _in_logarithms(sign, pivots)
    found = operations.asarray(np.where(exact, product + 0, sign * np.exp(logarithm)))
    return (
        result(as_determinant(found.value, _padded(a)), found.dims)
        if a.value.type.size
        else found[()]
    )


def pseudo_inverse(a: Tracer, u: Tracer, values: Tracer, vh: Tracer, kept: Tracer) -> Tracer:
    """From the SVD of `a`, and which of its values count."""
    found = adjoint(vh) @ (np.where(kept, 1 / values, 0)[..., None] * adjoint(u))
    padded = (operations.masked(x, 0) for x in (found, a, kept))
    return new_array(as_pseudo_inverse(*padded), found.dims) if a.value.type.size else found


def eigh(a: Tracer, *, lower: bool) -> tuple[Tracer, Tracer]:
    value = operations.static(a if lower else adjoint(a), "eigh")
    values, vectors = map(new_array, ops.eigh.bind(value))
    operations.check_all(~np.isnan(values), lambda: LinAlgError("Eigenvalues did not converge"))
    return values, vectors


def svd(a: Tracer, *, full: bool = False, inverts: bool = False) -> tuple[Tracer, Tracer, Tracer]:
    """Ragged matrices are padded with zeros. Only vectors of non-zero values are then right.

    `inverts` says that it is for a `pseudo_inverse`, whose derivative needs no others.
    """
    if axes.is_ragged(a.dims) and current().world.recording is not None and not inverts:
        # A derivative needs the vectors, which a zero value would share with the padding's.
        need_fixed_sizes()
    operations.check_all(~np.isnan(a), lambda: LinAlgError("SVD did not converge"))
    u, s, vh = ops.svd.bind(operations.masked(a, 0), full=full)
    if not axes.is_ragged(a.dims):
        return new_array(u), new_array(s), new_array(vh)
    *batch, m, n = a.dims
    rank = axes.extent(ops.minimum(*(ir.index(axes.length(dim)) for dim in (m, n))), s.shape[-1])
    shapes = (*batch, m, rank), (*batch, rank), (*batch, rank, n)
    return new_array(u, shapes[0]), new_array(s, shapes[1]), new_array(vh, shapes[2])
