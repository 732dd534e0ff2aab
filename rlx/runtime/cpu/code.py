"""One graph, compiled for one layout of its inputs, and what a run of it needs from Python."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlx import generators, journal, samplers
from rlx.ir import Graph, Node, ops
from rlx.ir.types import Shape
from rlx.kernels.llvm.binary import Processor, this_processor
from rlx.kernels.llvm.module import Module, write_module
from rlx.lower.cpu import arguments
from rlx.lower.cpu.assembly import HostStep, Program, assemble
from rlx.lower.cpu.host import View
from rlx.lower.cpu.pitches import with_rows_closed_up
from rlx.lower.cpu.prepare import plan_for_cpu
from rlx.lower.nests import statements
from rlx.lower.nests.plan import touched
from rlx.lower.nests.printer import format_plan
from rlx.lower.nests.statements import Invoke
from rlx.lower.nests.terms import Buffer
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged, foreseen_shapes, without_padding
from rlx.lower.parallel.marking import mark_loops
from rlx.runtime.cpu import library, support, views
from rlx.runtime.device import KernelReport, Report, TimeLog


class Variant(NamedTuple):
    """The ways in which the code for one graph may differ."""

    #: For each input that is not in C order, its position and its strides in elements.
    strides: tuple[tuple[int, Shape], ...] = ()
    ragged: Ragged = NOT_RAGGED
    #: Whether large inputs may keep a journal of their writes, in place of being copied first.
    journals: bool = True
    #: Whether loops may assume more than their checks demand: see `lower/parallel/ranges.py`.
    guesses: bool = True
    log: TimeLog | None = None


class _HostStep(NamedTuple):
    node: Node
    #: For its operands, and then its results.
    finders: Sequence[views.Finder]
    operands: int
    #: Whether an operand lies elsewhere each time.
    moves: bool


class Source:
    """A call's arrays are its inputs, its new outputs, its constants, its arena, and scratch."""

    def __init__(
        self, graph: Graph, writes: Mapping[int, int], variant: Variant, processor: Processor
    ) -> None:
        self.variant, plan = variant, plan_for_cpu(graph, writes)
        names = [x.name for x in graph.inputs]
        steps, self.verdicts = mark_loops(plan.steps, names, guesses=variant.guesses)
        # Only fixed strides can show that trips are independent, so the caller's come afterwards.
        plan = without_padding(replace(plan, steps=steps), variant.ragged)
        steps = with_rows_closed_up(plan.steps) if any(variant.ragged) else plan.steps
        risked = arguments.at_risk(steps)
        inputs = {x.place: x for step in steps for x in touched(step) if x.space == "input"}
        #: The positions of the inputs of which a call may write only a little.
        self.slight = {
            i
            for i in writes.values()
            if i not in inputs or arguments.is_written_slightly(steps, inputs[i])
        }
        self.journals, self.copies = [], dict[Buffer, Buffer]()
        for buffer in risked:
            if variant.journals and buffer.place in self.slight:
                steps, journal = arguments.with_journal(steps, buffer)
                self.journals.append(journal)
            else:
                steps, self.copies[buffer] = arguments.with_copy(steps, buffer)
                self.slight.discard(buffer.place)
        if strided := {inputs[i]: strides for i, strides in variant.strides if i in inputs}:
            steps = arguments.with_strides(steps, strided)
        self.steps = steps
        self.fresh = [x for x in plan.outputs if x.space == "output"]
        self.constants, self.count = list(plan.constants), len(plan.inputs)
        self.arena = self.count + len(self.fresh) + len(self.constants)
        self._lowest = {
            x.place: -arguments.first_element(x.type, y) * x.element.itemsize
            for x, y in strided.items()
        }
        self._outputs = {x: self.count + i for i, x in enumerate(self.fresh)}
        kept = [*self.copies.values(), *(x for each in self.journals for x in each[1:])]
        self.program: Program = assemble(steps, kept, processor.vector_bytes)
        #: Which of a call's arrays each output is.
        self.results = [self.locate(x)[0] for x in plan.outputs]
        shapes = foreseen_shapes(variant.ragged, [x.type for x in plan.outputs])
        #: The shapes that the inputs give some outputs. Only those without padding are made so.
        self.foreseen = {plan.outputs[place]: shape for place, shape in shapes.items()}
        self.module: Module = write_module(self.program, self.locate, timed=bool(variant.log))

    def locate(self, buffer: Buffer) -> tuple[int, int]:
        """Which of a call's arrays holds `buffer`, and how many bytes after its first element."""
        if buffer.space == "input":
            return buffer.place, self._lowest.get(buffer.place, 0)
        if buffer.space == "constant":
            return self.count + len(self.fresh) + buffer.place, 0
        if buffer.space == "output":
            return self._outputs[buffer], 0
        return self.arena, self.program.offsets[buffer]


class Code(Source):
    def __init__(self, graph: Graph, writes: Mapping[int, int], variant: Variant) -> None:
        super().__init__(graph, writes, variant, this_processor())
        program, module, threads = self.program, self.module, support.thread_count()
        invoked = [x for x in statements.every(program.main) if isinstance(x, Invoke)]
        inside = statements.every(x for each in invoked for x in each.kernel.body)
        self._draws = any(isinstance(x, statements.Draw) for x in inside)
        self._loaded = support.Loaded(
            module.text,
            ordered=0 if variant.strides else self.count,
            is_brief=program.is_brief and not variant.log,
            threads=threads,
            scratch_bytes=module.scratch_bytes,
            imports=samplers.c_functions() if self._draws else {},
        )
        self.enter = self._enter_with_locks if self._draws else self._loaded.enter
        self.new = [
            (self.foreseen.get(x, x.type.shape) if x.is_unpadded else x.type.shape, x.type.dtype)
            for x in self.fresh
        ]
        #: The positions among a call's arrays of those that are cut to their shapes afterwards.
        self.trimmed = [
            (self._outputs[x], y) for x, y in self.foreseen.items() if not x.is_unpadded
        ]
        self.scratch_start = program.arena_bytes if module.scratch_bytes else 0
        self.needed_bytes = program.arena_bytes + threads * module.scratch_bytes
        self.kernels = [
            KernelReport(x.kernel.name, module.sources[x.kernel], x.lines, x.traffic, x.flops)
            for x in invoked
        ]
        self.islands = [
            KernelReport(_name(x.node), _described(x.node), x.lines) for x in program.host_steps
        ]
        self._host_steps = [*map(self._host_step, program.host_steps)]

    def _enter_with_locks(self, arrays: list[Any]) -> int:
        """Native code has the caller's generators to itself, but for while Python runs."""
        opened: Any = journal.current()
        found = (generators.lock_of(x) for x in opened.generators.values())
        locks, host = sorted({*filter(None, found)}, key=id), arrays[-1]

        def unlocked(number: int, arrays: list[Any]) -> None:
            for lock in locks:
                lock.release()
            try:
                host(number, arrays)
            finally:
                for lock in locks:
                    lock.acquire()

        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            return self._loaded.enter([*arrays[:-1], unlocked])

    def report(self) -> Report:
        program = self.program
        return Report(
            format_plan(self.steps),
            tuple(self.kernels),
            program.arena_bytes,
            len(self.islands),
            tuple(self.islands),
            program.tenancies,
            backend="native",
            loops=tuple(self.verdicts),
        )

    def host_function(self) -> Callable[[int, list[Any]], None]:
        """What runs one call's host steps."""
        log, started, actions = self.variant.log, list[float](), dict[int, Callable[[], None]]()

        def run(number: int, arrays: list[Any]) -> None:
            (actions.get(number) or prepare(number, arrays))()

        def prepare(number: int, arrays: list[Any]) -> Callable[[], None]:
            node, finders, count, moves = self._host_steps[number]
            found = [find(arrays) for find in finders]
            action = _action(node, found[:count], found[count:])
            if not moves:
                actions[number] = action
            return action

        def timed(number: int, arrays: list[Any]) -> None:
            assert log
            start = time.perf_counter()
            if number >= 0:
                run(number, arrays)
                log(self.islands[number], time.perf_counter() - start)
            elif started:
                log(self.kernels[-1 - number], start - started.pop())
            else:
                started.append(time.perf_counter())

        return timed if log else run

    def _host_step(self, step: HostStep) -> _HostStep:
        starts, strided = self._whole(step.starts), dict(self.variant.strides)

        def finder(i: int, view: View) -> views.Finder:
            number, offset = self.locate(view.buffer)
            # A host call runs the user's code, which must not be handed the caller's own object.
            is_plain = step.node.op is not ops.host and number not in strided
            own = views.as_it_is(view, number) if is_plain else None
            return own or views.part(view, number, offset, lambda arrays: int(starts(arrays)[i]))

        finders = [*itertools.starmap(finder, enumerate([*step.operands, *step.results]))]
        moves = any(x.start.weights for x in step.operands)
        return _HostStep(step.node, finders, len(step.operands), moves)

    def _whole(self, buffer: Buffer) -> views.Finder:
        return views.whole(buffer, *self.locate(buffer))

    def undo(self, arrays: Sequence[np.ndarray]) -> None:
        """Take back the writes to the inputs."""
        for buffer, copy in self.copies.items():
            arrays[buffer.place][...] = self._whole(copy)(arrays)
        for written in self.journals:
            count = self._whole(written.length)(arrays)
            places, contents = (self._whole(x)(arrays)[:count][::-1] for x in written[2:])
            # The earliest entry for a place is assigned last, and so wins.
            arrays[written.input.place].flat[places[places >= 0]] = contents[places >= 0]


def _action(
    node: Node, operands: list[np.ndarray], results: list[np.ndarray]
) -> Callable[[], None]:
    if node.op is not ops.host:
        return functools.partial(library.run, node, operands, results)
    call = functools.partial(node.attrs["call"], *operands[1:])

    def store() -> None:
        for result, found in zip(results, call()):
            result[...] = found

    return store if results else call


def _name(node: Node) -> str:
    call = node.attrs.get("call")
    return getattr(call, "__name__", repr(call)) if call else node.attrs.get("tag", node.op.name)


def _described(node: Node) -> str:
    operands, results = (", ".join(str(x.type) for x in xs) for xs in (node.inputs, node.outputs))
    return f"{_name(node)}({operands}){results and ' -> '}{results}"
