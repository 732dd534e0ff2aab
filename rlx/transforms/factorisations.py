"""The forward derivatives of the matrix factorisations, in the form of `derivatives`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Op, Value, ops
from rlx.ir.ops import scale, where
from rlx.ir.types import kind, real_dtype
from rlx.passes.corners import corner_of, within
from rlx.transforms.common import (
    Tangent,
    conjugate,
    held,
    insert_axes,
    plus,
    sum_over,
    swap,
    take_along,
)

#: Eigenvalues or singular values within this many roundings of each other are a repeated one.
TIE_ROUNDINGS = 64


def adjoint(a: Value) -> Value:
    return conjugate(swap(a))


def height(a: Value) -> Value:
    """How far above the diagonal each element of a matrix lies."""
    return ir.positions(a.shape[-2:], 1) - ir.positions(a.shape[-2:], 0)


def _lower(a: Value, highest: int = 0) -> Value:
    return where(height(a) <= highest, a, 0)


def _upper(a: Value) -> Value:
    return where(height(a) >= 0, a, 0)


def _on_diagonal(a: Value) -> Value:
    return ops.equal(height(a), 0)


def diagonal(a: Value) -> Value:
    return sum_over(where(_on_diagonal(a), a, 0), [a.ndim - 1])


def as_row(vector: Value, like: Value) -> Value:
    return insert_axes(ir.astype(vector, like.dtype), [vector.ndim - 1])


def _real_part(a: Value) -> Value:
    """The real part, in the dtype of `a`."""
    return ir.astype(ir.astype(a, real_dtype(a.dtype)), a.dtype)


def _imaginary_diagonal(a: Value) -> Value:
    return where(_on_diagonal(a), a - _real_part(a), 0)


def _hermitian(a: Value) -> Value:
    """The matrix that LAPACK reads from the lower triangle of `a`."""
    return where(_on_diagonal(a), _real_part(a), _lower(a, -1) + adjoint(_lower(a, -1)))


def denominators(values: Value, like: Value) -> list[Value]:
    """What the derivatives of vectors divide by: for each pair of values, their difference; and for
    singular values also their sum, and the second of them."""
    row = as_row(values, like)
    return [row - swap(row), row + swap(row), row]


def are_ties(values: Value, like: Value, size: Value | None = None) -> list[Value]:
    """Which `denominators` are only the rounding of numbers of some `size`, or of the values."""
    noise = TIE_ROUNDINGS * float(np.finfo(like.dtype).eps)
    size = size or ops.absolute(as_row(values, like))
    gaps, sums, zeros = (
        held(ops.absolute(x)) <= held(noise * size) for x in denominators(values, like)
    )
    return [gaps & ~_on_diagonal(gaps), sums & ~_on_diagonal(sums), zeros]


def inverted(denominators: Sequence[Value], chosen: Sequence[Value], fill: float) -> list[Value]:
    """The inverses of the `chosen` denominators, and `fill` for the others."""
    found = [where(keep, 1 / x, fill) for keep, x in zip(chosen, denominators)]
    return [where(_on_diagonal(x), 0, x) for x in found[:2]] + found[2:]


def _inverses(values: Value, like: Value) -> list[Value]:
    """A tie gives NaN. Dividing by its rounding would give a plausible, wrong number."""
    return inverted(denominators(values, like), [~x for x in are_ties(values, like)], math.nan)


def _solve(a: Value, b: Value, *, lower: bool) -> Value:
    return ops.triangular_solve(a, b, lower=lower)


def with_unit_diagonal(a: Value) -> Value:
    return where(_on_diagonal(a), 1, a)


def unit_lower(packed: Value) -> Value:
    return with_unit_diagonal(_lower(packed))


def solve_factored(packed: Value, rows: Value, b: Value) -> Value:
    """Solve with the results of `lu`."""
    half = _solve(with_unit_diagonal(packed), take_along(b, rows, b.ndim - 2), lower=True)
    return _solve(packed, half, lower=False)


def _over_upper(b: Value, upper: Value) -> Value:
    """`b @ inv(upper)`."""
    return swap(_solve(swap(upper), swap(b), lower=True))


def _columns(a: Value, start: int, stop: int) -> Value:
    whole = stop - start == a.shape[-1]
    return a if whole else ir.slice_axis(a, a.ndim - 1, start, stop - start)


def _complete(basis: Value, dfirst: Value) -> Value:
    """The tangent of a unitary `basis`, from that of the columns which the matrix determines.

    A single further real column is determined too. Any more are an arbitrary choice, so whatever
    depends on them gets a derivative of NaN.
    """
    known, size = dfirst.shape[-1], basis.shape[-1]
    if known == size:
        return dfirst
    drest = -(_columns(basis, 0, known) @ (adjoint(dfirst) @ _columns(basis, known, size)))
    if size - known > 1 or kind(basis.dtype) == "c":
        drest = scale(drest, math.nan)
    return ops.concatenate(dfirst, drest, axis=basis.ndim - 1)


def _cholesky(tangents: Sequence[Value], factor: Value, a: Value) -> Value:
    corner = corner_of(a)

    def cut(x: Value) -> Value:
        """A ragged matrix's padding has no tangent. Saying so keeps the work to what exists."""
        return within(corner, x, 0)

    half = cut(_solve(factor, cut(_hermitian(tangents[0])), lower=True))
    inner = cut(_solve(factor, cut(adjoint(half)), lower=True))
    return cut(cut(factor) @ cut(where(_on_diagonal(inner), scale(inner, 0.5), _lower(inner))))


def _triangular_solve(
    tangents: Sequence[Tangent], x: Value, a: Value, b: Value, *, lower: bool
) -> Tangent:
    da, db = tangents
    residual = plus(db, da and -((_lower(da) if lower else _upper(da)) @ x))
    return residual and _solve(a, residual, lower=lower)


def _lu(tangents: Sequence[Value], packed: Value, rows: Value, a: Value) -> tuple[Value, None]:
    lower = unit_lower(packed)
    left = _solve(lower, take_along(tangents[0], rows, a.ndim - 2), lower=True)
    # The last pivot does not reach the strict lower triangle, so it may be zero.
    is_last = _on_diagonal(a) & ops.equal(ir.positions(a.shape[-2:], 0), a.shape[-1] - 1)
    below = _lower(_over_upper(left, where(is_last, 1, packed)), -1)
    return where(height(a) < 0, lower @ below, left - below @ _upper(packed)), None


def _qr(
    tangents: Sequence[Value], basis: Value, r: Value, a: Value, *, full: bool
) -> tuple[Value, Value]:
    (da,), rank = tangents, min(a.shape[-2:])
    q, top = _columns(basis, 0, rank), swap(_columns(swap(r), 0, rank))
    moved = _over_upper(_columns(da, 0, rank), _columns(top, 0, rank))
    inner = adjoint(q) @ moved
    turn = _lower(inner, -1) - adjoint(_lower(inner, -1)) + _imaginary_diagonal(inner)
    dtop = _upper(adjoint(q) @ da - turn @ top)
    dr = ir.update_axis(ir.zeros(r.type), dtop, a.ndim - 2, 0)
    return _complete(basis, moved + q @ (turn - inner)), dr


def _eigh(
    tangents: Sequence[Value], w: Value, v: Value, a: Value, inverses: Sequence[Value] = ()
) -> tuple[Value, Value]:
    inner = adjoint(v) @ _hermitian(tangents[0]) @ v
    over_gaps, *_ = inverses or _inverses(w, v)
    return ir.astype(diagonal(inner), w.dtype), v @ scale(inner, over_gaps)


def _eig(tangents: Sequence[Value], w: Value, v: Value, a: Value) -> tuple[Value, Value]:
    packed, rows = ops.lu.bind(v)
    inner = solve_factored(packed, rows, ir.astype(tangents[0], v.dtype) @ v)
    dv = v @ scale(inner, _inverses(w, v)[0])

    def down_columns(x: Value, combine: Op = ops.add) -> Value:
        return as_row(ops.reduce(x, combine=combine, axes=(a.ndim - 2,)), x)

    # LAPACK keeps each vector's length one and its largest element real.
    size = held(ops.absolute(v))
    largest = where(ops.equal(size, down_columns(size, ops.maximum)), conjugate(v), 0)
    stretch = _real_part(down_columns(scale(dv, conjugate(v))))
    twist = scale(down_columns(scale(dv, largest)), 1 / down_columns(v * largest))
    return diagonal(inner), dv - scale(stretch + twist - _real_part(twist), v)


def _svd(
    tangents: Sequence[Value],
    left: Value,
    s: Value,
    vh: Value,
    a: Value,
    *,
    full: bool,
    inverses: Sequence[Value] = (),
) -> tuple[Value, Value, Value]:
    (da,), rank, right = tangents, s.shape[-1], adjoint(vh)
    u, v = _columns(left, 0, rank), _columns(right, 0, rank)
    over_gaps, over_sums, *over_values = inverses or _inverses(s, a)
    inner = adjoint(u) @ da @ v
    # The two sets of vectors turn together by the first of these, and apart by the second.
    together = scale(inner + adjoint(inner), over_gaps * 0.5)
    apart = scale(inner - adjoint(inner), over_sums * 0.5)
    du, dv = u @ (together + apart), v @ (together - apart)
    if u.shape[-2] > rank:
        du = du + scale(da @ v - u @ inner, *over_values)
    if v.shape[-2] > rank:
        dv = dv + scale(adjoint(da) @ u - v @ adjoint(inner), *over_values)
    if kind(a.dtype) == "c":
        du = du + u @ scale(_imaginary_diagonal(inner), *over_values)
    return _complete(left, du), ir.astype(diagonal(inner), s.dtype), adjoint(_complete(right, dv))


DERIVATIVES: dict[Op, Callable[..., Any]] = {
    ops.cholesky: _cholesky,
    ops.triangular_solve: _triangular_solve,
    ops.lu: _lu,
    ops.qr: _qr,
    ops.eigh: _eigh,
    ops.eig: _eig,
    ops.svd: _svd,
}
