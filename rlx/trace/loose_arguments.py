"""The copies of arguments whose lengths have changed between calls.

Such an axis is ragged, and its length is one more input. The caller pads the array to its bound.
A container of like items is packed into such arrays, unless the function only appends to it.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlx import ir
from rlx.errors import Source
from rlx.ir import integers
from rlx.ir.types import INT64, kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.tracer import Tracer, new_array, strides_of
from rlx.trace.core.guards import Measure, room_for
from rlx.trace.core.handles import Handle
from rlx.trace.core.placeholders import Unread
from rlx.trace.core.state import NeedsValues, Trace
from rlx.trace.host import edits, loose_tokens
from rlx.trace.host.arguments import Flat, Token
from rlx.trace.host.captures import Outside
from rlx.trace.host.chosen_tokens import MOST_NUMBERS, SHORTEST, SMALL_BYTES, Chosen
from rlx.trace.host.columns import Packing
from rlx.trace.host.variation import Choices, Slot
from rlx.trace.packed_arguments import Column, Packed
from rlx.trace.python.sealed import GrowingTuple

#: A form serves no length that is this many times less than its bound, unless both are small.
_WIDEST_RANGE, _LARGE_BOUND = 16, 2048
#: The least bound in an array with three or more ragged axes, whose padding multiplies.
_LEAST_OF_MANY = 8
#: That for all the numbers in the inner lists of a container, which grow faster than it does.
_LEAST_OF_LEVEL = 1024


class Sizes(NamedTuple):
    """How to feed a program that has sizes among its inputs."""

    #: What it gives follows the call's own leaves, so that lengths are the leaves -1, -2 and so on.
    measure: Measure
    #: The leaves that are smaller than their inputs, with the leaf of each ragged axis's length.
    padded: Mapping[int, tuple[int | None, ...]]
    #: By their positions among the objects, the packed containers that hold mutable things.
    nests: Mapping[int, Packing]
    #: Whether a form for one set of sizes would serve all calls with those, and be quicker.
    may_settle: bool

    def fit(self, flat: Flat) -> bool:
        """Whether a call passes the guards. It is given its sizes."""
        flat.sizes = self.measure(flat.leaves)
        return flat.sizes is not None

    def are_apart(self, objects: Sequence[Any], written: Sequence[np.ndarray]) -> bool:
        """Whether no container in the `nests` has another name, and no array there is `written`."""
        named = set(map(id, objects))
        for position, packing in self.nests.items():
            arrays, others = packing.mutable_parts(objects[position])
            count = len(named) + len(others)
            named.update(map(id, others))
            if len(named) < count:
                return False
            if any(np.may_share_memory(x, y) for x in written for y in arrays):
                return False
        return True


class LooseOutside(Outside):
    """Leaves open what has changed, and after a failed trace finds what must be fixed."""

    flat: Chosen

    def __init__(
        self,
        trace: Trace,
        hooks: types.ModuleType,
        stand_ins: Mapping[Any, Callable[..., Any]],
        choices: Choices,
    ) -> None:
        flat = Chosen(choices)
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
        #: Whether the packed containers have been filled, and `Sizes.may_settle`.
        self._has_begun, self._may_settle = False, True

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
            return self._unread_list((*slot, "items"), *token[1:])
        if token[0] == "packed":
            return self._packed(slot, *token[1:])
        if token[0] in ("number", "scalar"):
            return self._number(super().leaf(token), slot)
        x, self.count = self.flat.leaves[self.count], self.count + 1
        return self._ragged(x, token, slot)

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
                guards.limit(value, low * (low > SHORTEST), min(high, np.iinfo(value.dtype).max))
        return copy

    def _range(self, slot: Slot, least: int | None) -> tuple[int, int]:
        """The sizes that this form is to serve. It makes room for recent ones that are near."""
        *earlier, size = self.choices.history(slot)
        near = (x for x in earlier if isinstance(x, int | np.integer) and x <= 4 * int(size))
        bound = room_for(int(max(size, *near, 0)), least, self.choices.stagger)
        return bound // _WIDEST_RANGE if bound >= _LARGE_BOUND else SHORTEST, bound

    def _length_input(self, name: str) -> ir.Value:
        length = self.trace.scope.input(ir.Type(INT64), name)
        self.feeds[length] = -1 - len(self._length_leaves)
        return length

    def leaf_of(self, dim: Extent) -> int | None:
        if dim not in self._length_leaves and self.trace.guards.keep_within(dim.length, dim.bound):
            given = integers.assume(self._length_input("length"), 0, dim.bound)
            self._length_leaves[dim] = self.feeds[given]
        return self._length_leaves.get(dim)

    def _length(self, slot: Slot, expression: str, least: int | None = None) -> Extent:
        guards, history = self.trace.guards, self.choices.history(slot)
        if shared := self._lengths.get(history):
            guards.also_is(shared.length, expression)
        else:
            self.trace.pinnable.add(length := self._length_input(f"{self.label}.length"))
            guards.add_size(length, expression, history[-1])
            low, bound = self._range(slot, least)
            guards.limit(length, low, bound)
            shared = self._lengths[history] = Extent(bound, length)
            self._length_leaves[shared] = self.feeds[length]
        self._slots.setdefault(shared.length, []).append(slot)
        return shared

    def _padded_input(self, dtype: np.dtype, dims: axes.Dims) -> ir.Value:
        lengths = (self.feeds[x.length] if isinstance(x, Extent) else None for x in dims)
        self._padded_leaves[self.count - 1] = tuple(lengths)
        return self._input(ir.Type(dtype, axes.padded(dims)))

    def _ragged(self, x: Any, token: Token, slot: Slot) -> Tracer:
        _, dtype, shape, order, writeable = token
        least = _LEAST_OF_MANY if shape.count(None) > 2 else None
        stated = self.choices.bounds.get(id(x), {})

        def dim(axis: int) -> Extent:
            if axis in stated:  # There is no host to test guards, so it is like any ragged axis.
                length = self._length_input(f"{self.label}.length")
                return Extent(stated[axis], integers.assume(length, 0, stated[axis]))
            expression = f"{self.trace.guards.shape_of(self.count - 1)}[{axis}]"
            return self._length((*slot, f"axis {axis}"), expression, least)

        dims = tuple(size or dim(axis) for axis, size in enumerate(shape))
        padded = axes.padded(dims)
        strides: views.Strides
        if isinstance(order, tuple):
            strides = strides_of(x)
        else:
            strides = views.dense_strides(padded, range(x.ndim)[:: -1 if order == "F" else 1])
        array = new_array(self._padded_input(dtype, dims), dims, strides)
        array.writeable, storage = writeable, array.storage
        self.arguments[storage], self.inputs[storage] = len(self.objects), storage.read()
        if not stated:
            self.ragged[storage] = {dim.length for dim in dims if isinstance(dim, Extent)}
        return self._old(array)

    def _packed(self, slot: Slot, packing: Packing, shapes: Sequence[Any]) -> Any:
        items, first, guards = (*slot, "items"), self.count, self.trace.guards
        if self._has_begun:
            self._read_early(items)
        leaves = self.flat.leaves[first : first + len(shapes)]
        is_thin = all(x.ndim == 1 for x in leaves)

        def length(name: tuple[Any, ...], expression: str, example: int) -> Extent:
            self.choices.values[*slot, *name] = example
            least = _LEAST_OF_LEVEL if name[-1] == "rows" and is_thin else None
            found = self._length((*slot, *name), expression, least)
            self._slots[found.length].append(items)
            return found

        def longest(i: int) -> int:
            expression = f"max(leaves[{first + i}].max().item(), {SHORTEST})"
            return length((i, "longest"), expression, max(int(leaves[i].max()), SHORTEST)).bound

        def column(i: int, level: int) -> Column:
            self.count, x = first + i + 1, leaves[i]
            names = [
                (level, "rows") if level else ("length",),
                *((i, f"along {a}") for a in range(1, x.ndim)),
            ]
            dims = tuple(
                size or length(names[a], f"{guards.shape_of(first + i)}[{a}]", x.shape[a])
                for a, size in enumerate(shapes[i])
            )
            return Column(self._padded_input(x.dtype, dims), dims, functools.partial(longest, i))

        packed = Packed(packing, [*itertools.starmap(column, enumerate(packing.levels))], slot)
        self.trace.packed_arguments[id(packed.copy)], self._slots[packed.mark] = packed, [items]
        self._of_lists.add(packed.mark)
        self.objects.append(packed.given)
        is_bulky = any(x[0].nbytes > SMALL_BYTES for x in leaves)  # Packing it is a cost.
        is_short = sum(map(len, leaves)) <= MOST_NUMBERS
        self._may_settle &= not packing.is_uneven and (is_short or is_bulky)
        return GrowingTuple(packed.copy) if packing.cls is tuple else packed.copy

    def _read_early(self, items: Slot) -> NoReturn:
        """Start again, to pack a hidden argument before any branch or loop begins."""
        if type((root := self.roots[-1]).owner) is Handle or items in self.choices.early:
            self.choices.fix([items], None)
        else:
            self.choices.early[items] = root
        raise NeedsValues(set())

    def open_packed(self) -> None:
        """Call just before the function."""
        for root in self.choices.early.values():
            self.read(root)
        self._has_begun = True
        for key, packed in self.trace.packed_arguments.items():
            packed.open()
            if key in self.positions:  # A tuple is not among the things that may change.
                self._entered[self.positions[key]] = edits.save(packed.copy)

    def changes(self) -> tuple[list[edits.Edit], dict[int, Any]]:
        own = []
        for key, packed in self.trace.packed_arguments.items():
            if key in self.positions and (found := packed.changes()) is not None:
                own += found
                del self._entered[self.positions[key]]
        changed, rebound = super().changes()
        return changed + own, rebound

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
        if self.choices.large and not self._can_start_again():
            marks = (x.mark for x in self.trace.packed_arguments.values())
            if large := {x for x in marks if self._slots[x][0] in self.choices.large}:
                raise NeedsValues(large)
        if not (guards := self.trace.guards).sizes:
            return None
        lengths = [dim.length for dim in reversed(self._length_leaves)]
        packed = self.trace.packed_arguments.items()
        nests = {self.positions[i]: x.packing for i, x in packed if not x.packing.item.is_immutable}
        return Sizes(guards.measure(lengths), self._padded_leaves, nests, self._may_settle)

    def _can_start_again(self) -> bool:
        """Whether a run that is refused for a ragged axis could be repeated with fixed ones."""
        written = (i for x, i in self.arguments.items() if x.latest() is not self.inputs[x])
        is_on_host = all(isinstance(self.flat.objects[i], np.ndarray) for i in written)
        return is_on_host and not any(x.has_effects for x in self.trace.scope.nodes)

    def give(self, needed: NeedsValues) -> None:
        """Arrange that the next trace has what this one needed: as sizes first, then as values."""
        slots = self._slots_of(needed.inputs)
        if not needed.always:
            self.choices.pinned.update(slots)
        elif not self.choices.promote(self._slots_of(needed.inputs - {*self.trace.guards.sizes})):
            self.choices.fix(slots, needed.where)

    def narrow(self, where: Source | None) -> bool:
        """After a refusal, leave less open: containers, sizes, numbers, logs. False if none is."""
        trace = self.trace
        packed = [x.mark for x in trace.packed_arguments.values()]
        for inputs in (trace.world.spared, packed, trace.guards.sizes, trace.pinnable):
            if inputs:
                self.choices.fix(self._slots_of(inputs), where)
                return True
        return self.choices.promote(self._slots_of(self._of_lists))

    def _slots_of(self, inputs: Collection[ir.Value]) -> list[Slot]:
        return [slot for x in inputs for slot in self._slots[x]]
