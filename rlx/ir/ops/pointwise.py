"""Ops that work element by element. Those named after a ufunc mean exactly that ufunc."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.ir.builder import emit
from rlx.ir.graph import Value, constant
from rlx.ir.op import Op, require
from rlx.ir.ops.layout import broadcast_to
from rlx.ir.types import BOOL, FLOAT32, HALVES, Type, complex_dtype, kind, real_dtype


class Pointwise(Op):
    """Operands have one shape. As a convenience, calling the op broadcasts them to it, and makes
    a constant of a Python number, in the dtype of the last operand that is a value."""

    pointwise = True

    def bind(self, *operands: Any, **attrs: Any) -> tuple[Value, ...]:
        dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
        values = tuple(x if isinstance(x, Value) else constant(x, dtype) for x in operands)
        shapes = {x.shape for x in values}
        if len(shapes) > 1:
            shape = np.broadcast_shapes(*shapes)
            values = tuple(broadcast_to(x, shape) for x in values)
        return emit(self, values, attrs)


def widened(x: np.ndarray) -> np.ndarray:
    """Half precision as float32, in which the references compute."""
    return x.astype(FLOAT32) if x.dtype in HALVES else x


def elementwise(
    function: Callable[..., Any],
    kinds: str,
    result: Callable[[np.dtype], np.dtype] = lambda dtype: dtype,
    name: str = "",
) -> Pointwise:
    """An op whose operands share a type, of one of `kinds`."""

    def rule(x: Type, *others: Type) -> Type:
        require(all(other == x for other in others), "operands must have one type")
        require(kind(x.dtype) in kinds, f"defined only for dtype kinds {kinds!r}")
        return Type(result(x.dtype), x.shape)

    def reference(*arrays: np.ndarray) -> Any:
        return function(*map(widened, arrays))

    return Pointwise(name or function.__name__, rule, reference)


def _boolean(dtype: np.dtype) -> np.dtype:
    return BOOL


def _from_math(function: Callable[[float], float], name: str = "") -> Pointwise:
    return elementwise(np.vectorize(function, otypes=[float]), "f", name=name or function.__name__)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _scale(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a == 0) | (b == 0), 0, a * b)


def _complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    result = real.astype(complex_dtype(real.dtype))
    result.imag = imag
    return result


add, subtract, multiply, negative = (
    elementwise(f, "iufc") for f in (np.add, np.subtract, np.multiply, np.negative)
)
divide, power = elementwise(np.divide, "fc"), elementwise(np.power, "fc")
#: A product in which zero beats NaN and infinity. Derivative rules multiply with it.
scale = elementwise(_scale, "fc", name="scale")
floor_divide, remainder = elementwise(np.floor_divide, "iu"), elementwise(np.remainder, "iu")
absolute = elementwise(np.absolute, "ifc", real_dtype)
maximum, minimum = elementwise(np.maximum, "biuf"), elementwise(np.minimum, "biuf")
fmod, arctan2, hypot = (elementwise(f, "f") for f in (np.fmod, np.arctan2, np.hypot))

sqrt, exp, expm1, log, log1p = (
    elementwise(f, "fc") for f in (np.sqrt, np.exp, np.expm1, np.log, np.log1p)
)
sin, cos, tan, sinh, cosh, tanh = (
    elementwise(f, "fc") for f in (np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh)
)
arcsin, arccos, arctan, arcsinh, arccosh, arctanh = (
    elementwise(f, "f")
    for f in (np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh)
)
cbrt, log2, log10 = (elementwise(f, "f") for f in (np.cbrt, np.log2, np.log10))
floor, ceil, trunc, rint = (elementwise(f, "f") for f in (np.floor, np.ceil, np.trunc, np.rint))
erf, erfc, lgamma = _from_math(math.erf), _from_math(math.erfc), _from_math(_lgamma, "lgamma")

equal, not_equal = (elementwise(f, "biufc", _boolean) for f in (np.equal, np.not_equal))
less, less_equal = (elementwise(f, "biuf", _boolean) for f in (np.less, np.less_equal))

bitwise_and, bitwise_or, bitwise_xor, invert = (
    elementwise(f, "biu") for f in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
)
left_shift, right_shift = elementwise(np.left_shift, "iu"), elementwise(np.right_shift, "iu")

real, imag = elementwise(np.real, "c", real_dtype), elementwise(np.imag, "c", real_dtype)
complex_ = elementwise(_complex, "f", complex_dtype, "complex")

#: The identity, with a derivative of zero.
stop_gradient = elementwise(np.asarray, "fc", name="stop_gradient")


def _where(condition: Type, a: Type, b: Type) -> Type:
    """`a` where `condition` holds, else `b`."""
    require(a == b and condition == Type(BOOL, a.shape), "needs a mask and two equal types")
    return a


def _cast(x: Type, *, dtype: np.dtype) -> Type:
    """Convert values as `astype` does. Narrowing always rounds."""
    require(kind(x.dtype) != "c" or kind(dtype) == "c", "take the real part first")
    return Type(dtype, x.shape)


def _astype(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        return widened(x).astype(dtype)


def _bitcast(x: Type, *, dtype: np.dtype) -> Type:
    """The same bits as another dtype of the same size."""
    plain = {kind(x.dtype), kind(dtype)} <= set("iuf")
    require(plain and x.dtype.itemsize == dtype.itemsize, f"cannot view as {dtype}")
    return Type(dtype, x.shape)


where = Pointwise("where", _where, np.where)
cast = Pointwise("cast", _cast, _astype)
bitcast = Pointwise("bitcast", _bitcast, lambda x, *, dtype: x.view(dtype))
