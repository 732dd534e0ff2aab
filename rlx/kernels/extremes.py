"""Keeping the place of a minimum or a maximum while looking for it, which spares a second pass.

A graph spells `argmin` as the least place whose element equals the minimum, or is NaN.
"""

from __future__ import annotations

from rlx.ir import ops
from rlx.ir.types import BOOL, INT64
from rlx.lower.nests import scalars
from rlx.lower.nests.bounds import is_by_lengths
from rlx.lower.nests.index import of
from rlx.lower.nests.scalars import Apply, Literal, Reduce
from rlx.lower.nests.terms import Term


def _is(x: Term, name: str) -> bool:
    return isinstance(x, Apply) and x.name == name


def choice_of(total: Reduce) -> Term:
    """What `total` combines, without the mask of a ragged axis. Padding is never the first hit."""
    body = total.body
    return body.operands[1] if _is(body, "where") and is_by_lengths(body.operands[0]) else body


def extreme_behind(total: Reduce) -> Reduce | None:
    """The minimum or the maximum whose place `total` is, if it is one."""
    if total.combine is not ops.minimum or not _is(choice_of(total), "where"):
        return None
    is_found, place, otherwise = choice_of(total).operands
    if place is not scalars.position(of(total.variable)) or not isinstance(otherwise, Literal):
        return None
    is_equal = is_found.operands[0] if _is(is_found, "bitwise_or") else is_found
    if not _is(is_equal, "equal") or otherwise.value < total.variable.high:
        return None
    x, extreme = is_equal.operands
    if not isinstance(extreme, Reduce) or extreme.combine not in (ops.minimum, ops.maximum):
        return None
    with_nans = scalars.apply("bitwise_or", BOOL, is_equal, _is_nan(x))
    is_whole = is_found is (with_nans if x.dtype.kind == "f" else is_equal)
    return extreme if is_whole and (extreme.body, extreme.variable) == (x, total.variable) else None


def _is_nan(x: Term) -> Term:
    return scalars.apply("not_equal", BOOL, x, x)


def next_place(total: Reduce, extreme: Reduce) -> Term:
    """One step of the search. `total` and `extreme` stand for what a thread has found so far."""
    x, place = extreme.body, choice_of(total).operands[1]
    pair = (extreme, x) if extreme.combine is ops.minimum else (x, extreme)
    keeps = scalars.apply("less_equal", BOOL, *pair)
    keeps = scalars.apply("bitwise_or", BOOL, keeps, _is_nan(extreme))
    # The first element counts even if it is no better than the identity.
    has_place = scalars.apply("less", BOOL, total, scalars.identity(ops.minimum, INT64))
    return scalars.where(scalars.both(keeps, has_place), total, place)
