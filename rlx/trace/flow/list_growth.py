"""Habits of loops that are worth seeing through: building lists, and swapping buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays import indexing
from rlx.trace.arrays.storage import Doubt
from rlx.trace.arrays.tracer import Kind, Tracer, new_array
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.python_state import Cell, Contents, Entry
from rlx.trace.core.state import Place, Register, current, now
from rlx.trace.flow import branches, growing_lists
from rlx.trace.flow.growing_lists import Uneven
from rlx.trace.flow.joins import signature_of

#: Runs trip number `i`, and returns the body's signal and whether another trip may follow.
Trip = Callable[[Start], tuple[Any, Any]]
#: What each place that a trip wrote held before it and after it.
Changes = dict[Place, tuple[Any, Any]]

#: A list of fewer rows is better built by unrolling, which keeps known values known.
FEWEST_ROWS = 16
#: A loop that may make this many trips counts as one with no limit.
_UNLIMITED_TRIPS = 1 << 31
#: The room for what a loop with no limit appends to a list, in items and in bytes.
MOST_ROWS, MOST_BYTES = 1 << 16, 1 << 26
#: A trip may append at more places than the first that is met, so a list gets this much more room.
SPARE_ROOM = 4
#: The room for what branches append to a list outside a While.
BRANCH_ROWS, BRANCH_BYTES = 256, 1 << 20

Appended = list[tuple[list[Any], list[Any]]]


def appended(changes: Changes) -> Appended:
    """The lists that a trip has extended, each with its new items."""
    return [
        (place.owner, list(after.children[len(before.children) :]))
        for place, (before, after) in changes.items()
        if isinstance(place, Contents)
        and containers.can_grow(place.owner)
        and len(after.children) > len(before.children)
    ]


def make_room(growth: branches.GrowthError) -> bool:
    """Let a branch change a list's length, unless a loop around it will. Says if it has."""
    items = growth.place.owner
    if current().is_carried(items):
        return False
    lists = appended({growth.place: (growth.place.get(), growth.longest)})
    if not lists or containers.is_open(items):
        return absorb(growth)
    new = lists[0][1]
    growing_lists.open_rows(
        items, new[-1], lambda size: max(_spare(size), _count(new)), strict=False
    )
    return True


def absorb(growth: branches.GrowthError) -> bool:
    """Let a list lose the items that it has now. Says if that has changed anything."""
    items = growth.place.owner
    if containers.is_window(items) and not containers.is_open(items):
        growing_lists.open_window(items, growth.longest.children[-1])
        return True
    if possible := containers.can_grow(items) and len(items) > containers.is_open(items):
        growing_lists.absorb(items, _spare)
    return possible


def _spare(size: int) -> int:
    return min(max(BRANCH_BYTES // max(size, 1), SPARE_ROOM), BRANCH_ROWS)


def _count(new: list[Any]) -> int:
    return sum(growing_lists.capacity(x) if isinstance(x, containers.Tail) else 1 for x in new)


def _room(trips: int, each: int, size: int) -> int:
    """The rows that a loop gets, if a trip seems to append `each` items of `size` bytes."""
    wanted, unlimited = trips * each + 1, min(MOST_ROWS, MOST_BYTES // max(size, 1))
    return (
        max(wanted, min(SPARE_ROOM * wanted, unlimited)) if trips < _UNLIMITED_TRIPS else unlimited
    )


def _has_most_room(last: containers.Tail) -> bool:
    return growing_lists.capacity(last) >= _room(
        _UNLIMITED_TRIPS, 1, growing_lists.row_bytes(last.model)
    )


def enlarge(changes: Changes, trips: int) -> bool:
    """Give a loop room in the ragged lists that it changes, if no other path has them too."""
    trace = current()
    lists = [
        place.owner
        for place in changes
        if isinstance(place, Contents)
        and containers.is_open(place.owner)
        and not place.owner[-1].model.is_sized
        and trace.birth(place.owner) >= trace.conditional.start
        and (trips < _UNLIMITED_TRIPS or not _has_most_room(place.owner[-1]))
    ]
    for items in lists:
        growing_lists.enlarge(items, functools.partial(_room, trips, 1))
    return bool(lists)


def collect_evenly(lists: Appended, trip: Trip, trips: int, run: Callable[[Trip], Any]) -> Any:
    """Run a loop whose every trip appends as many items, which the lists then have as views."""
    tables = all(
        type(x) is int or getattr(x, "python_type", None) is int for _, new in lists for x in new
    )
    if trips < FEWEST_ROWS or tables:
        raise TraceError("A list grows in this loop.", hint="Assign into an array instead.")
    for items, new in lists:
        growing_lists.open_rows(items, new[0], lambda _, new=new: trips * len(new), strict=True)  # type: ignore[misc]

    def even(i: Any) -> tuple[Any, Any]:
        before = [indexing.integer(items[-1].count) for items, _ in lists]
        signal, going = trip(i)
        for (items, new), count in zip(lists, before):
            expected = integers.linear((1, count), (1, len(new)))
            if going is not True or not integers.same(indexing.integer(items[-1].count), expected):
                raise Uneven("How many items a trip appends depends on the path taken.")
        return signal, going

    signal = run(even)
    for items, new in lists:
        growing_lists.close_rows(items, trips * len(new))
    return signal


def collect(
    lists: Appended, trips: int, variables: branches.Variables, run: Callable[[], Any]
) -> Any:
    """Run a loop of at most `trips`. Its lists stay ragged unless constants decide the lengths."""
    counts: list[int | None] = [None] * len(lists)

    def attempt() -> Any:
        for (items, new), count in zip(lists, counts):

            def room(size: int, each: int = _count(new), count: int | None = count) -> int:
                return count or _room(trips, each, size)

            growing_lists.open_rows(items, new[-1], room, strict=False)
        return run()

    with contextlib.suppress(Uneven), branches.tentatively(variables):
        signal = attempt()
        counts = [
            growing_lists.counted(items[-1]) if trips < _UNLIMITED_TRIPS else None
            for items, _ in lists
        ]
        if all(count is None for count in counts):
            return signal
        raise Uneven("Less room will do.")
    signal = attempt()
    for (items, _), count in zip(lists, counts):
        if count is not None:
            growing_lists.close_rows(items, count)
    return signal


def replaced_lists(changes: Changes) -> dict[Place, Any]:
    """The variables whose list a trip replaces by one of another size, each with an item."""
    found: dict[Place, Any] = {}
    for place, (before, after) in changes.items():
        options = [*options_of(before), *options_of(after)]
        are_lists = isinstance(place, Cell | Entry) and all(type(x) is list for x in options)
        if are_lists and len(set(map(signature_of, options))) > 1:
            found[place] = next(x[-1] for x in reversed(options) if x)
    return found


def relisting(lists: dict[Place, Any], trip: Trip, variables: branches.Variables) -> Trip:
    """A trip that starts and ends with the lists as rows of one kind: copies, and so frozen."""
    trace = current()
    models: dict[Place, containers.Tail] = {}

    def copy(place: Place, items: list[Any]) -> list[Any]:
        new = trace.made([])
        room = functools.partial(_room, _UNLIMITED_TRIPS, 1)
        growing_lists.open_rows(new, models.get(place, lists[place]), room, strict=False)
        models[place], new[0].model.is_sized = new[0], True
        trace.outside.hooks.list_methods.extend(new, items)
        trace.doubles |= {id(x): (x,) for x in (items, new)}
        return new

    def settle() -> None:
        for place in lists:
            if place not in variables.places():
                trace.touch(place)
            place.set(branches.split(place.get(), functools.partial(copy, place)))

    def relist(i: Start) -> tuple[Any, Any]:
        outcome = trip(i)
        settle()
        return outcome

    settle()
    return relist


def rotation(changes: Changes) -> dict[Place, Place]:
    """If a trip only permutes some variables' arrays: for each, the one whose array it gets."""
    holders: dict[int, Place] = {
        id(before): place
        for place, (before, after) in changes.items()
        if isinstance(place, Cell | Entry) and isinstance(before, Tracer) and after is not before
    }
    turn = {
        place: holders[id(after)]
        for place in holders.values()
        if id(after := changes[place][1]) in holders
    }
    given = [changes[place][0] for place in turn]
    simple = all(
        x.kind is Kind.ARRAY and x.writeable and not x.storage.links and not x.storage.twins
        for x in given
    )
    alike = len({(x.dtype, x.dims, x.map.strides) for x in given}) == 1
    distinct = len({x.storage for x in given}) == len(given)
    return turn if simple and alike and distinct and set(turn) == set(turn.values()) else {}


def _refers_to(value: Any, given: Iterable[Tracer]) -> bool:
    """Whether `value` may keep a view of one of the arrays, which would not follow their swaps."""
    storages = {x.storage for x in given}
    if isinstance(value, Either):
        return _refers_to(options_of(value), given)
    if isinstance(value, Tracer):
        return value.storage in storages or bool(value.storage.links or value.storage.twins)
    return containers.container_of(value) is not None and any(
        _refers_to(x, given) for x in containers.leaves(value)
    )


@contextlib.contextmanager
def rotating(
    turn: dict[Place, Place], trip: Trip, count: Start | None, variables: branches.Variables
) -> Iterator[Trip]:
    """A trip that swaps the contents of private arrays, which costs nothing, in place of the names.

    The real arrays are out of bounds meanwhile, and get their contents back at the end.
    """
    trace, real = current(), {place: place.get() for place in turn}
    private = {place: new_array(x.value, x.dims, x.map.strides) for place, x in real.items()}
    contents = {x.storage: x.storage.read() for x in real.values()}
    orders = [{place: place for place in turn}]
    while (order := {place: orders[-1][source] for place, source in turn.items()}) != orders[0]:
        orders.append(order)
    turns, born = Register(ir.index(0)), now()
    refusal = TraceError("The buffers that this loop swaps are used in other ways too.")

    def assign(arrays: dict[Place, Any]) -> None:
        for place, array in arrays.items():
            if place not in variables.places():
                trace.touch(place)
            place.set(array)

    def rotate(i: Start) -> tuple[Any, Any]:
        written = trace.regions[-1].journal
        outcome = trip(i)
        unread = branches.dead_variables(variables.places(), variables, None)
        kept = [place.get() for place in written if place not in turn and place not in unread]
        swapped = all(place.get() is private[source] for place, source in turn.items())
        if not swapped or _refers_to([outcome[0], kept], private.values()):
            raise refusal
        values = {place: place.get().value for place in turn}
        for place, array in private.items():
            array.storage.replace(values[place])
        assign(private)
        trace.assign(turns, (turns.value + 1) % len(orders), born)
        return outcome

    def restore(position: int) -> None:
        """Give each name the real array that it has after `position` turns, or after more."""

        def settle() -> None:
            for place, source in orders[position].items():
                real[source].store(private[place].value)
            assign({place: real[source] for place, source in orders[position].items()})

        reached = position + 1 == len(orders) or ops.equal(final, position)
        branches.branch(reached, settle, lambda: restore(position + 1), variables)

    assign(private)
    for storage in contents:
        storage.replace(Doubt(refusal))
    yield rotate
    for storage, value in contents.items():
        storage.replace(value)
    final = turns.value if count is None else ir.index(count % len(orders))
    restore(0)
