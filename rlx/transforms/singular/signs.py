"""What the form of a float shows about where it can be zero."""

from __future__ import annotations

from collections.abc import Callable

from rlx import ir
from rlx.ir import Constant, Value, ops
from rlx.ir.types import kind
from rlx.transforms.singular.expansion import is_view

#: How many ops deep to look.
_DEPTH = 12
_NEVER_NEGATIVE = (ops.absolute, ops.hypot, ops.sqrt)


class Signs:
    def __init__(self, resolve: Callable[[Value], Value], varies: Callable[[Value], bool]) -> None:
        """`resolve` gives the operand that an input of a subgraph stands for."""
        self.resolve, self.varies = resolve, varies

    def _parts(self, x: Value) -> list[Value]:
        """The operands of which `x` is a sum or an arrangement, if it is one."""
        keeps = x.node and (is_view(x.node) or x.op is ops.cast)
        if keeps or (x.op is ops.reduce and x.attrs["combine"] is ops.add):
            return [x.inputs[0]]
        if x.op is ops.where and ir.is_unspecified(x.inputs[2]):  # The padding of a ragged array.
            return [x.inputs[1]]
        if x.op is ops.where and ir.uniform(x.inputs[2]) == 0:
            return list(x.inputs[1:])
        return list(x.inputs) if x.op is ops.add else []

    def least_sign(self, x: Value, depth: int = _DEPTH) -> int:
        """1 if `x` is positive, but for underflow; 0 if it is never negative; else -1."""
        x = self.resolve(x)
        if kind(x.dtype) in "bu":
            return 0
        if kind(x.dtype) == "c" or not (depth and x.type.size):
            return -1
        if isinstance(x, Constant):
            return int((x.array >= 0).all()) + int((x.array > 0).all()) - 1
        if x.op in (ops.exp, ops.cosh):
            return 1
        parts = self._parts(x)
        if x.op not in (*_NEVER_NEGATIVE, ops.multiply, ops.divide, ops.maximum) and not parts:
            return 0 if self.squared(x, depth) else -1
        signs = [self.least_sign(y, depth - 1) for y in parts or x.inputs]
        if parts:
            return max(signs) if min(signs) >= 0 else -1
        if x.op in (ops.multiply, ops.divide):
            return max(min(signs), 0 if x.inputs[0] is x.inputs[1] else -1)
        return max(*signs, -1 if x.op is ops.maximum else 0)

    def squared(self, x: Value, depth: int = _DEPTH) -> list[Value]:
        """The values of whose squares `x` is a weighted sum. Where it is zero, so is its slope."""
        x = self.resolve(x)
        if not depth or kind(x.dtype) != "f":
            return []
        if x.op in (ops.multiply, ops.matmul):
            a, b = x.inputs
            is_dot = x.op is ops.matmul and x.shape[-2:] == (1, 1)
            if a is b and x.op is ops.multiply:
                return [a]
            if is_dot and self._line(a) is self._line(b):
                return [self._line(a)]
        if x.op in (ops.multiply, ops.divide):
            for inner, weight in (x.inputs, x.inputs[::-1])[: 1 + (x.op is ops.multiply)]:
                is_weight = x.op is ops.divide or not self.varies(weight)
                if is_weight and (found := self.squared(inner, depth - 1)):
                    return found
        if x.op is ops.power and (exponent := ir.uniform(x.inputs[1])) is not None:
            return [x.inputs[0]] if exponent > 0 and exponent % 2 == 0 else []
        parts = [y for y in self._parts(x) if self.varies(y) or self.least_sign(y, depth - 1) < 0]
        each = [self.squared(y, depth - 1) for y in parts]
        return [base for found in each for base in found] if all(each) else []

    def _line(self, x: Value) -> Value:
        x = self.resolve(x)
        if x.op is ops.where and ir.uniform(x.inputs[2]) == 0:
            return self._line(x.inputs[1])
        return self._line(x.inputs[0]) if x.op is ops.reshape else x
