"""Compiled code draws plain code's very numbers, and leaves each generator where that would."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from oracle import agree_on_effects, assert_same, rand

import rlx
from rlx import samplers

DEVICES = ["reference", "cpu"]
P = np.array([0.2, 0.5, 0.3])


def shared_laws(g, x, n):
    return (
        *(g.random(), g.uniform(x, 5), g.uniform(high=x), g.standard_normal(), g.normal(x, x)),
        *(g.lognormal(x), g.exponential(x), g.standard_exponential(), g.poisson(x * n * n)),
        *(g.gamma(x), g.beta(x, 2), g.binomial(9 * n * n, x / 4), g.geometric(x / 4)),
        *(g.choice(n), g.choice([4, 5, 9]), g.choice(P), g.choice(3, p=P)),
    )


def legacy_laws(g, x, n):
    integers = g.randint(n), g.randint(-n, 2**40), g.randint(n, n + 1), g.randint(2**32)
    return *shared_laws(g, x, n), g.rand(), g.randn(), *integers


def modern_laws(g, x, n):
    return *shared_laws(g, x, n), g.integers(n), g.integers(-n, 2**40), g.integers(n, n + 1)


def python_laws(g, x, n):
    integers = g.randrange(n), g.randint(-n, 2**40), g.randrange(n, n + 1), g.randrange(2**32)
    return g.random(), g.uniform(x, 5), g.expovariate(x), g.gauss(0, x), g.choice(P), *integers


SOURCES = {
    "global": (legacy_laws, lambda: np.random),
    "RandomState": (legacy_laws, lambda: np.random.RandomState(np.random.PCG64(1))),
    "Generator": (modern_laws, lambda: np.random.default_rng(1)),
    "random": (python_laws, lambda: random),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("laws", "make"), SOURCES.values(), ids=SOURCES)
def test_scalar_draws_have_the_same_bits_and_types(laws, make, device):
    def f(g, xs):
        rows = np.zeros((len(xs), len(first := laws(g, 1.5, 3))))
        for i in range(len(xs)):
            rows[i] = laws(g, float(xs[i]), i % 7 + 1)
        return first, rows.view(np.int64)

    xs = np.linspace(0.5, 3, 200 if device == "cpu" else 9)
    assert agree_on_effects(f, *[lambda: (make(), xs)] * 2, device=device).compilations == 1


@pytest.mark.native
def test_common_draws_in_a_native_loop_need_no_python():
    def walk(x, rng):
        for _ in range(100):
            x += np.random.normal() * rng.integers(3) + random.random() * np.random.choice(3, p=P)
        return x

    assert all(x.is_native for x in samplers.SAMPLERS)
    explained = rlx.jit(walk, device="cpu").explain(np.float64(0), np.random.default_rng(0))
    assert explained.host_steps == 0


def arrays(x, rng):
    np.random.seed(3)
    noise = np.random.normal(x, 0.1) + rng.uniform(size=x.shape) + np.random.randn(*x.shape)
    rng.shuffle(x)
    picks = rng.choice(len(x), 3, replace=False), np.random.permutation(x), rng.dirichlet(P)
    return noise, picks, scipy.stats.t.rvs(4, size=2), scipy.stats.norm(1, 2).rvs(random_state=rng)


def lists(x, rng):
    rows, names = [x + i for i in range(5)], ["a", "b", "c"]
    random.shuffle(rows)
    rng.shuffle(rows)
    random.choice(rows)[0] = 9
    return (
        rows,
        random.choice(names),
        random.sample(rows, 2),
        random.choices(names, k=2),
        rng.choice(names),
    )


def own_generators(x, rng):
    seeded, total = np.random.default_rng(int(abs(x[0]) * 100)), np.random.RandomState(4).rand()
    fixed = random.Random(5)
    for _ in range(7):
        total += seeded.normal() + fixed.random() + np.random.default_rng(rng).random()
    return total, seeded.random(2)


def fails_late(x, rng):
    for i in range(40):
        print(np.random.randint(100))
        x[int(rng.random() + i * abs(x[0]))] = x[0]


def bad_parameter(x, rng):
    return np.random.rand(), rng.normal(0, x[0] - 100)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("f", [arrays, lists, own_generators, fails_late, bad_parameter])
def test_programs(f, device):
    calls = (lambda i=i: (rand(6, seed=i), np.random.default_rng(i)) for i in range(3))
    agree_on_effects(f, *calls, device=device)


@rlx.host
def kick():
    return np.zeros(np.random.randint(1, 9))


@pytest.mark.parametrize(("device", "backend"), [("cpu", None), ("cpu", "xla"), ("emulator", None)])
def test_a_replay_keeps_its_place_among_draws_that_the_host_made(device, backend):
    def f(x):
        for _ in range(12):
            x = x + np.random.randn() + len(kick())
        return x

    agree_on_effects(f, lambda: (np.ones(2),), device=device, backend=backend)


def test_a_seeded_generator_of_its_own_gives_constants(tmp_path):
    def f(x):
        return x + np.random.default_rng(0).normal(size=3)

    rlx.save(f, tmp_path / "f.rlx", P)
    assert_same(rlx.load(tmp_path / "f.rlx", device="reference")(P), f(P))


@pytest.mark.native
def test_threads_share_out_one_stream():
    @rlx.jit(device="cpu")
    def draws(out):
        for i in range(len(out)):
            out[i] = np.random.rand()
        return out

    draws(np.zeros(50_000))
    np.random.seed(0)
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate([*pool.map(draws, np.zeros((8, 50_000)).copy())])
    assert (np.sort(found) == np.sort(np.random.RandomState(0).rand(len(found)))).all()


def noisy_loss(w):
    x, drift = w, 0.0
    while drift < 30:  # So the gradient repeats the trips.
        x = np.tanh(np.random.normal(x, w**2)) + np.random.uniform(-w[0], w[1]) * np.random.randn(3)
        x = x + scipy.stats.norm.rvs(loc=w, scale=0.1) * np.random.gamma(2.0, w[2])
        drift += np.random.rand()
    return x.sum()


@pytest.mark.parametrize("wrap", [lambda f: f, rlx.checkpoint], ids=["plain", "checkpoint"])
def test_gradients_pass_through_noise_and_draw_it_once(wrap):
    def seeded(f, w):
        np.random.seed(0)
        return f(w), np.random.rand()

    (value, gradient), after = seeded(rlx.value_and_grad(wrap(noisy_loss)), P)
    assert_same((value, after), seeded(noisy_loss, P))
    steps = 1e-6 * np.eye(3)
    slopes = [(seeded(noisy_loss, P + h)[0] - seeded(noisy_loss, P - h)[0]) / 2e-6 for h in steps]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5)


def test_vmap_draws_for_each_element_in_turn():
    def f(x):
        return x * np.random.rand() + (np.random.randn(2) if x[0] > 0 else 0)

    np.random.seed(0)
    found = rlx.vmap(f)(rand(6, 2))
    np.random.seed(0)
    assert_same(found, np.stack([f(x) for x in rand(6, 2)]))
