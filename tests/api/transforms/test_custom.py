"""`custom_jvp` and `custom_vjp` rules."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from oracle import assert_same, rand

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
        rlx.jit(reads_both)(np.ones(1))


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
