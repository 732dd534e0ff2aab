"""The copy of a caller's container that has been taken apart into columns.

A list becomes a growing one, and a dict or a set gets a table. The arrays and containers that are
read from those only stand for the caller's. If one is to be handed back, the trace starts again
with identities, by which the host finds the original. Where that would not do, or if one is changed
in a way that cannot be written back, the trace starts again with a plain copy.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.storage import Storage, with_hubs
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.guesses import Site
from rlx.trace.core.identities import COLUMN, KEEP_IDENTITIES
from rlx.trace.core.members import CLASSES, Member, Pool
from rlx.trace.core.placeholders import Tail, has_tail
from rlx.trace.core.state import NeedsValues, Register, current
from rlx.trace.core.world import start_again
from rlx.trace.flow import branches, row_items
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.spans import Level, Span
from rlx.trace.host import edits
from rlx.trace.host.arguments import Flat
from rlx.trace.host.columns import (
    Arrays,
    Labels,
    Lists,
    Numbers,
    Outline,
    Packing,
    Records,
    UnevenArrays,
)
from rlx.trace.python.given_pools import GivenPool
from rlx.trace.python.hash_tables import Formats, Table
from rlx.trace.python.keyed import put_keyed, refuse_new_key, traced

#: A list has room for this many appends, before a loop or a miss gives it more.
_SPARE_ROWS = 16


class Column(NamedTuple):
    value: ir.Value
    dims: axes.Dims
    #: If it holds lengths: this gives a bound on them, and guards it.
    longest: Callable[[], int]


class _Leaf(NamedTuple):
    """One leaf of the items: all that it may be, its column, and which of those each row is."""

    variants: list[Any]
    column: Column | None
    codes: Column | None = None


class Packed:
    def __init__(self, packing: Packing, columns: list[Column], name: Hashable) -> None:
        #: Asking for the value of this has the container copied plainly.
        self.mark: ir.Value = ir.Input(ir.Type(INT64))
        self.packing, self._columns, self._name = packing, iter(columns), name
        self._is_table = packing.cls in CLASSES
        self._length: Any = columns[0].dims[0]
        cls = list if packing.cls is tuple else packing.cls
        given: dict[type, Any] = {
            collections.defaultdict: [packing.factory],
            collections.deque: [(), packing.maxlen],
        }
        self.copy: Any = cls(*given.get(cls, ()))
        #: What stands for the list of the caller's items, which comes before it among the objects.
        self.given = object()
        self._numbering = itertools.count()
        #: By its `id`, each mutable part of a model with its outline.
        self._outlines: dict[int, Outline] = {}
        #: What stands for the values of a `defaultdict`, and how many have been filled in.
        self._value: Any = None
        self._filled = Register(ir.index(0))
        #: What is linked to these storages, or is their twin, may be the caller's array or list.
        self._arrays, self._counts = list[Storage](), list[Storage]()
        #: The classes of the mutable records.
        self._classes = set[type]()
        #: The levels of lists, each with its outline, its number of rows, and how it began.
        self._levels: list[tuple[Level, Outline, Extent, list[ir.Value]]] = []
        #: By its `id`, each state that comes of plain appends: its tail, their items, its contents.
        self._states: dict[int, tuple[Any, tuple[Any, ...], list[Any]]] = {}
        self._appended, self._is_ending = set[Storage](), False
        #: The stacks of the list as it ends, if the host can tell which rows are the caller's.
        self._own_stacks: Sequence[Tracer] = ()

    def give_up(self) -> NoReturn:
        raise NeedsValues({self.mark})

    def _hand_back(self) -> None:
        """Call if the host has to find some of the caller's own among the results."""
        if not self._is_ending:
            self.give_up()
        if not current().identities:
            start_again(KEEP_IDENTITIES)

    def open(self) -> None:
        """Fill the copy. Call outside all branches and loops."""
        rows = self._length.bound + _SPARE_ROWS
        format, stacks = self._stacks(self.packing.item, rows, may_grow=True)
        tail = Tail(format, number(self._length.length), 0, *stacks)
        if self._is_table:
            self._tabulate(tail)
        else:
            self.copy.append(tail)
        self._note_state(())

    def _tabulate(self, tail: Tail) -> None:
        is_set, item = self.packing.cls is set, tail.format.item
        self._value = None if is_set else item[1]
        formats = Formats(self._name, *((item, None) if is_set else (item[0], [item[1]])))
        put_keyed(self.copy, current().made(Table([], formats, 2 * self._length.bound)))
        traced("add_all" if is_set else "update")(self.copy, current().made([tail]))

    def _stacks(
        self, outline: Outline, rows: int, *, may_grow: bool = False
    ) -> tuple[RowFormat, list[Tracer]]:
        """The format of the items of one level, and their stacks."""
        leaves, trace, origin = list[_Leaf](), current(), (self._name, next(self._numbering))
        model = self._model(outline, leaves)
        has_arrays = any(isinstance(x, Tracer) for x in containers.leaves(model))
        has_origins = may_grow and has_arrays and bool(trace.identities) and not self._is_table
        format = RowFormat(model, origin, is_given=True, has_origins=has_origins)
        format.born = 0
        stacks = format.empty_stacks(rows := format.room.rows(rows) if may_grow else rows)

        def fill(stack: Tracer, column: Column) -> None:
            shape = rows, *column.value.shape[1:]
            stack.storage.contents = ir.astype(axes.resized(column.value, shape), stack.dtype)

        for leaf, own in zip(format.leaves, leaves, strict=True):
            for variant in own.variants:
                leaf.learn(variant)
        codes = format.codes(stacks)
        for i, own in enumerate(leaves):
            if own.column:
                fill(stacks[i], own.column)
            if own.codes and i in codes:
                fill(codes[i], own.codes)
        parts = [self._outlines[id(x)] for x, _ in row_items.objects(model, model)]
        for i, part in zip(format.identity_stacks, [*parts, outline]):
            stacks[i].storage.contents = ops.iota(size=rows) + self._first_identity(part)
        self._arrays += [stacks[i].storage for i in format.arrays]
        if format.arrays:  # Unlike a container, an array may be there twice.
            trace.shared_rows.add(format)
        return format, stacks

    def _first_identity(self, outline: Outline) -> int:
        """That of the first row of a part of the items. The host can find each of those again."""
        trace, parts = current(), self.packing.parts
        position = trace.outside.positions[id(self.copy)] - 1
        trace.originals.append(lambda objects: parts(outline, objects[position]))
        return len(trace.originals) * COLUMN

    def _model(self, outline: Outline, leaves: list[_Leaf]) -> Any:
        """What stands for the items. Its leaves are added to `leaves`."""
        match outline:
            case Records(cls, description, fields):
                parts = [self._model(x, leaves) for x in fields]
                made = containers.CONTAINERS[cls].build(cls, description, parts)  # type: ignore[union-attr]
                if containers.is_mutable(made):
                    self._classes.add(cls)
                    self._outlines[id(made)] = outline
                return self.give_up() if Pool.for_record(made) else made
            case Lists() | UnevenArrays():
                lengths = next(self._columns)
                positions = lengths._replace(value=ops.iota(size=lengths.value.shape[0]))
                leaves.append(_Leaf([0], positions))
                level = self._level(outline, lengths)
                if not isinstance(outline, Lists) or outline.cls is list:
                    return Span(level, 0)
                count = number(axes.length(lengths.dims[0]))
                member = GivenPool(outline.cls, level, count, self._hand_back).member(0)
                self._outlines[id(member)] = outline
                return member
            case Numbers(classes):
                column, codes = next(self._columns), next(self._columns) if classes[1:] else None
                leaves.append(_Leaf([cls() for cls in classes], column, codes))
                return classes[0]()
            case Labels(labels):
                leaves.append(_Leaf([*labels], None, next(self._columns)))
                return labels[0]
            case Arrays(dtype):
                dims = (column := next(self._columns)).dims[1:]
                leaves.append(_Leaf([], column))
                return new_array(ir.unspecified(ir.Type(dtype, axes.padded(dims))), dims)
        return None

    def _level(self, outline: Lists | UnevenArrays, lengths: Column) -> Level:
        room, exists = lengths.longest(), axes.mask(lengths.dims)
        each: Any = np.append(new_array(ops.where(exists, lengths.value, 0)), 0)
        starts: Any = np.cumsum(each) - each
        counts: Any = np.stack([each, np.zeros_like(each)], 1)
        first = next(self._columns)
        self._columns = itertools.chain([first], self._columns)
        total: Any = first.dims[0]
        rows, format = total.bound + room, None
        if isinstance(outline, Lists):
            format, stacks = self._stacks(outline.item, rows)
            self._counts.append(counts.storage)
        else:
            value = axes.resized(next(self._columns).value, (rows, *first.value.shape[1:]))
            stacks = [new_array(value, (rows, *first.dims[1:]))]
            self._arrays.append(stacks[0].storage)
        level = Level(format, starts, counts, room, stacks, self._first_identity(outline))
        self._levels.append((level, outline, total, [x.value for x in stacks]))
        return level

    # What the function does with it

    def fill_in(self, key: Any) -> Any:
        """What a `defaultdict` of lists, dicts or sets gives for a key that it lacks.

        That makes each call write the whole dict back, so it is traced only once a run has met one.
        """
        trace, value = current(), self._value
        is_member = isinstance(value, Member) and value.pool.cls is self.packing.factory
        if not is_member and not (
            type(value) is Span and value.level.format and self.packing.factory is list
        ):
            return refuse_new_key()
        if not (site := Site("the keys of this dict", self._name, anywhere=True)).guess:
            site.check(ir.FALSE, lambda: True)
            raise branches.Unreachable
        position = number(self._length.length + self._filled.value)
        trace.assign(self._filled, self._filled.value + 1)
        made = value.pool.container(position) if is_member else value.level.at(position)
        if is_member and trace.identities:
            trace.identities.give(made, position.value + value.pool.level.identity)
        trace.outside.hooks.Item(self.copy, key).value = made
        return made

    def _state(self) -> Any:
        """The tail or the table, if that is all that the copy holds."""
        return next(iter(self.copy)) if len(self.copy) == 1 else None

    def _note_state(self, appended: tuple[Any, ...]) -> None:
        state = self._state()
        self._states[id(state)] = state, appended, _contents(state)

    def _appended_items(self) -> tuple[Any, ...] | None:
        """None if anything else has happened to it."""
        _, appended, contents = self._states.get(id(state := self._state()), (None, None, []))
        return appended if appended is not None and _are_same(contents, _contents(state)) else None

    @contextlib.contextmanager
    def appending(self, item: Any) -> Iterator[None]:
        trace, before = current(), self._appended_items()
        arrays = [x.storage for x in containers.leaves(item) if isinstance(x, Tracer) and x.ndim]
        is_plain = trace.conditional is trace.regions[0] and not any(map(self._is_lent, arrays))
        yield
        if before is not None and is_plain:
            self._note_state((*before, item))
            self._appended.update(y for x in arrays for y in with_hubs(x))

    def changes(self) -> list[edits.Edit] | None:
        """Call when the function has returned. None if it is to be refilled as any other is."""
        trace, found = current(), list[edits.Edit]()
        self._is_ending, appended = True, self._appended_items()
        if self.packing.item.is_immutable:
            if appended is None:
                return None
        elif trace.outside.took_id or trace.world.left_roots:
            self.give_up()
        elif appended is None:
            self._hand_back()
            found += self._replacing()
        for level, outline, total, before in self._levels:
            if not _are_same(before, [x.storage.latest() for x in level.stacks]):
                found.append(self._overwriting(level, outline, number(total.length), before))
        return found + [(ByIdentity(edits.extend), self.copy, list(appended or ()))] * bool(
            appended
        )

    def _replacing(self) -> list[edits.Edit]:
        if self._is_table:
            return edits.between(self.copy, edits.Saved({}, {}))
        if has_tail(self.copy) and self.copy[-1].format.has_origins:
            self._own_stacks = self.copy[-1].stacks
        return [(ByIdentity(edits.splice), self.copy, 0, self.given, [*self.copy])]

    def _overwriting(
        self, level: Level, outline: Outline, count: Any, before: list[ir.Value]
    ) -> edits.Edit:
        """Only the items that have changed are written, so that other threads keep their own."""
        is_flat = isinstance(outline, Lists) and outline.item.is_immutable
        if not (level.format and is_flat) or any(x.dtype.kind == "c" for x in before):
            self.give_up()
        differ: Any = False
        for new, old in zip(level.stacks, map(new_array, before)):
            differ = differ | (new != old) | (np.signbit(new) != np.signbit(old))
        rows: Any = np.flatnonzero(differ[:count])
        items = Tail(level.format, rows.size, 0, *(x[rows] for x in level.stacks))
        overwrite = functools.partial(self.packing.overwrite, outline)
        return ByIdentity(overwrite), self.given, rows, [items]

    def _is_lent(self, storage: Storage) -> bool:
        own = {*self._counts, *self._arrays}
        return any(x in own or not own.isdisjoint(x.twins) for x in with_hubs(storage))

    def compare_arrays(self, *storages: Storage) -> None:
        """Call before `is`. An array that is kept in a row may have other names as well."""
        if any(map(self._is_lent, storages)):
            self.give_up()

    def watch(self, flat: Flat, known: int) -> None:
        """Call with whatever goes to the host. Its first objects are `known` to be the caller's.

        A host call gets copies of arrays in any case, but a result would have to be the original.
        """
        if self.packing.item.is_immutable:
            return
        trace, stacks = current(), {id(x): x.storage for x in self._own_stacks}
        arrays = (x for x in flat.leaves if isinstance(x, Tracer) and id(x) not in stacks)
        storages = {y for x in arrays for y in with_hubs(x.storage)} - self._appended

        def holds(*own: Storage) -> bool:
            return any(not {x, *x.twins}.isdisjoint(own) for x in storages)

        if self._is_ending and holds(*self._arrays, *stacks.values()):
            self.give_up()
        if holds(*self._counts):
            self._hand_back()
        for x in flat.objects[known:]:
            if x is self.copy:
                self.give_up()
            is_copy = type(x) in self._classes and id(x) in trace.doubles
            if is_copy or (has_tail(x) and any(map(self._may_hold_one, _formats(x[-1].format)))):
                self._hand_back()

    def _may_hold_one(self, format: RowFormat) -> bool:
        classes = set(map(type, containers.nodes(format.item)))
        is_shared = format.is_given or format in current().shared_rows
        return format.has_spans or (is_shared and not self._classes.isdisjoint(classes))


def _formats(format: RowFormat) -> Iterator[RowFormat]:
    yield format
    for inner in format.inner:
        yield from _formats(inner)


def _contents(tree: Any) -> list[Any]:
    """What stays the same until something in `tree` is written."""
    found = containers.reachable([tree])
    return [x.storage.latest() if isinstance(x, Tracer) else x for x in found]


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b))
