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
    assert gradient.compilations == 3


def test_a_tie_of_values_that_move_together_is_only_counted():
    def squares(x):
        return (np.sort(np.concatenate([x, x])) ** 2).sum()

    gradient = rlx.jit(rlx.grad(squares))
    assert_array_equal(gradient(np.array([3.0, 1, 2])), [12, 4, 8])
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


def by_index(a, b):
    both = np.stack([a, b])
    return both[both.argmax(0), np.arange(len(a))]


def by_scatter(a, b):
    out = a.copy()
    maximum.at(out, np.arange(len(a)), b)
    return out


def by_branch(a, b):
    out = np.zeros(len(a))
    for i in range(len(a)):
        if a[i] > b[i]:
            out[i] = a @ np.eye(len(a))[i]
        else:
            out[i] = b[i]
    return out


def by_positions(a, b):
    out, ahead = b.copy(), np.nonzero(a > b)
    out[ahead] = a[ahead]
    return out


def by_table(a, b):
    place, ramp = a - b + 5000, relu(np.arange(-5000.0, 5000))
    cell = np.floor(place).astype(int)
    return b + ramp[cell] + (place - cell) * (ramp[cell + 1] - ramp[cell])


GREATER = {
    "minimum": lambda a, b: -minimum(-a, -b),
    "abs": lambda a, b: (a + b + abs(a - b)) / 2,
    "max": lambda a, b: np.stack([a, b, a]).max(0),
    "sort": lambda a, b: np.sort(np.stack([a, b], 1))[:, 1],
    "median": lambda a, b: np.median(np.stack([a, b, a + 1e4]), 0),
    "running": lambda a, b: maximum.accumulate(np.stack([a, b]))[1],
    "running minimum": lambda a, b: -minimum.accumulate(-np.stack([a, b, a], 1), 1)[:, 2],
    "two masks": lambda a, b: where((a > b) & (a < 1e5), a, b),
    "both sides": lambda a, b: b + where(a > b, a - b, 0) / 2 + where(a >= b, a - b, 0) / 2,
    "select": lambda a, b: np.select([a > b, a <= b], [a, b]),
    "sign": lambda a, b: (a + b + np.sign(a - b) * (a - b)) / 2,
    "copysign": lambda a, b: (a + b + np.copysign(1, a - b) * (a - b)) / 2,
    "heaviside": lambda a, b: b + (a - b) * np.heaviside(a - b, 0.5),
    "interp": lambda a, b: b + np.interp(a - b, [-1e4, 0, 1e4], [0, 0, 1e4]),
    **{f.__name__: f for f in (by_index, by_scatter, by_branch, by_positions, by_table)},
}


def difference(name, layers, x):
    """Zero: a network that is spelled with `GREATER[name]`, less the same with `maximum`."""
    totals = []
    for greater in (GREATER[name], maximum):
        h = x
        for a, b in layers:
            h = greater(a @ h, b @ h)
        totals.append(h.sum())
    return totals[0] - totals[1]


@pytest.mark.parametrize(("seed", "name"), list(enumerate(GREATER)))
def test_two_spellings_of_one_network_cancel(seed, name):
    random = np.random.default_rng(seed)
    layers = random.integers(-1, 2, (5, 2, 4, 4)).astype(float)
    gradient = rlx.jit(rlx.grad(lambda x: difference(name, layers, x) + x.sum()))
    for x in (np.zeros(4), random.integers(-1, 2, 4).astype(float)):
        assert_allclose(gradient(x), 1, atol=1e-9)


@pytest.mark.parametrize("name", ["abs", "both sides", "by_scatter", "sort"])
def test_layers_without_a_bias_that_start_at_zero(name):
    layers = [[np.zeros((4, 4)), np.zeros((4, 4))], list(rand(2, 4, 4))]
    slopes = rlx.grad(lambda layers: difference(name, layers, np.array([1.0, 0, -1, 1])))(layers)
    assert_allclose(slopes, 0, atol=1e-9)


@pytest.mark.parametrize("name", ["sort", "by_index", "running", "by_scatter", "by_table"])
def test_decisions_on_each_device(device, name):
    def f(x):
        return difference(name, [(np.eye(3), -np.eye(3, k=1))] * 2, x) + x.sum()

    assert_allclose(rlx.jit(rlx.grad(f), device=device)(np.zeros(3)), 1)


@pytest.mark.parametrize("name", ["sort", "by_branch", "both sides"])
def test_decisions_under_other_transforms(name):
    def f(x):
        return difference(name, [(np.eye(2), -np.eye(2, k=1))], x) + x.sum()

    pair = np.array([[0.0, 0], [1, 2]])
    assert_allclose([rlx.jvp(f, (pair[0],), (v,))[1] for v in np.eye(2)], 1)
    assert_allclose(rlx.vmap(rlx.grad(f))(pair), 1)
    assert_allclose(rlx.hessian(lambda x: f(x) ** 2 / 2)(pair[0]), 1)


def test_the_median_of_three_lines_through_zero():
    assert rlx.grad(lambda x: np.median(np.array([x, 0, 3 * x])))(0.0) == 1


def test_a_last_step_that_just_reaches_the_end():
    def distance(end):
        t = y = 0.0
        while t < end:
            step = minimum(0.25, end - t)
            t, y = t + step, y + 3 * step
        return y

    assert rlx.grad(distance)(1.0) == 3


def test_a_choice_that_jumps_keeps_its_path_and_spoils_no_other_slope():
    def f(x):
        return x[1:][np.argmax(x[1:])] + np.argsort(x[1:])[0] + through_a_carry(x[:1])

    assert_array_equal(rlx.grad(f)(np.zeros(4)), [1, 1, 0, 0])


def test_the_other_side_of_a_guard_may_never_end():
    def mantissas(x):
        total = 0.0
        for y in x:
            if y > 0:
                while y < 1:
                    y = y * 2
            total += y
        return total

    assert_array_equal(rlx.grad(mantissas)(np.array([0, 0, 0.3, 0, 0])), [1, 1, 4, 1, 1])


def test_the_other_side_of_a_branch_may_ask_the_host():
    def kicked(x, generator):
        total = 0.0
        for y in x:
            total += y + generator.normal() if y > 0 else 2 * y
        return total

    used, fresh = np.random.default_rng(0), np.random.default_rng(0)
    assert_array_equal(rlx.grad(kicked)(np.array([0.0, 0, 1, 0, 0]), used), [2, 2, 1, 2, 2])
    assert used.normal() == fresh.normal(size=2)[1]


def test_ties_that_rounding_explains_need_no_second_form():
    x = np.random.default_rng(0).random(20_000, np.float32)
    assert len(np.unique(x)) < len(x)
    gradient = rlx.jit(rlx.grad(lambda x: np.sort(np.cumsum(x[None], 0))[0] @ np.arange(len(x))))
    assert_array_equal(gradient(x), np.argsort(np.argsort(x, stable=True)))
    assert gradient.compilations == 1


def test_a_second_derivative_without_ties_compiles_once():
    curvature = rlx.jit(rlx.hessian(lambda x: np.exp(through_a_carry(x))))
    assert_allclose(curvature(np.ones(1)), [[np.e]])
    assert curvature.compilations == 1
    assert_allclose(curvature(np.zeros(1)), [[1]])
