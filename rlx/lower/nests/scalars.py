"""Scalar expressions: what a kernel computes for one point of its loop space.

The classes are the data. The functions build them, and fold what the operands decide.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT64, complex_dtype, kind
from rlx.lower.nests.index import Dynamic, Index, Variable, of
from rlx.lower.nests.terms import Buffer, Term

#: Integer arithmetic within this magnitude becomes index arithmetic, which is 32 bits wide.
SMALL_INTEGER = 1 << 30


class Literal(Term):
    def __init__(self, dtype: np.dtype, bits: bytes) -> None:
        super().__init__()
        self.dtype, self.value = dtype, np.frombuffer(bits, dtype)[0]


class Position(Term):
    """An index as an int64."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.dtype, self.index = INT64, index


class Negative(Term):
    """Whether an index is below zero."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.dtype, self.index = BOOL, index


class Load(Term):
    """An element of a buffer, or zero without touching memory where `mask` is false."""

    def __init__(self, buffer: Buffer, offset: Index, mask: Term) -> None:
        super().__init__(offset, mask)
        self.dtype, self.buffer, self.offset, self.mask = buffer.element, buffer, offset, mask
        self.buffers |= {buffer}

    @property
    def is_inside(self) -> bool:
        """Whether it would stay within its buffer even without its mask."""
        is_in_range = self.offset.low >= 0 and self.offset.high < self.buffer.length
        return is_in_range and not self.buffer.is_unpadded


class Apply(Term):
    """A pointwise op by name, or "fma". Halves are only ever moved, selected and converted."""

    def __init__(self, name: str, dtype: np.dtype, *operands: Term) -> None:
        super().__init__(*operands)
        self.name, self.dtype = name, dtype


class Reduce(Term):
    """`body` combined over `variable`, or only over this program's share if there is a `part`."""

    def __init__(self, combine: Op, body: Term, variable: Variable, part: Variable | None) -> None:
        super().__init__(body)
        self.dtype, self.combine, self.body = body.dtype, combine, body
        self.variable, self.part = variable, part
        self.free = self.free - {variable} | ({part} if part else set())


class Scan(Term):
    """`body` combined over `variable`, up to the current point."""

    def __init__(self, combine: Op, body: Term, variable: Variable) -> None:
        super().__init__(body)
        self.dtype, self.combine, self.body, self.variable = body.dtype, combine, body, variable
        self.free |= {variable}


class Dot(Term):
    """The sum of `left * right`, on tensor cores, over a `depth` variable for each.

    It varies with the variables of `tile`, even if its operands do not. That many `parts`, which
    are neighbours in the batch, each sum a share of the depth.
    """

    def __init__(
        self,
        left: Term,
        right: Term,
        depths: tuple[Variable, Variable],
        tile: tuple[Variable, ...],
        precision: str,
        parts: int,
    ) -> None:
        super().__init__(left, right)
        self.dtype, self.left, self.right = wide(left.dtype), left, right
        self.depths, self.tile, self.precision, self.parts = depths, tile, precision, parts
        self.free = self.free - set(depths) | set(tile)


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def literal(value: Any, dtype: np.dtype) -> Term:
    array = np.asarray(value, dtype)
    if kind(dtype) == "c":
        return pair(literal(array.real, array.real.dtype), literal(array.imag, array.real.dtype))
    return Literal(array.dtype, array.tobytes())


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)


def pair(real: Term, imaginary: Term) -> Term:
    """A complex number. It never reaches a kernel: its users take it apart."""
    return Apply("complex", complex_dtype(real.dtype), real, imaginary)


def position(index: Index) -> Term:
    return Position(index) if index.weights else literal(index.offset, INT64)


def as_index(x: Term) -> Index | None:
    """`x` as an index, if it is one."""
    if isinstance(x, Literal) and x.dtype == INT64:
        return of(int(x.value))
    return x.index if isinstance(x, Position) else None


def negative(index: Index) -> Term:
    if index.high < 0 or index.low >= 0:
        return TRUE if index.high < 0 else FALSE
    return Negative(index)


def within(index: Index, size: int) -> Term:
    """Whether `0 <= index < size`."""
    return both(apply("invert", BOOL, negative(index)), negative(index - size))


def both(a: Term, b: Term) -> Term:
    return apply("bitwise_and", BOOL, a, b)


def all_of(tests: Iterable[Term]) -> Term:
    return functools.reduce(both, tests, TRUE)


def parts(test: Term, connective: str) -> list[Term]:
    """The tests that "bitwise_and" or "bitwise_or" joins into `test`."""
    if isinstance(test, Apply) and test.name == connective:
        return [x for operand in test.operands for x in parts(operand, connective)]
    return [test]


def implies(mask: Term, test: Term) -> bool:
    return {*parts(test, "bitwise_and")} <= {*parts(mask, "bitwise_and")}


def bounded(x: Term, low: int, high: int) -> Index:
    """An index for an int64 that is known to lie in a range."""
    return as_index(x) or of(Dynamic(x, low, high))


def clamp(x: Term, low: int, high: int) -> Index:
    """`min(max(x, low), high)` for an int64."""
    raised = apply("maximum", INT64, x, literal(low, INT64))
    return bounded(apply("minimum", INT64, raised, literal(high, INT64)), low, high)


def load(buffer: Buffer, offset: Index, mask: Term = TRUE) -> Term:
    if buffer.length == 1 or mask is FALSE:
        return where(mask, Load(buffer, of(0), TRUE), literal(0, buffer.element))
    return Load(buffer, offset, mask)


def where(condition: Term, a: Term, b: Term) -> Term:
    return apply("where", a.dtype, condition, a, b)


def or_zero(condition: Term, x: Term) -> Term:
    return where(condition, x, literal(0, x.dtype))


def only_where(condition: Term, x: Term) -> Term:
    """`or_zero`, as a mask if `x` is a load."""
    if isinstance(x, Load) and not implies(x.mask, condition):
        return load(x.buffer, x.offset, both(x.mask, condition))
    return or_zero(condition, x)


def cast(x: Term, dtype: np.dtype) -> Term:
    if x.dtype == dtype:
        return x
    # As in NumPy, halves convert by way of float32, except that float64 rounds once to float16.
    is_direct = FLOAT32 in (x.dtype, dtype) or (x.dtype, dtype) == (FLOAT64, FLOAT16)
    if not is_direct and (x.dtype in HALVES or dtype in HALVES):
        return cast(cast(x, FLOAT32), dtype)
    if isinstance(x, Literal) and x.dtype in HALVES:
        return literal(x.value, dtype)
    return Apply("cast", dtype, x)


def narrowest(x: Term) -> Term:
    """`x`, or what it was merely widened from."""
    is_cast = isinstance(x, Apply) and x.name == "cast"
    return x.operands[0] if is_cast and x.operands[0].dtype.itemsize < x.dtype.itemsize else x


def apply(name: str, dtype: np.dtype, *operands: Term) -> Term:
    """The pointwise op `name`, with a result of `dtype`."""
    if name == "cast":
        return cast(operands[0], dtype)
    if folded := _fold_selection(name, *operands) or _fold_indices(name, *operands):
        return folded
    if operands[0].dtype in HALVES and name != "bitcast":
        # Rounding every step keeps a value the same whether it is stored or recomputed.
        return cast(apply(name, wide(dtype), *(cast(x, FLOAT32) for x in operands)), dtype)
    return Apply(name, dtype, *operands)


def _fold_selection(name: str, *operands: Term) -> Term | None:
    """Fold the ops that merely pick one of their operands."""
    match name, operands:
        case "where", (condition, a, b):
            if condition is FALSE:
                return b
            masked = isinstance(a, Load) and b is literal(0, b.dtype) and implies(a.mask, condition)
            return a if condition is TRUE or a is b or masked else None
        case (("bitwise_and" | "bitwise_or"), (a, b)):
            neutral, decisive = (TRUE, FALSE) if name == "bitwise_and" else (FALSE, TRUE)
            if a is neutral or b is decisive:
                return b
            return a if b is neutral or a is decisive or a is b else None
        case "equal", (a, b) if a is b and kind(a.dtype) == "i":
            return TRUE
        case "invert", (x,) if x in (TRUE, FALSE):
            return FALSE if x is TRUE else TRUE
        case "invert", (Apply(name="invert", operands=(x,)),):
            return x
        case (("real" | "imag"), (z,)):
            return z.operands[name == "imag"]
        case "stop_gradient", (x,):
            return x
    return None


def _fold_indices(name: str, *operands: Term) -> Term | None:
    """Keep arithmetic on indices as an index, where ranges are known and views can cancel it."""
    if name == "negative" and operands[0].dtype == INT64:
        name, operands = "subtract", (literal(0, INT64), *operands)
    if len(operands) != 2:
        return None
    a, b = map(as_index, operands)
    if name in ("less", "less_equal"):
        a, b = a or _beside(operands[0], b), b or _beside(operands[1], a)
    if not (a and b) or max(-a.low, a.high, -b.low, b.high) > SMALL_INTEGER:
        return None
    match name:
        case "less":
            return negative(a - b)
        case "less_equal":
            return negative(a - b - 1)
        case "add" | "subtract":
            result = a + b if name == "add" else a - b
        case "multiply":
            result = times(a, b)
        case "floor_divide" | "remainder" if not b.weights and b.offset > 0:
            result = a // b.offset if name == "floor_divide" else a % b.offset
        case "floor_divide" if b.low > 0 and a.low >= 0:
            result = of(Dynamic(Apply(name, INT64, *operands), 0, a.high // b.low))
        case "remainder" if b.low > 0:
            result = of(Dynamic(Apply(name, INT64, *operands), 0, b.high - 1))
        case "maximum" | "minimum":
            gap, pick = a - b, max if name == "maximum" else min
            if gap.low >= 0 or gap.high <= 0:
                return operands[(gap.low >= 0) != (name == "maximum")]
            extreme = Apply(name, INT64, *operands)
            result = of(Dynamic(extreme, pick(a.low, b.low), pick(a.high, b.high)))
        case _:
            return None
    return position(result) if max(-result.low, result.high) <= SMALL_INTEGER else None


def times(a: Index, b: Index) -> Index:
    if not (a.weights and b.weights):
        return a * b.offset if a.weights else b * a.offset
    # A common factor stays in sight, as it tells how the product is aligned.
    p, q = (math.gcd(x.offset, *x.weights.values()) for x in (a, b))
    if p * q > 1:
        return times(a // p, b // q) * (p * q)
    ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return of(Dynamic(Apply("multiply", INT64, Position(a), Position(b)), min(ends), max(ends)))


def _beside(x: Term, index: Index | None) -> Index | None:
    """An index that compares with `index` as `x` does, if `x` is steady while `index` moves."""
    is_bound = index and index.free and x.free.isdisjoint(index.free) and x.dtype == INT64
    return clamp(x, index.low - 1, index.high + 1) if index and is_bound else None


def accumulate(combine: Op, total: Term, x: Term) -> Term:
    """One step of a reduction. A sum takes a product in the same instruction."""
    is_product = isinstance(x, Apply) and x.name == "multiply" and kind(x.dtype) == "f"
    if combine is ops.add and is_product:
        return Apply("fma", x.dtype, *x.operands, total)
    return apply(combine.name, x.dtype, total, x)


def identity(combine: Op, dtype: np.dtype) -> Term:
    return literal(ops.identity(combine, dtype), dtype)


def neutral(combine: Op, dtype: np.dtype) -> Term:
    return literal(ops.neutral(combine, dtype), dtype)


def is_between(x: Term, start: int, stop: int) -> Term:
    """Whether `start <= x < stop`, for an int64."""
    after = apply("less_equal", BOOL, literal(start, INT64), x)
    return both(after, apply("less", BOOL, x, literal(stop, INT64)))
