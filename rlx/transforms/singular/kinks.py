"""Steps that choose among values which may tie, and what they choose beside such a point."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Node, Value, ops
from rlx.ir.types import INT64, kind
from rlx.transforms.common import any_of, held, insert_axes, sum_over

Values = Sequence[Value]

_EXTREMES = (ops.maximum, ops.minimum)
#: A side's part in a blend. It is no simple fraction, which a later step might cancel.
_PART = 0.618034


def test_of(x: Value) -> Value | None:
    """If a kink gives `x`, the step whose operands it compares: itself, or a comparison."""
    if kind(x.dtype) != "f" or not all(y.type.size for y in x.inputs):
        return None
    if x.op is ops.multiply:
        masks = (y.inputs[0] for y in x.inputs if y.op is ops.cast)
        return next(filter(orders_floats, masks), None)
    if x.op is ops.where:
        return x.inputs[0] if orders_floats(x.inputs[0]) else None
    op = x.attrs["combine"] if x.op is ops.reduce else x.op
    return x if op in (*_EXTREMES, ops.absolute) and x.inputs[0].dtype == x.dtype else None


def orders_floats(x: Value) -> bool:
    return x.op in (ops.less, ops.less_equal) and kind(x.inputs[0].dtype) == "f"


def is_spelled_out(kink: Node) -> bool:
    """Whether it is written with a comparison, which sends all its ties to one side."""
    return kink.op in (ops.where, ops.multiply)


def values_of(x: Value) -> Values:
    """The values of the `Kink` that gives `x`."""
    test, zeros = test_of(x), ir.zeros(x.type)
    assert test
    a, b = test.inputs[0], test.inputs[-1]
    if x.op is ops.reduce:
        return x, a
    if x.op is ops.absolute:  # Adding to zero drops the sign of a zero, as `abs` does.
        return x, a, zeros, a + 0, 0 - a
    if test is x:
        return (x, a, b, a, b) if x.op is ops.maximum else (x, a, b, b, a)
    if x.op is ops.where:
        return x, a, b, x.inputs[2], x.inputs[1]
    return x, a, b, zeros, x.inputs[x.inputs[0].inputs == (test,)]


class Kink(ABC):
    """A kink's values, of which the first is its result, as they move along some tangents."""

    def __init__(self, node: Node, values: Values, tangents: Values) -> None:
        self._attrs, self.out, self._slope = node.attrs, values[0], tangents[0]
        self._values, self._tangents = values[1:], tangents[1:]

    @staticmethod
    def of(node: Node, values: Values, tangents: Values) -> Kink:
        cls = _Extreme if node.op is ops.reduce else _Choice if is_spelled_out(node) else _Fork
        return cls(node, values, tangents)

    @abstractmethod
    def alarmed(self) -> Value:
        """The result's tangent, with NaN where there is a tie."""

    @abstractmethod
    def blended(self) -> Value:
        """The result's tangent, with a part of each side's at a tie."""

    @abstractmethod
    def undone(self) -> Value:
        """Where the tangents undo a tie."""

    @abstractmethod
    def chosen(self) -> tuple[Value, Value]:
        """The result and its tangent, as they are once those ties are undone."""

    def count(self) -> Value:
        """The ties of one step lie side by side, so they count as one."""
        return any_of(self.undone())


class _Fork(Kink):
    """A pointwise one: two values that it compares, then its result above the tie, and below."""

    def _ties(self) -> Value:
        return _equal(*self._values[:2])

    def _off_ties(self) -> Value:
        return ops.where(_less(*self._values[:2]), self._tangents[3], self._tangents[2])

    def alarmed(self) -> Value:
        (left, right), (above, below) = map(held, self._values[:2]), self._tangents[2:]
        both = ops.where(left >= right, above, 0) + ops.where(left <= right, below, 0)
        return _nan_at(self._ties(), both, 1)

    def blended(self) -> Value:
        return ops.where(self._ties(), _blend(*self._tangents[2:]), self._off_ties())

    def undone(self) -> Value:
        return self._ties() & ~_equal(*self._tangents[:2])

    def chosen(self) -> tuple[Value, Value]:
        left, right, *_ = self._tangents
        rises, falls = self._ties() & _less(right, left), self._ties() & _less(left, right)

        def choose(at_tie: Value, above: Value, below: Value) -> Value:
            return ops.where(rises, above, ops.where(falls, below, at_tie))

        return choose(self.out, *self._values[2:]), choose(self._slope, *self._tangents[2:])


class _Choice(_Fork):
    """One that is spelled out. Where its sides do not meet it jumps, and keeps the path taken."""

    def _ties(self) -> Value:
        return super()._ties() & _equal(*self._values[2:])

    def _off_ties(self) -> Value:
        return self._slope

    def alarmed(self) -> Value:
        left, right, *_ = self._tangents
        return self._slope + ir.astype(_nan_at(self._ties(), left - right, 0), self.out.dtype)

    def count(self) -> Value:
        """Each of its ties favours a side, so two of them may contradict each other."""
        return sum_over(ir.astype(self.undone(), INT64), range(self.out.ndim))


class _Extreme(Kink):
    """The greatest or the least of one value along some axes."""

    def _spread(self, x: Value) -> Value:
        return insert_axes(x, self._attrs["axes"])

    def _leaders(self) -> Value:
        return _equal(self._values[0], self._spread(self.out))

    def _best(self, x: Value, among: Value) -> Value:
        worst = -math.inf if self._attrs["combine"] is ops.maximum else math.inf
        return ops.reduce(ops.where(among, x, worst), **self._attrs)

    def _winning_slope(self) -> Value:
        return self._best(self._tangents[0], self._leaders())

    def alarmed(self) -> Value:
        leaders = sum_over(ir.astype(self._leaders(), self.out.dtype), self._attrs["axes"])
        return _nan_at(leaders > 1, self._slope, 1)

    def blended(self) -> Value:
        return _blend(self._winning_slope(), self._slope)

    def undone(self) -> Value:
        own, best = self._tangents[0], self._spread(self._winning_slope())
        return self._leaders() & (_less(own, best) | _less(best, own))

    def chosen(self) -> tuple[Value, Value]:
        return self._best(self._values[0], ~self.undone()), self._winning_slope()


def _equal(a: Value, b: Value) -> Value:
    return ops.equal(held(a), held(b))


def _less(a: Value, b: Value) -> Value:
    return held(a) < held(b)


def _blend(a: Value, b: Value) -> Value:
    return b + (a - b) * _PART


def _nan_at(places: Value, tangent: Value, otherwise: int) -> Value:
    return ops.scale(tangent, ops.where(places, ir.full(tangent.type, math.nan), otherwise))
