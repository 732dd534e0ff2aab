"""Several trips of a parallel loop at once, one in each lane of a vector or a GPU's warp.

A number that differs from trip to trip becomes a vector. Where trips take different paths, all go
the same way under a mask, and a loop runs until the last of them has left it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rlx.ir import ops
from rlx.ir.types import BOOL
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.block import local
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.plan import (
    Check,
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    buffers_in,
    flatten,
    map_terms,
    own_terms,
    spelled_out,
    uses,
)
from rlx.lower.nests.scalars import TRUE, Load, Reduce
from rlx.lower.nests.statements import Abandon, Assign, For, If, Statement, While
from rlx.lower.nests.substitute import rewrite_terms
from rlx.lower.nests.terms import Buffer, Term
from rlx.lower.parallel import idling, parts
from rlx.lower.parallel.forms import most_trips
from rlx.lower.parallel.numbers import one_at_a_time

#: An arm with this few instructions is run without asking whether any lane takes it. So is
#: arithmetic with this many, which needs no mask if it is not skipped.
MAX_UNTESTED_ARM, MAX_UNTESTED_WASTE = 8, 32

#: The buffers that the lanes which sit out under the innermost mask may overwrite.
Spare = set[Buffer]


def varying_buffers(loop: Count) -> set[Buffer]:
    """The loop's own buffers whose contents may differ between lanes."""
    numbers = (x for total in loop.totals or () for x in total.buffers if x.length == 1)
    found = {loop.variable, *numbers, *(x for x in loop.private if x.length > 1)}

    def visit(steps: Sequence[Step], is_masked: bool) -> None:
        for step in steps:
            if isinstance(step, Nest):
                for store in (x for x in step.stores if x.buffer in loop.private):
                    if is_masked or any(not found.isdisjoint(x.buffers) for x in store.terms):
                        found.add(store.buffer)
            elif isinstance(step, Choice | Repeat | Count):
                diverges = not found.isdisjoint(own_terms(step)[0].buffers)
                for block in step.blocks:
                    visit(block, is_masked or diverges)

    size = 0
    while size < (size := len(found)):
        visit(loop.blocks[0], False)
    return found


def _reads(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(x for step in flatten(steps) for x in buffers_in(own_terms(step)))


class Lanes(ABC):
    """Gives the statements for as many trips as there are lanes. A subclass knows the processor."""

    def __init__(self, loop: Count, width: int) -> None:
        self.loop, self.lane = one_at_a_time(parts.dated(loop)), Variable("lane", width)
        #: Counts the groups of trips that share the lanes.
        self.group = Variable("group", max(-(-most_trips(loop) // width), 2))
        self.trip = of(self.group) * width + of(self.lane)
        self.varying = varying_buffers(self.loop)
        self.wide = {x: local(x.element, x.length * width) for x in self.varying}
        #: The buffers that hold one number for each lane.
        self.vectors = {y for x, y in self.wide.items() if x.length == 1}
        totals = self.loop.totals or ()
        self.tables = {x.buffer: x for x in totals if x.buffer.length > 1}
        self.totals = [x for x in totals if x.buffer.length == 1]
        self.reads = _reads(self.loop.blocks[0])
        self.uses = uses(self.loop.blocks[0]) + Counter(x for y in totals for x in y.buffers)

    @abstractmethod
    def add_to_table(self, store: Store) -> tuple[list[Store], list[Statement]]:
        """For a store that combines: what to store with the others, and what to do afterwards."""

    @abstractmethod
    def needs_mask(self, load: Load) -> bool:
        """Whether a lane that sits out had better not make this load."""

    def begin_trip(self, loop: Step) -> list[Statement]:
        return []

    def trips_between_tests(self, loop: Repeat) -> int:
        return 1

    def cost_of_asking(self) -> int:
        """How many instructions `any` takes, beyond a few."""
        return 0

    def any(self, test: Term) -> Term:
        return Reduce(ops.bitwise_or, test, self.lane, None) if self.lane in test.free else test

    def begin(self) -> list[Statement]:
        """Give each lane its own part of the totals."""
        at = of(self.lane)
        starts = [(x, parts.first_value(y, x, of(0))) for y in self.totals for x in y.buffers]
        return [Assign([Store(self.wide[x], at, y, at.free) for x, y in starts], self.lane)]

    def trips(self, mask: Term = TRUE) -> list[Statement]:
        """The trips of one group, where `mask` holds."""
        body = self.loop.blocks[0]
        return self.begin_trip(self.loop) + self._block(body, mask, self._used_only_in(body))

    def end(self) -> list[Statement]:
        found = {x: scalars.load(y, of(self.lane)) for x, y in self.wide.items()}
        stores = [x for total in self.totals for x in parts.folded(total, found, self.lane)]
        return [Assign(stores, self.lane)]

    def _used_only_in(self, steps: Sequence[Step]) -> Spare:
        return {x for x, count in uses(steps).items() if count == self.uses[x]}

    def _carried_only_by(self, loop: Step) -> Spare:
        """The numbers that only `loop` reads."""
        inside = _reads([loop])
        numbers = (x for x in self.loop.private if x.length == 1 and x in inside)
        return {x for x in numbers if inside[x] == self.reads[x]}

    def _terms(self, terms: Sequence[Term], mask: Term) -> list[Term]:
        def widened(x: Term) -> Term:
            if not isinstance(x, Load):
                return x
            if x.buffer is self.loop.variable:
                return scalars.position(self.trip)
            load = Load(*self._place(x.buffer, x.offset), x.mask)
            is_far = self.lane in load.offset.free and load.buffer not in self.vectors
            if is_far and self.needs_mask(load):
                return Load(load.buffer, load.offset, scalars.both(mask, x.mask))
            return load

        return rewrite_terms(terms, lambda x: x.buffers.isdisjoint(self.varying), widened)

    def _place(self, buffer: Buffer, offset: Index) -> tuple[Buffer, Index]:
        if buffer not in self.wide:
            return buffer, offset
        return self.wide[buffer], (offset if buffer.length > 1 else of(0)) * self.lane.size + of(
            self.lane
        )

    def _kept(self, x: Term) -> tuple[Assign, Term]:
        """`x` as it is now, whatever is stored later."""
        buffer, at = local(x.dtype, self.lane.size), of(self.lane)
        self.vectors.add(buffer)
        return Assign([Store(buffer, at, x, at.free)], self.lane), scalars.load(buffer, at)

    def _block(self, steps: Sequence[Step], mask: Term, spare: Spare) -> list[Statement]:
        found: list[Statement] = []
        renewed: set[Buffer] = set()
        for step in steps:
            found += self._step(step, mask, spare, renewed)
            if isinstance(step, Nest):
                renewed |= {x.buffer for x in step.stores if x.mask is TRUE and not x.combine}
        return found

    def _step(self, step: Step, mask: Term, spare: Spare, renewed: set[Buffer]) -> list[Statement]:
        """`renewed` has the buffers that are given new contents before each run of `step`."""
        if isinstance(step, Nest):
            return self._nest(step.stores, mask, spare)
        (test,) = self._terms(own_terms(step), mask)
        if isinstance(step, Check):
            return self._check(step.failed, Abandon(self.any(scalars.both(mask, test))), mask)
        assert isinstance(step, Choice | Repeat | Count)
        diverges = self.lane in test.free
        if diverges:
            spare = self._used_only_in([x for block in step.blocks for x in block])
            spare |= set() if isinstance(step, Choice) else self._carried_only_by(step) & renewed
        if isinstance(step, Count):
            return self._count(step, test, mask, spare)
        if not diverges:
            blocks = [self._block(x, mask, spare) for x in step.blocks]
            if isinstance(step, Choice):
                return [If(test, *blocks)]
            return [While(test, self.begin_trip(step) + blocks[0])]
        keep, taken = self._kept(scalars.both(mask, test))
        if isinstance(step, Repeat):
            going = Assign([replace(keep.stores[0], value=scalars.both(taken, test))], self.lane)
            body = [*self._block(step.blocks[0], taken, spare), going]
            body = self.begin_trip(step) + body * self.trips_between_tests(step)
            return [keep, While(self.any(taken), body)]
        arms = zip((taken, scalars.both(mask, scalars.apply("invert", BOOL, taken))), step.blocks)
        return [keep, *(y for x, arm in arms for y in self._arm(arm, x, spare))]

    def _nest(self, stores: Sequence[Store], mask: Term, spare: Spare) -> list[Statement]:
        idler = idling.most_wasteful(stores)
        if not idler or not self._pays_to_ask(idler.waste):
            return self._stores(stores, mask, spare)
        rest = [x for x in stores if x not in idler.stores]
        skipped = self._if_any(idler.test, self._stores(idler.stores, mask, spare), mask)
        return [skipped, *(self._nest(rest, mask, spare) if rest else ())]

    def _check(self, failed: Term, leave: Abandon, mask: Term) -> list[Statement]:
        needed = idling.needed_by(failed)
        tests = (scalars.all_of(needed[:count]) for count in range(len(needed), 0, -1))
        test = next((x for x in tests if self._pays_to_ask(idling.waste(x, [failed]))), None)
        return [self._if_any(test, [leave], mask) if test else leave]

    def _pays_to_ask(self, waste: float) -> bool:
        return waste > MAX_UNTESTED_WASTE + self.cost_of_asking()

    def _if_any(self, test: Term, body: list[Statement], mask: Term) -> Statement:
        return If(self.any(scalars.both(mask, *self._terms([test], mask))), body)

    def _arm(self, steps: Sequence[Step], mask: Term, spare: Spare) -> list[Statement]:
        body = self._block(steps, mask, spare)
        is_flat = all(isinstance(x, Nest) for x in steps)
        work = costs.instructions(*(term for x in steps for term in own_terms(x)))
        is_slight = is_flat and work <= MAX_UNTESTED_ARM + self.cost_of_asking()
        return body if is_slight else [If(self.any(mask), body)]

    def _count(self, step: Count, stop: Term, mask: Term, spare: Spare) -> list[Statement]:
        trip, before = Variable("trip", max(most_trips(step), 2)), []
        count = Assign([Store(step.variable, of(0), scalars.position(of(trip)), frozenset())])
        if self.lane in stop.free:
            keep, stops = self._kept(scalars.or_zero(mask, stop))
            before, stop = [keep], Reduce(ops.maximum, stops, self.lane, None)
            mask = scalars.Apply("less", BOOL, scalars.load(step.variable, of(0)), stops)
        body = [count, *self.begin_trip(step), *self._block(step.blocks[0], mask, spare)]
        return [*before, For(trip, of(0), stop, body)]

    def _stores(self, stores: Sequence[Store], mask: Term, spare: Spare) -> list[Statement]:
        together: list[Store] = []
        afterwards: list[Statement] = []
        stores = [
            parts.as_change(x, self.tables[x.buffer]) if x.buffer in self.tables else x
            for x in stores
        ]
        stores = [spelled_out(x) if x.buffer in self.wide else x for x in stores]
        lanes = frozenset([self.lane])
        for store in map_terms(stores, lambda terms: self._terms(terms, mask)):
            buffer, offset = self._place(store.buffer, store.offset)
            wanted, old = scalars.both(mask, store.mask), Load(buffer, offset, TRUE)
            if store.combine and store.buffer not in self.loop.private:
                first, rest = self.add_to_table(replace(store, mask=wanted, lanes=lanes))
                together, afterwards = together + first, afterwards + rest
            elif store.buffer in self.loop.private and store.buffer not in self.wide:
                value = scalars.where(
                    store.mask, spelled_out(store).value, scalars.load(buffer, offset)
                )
                together.append(Store(buffer, of(0), value, frozenset()))
            elif store.buffer in self.wide and (buffer in self.vectors or not self.needs_mask(old)):
                value = scalars.where(
                    store.mask if store.buffer in spare else wanted, store.value, old
                )
                together.append(Store(buffer, offset, value, lanes))
            else:
                together.append(Store(buffer, offset, store.value, lanes, wanted))
        return [Assign(together, self.lane), *afterwards]
