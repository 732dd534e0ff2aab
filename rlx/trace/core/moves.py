"""Containers that a variable drops on some paths only, as in `if full: batch = []`.

Where the paths meet, the variable gets a copy. That must not change, as another name for the old
container would not follow. Most often there is no such name. So in place of refusing a change, the
trace starts again and *moves* the contents to the copy, which leaves a `MovedAway` in the old
container. If anything comes upon that, the trace starts again with copies after all.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from rlx.trace.core import containers, cpython
from rlx.trace.core.members import CLASSES
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import MovedAway, is_boxed
from rlx.trace.core.state import NeedsValues, Trace, current

#: The classes that can hold a `MovedAway`, as they can any stand-in for their items.
_MOVABLE = (list, collections.deque, *CLASSES)
#: Containers that lie deeper than this in a variable stay where they are. Tuples do not count.
DEEPEST = 3


class _Note(NamedTuple):
    """Its guess is how many levels of a variable's containers move, or zero if that has failed."""

    variable: str
    #: How the trace keeps its containers. Each of the `Attempts` finds out anew.
    way: tuple[float, bool]


def _note(variable: str) -> _Note:
    return _Note(variable, (current().packs_from, current().by_reference))


def levels(variable: str) -> int:
    """How many levels of containers are moved, in the variables and attributes of this name."""
    return current().guesses.by_site.get(_note(variable), 0)


def _learn(variable: str, count: int) -> NoReturn:
    current().guesses.by_site[_note(variable)] = count
    raise NeedsValues(set())


def give_up(variable: str) -> NoReturn:
    _learn(variable, 0)


def give_up_all(trace: Trace) -> bool:
    """Call when every way has been refused. False if none has moved anything."""
    notes = trace.guesses.by_site
    used = [x for x in list(notes) if type(x) is _Note and notes[x]]
    notes.update(dict.fromkeys(used, 0))
    return bool(used)


def prefer(wanted: Iterable[tuple[str, int]]) -> None:
    """Start again with this many levels of each variable moved, unless moving has failed for it."""
    notes = current().guesses.by_site
    pairs = sorted(((_note(variable), count) for variable, count in wanted), key=lambda x: x[1])
    allowed = ((note, count) for note, count in pairs if notes.get(note) != 0)
    new = {note: count for note, count in allowed if count > notes.get(note, -1)}
    if new and current().packs(math.inf):
        notes.update(new)
        raise NeedsValues(set())


def _children(x: Any) -> Sequence[Any]:
    container = containers.container_of(x)
    return container.split(x)[1] if container else ()


def note_holder(variable: str, value: Any, level: int = 1, *, is_lasting: bool = True) -> None:
    """Call when a variable has been given what some paths have left in it.

    The result of a branch, such as a function's, counts as a variable that does not last.
    """
    trace = current()
    for x in options_of(value):
        origins = trace.doubles.get(id(x), ()) if type(x) in _MOVABLE else ()
        earlier = (trace.holders[id(y)][0] for y in (x, *origins) if id(y) in trace.holders)
        if level == 1 and is_lasting and any(map(levels, earlier)):
            prefer([(variable, 1)])  # As in `best = latest`, it takes over a container that moves.
        is_merged = origins or (type(x) in _MOVABLE and level <= levels(variable))
        if is_merged:
            trace.holders[id(x)] = variable, level, x
        for child in (
            _children(x) if isinstance(x, tuple) or (is_merged and level < DEEPEST) else ()
        ):
            note_holder(variable, child, level + bool(is_merged), is_lasting=is_lasting)


def try_moving(copy: Any) -> None:
    """Call before refusing a change to a `copy`. The trace starts again if moving may help."""
    if holder := current().holders.get(id(copy)):
        try_moving_those_of(*holder[:2])


def try_moving_those_of(variable: str, level: int = 1) -> None:
    trace = current()
    if (tried := trace.guesses.by_site.get(_note(variable))) != 0 and trace.packs(math.inf):
        _learn(variable, level if level > (tried or 0) else 0)


def is_movable(x: Any) -> bool:
    trace = current()
    if type(x) not in _MOVABLE or not trace.birth(x) or getattr(x, "maxlen", None) == 0:
        return False
    shared = trace.doubles, trace.kept_apart, *(region.frozen for region in trace.regions)
    return not (is_boxed(x) or any(id(x) in each for each in shared))


class Mover:
    """Replaces the containers that are older than the time `start` by new ones."""

    def __init__(self, start: int, will_change: Callable[[Any], None]) -> None:
        self._start, self._will_change = start, will_change
        self._copies: dict[int, Any] = {}
        #: By `id`, each that has been replaced, with the name of its variable.
        self.old: dict[int, tuple[Any, str]] = {}

    def moved(self, variable: str, x: Any, count: int) -> Any:
        """What a variable is to hold in place of `x`, which has `count` levels that move."""
        trace = current()
        if isinstance(x, Either):
            options = {key: self.moved(variable, y, count) for key, y in x.options.items()}
            return Either(x.selector, options, x.merged)
        container, is_tuple = containers.container_of(x), isinstance(x, tuple)
        if id(x) in self._copies or not (count and container and (is_tuple or is_movable(x))):
            return self._copies.get(id(x), x)
        description, given = container.split(x)
        children = [self.moved(variable, child, count - (not is_tuple)) for child in given]
        if is_tuple:
            is_same = all(map(operator.is_, children, given))
            return x if is_same else container.build(type(x), description, children)
        if trace.birth(x) > self._start and container.fill:
            self._will_change(x)
            container.fill(x, description, children)
            return x
        new = self._copies[id(x)] = container.build(type(x), description, children)
        self.old[id(x)] = x, variable
        trace.succeeds(new, x)
        return new

    def empty_the_old(self) -> None:
        found = [*self.old.values()]
        if found and cpython.are_being_read([x for x, _ in found], current().is_made):
            give_up(found[0][1])
        for x, variable in found:
            self._will_change(x)
            x.clear()
            marker = MovedAway(variable, functools.partial(give_up, variable))
            if isinstance(x, dict):
                x[marker] = None
            else:
                (x.add if isinstance(x, set) else x.append)(marker)


containers.CONTAINERS[MovedAway] = containers.Container(
    lambda x: x.need(), lambda cls, description, children: None
)
