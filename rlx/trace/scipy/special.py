"""`scipy.special`: error functions, the logistic family and entropies."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import equal, erf, erfc, exp, expm1, log, log1p, sqrt, where
from rlx.ir.types import FLOAT64, kind
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.elementary import isfinite, isinf, isnan, logaddexp, size
from rlx.trace.numpy.folds import finite_peak
from rlx.trace.numpy.reductions import chosen_axes
from rlx.trace.numpy.registry import Array, Function, implements
from rlx.trace.numpy.ufuncs import UFUNCS, operand
from rlx.transforms.singular import with_own_cases

_ROOT_PI, _ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)


def special(name: str, *, double: bool = False) -> Callable[[Function], Function]:
    """Register one of SciPy's ufuncs, for real arguments.

    With `double` it is worked out in float64, as its steps would cancel in single precision.
    """

    def register(compute: Function) -> Function:
        def on_reals(*values: Value) -> Value:
            if any(kind(x.dtype) == "c" for x in values):
                raise NotCovered(f"scipy.special.{name}", "complex numbers")
            return with_own_cases(compute, [ir.astype(x, FLOAT64) if double else x for x in values])

        UFUNCS[f"scipy.special.{name}"] = on_reals
        return compute

    return register


UFUNCS |= {f"scipy.special.{op.name}": op for op in (expm1, log1p, ops.cbrt)}
UFUNCS["scipy.special.exp2"] = UFUNCS[np.exp2]
special("exp10")(lambda x: ops.power(10, x))
special("cosm1")(lambda x: -2 * ops.sin(x / 2) * ops.sin(x / 2))
special("erf")(erf)
special("erfc")(erfc)
ndtr = special("ndtr")(lambda x: erfc(-x / _ROOT_TWO) / 2)
expit = special("expit")(lambda x: 1 / (1 + exp(-x)))
log_expit = special("log_expit")(lambda x: -logaddexp(ir.zeros(x.type), -x))

#: From this argument on, this many terms of the continued fraction of `erfcx` are exact.
_FRACTION_START, _FRACTION_TERMS = 5, 16


@special("erfcx")
def erfcx(x: Value) -> Value:
    fraction = x
    for term in range(_FRACTION_TERMS, 0, -1):
        fraction = x + (term / 2) / fraction
    return where(x < _FRACTION_START, exp(x * x) * erfc(x), (1 / _ROOT_PI) / fraction)


@special("log_ndtr")
def log_ndtr(x: Value) -> Value:
    t = x / _ROOT_TWO
    return where(x < -1, log(erfcx(-t) / 2) - t * t, log1p(erfc(t) / -2))


#: The constant of Winitzki's closed form for the inverse of `erf`, which is right to 0.2%.
_WINITZKI = 0.147
#: Each of Newton's steps doubles the number of right digits, and the order of right derivatives.
_NEWTON_STEPS = 3


def _inverse_erf(y: Value, rest: Value) -> Value:
    """The `x` with `erf(x) = y`. `rest` is `1 - abs(y)`, which the caller may know more exactly."""
    inner, central = size(y), size(y) < 0.5
    logarithm = where(central, log1p(-inner * inner), log(rest * (2 - rest)))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    guess = sqrt(ops.maximum(sqrt(middle * middle - logarithm / _WINITZKI) - middle, 0))
    x = ops.stop_gradient(where(inner < 0.05, inner * (_ROOT_PI / 2), guess))
    for _ in range(_NEWTON_STEPS):
        # In the tail it is the logarithm of `erfc` that is nearly straight.
        scaled = erfcx(x)
        tail = (log(scaled) - x * x - log(rest)) * scaled
        x = x + where(central, (inner - erf(x)) * exp(x * x), tail) * (_ROOT_PI / 2)
    x = where(equal(rest, 0), math.inf, x)
    return where(y < 0, -x, x)


special("erfinv")(lambda y: _inverse_erf(y, 1 - size(y)))
special("erfcinv")(lambda q: _inverse_erf(1 - q, where(q < 1, q, 2 - q)))
ndtri = special("ndtri")(
    lambda p: _ROOT_TWO * _inverse_erf(2 * p - 1, 2 * where(p < 0.5, p, 1 - p))
)


@special("logit")
def logit(p: Value) -> Value:
    offset = 2 * p - 1
    return where(ops.absolute(offset) < 0.5, 2 * ops.arctanh(offset), log(p / (1 - p)))


#: Below this, a quotient that tends to 0/0 is taken from its series, and has its right slope.
_SERIES_LIMIT = 1e-4


@special("exprel")
def exprel(x: Value) -> Value:
    series = 1 + x / 2 * (1 + x / 3 * (1 + x / 4))
    return where(size(x) < _SERIES_LIMIT, series, where(equal(x, math.inf), x, expm1(x) / x))


def _times_logarithm(logarithm: ir.Op) -> Callable[[Value, Value], Value]:
    def product(x: Value, y: Value) -> Value:
        factor = logarithm(y)
        return x * where(equal(x, 0) & ~isfinite(factor) & ~isnan(y), 0, factor)

    return product


xlogy = UFUNCS["scipy.special.xlogy"] = _times_logarithm(log)
xlog1py = UFUNCS["scipy.special.xlog1py"] = _times_logarithm(log1p)
special("entr")(lambda x: where(x < 0, -math.inf, -xlogy(x, x)))


@special("rel_entr")
def rel_entr(x: Value, y: Value) -> Value:
    ratio = x / y
    far = where(isfinite(log(ratio)), log(ratio), log(x) - log(y))
    inside = x * where((ratio > 0.5) & (ratio < 2), log1p((x - y) / y), far)
    edge = where(equal(x, 0) & (y >= 0), ir.zeros(x.type), math.inf)
    return where(((x > 0) & (y > 0)) | isnan(x) | isnan(y), inside, edge)


@special("kl_div")
def kl_div(x: Value, y: Value) -> Value:
    return where((x < 0) | (y < 0) | equal(y, 0), rel_entr(x, y), rel_entr(x, y) - x + y)


@special("huber")
def huber(delta: Value, r: Value) -> Value:
    loss = where(size(r) <= delta, r * r / 2, delta * (size(r) - delta / 2))
    return where(delta < 0, math.inf, loss)


@special("pseudo_huber")
def pseudo_huber(delta: Value, r: Value) -> Value:
    # The ratio is only ever added to one, so nothing is lost if it is flushed to zero.
    inside = size(r) < delta
    small = where(inside, size(r), delta)
    ratio = small / where(inside, delta, size(r))
    loss = small * (size(r) / (ops.hypot(ratio, 1) + where(inside, 1, ratio)))
    loss = where(isinf(r), delta * size(r), loss)
    flat = equal(delta, 0) | (equal(r, 0) & (isinf(delta) | isnan(delta)))
    return where(delta < 0, math.inf, where(flat, 0, loss))


def _power_transform(logarithm: Value, power: Value) -> Value:
    """`(x**power - 1) / power`, from the logarithm of `x`."""
    product = logarithm * power
    finite = where(size(product) < 1, logarithm * exprel(product), expm1(product) / power)
    return where(equal(power, 0), where(isfinite(logarithm), finite, logarithm), finite)


special("boxcox")(lambda x, power: _power_transform(log(x), power))
special("boxcox1p")(lambda x, power: _power_transform(log1p(x), power))


@implements("scipy.special.softplus", exact_order=True)
def softplus(x: Array, **options: Any) -> Tracer:
    return np.logaddexp(0, operations.asarray(x), **options)


def _real(x: Array, name: str) -> Tracer:
    x = operations.asarray(x)
    if kind(x.dtype) == "c":
        raise NotCovered(f"scipy.special.{name}", "complex numbers")
    return x


@implements("scipy.special.logsumexp")
def logsumexp(
    a: Array, axis: Any = None, b: Array = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = _real(a, "logsumexp")
    if b is not None:
        b = operand(b)
        a = operations.asarray(a, dtypes.promote(a.dtype, dtypes.operand_type(b)))
        b = _real(b, "logsumexp")
        a = arranging.broadcast_to(a, axes.broadcast_dims(a.dims, b.dims))
    dtype = dtypes.inexact(a.dtype)
    a = operations.widened(operations.asarray(a if a.ndim else a[None], dtype))
    along = chosen_axes(axis, a.ndim)
    counted: Any = a if b is None else np.where(b == 0, -math.inf, a)
    offset = finite_peak(counted, along)
    terms = np.exp(a - offset)
    if b is not None:  # A weight of zero hides any term, and still has a slope.
        terms = operations.pointwise(
            lambda x, w: where(equal(w, 0), ops.scale(x, w), x * w),
            terms,
            b,
            dtypes=[terms.dtype] * 2,
        )
    total = np.sum(terms, along, keepdims=keepdims)
    found = np.log(abs(total) if return_sign else total) + arranging.reshape(offset, total.dims)
    found = operations.asarray(found, dtype)
    return (found, operations.asarray(np.sign(total), dtype)) if return_sign else found


def _shifted(x: Tracer, peak: Array) -> Tracer:
    """`x - peak` in at least single precision. The peak cancels, so it needs no derivative."""
    return operations.pointwise(
        lambda a, b: a - (ops.stop_gradient(b) if kind(b.dtype) == "f" else b),
        *(operations.widened(y) for y in (x, peak)),
    )


@implements("scipy.special.softmax")
def softmax(x: Array, axis: Any = None) -> Tracer:
    x = _real(x, "softmax")
    weights = np.exp(_shifted(x, np.max(x, axis, keepdims=True)))
    shares = weights / np.sum(weights, axis, keepdims=True)
    return operations.asarray(shares, x.dtype if kind(x.dtype) == "f" else None)


@implements("scipy.special.log_softmax")
def log_softmax(x: Array, axis: Any = None) -> Tracer:
    x = _real(x, "log_softmax")
    peak = np.max(x, axis, keepdims=True)
    shifted = _shifted(x, np.where(np.isfinite(peak), peak, 0))
    found = shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
    return operations.asarray(found, x.dtype if kind(x.dtype) == "f" else None)
