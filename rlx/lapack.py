"""LAPACK's factorisations that NumPy does not offer, for stacks of matrices, into given arrays."""

from __future__ import annotations

from typing import Any

import numpy as np


def _routine(name: str, like: np.ndarray) -> Any:
    import scipy.linalg  # It takes a fifth of a second, which most programs never need.

    return scipy.linalg.get_lapack_funcs(name, dtype=like.dtype)


def lu(factors: np.ndarray, rows: np.ndarray, a: np.ndarray) -> None:
    factorise, swap = _routine("getrf", a), _routine("laswp", np.empty(0))
    order = np.arange(a.shape[-1], dtype=float)[:, None]
    for index in np.ndindex(a.shape[:-2]) if a.size else ():
        factors[index], pivots, _ = factorise(a[index])
        rows[index] = swap(order, pivots)[:, 0]


def triangular_solve(
    x: np.ndarray, a: np.ndarray, b: np.ndarray, *, lower: bool, unit: bool = False
) -> None:
    import scipy.linalg

    solve = scipy.linalg.get_blas_funcs("trsm", dtype=a.dtype)
    for index in np.ndindex(a.shape[:-2]) if b.size else ():
        # Transposed, arrays in C order are in the order that BLAS takes.
        x[index] = solve(1, a[index].T, b[index].T, side=1, lower=not lower, diag=unit).T
