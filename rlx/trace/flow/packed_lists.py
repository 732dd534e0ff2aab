"""Long lists of like items, which are kept as arrays so that a traced index can pick among them.

A list that is only read stays as it is, and each read packs a copy. One that is written, or that
holds lists which may be, becomes a growing list.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from rlx import ir
from rlx.ir import integers
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import (
    Kind,
    Tracer,
    as_dim,
    depends_on_data,
    new_array,
    number,
    size_of,
)
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.known import inputs_of, peek
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed, Tail, has_tail, is_growing
from rlx.trace.core.state import convert, current
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_items import are_alike, is_collection
from rlx.trace.flow.row_leaves import is_stored, read_only, typical

#: Packing arrays copies them on every call, so it takes this many to be worth the shorter program.
FEWEST_ARRAYS = 256
#: A traced key picks among the items of a Python container by branches, up to this many.
LARGEST_CHOICE = 64
#: A list of this many numbers is packed if the data decides which of them is replaced.
_FEWEST_WRITTEN = 12
#: The code that uses one of several growing lists is traced for each, up to this many.
_MOST_BUCKETS = 4


def is_worth_packing(items: Any, *, by_data: bool = False) -> bool:
    """`by_data` says that the data picks the item, so that unrolling is no way out."""
    if type(items) not in (list, tuple) or not items or is_growing(items):
        return False
    if len(items) == 1 and not by_data:
        return False
    first = typical(*items[:2], items[-1])
    if is_collection(first) and (by_data or Keyed.of(first)):
        return are_alike(items) and current().packs(math.inf if by_data else len(items))
    if by_data and are_many_buckets(first, len(items)):
        return are_alike(items) and current().packs(math.inf)
    leaves = [] if has_tail(first) else containers.leaves(first)
    if not all(map(is_stored, leaves)) or not are_alike(items):
        return False
    if any(getattr(x, "kind", None) is Kind.ARRAY for x in leaves):
        is_long = len(items) > LARGEST_CHOICE if by_data else len(items) >= FEWEST_ARRAYS
        return is_long and current().packs(math.inf)
    return current().packs(max(len(items), len(items) * len(leaves) // 2 * (type(first) is list)))


def are_many_buckets(first: Any, count: int) -> bool:
    """Whether this many lists like the `first` are too many for branches to pick among."""
    return type(first) is list and (not first or is_growing(first)) and count > _MOST_BUCKETS


def is_packed_for(items: Any, key: Any) -> bool:
    """Whether `items[key]` is best done on arrays."""
    if not isinstance(key, Tracer) or key.ndim or peek(key.value) is not None:
        return False
    is_pinnable = inputs_of(key.value) <= current().pinnable
    return not is_pinnable and is_worth_packing(items, by_data=depends_on_data(key))


def is_packed_to_write(items: Any, key: Any) -> bool:
    """Whether `items[key] = x` is best done on arrays. By branches, each would give every item."""
    is_short = type(items) is list and len(items) >= _FEWEST_WRITTEN and depends_on_data(key)
    if is_short and all(getattr(x, "ndim", 0) == 0 and is_stored(x) for x in items):
        return are_alike(items) and current().packs(math.inf)
    return is_packed_for(items, key) and can_change(items)


def is_picked_at_run_time(items: Any, key: Any) -> bool:
    """Whether the data gives `key`, or loops do that are too long to be worth unrolling."""
    if not isinstance(key, Tracer) or key.ndim or peek(key.value) is not None:
        return False
    if depends_on_data(key):
        return True
    trips = inputs_of(key.value) & current().trips
    count = math.prod(integers.bounds(trip)[1] + 1 for trip in trips)
    has_arrays = any(getattr(x, "ndim", 0) for x in containers.leaves(items))
    is_long = count > (FEWEST_ARRAYS if has_arrays else LARGEST_CHOICE)
    return is_long or (bool(trips) and current().packs(0))


def holds_own_lists(items: Sequence[Any]) -> bool:
    """Whether it has lists, dicts or sets of the function's own, and so is likely to change."""
    first = typical(*items[:2])
    return type(items) is list and (type(first) is list or is_collection(first)) and _is_own(first)


def can_change(items: Any) -> bool:
    """The caller's arrays and containers could not be put back, once they had been packed."""
    parts = (x for item in {id(x): x for x in items}.values() for x in containers.nodes(item))
    return type(items) is list and all(map(_is_own, parts))


def _is_own(x: Any) -> bool:
    if isinstance(x, Tracer):
        return x.kind is not Kind.ARRAY or bool(x.storage.born)
    return not containers.is_mutable(x) or bool(current().birth(x))


def pack(items: list[Any]) -> None:
    """Make a growing list of `items`, outside the branches and loops that it is older than."""
    convert(items, functools.partial(GrowingList.pack, items))


def repeated(items: Any, times: Any) -> list[Any] | None:
    """`items * times`, if that is a list of one number, label or None, and `times` is traced."""
    if type(items) is not list or len(items) != 1 or is_growing(items):
        return None
    is_traced = (
        isinstance(times, Tracer) and times.kind is not Kind.ARRAY and times.dtype.kind in "iu"
    )
    parts = containers.nodes(items[0])
    is_shared = any(
        containers.is_mutable(x) or getattr(x, "kind", None) is Kind.ARRAY for x in parts
    )
    if not is_traced or is_shared or peek(times.value) is not None or not current().packs(math.inf):
        return None
    dim, made = as_dim(number(integers.clamp(indexing.integer(times), 0, None))), current().made([])
    format = RowFormat.shared(items[0], current().origin(made), boxes=True)
    stacks = format.packed(items * (rows := format.room.rows(max(axes.bound(dim), 1))), rows)
    made.append(Tail(format, size_of(dim), 0, *stacks))
    return made


def copied_item(items: Sequence[Any], position: Start) -> Any:
    """A read-only copy of the item at an unchecked position, or the very list if it has a pool."""
    trace = current()
    if (known := trace.copies.get(id(items))) and _are_same(known[0], items):
        _, format, values = known
        stacks = list(map(new_array, values))
    else:
        origin, names = (trace.origin(items), len(items)), tuple(map(id, items))
        format = RowFormat(typical(*items), origin, boxes=True, copies=names)
        stacks = format.packed(items, len(items), copy=True)
        if not any(isinstance(x, Tracer | Either) for x in containers.reachable([items])):
            values = [ir.constant(ir.known(x.value)) for x in stacks]
            trace.copies[id(items)] = [*items], format, values
    item = format.read(stacks, ir.index(position))
    return item if format.has_pooled_lists else read_only(item)


def _are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
