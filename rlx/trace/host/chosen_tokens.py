"""Deciding, as a trace takes its arguments apart, which of them get loose tokens."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rlx.trace.host import columns, loose_tokens
from rlx.trace.host.arguments import Resident
from rlx.trace.host.columns import Arrays, Labels, Lists, Numbers, Outline, Packing, UnevenArrays
from rlx.trace.host.loose_tokens import LooseFlat
from rlx.trace.host.variation import Choices, Slot

#: An axis that is shorter than this has a form of its own, as it broadcasts or is empty.
SHORTEST = 2
#: A container with more numbers than this is packed once any of them changes.
MOST_NUMBERS = 128
#: The items of a longer container than this are not packed one by one.
_MOST_PACKED = 32
#: One with this many parts is packed from the first call, unless its arrays average more bytes.
_LARGE_PARTS, SMALL_BYTES = 512, 1 << 14

#: Each part of an outline, with that part of all the items.
Parts = list[tuple[Outline, Sequence[Any]]]


class Chosen(LooseFlat):
    """Gives a loose token to what the `choices` leave open, and finds the slot of each leaf."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.choices, self.is_static, self._is_one_of_many = choices, False, False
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
            if self.is_new(x) and is_free and self._add_if_loose(x, slot):
                self.slots.append(slot)
            else:
                self._add_plainly(x)
                if self.tokens[tokens][0] in ("number", "scalar"):
                    self._note_number(x, slot)
            self.path.pop()

    def _add_plainly(self, x: Any) -> None:
        before = self._is_one_of_many
        self._is_one_of_many |= columns.can_be_packed(x) and len(x) > _MOST_PACKED
        super().add(x)
        self._is_one_of_many = before

    def _note_number(self, x: Any, slot: Slot) -> None:
        choices, position = self.choices, len(self.leaves) - 1
        choices.values[slot] = x
        self.slots.append(slot)
        label, earlier, *_ = slot
        if self.is_static or choices.is_fixed(slot):
            self.pinned.add(position)
        elif choices.varies(slot) or (label in choices.inputs and not earlier):
            self.traced.add(position)

    def _add_if_loose(self, x: Any, slot: Slot) -> bool:
        if columns.can_be_packed(x):
            return self._add_if_changed(x, slot)
        shape = x.shape if isinstance(x, np.ndarray | Resident) else ()  # type: ignore[union-attr]
        chosen = [i for i, size in enumerate(shape) if self._is_open((*slot, f"axis {i}"), size)]
        chosen += self.choices.bounds.get(id(x), ())
        if token := chosen and loose_tokens.array_token(x, chosen):
            self.add_loose(x, token)
        return bool(token)

    def _add_if_changed(self, x: Any, slot: Slot) -> bool:
        """Add a container that is large or has changed, if it can have a loose token."""
        choices, items = self.choices, (*slot, "items")
        packing = None if self._is_one_of_many else Packing.of(x)
        choices.values[*slot, "length"] = len(x)
        parts = list(packing.item.walk(columns.items_of(x))) if packing else []
        choices.values[items] = len(x), parts and _fingerprint(x, parts)
        # A plain copy of a `defaultdict` of containers could not gain a key that the data gives.
        fills_in = packing and packing.factory and not packing.item.is_immutable
        if choices.packs_large and not choices.varies(items) and (fills_in or _is_large(parts)):
            choices.large.add(items)
        if not choices.varies(items):
            return False
        if (unread := loose_tokens.unread_token(x)) and not choices.is_used(items):
            if unread[2] != 0:
                self.add_loose(x, unread)
            return unread[2] != 0
        is_free = not (choices.exact or choices.is_fixed(items))
        if not (packing and is_free and (found := packing.columns(x))):
            return False
        choices.used.add(items)

        def shape(i: int, column: np.ndarray) -> tuple[int | None, ...]:
            sizes = [*enumerate(column.shape)][1:]
            return None, *(
                None if self._is_open((*slot, i, f"along {a}"), n) else n for a, n in sizes
            )

        shapes = tuple(itertools.starmap(shape, enumerate(found.arrays)))
        self.add_packed(x, ("packed", packing, shapes), found)
        return True

    def _is_open(self, slot: Slot, length: int) -> bool:
        choices = self.choices
        choices.values[slot] = length
        is_free = not (choices.exact or choices.is_fixed(slot))
        return is_free and length >= SHORTEST and choices.varies(slot)


def _is_large(parts: Parts) -> bool:
    """Whether it has so many numbers, small arrays or objects that a plain copy compiles slowly."""
    sizes = [y.nbytes for outline, own in parts if isinstance(outline, Arrays) for y in own]
    is_long = sum(len(own) for _, own in parts) >= _LARGE_PARTS
    return is_long and sum(sizes) <= len(sizes) * SMALL_BYTES


def _fingerprint(x: Any, parts: Parts) -> int:
    """What changes, beside its length, when a container is better packed than copied plainly."""
    numbers = [y for outline, own in parts if isinstance(outline, Numbers | Labels) for y in own]
    uneven = (y for outline, own in parts if isinstance(outline, Lists | UnevenArrays) for y in own)
    inner = (y for outline, own in parts if isinstance(outline, Lists) for y in own)
    keys = (key for y in (x, *inner) if isinstance(y, dict | set) for key in y)
    return hash((*map(len, uneven), *keys, *(numbers if len(numbers) > MOST_NUMBERS else ())))
