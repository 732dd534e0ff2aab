"""Dropping the test for overflow from an integer that only counts.

One that starts small and moves by small steps would take years to leave 64 bits. The test reads
the count on every trip, which would keep the trips of a loop from running in parallel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Graph, Node, Type, Value, copies, integers, ops
from rlx.ir.types import INT64
from rlx.passes.rewrite import reemit

MAX_START, MAX_STEP = 1 << 61, 16


def _is_within(x: Value, size: int) -> bool:
    return max(map(abs, integers.bounds(x))) <= size


def _is_step(x: Value) -> bool:
    return x.op is ops.add and x.type == Type(INT64) and _is_within(x.inputs[1], MAX_STEP)


def _is_test(node: Node) -> bool:
    """Whether `node` is `count + step < count`."""
    x = node.inputs[0] if node.op is ops.less else None
    return bool(x and _is_step(x) and x.inputs[0] is node.inputs[1])


def without_counter_checks(graph: Graph) -> Graph:
    if not (tests := list(filter(_is_test, graph.walk()))):
        return graph
    originals = copies.originals(graph)

    def parents(x: Value) -> Sequence[Value]:
        return x.inputs[:1] if _is_step(x) else originals.get(x, ())

    @functools.cache
    def is_counter(x: Value) -> bool:
        return all(parents(y) or _is_within(y, MAX_START) for y in copies.ancestry(x, parents))

    if not (idle := {x for x in tests if is_counter(x.inputs[1])}):
        return graph

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return [inputs[0] - inputs[1] < 0] if node in idle else reemit(node, inputs, visit)

    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)
