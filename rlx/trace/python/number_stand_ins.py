"""Stand-ins for `int`, `round`, `math` and their like, which raise where Python's own do."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import COMPLEX128, FLOAT64, kind
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import METHODS, Kind, Tracer, depends_on_data, number
from rlx.trace.core import containers
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current
from rlx.trace.flow.branches import boolean, splitting
from rlx.trace.python import stdlib_bodies
from rlx.trace.python.calls import STAND_INS, call_native, callee
from rlx.trace.python.operators import operate
from rlx.trace.python.stand_ins import as_list, stands_in, traced


def _scalar(x: Any, dtype: np.dtype | None = None) -> ir.Value:
    """What Python's conversions see of a number, a NumPy scalar or a 0-d array."""
    array = operations.asarray(x if isinstance(x, Tracer | np.generic | complex) else float(x))
    if array.ndim:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    if (
        kind(array.dtype) == "c"
        and dtype != COMPLEX128
        and isinstance(x, Tracer)
        and x.kind is Kind.PYTHON
    ):
        raise TypeError("must be real number, not complex")
    return array.value if dtype is None else ir.astype(array.value, dtype)


_ROUNDINGS = {math.floor: ops.floor, math.ceil: ops.ceil, round: ops.rint}


@stands_in(int, math.trunc, math.floor, math.ceil, operator.index)
def _to_integer(function: Any, x: Any) -> Any:
    value = _scalar(x)
    if kind(value.dtype) in "fc":
        if function is operator.index:
            return operator.index(x)
        value = ir.astype(value, FLOAT64)
        value = _ROUNDINGS[function](value) if function in _ROUNDINGS else value
    return number(operations.to_integer(value))


@stands_in(round)
def _round(function: Any, x: Any, ndigits: Any = None) -> Any:
    if getattr(x, "kind", None) is Kind.ARRAY:
        raise TypeError("type numpy.ndarray doesn't define __round__ method")
    if isinstance(x, Tracer) and (kind(x.dtype) == "c" or x.python_type is np.bool_):
        raise TypeError(f"type {x.python_type.__name__} doesn't define __round__ method")
    if ndigits is None:
        return _to_integer(round, x)
    rounded: Any = np.round(operations.asarray(x), ndigits)
    if getattr(x, "kind", Kind.PYTHON) is not Kind.PYTHON:
        return rounded
    if kind(rounded.dtype) != "f":
        unit = 10 ** max(-operator.index(ndigits), 0)
        count, rest = x // unit, x % unit
        return (count + (2 * rest + count % 2 > unit)) * unit
    # Python rounds the exact value, so a tie in the scaled one goes by the product's own error.
    value, scale = _scalar(x), 10.0 ** operator.index(ndigits)
    scaled = value * scale
    (a, b), (c, d) = _halves(value), _halves(ir.constant(scale))
    lost = a * c - scaled + a * d + b * c + b * d
    tie = ops.equal(scaled - ops.floor(scaled), 0.5) & ops.not_equal(lost, 0)
    nearest = ops.where(lost > 0, ops.ceil(scaled), ops.floor(scaled))
    found = ops.where(tie, nearest / scale, rounded.value)
    return number(ops.where(ops.absolute(scaled) >= 2.0**53, value, found))


def _halves(x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Two floats that add up to `x`, short enough for their products to be exact."""
    high = ops.bitcast(ops.bitcast(x, dtype=np.dtype(np.int64)) & -(1 << 27), dtype=FLOAT64)
    return high, x - high


@stands_in(float)
def _float(function: Any, x: Any) -> Any:
    return number(_scalar(x, FLOAT64))


@stands_in(complex)
def _complex(function: Any, real: Any, imag: Any = 0.0) -> Any:
    a, b = _scalar(real, COMPLEX128), _scalar(imag, COMPLEX128)
    return number(ops.complex_(ops.real(a) - ops.imag(b), ops.imag(a) + ops.real(b)))


@stands_in(abs, divmod)
def _operator(function: Any, *args: Any) -> Any:
    return function(*args)


#: The functions of `math` that need only one of the two checks, which in a tight loop are dear.
_DEFINED_EVERYWHERE = ("exp", "exp2", "expm1", "sinh", "cosh")
_NEVER_INFINITE = ("sqrt", "sin", "cos", "tan", "asin", "acos", "acosh")
#: The functions of `math` for which an infinite result is an OverflowError.
_OVERFLOWING = dict(
    exp=np.exp, exp2=np.exp2, expm1=np.expm1, sinh=np.sinh, cosh=np.cosh, pow=np.power
)
#: The functions of `math` that differ from a ufunc only in raising.
_MATH = {
    **{
        name: getattr(np, name)
        for name in "sqrt cbrt log log2 log10 log1p sin cos tan tanh".split()
    },
    **{name: getattr(np, name) for name in "fabs fmod hypot copysign degrees radians".split()},
    **{name: getattr(np, name) for name in "isnan isinf isfinite".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{
        name: functools.partial(operations.pointwise, getattr(ops, name))
        for name in ("erf", "erfc", "lgamma")
    },
    **_OVERFLOWING,
}
#: The functions of `cmath` whose infinities are overflows, not poles.
_GROWING = ("exp", "sin", "cos", "sinh", "cosh")
_NEVER_RAISING = ("degrees", "fabs", "copysign", "tanh", "atan", "atan2", "erf", "erfc", "hypot")


@stands_in(*(getattr(math, name) for name in _MATH))
def _math(function: Any, *args: Any) -> Any:
    name = function.__name__
    if name == "log" and len(args) == 2:
        return STAND_INS[math.log](args[0]) / STAND_INS[math.log](args[1])
    operands: list[Any] = [operations.result(_scalar(x, FLOAT64)) for x in args]
    outcome: Any = (
        functools.reduce(np.hypot, operands, 0.0) if name == "hypot" else _MATH[name](*operands)
    )
    if outcome.dtype == FLOAT64 and name not in _NEVER_RAISING:
        given = functools.reduce(operator.and_, (~np.isnan(x) for x in operands))
        finite = functools.reduce(operator.and_, (np.isfinite(x) for x in operands))
        is_outside = operands[0] < 0 if name == "sqrt" else given & np.isnan(outcome)
        if name not in _DEFINED_EVERYWHERE:
            check((~is_outside).value, lambda: ValueError("math domain error"))
        if name not in _NEVER_INFINITE:
            is_pole = name == "pow" and operands[0] == 0
            _check_finite(finite, outcome, np.logical_not(is_pole) & (name in _OVERFLOWING))
    return number(outcome.value)


@stands_in(
    *(getattr(cmath, name) for name in "exp log sqrt sin cos tan sinh cosh tanh phase".split())
)
def _cmath(function: Any, z: Any) -> Any:
    compute: Any = np.angle if function is cmath.phase else getattr(np, function.__name__)
    operand: Any = operations.result(_scalar(z, COMPLEX128))
    outcome = compute(operand)
    if kind(outcome.dtype) == "c":
        _check_finite(np.isfinite(operand), outcome, function.__name__ in _GROWING)
    return number(outcome.value)


def _check_finite(finite: Any, outcome: Any, overflows: Any) -> None:
    """Where `finite` operands give an infinity, raise as `math` does."""
    infinite = finite & np.isinf(outcome)
    check((~(infinite & overflows)).value, lambda: OverflowError("math range error"))
    check((~(infinite & np.logical_not(overflows))).value, lambda: ValueError("math domain error"))


@stands_in(math.isclose)
def _isclose(function: Any, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    x, y = (operations.result(_scalar(v, FLOAT64)) for v in (a, b))
    near = abs(x - y) <= np.maximum(rel_tol * np.maximum(abs(x), abs(y)), abs_tol)
    return boolean((x == y) | (near & np.isfinite(x) & np.isfinite(y)))


@stands_in(math.gcd, math.lcm)
def _divisors(function: Any, *args: Any) -> Any:
    found: Any = int(function is math.lcm)
    for x in (abs(number(operations.asarray(x, np.int64).value)) for x in args):
        common: Any = number(np.gcd(operations.asarray(found, np.int64), x).value)
        # Python's own operators, which refuse a result past 64 bits.
        found = found // (common + (common == 0)) * x if function is math.lcm else common
    return found


def _on_data(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Python's own function, whose ints have no limit, unless its arguments vary at run time."""
    unknown = (
        x.ndim or depends_on_data(x) or current().guards.example(x.value) is not None
        for x in containers.reachable(args)
        if type(x) is Tracer
    )
    if any(unknown) or operations.has_tracer(list(kwargs.values())):
        return callee(getattr(stdlib_bodies, function.__name__))(*args, **kwargs)
    return call_native(function, *args, **kwargs)


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operate("pow", base, exp)
    whole = all(STAND_INS[isinstance](x, int) for x in (base, exp, mod))
    if whole and operations.has_tracer([base, exp, mod]):
        return callee(stdlib_bodies.pow)(base, exp, mod)
    return pow(*(x.python_type(1) if isinstance(x, Tracer) else x for x in (base, exp, mod)))


STAND_INS[pow] = splitting(_pow)
for _name in "isqrt perm factorial comb dist modf frexp ldexp".split():
    STAND_INS[getattr(math, _name)] = splitting(functools.partial(_on_data, getattr(math, _name)))
STAND_INS[math.fsum] = lambda items: _on_data(
    math.fsum, items if isinstance(items, Tracer) else as_list(items)
)
for _name in ("bit_length", "bit_count", "is_integer"):
    METHODS[_name] = traced(getattr(stdlib_bodies, _name))
