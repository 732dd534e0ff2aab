"""Functions that XLA computes on a CPU one element at a time, as arithmetic that vectorises.

Each stays within a few ulp, and keeps NumPy's answers for zeros, infinities and NaNs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Op, Value, ops
from rlx.ir.types import FLOAT32, FLOAT64, INT32, INT64
from rlx.passes.rewrite import Replacement, rewrites, rewrites_any

#: On fewer elements, the longer compilation would not pay off.
_MANY = 1 << 12
#: Powers up to this one, in steps of a half, are made of products and a square root.
_HIGHEST_POWER = 4
_MANTISSA_BITS = 52
#: These add up to pi / 2. All but the last have 33 bits, so up to the largest angle their multiples
#: are exact.
_QUARTER_TURN = (
    1.5707963267341256,
    6.077100506303966e-11,
    2.0222662487111665e-21,
    8.4784276603689e-32,
)
_LARGEST_ANGLE = 2.0**20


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


@rewrites_any(lambda op: op in (ops.sin, ops.cos))
def sine(op: Op, x: Value) -> Replacement:
    """Only a library can take the whole turns out of a huge angle."""
    if not _is_worthwhile(x):
        return None
    is_huge = ops.absolute(x) > _LARGEST_ANGLE
    has_huge = ops.reduce(is_huge, combine=ops.bitwise_or, axes=tuple(range(x.ndim)))
    return ir.cond(has_huge, lambda: [op(x)], lambda: [_sine(x, is_cosine=op is ops.cos)])


def _sine(x: Value, is_cosine: bool) -> Value:
    rest = ir.astype(x, FLOAT64)
    quarters = ops.rint(rest * (2 / math.pi))
    for part in _QUARTER_TURN:
        rest = rest - quarters * part
    r, terms = ir.astype(rest, x.dtype), range(1, 9 if x.dtype == FLOAT64 else 6)
    odd = r + r * (r * r) * _polynomial(
        r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]
    )
    even = 1 + r * r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in terms])
    # Adding this leaves a whole number in the lowest bits, and is much faster than a cast.
    quadrant = ops.bitcast(quarters + (1.5 * 2.0**_MANTISSA_BITS + is_cosine), dtype=INT64)
    result = ops.where((quadrant & 1) > 0, even, odd)
    result = ops.where((quadrant & 2) > 0, -result, result)
    return result if is_cosine else ops.where(ops.equal(x, 0), x, result)


RULES = (log, arctan2, power, sine)
