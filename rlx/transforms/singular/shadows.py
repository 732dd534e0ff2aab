"""Keeping an infinite slope from being lost where the chain rule multiplies it by zero.

Zero must win where a `where` or an index discards an element. It must not win in
`sqrt(x).sum() ** 2`, where the slope of the square only happens to be zero.

So a value with such a slope has a *shadow*: an array of zeros whose derivative is NaN at the
elements in question. Shadows follow ops that pick elements, and pass all others unchanged. One that
has passed a nonlinear op is subtracted from the value in the end, and the rest are dropped.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Node, Type, Value, ops
from rlx.ir.types import FLOAT32
from rlx.transforms.common import held, insert_axes, sum_over
from rlx.transforms.dependence import FLAT, is_inexact

_MOVING = (
    *(ops.broadcast, ops.reshape, ops.permute, ops.concatenate, ops.where),
    *(ops.window, ops.gather, ops.update),
)
_ADDING = (ops.add, ops.subtract, ops.negative, ops.cast, ops.real, ops.imag, ops.complex_)
_PRODUCTS = (ops.multiply, ops.scale, ops.matmul)
_EXTREMES = (ops.maximum, ops.minimum)


class Shadow(NamedTuple):
    zeros: Value
    #: Whether it has passed a nonlinear op.
    is_bent: bool = False
    #: Whether the value is not even continuous, so that any product with a varied factor bends it.
    jumps: bool = False


def shadow_of(zeros: Value, order: int) -> Value:
    """Zeros whose derivatives up to `order` are NaN, wherever those given have one at all."""
    zeros = ir.astype(zeros, FLOAT32)
    return ops.scale(ops.expm1(zeros) if order > 1 else zeros, math.nan)


def merged(shadows: Sequence[Shadow | None]) -> Shadow | None:
    if not (given := [x for x in shadows if x]):
        return None
    zeros, bent, jumps = zip(*given)
    return Shadow(functools.reduce(operator.add, zeros), any(bent), any(jumps))


def attached(x: Value, shadow: Shadow | None) -> Value:
    return x - ir.astype(shadow.zeros, x.dtype) if shadow and shadow.is_bent else x


def pack(
    values: Sequence[Value], found: Mapping[int, Shadow], places: Iterable[int]
) -> list[Value]:
    """`values`, then the shadows of those at `places`: the form that leaves a subgraph."""
    blank = [Type(FLOAT32, x.shape) for x in values]
    return [*values, *(found[i].zeros if i in found else ir.zeros(blank[i]) for i in places)]


def bends(node: Node, marked: Sequence[bool]) -> bool:
    """Whether `node` is not piecewise linear in its marked operands."""
    if node.op in _PRODUCTS:
        return all(marked)
    if node.op is ops.divide:
        return marked[1]
    if node.op in (ops.reduce, ops.scan, ops.scatter):
        return node.attrs["combine"] is ops.multiply
    return node.op not in (*_MOVING, *_ADDING, *_EXTREMES)


def passes(node: Node, shadows: Sequence[Shadow | None]) -> bool:
    """Whether the shadows go on through `node`. They stop early, to cost little."""
    if node.op is ops.matmul:
        return not any(x and x.is_bent for x in shadows)
    return node.op.pointwise or node.op in (*_MOVING, ops.reduce, ops.scan, ops.scatter)


def follow(node: Node, shadows: Sequence[Shadow | None], varied: Sequence[bool]) -> Shadow | None:
    """The shadow of the result of `node`, from those of its operands."""
    if node.op in FLAT or not is_inexact(node.outputs[0]):
        return None
    given = [x for x in shadows if x]
    jumps = any(x.jumps for x in given)
    marked = [bool(x) or (jumps and flag) for x, flag in zip(shadows, varied)]
    is_bent = any(x.is_bent for x in given) or bends(node, marked)
    return Shadow(_zeros(node, [x and x.zeros for x in shadows], marked), is_bent, jumps)


def _zeros(node: Node, shadows: Sequence[Value | None], marked: Sequence[bool]) -> Value:
    op, operands, out, attrs = node.op, node.inputs, node.outputs[0], node.attrs
    combine = attrs.get("combine")
    if op in (*_MOVING, ops.scan, ops.scatter):
        dense = [
            shadow or (ir.zeros(Type(FLOAT32, x.shape)) if is_inexact(x) else x)
            for shadow, x in zip(shadows, operands)
        ]
        return op(*dense, **attrs | ({"combine": ops.add} if combine else {}))
    parts = []
    for position, (shadow, x) in enumerate(zip(shadows, operands)):
        if shadow is None:
            continue
        if op in _EXTREMES or combine in _EXTREMES:
            shadow = ops.where(
                ops.equal(held(x), held(insert_axes(out, attrs.get("axes", ())))), shadow, 0
            )
        elif op in _PRODUCTS:
            # A factor of zero is a mask, unless it may vanish at the same point. In an earlier
            # derivative's `scale`, zero wins by definition.
            other = operands[1 - position]
            kept = ir.full(other.type, 1) if all(marked) and op is not ops.scale else held(other)
            kept = ir.astype(ops.not_equal(kept, 0), FLOAT32)
            pair = (shadow, kept)[:: 1 - 2 * position]
            shadow = pair[0] @ pair[1] if op is ops.matmul else ops.scale(*pair)
        parts.append(sum_over(shadow, attrs.get("axes", ())))
    return functools.reduce(operator.add, parts)
