"""Eight threads that compile and call one function each get their own answer."""

import contextlib
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import assert_same, rand

import rlx

THREADS = 8
TABLE = rand(6)


def together(work):
    """The results of `work(0)`, `work(1)` and so on, started at once and switched often."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(lambda n: (start.wait(), work(n))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def settle(x, shared, scale):
    while x.max() > 1:
        x /= 2
    return x * scale + TABLE[: len(x)] + shared.sum()


def test_compiling_and_calling(device):
    compiled, shared = rlx.jit(settle, device=device), rand(4)
    resident, filters = rlx.device_put(shared, device), list(warnings.filters)

    def work(n):
        for trip in range(4):
            x, scale = np.arange(2.0 + n % 2) + n + trip, np.float64(n)
            want = settle(plain := x.copy(), shared, scale)
            assert_same((np.asarray(compiled(x, resident, scale)), x), (want, plain))

    together(work)
    assert compiled.compilations == 2
    assert warnings.filters == filters


def test_compiling_different_functions(device):
    def work(n):
        return rlx.jit(rlx.grad(lambda x: (x ** (n % 2 + 2)).sum()), device=device)(np.full(2, 2.0))

    assert_same(together(work), [np.full(2, 4.0), np.full(2, 12.0)] * (THREADS // 2))


@pytest.mark.parametrize("width", [2, 1 << 12])
def test_writing_and_reading_rows_of_one_device_array(device, width):
    if device == "emulator" and width > 2:
        pytest.skip("too slow to interpret")

    @rlx.jit
    def count(table, row):
        table[row] += 1

    table = rlx.device_put(np.zeros((THREADS, width)), device)

    def work(n):
        for trip in range(10):
            count(table, np.int64(n))
            assert (np.asarray(table)[n] == trip + 1).all()

    together(work)
    assert (np.asarray(table) == 10).all()


def test_an_error_reaches_only_its_own_thread(device):
    pick = rlx.jit(lambda i: TABLE[i], device=device)

    def work(n):
        try:
            return pick(np.int64(n))
        except IndexError as error:
            return str(error)

    refusals = [f"index {n} is out of bounds for axis 0 with size 6" for n in (6, 7)]
    assert together(work) == [*TABLE, *refusals]


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.complex64, np.uint8])
def test_writing_rows_of_one_numpy_array(device, dtype):
    @rlx.jit(device=device)
    def count(table, row):
        table[row] += 1

    table = np.zeros((3, THREADS), dtype).T
    together(lambda n: [count(table, np.int64(n)) for _ in range(10)])
    assert (table == 10).all()


@pytest.mark.usefixtures("reference_by_default")
def test_caches_are_cleared_while_threads_compile():
    shared, results = rlx.jit(lambda x: x + 1), []

    def work():
        for size in range(20):
            results.append(rlx.jit(np.sum)(shared(np.ones(size % 4))) == size % 4 * 2)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    rlx.clear_caches()
    for thread in threads:
        thread.join()
    assert results == [True] * 60


def test_what_another_process_writes_to_a_mapped_file_is_kept(tmp_path):
    ours = np.memmap(tmp_path / "table", np.float64, "w+", shape=3)
    theirs = np.memmap(tmp_path / "table", np.float64, "r+")
    meanwhile = types.SimpleNamespace(write=lambda _: theirs[2:].fill(7))

    @rlx.jit(device="cpu")
    def negate(table):
        print(table[0])
        table[0] = -table[0]

    with contextlib.redirect_stdout(meanwhile):
        negate(ours)
    assert (np.signbit(theirs[0]), theirs[2]) == (True, 7)
