"""How the items of a growing list, or the keys or values of a table, are kept in arrays.

All the items have one structure, such as a pair of a float and a vector. Each leaf of that
structure gets a *stack*: an array with one row for each item. A leaf is a number, an array, or a
*label*, which is a string or a member of an enum.

A leaf may have several *variants*: `0` in one row and `0.5` in the next, or different labels. A
further stack, of small integer *codes*, then says which variant each row has.

A list in an item is *boxed*: its length and its own stacks become arrays, and so leaves. It is then
changed only by writing those, so a list that was read from a row is a view of that row. A dict or a
set is kept in a pool, and its leaf is its home there.

The stacks are made for the first item. If a later one needs more, the format keeps that as a
*lesson* among the function's guesses, and the trace starts again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from rlx import ir
from rlx.ir.types import INT64
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dims
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.storage import Storage, entangle, with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer, lift, new_array, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.guesses import Site
from rlx.trace.core.identities import Remade
from rlx.trace.core.members import Member, Pool, record_member
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.placeholders import (
    Sealed,
    Tail,
    has_tail,
    is_box,
    is_growing,
    refuse_growing_list,
)
from rlx.trace.core.python_state import will_change
from rlx.trace.core.state import NeedsValues, convert, current, now
from rlx.trace.flow import host_rows, padded_items, row_items, row_leaves
from rlx.trace.flow.padded_items import Padded, Path, uneven_axes
from rlx.trace.flow.row_items import can_freeze, outline, untraced
from rlx.trace.flow.row_leaves import CODE, Leaf, freeze, is_stored, mismatch, row_of, typical
from rlx.trace.flow.signatures import signature_of
from rlx.trace.flow.spans import Span

#: The first room of a boxed list whose length varies.
_BOXED_ROWS = 16
#: That of one which is in no other container, in items and in bytes.
_CARRIED_ROWS, _CARRIED_BYTES = 1 << 16, 1 << 26


class _Lesson(NamedTuple):
    #: What the items are like, if the first was None or there was none. It holds nothing traced.
    item: Any = None
    #: The dtype of each leaf's stack.
    dtypes: tuple[np.dtype, ...] = ()
    has_none: bool = False
    #: If the boxed lists of this format differ in length, their least room.
    rows: int = 0
    #: Where the items have tuples that differ in length.
    varying: tuple[Path, ...] = ()
    #: Where they have arrays that do, each with such an axis.
    uneven: tuple[tuple[Path, int], ...] = ()


class _Parts(NamedTuple):
    """What a row holds for one item."""

    is_none: ir.Value
    leaves: list[Any]
    identities: list[ir.Value]


class RowFormat:
    """The structure of one list's items. It learns their variants as items are written."""

    #: The length of a list, a loop over its positions and items, and `branches.split`. The layer
    #: above sets them.
    split: ClassVar[Callable[[Any, Callable[[Any], None]], None]]
    length_of: ClassVar[Callable[[list[Any]], Start]]
    visit: ClassVar[Callable[[list[Any], Callable[[Start, Any], None]], None]]

    def __init__(
        self,
        item: Any,
        origin: Hashable,
        *,
        strict: bool = False,
        boxes: bool = False,
        copies: Hashable = None,
        is_given: bool = False,
        has_origins: bool = False,
    ) -> None:
        """`origin` tells it from others of its line. A `strict` format allows no variants.

        With `boxes`, even the short lists in its items are boxed. `copies` names the items, if it
        is to hold only copies of them.
        """
        trace, item = current(), typical(item)
        self.strict, self.born, self._origin, self._boxes = strict, now(), origin, boxes
        way = trace.packs_from, trace.by_reference
        self._site = Site("the type of these items", origin, outline(item), way)
        self.lesson: _Lesson = self._site.guess or _Lesson()
        #: The formats of the boxed lists in an item, and the length of each list that has this one.
        self.inner: list[RowFormat] = []
        self.length: int | None = None
        #: The pools that its items, and those of its boxed lists, draw on.
        self.pools: list[Pool] = []
        self._copies = copies
        #: Whether it is for a caller's items. Boxed lists of those lie end to end, and cannot grow.
        self.is_given = is_given
        self.item = item if is_given else self._model(self.lesson.item if item is None else item)
        #: How many mutable containers an item has, and how many stacks there are for identities.
        self.objects = len(list(row_items.objects(self.item, self.item)))
        #: Whether a last identity tells which of a caller's items a row is, as arrays have none.
        self.has_origins = has_origins
        self._identities = self.objects + has_origins if trace.identities else 0
        if is_given:
            self.pools = [x.pool for x in containers.nodes(item) if isinstance(x, Member)]
        self._nodes = list(map(signature_of, containers.nodes(self.item)))
        classes = set(map(type, containers.nodes(self.item)))
        self.is_padded, self.has_spans = Padded in classes, Span in classes
        self.has_pooled_lists = isinstance(self.item, Member) and self.item.pool.cls is list
        stored = _stored_leaves(self.item)
        self.leaves = list(map(Leaf, stored, self.lesson.dtypes or [None] * len(stored)))
        places = {id(x): i for i, x in enumerate(stored)}
        padded = (x for x in containers.nodes(self.item) if isinstance(x, Padded))
        #: The models of the leaves that are padded. Their lengths are the leaves that follow.
        self._padded = {places[id(x.contents)]: x for x in padded}
        #: The leaves that are arrays. Each of the others has a stack of codes, after all the rest.
        self.arrays = [i for i, x in enumerate(self.leaves) if x.is_array]
        self._coded = [i for i, x in enumerate(self.leaves) if not x.is_array]
        #: The storages of the arrays that have been written, and whether one may have come twice.
        self._sources: set[Storage] = set()
        self.repeats = self._has_had_none = False
        #: Whether the stacks must keep their size, rather than be enlarged for a later loop.
        self.is_sized = strict
        #: Whether it is from `carried`. Such a list is *lent* to a row: the row gets a copy, and
        #: the list a head past its room, for which a run that changes it is refused.
        self.is_carried = False
        #: Whether it is for a table's keys or values, of which the host makes only those in use.
        self.is_in_table = False
        #: Whether it is for the items of the lists in a pool.
        self.is_in_pool = False
        self.row_bytes = sum(math.prod(axes.padded(x.dims)) * x.dtype.itemsize for x in self.leaves)
        self.room = Room("the length of this container", self.row_bytes, origin, outline(item))

    @staticmethod
    def shared(item: Any, origin: Hashable, *, boxes: bool) -> RowFormat:
        """The one format for all that is made at `origin`, so that a loop can carry any of it."""
        formats, key = current().formats, (origin, outline(typical(item)), boxes)
        if key not in formats:
            formats[key] = RowFormat(item, origin, boxes=boxes)
            formats[key].born, formats[key].is_sized = 0, True
        return formats[key]

    @staticmethod
    def carried(like: list[Any], origin: Hashable) -> RowFormat:
        """One for boxed lists like this, each of which a loop's variable holds on its own."""
        item = like[-1].format.item if has_tail(like) else typical(*like[-1:])
        formats, name = current().formats, (origin, outline(item, loosely=True))
        if name not in formats:
            format = formats[name] = RowFormat.shared(item, name, boxes=False)
            rows = min(_CARRIED_ROWS, _CARRIED_BYTES // max(format.row_bytes, 1))
            format.boxed_rows = format.room.rows(format.room.ample(max(rows, 1)))
            format.is_carried = True
        return formats[name]

    def _model(self, x: Any, path: Path = (), *, is_sealed: bool = False) -> Any:
        """What stands for all items: `x` with typical leaves, and empty boxes for its lists."""
        if span := Span.of(x := typical(x)):
            return Span(span.level, 0)
        if type(x) is np.ndarray:
            x = lift(x)
        if isinstance(x, Padded) or getattr(x, "kind", None) is Kind.ARRAY:
            uneven = [axis for where, axis in self.lesson.uneven if where == path]
            return padded_items.model_of(x, uneven, (self._origin, path))
        is_plain = type(x) is frozenset or (type(x) is tuple and path in self.lesson.varying)
        if isinstance(x, Sealed) or (is_plain and current().packs(math.inf)):
            contents = x.contents if isinstance(x, Sealed) else [*x] if type(x) is tuple else set()
            cls = type(x) if isinstance(x, Sealed) else Sealed.FOR[type(x)]
            return cls(self._model(contents, is_sealed=True))
        if type(x) is list and (is_sealed or row_items.is_to_be_boxed(x, boxes=self._boxes)):
            is_fixed = is_sealed or (self._copies and not current().birth(x))
            if not is_fixed and (lists := Pool.for_list(x, self._origin, len(self.pools))):
                self.pools.append(lists)
                return lists.member(0)
            is_plain = not is_growing(x)
            first = typical(*x) if is_plain else x[-1].format.item
            origin, copies = ((name, len(self.inner)) for name in (self._origin, self._copies))
            inner = RowFormat(first, origin, boxes=self._boxes, copies=self._copies and copies)
            self.pools += inner.pools
            inner.born, inner.is_sized = self.born, True
            inner.length = None if inner.lesson.rows or is_sealed else row_items.known_length(x)
            self.inner.append(inner)
            return [inner.box(inner.length or 0, inner.empty_stacks(inner.boxed_rows))]
        if (records := Pool.for_record(x)) and (record_member(x) or not self._copies):
            self.pools.append(records)
            return records.member(0)
        if row_items.is_to_be_pooled(x, boxes=self._boxes, copies=bool(self._copies)):
            name = self._copies or self._origin, len(self.pools), "pool"
            self.pools.append(pool := Pool.of(x, name, bool(self._copies)))
            return pool.member(0)
        if container := containers.container_of(x):
            refuse_growing_list(x)
            description, children = container.split(x)
            parts = [self._model(child, (*path, i)) for i, child in enumerate(children)]
            return container.build(type(x), description, parts)
        return x

    @functools.cached_property
    def boxed_rows(self) -> int:
        if self.length is not None:
            return max(self.length, 1)
        return self.room.rows(max(self.lesson.rows, _BOXED_ROWS))

    def box(self, length: Start, stacks: Sequence[Tracer]) -> Tail:
        """Its `count` is an array of the length and the head, or is empty if those are fixed."""
        numbers = [number(length), 0] if self.length is None else []
        return Tail(self, operations.asarray(numbers, INT64), None, *stacks)

    def vary_length(self, least: int = 0) -> None:
        """Call before a boxed list of this format gets another length."""
        if self.is_given:
            raise mismatch()
        if self.length is not None or least > self.boxed_rows:
            rows = max(2 * least, 2 * (self.length or 0), _BOXED_ROWS)
            self._learn(rows=rows)

    def allow_for(self, item: Any) -> Any:
        """`item`, sealed where a row's tuples may have any length, and where it has frozensets."""

        def vary(path: Path) -> None:
            self._learn(varying=(*self.lesson.varying, path), dtypes=())

        return row_items.sealed(self.item, item, vary)

    def _learn(self, **lesson: Any) -> NoReturn:
        reshapes = self.is_given and lesson.keys() != {"dtypes"}
        if self.strict or reshapes or not current().packs(math.inf):
            raise mismatch()
        self._site.revise(self.lesson._replace(**lesson))
        raise NeedsValues(set())

    @property
    def _types(self) -> list[tuple[np.dtype, Dims]]:
        """Those of the leaves, the codes, the identities, and the flag for None."""
        more = (
            [CODE] * len(self._coded) + [INT64] * self._identities + [CODE] * self.lesson.has_none
        )
        return [(x.dtype, x.dims) for x in self.leaves] + [(dtype, ()) for dtype in more]

    @property
    def identity_stacks(self) -> range:
        first = len(self.leaves) + len(self._coded)
        return range(first, first + self._identities)

    def empty_stacks(self, rows: int) -> list[Tracer]:
        """Codes start as zero, since none is written while a leaf has but one variant.

        So do homes, which the host follows even in a table's unused rows.
        """
        stacks = []
        for pool in self.pools:
            pool.open()
        for i, (dtype, dims) in enumerate(self._types):
            make = ir.unspecified if i < len(self.leaves) and not self.pools else ir.zeros
            stacks.append(
                new_array(make(ir.Type(dtype, (rows, *axes.padded(dims)))), (rows, *dims))
            )
        return stacks

    def codes(self, stacks: Sequence[Any]) -> dict[int, Any]:
        """The stack of codes of each leaf that has more than one variant."""
        pairs = zip(self._coded, stacks[len(self.leaves) :])
        return {i: stack for i, stack in pairs if len(self.leaves[i].variants) > 1}

    def write(self, stacks: Sequence[Tracer], row: Start, item: Any) -> None:
        """Copy `item` into a row from which no array has been read."""

        def store(stack: Tracer, value: ir.Value, place: Tracer | None = None) -> None:
            place = row_of(stack, row) if place is None else place
            value = axes.resized(value, axes.padded(place.dims))
            # The arrays that were appended before are twins of the stack, and must stay readable.
            stack.storage.write(place.map, value, spares_twins=True)

        if self.objects and (part := row_items.undecided(item)) is not None:
            return RowFormat.split(
                part, lambda x: self.write(stacks, row, row_items.decided(item, part, x))
            )
        is_none, leaves, identities = self._taken_apart(item)
        for i, identity in zip(self.identity_stacks, identities):
            store(stacks[i], identity)
        if self.lesson.has_none:
            store(stacks[-1], ir.astype(is_none, CODE))
        for i, codes in self.codes(stacks).items() if leaves else ():
            store(codes, self.leaves[i].code(leaves[i]))
        for i, (leaf, stack, x) in enumerate(zip(self.leaves, stacks, leaves)):
            if leaf.is_array or leaf.is_number:
                model = self._padded.get(i)
                used = model.part_of(row_of(stack, row), leaves[i + 1 :]) if model else None
                store(stack, operations.asarray(x, leaf.dtype).value, used)
            if leaf.is_array:
                self._note_source(x, stack.storage)
                # Python's list holds the array itself, and would see a later write to it.
                entangle(stack.storage, x.storage)
        for stack in stacks[: len(self.leaves)] if self.pools and is_none is not ir.FALSE else ():
            if stack.ndim == 1 and stack.dtype == INT64:  # A home would keep its member alive.
                store(stack, ir.select(is_none, ir.index(0), row_of(stack, row).value))

    def packed(self, items: Sequence[Any], rows: int, *, copy: bool = False) -> list[Tracer]:
        """Stacks whose first rows hold `items`. With `copy`, their lists are frozen, not boxed."""
        distinct = {id(x): x for x in items}
        if self.inner and len(distinct) < len(items) - sum(x is None for x in items) and not copy:
            raise mismatch()  # As in `[[0] * m] * n`, whose rows are all one list.
        if self.objects and len(distinct) < len(items):
            current().shared_rows.add(self)
        if isinstance(self.item, Member):
            self.item.pool.adopt([x for x in distinct.values() if row_items.is_collection(x)])
        parts = {key: self._taken_apart(x, copy=copy) for key, x in distinct.items()}
        usual = [operations.full(x.dims, 0, x.dtype) if x.is_array else 0 for x in self.leaves]

        def column(dtype: np.dtype, of: Callable[[_Parts], Any]) -> Tracer:
            cells = {key: of(x) for key, x in parts.items()}
            if len(cells) == 1:
                cell = operations.asarray(cells[id(items[0])], dtype)
                return arranging.broadcast_to(cell, (len(items), *cell.dims))
            return operations.asarray([cells[id(x)] for x in items], dtype)

        def cell(value: ir.Value) -> Any:
            return value.array[()] if isinstance(value, ir.Constant) else new_array(value)

        def code(i: int, x: _Parts) -> Any:
            return cell(self.leaves[i].code(x.leaves[i])) if x.leaves else CODE.type(0)

        def identity(i: int, x: _Parts) -> Any:
            return cell(x.identities[i]) if x.identities else 0

        stacks = self.empty_stacks(rows)
        makers: dict[int, Callable[..., Any]] = {
            i: lambda x, i=i: (x.leaves or usual)[i]
            for i, x in enumerate(self.leaves)
            if x.is_array or x.is_number
        }
        for position, i in enumerate(self._coded, len(self.leaves)):
            if len(self.leaves[i].variants) > 1:
                makers[position] = functools.partial(code, i)
        for i, position in enumerate(self.identity_stacks):
            makers[position] = functools.partial(identity, i)
        if self.lesson.has_none:
            makers[len(stacks) - 1] = lambda x: number(x.is_none)
        for i, make in makers.items() if items else ():
            value = column(stacks[i].dtype, make).value
            if len(parts) > 1 and (known := ir.known(value, 1 << 24)) is not None:
                value = ir.constant(known)
            stacks[i].storage.contents = ir.update_axis(stacks[i].value, value, 0, 0)
        for _, leaves, _ in parts.values():
            for i in self.arrays if leaves else ():
                self._note_source(leaves[i], stacks[i].storage)
                for source in with_hubs(leaves[i].storage):
                    source.twins.append(stacks[i].storage)
                    stacks[i].storage.twins.append(source)
        self.repeats |= bool(self.arrays) and len(distinct) < len(items) and not self.inner
        return stacks

    def _taken_apart(self, item: Any, *, copy: bool = False) -> _Parts:
        """The parts of an item, which the format now allows for."""
        trace, present = current(), [x for x in options_of(item) if x is not None]
        is_none: ir.Value = ir.constant(item is None)
        if self.item is None:
            self._has_had_none |= len(present) < len(options_of(item))
            if present:
                self._learn(item=untraced(typical(item)), has_none=self._has_had_none)
        elif len(present) < len(options_of(item)):
            # A None that may be in place of a number has most often been tested for already.
            is_likely = self._boxes or not (present and row_leaves.is_numeric(self.item))
            if is_likely and not self.lesson.has_none:
                self._learn(has_none=True)
            if present and self.lesson.has_none:
                is_none = item.holds(lambda x: x is None)
                item = item.only(lambda x: x is not None)
        if not present:
            return _Parts(is_none, [], [])
        item = self.allow_for(item)
        uneven = tuple(uneven_axes(self.item, item)) if self.arrays else ()
        if uneven and trace.packs(0 if trace.can_unroll else math.inf):
            self._learn(uneven=self.lesson.uneven + uneven, dtypes=())
        objects = list(row_items.objects(self.item, item)) if self.objects else []
        self._note_objects(objects, copy=copy)
        identities = [trace.identities.of(x) for _, x in objects] if trace.identities else []
        identities += [ir.index(0)] * self.has_origins
        original = item
        if self.inner or self.pools or self.is_padded or self.has_spans:
            item = row_items.as_modelled(self.item, item, copy=copy)
        nodes = list(containers.nodes(item))
        leaves = list(filter(is_stored, nodes))
        if len(nodes) != len(self._nodes) or len(leaves) != len(self.leaves):
            raise mismatch()
        for node, usual in zip(nodes, self._nodes):
            if (self.strict or not is_stored(node)) and signature_of(node) != usual:
                raise mismatch()
        leaves = list(map(Leaf.fitting, self.leaves, leaves))
        dtypes: Any = tuple(map(Leaf.holding, self.leaves, leaves))
        if any(dtype is None for dtype in dtypes):
            raise mismatch()
        if dtypes != tuple(x.dtype for x in self.leaves):
            self._learn(dtypes=dtypes)
        freeze(original)
        leaves = list(map(row_leaves.without_none, leaves))
        for leaf, x in zip(self.leaves, leaves):
            leaf.require_exact(x)
            if leaf.learn(x):
                trace.revised_formats.append(self.born)
        return _Parts(is_none, leaves, identities)

    def _note_objects(self, objects: list[tuple[Any, Any]], *, copy: bool) -> None:
        """Call before a row is made to stand for these containers, each after its model."""
        trace = current()
        for model, x in objects:
            is_older = trace.is_carried(x) or not trace.birth(x)
            if not copy and (is_older or id(x) in trace.doubles or trace.list_pools):
                trace.shared_rows.add(self)
            is_record = not (has_tail(model) or isinstance(model, Member))
            is_new = trace.birth(x) > trace.conditional.start
            if is_record and not (copy or is_new or (can_freeze(x) and trace.packs(math.inf))):
                raise mismatch()

    def boxed(self, items: Any, *, copy: bool) -> list[Any]:
        """A list as a boxed one of this format. If it can, the list itself becomes that."""
        trace = current()
        if type(items) is not list:
            raise mismatch()
        is_boxed = is_growing(items) and is_box(items[-1])
        if is_boxed and items[-1].format is self and len(items) == 1:
            return items
        if not (copy or is_boxed or id(items) in trace.doubles or not trace.birth(items)):
            is_lent = not self.is_carried and trace.is_carried(items)
            format = RowFormat.carried(items, trace.origin(items)) if is_lent else self
            format.box_in_place(items)
            return items
        if not (copy or is_boxed or can_freeze(items)):
            raise mismatch()
        box = self.box_of(items, copy=True)
        assert isinstance(box.count, Tracer)
        box.count.writeable = None  # Every change to a boxed list writes this.
        if is_boxed and not copy and _can_be_lent(source := items[-1]):
            source.count[1] = source.count[1] % source.format.boxed_rows + source.format.boxed_rows
        elif is_boxed:
            entangle(box.count.storage, items[-1].count.storage)
        return trace.made([box])

    def box_in_place(self, items: list[Any]) -> None:
        def change() -> None:
            box = self.box_of(items, copy=False)
            will_change(items)
            items[:] = [box]

        convert(items, change)

    def box_of(self, items: list[Any], *, copy: bool) -> Tail:
        length = RowFormat.length_of(items)
        if not isinstance(length, int) or length != self.length:
            self.vary_length(length if isinstance(length, int) else 0)
        if not is_growing(items):
            return self.box(length, self.packed(items, self.boxed_rows, copy=copy))
        stacks = self.empty_stacks(self.boxed_rows)
        length = self.room.fitted(length, self.boxed_rows)
        RowFormat.visit(items, functools.partial(self.write, stacks))
        return self.box(length, stacks)

    def read(self, stacks: Sequence[Tracer], row: Start) -> Any:
        """The item in a row. Its arrays are views of the stacks."""
        codes = self.codes(stacks)
        for i in self.arrays if self.repeats else ():
            _may_overlap_itself(stacks[i].storage)
        leaves = [x.read(stacks[i], codes.get(i), row) for i, x in enumerate(self.leaves)]
        identities = (row_of(stacks[i], row).value for i in self.identity_stacks)
        item = row_items.refilled(self.item, iter(leaves), identities)
        current().rebuilt |= {id(x): x for x in containers.nodes(item) if row_items.is_remade(x)}
        if self.is_given:
            (row_leaves.read_only if self.has_origins else freeze)(item)
        if not self.lesson.has_none:
            return item
        label, is_none = current().label, ir.ops.not_equal(row_of(stacks[-1], row).value, 0)
        if not isinstance(item, Either):
            item = Either(label(signature_of(item)), {signature_of(item): item})
        selector = ir.select(is_none, label(ByIdentity(None)), item.selector)
        return either(selector, item.options | {ByIdentity(None): None})

    def read_on_host(self, stacks: Sequence[Any], rows: np.ndarray, remade: Remade) -> list[Any]:
        """The real items in some rows, once the program has run."""
        return host_rows.items(self, stacks, (rows,), remade)

    def _note_source(self, array: Tracer, stack: Storage) -> None:
        """An array may be in two rows if it was written before, predates the loop, or is a copy."""
        storage = array.storage
        trace, sources = current(), {y for x in with_hubs(storage) for y in (x, *x.twins)}
        start = max((region.start for region in trace.regions if region.is_loop), default=0)
        is_older = any(x.born < start for x in with_hubs(storage))
        again = is_older or array.writeable is None or stack in sources or sources & self._sources
        self._sources.update(with_hubs(storage))
        if stack in sources:  # An item that was read before may now be in two rows.
            _may_overlap_itself(stack)
        if again and not self.repeats:
            self.repeats = True
            trace.revised_formats.append(self.born)


def _may_overlap_itself(stack: Storage) -> None:
    """Have it refuse writes, which might reach two rows."""
    if stack not in stack.twins:
        stack.twins.append(stack)


def _can_be_lent(box: Tail) -> bool:
    return box.format.is_carried and not box.format.arrays and bool(box.count.writeable)  # type: ignore[union-attr]


def _stored_leaves(item: Any) -> list[Any]:
    return list(filter(is_stored, containers.leaves(item)))
