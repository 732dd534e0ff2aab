"""Choosing the loop variables of a nest, and their order, so that it walks through memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from rlx.lower.nests import costs
from rlx.lower.nests.bounds import likely_size, stops
from rlx.lower.nests.digits import first_cut
from rlx.lower.nests.index import Index, Variable, of, stride
from rlx.lower.nests.plan import Store, move
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.terms import Term, walk

#: Elements this far apart are still loaded as whole vectors, from which they are picked.
MAX_SHUFFLED_STRIDE = 4
#: What an element costs that must be loaded alone, in elements of a vector.
GATHER_COST = 6
#: A loop this long spends as much on starting as on its work.
SHORT_LOOP = 6

#: Some stores, and the variables that they run over, the outermost first.
Swept = tuple[list[Store], list[Variable]]


def terms_of(stores: Sequence[Store]) -> list[Term]:
    return [term for store in stores for term in store.terms]


def without_divisions(
    stores: Sequence[Store], variables: Sequence[Variable], kept: Collection[Variable] = ()
) -> Swept:
    """Cut in two each variable that an index divides, as one that counts several axes is."""
    stores, variables = list(stores), [x for x in variables if x.size > 1]
    while found := first_cut(terms_of(stores), [x for x in variables if x not in kept]):
        old, new, index = found
        stores = move(stores, {old: index})
        variables[variables.index(old) : variables.index(old) + 1] = new
    return stores, variables


def accesses(stores: Sequence[Store]) -> list[Load]:
    """The loads, and twice over the stores as if they were loads, since those cost more."""
    stored = [Load(x.buffer, x.offset, TRUE) for x in stores]
    return costs.loads(*terms_of(stores)) + 2 * stored


def may_collide(store: Store, variable: Variable) -> bool:
    """Whether two lanes along `variable` may combine into one place."""
    others = (x for x in store.offset.weights if x is not variable)
    is_distinct = variable in store.offset.weights and not any(variable in x.free for x in others)
    return store.repeats and not is_distinct


def in_memory_order(stores: Sequence[Store], variables: Sequence[Variable]) -> list[Variable]:
    """Last the variable that gives the cheapest vectors, and before it ever longer strides."""
    offsets = [x.offset for x in accesses(stores)]

    def cost(variable: Variable) -> float:
        steps = (abs(stride(x, variable)) for x in offsets)
        each = sum(min(x, GATHER_COST) if x <= MAX_SHUFFLED_STRIDE else GATHER_COST for x in steps)
        return (len(offsets) + each) * (1 + SHORT_LOOP / likely_size(variable, ends))

    def reach(variable: Variable) -> float:
        return sum(min(abs(stride(x, variable)), 1 << 40) for x in offsets)

    if len(variables) < 2:
        return list(variables)
    ends = stops(stores)
    # A scatter makes no vectors along its places, and would visit them all for each of the rest.
    apart = [x for x in variables if not any(may_collide(store, x) for store in stores)]
    last = min(reversed(apart or variables), key=cost)
    return [*sorted((x for x in variables if x is not last), key=reach, reverse=True), last]


def joined(
    stores: Sequence[Store], variables: Sequence[Variable], kept: Collection[Variable] = ()
) -> Swept:
    """Make one variable of neighbours that every index steps through as one."""
    indices = [x for x in walk(terms_of(stores), lambda x: not x.free) if isinstance(x, Index)]

    def follow(outer: Variable, inner: Variable) -> bool:
        steps = ((x.weights.get(outer, 0), x.weights.get(inner, 0)) for x in indices)
        return (
            outer not in kept and inner not in kept and all(a == b * inner.size for a, b in steps)
        )

    runs = [[x] for x in variables[:1]]
    for outer, inner in itertools.pairwise(variables):
        if follow(outer, inner):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    new = [Variable(run[-1].name, math.prod(x.size for x in run)) for run in runs]
    if len(new) == len(variables):
        return list(stores), new
    # The last of a run has the weight of one step, so it can do the counting for all.
    places = {x: of(whole if x is run[-1] else 0) for run, whole in zip(runs, new) for x in run}
    return move(stores, places), new


def without_short_axis(
    stores: Sequence[Store], variables: Sequence[Variable], kept: Collection[Variable]
) -> Swept:
    """Spell out an axis such as that of x, y and z, so that one pass stores whole points."""
    for short in (x for x in variables[:-1] if x.size <= MAX_SHUFFLED_STRIDE and x not in kept):
        steps = [[x.offset.weights.get(y) for y in (variables[-1], short)] for x in stores]
        is_plain = all(short in x.offset.weights and not (x.combine or x.repeats) for x in stores)
        copies = (short.size if short in x.free else 1 for x in walk(terms_of(stores)))
        is_small = sum(copies) <= costs.MAX_TERMS
        if is_plain and is_small and [short.size, 1] in steps:
            spelled = [x for i in range(short.size) for x in move(stores, {short: of(i)})]
            return spelled, [x for x in variables if x is not short]
    return list(stores), list(variables)
