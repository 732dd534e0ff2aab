"""A compiled form that serves many sizes: padding what goes in, and knowing when to stand back."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

import numpy as np

from rlx import cache, ir
from rlx.api.array import Array
from rlx.api.calls import overlap, write_back
from rlx.api.calls.compiled import Compiled
from rlx.api.calls.pipeline import Options
from rlx.errors import Error
from rlx.ir.types import Shape
from rlx.lower.nests.unpadded import Lengths, Ragged
from rlx.runtime.device import Device, Executable
from rlx.trace.arrays import dims as axes
from rlx.trace.core.guesses import Miss
from rlx.trace.host.arguments import Flat
from rlx.trace.host.edits import Conflict
from rlx.trace.host.loose_tokens import is_dense
from rlx.trace.host.results import MOST_PADDING
from rlx.trace.program import Program

#: Sizes that come this often, among this many calls of a form, earn a form of their own.
STEADY_CALLS, COUNTED_CALLS = 32, 256


class NeedsExact(Exception):
    """The call is to start again, with a form that is compiled for its very sizes."""


class Flexible(Compiled):
    def __init__(
        self,
        program: Program,
        device: Device,
        options: Options,
        flat: Flat,
        *,
        rehearses: bool = False,
    ) -> None:
        assert program.sizes
        self.sizes = program.sizes
        unpads = device.takes_unpadded and not rehearses
        places = {leaf: place for place, leaf in enumerate(program.feeds)}
        inputs = {leaf: program.graph.inputs[places[leaf]] for leaf in self.sizes.padded}
        ragged = {
            places[leaf]: tuple(x if x is None else places[x] for x in lengths)
            for leaf, lengths in self.sizes.padded.items()
            if unpads and _needs_no_padding(flat.leaves[leaf], inputs[leaf])
        }
        #: The leaves that are padded here.
        self._types = {leaf: x.type for leaf, x in inputs.items() if places[leaf] not in ragged}
        written = inputs.keys() & {program.feeds[i] for i in program.writes.values()}
        self._written = written & self._types.keys()
        #: Whether a write to a device's array would reach only a padded copy, or need a backup.
        self._declines_all = any(
            isinstance(flat.leaves[i], Array) and (i in self._types or program.can_miss)
            for i in written
        )
        self._recent, self._calls = Counter[tuple[Any, ...]](), 0
        #: The sizes that it leaves to exact forms.
        self._declined: set[tuple[Any, ...]] = set()
        padded = self._padded(flat, self._measure(flat))
        self.unpadded_results = program.template.ragged if unpads else []
        results = ((x.position, x.lengths) for x in self.unpadded_results)
        both = Ragged(tuple(ragged.items()), tuple(x for x in results if _has_inner_padding(x[1])))
        rehearses |= self._declines_all  # It is not worth compiling.
        super().__init__(program, device, options, padded, rehearses=rehearses, ragged=both)

    def __call__(self, flat: Flat) -> Any:
        sizes, given = self._measure(flat), flat.leaves
        self._count(sizes)
        if self._declines_all or sizes in self._declined:
            raise NeedsExact
        try:
            padded = self._padded(flat, sizes)
            if not (self._types and self.exposed_writes):
                return super().__call__(padded)
            return self._call_and_write(given, padded)
        except (Error, MemoryError) as error:
            if isinstance(error, Miss | Conflict | overlap.Overlap) or not self.can_repeat:
                raise
        # What is refused for a ragged axis, or does not fit with padding, may work without.
        self._declined.add(sizes)
        raise NeedsExact

    def _measure(self, flat: Flat) -> tuple[Any, ...]:
        if (sizes := self.sizes.measure(flat.leaves)) is None:  # Another thread has changed a list.
            raise NeedsExact
        return sizes

    def _count(self, sizes: tuple[Any, ...]) -> None:
        self._calls += 1
        if not self._calls % COUNTED_CALLS:
            self._recent.clear()
        self._recent[sizes] = count = self._recent.get(sizes, 0) + 1
        if count >= STEADY_CALLS:
            self._declined.add(sizes)

    def _padded(self, flat: Flat, sizes: tuple[Any, ...]) -> Flat:
        padded = object.__new__(Flat)
        padded.objects = flat.objects
        # Lengths are the leaves -1, -2 and so on. Before them lie all the sizes, for `_trim`.
        lengths = [sizes[i] for i in self.sizes.lengths[::-1]]
        padded.leaves = leaves = [*flat.leaves, sizes, *lengths]
        for position, type in self._types.items():
            x = leaves[position]
            if isinstance(x, Array):
                leaves[position] = _padded_on_device(x, type.shape)
            else:
                leaves[position] = _padded_copy(np.asarray(x, type.dtype), type.shape)
        return padded

    def _trim(self, outputs: list[Any], leaves: list[Any]) -> None:
        sizes = leaves[-1 - len(self.sizes.lengths)]
        # Reading a length from a device would wait for all its work.
        for position, number in self.sizes.results.items():
            outputs[position] = sizes[number]
        for hole in self.unpadded_results:
            room = outputs[hole.position]
            shape = hole.shape(outputs, room.shape)
            if isinstance(room, Array):
                room.buffer.shrink(shape)
            else:
                x = room.ravel()[: math.prod(shape)].reshape(shape)
                outputs[hole.position] = x if MOST_PADDING * x.size >= room.size else x.copy()

    def _call_and_write(self, given: list[Any], padded: Flat) -> Any:
        program = self.program
        operands = [(padded.leaves if i < 0 else given)[i] for i in program.feeds]
        self._refuse_overlap([np.empty(0) if type(x) is list else x for x in operands])
        for position in self._written:
            name = program.graph.inputs[program.feeds.index(position)].name
            overlap.refuse_repeats(given[position], name)
        new = {i: padded.leaves[i][_corner(given[i].shape)] for i in self._written}
        old = {i: x.copy() for i, x in new.items() if write_back.has_other_writers(given[i])}
        outcome = super().__call__(padded)
        for position, contents in new.items():
            if position in old:
                write_back.write_changes(given[position], old[position], contents)
            else:
                given[position][...] = contents
        return outcome


def _corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _padded_copy(x: np.ndarray, shape: Shape) -> np.ndarray:
    padded = np.empty(shape, x.dtype)
    padded[_corner(x.shape)] = x
    return padded


def _has_inner_padding(lengths: Lengths) -> bool:
    return any(x is not None for x in lengths[1:])


def _needs_no_padding(x: Any, input: ir.Input) -> bool:
    """Whether a device can take `x` as it is, and so any array that has its token."""
    if isinstance(x, Array):  # What is hoisted from a weight is not given the lengths.
        return is_dense(x) and not isinstance(input, ir.Param)
    return isinstance(x, np.ndarray) and x.flags.c_contiguous


def _padded_on_device(x: Array, shape: Shape) -> Array:
    """A size that comes once is not worth a kernel, so a whole buffer goes by way of the host."""
    buffer = x.buffer
    if buffer.type.shape == shape:
        return Array(buffer)
    if x.map is None:
        return Array(buffer.device.put(_padded_copy(np.asarray(x), shape)))
    copy: Any = _resizer(buffer.device, buffer.type, shape).run([buffer], resident=True)[0]
    copy.pending = buffer.pending
    return Array(copy)


@functools.lru_cache(256)
def _resizer(device: Device, type: ir.Type, shape: Shape) -> Executable:
    dims = tuple(axes.Extent(size, ir.index(0)) for size in type.shape)
    return device.compile(ir.build(lambda x: [axes.fit(x, dims, shape)], [type], "pad"), {})


cache.on_clear(_resizer.cache_clear)
