"""Using the caller's arrays where they lie: with any strides, and written so as to be undone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlx.ir import Type
from rlx.ir.types import INT64, Shape, kind
from rlx.lower.cpu.host import CHECK
from rlx.lower.nests import bounds, scalars
from rlx.lower.nests.block import assign, read
from rlx.lower.nests.index import Index, linear, of, ravel, unravel
from rlx.lower.nests.plan import (
    Choice,
    Count,
    Nest,
    Repeat,
    Step,
    Store,
    Template,
    flatten,
    map_terms,
)
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term

#: An array this small is copied before a call, rather than have its writes noted one by one.
MAX_COPIED_BYTES = 1 << 16
#: So is one of which more than this share is written.
MAX_JOURNALED_SHARE = 1 / 16


class Journal(NamedTuple):
    """The places in an input that a call has written, in order, and what each held before."""

    input: Buffer
    length: Buffer
    #: A place of -1 stands for a store that its mask left out.
    places: Buffer
    contents: Buffer


def each_step(
    steps: Sequence[Step], function: Callable[[Step], Sequence[Step]]
) -> tuple[Step, ...]:
    """`steps`, with each one at any depth replaced by those that `function` gives."""

    def inside(step: Step) -> Step:
        if not isinstance(step, Choice | Repeat | Count):
            return step
        return replace(step, blocks=tuple(each_step(block, function) for block in step.blocks))

    return tuple(new for step in steps for new in function(inside(step)))


def at_risk(steps: Sequence[Step]) -> list[Buffer]:
    """The inputs that may have been written by the time a check fails."""
    checks = [i for i, step in enumerate(steps) if any(map(_is_check, flatten([step])))]
    early = steps[: max(checks, default=-1) + 1]
    return sorted(
        {x for step in early for x in step.writes if x.space == "input"}, key=lambda x: x.place
    )


def _is_check(step: Step) -> bool:
    return isinstance(step, Template) and step.name == CHECK


def is_written_slightly(steps: Sequence[Step], buffer: Buffer) -> bool:
    """Whether the fixed sizes leave it open that a call writes only a little of a large array."""

    def least(steps: Sequence[Step]) -> Iterator[float]:
        for step in (x for x in steps if buffer in x.writes):
            if isinstance(step, Nest):
                ragged = bounds.stops(step.stores)
                lanes = (x.lanes - ragged.keys() for x in step.stores if x.buffer is buffer)
                yield sum(math.prod(x.size for x in each) for each in lanes)
            elif isinstance(step, Choice | Repeat | Count):
                yield _least_trips(step) * sum(x for block in step.blocks for x in least(block))
            else:
                yield math.inf

    is_large = buffer.type.nbytes > MAX_COPIED_BYTES and kind(buffer.type.dtype) != "c"
    return is_large and sum(least(steps)) <= MAX_JOURNALED_SHARE * buffer.length


def _least_trips(step: Choice | Repeat | Count) -> int:
    if isinstance(step, Count) and (stop := scalars.as_index(step.stop)):
        return max((stop.low + stop.high) // 2, 1)
    return (step.trips if isinstance(step, Repeat) else None) or 1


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
        full = Template(CHECK, None, {}, {"failed": scalars.negative(of(room) - after)}, {})
        return [
            full,
            replace(nest, stores=notes),
            assign(journal.length, (), scalars.position(after)),
        ]

    def with_notes(step: Step) -> list[Step]:
        stores = step.stores if isinstance(step, Nest) else ()
        return [*(new for x in stores if x.buffer is buffer for new in noted(step, x)), step]  # type: ignore[arg-type]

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

    def relocated(step: Step) -> list[Step]:
        if isinstance(step, Nest):
            stores = (
                replace(x, buffer=spans[x.buffer], offset=moved(x.buffer, x.offset))
                if x.buffer in spans
                else x
                for x in map_terms(step.stores, reloaded)
            )
            return [replace(step, stores=tuple(stores))]
        if isinstance(step, Template):
            step = replace(
                step, operands=dict(zip(step.operands, reloaded([*step.operands.values()])))
            )
            # A library fills a row-major array, which is then copied.
            spare = {x: Buffer(x.type) for x in step.writes if x in spans}
            results = {
                name: Load(spare.get(x.buffer, x.buffer), x.offset, x.mask)
                for name, x in step.results.items()
            }
            copies = (assign(x, y.type.shape, read(y, y.type.shape)) for x, y in spare.items())
            return [replace(step, results=results), *(new for x in copies for new in relocated(x))]
        return [replace(step, stop=reloaded([step.stop])[0]) if isinstance(step, Count) else step]

    return each_step(steps, relocated)


def first_element(type: Type, strides: Shape) -> int:
    """How many elements an array's first lies after its lowest."""
    return -sum(min(step, 0) * (size - 1) for size, step in zip(type.shape, strides))


def _span(buffer: Buffer, strides: Shape) -> Buffer:
    """The memory from an input's lowest element to its highest."""
    reach = sum(abs(step) * (size - 1) for size, step in zip(buffer.type.shape, strides))
    length = reach + buffer.length // buffer.type.size
    return Buffer(Type(buffer.element, (length,)), "input", buffer.place)
