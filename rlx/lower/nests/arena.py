"""Offsets in one arena for buffers, such that no two that are live together overlap."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rlx.errors import Source
from rlx.ir import Type
from rlx.lower.nests.plan import Nest, Opaque, Step, Template, flatten
from rlx.lower.nests.spaces import ceiling_divide
from rlx.lower.nests.terms import Buffer

#: Every buffer starts at a multiple of this many bytes.
ALIGNMENT = 256


@dataclass
class Lifetimes:
    """The first and the last step that needs each buffer, counting steps in program order."""

    now: int = 0
    first: dict[Buffer, int] = field(default_factory=dict)
    last: dict[Buffer, int] = field(default_factory=dict)

    def use(self, buffers: Iterable[Buffer]) -> None:
        """Record one step."""
        self.now += 1
        for buffer in buffers:
            if buffer.space == "arena":
                self.first.setdefault(buffer, self.now)
                self.last[buffer] = self.now

    def repeat(self, start: int, buffers: Iterable[Buffer]) -> None:
        """Record the end of a loop: the next trip needs whatever came from before `start`."""
        self.use(x for x in buffers if self.first.get(x, self.now) <= start)


@dataclass(frozen=True)
class Tenancy:
    """An array's place in the arena, and the steps from the first to the last that needs it."""

    offset: int
    type: Type
    first: int
    last: int
    #: The user's lines behind the step that first writes it.
    lines: tuple[Source, ...] = ()


def place(lifetimes: Lifetimes) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer, and the size of the arena. Each takes the tightest gap."""
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    endings: list[tuple[int, tuple[int, int]]] = []
    total = 0
    for buffer, born in lifetimes.first.items():
        while endings and endings[0][0] < born:
            del taken[bisect.bisect_left(taken, heapq.heappop(endings)[1])]
        size = max(ceiling_divide(buffer.type.nbytes, ALIGNMENT), 1) * ALIGNMENT
        ends = [0, *(end for _, end in taken)]
        gaps = [(start - end, end) for end, (start, _) in zip(ends, taken) if start - end >= size]
        offset = offsets[buffer] = min(gaps)[1] if gaps else ends[-1]
        bisect.insort(taken, (offset, offset + size))
        heapq.heappush(endings, (lifetimes.last[buffer], (offset, offset + size)))
        total = max(total, offset + size)
    return offsets, total


def tenancies(
    lifetimes: Lifetimes, offsets: Mapping[Buffer, int], steps: Sequence[Step]
) -> tuple[Tenancy, ...]:
    writers = [x for x in flatten(steps) if isinstance(x, Nest | Opaque | Template)]
    lines = {buffer: step.lines for step in reversed(writers) for buffer in step.writes}
    return tuple(
        Tenancy(at, x.type, lifetimes.first[x], lifetimes.last[x], lines.get(x, ()))
        for x, at in offsets.items()
    )
