"""A GPU program: kernel launches over planned memory. Lowering writes it; a driver runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from rlx.errors import Source
from rlx.ir import Graph, Type
from rlx.lower.nests.arena import Tenancy
from rlx.lower.nests.plan import Verdict

#: A line of a kernel. What comes before it writes nothing, nor reads what the last kernel writes.
WAIT_MARK = "# From here on, the kernel before must have finished."
#: Likewise, in a kernel so small that the next may be set up beside it.
EARLY_MARK = "# From here on, the kernel before must have finished, and the next may start."


@dataclass(frozen=True)
class Slot:
    """A row-major array: input, output or constant number `place`, or at that byte of the arena."""

    space: Literal["input", "output", "constant", "arena"]
    place: int
    type: Type


@dataclass(frozen=True)
class Kernel:
    """A module of Triton source. Its function `name` takes one pointer for each slot of a launch.

    The module imports `triton`, `triton.language as tl` and what else it needs. All sizes are
    literals. A bool is a byte, and a complex array is pairs of reals.
    """

    name: str
    source: str
    #: The element type of each pointer.
    pointers: tuple[np.dtype, ...]
    warps: int = 4
    stages: int = 1
    #: How many registers a thread should use, if the assembler is not to choose.
    registers: int | None = None


class Strides(NamedTuple):
    """Where a batch of matrices lies in an array, in elements. Rows or columns are adjacent."""

    start: int
    batch: int
    row: int
    column: int

    def transposed(self) -> Strides:
        return Strides(self.start, self.batch, self.column, self.row)


@dataclass(frozen=True)
class Gemm:
    """A call of cuBLAS in place of a kernel: the third slot gets the product of the first two."""

    batches: int
    rows: int
    columns: int
    depth: int
    strides: tuple[Strides, ...]
    pointers: tuple[np.dtype, ...]
    precision: str

    name = "cublas"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(self.rows, self.depth), (self.depth, self.columns), (self.rows, self.columns)]

    @property
    def source(self) -> str:
        a, b, c = (f"{x}{[self.batches, *shape]}" for x, shape in zip(self.pointers, self.shapes))
        return f"# cuBLAS: {a} @ {b} -> {c}\n"


@dataclass(frozen=True)
class Routine:
    """A call of another library in place of a kernel. Its slots are the operands, then the results.

    `lower/gpu/libraries` defines what each name computes.
    """

    name: str
    operands: tuple[Type, ...]
    results: tuple[Type, ...]
    settings: tuple[tuple[str, Any], ...]

    @property
    def source(self) -> str:
        arguments = [*map(str, self.operands), *(f"{name}={x}" for name, x in self.settings)]
        return f"# {self.name}({', '.join(arguments)}) -> {', '.join(map(str, self.results))}\n"


@dataclass(frozen=True)
class Launch:
    kernel: Kernel | Gemm | Routine
    grid: int
    slots: tuple[Slot, ...]
    lines: tuple[Source, ...] = ()
    #: About how many bytes it reads and writes, and its products' floating-point operations.
    traffic: int = 0
    flops: int = 0


@dataclass(frozen=True)
class Branch:
    """Run `then` if the boolean scalar in `predicate` is set, else `otherwise`."""

    predicate: Slot
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Loop:
    """Run `body` while the boolean scalar in `go` is set. The steps themselves keep it current.

    Where the number of `trips` is known, or is the int64 in `count` when the loop begins, a driver
    may count instead of reading `go`. A negative count means none.
    """

    go: Slot
    body: tuple[Step, ...]
    trips: int | None = None
    count: Slot | None = None
    #: The most that the count can be.
    most: int = 0


@dataclass(frozen=True)
class Island:
    """A graph with no kernel, a library op or a print, which the host has XLA or NumPy run."""

    graph: Graph
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


Step = Launch | Branch | Loop | Island


@dataclass(frozen=True)
class Schedule:
    """Steps that run in order. They write no input, except one that an output replaces."""

    steps: tuple[Step, ...]
    inputs: tuple[Type, ...]
    #: Where each output ends up: its own "output" slot, or the "input" slot that it replaces.
    outputs: tuple[Slot, ...]
    constants: tuple[np.ndarray, ...]
    arena_bytes: int
    #: How the arena is shared, for people to read.
    tenancies: tuple[Tenancy, ...] = ()
    #: Which of the user's loops are parallel, and why.
    loops: tuple[Verdict, ...] = ()
