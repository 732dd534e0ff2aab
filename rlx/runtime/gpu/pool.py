"""Device memory that is kept for reuse, so that a warm call allocates none from the driver."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Any

from rlx.lower.nests.arena import ALIGNMENT
from rlx.runtime.faults import OutOfMemory
from rlx.runtime.gpu.driver import Driver

#: Sizes round up to this many leading bits, which wastes at most an eighth.
SIZE_BITS = 4
#: The pool does not grow while more than this share of the device's memory lies idle in it.
IDLE_SHARE = 0.5


def block_size(nbytes: int) -> int:
    """The size of the block that holds `nbytes`."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - SIZE_BITS, 0))
    return max(-(-nbytes // step), 1) * step


class Pool:
    """All work is on one queue, so a block may be reused while its last use is still pending."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        #: The idle blocks of each size. Any thread may push one, with no lock. They are heaps
        #: so that the block handed out depends only on which are idle: addresses then repeat.
        self.idle: defaultdict[int, list[int]] = defaultdict(list)
        #: Idle blocks that another library was given, and may still have work queued on. The fence
        #: for that waits until one is reused: in a finaliser it could spoil that library's capture.
        self.exported: defaultdict[int, list[int]] = defaultdict(list)
        #: How many blocks have been allocated from the driver.
        self.allocations = 0

    def take(self, size: int) -> int:
        """The address of a block, whose `size` is a `block_size`."""
        if idle := self.idle[size]:
            return heappop(idle)
        if exported := self.exported[size]:
            address = heappop(exported)
            self.driver.follow_others()
            return address
        if self.idle_bytes() > IDLE_SHARE * self.driver.capacity:
            self.release()
        self.allocations += 1
        try:
            return self.driver.allocate(size)
        except MemoryError:
            gc.collect()
            self.release()
        try:
            return self.driver.allocate(size)
        except MemoryError:
            raise OutOfMemory(
                f"The device is out of memory: {size:,} more bytes do not fit in its "
                f"{self.driver.capacity:,}.",
                hint="Drop the device arrays that you no longer need, or use smaller ones.",
            ) from None

    def idle_bytes(self) -> int:
        heaps = (*self.idle.items(), *self.exported.items())
        return sum(size * len(blocks) for size, blocks in heaps)

    def release(self) -> None:
        """Give every idle block back to the driver."""
        idle, exported = (_drained(heaps.values()) for heaps in (self.idle, self.exported))
        if exported:
            self.driver.follow_others()
        self.driver.wait()
        for address in idle + exported:
            self.driver.free(address)


def _drained(heaps: Iterable[list[int]]) -> list[int]:
    return [heap.pop() for heap in heaps for _ in range(len(heap))]


class Block:
    """Memory of a pool, to which it returns when dropped."""

    def __init__(self, pool: Pool, size: int, address: int) -> None:
        self.address = address
        #: Where it waits to be used again.
        self.heap = pool.idle[size]

    # `push` is bound here because globals may be gone by the time Python exits.
    def __del__(self, push: Any = heappush) -> None:
        push(self.heap, self.address)
