"""Loops of stencils and of recurrent layers, and their gradients, take few kernels a step."""

import numpy as np
import pytest
from kernels.checks import shrink_thresholds
from oracle import agree, assert_same, latest_form, rand
from runtime.schedules import GPUS

import rlx
from rlx.passes import recurrences, windows
from rlx.passes.rewrite import rewrite

pytestmark = pytest.mark.parametrize("device", GPUS)


def agreed(device, function, *arguments):
    """Checks the results, and returns the report."""
    compiled = rlx.jit(function, device=device)
    assert_same(compiled(*arguments), rlx.jit(function, device="reference")(*arguments))
    return compiled.explain(*arguments)


@pytest.mark.parametrize("shift", [1, -2, 3, (1, -1)])
def test_a_roll_and_its_gradient_are_one_load_each(device, shift):
    def rolled(x):
        return np.roll(x, shift, 1 if isinstance(shift, int) else (0, 2))

    x = rand(4, 6, 5)
    for function in (rolled, lambda x: rlx.vjp(rolled, x)[1](x), lambda x: rolled(x[1:, 1:, 1:])):
        (kernel,) = agreed(device, function, x).kernels
        assert kernel.source.count("tl.load") == 1


def waves(speed, start):
    before = now = start
    for _ in range(35):
        bend = np.roll(now, 1, 0) + np.roll(now, -1, 0) + np.roll(now, 1, 1) - 3 * now
        before, now = now, 2 * now - before + speed * bend
    return (now * now).sum()


def test_the_gradient_of_a_stencil(device, monkeypatch):
    large = np.zeros((1000, 1000))
    report = rlx.jit(rlx.grad(waves), device=device).explain(large, large)
    # Nothing clears the array of all the steps, and there are few kernels beside those of a step.
    assert max(kernel.traffic for kernel in report.kernels) < 10 * large.nbytes
    assert report.lowered.split("while")[-1].count("pointwise") == 2
    if device == "emulator":
        shrink_thresholds(monkeypatch)
    shape = (5, 7) if device == "emulator" else (301, 202)
    agreed(device, rlx.grad(waves), rand(*shape, dtype=np.float64) / 99, rand(*shape, dtype=float))


def by_rows(w, xs):
    state = np.zeros((4, 6))
    for t in range(len(xs)):
        state = np.tanh(xs[t] @ w[0] + state @ w[1]) + state @ w[1].T / 9
    return (state * state).sum()


def by_columns(w, xs):
    xs, state = xs.transpose(2, 0, 1), np.zeros((6, 4))
    for t in range(xs.shape[1] - 1, 0, -1):
        state = np.tanh(w[0].T @ xs[:, t] + w[1] @ state)
    return (state * state).sum()


@pytest.mark.parametrize("network", [by_rows, by_columns])
def test_products_leave_a_recurrent_loop(device, network, monkeypatch):
    monkeypatch.setattr(recurrences, "MIN_PRODUCT", 1)
    w = [rand(*shape, dtype=np.float64) / 3 for shape in ((5, 6), (6, 6))]
    gradient, xs = rlx.grad(network, argnums=(0, 1)), rand(40, 4, 5, dtype=np.float64)
    graph = agreed(device, gradient, w, xs).graph
    moved = rewrite(graph, [recurrences.move_products])
    bodies = [node.attrs["body"] for node in moved.nodes if node.subgraphs]
    kept = {by_rows: [2, 3], by_columns: [1, 2]}[network]
    assert [body.op_counts()["matmul"] for body in bodies] == kept


def counted(w, xs):
    state = np.zeros((xs.shape[1], 6))
    for t in range(len(xs)):
        state = np.tanh(xs[t] @ w[0] + state @ w[1])
    return (state * state).sum()


@pytest.mark.parametrize("shapes", [[(n, 4) for n in (40, 50, 33)], [(20, n) for n in (9, 11, 16)]])
def test_products_leave_a_loop_whose_trips_or_rows_vary(device, shapes, monkeypatch):
    monkeypatch.setattr(recurrences, "MIN_PRODUCT", 1)
    w, gradient = [rand(*shape) / 3 for shape in ((5, 6), (6, 6))], rlx.grad(counted, (0, 1))
    compiled, plain = (rlx.jit(gradient, device=x) for x in (device, "reference"))
    for shape in shapes:
        assert_same(compiled(w, xs := rand(*shape, 5)), plain(w, xs))
    moved = rewrite(latest_form(compiled).graph, [recurrences.move_products])
    bodies = [node.attrs["body"] for node in moved.nodes if "body" in node.attrs]
    assert [body.op_counts()["matmul"] for body in bodies] == [1, 2]
    assert compiled.compilations == 2


def test_a_loop_makes_any_number_of_trips_that_is_known_at_its_start(device):
    def smoothed(u, trips):
        v = u
        for i in range(trips):
            u = np.roll(u, 1) / 2 + u / 3 + i
        for _ in range(trips // 2):
            for _ in range(trips % 5):
                v = v - v.mean() / 9
        return u, v

    u = rand(50 if device == "emulator" else 1 << 20)
    agree(smoothed, *((u, np.int64(n)) for n in (-3, 0, 1, 2, 7, 15, 16, 17, 34)), device=device)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradient_of_sliding_windows_needs_no_atomics(device, stride, monkeypatch):
    monkeypatch.setattr(windows, "MIN_SIZE", 1)

    def loss(x, w):
        y = rlx.nn.conv2d(x, w, stride=stride, padding=1, groups=2)
        return (rlx.nn.max_pool2d(y, 2, 1) ** 2).sum()

    x, w = rand(2, 2, 7, 6, dtype=np.float64), rand(2, 1, 3, 2, dtype=np.float64)
    assert not any("atomic" in x.source for x in agreed(device, rlx.grad(loss), x, w).kernels)
    assert_same(*(rlx.jit(rlx.grad(loss), device="cpu", backend=b)(x, w) for b in ("xla", None)))


def test_rows_picked_in_strips(device, monkeypatch):
    def gather_and_add(x, source, target):
        out = np.zeros_like(x)
        np.add.at(out, target, x[source])
        return out

    if device == "emulator":
        shrink_thresholds(monkeypatch)
    rows, columns = (5, 7) if device == "emulator" else (100_001, 72)
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (rows, columns)).astype(np.float32)
    agreed(device, gather_and_add, x, *rng.integers(0, rows, (2, 3 * rows)))


@pytest.mark.parametrize("steps", [2, 31, 32])
def test_a_carry_that_is_another_scaled_is_not_stored(device, steps, monkeypatch):
    def leapfrog(a, b, c, damping):
        for _ in range(np.int64(steps)):
            a, b, c = np.roll(a, 1) / 2 + b - c, -damping * a, -b
        return a, b, c

    shrink_thresholds(monkeypatch)
    agreed(device, leapfrog, *rand(3, 40), np.float64(0.3))
