"""The strategy for `frontier = later`, where each trip binds a variable to a list of another size.

A While can carry lists of one format only. So the variable's lists are moved (see `core/moves.py`),
and each gets a tail of that format. Where they cannot be, each becomes a boxed list instead. If it
has to be copied for that, neither it nor its copy may change afterwards.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping
from typing import Any

from rlx import ir
from rlx.errors import Error, user_source
from rlx.trace.arrays.tracer import new_array
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers, moves
from rlx.trace.core.members import Pool
from rlx.trace.core.path_dependent import options_of
from rlx.trace.core.placeholders import (
    Sealed,
    Tail,
    has_tail,
    is_growing,
    is_pooled,
)
from rlx.trace.core.python_state import Cell, Entry, will_change
from rlx.trace.core.state import UNBOUND, Place, current, insist
from rlx.trace.flow import branches, growing_lists
from rlx.trace.flow.loop_passes import Diagnosis, Retry, Rolled, TripEnd
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_items import are_alike
from rlx.trace.flow.signatures import signature_of

#: With tuples of fewer lengths than this, a variable may yet settle on being one of them.
_FEWEST_LENGTHS = 3


def carry_replaced_lists(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    trace, loop = current(), diagnosis.loop
    examples = {x: y for x, y in _replaced_lists(diagnosis).items() if x not in loop.replaced}
    if not examples:
        return None
    is_counted = loop.go is ir.TRUE and not any(map(_is_carried, examples.values()))
    is_size = trace.guards.example(limit := ir.index(loop.limit)) is not None and not loop.is_static
    if is_counted and not is_size and not trace.packs(0) and insist(limit) is not None:
        return None  # The loop can unroll, which is better, as the lengths then stay known.
    moves.prefer(
        x.name for x, like in examples.items() if type(like) is list and not is_pooled(like)
    )
    moved = {x: _own_format(x.name, like) for x, like in examples.items() if _moves(x, like)}
    boxed = {x: _carried_format(like) for x, like in examples.items() if x not in moved}
    for format in boxed.values():
        format.room.tighten()  # Where paths meet, they choose between whole rooms.

    def give_formats() -> None:
        for place, format in moved.items():
            branches.merge_containers(place, loop.variables)
            for items in options_of(place.get()):
                _give_tail(format, place.name, items, None)
        for place, format in boxed.items():
            copy = functools.partial(_copied, format, examples[place])
            loop.variables.assign(place, branches.split(place.get(), copy))

    def trip(i: Start) -> TripEnd:
        end = loop.trip(i)
        give_formats()
        return end

    def before_meeting(journal: Mapping[Place, Any]) -> None:
        outer(journal)
        rebound = (x for x in moved if x in journal and x.get() is not journal[x])
        for place, room in [(x, _tail_of(journal[x], moved[x])) for x in rebound]:
            for items in options_of(place.get()):
                _give_tail(moved[place], place.name, items, room)

    outer, trace.before_meeting = trace.before_meeting, before_meeting
    try:
        give_formats()
        return Rolled(retry(loop._replace(trip=trip, replaced=(*loop.replaced, *examples))))
    except Error:
        for place in () if False in trace.packed else moved:  # Else another way may help.
            moves.give_up(place.name)
        raise
    finally:
        trace.before_meeting = outer


def _moves(place: Cell | Entry, like: Any) -> bool:
    return type(like) in (list, collections.deque) and bool(moves.levels(place.name))


def _copied(format: RowFormat, like: Any, items: Any) -> Any:
    trace, growing_tuple = current(), Sealed.FOR[tuple]
    if type(items) in (tuple, growing_tuple):
        return growing_tuple(format.boxed(growing_tuple.for_row(items).contents, copy=True))
    if type(items) is not list:
        return items
    if is_pooled(like) and (pool := Pool.for_list(like, None, 0)):
        pool.home_of(items)
        return items
    is_own = trace.birth(items) and id(items) not in trace.doubles
    new = format.boxed(items, copy=bool(format.arrays) or not is_own)
    if new is not items:
        trace.doubles |= {id(x): (x,) for x in (items, new)}
        if trace.identities:
            trace.identities.give(new, trace.identities.of(items))
    return new


def _tail_of(items: Any, format: RowFormat) -> Tail | None:
    """One of this `format` that is all of a list which `items` may be."""
    tails = (x[0] for x in options_of(items) if has_tail(x) and len(x) == 1)
    return next((x for x in tails if x.format is format), None)


def _give_tail(format: RowFormat, variable: str, items: Any, room: Tail | None) -> None:
    """Leave a list or a deque with just a tail of this `format`, which has all of its items.

    The rows go over those of a `room` that is no longer needed, so that no path copies all of one.
    """
    if type(items) not in (list, collections.deque):
        return
    if not moves.is_movable(items):
        moves.give_up(variable)
    if _tail_of(items, format):
        return
    blanks = room.stacks if room else format.empty_stacks(format.boxed_rows)
    new = current().made([Tail(format, 0, 0, *(new_array(x.value, x.dims) for x in blanks))])
    source = items if is_growing(items) else [*items]
    RowFormat.visit(source, lambda _, item: growing_lists.append(new, item))
    will_change(items)
    items.clear()
    items.extend(new)


def _own_format(variable: str, like: Any) -> RowFormat:
    return RowFormat.carried([*like], (user_source(), variable))


def _carried_format(like: Any) -> RowFormat:
    """One for all of a loop's lists, or tuples, that are like this. Variables may swap them."""
    if type(like) is list:
        return like[-1].format if _is_carried(like) else RowFormat.carried(like, user_source())
    last = like.contents[-1] if isinstance(like, Sealed) else like[-1]
    item = last.format.item if type(last) is Tail else last
    return RowFormat.shared(item, (user_source(), tuple), boxes=False)


def _is_carried(x: Any) -> bool:
    return has_tail(x) and x[-1].format.is_carried


def _replaced_lists(diagnosis: Diagnosis) -> dict[Cell | Entry, Any]:
    """The live variables that a trip gives a list or a tuple of another size, each with one."""
    variables, found = diagnosis.loop.variables, dict[Cell | Entry, Any]()
    dead = variables.dead(variables.places(), None)
    for place, (before, after) in diagnosis.changes.items():
        if not isinstance(place, Cell | Entry) or place in dead:
            continue
        options = [
            x
            for x in (*options_of(before), *options_of(after))
            if x is not UNBOUND and x is not None
        ]
        classes = set(map(type, options))
        if classes == {list} or (classes == {collections.deque} and moves.levels(place.name)):
            # A list that grows within a trip has another format on each pass.
            is_new = any(has_tail(x) and x[-1].format.born > diagnosis.start for x in options)
            varies = is_new or len(set(map(_sizes, options))) > 1
        elif Sealed.FOR[tuple] in classes and classes <= {tuple, Sealed.FOR[tuple]}:
            varies = len({_sizes(getattr(x, "contents", x)) for x in options}) > 1
        else:
            varies = classes == {tuple} and len(set(map(len, options))) >= _FEWEST_LENGTHS
        if varies:
            filled = (x for x in reversed(options) if isinstance(x, Sealed) or x)
            found[place] = max(filled, key=lambda x: (is_pooled(x), _is_carried(x)))
    return found


def _sizes(items: list[Any]) -> Hashable:
    """Those of a list, and of the lists in its items, if one format may hold them all."""
    parts = containers.nodes(items) if are_alike([*items]) else [items]
    return tuple(signature_of(x) for x in parts if type(x) in (list, collections.deque))
