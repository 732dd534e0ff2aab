"""What NumPy programs most often borrow from `scipy.spatial` and `scipy.signal`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.ir.types import FLOAT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import dtypes, operations
from rlx.trace.numpy.registry import Array, implements, unsupported


def _cosine(a: Array, b: Array) -> Array:
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return 1 - np.clip(a[:, 0] @ b.T / lengths, -1, 1)


#: Distances along the last axis, between a column of points and a row of them.
_METRICS: dict[str, Callable[[Array, Array], Array]] = {
    "euclidean": lambda a, b: np.sqrt(np.square(a - b).sum(-1)),
    "sqeuclidean": lambda a, b: np.square(a - b).sum(-1),
    "cityblock": lambda a, b: abs(a - b).sum(-1),
    "chebyshev": lambda a, b: np.nanmax(abs(a - b), -1, initial=0),
    "cosine": _cosine,
}


@implements("scipy.spatial.distance.cdist")
def cdist(XA: Array, XB: Array, metric: Any = "euclidean") -> Array:
    a, b = operations.asarray(XA), operations.asarray(XB)
    if metric not in _METRICS or "c" in (a.dtype.kind, b.dtype.kind):
        raise unsupported(
            f"`cdist` of complex numbers, or with a metric but {', '.join(_METRICS)},"
        )
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("XA and XB must be 2-dimensional")
    axes.agree(a.dims[1], b.dims[1], "XA and XB must have the same number of columns")
    return _METRICS[metric](operations.asarray(a, FLOAT64)[:, None], operations.asarray(b, FLOAT64))


_BOUNDARIES: dict[str, Any] = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


@implements("scipy.signal.convolve2d")
def convolve2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Array = 0
) -> Array:
    dtype = dtypes.promote(*(operations.asarray(x).dtype for x in (in1, in2)))
    image, kernel = operations.asarray(in1, dtype), operations.asarray(in2, dtype)
    if image.ndim != 2 or kernel.ndim != 2:
        raise ValueError("convolve2d inputs must both be 2-D arrays")
    if mode not in ("full", "same", "valid") or boundary not in _BOUNDARIES:
        raise ValueError(f"unknown mode {mode!r} or boundary {boundary!r}")
    sizes, taps = (operations.static(x, "convolve2d").shape for x in (image, kernel))
    if dtype.itemsize < 4 or not all(0 < k <= n for k, n in zip(taps, sizes)):
        raise unsupported("`convolve2d` of narrow dtypes, or with a kernel wider than the image,")
    margins = {
        "full": [(k - 1, k - 1) for k in taps],
        "same": [(k // 2, (k - 1) // 2) for k in taps],
        "valid": [(0, 0)] * 2,
    }
    fill: Any = {"constant_values": fillvalue} if boundary == "fill" else {}
    padded = np.pad(image, margins[mode], _BOUNDARIES[boundary], **fill)
    rows, columns = (n - k + 1 for n, k in zip(padded.shape, taps))
    shifts = itertools.product(*map(range, taps))
    return sum(padded[i : i + rows, j : j + columns] * kernel[-1 - i, -1 - j] for i, j in shifts)
