"""Proving that an index is negative, from the limits of the loops around it and from masks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlx.ir.types import BOOL
from rlx.lower.nests import scalars
from rlx.lower.nests.index import Atom, Dynamic, Index, Quotient, linear, of
from rlx.lower.nests.plan import Choice, Count, Repeat, Step, with_terms
from rlx.lower.nests.scalars import Apply, Literal, Negative
from rlx.lower.nests.substitute import rewrite_terms
from rlx.lower.nests.terms import Buffer, Term

#: A proof uses at most this many facts, minima and maxima.
LONGEST_PROOF = 5
#: The search for one ends after this many indices, as each may have a dozen ways to go on.
MOST_TRIES = 400


class Facts(NamedTuple):
    #: For the counter of each loop around, as a load, the last value that it has.
    lasts: Mapping[Term, Index] = {}
    negative: tuple[Index, ...] = ()

    def inside(self, loop: Choice | Repeat | Count) -> Facts:
        match loop:
            case Count(variable=counter, stop=limit):
                counters: Sequence[Buffer] = [counter]
            case Repeat(counters=counters, limit=Term() as limit):
                pass
            case _:
                return self
        stop = scalars.as_index(limit)
        if not stop or not stop.buffers.isdisjoint(loop.writes):
            return self
        # The loop makes no trip where its limit has been raised to zero.
        match [*stop.weights.items()], stop.offset:
            case [(atom, 1)], 0 if (sides := sides_of(atom, "maximum")) and sides[1] is of(0):
                stop = sides[0]
            case [(Dynamic(value=value), 1)], 0 if usual := unless_zero(value):
                stop = usual
        lasts = {scalars.load(x, of(0)): stop - 1 for x in counters}
        return self._replace(lasts={**self.lasts, **lasts})

    def where(self, mask: Term) -> Facts:
        found = [*self.negative]
        for test in scalars.parts(mask, "bitwise_and"):
            match test:
                case Negative():
                    found.append(test.index)
                case Apply(name="invert", operands=(Negative() as opposite,)):
                    found.append(opposite.index * -1 - 1)
        return self._replace(negative=tuple(dict.fromkeys(found)))

    def prove(self, test: Term) -> bool:
        return test is scalars.TRUE or (
            isinstance(test, Negative) and self._is_negative(test.index)
        )

    def _is_negative(self, x: Index) -> bool:
        tries = itertools.count()

        @functools.cache
        def within(x: Index, steps: int) -> bool:
            if x.high < 0 or not steps or next(tries) >= MOST_TRIES:
                return x.high < 0
            return any(all(within(y, steps - 1) for y in ys) for ys in self._greater(x))

        return within(x, LONGEST_PROOF)

    def _greater(self, x: Index) -> Iterator[Sequence[Index]]:
        """Lists of simpler indices, of which the greatest is at least `x`, or a multiple of it."""
        for atom, weight in x.weights.items():
            rest = x - of(atom) * weight
            if weight > 0 and isinstance(atom, Dynamic) and atom.value in self.lasts:
                yield [rest + self.lasts[atom.value] * weight]
            if isinstance(atom, Quotient):
                multiple = atom.dividend - (atom.divisor - 1) * (weight < 0)
                common = math.gcd(weight, atom.divisor)
                yield [rest * (atom.divisor // common) + multiple * (weight // common)]
            for fact in self.negative:
                if (own := fact.weights.get(atom, 0)) * weight > 0 and not weight % own:
                    yield [x - (fact + 1) * (weight // own)]
            if weight > 0 and (divided := sides_of(atom, "remainder")) and divided[1].low > 0:
                yield [rest + (divided[1] - 1) * weight]
            either, both = ("minimum", "maximum")[:: 1 if weight > 0 else -1]
            yield from ([rest + side * weight] for side in sides_of(atom, either))
            if sides := sides_of(atom, both):
                yield [rest + side * weight for side in sides]


def unless_zero(limit: Term) -> Index | None:
    """What the limit of a loop is, if it is that or else zero, as it is after an error."""
    match limit:
        case Apply(name="where", operands=(_, usual, Literal(value=0))):
            return scalars.as_index(usual)
    return None


def sides_of(atom: Atom, name: str) -> list[Index]:
    """The operands of `atom`, if it is the op `name` of indices."""
    value = atom.value if isinstance(atom, Dynamic) else None
    if not isinstance(value, Apply) or value.name != name:
        return []
    sides = [*filter(None, map(scalars.as_index, value.operands))]
    return sides if len(sides) == len(value.operands) else []


def _moving(test: Term) -> set[Term]:
    tests = (x for x in (test, *test.operands) if isinstance(x, Negative))
    return {atom for x in tests for atom in x.index.weights if atom.free}


def without_idle_clamps(steps: Sequence[Step], facts: Facts) -> tuple[Step, ...]:
    """`steps` without the clamps that the limits of the loops around them make needless."""
    counters = frozenset().union(*(x.buffers for x in facts.lasts))

    def unclamped(atom: Atom) -> Atom | Index:
        match sides_of(atom, "maximum"):
            case [index, least] if facts.prove(scalars.negative(least - index - 1)):
                return index
        match sides_of(atom, "minimum"):
            case [index, most] if facts.prove(scalars.negative(index - most - 1)):
                return index
        return atom

    def plain(x: Term) -> Term:
        if not isinstance(x, Index):
            return x
        return linear([*((unclamped(y), w) for y, w in x.weights.items()), (x.offset, 1)])

    def inside(step: Step) -> Step:
        if isinstance(step, Choice | Repeat | Count):
            inner = facts.inside(step)
            return replace(step, blocks=tuple(without_idle_clamps(x, inner) for x in step.blocks))
        return with_terms(
            step, lambda x: rewrite_terms(x, lambda y: counters.isdisjoint(y.buffers), plain)
        )

    return tuple(map(inside, steps))


def with_plain_masks(terms: Sequence[Term]) -> list[Term]:
    """`terms` without the tests in a conjunction that its other tests imply."""

    def plain(x: Term) -> Term:
        if not (isinstance(x, Apply) and x.name == "bitwise_and" and x.dtype == BOOL):
            return x
        kept = [*dict.fromkeys(scalars.parts(x, "bitwise_and"))]
        for test in [*kept]:
            others = [y for y in kept if y is not test]
            # Tests along other axes cannot show where the work ends along this one.
            alike = (y for y in others if _moving(y) <= _moving(test))
            kept = others if Facts().where(scalars.all_of(alike)).prove(test) else kept
        return scalars.all_of(kept)

    return rewrite_terms(terms, lambda x: not (x.free and x.buffers), plain)
