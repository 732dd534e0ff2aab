"""What programs do with lists whose length, or whose order, depends on the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.errors import TraceError
from rlx.trace import arrays, control, loops, rows
from rlx.trace import dims as axes
from rlx.trace.checks import refuse_unless
from rlx.trace.expressions import if_, operate
from rlx.trace.series import make_enumerate
from rlx.trace.state import current
from rlx.trace.trees import is_open


def extend(items: list[Any], more: Any) -> None:
    loops.each(more, lambda x: rows.append(items, x))


def joined(*parts: Any) -> list[Any]:
    items = current().made([])
    for part in parts:
        extend(items, part)
    return items


def sliced(items: list[Any], key: slice) -> list[Any]:
    size = axes.extent(rows.length(items), len(items) - 1 + rows.capacity(items[-1]))
    found = current().made([])
    loops.each(arrays.arange(size)[key], lambda i: rows.append(found, rows.item_at(items, i)))
    return found


def find(items: Any, wanted: Any) -> Any:
    """The position of the first item that equals `wanted`, or None."""

    def look(pair: Any) -> Any:
        position, x = pair
        return if_(x is wanted or operate("eq", x, wanted), lambda: control.Return(position), _none)

    return control.returned(loops.each(make_enumerate(items), look))


def _none() -> None:
    return None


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
        refuse_unless(~np.isnan(array).value, what, "Use `np.argmin`, `np.sort` or the like.")


def in_order(items: list[Any], keys: list[Any], reverse: bool) -> list[Any]:
    """`sorted`, for items of one type and shape whose keys are numbers or tuples of numbers."""
    tuples = all(type(key) is tuple for key in keys)
    columns = [arrays.asarray(list(x)) for x in (zip(*keys, strict=True) if tuples else [keys])]
    if any(x.ndim != 1 or x.dtype.kind == "c" for x in columns):
        raise TraceError(
            "These items are sorted by more than real numbers.",
            hint="Give a `key` that picks the numbers, or use `np.argsort`.",
        )
    for column in columns:
        _refuse_nan(column)
    # Reversing before and after keeps equal items in their order, as Python does.
    step = -1 if reverse else 1
    order = np.lexsort(tuple(x[::step] for x in reversed(columns)))[::step]
    stacked: list[Any] = current().made([])
    rows.open_rows(stacked, items[0], lambda _: len(items), strict=False)
    for x in items[::step]:
        rows.append(stacked, x)
    return current().made([rows.item_at(stacked, i) for i in order])


def _is_traced(x: Any) -> bool:
    return is_open(x) or arrays.has_tracer(x)


def call_method(name: str, plain: Callable[..., Any], items: list[Any], *args: Any) -> Any:
    """One of the `METHODS` of a list. `plain` calls Python's own."""
    match name, args:
        case "extend", [more] if is_open(items) or is_open(more):
            return extend(items, more)
        case "copy", [] if is_open(items):
            return joined(items)
        case "pop", [] if is_open(items):
            return rows.pop(items)
        case "index", [wanted] if _is_traced(items) or _is_traced(wanted):
            return index(items, wanted)
    return plain(*args)


METHODS = ("extend", "copy", "pop", "index")
