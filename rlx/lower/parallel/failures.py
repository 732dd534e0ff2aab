"""Following a graph's error code, so that it need not tie each trip of a loop to the one before."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Graph, Node, Type, Value, copies, integers, ops
from rlx.ir.types import BOOL, INT32
from rlx.passes.rewrite import split_operands

CODE, NO_ERROR = Type(INT32), ir.constant(0, INT32)


class ErrorCarries(NamedTuple):
    """The positions among a loop's carries of the error's code and of its details."""

    code: int
    details: Sequence[int]


def error_carries(graph: Graph, code: Value) -> dict[Graph, ErrorCarries]:
    """For the body of each loop in `graph` whose errors are sure to reach `code`."""
    found: dict[Graph, ErrorCarries] = {}
    for x in (x for x in fatal_codes(graph, code) if x.node):
        for inner, result, _ in subgraphs_behind(x):
            found |= error_carries(inner, result)
            if x.node and x.op is ops.while_:
                place = x.node.outputs.index(x)
                found[inner] = ErrorCarries(place, _details(inner, place))
    return found


def _details(body: Graph, place: int) -> list[int]:
    """The carries that change only where a check sets the code. None, if it may be caught."""
    originals = copies.originals(body)
    codes = copies.ancestry(body.outputs[1 + place], lambda x: originals.get(x, ()))
    choices = [x for x in codes if x.op is ops.where]

    def reads_code(test: Value) -> bool:
        parts = copies.ancestry(test, lambda x: x.inputs if x.node and x.dtype == BOOL else ())
        return any(not isinstance(x, ir.Constant) for x in codes & parts)

    checks = {x.inputs[0] for x in choices if ir.uniform(x.inputs[1]) and reads_code(x.inputs[0])}
    tests = (x.inputs[0] for x in codes if x.op in (ops.where, ops.if_))
    if any(x not in checks and reads_code(x) for x in tests):
        return []

    def kept(x: Value) -> Sequence[Value]:
        return x.inputs[2:] if x.op is ops.where and x.inputs[0] in checks else originals.get(x, ())

    pairs = enumerate(zip(body.inputs[1:], body.outputs[1:]))
    return [
        i
        for i, (old, new) in pairs
        if i != place and all(x is old or kept(x) for x in copies.ancestry(new, kept))
    ]


def with_errors_apart(loop: Node, inputs: Sequence[Value], errors: ErrorCarries) -> Sequence[Value]:
    """Emit a counted loop whose trips each start with no error. That of the earliest is kept.

    Later trips then run on after an error, which is only safe if they do not read what it spoiled.
    """
    limit, _, *operands = inputs
    body, places = loop.attrs["body"], [errors.code, *errors.details]
    carries, captures = split_operands(operands, body)
    fresh = {i: carries[i] for i in errors.details} | {errors.code: NO_ERROR}

    def step(trip: Value, earliest: Value, *olds: Value) -> list[Value]:
        given = (fresh.get(i, x) for i, x in enumerate(olds))
        _, *news = ir.inline(body, [integers.assume_trip(trip, limit), *given, *captures])
        date = ops.where(ops.equal(news[errors.code], 0), ops.NO_LIMIT, trip)
        for i in places:
            news[i] = ops.where(date < earliest, news[i], olds[i])
        return [ops.where(date < earliest, date, earliest), *news]

    if loop.inputs[2 + errors.code] is not NO_ERROR:
        limit = ir.select(ops.equal(carries[errors.code], 0), limit, ir.index(0))
    return ir.repeat(limit, step, [ir.index(ops.NO_LIMIT), *carries])[1:]


def subgraphs_behind(code: Value) -> list[tuple[Graph, Value, dict[Value, Value]]]:
    """Where an If or a While computes `code`: the graph, its output, and what its inputs are."""
    assert code.node
    place, node = code.node.outputs.index(code), code.node
    if node.op is ops.if_:
        arms = node.subgraphs.values()
        return [(x, x.outputs[place], dict(zip(x.inputs, node.inputs[1:]))) for x in arms]
    if node.op is ops.while_:
        body = node.attrs["body"]
        # A trip that may clear the code, as one with `try` does, must go on after a check fails.
        if body.inputs[1 + place] in fatal_codes(body, body.outputs[1 + place]):
            return [(body, body.outputs[1 + place], dict(zip(body.inputs, node.inputs[1:])))]
    return []


def fatal_codes(graph: Graph, code: Value) -> set[Value]:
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
        for code in (x for x in node.outputs if x.type == CODE):
            time[code] = len(time)
            if node.op is ops.where:
                paths: list[Value | None] = [x for x in node.inputs[1:] if not ir.uniform(x)]
            else:
                found = ((fatal_codes(*x[:2]), x[2]) for x in subgraphs_behind(code))
                paths = [
                    next((given[x] for x in given if x in chain), None) for chain, given in found
                ]
            before[code] = functools.reduce(common, paths) if paths else None
    return before
