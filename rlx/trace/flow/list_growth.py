"""Strategies for rolling a loop that changes the length of a list, by making it a growing list."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

from rlx.errors import TraceError
from rlx.ir import integers
from rlx.trace.arrays.tracer import Kind, depends_on_data
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.placeholders import Tail, is_box, is_window
from rlx.trace.core.python_state import Contents
from rlx.trace.core.state import Retrace, Unroll, current
from rlx.trace.flow import branches, list_room
from rlx.trace.flow.growing_lists import GrowingList, Uneven
from rlx.trace.flow.list_room import UNLIMITED_TRIPS, Extension, loop_room
from rlx.trace.flow.loop_passes import Diagnosis, PendingLoop, Retry, Rolled, TripEnd
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_items import are_alike, is_collection
from rlx.trace.flow.signals import Signal

#: A list of fewer items is better built by unrolling, which keeps known values known.
FEWEST_ROWS = 16
#: A list of this many items stays in its arrays, as making each a value takes time to compile.
FEWEST_PACKED = 256


class _TooMuchRoom(Retrace):
    """A list's final length has turned out to be a constant, so it can get just that many rows."""


def seems_even(diagnosis: Diagnosis) -> bool:
    """Whether each trip seems to append as many items, which fixes the lists' final lengths."""
    return bool(diagnosis.extensions) and diagnosis.makes_every_trip and diagnosis.is_first_pass


def collect_appends(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    """Give each plain list that the body appends to a tail, with room for all the trips."""
    loop, extensions = diagnosis.loop, diagnosis.extensions
    if not extensions:
        return None
    if loop.applied.count(collect_appends) > list_room.MOST_LISTS:
        raise TraceError("Each trip of this loop extends another list.", hint="Make it with `[]`.")
    nested = any(isinstance(x, Tail) for _, new in extensions for x in new)
    if seems_even(diagnosis) and not nested:
        with contextlib.suppress(Uneven), branches.tentatively(loop.variables):
            return Rolled(_collect_evenly(diagnosis, retry))
    return Rolled(_collect(loop, extensions, retry))


def _collect_evenly(diagnosis: Diagnosis, retry: Retry) -> Signal:
    """Each list gets exactly its rows. If short, it is then plain again, with views as items."""
    loop, extensions = diagnosis.loop, diagnosis.extensions
    trips, added = loop.most_trips, [x for _, new in extensions for x in new]
    has_lists = any(
        is_collection(x)
        or (type(x) is list and (not x or GrowingList.of(x) or len(x) >= FEWEST_ROWS))
        for x in added
    )
    most = sum(len(items) + trips * len(containers.leaves(new)) for items, new in extensions)
    is_long = most >= FEWEST_PACKED or (has_lists and trips >= FEWEST_ROWS)
    packs = (
        current().packs(math.inf)
        if is_long
        else (has_lists or current().lookups > 0) and current().packs(0)
    )
    # A list of Python ints is usually a table of sizes or indices, which have to stay known.
    are_ints = all(type(x) is int or getattr(x, "python_type", None) is int for x in added)
    is_table = are_ints and not any(map(depends_on_data, added))
    is_brief = trips < FEWEST_ROWS and current().budget.can_repeat(trips * diagnosis.operations)
    if not packs and (is_brief or is_table):
        raise Unroll("A list grows in this loop.", hint="Assign into an array instead.")

    def start(items: Any, new: list[Any]) -> tuple[GrowingList, int]:
        like = (
            RowFormat.shared(new[0], current().origin(items), boxes=has_lists) if packs else new[0]
        )
        return GrowingList.start(items, like, lambda _: trips * len(new), strict=not packs), len(
            new
        )

    lists = [start(*extension) for extension in extensions]

    def even_trip(i: Start) -> TripEnd:
        if any(is_box(growing.items[-1]) for growing, _ in lists):
            raise Uneven("A list that this loop extends is put in another container.")
        for growing, each in lists:
            growing.recount(integers.linear((each, i), (-each, loop.first)))
        end = loop.trip(i)
        for growing, each in lists:
            expected = integers.linear((each, i), (each, 1 - loop.first))
            if end.going is not True or not integers.same(growing.row_count(), expected):
                raise Uneven("How many items a trip appends depends on the path taken.")
        return end

    signal = retry(loop._replace(trip=even_trip, packs=loop.packs or (packs and is_table)))
    for growing, each in lists:
        if not packs:
            growing.close(trips * each)
            continue
        growing.recount(trips * each)
        # Every later branch and loop that extends the list would go over its fixed items.
        are_numbers = all(getattr(x, "kind", None) is Kind.SCALAR for x in growing.fixed)
        is_worthwhile = are_numbers or growing.fixed_count == each * loop.first
        if is_worthwhile and are_alike([*growing.fixed, *added]):
            GrowingList.absorb(growing.items)
    return signal


def _collect(loop: PendingLoop, extensions: list[Extension], retry: Retry) -> Signal:
    """The lists stay growing ones, but for those whose final length follows from constants."""
    trips = loop.most_trips

    def start(extension: Extension, count: int | None = None) -> GrowingList:
        def room(format: RowFormat) -> int:
            return count or loop_room(trips, extension.most_added, format)

        return GrowingList.start(extension.items, extension.new[-1], room)

    with contextlib.suppress(_TooMuchRoom), branches.tentatively(loop.variables):
        lists = list(map(start, extensions))
        signal = retry(loop)
        counts = [x.constant_row_count() if trips < UNLIMITED_TRIPS else None for x in lists]
        if all(count is None for count in counts):
            return signal
        raise _TooMuchRoom
    lists = list(map(start, extensions, counts))
    signal = retry(loop)
    for growing, count in zip(lists, counts):
        if count is not None:
            packs = count >= FEWEST_PACKED and current().packs(math.inf)
            (growing.recount if packs else growing.close)(count)
    return signal


def slide_window(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    """Keep a deque with a `maxlen` as a ring of rows. It ends up plain if its length is known."""
    loop, growth = diagnosis.loop, diagnosis.growth
    if not growth or not is_window(growth.container) or GrowingList.of(growth.container):
        return None
    if loop.is_static and loop.most_trips < FEWEST_ROWS:
        raise Unroll(growth.what, hint=growth.hint)
    window = GrowingList.absorb_window(growth.container, growth.longest.children[-1])
    signal = retry(loop)
    if loop.is_static and (count := window.constant_row_count()) is not None:
        window.close(count)
    return Rolled(signal)


def absorb_fixed_items(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    """Move all of a list into its tail, if the body removes or moves items that it had before."""
    if not diagnosis.growth or not list_room.absorb(diagnosis.growth):
        return None
    return Rolled(retry(diagnosis.loop))


def enlarge_lists(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    """Add room for this loop's trips to the lists that were growing ones before it."""
    trace, loop = current(), diagnosis.loop
    if collect_appends in loop.applied or enlarge_lists in loop.applied:
        return None
    room = functools.partial(loop_room, loop.most_trips, 1)
    changed = (GrowingList.of(x.owner) for x in diagnosis.changes if isinstance(x, Contents))
    lists = [
        growing
        for growing in changed
        if growing
        and not (growing.format.is_sized or growing.format.room.is_tight)
        # A list from outside the enclosing branch or loop must keep its size, to be merged there.
        and trace.birth(growing.items) >= trace.conditional.start
        and (loop.most_trips < UNLIMITED_TRIPS or growing.capacity < room(growing.format))
    ]
    for growing in lists:
        growing.enlarge(room)
    return Rolled(retry(loop)) if lists else None
