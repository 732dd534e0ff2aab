"""The power series of a pointwise formula, as one value in it moves away from a point."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Op, Type, Value, ops
from rlx.ir.types import BOOL, kind
from rlx.passes import optimize
from rlx.transforms.dependence import FLAT
from rlx.transforms.derivatives import DERIVATIVES
from rlx.transforms.singular.series import (
    MOST_TERMS,
    ONE,
    UNKNOWN,
    ZERO,
    Arithmetic,
    Series,
    Term,
    constant,
    select,
    term_of,
)

COMPARISONS = (ops.less, ops.less_equal, ops.equal, ops.not_equal)
#: Values further back than this in a formula count as independent of the point.
_DEPTH = 48
#: Coefficients that cancel to within this many roundings are zero.
_ROUNDINGS = 8
#: An exponent is taken as a fraction with at most this denominator.
_DENOMINATOR = 1000


class View(NamedTuple):
    """What a node that picks or arranges elements does to its first operand."""

    op: Op
    attrs: tuple[tuple[str, Any], ...]
    indices: tuple[Value, ...]

    @classmethod
    def of(cls, node: Node) -> View:
        return cls(node.op, tuple(sorted(node.attrs.items())), node.inputs[1:])


#: In the order in which they apply.
Views = tuple[View, ...]


class Original(NamedTuple):
    """What a settled value was before. That counts again if any of the `related` values moves."""

    value: Value
    related: tuple[Value, ...]


def is_view(node: Node) -> bool:
    picks = node.op is ops.gather or (node.op is ops.window and not node.attrs["overhang"])
    return picks or node.op in (ops.broadcast, ops.reshape, ops.permute)


def is_step(node: Node) -> bool:
    """Whether `node` can be part of a formula: it is pointwise and real."""
    return node.op.pointwise and all(kind(x.dtype) != "c" for x in (*node.inputs, *node.outputs))


def viewed(x: Value, views: Views) -> Value:
    for view in views:
        x = view.op(x, *view.indices, **dict(view.attrs))
    return x


def sign_source(node: Node) -> Value | None:
    """The float of which `node` is the `signbit`."""
    bits = node.inputs[0]
    if node.op is ops.less and bits.op is ops.bitcast and ir.uniform(node.inputs[1]) == 0:
        return bits.inputs[0] if kind(bits.inputs[0].dtype) == "f" else None
    return None


def as_fraction(number: float, dtype: np.dtype) -> Fraction:
    """The simple fraction that was rounded to `number`, if there is one."""
    simple = Fraction(number).limit_denominator(_DENOMINATOR)
    return simple if float(np.array(float(simple), dtype)) == number else Fraction(number)


class Expansion:
    """The series of the values that follow from some `seeds`, as seen through `views` of those.

    Everything is worked out for the viewed elements alone, so one row of a large array costs a row.
    """

    def __init__(
        self,
        seeds: Mapping[Value, Series],
        cap: Fraction | float,
        *,
        views: Views = (),
        overrides: bool = True,
        originals: Mapping[Value, Original] = {},
        depth: int = _DEPTH,
    ) -> None:
        """With `overrides`, a comparison that ties is decided by `t`; else it keeps its result.

        `originals` has an entry for each value that has been settled already.
        """
        self.seeds, self.cap, self.views = seeds, cap, views
        self.overrides, self.originals, self.depth = overrides, originals, depth
        self._found: dict[tuple[Value, int], Series | None] = {}

    def of(self, x: Value) -> Series:
        return self._series(x, len(self.views), self.depth)

    def moves(self, x: Value) -> bool:
        return self._moving(x, len(self.views), self.depth) is not None

    def formula(self, x: Value) -> set[Value]:
        """The floats that the chain rule passes from `x` back towards the seeds, and those next."""
        self.of(x)
        moving = {y for (y, _), series in self._found.items() if series is not None}
        moving.update(self.seeds)
        found, pending = {x}, [x]
        while pending:
            if (y := pending.pop()) in moving and y not in self.seeds and y.op not in FLAT:
                is_redone = any(z in moving for z in self._related(y))
                inputs = [self.originals[y].value] if is_redone else y.inputs
                pending += {z for z in inputs if kind(z.dtype) == "f"} - found
                found.update(pending)
        return found

    def pinned(self, x: Value, hold: Callable[[Value], Value]) -> Value:
        """`x` again, with `hold(seed)` for each viewed seed. Conditions stay as they are."""
        others = []

        @functools.cache
        def again(x: Value, level: int) -> Value:
            if x in self.seeds and not level:
                return hold(viewed(x, self.views))
            if self._found.get((x, level)) is None or kind(x.dtype) != "f":
                if kind(x.dtype) == "f" and ir.uniform(x) is None:
                    others.append(x)
                return viewed(x, self.views[level:])
            assert x.node
            if self._is_redone(x, level, 0):
                return again(self.originals[x].value, level)
            if is_view(x.node):
                return again(x.inputs[0], level - 1)
            return ir.copy_node(x.node, [again(y, level) for y in x.inputs])[0]

        self.of(x)
        found = again(x, len(self.views))
        is_fixed = all(series.constant.value is None for series in self.seeds.values())
        return ops.stop_gradient(x) if is_fixed and not others else found

    def _series(self, x: Value, level: int, depth: int) -> Series:
        if (found := self._moving(x, level, depth)) is not None:
            return found
        number, value = term_of(x)
        return constant(Term(number, value and viewed(value, self.views[level:])))

    def _moving(self, x: Value, level: int, depth: int) -> Series | None:
        """The series of `x`, which has had `level` of the views, unless it is independent."""
        if x in self.seeds:
            return None if level else self.seeds[x]
        if (x, level) not in self._found:
            if not (depth and x.node):
                return None
            self._found[x, level] = self._follow(x.node, level, depth - 1)
        return self._found[x, level]

    def _related(self, x: Value) -> tuple[Value, ...]:
        return self.originals[x].related if x in self.originals else ()

    def _is_redone(self, x: Value, level: int, depth: int) -> bool:
        return any(self._moving(y, level, depth) is not None for y in self._related(x))

    def _follow(self, node: Node, level: int, depth: int) -> Series | None:
        x, op, inputs = node.outputs[0], node.op, node.inputs
        if self._is_redone(x, level, depth):
            return self._moving(self.originals[x].value, level, depth)
        if is_view(node):
            same = level and self.views[level - 1] == View.of(node)
            return self._moving(inputs[0], level - 1, depth) if same else None
        if not is_step(node) or op in (ops.stop_gradient, ops.bitcast):
            return None
        if signed := sign_source(node):
            # Whether a zero is -0.0 is known only at run time.
            number = self._moving(signed, level, depth)
            if number is None or not (self.overrides and number.terms):
                return None
            return Rules(self.cap, signed.dtype, True).compare(ops.less, number, Series({}))
        overrides = self.overrides
        if op in COMPARISONS and any(y.op is ops.stop_gradient for y in inputs):
            # It keeps its result at a tie, but that may well be known.
            inputs = tuple(y.inputs[0] if y.op is ops.stop_gradient else y for y in inputs)
            overrides = False
        if all([self._moving(y, level, depth) is None for y in inputs]):
            return None
        operands = [self._series(y, level, depth) for y in inputs]
        return Rules(self.cap, inputs[-1].dtype, overrides).apply(op, operands, node.attrs)


class Rules:
    """The series of each op's result, from those of operands of one dtype."""

    def __init__(
        self,
        cap: Fraction | float,
        dtype: np.dtype,
        overrides: bool,
        finite_part: Callable[[Series], Series] = lambda x: x,
    ) -> None:
        """`finite_part` may rid an exponent of its poles."""
        self.cap, self.dtype, self.overrides, self.finite_part = cap, dtype, overrides, finite_part
        rounding = float(ml_dtypes.finfo(dtype).eps) if kind(dtype) == "f" else 0
        self.math = Arithmetic(cap, _ROUNDINGS * rounding)

    def apply(self, op: Op, operands: Sequence[Series], attrs: dict[str, Any]) -> Series:
        if op is ops.where:
            mask, a, b = operands
            return select(mask.constant, a, b, self.dtype) if mask.is_constant else UNKNOWN
        if op in COMPARISONS and kind(self.dtype) == "f":
            return self.compare(op, *operands)
        if op is ops.cast and kind(self.dtype) == kind(attrs["dtype"]) == "f":
            return _rounded(_converted(operands[0], attrs["dtype"]), attrs["dtype"])
        if kind(self.dtype) == "f" and op in _ALGEBRAIC:
            return _rounded(_ALGEBRAIC[op](self, *operands), self.dtype)
        decisive = constant(Term(op is ops.bitwise_or))
        if op in (ops.bitwise_and, ops.bitwise_or) and self.dtype == BOOL and decisive in operands:
            return decisive
        if all(x.is_bounded if op in FLAT else x.is_constant for x in operands):
            return constant(self.evaluate(op, [x.constant for x in operands], attrs))
        if op is ops.cast or op not in DERIVATIVES:
            return UNKNOWN
        return _SINGULAR[op](self, *operands) if op in _SINGULAR else self.smooth(op, *operands)

    def evaluate(self, op: Op, terms: Sequence[Term], attrs: Mapping[str, Any] = {}) -> Term:
        if op is ops.power and terms[1] == ZERO:
            return ONE
        if any(x.value for x in terms):
            return Term(1, op(*(x.emit(self.dtype) for x in terms), **attrs))
        (type,) = op.infer(*[Type(self.dtype)] * len(terms), **attrs)
        result = op.reference(*(np.array(x.number, self.dtype) for x in terms), **attrs)
        return Term(float(np.array(result, type.dtype)))

    def compare(self, op: Op, a: Series, b: Series, *, at_tie: bool = False) -> Series:
        gap = self.math.subtract(a, b)
        if gap.logs or (gap.order <= 0 and not gap.terms):
            return UNKNOWN
        counted = sorted(e for e in gap.terms if e <= 0 or self.overrides or at_tie)
        first = ZERO
        for term in (gap.terms[e] for e in reversed(counted)):
            if term.value and first.number:
                here = term.emit(self.dtype)
                term = Term(1, ops.where(ops.equal(here, 0), first.emit(self.dtype), here))
            first = term
        return constant(self.evaluate(op, [first, ZERO]))

    def larger(self, a: Series, b: Series, sign: int = 1) -> Series:
        mask = self.compare(ops.less, *(b, a)[::sign], at_tie=True)
        return select(mask.constant, a, b, self.dtype) if mask.is_constant else UNKNOWN

    def root(self, x: Series, exponent: Fraction) -> Series:
        return self.math.power(x, exponent)

    def cube_root(self, x: Series) -> Series:
        size = self.root(self.larger(x, x.times(Term(-1))), Fraction(1, 3))
        mask = self.compare(ops.less, x, Series({}), at_tie=True)
        return select(mask.constant, size.times(Term(-1)), size, self.dtype)

    def power(self, x: Series, exponent: Series) -> Series:
        number, value = exponent.constant
        if exponent.is_constant and value is None and math.isfinite(number):
            return self.root(x, as_fraction(number, self.dtype))
        if x.lead == 0 and not exponent.is_bounded:
            return self.exp(self.math.multiply(exponent, self.log(x)))
        return self.smooth(ops.power, x, exponent) if x.lead == 0 else UNKNOWN

    def log(self, x: Series) -> Series:
        if not x.terms or x.logs:
            return UNKNOWN
        lead = min(x.terms)
        return self.smooth(ops.log, x.times(ONE, -lead))._replace(logs=float(lead))

    def exp(self, x: Series) -> Series:
        if not math.isfinite(x.logs):
            return UNKNOWN
        shift = as_fraction(float(np.array(x.logs, self.dtype)), self.dtype)
        return self.smooth(ops.exp, self.finite_part(x._replace(logs=0))).times(ONE, shift)

    def smooth(self, op: Op, *operands: Series) -> Series:
        """The integral of the op's own derivative. That may use the result, to one term fewer."""
        if not all(x.is_bounded for x in operands):
            return UNKNOWN
        start = constant(self.evaluate(op, [x.constant for x in operands]))
        step = min(x.change().lead for x in operands)
        if self.cap <= 0 or step == math.inf:
            # No op is steeper than a cube root.
            return start._replace(order=step / 3)
        coarser = Rules(min(self.cap, MOST_TERMS * step) - step, self.dtype, True)
        for position, x in enumerate(operands):
            if not x.is_constant:
                slope = _slope(op, self.dtype, len(operands), position)
                out, *inputs = slope.inputs
                seeds: dict[Value, Series] = dict(zip(inputs, operands))
                if out in slope.outputs or any(out in node.inputs for node in slope.nodes):
                    seeds[out] = coarser.smooth(op, *operands)
                partial = Expansion(seeds, coarser.cap, depth=len(slope.nodes)).of(*slope.outputs)
                start = self.math.add(start, self.math.multiply(partial, x.derivative()).integral())
        return start


@functools.cache
def _slope(op: Op, dtype: np.dtype, count: int, position: int) -> Graph:
    """From the result of `op` and its `count` operands, to its derivative in one of them."""

    def slope(out: Value, *operands: Value) -> list[Value]:
        tangents = [ir.constant(1, dtype) if i == position else None for i in range(count)]
        return [DERIVATIVES[op](tangents, out, *operands)]

    return optimize(ir.build(slope, [Type(dtype)] * (count + 1)))


def _converted(x: Series, dtype: np.dtype) -> Series:
    terms = {e: Term(n, value and ir.astype(value, dtype)) for e, (n, value) in x.terms.items()}
    return x._replace(terms=terms)


def _rounded(x: Series, dtype: np.dtype) -> Series:
    """`x` with the constant that a device would have, so that comparisons tie as they do there."""
    if x.constant.value or not x.constant.number:
        return x
    rounded = constant(Term(float(np.array(x.constant.number, dtype))))
    return x._replace(terms=x.change().terms | rounded.terms)


_ALGEBRAIC: dict[Op, Callable[..., Series]] = {
    ops.add: lambda r, a, b: r.math.add(a, b),
    ops.subtract: lambda r, a, b: r.math.subtract(a, b),
    ops.negative: lambda r, x: x.times(Term(-1)),
    ops.multiply: lambda r, a, b: r.math.multiply(a, b),
    ops.scale: lambda r, a, b: r.math.multiply(a, b),
    ops.divide: lambda r, a, b: (
        UNKNOWN if not b.terms else r.math.multiply(a, r.root(b, Fraction(-1)))
    ),
    ops.absolute: lambda r, x: r.larger(x, x.times(Term(-1))),
    ops.maximum: lambda r, a, b: r.larger(a, b),
    ops.minimum: lambda r, a, b: r.larger(a, b, -1),
}
_SINGULAR: dict[Op, Callable[..., Series]] = {
    ops.sqrt: lambda r, x: r.root(x, Fraction(1, 2)),
    ops.cbrt: Rules.cube_root,
    ops.hypot: lambda r, a, b: r.root(
        r.math.add(r.math.multiply(a, a), r.math.multiply(b, b)), Fraction(1, 2)
    ),
    ops.power: Rules.power,
    ops.log: Rules.log,
    ops.exp: Rules.exp,
}
