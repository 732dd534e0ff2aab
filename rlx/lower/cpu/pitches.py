"""Closing up the rows of a temporary array whose width only a run knows.

A processor fetches ahead past the end of a short row. If padding lies there, up to half of what
comes from its outer caches is wasted.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlx.lower.nests import scalars
from rlx.lower.nests.bounds import extreme, is_given
from rlx.lower.nests.facts import Facts
from rlx.lower.nests.index import Index, Quotient, of
from rlx.lower.nests.plan import (
    Count,
    Nest,
    Step,
    Store,
    each_step,
    flatten,
    own_buffers,
    with_terms,
)
from rlx.lower.nests.positions import position_in
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.shortening import stored_ends
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term

#: Padding costs little after rows of more bytes than this, or in an array of fewer than this.
MAX_ROW_BYTES, MIN_BYTES = 16 << 10, 64 << 10
#: Rows still start at whole lines of a cache, if they did.
LINE_BYTES = 64

#: For each axis of an array, how many elements it has room for.
Pitches = list[Index]


def with_rows_closed_up(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    accesses: defaultdict[Buffer, list[Load | Store]] = defaultdict(list)
    whole: set[Buffer] = set()
    for step in flatten(steps):
        if isinstance(step, Nest):
            own: list[Load | Store] = [*step.stores, *(y for x in step.stores for y in x.loads)]
            for x in own:
                accesses[x.buffer].append(x)
        else:
            whole.update(own_buffers(step))
        if isinstance(step, Count):
            whole.update(*(x.buffers for x in step.totals or ()))
    changing = frozenset().union(*(x.writes for x in steps))
    found = {x: _pitches(x, y, changing) for x, y in accesses.items() if x not in whole}
    pitches = {x: y for x, y in found.items() if y}

    def load(x: Load) -> Term:
        # Past the end of a row lies the next, which another thread may be writing.
        pairs = zip(position_in(x.buffer, x.offset, x.mask), pitches[x.buffer])
        tests = (scalars.negative(index - pitch) for index, pitch in pairs if pitch.weights)
        unproven = itertools.filterfalse(Facts().where(x.mask).prove, tests)
        mask = scalars.all_of([x.mask, *unproven])
        return scalars.load(x.buffer, _moved(x, pitches[x.buffer]), mask)

    def closed_up(step: Step) -> list[Step]:
        if isinstance(step, Nest):
            stores = (
                replace(x, offset=_moved(x, pitches[x.buffer])) if x.buffer in pitches else x
                for x in step.stores
            )
            step = replace(step, stores=tuple(stores))
        return [with_terms(step, lambda terms: replace_loads(terms, pitches, load))]

    return each_step(steps, closed_up) if pitches else steps


def _pitches(
    buffer: Buffer, accesses: Sequence[Load | Store], changing: frozenset[Buffer]
) -> Pitches | None:
    shape, itemsize = buffer.type.shape, buffer.type.dtype.itemsize
    is_plain = buffer.space == "arena" and buffer.length == buffer.type.size
    if not is_plain or len(shape) < 2 or buffer.type.nbytes < MIN_BYTES:
        return None
    stores = [x for x in accesses if isinstance(x, Store) and x.offset is not of(0)]
    if not stores or not all(x.mask.buffers for x in stores):
        return None
    pitches = [*map(of, shape)]
    for axis, ends in [*enumerate(zip(*map(stored_ends, stores)))][1:]:
        known = [x for x in ends if x and is_given(x) and x.buffers.isdisjoint(changing)]
        inner = math.prod(shape[axis + 1 :]) * itemsize
        if len(known) == len(ends) and shape[axis] * inner <= MAX_ROW_BYTES:
            unit = LINE_BYTES // math.gcd(LINE_BYTES, inner)
            end = extreme("maximum", [*known, of(1)])
            pitches[axis] = extreme("minimum", [(end + unit - 1) // unit * unit, pitches[axis]])
    is_ragged = any(x.weights for x in pitches)
    return pitches if is_ragged and all(map(_has_plain_position, accesses)) else None


def _has_plain_position(x: Load | Store) -> bool:
    """Whether it takes no division to find which element `x` is of."""
    atoms = (y for index in position_in(x.buffer, x.offset, x.mask) for y in index.weights)
    return not any(isinstance(y, Quotient) and y.free and y not in x.offset.weights for y in atoms)


def _moved(x: Load | Store, pitches: Pitches) -> Index:
    first, *rest = position_in(x.buffer, x.offset, x.mask)
    steps = zip(pitches[1:], rest)
    return functools.reduce(lambda far, step: scalars.times(far, step[0]) + step[1], steps, first)
