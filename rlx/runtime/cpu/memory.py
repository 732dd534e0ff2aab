"""The CPU's memory: arrays that stay on the device, and arenas that calls borrow."""

from __future__ import annotations

import os
import threading

import numpy as np

from rlx.ir import Type
from rlx.ir.types import Shape
from rlx.lower.nests.arena import ALIGNMENT
from rlx.runtime.device import Device, DeviceBuffer

#: An arena larger than this is not kept for later calls.
MAX_KEPT_BYTES = 2 << 30
BYTE = np.dtype(np.uint8)

#: Held by each call on buffers, so that no other thread sees one half written.
turns = threading.RLock()
#: The arenas that no call is using. New memory costs more to touch than most kernels cost to run.
idle: list[np.ndarray] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=turns._at_fork_reinit)  # type: ignore[attr-defined]


class HostBuffer(DeviceBuffer):
    def __init__(self, device: Device, array: np.ndarray) -> None:
        self.device, self.type, self.array = device, Type(array.dtype, array.shape), array

    def read(self) -> np.ndarray:
        with turns:
            return self.array.copy()

    def shrink(self, shape: Shape) -> None:
        super().shrink(shape)
        self.array = self.array.ravel()[: self.type.size].reshape(shape)

    def wait(self) -> None:
        """A call returns only when it is done, so the contents are always there."""


def aligned_empty(type: Type) -> np.ndarray:
    raw = np.empty(type.nbytes + ALIGNMENT, BYTE)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + type.nbytes].view(type.dtype).reshape(type.shape)


def take_arena(nbytes: int) -> np.ndarray:
    try:
        arena = idle.pop()
    except IndexError:
        return aligned_empty(Type(BYTE, (nbytes,)))
    return arena if arena.size >= nbytes else aligned_empty(Type(BYTE, (nbytes,)))


def give_back(arena: np.ndarray) -> None:
    if arena.size <= MAX_KEPT_BYTES:
        idle.append(arena)
