"""Making a derivative NaN where a tangled step ties, which costs next to nothing where none does.

A kink puts the NaN in its own tangent. A decision has none, so it adds to an *alarm*: a zero that
is carried to the outputs, and whose tangent is NaN times those of what it compares.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.ir.types import FLOAT32
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms.common import any_of, sum_over
from rlx.transforms.singular.expansion import is_view
from rlx.transforms.singular.kinks import Kink, Values, nan_at
from rlx.transforms.singular.rules import ruled_kink, with_rule
from rlx.transforms.singular.tangles import Tangles
from rlx.transforms.singular.walks import Tally

_ZERO = ir.constant(0, FLOAT32)


def alarmed(graph: Graph, tangles: Tangles, moves: Sequence[bool]) -> Graph:
    """`graph`, in which the outputs that move have no finite derivative at a tangled tie."""

    def note(node: Node, inputs: Values) -> Values:
        def rule(kink: Kink) -> Values:
            return kink.out, ir.index(0), kink.alarmed(tangles.beyond_chance(node, kink.ties()))

        if not (decision := tangles.decisions.get(node)):
            return ruled_kink(node, inputs, rule)
        ties = decision.near(tangles.beyond_chance(node, decision.ties(inputs)))
        compared = [x for i in decision.compared if tangles.is_varied(x := node.inputs[i])]
        if sources := _sources(compared, tangles):
            compared, ties = sources, any_of(ties)
        return *ir.copy_node(node, inputs), _alarm(ties, [tally.new[x] for x in compared])

    def outputs(*inputs: Value) -> Values:
        *results, alarm = tally.run(graph, inputs)
        if tangles.tangled.keys().isdisjoint(tangles.decisions):
            return results
        return [_sounding(x, alarm) if flag else x for x, flag in zip(results, moves)]

    tally = Tally(tangles.tangled.keys(), note, FLOAT32)
    return eliminate_dead_code(ir.build(outputs, graph.inputs, graph.name))


def _sources(compared: Values, tangles: Tangles) -> list[Value]:
    """What stands in for values whose derivatives would be costly, and that nothing else needs."""
    found, sources, is_costly = dict.fromkeys(compared), [], False
    pending = [*found]
    for x in pending:
        # The part that a trip picks is far smaller than the array.
        if not x.node or x in tangles.needed or x.op in (ops.window, ops.gather):
            sources.append(x)
        else:
            is_costly |= not (x.node.op.pointwise or is_view(x.node))
            pending += (y for y in x.inputs if tangles.is_varied(y) and y not in found)
            found |= dict.fromkeys(x.inputs)
    return sources if is_costly else []


def _alarm(ties: Value, compared: Values) -> Value:
    def rule(values: Values, tangents: Values) -> Values:
        slopes = (nan_at(ir.broadcast_to(values[0], x.shape), x, 0) for x in tangents)
        terms = (sum_over(ir.astype(x, FLOAT32), range(x.ndim)) for x in slopes)
        return [_ZERO, sum(terms, _ZERO)]

    return with_rule([ties, *compared], lambda *_: [_ZERO], rule)[0]


def _sounding(x: Value, alarm: Value) -> Value:
    """The NaN is applied here too, lest the parts of a cotangent cancel before they meet it."""

    def rule(values: Values, tangents: Values) -> Values:
        spread = ir.broadcast_to(ir.astype(tangents[1], x.dtype), x.shape)
        return [values[0], tangents[0] + ops.scale(spread, ir.full(x.type, math.nan))]

    return with_rule([x, alarm], lambda x, _: [x], rule)[0]
