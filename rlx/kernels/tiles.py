"""How a loop nest is shared out among programs, and how much of it each holds at once."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field

from rlx.lower.gpu.target import (
    PROCESSORS,
    WARP,
)
from rlx.lower.nests import costs
from rlx.lower.nests.bounds import Stops, extreme, stops
from rlx.lower.nests.index import (
    Index,
    Variable,
    of,
)
from rlx.lower.nests.plan import Nest
from rlx.lower.nests.scalars import TRUE, Load, Reduce, Scan
from rlx.lower.nests.spaces import Rows, ceiling_divide, power_of_two
from rlx.lower.nests.terms import Buffer, walk

MAX_WARPS = 16
#: The programs of a kernel with run-time bounds take turns. The fewer number all run at once, and
#: beyond the greater, starting those that find nothing to do would cost more than it balances.
RESIDENT_PROGRAMS, MAX_RAGGED_PROGRAMS = 16 * PROCESSORS, 64 * PROCESSORS
#: The most instructions for a thread. The assembler spills far longer code to memory.
MAX_THREAD_WORK = 2048
#: How much stays in the GPU's cache.
CACHED_BYTES = 32 << 20


@dataclass(frozen=True)
class Tiling:
    """A nest over `space`, of which a program holds `height` rows and `width` columns at once."""

    nest: Nest
    space: Rows
    height: int
    width: int
    warps: int
    #: Run-time bounds on the rows, and on columns that programs share without summing along them.
    stops: Stops = field(default_factory=dict)
    #: Whether programs finish one part of every row before they start on the next.
    in_strips: bool = False
    #: How many registers a thread should use, if the assembler is not to choose.
    registers: int | None = None

    @property
    def grid(self) -> int:
        if self.space.shared == "rows":
            return self.space.part.size
        return ceiling_divide(self.space.rows, self.height) * self.space.part.size

    @property
    def reach(self) -> tuple[Index, Index]:
        """How many blocks of rows, and how many parts of each, hold points within the bounds."""
        space = self.space
        if space.shared == "rows":
            return of(1), of(self.grid)
        down = tiles_within(self.stops, space.row, self.height)
        if space.column not in self.stops:
            return down, of(space.part.size)
        return down, tiles_within(self.stops, space.column, self.width)

    @functools.cached_property
    def has_passes(self) -> bool:
        """Whether programs loop over their columns, as they do to share out a run-time length."""
        is_cut = self.space.shared and along_rows(self.nest, self.space)
        return self.steps > 1 or bool(is_cut and self.space.column in stops(self.nest.stores))

    @property
    def steps(self) -> int:
        """How many tiles one program goes through in each pass."""
        space = self.space
        if space.shared == "rows":
            return space.chunk // self.height
        return ceiling_divide(space.chunk or space.columns, self.width)


def taking_turns(tiles: int) -> int:
    """How many programs share up to that many `tiles`, of which a run decides how many exist."""
    return min(tiles, max(RESIDENT_PROGRAMS, tiles // 4), MAX_RAGGED_PROGRAMS)


def tiles_within(ends: Stops, variable: Variable, length: int) -> Index:
    """How many tiles reach the end of `variable`. There is always one, which stores the scalars."""
    if variable not in ends:
        return of(ceiling_divide(variable.size, length))
    return extreme("maximum", [(ends[variable] + length - 1) // length, of(1)])


def warps_for(elements: int, per_thread: int) -> int:
    """Enough warps for `per_thread` elements each, and four as soon as all have one."""
    return max(min(elements // (WARP * per_thread), MAX_WARPS), min(elements // WARP, 4), 1)


def accesses_of(nest: Nest) -> list[Load]:
    """The loads, and the stores as if they were loads."""
    return costs.loads(*nest.terms) + [Load(x.buffer, x.offset, TRUE) for x in nest.stores]


def tapes(nest: Nest) -> set[Buffer]:
    """The arrays beyond the cache's size of which `nest` passes once over a part that moves."""
    accesses = accesses_of(nest)
    counts = Counter(x.buffer for x in accesses)
    return {
        x.buffer
        for x in accesses
        if counts[x.buffer] == 1 and x.buffer.type.nbytes > CACHED_BYTES
        if x.offset.buffers and not costs.loads(x.offset)
        if 2 * costs.footprint(x) <= x.buffer.type.nbytes
        if costs.footprint(x) == nest.space.size * x.dtype.itemsize
    }


def most_each(nest: Nest) -> int:
    """How many elements a thread can take before its code gets too long."""
    work = costs.instructions(*(x.value for x in nest.stores))
    return max(power_of_two(int(MAX_THREAD_WORK / max(work, 1)) + 1) // 2, 1)


def along_rows(nest: Nest, space: Rows) -> list[Reduce | Scan]:
    found = (x for x in walk(nest.terms) if isinstance(x, Reduce | Scan))
    return [x for x in found if x.variable is space.column]
