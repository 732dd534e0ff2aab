"""Reading a growing list. This takes branches, as an item may be a fixed one or in the tail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers
from rlx.ir.types import FLOAT64
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.tracer import number
from rlx.trace.core import containers
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.flow import branches, row_leaves
from rlx.trace.flow.growing_lists import GrowingList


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
    if not format.leaves or not (format.inner or row_leaves.is_flat(format.item)):
        containers.refuse_growing_list(growing.items)

    def with_tail() -> Any:
        parts = [with_arrays(operations.asarray, fixed)] if fixed else []
        added = format.as_array(growing.stacks(), has_floats=any(x.dtype == FLOAT64 for x in parts))
        return function(operations.concatenate([*parts, added], 0))

    has_rows = ir.index(growing.length()) > len(fixed)
    return branches.branch(has_rows, with_tail, lambda: with_arrays(function, fixed))
