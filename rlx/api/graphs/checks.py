"""Run-time errors of a graph that stands alone.

A graph has only its user's outputs, so a check in it is an effect: a host call that raises.
Every pass and transform keeps effects, in order and on the path taken. Just before compiling they
become outputs again, which cost a device no step on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from rlx import ir
from rlx.errors import Source
from rlx.ir import Graph, Node, Value, integers, ops
from rlx.ir.compose import close_if, close_while
from rlx.passes.rewrite import split_operands
from rlx.trace.core.state import Trace
from rlx.trace.program import raise_at

_NO_ERROR = ir.constant(0, np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class Raise:
    """Raises the failure that a code stands for, made from its share of the details."""

    failures: tuple[tuple[Callable[..., BaseException], tuple[int, ...], Source | None], ...]
    details: int

    def __call__(self, code: Any, *details: Any) -> NoReturn:
        make, positions, source = self.failures[int(code) - 1]
        raise_at(make(*(details[i] for i in positions)), source)

    def __repr__(self) -> str:
        return "raise_error"


def emit_checks(trace: Trace) -> None:
    """Emit the effect that raises what may have failed in `trace` since it was last cleared."""
    if ir.uniform(code := trace.error.value) == 0:
        return
    registers = [x for x in trace.details.values() if x.value is not None]
    positions = {register: i for i, register in enumerate(registers)}
    failures = tuple(
        (x.make, tuple(positions.get(register, 0) for register in x.details), x.source)
        for x in trace.failures
    )
    details = [register.value for register in registers]
    ops.host.bind(
        ops.not_equal(code, 0), code, *details, call=Raise(failures, len(details)), types=()
    )


def clear_checks(trace: Trace) -> None:
    trace.error.set(_NO_ERROR)
    trace.failures, trace.details = [], {}


def checks_as_outputs(graph: Graph) -> tuple[Graph, list[Raise]]:
    """`graph`, with a code and details after its outputs for each of the checks returned."""
    if not any(map(_is_check, graph.walk())):
        return graph, []
    lifter = _Lifter(ir.TRUE)

    def lifted(*inputs: Value) -> list[Value]:
        return [*ir.inline(graph, inputs, lifter.visit), *lifter.values]

    return ir.build(lifted, graph.inputs, graph.name), lifter.checks


def raise_first(checks: Sequence[Raise], outputs: list[Any]) -> list[Any]:
    """The graph's own outputs, if no check failed."""
    count = start = len(outputs) - sum(1 + check.details for check in checks)
    for check in checks:
        if outputs[start]:
            check(*outputs[start : start + 1 + check.details])
        start += 1 + check.details
    return outputs[:count]


def _is_check(node: Node) -> bool:
    return node.op is ops.host and isinstance(node.attrs["call"], Raise)


class _Lifter:
    """Collects the checks of one scope. After a failure nothing prints, and no loop runs on."""

    def __init__(self, ok: Value) -> None:
        self.ok = ok
        self.checks: list[Raise] = []
        self.values: list[Value] = []

    def add(self, checks: Sequence[Raise], values: Sequence[Value]) -> None:
        start = 0
        for check in checks:
            self.ok = ir.both(self.ok, ops.equal(values[start], 0))
            start += 1 + check.details
        self.checks += checks
        self.values += values

    def visit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if _is_check(node):
            enabled, code, *details = inputs
            self.add([node.attrs["call"]], [ir.select(enabled, code, _NO_ERROR), *details])
            return ()
        if node.op is ops.host:
            return ir.copy_node(node, [ir.both(self.ok, inputs[0]), *inputs[1:]])
        inner = [x for graph in node.subgraphs.values() for x in graph.walk()]
        may_run_on = node.op is ops.while_ or any(x.op is ops.while_ for x in inner)
        if not node.has_effects and (self.ok is ir.TRUE or not may_run_on):
            return ir.copy_node(node, inputs)
        if node.op is ops.call:
            return ir.inline(node.attrs["body"], inputs, self.visit)
        return self.branch(node, *inputs) if node.op is ops.if_ else self.loop(node, *inputs)

    def branch(self, node: Node, predicate: Value, *operands: Value) -> Sequence[Value]:
        scopes, lifters, outputs = (
            [ir.Scope(), ir.Scope()],
            [_Lifter(self.ok), _Lifter(self.ok)],
            [],
        )
        for scope, lifter, name in zip(scopes, lifters, ("then", "otherwise")):
            with scope:
                outputs.append(ir.inline(node.attrs[name], operands, lifter.visit))
        for scope, own, results in zip(scopes, lifters, outputs):
            with scope:
                results += [x if y is own else ir.zeros(x.type) for y in lifters for x in y.values]
        found, count = close_if(predicate, scopes, outputs), len(node.outputs)
        self.add([check for lifter in lifters for check in lifter.checks], found[count:])
        return found[:count]

    def loop(self, node: Node, limit: Value, go: Value, *operands: Value) -> Sequence[Value]:
        """The checks become carries. A trip in which one fails is the last, so none is read."""
        body = node.attrs["body"]
        carries, captures = split_operands(operands, body)
        lifter = _Lifter(self.ok)
        with ir.Scope() as scope:
            trip, *inputs = (scope.input(x.type) for x in (limit, *carries))
            arguments = [integers.assume_trip(trip, limit), *inputs, *captures]
            again, *results = ir.inline(body, arguments, lifter.visit)
            again = ir.both(again, lifter.ok) if lifter.checks else again
            reports = [scope.input(x.type) for x in lifter.values]
        if not (ir.is_counted(node) and isinstance(limit, ir.Constant)):
            go = ir.both(self.ok, go)
        first = [*carries, *(ir.zeros(x.type) for x in reports)]
        found = close_while(limit, go, first, scope, [again, *results, *lifter.values])
        self.add(lifter.checks, found[len(carries) :])
        return found[: len(carries)]
