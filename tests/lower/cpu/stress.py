"""Settings under which small programs show the faults that native code could have on large ones."""

import ctypes
import itertools
import mmap

import numpy as np

from rlx.lower.cpu import (
    arguments,
    assembly,
    loops,
    pitches,
    products,
    rows,
    sweeps,
    trips,
    vectors,
)
from rlx.runtime.cpu import code, executable

#: Thresholds under which a hundred elements are threaded and blocked as millions are.
MINIATURE = {
    loops: dict(MIN_SHARED_WORK=32, MIN_TASK_WORK=16),
    trips: dict(WORK_PER_COPIED_ELEMENT=1, LINE_BYTES=1),
    pitches: dict(MIN_BYTES=0, LINE_BYTES=16),
    vectors: dict(MIN_PART=1),
    sweeps: dict(UPDATES_PER_TOTAL=1),
    rows: dict(SIDE_BY_SIDE=64, MAX_ROUNDED_SUM=16, MIN_KEPT_WORK=2),
    products: dict(BLOCK_ROWS=12, BLOCK_BYTES=128, DEPTH_BYTES=64, MIN_SIDE=4),
    assembly: dict(MAX_TINY_NEST=4, MAX_LOOPED_NEST=64, MAX_LOCAL_BYTES=64),
    arguments: dict(MAX_COPIED_BYTES=64, MAX_JOURNALED_SHARE=1 / 2),
    executable: dict(MAX_REORDERED_BYTES=0),
}


def shrink_thresholds(monkeypatch):
    for module, values in MINIATURE.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


def guarded(x, at_end):
    """A copy of `x` that touches a page which cannot be read or written, after it or before it."""
    page = mmap.PAGESIZE
    room = x.nbytes + -x.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0)
    start = page + (room - x.nbytes) * at_end
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def guard_every_array(monkeypatch):
    """Native code that strays outside its inputs, its outputs or its arena then crashes."""
    initialise, turns = code.Code.__init__, itertools.count()

    def guarding(self, *args):
        initialise(self, *args)
        enter = self.enter

        def enter_guarded(given):
            *arrays, arena, scratch, host = given
            used = self.program.arena_bytes
            arrays += [arena[:used], scratch[: self.needed_bytes - used]]
            at_end = next(turns) % 3 > 0
            copies = [guarded(x, at_end) if x.flags.c_contiguous else x for x in arrays]
            before = [x.tobytes() for x in copies]
            status = enter([*copies, host])
            for x, copy, old in zip(arrays, copies, before):
                if copy.tobytes() != old:
                    x[...] = copy
            return status

        self.enter = enter_guarded

    monkeypatch.setattr(code.Code, "__init__", guarding)
