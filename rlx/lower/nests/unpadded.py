"""Using a ragged argument as the caller has it, without the padding that its type includes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlx.ir.types import BOOL, INT64
from rlx.lower.nests import scalars
from rlx.lower.nests.block import assign, read
from rlx.lower.nests.index import Index, of, unravel
from rlx.lower.nests.plan import (
    Check,
    Nest,
    Opaque,
    Plan,
    Step,
    Store,
    Template,
    each_step,
    flatten,
    rename,
    touched,
    with_terms,
)
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.spaces import Tiles
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term

#: For some inputs, by position: for each axis that is ragged, the input that has its length. Such
#: an operand is in C order, and has just those lengths, or along its first axis perhaps more.
Ragged = Mapping[int, tuple[int | None, ...]]


def without_padding(plan: Plan, ragged: Ragged, *, in_products: bool) -> Plan:
    """`plan` for `ragged` inputs. Some targets can mask the loads `in_products` too."""
    steps = plan.steps
    inputs = {x.place: x for step in steps for x in touched(step) if x.space == "input"}

    def length(place: int | None) -> Term | None:
        if place is None:
            return None
        return read(inputs.setdefault(place, Buffer(plan.inputs[place], "input", place)), ())

    for place in sorted(ragged.keys() & inputs.keys()):
        old = inputs[place]
        layout = _Layout(old, [*map(length, ragged[place])])
        if _can_be_masked(steps, old, in_products):
            steps = each_step(steps, layout.step)
        else:
            copy = Buffer(old.type)
            back = [layout.copy(copy, old)] * any(old in x.writes for x in steps)
            steps = (layout.copy(old, copy), *rename(steps, {old: copy}), *back)
    return replace(plan, steps=steps)


def _can_be_masked(steps: Sequence[Step], buffer: Buffer, in_products: bool) -> bool:
    for step in (x for x in flatten(steps) if buffer in touched(x)):
        is_product = isinstance(step, Nest) and isinstance(step.space, Tiles)
        if isinstance(step, Template | Opaque) or (is_product and not in_products):
            return False
    # Between two writes it may hold another array, which needs the room. And a write that comes
    # before a check may have to be undone.
    writers = [i for i, x in enumerate(steps) if buffer in x.writes]
    if not writers:
        return True
    has_checks = any(isinstance(x, Check) for x in flatten(steps[writers[0] :]))
    return len(writers) == 1 and isinstance(steps[writers[0]], Nest) and not has_checks


class _Layout:
    def __init__(self, padded: Buffer, lengths: Sequence[Term | None]) -> None:
        self.padded, self.lengths = padded, lengths
        self.given = replace(padded, is_unpadded=True)
        #: A complex number is two elements.
        self.parts = padded.length // padded.type.size

    def place(self, offset: Index) -> tuple[Index, Term]:
        """Where an element of the padded array is in the caller's, and whether that has it."""
        shape = self.padded.type.shape
        _, *inner = unravel(offset // self.parts, shape)
        position = [offset // (self.padded.length // shape[0]), *inner]
        tests = (
            scalars.apply("less", BOOL, scalars.position(index), length)
            for index, length in zip(position, self.lengths)
            if length
        )
        exists = functools.reduce(scalars.both, tests, TRUE)
        if not any(self.lengths[1:]):
            return offset, exists
        moved = position[0]
        for index, size, length in zip(inner, shape[1:], self.lengths[1:]):
            moved = (_times(moved, length, size) if length else moved * size) + index
        return moved * self.parts + offset % self.parts, exists

    def step(self, step: Step) -> list[Step]:
        step = with_terms(step, lambda terms: replace_loads(terms, [self.padded], self._load))
        if isinstance(step, Nest) and self.padded in step.writes:
            step = replace(step, stores=tuple(map(self._store, step.stores)))
        return [step]

    def _load(self, load: Load) -> Term:
        offset, exists = self.place(load.offset)
        return scalars.load(self.given, offset, scalars.both(load.mask, exists))

    def _store(self, store: Store) -> Store:
        if store.buffer is not self.padded:
            return store
        offset, exists = self.place(store.offset)
        mask = scalars.both(store.mask, exists)
        return replace(store, buffer=self.given, offset=offset, mask=mask)

    def copy(self, source: Buffer, target: Buffer) -> Step:
        """Copy as much as the caller's array has. One of the two stands for that."""
        shape = source.type.shape
        nest = assign(target, shape, read(source, shape))
        stores = (replace(x, mask=self.place(x.offset)[1]) for x in nest.stores)
        return self.step(replace(nest, stores=tuple(stores)))[0]


def _times(index: Index, length: Term, most: int) -> Index:
    if index is of(0):
        return index
    product = scalars.apply("multiply", INT64, scalars.position(index), length)
    return scalars.bounded(product, min(index.low * most, 0), max(index.high * most, 0))
