"""Terms with Python's operators, so that a formula over them reads as the mathematics does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx.ir.types import BOOL
from rlx.lower.nests import scalars
from rlx.lower.nests.scalars import Apply
from rlx.lower.nests.terms import Term


def _operator(name: str, *, reflected: bool = False) -> Callable[[Number, Operand], Number]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


@dataclass(frozen=True, eq=False)
class Number:
    term: Term

    @property
    def dtype(self) -> np.dtype:
        return self.term.dtype

    @property
    def bits(self) -> Number:
        """The same bits as an unsigned integer."""
        return self.view(np.dtype(f"u{self.dtype.itemsize}"))

    def like(self, value: Any) -> Number:
        """A constant of the same dtype."""
        return Number(scalars.literal(value, self.dtype))

    def view(self, dtype: np.dtype) -> Number:
        return Number(Apply("bitcast", dtype, self.term))

    def to(self, dtype: np.dtype) -> Number:
        return self if dtype == self.dtype else Number(Apply("cast", dtype, self.term))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("shift_up"), _operator("shift_down")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    equals, differs = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Number:
        return apply("negative", self)

    def __abs__(self) -> Number:
        return apply("absolute", self)

    def __invert__(self) -> Number:
        return apply("invert", self)


#: A Python number takes the dtype of the other operands.
Operand = Number | float


def _terms(*operands: Operand) -> list[Term]:
    dtype = next(x.dtype for x in operands if isinstance(x, Number))
    return [x.term if isinstance(x, Number) else scalars.literal(x, dtype) for x in operands]


def apply(name: str, *operands: Operand) -> Number:
    terms = _terms(*operands)
    is_test = name in ("less", "less_equal", "equal", "not_equal")
    return Number(Apply(name, BOOL if is_test else terms[0].dtype, *terms))


def where(condition: Number, a: Operand, b: Operand) -> Number:
    return Number(scalars.where(condition.term, *_terms(a, b)))


def fma(a: Operand, b: Operand, c: Operand) -> Number:
    """`a * b + c`, rounded once."""
    return apply("exact_fma", a, b, c)


def from_library(name: str, is_rare: Number | None, usual: Number, *operands: Number) -> Number:
    """`usual`, but where `is_rare` holds, or everywhere, what C's function `name` gives."""
    test = is_rare.term if is_rare else scalars.TRUE
    return Number(Apply(f"library {name}", usual.dtype, test, usual.term, *_terms(*operands)))
