"""Decisions: steps that turn floats into a truth value, an order or a whole number.

Such a result has no slope. But it picks the branch or the element that has one, so it too must
follow a direction in which ties are undone.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from rlx import ir
from rlx.ir import Node, Value, ops
from rlx.ir.types import kind
from rlx.transforms.common import insert_axes, take_along
from rlx.transforms.singular.kinks import (
    EXTREMES,
    Leaders,
    Values,
    differ,
    meet,
    order_beside,
    orders_floats,
)
from rlx.transforms.singular.points import ROUNDINGS
from rlx.transforms.singular.ties import unviewed

#: A rounding changes only at multiples of a half, so this far from one it has changed just once.
_NUDGE = 0.25
#: The usual size of a number that is rounded. It is whole by chance that much more often than one.
_ROUNDED_SIZE = 64


class Decision(ABC):
    """One such step. Its methods take the step's operands, and their tangents."""

    def __init__(self, node: Node) -> None:
        self.node = node
        #: The positions of the operands whose slopes decide a tie.
        self.compared: range = range(len(node.inputs))

    @staticmethod
    def of(node: Node) -> Decision | None:
        if not node.inputs or kind(node.inputs[0].dtype) != "f" or not node.inputs[0].type.size:
            return None
        if node.op is ops.argsort:
            return _Order(node)
        if node.op in ROUNDINGS or (node.op is ops.cast and kind(node.outputs[0].dtype) in "iu"):
            return _Rounding(node)
        if node.op is ops.bitcast:
            return _SignBit(node)
        if node.op is ops.equal:
            return _Winner.among(node, 0) or _Winner.among(node, 1)
        return _Comparison(node) if node.op.pointwise and orders_floats(node.outputs[0]) else None

    @property
    def chances(self) -> int:
        """How many chances it has to tie by rounding, if they are so many that it often does."""
        return 0

    @abstractmethod
    def ties(self, operands: Values) -> Value:
        """A mask with an element set for each tie."""

    def near(self, ties: Value) -> Value:
        """A mask of the compared operands that covers those `ties`."""
        return ties

    @abstractmethod
    def undone(self, operands: Values, tangents: Values) -> Value:
        """A mask with an element set for each tie that the tangents undo."""

    @abstractmethod
    def beside(self, operands: Values, tangents: Values) -> Value:
        """The result once those are undone."""


class _Comparison(Decision):
    def ties(self, operands: Values) -> Value:
        return meet(*operands)

    def undone(self, operands: Values, tangents: Values) -> Value:
        return self.ties(operands) & differ(*tangents)

    def beside(self, operands: Values, tangents: Values) -> Value:
        compare = self.node.op
        return ops.where(self.undone(operands, tangents), compare(*tangents), compare(*operands))


class _Rounding(Decision):
    @property
    def chances(self) -> int:
        return self.node.inputs[0].type.size * _ROUNDED_SIZE

    def _of(self, x: Value) -> Value:
        return ir.copy_node(self.node, [x])[0]

    def ties(self, operands: Values) -> Value:
        (x,) = operands
        changes = ops.not_equal(self._of(x - _NUDGE), self._of(x + _NUDGE))
        return meet(ops.floor(x + x), x + x) & changes

    def undone(self, operands: Values, tangents: Values) -> Value:
        return self.ties(operands) & (ops.absolute(tangents[0]) > 0)

    def beside(self, operands: Values, tangents: Values) -> Value:
        (x,), (slope,) = operands, tangents
        moved = ops.where(slope > 0, x + _NUDGE, x - _NUDGE)
        return self._of(ops.where(self.undone(operands, tangents), moved, x))


class _SignBit(_Rounding):
    """A float's bits, of which that of the sign changes at zero."""

    chances = 0

    def ties(self, operands: Values) -> Value:
        return ops.equal(operands[0], 0)

    def beside(self, operands: Values, tangents: Values) -> Value:
        zero = ops.where(tangents[0] > 0, ir.zeros(operands[0].type), -0.0)
        return self._of(ops.where(self.undone(operands, tangents), zero, operands[0]))


class _Order(Decision):
    @property
    def chances(self) -> int:
        keys = self.node.inputs[0]
        return keys.type.size * keys.shape[-1]

    def _neighbours(self, keys: Value, x: Value) -> tuple[Value, Value]:
        """Each element of `x` and the next, in the order of `keys`."""
        axis, pairs = keys.ndim - 1, keys.shape[-1] - 1
        ordered = take_along(x, ops.argsort(keys), axis)
        return ir.slice_axis(ordered, axis, 0, pairs), ir.slice_axis(ordered, axis, 1, pairs)

    def ties(self, operands: Values) -> Value:
        return meet(*self._neighbours(operands[0], operands[0]))

    def near(self, ties: Value) -> Value:
        last = (ties.ndim - 1,)
        return insert_axes(ops.reduce(ties, combine=ops.bitwise_or, axes=last), last)

    def undone(self, operands: Values, tangents: Values) -> Value:
        return self.ties(operands) & differ(*self._neighbours(operands[0], tangents[0]))

    def beside(self, operands: Values, tangents: Values) -> Value:
        (keys,) = operands
        return order_beside(keys, ops.where(meet(keys, keys), tangents[0], 0), keys.ndim - 1)


class _Winner(Decision):
    """Which elements equal the greatest or the least, as `argmax` asks."""

    def __init__(self, node: Node, position: int, extreme: Node) -> None:
        super().__init__(node)
        self.compared, self._attrs = range(position, position + 1), extreme.attrs

    @staticmethod
    def among(node: Node, position: int) -> _Winner | None:
        x, best = node.inputs[position], unviewed(node.inputs[1 - position])
        is_extreme = best.op is ops.reduce and best.attrs["combine"] in EXTREMES
        return (
            _Winner(node, position, best.node)
            if best.node and is_extreme and best.inputs[0] is x
            else None
        )

    def _leaders(self, operands: Values) -> Leaders:
        x = operands[self.compared[0]]
        return Leaders(x, ops.reduce(x, **self._attrs), **self._attrs)

    def ties(self, operands: Values) -> Value:
        return self._leaders(operands).are_several()

    def near(self, ties: Value) -> Value:
        return insert_axes(ties, self._attrs["axes"])

    def undone(self, operands: Values, tangents: Values) -> Value:
        return self._leaders(operands).overtaken(tangents[self.compared[0]])

    def beside(self, operands: Values, tangents: Values) -> Value:
        return ops.equal(*operands) & ~self.undone(operands, tangents)
