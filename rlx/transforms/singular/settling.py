"""Rebuilding a graph so that the plain chain rule is right at its singular points.

This is the walk, through branches and loops. It hands pointwise steps to `Formulas`, and carries
the shadows of whatever those leave with an infinite slope.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Scope, Value, integers, ops
from rlx.ir.compose import close_if, close_while
from rlx.passes import optimize
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import split_operands
from rlx.transforms.common import held, types_of
from rlx.transforms.dependence import is_inexact
from rlx.transforms.singular import repeated, shadows
from rlx.transforms.singular.decisions import Decision
from rlx.transforms.singular.expansion import COMPARISONS, is_step, is_view
from rlx.transforms.singular.formulas import Formulas, node_of
from rlx.transforms.singular.guarded import with_guards_settled
from rlx.transforms.singular.points import Points
from rlx.transforms.singular.shadows import Shadow
from rlx.transforms.singular.skipped import with_skips_settled
from rlx.transforms.singular.walks import rebuilt_checkpoint

Values = Sequence[Value]
#: The shadows of some values, by position.
Shadows = dict[int, Shadow]


def settled(graph: Graph, varied: Sequence[bool], order: int) -> Graph:
    """`graph`, ready to be differentiated `order` times in its `varied` inputs."""
    with np.errstate(all="ignore"):
        points = Points(graph, varied, order)
        if unskipped := with_skips_settled(graph, varied, points):
            graph, points = unskipped, Points(unskipped, varied, order)
        if guarded := with_guards_settled(graph, varied, points, are_free=True):
            graph, points = guarded, Points(guarded, varied, order)
        return _with_formulas_settled(graph, points)


def ready_to_batch(graph: Graph, order: int) -> Graph:
    """`graph`, with its guards settled while they are still plain branches."""
    if not any(node.op is ops.if_ for node in graph.walk()):
        return graph
    with np.errstate(all="ignore"):
        simple, varied = optimize(graph), [*map(is_inexact, graph.inputs)]
        points = Points(simple, varied, order)
        guarded = with_guards_settled(simple, varied, points, are_free=False)
        return _with_formulas_settled(guarded, Points(guarded, varied, order)) if guarded else graph


def _with_formulas_settled(graph: Graph, points: Points) -> Graph:
    is_singular = points.sites or points.fixed or points.open_powers
    if not (is_singular or any(map(repeated.has_vectors, graph.walk()))):
        return graph
    walk = _Walk(points)
    rebuilt = ir.build(lambda *inputs: walk.run(graph, inputs)[0], graph.inputs, graph.name)
    return eliminate_dead_code(rebuilt)


def with_own_cases(function: Callable[..., Value], operands: Values) -> Value:
    """`function(*operands)`, each of whose cases has the right derivatives wherever it applies."""

    def visit(node: Node, inputs: Values) -> Values:
        decides = node.op in COMPARISONS or Decision.of(node)
        return ir.copy_node(node, [*map(held, inputs)] if decides else inputs)

    graph = ir.build(lambda *inputs: [function(*inputs)], types_of(operands))
    return ir.inline(graph, operands, visit)[0]


class _Walk:
    def __init__(self, points: Points) -> None:
        self.points, self.formulas = points, Formulas(points)
        self.shadows: dict[Value, Shadow] = {}

    def run(self, graph: Graph, operands: Values) -> tuple[list[Value], Shadows]:
        """The outputs of `graph`, and those of their shadows that are not bent yet."""
        self.formulas.new.update(zip(graph.inputs, operands))
        return self._leave_all(ir.inline(graph, operands, self._visit))

    def _leave(self, x: Value) -> tuple[Value, Shadow | None]:
        out, found = self.formulas.leave(x)
        return out, shadows.merged([self.shadows.get(x), *found])

    def _leave_all(self, values: Values) -> tuple[list[Value], Shadows]:
        pairs = [self._leave(x) for x in values]
        unbent = {i: shadow for i, (_, shadow) in enumerate(pairs) if shadow and not shadow.is_bent}
        return [shadows.attached(*pair) for pair in pairs], unbent

    def _unpack(self, results: Values, carried: Shadows) -> Values:
        """The `results` but for the last ones, which are the `carried` shadows of the others."""
        count = len(results) - len(carried)
        for (position, shadow), zeros in zip(carried.items(), results[count:]):
            self.shadows[results[position]] = shadow._replace(zeros=zeros)
        return results[:count]

    def _visit(self, node: Node, inputs: Values) -> Values:
        if node.op is ops.if_:
            results = self._branch(node, inputs[0], inputs[1:])
        elif node.op is ops.while_:
            results = self._loop(node, inputs)
        elif node.attrs.get("tag") == "checkpoint":
            results = self._checkpoint(node, inputs)
        else:
            results = self._primitive(node, inputs)
        self.formulas.new.update(zip(node.outputs, results))
        return results

    def _checkpoint(self, node: Node, inputs: Values) -> Values:
        carried: Shadows = {}

        def run(body: Graph) -> Values:
            outputs, found = self.run(body, inputs)
            carried.update(found)
            return shadows.pack(outputs, found, found)

        return self._unpack(rebuilt_checkpoint(node, run), carried)

    def _loop(self, node: Node, inputs: Values) -> Values:
        (limit, go, *operands), body = inputs, node.attrs["body"]
        carries, captures = split_operands(operands, body)
        carries, first = self._leave_all(carries)
        carried = dict(first)
        # The body is built again whenever it turns out to give one more carry a shadow.
        while True:
            start = shadows.pack(carries, first, carried)
            with Scope() as scope:
                trip = integers.assume_trip(scope.input(limit.type), limit)
                state = self._unpack([scope.input(x.type) for x in start], carried)
                (again, *outputs), found = self.run(body, [trip, *state, *captures])
                found = {position - 1: shadow for position, shadow in found.items()}
                outputs = [again, *shadows.pack(outputs, found, carried)]
            if found.keys() <= carried.keys():
                return self._unpack(close_while(limit, go, start, scope, outputs), carried)
            carried |= found

    def _branch(self, node: Node, predicate: Value, operands: Values) -> Values:
        graphs = node.attrs["then"], node.attrs["otherwise"]
        is_formula = all(is_step(x) or is_view(x) for graph in graphs for x in graph.nodes)
        if is_formula and self.formulas.is_unsettled(predicate):
            both = (ir.inline(graph, operands, self._visit) for graph in graphs)
            return [self._choose(predicate, a, b) for a, b in zip(*both)]

        scopes, arms, outputs = [Scope(), Scope()], [], []
        for scope, graph in zip(scopes, graphs):
            with scope:
                arms.append(self.run(graph, operands))
        carried = arms[0][1] | arms[1][1]
        for scope, (results, found) in zip(scopes, arms):
            with scope:
                outputs.append(shadows.pack(results, found, carried))
        return self._unpack(close_if(predicate, scopes, outputs), carried)

    def _choose(self, predicate: Value, a: Value, b: Value) -> Value:
        mask = ir.broadcast_to(predicate, a.shape)
        if mask is not predicate:
            self.formulas.follow(mask)
        choice = node_of(ops.where(mask, a, b))
        return self._primitive(choice, choice.inputs)[0]

    def _primitive(self, node: Node, inputs: Values) -> Values:
        in_formula = (is_step(node) or is_view(node)) and self.formulas.reaches(node, inputs)
        pairs = [(x, self.shadows.get(x)) if in_formula else self._leave(x) for x in inputs]
        inputs, given = [x for x, _ in pairs], [shadow for _, shadow in pairs]
        if any(given) and not shadows.passes(node, given):
            inputs, given = [shadows.attached(*pair) for pair in pairs], []
        results, order = ir.copy_node(node, inputs), self.points.order
        varied = [x in self.points.varied for x in node.inputs]
        if repeated.has_vectors(node) and varied[0]:
            self.shadows.update(repeated.shadows_of_vectors(node_of(results[0]), order))
        if len(results) != 1:
            return results
        shadow = shadows.follow(node_of(results[0]), given, varied) if any(given) else None
        if node in self.points.open_powers:
            base, exponent = map(held, inputs)
            steep = ops.where(ops.equal(base, 0) & (exponent > 0) & (exponent < 1), inputs[0], 0)
            shadow = shadows.merged([shadow, Shadow(shadows.shadow_of(steep, order))])
        out = self.formulas.step(node, results[0], continues=in_formula)
        if shadow:
            self.shadows[out] = shadow
        return [out]
