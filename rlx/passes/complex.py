"""Complex arithmetic as pairs of real arrays, for backends that have no complex type.

Every complex result is rewritten as `complex(re, im)`. The ops that use it take the two parts
instead, which leaves that node dead unless something needs the complex array itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Constant, Graph, Op, Type, Value, ops
from rlx.ir.types import FLOAT32, HALVES, real_dtype
from rlx.passes.rewrite import Replacement, Rule, rewrite, rewrites, rewrites_any, split_operands

Pair = tuple[Value, Value]
join = ops.complex_

#: Beyond this real part, `tanh` is 1 to within float64 rounding, and `sinh` may overflow.
_TANH_SATURATES = 22.0
#: Whole powers up to this one are products, as in NumPy, so that `z ** 2` is `z * z` exactly.
_PRODUCT_POWER = 99


def split_complex(graph: Graph, *, keeps_spectra: bool = False) -> Graph:
    """`graph` with complex values only at its inputs, outputs, prints, calls and library ops.

    With `keeps_spectra`, a loop also carries whole what a library op gives it.
    """
    if not any(_is_complex(x) for node in graph.walk() for x in (*node.inputs, *node.outputs)):
        return graph
    split_while = functools.partial(_split_while, keeps_spectra)
    loops = Rule("split_while", lambda op: op is ops.while_, split_while)
    rules = [_take_part, _widen_halves, _split_op, _split_if, loops]
    return rewrite(graph, rules, repeat=True)


def _is_complex(x: Value) -> bool:
    return x.dtype.kind == "c"


def _parts(z: Value) -> Pair:
    return ops.real(z), ops.imag(z)


@rewrites_any(lambda op: op in (ops.real, ops.imag))
def _take_part(op: Op, z: Value) -> Replacement:
    if ir.is_unspecified(z):
        return ir.unspecified(ir.Type(real_dtype(z.dtype), z.shape))
    if isinstance(z, Constant):
        return ir.constant(op.reference(z.array))
    return z.inputs[op is ops.imag] if z.op is join else None


@rewrites(join)
def _widen_halves(re: Value, im: Value) -> Replacement:
    return join(ir.astype(re, FLOAT32), ir.astype(im, FLOAT32)) if re.dtype in HALVES else None


def _each_part(op: Op, *operands: Value, **attrs: Any) -> Value:
    """An op that moves or adds elements treats the two parts alike."""
    return join(
        *(
            op(*(part(x) if _is_complex(x) else x for x in operands), **attrs)
            for part in (ops.real, ops.imag)
        )
    )


def _product(a: Value, b: Value, times: Callable[[Value, Value], Value] = ops.multiply) -> Value:
    (p, q), (r, s) = _parts(a), _parts(b)
    return join(times(p, r) - times(q, s), times(p, s) + times(q, r))


def _matmul(a: Value, b: Value, *, dtype: np.dtype, precision: str | None) -> Value:
    return _product(a, b, lambda x, y: ops.matmul(x, y, dtype=x.dtype, precision=precision))


def _divide(a: Value, b: Value) -> Value:
    """Smith's method: dividing through by the divisor's larger part avoids overflow."""
    (p, q), (r, s) = _parts(a), _parts(b)
    flat = ops.absolute(r) >= ops.absolute(s)
    large, small = ops.where(flat, r, s), ops.where(flat, s, r)
    ratio = small / large
    size = large + small * ratio
    re = ops.where(flat, p + q * ratio, p * ratio + q) / size
    im = ops.where(flat, q - p * ratio, q * ratio - p) / size
    zero = ops.equal(b, 0)
    return join(ops.where(zero, p / 0, re), ops.where(zero, q / 0, im))


def _with_sign_of(x: Value, sign: Value) -> Value:
    bits = ops.bitcast(sign, dtype=np.dtype(f"i{sign.dtype.itemsize}"))
    return ops.where(bits < 0, -x, x)


def _sqrt(z: Value) -> Value:
    x, y = _parts(z)
    # Quartering first keeps the sum finite; it would cost small numbers their last bits.
    huge = ops.maximum(ops.absolute(x), ops.absolute(y)) > 1
    u, v = (ops.where(huge, part * 0.25, part) for part in (x, y))
    root = ops.sqrt((ops.absolute(u) + ops.hypot(u, v)) * 0.5)
    infinite = ops.equal(ops.absolute(y), math.inf)
    large = ops.where(infinite, math.inf, ops.where(huge, root * 2, root))
    small = ops.where(infinite | ops.equal(large, 0), large, ops.absolute(y) / (large * 2))
    left = x < 0
    return join(ops.where(left, small, large), _with_sign_of(ops.where(left, large, small), y))


def _times(size: Value, x: Value) -> Value:
    """A product that keeps a zero `x`, so that a real argument gives a real result."""
    return ops.where(ops.equal(x, 0), x, size * x)


def _exp(z: Value) -> Value:
    x, y = _parts(z)
    return join(ops.exp(x) * ops.cos(y), _times(ops.exp(x), ops.sin(y)))


def _expm1(z: Value) -> Value:
    x, y = _parts(z)
    half = ops.sin(y * 0.5)
    return join(ops.expm1(x) * ops.cos(y) - 2 * half * half, ops.exp(x) * ops.sin(y))


def _log(z: Value) -> Value:
    x, y = _parts(z)
    size = ops.hypot(x, y)
    large = ops.maximum(ops.absolute(x), ops.absolute(y))
    small = ops.minimum(ops.absolute(x), ops.absolute(y))
    # Near the unit circle, rounding `size` would lose the digits that the logarithm consists of.
    near = 0.5 * ops.log1p((large - 1) * (large + 1) + small * small)
    return join(ops.where((size > 0.7) & (size < 1.7), near, ops.log(size)), ops.arctan2(y, x))


def _power(a: Value, b: Value) -> Value:
    n = ir.uniform(ops.real(b))
    if n is not None and ir.uniform(ops.imag(b)) == 0 and abs(n) <= _PRODUCT_POWER and n % 1 == 0:
        result = _whole_power(a, abs(int(n)))
        return 1 / result if n < 0 else result
    of_zero = ops.where(ops.real(b) > 0, ir.zeros(a.type), complex(math.nan, math.nan))
    general = ops.where(ops.equal(a, 0), of_zero, ops.exp(b * ops.log(a)))
    return ops.where(ops.equal(b, 0), 1, general)


def _whole_power(z: Value, n: int) -> Value:
    if n < 2:
        return z if n else ir.full(z.type, 1)
    return z * _whole_power(z, n - 1) if n % 2 else _whole_power(z * z, n // 2)


def _sinh(z: Value) -> Value:
    x, y = _parts(z)
    return join(ops.sinh(x) * ops.cos(y), _times(ops.cosh(x), ops.sin(y)))


def _cosh(z: Value) -> Value:
    x, y = _parts(z)
    return join(ops.cosh(x) * ops.cos(y), _times(ops.sinh(x), ops.sin(y)))


def _tanh(z: Value) -> Value:
    """Kahan's formula, which has no cancellation near the poles."""
    x, y = _parts(z)
    t, s = ops.tan(y), ops.sinh(x)
    secant = 1 + t * t
    size = 1 + secant * s * s
    far = ops.absolute(x) > _TANH_SATURATES
    tail = 4 * ops.sin(y) * ops.cos(y) * ops.exp(-2 * ops.absolute(x))
    re = ops.where(far, ops.tanh(x), secant * ops.cosh(x) * s / size)
    return join(re, ops.where(far, tail, t / size))


def _turn(z: Value) -> Value:
    """`1j * z`."""
    return join(-ops.imag(z), ops.real(z))


def _equal(a: Value, b: Value) -> Value:
    (p, q), (r, s) = _parts(a), _parts(b)
    return ops.equal(p, r) & ops.equal(q, s)


def _cast(x: Value, *, dtype: np.dtype) -> Value:
    real = real_dtype(dtype)
    parts = _parts(x) if _is_complex(x) else (x, ir.zeros(Type(real, x.shape)))
    return join(*(ir.astype(part, real) for part in parts))


def _reduce(z: Value, *, combine: Op, axes: tuple[int, ...]) -> Value:
    if combine is ops.add:
        return _each_part(ops.reduce, z, combine=combine, axes=axes)
    shape = tuple(size for axis, size in enumerate(z.shape) if axis not in axes)
    if not z.type.size:
        return ir.full(Type(z.dtype, shape), 1)
    for axis in axes:
        z = ir.slice_axis(ops.scan(z, combine=combine, axis=axis), axis, z.shape[axis] - 1, 1)
    return ir.reshape_to(z, shape)


def _scan(z: Value, *, combine: Op, axis: int) -> Value:
    if combine is ops.add:
        return _each_part(ops.scan, z, combine=combine, axis=axis)
    length, reach = z.shape[axis], 1
    while reach < length:
        earlier, later = (ir.slice_axis(z, axis, start, length - reach) for start in (0, reach))
        z, reach = ir.update_axis(z, combine(earlier, later), axis, reach), 2 * reach
    return z


def _scatter(z: Value, new: Value, *indices: Value, combine: Op | None, unique: bool) -> Value:
    if combine in (None, ops.add):
        return _each_part(ops.scatter, z, new, *indices, combine=combine, unique=unique)
    count = indices[0].type.size
    rows = [ir.reshape_to(x, (count, *x.shape[indices[0].ndim :])) for x in (new, *indices)]

    def multiply_one(trip: Value, z: Value) -> list[Value]:
        factor, *place = (ir.slice_axis(x, 0, trip, 1) for x in rows)
        return [ops.scatter(z, ops.gather(z, *place) * factor, *place, combine=None, unique=True)]

    return ir.repeat(count, multiply_one, [z])[0] if count else z


_FORMULAS: dict[Op, Callable[..., Value]] = {
    ops.multiply: _product,
    ops.scale: lambda a, b: ops.where(ops.equal(a, 0) | ops.equal(b, 0), 0, a * b),
    ops.divide: _divide,
    ops.power: _power,
    ops.absolute: lambda z: ops.hypot(*_parts(z)),
    ops.sqrt: _sqrt,
    ops.exp: _exp,
    ops.expm1: _expm1,
    ops.log: _log,
    ops.log1p: lambda z: ops.log(join(ops.real(z) + 1, ops.imag(z))),
    ops.sinh: _sinh,
    ops.cosh: _cosh,
    ops.tanh: _tanh,
    ops.sin: lambda z: -_turn(ops.sinh(_turn(z))),
    ops.cos: lambda z: ops.cosh(_turn(z)),
    ops.tan: lambda z: -_turn(ops.tanh(_turn(z))),
    ops.equal: _equal,
    ops.not_equal: lambda a, b: ~_equal(a, b),
    ops.cast: _cast,
    ops.reduce: _reduce,
    ops.scan: _scan,
    ops.matmul: _matmul,
    ops.scatter: _scatter,
}
_KEPT = (ops.real, ops.imag, ops.if_, ops.while_, ops.call, ops.host)


@rewrites_any(lambda op: not op.library and op not in _KEPT)
def _split_op(op: Op, *operands: Value, **attrs: Any) -> Replacement:
    if not any(map(_is_complex, operands)) and not (op is ops.cast and attrs["dtype"].kind == "c"):
        return None
    if op in _FORMULAS:
        return _FORMULAS[op](*operands, **attrs)
    return _each_part(op, *operands, **attrs)


def _flatten(values: Iterable[Value]) -> list[Value]:
    return [part for x in values for part in (_parts(x) if _is_complex(x) else (x,))]


def _unflatten(parts: Iterable[Value], like: Iterable[Value]) -> list[Value]:
    rest = iter(parts)
    return [join(next(rest), next(rest)) if _is_complex(x) else next(rest) for x in like]


def _run_on_parts(graph: Graph, parts: Sequence[Value]) -> list[Value]:
    return _flatten(ir.inline(graph, _unflatten(parts, graph.inputs)))


@rewrites(ops.if_)
def _split_if(predicate: Value, *operands: Value, then: Graph, otherwise: Graph) -> Replacement:
    if not any(map(_is_complex, (*operands, *then.outputs))):
        return None
    parts = _flatten(operands)
    branches = (functools.partial(_run_on_parts, x, parts) for x in (then, otherwise))
    return _unflatten(ir.cond(predicate, *branches), then.outputs)


def _split_while(
    keeps_spectra: bool, op: Op, limit: Value, go: Value, *operands: Value, body: Graph
) -> Replacement:
    carries, captures = split_operands(operands, body)
    whole = [keeps_spectra and bool(x.op and x.op.library) for x in body.outputs[1:]]
    if not any(map(_is_complex, (*captures, *(x for x, kept in zip(carries, whole) if not kept)))):
        return None

    def apart(values: Sequence[Value]) -> list[Value]:
        return [y for x, kept in zip(values, whole) for y in ([x] if kept else _flatten([x]))]

    def together(parts: Sequence[Value]) -> list[Value]:
        rest = iter(parts)
        return [next(rest) if kept else _unflatten(rest, [x])[0] for x, kept in zip(carries, whole)]

    def step(trip: Value, *parts: Value) -> list[Value]:
        go, *results = ir.inline(body, [trip, *together(parts), *_unflatten(outer, captures)])
        return [go, *apart(results)]

    outer = _flatten(captures)
    return together(ir.loop(step, apart(carries), limit=limit, go=go))
