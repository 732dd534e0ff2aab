"""Whether one trip of a loop may write an element that another reads or writes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rlx.errors import Source
from rlx.lower.nests.facts import Facts, sides_of
from rlx.lower.nests.index import Index, linear, of
from rlx.lower.nests.plan import Check, Choice, Count, Nest, Repeat, Step, flatten, own_terms
from rlx.lower.nests.scalars import Apply, Load, Negative, as_index, negative, parts
from rlx.lower.nests.terms import Buffer, Term, walk
from rlx.lower.parallel.forms import Forms

#: A weight, and the least and the greatest number that it multiplies.
Part = tuple[int, int, int]


class Access(NamedTuple):
    offset: Index
    mask: Term
    writes: bool
    source: Source | None


def accesses(loop: Count, buffer: Buffer) -> list[Access]:
    steps = (x for x in flatten(loop.blocks[0]) if buffer in x.reads | x.writes)
    return [x for step in steps for x in _own_accesses(step, buffer)]


def _own_accesses(step: Step, buffer: Buffer) -> list[Access]:
    found, uses = [], [(own_terms(step), step.source if isinstance(step, Check) else None)]
    if isinstance(step, Nest):
        uses = [(list(x.terms), x.source) for x in step.stores]
        found = [
            Access(x.offset, x.mask, True, x.source) for x in step.stores if x.buffer is buffer
        ]
    for terms, source in uses:
        loads = (x for x in walk(terms, lambda x: buffer not in x.buffers) if isinstance(x, Load))
        found += [Access(x.offset, x.mask, False, source) for x in loads if x.buffer is buffer]
    return found


def collision(loop: Count, buffer: Buffer) -> tuple[Access, Access] | None:
    """A write, and an access that may meet it on another trip. Reads are named before writes."""
    forms = Forms(loop)
    distinct = {x[:3]: x for x in reversed(accesses(loop, buffer))}
    if _each_has_a_row(loop, buffer, forms):
        return None
    places = {x: _place(x, forms) for x in sorted(distinct.values(), key=lambda x: x.writes)}
    for other, write in itertools.product(places, (x for x in places if x.writes)):
        a, b = places[write], places[other]
        if _may_meet(a, b, forms) and not (_is_before(a, b, loop) or _is_before(b, a, loop)):
            return write, other
    return None


def _each_has_a_row(loop: Count, buffer: Buffer, forms: Forms) -> bool:
    """Whether all accesses are at `i * m + j`, for the trip `i` and a `j` below a run-time `m`."""
    rows: set[Term] = set()

    def is_in_row(access: Access, facts: Facts) -> bool:
        for row in (x for x, weight in access.offset.weights.items() if weight == 1):
            for i, m in itertools.permutations(sides_of(row, "multiply"), 2):
                if forms.slope(forms.of(i)) and all(map(forms.is_steady, m.weights)):
                    rows.add(row)
                    j, known = access.offset - of(row), facts.where(access.mask)
                    return known.prove(negative(j - m)) and known.prove(negative(j * -1 - 1))
        return False

    def holds(step: Step, facts: Facts) -> bool:
        if buffer not in step.reads | step.writes:
            return True
        if isinstance(step, Choice | Repeat | Count) and not all(
            holds(x, facts.inside(step)) for block in step.blocks for x in block
        ):
            return False
        return all(is_in_row(x, facts) for x in _own_accesses(step, buffer))

    return all(holds(x, Facts().inside(loop)) for x in loop.blocks[0]) and len(rows) == 1


class _Place(NamedTuple):
    """An offset: a multiple of the trip, what is the same on all trips, and the rest."""

    slope: int
    steady: Index
    moving: list[Part]


def _place(access: Access, forms: Forms) -> _Place:
    form, moving = forms.of(access.offset), []
    for sum_, (low, high) in _masked_ranges(access.mask, forms).items():
        # A ragged row overhangs into the next one, but its mask keeps it from touching that.
        atom, weight = next(iter(sum_.weights.items()))
        times = form.weights.get(atom, 0) // weight
        if times and all(form.weights.get(x) == times * w for x, w in sum_.weights.items()):
            form -= sum_ * times
            moving.append((times, low, high))
    steady = [item for item in form.weights.items() if forms.is_steady(item[0])]
    others = (item for item in form.weights.items() if item not in steady)
    moving += [(w, x.low, x.high) for x, w in others if x is not forms.trip]
    return _Place(form.weights.get(forms.trip, 0), linear([*steady, (form.offset, 1)]), moving)


def _masked_ranges(mask: Term, forms: Forms) -> dict[Index, tuple[int, int]]:
    """The ranges to which `mask` confines sums that vary within a trip."""
    ranges: dict[Index, tuple[int, int]] = {}
    for part in parts(mask, "bitwise_and"):
        is_inverted = isinstance(part, Apply) and part.name == "invert"
        test = part.operands[0] if is_inverted else part
        if isinstance(test, Negative) and test.free:
            form = forms.of(test.index)
            sum_ = form - form.offset
            low, high = ranges.get(sum_, (sum_.low, sum_.high))
            if forms.trip not in sum_.weights:
                ranges[sum_] = (
                    (max(low, -form.offset), high)
                    if is_inverted
                    else (low, min(high, -form.offset - 1))
                )
    return ranges


def _may_meet(a: _Place, b: _Place, forms: Forms) -> bool:
    gap, last = a.steady - b.steady, forms.trip.high
    rest = [*a.moving, *((-w, low, high) for w, low, high in b.moving)]
    rest += [(w, x.low, x.high) for x, w in gap.weights.items()]
    if a.slope != b.slope:
        return _may_cancel([*rest, (a.slope, 0, last), (-b.slope, 0, last)], gap.offset)
    return any(_may_cancel([*rest, (sign * a.slope, 1, last)], gap.offset) for sign in (1, -1))


def _is_before(a: _Place, b: _Place, loop: Count) -> bool:
    """Whether all of `a` lies before all of `b`, as one half of a run-time length does."""
    if not ((stop := as_index(loop.stop)) and stop.buffers.isdisjoint(loop.writes)):
        return False
    spread = max(a.slope, 0) - min(b.slope, 0)
    gap = a.steady - b.steady + (stop - 1) * spread
    return gap.high + _range(a.moving, 0)[1] - _range(b.moving, 0)[0] < 0


def _may_cancel(sum_: Sequence[Part], constant: int) -> bool:
    """Whether the parts may add up to minus `constant`. False is a proof, and True is not."""
    ordered = sorted((x for x in sum_ if x[0]), key=lambda x: -abs(x[0]))
    low, high = _range(ordered, constant)
    if not low <= 0 <= high:
        return False
    for cut in range(1, len(ordered) + 1):
        # The coarse parts move in multiples of a period, which the fine ones must make up.
        coarse, fine = ordered[:cut], ordered[cut:]
        period = math.gcd(*(x[0] for x in coarse))
        low, high = _range(fine, constant)
        first, last = -(-low // period) * period, high // period * period
        if first > last:
            return False
        if first == last and fine:
            return _may_cancel(coarse, first) and _may_cancel(fine, constant - first)
    return True


def _range(sum_: Sequence[Part], constant: int) -> tuple[int, int]:
    ends = [sorted((w * low, w * high)) for w, low, high in sum_]
    return constant + sum(x[0] for x in ends), constant + sum(x[1] for x in ends)
