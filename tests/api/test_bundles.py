"""Long lists of like NumPy arrays are stacked outside the compiled code."""

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx
from rlx.trace.flow import packed_lists

COUNT = 40


@pytest.fixture(autouse=True)
def _short_lists_are_packed(monkeypatch):
    monkeypatch.setattr(packed_lists, "FEWEST_ARRAYS", COUNT)


def layers(count=COUNT):
    made = [(rand(3, 3) / 3, rand(3)) for _ in range(count)]
    made[5], made[7] = made[2], (np.asfortranarray(made[7][0]), rand(6)[::2])
    return made


def network(layers, x):
    for w, b in layers:
        x = np.tanh(x @ w + b)
    return x


def test_writes_errors_and_ragged_arrays_keep_their_places(device):
    def step(layers, x, total, place):
        out = network(layers, x)
        total += layers[3][1]
        return out, out[place], x[x > 0]

    calls = [(layers(), rand(n, 3), rand(3), np.int64(i)) for n, i in ((4, 0), (5, 1), (6, 9))]
    agree(step, *calls, device=device)


def test_each_gradient_is_an_array_of_its_own(device):
    def loss(layers, x):
        return network(layers, x).sum()

    arguments = layers(), rand(2, 3)
    gradient = rlx.jit(rlx.grad(loss), device=device)
    found = gradient(*arguments)
    on_device = gradient(*rlx.device_put(arguments, device))
    assert_same(found, [tuple(map(np.asarray, x)) for x in on_device])
    assert all(x.flags.owndata for layer in found for x in layer)
    assert gradient.profile(*arguments).running > 0


def test_the_compiled_graph_does_not_grow_with_the_list():
    gradient = rlx.jit(rlx.grad(lambda *given: network(*given).sum()), device="cpu")
    short, long = (gradient.explain(layers(n), rand(2, 3)).kernels for n in (COUNT, 10 * COUNT))
    assert len(long) <= len(short) + 2
