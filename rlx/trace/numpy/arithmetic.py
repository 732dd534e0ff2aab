"""The ufuncs behind Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Value, integers, ops
from rlx.ir.types import BOOL, FLOAT64, INT64, kind
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.numpy.ufuncs import PRECONDITIONS, UFUNCS, ufunc

_PRIMITIVES = "subtract divide negative left_shift right_shift invert"
UFUNCS |= {getattr(np, name): getattr(ops, name) for name in _PRIMITIVES.split()}
UFUNCS |= {
    np.add: lambda a, b: a | b if a.dtype == BOOL else a + b,
    np.multiply: lambda a, b: a & b if a.dtype == BOOL else a * b,
    np.positive: lambda x: x,
    np.absolute: lambda x: x if kind(x.dtype) in "bu" else ops.absolute(x),
    np.bitwise_and: ops.bitwise_and,
    np.bitwise_or: ops.bitwise_or,
    np.bitwise_xor: ops.bitwise_xor,
}


def _comparison(op: ir.Op, *, flipped: bool = False) -> Callable[[Value, Value], Value]:
    def compare(a: Value, b: Value) -> Value:
        if a.dtype != b.dtype:  # Integers that no one dtype holds.
            if "f" in (kind(a.dtype), kind(b.dtype)):
                return op(ir.astype(a, FLOAT64), ir.astype(b, FLOAT64))
            x, y = ir.astype(a, INT64), ir.astype(b, INT64)
            if np.uint64 not in (a.dtype, b.dtype):
                return op(x, y)
            above = [
                ir.astype(v < 0 if w.dtype == np.uint64 else ir.FALSE, INT64)
                for v, w in ((x, a), (y, b))
            ]
            return ops.where(ops.equal(*above), op(x, y), op(*above))
        if kind(a.dtype) == "c" and op in (ops.less, ops.less_equal):
            x, y = ops.real(a), ops.real(b)
            u, v = ops.imag(a), ops.imag(b)
            return ops.where(ops.equal(x, y), op(u, v), (x < y) & ops.equal(u, u) & ops.equal(v, v))
        return op(a, b)

    return (lambda a, b: compare(b, a)) if flipped else compare


UFUNCS |= {
    np.equal: _comparison(ops.equal),
    np.not_equal: _comparison(ops.not_equal),
    np.less: _comparison(ops.less),
    np.less_equal: _comparison(ops.less_equal),
    np.greater: _comparison(ops.less, flipped=True),
    np.greater_equal: _comparison(ops.less_equal, flipped=True),
}


@ufunc(np.signbit)
def signbit(x: Value) -> Value:
    return ops.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}")) < 0


@ufunc(np.copysign)
def copysign(x: Value, sign: Value) -> Value:
    return ops.where(signbit(x) ^ signbit(sign), -x, x)


@ufunc(np.divmod)
def divmod_(a: Value, b: Value) -> tuple[Value, Value]:
    if kind(a.dtype) != "f":
        return a // b, a % b
    rest = ops.fmod(a, b)
    wrong_side = ops.not_equal(rest, 0) & ((b < 0) ^ (rest < 0))
    quotient = ops.rint((a - rest) / b - ir.astype(wrong_side, a.dtype))
    quotient = ops.where(ops.equal(quotient, 0), copysign(quotient, a / b), quotient)
    rest = ops.where(wrong_side, rest + b, rest)
    # Only a zero can have the wrong sign now. Subtracting it keeps the derivative of `rest`.
    rest = ops.where(ops.equal(rest, 0), ops.where(b < 0, -(0 - rest), rest + 0), rest)
    return ops.where(ops.equal(b, 0), a / b, quotient), rest


UFUNCS[np.floor_divide] = lambda a, b: divmod_(a, b)[0] if kind(a.dtype) == "f" else a // b
UFUNCS[np.remainder] = lambda a, b: divmod_(a, b)[1] if kind(a.dtype) == "f" else a % b

#: Up to this exponent, multiplying stays within the few ulp that `pow` may differ by.
_LARGEST_MULTIPLIED_POWER = 4


def _multiplied(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else ir.full(x.type, 1)
    half = _multiplied(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@ufunc(np.power, np.float_power)
def power(x: Value, exponent: Value) -> Value:
    known = ir.known(exponent.inputs[0] if exponent.op is ops.broadcast else exponent, 2)
    fixed: Any = None if known is None or known.size != 1 else known.item()
    if kind(x.dtype) in "iu":
        return _integer_power(x, exponent) if fixed is None else _multiplied(x, max(fixed, 0))
    if fixed in range(_LARGEST_MULTIPLIED_POWER + 1):
        return _multiplied(x, int(fixed.real))
    if fixed == 0.5:
        return ops.sqrt(x)
    return 1 / x if fixed == -1 else ops.power(x, exponent)


def _integer_power(x: Value, exponent: Value) -> Value:
    if ir.uniform(x) == 2:
        return ops.left_shift(ir.full(x.type, 1), ops.maximum(exponent, 0))
    total = ir.full(x.type, 1)
    for _ in range(max(integers.bounds(exponent)[1], 0).bit_length()):
        total = ops.where(ops.equal(exponent & 1, 1), total * x, total)
        x, exponent = x * x, exponent >> 1
    return total


def _check_exponent(x: Tracer, exponent: Tracer) -> None:
    if kind(exponent.dtype) == "i" and integers.bounds(exponent.value)[0] < 0:
        message = "Integers to negative integer powers are not allowed."
        operations.check_all(exponent >= 0, lambda: ValueError(message))


PRECONDITIONS[np.power] = _check_exponent
