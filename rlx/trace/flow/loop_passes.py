"""One *pass* over a loop's body: tracing it once, from a state whose varying parts are inputs.

A pass that ends in the layout that it started from has *settled*, and becomes a While. For one that
has not, a `Diagnosis` says what went wrong, and a `Strategy` may know what to do about it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from rlx import ir
from rlx.ir import copies, integers, ops
from rlx.ir.builder import LOOP_EFFORT
from rlx.ir.compose import close_while
from rlx.ir.types import INT64
from rlx.trace.arrays import tracer
from rlx.trace.arrays.views import Start
from rlx.trace.core import moves
from rlx.trace.core.handles import release_after_each_trip
from rlx.trace.core.known import CHEAP_EFFORT
from rlx.trace.core.path_dependent import options_of
from rlx.trace.core.placeholders import MovedAway
from rlx.trace.core.python_state import DEAD, Cell, Entry
from rlx.trace.core.runtime_errors import no_error
from rlx.trace.core.state import HasNoData, Place, Region, Unroll, current
from rlx.trace.flow import branches
from rlx.trace.flow.joins import Path, Snapshot, StateLayout
from rlx.trace.flow.list_room import Extension, GrowthError
from rlx.trace.flow.signals import Signal, Variables
from rlx.trace.flow.signatures import signature_of

#: A loop over Python numbers alone runs in Python, where ints are exact, up to this many trips.
PYTHON_TRIPS = 10_000
#: A loop of up to this many trips unrolls if padding its shapes to their bounds, as in an FFT's
#: stages, makes an array this many times larger than any that the loop is given.
PADDED_TRIPS, INFLATION = 64, 16


class TripEnd(NamedTuple):
    signal: Signal
    #: Whether another trip may follow.
    going: ir.Value | bool


#: Runs the trip that has this number.
Trip = Callable[[Start], TripEnd]
#: What each place that a trip wrote held before it and after it.
Changes = dict[Place, tuple[Any, Any]]


class PendingLoop(NamedTuple):
    """The trips of a loop that are still to be traced: from `first` up to `limit`, if `go`."""

    trip: Trip
    variables: Variables
    limit: Start = ops.NO_LIMIT
    go: ir.Value = ir.TRUE
    #: How the trips before `first` ended.
    signal: Signal = None
    first: int = 0
    #: Whether it can be unrolled instead, at little cost.
    is_short: bool = False
    #: Whether a container has become arrays for its sake.
    packs: bool = False
    #: The strategies that have been applied to it, in order.
    applied: tuple[Strategy, ...] = ()
    #: Where in its variables the lists have been given one format.
    replaced: tuple[Hashable, ...] = ()

    @property
    def trips(self) -> Start:
        unlimited = self.limit == ops.NO_LIMIT
        return self.limit if unlimited else integers.linear((1, self.limit), (-1, self.first))

    @property
    def most_trips(self) -> int:
        return integers.bounds(self.trips)[1]

    @property
    def surely_starts(self) -> bool:
        return self.go is ir.TRUE and integers.bounds(self.trips)[0] > 0

    @property
    def is_static(self) -> bool:
        """Whether it surely starts and has a known limit, so that unrolling it is possible."""
        return isinstance(self.limit, int) and self.limit != ops.NO_LIMIT and self.go is ir.TRUE


class Diagnosis(NamedTuple):
    """Why a pass did not settle. The pass has been undone, so the state is as before the loop."""

    loop: PendingLoop
    #: The plain lists that a trip makes longer.
    extensions: list[Extension]
    #: Set if the pass was cut short, as the size of an older container depends on the path taken.
    #: The fields below are known only for a pass that reached the body's end.
    growth: GrowthError | None = None
    changes: Changes = {}  # noqa: RUF012 (it is only read)
    #: Whether the pass started from the state before the loop, and not from a wider one.
    is_first_pass: bool = False
    #: Whether the loop is static, and nothing in its body ends it early.
    makes_every_trip: bool = False
    #: Whether a variable enters as something that no trip leaves it as, like `total = 0` before
    #: `total += row`.
    entry_differs: bool = False
    #: When the loop began.
    start: int = 0
    #: How many operations the pass has traced.
    operations: int = 0


class Rolled(NamedTuple):
    """What a strategy returns once the loop has been emitted."""

    signal: Signal


#: Rolls a loop from the start, with the strategy that was given this function counted as applied.
Retry = Callable[[PendingLoop], Signal]
#: Returns None, with nothing changed, if it does not apply. Otherwise it alters the state or the
#: loop, and calls the `Retry`.
Strategy = Callable[[Diagnosis, Retry], Rolled | None]


class Pass(NamedTuple):
    scope: ir.Scope
    end: Snapshot
    #: Whether another trip may follow.
    going: ir.Value
    changes: Changes
    #: Whether every path through the body raises.
    fails: bool
    #: What a trip has left in a container from before the loop, if it has moved the contents.
    moved_away: MovedAway | None


@dataclasses.dataclass
class Draft:
    """A first pass, which is made only to find what the loop writes.

    Were the loops in it to settle, each would double the time of those around it. So they are
    *sketched*: after one pass of their own, all that they write becomes unknown.
    """

    scope: ir.Scope = dataclasses.field(default_factory=ir.Scope)
    has_sketches: bool = False


class Ending(NamedTuple):
    """All that a trip leaves behind, and what the places that it wrote held earlier."""

    state: Snapshot
    before_loop: dict[Place, Any]
    before_trip: dict[Place, Any]


def trace_pass(loop: PendingLoop, layout: StateLayout, region: Region) -> Pass:
    """Trace the body from a state of this layout, and undo its writes."""
    trace = current()
    with region.draft.scope if region.draft else ir.Scope() as scope, trace.region(region):
        try:
            number = scope.input(ir.Type(INT64))
            integers.assume_trip(number, loop.trips)
            if loop.is_static:
                trace.trips.add(number)
            branches.install(layout, {path: scope.input(t) for path, t in layout.varying.items()})
            if trace.identities:
                trace.identities.begin_trip(region, number)
            began = {place: place.get() for place in region.journal}
            outcome, going = _trace_trip(loop, number + loop.first if loop.first else number)
            dead = loop.variables.dead(region.variables, outcome)

            def state() -> Snapshot:
                return Snapshot(branches.state_of(region.journal, outcome, dead), region.start)

            for sweep in [*region.sweeps.values()] if outcome is not DEAD else ():
                sweep(Ending(state(), region.journal, region.journal | began))
            end = state()
            gone = {x: marker for x in region.journal if (marker := branches.moved_away(x))}
            changes = {x: (old, x.get()) for x, old in region.journal.items() if x not in gone}
            return Pass(
                scope, end, going, changes, outcome is DEAD, next(iter(gone.values()), None)
            )
        finally:
            region.undo()


def _trace_trip(loop: PendingLoop, number: ir.Value) -> tuple[Any, ir.Value]:
    """The trip's signal, or DEAD if it is certain to fail; and whether another may follow."""

    def run() -> tuple[Signal, Any]:
        signal, going = loop.trip(number)
        _merge_like_containers(loop.variables)
        return signal, tracer.number(going)  # As a Python bool, which `run_path` can merge.

    pair = branches.run_path(run)
    if pair is DEAD:
        return DEAD, ir.FALSE
    signal, going = pair[0], branches.truth(pair[1])
    going = ir.constant(going) if isinstance(going, bool) else going
    # A counted loop ends by itself, so it need not test for errors, unless a handler is waiting.
    counted = going is ir.TRUE and loop.limit != ops.NO_LIMIT and not current().catching
    return signal, going if counted else ir.both(going, no_error())


def _merge_like_containers(variables: Variables) -> None:
    """Containers that paths kept apart may have become alike. Each pass would carry one more."""
    journal = next(x for x in reversed(current().regions) if x.is_loop).journal
    for place in [x for x in journal if isinstance(x, Cell | Entry) and moves.levels(x.name)]:
        options = options_of(place.get())
        if len(set(map(signature_of, options))) < len(options):
            branches.merge_containers(place, variables)


def emit_while(loop: PendingLoop, layout: StateLayout, entry: Snapshot, body: Pass) -> Any:
    """Make a While of a pass that has settled. Returns as `branches.install` does."""
    inputs, layout = dict(zip(layout.varying, body.scope.inputs[1:])), layout.unify(body.end.layout)
    body.scope.inputs[1:] = [
        inputs.get(path) or body.scope.input(type) for path, type in layout.varying.items()
    ]
    with body.scope:
        outputs = [body.going, *body.end.outputs(layout)]
    carries, count, go = entry.outputs(layout), ir.index(loop.trips), loop.go
    if loop.packs and go is ir.TRUE and (loop.is_short or loop.most_trips <= PYTHON_TRIPS):
        given = [count, *carries, *body.scope.captures(outputs)]
        if all(x.effort < LOOP_EFFORT for x in given) and not any(
            x.has_effects for x in body.scope.nodes
        ):
            raise HasNoData
    if loop.is_static:
        if loop.most_trips <= PYTHON_TRIPS and _has_no_arrays(body.scope, carries, outputs):
            raise Unroll("It involves no arrays.", hint="Compute it outside the function.")
        is_padded = loop.most_trips <= PADDED_TRIPS and current().last_traced_size > entry.start
        if is_padded and _is_inflated(body.scope, carries, outputs):
            raise Unroll("Its shapes change too much from trip to trip to be padded.")
    if loop.surely_starts and not current().catching:
        # A number that the first trip replaces unread must not tie it to the code before.
        read = {*outputs, *(x for node in body.scope.nodes for x in node.inputs)}
        pairs = zip(carries, body.scope.inputs[1:], strict=True)
        carries = [x if x.shape or inner in read else ir.zeros(x.type) for x, inner in pairs]
    # Skip the loop after an earlier error: its data may then be garbage, on which it never ends.
    if body.going is not ir.TRUE or go is not ir.TRUE:
        go = ir.both(go, no_error())
    elif not (loop.is_static or _follows_from_trips(count)):
        count = ir.select(no_error(), count, ir.index(0))
    release_after_each_trip(body.scope, outputs)
    steps = [*map(_step, body.scope.inputs[1:], outputs[1:])]
    results = [*close_while(count, go, carries, body.scope, outputs)]
    if body.going is ir.TRUE and loop.go is ir.TRUE and loop.limit != ops.NO_LIMIT:
        # A count, such as a list's length, is then known without waiting for the loop.
        trips = integers.clamp(loop.trips, 0, None)
        for i, step in enumerate(steps):
            if step:
                results[i] = carries[i] + ir.index(trips) * step
    return _leave(loop, layout, body, dict(zip(layout.varying, results)))


def _step(before: ir.Value, after: ir.Value) -> int:
    """What every trip adds to a carried integer. Zero if that varies."""
    if before.type != ir.Type(INT64):
        return 0
    step = integers.affine(after).plus(integers.affine(before), -1)
    return 0 if step.terms else step.offset


def sketch(loop: PendingLoop, layout: StateLayout, body: Pass, draft: Draft) -> Any:
    """In place of `emit_while`, for a pass that has not settled."""
    draft.has_sketches = True
    results = {path: draft.scope.input(type) for path, type in layout.varying.items()}
    return _leave(loop, layout, body, results)


def _leave(
    loop: PendingLoop, layout: StateLayout, body: Pass, results: Mapping[Path, ir.Value]
) -> Any:
    if loop.surely_starts and not body.fails:  # So drop the types that only came before the loop.
        end = body.end.layout
        results = {path: results[path] for path in end.varying if path in results}
        layout = dataclasses.replace(end, slots=layout.slots | end.slots)
    return branches.install(layout, dict(results))


def _follows_from_trips(count: ir.Value) -> bool:
    """Whether only constants and the trips of the loops around go into `count`."""

    def parents(x: ir.Value) -> Sequence[ir.Value]:
        return x.inputs if x.node and not (x.shape or x.node.has_effects) else ()

    leaves = (x for x in copies.ancestry(count, parents) if not parents(x))
    return all(isinstance(x, ir.Constant) or x in current().trips for x in leaves)


def _is_inflated(scope: ir.Scope, carries: list[ir.Value], outputs: list[ir.Value]) -> bool:
    given = max((x.type.size for x in (*carries, *scope.captures(outputs))), default=1)
    return any(x.type.size > INFLATION * given for node in scope.nodes for x in node.outputs)


def _has_no_arrays(scope: ir.Scope, carries: list[ir.Value], outputs: list[ir.Value]) -> bool:
    """Whether the body computes only scalars, from constants, and prints nothing."""
    given = [*carries, *scope.captures(outputs)]
    inner = (node for x in scope.nodes for graph in x.subgraphs.values() for node in graph.walk())
    scalar = not any(x.shape for node in (*scope.nodes, *inner) for x in node.outputs)
    return (
        scalar
        and not any(node.has_effects for node in scope.nodes)
        and all(x.effort < CHEAP_EFFORT and not x.shape for x in given)
    )
