"""Transforms and factorisations, which numerical libraries compute.

Matrices are the last two axes of an operand. A factorisation that fails gives NaNs, not an error.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.ir.op import op, require
from rlx.ir.types import HALVES, INT64, Type, complex_dtype, kind, real_dtype


def _check_matrix(a: Type, *, square: bool = False) -> None:
    require(a.ndim >= 2 and kind(a.dtype) in "fc" and a.dtype not in HALVES, "not a LAPACK matrix")
    require(not square or a.shape[-1] == a.shape[-2], "not square")


def _per_matrix(function: Callable[..., Any], *, takes_stacks: bool = True) -> Callable[..., Any]:
    """Apply `function` to each matrix of a stack, with NaNs for those that it rejects."""

    def parts(a: np.ndarray, attrs: dict[str, Any]) -> tuple[np.ndarray, ...]:
        results = function(a, **attrs)
        return tuple(results) if isinstance(results, tuple) else (results,)

    def one(a: np.ndarray, attrs: dict[str, Any]) -> tuple[np.ndarray, ...]:
        try:
            return parts(a, attrs)
        except np.linalg.LinAlgError:
            return tuple(part * np.nan for part in one(np.eye(*a.shape), attrs))

    def reference(a: np.ndarray, **attrs: Any) -> tuple[np.ndarray, ...]:
        if (batch := a.shape[:-2]) and a.size and takes_stacks:
            with contextlib.suppress(np.linalg.LinAlgError):
                return parts(a, attrs)
        each = [one(a[index], attrs) for index in np.ndindex(batch)]
        like = each[0] if each else one(np.eye(*a.shape[-2:]), attrs)
        return tuple(
            np.reshape([results[i] for results in each], batch + part.shape)
            for i, part in enumerate(like)
        )

    return reference


@op(lambda x, *, inverse: (np.fft.ifft if inverse else np.fft.fft)(x), library=True)
def fft(x: Type, *, inverse: bool) -> Type:
    """The discrete Fourier transform of the last axis. The inverse divides by the length."""
    require(x.ndim and x.shape[-1] and kind(x.dtype) == "c", "needs a complex, non-empty axis")
    return x


@op(_per_matrix(np.linalg.cholesky), library=True)
def cholesky(a: Type) -> Type:
    """The lower factor, from the lower triangle of `a`."""
    _check_matrix(a, square=True)
    return a


def _triangular_solve(a: np.ndarray, b: np.ndarray, *, lower: bool) -> np.ndarray:
    x, n = b.copy(), a.shape[-1]
    for i in range(n) if lower else reversed(range(n)):
        done, row = slice(0, i) if lower else slice(i + 1, n), slice(i, i + 1)
        x[..., row, :] = (x[..., row, :] - a[..., row, done] @ x[..., done, :]) / a[..., row, row]
    return x


@op(_triangular_solve, library=True)
def triangular_solve(a: Type, b: Type, *, lower: bool) -> Type:
    """The `x` of `a @ x = b`, reading only the lower or the upper triangle of `a`."""
    _check_matrix(a, square=True)
    require(b.dtype == a.dtype and b.shape[:-1] == a.shape[:-1], "operands do not match")
    return b


def _lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    a, rows = a.copy(), np.arange(len(a))
    for k in range(len(a)):
        pivot = k + int(np.argmax(abs(a[k:, k].real) + abs(a[k:, k].imag)))
        a[[k, pivot]], rows[[k, pivot]] = a[[pivot, k]], rows[[pivot, k]]
        if a[k, k] != 0:
            a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, rows


@op(_per_matrix(_lu, takes_stacks=False), library=True)
def lu(a: Type) -> tuple[Type, Type]:
    """Unit-lower `l` and upper `u` in one matrix, and the `rows` for which `a[rows] = l @ u`."""
    _check_matrix(a, square=True)
    return a, Type(INT64, a.shape[:-1])


@op(_per_matrix(lambda a, full: np.linalg.qr(a, "complete" if full else "reduced")), library=True)
def qr(a: Type, *, full: bool) -> tuple[Type, Type]:
    """`q` and `r`; with `full`, `q` is square."""
    _check_matrix(a)
    *batch, m, n = a.shape
    k = m if full else min(m, n)
    return Type(a.dtype, (*batch, m, k)), Type(a.dtype, (*batch, k, n))


@op(_per_matrix(np.linalg.eigh), library=True)
def eigh(a: Type) -> tuple[Type, Type]:
    """Ascending eigenvalues and their vectors, from the lower triangle of Hermitian `a`."""
    _check_matrix(a, square=True)
    return Type(real_dtype(a.dtype), a.shape[:-1]), a


@op(_per_matrix(np.linalg.eig), library=True)
def eig(a: Type) -> tuple[Type, Type]:
    """Eigenvalues and right eigenvectors, always complex."""
    _check_matrix(a, square=True)
    return Type(complex_dtype(a.dtype), a.shape[:-1]), Type(complex_dtype(a.dtype), a.shape)


@op(_per_matrix(lambda a, full: np.linalg.svd(a, full_matrices=full)), library=True)
def svd(a: Type, *, full: bool) -> tuple[Type, Type, Type]:
    """`u`, descending `s` and `vh`; with `full`, `u` and `vh` are square."""
    _check_matrix(a)
    *batch, m, n = a.shape
    k = min(m, n)
    u, vh = ((m, m), (n, n)) if full else ((m, k), (k, n))
    values = Type(real_dtype(a.dtype), (*batch, k))
    return Type(a.dtype, (*batch, *u)), values, Type(a.dtype, (*batch, *vh))
