"""Steps that choose among values which may tie, and what they choose beside such a point."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Node, Op, Value, ops
from rlx.ir.types import INT32, INT64, kind
from rlx.transforms.common import any_of, held, insert_axes, shift, sum_over, take_along

Values = Sequence[Value]

EXTREMES = (ops.maximum, ops.minimum)
#: A side's part in a blend. It is no simple fraction, which a later step might cancel.
_PART = 0.618034


def test_of(x: Value) -> Value | None:
    """If a kink gives `x`, the step whose operands it compares: itself, or a comparison."""
    if kind(x.dtype) != "f" or not x.node or not all(y.type.size for y in x.inputs):
        return None
    if x.op is ops.multiply:
        masks = (y.inputs[0] for y in x.inputs if y.op is ops.cast)
        return next(filter(orders_floats, masks), None)
    if x.op is ops.where:
        return x.inputs[0] if orders_floats(x.inputs[0]) else None
    op = x.attrs.get("combine", x.op)
    return x if op in (*EXTREMES, ops.absolute) and x.inputs[0].dtype == x.dtype else None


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
    if "combine" in x.attrs:
        return x, *x.inputs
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
        return _KINDS.get(node.op, _Fork)(node, values, tangents)

    @abstractmethod
    def ties(self) -> Value:
        """Where the result has a tie."""

    def alarmed(self, ties: Value) -> Value:
        """The result's tangent, with NaN at `ties`."""
        return nan_at(ties, self._slope, 1)

    def blended(self) -> Value:
        """The result's tangent, with a part of each side's at a tie."""
        return _blend(self.chosen()[1], self._slope)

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

    def ties(self) -> Value:
        return _equal(*self._values[:2])

    def _off_ties(self) -> Value:
        return ops.where(_less(*self._values[:2]), self._tangents[3], self._tangents[2])

    def alarmed(self, ties: Value) -> Value:
        (left, right), (above, below) = map(held, self._values[:2]), self._tangents[2:]
        both = ops.where(left >= right, above, 0) + ops.where(left <= right, below, 0)
        return nan_at(ties, both, 1)

    def blended(self) -> Value:
        return ops.where(self.ties(), _blend(*self._tangents[2:]), self._off_ties())

    def undone(self) -> Value:
        return self.ties() & ~_equal(*self._tangents[:2])

    def chosen(self) -> tuple[Value, Value]:
        left, right, *_ = self._tangents
        rises, falls = self.ties() & _less(right, left), self.ties() & _less(left, right)

        def choose(at_tie: Value, above: Value, below: Value) -> Value:
            return ops.where(rises, above, ops.where(falls, below, at_tie))

        return choose(self.out, *self._values[2:]), choose(self._slope, *self._tangents[2:])


class _Choice(_Fork):
    """One that is spelled out. Where its sides do not meet it jumps, and keeps the path taken."""

    def ties(self) -> Value:
        return super().ties() & _equal(*self._values[2:])

    def _off_ties(self) -> Value:
        return self._slope

    def alarmed(self, ties: Value) -> Value:
        left, right, *_ = self._tangents
        return self._slope + ir.astype(nan_at(ties, left - right, 0), self.out.dtype)

    def count(self) -> Value:
        """Each of its ties favours a side, so two of them may contradict each other."""
        return count_of(self.undone())


class Leaders:
    """The elements of `x` that equal `best`, which is their greatest or least along some axes."""

    def __init__(self, x: Value, best: Value, *, combine: Op, axes: tuple[int, ...]) -> None:
        self._combine, self._axes = combine, axes
        self.mask = _equal(x, insert_axes(best, axes))

    def best(self, x: Value, among: Value) -> Value:
        return ops.reduce(_only(x, among, self._combine), combine=self._combine, axes=self._axes)

    def are_several(self) -> Value:
        return sum_over(ir.astype(self.mask, INT32), self._axes) > 1

    def overtaken(self, tangent: Value) -> Value:
        return self.mask & differ(tangent, insert_axes(self.best(tangent, self.mask), self._axes))


class _Extreme(Kink):
    """The greatest or the least of one value along some axes."""

    def _leaders(self) -> Leaders:
        return Leaders(self._values[0], self.out, **self._attrs)

    def ties(self) -> Value:
        return self._leaders().are_several()

    def undone(self) -> Value:
        return self._leaders().overtaken(self._tangents[0])

    def chosen(self) -> tuple[Value, Value]:
        leaders = self._leaders()
        slope = leaders.best(self._tangents[0], leaders.mask)
        return leaders.best(self._values[0], ~self.undone()), slope


class _Running(Kink):
    """A running maximum or minimum. The last of those that tie gives its slope."""

    def ties(self) -> Value:
        x, axis = self._values[0], self._attrs["axis"]
        return meet(x, shift(self.out, axis, 1)) & (ir.positions(x.shape, axis) > 0)

    def undone(self) -> Value:
        return self.ties() & differ(self._tangents[0], shift(self._slope, self._attrs["axis"], 1))

    def count(self) -> Value:
        return count_of(self.undone())

    def chosen(self) -> tuple[Value, Value]:
        x, tangent, axis = self._values[0], self._tangents[0], self._attrs["axis"]
        order = order_beside(held(x), held(tangent), axis)
        ranks = ir.move_axis(ops.argsort(ir.move_axis(order, axis, -1)), -1, axis)
        places = take_along(order, ops.scan(ranks, **self._attrs), axis)
        return take_along(x, places, axis), take_along(tangent, places, axis)


class _Scattered(Kink):
    """`np.maximum.at` or `np.minimum.at`: an array, new values for it, and their indices."""

    def _scatter(self, x: Value, new: Value, combine: Op) -> Value:
        return ops.scatter(x, new, *self._values[2:], **self._attrs | {"combine": combine})

    def _beside_each(self, result: Value) -> Values:
        return result, ops.gather(result, *self._values[2:])

    def _leaders(self) -> Values:
        return [*map(_equal, self._values, self._beside_each(self.out))]

    def _best(self, values: Values, among: Values) -> Value:
        combine = self._attrs["combine"]
        x, new = (_only(*pair, combine) for pair in zip(values, among))
        return self._scatter(x, new, combine)

    def _overtaken(self) -> Values:
        leaders = self._leaders()
        best = self._beside_each(self._best(self._tangents, leaders))
        return [mask & differ(*pair) for mask, *pair in zip(leaders, self._tangents, best)]

    def ties(self) -> Value:
        x, new = (ir.astype(mask, INT32) for mask in self._leaders())
        return self._scatter(x, new, ops.add) > 1

    def undone(self) -> Value:
        x, new = self._overtaken()
        return self._scatter(x, new, ops.bitwise_or)

    def chosen(self) -> tuple[Value, Value]:
        out = self._best(self._values, [~mask for mask in self._overtaken()])
        return out, self._best(self._tangents, self._leaders())


_KINDS: dict[Op, type[Kink]] = {
    **{ops.where: _Choice, ops.multiply: _Choice},
    **{ops.reduce: _Extreme, ops.scan: _Running, ops.scatter: _Scattered},
}


def order_beside(x: Value, tangent: Value, axis: int) -> Value:
    """The order of `x` along an axis, in which `tangent` decides ties."""
    x, tangent, last = ir.move_axis(x, axis, -1), ir.move_axis(tangent, axis, -1), x.ndim - 1
    by_slope = ops.argsort(tangent)
    order = take_along(by_slope, ops.argsort(take_along(x, by_slope, last)), last)
    return ir.move_axis(order, -1, axis)


def count_of(mask: Value) -> Value:
    return sum_over(ir.astype(mask, INT64), range(mask.ndim))


def _only(x: Value, among: Value, combine: Op) -> Value:
    return ops.where(among, x, -math.inf if combine is ops.maximum else math.inf)


def meet(a: Value, b: Value) -> Value:
    """Where two values are equal and finite. No slope parts infinities, as those of padding."""
    return ops.equal(held(a) - held(b), 0)


def differ(a: Value, b: Value) -> Value:
    """A NaN differs from nothing, so it undoes no tie."""
    return _less(a, b) | _less(b, a)


def _equal(a: Value, b: Value) -> Value:
    return ops.equal(held(a), held(b))


def _less(a: Value, b: Value) -> Value:
    return held(a) < held(b)


def _blend(a: Value, b: Value) -> Value:
    return b + (a - b) * _PART


def nan_at(places: Value, tangent: Value, otherwise: int) -> Value:
    return ops.scale(tangent, ops.where(places, ir.full(tangent.type, math.nan), otherwise))
