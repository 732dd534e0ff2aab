"""Guards that skip zeros by choosing indices or trips, as `for i in np.nonzero(x)[0]` does.

No series follows an integer. But beside the point nothing is skipped, so the whole graph is run
that way too. Where it gives the same value, the zeros get their derivatives from that run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import Visit, split_operands
from rlx.transforms import dependence
from rlx.transforms.calls import checkpoint
from rlx.transforms.common import any_of, held, pick, unpack
from rlx.transforms.dependence import is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.singular.expansion import COMPARISONS
from rlx.transforms.singular.guarded import are_close, noting_ties
from rlx.transforms.singular.points import Points
from rlx.transforms.singular.series import Term
from rlx.transforms.singular.ties import unviewed
from rlx.transforms.singular.walks import copied

_INDEXING = (ops.gather, ops.window, ops.scatter, ops.update)
#: Without the skips, a `while` loop gets this many trips to reach the same value.
_MOST_TRIPS = 1 << 16


def with_skips_settled(graph: Graph, varied: Sequence[bool], points: Points) -> Graph | None:
    """None if `graph` needs no change."""
    sites = {
        node: [x.point for x in found if x.point.overrides]
        for node, found in points.sites.items()
        if node.op in COMPARISONS and any(ir.uniform(y) == 0 for y in node.inputs)
    }
    if not any(sites.values()) or any(x.op is ops.host and x.outputs for x in graph.walk()):
        return None
    placing = _placing(graph, [False] * len(graph.outputs), points.varied)
    guards = {node for node, found in sites.items() if found and node.outputs[0] in placing}
    if not guards:
        return None
    tested = {
        y if x.at.value else unviewed(y): x.at
        for node in guards
        for x in sites[node]
        for y in x.bases or [x.atom]
    }
    moves = dependence.of_graph(graph, smooth=True).results_of(varied)

    def run(*inputs: Value, skips: bool, is_pinned: bool = False) -> list[Value]:
        """The outputs that move. If it `is_pinned`, what the guards test cannot leave its ties."""
        new: dict[Value, Value] = {}

        def pinned(old: Value, x: Value) -> Value:
            if not is_pinned or (at := tested.get(old)) is None:
                return x
            if at.value and not (at.value in new or isinstance(at.value, ir.Constant)):
                return x
            there = Term(at.number, at.value and new.get(at.value, at.value)).emit(x.dtype)
            return ops.where(ops.equal(held(x), held(there)), there, x)

        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            new.update((x, y) for x, y in zip(node.inputs, operands) if x not in new)
            operands = [*map(pinned, node.inputs, operands)]
            if not skips and node.op is ops.while_ and ir.uniform(operands[0]) == ops.NO_LIMIT:
                return _cut_short(operands, node.attrs["body"], visit)
            if node not in guards:
                return copied(node, operands, visit)
            a, b = map(held, operands)
            if not skips and ir.uniform(b) == 0:
                a = ops.where(ops.equal(a, 0), 1, a)
            elif not skips:
                b = ops.where(ops.equal(b, 0), 1, b)
            return ir.copy_node(node, [a, b])

        rebuilt = ir.build(lambda *xs: pick(ir.inline(graph, xs, visit), moves), graph.inputs)
        return list(ir.inline(without_effects(rebuilt), inputs, copied))

    def settled(*inputs: Value) -> list[Value]:
        full = run(*inputs, skips=False)
        full_pinned, taken = (run(*inputs, skips=x, is_pinned=True) for x in (False, True))
        return [a - b + c for a, b, c in zip(full, full_pinned, taken)]

    def either(*inputs: Value) -> list[Value]:
        *outputs, has_tie = noting_ties(graph, inputs, guards)
        plain = pick(outputs, moves)

        def at_tie() -> Sequence[Value]:
            meets = [*map(are_close, run(*map(held, inputs), skips=False), plain)]

            def mended() -> list[Value]:
                moved = checkpoint(ir.build(settled, graph.inputs), inputs)
                return [
                    ops.where(m, held(x) - (held(y) - y), x) for m, x, y in zip(meets, plain, moved)
                ]

            some = functools.reduce(operator.or_, map(any_of, meets), ir.FALSE)
            return ir.cond(some, mended, lambda: plain)

        chosen = ir.cond(has_tie, at_tie, lambda: plain)
        return [new or old for new, old in zip(unpack(chosen, moves), outputs)]

    return eliminate_dead_code(ir.build(either, graph.inputs, graph.name))


def _placing(graph: Graph, outputs: Sequence[bool], varied: Container[Value]) -> set[Value]:
    """The integers and booleans, in subgraphs too, that decide which elements or trips are used.

    Only those of `varied` work count, and whatever the marked outputs follow from.
    """
    found = {*pick(graph.outputs, outputs)}
    for node in reversed(graph.nodes):
        flags = [x in found for x in node.outputs]
        is_varied = any(x in varied for x in node.outputs)
        if node.op is ops.while_:
            found.update(node.inputs[:is_varied])
            found |= _placing_in_trips(node, flags, varied)
        elif node.subgraphs:
            found.update(node.inputs[: node.op is ops.if_ and any(flags)])
            for inner in node.subgraphs.values():
                found |= _placing(inner, flags, varied)
        elif any(flags) or (is_varied and node.op in _INDEXING):
            found.update(x for x in node.inputs if not is_inexact(x))
        for inner in node.subgraphs.values():
            found.update(x for x, y in zip(node.inputs[::-1], inner.inputs[::-1]) if y in found)
    return found


def _placing_in_trips(loop: Node, flags: list[bool], varied: Container[Value]) -> set[Value]:
    body = loop.attrs["body"]
    while True:
        found = _placing(body, [False, *flags], varied)
        more = [flag or x in found for flag, x in zip(flags, body.inputs[1:])]
        if more == flags:
            return found
        flags = more


def _cut_short(operands: Sequence[Value], body: Graph, visit: Visit) -> Sequence[Value]:
    """A `while` loop that surely ends, though zeros that the program keeps out now reach it."""
    carries, captures = split_operands(operands[2:], body)

    def step(trip: Value, *state: Value) -> list[Value]:
        go, *state_after = ir.inline(body, [trip, *state, *captures], visit)
        for x in map(held, filter(is_inexact, state_after)):
            go &= ~any_of(ops.not_equal(x, x))
        return [go, *state_after]

    return ir.loop(step, carries, limit=_MOST_TRIPS, go=operands[1])
