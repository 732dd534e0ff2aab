"""Power series through whole arrays: rearrangements, sums, matrix products and branches.

One `t` serves all the elements of the atom, so a value keeps its series only while it keeps the
atom's axes. Whatever does not follow from the atom stays in the coefficients, even the vector
whose length the atom is. So `w / norm(w) * sin(norm(w))` is `w - w * t / 6 + ...`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import zip_longest

from rlx import ir
from rlx.ir import Graph, Node, Op, Value, integers, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import kind
from rlx.transforms.common import held
from rlx.transforms.dependence import is_inexact
from rlx.transforms.singular.axes import Axes, axes_after, long_axes
from rlx.transforms.singular.expansion import Rules, is_step, is_view
from rlx.transforms.singular.series import (
    ONE,
    UNKNOWN,
    ZERO,
    Arithmetic,
    Series,
    Term,
    constant,
    term_of,
)

#: Values further back than this count as independent of the atom.
DEPTH = 64
_MOST_NODES = 400
#: A coefficient below this may be what rounding has left of a zero.
_ROUNDING = 1e-6
_LINEAR = (ops.concatenate, ops.update, ops.window, ops.reduce)
#: These are linear too, and change the dtype.
_CONVERSIONS = (ops.cast, ops.real, ops.imag, ops.complex_)
_COMPLEX_ALGEBRA: dict[Op, Callable[..., Series]] = {
    ops.add: Arithmetic.add,
    ops.subtract: Arithmetic.subtract,
    ops.multiply: Arithmetic.multiply,
    ops.negative: lambda _, x: x.times(Term(-1)),
    ops.divide: lambda math, a, b: math.multiply(a, math.power(b, Fraction(-1))),
}


def can_repeat(node: Node) -> bool:
    """Whether `node` is small enough to be compiled several times over."""
    return sum(1 for graph in node.subgraphs.values() for _ in graph.walk()) <= _MOST_NODES


def _ends_quietly(graph: Graph) -> bool:
    """Whether a branch can be tried where the program meant it not to run."""
    limits = (x.inputs[0] for x in graph.walk() if x.op is ops.while_)
    has_effects = any(x.has_effects for x in graph.nodes)
    return not has_effects and all(integers.bounds(x)[1] < ops.NO_LIMIT for x in limits)


class ArraySeries:
    """The series of values, as the atom moves from a point. It emits into the current scope."""

    def __init__(
        self,
        is_atom: Callable[[Value], bool],
        seed: Series,
        t: Value,
        needed: Fraction,
        originals: Mapping[Value, Value],
        *,
        is_length: bool,
    ) -> None:
        """The atom's series is `seed`. No derivative depends on a higher power than `needed`.

        Each key of `originals` has the series of its value, if that has one. With `is_length`, the
        atom is a vector's length or its square.
        """
        self._originals, self._is_length = originals, is_length
        self._is_atom, self._seed, self._t, self._needed = is_atom, seed, t, needed
        self._axes: dict[Value, Axes | None] = {}
        self._cap = needed + 4  # A quotient may cancel the first powers.
        self._found: dict[Value, Series | None] = {}
        #: The values whose series take more than a pointwise formula can tell.
        self.through_arrays: set[Value] = set()
        #: Whether a loop or a library's routine has been met in a branch.
        self.is_obscured = False

    def of(self, x: Value, depth: int = DEPTH) -> Series:
        found = self._moving(x, depth)
        if found is None:
            return constant(Term(1, x) if kind(x.dtype) == "c" else term_of(x))
        return found

    def moves(self, x: Value) -> bool:
        return self._moving(x, DEPTH) is not None

    def is_regular(self, series: Series) -> bool:
        return series.is_bounded and series.order > self._needed

    def aligned(self, x: Value, like: Value) -> Value:
        """`x`, which has the atom's shape, with that of a value that has a series."""
        axes = self._axes_of(like) or ()
        x = ir.reshape_to(x, [like.shape[axis] for axis in axes])
        x = ir.transpose(x, sorted(range(x.ndim), key=axes.__getitem__))
        spread = [size if axis in axes else 1 for axis, size in enumerate(like.shape)]
        return ir.broadcast_to(ir.reshape_to(x, spread), like.shape)

    def lines_up(self, x: Value) -> bool:
        """Whether each element of `x` follows from one element of the atom."""
        return self._axes_of(x) is not None

    def _axes_of(self, x: Value) -> Axes | None:
        if self._is_atom(x) or self._t.type.size == 1:
            return long_axes(self._t)
        return self._axes.get(self._originals.get(x, x)) if self.moves(x) else None

    def polynomial(self, series: Series, like: Value) -> Value:
        """A regular series as an ordinary value."""
        total = _dense(series.constant, like)
        for exponent, term in series.terms.items():
            if 0 < exponent <= self._needed:
                t = self.aligned(ir.astype(self._t, like.dtype), like)
                total += _dense(term, like) * (
                    t if exponent == 1 else ops.power(t, float(exponent))
                )
        return total

    def _moving(self, x: Value, depth: int) -> Series | None:
        if self._is_atom(x):
            return self._seed
        x = self._originals.get(x, x)
        if x not in self._found and depth and x.node and not x.node.has_effects:
            found = self._follow(x.node, depth - 1)
            self._found.update(zip_longest(x.node.outputs, found or ()))
        return self._found.get(x)

    def _follow(self, node: Node, depth: int) -> Sequence[Series] | None:
        moves = [self._moving(x, depth) is not None for x in node.inputs]
        if not any(moves):
            return None
        operands = [self.of(x, depth) for x in node.inputs]
        moving = (self._originals.get(x, x) for x, flag in zip(node.inputs, moves) if flag)
        # A pointwise formula takes in just one way of viewing the atom.
        is_rearranged = is_view(node) and node.inputs[0].type.size > self._t.type.size
        if is_rearranged or _is_whole(node) or not self.through_arrays.isdisjoint(moving):
            self.through_arrays.update(node.outputs)
        if node.op is ops.if_ and operands[0] in (constant(ZERO), constant(ONE)):
            return self._branch(node, node.attrs["then" if operands[0].terms else "otherwise"])
        after = {
            i: axes_after(node, i, axes)
            for i, x in enumerate(node.inputs)
            if moves[i] and (axes := self._axes_of(x)) is not None
        }
        axes = min((x for x in after.values() if x is not None), default=None)
        shape = node.outputs[0].shape
        self._axes.update((x, axes) for x in node.outputs if x.shape == shape)
        if node.op.pointwise:  # Of `n[:, None] * n`, only one factor can be followed.
            for i in (i for i, found in after.items() if found != axes):
                operands[i] = self._ordinary(node.inputs[i])
        if is_step(node) and node.op is not ops.stop_gradient:
            return [self._step(node, operands, is_choice=node.op is ops.where and moves[0])]
        if node.op in _COMPLEX_ALGEBRA and is_inexact(node.outputs[0]):
            return [_COMPLEX_ALGEBRA[node.op](Arithmetic(self._cap, 0), *operands)]
        keeps_apart = axes is not None and {*after.values()} == {axes}
        if keeps_apart and _is_linear(node, moves) and not any(x.logs for x in operands):
            return [(self._product if node.op is ops.matmul else self._linear)(node, operands)]
        if node.outputs[0].scope is not current_scope():  # It is on the path, so it has a value.
            return None
        self.is_obscured |= bool(node.subgraphs) or node.op.library
        if not all(map(self.is_regular, operands)):
            return [UNKNOWN] * len(node.outputs)
        # Its results are then ordinary values, which the chain rule can be left to.
        given = zip(node.inputs, operands, moves)
        inputs = [self.polynomial(series, x) if flag else x for x, series, flag in given]
        return [constant(Term(1, x)) for x in ir.copy_node(node, inputs)]

    def _ordinary(self, x: Value) -> Series:
        """`x` as a coefficient, which the chain rule can be left to."""
        if x.scope is not current_scope():
            return constant(term_of(x))
        is_regular = self.is_regular(series := self.of(x))
        return constant(Term(1, self.polynomial(series, x))) if is_regular else UNKNOWN

    def _step(self, node: Node, operands: Sequence[Series], *, is_choice: bool) -> Series:
        def finite_part(series: Series) -> Series:
            return self._finite_part(series, node.outputs[0])

        overrides = bool(self._seed.change().terms)
        rules = Rules(self._cap, node.inputs[-1].dtype, overrides, finite_part)
        found = rules.apply(node.op, operands, node.attrs)
        return finite_part(found) if is_choice else found

    def _finite_part(self, series: Series, x: Value) -> Series:
        """The series in `x` without poles that may cancel, as in `log(sum(p ** (1 + t))) / t`.

        Only a run can tell whether they do. So their coefficients go to the constant, which then
        fails to meet the value at the point unless they are zero. A length's poles stay, as their
        coefficients may be the vector, which is zero but not negligible.
        """
        poles = [term for exponent, term in series.terms.items() if exponent < 0]
        rest = series._replace(terms={e: term for e, term in series.terms.items() if e >= 0})
        may_cancel = all(term.value or abs(term.number) < _ROUNDING for term in poles)
        if self._is_length or not (poles and may_cancel and rest.is_bounded and rest.terms):
            return series
        self.through_arrays.add(x)
        for number, value in poles:
            rest = Arithmetic(math.inf, 0).add(rest, constant(Term(number, value and held(value))))
        return rest

    def _branch(self, node: Node, taken: Graph) -> list[Series]:
        if not (can_repeat(node) and _ends_quietly(taken)):
            self.is_obscured = True
            return [UNKNOWN] * len(node.outputs)
        results = ir.inline(taken, node.inputs[1:])
        return [self._finite_part(self.of(x), out) for x, out in zip(results, node.outputs)]

    def _linear(self, node: Node, operands: Sequence[Series]) -> Series:
        is_data = [not i or is_inexact(x) for i, x in enumerate(node.inputs)]
        data = [series for series, flag in zip(operands, is_data) if flag]
        order, terms = min(x.order for x in data), {}
        for exponent in sorted({e for x in data for e in x.terms if e < order}):
            parts = [x.terms.get(exponent, ZERO) for x in operands]
            if is_view(node) and node.op is not ops.gather and parts[0].value is None:
                terms[exponent] = parts[0]  # A number can still cancel another.
            else:
                inputs = [
                    _dense(y, x) if flag else x for x, y, flag in zip(node.inputs, parts, is_data)
                ]
                terms[exponent] = Term(1, ir.copy_node(node, inputs)[0])
        return Series(terms, order)

    def _product(self, node: Node, operands: Sequence[Series]) -> Series:
        def times(*pair: Term) -> Term:
            return Term(1, ir.copy_node(node, [*map(_dense, pair, node.inputs)])[0])

        a, b = operands
        if UNKNOWN in operands:
            return UNKNOWN
        order = min(a.order + b.lead, b.order + a.lead, self._cap)
        parts = [
            Series({i + j: times(x, y)})
            for i, x in a.terms.items()
            for j, y in b.terms.items()
            if i + j < order
        ]
        return functools.reduce(Arithmetic(math.inf, 0).add, parts, Series({}, order))


def _is_linear(node: Node, moves: Sequence[bool]) -> bool:
    """Whether `node` is linear in each operand that moves."""
    op, out = node.op, node.outputs[0]
    moving = [x for x, flag in zip(node.inputs, moves) if flag]
    if op is ops.matmul or op in _CONVERSIONS:
        return all(map(is_inexact, (*moving, out)))
    is_sum = op in _LINEAR and node.attrs.get("combine", ops.add) is ops.add and is_inexact(out)
    return (is_sum or is_view(node)) and all(x.dtype == out.dtype for x in moving)


def _is_whole(node: Node) -> bool:
    """Whether `node` can be no part of a pointwise formula."""
    parts = (
        [x for graph in node.subgraphs.values() for x in graph.nodes]
        if node.op is ops.if_
        else [node]
    )
    return not all(is_step(x) or is_view(x) for x in parts)


def _dense(term: Term, like: Value) -> Value:
    return ir.broadcast_to(term.emit(like.dtype), like.shape)
