"""The contents of a dict or a set whose keys are numbers, labels or tuples, kept in arrays.

The members of a pool share one table. Each has a row there as its *home*, which is part of each of
its keys.

All of a table is in arrays that are changed in place. So one that is another on some paths only can
still be changed, as those arrays are linked.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import INT64
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.guesses import Site
from rlx.trace.core.identities import Remade
from rlx.trace.core.known import peek
from rlx.trace.core.members import Pairs, Reader
from rlx.trace.core.placeholders import Tail
from rlx.trace.core.state import current
from rlx.trace.flow import branches, row_leaves
from rlx.trace.flow.growing_lists import BoxedList
from rlx.trace.flow.indexed_iterables import Series
from rlx.trace.flow.key_indexes import KeyIndex
from rlx.trace.flow.key_words import Spelling, has_sealed, pattern_of, refuse_nan, unfit
from rlx.trace.flow.loop_passes import Ending
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_leaves import row_of, typical
from rlx.trace.python.keyed import (
    Collection,
    absent,
    can_equal,
    picked,
    traced,
)
from rlx.trace.python.spare_rows import SpareRows

#: The first room of a table, in keys.
_FIRST_ROWS = 1024
#: Rows of values are used again once they are this many times as many as the keys.
_WASTE = 2


class Table(Collection):
    """Row `r` of its index has the key at `r - 1` in `keys`, and the value at `places[r]`."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], formats: Formats, room: int = 0) -> None:
        keys, values = ([pair[side] for pair in pairs] for side in range(2))
        rows = formats.room.rows(max(_FIRST_ROWS, 2 * len(pairs), room))
        self.formats = formats
        self.keys = _filled(formats.keys, keys, rows)  # First, as this may change the spelling.
        self.index = KeyIndex.of(keys, formats.spelling, rows, homes=formats.has_homes)
        self.values = self.places = self.spares = None
        if formats.values:
            self.values = _filled(formats.values, values, formats.values.room.rows(rows))
            self.places = new_array(ops.iota(size=rows + 1) - 1)
            if formats.values.arrays and formats.waste.guess:
                self.spares = SpareRows.among(BoxedList(self.values).capacity, len(values))
        self.home: Any = 0
        #: In a shared table, how many rows have been handed out. It is the clock for their births.
        self.taken = operations.full((), 0, INT64) if formats.has_homes else None

    def layout(self) -> Hashable:
        return self.formats, self.index.rows

    @property
    def _home(self) -> Start:
        return indexing.integer(self.home)

    def _words(self, key: Any) -> list[Start]:
        return [*self.formats.spelling.words(key), *[self._home] * self.formats.has_homes]

    def _find(self, key: Any) -> ir.Value:
        if has_sealed(key):
            self.formats.keys.allow_for(key)
        if not can_equal(key, self.formats.spelling):
            return ir.index(0)
        return self.index.find(self._words(key))

    def has(self, key: Any) -> Any:
        return number(ops.not_equal(self._find(key), 0))

    def length(self) -> Any:
        return number(integers.clamp(self.index.length(self._home), 0, self.index.rows))

    def _key(self, row: ir.Value) -> Any:
        """A copy, as the row may be given to another key."""
        rows = (row_of(x, row - 1) for x in self.keys[-1].stacks)
        if not self.formats.keys.arrays:
            return BoxedList(self.keys).read(row - 1)
        return self.formats.keys.read([new_array(x[None].value) for x in rows], 0)

    def _value(self, row: ir.Value) -> Any:
        if self.values is None or self.places is None:
            return None
        values = BoxedList(self.values)
        place = row_of(self.places, row).value if values.format.arrays else row - 1
        return row_leaves.freeze(values.read(place))

    def has_room(self, rows: ir.Value) -> ir.Value:
        """Without room nothing may be added: the run goes on for a while, and follows the links."""
        self.formats.room.check(
            rows if (known := peek(rows)) is None else int(known), self.index.rows
        )
        return rows <= self.index.rows

    def new_homes(self, count: int) -> tuple[ir.Value, ir.Value]:
        """The first of them, and the step to the next. After a miss both are zero."""
        used = self.index.used()
        fits = self.has_room(used + count)
        branches.branch(fits, lambda: self.index.add_homes(count), lambda: None)
        return (step := ir.astype(fits, INT64)) * (used + 1), step

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        row, may_lack = self._find(key), []

        def without() -> Any:
            may_lack.append(instead := otherwise())
            return instead

        value = branches.branch(ops.not_equal(row, 0), lambda: self._value(row), without)
        if not may_lack:
            self._count_on(key, row)
        return value

    def _count_on(self, key: Any, row: ir.Value) -> None:
        """The rest of this region may take `key` to be in `row`, as the call has failed if not."""
        if not (trace := current()).catching and not isinstance(row, ir.Constant):
            self.index.remember(self._words(key), row)
            trace.regions[-1].facts[ops.not_equal(row, 0)] = True

    def _row_for(self, key: Any, add: Callable[[], Any]) -> ir.Value:
        """The row of `key`; if it has none, the one that `add` gives."""
        found = self._find(key)
        row = branches.branch(ops.not_equal(found, 0), lambda: number(found), add)
        self._count_on(key, row := ir.index(indexing.integer(row)))
        return row

    def fill_in(self, x: Any, key: Any) -> None:
        def add() -> Any:
            traced("store_default")(x, key)
            return number(self._find(key))

        self._row_for(key, add)

    def write(self, key: Any, value: Any) -> None:
        self.formats.keys.allow_for(key)
        if not self.formats.spelling.fits(key):
            raise unfit(key)
        row = self._row_for(key, lambda: self._add(key))
        if self.values is None or self.places is None:
            return
        values = BoxedList(self.values)
        if values.format.arrays:  # The value that it had may still be in use, so that stays.
            row_of(self.places, row).store(place := self._new_place(values))
            values.write(place, value)
        else:
            values.write(row - 1, value)
            values.recount(self.index.used())

    def _new_place(self, values: BoxedList) -> ir.Value:
        place = ir.index(values.row_count())
        if self.spares:
            place = self.spares.take(values.tail.stacks, self._mark_values)
        else:
            is_needed = (place < values.capacity) | (place < _WASTE * self.index.used())
            self.formats.waste.check(is_needed, lambda: True)
        values.recount(count := ops.maximum(ir.index(values.row_count()), place + 1))
        values.format.room.check(count, values.capacity)
        return place

    def _mark_values(self, marks: Tracer, _: Ending) -> None:
        assert self.places is not None
        rows, beyond = new_array(ops.iota(size=self.index.rows + 1)), len(marks) - 1
        is_used = (new_array(self.index.used()) >= rows) & (rows > 0)
        marks[np.where(is_used, np.clip(self.places, 0, beyond), beyond)] = True

    def _add(self, key: Any) -> Any:
        refuse_nan(key)
        fits = self.has_room(self.index.rows_needed())
        return branches.branch(fits, lambda: self._link(key), lambda: 0)

    def _link(self, key: Any) -> Any:
        row, keys = self.index.add(self._words(key), self._home), BoxedList(self.keys)
        if self.taken is not None:
            self.taken.store(self.taken.value + 1)
        keys.write(row - 1, key)
        keys.recount(self.index.used())
        return number(row)

    def delete(self, key: Any) -> None:
        row = self._find(key)
        branches.branch(ops.equal(row, 0), lambda: absent(key), lambda: None)
        self.index.remove(row, self._home)

    def end(self, *, last: bool) -> Any:
        return self._key(self.index.end(self._home, last=last))

    def listed(self, what: str) -> Series:
        is_set, index, count = self.values is None, self.index, self.length()
        order = index.in_order(self._home)
        if is_set:
            order = index.in_set_order(order, self._home, self.formats.spelling)
        rows = new_array(order)

        def item(i: Start) -> Any:
            self.require_length(count)
            row = row_of(rows, i).value
            return picked(what, lambda: self._key(row), lambda: self._value(row))

        return Series(indexing.integer(count), item)

    def items_on_host(self, remade: Remade) -> Pairs:
        return next(self.reader(remade)([0]))

    def reader(self, remade: Remade) -> Reader:
        """The keys are made in the order in which they will be used, which spares the caches."""

        def items(tail: Tail, rows: np.ndarray) -> list[Any]:
            last = len(tail.stacks[0]) - 1 if tail.stacks else 0
            return tail.format.read_on_host(tail.stacks, rows.clip(0, last), remade)

        rows, ends = self._rows_by_home()
        keys, values = items(self.keys[-1], rows - 1), [None] * len(rows)
        if self.values:
            values = items(self.values[-1], np.asarray(self.places)[rows])

        def pairs(home: int) -> Pairs:
            part = slice(ends[home], ends[home + 1]) if 0 <= home < len(ends) - 1 else slice(0)
            return zip(keys[part], values[part])

        return functools.partial(map, pairs)

    def _rows_by_home(self) -> tuple[np.ndarray, list[int]]:
        """On the host: the rows of one ring after another, and where among them each begins."""
        # A trial's numbers are made up, so all are kept in range.
        used = np.asarray(self.index.counts)[1].clip(0, len(self.index.after) - 1)
        after = np.asarray(self.index.after)[: used + 1].clip(0, used)
        rows = np.arange(1, np.asarray(self.index.counts)[0].clip(0, used) + 1)
        owners = np.zeros_like(rows)
        if self.formats.has_homes:
            owners = np.asarray(self.index.owners)[: used + 1].clip(0, used)
            rows = np.flatnonzero((owners != np.arange(used + 1)) & (owners > 0))
            owners, rows = np.divmod(np.sort(owners[rows] * (used + 1) + rows), used + 1)
        ends = [0, *np.bincount(owners).cumsum().tolist()]
        # The rows of a ring ascend unless some have been used again. Only those rings are followed.
        before = np.where(np.diff(owners, prepend=-1), owners, np.roll(rows, 1))
        following = after.tolist() if len(mixed := np.unique(owners[after[before] != rows])) else []
        for home in mixed.tolist():
            row, part = home, range(ends[home], ends[home + 1])
            rows[part.start : part.stop] = [row := following[row] for _ in part]
        return rows, ends


class Formats:
    """What the tables that are made at one place have in common, so that a loop can carry any."""

    def __init__(
        self, origin: Hashable, key: Any, values: list[Any] | None, *, has_homes: bool = False
    ) -> None:
        self.keys = RowFormat.shared(key, (origin, "keys"), boxes=False)
        length = Room("the length of these keys", INT64.itemsize, origin)
        self.spelling = Spelling.growing(pattern_of(self.keys.item), length)
        words = sum(map(math.prod, self.spelling.shapes))
        self.room = Room("the number of these keys", INT64.itemsize * (words + 5), origin)
        self.has_homes, self.values = has_homes, None
        #: Its guess is True once the rows of values that were replaced have filled a table.
        self.waste = Site("the number of these values", origin)
        if values is not None:
            self.values = RowFormat.shared(typical(*values), (origin, "values"), boxes=True)
        for format in filter(None, (self.keys, self.values)):
            format.is_in_table = True


def _filled(format: RowFormat, items: list[Any], rows: int) -> list[Any]:
    return current().made([format.box(len(items), format.packed(items, rows))])


containers.CONTAINERS[Table] = containers.by_attributes(Table)
