"""How far the loops of a nest must run.

A ragged array is padded to a fixed size, and masked from its length on. Here those masks become
run-time bounds, so that every backend's work follows the length.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlx.ir import OPS
from rlx.ir.types import INT64
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.facts import Facts
from rlx.lower.nests.index import Index, Quotient, Variable, linear, of
from rlx.lower.nests.plan import Nest, Step, Store, own_terms
from rlx.lower.nests.scalars import FALSE, TRUE, Apply, Dot, Literal, Negative, Reduce, Scan
from rlx.lower.nests.substitute import replace_terms
from rlx.lower.nests.terms import Term, walk

#: For some variables of a nest, a value from which on its points have no effect.
Stops = dict[Variable, Index]

#: An edge within this share of a loop from its run-time end is that of a border.
THIN_BORDER = 1 / 8
#: The operations that are worked out on constants, to see what a term is past a length.
_FOLDED = set("bitcast cast multiply scale fma add maximum minimum equal not_equal invert".split())


class Edge(NamedTuple):
    """Along a variable, a test has the answer `beyond` from `at` on."""

    at: Index
    beyond: Term
    #: Whether it has the other answer everywhere before that.
    is_sharp: bool


def is_by_lengths(mask: Term) -> bool:
    """Whether `mask` tests positions against numbers that only a run knows, and nothing else."""
    tests = scalars.parts(mask, "bitwise_and")
    are_plain = all(isinstance(x, Negative) and x.free and not costs.loads(x) for x in tests)
    return are_plain and bool(mask.buffers)


def wanted_by(step: Step) -> Term:
    """The lengths past which nothing that a nest computes has any effect."""
    masks = {x.mask for x in step.stores} if isinstance(step, Nest) else set()
    if len(masks) != 1 or not is_by_lengths(mask := masks.pop()):
        return TRUE
    across = (x for x in walk(own_terms(step)) if isinstance(x, Reduce | Scan | Dot))
    return TRUE if any(isinstance(x, Dot) or x.variable in mask.free for x in across) else mask


def is_given(x: Term) -> bool:
    """Whether `x` follows from the caller's numbers alone, as the length of an argument does."""
    return all(buffer.space == "input" and buffer.length == 1 for buffer in x.buffers)


def edge(test: Term, variable: Variable, outer: frozenset[Variable]) -> Edge | None:
    """The edge of `test`, in terms of the `outer` variables and for any value of the others."""
    if not isinstance(test, Negative):
        return None
    index = _without_division(test.index, variable)
    if not (weight := index.weights.get(variable)):
        return None
    rest = index - of(variable) * weight
    inner = linear(item for item in rest.weights.items() if not item[0].free <= outer)
    if weight > 0:
        at, beyond = ((inner - rest) - inner.low + weight - 1) // weight, FALSE
    else:
        at, beyond = (rest - inner + inner.high) // -weight + 1, TRUE
    return Edge(at, beyond, not inner.weights)


def other_answer(answer: Term) -> Term:
    return FALSE if answer is TRUE else TRUE


def usual_answer(found: Edge, variable: Variable, stop: Index) -> Term | None:
    """What a test gives for most values of `variable` before `stop`, if that can be told."""
    if not found.at.weights:
        return found.beyond if 2 * found.at.offset < variable.size else other_answer(found.beyond)
    return other_answer(found.beyond) if _is_thin(stop - found.at, variable) else None


def is_midway(found: Edge, variable: Variable, stop: Index) -> bool:
    """Whether more than a border may lie on each side of an edge, in a loop up to `stop`."""
    return not (_is_thin(found.at, variable) or _is_thin(stop - found.at, variable))


def _is_thin(length: Index, variable: Variable) -> bool:
    return Facts().prove(scalars.negative(length - int(THIN_BORDER * variable.size) - 1))


def _without_division(index: Index, variable: Variable) -> Index:
    """An index of the same sign, as `x // d < n` just if `x < n * d`."""
    moving = [x for x in index.weights if variable in x.free]
    if len(moving) == 1 and isinstance(x := moving[0], Quotient) and index.weights[x] == 1:
        return x.dividend + (index - of(x)) * x.divisor
    return index


def extreme(name: str, indices: Iterable[Index]) -> Index:
    """The "minimum" or the "maximum" of some indices."""

    def pick(a: Index, b: Index) -> Index:
        for lesser, greater in (a, b), (b, a):
            if Facts().prove(scalars.negative(lesser - greater - 1)):
                return lesser if name == "minimum" else greater
        choose = min if name == "minimum" else max
        chosen = scalars.apply(name, INT64, scalars.position(a), scalars.position(b))
        return scalars.bounded(chosen, choose(a.low, b.low), choose(a.high, b.high))

    return functools.reduce(pick, indices)


def within_range(index: Index, variable: Variable) -> Index:
    """`index` as a bound for a loop over `variable`."""
    return extreme("minimum", [extreme("maximum", [index, of(0)]), of(variable.size)])


def cutoffs(
    x: Term, variable: Variable, neutral: Term, outer: frozenset[Variable] = frozenset()
) -> list[dict[Term, Edge]]:
    """Sets of tests, each of which makes `x` `neutral` beyond all of its edges."""
    tests = walk([x], lambda term: variable not in term.free)
    found = {test: at for test in tests if (at := edge(test, variable, outer))}

    def suffice(edges: dict[Term, Edge]) -> bool:
        (value,) = replace_terms([x], {test: each.beyond for test, each in edges.items()})
        return isinstance(neutral, Literal) and _constant(value) == neutral.value

    # Tests that the fixed sizes decide for the whole of the loop say nothing about its end.
    found = {test: each for test, each in found.items() if each.at.low < variable.size}
    alone = list(filter(suffice, ({test: each} for test, each in found.items())))
    return alone or ([found] if len(found) > 1 and suffice(found) else [])


def end_of(found: Sequence[Mapping[Term, Edge]], variable: Variable) -> Index | None:
    """The first value of `variable` that lies beyond one of some `cutoffs`."""
    ends = [extreme("maximum", (x.at for x in edges.values())) for edges in found]
    return within_range(extreme("minimum", ends), variable) if ends else None


def extent(
    x: Term, variable: Variable, neutral: Term, outer: frozenset[Variable] = frozenset()
) -> Index | None:
    """A value of `variable` from which on `x` is `neutral`, in terms of the `outer` variables."""
    return end_of(cutoffs(x, variable, neutral, outer), variable)


def _constant(x: Term) -> object:
    """The number that `x` is, or None. Zero times an unknown is not zero: that may be infinite."""
    if isinstance(x, Literal):
        return x.value
    if isinstance(x, Apply) and x.name == "where":
        first, second = map(_constant, x.operands[1:])
        return first if repr(first) == repr(second) else None  # It tells -0.0 from 0.0.
    if not isinstance(x, Apply) or x.name not in _FOLDED:
        return None
    values = [_constant(operand) for operand in x.operands]
    if x.name == "scale" and 0 in values:  # Only in a derivative's product does zero always win.
        return x.dtype.type(0)
    if any(value is None for value in values):
        return None
    if x.name == "fma":
        return values[2] if values[0] == values[1] == 0 else None
    if x.name == "bitcast":
        return np.asarray(values[0], x.operands[0].dtype).view(x.dtype)[()]
    return x.dtype.type(values[0] if x.name == "cast" else OPS[x.name].reference(*values))


def extent_of_total(total: Reduce, outer: frozenset[Variable] = frozenset()) -> Index | None:
    return extent(total.body, total.variable, scalars.identity(total.combine, total.dtype), outer)


def extent_of_product(dot: Dot, outer: frozenset[Variable] = frozenset()) -> Index | None:
    zero = scalars.literal(0, dot.left.dtype)
    return farthest([extent(x, depth, zero, outer) for x, depth in zip(dot.operands, dot.depths)])


def farthest(ends: Sequence[Index | None]) -> Index | None:
    """The greatest of some extents, if there are any and all are known."""
    known = [end for end in ends if end]
    return extreme("maximum", known) if ends and len(known) == len(ends) else None


def likely_size(variable: Variable, ends: Stops) -> int:
    """Of a ragged axis, it is a little over half that is likely to be full."""
    return max(variable.size * 5 // 8, 1) if variable in ends else variable.size


def has_lengths(stores: Sequence[Store]) -> bool:
    """Whether `stores` compare any position with a number that only a run knows."""
    terms = walk(term for store in stores for term in store.terms)
    return any(isinstance(x, Negative) and x.buffers and x.free for x in terms)


def stops(stores: Sequence[Store]) -> Stops:
    """The bounds that only a run can know, for the variables of a nest with these `stores`."""
    if not has_lengths(stores):
        return {}
    terms = walk(term for store in stores for term in store.terms)
    ends: dict[Variable, list[Index | None]] = defaultdict(list)
    for store in stores:
        for variable in store.lanes:
            ends[variable].append(extent(store.mask, variable, FALSE))
    for x in terms:
        if isinstance(x, Reduce):
            ends[x.variable].append(extent_of_total(x))
        elif isinstance(x, Dot):
            for depth in x.depths:
                ends[depth].append(extent_of_product(x))
    return {x: end for x, found in ends.items() if (end := farthest(found)) and end.buffers}
