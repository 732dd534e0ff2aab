"""What programs do with lists whose length, or whose order, depends on the data."""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.tracer import Tracer, depends_on_data
from rlx.trace.core.containers import can_grow, is_open
from rlx.trace.core.python_state import will_change
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import current, insist
from rlx.trace.flow import branches, growing_lists, loops
from rlx.trace.flow.branches import boolean
from rlx.trace.flow.indexed_iterables import as_series, make_enumerate
from rlx.trace.flow.untraced_callers import is_traced
from rlx.trace.python.operators import if_, operate


def extend(items: list[Any], more: Any, function: Callable[[Any], Any] = lambda x: x) -> None:
    source = joined(items) if more is items else more
    loops.each(source, lambda x: growing_lists.append(items, function(x)))


def is_ragged(iterable: Any) -> bool:
    """Whether the data may decide how many items there are."""
    size = getattr(as_series(iterable), "count", None)
    unknown = isinstance(size, ir.Value) and insist(size) is None
    return unknown or is_open(iterable) or isinstance(iterable, loops.Comprehension)


def joined(*parts: Any) -> list[Any]:
    items = current().made([])
    for part in parts:
        extend(items, part)
    return items


def sliced(items: list[Any], key: slice) -> list[Any]:
    size: axes.Dim = len(items)
    if is_open(items):
        size = axes.extent(
            growing_lists.length(items), len(items) - 1 + growing_lists.capacity(items[-1])
        )
    found = current().made([])
    extend(found, operations.arange(size)[key], lambda i: current().outside.hooks.item(items, i))
    return found


def first(items: Any, *default: Any) -> Any:
    """`next` of a generator expression."""

    def finish(signal: Any) -> Any:
        return signal.value if signal else next(iter(()), *default)

    return branches.split(loops.each(items, branches.Return), finish)


def find(items: Any, wanted: Any) -> Any:
    """The position of the first item that equals `wanted`, or None."""

    def look(pair: Any) -> Any:
        position, x = pair
        return if_(
            x is wanted or operate("eq", x, wanted), lambda: branches.Return(position), lambda: None
        )

    return branches.returned(loops.each(make_enumerate(items), look))


def index(items: Any, wanted: Any) -> Any:
    def checked(position: Any) -> Any:
        if position is None:
            raise ValueError("x is not in list")
        return position

    _refuse_nan(wanted)
    return branches.split(find(items, wanted), checked)


def _refuse_nan(x: Any) -> None:
    """Python finds a NaN by its identity, and sorts one by the accidents of its algorithm."""
    if growing_lists.is_flat(x) and (array := operations.asarray(x)).dtype.kind == "f":
        what = "A NaN is looked up or sorted in a Python list."
        refuse_unless(
            ~operations.asarray(np.isnan(array).any()).value, what, "Use `np.argmin` or `np.sort`."
        )


@contextlib.contextmanager
def _as_rows(items: list[Any]) -> Iterator[ir.Value]:
    """Gives the positions of all the rows. A list whose length stays known is made plain again."""
    was_open = is_open(items)
    growing_lists.absorb(items)
    yield ops.iota(size=growing_lists.capacity(items[0]))
    if not was_open:
        growing_lists.close_rows(items, items[0].count)
        growing_lists.freeze(tuple(items))


def _position(items: list[Any], key: Any) -> ir.Value:
    given = ir.index(indexing.integer(key))
    return ir.select(given < 0, given + growing_lists.length(items), given)


def pop(items: list[Any], key: Any = -1) -> Any:
    with _as_rows(items) as places:
        item = growing_lists.item_at(items, key)
        if type(key) is int and key in (0, -1):
            growing_lists.trim(items, key + 1, -key)
        else:
            growing_lists.rearrange(
                items, places + ir.astype(places >= _position(items, key), INT64), -1
            )
    return item


def clear(items: list[Any]) -> None:
    with _as_rows(items):
        growing_lists.trim(items, 0, growing_lists.length(items))


def store(items: list[Any], key: Any, item: Any) -> None:
    with _as_rows(items):
        growing_lists.item_at(items, key)  # For its IndexError.
        growing_lists.trim(items, 0, 0)
        growing_lists.put(items[-1], _position(items, key), item)


def count(items: Any, wanted: Any) -> Any:
    _refuse_nan(wanted)
    same = lambda visit: loops.each(items, lambda x: visit(boolean(operate("eq", x, wanted))))  # noqa: E731
    return current().outside.hooks.callee(sum)(loops.Comprehension(same))


def insert(items: list[Any], key: Any, item: Any) -> None:
    with _as_rows(items) as places:
        last = ir.index(growing_lists.length(items))
        position = ops.minimum(ops.maximum(_position(items, key), 0), last)
        growing_lists.append(items, item)
        earlier = places - ir.astype(places > position, INT64)
        growing_lists.rearrange(items, ops.where(ops.equal(places, position), last, earlier))


def reverse(items: list[Any]) -> None:
    with _as_rows(items) as places:
        growing_lists.rearrange(items, ir.index(growing_lists.length(items)) - 1 - places)


def sort(items: list[Any], keys: list[Any], descending: bool) -> None:
    """For items of one type and shape, whose keys are numbers or tuples of numbers."""
    growing_lists.absorb(keys)
    columns = growing_lists.columns(keys)
    if not growing_lists.is_flat(keys[0].model.item) or any(
        x.ndim > 1 or x.dtype.kind == "c" for x in columns
    ):
        raise TraceError(
            "These items are sorted by more than real numbers.",
            hint="Give a `key` that picks the numbers, or use `np.argsort`.",
        )
    for column in columns:
        _refuse_nan(column)
    # Reversing before and after keeps equal items in their order, as Python does.
    order: Any = np.lexsort(tuple(x[:: -1 if descending else 1] for x in reversed(columns)))
    order = order.size - 1 - order[::-1] if descending else order
    with _as_rows(items) as places:
        growing_lists.rearrange(items, ops.gather(order.value, places))


def _is_unknown(key: Any) -> bool:
    return isinstance(key, Tracer) and insist(key.value) is None


def call_method(name: str, plain: Callable[..., Any], items: list[Any], *args: Any) -> Any:
    """A method for which `has_method` holds. `plain` calls Python's own."""
    match name, args:
        case "index", [wanted] if is_traced(items, wanted):
            return index(items, wanted)
        case "count", [wanted] if is_traced(items, wanted):
            return count(items, wanted)
        case "remove", [wanted] if is_traced(items, wanted):
            will_change(items)
            position = index(items, wanted)
            (pop if is_open(items) or _is_unknown(position) else operator.delitem)(items, position)
            return None
        case "pop", [key] if type(items) is list and items and _is_unknown(key):
            return pop(items, key)
        case "insert", [key, item] if depends_on_data(key):
            return insert(items, key, item) if items else plain(0, item)
        case "extend", [more] if is_ragged(more):
            return extend(items, more)
    stand_in = is_open(items) and _OF_OPEN[type(items)].get(name)
    return stand_in(items, *args) if stand_in else plain(*args)


_OF_BOTH: dict[str, Callable[..., Any]] = {
    "extend": extend,
    "insert": insert,
    "reverse": reverse,
    "clear": clear,
}
_OF_OPEN: dict[type, dict[str, Callable[..., Any]]] = {
    list: _OF_BOTH | {"copy": joined, "pop": pop},
    collections.deque: _OF_BOTH
    | {
        "pop": lambda items: pop(items),
        "popleft": lambda items: pop(items, 0),
        "appendleft": lambda items, item: insert(items, 0, item),
    },
}
_METHODS = {"index", "count", "remove", *_OF_OPEN[list], *_OF_OPEN[collections.deque]}


def has_method(items: Any, name: str) -> bool:
    if can_grow(items):
        return name in _METHODS
    return is_open(items) and name in _METHODS - {"insert", "appendleft"}  # It has a `maxlen`.
