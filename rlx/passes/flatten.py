"""Control flow as straight-line code, for targets that have none of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from rlx import ir
from rlx.errors import Error
from rlx.ir import Graph, Node, Op, Value, integers, ops
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import Visit, reemit, split_operands

#: A loop with a higher bound would give a graph too large to compile.
MAX_UNROLLED_TRIPS = 100_000


def inline_if(graph: Graph) -> Graph:
    """Replace each If by both of its branches and one `where` for each result."""
    return _flatten(graph, (ops.if_,))


def unroll_while(graph: Graph) -> Graph:
    """Repeat each While's body up to its bound, with one `where` for each carry and trip."""
    return _flatten(graph, (ops.while_,))


def lower_control_flow(graph: Graph) -> Graph:
    """`inline_if`, then `unroll_while`."""
    return unroll_while(inline_if(graph))


def _flatten(graph: Graph, targets: Sequence[Op]) -> Graph:
    visit = functools.partial(_visit, targets, ir.TRUE)
    flat = ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)
    return eliminate_dead_code(flat)


def _visit(
    targets: Sequence[Op], active: Value, node: Node, inputs: Sequence[Value]
) -> Sequence[Value]:
    """Code that would not have been `active` now runs too, so it must not print or loop."""

    def under(condition: Value) -> Visit:
        return functools.partial(_visit, targets, ir.both(active, condition))

    if node.op is ops.host:
        return ir.copy_node(node, [ir.both(active, inputs[0]), *inputs[1:]])
    if node.op is ops.call and active is not ir.TRUE and _needs_guard(node.attrs["body"]):
        return ir.inline(node.attrs["body"], inputs, under(ir.TRUE))
    if node.op is ops.call:
        inner = {name: _flatten(graph, targets) for name, graph in node.subgraphs.items()}
        return ops.call.bind(*inputs, **node.attrs | inner)
    if node.op not in targets:
        if node.op is ops.while_:
            inputs = [inputs[0], ir.both(active, inputs[1]), *inputs[2:]]
        return reemit(node, inputs, under(ir.TRUE))
    if node.op is ops.while_:
        return _unroll(node, inputs, under)
    predicate, *operands = inputs
    then = ir.inline(node.attrs["then"], operands, under(predicate))
    otherwise = ir.inline(node.attrs["otherwise"], operands, under(~predicate))
    return [ops.where(predicate, a, b) for a, b in zip(then, otherwise)]


def _needs_guard(graph: Graph) -> bool:
    return any(node.op in (ops.while_, ops.host) for node in graph.walk())


def _unroll(
    node: Node, inputs: Sequence[Value], under: Callable[[Value], Visit]
) -> Sequence[Value]:
    limit, go, *operands = inputs
    body = node.attrs["body"]
    least, greatest = integers.bounds(limit)
    if greatest > MAX_UNROLLED_TRIPS:
        bound = "no bound" if greatest == ops.NO_LIMIT else f"a bound of {greatest:,} trips"
        raise Error(
            f"This loop cannot be unrolled, because it has {bound}.",
            hint="Give it one: `max_iterations=` in `while_loop`, or `for _ in range(n)` with a "
            f"`break` in place of `while`. At most {MAX_UNROLLED_TRIPS:,} trips are unrolled.",
            where=node.source,
        )
    carries, captures = split_operands(operands, body)
    idle = _left_alone_once_stopped(node) if least == greatest else set()
    for trip in range(greatest):
        running = go if trip < least else ir.both(go, limit > trip)
        go, *results = ir.inline(body, [ir.index(trip), *carries, *captures], under(running))
        carries = [
            new if carry in idle else ir.select(running, new, old)
            for carry, (new, old) in enumerate(zip(results, carries))
        ]
        go = ir.both(running, go)
    return carries


def _is_any(x: Value, mask: Value) -> bool:
    return x.op is ops.reduce and x.attrs["combine"] is ops.bitwise_or and x.inputs[0] is mask


def _left_alone_once_stopped(loop: Node) -> set[int]:
    """The carries that trips after the last would not change.

    Such a loop runs while any element of a carried mask holds, and only ever clears that mask.
    """
    body = loop.attrs["body"]
    steps = list(zip(body.inputs[1:], body.outputs[1:]))
    for carry, (mask, next_mask) in enumerate(steps):
        decides = _is_any(loop.inputs[1], loop.inputs[2 + carry])
        decides = decides and _is_any(body.outputs[0], next_mask)
        if decides and next_mask.op is ops.bitwise_and and mask in next_mask.inputs:
            return {carry, *(i for i, step in enumerate(steps) if _changes_under(mask, *step))}
    return set()


def _changes_under(mask: Value, old: Value, new: Value) -> bool:
    if new.op is not ops.where or new.inputs[2] is not old:
        return False
    chosen = new.inputs[0]
    return mask is (chosen.inputs[0] if chosen.op is ops.broadcast else chosen)
