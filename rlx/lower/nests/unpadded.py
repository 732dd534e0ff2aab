"""Ragged arguments and results as the caller has them, without the padding of their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlx.ir import Node, Type
from rlx.ir.types import BOOL, INT64, Shape
from rlx.lower.nests import scalars
from rlx.lower.nests.block import assign, read
from rlx.lower.nests.index import Index, of
from rlx.lower.nests.plan import (
    Check,
    Count,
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
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.shortening import position_in
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term

#: For each axis of an array, None or the position of the input or the output that is its length.
#: Among an output's lengths, `~position` stands for an input.
Lengths = tuple[int | None, ...]
Numbers = Mapping[int, int] | Sequence[int]


class Ragged(NamedTuple):
    """The inputs and the outputs that have no padding, by their positions.

    Each is in C order, with just its lengths. An input may be longer along its first axis. An
    output lies at the start of an array of its type, or has its own shape if it `is_foreseen`.
    """

    inputs: tuple[tuple[int, Lengths], ...] = ()
    outputs: tuple[tuple[int, Lengths], ...] = ()

    def renumbered(self, inputs: Numbers, outputs: Numbers) -> Ragged:
        """For a graph in which the inputs and the outputs have these new positions."""

        def moved(place: int, lengths: Lengths, new: Numbers) -> tuple[int, Lengths]:
            found = (x if x is None else new[x] if x >= 0 else ~inputs[~x] for x in lengths)
            return new[place], tuple(found)

        return Ragged(
            tuple(moved(*x, inputs) for x in self.inputs),
            tuple(moved(*x, outputs) for x in self.outputs),
        )


NOT_RAGGED = Ragged()


def is_foreseen(lengths: Lengths) -> bool:
    """Whether all the lengths of an output are known before the run."""
    return all(x is None or x < 0 for x in lengths)


def foreseen_shapes(ragged: Ragged, types: Sequence[Type]) -> dict[int, Shape]:
    """By position, the shapes of those among outputs of these `types`, for `shape_in`."""
    return {
        place: tuple(x or size for x, size in zip(lengths, types[place].shape))
        for place, lengths in ragged.outputs
        if is_foreseen(lengths)
    }


def shape_in(inputs: Sequence[Any], foreseen: Shape) -> Shape:
    """What a shape is in a call with these `inputs`."""
    return tuple([x if x >= 0 else int(inputs[~x]) for x in foreseen])


def without_padding(plan: Plan, ragged: Ragged) -> Plan:
    """`plan`, with masks where it uses what is `ragged`, or else with padded copies of that."""
    steps, outputs = plan.steps, [*plan.outputs]
    inputs = {x.place: x for step in steps for x in touched(step) if x.space == "input"}

    def given(place: int) -> Term:
        return read(inputs.setdefault(place, Buffer(plan.inputs[place], "input", place)), ())

    def length(place: int | None, bound: int) -> Term | None:
        if place is None or place < 0:
            return None if place is None else given(~place)
        # After an error, a length that the program has computed may be anything.
        return scalars.position(scalars.clamp(read(outputs[place], ()), 0, bound))

    for place, lengths in (x for x in ragged.inputs if x[0] in inputs):
        layout = _Layout(inputs[place], [None if i is None else given(i) for i in lengths])
        steps = layout.applied(steps, _can_be_masked(steps, layout.padded))
    for place, lengths in (x for x in ragged.outputs if outputs[x[0]].length):
        output = outputs[place]
        is_direct = is_foreseen(lengths) and _can_be_masked(steps, output)
        if is_direct or any(i is not None for i in lengths[1:]):
            layout = _Layout(output, [*map(length, lengths, output.type.shape)])
            steps, outputs[place] = layout.applied(steps, is_direct), layout.given
    return replace(plan, steps=steps, outputs=tuple(outputs))


def _can_be_masked(steps: Sequence[Step], buffer: Buffer) -> bool:
    users = (x for x in flatten(steps) if buffer in touched(x))
    if any(_takes_arrays(x) and not _slices(x, buffer) for x in users):
        return False
    # Between two writes it may hold another array, which needs the room. And a write to an input
    # that comes before a check may have to be undone. A loop may yet be given a check.
    writers = [i for i, x in enumerate(steps) if buffer in x.writes]
    if not writers:
        return True
    later = flatten(steps[writers[0] :]) if buffer.space == "input" else ()
    has_checks = any(isinstance(x, Check | Count) for x in later)
    return len(writers) == 1 and isinstance(steps[writers[0]], Nest) and not has_checks


def _takes_arrays(step: Step) -> bool:
    return isinstance(step, Opaque) or (isinstance(step, Template) and not step.is_generated)


def _slices(step: Step, buffer: Buffer) -> bool:
    """Whether `step` is a routine that may simply be given the caller's own array."""
    if not (isinstance(step, Template) and isinstance(node := step.details, Node)):
        return False
    whole = read(buffer, buffer.type.shape), buffer.type
    operands = [(x, y.type) for x, y in zip(step.operands.values(), node.inputs)]
    is_whole = all(x == whole for x in operands if buffer in x[0].buffers)
    is_given = buffer.space == "input" and buffer not in step.writes
    return bool(node.attrs.get("slices")) and is_whole and is_given


class _Layout:
    def __init__(self, padded: Buffer, lengths: Sequence[Term | None]) -> None:
        self.padded, self.lengths = padded, lengths
        self.given = replace(padded, is_unpadded=True)
        #: A complex number is two elements.
        self.parts = padded.length // padded.type.size

    def applied(self, steps: Sequence[Step], is_direct: bool) -> tuple[Step, ...]:
        if is_direct:
            return each_step(steps, self.step)
        old, copy = self.padded, Buffer(self.padded.type)
        before = [self.copy(old, copy)] * (old.space == "input")
        after = [self.copy(copy, old)] * any(old in x.writes for x in steps)
        return *before, *rename(steps, {old: copy}), *after

    def place(self, offset: Index) -> tuple[Index, Term]:
        """Where an element of the padded array is in the caller's, and whether that has it."""
        shape = self.padded.type.shape
        _, *inner = position = position_in(self.padded, offset)
        tests = (
            scalars.apply("less", BOOL, scalars.position(index), length)
            for index, length in zip(position, self.lengths)
            if length
        )
        exists = scalars.all_of(tests)
        if not any(self.lengths[1:]):
            return offset, exists
        moved = position[0]
        for index, size, length in zip(inner, shape[1:], self.lengths[1:]):
            moved = (_times(moved, length, size) if length else moved * size) + index
        return moved * self.parts + offset % self.parts, exists

    def step(self, step: Step) -> list[Step]:
        if _takes_arrays(step):
            return rename([step], {self.padded: self.given})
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
