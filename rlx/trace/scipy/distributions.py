"""`scipy.stats`: the distributions of one variable, in their standard forms.

Each formula takes a float64 point inside the support, and then the shape parameters. `stats.py`
adds `loc` and `scale`, what lies outside, the checks of the parameters, and freezing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import equal, exp, expm1, floor, lgamma, log, log1p, where
from rlx.trace.numpy.elementary import size
from rlx.trace.scipy import incomplete
from rlx.trace.scipy.incomplete import betainc, betaincc, gammainc, gammaincc, stdtr
from rlx.trace.scipy.routines import Formula
from rlx.trace.scipy.special import expit, log_expit, log_ndtr, logit, ndtr, ndtri, xlog1py, xlogy

_LOG_ROOT_TAU = math.log(math.tau) / 2


def _all_positive(*shapes: Value) -> Value:
    found: Value = ir.TRUE
    for shape in shapes:
        found &= shape > 0
    return found


class Distribution(NamedTuple):
    """The formulas that are None follow from the others, or are left to SciPy."""

    #: The logarithm of the density, or of the mass.
    log_density: Formula
    cdf: Formula
    sf: Formula
    ppf: Formula | None = None
    density: Formula | None = None
    logcdf: Formula | None = None
    logsf: Formula | None = None
    #: The least and the greatest point of the support, given the shape parameters.
    support: Callable[..., tuple[Any, Any]] = lambda *shapes: (-math.inf, math.inf)
    is_valid: Formula = _all_positive


def _symmetric(
    log_density: Formula, cdf: Formula, ppf: Formula | None, logcdf: Formula | None = None
) -> Distribution:
    return Distribution(
        log_density,
        cdf,
        lambda x, *shapes: cdf(-x, *shapes),
        ppf,
        logcdf=logcdf,
        logsf=None if logcdf is None else lambda x, *shapes: logcdf(-x, *shapes),
    )


def _from_zero(*shapes: Value) -> tuple[float, float]:
    return 0, math.inf


def _zero_to_one(*shapes: Value) -> tuple[float, float]:
    return 0, 1


def _is_share(p: Value) -> Value:
    return (p >= 0) & (p <= 1)


def _laplace_logcdf(x: Value) -> Value:
    return where(x < 0, x - math.log(2), log1p(exp(-x) / -2))


def _cauchy_log_density(x: Value) -> Value:
    far = 2 * log(size(x)) + log1p(1 / (x * x))
    return -math.log(math.pi) - where(size(x) < 1, log1p(x * x), far)


def _cauchy_ppf(p: Value) -> Value:
    tails = where(p < 0.5, -1 / ops.tan(math.pi * p), 1 / ops.tan(math.pi * (1 - p)))
    return where(size(p - 0.5) < 0.25, ops.tan(math.pi * (p - 0.5)), tails)


def _lognorm_log_density(x: Value, s: Value) -> Value:
    score = log(x) / s
    return where(equal(x, 0), -math.inf, -score * score / 2 - log(x) - log(s) - _LOG_ROOT_TAU)


def _log_choose(n: Value, k: Value) -> Value:
    return lgamma(n + 1) - (lgamma(k + 1) + lgamma(n - k + 1))


def _log_ways(n: Value, k: Value) -> Value:
    return lgamma(n + k) - lgamma(k + 1) - lgamma(n)


CONTINUOUS = {
    "norm": _symmetric(lambda x: -x * x / 2 - _LOG_ROOT_TAU, ndtr, ndtri, log_ndtr),
    "lognorm": Distribution(
        _lognorm_log_density,
        cdf=lambda x, s: ndtr(log(x) / s),
        sf=lambda x, s: ndtr(-log(x) / s),
        ppf=lambda p, s: exp(s * ndtri(p)),
        logcdf=lambda x, s: log_ndtr(log(x) / s),
        logsf=lambda x, s: log_ndtr(-log(x) / s),
        support=_from_zero,
    ),
    "uniform": Distribution(
        lambda x: ir.zeros(x.type), lambda x: x, lambda x: 1 - x, lambda p: p, support=_zero_to_one
    ),
    "expon": Distribution(
        lambda x: -x,
        cdf=lambda x: -expm1(-x),
        sf=lambda x: exp(-x),
        ppf=lambda p: -log1p(-p),
        logsf=lambda x: -x,
        support=_from_zero,
    ),
    "laplace": _symmetric(
        lambda x: -ops.absolute(x) - math.log(2),
        lambda x: where(x > 0, 1 - exp(-x) / 2, exp(x) / 2),
        lambda p: where(p > 0.5, -log(2 * (1 - p)), log(2 * p)),
        _laplace_logcdf,
    ),
    "logistic": _symmetric(lambda x: -size(x) - 2 * log1p(exp(-size(x))), expit, logit, log_expit),
    "cauchy": _symmetric(_cauchy_log_density, lambda x: ops.arctan2(1, -x) / math.pi, _cauchy_ppf),
    "t": _symmetric(
        lambda x, df: incomplete.log_student_density(df, x), lambda x, df: stdtr(df, x), None
    ),
    "gamma": Distribution(
        lambda x, a: xlogy(a - 1, x) - x - lgamma(a),
        cdf=lambda x, a: gammainc(a, x),
        sf=lambda x, a: gammaincc(a, x),
        ppf=lambda p, a: incomplete.gammaincinv(a, p),
        support=_from_zero,
    ),
    "chi2": Distribution(
        lambda x, df: xlogy(df / 2 - 1, x) - x / 2 - lgamma(df / 2) - df / 2 * math.log(2),
        cdf=lambda x, df: gammainc(df / 2, x / 2),
        sf=lambda x, df: gammaincc(df / 2, x / 2),
        ppf=lambda p, df: 2 * incomplete.gammaincinv(df / 2, p),
        support=_from_zero,
    ),
    "beta": Distribution(
        lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x) - incomplete.betaln(a, b),
        cdf=lambda x, a, b: betainc(a, b, x),
        sf=lambda x, a, b: betaincc(a, b, x),
        ppf=lambda p, a, b: incomplete.betaincinv(a, b, p),
        density=lambda x, a, b: incomplete.beta_density(a, b, x),
        support=_zero_to_one,
    ),
}

#: The point is a whole number. The masses have forms that do not cancel, and are smooth at p = 0.
DISCRETE = {
    "poisson": Distribution(
        lambda k, mu: xlogy(k, mu) - lgamma(k + 1) - mu,
        cdf=lambda k, mu: gammaincc(k + 1, mu),
        sf=lambda k, mu: gammainc(k + 1, mu),
        density=lambda k, mu: incomplete.gamma_density(k + 1, mu),
        support=_from_zero,
        is_valid=lambda mu: mu >= 0,
    ),
    "binom": Distribution(
        lambda k, n, p: _log_choose(n, k) + xlogy(k, p) + xlog1py(n - k, -p),
        cdf=lambda k, n, p: betaincc(k + 1, n - k, p),
        sf=lambda k, n, p: betainc(k + 1, n - k, p),
        density=lambda k, n, p: incomplete.beta_density(k + 1, n - k + 1, p) / (n + 1),
        support=lambda n, p: (0, n),
        is_valid=lambda n, p: (n >= 0) & equal(n, floor(n)) & _is_share(p),
    ),
    "nbinom": Distribution(
        lambda k, n, p: _log_ways(n, k) + n * log(p) + xlog1py(k, -p),
        cdf=lambda k, n, p: betainc(n, k + 1, p),
        sf=lambda k, n, p: betaincc(n, k + 1, p),
        density=lambda k, n, p: incomplete.beta_density(n, k + 1, p) * p / (n + k),
        support=_from_zero,
        is_valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "bernoulli": Distribution(
        lambda k, p: where(k > 0, log(p), log1p(-p)),
        cdf=lambda k, p: 1 - p,
        sf=lambda k, p: p,
        density=lambda k, p: where(k > 0, p, 1 - p),
        support=_zero_to_one,
        is_valid=_is_share,
    ),
}
