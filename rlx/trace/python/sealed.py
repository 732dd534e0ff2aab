"""Tuples and frozensets whose items the data decides. Each is *sealed* around a list or a set.

Most such tuples are keys that always have one length, as an n-gram does. So that length is guessed,
which gives a real tuple. Only one whose length does vary is a `GrowingTuple`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers
from rlx.trace.core.guesses import Site
from rlx.trace.core.known import insist, varies
from rlx.trace.core.members import Member, Pool
from rlx.trace.core.path_dependent import options_of
from rlx.trace.core.placeholders import Keyed, Sealed, has_tail
from rlx.trace.core.state import current
from rlx.trace.flow import branches, loops
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series, as_series
from rlx.trace.flow.row_items import outline
from rlx.trace.python.hash_tables import Table
from rlx.trace.python.keyed import Counted

#: The longest tuple whose length is guessed, and the guess that there is no one length.
_LONGEST, _VARIES = 30, -1


class _Sealed(Sealed, Counted):
    def refuse(self) -> NoReturn:
        raise TraceError(
            f"This {self.cls.__name__}'s length depends on the data, "
            "so it cannot be used in this way.",
            hint="Turn it into a list first.",
        )

    __hash__ = refuse

    def series(self) -> Series:
        series = as_series(self.contents)
        assert series is not None
        return series

    def length(self) -> Any:
        return current().outside.hooks.callee(len)(self.contents)

    def _method(self, name: str) -> Callable[..., Any]:
        getattr(self.cls, name)  # The contents have further methods, which would change them.
        method = current().outside.hooks.method(self.contents, name)
        return lambda *args: sealed_if_set(method(*args))

    def special(self, x: Any, name: str) -> Callable[..., Any] | None:
        hooks = current().outside.hooks
        own: dict[str, Callable[..., Any]] = {
            "__len__": self.length,
            "__bool__": self.length,
            "__contains__": lambda item: hooks.compare(("in",), item, self.contents),
            "__getitem__": self._item,
            "__getattr__": self._method,
        }
        return own.get(name) or self.refuse()

    def _item(self, key: Any) -> Any:
        found = current().outside.hooks.item(self.contents, key)
        return tuple_of(found) if type(key) is slice else found


class GrowingTuple(_Sealed):
    cls = tuple

    @staticmethod
    def for_row(x: Any) -> Sealed:
        return x if isinstance(x, Sealed) else GrowingTuple(current().made(list(x)))


class KeyedFrozenset(_Sealed):
    cls = frozenset

    @staticmethod
    def for_row(x: Any) -> Sealed:
        if isinstance(Keyed.of(unwrapped(x)), Member):
            return x
        return KeyedFrozenset(current().outside.hooks.callee(set)(unwrapped(x)))


def sealed(contents: Any) -> Any:
    """The tuple of a list, or the frozenset of a set, to which nothing else refers."""
    cls = GrowingTuple if type(contents) is list else KeyedFrozenset
    return cls(contents) if has_tail(contents) or Keyed.of(contents) else cls.cls(contents)


def sealed_if_set(outcome: Any) -> Any:
    """What an operation gives for a frozenset, if it gave this for a set."""
    has_sets = any(type(x) is set for x in options_of(outcome))
    return branches.split(outcome, _pooled) if has_sets else outcome


def _pooled(items: set[Any]) -> Any:
    """Frozensets of like items share a pool, so that a variable can hold any as one number."""
    if isinstance(table := Keyed.of(items), Table):
        name = frozenset, outline(table.formats.keys.item, loosely=True)
        Pool.of(items, name, False).home_of(items)
    return sealed(items)


for _class in GrowingTuple, KeyedFrozenset:
    Sealed.FOR[_class.cls] = _class
    containers.CONTAINERS[_class] = containers.Container(
        lambda x: (None, [x.contents]), lambda cls, _, parts: sealed(*parts)
    )


def unwrapped(x: Any) -> Any:
    """What is sealed in `x`, for code that only reads it; any other thing as it is."""
    return x.contents if isinstance(x, Sealed) else x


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
    if not varies(count) and (known := insist(count)) is not None:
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
