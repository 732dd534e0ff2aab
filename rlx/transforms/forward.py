"""Forward mode: each value travels with its tangent."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Op, Value, ops
from rlx.transforms import dependence
from rlx.transforms.common import Tangent, find_rule, pack, present, unpack
from rlx.transforms.derivatives import derivative

Pushed = tuple[Sequence[Value], Sequence[Tangent]]


def push(graph: Graph, primals: Sequence[Value], tangents: Sequence[Tangent]) -> Pushed:
    """Emit `graph` and its derivative along `tangents`."""
    found: dict[Value, Tangent] = dict(zip(graph.inputs, tangents, strict=True))

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        tangents = [found.get(x) for x in node.inputs]
        if not any(tangents):
            return ir.copy_node(node, operands)
        outputs, results = (find_rule(RULES, node) or _primitive)(node, operands, tangents)
        found.update(zip(node.outputs, results, strict=True))
        return outputs

    return ir.inline(graph, primals, visit), [found.get(x) for x in graph.outputs]


def _primitive(node: Node, operands: Sequence[Value], tangents: Sequence[Tangent]) -> Pushed:
    outputs = ir.copy_node(node, operands)
    return outputs, derivative(node, operands, outputs, tangents)


def _if(node: Node, operands: Sequence[Value], tangents: Sequence[Tangent]) -> Pushed:
    varied = dependence.of_node(node, smooth=True).results_of(present(tangents))

    def branch(name: str) -> list[Value]:
        outputs, results = push(node.attrs[name], operands[1:], tangents[1:])
        return [*outputs, *pack(results, outputs, varied)]

    results = ir.cond(operands[0], lambda: branch("then"), lambda: branch("otherwise"))
    return results[: len(varied)], unpack(results[len(varied) :], varied)


def _while(node: Node, operands: Sequence[Value], tangents: Sequence[Tangent]) -> Pushed:
    varied = dependence.of_node(node, smooth=True).results_of(present(tangents))
    count = len(varied)
    carried, captured = slice(2, 2 + count), slice(2 + count, None)

    def body(trip: Value, *state: Value) -> list[Value]:
        outputs, results = push(
            node.attrs["body"],
            [trip, *state[:count], *operands[captured]],
            [None, *unpack(state[count:], varied), *tangents[captured]],
        )
        return [*outputs, *pack(results[1:], outputs[1:], varied)]

    start = [*operands[carried], *pack(tangents[carried], operands[carried], varied)]
    results = ir.loop(body, start, limit=operands[0], go=operands[1])
    return results[:count], unpack(results[count:], varied)


#: The rules of nodes that hold graphs, by op or by the tag of a call.
RULES: dict[Op | str, Callable[[Node, Sequence[Value], Sequence[Tangent]], Pushed]] = {
    ops.if_: _if,
    ops.while_: _while,
    # `transforms.jvp` has refused any whose tangents would count.
    ops.host: lambda node, operands, _: (ir.copy_node(node, operands), [None] * len(node.outputs)),
    ops.call: lambda node, operands, tangents: push(node.attrs["body"], operands, tangents),
}
