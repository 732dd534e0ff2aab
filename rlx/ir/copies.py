"""Following a value back through the choices, branches and loops that merely pass it on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from rlx.ir import ops
from rlx.ir.graph import Graph, Value


def originals(graph: Graph) -> dict[Value, list[Value]]:
    """For each value at any depth that is always a copy of one of some others, those others."""
    found = defaultdict(list)
    for node in graph.walk():
        pairs: list[tuple[Value, Value]] = []
        if node.op is ops.where:
            pairs = [(node.outputs[0], x) for x in node.inputs[1:]]
        elif node.op is ops.if_:
            for arm in node.subgraphs.values():
                pairs += [*zip(arm.inputs, node.inputs[1:]), *zip(node.outputs, arm.outputs)]
        elif node.op is ops.while_:
            inputs, outputs = node.attrs["body"].inputs[1:], node.attrs["body"].outputs[1:]
            pairs = [*zip(inputs, node.inputs[2:]), *zip(inputs, outputs)]
            pairs += zip(node.outputs, inputs)
        for copy, original in pairs:
            found[copy].append(original)
    return dict(found)


def ancestry(x: Value, parents: Callable[[Value], Sequence[Value]]) -> set[Value]:
    """`x`, its parents, theirs, and so on."""
    seen, pending = {x}, [x]
    while pending:
        new = {*parents(pending.pop())} - seen
        seen |= new
        pending += new
    return seen
