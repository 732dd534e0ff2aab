"""Using rows again that hold arrays or records, once nothing refers to them.

A dict's value that is replaced may still be in use, as a view of its row, and so may a record that
is dropped. So each new one gets another row. A program that has filled many is compiled again, with
loops that sweep them (see `sweeping.py`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.arrays.views import View
from rlx.trace.flow.loop_passes import Ending
from rlx.trace.flow.row_leaves import row_of
from rlx.trace.python import sweeping

#: Is given a flag for each row and one to spare, and sets those of further rows that are in use.
Marker = Callable[[Any, Ending], None]


class SpareRows(NamedTuple):
    """Its arrays are changed in place."""

    #: The first `free` of these are so.
    rows: Tracer
    free: Tracer
    #: How many different rows have been taken, and how many times one has.
    used: Tracer
    clock: Tracer

    @staticmethod
    def among(capacity: int, used: int = 0) -> SpareRows:
        numbers = (operations.full((), x, INT64) for x in (0, used, 0))
        return SpareRows(operations.full((capacity,), 0, INT64), *numbers)

    def take(self, stacks: Sequence[Tracer], mark: Marker) -> ir.Value:
        """A row of the `stacks`, which is past their end if they are full."""
        count = ops.maximum(self.free.value - 1, 0)
        row = ops.where(self.free.value > 0, row_of(self.rows, count).value, self.used.value)
        self.free.store(count)
        self.used.store(ops.maximum(self.used.value, row + 1))
        sweeping.tick(self.clock, 1, len(self.rows), lambda x: self._sweep(stacks, mark, x))
        return row

    def _sweep(self, stacks: Sequence[Tracer], mark: Marker, ending: Ending) -> None:
        shapes, capacity = {x.storage.type.shape for x in stacks}, len(self.rows)
        positions = new_array(ops.iota(size=capacity + 1))
        # What is older than the loop may refer to any row that was used before it.
        marks = new_array(sweeping.earlier(self.used, ending.before_loop)) > positions
        marks[np.where(self.free > positions[:-1], self.rows, capacity)] = False
        for path, start in ending.state.values.items():
            *_, alias, position = None, *path
            if type(alias) is tuple and isinstance(alias[-1], View) and position == 0:
                base = alias[-1].stages[0].base
                if base in shapes:
                    marks[np.clip(new_array(cast(ir.Value, start)), 0, capacity)] = True
                elif math.prod(base) in map(math.prod, shapes):
                    return  # It may be a view of a stack, whose row this start does not tell.
        mark(marks, ending)
        is_free = ~marks[:-1] & (self.used > positions[:-1])
        ranks = np.cumsum(is_free)
        rows = operations.full((capacity + 1,), 0, INT64)
        rows[np.where(is_free, ranks - 1, capacity)] = positions[:-1]
        self.rows[...], self.free[...] = rows[:-1], ranks[-1]
