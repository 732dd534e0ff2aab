"""Ragged arguments and results as the caller has them, without the padding of their types."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlx.ir import Node, Type
from rlx.ir.types import BOOL, Shape
from rlx.lower.nests import scalars
from rlx.lower.nests.block import assign, read
from rlx.lower.nests.bounds import extreme, is_given, wanted_by
from rlx.lower.nests.dense import with_dense_totals, without_flat_copies
from rlx.lower.nests.facts import Facts, with_plain_masks, without_idle_clamps
from rlx.lower.nests.index import Dynamic, Index, of
from rlx.lower.nests.plan import (
    Check,
    Choice,
    Count,
    Nest,
    Opaque,
    Plan,
    Repeat,
    Step,
    Store,
    Template,
    each_step,
    flatten,
    rename,
    touched,
    with_terms,
)
from rlx.lower.nests.positions import position_in
from rlx.lower.nests.scalars import TRUE, Apply, Load, Negative
from rlx.lower.nests.substitute import replace_loads
from rlx.lower.nests.terms import Buffer, Term
from rlx.lower.nests.wraps import with_wraps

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

    def length(place: int | None, bound: int) -> Index | None:
        if place is None:
            return None
        # After an error, a length that the program has computed may be anything.
        term = plan.arguments[~place] if place < 0 else read(outputs[place], ())
        return scalars.clamp(term, 0, bound)

    arguments = []
    for place, lengths in (x for x in ragged.inputs if x[0] in inputs):
        given = [None if i is None else ~i for i in lengths]
        layout = _Layout(inputs[place], [*map(length, given, inputs[place].type.shape)])
        steps = layout.masked(steps) or layout.with_copy(steps)
        arguments.append(layout)
    for place, lengths in (x for x in ragged.outputs if outputs[x[0]].length):
        layout = _Layout(outputs[place], [*map(length, lengths, outputs[place].type.shape)])
        masked = layout.masked(steps) if is_foreseen(lengths) else ()
        if masked or any(layout.lengths[1:]):
            steps, outputs[place] = masked or layout.with_copy(steps), layout.given
    if any(ragged):
        for layout in (x for x in arguments if any(x.lengths[1:])):
            steps = tuple(without_flat_copies(steps, layout.given, layout.size))
        steps = with_wraps(without_idle_clamps(steps, Facts()), Facts())
        steps = each_step(steps, lambda x: [with_dense_totals(with_terms(x, with_plain_masks))])
    return replace(plan, steps=steps, outputs=tuple(outputs))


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


def _is_picked(index: Index) -> bool:
    """Whether `index` is a number from the data, clamped to its axis."""
    match [*index.weights.items()], index.offset:
        case [(Dynamic(value=Apply(name="minimum"), low=0), 1)], 0:
            return not is_given(index)
    return False


def _with_one_limit(mask: Term) -> Term:
    """`mask`, with a place that the data picks tested against the length, and not the bound too."""
    tests = dict.fromkeys(scalars.parts(mask, "bitwise_and"))
    for test in [x for x in tests if isinstance(x, Negative)]:
        match next((x for x in test.index.weights if _is_picked(of(x))), None):
            case Dynamic(value=Apply(operands=(Apply(name="maximum") as raised, _))) as pick:
                place, length = raised.operands[0], of(pick) - test.index
                inside = scalars.parts(scalars.is_between(place, 0, pick.high + 1), "bitwise_and")
                if not length.free and length.high <= pick.high + 1 and {*inside} <= tests.keys():
                    del tests[test], tests[inside[-1]]
                    tests[Apply("less", BOOL, place, scalars.position(length))] = None
    return scalars.all_of(tests)


class _Layout:
    def __init__(self, padded: Buffer, lengths: Sequence[Index | None]) -> None:
        self.padded, self.lengths = padded, lengths
        self.given = replace(padded, is_unpadded=True)
        #: A complex number is two elements.
        self.parts = padded.length // padded.type.size
        #: Whether any load, and any store, so far may reach past the lengths.
        self._loads_padding = self._stores_padding = False

    @property
    def size(self) -> Index:
        """How many elements the caller's array has."""
        lengths = (x or of(size) for x, size in zip(self.lengths, self.padded.type.shape))
        return functools.reduce(scalars.times, lengths) * self.parts

    def masked(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """`steps` on the caller's own array, or none if they need its padding."""
        buffer = self.padded
        for step in (x for x in flatten(steps) if buffer in touched(x)):
            # Each thread keeps a total of its own, in an array of the padded type.
            totals = step.totals or () if isinstance(step, Count) else ()
            if any(buffer in x.buffers for x in totals):
                return ()
            if _takes_arrays(step) and not _slices(step, buffer):
                return ()
        writers = [i for i, x in enumerate(steps) if buffer in x.writes]
        # A write to an input that comes before a check may have to be undone.
        later = flatten(steps[writers[0] :]) if writers and buffer.space == "input" else ()
        if any(isinstance(x, Check) for x in later):
            return ()
        found = self._block(steps, Facts())
        # Between two writes it may hold another array, which is longer.
        is_one_array = len(writers) < 2 and all(isinstance(steps[i], Nest) for i in writers)
        return found if is_one_array or not (self._loads_padding and self._stores_padding) else ()

    def with_copy(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        old, copy = self.padded, Buffer(self.padded.type)
        before = [self._copy(old, copy)] * (old.space == "input")
        after = [self._copy(copy, old)] * any(old in x.writes for x in steps)
        return *before, *rename(steps, {old: copy}), *after

    def _place(self, offset: Index, mask: Term) -> tuple[Index, list[Term]]:
        """Where an element of the padded array is in the caller's, and whether that has it."""
        position = position_in(self.padded, offset, mask)
        tests = [scalars.negative(x - y) for x, y in zip(position, self.lengths) if y]
        return self._offset(position, offset) if any(self.lengths[1:]) else offset, tests

    def _offset(self, position: Sequence[Index], old: Index) -> Index:
        moved = position[0]
        for index, size, length in [*zip(position, self.padded.type.shape, self.lengths)][1:]:
            moved = scalars.times(moved, length or of(size)) + index
        return moved * self.parts + old % self.parts

    def _clamped(self, facts: Facts, load: Load) -> tuple[Index, Term]:
        """As `_access`, but what the data picks from the padding is taken from the last element.

        Any value will do there, and a load is quicker with no mask.
        """
        position, tests = position_in(self.padded, load.offset, load.mask), []
        for axis, (index, length) in enumerate(zip(position, self.lengths)):
            if length and not facts.where(load.mask).prove(
                test := scalars.negative(index - length)
            ):
                if length.low > 0 and _is_picked(index):
                    position[axis] = extreme("minimum", [index, length - 1])
                else:
                    tests.append(test)
        return self._offset(position, load.offset), scalars.all_of([load.mask, *tests])

    def _block(self, steps: Sequence[Step], facts: Facts) -> tuple[Step, ...]:
        return tuple(self._step(x, facts) if self.padded in touched(x) else x for x in steps)

    def _step(self, step: Step, facts: Facts) -> Step:
        if _takes_arrays(step):
            self._loads_padding = True
            return rename([step], {self.padded: self.given})[0]
        if isinstance(step, Nest) and self.padded.space == "input":
            step = replace(step, stores=tuple(map(self._without_copied_padding, step.stores)))
        load = functools.partial(self._load, facts, wanted_by(step))
        step = with_terms(step, lambda terms: replace_loads(terms, [self.padded], load))
        if isinstance(step, Choice | Repeat | Count):
            inner = facts.inside(step)
            return replace(step, blocks=tuple(self._block(x, inner) for x in step.blocks))
        if isinstance(step, Nest):
            return replace(step, stores=tuple(self._store(facts, x) for x in step.stores))
        return step

    def _without_copied_padding(self, store: Store) -> Store:
        """A copy ends at the lengths, even if it has other values at some places within them."""
        if not (self.padded in store.value.buffers and store.offset.high < self.padded.length):
            return store
        x, exists = store.value, self._place(store.offset, TRUE)[1]
        while isinstance(x, Apply) and x.name == "where" and x.operands[0].free:
            if not all(map(Facts().where(x.operands[0]).prove, exists)):
                break
            x = x.operands[2]
        if x is not Load(self.padded, store.offset, TRUE):
            return store
        return replace(store, mask=scalars.all_of([store.mask, *exists]))

    def _access(self, facts: Facts, x: Load | Store) -> tuple[Index, Term]:
        """The new offset and mask. The mask stays as it is if `x` is within the lengths."""
        offset, tests = self._place(x.offset, x.mask)
        unproven = itertools.filterfalse(facts.where(x.mask).prove, tests)
        return offset, scalars.all_of([x.mask, *unproven])

    def _load(self, facts: Facts, wanted: Term, load: Load) -> Term:
        offset, mask = self._access(facts, load)
        if mask is load.mask:
            return scalars.load(self.given, offset, mask)
        # The tests of the result become the limits of its loops, so they are the cheapest.
        tests = (x for x in scalars.parts(wanted, "bitwise_and") if x.free <= load.free)
        narrow = Load(load.buffer, load.offset, scalars.all_of([load.mask, *tests]))
        if self._access(facts, narrow)[1] is narrow.mask:
            return scalars.load(self.given, offset, narrow.mask)
        self._loads_padding = True
        if any(_is_picked(of(x)) for x in load.offset.weights):
            offset, mask = self._clamped(facts, load)
        return scalars.load(self.given, offset, mask)

    def _store(self, facts: Facts, store: Store) -> Store:
        if store.buffer is not self.padded:
            return store
        offset, mask = self._access(facts, store)
        self._stores_padding |= mask is not store.mask
        return replace(store, buffer=self.given, offset=offset, mask=_with_one_limit(mask))

    def _copy(self, source: Buffer, target: Buffer) -> Step:
        """Copy as much as the caller's array has. One of the two stands for that."""
        shape = source.type.shape
        nest = assign(target, shape, read(source, shape))
        exists = scalars.all_of(self._place(nest.stores[0].offset, TRUE)[1])
        stores = tuple(replace(x, mask=exists) for x in nest.stores)
        return self._step(replace(nest, stores=stores), Facts())
