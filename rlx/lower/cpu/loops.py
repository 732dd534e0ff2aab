"""The loops around some stores: their bounds, their blocks, and the tasks that threads share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rlx.ir import OPS, ops
from rlx.ir.types import BOOL, INT64
from rlx.lower.nests import bounds, scalars
from rlx.lower.nests.bounds import extreme, other_answer
from rlx.lower.nests.index import Index, Variable, of, unravel
from rlx.lower.nests.plan import Store, map_terms
from rlx.lower.nests.scalars import FALSE, TRUE, Apply, Load
from rlx.lower.nests.spaces import ceiling_divide
from rlx.lower.nests.statements import Assign, For, Share, Statement, every
from rlx.lower.nests.substitute import replace_terms
from rlx.lower.nests.terms import Term

#: Work is counted in instructions on one element, of which a core does about 15 a nanosecond.
#: Less than the first is not shared among threads, and a task has at least the second.
MIN_SHARED_WORK, MIN_TASK_WORK = 1 << 17, 1 << 15
#: More tasks than this would balance the threads no better.
MAX_TASKS = 512


class Span(NamedTuple):
    """The part of a variable that some code is to cover."""

    start: Index
    stop: Index
    #: The most values that it can have.
    most: int


@dataclass(frozen=True)
class Setting:
    """Where a piece of code stands."""

    #: The width of the processor's vector registers.
    vector_bytes: int
    #: Whether it may use other threads, as code that already runs in a task may not.
    threads: bool
    #: The variables of the loops around it.
    outer: frozenset[Variable] = frozenset()
    #: The variables of which it is to cover only a part.
    spans: Mapping[Variable, Span] = field(default_factory=dict)

    def inside(self, variable: Variable, spans: Mapping[Variable, Span] | None = None) -> Setting:
        return replace(self, outer=self.outer | {variable}, spans={**self.spans, **(spans or {})})


#: Gives the statements for some stores, which may have been simplified for their setting.
Body = Callable[[list[Store], Setting], list[Statement]]


def assuming(stores: Sequence[Store], answers: Mapping[Term, Term]) -> list[Store]:
    return map_terms(stores, lambda terms: replace_terms(terms, answers)) if answers else [*stores]


def span_of(
    variable: Variable, stores: Sequence[Store], setting: Setting
) -> tuple[tuple[Index, Index], dict[Term, Term]]:
    """The values at which `stores` have any effect, and the tests that are decided within those."""
    found = [bounds.cutoffs(*_effect(x, variable), setting.outer) for x in stores]
    end = bounds.farthest([bounds.end_of(each, variable) for each in found])
    start, stop, _ = setting.spans.get(variable) or (of(0), of(variable.size), 0)
    stop = extreme("minimum", [stop, end]) if end else stop
    alone = [x for each in found for x in each if len(x) == 1]
    answers = {
        test: other_answer(edge.beyond)
        for edges in alone
        for test, edge in edges.items()
        if edge.is_sharp
        and (all(edges in each for each in found) or bounds.end_of([edges], variable) is stop)
    }
    return (start, stop), answers


def _effect(store: Store, variable: Variable) -> tuple[Term, Variable, Term]:
    """A term, and the value that it has wherever `store` changes nothing."""
    combine, change = store.combine, store.value
    match change:
        case Apply(name=name, operands=(Load() as old, step)) if OPS.get(name) in ops.COMBINERS:
            # A running total, as in a scan.
            if not combine and (old.buffer, old.offset, old.mask) == (
                store.buffer,
                store.offset,
                TRUE,
            ):
                combine, change = OPS[name], step
    if not combine:
        return store.mask, variable, FALSE
    neutral = scalars.identity(combine, change.dtype)
    return scalars.where(store.mask, change, neutral), variable, neutral


def loop(variable: Variable, start: Index, stop: Index, body: list[Statement]) -> list[Statement]:
    return [For(variable, start, stop, body)] if (stop - start).high > 0 else []


def around(
    variables: Sequence[Variable], stores: list[Store], setting: Setting, body: Body
) -> list[Statement]:
    """A loop for each of `variables`, the first outermost, with `body` inside them all."""
    if not variables:
        return body(stores, setting)
    span, answers = span_of(variables[0], stores, setting)
    inside = around(variables[1:], assuming(stores, answers), setting.inside(variables[0]), body)
    return loop(variables[0], *span, inside)


def in_blocks(
    variable: Variable, size: int, body: Body, stores: list[Store], setting: Setting
) -> list[Statement]:
    """A loop that gives `body` a span of `size` values of `variable` at a time."""
    (start, stop), _ = span_of(variable, stores, setting)
    block = Variable(f"{variable.name}_block", ceiling_divide(variable.size, size))
    span = Span(of(block) * size, extreme("minimum", [of(block) * size + size, stop]), size)
    inside = body(stores, setting.inside(block, {variable: span}))
    return loop(block, start // size, (stop + size - 1) // size, inside)


@dataclass(frozen=True)
class Tasks:
    """A loop space, cut up by the fixed sizes alone, so that no result depends on the threads."""

    variable: Variable
    #: How many of the tasks lie within the run-time bounds.
    count: Index
    pays: Term
    #: The setting within a task.
    setting: Setting

    def run(self, body: list[Statement]) -> list[Statement]:
        # A race shows too seldom for tests to find it.
        stores = (y for x in every(body) if isinstance(x, Assign) for y in x.stores)
        assert all(self.variable in x.offset.free for x in stores if x.is_ordered)
        return [Share(self.variable, self.count, self.pays, body)]


def tasks(
    variables: Sequence[Variable],
    stores: Sequence[Store],
    setting: Setting,
    *,
    work: float,
    granule: int = 1,
    most: int = MAX_TASKS,
) -> Tasks | None:
    """Cut up the leading `variables`, if there is enough to do at `work` for each point.

    The last of them is only ever cut at multiples of `granule`.
    """
    if work * math.prod(x.size for x in variables) < MIN_SHARED_WORK or not variables:
        return None
    stops = [span_of(x, stores, setting)[0][1] for x in variables]
    # A task has the whole of the later axes, which are seldom full if they are ragged.
    ragged = {x: stop for x, stop in zip(variables[1:], stops[1:]) if stop.buffers}
    total = work * math.prod(bounds.likely_size(x, ragged) for x in variables)
    wanted, sizes = min(int(total // MIN_TASK_WORK), most), []
    for variable in variables:
        unit = granule if variable is variables[-1] else 1
        sizes.append(ceiling_divide(variable.size, max(wanted, 1) * unit) * unit)
        if (wanted := wanted // ceiling_divide(variable.size, sizes[-1])) < 2:
            break
    counts = tuple(ceiling_divide(x.size, size) for x, size in zip(variables, sizes))
    if math.prod(counts) < 2:
        return None
    task = Variable(f"{variables[0].name}_task", math.prod(counts))
    spans = {
        x: Span(place * size, extreme("minimum", [place * size + size, of(x.size)]), size)
        for x, size, place in zip(variables, sizes, unravel(of(task), counts))
    }
    count = (stops[0] + sizes[0] - 1) // sizes[0] * math.prod(counts[1:])
    if count.weights and len(counts) == 1:
        task, count = Variable(task.name, task.size + 1), (count + 1) // 2 * 2
        start, stop = (_even_start(of(task) + i, count, stops[0], unit) for i in (0, 1))
        spans = {variable: Span(start, extreme("minimum", [stop, of(variable.size)]), sizes[0])}
    inside = replace(setting.inside(task, spans), threads=False)
    return Tasks(task, count, is_much(stops, work), inside)


def _even_start(task: Index, count: Index, length: Index, unit: int) -> Index:
    """Nests with tasks of different sizes then halve alike, so data stays in one thread's cache."""
    units = (length + unit - 1) // unit
    parts = scalars.times(task, units), extreme("maximum", [count, of(1)])
    share = scalars.apply("floor_divide", INT64, *map(scalars.position, parts))
    return scalars.bounded(share, 0, units.high) * unit


def is_much(lengths: Sequence[Index], work: float) -> Term:
    """Whether a space of these `lengths`, with `work` at each point, pays for threads."""
    points = scalars.literal(1, INT64)
    for length in lengths:
        points = scalars.apply("multiply", INT64, points, scalars.position(length))
    least = scalars.literal(int(MIN_SHARED_WORK / work), INT64)
    return scalars.apply("less_equal", BOOL, least, points)
