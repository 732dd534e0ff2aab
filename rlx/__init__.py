"""A compiler for plain NumPy."""

from rlx import ir, passes
from rlx.api.array import Array, block_until_ready, device_put
from rlx.api.jit import jit
from rlx.errors import DeviceError, Error, TraceError
from rlx.runtime.registry import devices, is_available

__all__ = [
    "Array",
    "DeviceError",
    "Error",
    "TraceError",
    "block_until_ready",
    "device_put",
    "devices",
    "ir",
    "is_available",
    "jit",
    "passes",
]
