"""Constant powers and divisors. On a GPU `pow` takes 100 instructions, and a division 10."""

from __future__ import annotations

import math

from rlx.ir import Node
from rlx.ir.types import BOOL, FLOAT32, FLOAT64
from rlx.lower.nests import scalars, views
from rlx.lower.nests.block import Block
from rlx.lower.nests.scalars import Apply, Literal
from rlx.lower.nests.terms import Term

#: The most factors of a power that is multiplied out. Each adds up to half an ulp to its error.
MAX_FACTORS = 12
#: A reciprocal square root is an ulp out to begin with, so it may be a factor this often.
MAX_ROOTS = 5


def _constant(x: Term) -> float:
    return float(x.value) if isinstance(x, Literal) and x.dtype in (FLOAT32, FLOAT64) else math.nan


def lower_power(block: Block, node: Node) -> list[Term]:
    x, exponent = map(block.term, node.inputs)
    power, dtype = _constant(exponent), x.dtype
    if power % 1 == 0 and 2 <= abs(power) <= MAX_FACTORS:
        y = _product(x, int(abs(power)))
        return [y if power > 0 else Apply("divide", dtype, scalars.literal(1, dtype), y)]
    if power % 1 == 0.5 and 1 < abs(2 * power) <= MAX_ROOTS:
        # Unlike a root, a power takes minus infinity and minus zero as positive.
        is_infinite = Apply("equal", BOOL, x, scalars.literal(-math.inf, dtype))
        x = scalars.where(is_infinite, scalars.literal(math.inf, dtype), x)
        if power > 0:
            y = Apply("multiply", dtype, _product(x, int(power)), Apply("sqrt", dtype, x))
        else:
            y = _product(Apply("rsqrt", dtype, x), int(-2 * power))
        return [Apply("absolute", dtype, y)]
    return [views.pointwise(block, node)]


def _product(x: Term, count: int) -> Term:
    if count == 1:
        return x
    half = _product(x, count // 2)
    square = Apply("multiply", x.dtype, half, half)
    return Apply("multiply", x.dtype, square, x) if count % 2 else square


def lower_divide(block: Block, node: Node) -> list[Term]:
    """The reciprocal of a power of two is exact, unless it is out of range."""
    x, divisor = map(block.term, node.inputs)
    fraction, exponent = math.frexp(_constant(divisor))
    if abs(fraction) == 0.5 and abs(exponent) < 100:
        return [Apply("multiply", x.dtype, x, scalars.literal(1 / _constant(divisor), x.dtype))]
    return [views.pointwise(block, node)]
