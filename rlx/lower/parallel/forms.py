"""Integers in a loop's body as sums: a multiple of the trip, and whatever else they are made of."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from rlx.ir.types import INT64, limits
from rlx.lower.nests import scalars
from rlx.lower.nests.index import Atom, Dynamic, Index, linear, of
from rlx.lower.nests.plan import Count, Step, flatten, own_terms
from rlx.lower.nests.scalars import Apply, Literal, Position
from rlx.lower.nests.terms import Term

#: Larger weights could overflow, which sums know nothing of.
MAX_WEIGHT = 1 << 40
#: No loop lives to make this many trips.
MAX_COUNTED_TRIPS = 1 << 60


def stop_of(loop: Count) -> Index:
    stop = scalars.as_index(loop.stop)
    return stop if stop and stop.low >= 0 else scalars.clamp(loop.stop, 0, most_trips(loop))


def most_trips(loop: Count) -> int:
    stop = scalars.as_index(loop.stop)
    return min(max(stop.high, 0), MAX_COUNTED_TRIPS) if stop else MAX_COUNTED_TRIPS


class Forms:
    def __init__(self, loop: Count, last_trip: int | None = None) -> None:
        stop = scalars.as_index(loop.stop)
        if last_trip is None:
            last_trip = stop.high - 1 if stop else limits(INT64)[1]
        self.counter, self.changing = scalars.load(loop.variable, of(0)), loop.writes
        #: The atom that stands for the trip in every form.
        self.trip = Dynamic(self.counter, 0, max(last_trip, 1))
        self.of = functools.cache(self._of)

    def _of(self, x: Term) -> Index:
        """The form of an int64 or an index. What is not a sum is an atom of it."""
        if x is self.counter:
            return of(self.trip)
        if isinstance(x, Index):
            return linear([*((self.of(atom), w) for atom, w in x.weights.items()), (x.offset, 1)])
        if isinstance(x, Dynamic):
            # Its range is worth more than its parts, unless those show how it follows the trip.
            return self.of(x.value) if self.slope(self.of(x.value)) else of(x)
        if isinstance(x, Atom | Position | Literal):
            return of(x) if isinstance(x, Atom) else self.of(scalars.as_index(x))
        found = self._sum(x) if isinstance(x, Apply) else None
        if found and all(abs(w) < MAX_WEIGHT for w in (found.offset, *found.weights.values())):
            return found
        return of(Dynamic(x, *limits(INT64)))

    def _sum(self, x: Apply) -> Index | None:
        if x.name not in ("add", "subtract", "negative", "multiply"):
            return None
        a, b = [of(0), *map(self.of, x.operands)][-2:]
        if x.name != "multiply":
            return a + b if x.name == "add" else a - b
        return None if a.weights and b.weights else a * b.offset if a.weights else b * a.offset

    def is_steady(self, atom: Term) -> bool:
        """Whether it has one value for the whole of the loop."""
        return not atom.free and atom.buffers.isdisjoint(self.changing)

    def slope(self, form: Index) -> int:
        """How far `form` moves with each trip, if nothing else moves it. Otherwise zero."""
        is_straight = all(x is self.trip or self.is_steady(x) for x in form.weights)
        return form.weights.get(self.trip, 0) if is_straight else 0


def all_terms(steps: Sequence[Step]) -> Iterator[Term]:
    return (term for step in flatten(steps) for term in own_terms(step))
