"""`tuple` of a list, an array or a loop whose length the data decides.

Most are keys that always have one length, as an n-gram does. So that length is guessed, which gives
a real tuple. One whose length does vary is a `GrowingTuple`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays.tracer import Tracer, number
from rlx.trace.core import containers
from rlx.trace.core.guesses import Site
from rlx.trace.core.placeholders import has_tail
from rlx.trace.core.state import current, insist
from rlx.trace.flow import branches, loops
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series, as_series
from rlx.trace.python.keyed import Counted, traced

#: The longest tuple whose length is guessed, and the guess that there is no one length.
_LONGEST, _VARIES = 30, -1


class GrowingTuple(Counted):
    """It holds a growing list that nothing else refers to."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def refuse(self) -> NoReturn:
        raise TraceError(
            "This tuple's length depends on the data, so it cannot be used in this way.",
            hint="Turn it into a list, or pad it to one length.",
        )

    __hash__ = refuse

    def series(self) -> Series:
        series = as_series(self.items)
        assert series is not None
        return series

    def length(self) -> Any:
        return number(self.series().count)

    def _item(self, key: Any) -> Any:
        found = current().outside.hooks.item(self.items, key)
        return tuple_of(found) if type(key) is slice else found

    def special(self, x: Any, name: str) -> Callable[..., Any] | None:
        own: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("__len__", "__bool__"), self.length),
            "__contains__": functools.partial(traced("is_among"), x),
            "__getitem__": self._item,
            "__getattr__": lambda name: getattr(
                self.items if name in ("count", "index") else (), name
            ),
        }
        return own.get(name) or self.refuse()


containers.CONTAINERS[GrowingTuple] = containers.Container(
    lambda x: (None, [x.items]),
    lambda cls, _, parts: cls(*parts) if has_tail(*parts) else tuple(*parts),
)


def unwrapped(x: Any) -> Any:
    """The list of a growing tuple, for code that only reads it; any other thing as it is."""
    return x.items if isinstance(x, GrowingTuple) else x


def tuple_of(iterable: Any) -> Any:
    """`tuple(iterable)`, where the data may decide how many items there are."""
    if not isinstance(iterable, Tracer) and not GrowingList.of(iterable):
        iterable = loops.concatenated(iterable)
        if not GrowingList.of(iterable):
            return tuple(iterable)
    series = as_series(iterable)
    assert series is not None
    if (length := _settled(ir.index(series.count))) != _VARIES:
        return tuple(map(series.item, range(length)))
    return GrowingTuple(loops.concatenated(iterable))


def _settled(count: ir.Value) -> int:
    """The length that `count` is from here on, or `_VARIES`."""
    if (known := insist(count)) is not None:
        return int(known)
    site, most = Site("the length of this tuple"), integers.bounds(count)[1]
    if site.guess is None and most <= _LONGEST:
        site.check(ops.equal(count, most), lambda seen: int(seen), count)
        return most
    if site.guess is None and any(x.is_loop for x in current().regions):
        site.check(ir.FALSE, lambda seen: int(seen) if seen <= _LONGEST else _VARIES, count)
        raise branches.Unreachable
    if site.guess in (None, _VARIES):
        return _VARIES
    site.check(ops.equal(count, site.guess), lambda: _VARIES)
    return site.guess
