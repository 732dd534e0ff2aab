"""Lists and deques whose length the data decides.

A list may start to grow that way in mid-life, when several variables already refer to it, so it
has to remain the same Python object. It keeps the *fixed* items that it had, and gets one more: a
`Tail`, whose arrays hold all the rest as rows. Its `len` and its last item are then meaningless.
`GrowingList` is a handle on such a list, and the only way to use one.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from rlx import ir, passes
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.trace.arrays import arranging, indexing
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.placeholders import Tail, Unread, is_box, is_boxed, is_growing, is_window
from rlx.trace.core.python_state import will_change
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import current
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_leaves import freeze, mismatch, typical

ListOrDeque = list[Any] | collections.deque[Any]
#: How many rows to make room for, in stacks of a format.
Rows = Callable[[RowFormat], int]


class Uneven(TraceError):
    """A loop that was taken to append as many items on each trip does something else."""


class GrowingList:
    """A handle on a list or a deque that ends in a `Tail`. It has no state of its own."""

    __slots__ = ("items",)

    def __init__(self, items: ListOrDeque) -> None:
        self.items = items

    @staticmethod
    def of(x: Any) -> GrowingList | None:
        """The handle on `x`, or None if it is anything but a growing list."""
        if not is_growing(x):
            return None
        return BoxedList(x) if is_box(x[-1]) else GrowingList(x)

    @staticmethod
    def start(items: ListOrDeque, like: Any, room: Rows, *, strict: bool = False) -> GrowingList:
        """Give `items` an empty tail, for items `like` one, or of a `Tail`'s or a given format."""
        format = like
        if not isinstance(like, RowFormat):
            origin = current().origin(items)
            format = like.format if type(like) is Tail else RowFormat(like, origin, strict=strict)
        will_change(items)
        items.append(_empty_tail(format, room))
        return GrowingList(items)

    @staticmethod
    def absorb(items: ListOrDeque, room: Rows = lambda _: 0) -> GrowingList:
        """Move all the items into the tail, so that the data can decide their positions too."""
        growing = GrowingList.of(items) or GrowingList.start(items, typical(*items), room)
        if fixed := growing.fixed:
            front = Tail(growing.format, len(fixed), 0, *growing.format.packed(fixed, len(fixed)))
            count, stacks = growing.length(), _stacked(front, growing.tail)
            blanks = growing.format.empty_stacks(len(fixed) + growing.capacity) if stacks else []
            growing._restack(count, _first_rows([x.value for x in stacks], count, blanks))
            _share_memory(growing.tail.stacks, front)
            growing._refill([growing.tail])
        return growing

    @staticmethod
    def pack(items: list[Any]) -> None:
        """`absorb` for a plain list that a traced index is to write."""
        format = RowFormat.shared(typical(*items), current().origin(items), boxes=True)
        stacks = format.packed(items, format.room.rows(len(items)))
        will_change(items)
        items[:] = [Tail(format, len(items), 0, *stacks)]

    @staticmethod
    def absorb_window(window: collections.deque[Any], like: Any) -> GrowingList:
        """`absorb` for a deque with a `maxlen`, which never needs more room than that."""
        fixed = list(window)
        will_change(window)
        window.clear()
        growing = GrowingList.start(window, typical(like, *fixed), lambda _: window.maxlen or 0)
        growing.format.is_sized = True
        for item in fixed:
            growing.append(item)
        return growing

    @property
    def tail(self) -> Tail:
        """Each change to the list gives it a new one, so that a region can undo the change."""
        return self.items[-1]

    @property
    def format(self) -> RowFormat:
        return self.tail.format

    @property
    def fixed(self) -> list[Any]:
        """The ordinary items, which come before those in the tail."""
        return list(self.items)[:-1]

    @property
    def fixed_count(self) -> int:
        return len(self.items) - 1

    @property
    def capacity(self) -> int:
        return capacity(self.tail)

    def row_count(self) -> Start:
        """How many items are in the tail. This exceeds `capacity` once the call has failed."""
        return indexing.integer(self.tail.count)

    def length(self) -> Start:
        rows = integers.clamp(self.row_count(), 0, self.capacity)
        self.format.room.mark_length(rows)
        return integers.linear((1, self.fixed_count), (1, rows))

    def constant_row_count(self) -> int | None:
        """`row_count` if it follows from constants, though the loop that counts it uses data."""
        if is_box(self.items[-1]):  # The loop has had it boxed.
            return None
        count = self.row_count()
        if not isinstance(count, ir.Value) or count.node is None:
            return count if isinstance(count, int) else None
        # Cut a copy of the loop down to what the count needs, and try to evaluate that.
        node, position = count.node, count.node.outputs.index(count)
        alone = ir.build(
            lambda *inputs: [ir.copy_node(node, inputs)[position]], [x.type for x in node.inputs]
        )
        with ir.Scope():  # The copy must not join the program, as it may print.
            known = ir.known(ir.inline(passes.eliminate_dead_code(alone), node.inputs)[0])
        return None if known is None else int(known)

    def read(self, position: Start) -> Any:
        """The item at a position in the tail, which is not checked."""
        return self.format.read(self.tail.stacks, _row_of(self.tail, position))

    def stacks(self) -> list[Tracer]:
        """The rows of the tail's items, in order, as ragged arrays."""
        count = number(integers.linear((1, self.length()), (-1, self.fixed_count)))
        return [stack[:count] for stack in _in_order(self.tail)]

    def copy(self, copy_part: Callable[[Any], Any]) -> ListOrDeque:
        """A list with `copy_part` of each of the fixed items, and of each part of the tail."""
        copied = current().made(self.items.copy())
        tail = containers.map_tree(copy_part, self.items[-1])
        GrowingList(copied)._refill([*map(copy_part, self.fixed), tail])
        return copied

    def append(self, item: Any) -> None:
        packed = current().packed_arguments.get(id(self.items))
        with packed.appending(item) if packed else contextlib.nullcontext():
            self._append(item)

    def _append(self, item: Any) -> None:
        if is_window(self.items):
            excess = integers.linear((1, self.length()), (1, 1 - self.items.maxlen))
            self.trim(integers.clamp(excess, 0, 1), 0)
        self.write(position := self.row_count(), item)
        self.recount(count := integers.linear((1, position), (1, 1)))
        is_roomy = is_window(self.items) and self.items.maxlen <= self.capacity
        if not (self.format.strict or is_roomy):
            self.format.room.check(count, self.capacity)

    def prepend(self, item: Any) -> None:
        """The rows form a ring, so this moves no other item. There must be no fixed items."""
        self.append(item)  # This makes room.
        stacks = [new_array(stack.value, stack.dims) for stack in self.tail.stacks]
        self._restack(self.row_count(), stacks, _row_of(self.tail, self.capacity - 1))
        self.write(0, item)

    def write(self, position: Start, item: Any) -> None:
        """Put `item` at a position in the tail. Nothing may have been read from that row."""
        self.format.write(self.tail.stacks, _row_of(self.tail, position), item)

    def trim(self, front: Start, back: Start) -> None:
        """Drop some items at each end. There must be no fixed items."""
        count = integers.linear((1, self.length()), (-1, front), (-1, back))
        stacks = [new_array(stack.value, stack.dims) for stack in self.tail.stacks]
        self._restack(integers.clamp(count, 0, None), stacks, _row_of(self.tail, front))

    def rearrange(self, sources: ir.Value, change: int = 0) -> None:
        """Make item `i` the one that is at `sources[i]`, and add `change` to the length."""
        rows = _row_of(self.tail, sources)
        count = integers.clamp(integers.linear((1, self.length()), (1, change)), 0, None)
        self._restack(count, _gathered(self.tail.stacks, rows, count, self.tail.stacks))

    def store(self, position: Start, item: Any) -> None:
        """Replace an item. There must be no fixed items."""
        stacks = [new_array(x.value, x.dims) for x in self.tail.stacks]  # Items read keep theirs.
        self._restack(self.row_count(), stacks, indexing.integer(self.tail.head))
        self.write(position, item)

    def recount(self, count: Start) -> None:
        """Put in place of `row_count` what it is known to be."""
        will_change(self.items)
        self.items[-1] = Tail(self.format, number(count), self.tail.head, *self.tail.stacks)

    def version(self) -> object:
        """What stays equal for as long as an iterator over it can go on as it began."""
        return integers.affine(self.row_count()) if type(self.items) is list else self.tail

    def enlarge(self, room: Rows) -> None:
        """Add `room` to the capacity."""
        if stacks := self.tail.stacks:
            size = self.capacity + _granted(self.format, room)
            rows = _row_of(self.tail, ir.ops.iota(size=size))
            blanks = self.format.empty_stacks(size)
            self._restack(count := self.row_count(), _gathered(stacks, rows, count, blanks))

    def close(self, count: int) -> None:
        """Make it a plain list again, given that its tail holds `count` items."""
        for stack in self.tail.stacks:
            stack.storage.read()  # This refuses if an array was written after it was appended.
        items = [self.read(i) for i in range(count)]
        if current().shared_rows or current().has_copied_a_row:
            freeze(tuple(items))
        self._refill(self.fixed + items)

    def _refill(self, items: list[Any]) -> None:
        self.items.clear()
        self.items.extend(items)

    def _restack(self, count: Start, stacks: Sequence[Tracer], head: Start = 0) -> None:
        """Give the tail new stacks. Items that were read are views of the old, which stay as is."""
        if self.format.strict:
            raise Uneven("This loop does more than append to a list.")
        _share_memory(stacks, self.tail)
        will_change(self.items)
        self.items[-1] = Tail(self.format, number(count), number(head), *stacks)


class BoxedList(GrowingList):
    """A list that is, or was put in, an item of another. Every change is a write to its arrays."""

    __slots__ = ()

    @property
    def tail(self) -> Tail:
        box = self.items[-1]
        numbers = box.count.value  # This refuses if a write to a twin may have changed the list.
        if box.format.length is not None:
            return Tail(box.format, box.format.length, 0, *box.stacks)
        count, head = (number(new_array(numbers)[i].value) for i in range(2))
        is_ring = not (box.format.is_given or box.format.is_in_table)
        return Tail(box.format, count, head if is_ring else 0, *box.stacks)

    def version(self) -> object:
        return self.format.length is None and self.items[-1].count.storage.read()

    def read(self, position: Start) -> Any:
        return super().read(ir.index(position))  # So that a number is no view of the stack.

    def write(self, position: Start, item: Any) -> None:
        self._refuse_if_lent()
        super().write(position, item)
        (numbers := self.items[-1].count).store(numbers.value)

    def _refuse_if_lent(self) -> None:
        if self.format.is_carried:
            refuse_unless(
                ir.index(indexing.integer(self.tail.head)) < self.capacity,
                "This list is changed after it has been put in another container.",
                "Store a copy of it, or go on with a new list.",
            )

    def append(self, item: Any) -> None:
        self.format.vary_length()
        super().append(item)

    def recount(self, count: Start) -> None:
        self.items[-1].count[0] = number(count)

    def enlarge(self, room: Rows) -> None:
        """Its room is that of every list of its format."""

    def _restack(self, count: Start, stacks: Sequence[Tracer], head: Start = 0) -> None:
        self._refuse_if_lent()
        tail = self.tail
        if tail.format.arrays:
            raise TraceError(
                "Arrays or lists are moved or replaced in a list that is in another container.",
                hint="Write into them, as in `item[:] = new`, or keep them in one array.",
            )
        if not all(
            map(integers.same, (count, head), (self.row_count(), indexing.integer(tail.head)))
        ):
            self.format.vary_length()
            self.items[-1].count[:] = [number(count), number(head)]
        for old, new in zip(tail.stacks, stacks):
            if new.value is not old.value:
                if tail.format.is_given:  # Its room reaches into the next list.
                    raise mismatch()
                old.storage.write(old.map, new.value, spares_twins=True)
        (numbers := self.items[-1].count).store(numbers.value)


def append(items: ListOrDeque, item: Any) -> None:
    """`items.append(item)`, for a plain list or a growing one."""
    if unread := Unread.of(items):
        items = unread.appended
    _keep_apart(items)
    if growing := GrowingList.of(items):
        growing.append(item)
    else:
        will_change(items)
        items.append(item)


def _keep_apart(items: ListOrDeque) -> None:
    """If a loop has merged a new list with an older one, box that, so that either can change."""
    trace = current()
    for x in trace.doubles.get(id(items), ())[1:]:
        is_own = type(x) is list and trace.birth(x) and id(x) not in trace.doubles
        if is_own and not is_boxed(x) and trace.is_carried(x) and trace.packs(math.inf):
            RowFormat.carried(x, trace.origin(x)).box_in_place(x)


def capacity(tail: Tail) -> int:
    """Items with nothing to store, such as None, take no room."""
    if tail.stacks:
        return axes.bound(tail.stacks[0].dims[0])
    return tail.format.boxed_rows if tail.format.is_in_pool else 1 << 62


def _granted(format: RowFormat, room: Rows) -> int:
    """The rows that `room` asks for, or more if a run has missed with those."""
    return format.room.rows(max(room(format), 1))


def _empty_tail(format: RowFormat, room: Rows) -> Tail:
    return Tail(format, 0, 0, *format.empty_stacks(_granted(format, room)))


def _row_of(tail: Tail, position: Any) -> Any:
    """The row that holds the item at a position, or the rows for an array of positions."""
    head = indexing.integer(tail.head)
    if isinstance(head, int) and (not head or isinstance(position, int)):
        return (head + position) % capacity(tail) if head else position
    return (position + head) % capacity(tail)


def _in_order(tail: Tail) -> Sequence[Tracer]:
    """The stacks, with the first item in the first row."""
    if isinstance(tail.head, int) and not tail.head:
        return tail.stacks
    rows = _row_of(tail, ir.ops.iota(size=capacity(tail)))
    return [new_array(ir.ops.gather(stack.value, rows), stack.dims) for stack in tail.stacks]


def _gathered(
    stacks: Sequence[Tracer], rows: ir.Value, count: Start, others: Sequence[Tracer]
) -> list[Tracer]:
    """New stacks with the first `count` of some `rows`, and past that the rows of the `others`."""
    return _first_rows([ir.ops.gather(stack.value, rows) for stack in stacks], count, others)


def _first_rows(values: Sequence[ir.Value], count: Start, others: Sequence[Tracer]) -> list[Tracer]:
    """The `others` with their first `count` rows replaced, which takes time for just those."""

    def taken(value: ir.Value, other: Tracer) -> Tracer:
        is_used = ir.positions(value.shape, 0) < count
        return new_array(ir.ops.where(is_used, value, other.value), other.dims)

    return list(map(taken, values, others))


def _stacked(*tails: Tail) -> list[Tracer]:
    return [arranging.concatenate(list(stacks), 0) for stacks in zip(*map(_in_order, tails))]


def _share_memory(stacks: Sequence[Tracer], tail: Tail) -> None:
    """In Python, the arrays in the new stacks would be the very ones that are in the old."""
    for leaf in tail.format.arrays:
        entangle(stacks[leaf].storage, tail.stacks[leaf].storage)
