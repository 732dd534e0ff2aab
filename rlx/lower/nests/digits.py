"""Finding the axes again in a loop variable that counts through several."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlx.lower.nests.index import Index, Quotient, Remainder, Variable, of
from rlx.lower.nests.substitute import substitute
from rlx.lower.nests.terms import Term, walk


def first_cut(
    terms: Sequence[Term], variables: Sequence[Variable]
) -> tuple[Variable, list[Variable], Index] | None:
    """A variable that some index divides, two to take its place, and what it is in those."""
    for term in walk(terms, lambda x: x.free.isdisjoint(variables)):
        if isinstance(term, Quotient | Remainder):
            for old in variables:
                size = term.divisor // math.gcd(term.dividend.weights.get(old, 0), term.divisor)
                if 1 < size < old.size and old.size % size == 0:
                    new = [
                        Variable(f"{old.name}a", old.size // size),
                        Variable(f"{old.name}b", size),
                    ]
                    return old, new, of(new[0]) * size + of(new[1])
    return None


def digits(terms: list[Term], variable: Variable) -> tuple[list[Term], list[Variable]]:
    """`terms` over the axes that `variable` counts through, and those axes, the outermost first."""
    variables = [variable]
    while found := first_cut(terms, variables):
        old, new, index = found
        terms = substitute(terms, {old: index})
        variables[variables.index(old) : variables.index(old) + 1] = new
    return terms, variables
