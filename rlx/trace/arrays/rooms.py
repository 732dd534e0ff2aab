"""Bounds that no range analysis gives. Each is a guess, which a run that outgrows it widens."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import copies, integers, ops
from rlx.ir.evaluate import evaluate_node
from rlx.trace.core.guards import room_for
from rlx.trace.core.guesses import Site
from rlx.trace.core.known import inputs_of
from rlx.trace.core.state import NeedsValues, current
from rlx.trace.core.world import is_noted, start_again

#: What grows step by step gets this many times its room at a miss, so that misses are few.
_GROWTH = 8
#: Past this many bytes its room only doubles.
_LARGE_BYTES = 1 << 26
#: A size such as `2 * n + 1` shares the bound of `n`, if it has no number larger than this.
_SMALL = 16
#: The first rows of a room that is kept tight, and the fewest that are worth a trace to make it so.
_TIGHT_ROWS, _LOOSE_ROWS = 256, 4096


class Room:
    """How many rows the array or the list that is made at this place of the program may have."""

    def __init__(self, what: str, row_bytes: int, *details: Hashable, enough: int = 0) -> None:
        """A miss gives it no more rows than are `enough`, unless it shows that more are needed."""
        self._site, self._row_bytes, self._enough = Site(what, *details), max(row_bytes, 1), enough
        self._tightness, self._is_ample = ("tight", self._site.key), False

    @property
    def is_tight(self) -> bool:
        """Whether its rows are to follow the data. A saved function gets no second guess."""
        return is_noted(self._tightness) and not current().world.closed_to

    def ample(self, rows: int) -> int:
        """A first guess that is meant never to miss, as rows that go unused cost a list nothing."""
        self._is_ample |= rows >= _LOOSE_ROWS
        return min(rows, _TIGHT_ROWS) if self.is_tight else rows

    def tighten(self) -> None:
        """Call if unused rows turn out to cost time or memory. The trace may start again."""
        if self._is_ample and not (is_noted(self._tightness) or current().world.closed_to):
            start_again(self._tightness)

    def becomes_array(self, bound: int) -> None:
        """Call when the rows become the first axis of an array. Some ops go over its padding."""
        if any(region.is_loop for region in current().regions):
            self.tighten()
        current().listed_rooms[self] = bound

    def rows(self, least: int) -> int:
        return max(self._site.guess or 0, least)

    def nbytes(self, rows: int) -> int:
        return rows * self._row_bytes

    def check(self, needed: ir.Value | int, rows: int, *, grows: bool = True) -> None:
        """Miss if more is `needed` than there are `rows`. Unless it `grows`, that is final."""

        def wider(seen: int) -> int:
            factor = _GROWTH if grows and self.nbytes(rows) < _LARGE_BYTES else 2
            factor *= 4 if grows and rows < room_for(0) else 1  # One of many small lists.
            np.empty((seen, self._row_bytes), np.uint8)  # This raises NumPy's MemoryError.
            wanted = max(factor * rows, room_for(seen))
            return min(wanted, self._enough) if seen <= self._enough else wanted

        copies, key = current().room_copies, self._site.key
        source, each = _source_of(needed)
        if source not in (None, key):
            copies.setdefault(source, {})[key] = _Copy(self._site, each, rows, wider)
        if integers.bounds(needed)[1] <= rows:
            return
        fits, guards = ir.index(needed) <= rows, current().guards
        if isinstance(needed, int):  # There is no need to run for this miss.
            self._site.revise(wider(needed))
            raise NeedsValues(set())

        def widen(seen: np.ndarray) -> int:
            guess = wider(int(seen))
            _widen_copies(copies, {key: int(seen), source: int(seen) // each}, key)
            return guess

        if guards.example(fits):
            guards.hold(fits)
        else:
            self._site.check(fits, widen, ir.index(needed))

    def mark_length(self, length: ir.Value | int) -> None:
        """Note that `length` is that of a list which has this room."""
        if isinstance(length, ir.Value) and integers.affine(length).terms == {length: 1}:
            length.cache.setdefault("length_in", self._site.key)

    def fitted(self, length: ir.Value | int, rows: int) -> ir.Value | int:
        """`length` once it has been checked, in a range that holds after a miss as well."""
        self.check(length, rows)
        return integers.clamp(length, 0, rows)


class _Copy(NamedTuple):
    """A room that whole lists of another are copied to, with `each` rows for an item."""

    site: Site
    each: int
    rows: int
    wider: Callable[[int], int]


#: By the key of a room, those that its lists are copied to, by their keys.
Copies = dict[Hashable, dict[Hashable, _Copy]]


def _source_of(needed: ir.Value | int) -> tuple[Hashable, int]:
    """The key of the room of the one list whose length decides `needed`, and by what factor."""
    match [*integers.affine(needed).terms.items()]:
        case [(term, factor)] if factor > 0:
            return term.cache.get("length_in"), factor
    return None, 1


def _widen_copies(copies: Copies, lengths: dict[Hashable, int], missed: Hashable) -> None:
    """A list that has outgrown one room would outgrow the next, at the cost of a compilation."""
    pending = list(lengths.items())
    for source, length in pending:
        for key, copy in copies.get(source, {}).items():
            if key != missed and (needed := copy.each * length) > copy.rows:
                with contextlib.suppress(MemoryError):  # The copy may never be made.
                    copy.site.revise(copy.wider(needed))
            if key not in lengths:
                lengths[key] = length
                pending.append((key, copy.each * length))


def tighten_vast_rooms() -> None:
    """Call at the end of a trace. As a side of a matrix, a list's room is multiplied."""
    if not (rooms := current().listed_rooms):
        return
    outer = current().scope.nodes
    inner = (x for node in outer for graph in node.subgraphs.values() for x in graph.walk())
    types = {x.type for node in (*outer, *inner) for x in node.outputs}
    for room, bound in rooms.items():
        vast = (x for x in types if x.nbytes > max(_LARGE_BYTES, _GROWTH * room.nbytes(bound)))
        if any(abs(size - bound) <= _SMALL for x in vast for size in x.shape):
            room.tighten()


def _at_bounds(size: ir.Value) -> int:
    """What `size` is if each length is at its bound. Zero if more than lengths decide it.

    That is a good first guess, and a saved function gets no second.
    """

    def is_length(x: ir.Value) -> bool:
        return x.scope is current().scope and not x.shape and "bounds" in x.cache

    @functools.cache
    def evaluated(x: ir.Value) -> np.ndarray:
        if x.node:
            return evaluate_node(x.node, [*map(evaluated, x.inputs)])[x.node.outputs.index(x)]
        return x.array if isinstance(x, ir.Constant) else np.asarray(integers.bounds(x)[1])

    if not all(not x.node and is_length(x) for x in inputs_of(size)):
        return 0
    has_loops = any(x.op is ops.while_ for x in copies.ancestry(size, lambda x: x.inputs))
    return 0 if has_loops or evaluated(size) > _LARGE_BYTES else int(evaluated(size))


def guessed_bound(size: ir.Value) -> int:
    """A bound on a size that the data decides. All uses of one number share a guess."""
    if current().can_unroll and not any(x.shape for x in inputs_of(size)):
        raise TraceError(
            "A size changes from trip to trip of this loop.",
            hint="Allocate an array at its full size before the loop, and slice it.",
        )
    is_clamped = size.op is ops.maximum and ir.uniform(size.inputs[1]) == 0
    form = integers.affine(size.inputs[0] if is_clamped else size)
    (term, factor), *others = form.terms.items()
    if others or not 0 < factor <= _SMALL or abs(form.offset) > _SMALL:
        term, factor, form = size, 1, form._replace(offset=0)
    room = term.cache.get("room") or term.cache.setdefault("room", Room("this size", 1))
    rows = room.rows(max(room_for(0), _at_bounds(term)))
    room.check(term, rows, grows=False)
    room.check(
        size, most := factor * rows + max(form.offset, 0), grows=False
    )  # It may wrap around.
    return most
