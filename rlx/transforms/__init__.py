"""Graph to graph: derivatives and batching.

Each transform takes a closed graph and values for its inputs, and emits into the current scope, as
`ir.inline` does. None stands for a tangent or a cotangent of zero. The `order` of a
derivative counts itself and those that will be taken of its results. Its caller may
`hope` that no ties are tangled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rlx import ir, passes
from rlx.ir import Graph, Value, ops
from rlx.transforms import attention, batching, calls, forward, reverse
from rlx.transforms.calls import checkpoint, custom_jvp, custom_vjp
from rlx.transforms.common import Tangent, in_dtypes_of, present
from rlx.transforms.dependence import is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.reverse_if import record_if
from rlx.transforms.reverse_while import record_while
from rlx.transforms.shifts import without_idle_shifts
from rlx.transforms.singular import (
    Hope,
    ready_to_batch,
    settled,
    untangled,
    with_choices_held,
    with_repeated_values,
)

__all__ = ["batch", "checkpoint", "custom_jvp", "custom_vjp", "jvp", "vjp", "without_effects"]

# The rules below apply the transforms to their subgraphs, so the tables are completed here. A call
# whose tag a table lacks is transformed through its body.
forward.RULES |= {
    "checkpoint": calls.push_checkpoint,
    "custom_jvp": calls.push_custom_jvp,
    "custom_vjp": calls.push_custom_vjp,
}
reverse.RULES |= {
    ops.if_: record_if,
    ops.while_: record_while,
    ops.matmul: attention.record_product,
    "attention": attention.record_attention,
    "checkpoint": calls.record_checkpoint,
    "custom_jvp": calls.record_custom_jvp,
    "custom_vjp": calls.record_custom_vjp,
}
batching.RULES |= {
    "attention": attention.batch_attention,
    "attention_backward": attention.batch_attention,
    "checkpoint": calls.batch_checkpoint,
    "custom_jvp": calls.batch_custom_jvp,
    "custom_vjp": calls.batch_custom_vjp,
}


def _prepare(
    graph: Graph,
    varied: Sequence[bool],
    wanted: Sequence[bool],
    order: int,
    hope: Hope | None,
) -> Graph:
    """What is done to a graph before it is differentiated."""
    graph = without_idle_shifts(passes.recognise_attention(passes.optimize(graph)))
    graph = settled(with_repeated_values(graph, varied) if order == 1 else graph, varied, order)
    graph = untangled(graph, varied, wanted, order, hope)
    return with_choices_held(graph) if order > 1 else graph


def _own(outputs: Sequence[Value], count: int, hope: Hope | None) -> list[Value]:
    """The first `count` outputs. One that `_prepare` has added goes to the `hope`."""
    if hope and outputs[count:]:
        hope.has_failed = outputs[count]
    return [*outputs[:count]]


def _refuse_crossing_the_host(graph: Graph, varied: Sequence[bool]) -> None:
    """Only reverse mode knows whether a host call's derivative is needed, so it is tried."""

    def backwards(*inputs: Value) -> list[Value]:
        seeded = tuple(map(is_inexact, graph.outputs))
        flow = reverse.Flow(tuple(varied), seeded, (False,) * len(varied))
        outputs, pullback = reverse.record(graph, inputs, flow)
        pullback([x if is_inexact(x) else None for x in outputs], [None] * len(varied))
        return []

    ir.build(backwards, graph.inputs)


def jvp(
    graph: Graph,
    primals: Sequence[Value],
    tangents: Sequence[Tangent],
    order: int = 1,
    hope: Hope | None = None,
) -> tuple[list[Value], list[Tangent]]:
    """The outputs of `graph`, and their derivatives along `tangents`."""
    if any(node.op is ops.host and node.outputs for node in graph.walk()):
        _refuse_crossing_the_host(graph, present(tangents))
    wanted = [*map(is_inexact, graph.outputs)]
    graph = _prepare(graph, present(tangents), wanted, order, hope)
    outputs, results = forward.push(graph, primals, tangents)
    return _own(outputs, len(wanted), hope), [*results[: len(wanted)]]


def vjp(
    graph: Graph,
    primals: Sequence[Value],
    wrt: Sequence[bool],
    differentiable: Sequence[bool],
    order: int = 1,
    hope: Hope | None = None,
) -> tuple[list[Value], Callable[[Sequence[Tangent]], list[Tangent]]]:
    """The outputs of `graph`, and a map from their cotangents to those of the inputs in `wrt`.

    Only `differentiable` outputs may be given a cotangent. The map may be called any number of
    times, in this scope or one inside it, and repeats none of the graph's effects.
    """
    wanted = tuple(flag and is_inexact(x) for flag, x in zip(wrt, primals, strict=True))
    graph = _prepare(graph, wanted, differentiable, order, hope)
    counts, totals = [None] * (len(graph.outputs) - len(differentiable)), [None] * len(wanted)
    flow = reverse.Flow(wanted, (*differentiable, *present(counts)), present(totals))
    outputs, pullback = reverse.record(graph, primals, flow)

    def pull(cotangents: Sequence[Tangent]) -> list[Tangent]:
        return in_dtypes_of(pullback([*cotangents, *counts], totals), primals)

    return _own(outputs, len(differentiable), hope), pull


def batch(
    graph: Graph,
    operands: Sequence[Value],
    batched: Sequence[bool],
    size: int,
    exists: Value | None = None,
    order: int = 0,
) -> tuple[list[Value], list[bool]]:
    """The outputs of `graph` for `size` elements, and which of them differ between elements.

    Those outputs, like the `batched` operands, have the elements along a new first axis.
    If only some elements exist, as in a ragged batch, at least one does. The results will be
    differentiated `order` times.
    """
    elements = batching.Batch(size, exists)
    if [x.type for x in operands] != list(map(elements.type_of, graph.input_types, batched)):
        raise TypeError(f"{operands} are not a batch of {size} for {graph.input_types}")
    outputs = elements.run(ready_to_batch(graph, order) if order else graph, operands)
    return outputs, [new.ndim > old.ndim for new, old in zip(outputs, graph.outputs)]
