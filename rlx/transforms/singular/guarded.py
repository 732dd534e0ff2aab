"""Guards around work on whole arrays, such as `if norm(w) == 0: return np.eye(3)`.

What a guard chooses is followed to the first value whose series beside the point is regular. If
that series meets the value at run time, the function is continuous there, and the value gets the
series' derivatives. If not, it jumps, has no derivative, and keeps that of the path taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Sequence
from fractions import Fraction
from functools import cache, partial

import ml_dtypes
import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Scope, Value, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import kind
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms import dependence
from rlx.transforms.calls import checkpoint
from rlx.transforms.common import any_of, held, pick, unpack
from rlx.transforms.dependence import is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.singular.arrays import ArraySeries
from rlx.transforms.singular.expansion import COMPARISONS, viewed
from rlx.transforms.singular.points import Points, Site
from rlx.transforms.singular.series import UNKNOWN, ZERO, Series, Term, term_of
from rlx.transforms.singular.ties import Spellings, Tie, unviewed
from rlx.transforms.singular.walks import Tally, copied, reaching
from rlx.transforms.singular.zero_tests import zero_test

#: How many ops a guard's choice is followed through.
_STEPS = 40
#: Only these single out a point other than zero. A threshold is not meant to be met exactly.
_EQUALITIES = (ops.equal, ops.not_equal)


def with_guards_settled(
    graph: Graph, varied: Sequence[bool], points: Points, *, are_free: bool
) -> Graph | None:
    """None if `graph` needs no change. With `are_free`, each varied input can move by itself."""
    if (tested := _with_lengths_tested(graph, points.varied)) is not graph:
        graph, points = tested, Points(tested, varied, points.order)
    sites = {
        node: [
            x for x in found if x.point.overrides and (node.op in _EQUALITIES or x.point.at == ZERO)
        ]
        for node, found in points.sites.items()
        if node.op in COMPARISONS and kind(node.inputs[0].dtype) == "f"
    }
    if not any(sites.values()):
        return None
    needed = reaching(graph, [True] * len(graph.outputs))
    walk = _Walk(points, sites, needed, pick(graph.inputs, varied) if are_free else ())
    rebuilt = ir.build(partial(walk.run, graph), graph.inputs, graph.name)
    if not walk.settled:
        return None
    # `Points` takes each subgraph to have one place, so those that were repeated become copies.
    pure = without_effects(eliminate_dead_code(rebuilt))
    settled = ir.build(lambda *inputs: ir.inline(pure, inputs, copied), graph.inputs)
    compared = {node for tie, node in walk.comparisons.items() if tie.originals}
    moves = dependence.of_graph(graph, smooth=True).results_of(varied)

    def either(*inputs: Value) -> list[Value]:
        """A call without a tie costs what it would have. A checkpoint leaves it no residuals."""
        *outputs, has_tie = noting_ties(graph, inputs, compared)
        chosen = ir.cond(
            has_tie, lambda: pick(checkpoint(settled, inputs), moves), lambda: pick(outputs, moves)
        )
        return [new or old for new, old in zip(unpack(chosen, moves), outputs)]

    return eliminate_dead_code(ir.build(either, graph.inputs, graph.name))


def noting_ties(graph: Graph, operands: Sequence[Value], compared: set[Node]) -> list[Value]:
    """The outputs of `graph`, and then whether any of some comparisons has tied."""

    def note(node: Node, inputs: Sequence[Value]) -> list[Value]:
        inputs = [*map(held, inputs)]
        ties = ops.not_equal if inputs[0] is inputs[1] else ops.equal  # The first finds 0 / 0.
        return [*ir.copy_node(node, inputs), any_of(ties(*inputs))]

    *outputs, ties = Tally(compared, note).run(graph, operands)
    return [*outputs, ties > 0]


def are_close(a: Value, b: Value) -> Value:
    """Where two ways of computing a value meet, but for rounding."""
    a, b = held(a), held(b)
    slack = math.sqrt(ml_dtypes.finfo(a.dtype).eps) * (ops.absolute(a) + ops.absolute(b))
    return held(ops.absolute(a - b) - slack) <= 0


def _with_lengths_tested(graph: Graph, varied: Container[Value]) -> Graph:
    products = (node.inputs for node in graph.walk() if node.op is ops.multiply)
    squared = {a.type for a, b in products if a is b}

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        results = copied(node, inputs, visit)
        return [test.with_length(x) if (test := zero_test(x, squared)) else x for x in results]

    tests = (zero_test(x, squared) for node in graph.walk() for x in node.outputs)
    if not any(test and test.w in varied for test in tests):
        return graph
    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)


class _Walk:
    def __init__(
        self,
        points: Points,
        sites: dict[Node, list[Site]],
        needed: set[Value],
        free: Collection[Value],
    ) -> None:
        self._needed = needed
        self._points, self._sites, self._free = points, sites, free
        self._new: dict[Value, Value] = {}
        #: For each value that guards have chosen, through how many ops each has been followed.
        self._chosen: dict[Value, dict[Tie, int]] = {}
        self._spellings, self.settled = Spellings(), set[Value]()
        self.comparisons: dict[Tie, Node] = {}
        self._trial = cache(self._new_trial)

    def run(self, graph: Graph, *inputs: Value) -> list[Value]:
        self._new.update(zip(graph.inputs, inputs))
        self._free = {self._new[x] for x in self._free}
        return ir.inline(graph, inputs, self._visit)

    def _visit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        self._new.update(zip(node.inputs, inputs))
        results = copied(node, inputs, self._visit)
        guards = {guard: n + 1 for x in inputs for guard, n in self._chosen.get(x, {}).items()}
        for site in self._sites.get(node, ()):
            if site.point.atom in self._new:
                guards[tie := self._tie(site, inputs)] = 0
                self.comparisons[tie] = node
        guards = {guard: n for guard, n in guards.items() if n < _STEPS}
        results = [
            self._follow(x, guards) if guards and (old in self._needed or not is_inexact(x)) else x
            for x, old in zip(results, node.outputs)
        ]
        self._new.update(zip(node.outputs, results))
        for x in results:
            self._spellings[x]  # In order, so that none takes a deep recursion.
        return results

    def _tie(self, site: Site, compared: Sequence[Value]) -> Tie:
        def now(x: Value) -> Value:
            return self._new.get(x, x)

        views = [x._replace(indices=(*map(now, x.indices),)) for x in site.views]
        while views and views[-1].op in (ops.broadcast, ops.reshape):
            views.pop()
        old, order = site.point, Fraction(self._points.order)
        atom = viewed(now(old.atom), (*views,))
        at = old.at.value and viewed(now(old.at.value), (*views,))
        point = old._replace(atom=atom, at=Term(old.at.number, at), bases=(*map(now, old.bases),))
        tie = Tie(point, order if old.is_length else self._points.needed(old), self._spellings)
        if any(map(tie.is_behind, compared)):
            return tie
        # The program picks its element of something that it has computed from the atom.
        a, b = sorted(compared, key=lambda x: ir.uniform(x) is not None)
        return Tie(point._replace(atom=a, at=term_of(b), side=1, bases=()), order, self._spellings)

    def _new_trial(self, guard: Tie, _: Scope) -> tuple[Scope, ArraySeries, ArraySeries]:
        """The series beside the point and at it, in a scope that is thrown away."""
        with Scope() as scope:
            return scope, guard.series(), guard.series(beside=False)

    def _follow(self, x: Value, guards: dict[Tie, int]) -> Value:
        out, remaining = x, {}
        for guard, steps in guards.items():
            scope, beside, actual = self._trial(guard, current_scope())
            with scope:
                series, moves = beside.of(x), beside.moves(x)
                is_regular = is_inexact(x) and beside.is_regular(series)
                is_met = is_regular and not _surely_differ(series, actual.of(x))
            if not (moves and beside.lines_up(x)):
                continue
            is_lost = x.op is ops.if_ and beside.is_obscured and not is_regular
            is_whole = x in beside.through_arrays or guard.may_hide_a_length(x)
            if is_met and is_whole and (guard.is_guarded or x.op is ops.if_):
                out = self._at_ties(guard, x, out, self._along_series)
            elif is_lost and is_inexact(x) and self._can_move(guard):
                out = self._at_ties(guard, x, out, self._unknown)
            elif not is_met and series != UNKNOWN:
                remaining[guard] = steps
        self._chosen[out] = remaining
        for guard in guards if out is not x else ():
            guard.originals[out] = x
            self.settled.add(out)
        return out

    def _can_move(self, guard: Tie) -> bool:
        """A tie that no input can undo, as on the diagonal of all pairs, must not give NaN."""

        def is_free(x: Value) -> bool:
            x = unviewed(x)
            is_masked = x.op is ops.where and ir.uniform(x.inputs[2]) == 0  # As a ragged array is.
            return is_free(x.inputs[1]) if is_masked else x in self._free

        return guard.at.value is None and any(map(is_free, guard.bases))

    def _at_ties(self, guard: Tie, x: Value, out: Value, settle: Callable[..., Value]) -> Value:
        """`out`, which equals `x`, or what `settle` makes of it on a call that has a tie."""
        tie = ops.equal(held(guard.distance()), 0)
        return ir.cond(any_of(tie), lambda: [settle(guard, x, out, tie)], lambda: [out])[0]

    def _along_series(self, guard: Tie, x: Value, out: Value, tie: Value) -> Value:
        beside = guard.series()
        smooth = beside.polynomial(beside.of(x), x)
        # In all that leaves the atom at the point, the path taken has the right derivatives.
        moved = smooth - guard.pinned(smooth, self.settled) + guard.pinned(x, self.settled)
        a, b = held(smooth), held(x)
        meets = beside.aligned(tie, x) & are_close(a, b)
        found = ops.where(meets, b - (held(moved) - moved), out)
        if not (beside.is_obscured and self._can_move(guard)):
            return found
        return ops.where(ops.equal(a, a), found, self._unknown(guard, x, out, tie))

    def _unknown(self, guard: Tie, x: Value, out: Value, tie: Value) -> Value:
        """`out`, with NaN for its derivative in whatever moves the atom."""
        zeros = ir.zeros(ir.Type(x.dtype))
        for y in guard.bases:
            at_point = ops.equal(held(y), guard.at.number)
            change = ir.astype(ops.where(at_point, held(y) - y, 0), x.dtype)
            zeros += ops.reduce(change, combine=ops.add, axes=tuple(range(y.ndim)))
        return ops.where(guard.series().aligned(tie, x), out - ops.scale(zeros, np.nan), out)


def _surely_differ(a: Series, b: Series) -> bool:
    """Whether the values at the point are two numbers, and not the same."""
    are_numbers = b.is_constant and not (a.constant.value or b.constant.value)
    return are_numbers and not math.isclose(a.constant.number, b.constant.number, rel_tol=1e-3)
