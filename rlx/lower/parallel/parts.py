"""A total that is kept in parts: what each part starts from, and how they are combined."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, INT64, kind
from rlx.lower.nests import scalars
from rlx.lower.nests.block import assign, local, read
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.plan import Best, Count, Mark, Store, Sum, Total
from rlx.lower.nests.reductions import widen
from rlx.lower.nests.scalars import Reduce
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term

#: The date of a best value that no trip has replaced.
NEVER = scalars.literal(ops.NO_LIMIT, INT64)


def first_value(total: Total, buffer: Buffer, at: Index) -> Term:
    """What a part of a total starts from."""
    if isinstance(total, Sum):
        return scalars.neutral(total.combine, buffer.element)
    if isinstance(total, Best) and total.is_dated and buffer is total.followers[0]:
        return NEVER
    if isinstance(total, Best) and _last_wins(total):
        # A part that kept the total's first value would pass it off as a later find.
        return scalars.identity(_extreme(total), buffer.element)
    return scalars.load(buffer, at)


def _last_wins(total: Best) -> bool:
    return total.test == "less_equal"


def _extreme(total: Best) -> Op:
    return ops.minimum if total.is_least else ops.maximum


def beats(total: Best, new: Term, old: Term) -> Term:
    return scalars.apply(total.test, BOOL, *((new, old) if total.is_least else (old, new)))


def dated(loop: Count) -> Count:
    """`loop`, noting which trip found each best value. Of equal ones, the least date wins.

    That matters if the value has followers, or is a float: `0.0` and `-0.0` are equal.
    """
    totals, body, private = list(loop.totals or ()), [*loop.blocks[0]], {*loop.private}
    for i, total in enumerate(totals):
        if not isinstance(total, Best) or total.is_dated:
            continue
        if total.followers or kind(total.buffer.element) == "f":
            before, date = local(total.buffer.element), local(INT64)
            old, best, trip = (read(x, ()) for x in (before, total.buffer, loop.variable))
            is_new, end = beats(total, best, old), []
            if _last_wins(total):
                # Each trip starts afresh, or one that finds nothing would seem to find a tie.
                body.insert(0, assign(total.buffer, (), first_value(total, total.buffer, of(0))))
                end.append(assign(total.buffer, (), scalars.where(is_new, best, old)))
                trip = scalars.apply("negative", INT64, trip)
            new = scalars.where(is_new, trip, read(date, ()))
            body = [assign(before, (), best), *body, assign(date, (), new), *end]
            totals[i] = replace(total, followers=(date, *total.followers), is_dated=True)
            private.add(before)
    return replace(loop, blocks=(tuple(body),), private=frozenset(private), totals=tuple(totals))


def folded(total: Total, parts: Mapping[Buffer, Term], variable: Variable) -> list[Store]:
    """The stores that bring into a `dated` total of one number its `parts` along `variable`."""

    def over(combine: Op, x: Term) -> Term:
        wide, combine = widen(x, combine)
        return scalars.cast(Reduce(combine, wide, variable, None), x.dtype)

    def equal(a: Term, b: Term) -> Term:
        return scalars.apply("equal", BOOL, a, b)

    def chosen(wins: Term, x: Term) -> Term:
        return _as_bits(over(ops.bitwise_or, scalars.or_zero(wins, _bits(x))), x.dtype)

    old, part = read(total.buffer, ()), parts[total.buffer]
    if isinstance(total, Sum):
        change = over(total.combine, part)
        if total.combine is ops.add and kind(old.dtype) == "f":
            # A reduction may start from zero, which would turn a sum of minus zeros into zero.
            nothing = scalars.neutral(ops.add, old.dtype)
            is_nothing = over(ops.bitwise_and, equal(_bits(part), _bits(nothing)))
            change = scalars.where(is_nothing, nothing, change)
        new = [scalars.apply(total.combine.name, old.dtype, old, change)]
    elif isinstance(total, Mark):
        new = [scalars.where(over(ops.bitwise_or, equal(part, total.value)), total.value, old)]
    else:
        new = [over(_extreme(total), part)]
        if total.is_dated:
            dates, *others = (parts[x] for x in total.followers)
            date = over(ops.minimum, scalars.where(equal(part, new[0]), dates, NEVER))
            wins = equal(dates, date)
            new = [chosen(wins, part), date, *(chosen(wins, x) for x in others)]
        if _last_wins(total):
            new[0] = scalars.where(beats(total, new[0], old), new[0], old)
    return [Store(x, of(0), value, frozenset()) for x, value in zip(total.buffers, new)]


def _bits(x: Term) -> Term:
    return _as_bits(x, np.dtype(f"i{x.dtype.itemsize}"))


def _as_bits(x: Term, dtype: np.dtype) -> Term:
    return scalars.apply("cast" if {x.dtype.kind, dtype.kind} <= {*"biu"} else "bitcast", dtype, x)


def as_change(store: Store, total: Total) -> Store:
    """A store to an array of totals, with just what it adds as its value."""
    assert isinstance(total, Sum)
    neutral = first_value(total, store.buffer, of(0))
    (change,) = replace_loads([store.value], [store.buffer], lambda _: neutral)
    return replace(store, value=change, combine=total.combine)
