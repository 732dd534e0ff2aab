"""cuFFT's transforms."""

from __future__ import annotations

import functools
import math
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p

from rlx.ir.types import FLOAT32, real_dtype
from rlx.lower.gpu.schedule import Routine
from rlx.runtime.gpu.cuda.context import Context
from rlx.runtime.gpu.cuda.library import Library, Plan, workspace

# From cufft.h: each kind of transform, in single and in double precision.
_COMPLEX = ("C2C", 0x29), ("Z2Z", 0x69)
_FROM_REAL = ("R2C", 0x2A), ("D2Z", 0x6A)
_TO_REAL = ("C2R", 0x2C), ("Z2D", 0x6C)
_FORWARD, _INVERSE = -1, 1


@functools.cache
def _cufft(context: Context) -> Library:
    return Library(context, "cuFFT", "Fourier transforms")


class Transform(Plan):
    def __init__(self, context: Context, routine: Routine) -> None:
        super().__init__(context, routine)
        self._library = library = _cufft(context)
        self._handle = handle = c_int()
        inverse, rank = self.settings["inverse"], len(self.settings["axes"])
        (signal,) = routine.results if inverse else routine.operands
        kinds = _COMPLEX if not self.settings["length"] else _TO_REAL if inverse else _FROM_REAL
        self._kind, code = kinds[real_dtype(signal.dtype) != FLOAT32]
        self._direction = [_INVERSE if inverse else _FORWARD] if kinds is _COMPLEX else []
        library.call("cufftCreate", byref(handle))
        context.when_dropped(self, lambda: library.call("cufftDestroy", handle))
        library.call("cufftSetAutoAllocation", handle, 0)
        sizes, count = (c_int64 * rank)(*signal.shape[-rank:]), math.prod(signal.shape[:-rank])
        packed, needed = (None, c_int64(1), c_int64(0)), c_size_t()
        layout = rank, sizes, *packed, *packed, code, c_int64(count)
        library.call("cufftMakePlanMany64", handle, *layout, byref(needed))
        self._workspace = workspace(context, needed.value)
        library.call("cufftSetWorkArea", handle, c_void_p(self._workspace.address))
        library.call("cufftSetStream", handle, library.stream)

    def queue(self, *addresses: int) -> None:
        arrays = map(c_void_p, addresses[:2])
        self._library.call(f"cufftExec{self._kind}", self._handle, *arrays, *self._direction)
