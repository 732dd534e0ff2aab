"""Truncated power series in a small positive `t`, with rational exponents.

Coefficients are numbers as far as possible, so that most of a series costs nothing at run time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import kind

Exponent = Fraction | float

#: A series is cut short after this many terms, whatever their exponents.
MOST_TERMS = 10


class Term(NamedTuple):
    """`number`, times `value` if there is one."""

    number: float
    value: Value | None = None

    def emit(self, dtype: np.dtype) -> Value:
        if self.value is None:
            return ir.constant(self.number, dtype)
        return self.value if self.number == 1 else self.value * self.number

    def times(self, other: Term) -> Term:
        a, b = self.value, other.value
        return Term(self.number * other.number, a * b if a and b else a or b)

    def plus(self, other: Term) -> Term:
        if self.value is other.value:
            return Term(self.number + other.number, self.value)
        like = self.value or other.value
        assert like
        return Term(1, self.emit(like.dtype) + other.emit(like.dtype))

    def power(self, exponent: float) -> Term:
        if self.value is None:
            return Term(float(np.power(float(self.number), exponent)))
        if exponent == -1:
            return Term(Term(self.number).power(-1).number, 1 / self.value)
        return Term(1, ops.power(self.emit(self.value.dtype), exponent))


ZERO, ONE = Term(0), Term(1)


def term_of(x: Value, resolve: Callable[[Value], Value] = lambda x: x) -> Term:
    """`x` with its constant factors taken out, so that multiples of one value can cancel."""
    x = resolve(x)
    if (number := ir.uniform(x)) is not None:
        return Term(int(number) if kind(x.dtype) in "iu" else float(number))
    if kind(x.dtype) == "f" and x.op in (ops.negative, ops.multiply):
        factors = [resolve(y) for y in x.inputs]
        if x.op is ops.negative:
            return term_of(factors[0], resolve).times(Term(-1))
        for constant, other in (factors, factors[::-1]):
            if number := ir.uniform(constant):
                return term_of(other, resolve).times(Term(float(number)))
    return Term(1, x)


class Series(NamedTuple):
    """The sum of `term * t**exponent`, plus `logs * log(t)`, plus something of size `t**order`."""

    terms: dict[Fraction, Term]
    order: Exponent = math.inf
    logs: float = 0

    @property
    def lead(self) -> Exponent:
        return min(self.terms, default=self.order)

    @property
    def constant(self) -> Term:
        return self.terms.get(Fraction(0), ZERO)

    @property
    def is_bounded(self) -> bool:
        return self.lead >= 0 and self.order > 0 and not self.logs

    @property
    def is_constant(self) -> bool:
        return self.is_bounded and self.order == math.inf and not any(self.terms)

    def change(self) -> Series:
        """All but the constant."""
        return self._replace(terms={e: x for e, x in self.terms.items() if e})

    def times(self, factor: Term, shift: Fraction = Fraction(0)) -> Series:
        """The product with `factor * t**shift`."""
        if not factor.number:
            return Series({})
        if self.logs and (factor.value or shift):
            return UNKNOWN
        terms = {e + shift: x.times(factor) for e, x in self.terms.items()}
        return Series(terms, self.order + shift, self.logs and self.logs * factor.number)

    def derivative(self) -> Series:
        terms = {e - 1: x.times(Term(float(e))) for e, x in self.terms.items() if e}
        return Series(terms, self.order - 1)

    def integral(self) -> Series:
        """From zero."""
        if self.lead <= -1:
            return UNKNOWN
        terms = {e + 1: x.times(Term(float(1 / (e + 1)))) for e, x in self.terms.items()}
        return Series(terms, self.order + 1)


UNKNOWN = Series({}, -math.inf)


def constant(term: Term) -> Series:
    return Series({Fraction(0): term} if term.number else {})


def select(mask: Term, a: Series, b: Series, dtype: np.dtype) -> Series:
    if mask.value is None:
        return a if mask.number else b
    if a.logs or b.logs:
        return UNKNOWN
    order, terms = min(a.order, b.order), {}
    for exponent in sorted(e for e in {*a.terms, *b.terms} if e < order):
        x, y = a.terms.get(exponent, ZERO), b.terms.get(exponent, ZERO)
        same = x == y
        terms[exponent] = (
            x if same else Term(1, ops.where(mask.value, *(z.emit(dtype) for z in (x, y))))
        )
    return Series(terms, order)


class Arithmetic(NamedTuple):
    """Sums and products that drop the terms from `t**cap` on, all but a leading one."""

    cap: Exponent
    #: A coefficient that cancels to within this share of its parts is zero.
    rounding: float

    def add(self, a: Series, b: Series) -> Series:
        order = min(a.order, b.order, *sorted({*a.terms, *b.terms})[MOST_TERMS:])
        terms = {e: x for e, x in a.terms.items() if e < order}
        for exponent, term in b.terms.items():
            if exponent < order:
                total = terms[exponent].plus(term) if exponent in terms else term
                noise = self.rounding * abs(term.number) if exponent else 0
                if total.value is term.value and abs(total.number) <= noise:
                    terms.pop(exponent, None)
                else:
                    terms[exponent] = total
        return Series(terms, order, a.logs + b.logs)

    def subtract(self, a: Series, b: Series) -> Series:
        return self.add(a, b.times(Term(-1)))

    def multiply(self, a: Series, b: Series) -> Series:
        if a.is_constant or b.is_constant:
            return b.times(a.constant) if a.is_constant else a.times(b.constant)
        if a.logs or b.logs or UNKNOWN in (a, b):
            return UNKNOWN
        lead, order = a.lead + b.lead, min(a.order + b.lead, b.order + a.lead)
        exponents = (i + j for i in a.terms for j in b.terms)
        total = Series({}, min([order, *(e for e in exponents if e >= self.cap and e > lead)]))
        for shift, term in a.terms.items():
            kept = {e: x for e, x in b.terms.items() if e + shift < total.order}
            total = self.add(total, Series(kept).times(term, shift))
        return total

    def power(self, x: Series, exponent: Fraction) -> Series:
        """By the binomial theorem, once the leading term is divided out."""
        if x.logs or not x.terms:
            return x if x == Series({}) and exponent > 0 else UNKNOWN
        lead = min(x.terms)
        first, shift = x.terms[lead], lead * exponent
        rest = Series({e: y for e, y in x.terms.items() if e > lead}, x.order)
        rest = rest.times(first.power(-1), -lead) if rest.terms else rest.times(ONE, -lead)
        inner, total, step = self._replace(cap=self.cap - shift), constant(ONE), constant(ONE)
        count = 0
        while step.terms and step.lead + rest.lead < min(inner.cap, total.order):
            step = inner.multiply(step, rest).times(Term(float((exponent - count) / (count + 1))))
            total, count = inner.add(total, step), count + 1
        if exponent != count:
            total = inner.add(total, Series({}, step.lead + rest.lead))
        factor = first.power(float(exponent))
        return UNKNOWN if math.isnan(factor.number) else total.times(factor, shift)
