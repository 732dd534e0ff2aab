"""NumPy views of what native code has in memory, for the steps that it leaves to Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from rlx.lower.cpu.host import View
from rlx.lower.nests.index import of
from rlx.lower.nests.terms import Buffer
from rlx.passes.frames import row_major

Arrays = Sequence[np.ndarray]
#: Gives one view of a call's arrays. What it needs is worked out once, as calls may be many.
Finder = Callable[[Arrays], np.ndarray]


def whole(buffer: Buffer, number: int, offset: int) -> Finder:
    """`buffer`, which is `offset` bytes into the array at that `number`."""
    shape, dtype = buffer.type.shape, buffer.type.dtype
    return lambda arrays: np.ndarray(shape, dtype, arrays[number], offset)


def part(view: View, number: int, offset: int, start: Callable[[Arrays], int]) -> Finder:
    """`start` finds where it starts in its buffer, if only a run can tell."""
    shape, dtype, itemsize = view.type.shape, view.type.dtype, view.buffer.element.itemsize
    strides, nbytes = [x * itemsize for x in view.strides], view.buffer.type.nbytes
    moves, first = bool(view.start.weights), view.start.offset

    def find(arrays: Arrays) -> np.ndarray:
        memory, skipped = arrays[number], (start(arrays) if moves else first) * itemsize
        if memory.flags.c_contiguous:
            return np.ndarray(shape, dtype, memory, offset + skipped, strides)
        return np.ndarray(shape, dtype, _spanned(memory, nbytes), skipped, strides)

    return find if view.type.size else lambda arrays: np.empty(shape, dtype)


def as_it_is(view: View, number: int) -> Finder | None:
    """If `view` is all of an array of the call's own, in the order of that."""
    type = view.buffer.type
    is_whole = view.type == type and view.start is of(0) and view.strides == row_major(type.shape)
    is_whole |= view.buffer.is_unpadded  # Nothing else of such an array reaches a host step.
    return operator.itemgetter(number) if is_whole and view.buffer.space != "arena" else None


def _spanned(x: np.ndarray, nbytes: int) -> np.ndarray:
    """The bytes from the lowest element of `x` to its highest."""
    lowest = x[tuple(slice(-1, None) if step < 0 else slice(1) for step in x.strides)]
    return np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (nbytes,), (1,))
