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
from rlx.lower.nests.merge import MAX_ACCUMULATED_ROW
from rlx.lower.nests.plan import Nest, Store
from rlx.lower.nests.scalars import Dot, Reduce, Scan
from rlx.lower.nests.spaces import Rows, Tiles, ceiling_divide, power_of_two
from rlx.lower.nests.terms import Term

#: The multiprocessors of a large GPU. Fewer programs than this leave some of it idle.
PROCESSORS = 132
#: A reduction this short is spelled out as pointwise arithmetic.
MAX_UNROLLED = 4
#: A whole array this small is reduced again by each program that wants the result.
MAX_INLINE_REDUCTION = 4096
#: One program gets through a row this long sooner than two launches get through its parts.
MAX_UNSPLIT_ROW = 16384
#: Reductions down the columns of an array this small are not split either.
MAX_UNSPLIT_SIZE, MAX_UNSPLIT_COLUMN = 1 << 22, 4096
#: The fewest elements, and the fewest of one row, that are worth a program and a partial result.
MIN_CHUNK, MIN_CHUNK_OF_COLUMN = 1024, 32
#: Chunks down a column are multiples of this, so that tiles divide them.
COLUMN_GRANULE = 8
#: About how many adjacent rows a program takes, and how many keep one busy if it takes them all.
ROWS_PER_PROGRAM, NARROW_ROWS = 128, 512
#: A product of more multiplications than this needs its operands in memory, so that tensor cores
#: can stream them, unless it reads an operand only once: along a side of at most one tile.
MAX_FUSED_PRODUCT, ONE_TILE = 1 << 27, 64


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
    if count == 1 or (count <= MAX_UNROLLED and count * costs.size(x) <= costs.MAX_TERMS):
        total, *rest = (
            at(x, shape, _point(shape, along, axes(result.shape), of(i))) for i in range(count)
        )
        for term in rest:
            total = scalars.apply(combine.name, x.dtype, total, term)
        return scalars.cast(total, result.dtype)
    if result.size == 1 and count <= MAX_INLINE_REDUCTION:
        item = Variable("item", count)
        body = at(x, shape, unravel(of(item), shape))
        return scalars.cast(Reduce(combine, body, item, None), result.dtype)
    space, body = _as_rows(x, shape, along)
    down_columns = costs.is_contiguous_across(costs.loads(body), space.row, space.column)
    chunk = _column_chunk(block, space) if down_columns else _row_chunk(space)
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


def _row_chunk(space: Rows) -> int:
    """How many columns one program reduces, where they are adjacent in memory."""
    if space.rows >= PROCESSORS or space.columns <= MAX_UNSPLIT_ROW:
        return space.columns
    parts = ceiling_divide(4 * PROCESSORS, space.rows)
    return ceiling_divide(space.columns, parts * MIN_CHUNK) * MIN_CHUNK


def _column_chunk(block: Block, space: Rows) -> int:
    """How many columns one program reduces, where it is the rows that are adjacent in memory."""
    is_small = space.size <= MAX_UNSPLIT_SIZE and space.columns <= MAX_UNSPLIT_COLUMN
    if is_small or space.columns <= 2 * PROCESSORS:
        return space.columns
    if (space.columns, space.rows) in block.reduced and space.rows <= MAX_ACCUMULATED_ROW:
        # It may join a kernel that works the other way, in which each part is one program.
        parts = 2 * PROCESSORS * max(NARROW_ROWS // space.rows, 1)
    else:
        parts = ceiling_divide(8 * PROCESSORS, ceiling_divide(space.rows, ROWS_PER_PROGRAM))
    least = max(ceiling_divide(space.columns, min(parts, MAX_UNSPLIT_COLUMN)), MIN_CHUNK_OF_COLUMN)
    granule = max(COLUMN_GRANULE, 2 * MIN_CHUNK // power_of_two(space.rows))
    granule = max(granule, power_of_two(least) // COLUMN_GRANULE)
    return ceiling_divide(least, granule) * granule


def scan(block: Block, x: Value, *, combine: Op, axis: int) -> Term:
    if x.shape[axis] == 1:
        return block.term(x)
    term, combine = _widen(block.term(x), combine)
    space, body = _as_rows(term, x.shape, (axis,))
    buffer = block.allocate(x.type)
    value = scalars.cast(Scan(combine, body, space.column), x.dtype)
    block.add(Nest(space, (Store(buffer, space.position, value, space.position.free),)))
    return read(buffer, x.shape)


def is_streamed(operand: Value, other_side: int) -> bool:
    """Whether a product reads `operand` so often that it must come straight from memory."""
    return other_side > ONE_TILE and operand.type.size * other_side > MAX_FUSED_PRODUCT


def is_large(space: Tiles, depth: int) -> bool:
    """Whether a product streams both its operands."""
    return min(space.rows, space.columns) > ONE_TILE and space.size * depth > MAX_FUSED_PRODUCT


def matmul(block: Block, a: Value, b: Value, *, dtype: np.dtype, precision: str | None) -> Term:
    *batch, rows, depth = a.shape
    for x, other_side in ((a, b.shape[-1]), (b, rows)):
        can_align = x.shape[-1] * x.dtype.itemsize % costs.VECTOR_BYTES == 0
        if is_streamed(x, other_side) and can_align and not costs.is_aligned(block.term(x)):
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
