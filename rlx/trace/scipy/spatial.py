"""`scipy.spatial.distance`: the distances between two sets of points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.ir.types import FLOAT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.registry import Array, implements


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
        raise NotCovered("scipy.spatial.distance.cdist", "complex numbers, or this metric")
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("XA and XB must be 2-dimensional")
    axes.agree(a.dims[1], b.dims[1], "XA and XB must have the same number of columns")
    return _METRICS[metric](operations.asarray(a, FLOAT64)[:, None], operations.asarray(b, FLOAT64))
