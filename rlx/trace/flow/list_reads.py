"""Reading a growing list. This takes branches, as an item may be a fixed one or in the tail."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import integers
from rlx.ir.types import FLOAT64, INT64
from rlx.trace.arrays import arranging, indexing, operations
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.core.guesses import Site
from rlx.trace.core.placeholders import has_tail, refuse_growing_list
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.flow import branches, row_leaves
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.padded_items import Padded, common_length
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.spans import Span


def item_at(growing: GrowingList, key: Any) -> Any:
    """`items[key]`, for an integer key."""
    fixed, size, given = growing.fixed, ir.index(growing.length()), ir.index(indexing.integer(key))
    check((given < size) & (given >= -size), lambda: IndexError("list index out of range"))
    position = (
        indexing.integer(number(ir.select(given < 0, given + size, given)))
        if integers.bounds(given)[0] < 0
        else given
    )

    def among(first: int) -> Any:
        if first == len(fixed):
            in_tail = integers.linear((1, position), (-1, len(fixed)))
            return row_leaves.freeze(growing.read(in_tail))
        here = ir.ops.equal(ir.index(position), first)
        return branches.branch(here, lambda: fixed[first], lambda: among(first + 1))

    return among(0)


@branches.splitting
def refuse_nan(x: Any) -> None:
    """Python finds a NaN by identity and sorts it unpredictably, which cannot be reproduced."""
    if row_leaves.is_flat(x) and (array := operations.asarray(x)).dtype.kind == "f":
        what = "A NaN is looked up, compared or sorted in a Python list."
        refuse_unless(
            ~operations.asarray(np.isnan(array).any()).value, what, "Use `np.argmin` or `np.sort`."
        )


def with_arrays(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, with a ragged array in place of each argument that is a growing list."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    key = next((key for key, x in given.items() if has_growing(x)), None)
    if key is None:
        return function(*args, **kwargs)

    def proceed(array: Any) -> Any:
        new = given | {key: array}
        positional = (new[i] for i in range(len(args)))
        return with_arrays(function, *positional, **{name: new[name] for name in kwargs})

    if growing := GrowingList.of(given[key]):
        return _as_array(growing, proceed)
    return with_arrays(lambda *rows: proceed(type(given[key])(rows)), *given[key])


def has_growing(x: Any) -> bool:
    """Whether `x` is a growing list, or a list or a tuple with one among its items."""
    return bool(GrowingList.of(x)) or (type(x) in (list, tuple) and any(map(GrowingList.of, x)))


def _as_array(growing: GrowingList, function: Callable[[Any], Any]) -> Any:
    """`function` of the list as a ragged array.

    With an empty tail, NumPy would give the array another dtype or shape. So on that path
    `function` gets a plain list of the fixed items.
    """
    fixed, format = growing.fixed, growing.format
    if format.item is None and not growing.tail.stacks and growing.length() == 0:
        return function([])
    has_lists = format.inner or format.has_spans or format.has_pooled_lists
    if not format.leaves or not (has_lists or format.is_padded or row_leaves.is_flat(format.item)):
        refuse_growing_list(growing.items)
    format.room.becomes_array(growing.capacity)

    def with_tail() -> Any:
        parts = [with_arrays(operations.asarray, fixed)] if fixed else []
        added, is_as_typed = _stacked(format, growing.stacks())

        def with_rows(rows: Tracer) -> Any:
            return function(arranging.concatenate([*parts, rows], 0))

        if is_as_typed is ir.TRUE or any(x.dtype == FLOAT64 for x in parts):
            return with_rows(added)
        site = Site("the dtype of this array")
        if not site.guess:  # Most lists that may hold floats do, beside such as a first `0`.
            site.check(is_as_typed, lambda: True)
            return with_rows(added)
        return branches.branch(
            is_as_typed,
            lambda: with_rows(added),
            lambda: with_rows(operations.astype(added, INT64)),
        )

    has_rows = ir.index(growing.length()) > len(fixed)
    return branches.branch(has_rows, with_tail, lambda: with_arrays(function, fixed))


def joining_axis(join: Any, growing: GrowingList, axis: Any = 0, **_: Any) -> int | None:
    """The axis along which `np.concatenate` or its kin joins these arrays, if they differ in it."""
    item = growing.format.item
    if not isinstance(item, Padded) or growing.format.lesson.has_none or type(axis) is not int:
        return None
    rank = item.contents.ndim
    if join is np.concatenate:
        axis += rank * (axis < 0)
    elif rank == 1:
        axis = 0 if join is np.hstack else None
    else:
        axis = int(join is not np.vstack)
    return axis if any(x.position == axis for x in item.uneven) else None


def with_joined_tail(growing: GrowingList, axis: int, join: Callable[[list[Any]], Any]) -> Any:
    """`join` of the arrays in a list, with its tail made one array along a `joining_axis`."""
    fixed, format = growing.fixed, growing.format

    def with_tail() -> Any:
        tail = format.item.joined(axis, *growing.stacks()[: len(format.leaves)])
        is_in_c_order = tail.ndim == 1 or format.leaves[0].strides is not None
        return join([*fixed, new_array(tail.value, tail.dims, "C" if is_in_c_order else None)])

    return branches.branch(ir.index(growing.length()) > len(fixed), with_tail, lambda: join(fixed))


class _Rows(NamedTuple):
    """`np.array` of some items. Unless it `is_as_typed`, its floats are all ints on this path."""

    array: Tracer
    is_as_typed: ir.Value = ir.TRUE


def _from_columns(format: RowFormat, stacks: Sequence[Tracer], rank: int) -> _Rows:
    """`_stacked` for flat items."""
    if not format.leaves or not row_leaves.is_flat(format.item):
        raise row_leaves.mismatch()
    if format.lesson.has_none:
        what = "A list of numbers has None in it on this path."
        refuse_unless(_truth(~stacks[-1].any()), what, "Use NaN in place of None.")
    codes = format.codes(stacks)
    found = [x.column(stacks[i], codes.get(i)) for i, x in enumerate(format.leaves)]
    columns: Any = [x for x, _ in found]
    array = (
        columns[0]
        if row_leaves.is_stored(format.item)
        else operations.asarray(np.stack(columns, rank))
    )
    wide = [is_wide for x, is_wide in found if not np.can_cast(x.dtype, INT64)]
    if not wide or any(x is True for x in wide):
        return _Rows(array)
    return _Rows(array, functools.reduce(ir.ops.bitwise_or, map(_truth, wide)))


def _stacked(format: RowFormat, stacks: Sequence[Tracer], rank: int = 1) -> _Rows:
    """The `stacks` are cut short, and their first `rank` axes number the items."""
    if isinstance(format.item, Padded) and not format.lesson.has_none:
        return _Rows(format.item.stacked(*stacks[: len(format.leaves)]))
    if isinstance(format.item, Span) and not format.lesson.has_none:
        level, positions = format.item.level, stacks[0]
        each = common_length(level.counts[positions, 0])
        refuse_unless(_truth(each > 0), "These lists are empty.", "Use arrays.")
        rows = level.starts[positions][..., None] + new_array(ir.ops.iota(size=level.room))[:each]
        inside = [x[rows] for x in level.stacks]
        own = level.format
        return _stacked(own, inside, rank + 1) if own else _Rows(inside[0])
    if format.has_pooled_lists and not format.lesson.has_none:
        (pool,) = format.item.pool.exported()
        return _stacked(pool.format, [x[stacks[0]] for x in pool.stacks], rank)
    if not has_tail(format.item) or format.lesson.has_none:
        return _from_columns(format, stacks, rank)
    (inner,), (numbers, *rest) = format.inner, stacks[: len(format.leaves)]
    length: Any = inner.length
    if length is None:
        length = common_length(numbers[..., 0])
        what = "These lists are empty, or have lost items from their fronts."
        refuse_unless(_truth((length > 0) & ~numbers[..., 1].any()), what, "Use arrays.")
    cut = [x[(*[slice(None)] * rank, slice(length))] for x in rest]
    return _stacked(inner, cut, rank + 1)


def _truth(x: Any) -> ir.Value:
    return operations.asarray(x).value
