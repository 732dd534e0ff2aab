"""Calls that change how their body is differentiated: checkpoints and custom rules.

A custom rule usually calls its own function, so it is held as a cached thunk, which only
differentiation forces. The last `captures` operands are values that the function closed over: each
of its graphs takes them as trailing inputs, and they have no derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from rlx import ir
from rlx.errors import Error
from rlx.ir import Graph, Node, Value, ops
from rlx.transforms import dependence
from rlx.transforms.batch_rules import Operand
from rlx.transforms.batching import Batch
from rlx.transforms.common import (
    Tangent,
    align_left,
    in_dtypes_of,
    pack,
    pick,
    plus,
    present,
    sum_over,
    types_of,
    unpack,
)
from rlx.transforms.dependence import Flags, is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.forward import Pushed, push
from rlx.transforms.linearity import check_linear
from rlx.transforms.reverse import Flow, Recorded, record

Values = Sequence[Value]
Tangents = Sequence[Tangent]
Thunk = Callable[[], Graph]


def checkpoint(body: Graph, operands: Values) -> Values:
    """Run `body`. Reverse mode keeps only the operands, and runs it again."""
    return ops.call.bind(*operands, body=body, tag="checkpoint")


def custom_jvp(body: Graph, rule: Thunk, operands: Values, captures: int = 0) -> Values:
    """Run `body`, with a derivative of its own.

    `rule` maps the operands and the tangents of the inexact ones to the outputs and theirs.
    """
    return ops.call.bind(*operands, body=body, tag="custom_jvp", rule=rule, captures=captures)


def custom_vjp(
    body: Graph, forward: Thunk, backward: Thunk, operands: Values, captures: int = 0
) -> Values:
    """Run `body`, with a pullback of its own.

    `forward` maps the operands to the outputs and some residuals. `backward` maps the residuals
    and the cotangents of the inexact outputs to those of the inexact operands.
    """
    return ops.call.bind(
        *operands,
        body=body,
        tag="custom_vjp",
        forward=forward,
        backward=backward,
        captures=captures,
    )


def _checkpointed(function: Callable[..., Values], operands: Values) -> Values:
    return checkpoint(ir.build(function, types_of(operands)), operands)


def push_checkpoint(node: Node, operands: Values, tangents: Tangents) -> Pushed:
    body, given = node.attrs["body"], present(tangents)
    varied = dependence.of_graph(body, smooth=True).results_of(given)

    def both(*inputs: Value) -> Values:
        outputs, results = push(body, inputs[: len(given)], unpack(inputs[len(given) :], given))
        return [*outputs, *pack(results, outputs, varied)]

    results = _checkpointed(both, [*operands, *pack(tangents, operands, given)])
    return results[: len(varied)], unpack(results[len(varied) :], varied)


def record_checkpoint(node: Node, operands: Values, flow: Flow) -> Recorded:
    def pullback(cotangents: Tangents, totals: Tangents) -> Tangents:
        exact = Flow(flow.wanted, present(cotangents), present(totals))
        like = [total or x for total, x in zip(totals, operands)]

        def again(*inputs: Value) -> Values:
            primals, seeds = inputs[: len(operands)], inputs[len(operands) :]

            def backward() -> Values:
                _, pull = record(without_effects(node.attrs["body"]), primals, exact)
                rest = iter(seeds)
                sums = pull(unpack(rest, exact.seeded), unpack(rest, exact.summed))
                return pack(in_dtypes_of(sums, like), like, flow.wanted)

            return _apart(backward, seeds[0], pick(like, flow.wanted))

        seeds = [x for x in (*cotangents, *totals) if x]
        return unpack(_checkpointed(again, [*operands, *seeds]), flow.wanted)

    return ir.copy_node(node, operands), pullback


def _apart(compute: Callable[[], Values], after: Value, like: Values) -> Values:
    """Emit `compute()` so that it waits for `after` and shares nothing with the code around it.

    Otherwise a backend would merge a recomputation with the original, and keep its values after
    all. None looks across a branch, or sees that this one is always taken.
    """
    line = ir.reshape_to(after, [after.type.size])
    first = ops.gather(line, ir.index(0))
    always = ops.equal(first, first) | ops.not_equal(first, first)
    return ir.cond(always, compute, lambda: [ir.zeros(x.type) for x in like])


def _differentiable(node: Node) -> Flags:
    """The operands of a custom call that have a tangent in its rules."""
    own = len(node.inputs) - node.attrs["captures"]
    return tuple(i < own and is_inexact(x) for i, x in enumerate(node.inputs))


def _split_captures(node: Node, operands: Values, varied: Flags) -> tuple[Values, Values]:
    own = len(operands) - node.attrs["captures"]
    if any(varied[own:]):
        raise Error(
            f"A {node.attrs['tag']} function closes over a value that is being differentiated, "
            "and its rule gives no derivative for that value.",
            hint="Pass the value as an argument, or wrap it in `rlx.stop_gradient`.",
            where=node.source,
        )
    return operands[:own], operands[own:]


def _inexact_outputs(node: Node) -> Flags:
    return tuple(map(is_inexact, node.outputs))


def push_custom_jvp(node: Node, operands: Values, tangents: Tangents) -> Pushed:
    own, captures = _split_captures(node, operands, present(tangents))
    given = pack(tangents, operands, _differentiable(node))
    results, count = ir.inline(node.attrs["rule"](), [*own, *given, *captures]), len(node.outputs)
    return results[:count], unpack(results[count:], _inexact_outputs(node))


def _transposed(graph: Graph, arguments: Tangents, flow: Flow) -> Recorded:
    """Record a graph that is linear in the inputs which have no argument.

    The pullback of a linear map is its transpose, at zero as anywhere else.
    """
    check_linear(graph, flow.wanted)
    linear: set[Value] = set(pick(graph.inputs, flow.wanted))

    def visit(node: Node, operands: Values) -> Values:
        if not linear.isdisjoint(node.inputs):
            linear.update(node.outputs)
            # A linear function is its own rule, so following the rule would never end.
            if node.attrs.get("tag") == "custom_jvp":
                return ir.inline(node.attrs["body"], operands)
        return ir.copy_node(node, operands)

    plain = ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs)
    return record(plain, pack(arguments, graph.inputs, [True] * len(arguments)), flow)


def record_custom_jvp(node: Node, operands: Values, flow: Flow) -> Recorded:
    own, captures = _split_captures(node, operands, flow.wanted)
    given, inexact, count = _differentiable(node), _inexact_outputs(node), len(node.outputs)

    def at_inputs(items: Sequence, blank: object) -> tuple:
        return (*[blank] * len(own), *pick(items, given), *[blank] * len(captures))

    def at_outputs(items: Sequence, blank: object) -> tuple:
        return (*[blank] * count, *pick(items, inexact))

    inner = Flow(
        at_inputs(flow.wanted, False), at_outputs(flow.seeded, False), at_inputs(flow.summed, False)
    )
    arguments = [*own, *[None] * sum(given), *captures]
    results, pull = _transposed(node.attrs["rule"](), arguments, inner)

    def pullback(cotangents: Tangents, totals: Tangents) -> Tangents:
        return unpack(
            pull(at_outputs(cotangents, None), at_inputs(totals, None))[len(own) :], given
        )

    return results[:count], pullback


def record_custom_vjp(node: Node, operands: Values, flow: Flow) -> Recorded:
    _, captures = _split_captures(node, operands, flow.wanted)
    results, count = ir.inline(node.attrs["forward"](), operands), len(node.outputs)

    def pullback(cotangents: Tangents, totals: Tangents) -> Tangents:
        seeds = pack(cotangents, node.outputs, _inexact_outputs(node))
        parts = ir.inline(node.attrs["backward"](), [*results[count:], *seeds, *captures])
        sums = map(plus, totals, unpack(parts, _differentiable(node)))
        return [total if wanted else None for total, wanted in zip(sums, flow.wanted)]

    return results[:count], pullback


def push_custom_vjp(node: Node, operands: Values, tangents: Tangents) -> Pushed:
    """The derivative is the transpose of the pullback."""
    _, captures = _split_captures(node, operands, present(tangents))
    results, count = ir.inline(node.attrs["forward"](), operands), len(node.outputs)
    inexact, seeds = _inexact_outputs(node), pick(tangents, _differentiable(node))
    arguments = [*results[count:], *[None] * sum(inexact), *captures]
    flow = Flow(tuple(x is None for x in arguments), present(seeds), (False,) * len(arguments))
    _, pull = _transposed(without_effects(node.attrs["backward"]()), arguments, flow)
    pulled = pick(pull(seeds, [None] * len(arguments)), flow.wanted)
    return results[:count], in_dtypes_of(unpack(pulled, inexact), node.outputs)


def _batched_graph(
    batch: Batch,
    graph: Graph,
    batched: Sequence[bool],
    finish: Callable[[Batch, Values], Values],
) -> Graph:
    """`graph` for a batch, with `finish` applied to its outputs. A mask becomes its last input."""

    def run(*inputs: Value) -> Values:
        inner = Batch(batch.size, batch.active and inputs[-1])
        return finish(inner, inner.run(graph, inputs[: len(batched)]))

    types = map(batch.type_of, graph.input_types, batched)
    return ir.build(run, [*types, *types_of(_mask(batch))], graph.name)


def _spread_graph(batch: Batch, graph: Graph, batched: Sequence[bool], count: int) -> Graph:
    """`graph` for a batch, with a batch axis on its first `count` outputs at least."""
    flags = [i < count for i in range(len(graph.outputs))]
    return _batched_graph(batch, graph, batched, lambda b, x: b.spread(x, graph.outputs, flags))


def _mask(batch: Batch) -> list[Value]:
    return [batch.active] if batch.active else []


def batch_checkpoint(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    values, batched = zip(*operands)
    body = _batched_graph(batch, node.attrs["body"], batched, lambda _, outputs: outputs)
    return checkpoint(body, [*values, *_mask(batch)])


def batch_custom_jvp(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    values, batched = zip(*operands)
    own = len(operands) - node.attrs["captures"]

    @functools.cache
    def rule() -> Graph:
        graph = node.attrs["rule"]()
        flags = [*batched[:own], *pick(batched, _differentiable(node)), *batched[own:]]
        return _spread_graph(batch, graph, flags, len(graph.outputs))

    body = _spread_graph(batch, node.attrs["body"], batched, len(node.outputs))
    inputs = [*values, *_mask(batch)]
    return custom_jvp(body, rule, inputs, len(inputs) - own)


def batch_custom_vjp(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    values, batched = zip(*operands)
    own, count, given = (
        len(operands) - node.attrs["captures"],
        len(node.outputs),
        _differentiable(node),
    )

    @functools.cache
    def forward() -> Graph:
        return _spread_graph(batch, node.attrs["forward"](), batched, count)

    def gather(batch: Batch, parts: Values) -> Values:
        """Idle elements contribute nothing, and a shared operand gets the sum over the others."""
        parts = batch.spread(parts, pick(node.inputs, given), [True] * len(parts))
        if batch.active:
            parts = [ops.where(align_left(batch.active, x.ndim), x, 0) for x in parts]
        return [x if flag else sum_over(x, [0]) for x, flag in zip(parts, pick(batched, given))]

    @functools.cache
    def backward() -> Graph:
        residuals = zip(forward().outputs[count:], node.attrs["forward"]().outputs[count:])
        flags = [new.ndim > old.ndim for new, old in residuals]
        flags += [*[True] * sum(_inexact_outputs(node)), *batched[own:]]
        return _batched_graph(batch, node.attrs["backward"](), flags, gather)

    body = _spread_graph(batch, node.attrs["body"], batched, count)
    inputs = [*values, *_mask(batch)]
    return custom_vjp(body, forward, backward, inputs, len(inputs) - own)
