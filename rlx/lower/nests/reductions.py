"""Reductions, scans and matrix products: the ops that bring a loop space of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlx.ir import Op, Type, Value, ops
from rlx.ir.types import BOOL, INT32, Shape, kind
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.block import Block, at, read
from rlx.lower.nests.index import Index, Variable, axes, of, ravel, unravel
from rlx.lower.nests.plan import Nest, Store
from rlx.lower.nests.scalars import Dot, Reduce, Scan
from rlx.lower.nests.spaces import Rows, Tiles
from rlx.lower.nests.terms import Term


def _widen(x: Term, combine: Op) -> tuple[Term, Op]:
    """The operand and the op to accumulate with, in a dtype of at least 32 bits."""
    if x.dtype == BOOL and combine is ops.bitwise_and:
        combine = ops.minimum
    narrow = kind(x.dtype) in "biu" and x.dtype.itemsize < INT32.itemsize
    return scalars.cast(x, INT32 if narrow else scalars.wide(x.dtype)), combine


def _point(shape: Shape, along: Sequence[int], row: Sequence[Index], column: Index) -> list[Index]:
    """A position in `shape`, from its kept axes and from a count along the other axes."""
    kept, counted = iter(row), iter(unravel(column, tuple(shape[axis] for axis in along)))
    return [next(counted if axis in along else kept) for axis in range(len(shape))]


def _as_rows(x: Term, shape: Shape, along: Sequence[int]) -> tuple[Rows, Term]:
    kept = tuple(size for axis, size in enumerate(shape) if axis not in along)
    space = Rows(math.prod(kept), math.prod(shape[axis] for axis in along), of(0))
    point = _point(shape, along, unravel(of(space.row), kept), of(space.column))
    return replace(space, position=ravel(point, shape)), at(x, shape, point)


def reduce(block: Block, x: Value, *, combine: Op, axes: tuple[int, ...]) -> Term:
    if not x.type.size:
        return scalars.identity(combine, x.dtype)
    term, combine = _widen(block.term(x), combine)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return _reduce(block, term, x.shape, axes, combine, Type(x.dtype, kept))


def _reduce(
    block: Block, x: Term, shape: Shape, along: Sequence[int], combine: Op, result: Type
) -> Term:
    count = math.prod(shape[axis] for axis in along)
    target = block.target
    if count == 1 or (count <= target.max_unrolled and count * costs.size(x) <= costs.MAX_TERMS):
        total, *rest = (
            at(x, shape, _point(shape, along, axes(result.shape), of(i))) for i in range(count)
        )
        for term in rest:
            total = scalars.apply(combine.name, x.dtype, total, term)
        return scalars.cast(total, result.dtype)
    if result.size == 1 and count <= target.max_inline_reduction:
        item = Variable("item", count)
        body = at(x, shape, unravel(of(item), shape))
        return scalars.cast(Reduce(combine, body, item, None), result.dtype)
    space, body = _as_rows(x, shape, along)
    down_columns = costs.is_contiguous_across(costs.loads(body), space.row, space.column)
    chunk = target.chunk(space, down_columns, (space.columns, space.rows) in block.reduced)
    if chunk >= count:
        block.reduced.add((space.rows, space.columns))
        buffer = block.allocate(result)
        value = scalars.cast(Reduce(combine, body, space.column, None), result.dtype)
        block.add(Nest(space, (Store(buffer, of(space.row), value, of(space.row).free),)))
        return read(buffer, result.shape)
    space = replace(space, shared="columns", chunk=chunk)
    parts = space.part.size
    partial = block.allocate(Type(x.dtype, (parts, *result.shape)))
    offset = of(space.part) * space.rows + of(space.row)
    value = Reduce(combine, body, space.column, space.part)
    block.add(Nest(space, (Store(partial, offset, value, offset.free),)))
    shape = partial.type.shape
    return _reduce(block, read(partial, shape), shape, (0,), combine, result)


def scan(block: Block, x: Value, *, combine: Op, axis: int) -> Term:
    if x.shape[axis] == 1:
        return block.term(x)
    term, combine = _widen(block.term(x), combine)
    space, body = _as_rows(term, x.shape, (axis,))
    buffer = block.allocate(x.type)
    value = scalars.cast(Scan(combine, body, space.column), x.dtype)
    block.add(Nest(space, (Store(buffer, space.position, value, space.position.free),)))
    return read(buffer, x.shape)


def matmul(block: Block, a: Value, b: Value, *, dtype: np.dtype, precision: str | None) -> Term:
    *batch, rows, depth = a.shape
    target = block.target
    for x, other_side in ((a, b.shape[-1]), (b, rows)):
        can_align = x.shape[-1] * x.dtype.itemsize % target.vector_bytes == 0
        is_aligned = costs.is_aligned(block.term(x), target.vector_bytes)
        if target.is_streamed(x, other_side) and can_align and not is_aligned:
            block.buffer(x)
    space = Tiles(math.prod(batch), rows, b.shape[-1])
    outer = unravel(of(space.batch), tuple(batch))
    depths = Variable("across", depth), Variable("down", depth)
    left = at(block.term(a), a.shape, [*outer, of(space.row), of(depths[0])])
    right = at(block.term(b), b.shape, [*outer, of(depths[1]), of(space.column)])
    product = Dot(left, right, depths, (space.row, space.column), precision or "ieee")
    buffer = block.allocate(Type(dtype, (*batch, rows, space.columns)))
    store = Store(buffer, space.position, scalars.cast(product, dtype), space.position.free)
    block.add(Nest(space, (store,)))
    return read(buffer, buffer.type.shape)
