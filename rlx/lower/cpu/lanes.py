"""Several trips of a parallel loop at once, one in each lane of a vector.

A number that differs from trip to trip becomes a vector. Where trips take different paths, all go
the same way under a mask, and a loop runs until the last of them has left it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rlx.ir import ops
from rlx.ir.types import BOOL, INT64
from rlx.lower.cpu import trips
from rlx.lower.cpu.axes import MAX_SHUFFLED_STRIDE
from rlx.lower.cpu.loops import Setting, loop
from rlx.lower.cpu.statements import Abandon, Assign, For, If, Statement, While
from rlx.lower.cpu.sweeps import local
from rlx.lower.cpu.vectors import REGISTERS, spelled_out
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.index import Index, Variable, axis_variables, of
from rlx.lower.nests.plan import (
    Best,
    Check,
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Sum,
    flatten,
    map_terms,
    own_terms,
    uses,
)
from rlx.lower.nests.scalars import TRUE, Load, Reduce
from rlx.lower.nests.spaces import Elements
from rlx.lower.nests.substitute import replace_loads, rewrite_terms
from rlx.lower.nests.terms import Buffer, Term, walk
from rlx.lower.parallel.forms import Forms

#: A nest with more points has vectors enough of its own, unless it only fills a trip's own arrays.
MAX_NEST = 16
#: Lanes pay if there are this many instructions for each element that is fetched or stored alone.
WORK_PER_GATHER = 8


def width(setting: Setting) -> int:
    return REGISTERS * setting.vector_bytes // INT64.itemsize


def suits_lanes(parallel: Count, setting: Setting) -> bool:
    """Whether the trips of a loop can share vectors, and would gain more than an inner loop's."""
    if parallel.totals is None or trips.stop_of(parallel).high < width(setting):
        return False
    steps = list(flatten(parallel.blocks[0]))
    if any(isinstance(x, Best) and x.followers for x in parallel.totals):
        return False  # The first best need not be in the first lane.
    has_loops = any(isinstance(x, Count | Repeat) for x in steps)
    for nest in (x for x in steps if isinstance(x, Nest)):
        is_scratch = has_loops and nest.writes <= parallel.private
        if not isinstance(nest.space, Elements) or (nest.space.size > MAX_NEST and not is_scratch):
            return False
    gain = _gain(parallel)
    inner = (
        x for x in steps if isinstance(x, Count) and trips.stop_of(x).high >= 2 * width(setting)
    )
    return gain >= 1 and not any(suits_lanes(x, setting) and _gain(x) > gain for x in inner)


def _gain(parallel: Count) -> float:
    """The work of a trip, over what its lone accesses would cost."""
    forms, varying = Forms(parallel), _varying(parallel)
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
            yield times * costs.instructions(*terms), times * lone
            if isinstance(step, Choice | Repeat | Count):
                each = 1 if isinstance(step, Choice) else trips.usual_trips(step)
                yield from (x for block in step.blocks for x in count(block, times * each))

    work, lone = map(sum, zip((1.0, 0.0), *count(parallel.blocks[0], 1)))
    return work / (WORK_PER_GATHER * lone) if lone else float("inf")


def _varying(parallel: Count) -> set[Buffer]:
    """The loop's own buffers whose contents may differ between lanes."""
    scalar_totals = (x for total in parallel.totals or () for x in total.buffers if x.length == 1)
    found = {parallel.variable, *scalar_totals}

    def visit(steps: Sequence[Step], is_masked: bool) -> None:
        for step in steps:
            if isinstance(step, Nest):
                for store in (x for x in step.stores if x.buffer in parallel.private):
                    if is_masked or any(not found.isdisjoint(x.buffers) for x in store.terms):
                        found.add(store.buffer)
            elif isinstance(step, Choice | Repeat | Count):
                diverges = not found.isdisjoint(own_terms(step)[0].buffers)
                for block in step.blocks:
                    visit(block, is_masked or diverges)

    size = 0
    while size < (size := len(found)):
        visit(parallel.blocks[0], False)
    return found


def in_lanes(
    parallel: Count,
    start: Index,
    stop: Index,
    polls: Callable[[Step], list[Statement]],
    setting: Setting,
) -> list[Statement]:
    """The whole vectors of trips from `start` up to `stop`. `polls` begins each loop's body."""
    lane, count = Variable("lane", width(setting)), trips.stop_of(parallel).high // width(setting)
    vector = Variable("vector", max(count, 2))
    writer = _Lanes(parallel, lane, of(vector) * lane.size + of(lane), polls)
    body = loop(
        vector,
        start // lane.size,
        stop // lane.size,
        polls(parallel) + writer.block(parallel.blocks[0], TRUE, None),
    )
    for total in (x for x in parallel.totals or () if x.buffer.length == 1):
        wide = writer.wide[total.buffer]
        begin = Store(wide, of(lane), trips.first_value(total, total.buffer, of(0)), of(lane).free)
        checks, stores = trips.combined(total, {total.buffer: scalars.load(wide, of(lane))}, of(0))
        body = [
            Assign([begin], lane),
            *body,
            For(lane, of(0), of(lane.size), [*checks, Assign(stores)]),
        ]
    return body


class _Lanes:
    def __init__(
        self, parallel: Count, lane: Variable, trip: Index, polls: Callable[[Step], list[Statement]]
    ) -> None:
        self.parallel, self.lane, self.trip, self.polls = parallel, lane, trip, polls
        self.varying = _varying(parallel)
        self.wide = {x: local(x.element, x.length * lane.size) for x in self.varying}
        self.tables = {x.buffer: x for x in parallel.totals or () if x.buffer.length > 1}
        self.uses = uses(parallel.blocks[0]) + Counter(x.buffer for x in parallel.totals or ())

    def terms(self, terms: Sequence[Term], mask: Term) -> list[Term]:
        def widened(x: Term) -> Term:
            if not isinstance(x, Load):
                return x
            if x.buffer is self.parallel.variable:
                return scalars.position(self.trip)
            buffer, offset = self._place(x.buffer, x.offset)
            load = Load(buffer, offset, x.mask)
            # The indices of a lane that sits out have not been checked.
            needs_mask = self.lane in offset.free and not load.is_inside
            return Load(buffer, offset, scalars.both(mask, x.mask)) if needs_mask else load

        return rewrite_terms(terms, lambda x: x.buffers.isdisjoint(self.varying), widened)

    def _place(self, buffer: Buffer, offset: Index) -> tuple[Buffer, Index]:
        if buffer not in self.wide:
            return buffer, offset
        return self.wide[buffer], offset * self.lane.size + of(self.lane)

    def _any(self, test: Term) -> Term:
        return Reduce(ops.bitwise_or, test, self.lane, None) if self.lane in test.free else test

    def _kept(self, x: Term) -> tuple[Statement, Term]:
        """`x` as it is now, whatever is stored later."""
        buffer, at = local(x.dtype, self.lane.size), of(self.lane)
        return Assign([Store(buffer, at, x, at.free)], self.lane), scalars.load(buffer, at)

    def block(
        self, steps: Sequence[Step], mask: Term, region: Counter[Buffer] | None
    ) -> list[Statement]:
        """`region` counts the uses of each buffer under the innermost mask."""
        return [x for step in steps for x in self._step(step, mask, region)]

    def _step(self, step: Step, mask: Term, region: Counter[Buffer] | None) -> list[Statement]:
        if isinstance(step, Nest):
            return self._nest(step, mask, region)
        if isinstance(step, Check):
            return [Abandon(self._any(scalars.both(mask, self.terms([step.failed], mask)[0])))]
        assert isinstance(step, Choice | Repeat | Count)
        (test,) = self.terms(own_terms(step), mask)
        diverges = self.lane in test.free
        region = uses(x for block in step.blocks for x in block) if diverges else region
        if isinstance(step, Count):
            return self._count(step, test, mask, region)
        if not diverges:
            blocks = [self.block(x, mask, region) for x in step.blocks]
            return [
                If(test, *blocks)
                if isinstance(step, Choice)
                else While(test, self.polls(step) + blocks[0])
            ]
        keep, taken = self._kept(scalars.both(mask, test))
        if isinstance(step, Repeat):
            return [
                keep,
                While(
                    self._any(taken),
                    [*self.polls(step), *self.block(step.blocks[0], taken, region), keep],
                ),
            ]
        masks = taken, scalars.both(mask, scalars.apply("invert", BOOL, taken))
        return [
            keep,
            *(
                If(self._any(x), self.block(arm, x, region))
                for x, arm in zip(masks, step.blocks)
                if arm
            ),
        ]

    def _count(
        self, step: Count, stop: Term, mask: Term, region: Counter[Buffer] | None
    ) -> list[Statement]:
        trip, before = Variable("trip", ops.NO_LIMIT), []
        body = [
            Assign([Store(step.variable, of(0), scalars.position(of(trip)), frozenset())]),
            *self.polls(step),
        ]
        if self.lane in stop.free:
            keep, stops = self._kept(scalars.or_zero(mask, stop))
            before, stop = [keep], Reduce(ops.maximum, stops, self.lane, None)
            mask = scalars.Apply("less", BOOL, scalars.load(step.variable, of(0)), stops)
        return [*before, For(trip, of(0), stop, body + self.block(step.blocks[0], mask, region))]

    def _nest(self, nest: Nest, mask: Term, region: Counter[Buffer] | None) -> list[Statement]:
        assert isinstance(nest.space, Elements)
        groups = [x for x in nest.stores if x.lanes], [x for x in nest.stores if not x.lanes]
        each, once = (self._stores(x, mask, region) for x in groups)
        for variable in reversed(axis_variables(nest.space.shape) if each else []):
            each = loop(variable, of(0), of(variable.size), each)
        return each + once

    def _stores(
        self, stores: Sequence[Store], mask: Term, region: Counter[Buffer] | None
    ) -> list[Statement]:
        together: list[Store] = []
        afterwards: list[Statement] = []
        stores = [self._as_change(x) if x.buffer in self.tables else x for x in stores]
        stores = [x if x.buffer in self.tables else spelled_out(x) for x in stores]
        for store in map_terms(stores, lambda terms: self.terms(terms, mask)):
            buffer, offset = self._place(store.buffer, store.offset)
            wanted = scalars.both(mask, store.mask)
            if store.buffer in self.tables:
                first, rest = self._add_to_table(store, wanted)
                together, afterwards = together + first, afterwards + rest
            elif store.buffer not in self.wide:
                together.append(
                    replace(
                        store, mask=store.mask if store.buffer in self.parallel.private else wanted
                    )
                )
            else:
                # Lanes that sit out may overwrite a buffer that is used only under this mask.
                is_dead_outside = (
                    region is not None and region[store.buffer] == self.uses[store.buffer]
                )
                value, whole = store.value, Load(buffer, offset, TRUE)
                if not whole.is_inside:
                    together.append(replace(store, buffer=buffer, offset=offset, mask=wanted))
                    continue
                value = scalars.where(store.mask if is_dead_outside else wanted, value, whole)
                together.append(
                    replace(store, buffer=buffer, offset=offset, value=value, mask=TRUE)
                )
        return [Assign(together, self.lane), *afterwards] if together or afterwards else []

    def _as_change(self, store: Store) -> Store:
        """A store to an array of totals, with just what it adds as its value."""
        total = self.tables[store.buffer]
        assert isinstance(total, Sum)
        neutral = trips.first_value(total, store.buffer, of(0))
        (change,) = replace_loads([store.value], [store.buffer], lambda _: neutral)
        return replace(store, value=change, combine=total.combine)

    def _add_to_table(self, store: Store, mask: Term) -> tuple[list[Store], list[Statement]]:
        """Lanes may add to one element, so they set their changes aside and then take turns."""
        assert store.combine
        lane, at = self.lane, of(self.lane)
        neutral = scalars.identity(store.combine, store.value.dtype)
        changes, places = local(neutral.dtype, lane.size), local(INT64, lane.size)
        aside = [Store(changes, at, scalars.where(mask, store.value, neutral), at.free)]
        change = scalars.load(changes, at)
        is_shared = (
            lane not in store.offset.free and Load(store.buffer, store.offset, TRUE).is_inside
        )
        if is_shared:
            offset, change = store.offset, Reduce(store.combine, change, lane, None)
            aside.append(Store(places, of(0), scalars.position(offset), frozenset()))
        else:
            aside.append(
                Store(places, at, scalars.or_zero(mask, scalars.position(store.offset)), at.free)
            )
        offset = scalars.bounded(
            scalars.load(places, of(0) if is_shared else at), 0, store.buffer.length - 1
        )
        new = scalars.accumulate(store.combine, scalars.load(store.buffer, offset), change)
        update = [Store(store.buffer, offset, new, frozenset())]
        return aside, [
            Assign(update, lane) if is_shared else For(lane, of(0), of(lane.size), [Assign(update)])
        ]
