"""Reverse mode: emit a graph, and remember for each node how to run it backwards.

A pullback adds to running totals instead of returning fresh cotangents. That is what lets a read of
`x[i]`, however deep in loops and branches, cost one row of the total for `x`.

The total of a half-precision value may be `wide`. It stays so until an op computes with it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Graph, Node, Op, Scope, Value, ops
from rlx.transforms import dependence
from rlx.transforms.common import Tangent, find_rule, in_dtypes_of, pick, plus, unpack
from rlx.transforms.dependence import Flags
from rlx.transforms.derivatives import derivative
from rlx.transforms.sums import FEW_TERMS, wide
from rlx.transforms.transposition import READS, transpose

#: From the cotangents of the outputs, and the totals of the inputs so far, to their new totals.
Pullback = Callable[[Sequence[Tangent], Sequence[Tangent]], Sequence[Tangent]]
Recorded = tuple[Sequence[Value], Pullback]

#: Ops that hand a cotangent back to their operands without computing with it.
_HANDS_BACK = (
    *(ops.add, ops.subtract, ops.where, ops.reshape, ops.permute, ops.update),
    *(ops.if_, ops.while_),
)


def hands_back(node: Node) -> bool:
    return node.op in _HANDS_BACK or (
        node.op is ops.scatter and node.attrs["combine"] in (None, ops.add)
    )


class Flow(NamedTuple):
    """Where cotangents will flow through a graph or a node, known before any is computed."""

    #: The inputs whose cotangents are asked for.
    wanted: Flags
    #: The outputs that may be given one.
    seeded: Flags
    #: The wanted inputs that may already have a total.
    summed: Flags


def record(graph: Graph, primals: Sequence[Value], flow: Flow) -> Recorded:
    """Emit `graph`, and return its outputs and its pullback."""
    flows = _trace_flow(graph, flow)
    uses = Counter(x for node in flows for x in node.inputs)
    tape: list[tuple[Node, Pullback]] = []

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        if node not in flows:
            return ir.copy_node(node, operands)
        outputs, pullback = (find_rule(RULES, node) or record_primitive)(
            node, operands, flows[node]
        )
        tape.append((node, pullback))
        return outputs

    def pullback(cotangents: Sequence[Tangent], totals: Sequence[Tangent]) -> list[Tangent]:
        sums: dict[Value, Tangent] = dict(zip(graph.inputs, totals, strict=True))

        def add(values: Sequence[Value], parts: Sequence[Tangent]) -> None:
            for x, part in zip(values, parts, strict=True):
                sums[x] = plus(sums.get(x), wide(part) if part and uses[x] > FEW_TERMS else part)

        def take(x: Value, node: Node) -> Tangent:
            owner = next((y for y in _aliases(x, node) if sums.get(y)), x)
            total = sums.pop(owner, None)
            total = wide(total) if total and uses[owner] > FEW_TERMS else total
            return total and ir.reshape_to(total, x.shape)

        add(graph.outputs, cotangents)
        for node, pull in reversed(tape):
            seeds = [sums.pop(out, None) for out in node.outputs]
            if any(seeds):
                with ir.at(node.source):
                    if not hands_back(node):
                        seeds = in_dtypes_of(seeds, node.outputs)
                    summed = flows[node].summed
                    so_far = [take(x, node) if s else None for x, s in zip(node.inputs, summed)]
                    add(node.inputs, pull(seeds, so_far))
        return [sums.get(x) if wanted else None for x, wanted in zip(graph.inputs, flow.wanted)]

    return ir.inline(graph, primals, visit), pullback


def _aliases(x: Value, reader: Node) -> list[Value]:
    """`x`, and what it is a reshaping of: a partial read may add to the total of any of them."""
    partial = reader.op in READS or reader.subgraphs
    return [x, *_aliases(x.inputs[0], reader)] if partial and x.op is ops.reshape else [x]


def _trace_flow(graph: Graph, flow: Flow) -> dict[Node, Flow]:
    """The flow through each node that lies between a wanted input and a seeded output."""
    varied: set[Value] = set(pick(graph.inputs, flow.wanted))
    links = {}
    for node in graph.nodes:
        if not varied.isdisjoint(node.inputs):
            links[node] = dependence.of_node(node, smooth=True)
            reached = links[node].results_of(x in varied for x in node.inputs)
            varied.update(pick(node.outputs, reached))

    flows = {}
    live = varied & {*pick(graph.outputs, flow.seeded), *pick(graph.inputs, flow.summed)}
    for node, link in reversed(links.items()):
        seeded = tuple(out in live for out in node.outputs)
        if any(seeded):
            wanted, summed, seen = [], [], set()
            for x, reached_back in zip(node.inputs, link.operands_of(seeded)):
                wanted.append(reached_back and x in varied)
                has_total = x not in seen and not live.isdisjoint(_aliases(x, node))
                summed.append(wanted[-1] and has_total)
                seen.add(x)
            flows[node] = Flow(tuple(wanted), seeded, tuple(summed))
            live.update(pick(node.inputs, wanted))
    return flows


def record_primitive(node: Node, operands: Sequence[Value], flow: Flow) -> Recorded:
    outputs = ir.copy_node(node, operands)

    def pullback(cotangents: Sequence[Tangent], totals: Sequence[Tangent]) -> list[Tangent]:
        with Scope() as scope:
            tangents = [scope.input(x.type) if w else None for x, w in zip(operands, flow.wanted)]
            results = derivative(node, operands, outputs, tangents)
        return unpack(transpose(scope, results, cotangents, pick(totals, flow.wanted)), flow.wanted)

    return outputs, pullback


#: The rules of nodes that hold graphs or need care, by op or by the tag of a call.
RULES: dict[Op | str, Callable[[Node, Sequence[Value], Flow], Recorded]] = {
    ops.call: lambda node, operands, flow: record(node.attrs["body"], operands, flow),
}
