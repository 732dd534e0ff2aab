"""Checking an index once before a loop, where it moves by the same amount on every trip.

It is in range on all trips if it is on the first and the last. The checks, the clamps and the
test for a negative index then leave the body, and the plain sum that remains can be reasoned about.
That it is not negative is a guess. A call for which the guess is wrong is run again without it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlx.ir.types import BOOL, INT64
from rlx.lower.nests import scalars
from rlx.lower.nests.bounds import is_given
from rlx.lower.nests.index import Atom, Index, linear, of
from rlx.lower.nests.plan import Check, Count, Repeat, Step, each_step, with_terms
from rlx.lower.nests.scalars import FALSE, TRUE, Apply, Negative, parts
from rlx.lower.nests.substitute import rewrite_terms
from rlx.lower.nests.terms import Term, walk
from rlx.lower.parallel.forms import MAX_WEIGHT, Forms, all_terms

#: The least and the greatest value of each form, which is given without its constant.
Ranges = dict[Index, tuple[int, int]]


def with_checks_before(loop: Count) -> tuple[list[Check], Count]:
    """A check that fails unless the indices stay in range, and `loop` on the assumption."""
    ranges, gaps = _assumed(loop, Forms(loop))
    if not ranges:
        return [], loop
    old = Forms(loop)
    last = min(
        old.trip.high, *((high - low) // abs(old.slope(x)) for x, (low, high) in ranges.items())
    )
    forms = Forms(loop, last)
    ranges = {forms.of(x): span for x, span in ranges.items()}
    stop = scalars.clamp(loop.stop, 0, last + 1)
    holds = scalars.apply("less_equal", BOOL, loop.stop, scalars.literal(last + 1, INT64))
    gaps = [*map(forms.of, gaps)]
    for form, (low, high) in [*ranges.items(), *((x, (0, 2 * MAX_WEIGHT)) for x in gaps)]:
        first = form - of(forms.trip) * (slope := forms.slope(form))
        for end in (first, first + (stop - 1) * slope):
            holds = scalars.both(holds, _is_between(end, low, high))
    runs = scalars.apply("less", BOOL, scalars.literal(0, INT64), loop.stop)
    failed = scalars.both(runs, scalars.apply("invert", BOOL, holds))

    def simplified(terms: list[Term]) -> list[Term]:
        return rewrite_terms(
            terms,
            lambda x: loop.variable not in x.buffers,
            lambda x: _decided(x, forms, ranges, gaps),
        )

    def inside(step: Step) -> list[Step]:
        step = with_terms(step, simplified)
        return [] if isinstance(step, Check) and step.failed is FALSE else [step]

    body = each_step(loop.blocks[0], inside)
    checks = [] if failed is FALSE else [Check(failed)]
    return checks, replace(loop, stop=scalars.position(stop), blocks=(body,))


def _is_between(x: Index, low: int, high: int) -> Term:
    return scalars.is_between(scalars.position(x), low, high + 1)


def _assumed(loop: Count, forms: Forms) -> tuple[Ranges, list[Index]]:
    """The ranges outside which a check that every trip makes would fail, or an index wrap round.

    Where an index is checked against a run-time length, its range goes by the length's bound, and
    it is listed with a form that must not be negative.
    """
    limits: dict[Index, list[float]] = {}

    def require(gap: Index) -> None:
        """Note that `gap` is never negative."""
        sign = 1 if forms.slope(gap) > 0 else -1
        span = limits.setdefault((gap - gap.offset) * sign, [-math.inf, math.inf])
        span[sign < 0] = max(span[0], -gap.offset) if sign > 0 else min(span[1], gap.offset)

    failures = (x for check in _checks(loop.blocks[0]) for x in parts(check.failed, "bitwise_or"))
    checked = [gap for test in failures if (gap := _gap(test, forms)) and forms.slope(gap)]
    for x in walk(all_terms(loop.blocks[0]), lambda x: loop.variable not in x.buffers):
        gap = _gap(x.operands[0], forms) if _wraps(x) else None
        slope = forms.slope(gap) if gap else 0
        # Fixed sizes may show that an index does wrap round, as `x[i - 1]` does on the first trip.
        if (
            gap
            and slope
            and (gap - of(forms.trip) * slope).high >= 0
            and not _ends_below_zero(gap, loop, forms)
        ):
            checked.append(gap)
    loosened = {gap: _at_bounds(gap, forms) for gap in checked}
    for gap in loosened.values():
        require(gap)
    for form, span in limits.items():
        span[:] = max(span[0], _narrow(form.low)), min(span[1], _narrow(form.high))
    ranges = {
        x: (int(low), int(high))
        for x, (low, high) in limits.items()
        if 0 <= high - low < MAX_WEIGHT
    }
    ranged = {x * sign for x in ranges for sign in (1, -1)}
    return ranges, [x for x, y in loosened.items() if x is not y and y - y.offset in ranged]


def _at_bounds(gap: Index, forms: Forms) -> Index:
    """`gap` with each length at its most favourable, if it also has a term of unknown range."""
    steady = {x: weight for x, weight in gap.weights.items() if x is not forms.trip}
    lengths = linear(item for item in steady.items() if _is_length(item[0]))
    is_wide = any(x.high - x.low > MAX_WEIGHT for x in steady)
    return gap - lengths + lengths.high if is_wide else gap


def _is_length(x: Atom) -> bool:
    """Whether it is one of the caller's numbers, and has a range of its own."""
    return is_given(x) and x.high - x.low <= MAX_WEIGHT


def _narrow(end: int) -> float:
    """The end of a range, or infinity if it is so far out that the sum may have overflowed."""
    return end if abs(end) < MAX_WEIGHT else math.copysign(math.inf, end)


def _ends_below_zero(gap: Index, loop: Count, forms: Forms) -> bool:
    stop, slope = scalars.as_index(loop.stop), forms.slope(gap)
    return stop is not None and (gap + (stop - 1 - of(forms.trip)) * slope).high < 0


def _checks(steps: Sequence[Step]) -> Iterator[Check]:
    """Those outside branches. An inner loop is taken to make at least one trip."""
    for step in steps:
        if isinstance(step, Check):
            yield step
        elif isinstance(step, Count | Repeat):
            yield from _checks(step.blocks[0])


def _wraps(x: Term) -> bool:
    """Whether `x` has the form `i + length if i < 0 else i`."""
    if not (isinstance(x, Apply) and x.name == "where" and x.dtype == INT64):
        return False
    test, _, index = x.operands
    return test is scalars.apply("less", BOOL, index, scalars.literal(0, INT64))


def _gap(test: Term, forms: Forms) -> Index | None:
    """A form that is negative just where `test` holds."""
    if isinstance(test, Negative):
        return forms.of(test.index)
    if isinstance(test, Apply) and test.name in ("less", "less_equal"):
        a, b = test.operands
        # The difference of two unknown numbers may overflow.
        if a.dtype == INT64 and (scalars.as_index(a) or scalars.as_index(b)):
            return forms.of(a) - forms.of(b) - int(test.name == "less_equal")
    return None


def _decided(x: Term, forms: Forms, ranges: Ranges, gaps: Sequence[Index]) -> Term:
    """What `x` comes to, given `ranges`, and that no one of `gaps` is negative."""

    def span(form: Index) -> tuple[float, float]:
        for sign in (1, -1):
            if found := ranges.get((form - form.offset) * sign):
                low, high = sorted(sign * end + form.offset for end in found)
                return low, high
        return _narrow(form.low), _narrow(form.high)

    if isinstance(x, Index):
        return forms.of(x)
    if gap := _gap(x, forms):
        if gap in gaps:
            return FALSE
        low, high = span(gap)
        return (
            FALSE if low >= 0 and high < math.inf else TRUE if high < 0 and low > -math.inf else x
        )
    if isinstance(x, Apply) and x.name in ("maximum", "minimum") and x.dtype == INT64:
        low, high = span(forms.of(x.operands[0]) - forms.of(x.operands[1]))
        if (low >= 0 or high <= 0) and high - low < math.inf:
            return x.operands[(low >= 0) != (x.name == "maximum")]
    return x
