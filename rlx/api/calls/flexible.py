"""A compiled form that serves many sizes: padding what goes in, and knowing when to stand back."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlx import cache, ir
from rlx.api.array import Array
from rlx.api.calls import overlap, write_back
from rlx.api.calls.compiled import Compiled
from rlx.api.calls.pipeline import Options
from rlx.errors import Error
from rlx.ir.types import Shape
from rlx.lower.nests.unpadded import Ragged, is_foreseen
from rlx.runtime.device import Device, Executable, leading
from rlx.trace.arrays import dims as axes
from rlx.trace.core.guesses import Miss
from rlx.trace.host.arguments import Flat
from rlx.trace.host.edits import Conflict
from rlx.trace.host.loose_tokens import is_dense
from rlx.trace.program import Program

#: Sizes that come this often, among this many calls of a form, earn a form of their own.
STEADY_CALLS, COUNTED_CALLS = 32, 256


class NeedsExact(Exception):
    """The call is to start again, with a form that is compiled for its very sizes."""


class Flexible(Compiled):
    is_flexible = True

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
        self._recent, self._calls = dict[tuple[Any, ...], int](), 0
        #: The sizes that it leaves to exact forms.
        self._declined: set[tuple[Any, ...]] = set()
        self.sizes.fit(flat)
        holes = program.template.ragged if unpads else []
        results = [
            (x.position, tuple(~places[i] if i and i < 0 else i for i in x.lengths)) for x in holes
        ]
        #: The results of which only the run can tell a length.
        self._trimmed = [x for x in holes if not is_foreseen(x.lengths)]
        both = Ragged(tuple(ragged.items()), tuple(results))
        padded = self._padded(flat)
        rehearses |= self._declines_all  # It is not worth compiling.
        super().__init__(program, device, options, padded, rehearses=rehearses, ragged=both)

    def __call__(self, flat: Flat) -> Any:
        sizes, recent = flat.sizes, self._recent
        self._calls += 1
        if not self._calls % COUNTED_CALLS:
            recent.clear()
        recent[sizes] = count = recent.get(sizes, 0) + 1
        if count >= STEADY_CALLS and self.sizes.may_settle:
            self._declined.add(sizes)
        if self._declines_all or sizes in self._declined:
            raise NeedsExact
        if self.sizes.nests and not self.sizes.are_apart(flat.objects, self._targets(flat)):
            raise NeedsExact
        try:
            if self._types and self.exposed_writes:
                return self._call_and_write(flat.leaves, self._padded(flat))
            return Compiled.__call__(self, self._padded(flat))
        except (Error, MemoryError) as error:
            if isinstance(error, Miss | Conflict | overlap.Overlap) or not self.can_repeat:
                raise
        # What is refused for a ragged axis, or does not fit with padding, may work without.
        self._declined.add(sizes)
        raise NeedsExact

    def _targets(self, flat: Flat) -> list[np.ndarray]:
        return [flat.leaves[self.program.feeds[i]] for i in self.host_writes.values()]

    def _padded(self, flat: Flat) -> Flat:
        if not (sizes := flat.sizes):  # Another thread has changed a list since it was traced.
            raise NeedsExact
        padded = object.__new__(Flat)
        padded.objects, padded.sizes = flat.objects, sizes
        padded.leaves = leaves = [*flat.leaves, *sizes]
        for position, type in self._types.items():
            x = leaves[position]
            if isinstance(x, Array):
                leaves[position] = _padded_on_device(x, type.shape)
            else:
                leaves[position] = _padded_copy(np.asarray(x, type.dtype), type.shape)
        return padded

    def _add_sizes(self, outputs: list[Any], flat: Flat) -> None:
        outputs += flat.sizes
        for hole in self._trimmed:
            room = outputs[hole.position]
            shape = hole.shape(outputs, room.shape)
            if isinstance(room, Array):
                room.buffer.shrink(shape)
            else:
                outputs[hole.position] = leading(room, shape)

    def _call_and_write(self, given: list[Any], padded: Flat) -> Any:
        program = self.program
        operands = [(padded.leaves if i < 0 else given)[i] for i in program.feeds]
        self._refuse_overlap(operands)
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
