"""Memory that another library uses too. It never moves, and uses of it happen in program order."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx.ir import Type
from rlx.runtime import dlpack
from rlx.runtime.device import Data, Device, Executable, Report, TimeLog, on_host
from rlx.runtime.gpu.device import GpuBuffer, GpuDevice
from rlx.runtime.gpu.pool import block_size

#: Kernels take every operand's address to be a multiple of this.
KERNEL_ALIGNMENT = 16


class SharedGpuBuffer(GpuBuffer):
    """A block of the pool that has been exported."""

    shared = True

    def read(self) -> np.ndarray:
        self.wait()
        return super().read()

    def wait(self) -> None:
        with (driver := self.device.driver).lock, driver:
            driver.follow_others()
            driver.wait()


class ForeignGpuBuffer(SharedGpuBuffer):
    """Another library's memory, which `owner` keeps."""

    def __init__(self, device: GpuDevice, type: Type, address: int, owner: Any) -> None:
        self.device, self.type, self.address, self.owner = device, type, address, owner

    def __del__(self) -> None:  # type: ignore[override]
        """Each use ends with a fence, so the owner is free to reuse the memory."""


def place_of(device: Device) -> tuple[int, int]:
    """DLPack's kind and number of the device's memory."""
    if device.name in ("cpu", "emulator", "reference"):
        return dlpack.CPU, 0
    if isinstance(device, GpuDevice) and device.name.startswith("cuda"):
        return dlpack.CUDA, device.driver.number
    raise BufferError(f"An array on the {device.name!r} device cannot be shared: use `np.asarray`.")


def share(buffer: Any) -> int:
    """The address of `buffer`, for the rest of its life. Whoever reads there sees its contents."""
    place_of(buffer.device)
    if isinstance(buffer, GpuBuffer):
        with (driver := buffer.device.driver).lock, driver:
            driver.precede_others()
        if not buffer.shared:
            buffer.heap = buffer.device.pool.exported[block_size(buffer.type.nbytes)]
            buffer.__class__ = SharedGpuBuffer
    elif not buffer.shared:
        memory = buffer.array
        buffer.memory, buffer.address, buffer.read = memory, memory.ctypes.data, memory.copy
        buffer.shared = True
    return buffer.address


class Sharing(Executable):
    """An executable whose operands at the positions `shared` are shared buffers."""

    def __init__(self, inner: Executable, shared: list[int], writes: Mapping[int, int]) -> None:
        self.inner, self.shared = inner, shared
        self.writes = {output: place for output, place in writes.items() if place in shared}

    def run(self, operands: Sequence[Any], *, resident: bool) -> list[Data]:
        device = operands[self.shared[0]].device
        if isinstance(device, GpuDevice):
            outputs = self._run_on_gpu(device, operands, resident)
        else:
            outputs = self._run_on_host(operands, resident)
        for output, place in self.writes.items():
            outputs[output] = operands[place]
        return outputs

    def _run_on_host(self, operands: Sequence[Any], resident: bool) -> list[Any]:
        """A NumPy operand is never donated, and has been read by the time the call returns."""
        given = [x.memory if i in self.shared else x for i, x in enumerate(operands)]
        outputs = self.inner.run(given, resident=resident)
        for output, place in self.writes.items():
            given[place][...] = on_host(outputs[output])
        return outputs

    def _run_on_gpu(self, device: GpuDevice, operands: Sequence[Any], resident: bool) -> list[Any]:
        given, driver = list(operands), device.driver
        with driver.lock, driver:
            driver.follow_others()
            try:
                for place in self.shared:
                    if (x := operands[place]).address % KERNEL_ALIGNMENT:
                        given[place] = device.empty(x.type)
                        driver.copy(given[place].address, x.address, x.type.nbytes)
                outputs = self.inner.run(given, resident=resident)
                for place in self.writes.values():
                    if (x := operands[place]) is not given[place]:
                        driver.copy(x.address, given[place].address, x.type.nbytes)
            finally:
                driver.precede_others()
        return outputs

    def report(self) -> Report:
        return self.inner.report()

    def timed(self, log: TimeLog) -> Executable:
        twin = copy.copy(self)
        twin.inner = self.inner.timed(log)
        return twin
