"""An If in a loop as two loops of at most one trip, since XLA copies arrays around a branch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Graph, Value, ops
from rlx.ir.types import INT64
from rlx.lower.xla.fences import LEAST_SIZE
from rlx.passes.rewrite import Replacement, rewrite, rewrites


def _origin(graph: Graph, x: Value) -> int | None:
    """The position of the input that `x` is, after any writes to it."""
    result = x.type
    while x.node and x.op in (ops.update, ops.scatter, ops.reshape, ops.while_):
        x = x.inputs[2 + x.node.outputs.index(x) if x.op is ops.while_ else 0]
    return graph.inputs.index(x) if isinstance(x, ir.Input) and x.type == result else None


@rewrites(ops.if_)
def _branch_by_loops(
    predicate: Value, *operands: Value, then: Graph, otherwise: Graph
) -> Replacement:
    """An array that a branch writes or hands on is carried by both loops, so it stays in place."""
    carried: dict[int, int] = {}
    for result, (a, b) in enumerate(zip(then.outputs, otherwise.outputs)):
        origins = {_origin(then, a), _origin(otherwise, b)} - {None, *carried}
        if a.type.size >= LEAST_SIZE:
            if not origins:
                return None
            carried[min(origins)] = result  # type: ignore[type-var, index]
    if not carried:
        return None

    def step(branch: Graph, trip: Value, *carries: Value) -> list[Value]:
        given = (carries[carried[i]] if i in carried else x for i, x in enumerate(operands))
        return ir.inline(branch, list(given))

    first = {result: operands[position] for position, result in carried.items()}
    results: Sequence[Value] = [
        first.get(i) or ir.zeros(x) for i, x in enumerate(then.output_types)
    ]
    for taken, branch in ((predicate, then), (~predicate, otherwise)):
        results = ir.repeat(ir.astype(taken, INT64), functools.partial(step, branch), results)
    return results


@rewrites(ops.while_)
def branch_in_place(*operands: Value, body: Graph) -> Replacement:
    if not body.op_counts()["if"]:
        return None
    return ops.while_.bind(*operands, body=rewrite(body, [_branch_by_loops]))
