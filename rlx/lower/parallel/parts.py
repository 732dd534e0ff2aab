"""A total that is kept in parts: what each part starts from, and how they are combined."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, INT64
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
        # Unlike zero, minus zero leaves any float that it is added to as it is.
        if total.combine is ops.add and buffer.element.kind == "f":
            return scalars.literal(-0.0, buffer.element)
        return scalars.identity(total.combine, buffer.element)
    is_date = isinstance(total, Best) and total.is_dated and buffer is total.followers[0]
    return NEVER if is_date else scalars.load(buffer, at)


def beats(total: Best, new: Term, old: Term) -> Term:
    return scalars.apply(total.test, BOOL, *((new, old) if total.is_least else (old, new)))


def dated(loop: Count) -> Count:
    """`loop`, noting which trip found each best value. Of equal ones, the earliest must win."""
    totals, body, private = list(loop.totals or ()), [*loop.blocks[0]], {*loop.private}
    for i, total in enumerate(totals):
        if isinstance(total, Best) and total.followers and not total.is_dated:
            before, date, best = local(total.buffer.element), local(INT64), read(total.buffer, ())
            is_new = beats(total, best, read(before, ()))
            new = scalars.where(is_new, read(loop.variable, ()), read(date, ()))
            body = [assign(before, (), best), *body, assign(date, (), new)]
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

    old, part = read(total.buffer, ()), parts[total.buffer]
    if isinstance(total, Sum):
        new = [scalars.apply(total.combine.name, old.dtype, old, over(total.combine, part))]
    elif isinstance(total, Mark):
        new = [scalars.where(over(ops.bitwise_or, equal(part, total.value)), total.value, old)]
    else:
        new = [over(ops.minimum if total.is_least else ops.maximum, part)]
        for x in total.followers[:1]:
            new.append(over(ops.minimum, scalars.where(equal(part, new[0]), parts[x], NEVER)))
        for x in total.followers[1:]:
            wins, bits = (
                equal(parts[total.followers[0]], new[1]),
                np.dtype(f"i{x.element.itemsize}"),
            )
            chosen = over(ops.bitwise_or, scalars.or_zero(wins, _as_bits(parts[x], bits)))
            new.append(_as_bits(chosen, x.element))
    return [Store(x, of(0), value, frozenset()) for x, value in zip(total.buffers, new)]


def _as_bits(x: Term, dtype: np.dtype) -> Term:
    return scalars.apply("cast" if {x.dtype.kind, dtype.kind} <= {*"biu"} else "bitcast", dtype, x)


def as_change(store: Store, total: Total) -> Store:
    """A store to an array of totals, with just what it adds as its value."""
    assert isinstance(total, Sum)
    neutral = first_value(total, store.buffer, of(0))
    (change,) = replace_loads([store.value], [store.buffer], lambda _: neutral)
    return replace(store, value=change, combine=total.combine)
