"""Reductions, scans and matrix products: the ops that bring a loop space of their own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlx.ir import Op, Type, Value, ops
from rlx.ir.types import BOOL, FLOAT64, INT32, Shape, kind
from rlx.lower.nests import costs, expansions, scalars
from rlx.lower.nests.block import Block, at, read
from rlx.lower.nests.index import Index, Variable, axes, axis_variables, of, ravel, unravel
from rlx.lower.nests.plan import Nest, Store
from rlx.lower.nests.scalars import Apply, Dot, Reduce, Scan
from rlx.lower.nests.spaces import Rows, Tiles
from rlx.lower.nests.terms import Term


def widen(x: Term, combine: Op) -> tuple[Term, Op]:
    """The operand and the op to accumulate with, in a dtype of at least 32 bits."""
    if x.dtype == BOOL and combine is ops.bitwise_and:
        combine = ops.minimum
    narrow = kind(x.dtype) in "biu" and x.dtype.itemsize < INT32.itemsize
    return scalars.cast(x, INT32 if narrow else scalars.wide(x.dtype)), combine


def _is_square(x: Term) -> bool:
    return isinstance(x, Apply) and x.name == "multiply" and x.operands[0] is x.operands[1]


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
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if x.dtype == BOOL and combine in (ops.bitwise_and, ops.minimum):
        # Once widened, true is not an identity, so padding would not be seen to add nothing.
        fails, _ = widen(scalars.apply("invert", BOOL, block.term(x)), ops.bitwise_or)
        found = reduce_term(block, fails, x.shape, axes, ops.bitwise_or, Type(BOOL, kept))
        return scalars.apply("invert", BOOL, found)
    term, combine = widen(block.term(x), combine)
    return reduce_term(block, term, x.shape, axes, combine, Type(x.dtype, kept))


def reduce_term(
    block: Block, x: Term, shape: Shape, along: Sequence[int], combine: Op, result: Type
) -> Term:
    count = math.prod(shape[axis] for axis in along)
    target, variables = block.target, axis_variables(shape)
    is_expansion = expansions.is_expansion(target, x, math.prod(shape))
    can_spell_out = functools.partial(expansions.can_spell_out, target, x)
    short = [axis for axis, y in enumerate(variables) if is_expansion and can_spell_out(y)]
    long = [axis for axis in along if shape[axis] > 1]
    if is_expansion and len(long) > 1 and (long[-1] in short or result.size <= target.threads):
        # Taking the last axis by itself lets it be spelled out, or leaves the others as rows.
        kept = (*shape[: long[-1]], *shape[long[-1] + 1 :])
        x = reduce_term(block, x, shape, long[-1:], combine, Type(x.dtype, kept))
        rest = [axis - (axis > long[-1]) for axis in along if axis != long[-1]]
        return reduce_term(block, x, kept, rest, combine, result)
    is_tiny = count <= target.max_unrolled and count * costs.size(x) <= costs.MAX_TERMS
    if count == 1 or is_tiny or (len(long) == 1 and long[0] in short):
        total, *terms = (
            at(x, shape, _point(shape, along, axes(result.shape), of(i))) for i in range(count)
        )
        if combine is ops.add and kind(x.dtype) == "f" and not _is_square(total):
            # A sum starts from zero, so it is never `-0.0`, which would turn an `arctan2` round.
            total = scalars.apply("add", x.dtype, scalars.identity(combine, x.dtype), total)
        for term in terms:
            plain = scalars.apply(combine.name, x.dtype, total, term)
            total = scalars.accumulate(combine, total, term) if is_expansion else plain
        return scalars.cast(total, result.dtype)
    if result.size == 1 and count <= target.max_inline_reduction:
        item = Variable("item", count)
        body = at(x, shape, unravel(of(item), shape))
        return scalars.cast(Reduce(combine, body, item, None), result.dtype)
    spelled = max((axis for axis in short if axis not in along), default=None)
    space, bodies = _totals(x, shape, along, spelled)
    loads = costs.loads(*bodies.values())
    chunk = target.chunk(space, loads, (space.columns, space.rows) in block.reduced)
    if chunk >= count:
        block.reduced.add((space.rows, space.columns))
        buffer = block.allocate(result)
        totals = {i: Reduce(combine, body, space.column, None) for i, body in bodies.items()}
        stores = (
            Store(buffer, i, scalars.cast(y, result.dtype), i.free) for i, y in totals.items()
        )
        block.add(Nest(space, tuple(stores)))
        return read(buffer, result.shape)
    space = replace(space, shared="columns", chunk=chunk)
    partial = block.allocate(Type(x.dtype, (space.part.size, *result.shape)))
    first = of(space.part) * result.size
    totals = {first + i: Reduce(combine, y, space.column, space.part) for i, y in bodies.items()}
    block.add(Nest(space, tuple(Store(partial, i, y, i.free) for i, y in totals.items())))
    shape = partial.type.shape
    return reduce_term(block, read(partial, shape), shape, (0,), combine, result)


def _totals(
    x: Term, shape: Shape, along: Sequence[int], spelled: int | None
) -> tuple[Rows, dict[Index, Term]]:
    """The rows of a reduction, and what each combines, by where in the result that belongs.

    A row has a total for each place along the axis that is `spelled` out. They share their work.
    """
    if spelled is None:
        space, body = _as_rows(x, shape, along)
        return space, {of(space.row): body}
    thin, position, bodies = (*shape[:spelled], 1, *shape[spelled + 1 :]), axes(shape), {}
    after = math.prod(size for i, size in enumerate(shape) if i > spelled and i not in along)
    for place in range(shape[spelled]):
        position[spelled] = of(place)
        space, body = _as_rows(at(x, shape, position), thin, along)
        row = of(space.row)
        bodies[(row // after * shape[spelled] + place) * after + row % after] = body
    return space, bodies


def scan(block: Block, x: Value, *, combine: Op, axis: int) -> Term:
    if x.shape[axis] == 1:
        return block.term(x)
    term, combine = widen(block.term(x), combine)
    space, body = _as_rows(term, x.shape, (axis,))
    buffer = block.allocate(x.type)
    value = scalars.cast(Scan(combine, body, space.column), x.dtype)
    block.add(Nest(space, (Store(buffer, space.position, value, space.position.free),)))
    return read(buffer, x.shape)


def matmul(
    block: Block, a: Value, b: Value, *, dtype: np.dtype, precision: str | None, parts: int = 1
) -> Term:
    """The depth is shared among this many `parts`, whose results are then added."""
    *batch, rows, depth = a.shape
    target = block.target
    for x, other_side in ((a, b.shape[-1]), (b, rows)):
        can_align = x.shape[-1] * x.dtype.itemsize % target.vector_bytes == 0
        is_aligned = costs.is_aligned(block.term(x), target.vector_bytes)
        if target.is_streamed(x, other_side) and can_align and not is_aligned:
            block.buffer(x)
        loaded = (load.dtype.itemsize for load in costs.loads(block.term(x)))
        if x.dtype == FLOAT64 and min(loaded, default=8) < target.min_load_of_double_factor:
            block.buffer(x)
    space = Tiles(math.prod(batch) * parts, rows, b.shape[-1])
    outer = unravel(of(space.batch) // parts, tuple(batch))
    depths = Variable("across", depth), Variable("down", depth)
    left = at(block.term(a), a.shape, [*outer, of(space.row), of(depths[0])])
    right = at(block.term(b), b.shape, [*outer, of(depths[1]), of(space.column)])
    tile = (space.row, space.column, *[space.batch] * (parts > 1))
    product = Dot(left, right, depths, tile, precision or "ieee", parts)
    result = Type(dtype, (*batch, rows, space.columns))
    shape = (*batch, parts, rows, space.columns)
    buffer = block.allocate(result if parts == 1 else Type(product.dtype, shape))
    value = scalars.cast(product, buffer.element)
    block.add(Nest(space, (Store(buffer, space.position, value, space.position.free),)))
    if parts == 1:
        return read(buffer, result.shape)
    return reduce_term(block, read(buffer, shape), shape, (len(batch),), ops.add, result)
