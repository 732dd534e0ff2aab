"""Host memory that XLA owns and NumPy can see.

XLA copies an operand that is not aligned, and gives each result new pages, which cost more to touch
than most kernels cost to run. So large arrays are staged into, and results donated, from a pool.
"""

from __future__ import annotations

import collections
import ctypes
import mmap
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rlx.ir import Type
from rlx.ir.types import BFLOAT16
from rlx.runtime.xla.settings import quick_own_settings

#: XLA uses an operand in place if its address is a multiple of this.
ALIGNMENT = 64
#: Smaller arrays are cheaper to copy and to allocate than to keep track of.
LARGE_BYTES = 1 << 17
#: The most memory that a pool keeps for later, and in arrays of how many types.
POOL_BYTES, POOL_TYPES = 2 << 30, 128


@quick_own_settings
def device_put(array: np.ndarray, device: jax.Device) -> jax.Array:
    with jax.core.eval_context():  # Inside the caller's `jax.jit`, the result would be a tracer.
        return jax.device_put(array, device)


def empty_at(offset: int, type: Type) -> np.ndarray:
    """A new array that starts `offset` bytes after an aligned address."""
    raw = np.empty(type.nbytes + 2 * ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT + offset
    return raw[start : start + type.nbytes].view(type.dtype).reshape(type.shape)


def surroundings_type(type: Type) -> Type:
    # XLA would widen a whole array of bfloat16 to slice it.
    dtype = np.dtype(np.uint16) if type.dtype == BFLOAT16 else type.dtype
    return Type(dtype, (type.size + ALIGNMENT // dtype.itemsize,))


def surroundings(array: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Aligned memory that holds `array`, and the position of its first element there.

    The extra bytes at each end lie in the array's own pages, so they are safe to read.
    """
    address, type = array.ctypes.data, surroundings_type(Type(array.dtype, array.shape))
    start = address - address % ALIGNMENT
    if start == address and address % mmap.PAGESIZE:
        start -= ALIGNMENT
    last_pages = {
        (end - 1) // mmap.PAGESIZE for end in (address + array.nbytes, start + type.nbytes)
    }
    if not array.flags.c_contiguous or address % array.itemsize or len(last_pages) > 1:
        return None
    memory: Any = (ctypes.c_char * type.nbytes).from_address(start)
    memory.owner = array
    return np.frombuffer(memory, type.dtype), (address - start) // array.itemsize


class Pool:
    """Arrays that nothing refers to any more. Those that have waited longest are freed first."""

    def __init__(self, device: jax.Device) -> None:
        self.device = device
        self._free: dict[Type, list[jax.Array]] = {}
        # Finalisers run at any moment, also while the lock is held, so they only queue arrays.
        self._returned: collections.deque[jax.Array] = collections.deque()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(type.nbytes * len(arrays) for type, arrays in self._free.items())

    def take(self, type: Type) -> jax.Array:
        """An array with arbitrary contents."""
        with self._lock:
            self._collect()
            if self._free.get(type):
                return self._free[type].pop()
        # XLA would borrow aligned memory, and it cannot write its results to borrowed memory.
        return device_put(empty_at(type.dtype.itemsize, type), self.device).block_until_ready()

    def give(self, array: jax.Array) -> None:
        """Keep `array`, which no computation may still be using."""
        self._returned.append(array)
        if not self._lock.locked():
            with self._lock:
                self._collect()

    def clear(self) -> None:
        with self._lock:
            self._returned.clear()
            self._free.clear()

    def _collect(self) -> None:
        while self._returned:
            array = self._returned.popleft()
            type = Type(array.dtype, array.shape)
            self._free[type] = [*self._free.pop(type, ()), array]
            while len(self._free) > POOL_TYPES or self.nbytes > POOL_BYTES:
                del self._free[next(iter(self._free))]

    def stage(self, data: np.ndarray) -> jax.Array:
        """An array of the `surroundings_type` of `data` that starts with a copy of it."""
        array = self.take(surroundings_type(Type(data.dtype, data.shape)))
        np.copyto(view(array).reshape(-1)[: data.size].view(data.dtype).reshape(data.shape), data)
        return array


class _Owner:
    """The base of a NumPy view: it lives for as long as the view, or any view of that, does."""

    def __init__(self, array: jax.Array, release: Callable[[jax.Array], None] | None) -> None:
        self.array, self.release = array, release
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (array.unsafe_buffer_pointer(), False),
        }

    def __del__(self) -> None:
        if self.release:
            self.release(self.array)


def view(array: jax.Array, release: Callable[[jax.Array], None] | None = None) -> np.ndarray:
    """The memory of `array`, writable. `release` gets the array once nothing refers to it."""
    array.block_until_ready()
    result = np.asarray(_Owner(array, release))
    return result if result.dtype == array.dtype else result.view(array.dtype)
