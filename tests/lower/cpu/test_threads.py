"""Threads keep to their own elements."""

import numpy as np
import pytest
from lower.cpu import races, stress
from oracle import assert_same, rand

import rlx

pytestmark = pytest.mark.native
PLACES = np.random.default_rng(0).integers(0, 50, 3000)


def guarded_gathers(x):
    total = 0.0
    for i in range(len(x) // 3):
        if x[3 * i] > 0:
            total += np.exp(np.sin(np.tanh(x[3 * i + np.arange(3)]))).sum()
    return total


def guarded_scatters(x):
    out = np.zeros(4 * len(x))
    for i in range(len(x)):
        if x[i] > 0:
            np.add.at(out, 4 * i + np.arange(2), np.exp(np.sin(np.tanh(x[i]))))
    return out


def histogram(x):
    out = np.zeros(7)
    for value in x:
        if value > 0:
            out[int(value * 100) % 7] += np.exp(np.sin(value))
    return out


@pytest.mark.parametrize("function", [rlx.grad(guarded_gathers), guarded_scatters, histogram])
def test_no_two_tasks_touch_one_element(function, monkeypatch):
    x = rand(600)
    want = rlx.jit(function, device="reference")(x)
    stress.shrink_thresholds(monkeypatch)
    found = races.watch(monkeypatch)
    assert_same(rlx.jit(function, device="cpu")(x), want)
    assert not found


def test_a_scatter_leaves_other_elements_as_they_were(monkeypatch):
    stress.shrink_thresholds(monkeypatch)
    records = np.zeros(100, [("weight", "f4"), ("key", "i4")])
    records["weight"], records["key"] = -0.0, -5_000_000  # As a float, the key is a signalling NaN.
    add_at = rlx.jit(lambda x: np.add.at(x, PLACES, np.float32(1)), device="cpu")
    for pick in (lambda x: x["weight"]), (lambda x: x.view("f4")[:100]):
        got, want = records.copy(), records.copy()
        got["key"][:50] = want["key"][:50] = 0
        add_at(pick(got))
        np.add.at(pick(want), PLACES, np.float32(1))
        assert got.tobytes() == want.tobytes()
