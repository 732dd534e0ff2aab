"""Short polynomials that are as good as a power series, over a short range, to the last bit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from rlx.kernels.numbers import Number, apply

#: Every series here has converged far past double precision by this many terms.
TERMS = 32
#: The terms that are left out may add up to this many ulp of one.
TOLERANCE = Fraction(1, 4)

#: Gives the coefficient of each power.
Series = Callable[[int], Fraction]


def series(x: Number, coefficient: Series, low: float, high: float, weight: float) -> Number:
    """The sum of `coefficient(k) * x**k`, for `x` from `low` to `high`.

    An error in it is at most `weight` times as large, relative to the result that it goes into.
    """
    allowed = TOLERANCE * Fraction(float(np.finfo(x.dtype).eps)) / Fraction(weight)
    found = _economised(coefficient, Fraction(low), Fraction(high), allowed)
    # The even and the odd powers are two chains, which a processor works on side by side.
    square = x * x
    even, odd = (
        functools.reduce(lambda total, c: apply("fma", total, square, c), found[k::2][::-1])  # type: ignore[arg-type,return-value]
        for k in range(2)
    )
    return apply("fma", odd, x, even)


@functools.cache
def _economised(
    coefficient: Series, low: Fraction, high: Fraction, allowed: Fraction
) -> list[float]:
    """Take away the highest power by a Chebyshev polynomial, for as long as that changes little."""
    low, high = (x.limit_denominator(1000) for x in (low, high))
    terms = [coefficient(k) for k in range(TERMS)]
    while abs(terms[-1]) * max(-low, high) ** (len(terms) - 1) < allowed / 1000:
        terms.pop()
    slope, offset = 2 / (high - low), (low + high) / (low - high)
    zero, chebyshev = Fraction(0), [[Fraction(1)], [offset, slope]]
    while len(chebyshev) < len(terms):
        before, last = chebyshev[-2:]
        parts = zip([*last, zero], [zero, *last], [*before, zero, zero])
        chebyshev.append([2 * (offset * a + slope * b) - c for a, b, c in parts])
    while len(terms) > 2:
        highest = chebyshev[len(terms) - 1]
        amount = terms[-1] / highest[-1]
        if (allowed := allowed - abs(amount)) < 0:
            break
        terms = [a - amount * b for a, b in zip(terms[:-1], highest)]
    return [float(x) for x in terms]
