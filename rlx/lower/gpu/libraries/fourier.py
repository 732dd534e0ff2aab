"""Fourier transforms through cuFFT."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlx.ir import Node, Op, Type, Value
from rlx.ir.types import BOOL, INT64, Shape, real_dtype
from rlx.lower.gpu.libraries.routines import ROUTINES, routine_step
from rlx.lower.nests import scalars
from rlx.lower.nests.block import Block, assign, at, read
from rlx.lower.nests.index import Index
from rlx.lower.nests.index import axes as index_axes
from rlx.lower.nests.plan import Choice, Nest, Step
from rlx.lower.nests.spaces import ceiling_divide
from rlx.lower.nests.terms import Buffer, Term
from rlx.passes.axes import cut_length
from rlx.passes.corners import within
from rlx.passes.fourier import arranged, transform
from rlx.passes.rewrite import Replacement, rewrites

NAME = "cufft"
ROUTINES[NAME] = transform
#: A ragged batch of at least this bound is cut to the least of these shares that holds it.
MIN_CUT_ELEMENTS, SHARES = 1 << 22, (1, 4, 16, 32, 40, 48, 56, 64)


def _of_rows(x: np.ndarray, count: np.ndarray, **attrs: Any) -> np.ndarray:
    return transform.reference(x, **attrs)


def _type(x: Type, count: Type, **attrs: Any) -> Type:
    """A `transform` of which only the first `count` rows are wanted."""
    return transform.infer(x, **attrs)[0]


transform_rows = Op("transform_rows", _type, _of_rows, library=True, is_listed=False)


@rewrites(transform)
def cut_ragged_batch(x: Value, **attrs: Any) -> Replacement:
    first = next((axis for axis in range(x.ndim) if axis not in attrs["axes"]), None)
    if first is None or x.type.size < MIN_CUT_ELEMENTS or not (count := cut_length(x, first)):
        return None
    y = arranged(x, lambda x, **attrs: transform_rows(x, count, **attrs), **attrs)
    return within({first: count}, y, 0)


def lower_transform(block: Block, node: Node) -> list[Term]:
    """On the way to a real signal, cuFFT spoils its operand, and trusts that to be symmetric."""
    (x, *ragged), (y,), length = node.inputs, node.outputs, node.attrs["length"]
    rows, spoils = x.shape[0], length and node.attrs["inverse"]
    count = block.scalar_index(ragged[0], 0, rows) if ragged else None
    sizes = sorted({ceiling_divide(rows * share, SHARES[-1]) for share in SHARES})
    value = _symmetric(block.term(x), x.shape, node.attrs["axes"], length) if spoils else None
    if value or (count and not block.home(x)):
        operand = _stored_rows(
            block, x, value or block.term(x), count and _rounded_up(count, sizes)
        )
    else:
        operand = block.buffer(x)
    results = [block.allocate(y.type), operand][: 2 if spoils else 1]
    step = functools.partial(routine_step, block, node, [operand], results, NAME)

    def choose(sizes: Sequence[int]) -> Step:
        """The size of a call is fixed when it is captured, so the GPU chooses among several."""
        if not (count and sizes[1:]):
            return step([_first(z.type, sizes[0]) if count else z.type for z in (x, y)])
        less, more = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        flag = block.copy(scalars.negative(count - less[-1] - 1), Type(BOOL))
        return Choice(flag, ((choose(less),), (choose(more),)))

    block.steps.append(choose(sizes))
    return [read(results[0], y.shape)]


def _first(type: Type, rows: int) -> Type:
    return type._replace(shape=(rows, *type.shape[1:]))


def _rounded_up(count: Index, sizes: Sequence[int]) -> Index:
    """The least of `sizes` that holds it. cuFFT may pair up real rows, so none may hold a NaN."""
    least = scalars.literal(sizes[-1], INT64)
    for size in reversed(sizes[:-1]):
        fits = scalars.negative(count - size - 1)
        least = scalars.where(fits, scalars.literal(size, INT64), least)
    return scalars.bounded(least, sizes[0], sizes[-1])


def _stored_rows(block: Block, x: Value, value: Term, count: Index | None) -> Buffer:
    """A new buffer with `value` in place of `x`: all of it, or the first `count` rows."""
    nest = assign(buffer := block.allocate(x.type), x.shape, value)
    exists = scalars.negative(index_axes(x.shape)[0] - count) if count else scalars.TRUE
    block.add(Nest(nest.space, tuple(replace(y, mask=exists) for y in nest.stores)), x)
    return buffer


def _symmetric(z: Term, shape: Shape, along: Shape, length: int) -> Term:
    """`z` without what would make the signal imaginary, which NumPy ignores.

    That lies at the first and the middle frequency of the last axis, which are their own mirrors.
    """
    position, half = index_axes(shape), scalars.literal(0.5, real_dtype(z.dtype))
    is_first = scalars.negative(position[-1] - 1)
    is_middle = scalars.negative(position[-1] * -2 + (length - 1))
    is_own = scalars.apply("bitwise_or", BOOL, is_first, is_middle)
    for axis in along[:-1]:
        position[axis] = (position[axis] * -1 + shape[axis]) % shape[axis]
    parts = []
    for part, combine in zip(z.operands, ("add", "subtract")):
        both = part, at(part, shape, position, is_own)
        halves = (scalars.apply("multiply", half.dtype, y, half) for y in both)
        parts.append(scalars.where(is_own, scalars.apply(combine, half.dtype, *halves), part))
    return scalars.pair(*parts)
