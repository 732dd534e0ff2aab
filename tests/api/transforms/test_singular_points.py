"""Derivatives where a formula's steps have kinks, roots or poles, though the formula need not."""

import math

import numpy as np
import pytest
from numpy import cos, exp, expm1, log, log1p, maximum, minimum, sign, sin, sqrt, where
from numpy.testing import assert_allclose, assert_array_equal
from oracle import rand

import rlx

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")

WEIGHTS = np.array([1.0, -2.0, 2.0])  # Their length is 3.
LINE = np.arange(1.0, 41)


@pytest.fixture(autouse=True)
def default_device(monkeypatch):
    monkeypatch.setenv("RLX_DEVICE", "reference")


def slopes(f, x):
    """The first derivative, in both modes and from inside and outside a batch."""
    pair = np.array([x, x + 0.25])
    return [
        rlx.grad(f)(x),
        rlx.jvp(f, (x,), (1.0,))[1],
        rlx.vmap(rlx.grad(f))(pair)[0],
        rlx.grad(lambda pair: rlx.vmap(f)(pair).sum())(pair)[0],
    ]


def check(f, slope, curvature, x=0.0):
    x = np.float64(x)
    assert rlx.value_and_grad(f)(x)[0] == pytest.approx(f(x), 1e-14)
    assert_allclose(slopes(f, x), slope, atol=1e-12)
    if curvature is not None:
        assert_allclose([rlx.hessian(f)(x), rlx.hvp(f, x, 1.0)], curvature, atol=1e-12)


def relu(x):
    return maximum(x, 0)


def sigmoid(x):
    e = exp(-abs(x))
    return where(x >= 0, 1 / (1 + e), e / (1 + e))


def huber(x):
    inner = minimum(abs(x), 1)
    return inner * inner / 2 + abs(x) - inner


def length(x):
    return np.linalg.norm(x * WEIGHTS)


def matern(r):
    return (1 + r + r * r / 3) * exp(-r)


def safe_root(s):
    return where(s > 0, sqrt(where(s > 0, s, 1)), 0)


def three_ways(x):
    if x > 0:
        return sin(x)
    if x < 0:
        return x
    return 0.0


def three_long_ways(x):
    if x > 0:
        return sin(x * LINE).sum()
    if x < 0:
        return (x * LINE).sum()
    return np.float64(0)


def kink_in_a_branch(x):
    if x > 0:
        return expm1(abs(x) * LINE).mean()
    return expm1(-abs(x) * LINE).mean()


def kinks_across_a_loop(x):
    line = x * LINE
    sizes, total = abs(line), 0.0
    for i in range(len(line)):
        total += sin(sizes[i]) * sign(line[i])
    return total


def masked_sigmoid(x):
    z, out = x * WEIGHTS, np.zeros(3)
    out[z >= 0] = 1 / (1 + exp(-abs(z[z >= 0])))
    out[~(z >= 0)] = 1 / (1 + exp(abs(z[~(z >= 0)])))
    return out.sum()


def kink_in_a_checkpoint(x):
    return where(x >= 0, 1, -1) * rlx.checkpoint(lambda y: sin(abs(y)))(x)


KINKED = {
    "sigmoid": (sigmoid, 1 / 4, 0),
    "softplus": (lambda x: relu(x) + log1p(exp(-abs(x))), 1 / 2, 1 / 4),
    "softplus in Python": (lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))), 1 / 2, 1 / 4),
    "log cosh": (lambda x: abs(x) + log1p(exp(-2 * abs(x))), 0, 1),
    "huber": (huber, 0, 1),
    "elu": (lambda x: where(x > 0, x, expm1(minimum(x, 0))), 1, None),
    "two relus": (lambda x: relu(x) - relu(-x), 1, 0),
    "nested relus": (lambda x: relu(-relu(x)) + max(-max(x, 0), 0), 0, 0),
    "common zero": (lambda x: maximum(sin(x), minimum(x, 0)), 1, None),
    "sign": (lambda x: sign(x) * log1p(abs(x)), 1, None),
    "sign of a root": (lambda x: sign(x) * sqrt(x * x), 1, 0),
    "copysign": (lambda x: np.copysign(np.tanh(abs(x)), -x), -1, 0),
    "heaviside": (lambda x: np.heaviside(x, 0.5) * x + np.heaviside(-x, 0.5) * sin(x), 1, 0),
    "strict masks": (lambda x: (x > 0) * x + (x < 0) * sin(x), 1, 0),
    "mixed masks": (lambda x: where(x > 0, x, 0) + where(x >= 0, 0, x), 1, 0),
    "two sides": (lambda x: where(x > 2 * x * x, x, 2 * x * x) - abs(x - 2 * x * x) / 2, 0.5, 2),
    "product of sizes": (lambda x: abs(x * WEIGHTS) @ abs(x * WEIGHTS), 0, 18),
    "three ways": (three_ways, 1, 0),
    "branch": (kink_in_a_branch, LINE.mean(), (LINE**2).mean()),
    "loop": (kinks_across_a_loop, LINE.sum(), 0),
    "assignments": (masked_sigmoid, 1 / 4, 0),
    "checkpoint": (kink_in_a_checkpoint, 1, 0),
}
GUARDED = {
    "sinc": (lambda x: where(x == 0, 1, sin(x) / x), 0, -1 / 3),
    "exprel": (lambda x: 1.0 if x == 0 else math.expm1(x) / x, 1 / 2, 1 / 3),
    "versine": (lambda x: where(abs(x) > 0, (1 - cos(x)) / x**2, 0.5), 0, -1 / 12),
    "box-cox": (lambda x: where(x != 0, (LINE**x - 1) / x, log(LINE))[1], log(2) ** 2 / 2, None),
    "sinc of a length": (lambda x: where(length(x) > 0, sin(length(x)) / length(x), 1), 0, -3),
}
ROOTED = {
    "cosine": (lambda x: cos(sqrt(x)), -1 / 2, 1 / 12),
    "both signs": (lambda x: where(x > 0, cos(sqrt(x)), np.cosh(sqrt(-x))), -1 / 2, 1 / 12),
    "flat": (lambda x: x * sqrt(x), 0, None),
    "two roots": (lambda x: sqrt(2 * x) * sqrt(8 * x + x * x), 4, None),
    "cube": (lambda x: np.cbrt(x**3), 1, 0),
    "arccos": (lambda x: np.arccos(1 - x) ** 2, 2, 2 / 3),
    "element": (lambda x: cos(sqrt(x * LINE)[1]), -1, 1 / 3),
    "matern": (lambda x: matern(length(x)), 0, -3),
    "safe matern": (lambda x: matern(safe_root(((x * WEIGHTS) ** 2).sum())), 0, -3),
    "hypot": (lambda x: cos(np.hypot(3 * x, 4 * x + x * x)), 0, -25),
    "hill": (lambda x: 1 / (1 + 2 / x), 1 / 2, -1 / 2),
    "logarithm": (lambda x: exp(log(x) + 1), math.e, 0),
}
SMOOTH = KINKED | GUARDED | ROOTED


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_formula_has_its_derivatives(name):
    check(*SMOOTH[name])


def test_a_branch_that_gives_the_same_value_stands_in():
    found = rlx.grad(three_long_ways)(0.0), rlx.jvp(three_long_ways, (0.0,), (1.0,))[1]
    assert_allclose(found, LINE.sum())


def test_points_other_than_zero():
    check(huber, 1, None, x=1)
    check(lambda x: sigmoid(3 * x - 1.5), 3 / 4, 0, x=0.5)
    check(lambda x: sign(x - 0.3) * abs(0.3 - x), 1, 0, x=0.3)
    check(lambda x: where(x - 1 == 0, 1, log(x) / (x - 1)), -1 / 2, 2 / 3, x=1)
    check(lambda x: where(sin(x) == 0, 1, x / sin(x)), 0, 1 / 3)

    def logarithmic_mean(p):
        return p[0] if p[0] - p[1] == 0 else (p[0] - p[1]) / (log(p[0]) - log(p[1]))

    assert_allclose(rlx.grad(logarithmic_mean)(np.full(2, 3.0)), 0.5)
    assert_allclose(rlx.hessian(logarithmic_mean)(np.ones(2)), (1 - 2 * np.eye(2)) / 6)


def test_a_vector_over_its_guarded_length():
    def squash(v):
        size = np.linalg.norm(v)
        return v / where(size == 0, 1, size) * np.tanh(size)

    assert_allclose(rlx.jacobian(squash)(np.zeros(3)), np.eye(3))


def test_on_each_device(device):
    def loss(x):
        smooth = sigmoid(x) + sign(x) * log1p(abs(x)) + where(x == 0, 1, expm1(x) / x)
        return (smooth + cos(sqrt(x))).sum()

    found = rlx.jit(rlx.grad(loss), device=device)(np.float32([0, 1e-2]))
    assert_allclose(found, 1 / 4 + 1 + 1 / 2 - 1 / 2, 1e-2)


def test_third_derivatives_and_those_that_jax_takes():
    jax = pytest.importorskip("jax")
    assert rlx.grad(rlx.grad(rlx.grad(sigmoid)))(0.0) == pytest.approx(-1 / 8)
    kernel = rlx.to_jax(lambda x: matern(np.linalg.norm(x)))
    assert_allclose(jax.jacrev(jax.grad(kernel))(np.zeros(2, "f")), -np.eye(2) / 3, 1e-6)


def test_a_lone_kink_has_the_mean_of_its_sides():
    kinks = (abs, relu, lambda x: np.clip(x, 0, 1), length, lambda x: sqrt(abs(x)))
    assert [rlx.grad(f)(0.0) for f in kinks] == [0, 0.5, 0.5, 0, 0]


def summed_in_a_loop(x):
    total = 0.0
    for k in range(20):
        total += sqrt(k * x)
    return total * total


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sqrt(x * LINE).sum() ** 2,
        lambda x: np.prod(sqrt(x * LINE[:2])),
        lambda x: ((x ** (LINE[:2] / 2)) ** 2).sum(),
        lambda x: (sqrt(x) ** LINE[1:3]).sum(),
        summed_in_a_loop,
    ],
)
def test_an_infinite_slope_times_a_chance_zero_is_not_finite(f):
    assert not np.isfinite(slopes(f, np.float64(0))).any()


def test_an_infinite_slope_that_is_discarded_stays_out():
    x, used = np.array([0.0, 4.0]), np.array([False, True])
    losses = (
        lambda x: where(used, sqrt(x), 0).sum() ** 2,
        lambda x: where(x > 0, sqrt(x), 0).sum() ** 2,
        lambda x: where(x == 0, 0, sqrt(x)).sum() ** 2,
        lambda x: (sqrt(x) @ used) ** 2,
        lambda x: sqrt(x).max() ** 2,
        lambda x: (np.cumsum(sqrt(x)[::-1]) ** 2)[0],
    )
    assert_array_equal([rlx.grad(f)(x) for f in losses], [[0, 1]] * len(losses))


def test_a_jump_leaves_the_derivatives_in_other_values_alone():
    def loss(z, w):
        return (sign(relu(z)) * w * (1 + abs(relu(z)))).sum()

    found = rlx.grad(loss, (0, 1))(np.array([-1.0, 1.0]), np.zeros(2))
    assert_array_equal(found, [[0, 0], [0, 2]])


@pytest.mark.parametrize("kernel", ["matern", "exponential", "powered"])
def test_kernels_at_distance_zero(kernel):
    points, y = np.round(4 * rand(4, 2)) / 4, rand(4)

    def fit(scales):
        z = points * scales
        squares = (z * z).sum(1)
        gram = {
            "matern": lambda: matern(sqrt(5 * relu(squares[:, None] + squares - 2 * z @ z.T))),
            "exponential": lambda: exp(-np.linalg.norm(z[:, None] - z, axis=-1)),
            "powered": lambda: exp(-(abs(z[:, None] - z) ** 0.5).sum(-1)),
        }[kernel]()
        return y @ np.linalg.solve(gram + np.eye(4), y)

    scales, step = np.array([1.0, 2.0]), np.array([1e-6, 0])
    orders = [(fit, rlx.grad(fit)), (rlx.grad(fit), rlx.hessian(fit))]
    for f, derivative in orders[: 1 if kernel == "powered" else 2]:  # That one is a cusp.
        expected = (f(scales + step) - f(scales - step)) / 2e-6
        assert_allclose(derivative(scales)[0], expected, 1e-5)


def test_ordinary_networks_are_differentiated_as_they_are(monkeypatch):
    def loss(w, x):
        h = relu(rlx.nn.layer_norm(x @ w))
        h = np.clip(h + relu(h @ w) @ w, 0, 6)
        z = (h / np.linalg.norm(h, axis=1, keepdims=True)) @ w
        return (relu(z) - z * x + log1p(exp(-abs(z)))).sum() + abs(w).sum()

    def counts():
        rlx.clear_caches()
        return rlx.grad(loss).explain(rand(4, 4), rand(3, 4)).graph.op_counts()

    settled = counts()
    monkeypatch.setattr(rlx.transforms, "settled", lambda graph, *_: graph)
    assert settled == counts()
