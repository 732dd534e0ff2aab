"""Derivatives where a rule is easy to get wrong: kinks, singular matrices and changing state."""

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from oracle import assert_same, rand

import rlx

pytestmark = pytest.mark.usefixtures("reference_by_default")


def check_slope_and_curvature(function, x, step=1e-4):
    """Both modes, and both over the reverse one, against differences along a line."""
    x = np.array(x) * 1.0
    v = rand(*x.shape, seed=3) * (1 + 2j if x.dtype.kind == "c" else 1)

    def total(x):
        y = np.ravel(function(x))
        return ((y.real - y.imag / 2) * np.cos(np.arange(y.size))).sum()

    def slope(x):
        return (rlx.grad(total)(x) * v).sum().real

    def both_orders(x):
        first, second = rlx.jvp(slope, (x,), (v,))
        return first, rlx.jvp(total, (x,), (v,))[1], second, (rlx.grad(slope)(x) * v).sum().real

    left, middle, right = (total(x + i * step * v) for i in (-1, 0, 1))
    want = np.repeat([(right - left) / (2 * step), (left + right - 2 * middle) / step**2], 2)
    np.testing.assert_allclose(rlx.jit(both_orders)(x), want, 1e-4, 1e-4)


ROTATION = np.linalg.qr(rand(3, 3))[0]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.linalg.norm(x) ** 2, [0, 0]),
        (lambda x: np.exp(-((scipy.linalg.norm(x) / 2) ** 2)), [0, 0]),
        (lambda x: 3 * np.hypot(*x) * np.hypot(*x), [0, 0]),
        (lambda x: abs(x) ** 2, [0, 1]),
        (lambda x: abs(np.fft.fft(x)) ** 2, [1, 1, 1]),
        (lambda x: np.std(x) ** 2, [1, 1, 1]),
        (scipy.special.psi, [-2.5]),
        (scipy.special.rgamma, [0, -1, -2]),
        (lambda x: scipy.special.binom(*x), [2, 5]),
        (lambda x: scipy.special.logsumexp(np.arange(2.0), b=x), [1, 0]),
        (lambda x: np.copysign(x, x) + np.nextafter(x + 1, 9) + np.spacing(x + 3), [0]),
        (np.linalg.det, np.zeros((2, 2))),
        (np.linalg.det, np.eye(3, k=1) + 0j),
        (np.linalg.det, [np.arange(9).reshape(3, 3), np.diag([0, 1, 2]), ROTATION]),
        (np.linalg.pinv, ROTATION[:2]),
        (lambda x: np.linalg.pinv(np.outer(x, x + 1), 1e-9), [1j, 2, 3]),
        (lambda x: np.linalg.pinv(x, 0.3), np.diag([3, 2, 0.5])),
        (lambda x: np.linalg.lstsq(x, x[:, 0] ** 2 + 1)[0], np.eye(3, 2)),
    ],
)
def test_smooth_functions_of_parts_that_are_not(function, x):
    check_slope_and_curvature(function, x)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors(device):
    gradients = rlx.jit(rlx.vmap(rlx.grad(np.linalg.det)), device=device)
    a = np.array([[[0.0, 1], [0, 2]], [[1, 2], [3, 4]]])
    assert_same(gradients(a), a[:, ::-1, ::-1] * [[1, -1], [-1, 1]])


def test_the_tail_of_a_sigmoid(device):
    slope = rlx.jit(rlx.grad(lambda x: np.log(1 / (1 + np.exp(-x)))), device=device)
    assert_same(slope(np.float32(-60)), np.float32(1))


def test_singular_values_that_differ_by_rounding_give_no_plausible_number():
    def one_vector(a):
        return np.linalg.svd(a)[0][0, 1]

    assert np.isnan(rlx.grad(one_vector)(ROTATION)).all()


def test_many_reads_of_one_half_precision_row_all_count(device):
    gradient = rlx.jit(rlx.grad(lambda t, i: t[i].astype(np.float32).sum()), device=device)
    assert gradient(np.ones(2, ml_dtypes.bfloat16), np.zeros(512, int)).tolist() == [512, 0]


def test_a_pullback_sees_what_its_function_saw():
    state = {"factor": np.ones(2)}

    def advance(x):
        state["factor"] += 1
        return x * state["factor"]

    _, first = rlx.vjp(advance, np.ones(2))
    _, second = rlx.vjp(advance, np.ones(2))
    got = first(np.ones(2)), second(np.ones(2)), state["factor"]
    assert_same(rlx.vmap(first)(np.eye(2)), (2 * np.eye(2),))
    assert_same(got, ((np.full(2, 2.0),), (np.full(2, 3.0),), np.full(2, 3.0)))


def test_the_place_of_a_minimum_among_a_varying_number_is_a_constant():
    def weighted(x, start):
        return x[start[0] :].argmin() * x.sum()

    x = np.array([3.0, 0.0, 4.0, 5.0, 1.0])
    np.testing.assert_array_equal(rlx.grad(weighted)(x, np.array([2])), np.full(5, 2.0))


@pytest.mark.parametrize("transform", [rlx.grad, rlx.vmap, lambda f: lambda x: rlx.vjp(f, x)])
def test_an_effect_before_a_certain_error_happens(transform, capsys):
    def fails(x):
        print("before")
        raise KeyError("certain")

    with pytest.raises(KeyError, match="certain"):
        transform(fails)(np.ones(3))
    assert capsys.readouterr().out == "before\n"
