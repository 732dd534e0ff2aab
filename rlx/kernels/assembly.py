"""From a plan to a schedule: source for each kernel, and a place for each buffer."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlx.ir import Type
from rlx.kernels.alignment import copies
from rlx.kernels.attention import write_attention
from rlx.kernels.binary import MAX_THREADS
from rlx.kernels.parallel import write_parallel
from rlx.kernels.products import tile_product, write_product
from rlx.kernels.rows import MAX_EARLY_PROGRAMS, write_rows, write_share
from rlx.kernels.serial import Serial
from rlx.kernels.sorting import write_sort
from rlx.kernels.streaming import write_streaming
from rlx.kernels.tiles import taking_turns, tapes
from rlx.kernels.tiling import reduces_in_one_pass, tile
from rlx.kernels.writer import MAX_NARROW_INDEX, Ready, Writer, needs_wide_indices
from rlx.lower.gpu import loops, schedule
from rlx.lower.gpu.effort import flops
from rlx.lower.gpu.merge_sort import Pass
from rlx.lower.gpu.products import dot_of
from rlx.lower.gpu.schedule import (
    Branch,
    Gemm,
    Island,
    Kernel,
    Launch,
    Loop,
    Routine,
    Schedule,
    Slot,
)
from rlx.lower.gpu.target import WARP
from rlx.lower.nests import arena
from rlx.lower.nests.bounds import has_lengths, is_given
from rlx.lower.nests.effort import traffic
from rlx.lower.nests.index import Dynamic
from rlx.lower.nests.plan import (
    Choice,
    Count,
    Nest,
    Opaque,
    Plan,
    Repeat,
    Step,
    Template,
    flatten,
    own_buffers,
    touched,
)
from rlx.lower.nests.scalars import Load, Reduce, Scan
from rlx.lower.nests.spaces import Tiles, power_of_two
from rlx.lower.nests.terms import Buffer, walk
from rlx.lower.parallel.forms import most_trips

#: Inside a loop, one program does the work of this many sooner than the GPU can come round again.
MAX_SERIAL_PROGRAMS = 4
#: It does the work of this many in the time of one launch.
PROGRAMS_PER_LAUNCH = 2
#: A parallel loop counts as a program for each so many trips.
TRIPS_PER_PROGRAM = 256
#: The copy of a list with room for this many does not keep a loop from being one serial kernel.
MAX_SERIAL_TRIPS = 1 << 17
#: Bounds on a serial kernel, which keep it quick to compile and its arguments few enough.
MAX_SERIAL_STORES, MAX_SERIAL_BUFFERS = 192, 256
#: An input this large, read once, should not push other arrays out of the cache.
MIN_STREAMED_BYTES = 1 << 20

Locate = Callable[..., Slot]
#: A step of the schedule that waits to be told where its buffers are.
Pending = Callable[[Locate], schedule.Step]


def assemble(plan: Plan) -> Schedule:
    assembler = _Assembler(plan)
    pending = assembler.block(plan.steps)
    offsets, arena_bytes = arena.place(assembler.lifetimes)

    def locate(buffer: Buffer, type: Type | None = None) -> Slot:
        assert buffer.space != "local"
        return Slot(buffer.space, offsets.get(buffer, buffer.place), type or buffer.type)

    outputs = tuple(map(locate, plan.outputs))
    tenancies = arena.tenancies(assembler.lifetimes, offsets, plan.steps)
    steps = _resolve(pending, locate)
    return Schedule(steps, plan.inputs, outputs, plan.constants, arena_bytes, tenancies, plan.loops)


def _resolve(steps: Sequence[Pending], locate: Locate) -> tuple[schedule.Step, ...]:
    return tuple(step(locate) for step in steps)


def _uses(steps: Sequence[Step]) -> Counter[Buffer]:
    """How many steps mention each buffer themselves, rather than through steps inside them."""
    return Counter(
        buffer
        for step in flatten(steps)
        for buffer in (own_buffers(step) if isinstance(step, Choice | Repeat) else touched(step))
    )


def _nests(steps: Sequence[Step]) -> list[Nest]:
    return [step for step in flatten(steps) if isinstance(step, Nest)]


class _Assembler:
    def __init__(self, plan: Plan) -> None:
        self.lifetimes = arena.Lifetimes()
        self.tile = functools.cache(tile)
        self.uses = _uses(plan.steps)
        self.written = frozenset().union(*(step.writes for step in plan.steps))

    def block(self, steps: Sequence[Step]) -> list[Pending]:
        pending: list[Pending] = []
        # What the kernel before a step may be writing. Around control flow, that is any kernel.
        busy = self.written
        for run, is_serial in self._runs(steps):
            step = run[0]
            if is_serial and (len(run) > 1 or not isinstance(step, Nest)):
                pending.append(self._serial(run))
            elif isinstance(step, Nest):
                pending.append(self._nest(step, busy))
            elif isinstance(step, Template) and isinstance(step.details, Gemm | Routine):
                loads: list[Any] = [*step.operands.values(), *step.results.values()]
                pending.append(self._call(step.details, [x.buffer for x in loads], [step], 1))
            elif isinstance(step, Template) and isinstance(step.details, Pass):
                writer, grid, warps = write_sort(step)
                pending.append(self._launch(step.name, writer, [step], grid, warps))
            elif isinstance(step, Template):
                writer, grid, blocks = write_attention(step)
                pending.append(self._launch(step.name, writer, [step], grid, *blocks[2:]))
            elif isinstance(step, Count):
                pending += self._parallel(step)
            elif isinstance(step, Opaque):
                pending.append(self._island(step))
            else:
                assert isinstance(step, Choice | Repeat)
                pending.append(self._control(step))
            is_one_kernel = is_serial or isinstance(step, Nest | Template)
            busy = frozenset().union(*(x.writes for x in run)) if is_one_kernel else self.written
        return pending

    def _runs(self, steps: Sequence[Step]) -> Iterator[tuple[list[Step], bool]]:
        """The steps one by one, except for runs of small ones, which make one serial kernel."""
        run: list[Step] = []
        for step in steps:
            is_small = self._is_small(step, 1) and _fits_one_kernel([step])
            if run and not (is_small and _fits_one_kernel([*run, step])):
                yield run, True
                run = []
            if is_small:
                run.append(step)
            else:
                yield [step], False
        if run:
            yield run, True

    def _is_small(self, step: Step, programs: int) -> bool:
        if isinstance(step, Nest):
            return not isinstance(step.space, Tiles) and self.tile(step).grid <= programs
        if isinstance(step, Count):
            is_short = most_trips(step) <= programs * TRIPS_PER_PROGRAM
            is_short |= programs > 1 and _is_brief_at_most(step)
            return is_short and loops.suits_lanes(step, is_alone=True)
        if not isinstance(step, Choice | Repeat):
            return False
        if not all(self._is_small(x, MAX_SERIAL_PROGRAMS) for block in step.blocks for x in block):
            return False
        # A counted loop is one chain of launches, which need not come round. The loops and
        # branches in it would be left to one program either way.
        grids = [self.tile(x).grid for x in step.blocks[0] if isinstance(x, Nest)]
        is_counted = isinstance(step, Repeat) and (step.trips is not None or step.count)
        return not is_counted or sum(grids) <= PROGRAMS_PER_LAUNCH * len(grids)

    def _serial(self, steps: Sequence[Step]) -> Pending:
        nests = _nests(steps)
        private = {
            buffer
            for buffer, count in _uses(steps).items()
            if buffer.space == "arena" and count == self.uses[buffer]
        }
        writer = self._with_lengths(_writer(nests), nests)
        warps = max((self.tile(nest).warps for nest in nests), default=1)
        if len(nests) < len(list(flatten(steps))):
            # Nothing else runs meanwhile, so a loop is quickest with a thread for each element.
            inner = _nests([x for x in steps if not isinstance(x, Nest)])
            held = max((self.tile(x).height * self.tile(x).width for x in inner), default=1)
            shared = (x for x in flatten(steps) if isinstance(x, Count) and x.totals is not None)
            held = max([held, *(power_of_two(most_trips(x)) for x in shared)])
            warps = max(warps, min(held, MAX_THREADS) // WARP)
        Serial(writer, self.tile, warps * WARP).write(steps, private)
        return self._launch("serial", writer, nests, 1, warps)

    def _parallel(self, loop: Count) -> list[Pending]:
        nests, spread = _nests([loop]), loops.spread(loop)
        writer = _writer(nests, is_long=most_trips(loop) > MAX_NARROW_INDEX)
        finish = write_parallel(self._with_lengths(writer, nests), loop, spread)
        launch = self._launch("loop", writer, nests, spread.programs, spread.threads // WARP)
        return [launch, *(self._nest(x, self.written) for x in finish)]

    def _with_lengths(self, writer: Writer, nests: Sequence[Nest]) -> Writer:
        """`writer`, having loaded the caller's lengths, so that no trip of a loop waits for one."""
        terms = walk(x for nest in nests for x in nest.terms)
        for x in (x for x in terms if isinstance(x, Dynamic) and x.buffers and not x.free):
            if is_given(x) and x.buffers.isdisjoint(self.written):
                writer.value(x)
        return writer

    def _nest(self, nest: Nest, busy: frozenset[Buffer]) -> Pending:
        writer, barrier = _writer([nest]), bool(nest.reads & nest.writes)
        if isinstance(nest.space, Tiles) and nest.space.streaming:
            grid, shape = write_streaming(writer, nest, nest.space, barrier=barrier)
            return self._launch("matmul", writer, [nest], grid, shape.warps, shape.stages)
        program = writer.let(f"tl.program_id(0){'.to(tl.int64)' * writer.wide}", "program")
        steady = nest.reads - self.written
        ready = Ready(steady, nest.reads - steady - busy)
        if isinstance(nest.space, Tiles):
            product = tile_product(nest, nest.space)
            _load_lengths(writer, nest, ready)
            for copy in copies(writer, nest, flops(nest)):
                own = replace(product, nest=copy, dot=dot_of(copy))
                write_product(writer, own, program, barrier=barrier)
            shape = product.shape
            return self._launch("matmul", writer, [nest], product.grid, shape.warps, shape.stages)
        tiling = tile(nest, is_alone=True)
        if reduces_in_one_pass(nest):
            writer.streamed = {x for x in steady if x.type.nbytes >= MIN_STREAMED_BYTES}
        writer.tapes = tapes(nest)
        grid = tiling.grid
        is_long = min(taking_turns(grid), MAX_EARLY_PROGRAMS) < grid or tiling.has_passes
        takes_turns = is_long and any(x.weights for x in tiling.reach)
        grid = taking_turns(grid) if takes_turns else grid
        if is_long:
            _load_lengths(writer, nest, ready)
        for copy in copies(writer, tiling.nest, nest.space.size):
            if takes_turns:
                write_share(writer, replace(tiling, nest=copy), program, grid, barrier=barrier)
            else:
                write_rows(
                    writer, replace(tiling, nest=copy), program, barrier=barrier, ready=ready
                )
        kinds = {type(term) for term in walk(nest.terms)}
        name = "scan" if Scan in kinds else "reduce" if Reduce in kinds else "pointwise"
        return self._launch(name, writer, [nest], grid, tiling.warps, 1, tiling.registers)

    def _launch(
        self,
        name: str,
        writer: Writer,
        nests: Sequence[Nest | Template],
        grid: int,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
    ) -> Pending:
        buffers = list(writer.pointers)
        pointers = tuple(x.element for x in buffers)
        kernel = Kernel(name, writer.module(name), pointers, warps, stages, registers)
        return self._call(kernel, buffers, nests, grid)

    def _call(
        self,
        kernel: Kernel | Gemm | Routine,
        buffers: Sequence[Buffer],
        nests: Sequence[Nest | Template],
        grid: int,
    ) -> Pending:
        lines = tuple(dict.fromkeys(line for nest in nests for line in nest.lines))
        self.lifetimes.use(buffers)
        effort = sum(map(traffic, nests)), sum(map(flops, nests))
        return lambda locate: Launch(kernel, grid, tuple(map(locate, buffers)), lines, *effort)

    def _island(self, step: Opaque) -> Pending:
        self.lifetimes.use(step.inputs + step.outputs)
        return lambda locate: Island(
            step.graph,
            tuple(map(locate, step.inputs, step.graph.input_types)),
            tuple(map(locate, step.outputs, step.graph.output_types)),
        )

    def _control(self, step: Choice | Repeat) -> Pending:
        self.lifetimes.use(own_buffers(step))
        start, flag = self.lifetimes.now, Type(step.flag.element)
        blocks = [self.block(block) for block in step.blocks]
        if isinstance(step, Choice):
            return lambda locate: Branch(
                locate(step.flag, flag), *(_resolve(x, locate) for x in blocks)
            )
        self.lifetimes.repeat(start, touched(step))
        return lambda locate: Loop(
            locate(step.flag, flag),
            _resolve(blocks[0], locate),
            step.trips,
            locate(step.count) if step.count else None,
            step.most,
        )


def _is_brief_at_most(loop: Count) -> bool:
    """Whether the data decides how far a slight loop goes, and one block is quick even at most."""
    is_slight = all(isinstance(x, Nest) for x in loop.blocks[0])
    return is_slight and not is_given(loop.stop) and most_trips(loop) <= MAX_SERIAL_TRIPS


def _load_lengths(writer: Writer, nest: Nest, ready: Ready) -> None:
    """Lengths decide what a kernel loads next, so it fetches its numbers as early as it can."""
    if has_lengths(nest.stores):
        numbers = [x for x in walk(nest.terms) if isinstance(x, Load) and x.buffer.length == 1]
        writer.wait(numbers, ready, is_small=False)
        writer.hoist(numbers)


def _writer(nests: Sequence[Nest], *, is_long: bool = False) -> Writer:
    terms = [term for nest in nests for term in (nest.space.position, *nest.terms)]
    return Writer(wide=is_long or needs_wide_indices(terms))


def _fits_one_kernel(steps: Sequence[Step]) -> bool:
    nests = _nests(steps)
    buffers = frozenset().union(*map(touched, steps))
    stores = sum(len(nest.stores) for nest in nests)
    return stores <= MAX_SERIAL_STORES and len(buffers) <= MAX_SERIAL_BUFFERS
