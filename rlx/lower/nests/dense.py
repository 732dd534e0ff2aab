"""An array that has no padding is one long row, whatever the lengths of its axes.

Taken row by row, it would need a mask for each element, and no vector would be aligned.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rlx.lower.nests import scalars
from rlx.lower.nests.bounds import cutoffs
from rlx.lower.nests.digits import digits
from rlx.lower.nests.index import Dynamic, Index, Variable, linear, of
from rlx.lower.nests.plan import (
    Count,
    Nest,
    Step,
    Store,
    each_step,
    flatten,
    own_buffers,
    with_terms,
)
from rlx.lower.nests.scalars import FALSE, Apply, Load, Reduce, times
from rlx.lower.nests.spaces import Rows
from rlx.lower.nests.substitute import replace_loads, replace_terms, rewrite_terms, substitute
from rlx.lower.nests.terms import Buffer, Term, walk


def with_dense_totals(step: Step) -> Step:
    """`step`, in which no reduction passes over padding that its arrays do not have."""

    def is_padded(x: Term) -> bool:
        return not any(buffer.is_unpadded for buffer in x.buffers)

    def dense(terms: list[Term]) -> list[Term]:
        return rewrite_terms(terms, is_padded, lambda x: _dense(x) if isinstance(x, Reduce) else x)

    if not (isinstance(step, Nest) and isinstance(step.space, Rows)):
        return step
    # Totals that share their loads with a store are better left in step with that.
    has_totals_only = not any(step.space.column in x.lanes for x in step.stores)
    return with_terms(step, dense) if has_totals_only else step


def without_flat_copies(steps: Sequence[Step], given: Buffer, size: Index) -> Sequence[Step]:
    """`steps`, reading the `size` elements of an input where they lie instead of flattening it."""
    everything = [*flatten(steps)]
    writers = Counter(x.buffer for y in everything if isinstance(y, Nest) for x in y.stores)
    # Other steps take whole arrays, or keep totals in them.
    others = [own_buffers(x) for x in everything if not isinstance(x, Nest)]
    taken = {x for step in everything if isinstance(step, Count) for x in step.writes}.union(
        *others
    )

    def is_copy(store: Store) -> bool:
        x, copy = store.value, store.buffer
        if not (isinstance(x, Load) and scalars.implies(store.mask, x.mask)):
            return False
        is_plain = (x.buffer, x.offset) == (given, store.offset)
        is_own = copy.space == "arena" and writers[copy] == 1 and copy not in taken
        return is_plain and is_own and not store.combine and copy.type.dtype == given.type.dtype

    def load(x: Load) -> Term:
        exists = scalars.negative(x.offset - size)
        return scalars.load(given, x.offset, scalars.both(x.mask, exists))

    def direct(step: Step) -> list[Step]:
        step = with_terms(step, lambda terms: replace_loads(terms, copies, load))
        if not isinstance(step, Nest):
            return [step]
        stores = tuple(x for x in step.stores if x.buffer not in copies)
        return [replace(step, stores=stores)] * bool(stores)

    copies = {x.buffer for y in steps if isinstance(y, Nest) for x in y.stores if is_copy(x)}
    is_steady = given not in writers and given not in taken
    return each_step(steps, direct) if copies and is_steady else steps


def _dense(total: Reduce) -> Reduce:
    whole = total.variable
    (body,), axes = digits([total.body], whole)
    identity = scalars.identity(total.combine, total.dtype)
    lengths, tests = [of(x.size) for x in axes], list[Term]()
    for place, axis in enumerate(axes):
        for (test, edge), *others in (x.items() for x in cutoffs(body, axis, identity)):
            if edge.is_sharp and edge.beyond is FALSE and not others:
                lengths[place] = edge.at
                tests.append(test)
                break
    if not any(x.weights for x in lengths[1:]) or not all(map(_fits, lengths, axes)):
        return total
    exists = scalars.negative(of(whole) - functools.reduce(times, lengths))
    (body,) = replace_terms([body], dict.fromkeys(tests, exists))
    for index in _indices(body, axes):
        step = _rate(index, axes[-1])
        for place, axis in enumerate(axes[:-1], 1):
            if not step or _rate(index, axis) is not functools.reduce(
                times, [*lengths[place:], step]
            ):
                return total
    (body,) = substitute([body], {x: of(whole if x is axes[-1] else 0) for x in axes})
    return Reduce(total.combine, body, whole, total.part)


def _fits(length: Index, axis: Variable) -> bool:
    return length.low >= 0 and length.high <= axis.size


def _indices(body: Term, axes: Sequence[Variable]) -> list[Index]:
    """Those that move with the `axes`, and are not part of another."""
    outside = walk([body], lambda x: isinstance(x, Index) or x.free.isdisjoint(axes))
    return [y for x in outside for y in x.operands if isinstance(y, Index) and y.free & {*axes}]


def _rate(index: Index, variable: Variable) -> Index | None:
    """How far `index` moves for a step of `variable`, if that is the same at every point."""
    parts = []
    for atom, weight in (x for x in index.weights.items() if variable in x[0].free):
        rate: Index | None = of(1)
        match atom:
            case Dynamic(value=Apply(name="multiply", operands=(a, b))) if not b.free:
                moving, pitch = scalars.as_index(a), scalars.as_index(b)
                inner = moving and _rate(moving, variable)
                rate = inner and pitch and times(inner, pitch)
            case _ if atom is not variable:
                return None
        if not rate:
            return None
        parts.append((rate, weight))
    return linear(parts)
