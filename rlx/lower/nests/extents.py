"""Finding how far a loop must run when its operand is masked, as ragged arrays are."""

from __future__ import annotations

from rlx.ir.types import INT64
from rlx.lower.nests import scalars
from rlx.lower.nests.index import Variable, of
from rlx.lower.nests.scalars import Apply, Literal, Load, Negative
from rlx.lower.nests.terms import Term


def extent(x: Term, variable: Variable, neutral: Term) -> Term | None:
    """A scalar from which on, along `variable`, `x` is `neutral`."""
    assert isinstance(neutral, Literal)
    is_zero = neutral.value == 0
    if isinstance(x, Load):
        return _end(x.mask, variable) if is_zero else None
    if not isinstance(x, Apply):
        return None
    if x.name == "where":
        condition, _, other = x.operands
        is_masked = isinstance(other, Literal) and other.value == neutral.value
        return _end(condition, variable) if is_masked else None
    if x.name == "cast":
        return extent(x.operands[0], variable, neutral) if is_zero else None
    if x.name == "multiply" and is_zero:
        # Zero times infinity is not zero, so both factors must be masked.
        return farthest([extent(factor, variable, neutral) for factor in x.operands])
    return None


def farthest(ends: list[Term | None]) -> Term | None:
    """The greatest of some extents, if there are any and all are known."""
    result = ends[0] if ends else None
    for end in ends[1:]:
        if result is not end:
            result = scalars.apply("maximum", INT64, result, end) if result and end else None
    return result


def _end(condition: Term, variable: Variable) -> Term | None:
    """A scalar from which on `condition` is false."""
    if isinstance(condition, Negative):
        bound = of(variable) - condition.index
        return None if bound.free else scalars.position(bound)
    if not isinstance(condition, Apply):
        return None
    if condition.name == "bitwise_and":
        return next(filter(None, (_end(x, variable) for x in condition.operands[::-1])), None)
    if condition.name in ("less", "less_equal"):
        counter, end = condition.operands
        if counter is scalars.position(of(variable)) and not end.free:
            is_inclusive = condition.name == "less_equal"
            return scalars.position(scalars.clamp(end, -1, variable.size) + is_inclusive)
    return None
