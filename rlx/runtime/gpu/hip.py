"""The driver of the "rocm" device, over hip-python. The host drives every branch and loop."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from hip import hip

from rlx.errors import DeviceError
from rlx.kernels.binary import SCRATCH_POINTERS, Binary, Target, compile_kernels
from rlx.lower.gpu.schedule import Kernel, Launch
from rlx.runtime.gpu.driver import Frame, HostDriver, Layout


def check(result: tuple[Any, ...]) -> Any:
    """The value that a call of HIP gave, if it succeeded."""
    if result[0] != hip.hipError_t.hipSuccess:
        raise DeviceError(f"HIP reported {result[0].name}.")
    return result[-1]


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
        self._functions: dict[Kernel, tuple[Any, Binary]] = {}
        self._callers_devices: list[int] = []
        with self:
            self._stream = check(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))

    def __enter__(self) -> None:
        current = check(hip.hipGetDevice())
        check(hip.hipSetDevice(self.number))
        self.lock.acquire()
        self._callers_devices.append(current)

    def __exit__(self, *exception: Any) -> None:
        previous = self._callers_devices.pop()
        self.lock.release()
        check(hip.hipSetDevice(previous))

    def allocate(self, nbytes: int) -> int:
        result = hip.hipMalloc(nbytes)
        if result[0] == hip.hipError_t.hipErrorOutOfMemory:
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

    def load(self, kernels: Sequence[Kernel]) -> None:
        new = (kernel for kernel in kernels if kernel not in self._functions)
        for kernel, binary in compile_kernels(new, self.target).items():
            module = check(hip.hipModuleLoadData(binary.image))
            function = check(hip.hipModuleGetFunction(module, binary.name.encode()))
            self._functions[kernel] = function, binary

    def launch(self, step: Launch, layout: Layout, frame: Frame) -> None:
        function, binary = self._functions[step.kernel]
        addresses = [layout.address(slot, frame) for slot in step.slots]
        arguments = tuple(map(ctypes.c_uint64, (*addresses, *SCRATCH_POINTERS)))
        shape = (step.grid, 1, 1, binary.threads, 1, 1, binary.shared_bytes)
        if step.grid:
            check(hip.hipModuleLaunchKernel(function, *shape, self._stream, None, arguments))
