"""Objects, and dicts with named fields, that are changed while they are in other containers.

A row holds a copy of such a *record*, which is quickest, but cannot follow a change. So a function
that is refused is tried once more, with all the records of those kinds in pools. A record is then
only its home, and each field is a growing list that the home indexes.

A dict may gain *late* fields, as an event gets its "end". Their lists hold None, or else how many
the record had before, which gives their order, and the value.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.ir.types import INT64
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import Tracer, number
from rlx.trace.core.guesses import Guesses
from rlx.trace.core.identities import Remade
from rlx.trace.core.known import require
from rlx.trace.core.members import CONTENTS, Pairs, Pool, Reader, fields_of, record_member, state_of
from rlx.trace.core.placeholders import Tail
from rlx.trace.core.python_state import Contents, will_change
from rlx.trace.core.state import NeedsValues, convert, current
from rlx.trace.flow import branches
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series
from rlx.trace.flow.loop_passes import Ending
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_items import outline, untraced
from rlx.trace.flow.row_leaves import freeze, mismatch
from rlx.trace.python import sweeping
from rlx.trace.python.keyed import Collection, changed_size, picked, put_keyed, traced
from rlx.trace.python.pools import BasePool
from rlx.trace.python.spare_rows import SpareRows

#: The first room of a pool, in records.
_FIRST_ROWS = 256
#: Once its room is this large, loops free the records that they drop.
_SWEPT_ROWS = 1 << 13
#: A note for later traces: whether pools are being tried only so as not to unroll a long loop.
_OPTIONAL = "records are in pools by choice"


class _Kind(NamedTuple):
    cls: type
    fields: tuple[str, ...]


class _Sample(NamedTuple):
    """What the fields of a kind are like, or None before one has been seen. Nothing is traced."""

    values: tuple[Any, ...] | None = None


class _Late(NamedTuple):
    """Its guess is a sample of each late field of a kind, by name."""

    kind: _Kind
    tag: str = "late"


def _note_late(kind: _Kind, pairs: Pairs) -> None:
    notes = current().guesses.by_site
    new = {name: untraced(value) for name, value in pairs if name not in kind.fields}
    notes[_Late(kind)] = new | notes.get(_Late(kind), {})


def _kind_of(x: Any) -> _Kind | None:
    return _Kind(type(x), tuple(fields)) if (fields := fields_of(x)) else None


class RecordPool(BasePool):
    """It lasts for the whole call."""

    def __init__(self, kind: _Kind, sample: _Sample) -> None:
        super().__init__(kind.cls)
        self.fields, self.late = kind.fields, current().guesses.by_site.get(_Late(kind), {})
        self._kind, self._sample, self._is_proven = kind, sample, False
        self.columns: dict[str, list[Any]] = {}
        self._spares: SpareRows | None = None

    def make_columns(self) -> None:
        late = ((name, (0, value)) for name, value in self.late.items())
        values = self._sample.values
        for name, value in [*zip(self.fields, values), *late] if values else ():
            format = RowFormat.shared(value, (self._kind, name), boxes=True)
            if self.columns:  # They outgrow their room together.
                format.room = self.columns[self.fields[0]][-1].format.room
            stacks = format.empty_stacks(format.room.rows(_FIRST_ROWS))
            self.columns[name] = current().made([Tail(format, 0, 0, *stacks)])
        columns = list(map(GrowingList, self.columns.values()))
        if (
            columns
            and columns[0].capacity >= _SWEPT_ROWS
            and sweeping.is_safe(x.format for x in columns)
        ):
            self._spares = SpareRows.among(columns[0].capacity)

    def _attach(self, x: Any, home: Any) -> Any:
        current().doubles[id(x)] = (x,)
        if type(x) is dict:
            return put_keyed(x, self.member(home))
        vars(x).clear()
        vars(x)[CONTENTS] = self.member(home)
        return x

    def home_of(self, x: Any) -> Any:
        return branches.split(x, self._home_of)

    def _home_of(self, x: Any) -> Any:
        if _kind_of(x) == self._kind and current().birth(x):
            convert(x, functools.partial(self._move_in, x))
        if not (member := record_member(x)) or member.pool is not self:
            raise mismatch()
        return member.home

    def _move_in(self, x: Any) -> None:
        values = dict(fields_of(x))
        self._check_sample(tuple(values.values()))
        columns = list(map(GrowingList, self.columns.values()))
        row = home = ir.index(columns[0].row_count())
        count = integers.linear((1, row), (1, 1))
        if self._spares:
            row = self._spares.take([x for y in columns for x in y.tail.stacks], self._mark)
            home, count = row + sweeping.tag_of(self), self._spares.used.value
        for column in columns:
            column.recount(count)
            column.format.room.check(count, column.capacity)
        will_change(x)
        self._attach(x, number(home))  # First, as a field may lead back to it.
        for column, value in itertools.zip_longest(columns, values.values()):
            column.write(row, value)

    def gain(self, name: str, value: Any) -> NoReturn:
        """Start again with one more late field."""
        _note_late(self._kind, [(name, value)])
        raise NeedsValues(set())

    def _mark(self, marks: Tracer, ending: Ending) -> None:
        stacks = [x for y in self.columns.values() for x in y[-1].stacks]
        own = {*map(Contents, self.columns.values()), *(x.storage for x in stacks)}
        tag = sweeping.tag_of(self)
        marks[sweeping.homes_in(ending.state, own, tag, len(marks) - 1)] = True
        if self._has_links:
            numbers = [x.reshape(len(x), -1) for x in stacks if x.dtype == INT64 and x.size]
            traced("mark_reachable")(marks, numbers, tag)

    @property
    def _has_links(self) -> bool:
        return any(self in x[-1].format.pools for x in self.columns.values())

    def _check_sample(self, values: Sequence[Any]) -> None:
        """The sample is the first record of a trace. It may be from a call with other types."""
        if self._is_proven:
            return
        sample, old = _Sample(tuple(map(untraced, values))), self._sample.values
        if old is None or outline(old, loosely=True) != outline(sample.values, loosely=True):
            current().guesses.by_site[self._kind] = sample
            raise NeedsValues(set())
        self._is_proven = True

    def contents(self, home: Any) -> Collection:
        return _Fields(self, ir.index(indexing.integer(sweeping.row_of_home(home))))

    def changed(self, home: Any, pair: Any = None) -> Collection:
        return self.contents(home)

    def exported(self) -> dict[str, list[Any]]:
        return self.columns

    def filled(self, factory: Any, pairs: Pairs = ()) -> Any:
        made: Any = {} if self.cls is dict else object.__new__(self.cls)
        state_of(made).update(pairs or [(name, None) for name in self.fields])
        return made

    def reader(self, columns: dict[str, list[Any]], remade: Remade) -> Reader:
        rows, count = list(zip(*columns.values())), len(self.fields)

        def pairs(row: Sequence[Any]) -> Pairs:
            late = sorted((x[0], name, x[1]) for name, x in zip(self.late, row[count:]) if x)
            return [*zip(self.fields, row), *(x[1:] for x in late)]

        return lambda homes: (
            pairs(rows[x] if x < len(rows) else ()) for x in map(sweeping.row_of_home, homes)
        )


class _Fields(Collection):
    def __init__(self, pool: RecordPool, home: ir.Value) -> None:
        self._pool, self._home = pool, home

    def _cell(self, name: str) -> Any:
        return freeze(GrowingList(self._pool.columns[name]).read(self._home))

    def _position(self, late: str, otherwise: Any) -> Any:
        return branches.split(self._cell(late), lambda x: otherwise if x is None else x[0])

    def has(self, key: Any) -> Any:
        def is_set(name: Any) -> Any:
            if type(name) is str and name in self._pool.late:
                return branches.split(self._cell(name), lambda x: x is not None)
            return type(name) is str and name in self._pool.fields

        return branches.split(key, is_set)

    def length(self) -> Any:
        return sum(map(self.has, self._pool.late), len(self._pool.fields))

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        if type(key) is str and key in self._pool.late:
            return branches.split(self._cell(key), lambda x: otherwise() if x is None else x[1])
        return self._cell(key) if self.has(key) else otherwise()

    def write(self, key: Any, value: Any) -> None:
        pool = self._pool
        if type(key) is str and key in pool.late:
            value = self._position(key, self.length()), value
        elif not self.has(key):
            pool.gain(key, value) if pool.cls is dict and type(key) is str else self.delete(key)
        column = GrowingList(pool.columns[key])
        (column.store if column.format.arrays else column.write)(self._home, value)

    def delete(self, key: Any) -> None:
        raise TraceError(
            f"A `{self._pool.cls.__name__}` in a container that the data indexes gains or loses "
            f"the field {key!r}.",
            hint="Give it all its fields at the start, with None for those that have no value.",
        )

    def listed(self, what: str) -> Series:
        fields, names = self._pool.fields, [*self._pool.fields, *self._pool.late]

        def of(name: str) -> Any:
            return picked(what, lambda: name, lambda: self.read(name, changed_size))

        def among(first: int, i: Any) -> Any:
            name = names[first]
            place = first if name in fields else self._position(name, -1)
            is_it = first == len(names) - 1 or branches.truth(place == i)
            return branches.branch(is_it, lambda: of(name), lambda: among(first + 1, i))

        def item(i: Any) -> Any:
            if not self._pool.late:
                return of(fields[int(require(ir.index(i), "to pick a field"))])
            self.require_length(count)
            return among(0, number(i))

        return Series(indexing.integer(count := self.length()), item)


def pool_for(x: Any) -> Pool | None:
    """That of a record which is in one, or would be if it were put in a row."""
    if member := record_member(x):
        return member.pool
    return current().record_pools.get(_kind_of(x))


def note_new_keys(x: Any, pairs: Pairs) -> None:
    """Paths have given the dict `x` different keys. If that ends in a refusal, it gets a pool."""
    if type(x) is dict and (kind := _kind_of(x)) and all(type(key) is str for key, _ in pairs):
        _note_late(kind, pairs)
        current().suspect_records.append(dict(x))


def admitted(x: Any) -> Any:
    """`x`, which is new. A dict that may gain fields is in its pool from the start."""
    if type(x) is dict and current().record_pools and (pool := pool_for(x)) and pool.late:
        pool.home_of(x)
    return x


def open_pools() -> None:
    """Call at the start of a trace."""
    trace = current()
    for kind, sample in list(trace.guesses.by_site.items()):
        if isinstance(kind, _Kind):
            trace.record_pools[kind] = RecordPool(kind, sample)
    for pool in trace.record_pools.values():
        pool.make_columns()


def _try_pools() -> None:
    trace = current()
    notes = trace.guesses.by_site
    kinds = ((kind, x) for x in trace.suspect_records if (kind := _kind_of(x)))
    changed = (id(x) in trace.doubles or _Late(kind) in notes for kind, x in kinds)
    if _OPTIONAL not in notes and not trace.record_pools and any(changed):
        notes[_OPTIONAL] = keep_in_pools(trace.guesses, trace.suspect_records)
        raise NeedsValues(set())


def keep_in_pools(guesses: Guesses, suspects: Sequence[Any]) -> bool:
    """Have later traces pool records like these. False if nothing is left to try.

    If all are already, that has failed, and ends.
    """
    notes = guesses.by_site
    kinds = [kind for kind in map(_kind_of, suspects) if kind and kind not in notes]
    notes.update(dict.fromkeys(kinds, _Sample()))
    for kind in [] if kinds else [x for x in list(notes) if isinstance(x, _Kind)]:
        notes.pop(kind, None)
    if was_optional := not kinds and notes.get(_OPTIONAL):
        notes[_OPTIONAL] = False
    return bool(kinds or was_optional)


Pool.for_record, Pool.try_for_records = pool_for, _try_pools
