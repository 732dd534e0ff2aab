"""The copies of arguments whose lengths have changed between calls.

Such an axis is ragged, and its length is one more input. The caller pads the array to its bound.
A list of numbers, or of tuples of them, is a growing list, unless the function only appends to it.
"""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.errors import Source
from rlx.ir import integers
from rlx.ir.types import INT64, kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.tracer import Tracer, new_array, number, strides_of
from rlx.trace.core.guards import Measure, room_for
from rlx.trace.core.placeholders import Tail, Unread
from rlx.trace.core.state import NeedsValues, Trace
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.host import loose_tokens
from rlx.trace.host.arguments import Flat, Resident, Token
from rlx.trace.host.captures import Outside
from rlx.trace.host.loose_tokens import LooseFlat
from rlx.trace.host.variation import Choices, Slot

#: An axis that is shorter than this has a form of its own, as it broadcasts or is empty.
_SHORTEST = 2
#: A form serves no length that is this many times less than its bound, unless both are small.
_WIDEST_RANGE, _LARGE_BOUND = 16, 2048
#: The least bound in an array with three or more ragged axes, whose padding multiplies.
_LEAST_OF_MANY = 8


class Sizes(NamedTuple):
    """How to feed a program that has sizes among its inputs."""

    #: What it gives follows the call's own leaves, so that lengths are the leaves -1, -2 and so on.
    measure: Measure
    #: The leaves that are smaller than their inputs, with the leaf of each ragged axis's length.
    padded: Mapping[int, tuple[int | None, ...]]

    def fit(self, flat: Flat) -> bool:
        """Whether a call passes the guards. It is given its sizes."""
        flat.sizes = self.measure(flat.leaves)
        return flat.sizes is not None


class _Chosen(LooseFlat):
    """Gives a loose token to what the `choices` leave open, and finds the slot of each leaf."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.choices, self.is_static = choices, False
        self.path: list[Hashable] = []
        #: The slot of each number and of each loose token in turn.
        self.slots: list[Slot] = []
        #: The numbers that are inputs though Python's, and those that are constants though NumPy's.
        self.traced: set[int] = set()
        self.pinned: set[int] = set()

    def add(self, *items: Any) -> None:
        for position, x in enumerate(items):
            self.path.append(position)
            slot, tokens = tuple(self.path), len(self.tokens)
            is_free = not self.is_static or id(x) in self.choices.bounds
            if token := self.is_new(x) and is_free and self._loose_token(x, slot):
                self.add_loose(x, token)
                self.slots.append(slot)
            else:
                super().add(x)
                if self.tokens[tokens][0] in ("number", "scalar"):
                    self._note_number(x, slot)
            self.path.pop()

    def _note_number(self, x: Any, slot: Slot) -> None:
        choices, position = self.choices, len(self.leaves) - 1
        choices.values[slot] = x
        self.slots.append(slot)
        label, earlier, *_ = slot
        if self.is_static or choices.is_fixed(slot):
            self.pinned.add(position)
        elif choices.varies(slot) or (label in choices.inputs and not earlier):
            self.traced.add(position)

    def _loose_token(self, x: Any, slot: Slot) -> Token | None:
        if unread := loose_tokens.unread_token(x):
            is_open = self._is_open((*slot, "length"), len(x))
            if (*slot, "length") not in self.choices.used:
                return unread if self.choices.varies((*slot, "length")) and unread[2] != 0 else None
            return loose_tokens.numbers_token(x) if is_open and type(x) is list else None
        shape = x.shape if isinstance(x, np.ndarray | Resident) else ()  # type: ignore[union-attr]
        chosen = [i for i, size in enumerate(shape) if self._is_open((*slot, f"axis {i}"), size)]
        chosen += self.choices.bounds.get(id(x), ())
        return loose_tokens.array_token(x, chosen) if chosen else None

    def _is_open(self, slot: Slot, length: int) -> bool:
        choices = self.choices
        choices.values[slot] = length
        is_free = not (choices.exact or choices.is_fixed(slot))
        return is_free and length >= _SHORTEST and choices.varies(slot)


class LooseOutside(Outside):
    """Leaves open what has changed, and after a failed trace finds what must be fixed."""

    flat: _Chosen

    def __init__(
        self,
        trace: Trace,
        hooks: types.ModuleType,
        stand_ins: Mapping[Any, Callable[..., Any]],
        choices: Choices,
    ) -> None:
        flat = _Chosen(choices)
        super().__init__(trace, hooks, stand_ins, flat.traced, flat.pinned)
        self.flat, self.choices, trace.guards.decides = flat, choices, choices.decides
        #: The slots of each scalar input, and of the mark of each list that is not read.
        self._slots: dict[ir.Value, list[Slot]] = {}
        self._copied_slots, self._admitted = 0, Counter[str]()
        #: The inputs for lengths. Slots that have always been equal share one.
        self._lengths: dict[tuple[Any, ...], Extent] = {}
        #: The leaf of each of those, and of each other length that the host works out.
        self._length_leaves: dict[Extent, int] = {}
        self._padded_leaves: dict[int, tuple[int | None, ...]] = {}
        self._unread: list[tuple[list[Any], Unread]] = []
        self._of_lists: set[ir.Value] = set()

    def admit(self, x: Any, label: str, *, is_param: bool = False, is_static: bool = False) -> Any:
        self.flat.path, self.flat.is_static = [label, self._admitted[label]], is_static
        self._admitted[label] += 1
        return super().admit(x, label, is_param=is_param)

    def leaf(self, token: Token) -> Any:
        if token[0] == "resident" and token[3] < len(self.objects):
            self.need_lengths(self.objects[token[3]].storage)
        if token[0] not in ("number", "scalar", *loose_tokens.LOOSE_TAGS):
            return super().leaf(token)
        slot = self.flat.slots[self._copied_slots]
        self._copied_slots += 1
        if token[0] == "unread":
            return self._unread_list((*slot, "length"), *token[1:])
        if token[0] in ("number", "scalar"):
            return self._number(super().leaf(token), slot)
        self._padded_leaves[self.count] = ()
        x, self.count = self.flat.leaves[self.count], self.count + 1
        return self._list(x, slot) if type(x) is list else self._ragged(x, token, slot)

    def _number(self, copy: Any, slot: Slot) -> Any:
        if not isinstance(copy, Tracer):
            return copy
        value, x, guards = copy.storage.read(), self.choices.values[slot], self.trace.guards
        self._slots[value] = [slot]
        if slot in self.choices.used and not self.choices.exact:
            is_numpy = isinstance(x, np.generic)
            expression = f"leaves[{self.count - 1}]{'.item()' * is_numpy}"
            guards.add_size(value, expression, x.item() if is_numpy else x)
            if kind(value.dtype) in "iu" and 0 <= x < 2**31:
                low, high = self._range(slot, None)
                guards.limit(value, low * (low > _SHORTEST), min(high, np.iinfo(value.dtype).max))
        return copy

    def _range(self, slot: Slot, least: int | None) -> tuple[int, int]:
        """The sizes that this form is to serve. It makes room for recent ones that are near."""
        *earlier, size = self.choices.history(slot)
        near = (x for x in earlier if isinstance(x, int | np.integer) and x <= 4 * int(size))
        bound = room_for(int(max(size, *near, 0)), least, self.choices.stagger)
        return bound // _WIDEST_RANGE if bound >= _LARGE_BOUND else _SHORTEST, bound

    def _length_input(self) -> ir.Value:
        length = self.trace.scope.input(ir.Type(INT64), f"{self.label}.length")
        self.feeds[length] = -1 - len(self._length_leaves)
        return length

    def leaf_of(self, dim: Extent) -> int | None:
        if dim not in self._length_leaves and self.trace.guards.keep_within(dim.length, dim.bound):
            given = integers.assume(self._length_input(), 0, dim.bound)
            self._length_leaves[dim] = self.feeds[given]
        return self._length_leaves.get(dim)

    def _length(self, slot: Slot, expression: str, least: int | None = None) -> Extent:
        guards, history = self.trace.guards, self.choices.history(slot)
        if shared := self._lengths.get(history):
            guards.also_is(shared.length, expression)
        else:
            self.trace.pinnable.add(length := self._length_input())
            guards.add_size(length, expression, history[-1])
            low, bound = self._range(slot, least)
            guards.limit(length, low, bound)
            shared = self._lengths[history] = Extent(bound, length)
            self._length_leaves[shared] = self.feeds[length]
        self._slots.setdefault(shared.length, []).append(slot)
        return shared

    def _ragged(self, x: Any, token: Token, slot: Slot) -> Tracer:
        _, dtype, shape, order, writeable = token
        least = _LEAST_OF_MANY if shape.count(None) > 2 else None
        stated = self.choices.bounds.get(id(x), {})

        def dim(axis: int) -> Extent:
            if axis in stated:  # There is no host to test guards, so it is like any ragged axis.
                return Extent(stated[axis], integers.assume(self._length_input(), 0, stated[axis]))
            expression = f"{self.trace.guards.shape_of(self.count - 1)}[{axis}]"
            return self._length((*slot, f"axis {axis}"), expression, least)

        dims = tuple(size or dim(axis) for axis, size in enumerate(shape))
        lengths = (self.feeds[x.length] if isinstance(x, Extent) else None for x in dims)
        self._padded_leaves[self.count - 1] = tuple(lengths)
        padded = axes.padded(dims)
        strides: views.Strides
        if isinstance(order, tuple):
            strides = strides_of(x)
        else:
            strides = views.dense_strides(padded, range(x.ndim)[:: -1 if order == "F" else 1])
        array = new_array(self._input(ir.Type(dtype, padded)), dims, strides)
        array.writeable, storage = writeable, array.storage
        self.arguments[storage], self.inputs[storage] = len(self.objects), storage.read()
        if not stated:
            self.ragged[storage] = {dim.length for dim in dims if isinstance(dim, Extent)}
        return self._old(array)

    def _list(self, items: list[Any], slot: Slot) -> list[Any]:
        dim = self._length((*slot, "length"), f"len(leaves[{self.count - 1}])")
        format = RowFormat(items[0], slot)
        rows = format.room.rows(2 * dim.bound)  # It may be appended to.
        first = items[0] if type(items[0]) is tuple else items[:1]
        dtype = np.dtype(loose_tokens.holding_dtype([*map(type, first)]))
        table = new_array(self._input(ir.Type(dtype, (rows, *np.shape(items[0])))))
        columns = table.reshape(rows, -1).T
        values = [ir.astype(x.value, leaf.dtype) for x, leaf in zip(columns, format.leaves)]
        stacks = map(new_array, values + [ir.constant(np.zeros(rows, np.int8))] * len(values))
        format.born = 0
        self._of_lists.add(dim.length)
        return [Tail(format, self._old(number(dim.length)), 0, *map(self._old, stacks))]

    def _unread_list(self, slot: Slot, cls: type, maxlen: int | None) -> Any:
        unread = Unread(ir.Input(ir.Type(INT64)))
        self._slots[unread.mark] = [slot]
        self._of_lists.add(unread.mark)
        copy = [unread] if cls is list else cls([unread], maxlen)
        self._unread.append((copy, unread))
        self.objects.append(unread.appended)
        return copy

    def sizes(self) -> Sizes | None:
        """Call when the function has returned. It finds out what the trace has got wrong."""
        for copy, unread in self._unread:
            if len(copy) != 1 or copy[0] is not unread:
                unread.need()
        if self.unrewritten and self._of_lists:  # That code may have taken a tail for an item.
            raise NeedsValues(self._of_lists)
        if not (guards := self.trace.guards).sizes:
            return None
        lengths = [dim.length for dim in reversed(self._length_leaves)]
        return Sizes(guards.measure(lengths), self._padded_leaves)

    def give(self, needed: NeedsValues) -> None:
        """Arrange that the next trace has what this one needed: as sizes first, then as values."""
        slots = self._slots_of(needed.inputs)
        if not needed.always:
            self.choices.pinned.update(slots)
        elif not self.choices.promote(self._slots_of(needed.inputs - {*self.trace.guards.sizes})):
            self.choices.fix(slots, needed.where)

    def narrow(self, where: Source | None) -> bool:
        """After a refusal, leave less open: sizes, then numbers, then lists. False if none is."""
        for inputs in (self.trace.world.spared, self.trace.guards.sizes, self.trace.pinnable):
            if inputs:
                self.choices.fix(self._slots_of(inputs), where)
                return True
        return self.choices.promote(self._slots_of(self._of_lists))

    def _slots_of(self, inputs: Collection[ir.Value]) -> list[Slot]:
        return [slot for x in inputs for slot in self._slots[x]]
