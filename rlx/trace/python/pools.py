"""Dicts and sets that are items of a growing list, or values in a table.

A row holds only such a container's *home*, which is a number. Its contents are in a *pool*, with
those of its like. So it can be in many rows and lists at once, and a change shows in all of them.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.ir.builder import current_scope
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import lift, new_array, number
from rlx.trace.core import containers, members
from rlx.trace.core.guesses import Site
from rlx.trace.core.identities import Remade
from rlx.trace.core.known import peek
from rlx.trace.core.members import Pool, Reader
from rlx.trace.core.placeholders import Keyed
from rlx.trace.core.python_state import will_change
from rlx.trace.core.state import UNBOUND, NeedsValues, Region, convert, current, now
from rlx.trace.flow import branches, loops, packed_lists
from rlx.trace.flow.indexed_iterables import Series
from rlx.trace.flow.key_indexes import KeyIndex
from rlx.trace.flow.key_words import Spelling, pattern_of, unfit
from rlx.trace.flow.row_items import outline, untraced
from rlx.trace.flow.row_leaves import row_of
from rlx.trace.python import sweeping
from rlx.trace.python.hash_tables import Formats, Table
from rlx.trace.python.keyed import (
    Collection,
    absent,
    can_equal,
    pairs_of,
    picked,
    put_keyed,
    refuse_new_key,
    spelling_of,
    traced,
)

#: How deep dicts may nest. A tree of dicts would take a pool for each level, without end.
_DEEPEST = 6


class Member(members.Member, Collection):
    """It leaves all to the contents that its pool has at its home."""

    pool: BasePool

    def has(self, key: Any) -> Any:
        return self.pool.contents(self.home).has(key)

    def length(self) -> Any:
        return self.pool.contents(self.home).length()

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        return self.pool.contents(self.home).read(key, otherwise)

    def fill_in(self, x: Any, key: Any) -> None:
        self.pool.contents(self.home).fill_in(x, key)

    def _subscript(self, x: Any, key: Any) -> Any:
        if isinstance(self.pool, FixedPool) and self.pool.factory:
            return self.read(key, refuse_new_key)
        return super()._subscript(x, key)

    def write(self, key: Any, value: Any) -> None:
        self.pool.changed(self.home, (key, value)).write(key, value)

    def delete(self, key: Any) -> None:
        self.pool.changed(self.home).delete(key)

    def listed(self, what: str) -> Series:
        return self.pool.contents(self.home).listed(what)

    def end(self, *, last: bool) -> Any:
        return self.pool.contents(self.home).end(last=last)


containers.CONTAINERS[Member] = containers.Container(
    lambda x: (x.pool, [x.home]), lambda cls, pool, parts: cls(pool, *parts)
)


class BasePool(Pool):
    #: What is at a home; and the same for a change, with the pair that is to be stored, if any.
    contents: Callable[[Any], Collection]
    changed: Callable[..., Collection]

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.factory = UNBOUND

    def member(self, home: Any) -> Member:
        return Member(self, home)

    def container(self, home: Any) -> Any:
        return self._attach(current().made(self.filled(self.factory)), home)

    def _attach(self, x: Any, home: Any) -> Any:
        """Other objects may stand for the same container, so `is` is refused."""
        current().doubles[id(x)] = (x,)
        return put_keyed(x, Member(self, home))

    def _check_kind(self, x: Any) -> None:
        factory = getattr(x, "default_factory", None)
        if self.factory is UNBOUND:
            self.factory = factory
            current().revised_formats += [0] * bool(factory)  # A loop may have read one already.
        if type(x) is not self.cls or _behaviour(factory) != _behaviour(self.factory):
            raise _unlike("an item of another kind", "Give all its items one type.")


class _Lesson(NamedTuple):
    #: A key and a value, of which nothing is traced. None while all members are empty.
    sample: tuple[Any, Any] | None = None
    #: Whether the pool lasts for the whole call. If not, each trip of a loop has a new one.
    lasts: bool = False
    #: The name of the pool that takes this one's place, as they have members in common.
    heir: Hashable = None


class SharedPool(BasePool):
    """One table for all its members. A home is a row there, and is part of the member's keys."""

    #: How many pools are being opened, each for the values of the one before.
    _OPENING = "pools being opened"

    def __init__(self, cls: type, name: Hashable) -> None:
        super().__init__(cls)
        self._name = name
        self._site = Site("the type of these dicts or sets", cls, name, anywhere=True)
        self._lesson: _Lesson = self._site.guess or _Lesson()
        self._has_had_pairs = False
        self._table: Table | None = None
        #: When the table was made, and in which regions and scope.
        self._born, self._scope = 0, current_scope()
        self._regions: list[Region] = []

    @staticmethod
    def named(cls: type, name: Hashable) -> SharedPool:
        known = current().formats
        if (cls, name) not in known:
            heir = (pool := SharedPool(cls, name))._lesson.heir
            known[cls, name] = SharedPool.named(cls, heir) if heir else pool
        return known[cls, name]

    def _learn(self, **lesson: Any) -> NoReturn:
        self._site.revise(self._lesson._replace(**lesson))
        raise NeedsValues(set())

    @property
    def _is_open(self) -> bool:
        is_undone = any(region.is_undone for region in self._regions)
        return self._table is not None and self._scope.is_open and not is_undone

    def open(self) -> None:
        trace = current()
        if self._is_open or not self._lesson.sample:
            return
        if (depth := trace.formats.get(self._OPENING, 0)) == _DEEPEST:
            raise _unlike(
                "dicts that nest too deeply", "Number the nodes, and key one dict by pairs."
            )
        key, value = self._lesson.sample
        trace.formats[self._OPENING] = depth + 1
        try:
            values = None if self.cls is set else [value]
            self._table = Table((), Formats((self.cls, self._name), key, values, has_homes=True))
        finally:
            trace.formats[self._OPENING] = depth
        self._born, self._scope, self._regions = now(), current_scope(), [*trace.regions]

    def outlive(self, start: float) -> None:
        if self._lesson.sample and (not self._is_open or self._born > start):
            self._learn(lasts=True)

    def exported(self) -> Table | None:
        self.outlive(np.inf)
        return self._table

    def reader(self, table: Table | None, remade: Remade) -> Reader:
        read = table.reader(remade) if table else functools.partial(map, lambda row: ())
        return lambda homes: read(list(map(sweeping.row_of_home, homes)))

    def contents(self, home: Any) -> Collection:
        if (table := self.exported()) is None:
            return _Slice(FixedPool(self.cls), 0)
        (own := copy.copy(table)).home = sweeping.row_of_home(home)
        return own

    def changed(self, home: Any, pair: tuple[Any, Any] | None = None) -> Collection:
        if pair and not self._has_had_pairs:  # The lesson may be from a call with other types.
            if pattern_of(pair[0]) is None:
                raise unfit(pair[0])
            if not self._lesson.sample or _kind(*pair) != _kind(*self._lesson.sample):
                self._learn(sample=tuple(map(untraced, pair)))
            self._has_had_pairs = True
        return self.contents(home)

    def home_of(self, x: Any) -> Any:
        return branches.split(x, self._home_of)

    def _home_of(self, x: Any) -> Any:
        self.adopt([x])
        member = Keyed.of(x)
        assert isinstance(member, Member)
        if member.pool is self:
            return member.home
        if not isinstance(member.pool, SharedPool):
            raise _unlike("both the caller's and the function's own", "Store a copy of each.")
        self._learn(heir=member.pool._name, lasts=False)

    def adopt(self, things: Sequence[Any]) -> None:
        for x in things:
            self._check_kind(x)
        if new := [x for x in things if not isinstance(Keyed.of(x), Member)]:
            convert(min(new, key=current().birth), lambda: self._move_in(new))

    def _new_homes(self, count: int) -> Callable[[Any], Any]:
        """From a position to its home."""
        self.open()
        table, younger = self.exported(), (x for x in current().regions if x.start > self._born)
        is_safe = table and sweeping.is_safe(filter(None, [table.formats.values]))
        if table and any(x.is_loop for x in younger) and is_safe:
            return sweeping.new_homes(table, count)
        numbers = table.new_homes(count) if table else [ir.index(0)] * 2
        first, step = (number(x) if (known := peek(x)) is None else int(known) for x in numbers)
        return lambda i: first + i * step

    def _move_in(self, things: Sequence[Any]) -> None:
        home_at = self._new_homes(len(things))
        homes = list(map(home_at, range(len(things))))
        plain = []
        for i, x in enumerate(things):
            if Keyed.of(x) or not all(map(_is_immutable, containers.nodes(tuple(pairs_of(x))))):
                traced("add_all" if self.cls is set else "assign")(self.container(homes[i]), x)
            else:
                plain += [(i, *pair) for pair in pairs_of(x)]
        loops.each(plain, lambda row: self.member(home_at(row[0])).write(*row[1:]))
        for x, home in zip(things, homes):
            will_change(x)
            self._attach(x, home)


def open_lasting() -> None:
    """Call at the start of a trace."""
    for key, guess in list(current().guesses.by_site.items()):
        if isinstance(guess, _Lesson) and guess.lasts:
            SharedPool.named(*key[1]).open()  # type: ignore[index]


class _Listing(NamedTuple):
    """The pairs of all the members of a fixed pool, in order, and where each member's begin."""

    keys: list[Any]
    values: list[Any]
    starts: np.ndarray
    #: From a home and a key to one more than their position. Its arrays are constants.
    lookup: KeyIndex | None
    spelling: Spelling


class FixedPool(BasePool):
    """Copies of plain dicts or sets that are only read, such as those of a caller's graph."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self._members: list[Any] = []
        self._homes: dict[int, int] = {}
        self._listing: _Listing | None = None

    def home_of(self, x: Any) -> Any:
        self._check_kind(x)
        if isinstance(member := Keyed.of(x), Member) and member.pool is self:
            return member.home
        if id(x) not in self._homes:
            if self._listing or member:
                raise _unlike("both the caller's and the function's own", "Store a copy of each.")
            self._homes[id(x)] = len(self._members)
            self._members.append(x)
        return self._homes[id(x)]

    @property
    def listing(self) -> _Listing:
        if self._listing is None:
            pairs = list(map(pairs_of, self._members))
            keys, values = ([pair[side] for own in pairs for pair in own] for side in range(2))
            starts = np.array([0, *itertools.accumulate(map(len, pairs)), len(keys)])
            whole = [(home, key) for home, own in enumerate(pairs) for key, _ in own]
            spelling = spelling_of(whole or [(0, 0)])
            lookup = KeyIndex.of(whole, spelling, len(whole)) if whole else None
            known = containers.map_tree(lambda x: ir.constant(ir.known(x.value)), lookup)
            self._listing = _Listing(keys, values, starts, known, spelling)
        return self._listing

    def contents(self, home: Any) -> Collection:
        return _Slice(self, home)

    def changed(self, home: Any, pair: tuple[Any, Any] | None = None) -> NoReturn:
        raise TraceError(
            f"This {self.cls.__name__} is changed, but was picked by the data from the caller's.",
            hint="Change a `copy.deepcopy` of the whole, and return that.",
        )

    def exported(self) -> list[Any]:
        return self._members

    def reader(self, things: list[Any], remade: Remade) -> Reader:
        return lambda homes: (pairs_of(things[x]) if 0 <= x < len(things) else () for x in homes)


class _Slice(Collection):
    """The contents of one member of a fixed pool."""

    def __init__(self, pool: FixedPool, home: Any) -> None:
        self._listing, self._home = pool.listing, home

    def _start(self, ahead: int) -> ir.Value:
        return row_of(lift(self._listing.starts), indexing.integer(self._home + ahead)).value

    def _position(self, key: Any) -> ir.Value:
        *_, lookup, spelling = self._listing
        if not lookup or not can_equal(key, spelling._replace(pattern=spelling.pattern[1])):
            return ir.index(-1)
        return containers.map_tree(new_array, lookup).find(spelling.words((self._home, key))) - 1

    def has(self, key: Any) -> Any:
        return number(self._position(key) >= 0)

    def length(self) -> Any:
        longest = int(np.diff(self._listing.starts).max())
        return longest and number(integers.clamp(self._start(1) - self._start(0), 0, longest))

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        position = self._position(key)
        return branches.branch(
            ops.not_equal(position, -1),
            lambda: packed_lists.copied_item(self._listing.values, position),
            otherwise,
        )

    def delete(self, key: Any) -> None:
        absent(key)

    def listed(self, what: str) -> Series:
        keys, values, *_ = self._listing

        def item(i: Any) -> Any:
            position = self._start(0) + i
            return picked(
                what,
                lambda: packed_lists.copied_item(keys, position),
                lambda: packed_lists.copied_item(values, position),
            )

        return Series(indexing.integer(self.length()), item if keys else absent)


def _pool_for(like: Any, name: Hashable, copies: bool) -> Pool:
    if isinstance(member := Keyed.of(like), Member):
        return member.pool
    if copies:
        return current().formats.setdefault((FixedPool, name), FixedPool(type(like)))
    return SharedPool.named(type(like), name)


Pool.of = _pool_for


def _kind(key: Any, value: Any) -> Hashable:
    return pattern_of(untraced(key)), outline(untraced(value), loosely=True)


def _is_immutable(x: Any) -> bool:
    return not containers.is_mutable(x) and getattr(x, "ndim", 0) == 0


def _behaviour(factory: Any) -> Hashable:
    """A lambda that is made again over the same variables does the same."""
    if not hasattr(factory, "__code__") or factory.__defaults__ or factory.__kwdefaults__:
        return id(factory)
    return factory.__code__, *map(id, factory.__closure__ or ())


def _unlike(what: str, hint: str) -> TraceError:
    return TraceError(
        f"A container of dicts or sets, whose size or keys the data decides, gets {what}.",
        hint=hint,
    )
