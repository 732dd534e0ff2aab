"""Stacking a long list of like NumPy arguments, and taking such results apart, outside the graph.

A loop over hundreds of layers picks each from a stack. In the graph, every array would be one more
copy to compile, and on a GPU one more transfer.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.lower.nests.unpadded import Ragged
from rlx.passes.dead_code import eliminate_dead_code
from rlx.runtime.device import Data, Device, Executable, Report, TimeLog, on_host

#: Fewer arrays are quicker to copy in generated code.
FEWEST_BUNDLED = 32


class Bundling(NamedTuple):
    """A `graph` that takes stacks after the inputs that it keeps, and gives stacks first."""

    graph: Graph
    #: The new position of each input that is kept, and the old one of each row of each stack.
    kept: Mapping[int, int]
    stacked: Sequence[Sequence[int]]
    #: For each old output: the new one, and which row of that it is, unless it is the whole.
    results: Sequence[tuple[int, int | None]]

    def writes(self, old: Mapping[int, int]) -> dict[int, int]:
        return {self.results[output][0]: self.kept[input] for output, input in old.items()}

    def ragged(self, old: Ragged) -> Ragged:
        return old.renumbered(self.kept, [place for place, _ in self.results])


def bundling(graph: Graph, inputs: Collection[int], outputs: Collection[int]) -> Bundling | None:
    """That of those among some `inputs` and `outputs` which are rows of a stack, if any are."""
    places: dict[Value, int] = {graph.inputs[i]: i for i in inputs}
    stacks = {x: joined for x in graph.nodes if (joined := _rows_joined(x, places))}
    taken: defaultdict[Value, dict[int, int]] = defaultdict(dict)
    for place in outputs:
        if found := _row_taken(graph.outputs[place]):
            taken[found[0]][place] = found[1]
    given = [x for x, rows in taken.items() if len(rows) >= FEWEST_BUNDLED]
    if not (stacks or given):
        return None
    rows = {place: (i, row) for i, x in enumerate(given) for place, row in taken[x].items()}
    whole = [place for place in range(len(graph.outputs)) if place not in rows]
    results = {**rows, **{place: (i, None) for i, place in enumerate(whole, len(given))}}
    graph = dataclasses.replace(graph, outputs=(*given, *(graph.outputs[i] for i in whole)))
    graph, kept = _with_stacks_as_inputs(eliminate_dead_code(graph), stacks)
    return Bundling(graph, kept, [*stacks.values()], [results[i] for i in sorted(results)])


def _rows_joined(node: Node, places: Mapping[Value, int]) -> list[int] | None:
    if node.op is not ops.concatenate or node.attrs["axis"] or len(node.inputs) < FEWEST_BUNDLED:
        return None
    shape = node.outputs[0].shape[1:]
    sources = (x.inputs[0] for x in node.inputs if x.op is ops.reshape and x.shape[0] == 1)
    rows = [places[x] for x in sources if x in places and x.shape == shape]
    return rows if len(rows) == len(node.inputs) else None


def _row_taken(x: Value) -> tuple[Value, int] | None:
    if x.op is not ops.reshape or (row := x.inputs[0]).op is not ops.window:
        return None
    stack, start, *_ = row.inputs
    is_plain = set(row.attrs["steps"]) == {1} and not row.attrs["overhang"]
    if not (is_plain and row.shape == (1, *x.shape) == (1, *stack.shape[1:])):
        return None
    place = ir.uniform(start)
    return (stack, int(place)) if place is not None and 0 <= place < stack.shape[0] else None


def _with_stacks_as_inputs(
    graph: Graph, stacks: Mapping[Node, Sequence[int]]
) -> tuple[Graph, dict[int, int]]:
    count = len(graph.inputs)

    def body(*inputs: Value) -> list[Value]:
        given = {node.outputs[0]: [x] for node, x in zip(stacks, inputs[count:])}

        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            is_stack = node.op is ops.concatenate and node.outputs[0] in given
            return given[node.outputs[0]] if is_stack else ir.copy_node(node, operands)

        return ir.inline(graph, inputs[:count], visit)

    extra = [ir.Input(x.outputs[0].type, f"stack.{i}") for i, x in enumerate(stacks)]
    new = eliminate_dead_code(ir.build(body, [*graph.inputs, *extra], graph.name))
    used = {*new.outputs, *(x for node in new.nodes for x in node.inputs)}
    dropped = {i for rows in stacks.values() for i in rows if new.inputs[i] not in used}
    kept = [i for i in range(count) if i not in dropped]
    inputs = (*(new.inputs[i] for i in kept), *new.inputs[count:])
    return dataclasses.replace(new, inputs=inputs), {old: i for i, old in enumerate(kept)}


@dataclasses.dataclass(frozen=True)
class Bundled(Executable):
    """The executable of a bundled graph, as one of the old graph. Rows go by way of the host."""

    executable: Executable
    bundling: Bundling
    device: Device

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        _, kept, stacked, results = self.bundling
        stacks = (np.array([on_host(operands[i]) for i in rows]) for rows in stacked)
        found = self.executable.run([*map(operands.__getitem__, kept), *stacks], resident=resident)
        read = functools.cache(lambda i: on_host(found[i]))
        place = self.device.put if resident else np.ndarray.copy
        return [found[i] if row is None else place(read(i)[row, ...]) for i, row in results]

    def can_write(self, position: int, *, contested: bool) -> bool:
        return self.executable.can_write(self.bundling.kept[position], contested=contested)

    def report(self) -> Report:
        return self.executable.report()

    def timed(self, log: TimeLog) -> Executable:
        return dataclasses.replace(self, executable=self.executable.timed(log))
