"""Values far larger than the arrays that they are computed from, such as all pairs of particles.

Such a value is better computed again than stored, and its short axes, like the three coordinates
of a gap, are spelled out. Reductions then nest, and a whole sum over pairs is one loop.
"""

from __future__ import annotations

import math

from rlx.ir import Graph, Node, Value, ops
from rlx.lower.nests import costs
from rlx.lower.nests.index import Variable
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Term, walk

#: An expansion has at least this many times the elements of anything that it loads.
MIN_EXPANSION = 8
#: The most terms that one may have, in place of `costs.MAX_TERMS`.
MAX_TERMS = 1024


def is_expansion(target: Target, term: Term, size: int) -> bool:
    if size < target.kernel_bound_size or not target.max_short_axis:
        return False
    read = (costs.footprint(x) // x.dtype.itemsize for x in costs.loads(term))
    return MIN_EXPANSION * max(read, default=size) <= size


def can_spell_out(target: Target, term: Term, axis: Variable) -> bool:
    """Whether an axis of an expansion is short enough to have a term for each of its places."""
    if not 1 < axis.size <= target.max_short_axis:
        return False
    varying = [x for x in walk([term]) if axis in x.free]
    return axis.size * sum(max(costs.instructions_of(x), 1) for x in varying) <= MAX_TERMS


def count_reductions(graph: Graph, target: Target) -> dict[Value, int]:
    """For each value that only ever ends up in reductions, how many of them would compute it."""
    ends: dict[Value, frozenset[Node] | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        found = None
        if node.op.pointwise or node.op in (ops.reshape, ops.permute, ops.broadcast, ops.reduce):
            found = ends.get(node.outputs[0])
        if node.op is ops.reduce:
            length = math.prod(node.inputs[0].shape[axis] for axis in node.attrs["axes"])
            found = (length <= target.max_short_axis and found) or frozenset([node])
        for x in node.inputs:
            known = ends.get(x, found)
            ends[x] = found and known and found | known
    return {x: len(nodes) for x, nodes in ends.items() if nodes}


def is_worth_storing(target: Target, term: Term, reductions: int) -> bool:
    """Whether writing an expansion, and reading it for each reduction, beats computing it again."""
    moved = (reductions + 1) * term.dtype.itemsize * target.instructions_per_byte
    return costs.size(term) > MAX_TERMS or (reductions - 1) * costs.work(target, term) > moved
