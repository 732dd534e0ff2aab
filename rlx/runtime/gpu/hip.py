"""The driver of the "rocm" device, over hip-python. The host drives every branch and loop."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from hip import hip

from rlx.errors import DeviceError
from rlx.kernels.binary import SCRATCH_POINTERS, Binary, Target
from rlx.lower.gpu.schedule import Kernel, Launch
from rlx.runtime.faults import refuse_if_forked
from rlx.runtime.gpu.driver import Frame, HostDriver, Layout
from rlx.runtime.gpu.modules import Function, Modules


def check(result: tuple[Any, ...]) -> Any:
    """The value that a call of HIP gave, if it succeeded."""
    if result[0] != hip.hipError_t.hipSuccess:
        raise DeviceError(f"HIP reported {result[0].name}.")
    return result[-1]


def _load(binary: Binary) -> Function:
    module = check(hip.hipModuleLoadData(binary.image))
    handle = check(hip.hipModuleGetFunction(module, binary.name.encode()))
    return Function(module, handle, binary.threads, binary.shared_bytes, binary.waits)


class HipDriver(HostDriver):
    @staticmethod
    def count() -> int:
        hint = "Install ROCm, and see that `amd-smi list` shows the GPU."
        try:
            status, count = hip.hipGetDeviceCount()
        except RuntimeError:
            raise DeviceError("The device 'rocm' cannot find libamdhip64.so.", hint=hint) from None
        if status != hip.hipError_t.hipSuccess:
            raise DeviceError(f"The device 'rocm' found no GPU: {status.name}.", hint=hint)
        return count

    def __init__(self, number: int) -> None:
        super().__init__(number)
        facts = check(hip.hipGetDeviceProperties(number))
        # The name is followed by features, as in "gfx942:sramecc+:xnack-".
        architecture = facts.gcnArchName.split(":")[0]
        self.target = Target("hip", architecture, facts.warpSize, facts.sharedMemPerBlock)
        self.capacity = facts.totalGlobalMem
        self._modules = Modules(self.target, _load, self._unload)
        self._process = os.getpid()
        self._callers_devices: list[int] = []
        with self:
            self._stream = check(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))

    def __enter__(self) -> None:
        refuse_if_forked(self._process)
        self._callers_devices.append(check(hip.hipGetDevice()))
        check(hip.hipSetDevice(self.number))

    def __exit__(self, *exception: Any) -> None:
        check(hip.hipSetDevice(self._callers_devices.pop()))

    def allocate(self, nbytes: int) -> int:
        result = hip.hipMalloc(nbytes)
        if result[0] == hip.hipError_t.hipErrorOutOfMemory:
            hip.hipGetLastError()  # HIP keeps it, and another library would find it there.
            raise MemoryError
        return int(check(result))

    def free(self, address: int) -> None:
        check(hip.hipFree(address))

    def upload(self, address: int, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        self.copy(address, array.ctypes.data, array.nbytes)
        self.wait()

    def download(self, addresses: Sequence[int], arrays: Sequence[np.ndarray]) -> None:
        for address, array in zip(addresses, arrays):
            self.copy(array.ctypes.data, address, array.nbytes)
        self.wait()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """HIP tells from the addresses which side is the host."""
        if nbytes:
            kind = hip.hipMemcpyKind.hipMemcpyDefault
            check(hip.hipMemcpyAsync(target, source, nbytes, kind, self._stream))

    def wait(self) -> None:
        check(hip.hipStreamSynchronize(self._stream))

    def load(self, kernels: Sequence[Kernel]) -> object:
        return self._modules.load(kernels)

    def _unload(self, module: Any) -> None:
        self.wait()
        check(hip.hipModuleUnload(module))

    def launch(self, step: Launch, layout: Layout, frame: Frame) -> None:
        assert isinstance(step.kernel, Kernel)
        function = self._modules.functions[step.kernel]
        addresses = [layout.address(slot, frame) for slot in step.slots]
        arguments = tuple(map(ctypes.c_uint64, (*addresses, *SCRATCH_POINTERS)))
        shape = (step.grid, 1, 1, function.threads, 1, 1, function.shared_bytes)
        if step.grid:
            check(hip.hipModuleLaunchKernel(function.handle, *shape, self._stream, None, arguments))
