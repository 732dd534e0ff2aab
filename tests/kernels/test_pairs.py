"""Work on all pairs, with a short axis inside, takes no memory for the pairs."""

import numpy as np
import pytest
from kernels.checks import shrink_thresholds
from oracle import assert_same, rand
from runtime.schedules import GPUS

import rlx

pytestmark = pytest.mark.parametrize("device", GPUS)


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(axis=-1)


def gravity(a, b):
    gap = b - a[:, None]
    return (gap * ((gap * gap).sum(axis=-1) + 0.1)[..., None] ** -1.5).sum(axis=1)


def energy(a, b):
    return np.exp(-np.linalg.norm(a[:, None] - b, axis=-1)).sum()


def coordinates_first(a, b):
    gap = a.T[:, :, None] - b.T[:, None]
    return (gap * np.tanh(np.einsum("kij,kij->ij", gap, gap))).max(axis=2)


PROGRAMS = {
    "gravity": gravity,
    "nearest": lambda a, b: distances(a, b).argmin(axis=1),
    "farthest": lambda a, b: np.abs(a[:, None] - b).max(axis=-1).argmax(axis=0),
    "neighbours": lambda a, b: (distances(a, b) < 2).sum(axis=1),
    "energy": energy,
    "forces": rlx.grad(energy, argnums=(0, 1)),
    "coordinates first": coordinates_first,
}


def points(device, monkeypatch, axes):
    if device == "emulator":
        shrink_thresholds(monkeypatch)
    counts = (19, 11) if device == "emulator" else (3001, 1500)
    return [rand(count, axes, dtype=np.float64, seed=count) for count in counts]


@pytest.mark.parametrize("axes", [3, 7])
@pytest.mark.parametrize("name", [*PROGRAMS, "matrix"])
def test_results(device, name, axes, monkeypatch):
    function, (a, b) = PROGRAMS.get(name, distances), points(device, monkeypatch, axes)
    want = rlx.jit(function, device="reference")(a, b)
    assert_same(rlx.jit(function, device=device)(a, b), want)


@pytest.mark.parametrize("name", PROGRAMS)
def test_memory(device, name):
    a = np.zeros((100_000, 5), np.float32)
    report = rlx.jit(PROGRAMS[name], device=device).explain(a, a[1:].copy())
    assert report.arena_bytes < len(a) ** 2 // 100


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("find", [np.argmin, np.argmax])
def test_the_first_extreme_of_a_long_row_is_found_in_one_pass(device, find, dtype, monkeypatch):
    if device == "emulator":
        shrink_thresholds(monkeypatch)
    shape = (6, 70) if device == "emulator" else (140, 40_000)
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    x[:2] = np.array([[-np.inf], [np.inf]]) if dtype == np.float32 else [[-(2**31)], [2**31 - 1]]
    if dtype == np.float32:
        x[2, [37, 5 + 32, 66]] = x[3, 0] = x[4, -1] = np.nan
    compiled = rlx.jit(lambda x: find(x, axis=1), device=device)
    assert_same(compiled(x), find(x, axis=1))
    assert sum(kernel.source.count("tl.load") for kernel in compiled.explain(x).kernels) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_powers(device, dtype):
    def powers(x):
        return [x**power for power in (-13, -12, -2, 7, 12, -2.5, -1.5, 1.5, 2.5)], x / 4, x / -0.5

    tiny = np.finfo(dtype).smallest_subnormal
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -2, tiny, 3 * tiny, np.finfo(dtype).max]
    x = np.array([*special, *np.geomspace(0.01, 100, 200)], dtype)
    results = rlx.tree.leaves(rlx.jit(powers, device=device)(x))
    for got, want in zip(results, rlx.tree.leaves(powers(x)), strict=True):
        np.testing.assert_allclose(got, want, rtol=8 * np.finfo(dtype).eps)
        assert (np.signbit(got) == np.signbit(want))[want == want].all()
