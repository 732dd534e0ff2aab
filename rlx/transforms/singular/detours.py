"""Running a graph down paths that the call did not take, which may never end or have no answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.transforms.effects import without_effects
from rlx.transforms.singular.walks import Tally, copied

#: A loop on a detour gets twice the trips that the call's own loops made, and this many more.
_SPARE_TRIPS = 64


def spare_trips(graph: Graph, inputs: Sequence[Value]) -> Value:
    """How many trips the `while` loops may make on a detour from this run of `graph`."""
    return 2 * _with_trips(without_effects(graph), inputs)[-1] + _SPARE_TRIPS


def _with_trips(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of `graph`, and then the trips of all its `while` loops."""
    tests = {node.attrs["body"].outputs[0].node for node in graph.walk() if _may_not_end(node)}
    tally = Tally({*filter(None, tests)}, lambda node, xs: [*ir.copy_node(node, xs), ir.index(1)])
    return tally.run(graph, inputs)


def with_detours_safe(graph: Graph, trips: Value) -> Graph:
    """`graph`, whose `while` loops stop at its input `trips`, and whose host calls cannot fail.

    One more output says whether the loops have ended by themselves.
    """

    def run(*inputs: Value) -> list[Value]:
        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            if node.op is ops.host:
                call = _Unasked(node.attrs["call"], node.attrs["types"])
                return ops.host.bind(*operands, **node.attrs | {"call": call})
            if _may_not_end(node):
                operands = [ops.minimum(operands[0], inputs[position]), *operands[1:]]
            return copied(node, operands, visit)

        return ir.inline(graph, inputs, visit)

    def checked(*inputs: Value) -> list[Value]:
        *outputs, made = _with_trips(ir.build(run, graph.inputs), inputs)
        return [*outputs, made < inputs[position]]

    position = graph.inputs.index(trips)
    return ir.build(checked, graph.inputs, graph.name)


def _may_not_end(node: Node) -> bool:
    return node.op is ops.while_ and not ir.is_counted(node)


@dataclass(eq=False)
class _Unasked:
    """A host call that recalls an answer, and gives zeros where the call got none that fits."""

    call: Callable[..., Any]
    types: Sequence[ir.Type]

    @property
    def again(self) -> _Unasked:
        return self

    def __repr__(self) -> str:
        return repr(self.call)

    def __call__(self, *operands: np.ndarray) -> Any:
        try:
            return self.call(*operands)
        except Exception:
            return [np.zeros(x.shape, x.dtype) for x in self.types]
