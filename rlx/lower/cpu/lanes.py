"""A parallel loop's trips in the lanes of a CPU's vectors, where that pays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from rlx.ir.types import INT64
from rlx.lower.cpu import trips
from rlx.lower.cpu.axes import MAX_SHUFFLED_STRIDE
from rlx.lower.cpu.loops import Setting, loop
from rlx.lower.cpu.vectors import REGISTERS
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.block import local
from rlx.lower.nests.index import Index, of
from rlx.lower.nests.plan import (
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Sum,
    flatten,
    own_terms,
    spelled_out,
)
from rlx.lower.nests.scalars import TRUE, Load, Reduce
from rlx.lower.nests.spaces import Elements, Tiles
from rlx.lower.nests.statements import Assign, For, Statement
from rlx.lower.nests.terms import Buffer, Term, walk
from rlx.lower.parallel.forms import Forms, most_trips, stop_of
from rlx.lower.parallel.lanes import Lanes, varying_buffers
from rlx.lower.parallel.numbers import one_at_a_time

#: A nest with more points has vectors enough of its own, unless it only fills a trip's own arrays.
MAX_NEST, MAX_SCRATCH = 16, 1024
#: Lanes pay if there are this many instructions for each element that is fetched or stored alone.
WORK_PER_GATHER = 8

Polls = Callable[[Step], list[Statement]]


def width(setting: Setting) -> int:
    return REGISTERS * setting.vector_bytes // INT64.itemsize


def suits_lanes(parallel: Count, setting: Setting) -> bool:
    """Whether the trips of a loop can share vectors, and would gain more than an inner loop's."""
    if parallel.totals is None or most_trips(parallel) < width(setting):
        return False
    steps = list(flatten(parallel.blocks[0]))
    has_loops = any(isinstance(x, Count | Repeat) for x in steps)
    for nest in (x for x in steps if isinstance(x, Nest)):
        is_scratch = has_loops and nest.writes <= parallel.private
        is_scratch &= isinstance(nest.space, Elements) and nest.space.size <= MAX_SCRATCH
        if isinstance(nest.space, Tiles) or (nest.space.size > MAX_NEST and not is_scratch):
            return False
    gain = _gain(parallel)
    counts = (x for x in steps if isinstance(x, Count))
    inner = (x for x in counts if trips.likely_least(stop_of(x)) >= 2 * width(setting))
    return gain >= 1 and not any(suits_lanes(x, setting) and _gain(x) > gain for x in inner)


def _gain(parallel: Count) -> float:
    """The work of a trip, over what its lone accesses would cost."""
    parallel = one_at_a_time(parallel)
    forms, varying = Forms(parallel), varying_buffers(parallel)
    tables = {x.buffer for x in parallel.totals or ()}

    def is_lone(buffer: Buffer, offset: Index, most: int) -> bool:
        form = forms.of(offset)
        others = [x for x in form.weights if x is not forms.trip and x.buffers & varying]
        step = 0 if buffer in parallel.private else abs(form.weights.get(forms.trip, 0))
        return bool(others) or step > (0 if buffer in tables else most)

    def count(steps: Sequence[Step], times: float) -> Iterator[tuple[float, float]]:
        for step in steps:
            terms, stores = own_terms(step), step.stores if isinstance(step, Nest) else ()
            loads = [x for x in walk(terms) if isinstance(x, Load)]
            lone = sum(is_lone(x.buffer, x.offset, MAX_SHUFFLED_STRIDE) for x in loads)
            lone += sum(is_lone(x.buffer, x.offset, 1) for x in stores)
            moving = walk(terms, lambda x: not x.free and x.buffers.isdisjoint(parallel.writes))
            yield times * sum(map(costs.instructions_of, moving)), times * lone
            if isinstance(step, Choice | Repeat | Count):
                each = 1 if isinstance(step, Choice) else trips.usual_trips(step)
                yield from (x for block in step.blocks for x in count(block, times * each))

    work, lone = map(sum, zip((1.0, 0.0), *count(parallel.blocks[0], 1)))
    return work / (WORK_PER_GATHER * lone) if lone else float("inf")


def in_lanes(
    parallel: Count, start: Index, stop: Index, polls: Polls, setting: Setting
) -> list[Statement]:
    """The whole vectors of trips from `start` up to `stop`. `polls` begins each loop's body."""
    lanes = _Vectors(parallel, width(setting), polls)
    lane = lanes.lane
    checks = [
        trips.overflow_check(x, lanes.any, scalars.load(lanes.wide[x.buffer], of(lane)))
        for x in lanes.totals
        if isinstance(x, Sum) and x.is_checked
    ]
    body = loop(lanes.group, start // lane.size, stop // lane.size, lanes.trips())
    return lanes.begin() + body + checks + lanes.end()


class _Vectors(Lanes):
    def __init__(self, loop: Count, width: int, polls: Polls) -> None:
        super().__init__(loop, width)
        self.polls = polls

    def begin_trip(self, loop: Step) -> list[Statement]:
        return self.polls(loop)

    def needs_mask(self, load: Load) -> bool:
        """The indices of a lane that sits out have not been checked."""
        return not load.is_inside

    def add_to_table(self, store: Store) -> tuple[list[Store], list[Statement]]:
        """Lanes may add to one element, so they set their changes aside and then take turns."""
        assert store.combine
        if store.buffer not in self.tables:  # Each trip has its own places, which no other touches.
            return [spelled_out(store)], []
        lane, at, mask = self.lane, of(self.lane), store.mask
        neutral = scalars.neutral(store.combine, store.value.dtype)
        changes, places = local(neutral.dtype, lane.size), local(INT64, lane.size)
        aside = [Store(changes, at, scalars.where(mask, store.value, neutral), at.free)]
        change: Term = scalars.load(changes, at)
        place = scalars.position(store.offset)
        if is_shared := lane not in place.free and Load(store.buffer, store.offset, TRUE).is_inside:
            at, change = of(0), Reduce(store.combine, change, lane, None)
        aside.append(
            Store(places, at, place if is_shared else scalars.or_zero(mask, place), at.free)
        )
        offset = scalars.bounded(scalars.load(places, at), 0, store.buffer.length - 1)
        new = scalars.accumulate(store.combine, scalars.load(store.buffer, offset), change)
        update = [Store(store.buffer, offset, new, frozenset())]
        in_turn = For(lane, of(0), of(lane.size), [Assign(update)])
        return aside, [Assign(update, lane) if is_shared else in_turn]
