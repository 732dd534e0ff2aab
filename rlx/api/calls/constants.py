"""Large constants stay in buffers, where no compiler has to copy, hash or store them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from rlx import ir
from rlx.ir import Constant, Graph, Node, Value
from rlx.passes.rewrite import reemit
from rlx.runtime.device import Data, DeviceBuffer, Executable, Report, TimeLog

#: Compiling in a constant of this size costs more than passing it to thousands of calls.
LARGE_BYTES = 1 << 20


def constants_as_inputs(graph: Graph) -> tuple[Graph, list[Constant]]:
    """`graph`, with an input after its own for each of the large constants returned."""
    if not (large := list(_large(graph))):
        return graph, []

    def body(*inputs: Value) -> list[Value]:
        given: Mapping[Value, Value] = dict(zip(large, inputs[len(graph.inputs) :]))

        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            return reemit(node, [given.get(x, x) for x in operands], visit)

        return [given.get(x, x) for x in ir.inline(graph, inputs[: len(graph.inputs)], visit)]

    extra = [ir.Input(x.type, f"constant.{i}") for i, x in enumerate(large)]
    return ir.build(body, [*graph.inputs, *extra], graph.name), large


def _large(graph: Graph) -> dict[Constant, None]:
    used = [*(x for node in graph.walk() for x in node.inputs), *graph.outputs]
    return {x: None for x in used if isinstance(x, Constant) and x.type.nbytes >= LARGE_BYTES}


@dataclasses.dataclass(frozen=True)
class WithConstants(Executable):
    """An executable whose last operands are always these buffers."""

    executable: Executable
    buffers: Sequence[DeviceBuffer]

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        return self.executable.run([*operands, *self.buffers], resident=resident)

    def can_write(self, position: int, *, contested: bool) -> bool:
        return self.executable.can_write(position, contested=contested)

    def report(self) -> Report:
        return self.executable.report()

    def timed(self, log: TimeLog) -> Executable:
        return WithConstants(self.executable.timed(log), self.buffers)
