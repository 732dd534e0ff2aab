"""The ufuncs that no operator stands for: elementary functions, logic, extremes and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import absolute, equal, not_equal, scale, where
from rlx.ir.types import FLOAT64, kind
from rlx.trace.numpy.arithmetic import copysign, signbit
from rlx.trace.numpy.ufuncs import UFUNCS, ufunc
from rlx.transforms.common import held

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]

_PRIMITIVES = "sqrt cbrt exp expm1 log log1p sin cos tan sinh cosh tanh arctan2 hypot"
UFUNCS |= {getattr(np, name): getattr(ops, name) for name in _PRIMITIVES.split()}


def _is_complex(x: Value) -> bool:
    return kind(x.dtype) == "c"


def _parts(z: Value) -> tuple[Value, Value]:
    return ops.real(z), ops.imag(z)


def _each_part(function: Unary, x: Value) -> Value:
    return ops.complex_(*map(function, _parts(x))) if _is_complex(x) else function(x)


def _truth(x: Value) -> Value:
    return ir.astype(x, np.dtype(bool))


@ufunc(np.isnan)
def isnan(x: Value) -> Value:
    return not_equal(x, x) if kind(x.dtype) in "fc" else ir.FALSE


@ufunc(np.isinf)
def isinf(x: Value) -> Value:
    if _is_complex(x):
        return ops.bitwise_or(*map(isinf, _parts(x)))
    return equal(absolute(x), math.inf) if kind(x.dtype) == "f" else ir.FALSE


@ufunc(np.isfinite)
def isfinite(x: Value) -> Value:
    if _is_complex(x):
        return ops.bitwise_and(*map(isfinite, _parts(x)))
    return absolute(x) < math.inf if kind(x.dtype) == "f" else ir.TRUE


def _rounding(op: ir.Op) -> Unary:
    return lambda x: _each_part(op, x) if kind(x.dtype) in "fc" else x


def _logarithm(op: ir.Op, base: int) -> Unary:
    return lambda x: (
        _each_part(lambda part: part / math.log(base), ops.log(x)) if _is_complex(x) else op(x)
    )


UFUNCS |= {
    np.floor: _rounding(ops.floor),
    np.ceil: _rounding(ops.ceil),
    np.trunc: _rounding(ops.trunc),
    np.rint: _rounding(ops.rint),
    np.log2: _logarithm(ops.log2, 2),
    np.log10: _logarithm(ops.log10, 10),
    np.fabs: absolute,
    np.square: lambda x: x * x,
    np.conjugate: lambda x: ops.complex_(ops.real(x), -ops.imag(x)) if _is_complex(x) else x,
    np.logical_and: lambda a, b: _truth(a) & _truth(b),
    np.logical_or: lambda a, b: _truth(a) | _truth(b),
    np.logical_xor: lambda a, b: _truth(a) ^ _truth(b),
    np.logical_not: lambda x: ~_truth(x),
}
ufunc(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
ufunc(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))


@ufunc(np.exp2)
def exp2(x: Value) -> Value:
    if _is_complex(x):
        return ops.exp(_each_part(lambda part: part * math.log(2), x))
    return ops.power(2, x)


@ufunc(np.reciprocal)
def reciprocal(x: Value) -> Value:
    return 1 / (x if kind(x.dtype) in "fc" else ir.astype(x, FLOAT64))


@ufunc(np.sign)
def sign(x: Value) -> Value:
    if _is_complex(x):
        size = absolute(x)
        along_axis = [where(isinf(part), sign(part), 0) for part in _parts(x)]
        # With both parts infinite the direction is undefined, which dividing shows.
        unit = where(
            ops.bitwise_xor(*map(isinf, _parts(x))),
            ops.complex_(*along_axis),
            _each_part(lambda part: part / size, x),
        )
        return where(equal(size, 0), 0, unit)
    steps = ir.astype(x > 0, x.dtype) - ir.astype(x < 0, x.dtype)
    return where(isnan(x), x, steps) if kind(x.dtype) == "f" else steps


@ufunc(np.heaviside)
def heaviside(x: Value, at_zero: Value) -> Value:
    return where(isnan(x), x, where(x < 0, 0, where(x > 0, 1, at_zero)))


@ufunc(np.fmod)
def fmod(a: Value, b: Value) -> Value:
    if kind(a.dtype) == "f":
        return ops.fmod(a, b)
    rest = a % b
    return where(not_equal(rest, 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


def _signed_like(x: Value, model: Value) -> Value:
    """`x`, with the sign of `model` if it is zero. Unlike `copysign`, this has a slope there."""
    return where(signbit(model), -(0 - x), x + 0)


@ufunc(np.modf)
def modf(x: Value) -> tuple[Value, Value]:
    whole = ops.trunc(x)
    return _signed_like(where(isinf(x), 0, x - whole), x), whole


def _extreme(op: ir.Op, at_least: np.ufunc) -> Binary:
    def extreme(a: Value, b: Value) -> Value:
        if _is_complex(a):
            return where(isnan(a) | (~isnan(b) & UFUNCS[at_least](a, b)), a, b)
        return op(a, b)

    return extreme


def _ignoring_nan(extreme: Binary) -> Binary:
    return lambda a, b: where(isnan(b), a, where(isnan(a), b, extreme(a, b)))


maximum, minimum = _extreme(ops.maximum, np.greater_equal), _extreme(ops.minimum, np.less_equal)
UFUNCS |= {
    np.maximum: maximum,
    np.minimum: minimum,
    np.fmax: _ignoring_nan(maximum),
    np.fmin: _ignoring_nan(minimum),
    # What the `clip` method of a real array calls.
    np._core.umath.clip: lambda x, low, high: minimum(maximum(x, low), high),  # type: ignore[attr-defined]
}


def _larger_and_gap(a: Value, b: Value) -> tuple[Value, Value]:
    """The larger operand and the other's offset from it, chosen so that a tie is no kink."""
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    return larger, where(isinf(a) & equal(held(a), held(b)), 0, smaller - larger)


@ufunc(np.logaddexp)
def logaddexp(a: Value, b: Value) -> Value:
    larger, gap = _larger_and_gap(a, b)
    return larger + ops.log1p(ops.exp(gap))


@ufunc(np.logaddexp2)
def logaddexp2(a: Value, b: Value) -> Value:
    larger, gap = _larger_and_gap(a, b)
    return larger + ops.log1p(exp2(gap)) / math.log(2)


# The complex inverse functions go through square roots, which have the same branch cuts and do not
# overflow. They multiply with `scale`, so that an infinite argument gives its limit.


def _roots(x: Value, y: Value) -> tuple[Value, ...]:
    """The parts of `sqrt(1 - z)`, then those of `sqrt(1 + z)`."""
    return *_parts(ops.sqrt(ops.complex_(1 - x, -y))), *_parts(ops.sqrt(ops.complex_(1 + x, y)))


def _arcsin(x: Value, y: Value) -> tuple[Value, Value]:
    a, b, c, d = _roots(x, y)
    stretch = ops.arcsinh(scale(a, d) - scale(b, c))
    return ops.arctan2(x, scale(a, c) - scale(b, d)), _signed_like(stretch, y)


def _arccos(x: Value, y: Value) -> tuple[Value, Value]:
    a, _, c, _ = _roots(x, y)
    return 2 * ops.arctan2(a, c), -_arcsin(x, y)[1]


def _arccosh(x: Value, y: Value) -> tuple[Value, Value]:
    angle, stretch = _arccos(x, y)
    return where(signbit(y), stretch, -stretch), where(signbit(y), -angle, angle)


def _arctanh(x: Value, y: Value) -> tuple[Value, Value]:
    size = where(signbit(x), -x, x)
    distance = ops.hypot(1 - size, y)
    stretch = where(isinf(distance), 0, ops.log1p(size / distance * 4 / distance) / 4)
    angle = ops.arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2
    angle = where(isinf(y), copysign(ir.full(y.type, math.pi / 2), y), angle)
    return where(signbit(x), -stretch, stretch), angle


def _inverse(op: ir.Op, on_parts: Callable[..., tuple[Value, Value]], order: int = 1) -> Unary:
    """With `order` -1 the parts change places on the way in and out, which turns `arcsin` into
    `arcsinh`, and `arctanh` into `arctan`."""
    return lambda x: (
        ops.complex_(*on_parts(*_parts(x)[::order])[::order]) if _is_complex(x) else op(x)
    )


UFUNCS |= {
    np.arcsin: _inverse(ops.arcsin, _arcsin),
    np.arccos: _inverse(ops.arccos, _arccos),
    np.arctan: _inverse(ops.arctan, _arctanh, -1),
    np.arcsinh: _inverse(ops.arcsinh, _arcsin, -1),
    np.arccosh: _inverse(ops.arccosh, _arccosh),
    np.arctanh: _inverse(ops.arctanh, _arctanh),
}


def size(x: Value) -> Value:
    """`abs(x)` with a slope of one at zero, for functions that are smooth there."""
    return where(x < 0, -x, x)
