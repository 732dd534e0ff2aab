"""Storing and loading only as much of a temporary array as a run-time length calls for."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace

import numpy as np

from rlx.ir.types import BOOL
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import (
    Stops,
    edge,
    extent,
    extreme,
    farthest,
    is_by_lengths,
    is_given,
    stops,
)
from rlx.lower.nests.index import Index, Quotient, Variable, linear, of
from rlx.lower.nests.plan import (
    Check,
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Template,
    each_step,
    flatten,
    own_terms,
    with_terms,
)
from rlx.lower.nests.positions import position_in
from rlx.lower.nests.scalars import Apply, Load, Negative, Reduce, Scan
from rlx.lower.nests.substitute import replace_loads, replace_terms
from rlx.lower.nests.terms import Buffer, Term, walk

#: For each axis of an array, a run-time position from which on it does not matter, if there is one.
Ends = Sequence[Index | None]
#: Terms, each with the mask under which its value is wanted.
Uses = list[tuple[Term, Term]]


def with_zeros_as_masks(
    steps: Sequence[Step], temporary: Collection[Buffer], granule: int
) -> list[Step]:
    """`steps`, where a `temporary` array that ends in zeros is masked there when it is loaded.

    Those who read it then see how far their work goes, and `shorten` spares storing the rest.
    """
    writers = Counter(x for step in steps if not isinstance(step, Nest) for x in step.writes)
    writers.update(x.buffer for step in steps if isinstance(step, Nest) for x in step.stores)
    unmasked = {x for step in steps if not isinstance(step, Nest | Check) for x in step.reads}
    ends: dict[Buffer, list[Index | None]] = {}

    def masked(load: Load) -> Term:
        return _masked(load, ends[load.buffer], granule)

    found = []
    for time, step in enumerate(steps):
        if not step.reads.isdisjoint(ends):
            step = with_terms(step, lambda terms: replace_loads(terms, ends, masked))
        found.append(step)
        for store in step.stores if isinstance(step, Nest) else ():
            is_only = writers[store.buffer] == 1 and store.buffer not in unmasked
            if is_only and store.buffer in temporary and any(zeros := _zeros_from(store)):
                changed = frozenset().union(*(x.writes for x in steps[time:]))
                ends[store.buffer] = _elsewhere(zeros, changed)
    return found


def _elsewhere(ends: Ends, changed: frozenset[Buffer]) -> list[Index | None]:
    """Those `ends` that another step can work out, if some buffers have `changed` in between."""
    return [x if x and x.buffers.isdisjoint(changed) and _stands_alone(x) else None for x in ends]


def _stands_alone(end: Index) -> bool:
    """A total along the columns of a nest is to be had only in that nest."""
    return all(x.variable.name == "item" for x in walk([end]) if isinstance(x, Reduce))


def _zeros_from(store: Store) -> list[Index | None]:
    """For each axis of the array, a run-time position from which on `store` gives zeros."""
    terms = walk([store.value], lambda x: not (x.buffers and x.free))
    if store.combine or not any(isinstance(x, Negative) for x in terms):
        return []
    # A masked load gives plus zero, and it is the bits that tell that from minus zero.
    bits = Apply("bitcast", np.dtype(f"u{store.value.dtype.itemsize}"), store.value)
    zero, axes = scalars.literal(0, bits.dtype), {of(x): x for x in store.lanes}
    position = position_in(store.buffer, store.offset, store.mask)
    ends = (extent(bits, axes[x], zero) if x in axes else None for x in position)
    found = [x if x and x.buffers else None for x in ends]
    plain_zero = scalars.literal(0, store.value.dtype)
    match store.value:
        case Apply(name="where", operands=(mask, _, fill)) if fill is plain_zero:
            return [x or y for x, y in zip(found, _tested_ends(store, _tests_of(mask)))]
    return found


def shorten(
    steps: Sequence[Step], temporary: Collection[Buffer], results: Sequence[Load], granule: int
) -> list[Step]:
    """`steps`, storing only as much of each `temporary` array as the steps after it read.

    The masks of some `results` say how much is read of those afterwards.
    """
    #: For each array, how far along each of its axes later steps read, where that is known.
    needs = {x.buffer: [*_tested_ends(x, _tests_of(x.mask))] for x in results}
    temporary = {*temporary, *needs}
    #: The arrays that they may read all of.
    whole: set[Buffer] = set()
    shortened = []
    if not any(map(_has_lengths, flatten(steps))):
        return [*steps]

    def need(buffer: Buffer, ends: Ends) -> None:
        needs[buffer] = [farthest(pair) for pair in zip(ends, needs.get(buffer, ends))]

    def note_reads(steady: Collection[Buffer], changed: Set[Buffer], step: Step) -> list[Step]:
        """It gives `step`, with masks on the loads that reach past what is needed.

        A loop around it has `changed` some buffers, which can say nothing of all its trips.
        """
        if isinstance(step, Choice | Repeat | Count):
            whole.update(*(x.buffers for x in own_terms(step)))
        elif isinstance(step, Nest):
            found = stops(step.stores)
            masked: dict[Term, Term] = {}
            for load, tests in _conditions(_uses(step.stores), steady).items():
                tested = _tested_ends(load, tests)
                lasting = _tested_ends(load, tests, changed) if changed else tested
                ends = [x or y for x, y in zip(lasting, _reach(load, found | _stops_of(tests)))]
                need(load.buffer, ends)
                if load.mask is scalars.TRUE and not costs.loads(load.offset):
                    masked[load] = _masked(load, tested, granule)
            return [with_terms(step, functools.partial(replace_terms, new=masked))]
        elif isinstance(step, Check) or (isinstance(step, Template) and step.is_generated):
            terms = [step.failed] if isinstance(step, Check) else step.operands.values()
            uses = [(x, scalars.TRUE) for x in terms]
            for load, tests in _conditions(uses, steady).items():
                need(load.buffer, _tested_ends(load, tests))
        else:
            whole.update(step.reads)
        return [step]

    def before(step: Step) -> dict[Buffer, list[Index | None]]:
        """The `needs`, without the bounds that `step` computes: those are of no use before it."""
        return {x: _elsewhere(ends, step.writes) for x, ends in needs.items() if x not in whole}

    for step in reversed(steps):
        needs = before(step)
        if isinstance(step, Nest) and not step.writes.isdisjoint(needs):
            step = replace(step, stores=tuple(_cut(x, needs, granule) for x in step.stores))
        if not isinstance(step, Choice | Repeat | Count):
            (step,) = note_reads(temporary, frozenset(), step)
        elif steady := {x for x in step.reads - step.writes if x.length > 1 and x in temporary}:
            (step,) = each_step([step], functools.partial(note_reads, steady, step.writes))
            whole |= step.reads - steady
            needs = before(step)
        else:
            whole |= step.reads
        shortened.append(step)
    return shortened[::-1]


def _has_lengths(step: Step) -> bool:
    tests = (x for x in walk(own_terms(step)) if isinstance(x, Negative))
    return isinstance(step, Template) or any(x.buffers for x in tests)


def _uses(stores: Sequence[Store]) -> Uses:
    always = [(x, scalars.TRUE) for store in stores for x in (store.mask, store.offset)]
    return always + [(store.value, store.mask) for store in stores]


def _conditions(uses: Uses, buffers: Collection[Buffer]) -> dict[Load, list[Negative]]:
    """For each load from `buffers`, the tests of lengths that hold wherever its value is used."""
    found: dict[Term, list[Negative]] = {}

    def use(x: Term, tests: list[Negative], mask: Term) -> None:
        tests = [*tests, *_tests_of(mask)]
        found[x] = [test for test in found.get(x, tests) if test in tests]

    for root, mask in uses:
        use(root, [], mask)
    for x in reversed(walk(root for root, _ in uses)):
        tests = found[x]
        if isinstance(x, Reduce | Scan):  # Inside, its variable stands for other points.
            tests = [test for test in tests if x.variable not in test.free]
        for place, operand in enumerate(x.operands):
            use(operand, tests, _where_used(x, place))
    loads = (x for x in found if isinstance(x, Load) and x.buffer in buffers)
    return {x: _tests_of(x.mask) + found[x] for x in loads}


def _where_used(x: Term, place: int) -> Term:
    """A condition outside which an operand of `x` does not matter."""
    match x, place:
        case Apply(name="where", operands=(mask, _, _)), 1:
            return mask
        # The passes spell a choice between booleans as logic.
        case Apply(name="bitwise_and", operands=(mask, _)), 1 if x.dtype == BOOL:
            return mask
        case Apply(name="bitwise_or", operands=(Apply(name="invert", operands=(mask,)), _)), 1:
            return mask if x.dtype == BOOL else scalars.TRUE
    return scalars.TRUE


def _tests_of(mask: Term) -> list[Negative]:
    """The tests of positions that hold where `mask` does. A load that is masked off is false."""
    parts = scalars.parts(mask, "bitwise_and")
    loaded = (y for x in parts if isinstance(x, Load) for y in _tests_of(x.mask))
    return [*(x for x in parts if isinstance(x, Negative) and x.buffers), *loaded]


def _stops_of(tests: Sequence[Negative]) -> Stops:
    edges = (
        (x, edge(test, x, frozenset())) for test in filter(is_by_lengths, tests) for x in test.free
    )
    return {x: y.at for x, y in edges if y and y.is_sharp and y.beyond is scalars.FALSE}


def _tested_ends(
    load: Load | Store, tests: Sequence[Negative], changed: Set[Buffer] = frozenset()
) -> Ends:
    """Those that some of the `tests` compare the position of `load` with."""

    def end(index: Index) -> Index | None:
        gaps = dict.fromkeys(index - test.index for test in tests)
        usable = (x for x in gaps if x.buffers and x.buffers.isdisjoint(changed))
        ends = [x for x in usable if not (x.free or costs.loads(x))]
        return extreme("minimum", ends) if ends else None

    return [*map(end, position_in(load.buffer, load.offset, load.mask))]


def stored_ends(store: Store) -> Ends:
    """Those that the mask of `store` sets."""
    return _tested_ends(store, _tests_of(store.mask))


def _cut(store: Store, needs: Mapping[Buffer, Ends], granule: int) -> Store:
    ends = [x if x and x.buffers else None for x in needs.get(store.buffer, ())]
    is_needed = _before(store, ends, granule)
    return replace(store, mask=scalars.both(store.mask, is_needed))


def _masked(load: Load, ends: Ends, granule: int) -> Term:
    mask = _before(load, ends, granule)
    return scalars.load(load.buffer, load.offset, scalars.both(load.mask, mask))


def _before(access: Load | Store, ends: Ends, granule: int) -> Term:
    """Whether an element lies before all `ends`, that of a row rounded up to a `granule`."""
    if ends and (row := ends[-1]):
        ends = [*ends[:-1], (row + granule - 1) // granule * granule]
    pairs = zip(position_in(access.buffer, access.offset, access.mask), ends)
    tests = (scalars.negative(index - end) for index, end in pairs if end and index.weights)
    return scalars.all_of(tests)


def _reach(load: Load, known: Stops) -> list[Index | None]:
    """For each axis of the array, a position from which on `load` does not read it."""

    def last(index: Index) -> Index | None:
        """Its greatest value, if the stops bear on that, or it counts back from a length."""
        cut = {x: y for x, weight in index.weights.items() if weight > 0 and (y := last_of(x))}
        terms = (
            (cut.get(x) or (x.high if x.free else x), w) if w > 0 else (x.low, w)
            for x, w in index.weights.items()
        )
        found = linear([*terms, (index.offset, 1)])
        is_back = index.free and all(w < 0 for x, w in index.weights.items() if x.free)
        return found if cut or (is_back and found.buffers and not costs.loads(found)) else None

    def last_of(atom: Term) -> Index | None:
        if isinstance(atom, Quotient):
            dividend = last(atom.dividend)
            return dividend and extreme("maximum", [dividend, of(0)]) // atom.divisor
        return known[atom] - 1 if isinstance(atom, Variable) and atom in known else None

    def end(index: Index, size: int) -> Index | None:
        if found := last(index):
            return found + 1
        if not index.free and is_given(index):
            return index + 1
        return of(index.high + 1) if 2 * index.high < size else None

    return [*map(end, position_in(load.buffer, load.offset, load.mask), load.buffer.type.shape)]
