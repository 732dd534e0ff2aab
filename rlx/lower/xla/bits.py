"""Carrying bfloat16 arrays through loops as integers.

On a CPU, XLA widens all of a bfloat16 array to write any part of it, and narrows it again.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.ir.types import BFLOAT16
from rlx.passes.rewrite import bound_trip, split_operands

_BITS = np.dtype(np.uint16)
#: The ops that only move elements, unless they are given a `combine`.
_MOVES = (ops.update, ops.scatter, ops.window, ops.gather, ops.reshape, ops.permute, ops.where)


def carry_as_bits(graph: Graph) -> Graph:
    looped = (
        x for node in graph.walk() if node.op is ops.while_ for x in node.attrs["body"].walk()
    )
    if not any(
        x.op in (ops.update, ops.scatter) and x.outputs[0].dtype == BFLOAT16 for x in looped
    ):
        return graph
    return ir.build(lambda *inputs: ir.inline(graph, inputs, _visit), graph.inputs, graph.name)


def _is_bits(x: Value) -> bool:
    return x.dtype == BFLOAT16 and x.op is ops.bitcast and x.inputs[0].dtype == _BITS


def _hidden(values: Sequence[Value]) -> list[Value]:
    return [
        x if x.dtype != BFLOAT16 else x.inputs[0] if _is_bits(x) else ops.bitcast(x, dtype=_BITS)
        for x in values
    ]


def _restored(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    pairs = zip(values, like, strict=True)
    return [x if x.dtype == old.dtype else ops.bitcast(x, dtype=old.dtype) for x, old in pairs]


def _visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    def branch(name: str) -> list[Value]:
        return _hidden(ir.inline(node.attrs[name], inputs[1:], _visit))

    def step(trip: Value, *carried: Value) -> list[Value]:
        arguments = [bound_trip(trip, inputs[0]), *_restored(carried, carries), *captures]
        return _hidden(ir.inline(node.attrs["body"], arguments, _visit))

    if node.op is ops.while_:
        carries, captures = split_operands(inputs[2:], node.attrs["body"])
        results = ir.loop(step, _hidden(carries), limit=inputs[0], go=inputs[1])
    elif node.op is ops.if_:
        results = ir.cond(inputs[0], lambda: branch("then"), lambda: branch("otherwise"))
    elif node.op in _MOVES and not node.attrs.get("combine") and any(map(_is_bits, inputs)):
        results = tuple(ir.copy_node(node, _hidden(inputs)))
    else:
        return ir.copy_node(node, inputs)
    return _restored(results, node.outputs)
