"""From a plan to a program: kernels, a main function, and a place for each buffer."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlx.errors import Source
from rlx.ir import Node, Type, ops
from rlx.ir.types import INT64
from rlx.lower.cpu import host
from rlx.lower.cpu.bodies import control, kernel_body, most_points
from rlx.lower.cpu.loops import MIN_SHARED_WORK, Setting
from rlx.lower.cpu.trips import usual_trips
from rlx.lower.nests import arena, bounds, costs, effort, scalars
from rlx.lower.nests.arena import Tenancy
from rlx.lower.nests.block import assign, local, read
from rlx.lower.nests.index import of
from rlx.lower.nests.plan import (
    Check,
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Template,
    flatten,
    own_buffers,
    rename,
    touched,
    uses,
)
from rlx.lower.nests.scalars import Dot, Reduce, Scan
from rlx.lower.nests.statements import (
    Assign,
    Host,
    If,
    Invoke,
    Kernel,
    Statement,
)
from rlx.lower.nests.terms import Buffer, walk

#: Neighbouring nests of up to this many points share a kernel, so that their values can stay in
#: registers. So do all the nests of a loop, unless one has more points than the second.
MAX_TINY_NEST, MAX_LOOPED_NEST = 64, 1 << 13
#: Threads share the trips of a parallel loop this long, even if it has nests of this many points.
MIN_SHARED_TRIPS, MAX_SHARED_NEST = 16, 1 << 18
#: LLVM takes more than linear time over a function, so a kernel holds no more nests than this.
MAX_RUN, MAX_LOOP_BODY = 64, 256
#: Nor more instructions than this in a row, outside its loops and in one.
MAX_RUN_INSTRUCTIONS, MAX_BODY_INSTRUCTIONS = 1500, 5000
#: An array this small that only one kernel uses is left to that kernel.
MAX_LOCAL_BYTES = 1 << 12


class HostStep(NamedTuple):
    node: Node
    operands: Sequence[host.View]
    results: Sequence[host.View]
    #: Holds the start of each operand.
    starts: Buffer
    lines: tuple[Source, ...]


@dataclass(frozen=True)
class Program:
    main: Sequence[Statement]
    host_steps: Sequence[HostStep]
    offsets: dict[Buffer, int]
    arena_bytes: int
    tenancies: tuple[Tenancy, ...]
    #: Whether a call is over so soon that it had better keep Python's lock.
    is_brief: bool


def assemble(steps: Sequence[Step], kept: Sequence[Buffer], vector_bytes: int) -> Program:
    """The `kept` buffers of the arena can still be read when the call has ended."""
    assembler = _Assembler(steps, kept, Setting(vector_bytes, threads=True))
    assembler.lifetimes.use(kept)
    main = assembler.block(steps)
    assembler.lifetimes.use(kept)
    offsets, size = arena.place(assembler.lifetimes)
    is_brief = not assembler.host_steps and most_points(steps) < MIN_SHARED_WORK / 8
    tenancies = arena.tenancies(assembler.lifetimes, offsets, steps)
    return Program(main, assembler.host_steps, offsets, size, tenancies, is_brief)


def _nests(steps: Sequence[Step]) -> list[Nest]:
    return [step for step in flatten(steps) if isinstance(step, Nest)]


def _instructions(step: Step) -> float:
    """Those that it adds to a stretch of code with no loop or branch."""
    return costs.instructions(*step.terms) if isinstance(step, Nest) else 0


class _Assembler:
    def __init__(self, steps: Sequence[Step], kept: Sequence[Buffer], setting: Setting) -> None:
        self.setting, self.uses = setting, uses(steps) + Counter(kept)
        self.kept, self.lifetimes = kept, arena.Lifetimes()
        self.host_steps: list[HostStep] = []
        self.kernels: dict[Hashable, Kernel] = {}
        #: Equal nests over different arrays become equal over these, and so share one kernel.
        self.parameter = functools.cache(Buffer)
        self.is_tight = functools.cache(self._is_tight)

    def block(self, steps: Sequence[Step]) -> list[Statement]:
        """Statements for the main function."""
        statements: list[Statement] = []
        for run in self._runs(steps):
            step = run[0]
            if isinstance(step, Nest) or self.is_tight(step):
                statements.append(self._invoke(run))
            elif isinstance(step, Template):
                statements += self._host(step)
            else:
                self.lifetimes.use(own_buffers(step))
                start = self.lifetimes.now
                statements += control(step, self.block)
                if not isinstance(step, Choice):
                    self.lifetimes.repeat(start, touched(step))
        return statements

    def _runs(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        run: list[Step] = []
        instructions = 0.0
        for step in steps:
            own = _instructions(step)
            joins = (
                step.space.size <= MAX_TINY_NEST if isinstance(step, Nest) else self.is_tight(step)
            )
            is_long = instructions + own > MAX_RUN_INSTRUCTIONS
            if run and (not joins or is_long or len(_nests([*run, step])) > MAX_RUN):
                yield run
                run, instructions = [], 0
            if joins:
                run.append(step)
                instructions += own
            else:
                yield [step]
        if run:
            yield run

    def _is_tight(self, step: Step) -> bool:
        """Whether a step may be so brief that a call for each of its nests would slow it."""
        if isinstance(step, Nest):
            return step.space.size <= MAX_LOOPED_NEST or bool(bounds.stops(step.stores))
        if (
            isinstance(step, Count)
            and step.totals is not None
            and usual_trips(step) >= MIN_SHARED_TRIPS
        ):
            return all(x.space.size <= MAX_SHARED_NEST for x in _nests([step])) or all(
                map(self.is_tight, step.blocks[0])
            )
        if isinstance(step, Choice | Repeat | Count):
            inside = [x for block in step.blocks for x in block]
            is_short = len(_nests(inside)) <= MAX_LOOP_BODY
            is_short = is_short and sum(map(_instructions, inside)) <= MAX_BODY_INSTRUCTIONS
            return is_short and all(map(self.is_tight, inside))
        return isinstance(step, Check) or (isinstance(step, Template) and step.name == host.DRAW)

    def _invoke(self, steps: Sequence[Step]) -> Invoke:
        names: dict[Buffer, Buffer] = {}
        for buffer, count in uses(steps).items():
            is_own = buffer.space == "arena" and count == self.uses[buffer]
            space = "local" if is_own and buffer.type.nbytes <= MAX_LOCAL_BYTES else "arena"
            if buffer.space == "input" and buffer.length == 1:
                space = "input"  # A kernel's loops are shaped by which lengths `bounds.is_given`.
            flags = buffer.is_unpadded, buffer.has_gaps
            names[buffer] = self.parameter(buffer.type, space, len(names), *flags)
        arguments = [x for x, name in names.items() if name.space != "local"]
        renamed = rename(steps, names)
        key = tuple((x.space, x.stores) if isinstance(x, Nest) else x for x in renamed)
        if key not in self.kernels:
            kept = {names[x] for x in self.kept if x in names}
            body = kernel_body(_with_carries_local(renamed, kept), self.setting)
            self.kernels[key] = Kernel(_kind(steps), [names[x] for x in arguments], body)
        self.lifetimes.use(arguments)
        nests = _nests(steps)
        lines = tuple(dict.fromkeys(line for nest in nests for line in nest.lines))
        amounts = sum(map(effort.traffic, nests)), sum(map(effort.flops, nests))
        return Invoke(self.kernels[key], arguments, lines, *amounts)

    def _host(self, step: Template) -> list[Statement]:
        node, terms = step.details, [*step.operands.values()]
        placed = [host.in_memory(term, x.type) for term, x in zip(terms, node.inputs)]
        views, starts = [view for _, view in placed], Buffer(Type(INT64, (len(placed),)))
        copies = [replace(x, lines=step.lines) for nests, _ in placed for x in nests]
        # These uses are new. Uncounted, they could make a buffer seem to be the copies' own.
        self.uses += uses(copies) + Counter(x.buffer for x in views)
        statements = self.block(copies)
        moving = {i: x.start for i, x in enumerate(views) if x.start.weights}
        statements.append(
            Assign(
                [Store(starts, of(i), scalars.position(x), frozenset()) for i, x in moving.items()]
            )
        )
        results = [
            host.whole(x.buffer, y.type) for x, y in zip(step.results.values(), node.outputs)
        ]
        self.lifetimes.use([starts, *own_buffers(step), *(x.buffer for x in views)])
        statements.append(Host(len(self.host_steps)))
        self.host_steps.append(HostStep(node, views, results, starts, step.lines))
        return [If(terms[0], statements)] if node.op is ops.host else statements


def _with_carries_local(steps: Sequence[Step], kept: Collection[Buffer]) -> list[Step]:
    """LLVM keeps a number in a register through a loop with ways out only if no caller sees it."""
    loops = [x for x in steps if isinstance(x, Repeat | Count)]
    written = frozenset().union(*(x.writes for x in loops)).difference(kept)
    carries = [x for x in uses(loops) if x in written and x.length == 1 and x.space != "local"]
    if not carries:
        return [*steps]
    own = {x: local(x.element) for x in carries}
    before = [assign(y, (), read(x, ())) for x, y in own.items()]
    after = [assign(x, (), read(y, ())) for x, y in own.items()]
    return [*before, *rename(steps, own), *after]


def _kind(steps: Sequence[Step]) -> str:
    if any(isinstance(x, Repeat | Count) for x in flatten(steps)):
        return "loop"
    kinds = {type(term) for nest in _nests(steps) for term in walk(nest.terms)}
    names = {Dot: "matmul", Scan: "scan", Reduce: "reduce"}
    return next((name for kind, name in names.items() if kind in kinds), "pointwise")
