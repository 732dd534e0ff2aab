"""Freeing the members of a pool that a loop has made and dropped again.

All that a trip leaves behind is in the loop's state. So a member that was made in the loop is dead
if its home is nowhere in that. Such a home has a *tag* in its high bits, which sets it apart from
the program's own numbers. One of those that looks like a home only keeps a dead member for longer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64, kind
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.core import containers
from rlx.trace.core.state import current, derivative_order
from rlx.trace.flow import branches, loops
from rlx.trace.flow.indexed_iterables import make_range
from rlx.trace.flow.joins import Snapshot
from rlx.trace.flow.row_leaves import row_of
from rlx.trace.python.hash_tables import Table

#: The low bits of a home are its row. Above them is this number plus a label for the table.
_ROW_BITS, _TAG = 40, 0x2B5A00
#: A table is swept this many times while as many rows are handed out as it has.
_SWEEPS = 4


def row_of_home(home: Any) -> Any:
    return home & ((1 << _ROW_BITS) - 1)


def _tag(table: Table) -> int:
    return (_TAG + int(current().label(table.formats).array)) << _ROW_BITS


def clock(table: Table) -> ir.Value:
    assert table.taken is not None
    return table.taken.value


def is_safe(table: Table) -> bool:
    """Whether it may be swept. Padding may look like a home, so two runs can free different rows.

    A derivative runs a loop again, and needs each float in the row that it had the first time.
    """
    leaves = table.formats.values.leaves if table.formats.values else []
    has_floats = any(kind(x.dtype) in "fc" for x in leaves)
    return not (has_floats and (derivative_order.get() > 1 or current().world.closed_to))


def new_homes(table: Table, count: int) -> Callable[[Any], Any]:
    """From a position to its home, for homes that `sweep` may free. After a miss all are zero."""
    homes = operations.full((count,), 0, INT64)

    def add(i: Any) -> None:
        row_of(homes, indexing.integer(i)).store(table.index.add_home(clock(table)) + _tag(table))

    fits = table.has_room(table.index.used() + count)
    branches.branch(fits, lambda: loops.each(make_range(count), add), lambda: None)
    table.count_taken(count)
    return lambda i: number(row_of(homes, indexing.integer(i)).value)


def sweep(table: Table, state: Snapshot, loop_began: ir.Value, trip_began: ir.Value) -> None:
    """Call at the end of a trip, with what the `clock` said before. Most trips do nothing."""
    period = table.index.rows // _SWEEPS
    is_due = ops.not_equal(trip_began // period, clock(table) // period)
    own = {x.storage for x in containers.leaves(table.index)}
    values = {x: None for path, x in state.values.items() if path[0] not in own}
    numbers = [x for x in values if isinstance(x, ir.Value) and x.dtype == INT64 and x.type.size]
    branches.branch(is_due, lambda: _free(table, _marked(table, numbers), loop_began), lambda: None)


def _marked(table: Table, numbers: Iterable[ir.Value]) -> Tracer:
    """For each row, whether its home is among the `numbers`. The last is for all that are none."""
    beyond = table.index.rows + 1
    marks = operations.full((beyond + 1,), False, np.dtype(bool))
    held = np.concatenate([new_array(ir.reshape_to(x, (x.type.size,))) for x in numbers])
    marks[np.clip(held - _tag(table), 0, beyond)] = True
    return marks


def _free(table: Table, marks: Tracer, loop_began: ir.Value) -> None:
    index = table.index
    rows = new_array(ops.iota(size=index.rows + 1))
    # Worked out beforehand, as a home may be freed before its keys are.
    is_dead = (index.owners == rows) & (index.births >= new_array(loop_began)) & ~marks[:-1]
    is_dead &= rows > 0

    def visit(i: Any) -> None:
        row = ir.index(indexing.integer(i)) + 1
        owner = row_of(index.owners, row).value

        def free() -> None:
            branches.branch(ops.equal(owner, row), lambda: None, lambda: index.leave_bucket(row))
            index.free(row)

        branches.branch(row_of(is_dead, owner).value, free, lambda: None)

    loops.each(make_range(number(index.used())), visit)
