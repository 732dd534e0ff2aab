"""Undoing tangled ties by moving all the inputs, a vanishing distance in one arbitrary direction.

Each tie goes the way that its tangent does, so that together they pick one smooth piece of the
function. The derivative is the mean of those of that piece and of the opposite one. If the function
has a derivative, both have it too; and a lone kink gets the mean of its sides, as always.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from rlx import ir, passes
from rlx.ir import Graph, Node, Value
from rlx.ir.types import FLOAT32, INT64
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms import dependence
from rlx.transforms.calls import checkpoint, custom_jvp
from rlx.transforms.common import held, pack, pick, types_of, unpack
from rlx.transforms.dependence import is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.forward import push
from rlx.transforms.singular.kinks import Kink, Values, is_spelled_out, test_of, values_of
from rlx.transforms.singular.tangles import Tangles
from rlx.transforms.singular.walks import copied, tallied

#: From a kink to its result, a count of its ties, and the result's tangent.
Rule = Callable[[Kink], Values]

#: An odd number whose multiples are spread evenly over 32 bits.
_SCRAMBLE = 0x9E3779B1


def untangled(
    graph: Graph, varied: Sequence[bool], wanted: Sequence[bool], hopes: Callable[[], bool]
) -> Graph:
    """`graph`, with the right derivatives at tangled ties.

    That takes several runs. So if there may be any, `hopes` is asked whether to give NaN instead.
    """
    tangles = Tangles(graph, varied, wanted)
    if not tangles.tangled:
        return graph
    if hopes():
        return _first(_ruled(graph, tangles.tangled, _alarmed), len(graph.outputs))
    moves = [*map(all, zip(wanted, dependence.of_graph(graph, smooth=True).results_of(varied)))]
    ruled = {*tangles.kinks, *filter(_is_custom, graph.walk())}

    def along(rule: Rule, sign: int, *inputs: Value) -> Values:
        directions = [
            _direction(x, i) * sign if flag else None
            for i, (x, flag) in enumerate(zip(inputs, varied))
        ]
        return push(without_effects(_ruled(graph, ruled, rule)), inputs, directions)[0]

    def both_ways(*inputs: Value) -> Values:
        ahead, behind = (pick(along(_moved, sign, *inputs)[:-1], moves) for sign in (1, -1))
        return [a * 0.5 + b * 0.5 for a, b in zip(ahead, behind)]

    def either(*inputs: Value) -> Values:
        outputs = ir.inline(graph, inputs)
        ties = along(_counted, 1, *map(held, inputs))[-1]
        sides = eliminate_dead_code(ir.build(both_ways, graph.inputs))
        chosen = ir.cond(ties > 1, lambda: checkpoint(sides, inputs), lambda: pick(outputs, moves))
        return [
            _with_slope_of(old, new) if new else old
            for new, old in zip(unpack(chosen, moves), outputs)
        ]

    return eliminate_dead_code(ir.build(either, graph.inputs, graph.name))


def with_choices_held(graph: Graph) -> Graph:
    """`graph`, in which the next derivative finds no kink that is spelled out, to treat again."""
    tests = (test_of(node.outputs[0]) for node in graph.walk() if is_spelled_out(node))
    if not (nodes := {x.node for x in tests if x}):
        return graph

    def visit(node: Node, inputs: Values) -> Values:
        return copied(node, [*map(held, inputs)] if node in nodes else inputs, visit)

    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)


def _alarmed(kink: Kink) -> Values:
    return kink.out, ir.index(0), kink.alarmed()


def _counted(kink: Kink) -> Values:
    """What follows either side of a tie must be seen to move."""
    return kink.out, ir.astype(kink.count(), INT64), kink.blended()


def _moved(kink: Kink) -> Values:
    out, slope = kink.chosen()
    return out, ir.index(0), slope


def _ruled(graph: Graph, nodes: set[Node], rule: Rule) -> Graph:
    """`graph` with a `rule` for the kinks among `nodes`. Its last output is what that counts."""

    def note(node: Node, inputs: Values) -> Values:
        if _is_custom(node):
            return [*_with_slope_of_body(node, inputs), ir.index(0)]
        return _custom(
            values_of(*ir.copy_node(node, inputs)),
            lambda out, *_: [out, ir.index(0)],
            lambda values, tangents: rule(Kink.of(node, values, tangents)),
        )

    return ir.build(lambda *inputs: tallied(graph, inputs, nodes, note), graph.inputs, graph.name)


def _first(graph: Graph, count: int) -> Graph:
    return eliminate_dead_code(Graph(graph.inputs, graph.nodes, graph.outputs[:count], graph.name))


def _custom(
    operands: Values, body: Callable[..., Values], rule: Callable[[Values, Values], Values]
) -> Values:
    """`body(*operands)`. Under a derivative, `rule` gives that, and then its tangents."""
    types, count = types_of(operands), len(operands)
    both = [*types, *types_of(filter(is_inexact, operands))]
    build = functools.partial(ir.build, lambda *xs: rule(xs[:count], xs[count:]), both)
    return custom_jvp(ir.build(body, types), functools.cache(build), operands)


def _with_slope_of(x: Value, other: Value) -> Value:
    return _custom([x, other], lambda x, _: [x], lambda xs, slopes: [xs[0], slopes[1]])[0]


def _is_custom(node: Node) -> bool:
    return node.attrs.get("tag") in ("custom_jvp", "custom_vjp")


def _with_slope_of_body(node: Node, operands: Values) -> Values:
    """A custom function moves as its body does. Its rule is kept for the derivative itself."""

    def rule(values: Values, tangents: Values) -> Values:
        body = passes.inline_calls(without_effects(node.attrs["body"]))
        outputs = ir.copy_node(node, values)
        _, slopes = push(body, values, unpack(tangents, map(is_inexact, values)))
        return [*outputs, *pack(slopes, outputs, map(is_inexact, outputs))]

    return _custom(operands, lambda *values: ir.copy_node(node, values), rule)


def _direction(x: Value, seed: int) -> Value:
    """Numbers within one of zero that look random. Padding `x` does not change them."""
    bits: Value = ir.full(ir.Type(np.dtype(np.uint32), x.shape), seed + 1)
    for place in (*(ir.positions(x.shape, axis) for axis in range(x.ndim)), ir.index(0)):
        bits = (bits + ir.astype(place, bits.dtype)) * _SCRAMBLE
        bits ^= bits >> 15
    return ir.astype(ir.astype(bits, FLOAT32) * 2.0**-31 - 1, x.dtype)
