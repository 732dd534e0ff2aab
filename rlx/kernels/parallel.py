"""Writing a parallel loop as one kernel. Its programs share the trips, and keep totals apart."""

from __future__ import annotations

import functools
from dataclasses import replace

from rlx.ir import Type
from rlx.kernels.lanes import write_lanes
from rlx.kernels.serial import Serial
from rlx.kernels.tiling import for_one_program
from rlx.kernels.writer import Writer
from rlx.lower.gpu.loops import Spread
from rlx.lower.nests import scalars
from rlx.lower.nests.block import local, read
from rlx.lower.nests.index import Variable, of
from rlx.lower.nests.plan import Count, Nest, Step, Store, each_step, flatten, rename, uses
from rlx.lower.nests.spaces import Elements, Rows
from rlx.lower.nests.terms import Buffer
from rlx.lower.parallel import parts

#: The elements of a nest that a thread holds at once.
ELEMENTS_PER_THREAD = 4


def write_parallel(writer: Writer, given: Count, spread: Spread) -> list[Nest]:
    """Returns the nest that then combines the programs' totals, if there are any."""
    whole = parts.dated(given)
    totals = [x for x in whole.totals or () if x.buffer.length == 1]
    own = {x: local(x.element) for total in totals for x in total.buffers}
    (loop,) = rename([whole], own)
    assert isinstance(loop, Count)
    writer.programs, program = spread.programs, Variable("program", spread.programs)
    writer.bind(program, "tl.program_id(0)")
    starts = (
        Store(own[x], of(0), parts.first_value(total, x, of(0)), frozenset())
        for total in totals
        for x in total.buffers
    )
    begin = [Nest(Elements(()), tuple(starts))] * bool(totals)
    tile = functools.partial(for_one_program, elements=ELEMENTS_PER_THREAD * spread.threads)
    serial = Serial(writer, tile, spread.threads)
    if spread.in_lanes:
        serial.take_registers(begin, own.values())
        serial.steps(begin)
        write_lanes(writer, loop, spread.threads, writer.names[program], spread.programs)
    else:
        loop, private = _with_atomics(loop), {*loop.private, *own.values()}
        serial.take_registers([*begin, loop], private)
        private -= {
            *writer.registers,
            *(x.variable for x in flatten([loop]) if isinstance(x, Count)),
        }
        for buffer in (x for x in uses([loop]) if x in private):
            writer.share_out(buffer)
        serial.steps(begin)
        serial.count(loop, writer.names[program], spread.programs)
    homes = {x: Buffer(Type(x.element, (spread.programs,))) for x in own}
    ends = [Store(y, of(program), read(own[x], ()), frozenset()) for x, y in homes.items()]
    writer.store(ends, after_barrier=False)
    space = Rows(1, spread.programs, of(0))
    item = space.column
    found = {x: scalars.load(y, of(item)) for x, y in homes.items()}
    stores = (x for total in totals for x in parts.folded(total, found, item))
    wanted = tuple(x for x in stores if x.buffer.space != "local")
    return [Nest(space, wanted, (given.source,) if given.source else ())] * bool(wanted)


def _with_atomics(loop: Count) -> Count:
    """Other programs add to the same arrays of totals meanwhile."""
    tables = {x.buffer: x for x in loop.totals or () if x.buffer.length > 1}

    def shared(step: Step) -> list[Step]:
        if not isinstance(step, Nest):
            return [step]
        stores = (
            parts.as_change(x, tables[x.buffer]) if x.buffer in tables else x for x in step.stores
        )
        return [replace(step, stores=tuple(stores))]

    return replace(loop, blocks=(each_step(loop.blocks[0], shared),))
