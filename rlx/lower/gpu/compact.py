"""A reduction over all of a ragged matrix, which steps over the padding of its rows.

Its programs share one long row, so no loop of theirs could stop at the end of a matrix's row.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rlx.ir.types import INT64
from rlx.lower.gpu.target import WARP
from rlx.lower.nests import scalars
from rlx.lower.nests.bounds import extent, extreme, farthest, has_lengths
from rlx.lower.nests.digits import digits
from rlx.lower.nests.index import Dynamic, Index, Variable, of
from rlx.lower.nests.plan import Nest, Step, map_terms, move
from rlx.lower.nests.scalars import FALSE, SMALL_INTEGER, Reduce, Scan
from rlx.lower.nests.spaces import Rows
from rlx.lower.nests.substitute import replace_terms, substitute
from rlx.lower.nests.terms import Term, walk

#: The type whose division is the quickest.
UNSIGNED = np.dtype(np.uint32)


def without_gaps(step: Step) -> Step:
    """`step`, counting only the elements that exist, in rows rounded up to whole warps."""
    if not (isinstance(step, Nest) and isinstance(space := step.space, Rows)):
        return step
    if space.rows > 1 or not space.shared or space.size > SMALL_INTEGER:
        return step
    column = space.column
    totals = [x for x in walk(step.terms) if isinstance(x, Reduce | Scan) and x.variable is column]
    if not has_lengths(step.stores) or not all(isinstance(x, Reduce) for x in totals):
        return step
    idle = {x.body: scalars.identity(x.combine, x.dtype) for x in totals}
    effects = [*idle.items(), *((x.mask, FALSE) for x in step.stores if column in x.lanes)]
    if not (found := _counting(column, effects)):
        return step
    place, exists = found

    def counted(total: Reduce | Scan) -> Term:
        (body,) = substitute([total.body], {column: place}, exists)
        return Reduce(
            total.combine, scalars.where(exists, body, idle[total.body]), column, space.part
        )

    new: dict[Term, Term] = {x: counted(x) for x in totals}
    stores = (
        move([x], {column: place}, exists)[0] if column in x.lanes else x for x in step.stores
    )
    return replace(step, stores=tuple(map_terms([*stores], lambda x: replace_terms(x, new))))


def _counting(column: Variable, effects: list[tuple[Term, Term]]) -> tuple[Index, Term] | None:
    """The old column that each new one stands for, and whether there is one.

    The `effects` are terms, each with the value that it has where it does nothing.
    """
    terms, axes = digits([x for x, _ in effects], column)
    if len(axes) < 2 or (room := column.size // axes[0].size) % WARP:
        return None
    rows, width = (
        farthest([extent(x, axis, idle) for x, (_, idle) in zip(terms, effects)])
        for axis in axes[:2]
    )
    if not (width and width.buffers):
        return None
    pitch = extreme("maximum", [(width * (room // axes[1].size) + WARP - 1) // WARP, of(1)]) * WARP
    narrow = (scalars.cast(scalars.position(x), UNSIGNED) for x in (of(column), pitch))
    quotient = scalars.cast(scalars.apply("floor_divide", UNSIGNED, *narrow), INT64)
    row = scalars.bounded(quotient, 0, axes[0].high)
    rest = of(column) - scalars.times(row, pitch)
    within = of(Dynamic(scalars.position(rest), 0, room - 1))
    return row * room + within, scalars.negative(
        of(column) - scalars.times(rows or of(axes[0].size), pitch)
    )
