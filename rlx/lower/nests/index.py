"""Integer arithmetic on loop variables, simplified so that chains of views cancel out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rlx import cache
from rlx.ir.types import Shape
from rlx.lower.nests.terms import Term

#: A sum may hold a number that has no known range, but has been checked to be a position. It is
#: taken to be no further from zero than this, since adding 2**63 to it would overflow.
_FARTHEST = 1 << 50

Function = TypeVar("Function", bound=Callable[..., Any])


def _remembered(function: Function) -> Function:
    """Nested indices share their parts, so working each out afresh would take exponential time."""
    remembering: Any = functools.lru_cache(1 << 14)(function)
    cache.on_clear(remembering.cache_clear)
    return remembering


class Atom(Term):
    """An integer that an `Index` cannot see into. It lies from `low` to `high`, both included."""

    low: int
    high: int


class Variable(Atom):
    """A loop variable, which counts from zero."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.name, self.size, self.low, self.high = name, size, 0, size - 1
        self.free = frozenset([self])


class Quotient(Atom):
    """The dividend is never negative, so truncating division gives the floor."""

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(dividend)
        self.dividend, self.divisor = dividend, divisor
        self.low, self.high = dividend.low // divisor, dividend.high // divisor


class Remainder(Atom):
    """The dividend is never negative."""

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(dividend)
        self.dividend, self.divisor, self.low, self.high = dividend, divisor, 0, divisor - 1


class Dynamic(Atom):
    """An int64 scalar expression whose range is known."""

    def __init__(self, value: Term, low: int, high: int) -> None:
        super().__init__(value)
        self.value, self.low, self.high = value, low, high


class _Weights(dict[Atom, int]):
    """Coefficients that keep their order for printing, and ignore it for equality."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class Index(Term):
    """`offset + sum(weight * atom)`. Build one with `linear` or with the operators."""

    def __init__(self, weights: _Weights, offset: int) -> None:
        super().__init__(*weights)
        self.weights, self.offset = weights, offset
        self.low = offset + sum(min(w * x.low, w * x.high) for x, w in weights.items())
        self.high = offset + sum(max(w * x.low, w * x.high) for x, w in weights.items())

    def __add__(self, other: Index | int) -> Index:
        return linear([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return linear([(self, 1), (other, -1)])

    def __mul__(self, factor: int) -> Index:
        return linear([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> Index:
        return _remainder(self, divisor)


@_remembered
def _quotient(index: Index, divisor: int) -> Index:
    whole, rest = _divide(index, divisor)
    if rest.high < divisor:
        return whole
    if factored := _factor(rest, divisor):
        factor, coarse, _ = factored
        return whole + coarse // (divisor // factor)
    for atom, weight in rest.weights.items():
        if weight == 1 and isinstance(atom, Quotient):
            others = linear([(rest, 1), (atom, -1)])
            return whole + (atom.dividend + others * atom.divisor) // (atom.divisor * divisor)
        if isinstance(atom, Remainder) and rest is of(atom) and atom.divisor % divisor == 0:
            return whole + atom.dividend // divisor % (atom.divisor // divisor)
    return whole + of(Quotient(rest, divisor))


@_remembered
def _remainder(index: Index, divisor: int) -> Index:
    _, rest = _divide(index, divisor)
    if rest.high < divisor:
        return rest
    if factored := _factor(rest, divisor):
        factor, coarse, fine = factored
        return coarse % (divisor // factor) * factor + fine
    for atom, weight in rest.weights.items():
        if isinstance(atom, Remainder) and weight * atom.divisor % divisor == 0:
            return linear([(rest, 1), (atom, -weight), (atom.dividend, weight)]) % divisor
    return of(Remainder(rest, divisor))


def linear(parts: Iterable[tuple[Index | Atom | int, int]]) -> Index:
    """The sum of `part * factor`."""
    weights: dict[Atom, int] = {}
    offset = 0
    for part, factor in parts:
        if isinstance(part, Index):
            offset += part.offset * factor
            for atom, weight in part.weights.items():
                weights[atom] = weights.get(atom, 0) + weight * factor
        elif isinstance(part, int):
            offset += part * factor
        elif part.low == part.high:
            offset += part.low * factor
        else:
            weights[part] = weights.get(part, 0) + factor
    ordered = sorted((item for item in weights.items() if item[1]), key=lambda item: -abs(item[1]))
    return _rejoin_digits(Index(_Weights(ordered), offset))


@_remembered
def of(x: Atom | int) -> Index:
    return linear([(x, 1)])


def _rejoin_digits(index: Index) -> Index:
    """Turn `x // c * c + x % c` back into `x`, and likewise two neighbouring digits of `x`."""
    for low, weight in index.weights.items():
        if not isinstance(low, Remainder):
            continue
        for high, other in index.weights.items():
            if other != weight * low.divisor or not isinstance(high, Quotient | Remainder):
                continue
            above = low.dividend // low.divisor
            if list(above.weights.items()) == [(high, 1)]:
                joined = low.dividend - above.offset * low.divisor
            elif isinstance(high, Remainder) and above is high.dividend:
                joined = of(Remainder(low.dividend, low.divisor * high.divisor))
            else:
                continue
            return linear([(index, 1), (low, -weight), (high, -other), (joined, weight)])
    return index


def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """`whole` and `rest` with `index == whole * divisor + rest` and `0 <= rest.low < divisor`."""
    rest = linear([(index.offset, 1), *((x, w) for x, w in index.weights.items() if w % divisor)])
    carried = max(rest.low, rest.offset - _FARTHEST) // divisor
    whole = [(x, w // divisor) for x, w in index.weights.items() if w % divisor == 0]
    return linear([(carried, 1), *whole]), rest - carried * divisor


def _factor(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """A factor of `divisor` with `index == coarse * factor + fine` and `0 <= fine < factor`."""
    for weight in index.weights.values():
        if (factor := math.gcd(weight, divisor)) > 1:
            coarse, fine = _divide(index, factor)
            if fine.high < factor:
                return factor, coarse, fine
    return None


def axis_variables(shape: Shape) -> list[Variable]:
    """The variables over which an array of `shape` is written as an expression."""
    return [Variable(f"axis{axis}", size) for axis, size in enumerate(shape)]


def axes(shape: Shape) -> list[Index]:
    return [of(variable) for variable in axis_variables(shape)]


def ravel(position: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of an element."""
    return linear((index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(position))


def unravel(offset: Index, shape: Shape) -> list[Index]:
    """The element at a row-major offset."""
    return [offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


@_remembered
def stride(index: Index, variable: Variable) -> float:
    """How far `index` mostly moves for one step of `variable`; infinite if data decides."""
    total = 0.0
    for atom, weight in index.weights.items():
        if atom is variable:
            total += weight
        elif isinstance(atom, Remainder):
            total += weight * stride(atom.dividend, variable)
        elif isinstance(atom, Dynamic) and variable in atom.free and _moves(atom, variable):
            return math.inf
    return total


def _moves(atom: Dynamic, variable: Variable) -> bool:
    """Not so the start of a row of run-time width, if `variable` mostly counts within one row."""
    terms = (y for x in atom.value.operands for y in x.operands)
    return not all(isinstance(x, Index) and not stride(x, variable) for x in terms)


@_remembered
def disjoint(a: Index, b: Index) -> bool:
    """Whether `a` and `b` provably differ, even with their loop variables at different points."""
    if a.high < b.low or b.high < a.low:
        return True
    fixed_a, fixed_b = (
        linear([(index.offset, 1), *(item for item in index.weights.items() if not item[0].free)])
        for index in (a, b)
    )
    gap, moving_a, moving_b = fixed_a - fixed_b, a - fixed_a, b - fixed_b
    if gap.low + moving_a.low > moving_b.high or gap.high + moving_a.high < moving_b.low:
        return True
    # Two columns of a matrix interleave, but each keeps its own remainder.
    period = math.gcd(*moving_a.weights.values(), *moving_b.weights.values())
    return period > 1 and (gap.low - 1) // period == gap.high // period
