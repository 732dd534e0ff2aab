"""Steps that one program runs by itself, loops and branches included, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from rlx.kernels import spelling
from rlx.kernels.lanes import write_lanes
from rlx.kernels.rows import write_rows, write_share
from rlx.kernels.tiles import Tiling
from rlx.kernels.writer import Writer
from rlx.lower.gpu import loops
from rlx.lower.nests import scalars
from rlx.lower.nests.index import of
from rlx.lower.nests.plan import Choice, Count, Nest, Repeat, Step, flatten
from rlx.lower.nests.scalars import TRUE
from rlx.lower.nests.terms import Buffer, walk
from rlx.lower.parallel.forms import stop_of

#: A counted loop over a few numbers, with at most this many terms, takes this many trips at a time.
MAX_UNROLLED_TERMS, UNROLLED_TRIPS = 80, 32


def _is_slight(loop: Repeat) -> bool:
    """Whether a loop is brief, and has no store to an array that would hold back the next loads."""
    nests = [x for x in loop.blocks[0] if isinstance(x, Nest) and x.space.size == 1]
    has_stores = any(x.length > 1 for x in loop.writes)
    terms = walk(x for nest in nests for x in nest.terms)
    return len(nests) == len(loop.blocks[0]) and len(terms) <= MAX_UNROLLED_TERMS and not has_stores


class Serial:
    def __init__(self, writer: Writer, tile: Callable[[Nest], Tiling], threads: int) -> None:
        self.writer, self.tile, self.threads = writer, tile, threads

    def write(self, steps: Sequence[Step], private: Collection[Buffer]) -> None:
        """Scalars stay in registers, and those that are `private` never leave them."""
        writer = self.writer
        self.take_registers(steps, private)
        self.steps(steps)
        shared = [x for x in writer.registers if x not in private]
        if shared:
            writer.line("tl.debug_barrier()")
        for buffer in shared:
            writer.line(f"tl.store({writer.pointer(buffer)}, {writer.registers[buffer]})")

    def take_registers(self, steps: Sequence[Step], private: Collection[Buffer]) -> None:
        stores = [x for step in flatten(steps) if isinstance(step, Nest) for x in step.stores]
        in_memory = {x.buffer for x in stores if x.lanes or x.combine or x.mask is not TRUE}
        written = dict.fromkeys(x.buffer for x in stores if x.buffer.length == 1)
        for buffer in (x for x in written if x not in in_memory):
            zero = spelling.constant(0, buffer.element)
            text = zero if buffer in private else f"tl.load({self.writer.pointer(buffer)})"
            self.writer.registers[buffer] = self.writer.let(text, "scalar")

    def steps(self, steps: Sequence[Step]) -> None:
        writer = self.writer
        for step in steps:
            if isinstance(step, Nest):
                self._nest(self.tile(step))
            elif isinstance(step, Repeat) and step.count and _is_slight(step):
                # Unrolled, the trips wait for their loads together.
                count = writer.now(scalars.load(step.count, of(0)))
                trips = f"tl.range({count}, loop_unroll_factor={UNROLLED_TRIPS})"
                with writer.scope(f"for {writer.fresh('trip')} in {trips}:"):
                    self.steps(step.blocks[0])
            elif not isinstance(step, Count):
                assert isinstance(step, Choice | Repeat)
                flag = writer.registers.get(step.flag) or f"tl.load({writer.pointer(step.flag)})"
                flag = spelling.unforeseen(flag)
                is_choice = isinstance(step, Choice)
                headers = [f"if {flag}:", "else:"] if is_choice else [f"while {flag}:"]
                for header, block in zip(headers, step.blocks):
                    with writer.scope(header):
                        self.steps(block)
            elif step.totals is not None and loops.suits_lanes(step, is_alone=False):
                write_lanes(writer, step, self.threads, "0", 1)
            else:
                self.count(step, "0", 1)

    def count(self, loop: Count, first: str, stride: int) -> None:
        """Every `stride`th trip from the `first` on."""
        writer, trip = self.writer, self.writer.fresh("trip")
        with writer.scope(f"for {trip} in range({first}, {writer.now(stop_of(loop))}, {stride}):"):
            writer.registers[loop.variable] = writer.let(f"{trip}.to(tl.int64)", "trip")
            self.steps(loop.blocks[0])
        del writer.registers[loop.variable]

    def _nest(self, tiling: Tiling) -> None:
        writer = self.writer
        with writer.scope():
            if tiling.grid > 1:
                write_share(writer, tiling, "0", 1, barrier=True)
            else:
                write_rows(writer, tiling, "0", barrier=True)
        if not tiling.nest.writes <= writer.registers.keys():
            writer.line("tl.debug_barrier()")
