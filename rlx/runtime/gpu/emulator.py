"""The driver of the "emulator" device: host memory, and kernels in Triton's interpreter."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.lower.gpu.schedule import Kernel, Launch
from rlx.runtime.faults import uninterrupted
from rlx.runtime.gpu.driver import Frame, HostDriver, Layout
from rlx.runtime.gpu.interpreter import POISON, Region, interpret


class EmulatorDriver(HostDriver):
    """Work is done as soon as it is queued."""

    poison = POISON
    has_libraries = True

    @staticmethod
    def count() -> int:
        return 1

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._blocks: dict[int, np.ndarray] = {}

    def __enter__(self) -> None:
        """There is no GPU to choose."""

    def __exit__(self, *exception: Any) -> None:
        """Nor one to go back to."""

    def allocate(self, nbytes: int) -> int:
        block = np.empty(nbytes, np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self._blocks[address]

    def upload(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(address, array.tobytes(), array.nbytes)

    def download(self, addresses: Sequence[int], arrays: Sequence[np.ndarray]) -> None:
        for address, array in zip(addresses, arrays):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def wait(self) -> None:
        """Nothing is ever pending."""

    def load(self, kernels: Sequence[Kernel]) -> None:
        """The interpreter reads a kernel when it is first launched."""

    def launch(self, step: Launch, layout: Layout, frame: Frame) -> None:
        regions = [
            Region(layout.address(slot, frame), slot.type.nbytes, layout.is_writable(slot))
            for slot in step.slots
        ]
        with uninterrupted():  # The interpreter's patches to Triton must all be undone.
            interpret(step.kernel, step.grid, regions)
