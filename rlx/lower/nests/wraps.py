"""Periodic indices over a run-time length, without the division that no compiler could spare."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rlx.ir.types import BOOL
from rlx.lower.nests import scalars
from rlx.lower.nests.bounds import wanted_by
from rlx.lower.nests.facts import Facts, sides_of
from rlx.lower.nests.index import Dynamic, Index, of
from rlx.lower.nests.plan import Choice, Count, Repeat, Step, with_terms
from rlx.lower.nests.scalars import Load, apply, position
from rlx.lower.nests.substitute import rewrite_terms
from rlx.lower.nests.terms import Term, walk


def with_wraps(steps: Sequence[Step], facts: Facts) -> tuple[Step, ...]:
    """`steps`, in which a remainder such as `(i + 1) % n` adds or subtracts `n` at most once."""

    def inside(step: Step) -> Step:
        if isinstance(step, Choice | Repeat | Count):
            return replace(
                step, blocks=tuple(with_wraps(x, facts.inside(step)) for x in step.blocks)
            )
        return with_terms(step, lambda terms: _wrapped(terms, facts, wanted_by(step)))

    return tuple(map(inside, steps))


def _wrapped(terms: Sequence[Term], facts: Facts, wanted: Term) -> list[Term]:
    lengths = [x for x in scalars.parts(wanted, "bitwise_and") if len(x.free) == 1]
    known, made = facts.where(scalars.all_of(lengths)), set[Term]()

    def wrapped(x: Term) -> Term:
        if isinstance(x, Load) and not made.isdisjoint(walk([x.offset])):
            # In the padding, the place may now lie outside the array.
            tests = (test for test in lengths if test.free <= x.offset.free)
            return scalars.load(x.buffer, x.offset, scalars.all_of([x.mask, *tests]))
        if not isinstance(x, Index):
            return x
        for atom, weight in x.weights.items():
            if isinstance(atom, Dynamic) and (new := _by_one_step(atom, known)):
                made.update(new.weights)
                x += (new - of(atom)) * weight
        return x

    return rewrite_terms(terms, lambda x: not x.buffers, wrapped)


def _by_one_step(rest: Dynamic, facts: Facts) -> Index | None:
    def is_negative(x: Index) -> bool:
        return facts.prove(scalars.negative(x))

    match sides_of(rest, "remainder"):
        case [a, n] if is_negative(a - n * 2) and is_negative((a + n) * -1 - 1):
            value = position(a)
            if not is_negative(a - n):
                value = scalars.where(scalars.negative(a - n), value, position(a - n))
            if not is_negative(a * -1 - 1):
                is_inside = apply("invert", BOOL, scalars.negative(a))
                value = scalars.where(is_inside, value, position(a + n))
            return scalars.bounded(value, rest.low, rest.high)
    return None
