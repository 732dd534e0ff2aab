"""A parallel loop as tasks, each of which has a run of its trips and totals of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rlx.ir.types import BOOL, INT64
from rlx.lower.cpu import loops
from rlx.lower.cpu.loops import Setting, loop
from rlx.lower.cpu.sweeps import MAX_PARTIALS, sweep, work_of
from rlx.lower.nests import bounds, effort, scalars
from rlx.lower.nests.block import local
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.plan import (
    Choice,
    Count,
    Mark,
    Nest,
    Repeat,
    Step,
    Store,
    Sum,
    Total,
    flatten,
    rename,
)
from rlx.lower.nests.scalars import Reduce
from rlx.lower.nests.statements import Abandon, Share, Statement
from rlx.lower.nests.terms import Buffer, Term, walk
from rlx.lower.parallel.forms import Forms, stop_of
from rlx.lower.parallel.parts import beats, first_value

#: An instruction on one number takes as long as this many on the elements of vectors.
SCALAR_COST = 4
#: How long a loop or a ragged row is taken to be, if only a run can tell.
USUAL_LENGTH = 32
#: A task gets a copy of an array that it adds to only if it does this much work for each element.
WORK_PER_COPIED_ELEMENT, MAX_COPIED_ELEMENTS = 64, 1 << 25
#: An array has no more than this many copies, unless together they have no more elements than this.
FEW_COPIES, CACHED_ELEMENTS = 16, 1 << 21
#: Cores that write within this many bytes of each other keep taking the memory from one another.
LINE_BYTES = 128
#: Parts of a sum of Python ints that are smaller than this cannot overflow when they are added.
MAX_CHECKED_PART = 1 << 48

#: Gives the statements for the trips of a loop from a first one up to an end.
Trips = Callable[[Count, Index, Index, Setting], list[Statement]]


def trip_work(steps: Sequence[Step]) -> float:
    """About how much work `steps` are."""

    def of_one(step: Step) -> float:
        if isinstance(step, Nest):
            ragged = bounds.stops(step.stores).items()
            points = step.space.size * math.prod(min(_usual(y) / x.size, 1) for x, y in ragged)
            bodies = [
                Store(x.buffer, of(0), y.body, x.lanes)
                for x in step.stores
                for y in walk([x.value])
                if isinstance(y, Reduce)
            ]
            return (
                work_of([*step.stores, *bodies]) * max(points, SCALAR_COST) + effort.flops(step) / 6
            )
        if isinstance(step, Count | Repeat):
            return usual_trips(step) * (SCALAR_COST + trip_work(step.blocks[0]))
        return max(map(trip_work, step.blocks)) if isinstance(step, Choice) else SCALAR_COST

    return sum(map(of_one, steps))


def usual_trips(loop: Count | Repeat) -> int:
    if isinstance(loop, Repeat):
        return loop.trips or USUAL_LENGTH
    stop = scalars.as_index(loop.stop)
    return max(min(stop.high, _usual(stop)), 1) if stop else USUAL_LENGTH


def likely_least(length: Index) -> int:
    """An argument is at least half as long as its bound, or has been."""
    is_bounded = bounds.is_given(length) and length.high <= scalars.SMALL_INTEGER
    return max(length.high // 2 * is_bounded, length.low)


def _usual(length: Index) -> int:
    return max(likely_least(length), USUAL_LENGTH)


def _trips_to_a_line(loop: Count) -> int:
    """How many trips write to each line of the cache, if they do so all along an array."""
    forms, nests = Forms(loop), (x for x in flatten(loop.blocks[0]) if isinstance(x, Nest))
    stores = (y for x in nests for y in x.stores if y.lanes and y.buffer not in loop.private)
    steps = (forms.of(x.offset).weights.get(forms.trip, 0) * x.value.dtype.itemsize for x in stores)
    return max((LINE_BYTES // abs(step) for step in steps if step), default=1)


def in_tasks(
    parallel: Count, work: float, granule: int, trips: Trips, setting: Setting
) -> list[Statement]:
    """The loop spread over threads, if that may pay. A task has a multiple of `granule` trips."""
    assert parallel.totals is not None
    stop, most = stop_of(parallel), loops.MAX_TASKS
    if copied := sum(x.buffer.length for x in parallel.totals if x.buffer.length > 1):
        room = min(work * usual_trips(parallel) // WORK_PER_COPIED_ELEMENT, MAX_COPIED_ELEMENTS)
        most = min(int(room // copied), max(CACHED_ELEMENTS // copied, FEW_COPIES), MAX_PARTIALS)
    least = (
        math.ceil(max(loops.MIN_TASK_WORK / work, _trips_to_a_line(parallel)) / granule) * granule
    )
    if stop.high * work < loops.MIN_SHARED_WORK or most < 2 or stop.high <= least:
        return []
    size = bounds.extreme(
        "maximum", [(stop + most * granule - 1) // (most * granule), of(least // granule)]
    )
    whole = scalars.apply(
        "floor_divide",
        INT64,
        scalars.position((stop + granule - 1) // granule + size - 1),
        scalars.position(size),
    )
    count, task = scalars.bounded(whole, 0, most), Variable("task", most)
    units = scalars.bounded(
        scalars.apply("multiply", INT64, scalars.position(of(task)), scalars.position(size)),
        0,
        stop.high // granule,
    )
    start, end = units * granule, bounds.extreme("minimum", [(units + size) * granule, stop])

    inside = replace(setting.inside(task), threads=False)
    own = {x: local(x.type.dtype, *x.type.shape) for x in (parallel.variable, *parallel.private)}
    before, after, finish = [], [], []
    for total in parallel.totals:
        place = Variable("place", total.buffer.length)
        at, lanes, offset = of(place), of(place).free, of(task) * place.size + of(place)
        parts, starts, ends = {}, [], []
        for x in total.buffers:
            parts[x] = local(x.element, most * place.size)
            own[x] = local(x.element, place.size)
            starts.append(Store(own[x], at, first_value(total, x, at), lanes))
            ends.append(Store(parts[x], offset, scalars.load(own[x], at), lanes))
        before += sweep(starts, [place], inside)
        after += sweep(ends, [place], inside)
        found = {x: scalars.load(y, offset) for x, y in parts.items()}
        combine = sweep(_combined(total, found, at), [place], setting.inside(task))
        if isinstance(total, Sum) and total.is_checked:
            combine.insert(0, overflow_check(total, lambda x: x, found[total.buffer]))
        finish += loop(task, of(0), count, combine)
    (renamed,) = rename([parallel], own)
    assert isinstance(renamed, Count)
    body = before + trips(renamed, start, end, inside) + after
    return [Share(task, count, loops.is_much([stop], work), body), *finish]


def overflow_check(total: Total, any: Callable[[Term], Term], part: Term) -> Statement:
    """Give up unless the parts of a Python int are so small that their sum cannot overflow."""
    is_small = scalars.both(
        scalars.is_between(part, -MAX_CHECKED_PART, MAX_CHECKED_PART),
        scalars.is_between(scalars.load(total.buffer, of(0)), -1 << 62, 1 << 62),
    )
    return Abandon(any(scalars.apply("invert", BOOL, is_small)))


def _combined(total: Total, part: dict[Buffer, Term], at: Index) -> list[Store]:
    """The stores that bring the next `part` into a total."""
    old = {x: scalars.load(x, at) for x in total.buffers}
    mine, theirs = old[total.buffer], part[total.buffer]
    if isinstance(total, Sum):
        new = {total.buffer: scalars.apply(total.combine.name, mine.dtype, mine, theirs)}
    else:
        if isinstance(total, Mark):
            wins = scalars.apply("equal", BOOL, theirs, total.value)
        else:
            wins = beats(total, theirs, mine)
        new = {x: scalars.where(wins, part[x], old[x]) for x in old}
    return [Store(x, at, value, at.free) for x, value in new.items()]
