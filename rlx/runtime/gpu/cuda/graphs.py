"""Steps as one CUDA graph, in which branches and loops are conditional nodes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from rlx.ir.ops import NO_LIMIT
from rlx.kernels.binary import SCRATCH_POINTERS
from rlx.lower.gpu.schedule import Branch, Gemm, Kernel, Launch, Loop, Routine, Slot, Step
from rlx.runtime.gpu.cuda.blas import blas
from rlx.runtime.gpu.cuda.context import Context, check
from rlx.runtime.gpu.cuda.routines import plan
from rlx.runtime.gpu.driver import Frame, Layout
from rlx.runtime.gpu.modules import Function

#: How many graphs are kept for the same steps. A training loop alternates between two frames.
INSTANCES = 4
#: A trip of a WHILE node costs as much as a few small kernels, so the body of a counted loop is
#: repeated until it has about this many nodes.
UNROLLED_NODES = 128
#: If only a run knows the count, the last rounds are this short, as the rest go one by one. Longer
#: ones come first if they are at least this many times as long, and may be made this many times.
SHORT_ROUND, LONG_ROUNDS = 8, 4

#: Makes the graph of a library's call, from the addresses of its arrays.
Capture = Callable[[Sequence[int]], cu.CUgraph]

_IF = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
_WHILE = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE


class Recording:
    """Launches steps as a graph that already holds the frame's addresses, if there is one."""

    def __init__(self, context: Context, steps: Sequence[Step], layout: Layout) -> None:
        self._context, self._steps, self._layout = context, steps, layout
        self._instances: dict[Frame, Instance] = {}

    def launch(self, frame: Frame) -> None:
        instance = self._instances.get(frame) or self._instance_for(frame)
        check(cu.cuGraphLaunch(instance.executable, self._context.stream))

    def _instance_for(self, frame: Frame) -> Instance:
        is_full = len(self._instances) == INSTANCES
        instance = self._instances.pop(next(iter(self._instances))) if is_full else None
        if not (instance and instance.repoint(frame)):
            instance = Instance(self._context, self._steps, self._layout, frame)
        self._instances[frame] = instance
        return instance


class KernelNode:
    """A node's parameters, kept so that its arguments can be changed."""

    handle: cu.CUgraphNode

    def __init__(self, function: Function, grid: int, arguments: Sequence[int]) -> None:
        self.arguments = (ctypes.c_uint64 * len(arguments))(*arguments)
        start = ctypes.addressof(self.arguments)
        self._pointers = (ctypes.c_uint64 * len(arguments))(
            *range(start, start + 8 * len(arguments), 8)
        )
        self.params = params = cu.CUDA_KERNEL_NODE_PARAMS()
        params.func, params.sharedMemBytes = function.handle, function.shared_bytes
        params.gridDimX, params.gridDimY, params.gridDimZ = grid, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = function.threads, 1, 1
        params.kernelParams = ctypes.addressof(self._pointers)


@dataclass
class Chain:
    """A graph, or the body of a conditional node, in which each node follows the one before."""

    graph: cu.CUgraph
    depth: int = 0
    last: cu.CUgraphNode | None = None
    last_is_kernel: bool = False

    def append(self, node: cu.CUgraphNode, *, is_kernel: bool, waits: bool = False) -> None:
        if self.last is not None:
            edge = cu.CUgraphEdgeData()
            if waits and self.last_is_kernel:
                edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            check(cu.cuGraphAddDependencies(self.graph, [self.last], [node], [edge], 1))
        self.last, self.last_is_kernel = node, is_kernel


class Instance:
    """An instantiated graph. Each has a graph of its own, as conditional nodes require."""

    def __init__(
        self, context: Context, steps: Sequence[Step], layout: Layout, frame: Frame
    ) -> None:
        self._context, self._layout, self._frame = context, layout, frame
        #: For each position in a frame, the nodes that move with it, and in which argument.
        self._uses: defaultdict[int, list[tuple[KernelNode, int]]] = defaultdict(list)
        self._library_calls: list[tuple[cu.CUgraphNode, Capture, Sequence[Slot]]] = []
        graph = check(cu.cuGraphCreate(0))
        self._destroy_with(cu.cuGraphDestroy, graph)
        self._add_steps(Chain(graph), steps)
        self.executable = check(cu.cuGraphInstantiate(graph, 0))
        self._destroy_with(cu.cuGraphExecDestroy, self.executable)

    def _destroy_with(self, destroy: Any, handle: Any) -> None:
        weakref.finalize(self, lambda: check(destroy(handle))).atexit = False

    def repoint(self, frame: Frame) -> bool:
        """Give later launches other addresses, if possible. Those already queued keep theirs."""
        for call, capture, slots in self._library_calls:
            if any(self._layout.address(x, frame) != self._address(x) for x in slots):
                with self._captured(capture, slots, frame) as child:
                    # It fails if the new alignment has made the library choose other steps.
                    if cu.cuGraphExecChildGraphNodeSetParams(self.executable, call, child)[0]:
                        return False
        changed = set()
        for position, (old, new) in enumerate(zip(self._frame, frame)):
            if old != new:
                for node, argument in self._uses[position]:
                    node.arguments[argument] += new - old
                    changed.add(node)
        for node in changed:
            check(cu.cuGraphExecKernelNodeSetParams(self.executable, node.handle, node.params))
        self._frame = frame
        return True

    def _address(self, slot: Slot) -> int:
        return self._layout.address(slot, self._frame)

    @contextlib.contextmanager
    def _captured(
        self, capture: Capture, slots: Sequence[Slot], frame: Frame
    ) -> Iterator[cu.CUgraph]:
        graph = capture([self._layout.address(x, frame) for x in slots])
        try:
            yield graph
        finally:
            check(cu.cuGraphDestroy(graph))

    def _add_steps(self, chain: Chain, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Launch(kernel=Gemm() as gemm, slots=slots):
                    capture = functools.partial(blas(self._context).capture, gemm)
                    self._add_library_call(chain, capture, slots)
                case Launch(kernel=Routine() as routine, slots=slots):
                    self._add_library_call(chain, plan(self._context, routine).capture, slots)
                case Launch(kernel=Kernel() as kernel, grid=grid, slots=slots) if grid:
                    function, scratch = self._context.functions[kernel], self._context.scratch
                    self._add_kernel(chain, function, grid, *slots, scratch, *SCRATCH_POINTERS[1:])
                case Branch():
                    self._add_branch(chain, step)
                case Loop(trips=None):
                    self._add_loop(chain, step)
                case Loop(trips=int(trips)):
                    self._add_counted_loop(chain, step.body, trips)

    def _add_library_call(self, chain: Chain, capture: Capture, slots: Sequence[Slot]) -> None:
        with self._captured(capture, slots, self._frame) as child:
            node = check(cu.cuGraphAddChildGraphNode(chain.graph, [], 0, child))
        chain.append(node, is_kernel=False)
        self._library_calls.append((node, capture, slots))

    def _add_kernel(
        self, chain: Chain, function: Function, grid: int, *arguments: Slot | int
    ) -> None:
        values = [self._address(x) if isinstance(x, Slot) else x for x in arguments]
        node = KernelNode(function, grid, values)
        node.handle = check(cu.cuGraphAddKernelNode(chain.graph, [], 0, node.params))
        chain.append(node.handle, is_kernel=True, waits=function.waits)
        for number, argument in enumerate(arguments):
            if isinstance(argument, Slot) and argument.space != "constant":
                self._uses[self._layout.position(argument)].append((node, number))

    def _add_branch(self, chain: Chain, step: Branch) -> None:
        condition = self._new_condition(chain)
        self._add_kernel(chain, self._context.follow_flag, 1, condition, step.predicate)
        then, otherwise = self._add_conditional(chain, condition, _IF, bodies=2)
        self._add_steps(then, step.then)
        self._add_steps(otherwise, step.otherwise)

    def _add_loop(self, chain: Chain, step: Loop) -> None:
        for longer, copies in itertools.pairwise([NO_LIMIT, *_rounds(step)]):
            assert step.count
            start = self._context.count_rounds, step.count, longer, copies
            self._add_rounds(chain, step.body * copies, *start)
        condition = self._new_condition(chain)
        self._add_kernel(chain, self._context.follow_flag, 1, condition, step.go)
        (body,) = self._add_conditional(chain, condition, _WHILE, bodies=1)
        self._add_steps(body, step.body)
        self._add_kernel(body, self._context.follow_flag, 1, condition, step.go)

    def _add_counted_loop(self, chain: Chain, steps: tuple[Step, ...], trips: int) -> None:
        rounds, copies, extra = _unrolling(steps, trips)
        self._add_steps(chain, steps * extra)
        if rounds:
            self._add_rounds(chain, steps * copies, self._context.count_down, rounds)

    def _add_rounds(
        self, chain: Chain, steps: Sequence[Step], start: Function, *arguments: Slot | int
    ) -> None:
        """Repeat `steps` as often as the kernel `start` makes of its `arguments`."""
        condition, counter = self._new_condition(chain), self._context.counters + 8 * chain.depth
        self._add_kernel(chain, start, 1, condition, counter, *arguments)
        (body,) = self._add_conditional(chain, condition, _WHILE, bodies=1)
        self._add_steps(body, steps)
        self._add_kernel(body, self._context.count_down, 1, condition, counter, 0)

    def _new_condition(self, chain: Chain) -> int:
        return int(
            check(cu.cuGraphConditionalHandleCreate(chain.graph, self._context.handle, 0, 0))
        )

    def _add_conditional(self, chain: Chain, condition: int, type: Any, bodies: int) -> list[Chain]:
        params = cu.CUgraphNodeParams()
        params.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.handle = cu.CUgraphConditionalHandle(condition)
        params.conditional.type, params.conditional.size = type, bodies
        params.conditional.ctx = self._context.handle
        chain.append(check(cu.cuGraphAddNode(chain.graph, None, None, 0, params)), is_kernel=False)
        return [Chain(graph, chain.depth + 1) for graph in params.conditional.phGraph_out]


def _unrolling(steps: Sequence[Step], trips: int) -> tuple[int, int, int]:
    """How many rounds a WHILE node makes, how many trips each does, and how many come before."""
    copies = max(UNROLLED_NODES // max(_count_nodes(steps), 1), 1)
    rounds, extra = divmod(trips, copies)
    return (rounds, copies, extra) if rounds > 1 else (0, 0, trips)


def _rounds(loop: Loop) -> list[int]:
    """How many trips make each kind of round of a loop with a `count`, if rounds save anything."""
    copies = UNROLLED_NODES // max(_count_nodes(loop.body), 1) if loop.count else 0
    long = min(copies, loop.most // LONG_ROUNDS) // SHORT_ROUND * SHORT_ROUND
    return [long] * (long >= LONG_ROUNDS * SHORT_ROUND) + [min(copies, SHORT_ROUND)] * (copies > 1)


def _count_nodes(steps: Sequence[Step]) -> int:
    count = len(steps)
    for step in steps:
        if isinstance(step, Branch):
            count += _count_nodes(step.then + step.otherwise)
        elif isinstance(step, Loop):
            _, copies, extra = _unrolling(step.body, 1 if step.trips is None else step.trips)
            count += (copies + extra + sum(_rounds(step))) * _count_nodes(step.body)
    return count
