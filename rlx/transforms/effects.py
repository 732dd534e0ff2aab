"""Repeating a computation without repeating its host calls.

One that gives nothing is left out. Any other has a twin, `call.again`, that recalls its answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Value

#: The attributes of a call that hold a rule which runs in place of the body.
_STAND_INS = ("rule", "forward")


def without_effects(graph: Graph) -> Graph:
    if not graph.has_effects:
        return graph
    return ir.build(lambda *inputs: ir.inline(graph, inputs, _silence), graph.inputs, graph.name)


def _silence(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    if not node.has_effects:
        return ir.copy_node(node, operands)
    if node.op.effectful:
        attrs = node.attrs
        return attrs["types"] and node.op.bind(*operands, **attrs | {"call": attrs["call"].again})
    graphs = {name: without_effects(graph) for name, graph in node.subgraphs.items()}
    rules = {name: _silence_later(node.attrs[name]) for name in _STAND_INS if name in node.attrs}
    return node.op.bind(*operands, **node.attrs | graphs | rules)


def _silence_later(rule: Callable[[], Graph]) -> Callable[[], Graph]:
    return functools.cache(lambda: without_effects(rule()))
