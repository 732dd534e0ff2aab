"""Small factorisations run as kernels, and give what NumPy does."""

import numpy as np
import pytest
from oracle import agree, rand
from runtime.schedules import GPUS

import rlx

pytestmark = pytest.mark.parametrize("device", GPUS)


def factorise(a, b):
    spread = a @ np.swapaxes(a, -1, -2) + np.eye(a.shape[-1])
    return np.linalg.solve(a, b), np.linalg.det(a), np.linalg.cholesky(spread)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (7, 7), (2, 3, 3, 3)])
def test_values(device, shape):
    agree(factorise, (rand(*shape), rand(*shape[:-1], 2)), device=device)


def test_pivots_and_singular_matrices(device):
    matrices = [[0, 1], [2, 3]], [[1, 2], [3, 6]], [[0, 0], [0, 1]]
    agree(np.linalg.inv, *((np.array(x, float),) for x in matrices), device=device)


def test_cholesky_reads_one_triangle_and_refuses_what_is_not_definite(device):
    matrices = [[4, np.inf], [1, 3]], [[1, 2], [2, 4]], [[-1, 0], [0, 1]]
    agree(np.linalg.cholesky, *((np.array(x, float),) for x in matrices), device=device)


def newton(x):
    while abs(error := x**3 + x[::-1] - 2).max() > 1e-12:
        x = x - np.linalg.solve(np.diag(3 * x**2) + np.eye(2)[::-1], error)
    return x


def test_a_loop_of_small_solves_is_one_kernel(device):
    agree(newton, (np.array([2.0, 3.0]),), device=device)
    assert len(rlx.jit(newton, device=device).explain(np.ones(2)).kernels) == 1


def test_a_nan_spreads_through_cholesky_as_far_as_in_numpy(device):
    matrices = np.tile(np.eye(3) * 3 + 1, (4, 1, 1))
    matrices[range(4), (0, 1, 2, 1), (0, 1, 0, 1)] = np.nan, np.nan, np.nan, np.inf
    agree(np.linalg.cholesky, (matrices,), device=device)
