"""Going through a graph with its branches, loops and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from functools import partial

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Scope, Value, integers, ops
from rlx.ir.types import INT64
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


def reaching(graph: Graph, outputs: Sequence[bool], *, smooth: bool = True) -> set[Value]:
    """The values, in subgraphs too, from which a derivative may reach the marked outputs.

    Without `smooth`, those on which the outputs depend in any way.
    """
    found = {*pick(graph.outputs, outputs)}
    for node in reversed(graph.nodes):
        if any(flags := [x in found for x in node.outputs]):
            used = dependence.of_node(node, smooth=smooth).operands_of(flags)
            found.update(pick(node.inputs, used))
            if node.op is ops.while_:
                flags = [not smooth, *used[2 : 2 + len(flags)]]
            elif node.op is not ops.if_:
                flags = [True] * len(flags)
            for inner in node.subgraphs.values():
                found |= reaching(inner, flags, smooth=smooth)
    return found


class Tally:
    """A total over each run of some `nodes`. `note` emits one's results, and then its term."""

    def __init__(self, nodes: Set[Node], note: Visit, dtype: np.dtype = INT64) -> None:
        self._nodes, self._note, self._zero = nodes, note, ir.constant(0, dtype)
        #: What stands for each operand that has been passed so far.
        self.new: dict[Value, Value] = {}

    def run(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        """The outputs of `graph`, and then the total."""
        total: Value = self._zero

        def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            nonlocal total
            self.new.update(zip(node.inputs, inputs))
            inner = (x for graph in node.subgraphs.values() for x in graph.walk())
            if node in self._nodes:
                *results, term = self._note(node, inputs)
            elif is_open(node) and not self._nodes.isdisjoint(inner):
                *results, term = self._inside(node, inputs)
            else:
                return ir.copy_node(node, inputs)
            total += ir.astype(term, total.dtype)
            return results

        return [*ir.inline(graph, operands, visit), total]

    def _inside(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is ops.call:
            return rebuilt_checkpoint(node, lambda body: self.run(body, inputs))
        if node.op is ops.if_:
            arms = (partial(self.run, x, inputs[1:]) for x in node.subgraphs.values())
            return ir.cond(inputs[0], *arms)
        (limit, go, *operands), body = inputs, node.attrs["body"]
        carries, captures = split_operands(operands, body)

        def step(trip: Value, *state: Value) -> list[Value]:
            trip = integers.assume_trip(trip, limit)
            *outputs, term = self.run(body, [trip, *state[:-1], *captures])
            return [*outputs, state[-1] + term]

        return ir.loop(step, [*carries, self._zero], limit=limit, go=go)
