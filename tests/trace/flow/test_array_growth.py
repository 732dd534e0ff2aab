"""Sizes that the data decides, and arrays whose shape changes from trip to trip."""

import types

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx


def counts(*values):
    return [(np.array([n, 3]),) for n in values]


def several_sizes(x):
    n = int(x[0])
    grid = np.zeros((n + 1, x[1]))
    grid[-1] = np.linspace(0, 1, x[1])
    return grid, np.ones(n).sum(), np.arange(2 * n)[::-1], np.eye(n).trace()


def test_computed_sizes_share_a_bound_that_widens(device):
    f = agree(several_sizes, *counts(5, 0, 64, 65, -1, 7), device=device)
    assert f.compilations == 2


def test_ranges_of_computed_floats():
    calls = [(np.array(x),) for x in ([0, 2, 0.25], [3, 1, -0.5], [1, 0, 1.0], [0, 99, 0.7])]
    agree(lambda x: np.arange(x[0], x[1], x[2]), *calls, (np.array([0, np.nan, 1]),))


@pytest.mark.parametrize("shape", [lambda n: n * n, lambda n: (n, n)])
def test_a_size_past_the_memory_leaves_later_calls_alone(shape):
    f = rlx.jit(lambda x: np.ones(shape(x[0])), device="cpu")
    with pytest.raises(MemoryError):
        f(np.array([10**7]))
    assert f(np.array([3])).size == 9


def trail(x):
    path = np.empty((0, 2))
    while x[0] < x[1]:
        x = x + [1, 0]
        path = np.vstack([path, x])
    return path


def test_an_array_outgrows_its_room(device):
    f = agree(trail, *[(np.array([0.0, n]),) for n in (3, 0, 64, 65, 10)], device=device)
    assert f.compilations == 2


def keep_distinct(points):
    kept = points[:1]
    for p in points:
        if np.abs(kept - p).sum(1).min() > 1:
            kept = np.append(kept, [p], axis=0)
        else:
            kept[-1] += 0.1  # At first this writes the argument.
    return kept


def eliminate(x):
    order = np.array([], int)
    for _ in range(len(x) - 1):
        order = np.append(order, x.argmax())
        x = np.delete(x, x.argmax())
    return x, order


def sieve(x):
    candidates, primes = np.arange(2, x.size), []
    while len(candidates):
        primes.append(candidates[0])
        candidates = candidates[candidates % candidates[0] != 0]
    return primes


def in_containers(x):
    model, table, pair = types.SimpleNamespace(seen=x[:0]), {"gram": np.ones((1, 1))}, (x[:1], 0)
    for value in x:
        if value > 0.5:
            model.seen = np.insert(model.seen, 0, value)
            table["gram"] = np.pad(table["gram"], (0, 1), constant_values=value)
        pair = np.r_[value, pair[0]], pair[1] + 1
    return model.seen, table, pair


def nested(x):
    found = np.zeros(0)
    for i in range(70):
        while len(found) < 3 * x[i] + i:
            found = np.concatenate([found, found[-1:] + 1, x[i : i + 1]])
    return found


@pytest.mark.parametrize("function", [keep_distinct, eliminate, sieve, in_containers, nested])
def test_loops_that_change_a_shape_stay_loops(function):
    shape = (80, 2) if function is keep_distinct else (80,)
    f = agree(function, (rand(*shape),), (rand(*shape, seed=1) / 9,))
    assert len(list(f.trace(rand(*shape)).walk())) < 2000


def test_a_scan_that_stops_at_a_count_of_its_own_row():
    def suppress(x):
        order, kept = x.argsort(), []
        while order.size:
            kept.append(order[0])
            order = order[np.where(x[order[1:]] - x[order[0]] > 0.3)[0] + 1]
        return kept

    agree(suppress, (rand(30),), device="cpu")


def test_gradient_through_a_growing_array():
    def loss(x):
        kept = x[:1]
        for value in x:
            if value > kept.mean():
                kept = np.append(kept, value)
        return (kept**2).sum(), kept

    x = rand(70)
    gradient, kept = rlx.jit(rlx.grad(loss, has_aux=True), device="reference")(x)
    assert_same(gradient, 2 * x * (x[:, None] == kept).sum(1))


def test_lists_and_bins_have_no_limit():
    def f(x):
        items = []
        while len(items) < x[0]:
            items.append(len(items) * 0.5)
        return sum(items), np.bincount(x).size, np.bincount(x, minlength=4)[-1]

    agree(f, *counts(2, 5, 70_000), device="cpu")


def test_a_matrix_that_a_mask_narrows_is_one_ragged_array():
    def narrow(m, count):
        for _ in range(count):
            rows, columns = m.shape
            m = m[m != m.min(1, keepdims=True)].reshape(rows, columns - 1)
            m = m + np.abs(m) / 2
        return m

    calls = [(rand(4, 9), np.int64(count)) for count in (0, 1, 5)]
    assert agree(narrow, *calls).explain(*calls[0]).graph.op_counts()["if"] <= 1


def test_an_array_that_grows_and_is_rebuilt_from_a_list_that_may_be_empty():
    def centres(points):
        found, labels = points[:1], np.zeros(len(points), int)
        for _ in range(20):
            for i, point in enumerate(points):
                distances = ((found - point) ** 2).sum(1)
                labels[i] = distances.argmin() if distances.min() < 2 else len(found)
                if labels[i] == len(found):
                    found = np.vstack([found, point])
            found = np.array([points[labels == k].mean(0) for k in np.unique(labels)])
        return found

    agree(centres, (rand(80, 2),), (rand(80, 2, seed=1),))
