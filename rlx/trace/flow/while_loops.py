"""Tracing a loop's body as that of a While, until what it carries from trip to trip settles."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

from rlx import ir
from rlx.errors import Error, TraceError
from rlx.ir import integers, ops
from rlx.ir.compose import close_while
from rlx.ir.types import DTYPES, INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import tracer
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.python_state import DEAD, Contents
from rlx.trace.core.runtime_errors import no_error
from rlx.trace.core.state import CHEAP_EFFORT, UNBOUND, Place, Region, current, insist, now
from rlx.trace.flow import branches, growing_lists, list_growth
from rlx.trace.flow.branches import RESULT, Variables
from rlx.trace.flow.joins import Form, Snapshot, StateLayout, signature_of
from rlx.trace.flow.list_growth import Changes, Trip

#: A loop over Python numbers alone runs in Python, where ints are exact, up to this many trips.
PYTHON_TRIPS = 10_000
#: How often a body is traced in search of carries that settle, and how many shapes one may take.
PASSES, SHAPES = 12, 3
#: The most things that one variable may be.
VARIANTS = 40
#: A loop of this many trips unrolls if padding its shapes, as in an FFT, inflates them this much.
PADDED_TRIPS, INFLATION = 64, 16


class PendingLoop(NamedTuple):
    """The trips from `first` up to `limit`, if `go`. `signal` is how the trips before ended."""

    trip: Trip
    variables: Variables
    limit: Start = ops.NO_LIMIT
    go: ir.Value = ir.TRUE
    signal: Any = None
    first: int = 0
    #: Whether the lists that it appends to have been given room for that.
    has_room: bool = False
    #: How many times it has been traced again to make that room.
    collections: int = 0
    #: Whether its `trip` swaps the contents of buffers already.
    rotates: bool = False
    #: Whether its `trip` makes rows of the lists that it replaces already.
    relists: bool = False

    @property
    def trips(self) -> Start:
        unlimited = self.limit == ops.NO_LIMIT
        return self.limit if unlimited else integers.linear((1, self.limit), (-1, self.first))

    @property
    def is_static(self) -> bool:
        return isinstance(self.limit, int) and self.limit != ops.NO_LIMIT and self.go is ir.TRUE


class _Pass(NamedTuple):
    """The body, traced once from a state of some layout."""

    scope: ir.Scope
    end: Snapshot
    going: ir.Value
    changes: Changes
    fails: bool


def roll(loop: PendingLoop) -> Any:
    """Emit a While, and return the signal that it ends with. After an `Error`, nothing is left."""
    with branches.tentatively(loop.variables):
        return _roll(loop)


def _roll(loop: PendingLoop) -> Any:
    trace, own = current(), loop.variables.places()
    error, failures, loops = trace.error.value, len(trace.failures), len(trace.loops)
    places: dict[Place, None] = dict.fromkeys(own)
    layout: StateLayout | None = None
    start = now()  # One for all passes, so that what an earlier one made does not count as old.
    for attempt in range(PASSES):
        region = Region(start, {p: p.get() for p in places}, own, conditional=True, is_loop=True)
        dead = branches.dead_variables(own, loop.variables, None)
        entry = Snapshot(branches.state_of(places, loop.signal, dead), region.start, inside=False)
        layout = entry.layout.unify(layout) if layout else entry.layout
        revisions = len(trace.revised)
        try:
            body = _trace_body(loop, layout, region)
        except branches.GrowthError as growth:
            del trace.failures[failures:], trace.loops[loops:]
            older = trace.birth(growth.place.owner) < start
            lists = list_growth.appended({growth.place: (growth.place.get(), growth.longest)})
            if older and lists and not containers.is_open(growth.place.owner):
                return _collect(loop, lists, even=False)
            if (
                older
                and containers.is_window(items := growth.place.owner)
                and not containers.is_open(items)
            ):
                return _slide(loop, growth)
            if older and list_growth.absorb(growth):
                return _roll(loop)
            raise
        wider = layout.unify(body.end.layout)
        if wider == layout and all(born > start for born in trace.revised[revisions:]):
            return branches.arrived(_emit(loop, layout, entry, body), error)
        del trace.failures[failures:], trace.loops[loops:]
        if (lists := list_growth.appended(body.changes)) and not any(
            containers.is_open(x) for x, _ in lists
        ):
            even = loop.is_static and body.going is ir.TRUE and not attempt
            return _peel(loop) if even and not loop.first else _collect(loop, lists, even=even)
        if not loop.has_room and list_growth.enlarge(body.changes, integers.bounds(loop.trips)[1]):
            return _roll(loop._replace(has_room=True))
        if not attempt:
            if not loop.first and _first_trip_differs(entry.layout, body.end.layout):
                return _peel(loop)
            if not loop.rotates and (turn := list_growth.rotation(body.changes)):
                count = loop.trips if loop.is_static and body.going is ir.TRUE else None
                with contextlib.suppress(Error), branches.tentatively(loop.variables):
                    with list_growth.rotating(turn, loop.trip, count, loop.variables) as trip:
                        signal = _roll(loop._replace(trip=trip, rotates=True))
                    return signal
        live = {place: change for place, change in body.changes.items() if place not in dead}
        replaced = {} if loop.relists else list_growth.replaced_lists(live)
        # Unrolling is better where it can be done, as the lengths then stay known.
        if replaced and (loop.go is not ir.TRUE or insist(ir.index(loop.limit)) is None):
            trip = list_growth.relisting(replaced, loop.trip, loop.variables)
            return _roll(loop._replace(trip=trip, relists=True))
        places |= dict.fromkeys(body.changes)
        layout = wider
        _check_shapes(layout)
    raise TraceError(
        "What this loop's variables hold keeps changing in kind from trip to trip.",
        hint="Keep numbers and arrays in the variables that one trip passes to the next.",
    )


def _slide(loop: PendingLoop, growth: branches.GrowthError) -> Any:
    """Run a loop that fills a deque with a `maxlen`, which ends up plain if its length is known."""
    if loop.is_static and integers.bounds(loop.trips)[1] < list_growth.FEWEST_ROWS:
        raise growth
    list_growth.absorb(growth)
    signal, window = _roll(loop), growth.place.owner
    if loop.is_static and (count := growing_lists.counted(window[-1])) is not None:
        growing_lists.close_rows(window, count)
    return signal


def _collect(loop: PendingLoop, lists: list_growth.Appended, *, even: bool) -> Any:
    if loop.collections > branches.MOST_LISTS:
        raise TraceError("Each trip of this loop extends another list.", hint="Make it with `[]`.")
    loop = loop._replace(has_room=True, collections=loop.collections + 1)
    trips = integers.bounds(loop.trips)[1]
    if even and not any(isinstance(x, containers.Tail) for _, new in lists for x in new):
        with contextlib.suppress(growing_lists.Uneven), branches.tentatively(loop.variables):
            return list_growth.collect_evenly(
                lists, loop.trip, trips, lambda trip: _roll(loop._replace(trip=trip))
            )
    return list_growth.collect(lists, trips, loop.variables, lambda: _roll(loop))


def _trace_body(loop: PendingLoop, layout: StateLayout, region: Region) -> _Pass:
    trace = current()
    with ir.Scope() as scope, trace.region(region):
        try:
            number = scope.input(ir.Type(INT64))
            integers.assume(number, 0, max(integers.bounds(loop.trips)[1] - 1, 0))
            if loop.is_static:
                trace.trips.add(number)
            branches.install(layout, {path: scope.input(t) for path, t in layout.varying.items()})
            outcome, going = _trace_trip(loop, number + loop.first if loop.first else number)
            dead = branches.dead_variables(region.variables, loop.variables, outcome)
            end = Snapshot(branches.state_of(region.journal, outcome, dead), region.start)
            changes = {place: (old, place.get()) for place, old in region.journal.items()}
            return _Pass(scope, end, going, changes, outcome is DEAD)
        finally:
            region.undo()


def _emit(loop: PendingLoop, layout: StateLayout, entry: Snapshot, body: _Pass) -> Any:
    with body.scope:
        outputs = [body.going, *body.end.outputs(layout)]
    carries, count, go = entry.outputs(layout), ir.index(loop.trips), loop.go
    short = loop.is_static and integers.bounds(count)[1] <= PYTHON_TRIPS
    if short and _is_plain(body.scope, carries, outputs):
        raise TraceError("It involves no arrays.", hint="Compute it outside the function.")
    few = loop.is_static and integers.bounds(count)[1] <= PADDED_TRIPS
    if few and current().sized > entry.start and _is_inflated(body.scope, carries, outputs):
        raise TraceError("Its shapes change too much from trip to trip to be padded.")
    certain = go is ir.TRUE and integers.bounds(count)[0] > 0 and not body.fails
    # After an error, the data that a loop's end depends on may be anything.
    if body.going is not ir.TRUE or go is not ir.TRUE:
        go = ir.both(go, no_error())
    elif not loop.is_static:
        count = ir.select(no_error(), count, ir.index(0))
    results = dict(zip(layout.varying, close_while(count, go, carries, body.scope, outputs)))
    if certain:  # The state is one that a trip leaves, so what only the entry had is forgotten.
        end = body.end.layout
        results = {path: results[path] for path in end.varying if path in results}
        layout = dataclasses.replace(end, slots=layout.slots | end.slots)
    return branches.install(layout, results)


def _trace_trip(loop: PendingLoop, number: ir.Value) -> tuple[Any, ir.Value]:
    def run() -> tuple[Any, Any]:
        signal, going = loop.trip(number)
        return signal, tracer.number(going)

    pair = branches.run_path(run)
    if pair is DEAD:
        return DEAD, ir.FALSE
    signal, going = pair[0], branches.truth(pair[1])
    going = ir.constant(going) if isinstance(going, bool) else going
    # A counted loop ends by itself, so it runs on after an error, unless a handler will look.
    counted = going is ir.TRUE and loop.limit != ops.NO_LIMIT and not current().catching
    return signal, going if counted else ir.both(going, no_error())


def _peel(loop: PendingLoop) -> Any:
    def run() -> Any:
        signal, going = loop.trip(0)
        if going is False:
            return signal
        return _roll(loop._replace(go=ir.TRUE if going is True else going, signal=signal, first=1))

    entered = loop.go if isinstance(loop.limit, int) else ir.both(loop.go, loop.limit > 0)
    return branches.branch(entered, run, lambda: loop.signal, loop.variables)


def _first_trip_differs(entry: StateLayout, end: StateLayout) -> bool:
    """Whether an array enters the loop as something that no trip leaves it as, like `total = 0`."""

    def differs(before: Form, after: Form) -> bool:
        if not before or not after or signature_of(UNBOUND) in before:
            return False
        shared = [signature for signature in before if signature in after]
        if not shared:
            return any(signature[0] in ("array", "tree") for signature in after)
        return any(any(map(differs, before[s].children, after[s].children)) for s in shared)

    return any(
        differs(form, end.forms[key]) for key, form in entry.forms.items() if key is not RESULT
    )


def _check_shapes(layout: StateLayout) -> None:
    def visit(form: Form, name: str) -> None:
        arrays = [f"{DTYPES[s[1]]}{axes.describe(s[2])}" for s in form if s[0] == "array"]
        if len(arrays) > SHAPES or sum(s[0] == "tree" for s in form) > SHAPES:
            raise TraceError(
                f"`{name}` changes its size from trip to trip of this loop"
                + (f": {', '.join(arrays)}, ..." if arrays else "."),
                hint="Allocate an array at its full size before the loop, and assign into it.",
            )
        if len(form) > VARIANTS:
            raise TraceError(
                f"`{name}` is another Python object on each trip of this loop.",
                hint="Keep numbers and arrays in the variables that one trip passes to the next.",
            )
        for option in form.values():
            for child in option.children:
                visit(child, name)

    for key, form in layout.forms.items():
        if isinstance(key, Contents) and len(form) > 1:
            return  # `install` explains this one.
        visit(form, getattr(key, "name", "the result"))


def _is_inflated(scope: ir.Scope, carries: list[ir.Value], outputs: list[ir.Value]) -> bool:
    given = max((x.type.size for x in (*carries, *scope.captures(outputs))), default=1)
    return any(x.type.size > INFLATION * given for node in scope.nodes for x in node.outputs)


def _is_plain(scope: ir.Scope, carries: list[ir.Value], outputs: list[ir.Value]) -> bool:
    given = [*carries, *scope.captures(outputs)]
    inner = (node for x in scope.nodes for graph in x.subgraphs.values() for node in graph.walk())
    scalar = not any(x.shape for node in (*scope.nodes, *inner) for x in node.outputs)
    return (
        scalar
        and not any(node.has_effects for node in scope.nodes)
        and all(x.effort < CHEAP_EFFORT and not x.shape for x in given)
    )
