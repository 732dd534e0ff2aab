"""A maximum that only keeps `exp` in range has no derivative. Any other keeps its own."""

import numpy as np
import pytest
from oracle import rand

import rlx
from rlx import passes
from rlx.transforms.shifts import without_idle_shifts

LABELS = np.array([4, 0, 2, 2, 1, 3])


def shifted(x, axis=-1):
    return x - x.max(axis, keepdims=True)


def softmax(x, axis=-1):
    e = np.exp(shifted(x, axis))
    return e / e.sum(axis, keepdims=True)


def cross_entropy(x, rows=slice(None)):
    z = shifted(x).reshape(6, 5)
    return np.log(np.exp(z).sum(-1)) - z[np.arange(6)[rows], LABELS]


def log_sum_exp(x):
    peak = x.max()
    return peak + np.log(np.exp(x - peak).sum())


def masked(x):
    e = np.where(np.arange(5) < 4, np.exp(shifted(x)), 0)
    return e * x / e.sum(-1)[..., None]


def in_a_loop(x):
    for _ in range(100):
        x = softmax(x) + 0.9 * x
    return x


IDLE = {
    "softmax": softmax,
    "first axis": lambda x: softmax(x, 0).T,
    "twice": lambda x: softmax(softmax(x), 1),
    "log softmax": lambda x: shifted(x) - np.log(np.exp(shifted(x)).sum(-1, keepdims=True)),
    "cross entropy": cross_entropy,
    "log sum exp": log_sum_exp,
    "masked": masked,
    "in a loop": in_a_loop,
}
NEEDED = {
    "shift alone": shifted,
    "not normalised": lambda x: np.exp(shifted(x)),
    "epsilon": lambda x: (e := np.exp(shifted(x))) / (e.sum(-1, keepdims=True) + 0.5),
    "other axis": lambda x: (e := np.exp(shifted(x))) / e.sum(1, keepdims=True),
    "squared": lambda x: (e := np.exp(shifted(x))) * e / e.sum(-1, keepdims=True),
    "other rows": lambda x: cross_entropy(x, slice(None, None, -1)),
    "summed": lambda x: shifted(x).sum(-1) + x.max(-1),
    "filled": lambda x: np.where(x > 0, shifted(x), 1.0) + x.max(-1, keepdims=True),
    "transposed": lambda x: x[0, :3, :3].max(0)[:, None] - x[0, :3, :3].max(0) + x[1, :3, :3],
}


@pytest.mark.parametrize("name", [*IDLE, *NEEDED])
def test_gradients_through_maxima(name):
    function = (IDLE | NEEDED)[name]

    def loss(x):
        return np.sin(function(x) + 1).sum()

    x, direction = rand(2, 3, 5), rand(2, 3, 5, seed=1)
    gradient = rlx.jit(rlx.grad(loss), device="reference")
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose((gradient(x) * direction).sum(), slope, rtol=1e-5, atol=1e-8)
    graph = without_idle_shifts(passes.optimize(rlx.jit(loss).trace(x)))
    assert ("stop_gradient" in graph.op_counts()) == (name in IDLE)
