"""Kernels and library calls stop at lengths that only a run knows."""

import numpy as np
import pytest
from kernels.checks import shrink_thresholds
from oracle import assert_same, rand
from runtime.schedules import GPUS

import rlx
from rlx.lower.gpu.libraries import fourier

pytestmark = pytest.mark.parametrize("device", GPUS)


@pytest.fixture
def lengths(device, monkeypatch):
    """Lengths under one bound. The emulator's are small, and so are its tiles."""
    if device != "emulator":
        return 1500, 2048, 1025, 1600, 130
    shrink_thresholds(monkeypatch)
    return 50, 64, 33, 3


def agreed(device, function, arguments, lengths):
    compiled, plain = (rlx.jit(function, device=x) for x in (device, "reference"))
    for n in lengths:
        assert_same(compiled(*(given := arguments(n))), plain(*given))
    assert compiled.compilations == 2


def attention(x, w):
    powers = np.exp(x @ x.T / 20)
    return powers / powers.sum(1, keepdims=True) @ x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w,
        lambda x, w: x.T @ x,
        lambda x, w: x[x[:, 0] > 0] @ w,
        lambda x, w: rlx.grad(lambda w: np.tanh(x @ w / 9).sum())(w),
        lambda x, w: (x.sum(), x.std(0), x.argmax(), x.cumsum()),
        attention,
    ],
)
def test_products_and_reductions(device, lengths, function):
    width = 20 if device == "emulator" else 200
    agreed(device, function, lambda n: (rand(n, width), rand(width, width)), lengths)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b.T, a[1:, 1:] * a[:-1, :-1], np.roll(a, 3, 1)),
        lambda a, b: (a.sum(), a.max(), a.argmax(1), np.exp(a) / np.exp(a).sum(1, keepdims=True)),
        lambda a, b: (c := np.sin(a[1:] - b[:-1]), c.max(), (c * a[1:]).sum(), c.T.argmin()),
        lambda a, b: (a @ b.T / len(a), a[:20] @ b[:, :20] / len(a)),
    ],
)
def test_rows_that_are_whole_vectors_and_rows_that_are_not(device, lengths, function, dtype):
    def arguments(n):
        return [rand(n, n, dtype=dtype, seed=seed) for seed in range(2)]

    agreed(device, function, arguments, lengths[:3])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_sorts(device, lengths, dtype):
    def sorts(x):
        kept = x[0, x[0] > 0]
        return (
            np.sort(x),
            np.argsort(x, stable=True),
            np.sort(kept),
            np.median(x[1]),
            np.quantile(x[:, 1:], [0.3, 1], axis=1),
            np.argsort(x * 2, stable=True)[:, -2:],
            np.sort(x[1] // 3)[::-1][:2],
        )

    def arguments(n):
        x = (rand(2, n * (1 if device == "emulator" else 64)) * 9).astype(dtype)
        x[0, 1] = np.iinfo(dtype).max if dtype == "i4" else np.nan if n % 2 else -0.0
        return [x]

    agreed(device, sorts, arguments, lengths)


@pytest.mark.parametrize(
    "function",
    [
        np.linalg.solve,
        lambda a, b: np.linalg.cholesky(a @ a.T),
        rlx.grad(lambda a, b: np.linalg.solve(a, b).sum()),
    ],
)
def test_factorisations(device, lengths, function):
    agreed(device, function, lambda n: (rand(n, n) + n * np.eye(n)[::-1], rand(n)), lengths)


def test_a_ragged_product_copies_no_operand(device):
    compiled = rlx.jit(lambda x, w, n: x[:n] @ w, device=device)
    report = compiled.explain(np.zeros((100_000, 256)), np.zeros((256, 256)), np.int64(3))
    assert [x.name for x in report.kernels if x.flops] == ["matmul"]
    assert report.arena_bytes < 1000


def test_a_split_sum_is_right_when_only_some_parts_meet_an_infinity(device, lengths):
    def slope(x, w, n):
        return rlx.grad(lambda rate: ((x * rate)[:n] * w[:n]).sum())(np.float64(2))

    size = 150 if device == "emulator" else 3_000_000
    x, w, n = rand(size), rand(size, seed=1), size // 2
    x[n:] = np.inf
    assert_same(rlx.jit(slope, device=device)(x, w, np.int64(n)), x[:n] @ w[:n])


def test_a_loop_makes_as_many_trips_as_a_run_asks_for(device):
    """CUDA makes them in long rounds, then in short ones, and then one by one."""

    def count(x, steps):
        for step in steps:
            x = np.roll(x, 1) + step
        return x

    size, lengths = (9, (9, 11, 2)) if device == "emulator" else (99_000, (1024, 599, 512, 65, 137))
    agreed(device, count, lambda n: (np.arange(size), np.arange(n)), lengths)


@pytest.mark.parametrize(
    "function",
    [
        lambda m: np.fft.rfft(m[:, :7]),
        lambda m: np.fft.irfft(m * (1 + 2j)),
        lambda m: np.fft.ifft(m.T, axis=0),
        lambda m: np.fft.fft2(m.reshape(-1, 2, 4)),
    ],
)
def test_a_ragged_batch_of_transforms_is_cut_short(device, function, monkeypatch):
    monkeypatch.setattr(fourier, "MIN_CUT_ELEMENTS", 0)

    def of_first_rows(m, count):
        return function(m[:count])

    compiled, m = rlx.jit(of_first_rows, device=device), rand(100, 8)
    for count in np.array([0, 2, 3, 50, 51, 100]):
        m[count:], m[:count] = np.nan, rand(count, 8)
        assert_same(compiled(m, count), of_first_rows(m, count))
    assert compiled.explain(m, count).lowered.count("cufft") == len(fourier.SHARES)
