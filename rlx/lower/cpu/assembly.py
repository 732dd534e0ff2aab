"""From a plan to a program: kernels, a main function, and a place for each buffer."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlx.errors import Source
from rlx.ir import Node, Type, ops
from rlx.ir.types import INT64
from rlx.lower.cpu import host
from rlx.lower.cpu.loops import MIN_SHARED_WORK, Setting
from rlx.lower.cpu.products import product_loops
from rlx.lower.cpu.rows import row_loops
from rlx.lower.cpu.statements import (
    Abandon,
    Assign,
    For,
    Host,
    If,
    Invoke,
    Kernel,
    Poll,
    Statement,
    While,
    buffers_in,
)
from rlx.lower.cpu.sweeps import sweep
from rlx.lower.nests import arena, bounds, effort, scalars
from rlx.lower.nests.arena import Tenancy
from rlx.lower.nests.index import Variable, axis_variables, of
from rlx.lower.nests.plan import (
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Template,
    flatten,
    rename,
    touched,
)
from rlx.lower.nests.scalars import Dot, Reduce, Scan
from rlx.lower.nests.spaces import Rows, Tiles
from rlx.lower.nests.terms import Buffer, walk

#: Neighbouring nests of up to this many points share a kernel, so that their values can stay in
#: registers. So do all the nests of a loop, unless one has more points than the second.
MAX_TINY_NEST, MAX_LOOPED_NEST = 64, 1 << 13
#: LLVM takes more than linear time over a function, so a kernel holds no more nests than this.
MAX_RUN, MAX_LOOP_BODY = 64, 256
#: An array this small that only one kernel uses is left to that kernel.
MAX_LOCAL_BYTES = 1 << 12
#: A loop that may visit more points than this, in some tens of milliseconds, looks for Ctrl-C.
MAX_UNWATCHED_POINTS = 1 << 22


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
    is_brief = not assembler.host_steps and _points(steps) < MIN_SHARED_WORK / 8
    tenancies = arena.tenancies(assembler.lifetimes, offsets, steps)
    return Program(main, assembler.host_steps, offsets, size, tenancies, is_brief)


def _own_buffers(step: Step) -> list[Buffer]:
    """Those that a step mentions itself, rather than through the steps inside it."""
    match step:
        case Nest():
            return [*buffers_in(step.terms), *(x.buffer for x in step.stores)]
        case Template():
            return buffers_in([*step.operands.values(), *step.results.values()])
        case Count():
            return [step.variable, *buffers_in([step.stop])]
    assert isinstance(step, Choice | Repeat)
    return [step.flag]


def _uses(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(buffer for step in flatten(steps) for buffer in _own_buffers(step))


def _nests(steps: Sequence[Step]) -> list[Nest]:
    return [step for step in flatten(steps) if isinstance(step, Nest)]


def _points(steps: Sequence[Step]) -> float:
    """The most points that the nests of `steps` may visit in all."""

    def of_one(step: Step) -> float:
        if isinstance(step, Nest):
            return (
                step.space.size + (effort.flops(step) if isinstance(step.space, Tiles) else 0) / 64
            )
        if isinstance(step, Count | Repeat):
            return _most_trips(step) * (1 + _points(step.blocks[0]))
        return max(map(_points, step.blocks)) if isinstance(step, Choice) else 1

    return sum(map(of_one, steps))


def _most_trips(loop: Count | Repeat) -> float:
    if isinstance(loop, Repeat):
        return math.inf if loop.trips is None else max(loop.trips, 1)
    return max(stop.high, 1) if (stop := scalars.as_index(loop.stop)) else math.inf


class _Assembler:
    def __init__(self, steps: Sequence[Step], kept: Sequence[Buffer], setting: Setting) -> None:
        self.setting, self.uses = setting, _uses(steps) + Counter(kept)
        self.lifetimes = arena.Lifetimes()
        self.host_steps: list[HostStep] = []
        self.kernels: dict[Hashable, Kernel] = {}
        #: Equal nests over different arrays become equal over these, and so share one kernel.
        self.parameter = functools.cache(lambda place, type, space: Buffer(type, space, place))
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
                self.lifetimes.use(_own_buffers(step))
                start = self.lifetimes.now
                statements += _control(step, self.block)
                if not isinstance(step, Choice):
                    self.lifetimes.repeat(start, touched(step))
        return statements

    def _runs(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        run: list[Step] = []
        for step in steps:
            joins = (
                step.space.size <= MAX_TINY_NEST if isinstance(step, Nest) else self.is_tight(step)
            )
            if run and (not joins or len(_nests([*run, step])) > MAX_RUN):
                yield run
                run = []
            if joins:
                run.append(step)
            else:
                yield [step]
        if run:
            yield run

    def _is_tight(self, step: Step) -> bool:
        """Whether a step may be so brief that a call for each of its nests would slow it."""
        if isinstance(step, Nest):
            return step.space.size <= MAX_LOOPED_NEST or bool(bounds.stops(step.stores))
        if isinstance(step, Choice | Repeat | Count):
            inside = [x for block in step.blocks for x in block]
            return all(map(self.is_tight, inside)) and len(_nests(inside)) <= MAX_LOOP_BODY
        return isinstance(step, Template) and step.name == host.CHECK

    def _invoke(self, steps: Sequence[Step]) -> Invoke:
        names: dict[Buffer, Buffer] = {}
        for buffer, count in _uses(steps).items():
            is_own = buffer.space == "arena" and count == self.uses[buffer]
            space = "local" if is_own and buffer.type.nbytes <= MAX_LOCAL_BYTES else "arena"
            names[buffer] = self.parameter(len(names), buffer.type, space)
        arguments = [x for x, name in names.items() if name.space != "local"]
        renamed = rename(steps, names)
        key = tuple((x.space, x.stores) if isinstance(x, Nest) else x for x in renamed)
        if key not in self.kernels:
            body = _inline(renamed, self.setting)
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
        statements = self.block(
            [replace(x, lines=step.lines) for copies, _ in placed for x in copies]
        )
        moving = {i: x.start for i, x in enumerate(views) if x.start.weights}
        statements.append(
            Assign(
                [Store(starts, of(i), scalars.position(x), frozenset()) for i, x in moving.items()]
            )
        )
        results = [
            host.whole(x.buffer, y.type) for x, y in zip(step.results.values(), node.outputs)
        ]
        self.lifetimes.use([starts, *_own_buffers(step), *(x.buffer for x in views)])
        statements.append(Host(len(self.host_steps)))
        self.host_steps.append(HostStep(node, views, results, starts, step.lines))
        return [If(terms[0], statements)] if node.op is ops.print_ else statements


def _kind(steps: Sequence[Step]) -> str:
    if any(isinstance(x, Repeat | Count) for x in flatten(steps)):
        return "loop"
    kinds = {type(term) for nest in _nests(steps) for term in walk(nest.terms)}
    names = {Dot: "matmul", Scan: "scan", Reduce: "reduce"}
    return next((name for kind, name in names.items() if kind in kinds), "pointwise")


def _inline(steps: Sequence[Step], setting: Setting) -> list[Statement]:
    statements: list[Statement] = []
    for step in steps:
        if isinstance(step, Template):
            statements.append(Abandon(step.operands["failed"]))
        elif not isinstance(step, Nest):
            statements += _control(step, lambda block: _inline(block, setting))
        else:
            statements += _loops(step, setting)
    return statements


def _loops(nest: Nest, setting: Setting) -> list[Statement]:
    space = nest.space
    # Scalars that ride along with a nest are stored once. Only a single row's may be its totals.
    is_one_row = isinstance(space, Rows) and space.rows == 1
    once = [x for x in nest.stores if not (x.lanes or is_one_row)]
    each = [x for x in nest.stores if x.lanes or is_one_row]
    if not each:
        statements = []
    elif isinstance(space, Tiles):
        statements = product_loops(space, each, setting)
    elif isinstance(space, Rows):
        statements = row_loops(space, each, setting)
    else:
        statements = sweep(each, axis_variables(space.shape), setting)
    return statements + (sweep(once, [], setting) if once else [])


def _control(step: Step, inside: Callable[[Sequence[Step]], list[Statement]]) -> list[Statement]:
    assert isinstance(step, Choice | Repeat | Count)
    if isinstance(step, Choice):
        return [If(scalars.load(step.flag, of(0)), *map(inside, step.blocks))]
    body = [Poll()] * (_points([step]) > MAX_UNWATCHED_POINTS) + inside(step.blocks[0])
    if isinstance(step, Repeat):
        return [While(scalars.load(step.flag, of(0)), body)]
    trip = Variable("trip", ops.NO_LIMIT)
    count = Store(step.variable, of(0), scalars.position(of(trip)), frozenset())
    return [For(trip, of(0), step.stop, [Assign([count]), *body])]
