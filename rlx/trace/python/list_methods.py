"""What programs do with lists whose length, or whose order, depends on the data."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.ir.types import INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.tracer import Tracer, depends_on_data
from rlx.trace.core.handles import Handle
from rlx.trace.core.known import varies
from rlx.trace.core.placeholders import Keyed, can_grow, is_window
from rlx.trace.core.python_state import will_change
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current
from rlx.trace.flow import branches, list_reads, loops, row_leaves
from rlx.trace.flow.branches import boolean
from rlx.trace.flow.growing_lists import GrowingList, ListOrDeque
from rlx.trace.flow.indexed_iterables import SeriesIterator, as_series, is_resumed
from rlx.trace.flow.list_growth import FEWEST_PACKED
from rlx.trace.flow.signals import Return
from rlx.trace.flow.untraced_callers import has_own_iterator, is_traced
from rlx.trace.python import stdlib_bodies
from rlx.trace.python.operators import find, operate


def is_ragged(iterable: Any) -> bool:
    """Whether the data may decide how many items there are."""
    if Keyed.of(iterable):
        return True
    size = getattr(as_series(iterable), "count", None)
    return (
        (isinstance(size, ir.Value) and varies(size))
        or bool(GrowingList.of(iterable))
        or isinstance(iterable, loops.Comprehension | Handle)
        or is_resumed(iterable)
        or has_own_iterator(iterable)
    )


def is_long(iterable: Any) -> bool:
    """Whether a list of an array's or an iterator's items is best made by a loop."""
    series = as_series(iterable) if isinstance(iterable, Tracer | SeriesIterator) else None
    is_many = series is not None and integers.bounds(series.count)[0] >= FEWEST_PACKED
    return is_many and current().packs(math.inf)


def sliced(items: list[Any], key: slice, item: Callable[[list[Any], Any], Any]) -> list[Any]:
    """`items[key]`, where `item(items, i)` reads at a position that may be traced."""
    size: axes.Dim = len(items)
    if growing := GrowingList.of(items):
        size = axes.extent(growing.length(), growing.fixed_count + growing.capacity)
    found = current().made([])
    loops.extend(found, operations.arange(size)[key], lambda i: item(items, i))
    return found


def first(items: Any, *default: Any) -> Any:
    """`next` of a generator expression."""

    def finish(signal: Any) -> Any:
        return signal.value if signal else next(iter(()), *default)

    return branches.split(loops.each(items, Return), finish)


def index(items: Any, wanted: Any) -> Any:
    def checked(position: Any) -> Any:
        if position is None:
            raise ValueError("x is not in list")
        return position

    list_reads.refuse_nan(wanted)
    return branches.split(find(items, wanted), checked)


@contextlib.contextmanager
def _absorbed(items: ListOrDeque) -> Iterator[tuple[GrowingList, ir.Value]]:
    """The list with all its items in its tail, and every position that there is room for.

    A list that was plain is plain again afterwards, as its length is still known.
    """
    was_plain = not GrowingList.of(items)
    growing = GrowingList.absorb(items)
    yield growing, ops.iota(size=growing.capacity)
    if was_plain:
        count = growing.row_count()
        assert isinstance(count, int)
        growing.close(count)
        row_leaves.freeze(tuple(items))


def _position(growing: GrowingList, key: Any) -> ir.Value:
    given = ir.index(indexing.integer(key))
    return ir.select(given < 0, given + growing.length(), given)


def pop(items: ListOrDeque, key: Any = -1) -> Any:
    with _absorbed(items) as (growing, positions):
        item = list_reads.item_at(growing, key)
        if type(key) is int and key in (0, -1):
            growing.trim(key + 1, -key)
        else:
            moves = ir.astype(positions >= _position(growing, key), INT64)
            growing.rearrange(positions + moves, -1)
    return item


def clear(items: ListOrDeque) -> None:
    with _absorbed(items) as (growing, _):
        growing.trim(0, growing.length())


def store(items: ListOrDeque, key: Any, item: Any) -> None:
    with _absorbed(items) as (growing, _):
        list_reads.item_at(growing, key)  # This raises IndexError if the key is out of range.
        growing.store(_position(growing, key), item)


def count(items: Any, wanted: Any) -> Any:
    list_reads.refuse_nan(wanted)
    return loops.fold(items, lambda n, x: operate("add", n, boolean(operate("eq", x, wanted))), 0)


def insert(items: ListOrDeque, key: Any, item: Any) -> None:
    with _absorbed(items) as (growing, positions):
        last = ir.index(growing.length())
        position = ops.minimum(ops.maximum(_position(growing, key), 0), last)
        if type(key) is int and key == 0:
            return growing.prepend(item)
        growing.append(item)
        earlier = positions - ir.astype(positions > position, INT64)
        growing.rearrange(ops.where(ops.equal(positions, position), last, earlier))


def reverse(items: ListOrDeque) -> None:
    with _absorbed(items) as (growing, positions):
        growing.rearrange(ir.index(growing.length()) - 1 - positions)


def rotate(items: ListOrDeque, steps: Any = 1) -> None:
    with _absorbed(items) as (growing, positions):
        length = ops.maximum(ir.index(growing.length()), 1)
        growing.rearrange((positions - ir.index(indexing.integer(steps)) % length) % length)


def _append_left(items: Any, item: Any) -> None:
    if is_window(items):
        with _absorbed(items) as (growing, _):
            excess = integers.linear((1, growing.length()), (1, 1 - items.maxlen))
            growing.trim(0, integers.clamp(excess, 0, 1))
    insert(items, 0, item)


def _extend_left(items: Any, more: Any) -> None:
    loops.each(loops.concatenated(more), lambda x: _append_left(items, x))


def _copy(items: Any) -> Any:
    loops.extend(copy := current().made(collections.deque(maxlen=items.maxlen)), items)
    return copy


def sort(items: list[Any], keys: list[Any], descending: bool) -> None:
    """For items of one type and shape."""
    absorbed_keys = GrowingList.absorb(keys)
    format, stacks = absorbed_keys.format, absorbed_keys.stacks()
    if format.item is None:  # Nothing else has been put in the list.
        message = "'<' not supported between instances of 'NoneType' and 'NoneType'"
        return check(ir.index(absorbed_keys.length()) < 2, lambda: TypeError(message))
    columns = [x for x, leaf in zip(stacks, format.leaves) if leaf.is_number]
    for column in columns:
        list_reads.refuse_nan(column)
    is_real = len(columns) == len(format.leaves) and all(x.dtype.kind != "c" for x in columns)
    order: Any
    if is_real and row_leaves.is_flat(format.item):
        # Reversing before and after keeps equal items in their order, as Python does.
        order = np.lexsort(tuple(x[:: -1 if descending else 1] for x in reversed(columns)))
        order = order.size - 1 - order[::-1] if descending else order
    elif any(pool.cls is not list for pool in format.pools):
        raise TraceError(
            "These items are sorted by more than numbers, and tuples or lists of them.",
            hint="Give a `key` that picks the numbers, or use `np.argsort`.",
        )
    else:
        size = axes.extent(absorbed_keys.length(), absorbed_keys.capacity)
        merge_sort = current().outside.converted(stdlib_bodies.sorted_order)
        order = merge_sort(keys, operations.arange(size), descending)
    with _absorbed(items) as (growing, positions):
        growing.rearrange(ops.gather(order.value, positions))


def _is_unknown(key: Any) -> bool:
    return isinstance(key, Tracer) and varies(key.value)


def call_method(name: str, plain: Callable[..., Any], items: Any, *args: Any) -> Any:
    """A method for which `has_method` holds. `plain` calls Python's own."""
    growing = GrowingList.of(items)
    match name, args:
        case "index", [wanted] if is_traced(items, wanted):
            return index(items, wanted)
        case "index", [_, _, *_] if type(items) is list and is_traced(items, *args):
            return current().outside.converted(stdlib_bodies.index_within)(items, *args)
        case "count", [wanted] if is_traced(items, wanted):
            return count(items, wanted)
        case "remove", [wanted] if is_traced(items, wanted):
            if not growing:
                will_change(items)
            position = index(items, wanted)
            (pop if growing or _is_unknown(position) else operator.delitem)(items, position)
            return None
        case "pop", [key] if type(items) is list and items and _is_unknown(key):
            return pop(items, key)
        case "insert", [key, item] if depends_on_data(key):
            return insert(items, key, item) if items else plain(0, item)
        case "extend", [more] if is_ragged(more):
            return loops.extend(items, more)
    stand_in = growing and _OF_GROWING[type(items)].get(name)
    return stand_in(items, *args) if stand_in else plain(*args)


_OF_BOTH: dict[str, Callable[..., Any]] = {
    "extend": loops.extend,
    "insert": insert,
    "reverse": reverse,
    "clear": clear,
}
_OF_GROWING: dict[type, dict[str, Callable[..., Any]]] = {
    list: _OF_BOTH | {"copy": loops.concatenated, "pop": pop},
    collections.deque: _OF_BOTH
    | {
        "pop": lambda items: pop(items),
        "copy": _copy,
        "rotate": rotate,
        "popleft": lambda items: pop(items, 0),
        "appendleft": _append_left,
        "extendleft": _extend_left,
    },
}
_METHODS = {"index", "count", "remove", *_OF_GROWING[list], *_OF_GROWING[collections.deque]}


def has_method(items: Any, name: str) -> bool:
    if can_grow(items):
        return name in _METHODS
    # A full deque with a `maxlen` refuses `insert`.
    return bool(GrowingList.of(items)) and name in _METHODS - {"insert"}
