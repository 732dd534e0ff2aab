import numpy as np
import pytest
from oracle import agree
from scipy import special

import rlx
from tests.trace.scipy.slopes import check_slopes

SIZES = np.array([1e-10, 1e-3, 0.3, 1, 2.5, 9.9, 10, 170, 3e4])
EDGES = np.array([-1, 0, 0.5, 1, 2.5, np.inf, np.nan])
SHARES = np.array([1e-30, 1e-6, 0.01, 0.3, 0.5, 0.77, 1 - 1e-6])
DEVIATIONS = np.array([-30, -4, -1, -0.01, 0, 0.5, 2, 25])


def assert_close(function, *args, device="reference"):
    got = rlx.jit(lambda *x: function(*x), device=device)(*args)
    np.testing.assert_allclose(got, function(*args), 1e-10, 1e-290)


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_gamma_in_the_middle_the_tails_and_at_the_edges(name):
    function, a = getattr(special, name), SIZES[:, None]
    assert_close(function, a, np.hstack([abs(a + DEVIATIONS * a**0.5), 0 * a + SIZES]))
    assert_close(function, EDGES[:, None], EDGES)
    inverse = getattr(special, f"{name}inv")
    assert_close(inverse, np.r_[SIZES[2:], -1, np.inf][:, None], np.r_[SHARES, EDGES])
    agree(lambda a, x: function(a, x), (np.float32([1.5]), 2), (np.arange(1, 4), np.float32(1)))


def test_gamma_stays_exact_where_its_series_would_need_millions_of_terms():
    """The value is from quadrature in 30 digits."""
    got = rlx.jit(special.gammainc, device="reference")(
        98181685.1440071, np.float64(98117597.46913427)
    )
    np.testing.assert_allclose(got, 4.925690775126963e-11, 1e-10)


@pytest.mark.parametrize("name", ["betainc", "betaincc"])
def test_beta_in_the_middle_the_tails_and_at_the_edges(name):
    function, a, b = getattr(special, name), SIZES[:, None, None], SIZES[:, None]
    mean = a / (a + b)
    near = (mean + DEVIATIONS[1:-1] * np.sqrt(mean * (1 - mean) / (a + b + 1))).clip(0, 1)
    assert_close(function, a, b, np.dstack([near, 0 * mean + SHARES]))
    assert_close(function, EDGES[:, None, None], EDGES[:, None], EDGES)
    assert_close(getattr(special, f"{name}inv"), a[2:], b[2:], np.r_[SHARES[1:], EDGES])


def test_students_distribution():
    t = np.r_[DEVIATIONS, 1e-5, -1e9, EDGES, -np.inf]
    assert_close(special.stdtr, np.r_[SIZES[1:], 1e12, EDGES][:, None], t)


def test_polygamma_and_its_relatives():
    assert_close(special.polygamma, np.array([[0], [1], [2], [7], [40]]), np.r_[SIZES[1:], -3.3])
    assert_close(special.zeta, np.array([[0.5], [1], [1.01], [3]]), np.r_[SIZES, -2, -1.5])
    agree(lambda x: special.polygamma(1, x), (np.float64(2),), (np.arange(3),))
    agree(lambda a: special.multigammaln(a, 3), (SIZES[4:],), (np.float64(7),), (SIZES,))


A, B, X = np.array([0.4, 1, 3, 25]), np.array([2, 0.7, 3, 40]), np.array([0.1, 0.9, 0.5, 0.35])


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (special.gammainc, (A, [0.2, 1, 3, 20])),
        (special.gammainccinv, (A, X)),
        (special.betaincc, (A, B, X)),
        (special.betaincinv, (A, B, X)),
        (special.stdtr, (A, [-1, 0, 0.3, 4])),
        (lambda x: special.polygamma(2, x) + special.multigammaln(x + 1, 2), (A,)),
    ],
)
def test_second_derivatives_in_every_argument(function, args):
    check_slopes(function, *args)


def test_slopes_at_the_ends_of_the_range():
    slope = rlx.jit(rlx.grad(lambda x: special.gammainc(A[1:], x).sum()), device="reference")
    np.testing.assert_array_equal(slope(np.zeros(3)), [1, 0, 0])
    slope = rlx.jit(rlx.grad(lambda x: special.betainc(3, 1, x).sum()), device="reference")
    np.testing.assert_allclose(slope(np.array([0.0, 1])), [0, 3])


def test_on_each_device(device):
    assert_close(special.gammaincc, A, B, device=device)


@pytest.mark.native
def test_a_cpu_calls_scipy_even_for_a_batch():
    compiled = rlx.jit(rlx.vmap(lambda a: special.betainc(a, B, X)), device="cpu")
    np.testing.assert_array_equal(compiled(A), special.betainc(A[:, None], B, X))


def test_a_saved_function_keeps_its_values_and_slopes(reference_by_default):
    rlx.save(lambda x: special.gammaincc(2.0, x).sum(), "tail.rlx", X)
    value, slope = rlx.value_and_grad(rlx.load("tail.rlx"))(B)
    np.testing.assert_allclose(value, special.gammaincc(2, B).sum())
    np.testing.assert_allclose(slope, -B * np.exp(-B))
