"""Functions that XLA computes on a CPU one element at a time, as arithmetic that vectorises.

Each stays within a few ulp, and keeps NumPy's answers for zeros, infinities and NaNs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import FLOAT32, FLOAT64, INT32, INT64
from rlx.passes.rewrite import Replacement, rewrites

#: On fewer elements, the longer compilation would not pay off.
_MANY = 1 << 12
#: Powers up to this one, in steps of a half, are made of products and a square root.
_HIGHEST_POWER = 4
_MANTISSA_BITS = 52


def _is_worthwhile(x: Value) -> bool:
    return x.type.size >= _MANY and x.dtype in (FLOAT32, FLOAT64)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = ir.full(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0.0."""
    return ops.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}")) < 0


@rewrites(ops.log)
def log(x: Value) -> Replacement:
    """With `x = (1 + f) * 2**n` and `s = f / (2 + f)`, this is `n * log(2) + 2 * arctanh(s)`."""
    if not _is_worthwhile(x) or x.dtype != FLOAT64:
        return None
    bits = ops.bitcast(x, dtype=INT64)
    n = (bits - int(np.float64(math.sqrt(0.5)).view(INT64))) >> _MANTISSA_BITS
    f = ops.bitcast(bits - (n << _MANTISSA_BITS), dtype=FLOAT64) - 1
    s = f / (f + 2)
    tail = s * s * _polynomial(s * s, [2 / odd for odd in range(3, 23, 2)])
    result = ir.astype(ir.astype(n, INT32), FLOAT64) * math.log(2) + (f - s * (f - tail))
    special = ops.where(ops.equal(x, 0), -math.inf, ops.where(x < 0, math.nan, x))
    return ops.where((x > 0) & (x < math.inf), result, special)


@rewrites(ops.arctan2)
def arctan2(y: Value, x: Value) -> Replacement:
    """The angle is folded to within pi / 8 of zero, where its series converges quickly."""
    if not _is_worthwhile(x):
        return None
    a, b = ops.absolute(y), ops.absolute(x)
    steep = a > b
    small, large = ops.where(steep, b, a), ops.where(steep, a, b)
    ratio = ops.where(ops.equal(a, b), ir.astype(a > 0, x.dtype), small / large)
    far = ratio > math.tan(math.pi / 8)
    t = ops.where(far, (ratio - 1) / (ratio + 1), ratio)
    terms = range(1, 21 if x.dtype == FLOAT64 else 9)
    angle = t + t * (t * t) * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in terms])
    angle = ops.where(far, angle + math.pi / 4, angle)
    angle = ops.where(steep, math.pi / 2 - angle, angle)
    angle = ops.where(_is_negative(x), math.pi - angle, angle)
    return ops.where(_is_negative(y), -angle, angle)


@rewrites(ops.power)
def power(x: Value, exponent: Value) -> Replacement:
    number = ir.uniform(exponent)
    if number is None or not _is_worthwhile(x) or not 0 < abs(number) <= _HIGHEST_POWER:
        return None
    if number == 0.5:
        return ops.sqrt(x)
    whole, fraction = divmod(abs(float(number)), 1)
    factors = [x] * int(whole)
    if fraction == 0.5:
        root = ops.where(ops.equal(x, -math.inf), math.inf, ops.absolute(ops.sqrt(x)))
        factors = [root, *map(ops.absolute, factors)]
    elif fraction:
        return None
    product = math.prod(factors[1:], start=factors[0])
    return product if number > 0 else 1 / product


RULES = (log, arctan2, power)
