"""Sorts give NumPy's stable order, to the bit, whichever part of them a program needs."""

import numpy as np
import pytest
from kernels.checks import shrink_thresholds
from runtime.schedules import GPUS

import rlx
from rlx.ir.types import BFLOAT16

pytestmark = pytest.mark.parametrize("device", GPUS)
DTYPES = [np.float32, np.float64, BFLOAT16, np.int8, np.uint32, np.int64, np.uint64, bool]


def awkward(dtype, *shape):
    """Many ties, with the extremes of the dtype among them."""
    rng, dtype = np.random.default_rng(sum(shape)), np.dtype(dtype)
    if dtype.kind in "iu":
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        special = np.array([-0.0, 0.0, np.nan, -np.nan, np.inf, -np.inf]).astype(dtype)
    plain = (rng.integers(-shape[-1], shape[-1], shape) // 2).astype(dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(special, shape), plain)


def order_of(x, axis=-1):
    return np.argsort(x.astype(np.float32) if x.dtype == BFLOAT16 else x, axis, stable=True)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (got, want)))


def sizes(device, monkeypatch, small, large):
    """The emulator is slow, so there a few elements are made to take the way of many."""
    if device == "emulator":
        shrink_thresholds(monkeypatch)
    return small if device == "emulator" else large


@pytest.mark.parametrize("dtype", DTYPES)
def test_order_and_values(device, dtype, monkeypatch):
    x = awkward(dtype, *sizes(device, monkeypatch, (2, 37), (3, 70_001)))
    assert_same_bits(rlx.jit(lambda x: np.argsort(x), device=device)(x), order_of(x))
    values = rlx.jit(lambda x: np.sort(x.T, axis=0), device=device)(x)
    assert_same_bits(values, np.take_along_axis(x, order_of(x), 1).T)


@pytest.mark.parametrize("length", [2, 5, 33, 64, 700])
def test_short_rows(device, length):
    x = awkward(np.float32, 5, length)
    assert_same_bits(rlx.jit(lambda x: np.argsort(x), device=device)(x), order_of(x))


ENDS = {
    "first": lambda order: order[:, :3],
    "last": lambda order: order[:, -3:],
    "descending": lambda order: order[:, ::-1][:, :3],
    "one": lambda order: order[:, -2],
    "both ends": lambda order: order[:, :2] + order[:, -2:],
}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("name", ENDS)
def test_ends(device, name, dtype, monkeypatch):
    x, pick = awkward(dtype, *sizes(device, monkeypatch, (2, 45), (3, 700_001))), ENDS[name]
    compiled = rlx.jit(lambda x: (pick(np.argsort(x)), pick(np.sort(x))), device=device)
    order, values = compiled(x)
    assert_same_bits(order, pick(order_of(x)))
    np.testing.assert_array_equal(values, pick(np.sort(x)))


def test_only_what_is_needed_is_sorted(device):
    def traffic(function):
        report = rlx.jit(function, device=device).explain(x)
        return sum(kernel.traffic for kernel in report.kernels if kernel.name in ("sort", "merge"))

    x = np.zeros((2, 1 << 16), np.float32)
    assert traffic(lambda x: np.sort(x)) < 0.6 * traffic(lambda x: np.argsort(x))
    assert traffic(lambda x: np.partition(x, -9)[:, -9:]) < x.nbytes / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint32])
def test_places_in_the_middle_are_selected(device, dtype, monkeypatch):
    x = awkward(dtype, *sizes(device, monkeypatch, (2, 21), (5, 500_001)))
    places = [int(share * x.shape[1]) for share in (0.3, 0.5, 0.95)]

    def function(x):
        values = np.sort(x)
        return np.stack((values[:, places[0]], values[:, places[1]], values[:, places[2]]), 1)

    compiled = rlx.jit(function, device=device)
    assert_same_bits(compiled(x), np.take_along_axis(x, order_of(x), 1)[:, places].copy())
    assert "sort" not in [kernel.name for kernel in compiled.explain(x).kernels]
    x = np.nan_to_num(x, posinf=1, neginf=-1)
    median = rlx.jit(lambda x: np.median(x.T, axis=0), device=device)
    np.testing.assert_array_equal(median(x), np.median(x, axis=1))
    assert "sort" not in [kernel.name for kernel in median.explain(x).kernels]
    of_some = rlx.jit(lambda x, n: np.median(x.ravel()[:n]), device=device)
    assert "sort" not in [kernel.name for kernel in of_some.explain(x, np.int64(9)).kernels]
