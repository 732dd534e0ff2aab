"""The modified Bessel functions of orders 0 and 1, of which NumPy has the first."""

from __future__ import annotations

import functools
import math

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import exp, where
from rlx.ir.types import FLOAT64, kind
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.elementary import size
from rlx.trace.numpy.registry import Array, implements, since

#: Up to this argument a modified Bessel function is summed from its power series, and beyond from
#: its asymptotic one. Each is then exact in float64 with this many terms.
_BESSEL_SWITCH, _POWER_TERMS, _ASYMPTOTIC_TERMS = 20, 36, 24


def bessel(order: int, scaled: bool, x: Value) -> Value:
    """The modified Bessel function of order 0 or 1; if `scaled`, times `exp(-abs(x))`."""
    near = far = ir.full(x.type, 1)
    quarter, inverse = x * x / 4, 1 / size(x)
    for k in range(_POWER_TERMS, 0, -1):
        near = 1 + near * quarter * (1 / (k * (k + order)))
    for k in range(_ASYMPTOTIC_TERMS, 0, -1):
        far = 1 + far * inverse * (((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    far = far / (ops.sqrt(size(x)) * math.sqrt(2 * math.pi))
    if order:
        near, far = near * x / 2, where(x < 0, -far, far)
    if scaled:
        return where(size(x) < _BESSEL_SWITCH, near * exp(-ops.absolute(x)), far)
    return where(size(x) < _BESSEL_SWITCH, near, far * exp(size(x)))


@implements(np.i0, exact_order=True)
def i0(x: Array) -> Tracer:
    x = operations.asarray(x)
    if kind(x.dtype) == "c":
        raise TypeError("i0 not supported for complex values")
    found = operations.pointwise(functools.partial(bessel, 0, False), x, dtypes=[FLOAT64])
    found = np.where(np.isinf(x), math.inf, found) if since("2.6") else found
    return as_ndarray(found, dtypes.inexact(x.dtype))
