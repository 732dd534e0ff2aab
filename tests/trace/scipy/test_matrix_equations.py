import numpy as np
import pytest
from oracle import agree, rand
from scipy import linalg

from tests.trace.scipy.slopes import check_slopes

#: A matrix without a basis of eigenvectors, and one on which plain shifts make no progress.
JORDAN, CYCLE = 0.5 * np.eye(4) + np.eye(4, k=-1), 0.3 * np.roll(np.eye(4), 1, 0) + np.eye(4)
A, Q = rand(4, 4), rand(4, 4, seed=1)


@pytest.mark.parametrize("sides", [(1, 1), (0, 2), (2, 0), (3, 1), (0, 0)])
def test_banded_systems(sides):
    band = rand(sum(sides) + 1, 6)
    pivoting = band * [[1], [0], [1]] if sides == (1, 1) else band
    calls = (
        (band, rand(6)),
        (pivoting, rand(6, 2) * 1j),
        (0 * band, rand(6)),
        (band, rand(6) * np.inf),
    )
    agree(lambda band, b: linalg.solve_banded(sides, band, b), *calls)


@pytest.mark.parametrize("lower", [False, True])
def test_definite_banded_systems(lower):
    band = rand(3, 6)
    band[0 if lower else -1] += 6
    calls = (band, rand(6)), (band + 0.3j * (band < 3), rand(6, 2)), (-band, rand(6))
    agree(lambda band, b: linalg.solveh_banded(band, b, lower=lower), *calls)
    check_slopes(lambda band, b: linalg.solveh_banded(band, b, lower=lower), band, rand(6))


def test_a_long_banded_system_on_the_cpu():
    calls = [(rand(3, 1000) + [[0], [scale], [0]]) * bool(scale) for scale in (4, 0)]
    agree(lambda band: linalg.solve_banded((1, 1), band, band[0]), *zip(calls), device="cpu")


def test_sylvesters_and_lyapunovs_equations():
    def program(a, q):
        lyapunov = linalg.solve_continuous_lyapunov(a, q), linalg.solve_discrete_lyapunov(a, q)
        return *lyapunov, linalg.solve_sylvester(a, a[:2, :2].T, q[:, :2])

    agree(program, (A, Q), (JORDAN, Q), (0.5 * CYCLE, Q), (A + 1j * Q, Q * 1j), (A * np.nan, Q))


def test_square_roots_are_real_where_they_can_be():
    singular = np.diag([0.0, 0, 1, 4])
    matrices = A @ A.T, JORDAN, CYCLE, singular, np.diag([1.0, -4, 2, 3]) + np.triu(A, 1), A + 1j
    agree(lambda a: linalg.sqrtm(a), *zip(matrices), (np.array([[4]]),))


def test_eigenvalues():
    def program(a):
        values, vectors = linalg.eig(a)
        return (
            values,
            abs(vectors),
            vectors.dtype.kind,
            linalg.eigvals(a),
            linalg.eig(a, right=False),
        )

    agree(program, (A,), (A + A.T,))


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda band, b: linalg.solve_banded((2, 1), band, b), (rand(4, 5) + 1, rand(5, 2))),
        (linalg.solve_sylvester, (JORDAN[:2, :2], CYCLE[:3, :3], Q[:2, :3])),
        (linalg.solve_discrete_lyapunov, (JORDAN[:2, :2], Q[:2, :2])),
        (linalg.sqrtm, (np.eye(2),)),
        (lambda a: abs(linalg.eigvals(a)).max(), (A,)),
    ],
)
def test_second_derivatives(function, args):
    check_slopes(function, *args)


def test_on_each_device(device):
    agree(linalg.solve_continuous_lyapunov, (A[:3, :3], Q[:3, :3]), device=device)
