"""Finding the tests without which a step changes nothing, so that lanes can skip its work.

The passes turn a small `if` into arithmetic that every trip does, and so its derivative is too.
Where few trips take it, as with a cut-off radius, a whole vector of them can mostly go without.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlx.ir.types import BOOL
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.plan import Store, spelled_out
from rlx.lower.nests.scalars import TRUE, Apply, Literal, Load, parts
from rlx.lower.nests.terms import Term, walk

#: Tests that must all hold. They are in a list so that every process writes the same code.
Tests = list[Term]


class Idler(NamedTuple):
    """Stores that do nothing unless `test` holds, and the instructions that they then waste."""

    test: Term
    stores: list[Store]
    waste: float


def waste(test: Term, skipped: Sequence[Term], others: Sequence[Term] = ()) -> float:
    return costs.instructions(test, *skipped, *others) - costs.instructions(test, *others)


def needed_by(x: Term) -> Tests:
    """Tests without which `x` is zero or false."""
    found: dict[Term, Tests] = {}
    for term in walk([x], lambda term: not isinstance(term, Apply)):
        assert isinstance(term, Apply)
        found[term] = list(dict.fromkeys(_needs(term, [found.get(y, []) for y in term.operands])))
    return found.get(x, [])


def _needs(x: Apply, needs: Sequence[Tests]) -> Tests:
    match x.name, x.operands:
        case "where", (test, _, Literal(value=0)):
            return [*parts(test, "bitwise_and"), *needs[1]]
        case "where", (test, Literal(value=0), _):
            return [scalars.apply("invert", BOOL, test), *needs[2]]
        case "add" | "subtract", (Literal(value=0), _):
            return needs[1]
        case "where" | "add" | "subtract" | "bitwise_or", _:
            return _common(*needs[-2:])
        case "bitwise_and", _ if x.dtype == BOOL:
            return [*needs[0], *needs[1], *parts(x, "bitwise_and")]
        case "scale", _:
            return [*needs[0], *needs[1]]
        case "multiply", (_, Literal(value=factor)) if np.isfinite(factor):
            return needs[0]
        case ("negative" | "cast", _) | ("not_equal", (_, Literal(value=0))):
            return needs[0]
    return []


def _common(a: Tests, b: Tests) -> Tests:
    return [x for x in a if x in b]


def needed_for_change(store: Store) -> Tests:
    """Tests without which `store` leaves its place as it is."""

    def needs(x: Term) -> Tests | None:
        """None if `x` is what the place holds."""
        match x:
            case Load() if x.buffer is store.buffer and x.offset is store.offset:
                return None if x.mask in (TRUE, store.mask) else []
            case Apply(name="where", operands=(test, _, old)) if needs(old) is None:
                return parts(test, "bitwise_and")
            case Apply(name="add" | "subtract", operands=(old, change)) if _may_drop(change):
                earlier = needs(old)
                return needed_by(change) if earlier is None else _common(earlier, needed_by(change))
        return []

    return needs(spelled_out(store).value) or []


def _may_drop(zero: Term) -> bool:
    """Adding a float zero can change the sign of another, which only a derivative may ignore."""
    is_derivative = any(isinstance(x, Apply) and x.name == "scale" for x in walk([zero]))
    return is_derivative or zero.dtype.kind != "f"


def most_wasteful(stores: Sequence[Store]) -> Idler | None:
    """The best group of `stores` to skip, of those that may be made before the others."""
    needs = [needed_for_change(x) for x in stores]
    found = []
    for tests in dict.fromkeys(tuple(x) for x in needs if x):
        group = [x for x, own in zip(stores, needs) if {*tests} <= {*own}]
        others = [x for x in stores if x not in group]
        skipped, kept = ([y for x in part for y in x.terms] for part in (group, others))
        used = {x.buffer for x in others}.union(*(x.buffers for x in kept))
        if used.isdisjoint(x.buffer for x in group):
            test = scalars.all_of(tests)
            found.append(Idler(test, group, waste(test, skipped, kept)))
    return max(found, key=lambda x: x.waste, default=None)
