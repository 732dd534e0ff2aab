"""What can be proved about integers: a range, and for int64 scalars an affine form."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from rlx.ir import ops
from rlx.ir.compose import index
from rlx.ir.graph import Constant, Value
from rlx.ir.types import INT64, Type, kind, limits

Bounds = tuple[int, int]

#: How far back an analysis follows operands. Index arithmetic is shallow; Python's stack is too.
_DEPTH = 40
#: An affine form is kept only while its numbers, and its count of terms, are below these.
_NUMBER_LIMIT, _TERM_LIMIT = 1 << 40, 8


#: How many minima and maxima in one sum are taken apart.
_CASES = 2


class Affine(NamedTuple):
    """`offset + sum(coefficient * value)`."""

    terms: dict[Value, int]
    offset: int

    def plus(self, other: Affine, times: int = 1) -> Affine:
        terms = dict(self.terms)
        for value, coefficient in other.terms.items():
            terms[value] = terms.get(value, 0) + times * coefficient
        return Affine({x: c for x, c in terms.items() if c}, self.offset + times * other.offset)

    def emit(self) -> Value | int:
        """The value, spelled the same way for equal forms so that they share a node."""
        total = None
        for value, coefficient in sorted(self.terms.items(), key=lambda term: -term[1]):
            term = value if coefficient == 1 else value * coefficient
            total = term if total is None else total + term
        return self.offset if total is None else total + self.offset if self.offset else total

    def replaced(self, x: Value, new: Affine) -> Affine:
        return self.plus(Affine({x: 1}, 0), -self.terms[x]).plus(new, self.terms[x])


_ZERO = Affine({}, 0)


class _Last(NamedTuple):
    """`step` times a trip is at most `form`, in which any other trip has a lesser `age`."""

    age: int
    step: int
    form: Affine
    limit: Value | int


_ages = itertools.count()


def affine(x: Value | int, depth: int = _DEPTH) -> Affine:
    if not isinstance(x, Value):
        return Affine({}, x)
    if isinstance(x, Constant):
        return Affine({}, int(x.array))
    if "affine" not in x.cache:
        form = Affine({x: 1}, 0)
        if depth and x.op in (ops.add, ops.subtract, ops.multiply, ops.negative):
            a, b = [_ZERO, *(affine(operand, depth - 1) for operand in x.inputs)][-2:]
            if x.op is not ops.multiply:
                form = a.plus(b, 1 if x.op is ops.add else -1)
            elif not (a.terms and b.terms):
                form = _ZERO.plus(a, b.offset) if a.terms else _ZERO.plus(b, a.offset)
        tame = all(abs(n) < _NUMBER_LIMIT for n in (form.offset, *form.terms.values()))
        x.cache["affine"] = form if tame and len(form.terms) < _TERM_LIMIT else Affine({x: 1}, 0)
    return x.cache["affine"]


def linear(*terms: tuple[int, Value | int]) -> Value | int:
    """The sum of `coefficient * value` over `terms`; an int if the values cancel."""
    total = _ZERO
    for coefficient, value in terms:
        total = total.plus(affine(value), coefficient)
    return total.emit()


def same(a: Value | int, b: Value | int) -> bool:
    """Whether two integers are provably equal."""
    return a is b or affine(a) == affine(b)


def assume(x: Value, low: int, high: int) -> Value:
    """Record that `low <= x <= high` wherever `x` is used."""
    x.cache["bounds"] = low, high
    return x


def narrowed(x: Value, low: int, high: int) -> Value:
    """`x` with a range that holds only here. Equal sums share a node, so it gets a new one."""
    same = assume(ops.maximum(x, low), low, high)
    if max(map(abs, bounds(x))) < _NUMBER_LIMIT:
        same.cache["same"] = affine(x)
    return same


def assume_trip(trip: Value, limit: Value | int) -> Value:
    """Record that `trip` counts the trips of a loop that stops at `limit`."""
    # There is no trip at all where a limit has been replaced by zero.
    while isinstance(limit, Value) and limit.op in (ops.maximum, ops.where):
        if not isinstance(least := limit.inputs[-1], Constant) or least.array > 0:
            break
        limit = limit.inputs[-2]
    step = 1
    if isinstance(limit, Value) and limit.op is ops.floor_divide:
        dividend, divisor = limit.inputs
        if isinstance(divisor, Constant) and divisor.array > 0:
            step = int(divisor.array)
    span = affine(limit if step == 1 else dividend)
    if span.terms and _is_tame(span):
        trip.cache["last"] = _Last(next(_ages), step, span.plus(Affine({}, step), -1), limit)
    return assume(trip, 0, max(bounds(limit)[1] - 1, 0))


def bounds(x: Value | int, depth: int = _DEPTH) -> Bounds:
    """The least and the greatest value that any element of an integer `x` can have."""
    if not isinstance(x, Value):
        return x, x
    if "bounds" not in x.cache:
        least, greatest = map(int, limits(x.dtype))
        found = _derive_bounds(x, depth - 1) if depth and x.type.size else None
        fits = found and least <= found[0] and found[1] <= greatest
        x.cache["bounds"] = found if fits else (least, greatest)
    return x.cache["bounds"]


def _corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    results = [function(x, y) for x in a for y in b]
    return min(results), max(results)


_MONOTONE = {
    ops.add: int.__add__,
    ops.subtract: int.__sub__,
    ops.multiply: int.__mul__,
    ops.maximum: max,
    ops.minimum: min,
}


def exact_bounds(op: object, a: Bounds, b: Bounds) -> Bounds:
    """The range of a sum, difference or product, had integers no limit."""
    return _corners(_MONOTONE[op], a, b)  # type: ignore[index, arg-type]


def _bounds_of_sum(form: Affine, depth: int, cases: int) -> Bounds:
    """The two sides of a few minima and maxima are tried apart, as they may cancel other terms.

    That shows how long `range(max(0, i - 3), min(n, i + 4))` is.
    """
    ranges = [sorted(c * end for end in bounds(v, depth)) for v, c in form.terms.items()]
    low, high = (form.offset + sum(r[end] for r in ranges) for end in (0, 1))
    if len(form.terms) > 1 and (x := next((v for v in form.terms if "same" in v.cache), None)):
        least, greatest = _bounds_of_sum(form.replaced(x, x.cache["same"]), depth, cases)
        return max(low, least), min(high, greatest)
    if trips := [v for v in form.terms if "last" in v.cache]:
        # An inner loop's limit may cancel the other terms, as in `i - n` for `i` in `range(n)`.
        trip = max(trips, key=lambda v: v.cache["last"].age)
        weight, (_, step, last, limit) = form.terms[trip], trip.cache["last"]
        if limit in form.terms:  # A quotient cancels itself, as in `i - n // 2`.
            step, last = 1, Affine({limit: 1}, -1)
        if len(form.terms) > 1 and not weight % step:
            first = form.replaced(trip, _ZERO)
            ends = [
                _bounds_of_sum(x, depth, cases) for x in (first, first.plus(last, weight // step))
            ]
            low, high = max(low, ends[weight < 0][0]), min(high, ends[weight > 0][1])
    rests = (v for v in form.terms if v.op is ops.remainder and bounds(v.inputs[1], depth)[0] > 0)
    if cases and len(form.terms) > 1 and (x := next(rests, None)) and _is_tame(affine(x.inputs[1])):
        # A remainder is less than its divisor, which may cancel another term.
        last = form.replaced(x, affine(x.inputs[1]).plus(Affine({}, 1), -1))
        least, greatest = _bounds_of_sum(last, depth, cases - 1)
        low, high = (low, min(high, greatest)) if form.terms[x] > 0 else (max(low, least), high)
    extremes = (v for v in form.terms if v.op in (ops.minimum, ops.maximum))
    if cases and len(form.terms) > 1 and (x := next(extremes, None)):
        weight = form.terms[x]
        sides = [form.replaced(x, affine(y)) for y in x.inputs]
        if all(_is_tame(affine(y), depth) for y in x.inputs):
            pick = min if (x.op is ops.minimum) == (weight > 0) else max
            lows, highs = zip(*(_bounds_of_sum(y, depth, cases - 1) for y in sides))
            low, high = max(low, pick(lows)), min(high, pick(highs))
    return low, high


def _is_tame(form: Affine, depth: int = _DEPTH) -> bool:
    """Whether a sum stays so small that it cannot have wrapped round."""
    return max(map(abs, _bounds_of_sum(form, depth, 0))) < _NUMBER_LIMIT


def _derive_bounds(x: Value, depth: int) -> Bounds | None:
    if isinstance(x, Constant):
        return int(x.array.min()), int(x.array.max())
    if x.type == Type(INT64) and x not in (form := affine(x)).terms:
        return _bounds_of_sum(form, depth, _CASES)
    return from_operands(x, lambda operand: bounds(operand, depth))


def from_operands(x: Value, range_of: Callable[[Value], Bounds]) -> Bounds | None:
    """The range of `x` from those of its operands, had integers no limit."""

    def of(operand: int) -> Bounds:
        return range_of(x.inputs[operand])

    if x.op in _MONOTONE:
        return exact_bounds(x.op, of(0), of(1))
    if x.op is ops.floor_divide and of(1)[0] > 0:
        return _corners(int.__floordiv__, of(0), of(1))
    if x.op is ops.remainder and of(1)[0] > 0:
        return 0, of(1)[1] - 1
    if x.op is ops.where:
        return min(of(1)[0], of(2)[0]), max(of(1)[1], of(2)[1])
    if x.op is ops.iota or x.op is ops.argsort:
        return 0, x.shape[-1] - 1
    if x.op in (ops.broadcast, ops.reshape, ops.permute):
        return of(0)
    if x.op in (ops.window, ops.gather):
        padded = x.op is ops.gather or x.attrs["overhang"]
        return (min(of(0)[0], 0), max(of(0)[1], 0)) if padded else of(0)
    if x.op is ops.cast and kind(x.inputs[0].dtype) in "biu":
        return of(0)
    if x.op is ops.reduce and x.inputs[0].type.size:
        count = x.inputs[0].type.size // x.type.size
        factor = {ops.add: count, ops.maximum: 1, ops.minimum: 1}.get(x.attrs["combine"])
        return None if factor is None else (factor * of(0)[0], factor * of(0)[1])
    return None


def clamp(x: Value | int, low: Value | int | None, high: Value | int | None) -> Value | int:
    """`min(max(x, low), high)`, without the steps that provably change nothing."""
    for limit, sign, limiter in ((low, 1, ops.maximum), (high, -1, ops.minimum)):
        if limit is not None:
            least, greatest = sorted(sign * end for end in gap(x, limit))
            if least < 0:
                x = limit if greatest <= 0 else limiter(index(x), index(limit))
    return x


def gap(a: Value | int, b: Value | int) -> Bounds:
    """The range of `a - b`."""
    low, high = exact_bounds(ops.subtract, bounds(a), bounds(b))
    if any(isinstance(x, Value) and x.type != Type(INT64) for x in (a, b)):
        return low, high
    form = affine(a).plus(affine(b), -1)
    # Terms cancel only modulo 2**64, which is exact while neither side may have wrapped.
    if not form.terms and high - low < 1 << 62:
        return form.offset, form.offset
    if low < high < low + _NUMBER_LIMIT and _is_tame(affine(a)) and _is_tame(affine(b)):
        least, greatest = _bounds_of_sum(form, _DEPTH, _CASES)
        return max(low, least), min(high, greatest)
    return low, high
