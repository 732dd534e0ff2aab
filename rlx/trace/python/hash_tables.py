"""The contents of a dict or a set whose keys are numbers, labels or tuples, kept in arrays.

If a dict's values are dicts or sets, all of those share one *inner* table. Each has a row there as
its *home*, which is part of each of its keys, and which the outer dict has as its value.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.ir.types import INT64
from rlx.trace.arrays import indexing
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.containers import Keyed, Tail
from rlx.trace.core.guesses import Site
from rlx.trace.core.python_state import will_change
from rlx.trace.core.state import NeedsValues, current
from rlx.trace.flow import branches, key_indexes, row_leaves
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series
from rlx.trace.flow.key_indexes import KeyIndex, pattern_of, words_of
from rlx.trace.flow.row_formats import RowFormat, untraced
from rlx.trace.flow.row_leaves import row_of, typical
from rlx.trace.python.keyed import (
    CLASSES,
    Collection,
    absent,
    picked,
    put_keyed,
    traced,
    unfit,
)

#: The first room of a table, in keys.
_FIRST_ROWS = 1024


class Table(Collection):
    """Row `r` of its index has the key at `r - 1` in `keys`, and the value at `places[r]`."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], formats: Formats) -> None:
        keys, values = ([pair[side] for pair in pairs] for side in range(2))
        rows = formats.room.rows(max(_FIRST_ROWS, 2 * len(pairs)))
        self.formats = formats
        self.index = KeyIndex.of(keys, formats.width + formats.is_inner, rows)
        self.keys = _filled(formats.keys, keys, rows)
        self.values = self.places = None
        if formats.values:
            self.values = _filled(formats.values, values, formats.values.room.rows(rows))
            self.places = new_array(ops.iota(size=rows + 1) - 1)
        self.home: Any = 0
        #: If its values are dicts or sets: their table, unless they stay empty, and their factory.
        self.inner: Table | None = None
        self.factory: Any = None

    @staticmethod
    def holding(pairs: Sequence[tuple[Any, Any]], formats: Formats, like: Any) -> Table:
        """A table for values `like` one."""
        if not formats.nested:
            return Table(pairs, formats)
        table = current().made(Table((), formats))
        table.factory = getattr(like, "default_factory", None)
        if formats.inner:
            table.inner = current().made(Table((), formats.inner))
        for key, value in pairs:
            table.write(key, value)
        return table

    def layout(self) -> Hashable:
        return self.formats, self.index.rows

    @property
    def _home(self) -> Start:
        return indexing.integer(self.home)

    def _words(self, key: Any) -> list[Start]:
        return [*words_of(key), *[self._home] * self.formats.is_inner]

    def _find(self, key: Any) -> ir.Value:
        if pattern_of(key) != self.formats.pattern:
            hash(containers.map_tree(lambda x: 0 if row_leaves.is_stored(x) else x, key))
            if isinstance(key, Tracer) and key.ndim:
                hash(key)
            if pattern_of(key) is None and key is not None:
                raise unfit(key)
            return ir.index(0)
        return self.index.find(self._words(key))

    def has(self, key: Any) -> Any:
        return branches.split(key, lambda x: number(ops.not_equal(self._find(x), 0)))

    def length(self) -> Any:
        return number(integers.clamp(self.index.length(self._home), 0, self.index.rows))

    def _key(self, row: ir.Value) -> Any:
        return GrowingList(self.keys).read(row - 1)

    def _value(self, row: ir.Value) -> Any:
        if self.values is None or self.places is None:
            return None
        values = GrowingList(self.values)
        place = row_of(self.places, row).value if values.format.arrays else row - 1
        value = values.read(place)
        return self._nested(value) if self.formats.nested else row_leaves.freeze(value)

    def _empty_value(self) -> Any:
        cls: Any = self.formats.nested
        return cls(self.factory) if self.factory else cls()

    def _contents(self, home: Any) -> Keyed:
        if self.inner is None:
            return _Empty(self.formats.lesson)
        contents = current().made(copy.copy(self.inner))
        contents.home = home
        return contents

    def _nested(self, home: Any) -> Any:
        """The dict or the set with this home. It is a new object each time, so `is` is refused."""
        x = put_keyed(current().made(self._empty_value()), self._contents(home))
        current().doubles[id(x)] = (x,)
        return x

    def _adopt(self, x: Any) -> Any:
        """Move the contents of a dict or a set to the inner table, and return their home."""
        trace, keyed, inner = current(), Keyed.of(x), self.inner
        if isinstance(keyed, _Empty) and keyed.lesson.key == self.formats.lesson.key:
            return 0
        if isinstance(keyed, Table) and keyed.formats.is_inner:
            if inner is None or keyed.index.heads.storage is not inner.index.heads.storage:
                raise _unlike("one that is in another dict already", "Store a copy of it.")
            return keyed.home
        factory = getattr(x, "default_factory", None)
        if type(x) is not self.formats.nested or _identity(factory) != _identity(self.factory):
            raise _unlike("a value of another kind", "Give all its values one type.")
        if trace.birth(x) <= trace.conditional.start:
            raise _unlike("one that was made before this branch or loop", "Store a copy of it.")
        home = inner._new_home() if inner else 0
        traced("add_all" if isinstance(x, set) else "update")(self._nested(home), x)
        will_change(x)
        put_keyed(x, self._contents(home))
        trace.doubles[id(x)] = (x,)
        return home

    def _new_home(self) -> Any:
        self.formats.room.check(home := self.index.new_home(), self.index.rows)
        return number(home)

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        row = self._find(key)
        return branches.branch(ops.not_equal(row, 0), lambda: self._value(row), otherwise)

    def write(self, key: Any, value: Any) -> None:
        if pattern_of(key) != self.formats.pattern:
            raise unfit(key)
        if self.formats.nested:
            value = branches.split(value, self._adopt)
        found = self._find(key)
        row = branches.branch(ops.equal(found, 0), lambda: self._add(key), lambda: number(found))
        if self.values is None or self.places is None:
            return
        row, values = ir.index(indexing.integer(row)), GrowingList(self.values)
        if values.format.arrays:  # The value that it had may still be in use, so that stays.
            row_of(self.places, row).store(ir.index(values.row_count()))
            values.append(value)
        else:
            values.write(row - 1, value)
            values.recount(self.index.used())

    def _add(self, key: Any) -> Any:
        key_indexes.refuse_nan(key)
        row, keys = self.index.add(self._words(key), self._home), GrowingList(self.keys)
        self.formats.room.check(row, self.index.rows)
        keys.write(row - 1, key)
        keys.recount(self.index.used())
        return number(row)

    def delete(self, key: Any) -> None:
        row = self._find(key)
        branches.branch(ops.equal(row, 0), lambda: absent(key), lambda: None)
        will_change(self.keys)
        self.index.remove(row, self._words(key), self._home)

    def end(self, *, last: bool) -> Any:
        """The newest key or the oldest, of which there must be one."""
        return self._key(self.index.end(self._home, last=last))

    def listed(self, what: str) -> Series:
        is_set, index, count = self.values is None, self.index, self.length()
        order = index.in_order(self._home)
        if is_set:
            order = index.in_set_order(order, self._home, self.formats.pattern, self.formats.width)
        rows = new_array(order)

        def item(i: Start) -> Any:
            self.require_length(count)
            row = row_of(rows, i).value
            return picked(what, lambda: self._key(row), lambda: self._value(row))

        return Series(indexing.integer(count), item)

    def items_on_host(self) -> list[tuple[Any, Any]]:
        return self._reader()(int(self.home))

    def _reader(self) -> Callable[[int], list[tuple[Any, Any]]]:
        """From a home to its pairs, on the host."""
        after, places = (np.asarray(x).tolist() for x in (self.index.after, self.places))
        read_inner = self.inner._reader() if self.inner else lambda home: []

        @functools.cache
        def nested(home: int) -> Any:
            x = self._empty_value()
            for key, value in read_inner(home):
                x.add(key) if isinstance(x, set) else x.__setitem__(key, value)
            return x

        def value(row: int) -> Any:
            found = None if self.values is None else self.values[places[row]]
            if self.formats.nested:
                return nested(found) if self.inner else self._empty_value()
            return found

        def read(home: int) -> list[tuple[Any, Any]]:
            rows = [after[home]]
            while rows[-1] != home:
                rows.append(after[rows[-1]])
            return [(self.keys[row - 1], value(row)) for row in rows[:-1]]

        return read


class _Empty(Collection):
    """A value of a dict of dicts or sets, so long as no trace has seen one of them get a key."""

    def __init__(self, lesson: Site) -> None:
        self.lesson = lesson

    def layout(self) -> Hashable:
        return self.lesson.key

    def has(self, key: Any) -> bool:
        return False

    def length(self) -> int:
        return 0

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        return otherwise()

    def write(self, key: Any, value: Any) -> None:
        if pattern_of(key) is None:
            raise unfit(key)
        if type(typical(value)) in CLASSES:
            raise _unlike("one that holds dicts or sets itself", "Use tuples as keys.")
        self.lesson.revise((untraced(key), untraced(value)))
        raise NeedsValues(set())

    def delete(self, key: Any) -> None:
        absent(key)

    def listed(self, what: str) -> Series:
        return Series(0, absent)

    def items_on_host(self) -> list[tuple[Any, Any]]:
        return []


class Formats:
    """What the tables that are made at one place have in common, so that a loop can carry any."""

    def __init__(
        self, origin: Hashable, key: Any, values: list[Any] | None, *, is_inner: bool = False
    ) -> None:
        self.pattern, self.width = pattern_of(key), len(words_of(_blank(key)))
        self.keys = RowFormat.shared(key, (origin, "keys"), boxes=False)
        self.room = Room("the number of these keys", INT64.itemsize * (self.width + 5), origin)
        self.is_inner, self.values, self.inner = is_inner, None, None
        #: The class of the values, if that is a dict's or a set's, and not a record's.
        self.nested: type | None = None
        if values is not None:
            like = typical(*values)
            self.nested = type(like) if _is_nested(like) else None
            like = 0 if self.nested else like
            self.values = RowFormat.shared(like, (origin, "values"), boxes=True)
        #: It holds a key and a value of an inner table.
        self.lesson = Site("the type of the items in this dict's values", origin)
        if self.nested and self.lesson.guess:
            key, value = self.lesson.guess
            values = None if self.nested is set else [value]
            self.inner = Formats((origin, "inner"), key, values, is_inner=True)


def _is_nested(value: Any) -> bool:
    """A plain dict that starts with only strings for keys is a record, whose fields may differ."""
    is_record = type(value) is dict and value and all(isinstance(key, str) for key in value)
    return type(value) in CLASSES and not is_record


def _identity(factory: Any) -> Hashable:
    """A lambda that is made again over the same variables does the same."""
    if not hasattr(factory, "__code__") or factory.__defaults__ or factory.__kwdefaults__:
        return id(factory)
    return factory.__code__, *map(id, factory.__closure__ or ())


def _unlike(what: str, hint: str) -> TraceError:
    return TraceError(
        f"A dict of dicts or sets, whose keys the data decides, gets {what}.", hint=hint
    )


def _blank(key: Any) -> Any:
    return containers.map_tree(lambda _: 0, key)


def _filled(format: RowFormat, items: list[Any], rows: int) -> list[Any]:
    return current().made([Tail(format, len(items), 0, *format.packed(items, rows))])


containers.CONTAINERS[Table] = containers.by_attributes(Table)
