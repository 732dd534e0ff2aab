"""Undoing tangled ties by moving all the inputs, a vanishing distance in one arbitrary direction.

Each tie goes the way that its tangent does, so that together they pick one smooth piece of the
function. The derivative is the mean of those of that piece and of the opposite one. If the function
has a derivative, both have it too; and a lone kink gets the mean of its sides, as always. If a
piece has another value, the function jumps there, and then its decisions keep the path taken.
"""

from __future__ import annotations

import enum
import functools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from rlx import ir, passes
from rlx.ir import Graph, Input, Node, Value, ops
from rlx.ir.types import FLOAT32, INT64
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms import dependence
from rlx.transforms.calls import checkpoint
from rlx.transforms.common import any_of, held, pack, pick, unpack
from rlx.transforms.dependence import is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.forward import push
from rlx.transforms.singular.alarms import alarmed
from rlx.transforms.singular.decisions import Decision
from rlx.transforms.singular.detours import spare_trips, with_detours_safe
from rlx.transforms.singular.guarded import are_close
from rlx.transforms.singular.kinks import Kink, Values, count_of, values_of
from rlx.transforms.singular.rules import ruled_kink, with_rule, with_slope_of
from rlx.transforms.singular.tangles import Tangles
from rlx.transforms.singular.walks import Tally, copied

#: An odd number whose multiples are spread evenly over 32 bits.
_SCRAMBLE = 0x9E3779B1


class Care(enum.IntEnum):
    """What a graph does about tangled ties. Each level takes several times as long to compile."""

    WATCH = 0
    #: Most ties are alone, or are of values that move together, and need nothing more.
    COUNT = 1
    UNDO = 2


class Hope(Protocol):
    """A caller's guess at the care that is needed. It compiles again if that was too little."""

    #: Whether it was, unless the derivative shows that by being NaN.
    has_failed: Value | None

    def care(self) -> Care: ...


def untangled(
    graph: Graph, varied: Sequence[bool], wanted: Sequence[bool], order: int, hope: Hope | None
) -> Graph:
    """`graph`, with the right derivatives at tangled ties, or with less if there is a `hope`.

    To watch, a first derivative is NaN at a tie. A later one may hide that. So otherwise the graph
    has one more output, which says whether the hope has failed.
    """
    tangles = Tangles(graph, varied, wanted)
    if not tangles.tangled:
        return graph
    moves = [*map(all, zip(wanted, dependence.of_graph(graph, smooth=True).results_of(varied)))]
    if not any(moves):
        return graph
    care = hope.care() if hope else Care.UNDO
    if care is Care.WATCH and order == 1:
        return alarmed(graph, tangles, moves)
    runs = _Runs(graph, varied, moves, tangles)
    build = (runs.watched, runs.counted, runs.untangled)[care]
    return eliminate_dead_code(ir.build(build, graph.inputs, graph.name))


def with_choices_held(graph: Graph) -> Graph:
    """`graph`, in which the next derivative finds no comparison or sort to treat again."""
    if not (nodes := set(filter(Decision.of, graph.walk()))):
        return graph

    def visit(node: Node, inputs: Values) -> Values:
        return copied(node, [*map(held, inputs)] if node in nodes else inputs, visit)

    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)


class _Runs:
    """The runs that find ties and undo them. Each is made only if the one before calls for it."""

    def __init__(
        self, graph: Graph, varied: Sequence[bool], moves: Sequence[bool], tangles: Tangles
    ) -> None:
        self._graph, self._varied, self._moves, self._tangles = graph, varied, moves, tangles
        customs = filter(_is_custom, graph.walk())
        self._ruled = {*tangles.kinks, *tangles.decisions, *customs}

    def watched(self, *inputs: Value) -> Values:
        """The outputs, and whether a tangled step ties."""
        tally = Tally(self._tangles.tangled.keys(), self._noting_ties)
        *outputs, ties = tally.run(self._graph, inputs)
        return [*outputs, ties > 0]

    def counted(self, *inputs: Value) -> Values:
        """The outputs, and whether the direction undoes several ties."""
        *outputs, has_tie = self.watched(*inputs)
        fixed = [*map(held, inputs)]
        return [*outputs, *ir.cond(has_tie, lambda: [self._undone(fixed) > 1], lambda: [ir.FALSE])]

    def untangled(self, *inputs: Value) -> Values:
        *outputs, has_several = self.counted(*inputs)
        plain, fixed = pick(outputs, self._moves), [*map(held, inputs)]

        def mended() -> Values:
            trips = spare_trips(self._graph, fixed)
            decides = self._meet(fixed, trips, plain) if self._tangles.decisions else ir.FALSE
            types: list[ir.Type | Input] = [decides.type, trips.type, *self._graph.inputs]
            sides = eliminate_dead_code(ir.build(self._both_ways, types))
            return checkpoint(sides, [decides, trips, *inputs])

        chosen = unpack(ir.cond(has_several, mended, lambda: plain), self._moves)
        return [with_slope_of(old, new) if new else old for new, old in zip(chosen, outputs)]

    def _noting_ties(self, node: Node, inputs: Values) -> Values:
        (out,) = ir.copy_node(node, inputs)
        if decision := self._tangles.decisions.get(node):
            ties = decision.ties(inputs)
        else:
            ties = Kink.of(node, values_of(out), values_of(out)).ties()
        return out, any_of(self._tangles.beyond_chance(node, ties))

    def _undone(self, inputs: Values) -> Value:
        """How many ties the direction undoes on the path taken."""

        def note(node: Node, operands: Values) -> Values:
            if decision := self._tangles.decisions.get(node):
                count = _from_tangents(
                    operands, lambda *xs: count_of(decision.undone(*xs)), ir.index(0)
                )
                return *ir.copy_node(node, operands), count
            return _kink_or_custom(node, operands, _counted)

        graph = ir.build(
            lambda *xs: Tally(self._ruled, note).run(self._graph, xs), self._graph.inputs
        )
        return push(without_effects(graph), inputs, self._directions(inputs, ir.index(1)))[0][-1]

    def _meet(self, inputs: Values, trips: Value, plain: Values) -> Value:
        """Whether the pieces on both sides have the values of the path taken."""

        def side(trip: Value, meets: Value) -> Values:
            *found, has_ended = self._piece(1 - 2 * trip, ir.TRUE, trips, inputs)
            misses = map(_parts, pick(found, self._moves), plain)
            return [meets & ~functools.reduce(operator.or_, misses, ~has_ended)]

        return ir.repeat(2, side, [ir.TRUE])[0]

    def _both_ways(self, decides: Value, trips: Value, *inputs: Value) -> Values:
        ahead, behind = (self._piece(ir.index(sign), decides, trips, inputs) for sign in (1, -1))
        return [a * 0.5 + b * 0.5 for a, b, moves in zip(ahead, behind, self._moves) if moves]

    def _piece(self, sign: Value, decides: Value, trips: Value, inputs: Values) -> Values:
        """The outputs on one side. Its decisions go that way too, if it `decides`."""
        tangents = [None, None, *self._directions(inputs, sign)]
        return push(self._moved, [decides, trips, *inputs], tangents)[0]

    @functools.cached_property
    def _moved(self) -> Graph:
        def run(decides: Value, trips: Value, *inputs: Value) -> Values:
            def note(node: Node, operands: Values) -> Values:
                if not (decision := self._tangles.decisions.get(node)):
                    return _kink_or_custom(node, operands, _chosen)
                (taken,) = ir.copy_node(node, operands)
                beside = _from_tangents(operands, decision.beside, taken)
                return ops.where(decides, beside, taken), ir.index(0)

            return Tally(self._ruled, note).run(self._graph, inputs)[:-1]

        types: list[ir.Type | Input] = [ir.TRUE.type, ir.Type(INT64), *self._graph.inputs]
        graph = without_effects(ir.build(run, types))
        return with_detours_safe(graph, graph.inputs[1]) if self._tangles.decisions else graph

    def _directions(self, inputs: Values, sign: Value) -> list[Value | None]:
        return [
            _direction(x, i) * ir.astype(sign, x.dtype) if flag else None
            for i, (x, flag) in enumerate(zip(inputs, self._varied))
        ]


def _counted(kink: Kink) -> Values:
    """What follows either side of a tie must be seen to move."""
    return kink.out, ir.astype(kink.count(), INT64), kink.blended()


def _chosen(kink: Kink) -> Values:
    out, slope = kink.chosen()
    return out, ir.index(0), slope


def _kink_or_custom(node: Node, inputs: Values, rule: Callable[[Kink], Values]) -> Values:
    if _is_custom(node):
        return [*_with_slope_of_body(node, inputs), ir.index(0)]
    return ruled_kink(node, inputs, rule)


def _from_tangents(
    operands: Values, function: Callable[[Values, Values], Value], otherwise: Value
) -> Value:
    """`function` of some operands and their tangents, if they have any."""

    def rule(values: Values, tangents: Values) -> Values:
        count = len(operands)
        out = function([*map(held, values[:count])], [*map(held, tangents[:count])])
        return [out, ir.zeros(out.type)] if is_inexact(out) else [out]

    return with_rule([*operands, otherwise], lambda *values: values[-1:], rule)[0]


def _parts(a: Value, b: Value) -> Value:
    """Whether two ways of computing an output differ by more than rounding."""
    a, b = held(a), held(b)
    are_nan = ops.not_equal(a, a) & ops.not_equal(b, b)
    return any_of(~(are_close(a, b) | ops.equal(a, b) | are_nan))


def _is_custom(node: Node) -> bool:
    return node.attrs.get("tag") in ("custom_jvp", "custom_vjp")


def _with_slope_of_body(node: Node, operands: Values) -> Values:
    """A custom function moves as its body does. Its rule is kept for the derivative itself."""

    def rule(values: Values, tangents: Values) -> Values:
        body = passes.inline_calls(without_effects(node.attrs["body"]))
        outputs = ir.copy_node(node, values)
        _, slopes = push(body, values, unpack(tangents, map(is_inexact, values)))
        return [*outputs, *pack(slopes, outputs, map(is_inexact, outputs))]

    return with_rule(operands, lambda *values: ir.copy_node(node, values), rule)


def _direction(x: Value, seed: int) -> Value:
    """Numbers within one of zero that look random. Padding `x` does not change them."""
    bits: Value = ir.full(ir.Type(np.dtype(np.uint32), x.shape), zlib.crc32(b"%d" % seed))
    for place in (*(ir.positions(x.shape, axis) for axis in range(x.ndim)), ir.index(0)):
        bits = (bits + ir.astype(place, bits.dtype)) * _SCRAMBLE
        bits ^= bits >> 15
    return ir.astype(ir.astype(bits, FLOAT32) * 2.0**-31 - 1, x.dtype)
