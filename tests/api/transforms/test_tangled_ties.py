"""Kinks that tie together, though nothing in their formulas says that they must."""

import numpy as np
import pytest
from numpy import maximum, minimum, where
from numpy.testing import assert_allclose, assert_array_equal
from oracle import rand

import rlx

SIGNS, ZERO = np.array([1.0, -1.0]), np.zeros(1)


def relu(x):
    return maximum(x, 0)


def clamped_often(x, trips=10):
    for _ in range(trips):
        x = relu(x)
    return x


def through_a_carry(x):
    return (clamped_often(x) - relu(-x)).sum()


def in_branches(x):
    a, b = x[0] * SIGNS @ np.eye(2)
    return (a if a > 0 else 0.0) - (b if b > 0 else 0.0)


#: Each is the sum of `x`.
IDENTITIES = {
    "carry": through_a_carry,
    "product": lambda x: relu(relu(x * SIGNS) @ np.eye(2)) @ [1, 2] - 3 * relu(-x[0]),
    "where": lambda x: where((z := x[:, None] @ SIGNS[None]) > 0, z, 0).sum(0) @ SIGNS,
    "mask": lambda x: ((z := x[:, None] @ SIGNS[None]) * (z > 0)).sum(0) @ SIGNS,
    "branches": in_branches,
    "threshold": lambda x: (where(x > ZERO, x - ZERO, 0) + minimum(x, 0)).sum(),
    "three-way tie": lambda x: np.array([0, x[0], x[0]]).max() + minimum(x[0], 0),
    "pooled": lambda x: relu(np.array([x[0], -1, -1])).max() + minimum(x[0], 0),
    "sum": lambda x: relu(relu(x).sum()) + minimum(x, 0).sum(),
    "checkpoint": lambda x: rlx.checkpoint(through_a_carry)(x),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_smooth_function_has_its_derivative(name):
    f, x, pair = IDENTITIES[name], np.zeros(1), np.array([[0.0], [0.25]])
    assert rlx.value_and_grad(f)(x) == (0, 1)
    assert rlx.jvp(f, (x,), (np.ones(1),)) == (0, 1)
    assert rlx.vjp(f, x)[1](1.0) == (1,)
    assert_array_equal(rlx.vmap(rlx.grad(f))(pair), 1)
    assert_array_equal(rlx.grad(lambda pair: rlx.vmap(f)(pair).sum())(pair), 1)
    assert rlx.jit(rlx.grad(f))(x + 0.5) == 1


@pytest.mark.parametrize("name", IDENTITIES)
def test_second_derivatives(name):
    def f(x):
        return np.exp(IDENTITIES[name](x))

    assert_allclose(rlx.hessian(f)(np.zeros(1)), [[1]])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_devices(device, dtype):
    gradient = rlx.jit(rlx.grad(through_a_carry), device=device)
    assert_array_equal(gradient(np.array([1, -1, 2], dtype)), 1)
    assert gradient.compilations == 1
    assert_array_equal(gradient(np.array([0, -1, 0], dtype)), 1)
    assert_array_equal(gradient(np.array([1, -1, 2], dtype)), 1)
    assert gradient.compilations == 2


def test_a_true_kink_gets_the_mean_of_its_sides():
    gradient = rlx.grad(lambda x: clamped_often(x, 50).sum())
    assert_array_equal(gradient(np.array([0.0, 1, -1, 0])), [0.5, 1, 0, 0.5])


def test_a_lone_tie_keeps_its_rule():
    assert_allclose(
        rlx.grad(lambda x: abs(x).max())(np.array([2.0, -2, 2])), [1 / 3, -1 / 3, 1 / 3]
    )
    taken = rlx.grad(lambda w: where((z := np.eye(2) @ w) > 0, z, 0).sum())
    assert_array_equal(taken(np.array([0.0, 1])), [0, 1])
    assert rlx.hessian(lambda x: relu(x) ** 2)(0.0) in (0, 2)


def test_a_jump_keeps_the_path_taken():
    gradient = rlx.grad(lambda x: where((z := x * SIGNS) > 0, z + 1, 3 * z) @ [2, 1])
    assert gradient(0.0) == 3


def test_padding_has_no_ties():
    gradient = rlx.jit(rlx.grad(through_a_carry), device="cpu")
    for n in (5, 6, 9):
        assert_array_equal(gradient(rand(n) + 3), np.ones(n))
    assert gradient.compilations == 2
    assert_array_equal(gradient(np.zeros(7)), np.ones(7))


def test_layers_with_weights_of_their_own_need_no_second_form():
    def loss(layers, x):
        for w, b in layers:
            z = x @ w + b
            x = relu(z * (z > 0)).reshape(-1, 2, 2).max(-1).repeat(2, 1)
        return x.sum()

    gradient = rlx.jit(rlx.grad(loss))
    gradient([(rand(4, 4, seed=i), np.zeros(4)) for i in range(3)], np.zeros((2, 4)))
    assert gradient.compilations == 1


def test_effects_happen_once(capsys):
    def loss(x, log):
        print("step")
        log[0] += 1
        return through_a_carry(x * np.random.uniform(1, 2))

    np.random.seed(0)
    factor, following = np.random.uniform(1, 2, 2)
    np.random.seed(0)
    assert rlx.grad(loss)(np.zeros(1), log := np.zeros(1)) == pytest.approx(factor)
    assert (capsys.readouterr().out, log, np.random.uniform(1, 2)) == ("step\n", 1, following)


def test_custom_rules_still_apply():
    clipped = rlx.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -2, 2),))
    assert rlx.grad(lambda x: through_a_carry(10 * clipped(x)))(np.zeros(1)) == 2

    doubled = rlx.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, x), lambda x, g: (2 * g * rlx.grad(through_a_carry)(x),))
    assert rlx.grad(lambda x: doubled(x).sum())(np.zeros(1)) == 2


def test_a_saved_gradient(tmp_path):
    rlx.save(rlx.grad(through_a_carry), tmp_path / "gradient.rlx", np.ones(2))
    assert_array_equal(rlx.load(tmp_path / "gradient.rlx")(np.zeros(2)), 1)


def test_a_true_nan_stays():
    gradient = rlx.grad(lambda x: (clamped_often(x) * [np.nan, 1]).sum())
    assert_array_equal(gradient(np.ones(2)), [np.nan, 1])
    with rlx.debug_nans():
        assert rlx.jit(rlx.grad(lambda x: through_a_carry(x)))(np.zeros(1)) == 1


GREATER = [
    maximum,
    lambda a, b: -minimum(-a, -b),
    lambda a, b: (a + b + abs(a - b)) / 2,
    lambda a, b: np.stack([a, b, a]).max(0),
]


@pytest.mark.parametrize("seed", range(12))
def test_two_spellings_of_one_network_cancel(seed):
    random = np.random.default_rng(seed)
    matrices = random.integers(-1, 2, (6, 2, 4, 4)).astype(float)
    first, second = (GREATER[i] for i in random.permutation(4)[:2])

    def network(greater, x):
        for a, b in matrices:
            x = greater(a @ x, b @ x)
        return x.sum()

    gradient = rlx.grad(lambda x: network(first, x) - network(second, x) + x.sum())
    for x in (np.zeros(4), random.integers(-1, 2, 4).astype(float)):
        assert_allclose(gradient(x), 1, atol=1e-9)
