"""Pointwise ops in `jax.lax`, with NumPy's answers where XLA's differ."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, FLOAT32, HALVES, INT32, kind

Lowering = Callable[..., Array]


def widen(x: Array) -> Array:
    return lax.convert_element_type(x, FLOAT32) if x.dtype in HALVES else x


def _in_float32(function: Lowering) -> Lowering:
    """Round a half-precision result once, not after each step of `function`."""
    return lambda *xs: lax.convert_element_type(function(*map(widen, xs)), xs[0].dtype)


def _is(x: Array, number: float) -> Array:
    return lax.eq(x, np.array(number, x.dtype))


def _zero_where(mask: Array, x: Array) -> Array:
    return lax.select(mask, lax.full_like(x, 0), x)


def _rounded_up(rest: Array, b: Array) -> Array:
    """Where division that truncates, and leaves `rest`, differs from division that floors."""
    zero = np.zeros((), b.dtype)
    return lax.bitwise_and(lax.ne(rest, zero), lax.ne(lax.lt(rest, zero), lax.lt(b, zero)))


def _nonzero(divisor: Array) -> Array:
    """XLA's compiler can crash on a divisor that it finds to be always zero."""
    return lax.select(_is(divisor, 0), lax.full_like(divisor, 1), divisor)


def _floor_divide(a: Array, b: Array) -> Array:
    divisor = _nonzero(b)
    excess = lax.convert_element_type(_rounded_up(lax.rem(a, divisor), b), a.dtype)
    return _zero_where(_is(b, 0), lax.sub(lax.div(a, divisor), excess))


def _remainder(a: Array, b: Array) -> Array:
    rest = lax.rem(a, _nonzero(b))
    return lax.select(_rounded_up(rest, b), lax.add(rest, b), rest)


def _right_shift(a: Array, b: Array) -> Array:
    return (lax.shift_right_arithmetic if kind(a.dtype) == "i" else lax.shift_right_logical)(a, b)


def _cast(x: Array, *, dtype: np.dtype) -> Array:
    if dtype == BOOL:
        return lax.ne(x, np.zeros((), x.dtype))
    if kind(x.dtype) == "f" and kind(dtype) in "iu" and dtype.itemsize < INT32.itemsize:
        x = lax.convert_element_type(widen(x), INT32)  # NumPy wraps around, where XLA saturates.
    return lax.convert_element_type(widen(x), dtype)


def _power(x: Array, y: Array) -> Array:
    """A GPU's `pow` can just miss a whole number or a power of two, which users then round down."""
    result, digits = lax.pow(x, y), np.finfo(x.dtype).nmant
    integer, fraction = np.dtype(f"i{x.dtype.itemsize}"), (1 << digits) - 1
    x_bits, bits = (lax.bitcast_convert_type(z, integer) for z in (x, result))
    power_of_two = lax.bitcast_convert_type((bits + fraction // 2) & ~fraction, x.dtype)
    is_counted, is_normal = lax.floor(y) == y, lax.abs(result) >= np.finfo(x.dtype).tiny
    whole = jnp.where(is_counted & (y > 0) & (lax.floor(x) == x), lax.round(result), result)
    return jnp.where(is_counted & is_normal & (x_bits & fraction == 0), power_of_two, whole)


def _logarithm(base: float) -> Lowering:
    def lowering(x: Array) -> Array:
        """Whole powers of the base give whole numbers, which users then round down."""
        result = lax.log(x) * (1 / math.log(base))
        whole = lax.round(result)
        return lax.select(lax.eq(_power(lax.full_like(x, base), whole), x), whole, result)

    return lowering


def _hypot(a: Array, b: Array) -> Array:
    """Scaling by a power of two keeps the squares in range, and loses no bits."""
    half = np.finfo(a.dtype).maxexp // 2
    size, far, jump = lax.max(lax.abs(a), lax.abs(b)), 2.0 ** (half - 16), 2.0 ** (half + 16)

    def scale(if_small: float) -> Array:
        factor = lax.select(size < 1 / far, lax.full_like(a, if_small), lax.full_like(a, 1))
        return lax.select(size > far, lax.full_like(a, 1 / if_small), factor)

    factor = scale(jump)
    squares = lax.square(a * factor) + lax.square(b * factor)
    infinite = _is(lax.abs(a), np.inf) | _is(lax.abs(b), np.inf)
    return lax.sqrt(lax.select(infinite, lax.full_like(a, np.inf), squares)) * scale(1 / jump)


_INEXACT: dict[Op, Lowering] = {
    ops.power: _power,
    ops.fmod: lax.rem,
    ops.arctan2: lax.atan2,
    ops.hypot: _hypot,
    ops.log2: _logarithm(2),
    ops.log10: _logarithm(10),
    **{
        op: getattr(lax, op.name.replace("arc", "a"))
        for op in (
            *(ops.sqrt, ops.cbrt, ops.exp, ops.expm1, ops.log, ops.log1p),
            *(ops.sin, ops.cos, ops.tan, ops.arcsin, ops.arccos, ops.arctan),
            *(ops.sinh, ops.cosh, ops.tanh, ops.arcsinh, ops.arccosh, ops.arctanh),
            *(ops.erf, ops.erfc, ops.lgamma),
        )
    },
}


def _extreme(native: Callable[..., Array], beats: Callable[..., Array]) -> Callable[..., Array]:
    """On a CPU, XLA hands its own `max` and `min` of large arrays to a library that drops NaNs."""

    def pick(a: Array, b: Array) -> Array:
        return lax.select(beats(a, b) | lax.ne(a, a), a, b)

    return lambda a, b: (pick if kind(a.dtype) == "f" else native)(a, b)


POINTWISE: dict[Op, Lowering] = {
    **{op: _in_float32(function) for op, function in _INEXACT.items()},
    ops.add: lax.add,
    ops.subtract: lax.sub,
    ops.multiply: lax.mul,
    ops.divide: lax.div,
    ops.negative: lax.neg,
    ops.absolute: lax.abs,
    ops.scale: lambda a, b: _zero_where(lax.bitwise_or(_is(a, 0), _is(b, 0)), lax.mul(a, b)),
    ops.floor_divide: _floor_divide,
    ops.remainder: _remainder,
    ops.maximum: _extreme(lax.max, lax.gt),
    ops.minimum: _extreme(lax.min, lax.lt),
    ops.floor: lax.floor,
    ops.ceil: lax.ceil,
    ops.trunc: jnp.trunc,
    ops.rint: functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    ops.equal: lax.eq,
    ops.not_equal: lax.ne,
    ops.less: lax.lt,
    ops.less_equal: lax.le,
    ops.bitwise_and: lax.bitwise_and,
    ops.bitwise_or: lax.bitwise_or,
    ops.bitwise_xor: lax.bitwise_xor,
    ops.invert: lax.bitwise_not,
    ops.left_shift: lax.shift_left,
    ops.right_shift: _right_shift,
    ops.real: lax.real,
    ops.imag: lax.imag,
    ops.complex_: lax.complex,
    ops.stop_gradient: lax.stop_gradient,
    ops.where: lax.select,
    ops.cast: _cast,
    ops.bitcast: lambda x, *, dtype: lax.bitcast_convert_type(x, dtype),
}
