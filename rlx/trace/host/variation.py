"""Which lengths and numbers change between a function's calls, and so are left open by a trace.

A *slot* names one of them: the label of an argument, the way down to a leaf, and perhaps an axis.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlx.errors import Source
from rlx.trace.core.members import CLASSES
from rlx.trace.host.arguments import Token
from rlx.trace.host.columns import is_long

Slot = tuple[Hashable, ...]

#: How many of a slot's values are kept.
_REMEMBERED = 64
#: After this many traces with guards, branches on sizes are left to run time. Each that a guard
#: decides may double the number of forms.
_MOST_DECIDING_TRACES = 12
#: Once this many lists of one container are read, the others are taken to be.
_MOST_READ_LISTS = 8


@dataclass
class Variation:
    """What the compilations of calls that differ only in lengths and numbers have shown."""

    #: What each slot held at each of them.
    values: dict[Slot, tuple[Any, ...]] = field(default_factory=dict)
    #: The slots that have to be fixed when compiling, each with the line that needs that.
    needed: dict[Slot, Source | None] = field(default_factory=dict)
    #: The numbers that serve as sizes, and the lists whose items are read.
    used: set[Slot] = field(default_factory=set)
    guarded_traces: int = 0


class Choices:
    """How the traces of one call treat each slot. A trace that fails narrows them for the next."""

    def __init__(
        self,
        past: Variation | None = None,
        *,
        exact: bool = False,
        inputs: Collection[str] = (),
        bounds: Mapping[int, Mapping[int, int]] | None = None,
        stagger: int = 0,
        packs_large: bool = False,
    ) -> None:
        """With `exact`, no size is left open. The numbers in the arguments `inputs` all are.

        `bounds` has, by the `id` of an array, the axes that the user has given a bound. Any
        other long axis has room for `stagger` more elements than a power of two. With
        `packs_large`, a large container counts as having changed.
        """
        self.past = past = past or Variation()
        self.exact, self.inputs, self.bounds, self.stagger = exact, inputs, bounds or {}, stagger
        self.decides = past.guarded_traces < _MOST_DECIDING_TRACES
        self.needed, self.used = dict(past.needed), set(past.used)
        #: The slots that are fixed for this call only, and what each slot holds in it.
        self.pinned: set[Slot] = set()
        self.values: dict[Slot, Any] = {}
        #: The slots of the containers that are open only for being large.
        self.packs_large, self.large = packs_large, set[Slot]()
        #: By the slot of a container in each, the hidden arguments that are read at the start.
        self.early: dict[Slot, Any] = {}

    def is_fixed(self, slot: Slot) -> bool:
        return slot in self.pinned or slot in self.needed

    def is_used(self, slot: Slot) -> bool:
        """Whether a list is read. Each of many in one container would take a trace to find so."""
        kin = (x for x in self.used if (x[:-2], x[-1]) == (slot[:-2], slot[-1]))
        return slot in self.used or any(itertools.islice(kin, _MOST_READ_LISTS - 1, None))

    def history(self, slot: Slot) -> tuple[Any, ...]:
        return (*self.past.values.get(slot, ()), self.values[slot])

    def varies(self, slot: Slot) -> bool:
        # `repr` tells -0.0 from 0.0, and finds NaN equal to itself.
        has_changed = slot in self.past.values and len(set(map(_spelled, self.history(slot)))) > 1
        return has_changed or slot in self.large

    def promote(self, slots: Collection[Slot]) -> bool:
        """Give the next trace these numbers as sizes, or these lists' items. False if it had."""
        new = {slot for slot in slots if self.varies(slot)} - self.used
        self.used |= new
        return bool(new)

    def fix(self, slots: Collection[Slot], where: Source | None) -> None:
        """Compile these in: for good if they have been tried as sizes, and else for this call."""
        self.pinned.update(slots)
        if not self.exact:
            self.needed |= {slot: where for slot in slots if self.varies(slot)}

    def needed_at(self) -> Source | None:
        """The line that needs a slot which has changed since the last compilation."""
        slots = (slot for slot in self.needed if slot in self.values)
        changed = (x for x in slots if len(set(map(_spelled, self.history(x)[-2:]))) > 1)
        return next((self.needed[slot] for slot in changed), None)

    def keep(self, *, guarded: bool) -> None:
        """Call once a trace has succeeded."""
        past = self.past
        past.values |= {slot: self.history(slot)[-_REMEMBERED:] for slot in self.values}
        past.needed, past.used = self.needed, self.used
        past.guarded_traces += guarded


def _spelled(number: Any) -> Hashable:
    return number if type(number) is int else repr(number)


def without_lengths(tokens: Sequence[Token]) -> tuple[Token, ...]:
    """What the calls that share a `Variation` have in common.

    What is in a list, a long tuple or a set does not count, nor in a dict whose keys are not names.
    """

    def kept(rest: Iterator[Token], token: Token) -> Iterator[Token]:
        match token:
            case "tree", cls, keys, count:
                inner = [x for _ in range(count) for x in kept(rest, next(rest))]
                is_table = cls in CLASSES and not any(isinstance(x, str) for x in keys or ())
                is_open = (
                    is_table
                    or cls in (list, collections.deque)
                    or (cls is tuple and is_long(count))
                )
                yield from [("list", cls)] if is_open else [token, *inner]
            case "function", _, _, cells:
                yield from [token, *(x for _ in range(cells + 3) for x in kept(rest, next(rest)))]
            case "array", dtype, shape, *_:
                yield "array", dtype, len(shape)
            case "resident", type, view, _, device, *_:
                _ = view and [*kept(rest, next(rest))]  # Where the view starts.
                yield "resident", type.dtype, len(view.dims if view else type.shape), device
            case _:
                yield ("again",) if token[0] == "again" else token

    rest = iter(tokens)
    return tuple(x for token in rest for x in kept(rest, token))
