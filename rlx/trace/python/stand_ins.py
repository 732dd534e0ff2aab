"""Stand-ins, which understand traced values, for the built-ins and the standard library."""

from __future__ import annotations

import cmath
import functools
import itertools
import math
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError, user_source
from rlx.ir import ops
from rlx.ir.types import COMPLEX128, FLOAT64, kind
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Kind, Tracer, number
from rlx.trace.core import containers
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import UNBOUND, current
from rlx.trace.flow import branches, indexed_iterables, loops, untraced_callers
from rlx.trace.flow.branches import boolean, special, splitting
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.loops import fold
from rlx.trace.host.traps import refuse_traps
from rlx.trace.python import list_methods, text
from rlx.trace.python.access import Attribute, Item, attribute, item, usual_attribute
from rlx.trace.python.calls import STAND_INS, callee
from rlx.trace.python.operators import if_, natively, not_, operate, operate_in_place
from rlx.trace.syntax.expressions import OPERATORS

_SIMPLE: dict[Any, Callable[..., Any]] = {
    range: splitting(indexed_iterables.make_range),
    enumerate: splitting(indexed_iterables.make_enumerate),
    zip: splitting(indexed_iterables.make_zip),
    reversed: splitting(indexed_iterables.make_reversed),
    itertools.product: splitting(indexed_iterables.make_product),
    itertools.count: splitting(indexed_iterables.make_count),
    np.ndindex: splitting(indexed_iterables.make_ndindex),
    print: text.print_,
    warnings.warn: text.warn,
    bool: lambda x=False: boolean(x),
    **{function: text.deferring(function) for function in (str, repr, format)},
}
STAND_INS |= _SIMPLE


def stands_in(*functions: Any) -> Callable[[Any], Any]:
    """Register a stand-in for calls with a traced argument. It takes the real function first."""

    def register(stand_in: Callable[..., Any]) -> Any:
        def choose(function: Any, *args: Any, **kwargs: Any) -> Any:
            if function is len and (growing := GrowingList.of(*args)):
                return number(growing.length())
            if any(isinstance(x, Tracer | indexed_iterables.Series) for x in args):
                return stand_in(function, *args, **kwargs)
            method = special(args[0], f"__{function.__name__}__") if args else None
            if method:
                return method(*args[1:])
            with untraced_callers.watching(*() if function is len else args):
                return natively(function, *args, **kwargs)

        STAND_INS.update({f: splitting(functools.partial(choose, f)) for f in functions})
        return stand_in

    return register


@stands_in(len)
def _len(function: Any, x: Any) -> Any:
    found = indexed_iterables.as_series(x)
    return len(x) if found is None else number(found.count)


def _type(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args:
        return natively(type, x, *args, **kwargs)
    stands_for = {indexed_iterables.Series: range, containers.Text: str}
    return x.python_type if isinstance(x, Tracer) else stands_for.get(type(x), type(x))


def _isinstance(x: Any, classes: Any) -> bool:
    return isinstance(x, classes) if _type(x) is type(x) else issubclass(_type(x), classes)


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
        check((~(given & np.isnan(outcome))).value, lambda: ValueError("math domain error"))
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
    check((~infinite).value, lambda: ValueError("math domain error"))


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


def _extreme(function: Any, *args: Any, key: Any = None, default: Any = UNBOUND) -> Any:
    """The first of the least or the greatest items, which keeps its own type as in Python."""
    beats = "lt" if function is min else "gt"
    key = key and callee(key)

    def step(best: Any, item: Any) -> Any:
        candidate = (key(item) if key else item, item)

        def against(old: Any) -> Any:
            if old is None:
                return candidate
            return if_(operate(beats, candidate[0], old[0]), lambda: candidate, lambda: old)

        return branches.split(best, against)

    def finish(best: Any) -> Any:
        if best is None and default is UNBOUND:
            raise ValueError(f"{function.__name__}() iterable argument is empty")
        return default if best is None else best[1]

    return branches.split(fold(args[0] if len(args) == 1 else args, step, None), finish)


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if (
        type(iterable) is Tracer
        and iterable.ndim
        and kind(iterable.dtype) in "fc"
        and isinstance(iterable.dims[0], int)
        and iterable.dims[0]
    ):
        return operate("add", start, iterable.sum(axis=0))
    if type(iterable) in (list, tuple) and all(type(x) in (int, float) for x in (start, *iterable)):
        return sum(iterable, start)
    return fold(iterable, functools.partial(operate, "add"), start)


def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, loops.Comprehension):
        return list_methods.first(iterator, *default)
    return next(untraced_callers.iterator(iterator), *default)


@splitting
def _attribute_or(x: Any, name: str, default: Any) -> Any:
    def found(option: Any) -> Any:
        try:
            return attribute(x, name, is_unset=option is UNBOUND)
        except AttributeError:
            return default

    own = getattr(x, "__dict__", {}).get(name)  # Perhaps it is set on some paths only.
    return branches.split(own, lambda y: found(y) if y is own or y is UNBOUND else y)


def _hasattr(x: Any, name: str) -> Any:
    if isinstance(x, Tracer):
        return hasattr(x.python_type, name)
    return branches.split(_attribute_or(x, name, UNBOUND), lambda found: found is not UNBOUND)


def _set_error_actions(function: Any, *args: Any, **actions: Any) -> Any:
    refuse_traps([*args, *actions.values()])
    return function(*args, **actions)


def _filter_warnings(function: Any, *args: Any, **kwargs: Any) -> Any:
    if "error" in (*args[:1], kwargs.get("action")) or kwargs.get("record"):
        raise TraceError(
            "Compiled code does not raise or record warnings, as this asks.",
            hint="Test the result with `np.isfinite`.",
        )
    return function(*args, **kwargs)


def _id(x: Any) -> int:
    trace = current()
    if id(x) in trace.rebuilt or (isinstance(x, Tracer) and x.kind is not Kind.ARRAY):
        raise TraceError(
            "A traced number, or an object that a branch or loop gave, has no `id`.",
            hint="Use a name or a position as the key.",
        )
    trace.outside.took_id = trace.outside.took_id or user_source()
    return id(x)


def _vars(*given: Any) -> Any:
    if len(given) != 1 or isinstance(given[0], type | types.ModuleType):
        raise TraceError(
            "`vars` takes only an instance in compiled code.", hint="Use the name itself."
        )
    return attribute(given[0], "__dict__")


def _dir(x: Any) -> list[str]:
    owner = x if isinstance(x, type | types.ModuleType) or current().outside.is_opaque(x) else None
    current().outside.lookups.ask(dir, _type(x) if owner is None else owner)
    untraced_callers.refuse_partly_set(x)
    return current().made(dir(x.python_type if isinstance(x, Tracer) else x))


def _globals() -> None:
    raise TraceError("`globals()` is not supported in compiled code.", hint="Use the name itself.")


for _filter in (warnings.simplefilter, warnings.filterwarnings, warnings.catch_warnings):
    STAND_INS[_filter] = functools.partial(_filter_warnings, _filter)

for _name in OPERATORS.values():
    if hasattr(operator, f"__{_name}__"):
        STAND_INS[getattr(operator, f"__{_name}__")] = functools.partial(operate, _name)
    if hasattr(operator, f"__i{_name}__"):
        STAND_INS[getattr(operator, f"__i{_name}__")] = functools.partial(operate_in_place, _name)

STAND_INS[object.__getattribute__] = usual_attribute
STAND_INS |= {
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    sum: _sum,
    math.prod: lambda items, *, start=1: fold(items, functools.partial(operate, "mul"), start),
    any: lambda items: fold(items, lambda _, x: boolean(x), False, boolean),
    all: lambda items: fold(items, lambda _, x: boolean(x), True, not_),
    next: _next,
    type: splitting(_type),
    isinstance: splitting(_isinstance),
    operator.iconcat: functools.partial(operate_in_place, "add"),
    globals: _globals,
    dir: splitting(_dir),
    vars: splitting(_vars),
    id: splitting(_id),
    np.errstate: functools.partial(_set_error_actions, np.errstate),
    np.seterr: functools.partial(_set_error_actions, np.seterr),
    hasattr: splitting(_hasattr),
    getattr: lambda x, *args: _attribute_or(x, *args) if args[1:] else attribute(x, *args),
    setattr: lambda x, name, value: setattr(Attribute(x, name), "value", value),
    delattr: lambda x, name: delattr(Attribute(x, name), "value"),
    operator.getitem: lambda x, key: item(x, key),
    operator.setitem: lambda x, key, value: setattr(Item(x, key), "value", value),
    operator.delitem: lambda x, key: delattr(Item(x, key), "value"),
}
