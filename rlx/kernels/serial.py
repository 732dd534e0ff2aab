"""Steps so small that one program runs them all, loops and branches included, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from rlx.kernels import spelling
from rlx.kernels.rows import write_rows, write_share
from rlx.kernels.tiling import Tiling
from rlx.kernels.writer import Writer
from rlx.lower.nests.plan import Choice, Nest, Repeat, Step, flatten
from rlx.lower.nests.scalars import TRUE
from rlx.lower.nests.terms import Buffer


def write_serial(
    writer: Writer,
    steps: Sequence[Step],
    tile: Callable[[Nest], Tiling],
    private: Collection[Buffer],
) -> None:
    """Write `steps`. Scalars stay in registers, and those that are `private` never leave them."""
    nests = [step for step in flatten(steps) if isinstance(step, Nest)]
    stores = [store for nest in nests for store in nest.stores]
    in_memory = {x.buffer for x in stores if x.lanes or x.combine or x.mask is not TRUE}
    written = dict.fromkeys(x.buffer for x in stores if x.buffer.length == 1)
    for buffer in (x for x in written if x not in in_memory):
        zero = spelling.constant(0, buffer.element)
        text = zero if buffer in private else f"tl.load({writer.pointer(buffer)})"
        writer.registers[buffer] = writer.let(text, "scalar")
    _write_steps(writer, steps, tile)
    shared = [x for x in writer.registers if x not in private]
    if shared:
        writer.line("tl.debug_barrier()")
    for buffer in shared:
        writer.line(f"tl.store({writer.pointer(buffer)}, {writer.registers[buffer]})")


def _write_steps(writer: Writer, steps: Sequence[Step], tile: Callable[[Nest], Tiling]) -> None:
    for step in steps:
        if isinstance(step, Nest):
            _write_nest(writer, tile(step))
            continue
        assert isinstance(step, Choice | Repeat)
        flag = writer.registers.get(step.flag) or f"tl.load({writer.pointer(step.flag)})"
        # Triton 3.6 crashes on a block that it can prove dead, so the condition is hidden from it.
        flag += " == (tl.program_id(0) == 0)"
        headers = [f"if {flag}:", "else:"] if isinstance(step, Choice) else [f"while {flag}:"]
        for header, block in zip(headers, step.blocks):
            with writer.scope(header):
                _write_steps(writer, block, tile)


def _write_nest(writer: Writer, tiling: Tiling) -> None:
    with writer.scope():
        if tiling.grid > 1:
            write_share(writer, tiling, "0", 1)
        else:
            write_rows(writer, tiling, "0", barrier=True)
    if not tiling.nest.writes <= writer.registers.keys():
        writer.line("tl.debug_barrier()")
