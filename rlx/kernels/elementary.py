"""The elementary functions as arithmetic without branches, so that they work on whole vectors.

Each is within a few ulp, and has NumPy's answers at zeros, infinities and NaNs. C's library takes
the lanes that are too rare to be worth the instructions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from rlx.ir.types import FLOAT32, INT32
from rlx.kernels.numbers import Number, apply, fma, from_library, where
from rlx.kernels.series import series

_PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749445923")
_LOG_2, _LOG_10 = Fraction(Decimal(2).ln()), Fraction(Decimal(10).ln())
#: A number, and what its rounding lost.
Pair = tuple[Number, Number]


def _pieces(exact: Fraction, dtype: np.dtype, count: int = 2) -> list[float]:
    """Numbers of `dtype` that add up to nearly `exact`, the largest first."""
    first = float(dtype.type(exact))
    return [first, *_pieces(exact - Fraction(first), dtype, count - 1)] if count else []


def _nearest(x: Number, step: Fraction, offset: int = 0) -> Pair:
    """The nearest whole number to `x / step`, and an integer that ends in that plus `offset`."""
    # No fraction survives beside a number so large.
    large = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + offset
    shifted = fma(x, float(1 / step), large)
    return shifted - large, shifted.bits


def _less(x: Number, count: Number, step: Fraction, pieces: int) -> Number:
    return functools.reduce(lambda rest, y: fma(count, -y, rest), _pieces(step, x.dtype, pieces), x)


def _copysign(x: Number, sign: Number) -> Number:
    return apply("copysign", x, sign)


# Exponentials


def _exp_term(k: int) -> Fraction:
    return Fraction(1, math.factorial(k + 2))


def _reduced(x: Number) -> tuple[Number, Number, Number]:
    """A `count` near `x / log(2)`, and `2**count` as two factors, which reach past either end."""
    info = np.finfo(x.dtype)
    count, bits = _nearest(x, _LOG_2, offset=2 * (info.maxexp - 1))
    first, second = ((y << info.nmant).view(x.dtype) for y in (bits >> 1, bits - (bits >> 1)))
    return count, first, second


def _capped(x: Number) -> Number:
    most = (np.finfo(x.dtype).maxexp + 1) * math.log(2)
    return where(x > most, most, x)


def _vanishes(x: Number) -> Number:
    """Whether `exp(x)` is zero. Arithmetic that underflows is very slow on some processors."""
    info = np.finfo(x.dtype)
    return x < (info.minexp - info.nmant - 1) * math.log(2)


def _exp_parts(x: Number) -> tuple[Number, Number, Number]:
    """`exp(x)` as `(1 + part) * first * second`."""
    count, first, second = _reduced(x := _capped(x))
    r = _less(x, count, _LOG_2, 2)
    return fma(r * r, series(r, _exp_term, -0.347, 0.347, 0.4), r), first, second


def exp(x: Number) -> Number:
    part, first, second = _exp_parts(where(vanishes := _vanishes(x), 0, x))
    return where(vanishes, 0, fma(part, first, first) * second)


def _fine_exp(x: Number, lost: Number) -> Number:
    """`exp(x + lost)`, with well under half an ulp of error before its last rounding."""
    capped = _capped(where(vanishes := _vanishes(x), 0, x))
    count, first, second = _reduced(capped)
    high, low = _pieces(_LOG_2, x.dtype)
    r, lost = _plus(
        fma(count, -high, capped), fma(count, -low, where(capped.equals(x), lost, 0)), x.like(0)
    )
    tail = r * r * series(r, _exp_term, -0.347, 0.347, 2)
    near, rest = _plus(x.like(1), r, fma(lost, r + 1, tail))
    return where(vanishes, 0, (near + rest) * first * second)


def _expm1_within(x: Number) -> Number:
    """For an `x` whose exponential is far from overflow and underflow."""
    part, first, second = _exp_parts(x)
    return fma(first * second, part, first * second - 1)


def expm1(x: Number) -> Number:
    usual = where(x.equals(0), x, _expm1_within(where(x < -50, -50, x)))
    return from_library("expm1", x > 80, usual, x)


def tanh(x: Number) -> Number:
    grown = _expm1_within(2 * where(abs(x) > 20, 20, abs(x)))
    return _copysign(grown / (grown + 2), x)


def sinh(x: Number) -> Number:
    grown = _expm1_within(abs(x))
    return from_library("sinh", abs(x) > 80, _copysign(0.5 * (grown + grown / (grown + 1)), x), x)


def cosh(x: Number) -> Number:
    grown = exp(abs(x))
    return from_library("cosh", abs(x) > 80, 0.5 * grown + 0.5 / grown, x)


# Logarithms


def _log_term(k: int) -> Fraction:
    return Fraction(2, 2 * k + 3)


def _later_log_term(k: int) -> Fraction:
    return _log_term(k + 1)


def _split(x: Number) -> Pair:
    """`n` and `f` with `x = (1 + f) * 2**n`, where `1 + f` is within a factor `sqrt(2)` of one."""
    info, signed = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    is_subnormal = x < float(info.tiny)
    bits = where(is_subnormal, x * 2.0**info.nmant, x).bits
    one, root = (int(x.dtype.type(y).view(signed)) for y in (1, math.sqrt(0.5)))
    biased = (bits + (one - root)) >> info.nmant
    f = (bits + one - (biased << info.nmant)).view(x.dtype) - 1
    n = biased.to(INT32).to(x.dtype) - (info.maxexp - 1)
    return where(is_subnormal, n - info.nmant, n), f


def _if_positive(x: Number, logarithm: Number) -> Number:
    other = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, other)


def _log_near_one(f: Number) -> Number:
    """With `s = f / (2 + f)`, `log(1 + f)` is `2 * arctanh(s)`."""
    s = f / (f + 2)
    return fma(s, s * s * series(s * s, _log_term, 0, 0.03, 0.015) - f, f)


def log(x: Number) -> Number:
    n, f = _split(x)
    high, low = _pieces(_LOG_2, x.dtype)
    return _if_positive(x, fma(n, high, fma(n, low, _log_near_one(f))))


def _log_in_base(log_of_base: Fraction, x: Number) -> Number:
    """Powers of the base get whole numbers exactly, which programs that count digits rely on."""
    n, f = _split(x)
    high, low = _pieces(_LOG_2 / log_of_base, x.dtype)
    rest = fma(_log_near_one(f), float(1 / log_of_base), n * low)
    return _if_positive(x, fma(n, high, rest))


def _plus(large: Number, small: Number, lost: Number) -> Pair:
    total = large + small
    return total, large - total + small + lost


def _times(a: Pair, b: tuple[Number | float, Number | float]) -> Pair:
    product = a[0] * b[0]
    return product, fma(a[1], b[0], fma(a[0], b[1], fma(a[0], b[0], -product)))


def _fine_log(x: Number) -> Pair:
    """The logarithm of a positive number, with a dozen bits more than its dtype has."""
    n, f = _split(x)
    below = f + 2
    s = f * (inverse := 1 / below)
    ratio = s, fma(-s, 2 - below + f, fma(-s, below, f)) * inverse
    square = _times(ratio, ratio)
    cube = _times(square, ratio)
    third = _times(cube, tuple(_pieces(_log_term(0), x.dtype)))  # type: ignore[arg-type]
    rest = cube[0] * square[0] * series(square[0], _later_log_term, 0, 0.03, 0.5)
    near = _plus(2 * s, third[0], rest + third[1] + 2 * ratio[1])
    whole = _times((n, n.like(0)), tuple(_pieces(_LOG_2, x.dtype)))  # type: ignore[arg-type]
    total, lost = _plus(whole[0], near[0], near[1] + whole[1])
    return _plus(total, lost, n.like(0))


def log1p(x: Number) -> Number:
    u = x + 1
    corrected = where((u > 0) & (u < math.inf), log(u) + (x - (u - 1)) / u, log(u))
    return where(u.equals(1), x, corrected)


def power(x: Number, y: Number) -> Number:
    """A power that the dtype can hold is exact, as programs make sizes and indices of those."""
    logarithm, lost = _fine_log(abs(x))
    size = _fine_exp(*_times((_if_positive(abs(x), logarithm), lost), (y, 0)))
    is_whole, is_even = (z.equals(apply("rint", z)) for z in (y, y * 0.5))
    size = where(y.equals(0) | x.equals(1) | (x.equals(-1) & is_whole), 1, size)
    is_complex = (x < 0) & (x > -math.inf)
    return where(
        is_whole, where(is_even, size, _copysign(size, x)), where(is_complex, math.nan, size)
    )


def cbrt(x: Number) -> Number:
    """One step of Newton's method mends the error that `exp` magnifies."""
    guess = _copysign(exp(log(abs(x)) * (1 / 3)), x)
    root = fma(x / (guess * guess) - guess, 1 / 3, guess)
    return where(x.differs(0) & (abs(x) < math.inf), root, x)


def arcsinh(x: Number) -> Number:
    usual = log1p(abs(x) + x * x / (1 + apply("sqrt", fma(x, x, 1))))
    return from_library("asinh", abs(x) > 1e18, _copysign(usual, x), x)


def arccosh(x: Number) -> Number:
    t = x - 1
    return from_library("acosh", (x > 1e18) | (x < 1), log1p(t + apply("sqrt", t * (t + 2))), x)


def arctanh(x: Number) -> Number:
    return _copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


# Angles


def _sine_term(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), math.factorial(2 * k + 3))


def _cosine_term(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), math.factorial(2 * k + 2))


def _circular(name: str, x: Number) -> Number:
    quarters, quadrant = _nearest(x, _PI / 2, offset=name == "cos")
    r = _less(x, quarters, _PI / 2, 3)
    square = r * r
    sine = fma(r * square, series(square, _sine_term, 0, 0.63, 0.7), r)
    cosine = fma(square, series(square, _cosine_term, 0, 0.63, 0.9), 1)
    is_odd = (quadrant & 1).differs(0)
    result = where(is_odd, cosine, sine)
    if name == "tan":
        result = result / where(is_odd, -sine, cosine)
    else:
        result = (result.bits ^ (quadrant >> 1 << 8 * x.dtype.itemsize - 1)).view(x.dtype)
    result = result if name == "cos" else where(x.equals(0), x, result)
    # Three pieces of pi take the whole turns out of angles up to these.
    return from_library(name, abs(x) > (2.0**15 if x.dtype == FLOAT32 else 2.0**40), result, x)


def _arctan_term(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), 2 * k + 3)


def _angle(y: Number, x: Number) -> Number:
    """The angle is folded to within an eighth of pi of zero, where its series converges quickly."""
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    is_far = small > large * math.tan(math.pi / 8)
    t = where(is_far, small - large, small) / where(is_far, small + large, large)
    t = where(small.equals(0) & large.equals(0), 0, t)
    angle = fma(t * (t * t), series(t * t, _arctan_term, 0, 0.172, 0.18), t)
    high, low = _pieces(_PI / 4, x.dtype)
    angle = where(is_far, angle + low + high, angle)
    angle = where(is_steep, 2 * high - angle, angle)
    return _copysign(where(_copysign(x.like(1), x) < 0, 4 * high - angle, angle), y)


def arctan2(y: Number, x: Number) -> Number:
    return from_library("atan2", ~(abs(x) + abs(y) < math.inf), _angle(y, x), y, x)


def _other_side(x: Number) -> Number:
    return apply("sqrt", fma(-x, x, 1))


def hypot(x: Number, y: Number) -> Number:
    """Scaling by a power of two keeps the squares in range, and loses no bits."""
    half, size = np.finfo(x.dtype).maxexp // 2, abs(x) + abs(y)
    far, jump = 2.0 ** (half - 16), 2.0 ** (half + 32)
    scale, back = (
        where(size > far, 1 / z, where(size < 1 / far, z, x.like(1))) for z in (jump, 1 / jump)
    )
    a, b = x * scale, y * scale
    is_infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return where(is_infinite, math.inf, apply("sqrt", fma(a, a, b * b)) * back)


def fmod(x: Number, y: Number) -> Number:
    """A fused product leaves the exact remainder, but the quotient may have been rounded up."""
    a, b = abs(x), abs(y)
    count = apply("floor", a / b)
    rest = fma(-count, b, a)
    rest = where(rest < 0, fma(1 - count, b, a), rest)
    is_usual = (count < 2.0 ** np.finfo(x.dtype).nmant) & (b < math.inf)
    return from_library("fmod", ~is_usual, _copysign(rest, x), x, y)


def _always_from_library(name: str, *operands: Number) -> Number:
    return from_library(name, None, operands[0], *operands)


FUNCTIONS: dict[str, Callable[..., Number]] = {
    **{x.__name__: x for x in (exp, expm1, tanh, sinh, cosh, log, log1p, power)},
    **{x.__name__: x for x in (cbrt, arcsinh, arccosh, arctanh, arctan2, hypot, fmod)},
    **{name: functools.partial(_circular, name) for name in ("sin", "cos", "tan")},
    **{x: functools.partial(_always_from_library, x) for x in ("erf", "erfc", "lgamma")},
    "log2": functools.partial(_log_in_base, _LOG_2),
    "log10": functools.partial(_log_in_base, _LOG_10),
    "arctan": lambda x: _angle(x, x.like(1)),
    "arcsin": lambda x: _angle(x, _other_side(x)),
    "arccos": lambda x: _angle(_other_side(x), x),
}
#: A GPU takes these from here too, as CUDA's own can fall an ulp short of a whole answer.
EXACT_ON_WHOLE_NUMBERS = "power", "log2", "log10", "hypot"
