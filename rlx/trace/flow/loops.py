"""`for` and `while`: each loop is *rolled* into a While, or *unrolled*, which runs it in Python.

A loop unrolls if it is short, or if it runs over Python objects. Any other is tried as a While
first. That can end in `Unroll`, or in a refusal that may hold only for a While, as when the loop's
index picks from a list of functions. The loop then unrolls after all, if its length is known.
"""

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
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import number
from rlx.trace.arrays.views import Start
from rlx.trace.core import cpython
from rlx.trace.core.guesses import Site
from rlx.trace.core.handles import END, Handle
from rlx.trace.core.known import inputs_of, insist, peek
from rlx.trace.core.members import Pool
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, is_boxed, is_growing
from rlx.trace.core.python_state import DEAD, Entry
from rlx.trace.core.state import (
    UNBOUND,
    Convert,
    HasNoData,
    Region,
    Unroll,
    current,
    is_tracing,
    now,
)
from rlx.trace.flow import branches, combinators, growing_lists, indexed_iterables, untraced_callers
from rlx.trace.flow.branches import Thunk
from rlx.trace.flow.growing_lists import GrowingList, ListOrDeque
from rlx.trace.flow.indexed_iterables import AdvancedInLoop, Series, SeriesIterator, is_resumed
from rlx.trace.flow.loop_passes import PADDED_TRIPS, PYTHON_TRIPS, PendingLoop, TripEnd
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.signals import (
    BREAK,
    NO_VARIABLES,
    Block,
    Return,
    Signal,
    Variables,
    jumped,
    ran_to_end,
    without_continue,
)
from rlx.trace.flow.while_loops import roll

#: A loop unrolls if its trip count, times those of the unrolled loops around it, is at most this.
UNROLLED_TRIPS = 4
#: A `while` whose condition is known runs in Python until it has emitted this many nodes.
UNROLLED_NODES = 48
#: Each lookup in a table is a loop to compile, so rolling is tried harder if there are this many.
UNROLLED_LOOKUPS = 24
#: So it is if a loop has any, or has been refused, and would unroll to this many operations.
UNROLLED_OPERATIONS = 3000
#: How far a `while` with host calls is unrolled at first.
GUESSED_TRIPS = 128

#: The rewritten body of a `for` loop, which takes the item.
Body = Callable[[Any], Signal]


class Comprehension(NamedTuple):
    """A comprehension or a generator as its nested loops, which can roll, unlike calls of `next`.

    `run(body)` calls `body` on each item, and stops when that returns a signal.
    """

    run: Callable[[Body], Signal]


def temporary(x: Any) -> Any:
    """`x`, the result of a call that one loop uses up; as a `Comprehension` if it can be one.

    A rewritten generator starts by asking `wants_loops`. If so, it yields its body as loops.
    """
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


def each(iterable: Any, body: Body) -> Signal:
    """A loop whose body assigns no variables."""
    return for_(iterable, body, None, NO_VARIABLES, NO_VARIABLES)


def extend(items: ListOrDeque, more: Any, function: Callable[[Any], Any] = lambda x: x) -> None:
    """`items.extend(map(function, more))`, as a loop that can roll."""
    may_be_itself = is_boxed(items) and any(
        is_boxed(x) and x[-1].format is items[-1].format for x in options_of(more)
    )
    source = concatenated(more) if more is items or may_be_itself else more
    each(source, lambda x: growing_lists.append(items, function(x)))


def _visit_items(items: list[Any], visit: Callable[[Start, Any], None]) -> None:
    each(combinators.make_enumerate(items), lambda x: visit(indexing.integer(x[0]), x[1]))


RowFormat.visit, RowFormat.split = _visit_items, branches.split
RowFormat.length_of = lambda x: growing.length() if (growing := GrowingList.of(x)) else len(x)


def concatenated(*iterables: Any) -> list[Any]:
    """A new list of all their items."""
    items = current().made([])
    for iterable in iterables:
        extend(items, iterable)
    return items


def fold(
    iterable: Any,
    step: Callable[[Any, Any], Any],
    start: Any,
    stop: Callable[[Any], Any] | None = None,
) -> Any:
    """`functools.reduce`, as a loop that can roll. It ends once `stop(running value)` is true."""
    running = new_variable("running", start)

    def body(item: Any) -> Signal:
        assign(running, step(running.get(), item))
        stops = stop is not None and branches.truth(stop(running.get()))
        return branches.branch(stops, lambda: Return(None), lambda: None)

    each(iterable, body)
    return running.get()


def new_variable(name: str, value: Any) -> Entry:
    """A variable for a loop of rlx's own, which a While carries as it does the user's."""
    return Entry(current().made({name: value}), name)


def assign(variable: Entry, value: Any) -> None:
    current().assign(variable, value, current().birth(variable.owner))


def for_(
    iterable: Any, body: Body, otherwise: Block | None, inside: Variables, outside: Variables
) -> Signal:
    """A `for` statement. `inside` describes its body, and `outside` all of it, with its `else`."""
    signal = branches.split(iterable, lambda items: iterate(items, body, inside), inside)
    return _finish(signal, otherwise, outside)


def _finish(signal: Signal, otherwise: Block | None, variables: Variables) -> Signal:
    """Run a loop's `else` where no `break` was reached. The `break` itself goes no further."""

    def after(x: Signal) -> Signal:
        return otherwise() if x is None and otherwise else None if x is BREAK else x

    if otherwise is None and all(x is None or x is BREAK for x in options_of(signal)):
        return None
    return branches.split(signal, after, variables)


def iterate(iterable: Any, body: Body, variables: Variables) -> Signal:
    if isinstance(iterable, Handle):
        return iterable.loop(body, variables)
    live = None
    if is_growing(iterable):
        live, iterable = (
            indexed_iterables.live_items(iterable),
            indexed_iterables.as_series(iterable),
        )
    elif isinstance(iterable, SeriesIterator) and not is_resumed(iterable):
        live = iterable.series.live
    if not live:
        return _iterate(iterable, body, variables)
    with contextlib.suppress(indexed_iterables.Changed), branches.tentatively(variables):
        return _iterate(iterable, body, variables)
    if isinstance(iterable, SeriesIterator):
        current().spent[id(iterable)] = iterable
    return _follow(live, 0, body, variables)


def _iterate(iterable: Any, body: Body, variables: Variables) -> Signal:
    if Keyed.of(iterable):
        iterable = indexed_iterables.as_series(iterable)
    series = iterable.series if isinstance(iterable, SeriesIterator) else iterable
    at_end = isinstance(series, Series) and not is_resumed(iterable) and series.at_end
    signal = _run_over(iterable, body, variables)
    return branches.then(signal, at_end, variables) if at_end else signal


def _run_over(iterable: Any, body: Body, variables: Variables) -> Signal:
    trace = current()
    if (method := branches.special(iterable, "__iter__")) and inspect.isgeneratorfunction(method):
        iterable = temporary(trace.made(method()))
    if isinstance(iterable, Comprehension):
        return iterable.run(functools.partial(_visit, body, variables, now()))
    if not is_resumed(iterable):
        iterable = untraced_callers.iterable(iterable)
    if is_resumed(iterable):
        return _resume(iterable, body, variables)
    is_known = (
        trace.is_plain_python and type(iterable) in (list, tuple) and not is_growing(iterable)
    )
    items = None if is_known else indexed_iterables.as_series(iterable)
    if items is None:
        trace.decide(rolled=False, reason="It runs over Python objects.")
        trips = len(iterable) if type(iterable) in (list, tuple) else 0
        return _unroll(iterable, body, variables, trips, None)
    count, reason = items.count, None
    if isinstance(count, ir.Value) and (known := peek(count)) is not None:
        count = int(known)

    def trip(i: Start) -> TripEnd:
        signal = without_continue(body(items.item(i)))
        return TripEnd(signal, ran_to_end(signal))

    if isinstance(count, ir.Value) or count * trace.unrolling > UNROLLED_TRIPS:
        is_short = isinstance(count, int) and count <= PADDED_TRIPS
        is_iterator = isinstance(iterable, SeriesIterator)
        try:
            with iterable.counted_on() if is_iterator else contextlib.nullcontext():
                signal = roll(PendingLoop(trip, variables, count, is_short=is_short))
        except AdvancedInLoop as advanced:
            return _step_by_step(iterable, advanced, body, variables)
        except (Unroll, Error) as obstacle:
            if not is_short and inputs_of(ir.index(count)) <= trace.pinnable:
                Pool.try_for_records()
            is_size = isinstance(count, ir.Value) and trace.guards.example(count) is not None
            may_pass = isinstance(obstacle, Error) and (
                trace.has_stand_ins or False in trace.packed
            )
            if is_size and may_pass and trace.keeps_sizes:
                trace.has_kept_a_size = True
                raise
            if (known := insist(ir.index(count))) is None:
                raise  # It may yet help to unroll a loop around this one.
            count, reason = int(known), obstacle
        else:
            if is_iterator:
                trace.spent[id(iterable)] = iterable
            trace.decide(rolled=True, reason=_describe_length(count, trace.unrolling))
            return jumped(signal) if count == ops.NO_LIMIT else signal
    assert isinstance(count, int)
    outer = trace.unrolling, trace.is_plain_python
    trace.unrolling *= max(count, 1)
    trace.is_plain_python |= isinstance(reason, HasNoData)
    try:
        trace.decide(rolled=False, reason=reason.what if reason else _describe_length(count, 1))
        return _unroll(iterable, body, variables, count * (count != ops.NO_LIMIT), reason)
    finally:
        trace.unrolling, trace.is_plain_python = outer


def _resume(iterator: SeriesIterator, body: Body, variables: Variables) -> Signal:
    """Loop over what is left of an iterator, which then goes on from where the loop has ended."""
    rest = iterator.rest()
    try:
        with iterator.counted_on(), branches.tentatively(variables):
            signal = iterate(rest, body, variables)
    except AdvancedInLoop as advanced:
        return _step_by_step(iterator, advanced, body, variables)
    return branches.then(signal, iterator.finish, variables)


def _step_by_step(
    iterator: SeriesIterator, advanced: AdvancedInLoop, body: Body, variables: Variables
) -> Signal:
    if advanced.iterator is not iterator:
        raise advanced
    return _repeat(iterator.has_more, lambda: body(iterator.take()), variables)


def over_answers(ask: Thunk, body: Body, variables: Variables) -> Signal:
    """Loop over what `ask` gives, until that is `END`."""
    item = new_variable("item", None)

    def has_item() -> Any:
        assign(item, found := ask())
        return number(found.holds(lambda x: x is not END)) if isinstance(found, Either) else False

    return _repeat(has_item, lambda: body(item.get().only(lambda x: x is not END)), variables)


def _visit(body: Body, variables: Variables, start: int, item: Any) -> Signal:
    """Run a loop's body inside the loops and branches of the generator that it draws on.

    Those do not know which variables the body assigns, so they are told here.
    """
    own = variables.places()
    for place in own:
        current().touch(place, start)
    signal = without_continue(body(item))
    for place in variables.dead(own, signal):
        current().assign(place, UNBOUND, start)
    return signal


def _describe_length(count: Start, copies: int) -> str:
    if isinstance(count, ir.Value):
        return "Its length is known only when it runs."
    return f"Its length is {count:,}{', inside an unrolled loop' * (copies > 1)}."


def _unroll(
    iterable: Any, body: Body, variables: Variables, trips: int, reason: Unroll | Error | None
) -> Signal:
    """`trips` is zero if it is not known. `reason` is what kept the loop from rolling."""
    iterator: Iterator[Any] = iter(iterable)
    trace = current()
    signal: Signal = None
    start, done, lookups = trace.budget.operations, 0, trace.lookups
    may_stop = not reason

    def trip(item: Any) -> Signal:
        if item is DEAD:
            raise branches.Unreachable
        with trace.budget.repeating(trips):
            return without_continue(body(item))

    while (running := ran_to_end(signal)) is not False and running is not ir.FALSE:
        if is_growing(iterable):  # The trips so far have made it one.
            if not (live := indexed_iterables.live_items(iterable)):
                raise indexed_iterables.Changed
            rest = functools.partial(_follow, live, done, body, variables)
            return branches.then(signal, rest, variables)
        sources = cpython.sources_of(iterator)
        if any(map(GrowingList.of, sources)):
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
        has_lookups = (trace.lookups - lookups) * trips > UNROLLED_LOOKUPS * done
        likely = (trace.budget.operations - start) * trips / done
        if may_stop and trips - done > UNROLLED_TRIPS and not trace.budget.can_repeat(likely):
            if later := indexed_iterables.later_numbers(iterable, done):
                rest = functools.partial(iterate, later, body, variables)
                return branches.then(signal, rest, variables)
            may_stop = False  # To ask again would go over all the items on each trip.
        is_long = likely > UNROLLED_OPERATIONS
        if trips > UNROLLED_TRIPS and (has_lookups or (is_long and trace.lookups > lookups)):
            trace.try_packing_all()
        if trips > UNROLLED_TRIPS and is_long and isinstance(reason, Error):
            trace.try_other_ways(reason)
        trace.budget.check_unrolling(start, done, max(trips, done + 1), reason)
    return signal


def _advance(iterator: Iterator[Any], running: ir.Value) -> Any:
    """The next item, for a loop that is `running` on some paths and has ended on others.

    `next` cannot go inside a branch, which may be traced twice. So it runs on every path, and what
    it wrote is undone on those where the loop has ended.
    """
    trace, nodes = current(), current_scope().nodes
    before = len(nodes)
    try:
        with trace.region(Region(conditional=True)) as region:
            item = branches.run_path(lambda: next(iterator, UNBOUND))
    except Convert:
        what = "This iterator changes a container where the data decides how far it gets."
        raise TraceError(what, hint="Change it in the loop.") from None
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


def _follow(items: indexed_iterables.Live, first: int, body: Body, variables: Variables) -> Signal:
    """Loop from position `first` over a list that the body changes, as it might a queue."""
    position = new_variable("position", first)

    def step() -> Signal:
        here = position.get()
        assign(position, here + 1)
        return body(items.item(indexing.integer(here)))

    return _repeat(lambda: number(items.has(indexing.integer(position.get()))), step, variables)


def while_(
    test: Thunk, body: Block, otherwise: Block | None, inside: Variables, outside: Variables
) -> Signal:
    """A `while` statement. `inside` and `outside` are as for `for_`."""
    return _finish(_repeat(test, body, inside), otherwise, outside)


def _stop_until_reached(trips: int) -> None:
    """If a host call is guessed always to give one word, a loop that waits for another never ends.

    So the trace stops, until a run has shown that the loop really makes this many trips.
    """
    site = Site("the length of this loop")
    if trips >= (site.guess or 0):
        site.check(ir.FALSE, lambda: 2 * trips)
        raise branches.Unreachable


def _repeat(test: Thunk, body: Block, inside: Variables) -> Signal:
    """Run trips in Python while the condition is known and that is cheap, and roll the rest."""
    endless = True  # As `while True`, which only a jump or an error ends.

    def tested() -> Any:
        nonlocal endless
        outcome = test()
        endless = endless and outcome is True
        return outcome

    def trip(i: Start) -> TripEnd:
        signal = without_continue(body())
        # This branch gives a truth value, not a signal, and the loop goes on from it either way.
        live = inside._replace(returned=inside.through)
        going = branches.branch(ran_to_end(signal), tested, lambda: False, live)
        return TripEnd(signal, branches.truth(going))

    signal: Signal = None
    go = branches.truth(tested())
    trips, nodes, start, reason = 0, len(current_scope().nodes), current().budget.operations, None
    while go is not False:
        costly = len(current_scope().nodes) - nodes > UNROLLED_NODES or trips > PYTHON_TRIPS
        if go is not True or (costly and (reason is None or trips == PADDED_TRIPS)):
            loop = PendingLoop(trip, inside, signal=signal, is_short=trips < PADDED_TRIPS)
            try:
                signal = roll(loop if go is True else loop._replace(go=go, is_short=False))
            except (Unroll, Error) as obstacle:
                if go is not True:
                    raise
                reason = obstacle
            else:
                why = "It is long." if go is True else "The data decides when it ends."
                current().decide(rolled=True, reason=why)
                break
        calls = current().world.calls
        signal, go = trip(trips)
        trips += 1
        if go is True and trips >= GUESSED_TRIPS and current().world.calls > calls:
            _stop_until_reached(trips)
        current().budget.check_unrolling(start, trips, trips + 1, reason)
    else:
        current().decide(rolled=False, reason=reason.what if reason else _describe_length(trips, 1))
    return jumped(signal) if endless else signal
