"""The caller's lists or arrays of unlike lengths, which lie end to end in shared stacks.

A row that holds one of them needs only its position among those of its *level*.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlx import ir
from rlx.ir import integers
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import indexing
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers
from rlx.trace.core.placeholders import Tail
from rlx.trace.core.state import current
from rlx.trace.flow.row_leaves import freeze, mismatch, row_of

if TYPE_CHECKING:
    from rlx.trace.core.identities import Remade
    from rlx.trace.flow.row_formats import RowFormat


@dataclass(eq=False)
class Level:
    #: That of the lists' items. None if they are arrays, whose rows are in the only stack.
    format: RowFormat | None
    #: For each, its first row; and its length with a zero, which is a boxed list's `count`. The
    #: last is empty, and stands for any position past the end.
    starts: Tracer
    counts: Tracer
    #: No length is more than this, and the stacks have as many rows to spare.
    room: int
    stacks: Sequence[Tracer]
    #: The identity of the first list.
    identity: int

    def at(self, position: Any) -> Any:
        """A list or an array, as a view."""
        trace, last = current(), len(self.starts) - 1
        row = integers.clamp(ir.index(indexing.integer(position)), 0, last)
        count, end = row_of(self.counts, row), len(self.stacks[0]) - self.room if self.stacks else 0
        start = integers.clamp(row_of(self.starts, row).value, 0, end)

        def part(stack: Tracer, length: Dim) -> Tracer:
            steps = ([int(a == b) for a in range(stack.ndim)] for b in range(stack.ndim))
            starts = [start, *[0] * (stack.ndim - 1)]
            return stack.viewed(stack.map.mapped(starts, steps, (length, *stack.dims[1:])))

        made: Any
        if self.format:
            parts = (part(x, self.room) for x in self.stacks)
            made = freeze(trace.made([Tail(self.format, count, None, *parts)]))
            if trace.identities:
                trace.identities.give(made, ir.index(indexing.integer(position)) + self.identity)
        else:
            length = integers.clamp(row_of(count, 0).value, 0, self.room)
            made = part(self.stacks[0], axes.extent(length, self.room))
        trace.spans[id(made)] = made, Span(self, position)
        return made

    def original(self, position: int, remade: Remade, cls: type = list) -> Any:
        """On the host, the caller's own. After those come the new ones of a `defaultdict`."""
        return remade.first(self.identity + position, cls())


class Span:
    """In an item, this stands for the list or the array at a position of a level."""

    __slots__ = ("level", "position")

    def __init__(self, level: Level, position: Any) -> None:
        self.level, self.position = level, position

    @staticmethod
    def of(x: Any) -> Span | None:
        return x if isinstance(x, Span) else current().spans.get(id(x), (x, None))[1]

    def holding(self, x: Any) -> Span:
        """`x` in the form of this model."""
        if (span := Span.of(x)) is None or span.level is not self.level:
            raise mismatch()
        return span


containers.CONTAINERS[Span] = containers.Container(
    lambda x: (x.level, [x.position]), lambda cls, level, parts: cls(level, *parts)
)
