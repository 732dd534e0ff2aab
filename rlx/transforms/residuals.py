"""Splitting a branch or a loop's body in two, and choosing what one half stores for the other."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Constant, Graph, Node, Scope, Type, Value, integers, ops
from rlx.ir.builder import root_scope
from rlx.ir.types import kind
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms.common import pack, pick, unpack
from rlx.transforms.reverse import Flow, record
from rlx.transforms.sums import wide_type

#: Ops that are quicker to repeat than to store and load.
_CHEAP = {
    *(ops.iota, ops.broadcast, ops.reshape, ops.permute, ops.concatenate, ops.window, ops.gather),
    *(ops.add, ops.subtract, ops.multiply, ops.scale, ops.negative, ops.maximum, ops.minimum),
    *(ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.where, ops.cast, ops.stop_gradient),
    *(ops.bitwise_and, ops.bitwise_or, ops.invert, ops.real, ops.imag, ops.complex_),
}


class Plan(NamedTuple):
    """How to have some values of the forward half again."""

    stored: list[Value]
    repeated: list[Node]
    #: Values of the forward half, each with its twin among the repeated nodes' results.
    twins: tuple[tuple[Value, Value], ...] = ()

    def restore(self, known: dict[Value, Value]) -> None:
        """Emit the repeated nodes, given the stored and the free values, and add their results."""
        for node in self.repeated:
            with ir.at(node.source):
                results = ir.copy_node(node, [known.get(x, x) for x in node.inputs])
            known.update(zip(node.outputs, results))
        known.update((x, known.get(twin, twin)) for x, twin in self.twins)


class Halves:
    """A graph as its forward half, which stays open to additions, and its backward half."""

    def __init__(
        self,
        graph: Graph,
        flow: Flow,
        ranges: Sequence[integers.Bounds | None],
        narrow: Collection[Value] = (),
    ) -> None:
        """`ranges` bound the integer inputs, so that inner loops know how long they can run.

        Cotangents and totals are `wide`, but for those of the `narrow` inputs and outputs.
        """

        def type_of_total(x: Value) -> Type:
            return x.type if x in narrow else wide_type(x.type)

        #: The types of what the backward half returns.
        self.total_types = [*map(type_of_total, pick(graph.inputs, flow.wanted))]
        with root_scope() as self.scope:
            self.inputs: list[Value] = [self.scope.input(type) for type in graph.input_types]
            for x, known_range in zip(self.inputs, ranges, strict=True):
                if known_range:
                    integers.assume(x, *known_range)
            self.outputs, pullback = record(graph, self.inputs, flow)
            with Scope() as scope:
                seeds = [scope.input(type_of_total(x)) for x in pick(graph.outputs, flow.seeded)]
                totals = [scope.input(type_of_total(x)) for x in pick(graph.inputs, flow.summed)]
                results = pullback(unpack(seeds, flow.seeded), unpack(totals, flow.summed))
                results = pack(results, self.inputs, flow.wanted)
                results = [ir.astype(x, type.dtype) for x, type in zip(results, self.total_types)]
        self._captures = scope.captures(results)
        self._backward = eliminate_dead_code(scope.close(results, self._captures))
        used = {*(x for node in self._backward.nodes for x in node.inputs), *self._backward.outputs}
        inner = self._backward.inputs[len(seeds) + len(totals) :]
        #: The values of the forward half that the backward half reads.
        self.needed = [x for x, stand_in in zip(self._captures, inner) if stand_in in used]

    def forward(self, outputs: Sequence[Value]) -> Graph:
        """The forward half, as far as it takes to compute `outputs`."""
        return eliminate_dead_code(self.scope.close(outputs))

    def backward(self, known: Mapping[Value, Value], seeds: Sequence[Value]) -> list[Value]:
        """Emit the wanted totals, from the seeded cotangents followed by the earlier totals."""
        seeds = [ir.astype(x, inner.dtype) for x, inner in zip(seeds, self._backward.inputs)]
        return ir.inline(self._backward, [*seeds, *(known.get(x, x) for x in self._captures)])

    def plan(
        self,
        needed: Collection[Value],
        *,
        fixed: Collection[Value] = (),
        free: Collection[Value] = (),
    ) -> Plan:
        """Store little, by repeating cheap nodes wherever their operands take no more room.

        The `fixed` and the `free` values will be at hand anyway. Whatever follows from fixed values
        alone is the same on every trip, and is repeated however dear it is.
        """
        # What a first plan stores for an early node may spare a later one its own residual.
        first = self._plan(needed, fixed, free, ())
        return min(
            first, self._plan(needed, fixed, free, first.stored), key=lambda x: size_of(x.stored)
        )

    def _plan(
        self,
        needed: Collection[Value],
        fixed: Collection[Value],
        free: Collection[Value],
        likely: Collection[Value],
    ) -> Plan:
        wanted, invariant = dict.fromkeys(needed), set(fixed)
        given = {*fixed, *free}
        available = {*given, *wanted, *likely}

        def missing(node: Node, values: set[Value]) -> set[Value]:
            return {x for x in node.inputs if x not in values and not isinstance(x, Constant)}

        for node in self.scope.nodes:
            if not missing(node, invariant) and not node.has_effects:
                invariant.update(node.outputs)
                available.update(node.outputs)
            elif node.op in _CHEAP and not missing(node, available):
                available.update(node.outputs)

        repeated = []
        for node in reversed(self.scope.nodes):
            results = [x for x in node.outputs if x in wanted and x not in given]
            if results and (
                results[0] in invariant
                or (node.op in _CHEAP and size_of(missing(node, available)) <= size_of(results))
            ):
                repeated.append(node)
                given.update(node.outputs)
                wanted.update(dict.fromkeys(node.inputs))
                available.update(node.inputs)
        stored = [x for x in wanted if x not in given and not isinstance(x, Constant)]
        return Plan(stored, repeated[::-1])

    def repeat_all(self, given: Collection[Value]) -> Plan:
        """Store only the inputs that the backward half depends on, but for those `given`."""
        graph = self.forward(self.needed)
        used = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}
        stored: list[Value] = [x for x in graph.inputs if x in used and x not in given]
        return Plan(stored, [*graph.nodes], tuple(zip(self.needed, graph.outputs)))


def size_of(values: Iterable[Value]) -> int:
    return sum(x.type.nbytes for x in values)


def range_of(x: Value) -> integers.Bounds | None:
    return integers.bounds(x) if kind(x.dtype) in "iu" else None
