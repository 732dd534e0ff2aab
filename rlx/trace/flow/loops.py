"""Loops: run in Python while that is cheap or necessary, and else rolled into a While."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlx import ir
from rlx.errors import Error, TraceError
from rlx.ir import ops
from rlx.ir.builder import current_scope
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.python_state import DEAD, Entry
from rlx.trace.core.state import UNBOUND, Region, current, insist, is_tracing, now, peek
from rlx.trace.flow import branches, indexed_iterables, untraced_callers
from rlx.trace.flow.branches import BREAK, CONTINUE, Thunk, Variables
from rlx.trace.flow.joins import signature_of
from rlx.trace.flow.while_loops import PYTHON_TRIPS, PendingLoop, roll

#: Loops unroll while the trip counts of those around a statement multiply to no more than this.
UNROLLED_TRIPS = 4
#: A `while` whose condition is known runs in Python until it has emitted this many nodes.
UNROLLED_NODES = 48


class Comprehension(NamedTuple):
    """A comprehension as nested loops: `run(visit)` calls `visit` on each item until it signals."""

    run: Callable[[Callable[[Any], Any]], Any]


def temporary(x: Any) -> Any:
    """The result of a call, which one loop uses up. A new generator may give its own loops."""
    trace = current()
    if not inspect.isgenerator(x) or "wants_loops" not in x.gi_code.co_names:
        return x
    if (
        inspect.getgeneratorstate(x) != inspect.GEN_CREATED
        or trace.birth(x) < trace.conditional.start
    ):
        return x
    trace.wants_loops, trace.spent[id(x)] = True, x
    return Comprehension(next(x))  # type: ignore[arg-type]


def wants_loops() -> bool:
    if not is_tracing():
        return False
    wanted, current().wants_loops = current().wants_loops, False
    return wanted


def each(iterable: Any, body: Callable[[Any], Any]) -> Any:
    """A loop whose body assigns no variables."""
    return for_(iterable, body, None, branches.NO_VARIABLES, branches.NO_VARIABLES)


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


def _never_through(signal: Any) -> Any:
    """The signal of a loop with no end of its own: only `break`, `return` or an error stops it."""
    return signal.only(lambda x: x is not None) if isinstance(signal, Either) else signal


def _finish(signal: Any, otherwise: Thunk | None, variables: Variables) -> Any:
    """Run the loop's `else`, and end its `break`."""

    def after(x: Any) -> Any:
        return otherwise() if x is None and otherwise else None if x is BREAK else x

    if otherwise is None and all(x is None or x is BREAK for x in options_of(signal)):
        return None
    return branches.split(signal, after, variables)


def for_(
    iterable: Any,
    body: Callable[[Any], Any],
    otherwise: Thunk | None,
    inside: Variables,
    outside: Variables,
) -> Any:
    signal = branches.split(iterable, lambda items: _iterate(items, body, inside), inside)
    return _finish(signal, otherwise, outside)


def _iterate(iterable: Any, body: Callable[[Any], Any], variables: Variables) -> Any:
    trace = current()
    if containers.is_open(iterable):
        with contextlib.suppress(indexed_iterables.Changed), branches.tentatively(variables):
            return _iterate(indexed_iterables.as_series(iterable), body, variables)
        return _follow(iterable, 0, body, variables)
    if (method := branches.special(iterable, "__iter__")) and inspect.isgeneratorfunction(method):
        iterable = temporary(trace.made(method()))
    if isinstance(iterable, Comprehension):
        return iterable.run(functools.partial(_visit, body, variables, now()))
    iterable = untraced_callers.iterable(iterable)
    items, reason = indexed_iterables.as_series(iterable), None
    if items is None:
        trace.decide(rolled=False, reason="It runs over Python objects.")
        trips = len(iterable) if type(iterable) in (list, tuple) else 0
        return _unroll(iterable, body, variables, trips, None)
    count = items.count
    if isinstance(count, ir.Value) and (known := peek(count)) is not None:
        count = int(known)

    def trip(i: Start) -> tuple[Any, Any]:
        signal = _without_continue(body(items.item(i)))
        return signal, _running(signal)

    if isinstance(count, ir.Value) or count * trace.unrolling > UNROLLED_TRIPS:
        try:
            signal = roll(PendingLoop(trip, variables, count))
            if isinstance(iterable, indexed_iterables.SeriesIterator):
                trace.spent[id(iterable)] = iterable
            trace.decide(rolled=True, reason=_length(count, trace.unrolling))
            return _never_through(signal) if count == ops.NO_LIMIT else signal
        except Error as error:
            if (known := insist(ir.index(count))) is None:
                raise
            count, reason = int(known), error
    assert isinstance(count, int)
    outer, trace.unrolling = trace.unrolling, trace.unrolling * max(count, 1)
    try:
        trace.decide(rolled=False, reason=reason.what if reason else _length(count, 1))
        return _unroll(iterable, body, variables, count * (count != ops.NO_LIMIT), reason)
    finally:
        trace.unrolling = outer


def _visit(body: Callable[[Any], Any], variables: Variables, start: int, item: Any) -> Any:
    """A trip inside a generator's loops and branches, which know nothing of the `variables`."""
    own = variables.places()
    for place in own:
        current().touch(place, start)
    signal = _without_continue(body(item))
    for place in branches.dead_variables(own, variables, signal):
        current().assign(place, UNBOUND, start)
    return signal


def _length(count: Start, copies: int) -> str:
    if isinstance(count, ir.Value):
        return "Its length is known only when it runs."
    return f"Its length is {count:,}{', inside an unrolled loop' * (copies > 1)}."


def _unroll(
    iterable: Any,
    body: Callable[[Any], Any],
    variables: Variables,
    trips: int,
    reason: Error | None,
) -> Any:
    """`trips` is zero if it is not known."""
    iterator: Iterator[Any] = iter(iterable)
    trace = current()
    signal, start, done = None, trace.budget.operations, 0

    def trip(item: Any) -> Any:
        if item is DEAD:
            raise branches.Unreachable
        return _without_continue(body(item))

    while (running := _running(signal)) is not False and running is not ir.FALSE:
        if containers.is_open(iterable):
            rest = functools.partial(_follow, iterable, done, body, variables)
            return branches.then(signal, rest, variables)
        sources = untraced_callers.drawn_on(iterator)
        if any(map(containers.is_open, sources)):
            raise indexed_iterables.Changed
        if isinstance(running, ir.Value):
            item = _advance(iterator, running)
            trace.spent |= {id(x): x for x in sources if type(x) is not list}
        else:
            item = next(iterator, UNBOUND)
        if item is UNBOUND:
            break
        signal = branches.then(signal, functools.partial(trip, item), variables)
        done += 1
        trace.budget.check_unrolling(start, done, max(trips, done + 1), reason)
    return signal


def _advance(iterator: Iterator[Any], running: ir.Value) -> Any:
    """The next item, for the paths where a loop is `running`.

    It is taken on every path, since a branch may be traced twice. The others undo what that wrote.
    """
    trace, nodes = current(), current_scope().nodes
    before = len(nodes)
    with trace.region(Region(conditional=True)) as region:
        item = branches.run_path(lambda: next(iterator, UNBOUND))
    trace.conditional.frozen |= region.frozen
    if any(node.has_effects for node in nodes[before:]):
        raise TraceError(
            "This iterator prints, and the data decides how far it gets.", hint="Print in the loop."
        )

    def undo() -> None:
        for place, value in reversed(region.journal.items()):
            trace.assign(place, value)

    if region.journal:
        branches.branch(running, lambda: None, undo)
    return item


def _follow(items: list[Any], first: int, body: Callable[[Any], Any], variables: Variables) -> Any:
    """A loop over a list that may change meanwhile, as a queue does."""
    if type(items) is not list:
        raise indexed_iterables.Changed
    trace = current()
    hooks, position = trace.outside.hooks, Entry(trace.made({"position": first}), "position")

    def step() -> Any:
        here = position.get()
        trace.assign(position, here + 1, trace.birth(position.owner))
        return body(hooks.item(items, here))

    return _repeat(lambda: position.get() < hooks.callee(len)(items), step, variables)


def while_(
    test: Thunk, body: Thunk, otherwise: Thunk | None, inside: Variables, outside: Variables
) -> Any:
    return _finish(_repeat(test, body, inside), otherwise, outside)


def _repeat(test: Thunk, body: Thunk, inside: Variables) -> Any:
    endless = True

    def tested() -> Any:
        nonlocal endless
        outcome = test()
        endless = endless and outcome is True
        return outcome

    def trip(i: Start) -> tuple[Any, Any]:
        signal = _without_continue(body())
        live = inside._replace(returned=inside.through)
        return signal, branches.truth(
            branches.branch(_running(signal), tested, lambda: False, live)
        )

    signal, go = None, branches.truth(tested())
    trips, nodes, start, reason = 0, len(current_scope().nodes), current().budget.operations, None
    while go is not False:
        costly = len(current_scope().nodes) - nodes > UNROLLED_NODES or trips > PYTHON_TRIPS
        if go is not True or (costly and reason is None):
            try:
                signal = roll(
                    PendingLoop(trip, inside, go=ir.TRUE if go is True else go, signal=signal)
                )
                why = "It is long." if go is True else "The data decides when it ends."
                current().decide(rolled=True, reason=why)
                break
            except Error as error:
                if go is not True:
                    raise
                reason = error
        signal, go = trip(trips)
        trips += 1
        current().budget.check_unrolling(start, trips, trips + 1, reason)
    else:
        current().decide(rolled=False, reason=reason.what if reason else _length(trips, 1))
    return _never_through(signal) if endless else signal
