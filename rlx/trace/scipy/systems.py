"""The derivative of a linear system's solution, which is one more solve, whatever the solver."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlx import ir, transforms
from rlx.ir import Graph, Value, ops
from rlx.transforms.common import dense, pick, types_of
from rlx.transforms.dependence import is_inexact


class System(NamedTuple):
    """A matrix that some operands describe. The functions may use no other values of the graph."""

    #: `multiply(x, *operands)` is the matrix times `x`.
    multiply: Callable[..., Value]
    #: `solve(is_transposed, b, *operands)` undoes that, or the product with the transpose.
    solve: Callable[..., Value]

    def solution(
        self, b: Value, *operands: Value, is_transposed: bool = False, known: Value | None = None
    ) -> Value:
        """With `known`, the system has been solved already, and only needs its derivatives."""
        given = [] if known is None else [ops.stop_gradient(known)]
        types, count = types_of([b, *operands]), len(operands)
        inexact = [is_inexact(x) for x in operands]

        def value(b: Value, *rest: Value) -> Sequence[Value]:
            return rest[count:] or [self.solve(is_transposed, b, *rest)]

        def forward(b: Value, *rest: Value) -> Sequence[Value]:
            operands, known = rest[:count], rest[-1] if given else None
            x = self.solution(b, *operands, is_transposed=is_transposed, known=known)
            return [x, x, *operands]

        def backward(x: Value, *rest: Value) -> Sequence[Value]:
            operands, cotangent = rest[:count], rest[count]
            y = self.solution(cotangent, *operands, is_transposed=not is_transposed)
            right, left = (y, x) if is_transposed else (x, y)
            product = ir.build(lambda *inputs: [self.multiply(*inputs)], types)
            _, pull = transforms.vjp(product, [right, *operands], [False, *inexact], [True])
            return [y, *pick(map(dense, pull([-left])[1:], operands), inexact)]

        def lazily(function: Callable[..., Sequence[Value]], *more: ir.Type) -> Callable[[], Graph]:
            return functools.cache(lambda: ir.build(function, [*types, *more, *types_of(given)]))

        rules = lazily(forward), lazily(backward, b.type)
        return transforms.custom_vjp(lazily(value)(), *rules, [b, *operands, *given], len(given))[0]
