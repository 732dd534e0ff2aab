"""`custom_jvp` and `custom_vjp` rules."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from oracle import agree_on_sharing, assert_same, rand

import rlx

pytestmark = pytest.mark.usefixtures("reference_by_default")


def iterate(root, g):
    """`g / (2 * root)`, as an iterative solver would find it."""
    x, change = 0 * g, 1.0
    while change > 1e-12:
        change = abs(step := 0.2 * (g - 2 * root * x))
        x = x + step
    return x


def test_a_rule_that_is_not_linear_serves_only_its_own_mode():
    backward, forward = rlx.custom_vjp(lambda x: x**0.5), rlx.custom_jvp(lambda x: x**0.5)
    backward.defvjp(lambda x: (backward(x),) * 2, lambda root, g: (iterate(root, g),))
    forward.defjvp(lambda x, dx: (forward(*x), iterate(forward(*x), *dx)))
    got = rlx.grad(backward)(4.0), rlx.jvp(forward, (4.0,), (1.0,))[1], rlx.hessian(backward)(4.0)
    np.testing.assert_allclose(got, [1 / 4, 1 / 4, -1 / 32])
    for call in (lambda: rlx.hvp(backward, 4.0, 1.0), lambda: rlx.grad(forward)(4.0)):
        with pytest.raises(rlx.Error, match="not linear"):
            call()


def test_a_rule_may_check_that_its_tangent_is_finite():
    a = rand(2, 2)
    solve = rlx.custom_jvp(lambda b: scipy.linalg.solve(a, b))
    solve.defjvp(lambda b, db: (solve(*b), solve(np.nan_to_num(*db))))
    assert_same(rlx.jacobian(solve)(np.ones(2)), np.linalg.inv(a))


def test_a_custom_function_that_returns_its_argument():
    same = rlx.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def recurrent(x, steps):
        h = x + 0
        for _ in range(steps):
            h = same(h)
            h += 1
        return h.sum()

    def reads_both(x):
        same(x)[0] = 7
        return x.sum()

    assert rlx.grad(recurrent)(np.ones(1), np.int64(3)) == 8
    with pytest.raises(rlx.Error, match="may or may not reach"):
        rlx.grad(reads_both)(np.ones(1))
    assert rlx.jit(reads_both)(np.ones(1)) == 7


def test_what_would_be_dropped_is_refused():
    scaled = rlx.custom_jvp(lambda x, *, by=2: by * x)
    scaled.defjvp(lambda x, dx: (scaled(*x), scaled(*dx)))
    with pytest.raises(rlx.Error, match="keyword-only `by`"):
        rlx.grad(lambda x: scaled(x, by=5))(1.0)
    with pytest.raises(rlx.Error, match="must be real"):
        rlx.jvp(np.sin, (1.0,), (1j,))


def test_what_would_go_stale_or_be_cut_short_is_refused():
    with pytest.raises(rlx.Error, match="does not fit the int64"):
        rlx.scan(lambda n, _: (n + 1, 1 if n < 2 else 0.5), 0, length=4)
    same = rlx.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g,))
    rlx.grad(same)(1.0)
    with pytest.raises(rlx.Error, match="another rule"):
        same.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def passed_through(function):
    same = rlx.custom_vjp(function)
    same.defvjp(lambda *args: (function(*args), None), lambda _, g: None)
    return same


def test_a_container_that_a_custom_function_passes_through_or_repeats():
    same, twice = passed_through(lambda x: x), passed_through(lambda x: [{"w": x * 2}] * 2)

    def changes_the_result(given):
        same(given)["w"] = 3 * given["w"]
        return given["w"].sum()

    def changes_the_argument(given):
        result = same(given)
        given["w"] = 3 * given["w"]
        return result["w"].sum()

    def changes_one_of_two(given):
        first, second = twice(given["w"])
        first["w"] = 3 * given["w"]
        return second["w"].sum()

    for function in changes_the_result, changes_the_argument, changes_one_of_two:
        agree_on_sharing(function, ({"w": rand(2)},))
        with pytest.raises(rlx.Error, match="custom derivative has copied"):
            rlx.grad(function)({"w": rand(2)})


def test_under_a_derivative_a_custom_function_shares_what_has_no_derivative():
    same = passed_through(lambda x, counts: (x, counts))

    def loss(x, counts):
        same(x, counts)[1]["calls"] += 1
        return x * counts["calls"]

    assert rlx.grad(loss)(1.0, counts := {"calls": 1}) == counts["calls"] == 2


def test_a_custom_function_that_is_given_one_array_twice():
    def write_then_read(a, b):
        a += 1
        return b.sum()

    custom = passed_through(write_then_read)
    assert rlx.value_and_grad(lambda x: custom(y := x * 1, y))(np.zeros(2))[0] == 2


@pytest.mark.parametrize("length", [3, 40])
def test_scan_keeps_one_object_what_is_one_on_every_step(length):
    def step(carry, x):
        x[0]["w"] = x[0]["w"] + 1
        return carry + x[1]["w"], [{"sum": carry}] * 2

    given = {"w": np.zeros((length, 2))}
    _, (first, second) = rlx.scan(step, 0 * rand(2), (given, given))
    assert first is second
    assert first["sum"][:, 0].tolist() == list(range(length))
    start = [np.zeros(2)] * 2
    _, (slow, fast) = rlx.scan(lambda c, _: ([c[0] + 1, c[1] + 2], c), start, length=length)
    assert_same(fast, 2 * slow)
