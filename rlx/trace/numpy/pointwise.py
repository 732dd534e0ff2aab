"""Functions that work element by element without being ufuncs."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from rlx import ir
from rlx.ir import Value, integers, ops
from rlx.ir.types import BOOL, COMPLEX64, COMPLEX128, FLOAT16, INT64, kind, limits
from rlx.trace.arrays import arranging, dtypes, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.storage import Link, Storage
from rlx.trace.arrays.tracer import Kind, Tracer, number
from rlx.trace.core.known import peek
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.numpy import ufuncs
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.folds import MISSING
from rlx.trace.numpy.registry import Array, attribute, implements, since, store_result

#: Later versions raise for a Python int that does not fit the other operand's dtype.
_WHERE_WRAPS = not since("2.5")


@implements(np.where, exact_order=True)
def where(condition: Array, x: Array = MISSING, y: Array = MISSING, /) -> Any:
    if x is MISSING and y is MISSING:
        return np.nonzero(operations.asarray(condition))
    if x is MISSING or y is MISSING:
        raise ValueError("either both or neither of x and y should be given")
    x, y = ufuncs.operand(x), ufuncs.operand(y)
    dtype = dtypes.promote(dtypes.operand_type(x), dtypes.operand_type(y))
    if _WHERE_WRAPS and dtype.kind in "iu":
        x, y = operations.asarray(x), operations.asarray(y)
    return as_ndarray(operations.pointwise(ops.where, condition, x, y, dtypes=[BOOL, dtype, dtype]))


def _within(limit: Any, pick: Callable[[int, int], int], end: int) -> Any:
    """A Python int that is too far out to clip anything, brought in to where it fits."""
    if not dtypes.is_python(limit) or dtypes.python_type(limit) is not int:
        return limit
    if not isinstance(limit, Tracer):
        return pick(limit, end)
    if end > limits(INT64)[1]:
        return limit
    return number(integers.clamp(limit.value, *((end, None) if pick is max else (None, end))))


@implements(method="clip", exact_order=True)
def clip_method(
    a: Array, min: Array = None, max: Array = None, out: Any = None, **options: Any
) -> Any:
    a = operations.asarray(a)
    if kind(a.dtype) in "iu":
        min, max = map(_within, (min, max), (builtins.max, builtins.min), limits(a.dtype))
    if min is None and max is None:
        return np.positive(a, out=out, **options)
    if min is None or max is None:
        function, limit = (np.minimum, max) if min is None else (np.maximum, min)
        return function(a, limit, out=out, **options)
    return ufuncs.call(np._core.umath.clip, a, min, max, out=out, **options)  # type: ignore[attr-defined]


@implements(np.clip, exact_order=True)
def clip(
    a: Array,
    a_min: Array = MISSING,
    a_max: Array = MISSING,
    out: Any = None,
    *,
    min: Array = None,
    max: Array = None,
    **options: Any,
) -> Any:
    if a_min is MISSING and a_max is MISSING:
        return clip_method(a, min, max, out, **options)
    if a_min is MISSING or a_max is MISSING:
        raise TypeError("clip() needs both `a_min` and `a_max`, of which one may be None")
    if min is not None or max is not None:
        raise ValueError("`min` and `max` cannot be given together with `a_min` and `a_max`")
    return clip_method(a, a_min, a_max, out, **options)


def _part(z: Tracer, name: str) -> Tracer:
    """The real or imaginary part, in a storage through which writes reach the complex one."""
    view = views.whole(z.storage.type.shape, None)._replace(part=name)
    storage = Storage(view.read(z.storage.read()), (Link(ir.TRUE, z.storage, view),))
    strides = z.map.strides and tuple(2 * stride for stride in z.map.strides)
    return Tracer(storage, z.map._replace(strides=strides), z.kind, z.writeable)


@attribute("real")
@implements(np.real, exact_order=True)
def real(val: Array) -> Any:
    x = ufuncs.operand(val)
    if x.kind is Kind.PYTHON and x.dtype == BOOL:
        return +x
    return _part(x, "real") if kind(x.dtype) == "c" else x


@attribute("imag")
@implements(np.imag, exact_order=True)
def imag(val: Array) -> Any:
    x = ufuncs.operand(val)
    if kind(x.dtype) == "c":
        return _part(x, "imag")
    if x.kind is Kind.PYTHON:
        return x.python_type().imag
    zeros = operations.pointwise(lambda value: ir.zeros(value.type), x)
    zeros.kind, zeros.writeable = x.kind, False
    return zeros


@implements(method="conj", exact_order=True)
@implements(method="conjugate", exact_order=True)
def conjugate(z: Tracer) -> Any:
    if kind(z.dtype) != "c":
        return real(z)
    return number(ufuncs.call(np.conjugate, z).value) if z.kind is Kind.PYTHON else np.conjugate(z)


def each_part(function: Callable[..., Array], *operands: Tracer) -> Any:
    if kind(operands[0].dtype) != "c":
        return function(*operands)
    return operations.pointwise(
        ops.complex_, *(function(*map(part, operands)) for part in (real, imag))
    )


@implements(np.round, np.around, method="round")
def round_(a: Array, decimals: int = 0, out: Any = None) -> Any:
    a, decimals = operations.asarray(a), operator.index(decimals)
    if kind(a.dtype) in "iu" and decimals >= 0:
        return np.positive(a)
    if not decimals:
        return np.rint(a)
    if a.dtype == BOOL:
        raise TypeError("booleans cannot be rounded to a number of decimals")
    factor = float(f"1e{abs(decimals)}")
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    return operations.asarray(
        each_part(lambda x: back(np.rint(there(x, factor)), factor), a), a.dtype
    )


@implements(np.fix)
def fix(x: Array, out: Any = None) -> Any:
    return np.trunc(operations.asarray(x))


@implements(np.nan_to_num, exact_order=True)
def nan_to_num(
    x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    x, given = operations.asarray(x), x
    if copy is False and (x is not given or x.kind is not Kind.ARRAY):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if kind(x.dtype) not in "fc":
        return (arranging.copy(x, "K") if copy else x) if x.ndim else x[()]
    largest = ml_dtypes.finfo(x.dtype).max

    def replace(part: Tracer) -> Tracer:
        found = np.isnan(part), part == math.inf, part == -math.inf
        fills = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        for mask, fill in zip(found, fills):
            part = where(mask, operations.asarray(fill, part.dtype), part)
        return part

    finite = each_part(replace, x)
    if not copy and x.kind is Kind.ARRAY:
        finite = store_result(x, finite, "nan_to_num")
    return finite if x.ndim else finite[()]


@implements(np.isclose, exact_order=True)
def isclose(a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = ufuncs.operand(a), ufuncs.operand(b)
    b = b * 1.0 if kind(operations.asarray(b).dtype) in "biu" else b
    near = np.less_equal(abs(a - b), ufuncs.operand(atol) + ufuncs.operand(rtol) * abs(b))
    close = (near & np.isfinite(b)) | (a == b)
    return close if equal_nan is False else close | (np.isnan(a) & np.isnan(b) & equal_nan)


@implements(np.allclose)
def allclose(
    a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    return number(_all(isclose(a, b, rtol, atol, equal_nan)))


def _all(flags: Array) -> Value:
    return operations.asarray(np.all(flags)).value


def _all_equal(a: Tracer, b: Tracer, equal_nan: bool) -> Value:
    return _all((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b)


@implements(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Any:
    a, b = operations.asarray(a1), operations.asarray(a2)
    if a.ndim != b.ndim:
        return False
    # Ragged arrays may differ in length, so their common corner is what gets compared.
    lengths = [(axes.length(m), axes.length(n)) for m, n in zip(a.dims, b.dims)]
    corner = tuple(
        axes.extent(integers.clamp(m, None, n), min(bounds))
        for (m, n), *bounds in zip(lengths, axes.padded(a.dims), axes.padded(b.dims))
    )
    a, b = (x.viewed(x.map.picked(range(x.ndim), corner)) for x in (a, b))
    same = (ops.equal(ir.index(m), ir.index(n)) for m, n in lengths if not integers.same(m, n))
    return number(functools.reduce(ir.both, same, _all_equal(a, b, equal_nan)))


@implements(np.array_equiv)
def array_equiv(a1: Array, a2: Array) -> Any:
    a, b = operations.asarray(a1), operations.asarray(a2)
    shapes = [operations.static(x, "np.array_equiv").shape[::-1] for x in (a, b)]
    fits = all(m == n or 1 in (m, n) for m, n in zip(*shapes))
    return fits and number(_all_equal(a, b, False))


@implements(np.angle, exact_order=True)
def angle(z: Array, deg: bool = False) -> Any:
    z = operations.asarray(z)
    radians = np.arctan2(z.imag if kind(z.dtype) == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


#: Below this, four terms of the series of `sin(y) / y` are exact, and its derivatives stay so.
_SINC_SERIES_LIMIT = 0.03


@implements(np.sinc, exact_order=True)
def sinc(x: Array) -> Any:
    y = math.pi * operations.asarray(x)
    square = y * y
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    ratio = where(abs(y) < _SINC_SERIES_LIMIT, series, np.sin(y) / y)
    return ratio if ratio.ndim else ratio[()]


def _is_infinity(sign: int, x: Array, out: Any = None) -> Any:
    x = operations.asarray(x)
    if kind(x.dtype) == "c":
        raise TypeError(f"The sign of an infinite {x.dtype} is ambiguous.")
    return x == sign * math.inf


implements(np.isposinf)(functools.partial(_is_infinity, 1))
implements(np.isneginf)(functools.partial(_is_infinity, -1))
implements(np.isreal)(lambda x: imag(x) == 0)
implements(np.iscomplex)(lambda x: imag(operations.asarray(x)) != 0)


def _is_real(stays_real: Tracer, function: str, hint: str) -> bool:
    """For a function whose dtype hangs on the data: whether to go on as if the result were real."""
    verdict = _all(stays_real)
    if (known := peek(verdict)) is not None:
        return bool(known)
    refuse_unless(verdict, f"`{function}` is compiled to be real, but is complex here.", hint)
    return True


@implements(np.real_if_close, exact_order=True)
def real_if_close(a: Array, tol: float = 100) -> Any:
    a = as_ndarray(a)
    if kind(a.dtype) != "c":
        return a
    close = abs(a.imag) < (tol * np.finfo(a.dtype).eps if tol > 1 else tol)
    return a.real if _is_real(close, "np.real_if_close", "Use the array, or its `.real`.") else a


def _in_domain(x: Array, name: str, outside: Callable[[Tracer], Tracer]) -> Tracer:
    """The argument of one of `np.emath`'s functions, which is complex if it needs to be."""
    x = operations.asarray(x)
    hint = "Make its argument complex, as in `x + 0j`."
    if kind(x.dtype) == "c" or _is_real(~outside(x), f"np.emath.{name}", hint):
        return x
    return operations.astype(
        x, COMPLEX128 if x.dtype == FLOAT16 else np.result_type(x.dtype, COMPLEX64)
    )


def _extended(name: str, outside: Callable[[Tracer], Tracer]) -> None:
    implements(getattr(np.emath, name))(lambda x: getattr(np, name)(_in_domain(x, name, outside)))


def _is_negative(x: Tracer) -> Tracer:
    return x < 0


for _name in ("sqrt", "log", "log2", "log10"):
    _extended(_name, _is_negative)
for _name in ("arcsin", "arccos", "arctanh"):
    _extended(_name, lambda x: abs(x) > 1)


@implements(np.emath.logn)
def logn(n: Array, x: Array) -> Any:
    top, bottom = (np.log(_in_domain(given, "logn", _is_negative)) for given in (x, n))
    return top / bottom


@implements(np.emath.power)
def extended_power(x: Array, p: Array) -> Any:
    p = operations.asarray(p)
    if kind(p.dtype) == "i" and (known := peek(p.value)) is not None and (known < 0).any():
        p = p * 1.0
    elif kind(p.dtype) == "i":
        what = "`np.emath.power` is compiled for an integer exponent that is not negative."
        refuse_unless(_all(p >= 0), what, "Make the exponent a float.")
    return np.power(_in_domain(x, "power", _is_negative), p)
