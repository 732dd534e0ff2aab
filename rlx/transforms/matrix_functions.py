"""The determinant and the pseudo-inverse are smooth where the factors behind them are not.

A zero pivot has no derivative, nor have the vectors of equal singular values. So these functions
get rules of their own, which hold to every order: the latter's while the rank stays the same.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from rlx import ir
from rlx.ir import Graph, Value, ops
from rlx.ir.ops import scale, where
from rlx.ir.types import INT64, complex_dtype
from rlx.transforms.calls import custom_jvp
from rlx.transforms.common import (
    align_left,
    dense,
    shift,
    swap,
    take_along,
    types_of,
)
from rlx.transforms.factorisations import (
    adjoint,
    as_row,
    diagonal,
    height,
    solve_factored,
    unit_lower,
)
from rlx.transforms.forward import push

#: Singular values within this share of each other cost the derivatives of their vectors digits.
_CLOSE = 1e-3
#: A dropped singular value this far below the kept ones counts as zero.
_NEGLIGIBLE = 1e-6


def _with_slope(slope: Callable[..., Value], value: Value, a: Value, *fixed: Value) -> Value:
    """`value`, with the derivative `slope(da, value, a, *fixed)`. `fixed` holds no floats."""
    types = types_of([value, a, *fixed])

    def rule(value: Value, a: Value, *rest: Value) -> list[Value]:
        *fixed, _, da = rest
        out = _with_slope(slope, value, a, *fixed)
        return [out, slope(da, out, a, *fixed)]

    @functools.cache
    def built() -> Graph:
        return ir.build(rule, [*types, *types[:2]])

    body = ir.build(lambda value, *_: [value], types)
    return custom_jvp(body, built, [ops.stop_gradient(value), a, *fixed])[0]


def _along(combine: ir.Op, x: Value, count: int = 1) -> Value:
    """Combine the elements along the last `count` axes."""
    return ops.reduce(x, combine=combine, axes=tuple(range(x.ndim - count, x.ndim)))


def as_determinant(value: Value, a: Value) -> Value:
    """`value`, which is the determinant of `a`, with a derivative at singular matrices too."""
    return _with_slope(
        lambda da, out, a: _along(ops.add, scale(da, _cofactors(out, a)), 2), value, a
    )


def _regular_cofactors(determinant: Value, a: Value) -> Value:
    packed, rows = ops.lu.bind(a)
    identity = ir.broadcast_to(ir.astype(ops.equal(height(a), 0), a.dtype), a.shape)
    return align_left(determinant, a.ndim) * swap(solve_factored(packed, rows, identity))


def _cofactors(determinant: Value, a: Value) -> Value:
    """If `k` pivots are lost to rounding, put `t` in their place.

    The cofactors are then polynomials in `t` of degree `k` at most. Their values at zero are their
    means over `k + 1` points evenly spaced on a circle, where no matrix is singular.
    """
    factors, rows = ops.lu.bind(ops.stop_gradient(a))
    lower, pivots = unit_lower(factors), ops.absolute(diagonal(factors))
    terms = _along(ops.add, ops.absolute(lower * swap(factors)))
    lost = pivots <= terms * (a.shape[-1] * float(np.finfo(a.dtype).eps))

    def singular() -> list[Value]:
        peak = _along(ops.maximum, ops.absolute(factors), 2)
        radius = ops.minimum(_along(ops.minimum, where(lost, math.inf, pivots)), peak)
        radii = where(lost, align_left(where(radius > 0, radius, 1), lost.ndim), 0)
        nudge = take_along(lower * as_row(radii, a), ops.argsort(rows), a.ndim - 2)
        counts = _along(ops.add, ir.astype(lost, INT64))
        points, wide = _along(ops.maximum, counts, counts.ndim) + 1, complex_dtype(a.dtype)

        def add_point(point: Value, total: Value) -> list[Value]:
            turn = ops.exp(ir.astype(point, wide) / ir.astype(points, wide) * (2j * math.pi))
            moved = ir.astype(a, wide) + turn * ir.astype(nudge, wide)
            packed, rows = ops.lu.bind(moved)
            swaps = (align_left(rows, a.ndim) > as_row(rows, rows)) & (height(a) > 0)
            sign = 1 - 2 * (_along(ops.add, ir.astype(swaps, INT64), 2) % 2)
            product = ir.astype(sign, wide) * _along(ops.multiply, diagonal(packed))
            return [total + _regular_cofactors(product, moved)]

        (total,) = ir.repeat(points, add_point, [ir.zeros(ir.Type(wide, a.shape))])
        return [ir.astype(total / ir.astype(points, wide), a.dtype)]

    is_singular = _along(ops.bitwise_or, lost, lost.ndim)
    return ir.cond(is_singular, singular, lambda: [_regular_cofactors(determinant, a)])[0]


def as_pseudo_inverse(value: Value, a: Value, kept: Value) -> Value:
    """`value`, which inverts the `kept` ones of the descending singular values of `a`."""
    return _with_slope(_pseudo_inverse_slope, value, a, kept)


def _from_svd(a: Value, kept: Value) -> list[Value]:
    u, s, vh = ops.svd.bind(a, full=False)
    return [(adjoint(vh) * as_row(where(kept, 1 / s, 0), a)) @ adjoint(u)]


def _pseudo_inverse_slope(da: Value, inverse: Value, a: Value, kept: Value) -> Value:
    """The SVD gives the more accurate derivative while its values are distinct. Golub and
    Pereyra's formula needs no such thing, but takes those that were dropped to be zero."""
    s = ops.stop_gradient(ops.svd.bind(a, full=False)[1])
    crowded = _along(ops.bitwise_or, ~kept | (shift(s, s.ndim - 1, -1) > s * (1 - _CLOSE)))
    dropped = _along(ops.maximum, where(kept, 0, s))
    exact = dropped <= _NEGLIGIBLE * _along(ops.minimum, where(kept, s, math.inf))
    by_formula = align_left(crowded & exact, a.ndim)

    # Masking the operands, not the results, keeps one way's NaNs out of higher derivatives.
    operands = [where(by_formula, ops.stop_gradient(a), a), kept]
    graph = ir.build(_from_svd, types_of(operands))
    _, (through_svd,) = push(graph, operands, [where(by_formula, 0, da), None])
    da = where(by_formula, da, 0)
    if a.shape[-2] < a.shape[-1]:
        return dense(through_svd, inverse) + swap(_golub_pereyra(*map(swap, (da, inverse, a))))
    return dense(through_svd, inverse) + _golub_pereyra(da, inverse, a)


def _golub_pereyra(da: Value, inverse: Value, a: Value) -> Value:
    """For a tall `a`, this order of the products makes nothing larger than it."""
    inner = inverse @ da
    outer = inverse @ adjoint(inverse) @ adjoint(da)
    return outer + (adjoint(inner) - inverse @ a @ adjoint(inner) - inner - outer @ a) @ inverse


def solution(a: Value, b: Value, packed: Value, rows: Value) -> Value:
    """The `x` for which `a @ x = b`, from the factors of `a`.

    Its derivative is one more solve with them, where theirs would cost several more factorisations.
    """
    types = types_of([a, b, packed, rows])

    def rule(a: Value, b: Value, packed: Value, rows: Value, *tangents: Value) -> list[Value]:
        (da, db, _), x = tangents, solution(a, b, packed, rows)
        return [x, solve_factored(packed, rows, db - da @ x)]

    body = ir.build(lambda _, b, packed, rows: [solve_factored(packed, rows, b)], types)
    built = functools.cache(lambda: ir.build(rule, [*types, *types[:3]]))
    return custom_jvp(body, built, [a, b, packed, rows])[0]
