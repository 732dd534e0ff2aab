"""What programs do with lists whose length, or whose order, depends on the data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace import arrays, control, indexing, loops, rows
from rlx.trace import dims as axes
from rlx.trace.checks import refuse_unless
from rlx.trace.expressions import if_, operate
from rlx.trace.places import will_change
from rlx.trace.series import make_enumerate
from rlx.trace.state import current, insist
from rlx.trace.tracer import Tracer
from rlx.trace.trees import is_open


def extend(items: list[Any], more: Any, function: Callable[[Any], Any] = lambda x: x) -> None:
    loops.each(more, lambda x: rows.append(items, function(x)))


def joined(*parts: Any) -> list[Any]:
    items = current().made([])
    for part in parts:
        extend(items, part)
    return items


def sliced(items: list[Any], key: slice) -> list[Any]:
    size = axes.extent(rows.length(items), len(items) - 1 + rows.capacity(items[-1]))
    found = current().made([])
    extend(found, arrays.arange(size)[key], lambda i: rows.item_at(items, i))
    return found


def first(items: Any, *default: Any) -> Any:
    """`next` of a generator expression."""

    def finish(signal: Any) -> Any:
        return signal.value if signal else next(iter(()), *default)

    return control.split(loops.each(items, control.Return), finish)


def find(items: Any, wanted: Any) -> Any:
    """The position of the first item that equals `wanted`, or None."""

    def look(pair: Any) -> Any:
        position, x = pair
        return if_(
            x is wanted or operate("eq", x, wanted), lambda: control.Return(position), lambda: None
        )

    return control.returned(loops.each(make_enumerate(items), look))


def index(items: Any, wanted: Any) -> Any:
    def checked(position: Any) -> Any:
        if position is None:
            raise ValueError("x is not in list")
        return position

    _refuse_nan(wanted)
    return control.split(find(items, wanted), checked)


def _refuse_nan(x: Any) -> None:
    """Python finds a NaN by its identity, and sorts one by the accidents of its algorithm."""
    if (array := arrays.asarray(x)).dtype.kind == "f":
        what = "A NaN is looked up or sorted in a Python list."
        refuse_unless(
            ~arrays.asarray(np.isnan(array).any()).value, what, "Use `np.argmin` or `np.sort`."
        )


@contextlib.contextmanager
def _as_rows(items: list[Any]) -> Iterator[ir.Value]:
    """Gives the positions of all the rows. A list whose length stays known is made plain again."""
    was_open = is_open(items)
    rows.absorb(items)
    yield ops.iota(size=rows.capacity(items[0]))
    if not was_open:
        rows.close_rows(items, items[0].count)
        rows.freeze(tuple(items))


def _position(items: list[Any], key: Any) -> ir.Value:
    given = ir.index(indexing.integer(key))
    return ir.select(given < 0, given + rows.length(items), given)


def pop(items: list[Any], key: Any = -1) -> Any:
    with _as_rows(items) as places:
        item, is_last = rows.item_at(items, key), type(key) is int and key == -1
        later = ir.astype(places >= _position(items, key), INT64)
        rows.rearrange(items, None if is_last else places + later, -1)
    return item


def store(items: list[Any], key: Any, item: Any) -> None:
    with _as_rows(items) as places:
        rows.item_at(items, key)  # For its IndexError.
        position, last = _position(items, key), rows.length(items)
        rows.append(items, item)
        rows.rearrange(items, ops.where(ops.equal(places, position), ir.index(last), places), -1)


def insert(items: list[Any], key: Any, item: Any) -> None:
    with _as_rows(items) as places:
        last = ir.index(rows.length(items))
        position = ops.minimum(ops.maximum(_position(items, key), 0), last)
        rows.append(items, item)
        earlier = places - ir.astype(places > position, INT64)
        rows.rearrange(items, ops.where(ops.equal(places, position), last, earlier))


def reverse(items: list[Any]) -> None:
    with _as_rows(items) as places:
        rows.rearrange(items, ir.index(rows.length(items)) - 1 - places)


def sort(items: list[Any], keys: list[Any], descending: bool) -> None:
    """For items of one type and shape, whose keys are numbers or tuples of numbers."""
    rows.absorb(keys)
    columns = rows.columns(keys)
    if not rows.is_flat(keys[0].model.item) or any(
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
        rows.rearrange(items, ops.gather(order.value, places))


def _is_traced(*items: Any) -> bool:
    return any(is_open(x) or arrays.has_tracer(x) for x in items)


def call_method(name: str, plain: Callable[..., Any], items: list[Any], *args: Any) -> Any:
    """One of the `METHODS` of a list. `plain` calls Python's own."""
    match name, args:
        case "index", [wanted] if _is_traced(items, wanted):
            return index(items, wanted)
        case "remove", [wanted] if _is_traced(items, wanted):
            will_change(items)
            call_method("pop", items.pop, items, index(items, wanted))
            return None
        case "pop", [key] if items and isinstance(key, Tracer) and insist(key.value) is None:
            return pop(items, key)
        case "extend", [more] if is_open(more):
            return extend(items, more)
    stand_in = is_open(items) and _OF_OPEN_LISTS.get(name)
    return stand_in(items, *args) if stand_in else plain(*args)


_OF_OPEN_LISTS: dict[str, Callable[..., Any]] = {
    "extend": extend,
    "copy": joined,
    "pop": pop,
    "insert": insert,
    "reverse": reverse,
}
METHODS = ("index", "remove", *_OF_OPEN_LISTS)
