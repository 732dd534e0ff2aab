"""A GPU's primary context, which jax and PyTorch share, and the functions loaded into it."""

from __future__ import annotations

from importlib import resources
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from rlx.errors import DeviceError
from rlx.kernels.binary import Binary
from rlx.lower.gpu.schedule import Kernel

#: A function must ask for more shared memory than this.
DEFAULT_SHARED_BYTES = 48 << 10
#: Room for a 64-bit trip counter at each depth of nesting, beyond what Python could nest.
COUNTER_BYTES = 8 << 10


def check(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver gave, if it succeeded."""
    if result[0]:
        raise DeviceError(f"The NVIDIA driver reported {result[0].name}.")
    return result[-1]


class Function(NamedTuple):
    handle: cu.CUfunction
    threads: int
    shared_bytes: int
    waits: bool


class Context:
    def __init__(self, number: int) -> None:
        self.device = check(cu.cuDeviceGet(number))
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
        self.functions: dict[Kernel, Function] = {}
        image = (resources.files(__package__) / "conditions.ptx").read_bytes() + b"\0"
        check(cu.cuCtxPushCurrent(self.handle))
        try:
            self.stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.counters = int(check(cu.cuMemAlloc(COUNTER_BYTES)))
            self.follow_flag = self.load(Binary("follow_flag", image, 1, 0))
            self.count_down = self.load(Binary("count_down", image, 1, 0))
        finally:
            check(cu.cuCtxPopCurrent())

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(attribute, self.device))

    def load(self, binary: Binary) -> Function:
        module = check(cu.cuModuleLoadData(binary.image))
        handle = check(cu.cuModuleGetFunction(module, binary.name.encode()))
        if binary.shared_bytes > DEFAULT_SHARED_BYTES:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(handle, attribute, binary.shared_bytes))
        return Function(handle, binary.threads, binary.shared_bytes, binary.waits)
