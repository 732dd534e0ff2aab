"""The driver that passes share: rebuild a graph, replacing the nodes that a rule knows better."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rlx import ir
from rlx.errors import Error
from rlx.ir import Graph, Node, Op, Value, integers, ops
from rlx.ir.builder import current_scope
from rlx.passes.dead_code import eliminate_dead_code

#: What stands in for a node's results, or None to keep the node.
Replacement = Value | Sequence[Value] | None
Function = Callable[..., Replacement]
Visit = Callable[[Node, Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class Rule:
    """One fact about the ops that pass `applies`, as `replace(op, *operands, **attrs)`."""

    name: str
    applies: Callable[[Op], bool]
    replace: Function


def rewrites(*targets: Op) -> Callable[[Function], Rule]:
    """Make a rule from a function of a node's operands and attributes.

    The function calls ops to compute a replacement of the same type, or returns None.
    """

    def rule(function: Function) -> Rule:
        def replace(op: Op, /, *operands: Value, **attrs: Any) -> Replacement:
            return function(*operands, **attrs)

        return Rule(function.__name__, targets.__contains__, replace)

    return rule


def rewrites_any(applies: Callable[[Op], bool]) -> Callable[[Function], Rule]:
    """Like `rewrites`, for every op with some property. The function takes the op first."""
    return lambda function: Rule(function.__name__, applies, function)


def rewrite(graph: Graph, rules: Iterable[Rule], *, repeat: bool = False) -> Graph:
    """`graph` with each node replaced by the first rule that answers, and dead code dropped.

    Subgraphs are rewritten before the node that holds them. With `repeat`, the rules also apply to
    the nodes that rules emit, so each must make progress.
    """
    return eliminate_dead_code(_Sweep(tuple(rules), repeat).graph(graph))


def reemit_if(
    predicate: Value,
    operands: Sequence[Value],
    branches: Iterable[Graph],
    visit: Visit = ir.copy_node,
) -> tuple[Value, ...]:
    """Emit an If anew. Its branches see the operands themselves, and capture what they use."""
    return ir.cond(predicate, *(functools.partial(ir.inline, x, operands, visit) for x in branches))


def split_operands(
    operands: Sequence[Value], body: Graph
) -> tuple[Sequence[Value], Sequence[Value]]:
    """The carries and the captures among what follows a While's `limit` and `go`."""
    count = len(body.outputs) - 1
    return operands[:count], operands[count:]


def reemit_while(
    limit: Value, go: Value, operands: Sequence[Value], body: Graph, visit: Visit = ir.copy_node
) -> tuple[Value, ...]:
    """Emit a While anew. Its body sees the captures themselves, and captures what it uses."""
    carries, captures = split_operands(operands, body)

    def step(trip: Value, *carries: Value) -> list[Value]:
        return ir.inline(body, [integers.assume_trip(trip, limit), *carries, *captures], visit)

    return ir.loop(step, carries, limit=limit, go=go)


def reemit(node: Node, inputs: Sequence[Value], visit: Visit) -> Sequence[Value]:
    """Emit a copy of `node`, with the nodes of its branches or loop body as `visit` does."""
    if node.op is ops.if_:
        return reemit_if(
            inputs[0], inputs[1:], (node.attrs["then"], node.attrs["otherwise"]), visit
        )
    if node.op is ops.while_:
        return reemit_while(inputs[0], inputs[1], inputs[2:], node.attrs["body"], visit)
    return ir.copy_node(node, inputs)


class _Sweep:
    def __init__(self, rules: Sequence[Rule], repeat: bool) -> None:
        self.repeat = repeat
        self.rules_for = functools.cache(lambda op: [rule for rule in rules if rule.applies(op)])
        #: Graphs that many calls share are rewritten once, and stay shared.
        self.graph = functools.cache(self._graph)

    def _graph(self, graph: Graph) -> Graph:
        def body(*inputs: Value) -> list[Value]:
            current_scope().rewriter = self.replace if self.repeat else None
            return ir.inline(graph, inputs, self.visit)

        return ir.build(body, graph.inputs, graph.name)

    def visit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if self.repeat or not self.rules_for(node.op):
            return self.emit(node, inputs)
        attrs = self.attributes(node)
        results = self.replace(node.op, inputs, attrs)
        return node.op.bind(*inputs, **attrs) if results is None else results

    def emit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is ops.call:
            return node.op.bind(*inputs, **self.attributes(node))
        return reemit(node, inputs, self.visit)

    def attributes(self, node: Node) -> dict[str, Any]:
        return node.attrs | {name: self.graph(graph) for name, graph in node.subgraphs.items()}

    def replace(
        self, op: Op, operands: Sequence[Value], attrs: dict[str, Any]
    ) -> tuple[Value, ...] | None:
        for rule in self.rules_for(op):
            if (found := rule.replace(op, *operands, **attrs)) is not None:
                results = (found,) if isinstance(found, Value) else tuple(found)
                expected = op.infer(*(x.type for x in operands), **attrs)
                if tuple(x.type for x in results) != expected:
                    raise Error(
                        f"The rule `{rule.name}` replaced {op} of type "
                        f"{', '.join(map(str, expected))} with {', '.join(map(repr, results))}.",
                        hint="A replacement must have the dtypes and shapes of what it replaces.",
                    )
                return results
        return None
