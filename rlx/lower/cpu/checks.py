"""Compiling on the assumption that no run-time error happens.

A graph carries the code and the details of its first error through every loop, which ties each
trip to the one before. Here each check becomes a way out instead. A call that takes one is undone
and run again in the original form, which finds out what the error was.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Graph, Node, Type, Value, ops
from rlx.ir.types import INT32
from rlx.passes import optimize
from rlx.passes.rewrite import reemit

_CODE, _NO_ERROR = Type(INT32), ir.constant(0, INT32)


def assumption_failed() -> None:
    """What the effect that stands for a way out calls. Native code returns instead."""
    raise AssertionError("A graph that assumes no error has met one.")


def assuming_no_error(graph: Graph, errors: int) -> Graph:
    """`graph` without its last `errors` outputs, of which the very last is the error's code."""
    visit = functools.partial(_visit, _fatal(graph, graph.outputs[-1]))

    def body(*inputs: Value) -> list[Value]:
        outputs = ir.inline(graph, inputs, visit)
        _leave_unless_zero(outputs[-1])
        return outputs[:-errors]

    return optimize(ir.build(body, graph.inputs, graph.name), cheap_branches=True)


def _leave_unless_zero(code: Value) -> Value:
    if code is not _NO_ERROR:
        ops.print_.bind(ops.not_equal(code, 0), show=assumption_failed)
    return _NO_ERROR


def _visit(fatal: set[Value], node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    inputs = [
        _NO_ERROR if old in fatal and old.type == _CODE else x
        for old, x in zip(node.inputs, inputs)
    ]
    inside: set[Value] = set()
    checked = [x for x in node.outputs if x in fatal]
    for code in checked:
        for graph, result, operands in _subgraphs(code):
            # An input is known to be zero only if what the node is given has been checked.
            unchecked = {x for x, given in operands.items() if given not in fatal}
            inside |= _fatal(graph, result) - unchecked
    results = list(reemit(node, inputs, functools.partial(_visit, inside)))
    return [_leave_unless_zero(x) if old in checked else x for old, x in zip(node.outputs, results)]


def _subgraphs(code: Value) -> list[tuple[Graph, Value, dict[Value, Value]]]:
    """Where an If or a While computes `code`: the graph, its output, and what its inputs are."""
    assert code.node
    place, node = code.node.outputs.index(code), code.node
    if node.op is ops.if_:
        arms = node.subgraphs.values()
        return [(x, x.outputs[place], dict(zip(x.inputs, node.inputs[1:]))) for x in arms]
    if node.op is ops.while_:
        body = node.attrs["body"]
        # A trip that may clear the code, as one with `try` does, must go on after a check fails.
        if body.inputs[1 + place] in _fatal(body, body.outputs[1 + place]):
            return [(body, body.outputs[1 + place], dict(zip(body.inputs, node.inputs[1:])))]
    return []


def _fatal(graph: Graph, code: Value) -> set[Value]:
    """The codes of `graph` that are sure to reach `code` if they are not zero."""
    if "earlier codes" not in code.cache:  # Each graph around this one asks again.
        code.cache["earlier codes"] = _earlier_codes(graph) if code.node else {}
    before = code.cache["earlier codes"]
    chain: list[Value | None] = [code]
    while last := chain[-1]:
        chain.append(before.get(last))
    return {x for x in chain if x and not (isinstance(x, ir.Constant) and x.array)}


def _earlier_codes(graph: Graph) -> dict[Value, Value | None]:
    """For each code, the latest earlier one that it passes on, whichever path is taken."""
    before: dict[Value, Value | None] = {}
    time: dict[Value | None, int] = {x: i for i, x in enumerate(graph.inputs)}

    def common(a: Value | None, b: Value | None) -> Value | None:
        while a and b and a is not b:
            a, b = (before.get(a), b) if time.get(a, -1) > time.get(b, -1) else (a, before.get(b))
        return a if a is b else None

    for node in graph.nodes:
        for code in (x for x in node.outputs if x.type == _CODE):
            time[code] = len(time)
            if node.op is ops.where:
                paths: list[Value | None] = [x for x in node.inputs[1:] if not ir.uniform(x)]
            else:
                found = ((_fatal(*x[:2]), x[2]) for x in _subgraphs(code))
                paths = [
                    next((given[x] for x in given if x in chain), None) for chain, given in found
                ]
            before[code] = functools.reduce(common, paths) if paths else None
    return before
