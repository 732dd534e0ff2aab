"""Loops: run in Python while that is cheap or necessary, and else rolled into a While."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlx import ir
from rlx.errors import Error
from rlx.ir import ops
from rlx.ir.builder import current_scope
from rlx.trace import control, natives, series, trees
from rlx.trace.control import BREAK, CONTINUE, Thunk, Variables
from rlx.trace.either import Either, either, options_of
from rlx.trace.joins import signature_of
from rlx.trace.places import DEAD
from rlx.trace.rolling import PYTHON_TRIPS, Loop, roll
from rlx.trace.state import current, insist, peek
from rlx.trace.views import Start

#: Loops unroll while the trip counts of those around a statement multiply to no more than this.
UNROLLED_TRIPS = 4
#: A `while` whose condition is known runs in Python until it has emitted this many nodes.
UNROLLED_NODES = 48


class Comprehension(NamedTuple):
    """A comprehension as nested loops: `run(visit)` calls `visit` on each item until it signals."""

    run: Callable[[Callable[[Any], Any]], Any]


def each(iterable: Any, body: Callable[[Any], Any]) -> Any:
    """A loop whose body assigns no variables."""
    if isinstance(iterable, Comprehension):
        return iterable.run(body)
    return for_(iterable, body, None, control.NO_VARIABLES, control.NO_VARIABLES)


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
    iterable = series.as_series(iterable) if trees.is_open(iterable) else natives.iterable(iterable)
    items, reason = series.as_series(iterable), None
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
            signal = roll(Loop(trip, variables, count))
            if isinstance(iterable, series.SeriesIterator):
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
    budget = current().budget
    signal, start, done, exhausted = None, budget.operations, 0, False

    def trip() -> Any:
        nonlocal exhausted
        item = next(iterator, DEAD)
        exhausted = item is DEAD
        return None if exhausted else _without_continue(body(item))

    while not exhausted and any(x is None for x in options_of(signal)):
        if isinstance(signal, Either):
            current().spent[id(iterator)] = iterator
        signal = control.then(signal, trip, variables)
        done += 1
        budget.check_unrolling(start, done, max(trips, done + 1), reason)
    return signal


def while_(
    test: Thunk, body: Thunk, otherwise: Thunk | None, inside: Variables, outside: Variables
) -> Any:
    endless = True

    def tested() -> Any:
        nonlocal endless
        outcome = test()
        endless = endless and outcome is True
        return outcome

    def trip(i: Start) -> tuple[Any, Any]:
        signal = _without_continue(body())
        live = inside._replace(returned=inside.through)
        return signal, control.truth(control.branch(_running(signal), tested, lambda: False, live))

    signal, go = None, control.truth(tested())
    trips, nodes, start, reason = 0, len(current_scope().nodes), current().budget.operations, None
    while go is not False:
        costly = len(current_scope().nodes) - nodes > UNROLLED_NODES or trips > PYTHON_TRIPS
        if go is not True or (costly and reason is None):
            try:
                signal = roll(Loop(trip, inside, go=ir.TRUE if go is True else go, signal=signal))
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
    return _finish(_never_through(signal) if endless else signal, otherwise, outside)
