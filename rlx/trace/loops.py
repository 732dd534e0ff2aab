"""Loops: run in Python while that is cheap or necessary, else traced once as the body of a While."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from rlx import ir
from rlx.errors import Error, TraceError
from rlx.ir import integers, ops
from rlx.ir.builder import current_scope
from rlx.ir.compose import close_while
from rlx.ir.types import DTYPES, INT64
from rlx.trace import control, series, tracer
from rlx.trace import dims as axes
from rlx.trace.checks import no_error
from rlx.trace.control import BREAK, CONTINUE, RESULT, Thunk, Variables
from rlx.trace.either import Either, either, options_of
from rlx.trace.joins import Form, Layout, Snapshot, signature_of
from rlx.trace.places import DEAD, UNBOUND, Contents
from rlx.trace.state import CHEAP_EFFORT, Place, Region, current, insist, peek
from rlx.trace.views import Start

#: Loops unroll while the trip counts of those around a statement multiply to no more than this.
UNROLLED_TRIPS = 4
#: A `while` whose condition is known runs in Python until it has emitted this many nodes.
UNROLLED_NODES = 48
#: A loop over Python numbers alone runs in Python, where ints are exact, up to this many trips.
PYTHON_TRIPS = 10_000
#: A loop that cannot roll is refused once it has emitted this many nodes.
NODE_LIMIT = 500_000
#: How often a body is traced in search of carries that settle, and how many shapes one may take.
PASSES, SHAPES = 12, 3

#: Runs trip number `i`, and returns the body's signal and whether another trip may follow.
Trip = Callable[[Start], tuple[Any, Any]]


class _PlainPython(Exception):
    """The loop involves no arrays and no run-time values."""


def _without_continue(signal: Any) -> Any:
    if not isinstance(signal, Either):
        return None if signal is CONTINUE else signal
    through = signature_of(None)
    selector = ir.select(
        signal.holds(lambda x: x is CONTINUE), current().label(through), signal.selector
    )
    options = {
        through if x is CONTINUE else key: None if x is CONTINUE else x
        for key, x in signal.options.items()
    }
    return either(selector, options)


def _running(signal: Any) -> ir.Value | bool:
    return signal.holds(lambda x: x is None) if isinstance(signal, Either) else signal is None


def _finish(signal: Any, otherwise: Thunk | None, variables: Variables) -> Any:
    """Run the loop's `else`, and end its `break`."""

    def after(x: Any) -> Any:
        return otherwise() if x is None and otherwise else None if x is BREAK else x

    if otherwise is None and all(x is None or x is BREAK for x in options_of(signal)):
        return None
    return control.split(signal, after, variables)


def for_(
    iterable: Any,
    body: Callable[[Any], Any],
    otherwise: Thunk | None,
    inside: Variables,
    outside: Variables,
) -> Any:
    signal = control.split(iterable, lambda items: _iterate(items, body, inside), inside)
    return _finish(signal, otherwise, outside)


def _iterate(iterable: Any, body: Callable[[Any], Any], variables: Variables) -> Any:
    trace = current()
    series.use_iterator(iterable)
    if method := control.special(iterable, "__iter__"):
        iterable = trace.made(method())
    items, reason = series.as_series(iterable), None
    if items is None:
        return _unroll(iterable, body, variables, None)
    count = items.count
    if isinstance(count, ir.Value) and (known := peek(count)) is not None:
        count = int(known)

    def trip(i: Start) -> tuple[Any, Any]:
        signal = _without_continue(body(items.item(i)))
        return signal, _running(signal)

    if isinstance(count, ir.Value) or count * trace.unrolling > UNROLLED_TRIPS:
        try:
            signal = roll(trip, count, ir.TRUE, None, variables)
            if isinstance(iterable, series.SeriesIterator):
                trace.spent[id(iterable)] = iterable
            return signal
        except _PlainPython:
            pass
        except Error as error:
            if isinstance(count, ir.Value) and (count := _insist(count)) is None:  # type: ignore[assignment]
                raise
            reason = error
    assert isinstance(count, int)
    outer, trace.unrolling = trace.unrolling, trace.unrolling * max(count, 1)
    try:
        return _unroll(iterable, body, variables, reason)
    finally:
        trace.unrolling = outer


def _insist(count: ir.Value) -> int | None:
    known = insist(count)
    return None if known is None else int(known)


def _unroll(
    iterable: Any, body: Callable[[Any], Any], variables: Variables, reason: Error | None
) -> Any:
    iterator: Iterator[Any] = iter(iterable)
    signal, nodes, exhausted = None, len(current_scope().nodes), False

    def trip() -> Any:
        nonlocal exhausted
        item = next(iterator, DEAD)
        exhausted = item is DEAD
        return None if exhausted else _without_continue(body(item))

    while not exhausted and any(x is None for x in options_of(signal)):
        if isinstance(signal, Either):
            current().spent[id(iterator)] = iterator
        signal = control.then(signal, trip, variables)
        _limit_size(nodes, reason)
    return signal


def _limit_size(nodes_before: int, reason: Error | None) -> None:
    if len(current_scope().nodes) - nodes_before > NODE_LIMIT:
        why = f" It cannot stay a loop: {reason.what}" if reason else ""
        raise TraceError(
            f"This loop unrolls to more than {NODE_LIMIT:,} operations.{why}",
            hint=reason.hint if reason else "Loop over a `range` or an array.",
            where=reason.where if reason else None,
        )


def while_(
    test: Thunk, body: Thunk, otherwise: Thunk | None, inside: Variables, outside: Variables
) -> Any:
    def trip(i: Start) -> tuple[Any, Any]:
        signal = _without_continue(body())
        tested = inside._replace(returned=inside.through)
        return signal, control.truth(control.branch(_running(signal), test, lambda: False, tested))

    signal, go = None, control.truth(test())
    trips, nodes, reason = 0, len(current_scope().nodes), None
    while go is not False:
        costly = len(current_scope().nodes) - nodes > UNROLLED_NODES or trips > PYTHON_TRIPS
        if go is not True or (costly and reason is None):
            try:
                signal = roll(trip, ops.NO_LIMIT, ir.TRUE if go is True else go, signal, inside)
                break
            except Error as error:
                if go is not True:
                    raise
                reason = error
        signal, go = trip(trips)
        trips += 1
        _limit_size(nodes, reason)
    return _finish(signal, otherwise, outside)


def roll(
    trip: Trip, limit: Start, go: ir.Value, signal: Any, variables: Variables, first: int = 0
) -> Any:
    """Emit a While for the trips from `first` on, and return the signal that it ends with.

    The body is traced until the places that it writes, and the forms of their values, settle.
    """
    trace = current()
    own, error, failures = variables.places(), trace.error.value, len(trace.failures)
    places: dict[Place, None] = dict.fromkeys(own)
    layout: Layout | None = None
    for _ in range(PASSES):
        del trace.failures[failures:]
        region = Region(journal={p: p.get() for p in places}, variables=own, conditional=True)
        dead = control.dead_variables(own, variables, None)
        entry = Snapshot(control.state_of(places, signal, dead), region.start, inside=False)
        layout = entry.layout.unify(layout) if layout else entry.layout
        with ir.Scope() as scope, trace.region(region):
            try:
                number = scope.input(ir.Type(INT64))
                integers.assume(number, 0, max(integers.bounds(limit)[1] - first - 1, 0))
                if isinstance(limit, int) and limit != ops.NO_LIMIT:
                    trace.trips.add(number)
                control.install(
                    layout, {path: scope.input(t) for path, t in layout.varying.items()}
                )
                outcome, going = _trace_trip(trip, number + first if first else number, limit)
                places |= dict.fromkeys(region.journal)
                dead = control.dead_variables(own, variables, outcome)
                end = Snapshot(control.state_of(places, outcome, dead), region.start)
                settled = layout.unify(end.layout) == layout
                outputs = [going, *end.outputs(layout)] if settled else []
            except Error:
                del trace.failures[failures:]
                raise
            finally:
                region.undo()
        if settled:
            break
        if not first and _first_trip_differs(entry.layout, end.layout):
            del trace.failures[failures:]
            return _peel(trip, limit, go, signal, variables)
        layout = layout.unify(end.layout)
        _check_shapes(layout)
    else:
        raise TraceError(
            "What this loop's variables hold keeps changing in kind from trip to trip.",
            hint="Keep numbers and arrays in the variables that one trip passes to the next.",
        )
    carries = entry.outputs(layout)
    if isinstance(limit, int) and limit <= PYTHON_TRIPS and _is_plain(scope, carries, outputs):
        del trace.failures[failures:]
        raise _PlainPython
    count = ir.index(integers.linear((1, limit), (1, -first)) if limit != ops.NO_LIMIT else limit)
    certain = go is ir.TRUE and integers.bounds(count)[0] > 0 and outcome is not DEAD
    if going is ir.TRUE and go is ir.TRUE:
        count = count if isinstance(limit, int) else ir.select(no_error(), count, ir.index(0))
    else:
        go = ir.both(go, no_error())
    results = dict(zip(layout.varying, close_while(count, go, carries, scope, outputs)))
    if certain:  # The state is one that a trip leaves, so what only the entry had is forgotten.
        results = {path: x for path, x in results.items() if path in end.layout.varying}
        layout = dataclasses.replace(end.layout, slots=layout.slots | end.layout.slots)
    return control.arrived(control.install(layout, results), error)


def _trace_trip(trip: Trip, number: ir.Value, limit: Start) -> tuple[Any, ir.Value]:
    def run() -> tuple[Any, Any]:
        signal, going = trip(number)
        return signal, tracer.number(going)

    pair = control.run_path(run)
    if pair is DEAD:
        return DEAD, ir.FALSE
    signal, going = pair[0], control.truth(pair[1])
    going = ir.constant(going) if isinstance(going, bool) else going
    # A counted loop ends by itself, so it runs on after an error, unless a handler will look.
    counted = going is ir.TRUE and limit != ops.NO_LIMIT and not current().catching
    return signal, going if counted else ir.both(going, no_error())


def _peel(trip: Trip, limit: Start, go: ir.Value, signal: Any, variables: Variables) -> Any:
    def run() -> Any:
        after, going = trip(0)
        going = ir.constant(going) if isinstance(going, bool) else going
        return roll(trip, limit, going, after, variables, first=1)

    entered = go if isinstance(limit, int) else ir.both(go, limit > 0)
    return control.branch(entered, run, lambda: signal, variables)


def _first_trip_differs(entry: Layout, end: Layout) -> bool:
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


def _check_shapes(layout: Layout) -> None:
    def visit(form: Form, name: str) -> None:
        arrays = [f"{DTYPES[s[1]]}{axes.describe(s[2])}" for s in form if s[0] == "array"]
        if len(arrays) > SHAPES or sum(s[0] == "tree" for s in form) > SHAPES:
            raise TraceError(
                f"`{name}` changes its size from trip to trip of this loop"
                + (f": {', '.join(arrays)}, ..." if arrays else "."),
                hint="Allocate an array at its full size before the loop, and assign into it.",
            )
        for option in form.values():
            for child in option.children:
                visit(child, name)

    for key, form in layout.forms.items():
        if isinstance(key, Contents) and len(form) > 1:
            return  # `install` explains this one.
        visit(form, getattr(key, "name", "the result"))


def _is_plain(scope: ir.Scope, carries: list[ir.Value], outputs: list[ir.Value]) -> bool:
    given = [*carries, *scope.captures(outputs)]
    body = ir.Graph((), tuple(scope.nodes), ())
    scalar = not any(x.shape for node in body.walk() for x in node.outputs)
    return (
        scalar
        and not body.has_effects
        and all(x.effort < CHEAP_EFFORT and not x.shape for x in given)
    )
