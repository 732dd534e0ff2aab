"""Going through a graph with its branches, loops and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from functools import partial

from rlx import ir
from rlx.ir import Graph, Node, Scope, Value, integers, ops
from rlx.passes.rewrite import Visit, reemit, split_operands
from rlx.transforms import dependence
from rlx.transforms.common import pick


def is_open(node: Node) -> bool:
    """Whether `node` has subgraphs that may be changed. A call's tag may stand for its body."""
    return bool(node.subgraphs) and node.attrs.get("tag", "checkpoint") == "checkpoint"


def rebuilt_checkpoint(node: Node, run: Callable[[Graph], Sequence[Value]]) -> Sequence[Value]:
    """A copy of the checkpoint `node`, whose body is what `run` emits for the old one."""
    with Scope() as scope:
        outputs = run(node.attrs["body"])
    captures = scope.captures(outputs)
    return ops.call.bind(*captures, **node.attrs | {"body": scope.close(outputs, captures)})


def copied(node: Node, inputs: Sequence[Value], visit: Visit | None = None) -> Sequence[Value]:
    """`node` anew, with the nodes of its subgraphs as `visit` emits them, or else anew too."""
    if node.attrs.get("tag") == "checkpoint":
        return rebuilt_checkpoint(node, lambda body: ir.inline(body, inputs, visit or copied))
    return reemit(node, inputs, visit or copied)


def reaching(graph: Graph, outputs: Sequence[bool]) -> set[Value]:
    """The values, in subgraphs too, from which a derivative may reach the marked outputs."""
    found = {*pick(graph.outputs, outputs)}
    for node in reversed(graph.nodes):
        if any(flags := [x in found for x in node.outputs]):
            found.update(
                pick(node.inputs, dependence.of_node(node, smooth=True).operands_of(flags))
            )
            for inner in node.subgraphs.values():
                found |= reaching(
                    inner, flags if node.op is ops.if_ else [True] * len(inner.outputs)
                )
    return found


def tallied(graph: Graph, operands: Sequence[Value], nodes: Set[Node], note: Visit) -> list[Value]:
    """The outputs of `graph`, and then a total over each run of some `nodes`.

    `note` emits those, and gives a count after their results.
    """
    total: Value = ir.index(0)

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        nonlocal total
        if node in nodes:
            *results, count = note(node, inputs)
        elif is_open(node) and not all(nodes.isdisjoint(x.walk()) for x in node.subgraphs.values()):
            *results, count = _tallied_inside(
                node, inputs, partial(tallied, nodes=nodes, note=note)
            )
        else:
            return ir.copy_node(node, inputs)
        total += ir.astype(count, total.dtype)
        return results

    return [*ir.inline(graph, operands, visit), total]


def _tallied_inside(
    node: Node, inputs: Sequence[Value], run: Callable[[Graph, Sequence[Value]], list[Value]]
) -> Sequence[Value]:
    if node.op is ops.call:
        return rebuilt_checkpoint(node, lambda body: run(body, inputs))
    if node.op is ops.if_:
        return ir.cond(inputs[0], *(partial(run, x, inputs[1:]) for x in node.subgraphs.values()))
    (limit, go, *operands), body = inputs, node.attrs["body"]
    carries, captures = split_operands(operands, body)

    def step(trip: Value, *state: Value) -> list[Value]:
        *outputs, count = run(body, [integers.assume_trip(trip, limit), *state[:-1], *captures])
        return [*outputs, state[-1] + count]

    return ir.loop(step, [*carries, ir.index(0)], limit=limit, go=go)
