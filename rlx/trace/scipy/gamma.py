"""The gamma function and its relatives in `scipy.special`."""

from __future__ import annotations

import math
from typing import Any

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import equal, exp, floor, lgamma, log, log1p, where
from rlx.ir.types import FLOAT64, INT64, kind
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.arithmetic import signbit
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.elementary import isfinite, isinf, isnan, size
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy.routines import Formula, along_all, special_function
from rlx.trace.scipy.special import special
from rlx.transforms.derivatives import digamma
from rlx.transforms.singular import with_own_cases

#: The Bernoulli numbers B2, B4, and so on, of which the asymptotic series here are made.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
#: From this argument on, those series are exact in float64.
ASYMPTOTIC = 10
#: Below this, two terms of the series of `log1p` are exact in float64.
_TINY_RATIO = 1e-9


def _is_pole(x: Value) -> Value:
    return (x <= 0) & equal(x, floor(x))


def stirling_rest(x: Value) -> Value:
    """What Stirling's formula leaves out of `lgamma(x)`."""
    series = ir.zeros(x.type)
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = series / (x * x) + number / (2 * k * (2 * k - 1))
    return series / x


def _whole_where(is_whole: Value, x: Value) -> Value:
    """Round off the error of a result that should be an integer, and keep its derivative."""
    return where(is_whole & isfinite(x), x + ops.stop_gradient(ops.rint(x) - x), x)


special("gammaln")(lambda x: where(isinf(x), x, lgamma(x)))


@special("gammasgn")
def gamma_sign(x: Value) -> Value:
    negative = (signbit(x) & equal(x, 0)) | ((x < 0) & (ops.fmod(floor(x), 2) < 0))
    sign = 1 - 2 * ir.astype(negative, x.dtype)
    return where(isnan(x) | (_is_pole(x) & (x < 0)), math.nan, sign)


@special("gamma", double=True)
def gamma(x: Value) -> Value:
    # `exp(lgamma(x))` loses as many digits as `lgamma(x)` has before the point.
    y = where(x < 0.5, 1 - x, x)
    root = ops.power(y, y / 2 - 0.25)
    far = root * (exp(stirling_rest(y) - y) * math.sqrt(2 * math.pi)) * root
    right = where(y < ASYMPTOTIC, exp(lgamma(y)), where(exp(-y) < 1e-100, math.inf, far))
    sine = ops.absolute(ops.sin(math.pi * (x - ops.rint(x))))
    left = gamma_sign(x) * math.pi / (sine * right)
    return where(x < 0.5, left, _whole_where(equal(x, floor(x)), right))


def _sine_at_integer(x: Value) -> Value:
    """`sin(pi * x) / pi` for a whole `x`: a positive zero, with that function's derivatives."""
    whole = ops.rint(x)
    sign = 1 - 2 * ops.fmod(ops.absolute(whole), 2)
    return ops.sin(math.pi * (x - whole)) * sign / math.pi + 0


@special("rgamma", double=True)
def reciprocal_gamma(x: Value) -> Value:
    at_pole = where(isinf(x), 0, ops.scale(_sine_at_integer(x), gamma(1 - x)))
    return where(_is_pole(x), at_pole, 1 / gamma(x))


@special("psi", double=True)
def psi(x: Value) -> Value:
    return where(_is_pole(x), where(x < 0, math.nan, -1 / x), digamma(x))


@special("betaln", double=True)
def betaln(a: Value, b: Value) -> Value:
    small, large, total = where(a < b, a, b), where(a < b, b, a), a + b
    # `lgamma(large) - lgamma(total)`, with its large terms cancelled beforehand.
    rest = stirling_rest(large) - stirling_rest(total)
    # `large * log1p(ratio)`. The series does without a ratio that is flushed to zero.
    ratio = small / large
    growth = where(size(ratio) < _TINY_RATIO, small * (1 - ratio / 2), large * log1p(ratio))
    gap = small * (1 - log(total)) - growth * (1 - 0.5 / large) + rest
    far = (large >= ASYMPTOTIC) & (total >= ASYMPTOTIC)
    found = lgamma(small) + where(far, gap, lgamma(large) - lgamma(total))
    # Where two poles meet, the limit is the beta function of positive arguments.
    limit = lgamma(large) + lgamma(1 - total) - lgamma(1 - small)
    found = where(_is_pole(small), where(_is_pole(total) & (large > 0), limit, math.inf), found)
    return where(equal(large, math.inf) & (small > 0) & isfinite(small), -math.inf, found)


def _beta_sign(a: Value, b: Value) -> Value:
    sign = gamma_sign(a) * gamma_sign(b) * where(_is_pole(a + b), 1, gamma_sign(a + b))
    other = where(_is_pole(a), b, a)
    alternating = where(floor(other / 2) * 2 < other, -1, ir.full(a.type, 1))
    at_pole = where(_is_pole(a + b), alternating, 1)
    return where(_is_pole(a) | _is_pole(b), at_pole, sign)


@special("beta", double=True)
def beta(a: Value, b: Value) -> Value:
    return _beta_sign(a, b) * exp(betaln(a, b))


@special("binom", double=True)
def binomial(n: Value, k: Value) -> Value:
    found = _beta_sign(n - k + 1, k + 1) * exp(-betaln(n - k + 1, k + 1) - log(size(n + 1)))
    found = where(n < -1, -found, found)
    # Its zeros are those of the reciprocal gamma function, whose reflection gives their slope.
    low = ops.minimum(k, n - k)
    at_zero = ops.scale(_sine_at_integer(low + 1), beta(n + 1, -low))
    is_zero = _is_pole(low + 1) & isfinite(low) & equal(found, 0)
    found = where(is_zero, ops.stop_gradient(found) - (0 - at_zero), found)
    found = where(_is_pole(n + 1), math.nan, found)
    return _whole_where(equal(n, floor(n)) & equal(k, floor(k)), found)


@implements("scipy.special.factorial")
def factorial(n: Array, exact: bool = False) -> Tracer:
    if exact:
        raise NotCovered("scipy.special.factorial", "`exact`")
    _real_operands("factorial", n)
    found = operations.pointwise(lambda n: where(n < 0, 0, gamma(n + 1)), n, dtypes=[FLOAT64])
    return as_ndarray(found) if getattr(n, "kind", None) is Kind.ARRAY else found


#: The most terms that `zeta` adds to get from a negative offset to the asymptotic range.
_MOST_TERMS = 1 << 30


def _hurwitz(s: Value, q: Value) -> Value:
    """The first terms as they are, and the rest by the Euler-Maclaurin formula."""
    is_pole = _is_pole(q) | equal(s, 1)
    is_undefined = (s < 1) | (~_is_pole(q) & (q < 0) & (s > floor(s)))
    count = where((q < 0) & ~is_pole & ~is_undefined, ops.ceil(-q), 0) + ASYMPTOTIC
    most = ops.minimum(along_all(ops.maximum, count), _MOST_TERMS)

    def add_term(trip: Value, total: Value) -> list[Value]:
        k = ir.astype(trip, FLOAT64)
        return [total + where(k < count, ops.power(q + k, -s), 0)]

    (total,) = ir.repeat(ir.astype(ops.maximum(most, 0), INT64), add_term, [ir.zeros(s.type)])
    far = q + count
    series, factor = 1 / (s - 1) + 0.5 / far, s / (2 * far * far)
    for k, number in enumerate(_BERNOULLI, 1):
        series += number * factor
        factor *= (s + (2 * k - 1)) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2)) / (far * far)
    found = total + ops.scale(series, ops.power(far, 1 - s))
    return where(is_undefined & ~equal(s, 1), math.nan, where(is_pole, math.inf, found))


_zeta: Formula = special_function("zeta", _hurwitz, None, lambda _, s, q: -s * _zeta(s + 1, q))


def _real_operands(name: str, *operands: Array) -> list[Tracer]:
    tracers = [operations.asarray(x) for x in operands]
    if any(kind(x.dtype) == "c" for x in tracers):
        raise NotCovered(f"scipy.special.{name}", "complex numbers")
    return tracers


@implements("scipy.special.zeta")
def zeta(x: Array, q: Array = None) -> Tracer:
    if q is None or any(y.dtype not in (FLOAT64, INT64) for y in _real_operands("zeta", x, q)):
        raise NotCovered("scipy.special.zeta", "one argument, or narrow dtypes")
    return operations.pointwise(_zeta, x, q, dtypes=[FLOAT64] * 2)


@implements("scipy.special.polygamma")
def polygamma(n: Array, x: Array) -> Tracer:
    n, x = _real_operands("polygamma", n, x)
    if kind(n.dtype) not in "iu":
        raise NotCovered("scipy.special.polygamma", "an order that is not an integer")

    def compute(n: Value, x: Value) -> Value:
        higher = (2 * ops.fmod(n, 2) - 1) * gamma(n + 1) * _zeta(n + 1, x)
        return where(equal(n, 0), with_own_cases(psi, [x]), higher)

    return as_ndarray(operations.pointwise(compute, n, x, dtypes=[FLOAT64] * 2))


@implements("scipy.special.multigammaln")
def multigammaln(a: Array, d: Any) -> Array:
    (a,) = _real_operands("multigammaln", a)
    if type(d) is not int or d < 1 or a.dtype not in (FLOAT64, INT64):
        raise NotCovered("scipy.special.multigammaln", "a computed dimension, or narrow dtypes")
    message = f"condition a > 0.5 * (d-1) ({(d - 1) / 2:f}) not met"
    operations.check_all(~(a <= (d - 1) / 2), lambda: ValueError(message))
    terms = operations.pointwise(lgamma, a[..., None] - operations.arange(d) / 2)
    return d * (d - 1) / 4 * math.log(math.pi) + terms.sum(-1)
