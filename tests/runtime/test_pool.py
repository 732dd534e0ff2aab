"""The pool reuses memory, gives it back under pressure, and says so when there is none."""

import numpy as np
import pytest

from rlx.errors import DeviceError
from rlx.lower.nests.arena import ALIGNMENT
from rlx.runtime.gpu.device import GpuDevice
from rlx.runtime.gpu.pool import block_size
from rlx.runtime.sharing import share

emulator = pytest.importorskip("rlx.runtime.gpu.emulator")
KIB = 1024


class SmallDriver(emulator.EmulatorDriver):
    def __init__(self):
        super().__init__(0)
        self.capacity, self.held = 64 * KIB, {}

    def allocate(self, nbytes):
        if sum(self.held.values()) + nbytes > self.capacity:
            raise MemoryError
        address = super().allocate(nbytes)
        self.held[address] = nbytes
        return address

    def free(self, address):
        del self.held[address]
        super().free(address)


@pytest.fixture
def device():
    return GpuDevice("emulator", SmallDriver())


def put(device, kibibytes):
    return device.put(np.ones(kibibytes * KIB, np.uint8))


@pytest.mark.parametrize("nbytes", [0, 1, 256, 257, 4097, 10**6, 2**33 + 1])
def test_blocks_are_aligned_and_waste_little(nbytes):
    size = block_size(nbytes)
    assert size % ALIGNMENT == 0
    assert max(nbytes, 1) <= size <= max(nbytes + ALIGNMENT, nbytes * 9 / 8)


def test_a_block_is_reused_only_once_dropped(device):
    first, second = put(device, 1), put(device, 1)
    address = first.address
    del first
    assert put(device, 1).address == address != second.address
    assert device.pool.allocations == 2


def test_idle_memory_is_bounded(device):
    put(device, 40)
    put(device, 1)
    assert list(device.driver.held.values()) == [KIB]


def test_idle_memory_makes_way(device):
    put(device, 8)
    assert put(device, 60).read().all()


def test_running_out_of_memory_leaves_the_device_usable(device):
    kept = put(device, 40)
    with pytest.raises(DeviceError, match="out of memory: 32,768 more bytes"):
        put(device, 32)
    assert kept.read().all() and put(device, 8).read().all()


@pytest.mark.parametrize("reuse", [lambda device: put(device, 1), GpuDevice.clear_caches])
def test_other_libraries_are_waited_for_when_their_block_is_reused(device, reuse, monkeypatch):
    """Not when it is dropped, which may be while one of them captures a graph."""
    fences = []
    monkeypatch.setattr(device.driver, "follow_others", lambda: fences.append(None))
    share(put(device, 1))
    assert not fences
    reuse(device)
    assert len(fences) == device.pool.allocations == 1
