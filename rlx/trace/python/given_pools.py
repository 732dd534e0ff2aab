"""The dicts or sets inside a caller's packed container, such as a graph's neighbours.

Their items lie end to end, as those of inner lists do, and a home is a position among them. They
can only be read. One index serves the keys of all, and is dead code unless a key is looked up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from rlx import ir
from rlx.ir import ops
from rlx.trace.arrays.tracer import number
from rlx.trace.arrays.views import Start
from rlx.trace.core.identities import Remade
from rlx.trace.core.members import Reader
from rlx.trace.core.placeholders import Keyed
from rlx.trace.flow import branches, loops
from rlx.trace.flow.indexed_iterables import Series, as_series, make_range
from rlx.trace.flow.key_indexes import KeyIndex
from rlx.trace.flow.key_words import Spelling, pattern_of
from rlx.trace.flow.row_leaves import freeze, mismatch
from rlx.trace.flow.spans import Level
from rlx.trace.python.keyed import Collection, can_equal, pairs_of, picked
from rlx.trace.python.pools import BasePool, Member


class GivenPool(BasePool):
    def __init__(self, cls: type, level: Level, count: Any, hand_back: Callable[[], None]) -> None:
        """It has `count` members. `hand_back` is called if one may go to the host."""
        super().__init__(cls)
        assert level.format
        self.factory, self.level, self._hand_back = None, level, hand_back
        self.spelling = Spelling(pattern_of((0, self.pair(level.format.item)[0])))
        self.index = KeyIndex.of([], self.spelling, len(level.stacks[0]))
        loops.each(make_range(count), self._add_keys)

    def pair(self, item: Any) -> tuple[Any, Any]:
        return (item, None) if self.cls is set else item

    def _add_keys(self, home: Any) -> None:
        """They come in order, so a key's row in the index is one more than in the level."""

        def add(item: Any) -> None:
            self.index.add(self.spelling.words((home, self.pair(item)[0])), 0)

        loops.each(self.level.at(home), add)

    def home_of(self, x: Any) -> Any:
        if not (isinstance(member := Keyed.of(x), Member) and member.pool is self):
            raise mismatch()
        return member.home

    def contents(self, home: Any) -> Collection:
        return _Contents(self, home)

    def changed(self, home: Any, pair: tuple[Any, Any] | None = None) -> NoReturn:
        raise mismatch()  # The trace starts again with a plain copy.

    def exported(self) -> None:
        self._hand_back()

    def reader(self, _: None, remade: Remade) -> Reader:
        return lambda homes: (pairs_of(self.level.original(x, remade, self.cls)) for x in homes)


class _Contents(Collection):
    def __init__(self, pool: GivenPool, home: Any) -> None:
        self._pool, self._home = pool, home

    def _items(self) -> Series:
        series = as_series(self._pool.level.at(self._home))
        assert series is not None
        return series

    def _row(self, key: Any) -> ir.Value:
        spelling = self._pool.spelling
        if not can_equal(key, spelling._replace(pattern=spelling.pattern[1])):
            return ir.index(0)
        return self._pool.index.find(spelling.words((self._home, key)))

    def has(self, key: Any) -> Any:
        return number(ops.not_equal(self._row(key), 0))

    def length(self) -> Any:
        return number(self._items().count)

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        row, level = self._row(key), self._pool.level

        def value() -> Any:
            assert level.format
            return freeze(self._pool.pair(level.format.read(level.stacks, row - 1))[1])

        return branches.branch(ops.not_equal(row, 0), value, otherwise)

    def listed(self, what: str) -> Series:
        items = self._items()

        def item(i: Start) -> Any:
            key, value = self._pool.pair(items.item(i))
            return picked(what, lambda: key, lambda: value)

        return Series(items.count, item)
