"""The incomplete gamma and beta functions, their inverses, and Student's distribution.

Over `u = log(x)` the gamma density is log-concave, and so is the beta density over `u = logit(x)`.
So the tail that leads away from the peak is a smooth, falling integral, which one fixed quadrature
rule gives for parameters of any size. Near zero a power series takes over. Neither has a number of
steps that depends on the data, so their derivatives in the parameters are as exact as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import equal, exp, expm1, lgamma, log, log1p, sqrt, stop_gradient, where
from rlx.ir.types import FLOAT64
from rlx.trace.numpy.elementary import isfinite, isinf, isnan, size
from rlx.trace.scipy.gamma import ASYMPTOTIC, betaln, stirling_rest
from rlx.trace.scipy.routines import Formula, any_of, slope_of, special_function
from rlx.trace.scipy.special import special, xlog1py, xlogy

#: The logarithms of the lower and the upper tail.
Tails = tuple[Value, Value]

#: The trapezoid rule in `t`, where `s = exp(t - exp(-t))`, integrates from zero to infinity.
_STEP = 0.075
_T = np.arange(-47, 54) * _STEP
_NODES = np.exp(_T - np.exp(-_T))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_T))
#: The terms of the series fall by a factor of four at least, so this many are exact in float64.
_SERIES_TERMS = 28
#: Beyond this, `exp(s)` swamps one.
_SWAMPS = 40.0
#: The logarithm of the least normal float64.
_LEAST_LOG = -708.0
#: Within this square of zero, two points integrate Student's density exactly.
_CENTRE = 1e-8
#: Newton's method stops after a step this small, as the next would be its square.
_LAST_STEP, _MOST_STEPS = 1e-9, 200


def _deviance(a: Value, mean: Value) -> Value:
    """`mean - a - a * log(mean / a)`, which is small where the two are close."""
    excess = mean - a
    return excess - a * where(size(excess) < a / 2, log1p(excess / a), log(mean / a))


def log_gamma_density(a: Value, x: Value) -> Value:
    """For a large `a`, Stirling's formula cancels the large terms beforehand (Loader, 2000)."""
    large = log(a / math.tau) / 2 - _deviance(a, x) - stirling_rest(a) - log(x)
    return where((a < ASYMPTOTIC) | equal(x, 0), xlogy(a - 1, x) - x - lgamma(a), large)


def log_beta_density(a: Value, b: Value, x: Value) -> Value:
    n = a + b
    rests = stirling_rest(n) - stirling_rest(a) - stirling_rest(b)
    large = log(a / n * b / math.tau) / 2 - _deviance(a, n * x) - _deviance(b, n * (1 - x)) + rests
    small = xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)
    is_small = (a < ASYMPTOTIC) | (b < ASYMPTOTIC) | equal(x, 0) | equal(x, 1)
    return where(is_small, small, large - log(x) - log1p(-x))


def gamma_density(a: Value, x: Value) -> Value:
    """At zero, the powers keep the derivatives that the logarithms lose."""
    at_zero = ops.power(x, a - 1) * exp(-x - lgamma(a))
    return where(equal(x, 0), at_zero, where(isinf(x), 0, exp(log_gamma_density(a, x))))


def beta_density(a: Value, b: Value, x: Value) -> Value:
    at_end = ops.scale(ops.power(x, a - 1) * ops.power(1 - x, b - 1), exp(-betaln(a, b)))
    return where(equal(x, 0) | equal(x, 1), at_end, exp(log_beta_density(a, b, x)))


def _by_quadrature(
    log_height: Value, is_lower: Value, rate: Value, fall: Callable[..., Value], *parameters: Value
) -> Tails:
    """The tails at a point where the density over `u` is `exp(log_height)`.

    A step `s` from there lowers its logarithm by `fall(s, *parameters)`. That is about `rate * s`
    in the direction that leads away from the peak, which is down if `is_lower`.
    """

    def column(x: Value) -> Value:
        return ir.reshape_to(x, (*x.shape, 1))

    rate = stop_gradient(rate)
    steps = column(where(is_lower, -1 / rate, 1 / rate)) * ir.constant(_NODES)
    heights = exp(-fall(steps, *map(column, parameters))) * ir.constant(_WEIGHTS)
    tail = log_height + log(ops.reduce(heights, combine=ops.add, axes=(rate.ndim,)) / rate)
    tail = where(equal(log_height, -math.inf), log_height, tail)
    rest = log1p(-exp(tail))
    return where(is_lower, tail, rest), where(is_lower, rest, tail)


def _by_series(
    a: Value, log_share: Value, log_first: Value, ratio: Formula, at_edge: Tails
) -> Tails:
    """The tails at `x = share * edge`, from those at the edge if the share is one or more.

    Below it, `x` times the density is `first * share**a` times a power series in `share`, whose
    coefficient `k` is `ratio(k)` times the one before. What lies between `x` and the edge is summed
    apart, as the upper tail is small even there if `a` is.
    """

    def add_term(trip: Value, coefficient: Value, lower: Value, between: Value) -> list[Value]:
        k = ir.astype(trip, FLOAT64)
        weight = coefficient / (a + k)
        lower += weight * exp(k * log_share)
        between -= weight * expm1((a + k) * log_share)
        return [coefficient * ratio(k + 1), lower, between]

    zeros = ir.zeros(a.type)
    _, lower, between = ir.repeat(_SERIES_TERMS, add_term, [zeros + 1, zeros, zeros])
    near = log_first + a * log_share + log(lower), log(exp(at_edge[1]) + exp(log_first) * between)
    return where(log_share < 0, near[0], at_edge[0]), where(log_share < 0, near[1], at_edge[1])


def _gamma_tails(a: Value, x: Value) -> Tails:
    z = where(x < 1, 1, x)
    log_height, is_lower = log_gamma_density(a, z) + log(z), z < a
    rate = size(a - z) + sqrt(z)
    rate = where(is_lower, ops.minimum(rate, a), rate)
    far = _by_quadrature(log_height, is_lower, rate, lambda s, a, z: z * expm1(s) - a * s, a, z)
    return _by_series(a, log(x / z), log_height + z, lambda k: -1 / k, far)


def _beta_tails(a: Value, b: Value, x: Value, y: Value) -> Tails:
    """`y` is `1 - x`, which the caller may know more exactly."""
    mirrored = x > y
    a, b, x = where(mirrored, b, a), where(mirrored, a, b), where(mirrored, y, x)
    n = a + b
    edge = stop_gradient(1 / (n + 4))
    z = where(x < edge, edge, x)
    log_height, is_lower = log_beta_density(a, b, z) + log(z) + log1p(-z), n * z < a
    rate = ops.minimum(size(a - n * z) + sqrt(n * z * (1 - z)), where(is_lower, a, b))

    def fall(s: Value, a: Value, b: Value, z: Value) -> Value:
        curved = where(s < _SWAMPS, s, _SWAMPS)
        return (a + b) * log1p(z * expm1(curved)) - a * curved + b * (s - curved)

    far = _by_quadrature(log_height, is_lower, rate, fall, a, b, z)
    first = log_height - b * log1p(-z)
    lower, upper = _by_series(a, log(x / z), first, lambda k: (k - b) * z / k, far)
    return where(mirrored, upper, lower), where(mirrored, lower, upper)


def _with_limits(tail: Value, upper: bool, is_none: Value, is_all: Value, bad: Value) -> Value:
    """A tail from its logarithm. The lower one holds nothing or all at the ends of the range."""
    found = where(is_none, upper, where(is_all, not upper, where(tail > 0, 1, exp(tail))))
    return where(bad, math.nan, found)


def _gamma_tail(upper: bool) -> Formula:
    def tail(a: Value, x: Value) -> Value:
        is_none, is_all = equal(x, 0) | isinf(a), equal(a, 0) | isinf(x)
        bad = ~((a >= 0) & (x >= 0)) | (equal(a, x) & is_none)
        return _with_limits(_gamma_tails(a, x)[upper], upper, is_none, is_all, bad)

    return tail


def _beta_tail(upper: bool) -> Formula:
    def tail(a: Value, b: Value, x: Value) -> Value:
        at_one, at_zero = equal(b, 0) | isinf(a), equal(a, 0) | isinf(b)
        is_none, is_all = equal(x, 0) | (at_one & (x < 1)), equal(x, 1) | at_zero
        bad = ~((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)) | (equal(a, b) & at_one)
        return _with_limits(_beta_tails(a, b, x, 1 - x)[upper], upper, is_none, is_all, bad)

    return tail


def _newton(step_at: Formula, start: Value) -> Value:
    """Take the steps that `step_at` gives, until they are small for each element."""

    def take_step(_: Value, u: Value, is_moving: Value) -> list[Value]:
        step = step_at(u)
        moved = ops.minimum(ops.maximum(u + step, _LEAST_LOG), -_LEAST_LOG)
        moved = where(is_moving & ~isnan(step), moved, u)
        is_moving = size(moved - u) > _LAST_STEP
        return [any_of(is_moving), moved, is_moving]

    return ir.loop(take_step, [start, isfinite(start)], limit=_MOST_STEPS)[0]


def _step_to(tails: Tails, log_height: Value, p: Value, q: Value) -> Value:
    """Newton's step on the logarithm of the smaller tail, which is concave and so converges."""
    tail = where(p < q, tails[0], tails[1])
    return where(p < q, log(p) - tail, tail - log(q)) * exp(tail - log_height)


def _gamma_quantile(upper: bool) -> Formula:
    def quantile(a: Value, share: Value) -> Value:
        p, q = (1 - share, share) if upper else (share, 1 - share)

        def step_at(u: Value) -> Value:
            return _step_to(_gamma_tails(a, exp(u)), log_gamma_density(a, exp(u)) + u, p, q)

        # From the peak a first step up would go much too far. Bernstein's bound is a better start.
        bound = a + sqrt(-2 * a * log(q)) - log(q)
        u = _newton(step_at, log(where(p < q, a, bound)))
        x = where((a > 0) & isfinite(a), where(u > _LEAST_LOG, exp(u), 0), math.nan)
        x = where(equal(p, 0), 0, where(equal(q, 0), math.inf, x))
        return where((a >= 0) & (p >= 0) & (q >= 0), x, math.nan)

    return quantile


def _beta_quantile(upper: bool) -> Formula:
    def quantile(a: Value, b: Value, share: Value) -> Value:
        p, q = (1 - share, share) if upper else (share, 1 - share)

        def step_at(u: Value) -> Value:
            x, y = 1 / (1 + exp(-u)), 1 / (1 + exp(u))
            nearer = where(u < 0, a, b), where(u < 0, b, a), where(u < 0, x, y)
            log_height = log_beta_density(*nearer) + log(x * y)
            return _step_to(_beta_tails(a, b, x, y), log_height, p, q)

        u = _newton(step_at, log(a) - log(b))
        x = where(isfinite(a + b), where(u > _LEAST_LOG, 1 / (1 + exp(-u)), 0), math.nan)
        x = where(equal(q, 0), 1, where(equal(p, 0), 0, x))
        return where((a > 0) & (b > 0) & (p >= 0) & (q >= 0), x, math.nan)

    return quantile


def _tail_and_inverse(
    name: str, count: int, tail: Formula, quantile: Formula, slope: Formula
) -> tuple[Formula, Formula]:
    """Register a function of `count` parameters and a point, given its slope in that point."""

    def implicit(position: int) -> Formula:
        return lambda x, *given: -slope_of(tail, position, *given[:-1], x) / slope(*given[:-1], x)

    function = special_function(name, tail, *[None] * count, lambda _, *given: slope(*given))
    slopes = (*map(implicit, range(count)), lambda x, *given: 1 / slope(*given[:-1], x))
    inverse = special_function(f"{name}inv", quantile, *slopes)
    return special(name, double=True)(function), special(f"{name}inv", double=True)(inverse)


gammainc, gammaincinv = _tail_and_inverse(
    "gammainc", 1, _gamma_tail(False), _gamma_quantile(False), gamma_density
)
gammaincc, gammainccinv = _tail_and_inverse(
    "gammaincc", 1, _gamma_tail(True), _gamma_quantile(True), lambda *x: -gamma_density(*x)
)
betainc, betaincinv = _tail_and_inverse(
    "betainc", 2, _beta_tail(False), _beta_quantile(False), beta_density
)
betaincc, betainccinv = _tail_and_inverse(
    "betaincc", 2, _beta_tail(True), _beta_quantile(True), lambda *x: -beta_density(*x)
)


def log_student_density(df: Value, t: Value) -> Value:
    found = -betaln(df / 2, ir.full(df.type, 0.5)) - log(df) / 2 - (df + 1) / 2 * log1p(t * t / df)
    return where(isinf(df), -(t * t + math.log(math.tau)) / 2, found)


def _student(df: Value, t: Value) -> Value:
    half, ratio = ir.full(df.type, 0.5), t * t / df
    x, y = 1 / (1 + ratio), where(isinf(ratio), 1, ratio / (1 + ratio))
    tail = exp(_beta_tails(df / 2, half, x, y)[0]) / 2
    tail = where(equal(x, 0), 0, tail)
    # The tails know only the square of `t`. Gauss's rule keeps the derivatives in it at zero.
    centre = 0.5 + t * exp(log_student_density(df, t / math.sqrt(3)))
    found = where(t * t + ratio < _CENTRE, centre, where(t < 0, tail, 1 - tail))
    found = where(isinf(df), ops.erfc(-t / math.sqrt(2)) / 2, found)
    return where(df > 0, found, math.nan)


stdtr = special("stdtr", double=True)(
    special_function("stdtr", _student, None, lambda _, df, t: exp(log_student_density(df, t)))
)
