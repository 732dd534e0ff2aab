"""The tiles that no edge crosses, which get a copy of the code with no masks.

Triton moves whole vectors only under a mask that it knows to end at a multiple of 16. One element
at a time, an array of two-byte numbers takes nearly three times as long. And a stencil on a ragged
grid is mostly masks and choices, which matter only at its borders.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rlx.kernels.tiles import Tiling
from rlx.lower.gpu.target import VECTOR_ALIGNMENT
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import edge, extreme, is_by_lengths, stops, usual_answer
from rlx.lower.nests.index import Index, Quotient, Remainder, Variable, of
from rlx.lower.nests.plan import Store
from rlx.lower.nests.scalars import FALSE, TRUE, Load, Negative
from rlx.lower.nests.terms import Term, walk

#: A second copy is worth compiling for at least this many points, and at most this many terms.
MIN_POINTS, MAX_TERMS = 1 << 20, 256
#: A nest with fewer edges than this is as quick with its masks.
MIN_EDGES = 6
#: Wider elements move as fast one at a time.
MAX_ITEMSIZE = 4


class Interior(NamedTuple):
    """Some tests have these `answers` while each variable is from its start up to its stop."""

    ranges: dict[Variable, tuple[Index, Index]]
    answers: dict[Term, Term]


def interior_of(tiling: Tiling, terms: Sequence[Term], stores: Sequence[Store]) -> Interior | None:
    """That of `terms` and `stores`, if they would be the quicker for having no masks."""
    column, parts = tiling.space.column, walk(terms)
    if tiling.space.size < MIN_POINTS or len(parts) > MAX_TERMS:
        return None
    tests = (x for x in parts if isinstance(x, Negative) and is_by_lengths(x))
    found = ((x, edge(x, column, frozenset())) for x in tests)
    ends = {x: y.at for x, y in found if y and y.is_sharp and y.beyond is FALSE}
    edges = [of(column.size), *ends.values()]
    if tiling.width == 1:  # A thread that walks the columns would test each of them.
        is_quicker = bool(ends)
    else:
        accesses: list[Load | Store] = [*costs.loads(*terms), *stores]
        is_quicker = any(x % VECTOR_ALIGNMENT is not of(0) for x in edges) and any(
            x.buffer.element.itemsize <= MAX_ITEMSIZE and _starts_vectors(x.offset, column)
            for x in accesses
        )
    whole = of(0), extreme("minimum", edges)
    return Interior({column: whole}, dict.fromkeys(ends, TRUE)) if is_quicker else None


def inside_borders(tiling: Tiling) -> Interior | None:
    """That of a ragged nest with many edges, as a stencil has."""
    space, stores = tiling.space, tiling.nest.stores
    ends = stops(stores)
    if space.size < MIN_POINTS or not {space.row, space.column} & ends.keys():
        return None
    answers: dict[Term, Term] = {}
    ranges = {}
    tests = [x for x in walk(tiling.nest.terms) if isinstance(x, Negative) and not costs.loads(x)]
    for variable in (x for x in (space.row, space.column) if x.size > 1):
        lows, highs = [of(0)], [end := ends.get(variable, of(variable.size))]
        for test in (x for x in tests if x.free == {variable}):
            found = edge(test, variable, frozenset())
            if found and found.is_sharp and (answer := usual_answer(found, variable, end)):
                answers[test] = answer
                (lows if answer is found.beyond else highs).append(found.at)
        ranges[variable] = extreme("maximum", lows), extreme("minimum", highs)
    return Interior(ranges, answers) if len(answers) >= MIN_EDGES else None


def tests_of_whole_tiles(stores: Sequence[Store], variable: Variable, length: int) -> list[Term]:
    """Masks of all `stores` that fail throughout a tile of `length` if they do at its start.

    They end a ragged inner axis, whose padding lies between rows that exist.
    """

    def only_rises(test: Term) -> bool:
        if not (isinstance(test, Negative) and test.free == {variable} and is_by_lengths(test)):
            return False
        match [(x, weight > 0) for x, weight in test.index.weights.items() if x.free]:
            case [(Remainder(dividend=inner, divisor=size), True)]:
                step = next((x.divisor for x in inner.weights if isinstance(x, Quotient)), 1)
                return inner is of(variable) // step and size * step % length == 0
        return False

    masks = [scalars.parts(x.mask, "bitwise_and") for x in stores]
    return [x for x in masks[0] if all(x in y for y in masks) and only_rises(x)] if masks else []


def _starts_vectors(offset: Index, column: Variable) -> bool:
    return column in offset.weights and (offset - of(column)) % VECTOR_ALIGNMENT is of(0)
