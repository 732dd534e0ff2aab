"""Sorting rows of integers: one pass sorts tiles, and each further pass merges pairs of runs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Node, Op, Type
from rlx.ir.types import BOOL, INT32, INT64
from rlx.lower.nests import scalars
from rlx.lower.nests.block import Block, at, read
from rlx.lower.nests.index import axes, of
from rlx.lower.nests.plan import Template
from rlx.lower.nests.spaces import power_of_two
from rlx.lower.nests.terms import Term

#: The most elements that one program sorts, and the fewest if there are enough short rows.
MAX_TILE, MIN_TILE = 1024, 512
#: From this many keys of 32 bits on, a merge takes tiles twice as long, which halves its searches.
MANY_KEYS = 1 << 22
#: A search tries this many places at once, so that it waits for memory less often.
PROBES = 32


class Pass(NamedTuple):
    """The rows and the columns of a tile."""

    height: int
    width: int


def _sort_rows(end: np.ndarray, *words: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.take_along_axis(x, np.lexsort(words[::-1]), -1) for x in words)


def _types(end: Type, *words: Type) -> tuple[Type, ...]:
    """Sort the rows of one matrix of signed integers, or of two, of which the first counts most.

    From column `end` on, they already hold their greatest elements, in order.
    """
    return words


sort_rows = Op("sort_rows", _types, _sort_rows, is_listed=False)


def lower_sort(block: Block, node: Node) -> list[Term]:
    shape = rows, length = node.inputs[1].shape
    end = block.scalar_index(node.inputs[0], 0, length)
    words = [*(given := [block.term(x) for x in node.inputs[1:]])]

    def add(name: str, form: Pass, **settings: Term) -> None:
        operands = {str(i): x for i, x in enumerate(words)} | settings | {"end": end}
        words[:] = (read(block.allocate(x.type), shape) for x in node.outputs)
        results: dict = {str(i): x for i, x in enumerate(words)}
        parts = {"words": shape}, operands, results, block.sources()
        block.steps.append(Template(name, form, *parts, is_generated=True))

    run = min(power_of_two(length), MAX_TILE)
    add("sort", Pass(min(max(MIN_TILE // run, 1), power_of_two(rows)), run))
    is_long = rows * length >= MANY_KEYS and words[0].dtype == INT32
    width = 2 * MAX_TILE if is_long else MAX_TILE
    while run < length:
        # Reading its numbers from memory lets one binary serve every pass.
        step = PROBES ** ((run.bit_length() - 1) // (PROBES.bit_length() - 1))
        (numbers,) = block.term(ir.constant([run, step], INT64)).buffers
        add(
            "merge",
            Pass(1, width),
            run=scalars.load(numbers, of(0)),
            step=scalars.load(numbers, of(1)),
        )
        run *= 2
    is_sorted = scalars.negative(axes(shape)[1] - end)
    guards = is_sorted, scalars.apply("invert", BOOL, is_sorted)
    pairs = (
        [at(x, shape, axes(shape), y) for x, y in zip(both, guards)] for both in zip(words, given)
    )
    return [scalars.where(is_sorted, *pair) for pair in pairs]
