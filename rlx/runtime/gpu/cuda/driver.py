"""The driver of the "cuda" device: one stream, on which whole runs of steps are one launch."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda import bindings
from cuda.bindings import driver as cu

from rlx.errors import DeviceError
from rlx.kernels.binary import Target
from rlx.lower.gpu.schedule import Island, Kernel, Step
from rlx.runtime.faults import FORK_HINT
from rlx.runtime.gpu.cuda.context import Context, attribute, check
from rlx.runtime.gpu.cuda.graphs import Recording
from rlx.runtime.gpu.driver import Action, Driver, Frame, Layout, walk
from rlx.runtime.gpu.modules import Modules
from rlx.runtime.registry import get_device

#: Older cuda-bindings, which other libraries may bring, take other arguments for graphs.
OLDEST_BINDINGS = 13
#: The oldest driver that cuda-bindings 13 supports, as `cuDriverGetVersion` counts.
OLDEST_DRIVER = 13000
#: The oldest compute capability that Triton supports.
OLDEST_GPU = (8, 0)
#: Room for a GPU's name.
NAME_BYTES = 256
#: CUDA takes an upload of up to this size without waiting for the stream.
SMALL_UPLOAD_BYTES = 64 << 10
#: Results that fit in this much pinned memory come back together, with one wait.
PINNED_BYTES = 1 << 20


class CudaDriver(Driver):
    has_libraries = True

    @staticmethod
    def count() -> int:
        if int(bindings.__version__.split(".")[0]) < OLDEST_BINDINGS:
            raise DeviceError(
                f"The device 'cuda' needs cuda-bindings 13 or later, not {bindings.__version__}.",
                hint='In a checkout of rlx, run `pip install ".[cuda]"`.',
            )
        hint = "Install NVIDIA's driver, 580 or later, and see that `nvidia-smi` lists the GPU."
        try:
            (status,) = cu.cuInit(0)
        except RuntimeError:
            raise DeviceError("The device 'cuda' cannot find libcuda.so.1.", hint=hint) from None
        if status:
            hint = FORK_HINT if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED else hint
            raise DeviceError(f"The device 'cuda' found no GPU: {status.name}.", hint=hint)
        if check(cu.cuDriverGetVersion()) < OLDEST_DRIVER:
            raise DeviceError("The device 'cuda' needs a driver for CUDA 13.", hint=hint)
        return check(cu.cuDeviceGetCount())

    @staticmethod
    def check_supported(number: int) -> None:
        major, minor = _capability(check(cu.cuDeviceGet(number)))
        if (major, minor) < OLDEST_GPU:
            raise DeviceError(
                f"rlx's kernels need a GPU of compute capability 8.0 or later, and 'cuda:{number}' "
                f"has {major}.{minor}.",
                hint='Pass backend="xla" to use it through XLA.',
            )

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.context = context = Context(number)
        self._stream = context.stream
        major, minor = _capability(context.device)
        names = "WARP_SIZE", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
        sizes = (attribute(context.device, name) for name in names)
        self.target = Target("cuda", 10 * major + minor, *sizes)
        self._modules = Modules(self.target, context.load, context.unload)
        context.functions = self._modules.functions
        self.model = check(cu.cuDeviceGetName(NAME_BYTES, context.device)).split(b"\0")[0].decode()
        self.capacity = check(cu.cuDeviceTotalMem(context.device))
        with self:
            self._pinned = int(check(cu.cuMemAllocHost(PINNED_BYTES)))
            self._events = [check(cu.cuEventCreate(0)) for _ in range(2)]
            untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._theirs, self._ours = (check(cu.cuEventCreate(untimed)) for _ in range(2))

    # Pushing and popping leaves the thread's current GPU as other libraries set it.
    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.context.handle))

    def __exit__(self, *exception: Any) -> None:
        check(cu.cuCtxPopCurrent())

    def allocate(self, nbytes: int) -> int:
        result = cu.cuMemAlloc(nbytes)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError
        return int(check(result))

    def free(self, address: int) -> None:
        check(cu.cuMemFree(address))

    def upload(self, address: int, array: np.ndarray) -> None:
        # A copy from pinned memory, which the caller's array may be, is still reading when the
        # call returns. So small arrays go by way of a private copy, and large ones are waited for.
        if array.nbytes > SMALL_UPLOAD_BYTES:
            array = np.ascontiguousarray(array)
            check(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._stream))
            self.wait()
        elif array.nbytes:
            check(cu.cuMemcpyHtoDAsync(address, array.tobytes(), array.nbytes, self._stream))

    def set_word(self, address: int, value: int) -> None:
        check(cu.cuMemsetD32Async(address, value, 1, self._stream))

    def download(self, addresses: Sequence[int], arrays: Sequence[np.ndarray]) -> None:
        staged, used = [], 0
        for address, array in zip(addresses, arrays):
            if nbytes := array.nbytes:
                target = array.ctypes.data
                if used + nbytes <= PINNED_BYTES:
                    staged.append((target, self._pinned + used, nbytes))
                    target, used = self._pinned + used, used + nbytes
                check(cu.cuMemcpyDtoHAsync(target, address, nbytes, self._stream))
        self.wait()
        for target, source, nbytes in staged:
            ctypes.memmove(target, source, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            check(cu.cuMemcpyDtoDAsync(target, source, nbytes, self._stream))

    def wait(self) -> None:
        check(cu.cuStreamSynchronize(self._stream))

    # Other libraries use the GPU's primary context too, so these two fences cover the whole of it.
    # They then hold for streams that rlx was never told of, and keep no handle that may go stale.
    # CUDA refuses them, and spoils the capture, while any stream is being captured as a graph.
    def follow_others(self) -> None:
        check(cu.cuCtxRecordEvent(self.context.handle, self._theirs))
        check(cu.cuStreamWaitEvent(self._stream, self._theirs, 0))

    def precede_others(self) -> None:
        check(cu.cuEventRecord(self._ours, self._stream))
        check(cu.cuCtxWaitEvent(self.context.handle, self._ours))

    def load(self, kernels: Sequence[Kernel]) -> object:
        return self._modules.load(kernels)

    def can_record(self, step: Step) -> bool:
        return not any(isinstance(x, Island) for x in walk([step]))

    def record(self, steps: Sequence[Step], layout: Layout) -> Action:
        return Recording(self.context, steps, layout).launch

    def elapsed(self, action: Action, frame: Frame) -> float:
        start, end = self._events
        check(cu.cuEventRecord(start, self._stream))
        action(frame)
        check(cu.cuEventRecord(end, self._stream))
        self.wait()
        return check(cu.cuEventElapsedTime(start, end)) / 1000

    def island(self, step: Island, layout: Layout) -> Action:
        if step.graph.has_effects:
            return super().island(step, layout)
        device = get_device(f"cuda:{self.number}", "xla")  # This is what may start jax.
        from rlx.runtime.gpu.cuda.islands import through_xla

        return through_xla(self, device, step, layout)


def _capability(device: cu.CUdevice) -> list[int]:
    return [attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")]
