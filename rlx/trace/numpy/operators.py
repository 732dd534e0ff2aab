"""Python's operators on tracers: NumPy's rules, or Python's own between Python numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import BOOL, FLOAT64, INT64, limits
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.tracer import METHODS, PYTHON_DTYPES, Kind, Tracer, number
from rlx.trace.core import containers
from rlx.trace.core.known import inputs_of
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.core.state import Unroll, current
from rlx.trace.numpy import ufuncs

UFUNCS: dict[str, np.ufunc] = {
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, truediv=np.divide, pow=np.power),
    **dict(floordiv=np.floor_divide, mod=np.remainder, matmul=np.matmul, xor=np.bitwise_xor),
    **{"and": np.bitwise_and, "or": np.bitwise_or},
    **dict(lshift=np.left_shift, rshift=np.right_shift),
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal),
    **dict(gt=np.greater, ge=np.greater_equal),
    **dict(neg=np.negative, pos=np.positive, abs=np.absolute, invert=np.invert),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and", "or", "xor")
_EXACT = {"add": ops.add, "sub": ops.subtract, "mul": ops.multiply}
_ARRAY_LIKE = (Tracer, int, float, complex, np.ndarray, np.generic, list, tuple, range)
#: Loops of this many trips in all unroll, if that keeps Python's ints exact.
EXACT_TRIPS = 100


def operate(name: str, *operands: Any) -> Any:
    if all(map(dtypes.is_python, operands)):
        return number(_on_python_numbers(name, operands))
    if not all(isinstance(x, _ARRAY_LIKE) for x in operands):
        for x in operands:
            containers.refuse_array_like(x)
        tracer = next(x for x in operands if isinstance(x, Tracer))
        unlike = any(isinstance(x, str | bytes | None) for x in operands)
        if name in ("eq", "ne") and tracer.ndim and unlike:
            return operations.full(tracer.dims, name == "ne", BOOL)
        return NotImplemented
    if any(isinstance(x, list | tuple | range) for x in operands):
        tracer = next(x for x in operands if isinstance(x, Tracer))
        repeats = name == "mul" and tracer.kind is Kind.SCALAR
        if tracer.kind is Kind.PYTHON or repeats:
            return NotImplemented  # `[0] * n` repeats the list.
    if name == "matmul" and all(getattr(x, "kind", None) is Kind.SCALAR for x in operands):
        return NotImplemented
    base, exponent = operands[0], operands[-1]
    if name == "pow" and type(exponent) is int and exponent == 2 and base.kind is Kind.ARRAY:
        return ufuncs.call(np.square, base)  # As NumPy does, which shows in a boolean's dtype.
    return ufuncs.dispatch(UFUNCS[name], "__call__", *operands)


def operate_in_place(name: str, x: Tracer, other: Any) -> Any:
    if x.kind is not Kind.ARRAY:
        return operate(name, x, other)
    return ufuncs.dispatch(UFUNCS[name], "__call__", x, other, out=(x,))


def _on_python_numbers(name: str, operands: tuple[Any, ...]) -> ir.Value:
    types = {dtypes.python_type(x) for x in operands}
    if name in _COMPARISONS and (complex not in types or name in ("eq", "ne")):
        rounded = ufuncs.call(UFUNCS[name], *operands).value
        return _compare_exactly(name, rounded, *operands) if types == {int, float} else rounded
    wide = next(t for t in (complex, float, int, bool) if t in types)
    wide = int if wide is bool and name not in _BITWISE else wide
    getattr(wide, f"__{name}__", _missing)(*[wide(1)] * len(operands))  # Python's own TypeError
    if name in _COMPARISONS:
        raise TypeError("complex numbers have no order")
    if wide is int and any(isinstance(x, int) and not -(2**63) <= x < 2**63 for x in operands):
        operations.require_64_bits(ir.FALSE)
    values = [operations.convert(x, PYTHON_DTYPES[wide]) for x in operands]
    if wide is int and name == "pow" and integers.bounds(values[1])[1] < 0:
        values = [ir.astype(x, FLOAT64) for x in values]
    _check_operands(name, *values)
    if name == "truediv" and wide is int:
        _check_quotient(*values)
        values = [ir.astype(x, FLOAT64) for x in values]
    value = ufuncs.UFUNCS[UFUNCS[name]](*values)
    if name == "pow" and value.dtype == FLOAT64:
        finite = [ops.absolute(x) < math.inf for x in values]
        overflowed = finite[0] & finite[1] & ops.equal(ops.absolute(value), math.inf)
        check(~overflowed, lambda: OverflowError(34, "Numerical result out of range"))
    return value


def _is_float(x: ir.Value) -> ir.Value:
    """Whether an integer is small enough to be a float as it is."""
    low, high = integers.bounds(x)
    return ir.TRUE if max(-low, high) <= 2**53 else (x >= -(2**53)) & (x <= 2**53)


def _compare_exactly(name: str, rounded: ir.Value, a: Any, b: Any) -> ir.Value:
    """Python does not round an int to compare it with a float, which shows where the two tie."""
    order = 1 if dtypes.python_type(a) is int else -1
    whole, real = (a, b)[::order]
    if isinstance(whole, int):
        if whole == float(whole):
            return rounded
        excess = ir.index(1 if whole > float(whole) else -1)
    elif _is_float(whole.value) is ir.TRUE or (isinstance(real, float) and abs(real) < 2**53):
        return rounded
    else:
        nearest = ir.astype(whole.value, FLOAT64)
        excess = ir.select(nearest < 2.0**63, whole.value - ir.astype(nearest, INT64), ir.index(-1))
    tied = ops.equal(operations.convert(whole, FLOAT64), operations.convert(real, FLOAT64))
    return ir.select(tied, ufuncs.UFUNCS[UFUNCS[name]](excess * order, ir.index(0)), rounded)


def _check_quotient(a: ir.Value, b: ir.Value) -> None:
    """Python rounds the quotient of two ints once. A power of two adds no second rounding."""
    low, high = integers.bounds(b)
    if low != high or low.bit_count() != 1:
        what = "A Python int past 2**53 is divided here, which cannot be done exactly."
        refuse_unless(ir.both(_is_float(a), _is_float(b)), what, "Make it a float first.")


def _missing(*operands: Any) -> None:
    raise TypeError(f"unsupported operand type: {type(operands[0]).__name__!r}")


def _check_operands(name: str, a: ir.Value, b: ir.Value | None = None) -> None:
    """Raise where Python would, and refuse where its answer is of a type not foreseen."""
    whole = a.dtype == INT64
    if b is None:
        if whole and name in ("neg", "abs") and integers.bounds(a)[0] == limits(INT64)[0]:
            operations.require_64_bits(a > limits(INT64)[0])
        return
    positive = whole and integers.bounds(b)[0] > 0
    if name in ("truediv", "floordiv", "mod") and not positive:
        check(ops.not_equal(b, 0), lambda: ZeroDivisionError("division by zero"))
    least = limits(INT64)[0]
    if (
        whole
        and name == "floordiv"
        and integers.bounds(b)[0] < 0
        and integers.bounds(a)[0] == least
    ):
        operations.require_64_bits((a > least) | ops.not_equal(b, -1))
    if name in ("lshift", "rshift") and integers.bounds(b)[0] < 0:
        check(b >= 0, lambda: ValueError("negative shift count"))
    if name == "pow" and whole and integers.bounds(b)[0] < 0:
        _prefer_unrolling(a, b)
        what = "An int is raised to a negative int here, which gives a float."
        refuse_unless(b >= 0, what, "Make the base a float.")
    if name == "pow" and a.dtype == FLOAT64:
        message = "0.0 cannot be raised to a negative power"
        check(_unless(b < 0, lambda: ops.not_equal(a, 0)), lambda: ZeroDivisionError(message))
        what = "A negative Python float is raised to a fraction here, which gives a complex number."
        real = _unless(ops.trunc(ops.absolute(b)) < ops.absolute(b), lambda: ~(a < 0))
        refuse_unless(real, what, "Make the base complex, or use `np.power`, which gives NaN.")
    if whole and name in ("add", "sub", "mul", "pow", "lshift"):
        _check_overflow(name, a, b)


def _unless(risky: ir.Value, safe: Any) -> ir.Value:
    """`not risky or safe()`, with nothing emitted where there is known to be no risk."""
    known = ir.known(risky, 2)
    return ir.TRUE if known is not None and not known else ~risky | safe()


def _check_overflow(name: str, a: ir.Value, b: ir.Value) -> None:
    least, greatest = limits(INT64)
    if name in _EXACT:
        low, high = integers.exact_bounds(_EXACT[name], integers.bounds(a), integers.bounds(b))
        if least <= low and high <= greatest:
            return
    if name in ("add", "sub"):
        wrapped = _EXACT[name](a, b)
        operations.require_64_bits(ops.equal(wrapped < a, b < 0 if name == "add" else b > 0))
        return
    largest, power = max(map(abs, integers.bounds(a))), min(max(integers.bounds(b)[1], 0), 64)
    if name != "mul" and (largest**power if name == "pow" else largest << power) <= greatest:
        return
    _prefer_unrolling(a, b)
    x, y = ir.astype(a, FLOAT64), ir.astype(b, FLOAT64)
    size = x * y if name == "mul" else ops.power(x, y) if name == "pow" else x * ops.power(2, y)
    # The estimate is rounded, so the last few ints before the limit are refused too.
    operations.require_64_bits(~(ops.absolute(size) >= 2.0**63 - 2.0**14))


def _prefer_unrolling(*operands: ir.Value) -> None:
    """A factorial or a power in a short loop is left to Python, whose ints have no limit."""
    trace = current()
    counts = [integers.bounds(x)[1] + 1 for x in trace.trips if x.scope and x.scope.is_open]
    if counts and math.prod(counts) * trace.unrolling <= EXACT_TRIPS:
        inputs = set().union(*map(inputs_of, operands))
        if not any(x.scope is trace.scope or x.dtype != INT64 or x.shape for x in inputs):
            raise Unroll("A Python int may outgrow 64 bits here.", hint="Use floats.")


METHODS.update(operator=operate, operator_in_place=operate_in_place)
