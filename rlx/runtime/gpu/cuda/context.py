"""A GPU's primary context, which jax and PyTorch share, and the functions loaded into it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

from cuda.bindings import driver as cu

from rlx.errors import DeviceError
from rlx.kernels.binary import SCRATCH_BYTES, Binary
from rlx.lower.gpu.schedule import Kernel
from rlx.runtime.faults import FORK_HINT
from rlx.runtime.gpu.modules import Function

#: A function must ask for more shared memory than this.
DEFAULT_SHARED_BYTES = 48 << 10
#: Room for a 64-bit trip counter at each depth of nesting, beyond what Python could nest.
COUNTER_BYTES = 8 << 10
_HINTS = {
    cu.CUresult.CUDA_ERROR_NOT_INITIALIZED: FORK_HINT,
    cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY: "`rlx.clear_caches()` gives idle memory back.",
    cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS: "A kernel of rlx or of another library has a fault, "
    "and CUDA now refuses all work in this process. Restart Python.",
}


def check(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver gave, if it succeeded."""
    if result[0]:
        raise DeviceError(
            f"The NVIDIA driver reported {result[0].name}.", hint=_HINTS.get(result[0], "")
        )
    return result[-1]


def attribute(device: cu.CUdevice, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(cu.cuDeviceGetAttribute(which, device))


class Context:
    functions: Mapping[Kernel, Function]

    def __init__(self, number: int) -> None:
        self.device = check(cu.cuDeviceGet(number))
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
        image = (resources.files(__package__) / "conditions.ptx").read_bytes() + b"\0"
        check(cu.cuCtxPushCurrent(self.handle))
        try:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            #: Work runs on the first. Libraries queue theirs on the second, to be captured.
            self.stream, self.capturing = (check(cu.cuStreamCreate(flags)) for _ in range(2))
            self.counters = int(check(cu.cuMemAlloc(COUNTER_BYTES)))
            self.scratch = int(check(cu.cuMemAlloc(SCRATCH_BYTES)))
            self.follow_flag = self.load(Binary("follow_flag", image, 1, 0))
            self.count_rounds = self.load(Binary("count_rounds", image, 1, 0))
            self.count_down = self.load(Binary("count_down", image, 1, 0))
        finally:
            check(cu.cuCtxPopCurrent())

    def load(self, binary: Binary) -> Function:
        module = check(cu.cuModuleLoadData(binary.image))
        handle = check(cu.cuModuleGetFunction(module, binary.name.encode()))
        if binary.shared_bytes > DEFAULT_SHARED_BYTES:
            which = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(handle, which, binary.shared_bytes))
        return Function(module, handle, binary.threads, binary.shared_bytes, binary.waits)

    def captured(self, queue: Callable[[], None]) -> cu.CUgraph:
        """A graph of what `queue` puts on the capturing stream. The caller destroys it."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            check(cu.cuStreamBeginCapture(self.capturing, mode))
            queue()
        finally:
            ended = cu.cuStreamEndCapture(self.capturing)
        return check(ended)

    def when_dropped(self, owner: object, destroy: Callable[[], object]) -> None:
        """Call `destroy` after `owner` has gone, and the work that may use what it held is done."""

        def finish() -> None:
            check(cu.cuCtxPushCurrent(self.handle))
            try:
                check(cu.cuStreamSynchronize(self.stream))
                destroy()
            finally:
                check(cu.cuCtxPopCurrent())

        weakref.finalize(owner, finish).atexit = False

    def unload(self, module: cu.CUmodule) -> None:
        check(cu.cuStreamSynchronize(self.stream))
        check(cu.cuModuleUnload(module))
