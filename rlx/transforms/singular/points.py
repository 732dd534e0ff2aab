"""Finding where the steps of a graph are singular, and which of them are so at the same point.

Each such step tests a difference against zero. That equation is solved backwards, an op at a time,
and steps that arrive at the same solution form a group.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Op, Value, ops
from rlx.ir.types import kind
from rlx.transforms import dependence
from rlx.transforms.singular.expansion import (
    COMPARISONS,
    View,
    Views,
    is_step,
    is_view,
    sign_source,
)
from rlx.transforms.singular.series import ZERO, Term, term_of
from rlx.transforms.singular.signs import Signs
from rlx.transforms.singular.walks import is_open

KINKS = (ops.absolute, ops.maximum, ops.minimum)
#: How many ops back an equation is solved, or a pole is looked for.
_DEPTH = 8
ROUNDINGS = (ops.floor, ops.ceil, ops.trunc, ops.rint)
_KEEP_INFINITY = (
    *(ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative),
    *(ops.cast, ops.power, ops.sqrt, ops.where),
)
#: The inverses of ops that rise with their operand.
_INVERSES: dict[Op, Callable[[float], float]] = {
    **{ops.exp: np.log, ops.expm1: np.log1p, ops.log: np.exp, ops.log1p: np.expm1},
    **{ops.tanh: np.arctanh, ops.sinh: np.arcsinh, ops.arcsinh: np.sinh, ops.arctan: np.tan},
    **{ops.sin: np.arcsin, ops.tan: np.arctan, ops.arcsin: np.sin},
    **{ops.sqrt: np.square, ops.cbrt: lambda y: y * y * y, ops.cast: float},
}
#: Where each op's slope is infinite, and on which side of that it is defined.
_ENDS: dict[Op, Sequence[tuple[int, int]]] = {
    **dict.fromkeys((ops.sqrt, ops.cbrt), ((0, 1),)),
    **dict.fromkeys((ops.arcsin, ops.arccos), ((1, -1), (-1, 1))),
    ops.arccosh: ((1, 1),),
}


class Point(NamedTuple):
    """Where `atom` equals `at`, approached from above or below as `side` is 1 or -1."""

    atom: Value
    at: Term
    side: int
    #: Whether comparisons that tie are decided as on that side, having no side in common.
    overrides: bool
    #: Whether the program singles the point out, as with `x == 0`, to keep clear of what is there.
    is_guarded: bool
    #: If the atom is a length or its square, the values that are zero with it.
    bases: tuple[Value, ...]
    #: Where the atom comes in the graph.
    position: int
    #: Whether the program only bends or jumps there, so that any side would do.
    has_any_side: bool

    @property
    def is_length(self) -> bool:
        """Whether the distance from the point is the atom's square."""
        return bool(self.bases) and is_length(self.atom)


class Site(NamedTuple):
    """A point, as a step sees it through some views of the atom."""

    point: Point
    views: Views


#: A value, and what it equals.
_Solution = tuple[Value, Term]


class _Kind(enum.Enum):
    KINK = enum.auto()
    #: The root of a sum of squares.
    LENGTH = enum.auto()
    ROOT = enum.auto()
    POLE = enum.auto()
    ORDER = enum.auto()
    EQUALITY = enum.auto()


_ROOTS, _COMPARED = (_Kind.LENGTH, _Kind.ROOT), (_Kind.ORDER, _Kind.EQUALITY)


class _Test(NamedTuple):
    """A step, as seen from one solution of its equation."""

    node: Node
    kind: _Kind
    #: The side on which a comparison keeps its result or a root is defined, or 0 if there is none.
    side: int
    views: Views = ()
    #: The solution that this one was found from.
    parent: _Solution | None = None
    #: The kinks and roots between the solution and the step.
    passed: tuple[Node, ...] = ()
    #: The solutions on the way that hold at exactly the same elements as this one.
    equivalents: tuple[_Solution, ...] = ()
    #: Whether all on the way do.
    is_exact: bool = True


_Solutions = Iterator[tuple[_Solution, _Test]]


def is_length(x: Value) -> bool:
    """Whether `x` is the root of a sum of squares that is not in the graph."""
    return x.op is ops.hypot or (x.op is ops.absolute and kind(x.inputs[0].dtype) == "c")


class Points:
    """The sites of a graph that will be differentiated `order` times, in its `varied` inputs."""

    def __init__(self, graph: Graph, varied: Sequence[bool], order: int) -> None:
        self.order = order
        #: For each singular step, the sites that it must be settled at, the nearest first.
        self.sites: dict[Node, list[Site]] = defaultdict(list)
        #: The powers whose exponent is known only at run time.
        self.open_powers: set[Node] = set()
        #: The comparisons that must keep their side of a tie, as other steps are settled for it.
        self.fixed: set[Node] = set()
        self.varied: set[Value] = {x for x, flag in zip(graph.inputs, varied) if flag}
        self._outer: dict[Value, Value] = {}
        self._positions: dict[Value, int] = {}
        self._groups: dict[_Solution, list[_Test]] = defaultdict(list)
        self._poles: set[Node] = set()
        self._signs = Signs(self._resolve, self.varied.__contains__)
        self._search(graph)
        self._place()

    def _resolve(self, x: Value) -> Value:
        return self._outer.get(x, x)

    def _search(self, graph: Graph) -> None:
        for x in (*graph.inputs, *(x for node in graph.nodes for x in node.outputs)):
            self._positions[x] = len(self._positions)
        for node in graph.nodes:
            given = [x in self.varied for x in node.inputs]
            reached = dependence.of_node(node, smooth=True).results_of(given) if any(given) else ()
            self.varied.update(x for x, flag in zip(node.outputs, reached) if flag)
            if is_open(node):
                self._enter(node, reached)
            elif node.op.pointwise:
                self._find_tests(node)

    def _enter(self, node: Node, reached: Sequence[bool]) -> None:
        for graph in node.subgraphs.values():
            own = len(graph.outputs) if node.op is ops.while_ else 0
            self.varied.update(x for x, flag in zip(graph.inputs[1:own], reached) if flag)
            for x, operand in zip(graph.inputs[own:][::-1], node.inputs[::-1]):
                self._outer[x] = self._resolve(operand)
                self.varied.update([x] if operand in self.varied else [])
            self._search(graph)

    def _find_tests(self, node: Node) -> None:
        op, (a, *others), out = node.op, node.inputs, node.outputs[0]
        if signed := sign_source(node):
            self._add(self._solve(signed, ZERO, _Test(node, _Kind.ORDER, 0)))
        elif self.varied.isdisjoint(node.inputs):
            return
        elif is_length(out):
            if self._signs.least_sign(out) < 1:
                self._add(self._solve(out, ZERO, _Test(node, _Kind.LENGTH, 1)))
        elif not is_step(node) or kind(a.dtype) != "f":
            return
        elif op is ops.not_equal and a is others[0] and a.op is ops.divide:
            # Asking whether a vector over its length is NaN, as `np.nan_to_num` does, is a guard.
            found = self._solve(a.inputs[1], ZERO, _Test(node, _Kind.EQUALITY, 0))
            self._add((key, test) for key, test in found if self._bases(key[0]))
        elif op in KINKS or op in COMPARISONS:
            side = {ops.less: 1, ops.less_equal: -1}.get(op, 0)
            what = _Kind.KINK if op in KINKS else _Kind.ORDER if side else _Kind.EQUALITY
            b = term_of(others[0], self._resolve) if others else ZERO
            self._add(self._solve_pair(term_of(a, self._resolve), b, _Test(node, what, side)))
        elif op is ops.exp:
            self._find_poles(a, ops.log)
        elif op is ops.divide:
            self._find_poles(others[0], ops.divide)
        elif op is ops.power:
            self._find_power(node)
        for at, side in _ENDS.get(op, ()) if is_step(node) else ():
            self._find_root(node, at, side)

    def _find_power(self, node: Node) -> None:
        base, exponent = node.inputs[0], ir.uniform(self._resolve(node.inputs[1]))
        if base not in self.varied or self._signs.least_sign(base) > 0:
            return
        if exponent is None:
            self.open_powers.add(node)
        elif exponent < 0:
            self._find_poles(base, ops.divide)
        elif exponent % 1 and exponent < self.order:
            self._find_root(node, 0, 1)

    def _find_root(self, node: Node, at: int, side: int) -> None:
        x = node.inputs[0]
        if at or self._signs.least_sign(x) < 1:
            what = _Kind.LENGTH if not at and self._signs.squared(x) else _Kind.ROOT
            self._add(self._solve(x, Term(at), _Test(node, what, side)))

    def _find_poles(self, x: Value, op: Op) -> None:
        """Find the `op`s that can make `x` infinite, as its reader makes it finite again."""
        for node, zero in self._poles_behind(x, op):
            # The deeper poles of a continued fraction would each double its work, and lie at
            # numbers that no program arrives at exactly.
            is_deeper = zero.op in (ops.add, ops.subtract) and any(self._poles_behind(zero, op))
            if node not in self._poles and not is_deeper:
                self._poles.add(node)
                self._add(self._solve(zero, ZERO, _Test(node, _Kind.POLE, 1)))

    def _poles_behind(self, x: Value, op: Op) -> Iterator[tuple[Node, Value]]:
        """Those `op`s, each with the operand that is zero at its pole."""
        found = [self._resolve(x)]
        for y in found:
            if not (y.node and y in self.varied and kind(y.dtype) == "f"):
                continue
            is_inverse = y.op is ops.power and (ir.uniform(y.inputs[1]) or 0) < 0
            if y.op is op or (is_inverse and op is ops.divide):
                zero = y.inputs[y.op is ops.divide]
                if zero in self.varied and self._signs.least_sign(zero) < 1:
                    yield y.node, zero
            if (is_view(y.node) or y.op in _KEEP_INFINITY) and len(found) < 2 * _DEPTH:
                found += [z for z in map(self._resolve, y.inputs) if z not in found]

    # Solving

    def _add(self, solutions: _Solutions) -> None:
        for key, test in solutions:
            self._groups[key].append(test)

    def _solve_pair(self, a: Term, b: Term, test: _Test, depth: int = _DEPTH) -> _Solutions:
        """Solve `a - b = 0` for whichever of them varies and comes later."""
        if a.value is b.value:
            a, b = Term(a.number - b.number, a.value), ZERO
        ranks = [self._positions[x] if x and x in self.varied else -1 for _, x in (a, b)]
        if ranks[1] > ranks[0]:
            a, b = b.times(Term(-1)), a.times(Term(-1))
        # A value equals its own `floor` at countless points, which mark out cases, not kinks.
        if not (a.value and a.number) or (b.value and b.value.op in ROUNDINGS):
            return
        side, at = test.side * (1 if a.number > 0 else -1), b.times(Term(1 / a.number))
        yield from self._solve(a.value, at, test._replace(side=side), depth)
        if b.value:
            yield from self._solve_both(
                a.value, b.value, test._replace(parent=(a.value, at)), depth
            )

    def _solve_both(self, a: Value, b: Value, test: _Test, depth: int) -> _Solutions:
        """Where `a` and `b` are zero together. As with a square, each solution counts twice."""
        test = test._replace(side=0, equivalents=(), is_exact=False)
        others = {(key, x.views): x for key, x in self._solve(b, ZERO, test, depth - 1)}
        for key, x in self._solve(a, ZERO, test, depth - 1) if others else ():
            if other := others.get((key, x.views)):
                both = test._replace(views=x.views, passed=(*x.passed, *other.passed))
                yield from [(key, both)] * 2

    def _solve(self, x: Value, at: Term, test: _Test, depth: int = _DEPTH) -> _Solutions:
        x = self._resolve(x)
        if x not in self.varied or kind(x.dtype) != "f" or not math.isfinite(at.number):
            return
        at = at if at.value else Term(float(np.array(at.number, x.dtype)) + 0)
        # A root is zero where its operand is, and only there can it be expanded.
        if x.op is not ops.sqrt or at != ZERO:
            yield (x, at), test
            test = test._replace(parent=(x, at), equivalents=(*test.equivalents, (x, at)))
        if depth <= 0 or not x.node:
            return
        if is_view(x.node) and not at.value:
            views = (View.of(x.node), *test.views)
            yield from self._solve(x.inputs[0], at, test._replace(views=views), depth - 1)
        elif is_step(x.node):
            terms = [term_of(y, self._resolve) for y in x.inputs]
            is_gap = x.op in (ops.add, ops.subtract) and not self._signs.squared(x)
            if is_gap and at == ZERO and all(y.value for y in terms):
                b = terms[1].times(Term(-1 if x.op is ops.add else 1))
                yield from self._solve_pair(terms[0], b, test, depth - 1)
            if x.op in (*KINKS, ops.hypot, ops.sqrt):
                test = test._replace(passed=(*test.passed, x.node))
            if x.op is ops.hypot and at == ZERO:
                yield from self._solve_both(x.inputs[0], x.inputs[1], test, depth)
            for operand, target, sign in self._inverses(x, terms, at):
                inner = test._replace(side=test.side * sign)
                if not _is_exact(x, at, sign):
                    inner = inner._replace(equivalents=(), is_exact=False)
                yield from self._solve(operand, target, inner, depth - 1)

    def _inverses(self, x: Value, terms: list[Term], at: Term) -> Iterator[tuple[Value, Term, int]]:
        """Operands that give `x` the value `at`, their own values, and the signs of the slopes."""
        op, operands, opposite = x.op, x.inputs, at.times(Term(-1))
        fixed = [None if y.value else y.number for y in terms]
        if op in (ops.maximum, ops.minimum, ops.where):
            yield from ((y, at, 1) for y in operands[-2:])
        elif op is ops.negative:
            yield operands[0], opposite, -1
        elif op is ops.hypot and at == ZERO and 0 in fixed:
            yield operands[1 - fixed.index(0)], at, 0
        elif op is ops.absolute:
            both = [(operands[0], at, 1), (operands[0], opposite, -1)]
            yield from [(operands[0], at, 0)] if at == ZERO else both
        elif op in (ops.multiply, ops.divide):
            for i in range(1 + (op is ops.multiply)):
                if factor := fixed[1 - i]:
                    factor = 1 / factor if op is ops.multiply else factor
                    yield operands[i], at.times(Term(factor)), 1 if factor > 0 else -1
                elif at == ZERO:
                    yield operands[i], at, int(self._signs.least_sign(operands[1 - i]) > 0)
                elif operands[0] is operands[1] and not at.value:
                    yield operands[0], at.power(0.5).times(Term(1 - 2 * i)), 1 - 2 * i
        elif at.value:
            return
        elif op in (ops.add, ops.subtract):
            sign = 1 if op is ops.add else -1
            if fixed[1] is not None:
                yield operands[0], Term(at.number - sign * fixed[1]), 1
            elif fixed[0] is not None:
                yield operands[1], Term(sign * (at.number - fixed[0])), sign
        elif op is ops.power and at == ZERO and (fixed[1] or 0) > 0:
            # Like a product, it counts twice: a root of it may be smoother than either step.
            yield from [(operands[0], at, int(bool((fixed[1] or 0) % 2)))] * 2
        elif op in _INVERSES:
            yield operands[0], Term(float(_INVERSES[op](at.number))), 1

    # Grouping

    def _place(self) -> None:
        groups = {key: tests for key, tests in self._groups.items() if self._matters(tests)}
        kinks = {key: {x.node for x in tests if _is_kink(x)} for key, tests in groups.items()}
        sided = {key for key, tests in groups.items() if self._needs_side(tests, kinks[key])}
        # A kink that is taken from one side takes the others of all its groups along.
        while True:
            taken = {node for key in sided for node in kinks[key]}
            if not (more := {key for key in groups if kinks[key] & taken} - sided):
                break
            sided |= more
        covered = {
            (x.node, equivalent)
            for key, tests in groups.items()
            for x in tests
            if key in sided or not _is_kink(x)
            for equivalent in x.equivalents
        }
        for key in sorted(groups, key=lambda key: -self._positions[key[0]]):
            for node, site in self._sites_of(key, groups[key], key in sided):
                if (node, key) not in covered and site not in self.sites[node]:
                    self.sites[node].append(site)

    def _matters(self, tests: list[_Test]) -> bool:
        """Whether a solution is a step's first, or unites more steps than the one before it.

        A comparison goes as far back as is exact, since what it chooses among may start there.
        """
        if any(x.kind in _COMPARED and x.is_exact for x in tests):
            return True
        return any(not x.parent or len(tests) > len(self._groups[x.parent]) for x in tests)

    def _needs_side(self, tests: list[_Test], kinks: set[Node]) -> bool:
        """The mean of both sides is right for a first derivative of kinks that lie side by side."""
        is_compared = any(x.kind in _COMPARED for x in tests)
        is_nested = any(({*x.passed} - {x.node}) & kinks for x in tests if x.kind is not _Kind.ROOT)
        return bool(kinks) and (self.order > 1 or is_compared or is_nested)

    def _sites_of(
        self, key: _Solution, tests: list[_Test], is_sided: bool
    ) -> Iterator[tuple[Node, Site]]:
        atom, at = key
        bases = self._bases(atom) if at == ZERO else ()
        compared = [x for x in tests if x.kind in _COMPARED]
        ends = [x for x in tests if _is_end(x)]
        # A length has no other side than the positive one.
        natural = {x.side for x in compared} | ({1} if bases else set())
        singled_out = any(x.kind is _Kind.EQUALITY for x in tests)
        overrides = (len(natural) > 1 or 0 in natural) and (len(tests) > 1 or singled_out or bases)
        is_least = bool(bases) or any(x.passed and not x.side for x in compared)
        sides = [x.side for x in ends] if overrides else [*natural]
        side = next(filter(None, sides), 1)
        only_bends = all(x.kind in (_Kind.KINK, _Kind.ORDER) for x in tests)
        has_any_side = not (compared or ends) or (only_bends and not is_least)
        if not has_any_side and (ends or is_sided or overrides):
            self.fixed.update(x.node for x in compared)
        point = Point(
            atom,
            at,
            side,
            bool(overrides),
            singled_out or is_least,
            bases,
            self._positions[atom],
            has_any_side,
        )
        for test in tests:
            if _is_end(test) and test.side not in (0, side):
                yield test.node, Site(point._replace(side=test.side, overrides=False), test.views)
            elif _is_end(test) or (overrides if test.kind in _COMPARED else is_sided):
                yield test.node, Site(point, test.views)

    def _bases(self, atom: Value) -> tuple[Value, ...]:
        return tuple(atom.inputs if is_length(atom) else self._signs.squared(atom))

    def needed(self, point: Point) -> Fraction:
        """The highest power of the distance from `point` that a derivative can depend on."""
        return Fraction(max(self.order, 2), 2) if point.bases else Fraction(self.order)


def _is_kink(test: _Test) -> bool:
    """Seen from inside its squares or its `abs`, a root is a kink too."""
    is_even = test.kind is _Kind.LENGTH or any(x.op is ops.absolute for x in test.passed)
    return test.kind is _Kind.KINK or (test.kind in _ROOTS and is_even and not test.side)


def _is_end(test: _Test) -> bool:
    """Whether the step's slope or value is infinite at the solution."""
    return test.kind not in _COMPARED and not _is_kink(test)


def _is_exact(x: Value, at: Term, sign: int) -> bool:
    """Whether `x` is `at` only where an operand has one value, the slope having this `sign`."""
    if x.op in (ops.maximum, ops.minimum, ops.where):
        return False
    return x.op is ops.negative or (at == ZERO and bool(sign or x.op is ops.absolute))
