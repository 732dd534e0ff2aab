"""The strategy for `frontier = later`, where each trip binds a variable to a list of another size.

A While can carry lists of one format only. So the variable's lists are moved (see `core/moves.py`),
and each gets a tail of that format. Where they cannot be, each becomes a boxed list instead. If it
has to be copied for that, neither it nor its copy may change afterwards.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from rlx import ir
from rlx.errors import Error, user_source
from rlx.trace.arrays.tracer import new_array
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers, moves
from rlx.trace.core.known import insist
from rlx.trace.core.members import Pool
from rlx.trace.core.path_dependent import options_of
from rlx.trace.core.placeholders import (
    Sealed,
    Tail,
    has_tail,
    is_growing,
    is_pooled,
)
from rlx.trace.core.python_state import Cell, Contents, Entry, is_variable, will_change
from rlx.trace.core.state import UNBOUND, Place, current
from rlx.trace.flow import branches, growing_lists
from rlx.trace.flow.loop_passes import Diagnosis, Retry, Rolled, TripEnd
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_items import are_alike
from rlx.trace.flow.signatures import signature_of

#: With tuples of fewer lengths than this, a variable may yet settle on being one of them.
_FEWEST_LENGTHS = 3
_LISTS = (list, deque)
#: A later pass may show more such lists, but a dict that each pass makes anew would without end.
_MOST_ROUNDS = 4


class _Spot(NamedTuple):
    """A variable, and the way down to a list among the dicts and tuples that it holds."""

    place: Cell | Entry | Contents
    path: tuple[int, ...] = ()
    #: How many mutable containers are on the way, with the list itself.
    level: int = 1

    def lists_in(self, value: Any) -> list[Any]:
        return [x for spot, x in _contents(_Spot(self.place), value) if spot == self]


def _contents(spot: _Spot, value: Any) -> Iterator[tuple[_Spot, Any]]:
    """All that `value` may be, and what its plain dicts and its tuples hold."""
    for x in options_of(value):
        yield spot, x
        is_dict = type(x) is dict and spot.level < moves.DEEPEST
        if (is_dict or isinstance(x, tuple)) and (container := containers.container_of(x)):
            for i, child in enumerate(container.split(x)[1]):
                yield from _contents(
                    _Spot(spot.place, (*spot.path, i), spot.level + is_dict), child
                )


def carry_replaced_lists(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    trace, loop = current(), diagnosis.loop
    examples = {x: y for x, y in _replaced_lists(diagnosis).items() if x not in loop.replaced}
    if not examples or loop.applied.count(carry_replaced_lists) == _MOST_ROUNDS:
        return None
    is_counted = loop.go is ir.TRUE and not any(
        x.path or _is_carried(y) for x, y in examples.items()
    )
    is_size = trace.guards.example(limit := ir.index(loop.limit)) is not None and not loop.is_static
    if is_counted and not is_size and not trace.packs(0) and insist(limit) is not None:
        return None  # The loop can unroll, which is better, as the lengths then stay known.
    lists = {x: y for x, y in examples.items() if type(y) in _LISTS and not is_pooled(y)}
    moves.prefer((x.place.name, x.level) for x in lists)
    moved = {
        x: _own_format(x, y) for x, y in lists.items() if moves.levels(x.place.name) >= x.level
    }
    others = {x: y for x, y in examples.items() if x not in moved and type(y) is not deque}
    boxed = {x: _carried_format(like) for x, like in others.items() if not x.path}
    if not (moved or boxed):
        return None
    for format in boxed.values():
        format.room.tighten()  # Where paths meet, they choose between whole rooms.

    def give_formats() -> None:
        for spot, format in moved.items():
            branches.merge_containers(spot.place, loop.variables)
            for items in spot.lists_in(spot.place.get()):
                _give_tail(format, spot.place.name, items, None)
        for spot, format in boxed.items():
            copy = functools.partial(_copied, format, examples[spot])
            loop.variables.assign(spot.place, branches.split(spot.place.get(), copy))

    def trip(i: Start) -> TripEnd:
        end = loop.trip(i)
        give_formats()
        return end

    def before_meeting(journal: Mapping[Place, Any]) -> None:
        outer(journal)
        rebound = (x for x in moved if journal.get(x.place, now := x.place.get()) is not now)
        for spot, room in [(x, _tail_of(x.lists_in(journal[x.place]), moved[x])) for x in rebound]:
            for items in spot.lists_in(spot.place.get()):
                _give_tail(moved[spot], spot.place.name, items, room)

    outer, trace.before_meeting = trace.before_meeting, before_meeting
    try:
        give_formats()
        return Rolled(retry(loop._replace(trip=trip, replaced=(*loop.replaced, *examples))))
    except Error:
        for spot in () if False in trace.packed else moved:  # Else another way may help.
            moves.give_up(spot.place.name)
        raise
    finally:
        trace.before_meeting = outer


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


def _tail_of(lists: list[Any], format: RowFormat) -> Tail | None:
    """One of this `format` that is all of one of the `lists`."""
    tails = (x[0] for x in lists if has_tail(x) and len(x) == 1)
    return next((x for x in tails if x.format is format), None)


def _give_tail(format: RowFormat, variable: str, items: Any, room: Tail | None) -> None:
    """Leave a list or a deque with just a tail of this `format`, which has all of its items.

    The rows go over those of a `room` that is no longer needed, so that no path copies all of one.
    """
    if type(items) not in _LISTS:
        return
    if not moves.is_movable(items):
        moves.give_up(variable)
    if _tail_of([items], format):
        return
    blanks = room.stacks if room else format.empty_stacks(format.boxed_rows)
    new = current().made([Tail(format, 0, 0, *(new_array(x.value, x.dims) for x in blanks))])
    source = items if is_growing(items) else [*items]
    RowFormat.visit(source, lambda _, item: growing_lists.append(new, item))
    will_change(items)
    items.clear()
    items.extend(new)


def _own_format(spot: _Spot, like: Any) -> RowFormat:
    return RowFormat.carried([*like], (user_source(), spot.place.name, spot.path))


def _carried_format(like: Any) -> RowFormat:
    """One for all of a loop's lists, or tuples, that are like this. Variables may swap them."""
    if type(like) is list:
        return like[-1].format if _is_carried(like) else RowFormat.carried(like, user_source())
    last = like.contents[-1] if isinstance(like, Sealed) else like[-1]
    item = last.format.item if type(last) is Tail else last
    return RowFormat.shared(item, (user_source(), tuple), boxes=False)


def _is_carried(x: Any) -> bool:
    return has_tail(x) and x[-1].format.is_carried


def _replaced_lists(diagnosis: Diagnosis) -> dict[_Spot, Any]:
    """Where in the live variables a trip puts a list or a tuple of another size, each with one."""
    variables, held, found = diagnosis.loop.variables, dict[_Spot, list[Any]](), dict[_Spot, Any]()
    dead = variables.dead(variables.places(), None)
    for place, states in diagnosis.changes.items():
        if is_variable(place) and place not in dead:
            for spot, x in (pair for state in states for pair in _contents(_Spot(place), state)):
                held.setdefault(spot, []).extend([x] * (x is not UNBOUND and x is not None))
    for spot, options in held.items():
        classes = set(map(type, options))
        if spot.path and (len(set(map(id, options))) < 2 or classes.isdisjoint(_LISTS)):
            continue
        if classes in ({list}, {deque}):
            # A list that grows within a trip has another format on each pass.
            is_new = any(has_tail(x) and x[-1].format.born > diagnosis.start for x in options)
            varies = is_new or len(set(map(_sizes, options))) > 1
        elif Sealed.FOR[tuple] in classes and classes <= {tuple, Sealed.FOR[tuple]}:
            varies = len({_sizes(getattr(x, "contents", x)) for x in options}) > 1
        else:
            varies = classes == {tuple} and len(set(map(len, options))) >= _FEWEST_LENGTHS
        if varies:
            filled = (x for x in reversed(options) if isinstance(x, Sealed) or x)
            found[spot] = max(filled, key=lambda x: (is_pooled(x), _is_carried(x)))
    return found


def _sizes(items: list[Any]) -> Hashable:
    """Those of a list, and of the lists in its items, if one format may hold them all."""
    parts = containers.nodes(items) if are_alike([*items]) else [items]
    return tuple(signature_of(x) for x in parts if type(x) in _LISTS)
