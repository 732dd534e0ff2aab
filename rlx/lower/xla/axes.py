"""Reductions, scans, sorting, products and library ops in `jax.lax`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, FLOAT32, HALVES, INT64, kind
from rlx.lower.xla.pointwise import POINTWISE, widen

_SCANS = {
    ops.add: lax.cumsum,
    ops.multiply: lax.cumprod,
    ops.maximum: lax.cummax,
    ops.minimum: lax.cummin,
}
#: From this size a CPU reduces with a library whose `max` and `min` drop NaNs. Even with a sum of
#: magnitudes to find those, it is mostly faster than XLA's own loop.
_LIBRARY_SIZE = 4096
_EXTREMES = {ops.maximum: lax.max, ops.minimum: lax.min}


def reduce(x: Array, *, combine: Op, axes: tuple[int, ...]) -> Array:
    wide = widen(x)
    start = ops.identity(combine, wide.dtype)
    if combine in _EXTREMES and wide.dtype.kind == "f" and x.size >= _LIBRARY_SIZE:
        total = lax.reduce(lax.abs(wide), wide.dtype.type(0), lax.add, axes)
        result = jnp.where(
            jnp.isnan(total), total, lax.reduce(wide, start, _EXTREMES[combine], axes)
        )
    else:
        result = lax.reduce(wide, start, (POINTWISE | _EXTREMES)[combine], axes)
    return lax.convert_element_type(result, x.dtype)


def scan(x: Array, *, combine: Op, axis: int) -> Array:
    if combine not in _SCANS or x.dtype == BOOL:
        return lax.associative_scan(POINTWISE[combine], x, axis=axis)
    totals = lax.convert_element_type(_SCANS[combine](widen(x), axis), x.dtype)
    if combine is not ops.add or not x.size or kind(x.dtype) not in "fc":
        return totals
    if kind(x.dtype) == "f":
        return _with_minus_zeros(x, totals, axis)
    return lax.complex(
        *(_with_minus_zeros(part(x), part(totals), axis) for part in (lax.real, lax.imag))
    )


def _with_minus_zeros(x: Array, totals: Array, axis: int) -> Array:
    """XLA's running sum starts from zero, which makes `0.0` of the leading `-0.0`s."""
    places = lax.broadcasted_iota(INT64, x.shape, axis)
    first_other = jnp.where((x == 0) & jnp.signbit(x), x.shape[axis], places).min(
        axis, keepdims=True
    )
    return jnp.where(places < first_other, x, totals)


def argsort(x: Array) -> Array:
    return lax.sort_key_val(widen(x), lax.broadcasted_iota(INT64, x.shape, x.ndim - 1))[1]


def matmul(a: Array, b: Array, *, dtype: np.dtype, precision: str | None) -> Array:
    batch = tuple(range(a.ndim - 2))
    product = lax.dot_general(
        a,
        b,
        (((a.ndim - 1,), (a.ndim - 2,)), (batch, batch)),
        precision=lax.Precision.HIGH if precision == "tf32" else lax.Precision.HIGHEST,
        preferred_element_type=FLOAT32 if a.dtype in HALVES else dtype,
    )
    return lax.convert_element_type(product, dtype)


def _fft(x: Array, *, inverse: bool) -> Array:
    return lax.fft(x, lax.FftType.IFFT if inverse else lax.FftType.FFT, x.shape[-1:])


def _cholesky(a: Array) -> Array:
    """A failure leaves NaN even in the first corner, whereas a NaN in `a` only spreads on."""
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    has_failed = jnp.isnan(factor[..., :1, :1]) & ~jnp.isnan(a[..., :1, :1])
    return jnp.where(has_failed, np.nan, factor)


def _lu(a: Array) -> Sequence[Array]:
    factors, _, rows = lax.linalg.lu(a)

    def with_nans() -> Array:
        """cuSOLVER gives zero for a pivot that is NaN, which would make the matrix singular."""
        spoiled = jnp.isnan(a).any((-2, -1), keepdims=True) & jnp.eye(a.shape[-1], dtype=bool)
        return jnp.where(spoiled & (factors == 0), jnp.nan, factors)

    return lax.platform_dependent(cpu=lambda: factors, default=with_nans), rows.astype(INT64)


def _eig(a: Array) -> Sequence[Array]:
    """cuSOLVER fails the whole call on a matrix that is not finite, so it is given none."""
    finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    values, vectors = lax.linalg.eig(jnp.where(finite, a, 0), compute_left_eigenvectors=False)
    return jnp.where(finite[..., 0], values, jnp.nan), jnp.where(finite, vectors, jnp.nan)


LIBRARY: dict[Op, Callable[..., Any]] = {
    ops.fft: _fft,
    ops.cholesky: _cholesky,
    ops.triangular_solve: lambda a, b, *, lower: lax.linalg.triangular_solve(
        a, b, left_side=True, lower=lower
    ),
    ops.lu: _lu,
    ops.qr: lambda a, *, full: lax.linalg.qr(a, full_matrices=full),
    ops.eigh: lambda a: lax.linalg.eigh(a, symmetrize_input=False)[::-1],
    ops.eig: _eig,
    ops.svd: lambda a, *, full: lax.linalg.svd(a, full_matrices=full),
}
