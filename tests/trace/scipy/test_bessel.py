import numpy as np
import pytest
from oracle import agree
from scipy import special

import rlx
from tests.trace.scipy.slopes import check_slopes

ORDERS = np.array([0, 1e-6, 0.3, 1, 2, 7.5, 40, -1, -0.25, -3.7, np.nan])[:, None]
POINTS = np.array([1e-4, 0.4, 1, 2.2, 7, 39, 41, 300, -2.5, np.nan])


def assert_close(function, *args, device="reference"):
    got = rlx.jit(lambda *x: function(*x), device=device)(*args)
    np.testing.assert_allclose(got, function(*args), 1e-11, 1e-280)


@pytest.mark.parametrize("name", ["jv", "yv", "iv", "ive", "kv", "kve"])
def test_any_order(name):
    function = getattr(special, name)
    assert_close(function, ORDERS, POINTS)
    assert_close(function, np.arange(3.0)[:, None], np.array([0, 1e-30, 1e7]))
    assert_close(function, 500.5, np.array([480.0, 500, 530]))
    agree(lambda x: function(2, x), (np.float32([1, 3]),))
    check_slopes(lambda x: function(np.array([0, 1, 2.5]), x), [0.7, 3, 5])


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1", "k0", "k1", "k0e", "k1e"])
def test_orders_zero_and_one(name):
    function = getattr(special, name)
    assert_close(function, np.r_[POINTS, 0, np.inf])
    check_slopes(function, [0.7, 3])


def test_whole_orders():
    assert_close(lambda n, x: (special.yn(n, x), special.kn(n, x)), np.arange(-2, 3), POINTS[1:6])


def test_slopes_at_zero():
    curvature = rlx.jit(rlx.hessian(lambda x: special.j0(x) + special.iv(2, x)), device="reference")
    np.testing.assert_allclose(curvature(np.float64(0)), -1 / 2 + 1 / 4)


def test_a_derivative_in_the_order_is_refused_by_name():
    with pytest.raises(rlx.Error, match=r"in the order of `scipy\.special\.kv`"):
        rlx.jit(rlx.grad(lambda v: special.kv(v, 2.0)), device="reference")(np.float64(1))


def test_on_each_device(device):
    assert_close(special.kv, 1.5, POINTS[2:6], device=device)
