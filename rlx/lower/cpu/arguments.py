"""Using the caller's arrays where they lie: with any strides, and written so as to be undone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlx.ir import Type
from rlx.ir.types import INT64, Shape, kind
from rlx.lower.cpu import loops
from rlx.lower.cpu.trips import trip_work
from rlx.lower.nests import bounds, scalars
from rlx.lower.nests.block import assign, read
from rlx.lower.nests.index import Index, linear, of, ravel, unravel
from rlx.lower.nests.plan import (
    Check,
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Template,
    each_step,
    flatten,
    with_terms,
)
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term

#: An array this small is copied before a call, rather than have its writes noted one by one.
MAX_COPIED_BYTES = 1 << 16
#: So is one of which more than this share is written.
MAX_JOURNALED_SHARE = 1 / 16
#: A journal makes a parallel loop serial, so each of its writes counts as this many.
PARALLEL_WEIGHT = 256


class Journal(NamedTuple):
    """The places in an input that a call has written, in order, and what each held before."""

    input: Buffer
    length: Buffer
    #: A place of -1 stands for a store that its mask left out.
    places: Buffer
    contents: Buffer


def at_risk(steps: Sequence[Step]) -> list[Buffer]:
    """The inputs that may have been written by the time a check fails."""
    checks = [i for i, step in enumerate(steps) if _checks([step])]
    early = steps[: max(checks, default=-1) + 1]
    return sorted(
        {x for step in early for x in step.writes if x.space == "input"}, key=lambda x: x.place
    )


def _checks(steps: Sequence[Step]) -> bool:
    return any(isinstance(x, Check) for x in flatten(steps))


def is_written_slightly(steps: Sequence[Step], buffer: Buffer) -> bool:
    """Whether the fixed sizes leave it open that a call writes only a little of a large array."""

    def least(steps: Sequence[Step]) -> Iterator[float]:
        for step in (x for x in steps if buffer in x.writes):
            if isinstance(step, Nest):
                ragged = bounds.stops(step.stores)
                lanes = (x.lanes - ragged.keys() for x in step.stores if x.buffer is buffer)
                yield sum(math.prod(x.size for x in each) for each in lanes)
            elif isinstance(step, Choice | Repeat | Count):
                is_parallel = isinstance(step, Count) and step.totals is not None
                is_parallel &= trip_work([step]) >= loops.MIN_SHARED_WORK
                each = sum(x for block in step.blocks for x in least(block))
                yield _least_trips(step) * each * (PARALLEL_WEIGHT if is_parallel else 1)
            else:
                yield math.inf

    is_large = buffer.type.nbytes > MAX_COPIED_BYTES and kind(buffer.type.dtype) != "c"
    is_large &= not buffer.is_unpadded  # It may have been copied, and then is written whole.
    return is_large and sum(least(steps)) <= MAX_JOURNALED_SHARE * buffer.length


def _least_trips(step: Choice | Repeat | Count) -> int:
    if isinstance(step, Count) and (stop := scalars.as_index(step.stop)):
        return max((stop.low + stop.high) // 2, 1)
    return (step.trips if isinstance(step, Repeat) else None) or 1


def with_copy(steps: Sequence[Step], buffer: Buffer) -> tuple[tuple[Step, ...], Buffer]:
    """`steps`, after one that keeps the contents of an input."""
    assert not buffer.is_unpadded
    copy, shape = Buffer(buffer.type), buffer.type.shape
    return (assign(copy, shape, read(buffer, shape)), *steps), copy


def with_journal(steps: Sequence[Step], buffer: Buffer) -> tuple[tuple[Step, ...], Journal]:
    """`steps`, noting each element before they write it. A full journal fails a check."""
    room = int(MAX_JOURNALED_SHARE * buffer.length)
    journal = Journal(
        buffer, Buffer(Type(INT64)), *(Buffer(Type(x, (room,))) for x in (INT64, buffer.element))
    )
    used = scalars.bounded(scalars.load(journal.length, of(0)), 0, room)

    def noted(nest: Nest, store: Store) -> list[Step]:
        ragged = bounds.stops(nest.stores)
        lanes = sorted(store.lanes, key=lambda x: (x not in ragged, x.name))
        sizes = tuple(x.size for x in lanes)
        length = ragged.get(lanes[0], of(sizes[0])) if lanes else of(1)
        entry = used + ravel([of(x) for x in lanes], sizes)
        inside = scalars.negative(of(lanes[0]) - length) if lanes else TRUE
        place = scalars.where(
            store.mask, scalars.position(store.offset), scalars.literal(-1, INT64)
        )
        old = scalars.load(buffer, store.offset, store.mask)
        notes = (
            Store(journal.places, entry, place, store.lanes, inside),
            Store(journal.contents, entry, old, store.lanes, inside),
        )
        after = used + length * math.prod(sizes[1:])
        full = Check(scalars.negative(of(room) - after))
        return [
            full,
            replace(nest, stores=notes),
            assign(journal.length, (), scalars.position(after)),
        ]

    def with_notes(step: Step) -> list[Step]:
        if isinstance(step, Count) and buffer in step.writes:
            return [replace(step, totals=None)]
        if not isinstance(step, Nest):
            return [step]
        return [*(new for x in step.stores if x.buffer is buffer for new in noted(step, x)), step]

    start = assign(journal.length, (), scalars.literal(0, INT64))
    return (start, *each_step(steps, with_notes)), journal


def with_strides(steps: Sequence[Step], strides: Mapping[Buffer, Shape]) -> tuple[Step, ...]:
    """`steps` for inputs whose axes have these strides, in elements, and are not row-major."""
    spans = {old: _span(old, each) for old, each in strides.items()}

    def moved(old: Buffer, offset: Index) -> Index:
        parts = old.length // old.type.size
        position = unravel(offset // parts, old.type.shape)
        return linear(
            [
                *zip(position, strides[old]),
                (offset % parts, 1),
                (first_element(old.type, strides[old]), 1),
            ]
        )

    def reloaded(terms: list[Term]) -> list[Term]:
        return replace_loads(
            terms, spans, lambda x: Load(spans[x.buffer], moved(x.buffer, x.offset), x.mask)
        )

    def placed(store: Store) -> Store:
        old = store.buffer
        return (
            replace(store, buffer=spans[old], offset=moved(old, store.offset))
            if old in spans
            else store
        )

    def relocated(step: Step) -> list[Step]:
        if isinstance(step, Template) and (
            spare := {x: Buffer(x.type) for x in step.writes if x in spans}
        ):
            # A library fills a row-major array, which is then copied.
            results = {
                name: Load(spare.get(x.buffer, x.buffer), x.offset, x.mask)
                for name, x in step.results.items()
            }
            copies = (assign(x, y.type.shape, read(y, y.type.shape)) for x, y in spare.items())
            return list(each_step([replace(step, results=results), *copies], relocated))
        step = with_terms(step, reloaded)
        if isinstance(step, Count) and any(x.buffer in spans for x in step.totals or ()):
            return [replace(step, totals=None)]  # Its parts would take in the gaps too.
        return [
            replace(step, stores=tuple(map(placed, step.stores)))
            if isinstance(step, Nest)
            else step
        ]

    return each_step(steps, relocated)


def first_element(type: Type, strides: Shape) -> int:
    """How many elements an array's first lies after its lowest."""
    return -sum(min(step, 0) * (size - 1) for size, step in zip(type.shape, strides))


def _span(buffer: Buffer, strides: Shape) -> Buffer:
    """The memory from an input's lowest element to its highest."""
    reach = sum(abs(step) * (size - 1) for size, step in zip(buffer.type.shape, strides))
    length = reach + buffer.length // buffer.type.size
    type = Type(buffer.element, (length,))
    return Buffer(type, "input", buffer.place, has_gaps=length > buffer.length)
