"""Memory stays flat, results stay as they were, and running out of memory is survivable."""

import gc
import inspect

import numpy as np
import pytest
from oracle import rand

import rlx
from rlx.runtime.registry import get_device


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("size", [4, 1 << 15])
def test_a_later_call_never_changes_a_result(device, size, resident):
    if device == "emulator" and size > 4:
        pytest.skip("too slow to interpret")
    table = rand(size)

    @rlx.jit(device=device)
    def step(state):
        state += 1
        return state.copy(), state * 2, table.copy(), np.zeros(size), (state + 1)[::2]

    state = rlx.device_put(np.zeros(size), device) if resident else np.zeros(size)
    held = []
    for trip in range(1, 7):
        results = step(state)
        wanted = (trip, 2 * trip, table.copy(), 0, trip + 1)
        # Only a view is kept of some, and the others are written over and dropped.
        held.append((results[trip % 5][1:], np.broadcast_to(wanted[trip % 5], size)[1:]))
        for other in (x for i, x in enumerate(results) if i != trip % 5):
            other[...] = -1
        table += 1
    for result, want in held:
        np.testing.assert_array_equal(result, want[: len(result)])


def pairs(state, x):
    state += 1
    distances = np.abs(x[:, None] - x) + state
    return np.cumsum(distances, axis=0)[-1, 0] + (distances @ distances).max()


@pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"], indirect=True)
def test_running_out_of_memory_names_the_largest_arrays(device):
    compiled, state = rlx.jit(pairs), rlx.device_put(np.zeros(()), device)
    with pytest.raises(MemoryError, match=r"this call needs [\d,]{19,} bytes") as caught:
        compiled(state, np.ones(1 << 23, np.int8))
    assert isinstance(caught.value, rlx.Error)
    assert f"{8 << 46:,} bytes for f64[" in str(caught.value)
    assert any(line in str(caught.value) for line in inspect.getsource(pairs).splitlines()[2:])
    assert compiled(state, np.ones(2, np.int8)) == 4
    assert state == 1


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_running_out_of_memory_on_either_backend_of_the_cpu(backend):
    def gaps(x):
        return np.abs(x[:, None] - x)

    with pytest.raises(MemoryError, match=r"(?s)this call needs .* in gaps"):
        rlx.jit(gaps, device="cpu", backend=backend)(np.ones(1 << 23))


def test_calls_and_shapes_leave_no_objects_behind(device):
    """A short form of `soak.py`."""

    def count(sizes):
        for size in sizes:
            double = rlx.jit(lambda x: x * 2, device=device)
            assert all(double(np.ones(size)).sum() == 2 * size for _ in range(50))
        del double
        rlx.clear_caches()
        gc.collect()
        return sum(str(type(x)).startswith("<class 'rlx.runtime") for x in gc.get_objects())

    assert count([1]) == count([2, 3])


@pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)
def test_clearing_caches_empties_the_pool_and_keeps_arrays(device):
    kept, pool = rlx.device_put(np.arange(5), device), get_device(device).pool
    assert (kept + 1).sum() == 15
    assert pool.idle_bytes()
    rlx.clear_caches()
    assert not pool.idle_bytes()
    assert (kept + 1).sum() == 15


def test_the_cpu_pool_forgets_shapes_that_do_not_come_back():
    from rlx.runtime.cpu import through_xla
    from rlx.runtime.xla.memory import POOL_TYPES, Pool

    pool = Pool(through_xla.pool().device)
    for size in range(1000, 1000 + 2 * POOL_TYPES):
        pool.give(pool.take(rlx.ir.Type(np.dtype(np.uint8), (size,))))
    assert pool.nbytes == sum(range(1000 + POOL_TYPES, 1000 + 2 * POOL_TYPES))
