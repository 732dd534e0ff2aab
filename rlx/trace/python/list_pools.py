"""Lists that are changed after the data has moved them, or has picked one of several.

A row holds its list's items, and a branch gives a copy of a list. That is quickest, but cannot
follow a change. So a function that is refused is tried once more with such lists in pools. A row is
then only a home, and a list is a boxed one whose arrays are views of its pool's.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import number
from rlx.trace.core.identities import Remade
from rlx.trace.core.members import Pool, Reader
from rlx.trace.core.placeholders import Tail, has_tail, is_boxed
from rlx.trace.core.python_state import will_change
from rlx.trace.core.state import NeedsValues, convert, current
from rlx.trace.flow import branches
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_leaves import mismatch
from rlx.trace.python.pools import BasePool

#: The first room of a pool, in lists.
_FIRST_ROWS = 64
#: Lists that nest as deep as the data says would take pools without end.
_MOST_POOLS = 64


class _Name(NamedTuple):
    """A pool's key among the guesses. The value is this name, or that of a pool in its place."""

    origin: Hashable
    tag: str = "pool of lists"


class ListPool(BasePool):
    """It lasts for the whole call. Its lists are the items of one growing list, the *column*."""

    def __init__(self, name: _Name) -> None:
        super().__init__(list)
        trace, self._name = current(), name
        #: The lengths of its lists. Each list has a view of them, which tells its home.
        self.counts: Any = None
        self.has_arrays = False
        trace.list_pools[name] = self  # First, as its items may lead back to it.
        format = RowFormat.shared([], name, boxes=True)
        format.inner[0].is_in_pool, self.has_arrays = True, bool(format.inner[0].arrays)
        stacks = format.empty_stacks(format.room.rows(_FIRST_ROWS))
        self._column = GrowingList(trace.made([Tail(format, 0, 0, *stacks)]))
        self.counts = stacks[0].storage

    def container(self, home: Any) -> list[Any]:
        view = self._column.read(ir.index(indexing.integer(home)))
        current().doubles[id(view)] = (view,)
        return view

    def home_of(self, x: Any) -> Any:
        return branches.split(x, self._home_of)

    def _home_of(self, x: Any) -> Any:
        if type(x) is not list:
            raise mismatch()
        if _pool_of(x) is None:
            convert(x, functools.partial(self._move_in, x))
        if (pool := _pool_of(x)) and pool is not self:
            # The older name stays, or a list that holds its like would get a new pool each time.
            older, newer = (y for y in _names() if y in (self._name, pool._name))
            _learn(newer, older)
        # Its view of the lengths, applied to the numbers of their rows.
        rows, width = self.counts.type.shape
        homes = ir.broadcast_to(ir.reshape_to(ir.ops.iota(size=rows), (rows, 1)), (rows, width))
        return number(ir.reshape_to(ir.slice_axis(x[-1].count.map.read(homes), 0, 0, 1), ()))

    def _move_in(self, x: list[Any]) -> None:
        trace, column = current(), self._column
        (own,) = column.format.inner
        own.vary_length()
        if not trace.birth(x) or is_boxed(x):
            raise TraceError(
                "This list may be changed in two places, and is the caller's or one that a loop "
                "replaces on each trip.",
                hint="Store a copy of it.",
            )
        will_change(x)
        copy = trace.made([own.box_of(x, copy=False)])
        assert trace.identities
        trace.identities.give(copy, trace.identities.of(x))
        home = ir.index(column.row_count())
        column.recount(count := integers.linear((1, home), (1, 1)))
        column.format.room.check(count, column.capacity)
        column.write(home, copy)
        x[:] = self.container(number(home))

    def exported(self) -> list[Any]:
        return self._column.items  # type: ignore[return-value]

    def filled(self, factory: Any, pairs: Any = ()) -> Any:
        """What its `reader` gives are the finished lists."""
        return pairs

    def reader(self, lists: list[Any], remade: Remade) -> Reader:
        return lambda homes: (lists[x] if 0 <= x < len(lists) else [] for x in homes)


def _pool_of(x: list[Any]) -> ListPool | None:
    storage = getattr(x[-1].count, "storage", None) if has_tail(x) else None
    return storage and next((y for y in current().list_pools.values() if y.counts is storage), None)


def _learn(name: _Name, used: _Name) -> NoReturn:
    current().guesses.by_site[name] = used
    raise NeedsValues(set())


def _names() -> list[_Name]:
    return [x for x in list(current().guesses.by_site) if isinstance(x, _Name)]


def _named(name: _Name) -> ListPool:
    trace = current()
    if (used := trace.guesses.by_site.get(name)) is None:
        if len(_names()) >= _MOST_POOLS:
            raise mismatch()
        _learn(name, name)  # So that it is made before any branch or loop.
    return _named(used) if used != name else trace.list_pools.get(name) or ListPool(name)


def open_pools() -> None:
    """Call at the start of a trace."""
    for name in _names() if current().by_reference else ():
        _named(name)


def _pool_for(x: list[Any], origin: Hashable, position: int) -> Pool | None:
    trace = current()
    if isinstance(origin, _Name):
        return None
    trace.has_stand_ins = True
    if not trace.by_reference:
        return None
    pool = _pool_of(x) or _named(_Name((origin, position)))
    return None if pool.has_arrays else pool


Pool.for_list = _pool_for
