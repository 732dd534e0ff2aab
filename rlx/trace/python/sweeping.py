"""Freeing the members of a pool that a loop has made and dropped again.

All that a trip leaves behind is in the loop's state. So a member that was made in the loop is dead
if its home is nowhere in that. Such a home has a *tag* in its high bits, which sets it apart from
the program's own numbers. One of those that looks like a home only keeps a dead member for longer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64, kind
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.core import containers
from rlx.trace.core.state import Place, current, may_be_differentiated
from rlx.trace.flow import branches, loops
from rlx.trace.flow.indexed_iterables import make_range
from rlx.trace.flow.joins import Snapshot
from rlx.trace.flow.loop_passes import Ending
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_leaves import row_of

if TYPE_CHECKING:
    from rlx.trace.python.hash_tables import Table

#: The low bits of a home are its row. Above them is this number plus a label for the table.
_ROW_BITS, _TAG = 40, 0x2B5A00
#: A table is swept this many times while as many rows are handed out as it has.
_SWEEPS = 4


def row_of_home(home: Any) -> Any:
    return home & ((1 << _ROW_BITS) - 1)


def tag_of(owner: Hashable) -> int:
    return (_TAG + int(current().label(owner).array)) << _ROW_BITS


def is_safe(formats: Iterable[RowFormat]) -> bool:
    """Whether rows may be swept. Padding may look like a home, so two runs can free different ones.

    A derivative runs a loop again, and needs each float in the row that it had the first time.
    """
    has_floats = any(kind(x.dtype) in "fc" for format in formats for x in format.leaves)
    return not (has_floats and may_be_differentiated())


def tick(clock: Tracer, taken: int, rows: int, sweep: Callable[[Ending], None]) -> None:
    """Count some of the `rows` as taken. Each loop around will `sweep` after a few of its trips."""

    def if_due(ending: Ending) -> None:
        if clock.storage in ending.before_trip:
            began, period = earlier(clock, ending.before_trip), max(rows // _SWEEPS, 1)
            is_due = ops.not_equal(began // period, clock.value // period)
            branches.branch(is_due, lambda: sweep(ending), lambda: None)

    clock.store(clock.value + taken)
    for region in current().regions if not clock.storage.links else ():
        if region.is_loop and region.start > clock.storage.born:
            region.sweeps[clock.storage] = if_due


def earlier(x: Tracer, places: dict[Place, Any]) -> ir.Value:
    return places[x.storage][0] if x.storage in places else x.value


def homes_in(state: Snapshot, own: Collection[Any], tag: int, beyond: int) -> Any:
    """The row of each number that is not in the `own` places, or `beyond` if it is no home."""
    values = {x: None for path, x in state.values.items() if path[0] not in own}
    numbers = [x for x in values if isinstance(x, ir.Value) and x.dtype == INT64 and x.type.size]
    flat = [new_array(ir.reshape_to(x, (x.type.size,))) for x in (*numbers, ir.index(-1))]
    rows: Any = np.concatenate(flat) - tag
    return np.where((rows < 0) | (rows > beyond), beyond, rows)


def new_homes(table: Table, count: int) -> Callable[[Any], Any]:
    """From a position to its home, for homes that may be freed. After a miss all are zero."""
    homes, clock, tag = operations.full((count,), 0, INT64), table.taken, tag_of(table.formats)
    assert clock is not None

    def add(i: Any) -> None:
        row_of(homes, indexing.integer(i)).store(table.index.add_home(clock.value) + tag)

    def sweep(ending: Ending) -> None:
        own, beyond = {x.storage for x in containers.leaves(table.index)}, table.index.rows + 1
        marks = operations.full((beyond + 1,), False, np.dtype(bool))
        marks[homes_in(ending.state, own, tag, beyond)] = True
        _free(table, marks, earlier(clock, ending.before_loop))

    fits = table.has_room(table.index.used() + count)
    branches.branch(fits, lambda: loops.each(make_range(count), add), lambda: None)
    tick(clock, count, table.index.rows, sweep)
    return lambda i: number(row_of(homes, indexing.integer(i)).value)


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
