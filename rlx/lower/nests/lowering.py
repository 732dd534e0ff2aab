"""From a graph to a plan: one pass over the nodes, storing only what must be or pays to be."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Op, Type, Value, integers, ops
from rlx.ir.types import INT64
from rlx.lower.nests import control, costs, expansions, reductions, scalars, views, writes
from rlx.lower.nests.block import Block, read
from rlx.lower.nests.plan import Opaque, Plan
from rlx.lower.nests.results import deliver
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Buffer, Term

#: How many of the lines behind one expression are kept for reports.
MAX_LINES = 8
#: An operand of a product that loads more arrays than this is stored first.
MAX_OPERAND_LOADS = 3

_VIEWS = (ops.reshape, ops.permute, ops.broadcast, ops.window)
_RULES: dict[Op, Callable[..., Term]] = {
    ops.iota: views.iota,
    ops.broadcast: views.broadcast,
    ops.reshape: views.reshape,
    ops.permute: views.permute,
    ops.concatenate: views.concatenate,
    ops.window: views.window,
    ops.gather: views.gather,
    ops.where: writes.where,
    ops.update: writes.update,
    ops.scatter: writes.scatter,
    ops.reduce: reductions.reduce,
    ops.scan: reductions.scan,
    ops.matmul: reductions.matmul,
}


def lower(graph: Graph, replaced: Mapping[int, int], target: Target) -> Plan:
    """The plan of `graph`. `replaced` maps an output to the input whose memory it takes.

    The target's own rewrites must have left no complex arithmetic, and no call that it lacks.
    """
    inputs = [Buffer(x.type, "input", place) for place, x in enumerate(graph.inputs)]
    homes = [
        inputs[replaced[place]] if place in replaced else Buffer(x.type, "output", place)
        for place, x in enumerate(graph.outputs)
    ]
    arguments = [*map(_argument, graph.inputs, inputs)]
    block = _lowered(Block(graph, arguments, (inputs[i] for i in replaced.values()), {}, target))
    steps = deliver(block, homes)
    constants = tuple(x.array for x in block.constants)
    return Plan(steps, graph.input_types, tuple(homes), constants, arguments=arguments)


def _argument(x: Value, buffer: Buffer) -> Term:
    """The contents of an input. A length is an index, so that sums of lengths cancel."""
    term = read(buffer, x.shape)
    low, high = integers.bounds(x) if x.type == Type(INT64) else (0, math.inf)
    if max(-low, high) > scalars.SMALL_INTEGER:
        return term
    return scalars.position(scalars.clamp(term, low, int(high)))


def lower_inside(
    outer: Block, graph: Graph, arguments: Sequence[Term], given: Iterable[Buffer]
) -> Block:
    """Lower a subgraph, which may overwrite the buffers that it is `given`."""
    return _lowered(Block(graph, arguments, given, outer.constants, outer.target))


def lower_control(block: Block, node: Node) -> Sequence[Term]:
    lower = control.branch if node.op is ops.if_ else control.loop
    return lower(block, node, functools.partial(lower_inside, block))


def _lowered(block: Block) -> Block:
    products = _product_operands(block.graph, block.target)
    for now, node in enumerate(block.nodes):
        block.now, block.node, before = now, node, len(block.steps)
        for x, term in zip(node.outputs, _lower_node(block, node), strict=True):
            block.terms[x] = term
            if len(block.steps) == before or not isinstance(term, Load):
                block.lines[x] = block.sources()[-MAX_LINES:]
        for x in node.outputs:
            if x.type.size:
                _store_if_needed(block, x, products)
        for x in node.inputs:
            if block.last_use[x] == block.now:
                block.terms.pop(x, None)
    block.node = None
    return block


def _lower_node(block: Block, node: Node) -> Sequence[Term]:
    if node.op in (ops.if_, ops.while_):
        return block.target.rules.get(node.op, lower_control)(block, node)
    if node.outputs and not any(x.type.size for x in node.outputs) and not node.has_effects:
        return [block.term(x) for x in node.outputs]
    if node.op in block.target.rules:
        return block.target.rules[node.op](block, node)
    if node.op in _RULES:
        return [_RULES[node.op](block, *node.inputs, **node.attrs)]
    if node.op.pointwise:
        return [views.pointwise(block, node)]
    inputs = tuple(map(block.buffer, node.inputs))
    outputs = tuple(block.allocate(x.type) for x in node.outputs)
    with ir.at(node.source):
        alone = ir.build(lambda *xs: ir.copy_node(node, xs), [x.type for x in node.inputs])
    block.steps.append(Opaque(alone, inputs, outputs))
    return [read(buffer, buffer.type.shape) for buffer in outputs]


def _store_if_needed(block: Block, x: Value, products: Mapping[Value, bool]) -> None:
    term = block.term(x)
    if x.op in (ops.less, ops.less_equal) and not x.shape and block.target.has_counted_loops:
        return  # A best value so far is recognised by the comparison beside it.
    is_result = x.type.size > 1 and block.last_use.get(x) == math.inf
    is_view = isinstance(term, Load) and not term.offset.buffers and not costs.loads(term.mask)
    is_streamed = (
        x in products
        and not is_view
        and (products[x] or block.is_free_to_store(x) or _is_crowded(term))
    )
    if is_result or is_streamed:
        block.buffer(x)
    elif block.is_reduced_expansion(x):
        if expansions.is_worth_storing(block.target, term, block.reductions[x]):
            block.store(x)
    elif costs.size(term) > costs.MAX_TERMS or (
        block.users[x] > 1
        and not is_view
        and not _feeds_stencil(block, x)
        and costs.is_worth_sharing(block.target, term, x.type.size)
    ):
        block.store(x)


def _is_crowded(operand: Term) -> bool:
    """Whether a product would have to fetch too many tiles for each of this operand's."""
    return sum(len(x.free) > 1 for x in costs.loads(operand)) > MAX_OPERAND_LOADS


def _feeds_stencil(block: Block, x: Value) -> bool:
    """Whether `x` is slight, and read at shifted places, which finds its sources in the cache."""
    term, target = block.term(x), block.target
    if block.shifts[x] < max(block.users[x] - 1, 2) or len(costs.loads(term)) > 2:
        return False
    return costs.work(target, term) <= costs.SLIGHT_WORK


def _product_operands(graph: Graph, target: Target) -> dict[Value, bool]:
    """The arrays that products read, however rearranged, and whether one must stream each."""
    found: dict[Value, bool] = {}
    for node in graph.nodes:
        if node.op is ops.matmul:
            a, b = node.inputs
            for x, other_side in ((a, b.shape[-1]), (b, a.shape[-2])):
                is_large = target.is_streamed(x, other_side)
                found[_viewed(x)] = found.get(_viewed(x), False) or is_large
        elif node.op in target.rules:
            found.update(dict.fromkeys(map(_viewed, target.streamed(node)), True))
    return found


def _viewed(x: Value) -> Value:
    while x.op in _VIEWS and x.inputs[0].type.size <= x.type.size:
        x = x.inputs[0]
    return x
