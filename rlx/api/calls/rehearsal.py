"""Running the start of a program with NumPy, to learn what its host calls give before compiling.

Those calls are real. The journal has their answers for the compiled run that follows.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from rlx import ir, journal, passes
from rlx.ir import ops
from rlx.ir.evaluate import evaluate_node
from rlx.runtime.device import Data, Executable, Report, on_host

#: After this many seconds, a loop gets only its first few trips.
SECONDS, FEWEST_TRIPS = 0.05, 2


class Rehearsed(Exception):
    """A rehearsal has ended with no miss, so the program is worth compiling."""


class Rehearsal(Executable):
    """Its runs give nothing. Each ends in a miss, in the user's exception, or in `Rehearsed`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = passes.eliminate_dead_code(dataclasses.replace(graph, outputs=()))

    def run(self, operands: Sequence[Data], *, resident: bool) -> NoReturn:
        self._end = time.perf_counter() + SECONDS
        if opened := journal.current():
            opened.is_rehearsing = True
        used = {x for node in self.graph.nodes for x in node.inputs}
        self._evaluate(
            self.graph,
            [on_host(x) if y in used else x for x, y in zip(operands, self.graph.inputs)],
        )
        raise Rehearsed

    def _evaluate(self, graph: ir.Graph, operands: Sequence[Any]) -> list[Any]:
        arrays: dict[ir.Value, Any] = dict(zip(graph.inputs, operands))

        def read(values: Sequence[ir.Value]) -> list[Any]:
            return [x.array if isinstance(x, ir.Constant) else arrays[x] for x in values]

        for node in graph.nodes:
            arrays.update(zip(node.outputs, self._node(node, read(node.inputs))))
        return read(graph.outputs)

    def _node(self, node: ir.Node, operands: list[Any]) -> Sequence[Any]:
        if node.op is ops.if_:
            return self._evaluate(node.attrs["then" if operands[0] else "otherwise"], operands[1:])
        if node.op is ops.call:
            return self._evaluate(node.attrs["body"], operands)
        if node.op is not ops.while_:
            return evaluate_node(node, operands)
        limit, go, *rest = operands
        trip, count, opened = 0, len(node.outputs), journal.current()
        while go and trip < limit:
            is_heavy = opened and opened.weight > journal.MOST_BYTES // 8
            if is_heavy or (trip >= FEWEST_TRIPS and time.perf_counter() > self._end):
                raise Rehearsed
            go, *rest[:count] = self._evaluate(node.attrs["body"], [np.array(trip), *rest])
            trip += 1
        return rest[:count]

    def report(self) -> Report:
        return Report("Evaluated op by op with NumPy.")
