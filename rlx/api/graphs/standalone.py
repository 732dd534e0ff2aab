"""Graphs that stand alone: that of a traced call, and that of a gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlx import ir, passes, transforms
from rlx.api.array import Array
from rlx.api.graphs.checks import clear_checks, emit_checks
from rlx.api.tracebacks import hides_frames
from rlx.errors import Error
from rlx.ir import Graph, Value
from rlx.ir.types import kind
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.tracer import Tracer, supported_dtype
from rlx.trace.core import budget, containers
from rlx.trace.core.state import current
from rlx.trace.flow import subgraphs
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.host.arguments import Flat, borrowed
from rlx.trace.program import Call, Program, trace_call

#: The input of a gradient's graph that weighs the loss.
SEED = "d_output"


def outputs_of(results: Iterable[Tracer]) -> list[Value]:
    """A result whose size depends on the data is padded, and followed by each such size."""
    return [
        value
        for x in results
        for value in (x.value, *(dim.length for dim in x.dims if isinstance(dim, Extent)))
    ]


def frozen(leaf: Any) -> ir.Constant:
    """What the input for a hidden argument would be fed now."""
    array = np.asarray(Array(leaf.buffer) if isinstance(leaf, Array) else leaf)
    return ir.constant(array, supported_dtype(array.dtype))


def graph_of(call: Call) -> Graph:
    """A graph from the arrays among the arguments to the arrays and numbers that are returned."""
    outputs: list[Value] = []

    def export(outcome: Any) -> None:
        for growing in filter(None, map(GrowingList.of, containers.nodes(outcome))):
            if (count := growing.constant_row_count()) is not None:
                growing.close(count)
        outputs[:] = outputs_of(subgraphs.numeric_leaves(outcome))
        emit_checks(current())
        clear_checks(current())

    call = with_placeholders(call)._replace(export=export, closed_to="a graph that stands alone")
    with budget.deep_stack():
        program, flat = trace_call(call)
    given = set(map(id, containers.leaves((call.args, call.kwargs))))
    inputs = [x for x, leaf in _leaves(flat, program).items() if id(leaf) in given]
    return closed_over(flat, program, inputs, outputs)


def closed_over(
    flat: Flat, program: Program, inputs: Sequence[ir.Input], outputs: Sequence[Value]
) -> Graph:
    """The program's graph between these of its values. Its other inputs become constants."""
    traced = dataclasses.replace(program.graph, outputs=tuple(outputs))
    leaves = _leaves(flat, program)

    def closed(*values: Value) -> list[Value]:
        fed = dict(zip(inputs, values))
        return ir.inline(traced, [fed.get(x) or frozen(leaf) for x, leaf in leaves.items()])

    return ir.build(closed, inputs, traced.name)


def _leaves(flat: Flat, program: Program) -> dict[ir.Input, Any]:
    return {x: flat.leaves[position] for x, position in zip(program.graph.inputs, program.feeds)}


def with_placeholders(call: Call) -> Call:
    args, kwargs = containers.map_tree(_placeholder, (call.args, call.kwargs))
    return call._replace(args=args, kwargs=kwargs)


def _placeholder(x: Any) -> Any:
    """A new object, so that each argument gets its own input even if the example is shared."""
    x = borrowed(x)
    if isinstance(x, Array):
        return np.empty(x.shape, x.dtype)
    if isinstance(x, np.ndarray):
        return x.view()
    return x.copy() if isinstance(x, np.generic) else x


def named_inputs(graph: Graph) -> dict[str, ir.Input]:
    """The inputs and parameters in order. One without a name is called after its position."""
    if not isinstance(graph, Graph):
        raise TypeError(f"A graph is needed, from `b.finish` or `f.trace`, not {type(graph)}.")
    named: dict[str, ir.Input] = {}
    for position, x in enumerate(graph.inputs):
        if named.setdefault(x.name or f"input{position}", x) is not x:
            raise Error(f"The graph has two inputs called {x.name!r}.", hint="Rename one.")
    return named


@hides_frames
def grad_with_loss(graph: Graph, wrt: Sequence[str]) -> Graph:
    """A graph whose outputs are the one output of `graph`, then its gradients.

    It has one more input, "d_output", of that output's type, by which the gradients are weighted.
    `wrt` names inputs and parameters.
    """
    named, names = named_inputs(graph), [wrt] if isinstance(wrt, str) else list(wrt)
    if len(graph.outputs) != 1 or kind(graph.outputs[0].dtype) not in "fc":
        found = ", ".join(map(str, graph.output_types)) or "nothing"
        raise Error(
            f"A loss must be one floating-point output, but the graph returns {found}.",
            hint="Finish the graph with the loss alone.",
        )
    if SEED in named:
        raise Error(f"The graph already has an input called {SEED!r}.", hint="Rename it.")
    for name in names:
        if name not in named:
            hint = f"It has {', '.join(map(repr, named)) or 'none'}."
            raise Error(f"The graph has no input or parameter {name!r}.", hint=hint)
        if kind(named[name].dtype) not in "fc":
            hint = "Leave it out of `wrt`, or make it floating-point."
            raise Error(f"{name!r} is {named[name].type}, which has no gradient.", hint=hint)

    def both(*inputs: Value) -> list[Value]:
        *primals, seed = inputs
        (loss,), pullback = transforms.vjp(graph, primals, [x in names for x in named], [True])
        gradients = dict(zip(named, pullback([seed])))
        return [loss, *(gradients[name] or ir.zeros(named[name].type) for name in names)]

    inputs = [*graph.inputs, ir.Input(graph.outputs[0].type, SEED)]
    return passes.eliminate_dead_code(ir.build(both, inputs, graph.name))
