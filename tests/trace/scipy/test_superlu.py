import numpy as np
import pytest
from oracle import agree, assert_same, rand
from scipy import sparse
from scipy.sparse import linalg

import rlx
from tests.trace.scipy.slopes import check_slopes

ROWS, COLUMNS = np.array([0, 1, 2, 0, 2, 0]), np.array([0, 1, 2, 1, 0, 0])
VALUES = np.array([2.0, 3, 4, 0, -1, 0.5])


def matrix(values):
    return sparse.coo_array((values, (ROWS, COLUMNS)), shape=(3, 3)).tocsc()


def test_derivatives_in_the_matrix_and_the_right_side():
    def solve(values, b):
        factors = linalg.splu(matrix(values))
        part = linalg.spsolve(matrix(values)[[2, 0]][:, ::-2], b[:2, :1])
        return factors.solve(factors.solve(b), "T") * part

    check_slopes(solve, VALUES, rand(3, 2))


def test_factors_that_were_made_beforehand():
    factors = linalg.splu(matrix(VALUES))
    check_slopes(lambda b: factors.solve(b**2), rand(3))


def test_a_loop_and_its_gradient_factorise_once(monkeypatch):
    def simulate(values):
        solve, u = linalg.factorized(matrix(values)), np.ones(3)
        for _ in range(100):
            u = solve(u + 1)
        return u.sum()

    gradient = rlx.jit(rlx.grad(simulate), device="reference")
    gradient(VALUES + 1)
    calls, real = [], linalg.splu
    monkeypatch.setattr(
        linalg, "splu", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs)
    )
    found = gradient(VALUES)
    assert len(calls) == 1
    np.testing.assert_allclose(
        found[1], (simulate(VALUES + 1e-7 * np.eye(6)[1]) - simulate(VALUES)) / 1e-7, 1e-5
    )


def test_a_singular_matrix_inside_a_gradient():
    with pytest.raises(RuntimeError, match="exactly singular"):
        rlx.grad(lambda x: linalg.splu(matrix(x)).solve(x[:3]).sum())(0 * VALUES)
    with pytest.warns(linalg.MatrixRankWarning):
        assert np.isnan(
            rlx.value_and_grad(lambda x: linalg.spsolve(matrix(x), x[:3]).sum())(0 * VALUES)[0]
        )


def test_other_uses_of_factors_inside_a_transform_get_the_real_ones():
    def pivots(values):
        factors = linalg.splu(matrix(values))
        return factors.U.diagonal() * isinstance(factors, linalg.SuperLU)

    batch = np.array([VALUES, VALUES + 1])
    assert_same(
        rlx.jit(rlx.vmap(pivots), device="reference")(batch), np.array([*map(pivots, batch)])
    )
    agree(lambda values: linalg.spsolve(matrix(values), values[:3]), (VALUES,))


def test_a_gradient_on_each_device(device):
    gradient = rlx.jit(rlx.grad(lambda b: linalg.spsolve(matrix(VALUES), b).sum()), device=device)
    assert_same(gradient(rand(3)), linalg.spsolve(matrix(VALUES).T, np.ones(3)))
