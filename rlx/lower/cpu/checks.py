"""Compiling on the assumption that no run-time error happens.

A graph carries the code and the details of its first error through every loop, which ties each
trip to the one before. Here each check becomes a way out instead. A call that takes one is undone
and run again in the original form, which finds out what the error was.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.lower.parallel.failures import CODE, NO_ERROR, fatal_codes, subgraphs_behind
from rlx.passes import optimize
from rlx.passes.rewrite import reemit


def assumption_failed() -> None:
    """What the effect that stands for a way out calls. Native code returns instead."""
    raise AssertionError("A graph that assumes no error has met one.")


def assuming_no_error(graph: Graph, errors: int) -> Graph:
    """`graph` without its last `errors` outputs, of which the very last is the error's code."""
    visit = functools.partial(_visit, fatal_codes(graph, graph.outputs[-1]))

    def body(*inputs: Value) -> list[Value]:
        outputs = ir.inline(graph, inputs, visit)
        _leave_unless_zero(outputs[-1])
        return outputs[:-errors]

    return optimize(ir.build(body, graph.inputs, graph.name), cheap_branches=True)


def _leave_unless_zero(code: Value) -> Value:
    if code is not NO_ERROR:
        ops.host.bind(ops.not_equal(code, 0), call=assumption_failed, types=())
    return NO_ERROR


def _visit(fatal: set[Value], node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    inputs = [
        NO_ERROR if old in fatal and old.type == CODE else x for old, x in zip(node.inputs, inputs)
    ]
    inside: set[Value] = set()
    checked = [x for x in node.outputs if x in fatal]
    for code in checked:
        for graph, result, operands in subgraphs_behind(code):
            # An input is known to be zero only if what the node is given has been checked.
            unchecked = {x for x, given in operands.items() if given not in fatal}
            inside |= fatal_codes(graph, result) - unchecked
    results = list(reemit(node, inputs, functools.partial(_visit, inside)))
    return [_leave_unless_zero(x) if old in checked else x for old, x in zip(node.outputs, results)]
