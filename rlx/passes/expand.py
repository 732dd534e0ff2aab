"""Spelling out ops that a backend has no direct way to run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Graph, Op, Type, Value, ops
from rlx.ir.types import BOOL, FLOAT32, HALVES, INT64, Shape
from rlx.passes.axes import is_zeroed, prefix_length
from rlx.passes.rewrite import Replacement, rewrite, rewrites
from rlx.passes.windows import add_windows_by_taps


def inline_calls(graph: Graph, keep: frozenset[str] = frozenset()) -> Graph:
    """Replace each call by its body, unless its tag is in `keep`."""

    @rewrites(ops.call)
    def inline_call(*operands: Value, body: Graph, tag: str, **details: Any) -> Replacement:
        return None if tag in keep else ir.inline(body, operands)

    return rewrite(graph, [inline_call]) if _uses(graph, ops.call) else graph


def resolve_duplicates(graph: Graph) -> Graph:
    """Let the stores of every scatter run in any order: those to one place are equal or combine."""
    rules = _store_last_only, add_windows_by_taps
    return rewrite(graph, rules) if _uses(graph, ops.scatter) else graph


def multiply_and_add(a: Value, b: Value, dtype: np.dtype) -> Value:
    """A matrix product as a reduction, which fuses more freely."""
    *batch, rows, depth = a.shape
    wide = FLOAT32 if a.dtype in HALVES else a.dtype
    # With the mask outermost the sum is seen to end there, even if an operand has to be stored.
    length = ragged_depth(a, b)
    if length is not None:
        a, b = a.inputs[1], b.inputs[1]
    left = ir.reshape_to(a, (*batch, rows, 1, depth))
    right = ir.reshape_to(ir.move_axis(b, -1, -2), (*batch, 1, b.shape[-1], depth))
    products = ir.astype(left, wide) * ir.astype(right, wide)
    if length is not None:
        is_inside = ir.positions(products.shape, a.ndim) < ir.reshape_to(length, ())
        products = ops.where(is_inside, products, ir.zeros(products.type))
    return ir.astype(ops.reduce(products, combine=ops.add, axes=(a.ndim,)), dtype)


def ragged_depth(a: Value, b: Value) -> Value | None:
    """The length, if a `where` has made both operands of a product zero from there on."""
    return end if (end := _masked_from(a, -1)) is _masked_from(b, -2) else None


def _masked_from(x: Value, axis: int) -> Value | None:
    return prefix_length(x.inputs[0], x.ndim + axis) if is_zeroed(x) else None


def flat_places(shape: Shape, indices: Sequence[Value]) -> Value:
    """For each element of the indices, in one line, a number for its place; -1 outside `shape`."""
    place, inside = ir.zeros(indices[0].type), ir.full(Type(BOOL), True)
    for index, length in zip(indices, shape):
        place, inside = place * length + index, ir.both(inside, (index >= 0) & (index < length))
    return ir.reshape_to(ops.where(inside, place, -1), [place.type.size])


def last_occurrences(shape: Shape, indices: Sequence[Value]) -> list[Value]:
    """`indices` into an array of `shape`, with all but the last of equal ones moved outside it."""
    first, *rest = indices
    order = ir.reshape_to(ops.iota(size=math.prod(first.shape)), first.shape)
    nobody = ir.full(Type(INT64, shape[: len(indices)]), -1)
    last = ops.scatter(nobody, order, *indices, combine=ops.maximum, unique=False)
    return [ops.where(ops.equal(ops.gather(last, *indices), order), first, -1), *rest]


@rewrites(ops.scatter)
def _store_last_only(
    x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    # If every index gets the same row, as in `seen[i] = True`, it does not matter which is last.
    is_one_row = new.op is ops.broadcast and new.inputs[0].ndim <= new.ndim - indices[0].ndim
    if combine or unique or is_one_row:
        return None
    places = last_occurrences(x.shape, indices) if indices[0].type.size > 1 else indices
    return ops.scatter(x, new, *places, combine=None, unique=True)


def _uses(graph: Graph, op: Op) -> bool:
    return any(node.op is op for node in graph.walk())
