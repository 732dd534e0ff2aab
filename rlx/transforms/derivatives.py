"""The forward derivative of each primitive. Reverse mode transposes these same rules.

A rule is `rule(tangents, *outputs, *operands, **attrs)`, and gives the tangents of the outputs. It
may apply only linear ops to a tangent, and multiplies with `scale`, so that a zero tangent or
cotangent stays zero where a derivative is infinite or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import Error
from rlx.ir import Node, Op, Value, ops
from rlx.ir.ops import cos, cosh, exp, hypot, log, scale, sin, sinh, sqrt, where
from rlx.ir.types import FLOAT32, HALVES, kind
from rlx.passes.expand import flat_places
from rlx.transforms import common, factorisations
from rlx.transforms.common import Tangent, dense, flip, held, insert_axes, plus, shift, sum_over
from rlx.transforms.dependence import FLAT, is_inexact

Tangents = Sequence[Tangent]

#: The asymptotic series of digamma in 1/x**2, and the argument from which it is exact in float64.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10


def derivative(
    node: Node, operands: Sequence[Value], outputs: Sequence[Value], tangents: Tangents
) -> Tangents:
    """The tangents of a primitive's outputs."""
    if node.op in FLAT or not any(map(is_inexact, outputs)):
        return [None] * len(outputs)
    if node.op is ops.host:
        raise Error(
            f"A derivative passes through `{node.attrs['call']}`, which runs in Python.",
            hint="Give it one with `rlx.custom_vjp`, or wrap what it is given in "
            "`rlx.stop_gradient`.",
            where=node.source,
        )
    results = DERIVATIVES[node.op](tangents, *outputs, *operands, **node.attrs)
    return results if isinstance(results, tuple) else [results]


def _times(tangent: Tangent, factor: Value) -> Tangent:
    return None if tangent is None else scale(tangent, factor)


def _partials(*partials: Callable[..., Value | float]) -> Callable[..., Tangent]:
    """The rule of a pointwise op, from `partial(out, *operands)` for each operand."""
    return lambda tangents, *values: plus(
        *(scale(dx, partial(*values)) for dx, partial in zip(tangents, partials) if dx is not None)
    )


def _linear(op: Op) -> Callable[..., Value]:
    """The rule of an op that is linear in its inexact operands, taken together."""
    return lambda tangents, out, *operands, **attrs: op(
        *(dense(dx, x) if is_inexact(x) else x for dx, x in zip(tangents, operands)), **attrs
    )


def _bilinear(product: Op) -> Callable[..., Tangent]:
    def rule(tangents: Tangents, out: Value, a: Value, b: Value, **attrs: Any) -> Tangent:
        da, db = tangents
        return plus(da and product(da, b, **attrs), db and product(a, db, **attrs))

    return rule


def _subtract(tangents: Tangents, *_: Value) -> Tangent:
    da, db = tangents
    return da - db if da and db else -db if db else da


def _divide(tangents: Tangents, out: Value, a: Value, b: Value) -> Tangent:
    """The factors apply in turn: `out / b` would underflow in the tail of a sigmoid."""
    da, db = tangents
    return _times(_subtract([da, _times(db, out)]), 1 / b)


def _number(condition: Value, like: Value) -> Value:
    return ir.astype(condition, like.dtype)


def _share(out: Value, mine: Value, other: Value) -> Value:
    """An operand's part in a maximum or minimum. A tie is split evenly."""
    return where(ops.equal(mine, other), 0.5, _number(ops.equal(mine, out), out))


def _absolute(tangents: Sequence[Value], out: Value, x: Value) -> Value:
    if kind(x.dtype) == "c":
        direction = scale(common.conjugate(x), ir.astype(1 / out, x.dtype))
        return ops.real(scale(tangents[0], direction))
    return scale(tangents[0], _number(held(x) > 0, x) - _number(held(x) < 0, x))


def digamma(x: Value) -> Value:
    if x.dtype in HALVES:
        return ir.astype(digamma(ir.astype(x, FLOAT32)), x.dtype)
    reflect = held(x) < 0
    near = where(reflect, 1 - x, x)
    far = near + _DIGAMMA_SHIFT
    square, series = 1 / (far * far), ir.zeros(x.type)
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * square
    total = log(far) - 0.5 / far - series
    for step in range(_DIGAMMA_SHIFT):
        total = total - 1 / (near + step)
    angle = math.pi * (x - ops.rint(x))
    return where(reflect, total - math.pi * cos(angle) / sin(angle), total)


def _reduce(
    tangents: Sequence[Value], out: Value, x: Value, *, combine: Op, axes: tuple[int, ...]
) -> Value:
    (dx,) = tangents
    if combine is ops.multiply and x.type.size:
        dx = scale(dx, _product_of_others(x, axes))
    elif combine in (ops.maximum, ops.minimum):
        chosen = _number(ops.equal(held(x), insert_axes(held(out), axes)), x)
        return sum_over(scale(dx, chosen / insert_axes(sum_over(chosen, axes), axes)), axes)
    return sum_over(dx, axes)


def _product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """The product over `axes` without each element in turn. Dividing would fail at a zero."""
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    moved = ir.transpose(x, order)
    lines = ir.reshape_to(moved, [math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]])

    def before(lines: Value) -> Value:
        return ops.scan(shift(lines, 0, 1, fill=1), combine=ops.multiply, axis=0)

    others = before(lines) * flip(before(flip(lines, 0)), 0)
    return ir.transpose(ir.reshape_to(others, moved.shape), map(int, np.argsort(order)))


def _doublings(length: int) -> list[int]:
    """The distances at which a parallel scan of `length` elements combines them."""
    return [1 << step for step in range(max(length - 1, 0).bit_length())]


def _scan(tangents: Sequence[Value], out: Value, x: Value, *, combine: Op, axis: int) -> Value:
    (dx,) = tangents
    if combine is ops.add:
        return ops.scan(dx, combine=combine, axis=axis)
    if combine is ops.multiply:
        # Solve dout[i] = x[i] * dout[i - 1] + dx[i] * out[i - 1], again without dividing.
        dout, factor = scale(dx, shift(out, axis, 1, fill=1)), x
        for distance in _doublings(x.shape[axis]):
            dout = dout + scale(shift(dout, axis, distance), factor)
            factor = scale(factor, shift(factor, axis, distance))
        return dout
    records = where(ops.equal(x, out), ir.positions(x.shape, axis), 0)
    return common.take_along(dx, ops.scan(records, combine=ops.maximum, axis=axis), axis)


def _scatter(
    tangents: Tangents,
    out: Value,
    x: Value,
    new: Value,
    *indices: Value,
    combine: Op | None,
    unique: bool,
) -> Tangent:
    def scatter(x: Value, new: Value, combine: Op | None = ops.add) -> Value:
        return ops.scatter(x, new, *indices, combine=combine, unique=unique)

    dx, dnew = tangents[:2]
    if combine is ops.multiply:
        dx = _times(dx, scatter(ir.full(x.type, 1), new, combine))
        dnew = _times(dnew, ops.gather(x, *indices) * _product_of_duplicates(x, new, indices))
    elif combine in (ops.maximum, ops.minimum):
        kept = _number(ops.equal(x, out) | ops.not_equal(x, x), x)
        chosen = _number(ops.equal(new, ops.gather(out, *indices)), x)
        shares = 1 / scatter(kept, chosen)
        dx, dnew = _times(dx, kept * shares), _times(dnew, chosen * ops.gather(shares, *indices))
    if combine is None:
        return scatter(dense(dx, x), dense(dnew, new), None)
    return scatter(dense(dx, x), dnew) if dnew else dx


def _product_of_duplicates(x: Value, new: Value, indices: Sequence[Value]) -> Value:
    """For each of `new`, the product of the others that go to the same place."""
    places = flat_places(x.shape, indices)
    order = ops.argsort(places)
    rows = ops.gather(ir.reshape_to(new, places.shape + x.shape[len(indices) :]), order)
    # Numbered from one, no place in `x` equals the zeros that `shift` brings in.
    places = common.align_left(ops.gather(places, order) + 1, rows.ndim)

    def earlier(rows: Value, distance: int, direction: int) -> Value:
        same = ops.equal(places, shift(places, 0, direction * distance))
        return where(same, shift(rows, 0, direction * distance), 1)

    before, after = earlier(rows, 1, 1), earlier(rows, 1, -1)
    for distance in _doublings(order.shape[0]):
        before, after = before * earlier(before, distance, 1), after * earlier(after, distance, -1)
    return ir.reshape_to(ops.gather(before * after, ops.argsort(order)), new.shape)


_LINEAR = (
    *(ops.negative, ops.where, ops.cast, ops.real, ops.imag, ops.complex_, ops.fft),
    *(ops.broadcast, ops.reshape, ops.permute, ops.concatenate, ops.window, ops.update, ops.gather),
)

DERIVATIVES: dict[Op, Callable[..., Any]] = {
    **{op: _linear(op) for op in _LINEAR},
    ops.add: lambda tangents, *_: plus(*tangents),
    ops.subtract: _subtract,
    ops.multiply: _bilinear(scale),
    ops.scale: _bilinear(scale),
    ops.matmul: _bilinear(ops.matmul),
    ops.divide: _divide,
    ops.power: _partials(
        lambda out, a, b: scale(b, ops.power(a, b - 1)),
        lambda out, a, b: scale(out, log(where(ops.equal(a, 0), 1, a))),
    ),
    ops.fmod: _partials(lambda out, a, b: 1, lambda out, a, b: ops.rint((out - a) / b)),
    ops.absolute: _absolute,
    ops.maximum: _partials(_share, lambda out, a, b: _share(out, b, a)),
    ops.minimum: _partials(_share, lambda out, a, b: _share(out, b, a)),
    ops.hypot: _partials(lambda out, a, b: scale(a, 1 / out), lambda out, a, b: scale(b, 1 / out)),
    ops.arctan2: _partials(
        lambda out, a, b: b / hypot(a, b) / hypot(a, b),
        lambda out, a, b: -a / hypot(a, b) / hypot(a, b),
    ),
    ops.sqrt: _partials(lambda out, x: 0.5 / out),
    ops.cbrt: _partials(lambda out, x: 1 / (3 * out * out)),
    ops.exp: _partials(lambda out, x: out),
    ops.expm1: _partials(lambda out, x: exp(x)),
    ops.log: _partials(lambda out, x: 1 / x),
    ops.log1p: _partials(lambda out, x: 1 / (1 + x)),
    ops.log2: _partials(lambda out, x: 1 / math.log(2) / x),
    ops.log10: _partials(lambda out, x: 1 / math.log(10) / x),
    ops.sin: _partials(lambda out, x: cos(x)),
    ops.cos: _partials(lambda out, x: -sin(x)),
    ops.tan: _partials(lambda out, x: 1 + out * out),
    ops.sinh: _partials(lambda out, x: cosh(x)),
    ops.cosh: _partials(lambda out, x: sinh(x)),
    ops.tanh: _partials(lambda out, x: 1 - out * out),
    ops.arcsin: _partials(lambda out, x: 1 / sqrt((1 - x) * (1 + x))),
    ops.arccos: _partials(lambda out, x: -1 / sqrt((1 - x) * (1 + x))),
    ops.arctan: _partials(lambda out, x: 1 / (1 + x * x)),
    ops.arcsinh: _partials(lambda out, x: 1 / hypot(x, 1)),
    ops.arccosh: _partials(lambda out, x: 1 / (sqrt(x - 1) * sqrt(x + 1))),
    ops.arctanh: _partials(lambda out, x: 1 / ((1 - x) * (1 + x))),
    ops.erf: _partials(lambda out, x: 2 / math.sqrt(math.pi) * exp(-x * x)),
    ops.erfc: _partials(lambda out, x: -2 / math.sqrt(math.pi) * exp(-x * x)),
    ops.lgamma: _partials(lambda out, x: digamma(x)),
    ops.reduce: _reduce,
    ops.scan: _scan,
    ops.scatter: _scatter,
    **factorisations.DERIVATIVES,
}
