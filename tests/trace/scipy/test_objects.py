"""What is not covered runs on the host, with the real objects, and gives SciPy's own answer."""

import numpy as np
import pytest
from oracle import agree, rand
from scipy import fft, integrate, interpolate, ndimage, sparse, special, stats
from scipy.sparse import linalg

import rlx
from tests.trace.scipy.slopes import check_slopes

X = np.array([0.2, 0.5, 0.9])
MATRIX = sparse.csr_matrix(np.array([[4.0, 1, 0], [1, 5, 2], [0, 2, 6]]))
WEIBULL, QUADRATIC = stats.weibull_min(2), interpolate.interp1d(X, X * X, "quadratic")


def decay(t, y):
    return -y


def halved(t, y):
    return y[0] - 0.1


PROGRAMS = {
    "distributions": lambda x: (WEIBULL.pdf(x), stats.t.ppf(x, 3), stats.gamma(x).entropy()),
    "draws": lambda x: (stats.norm(x, 2).rvs(random_state=1), stats.dirichlet(x).rvs(2, 3)),
    "attributes": lambda x: (stats.gamma(x).a, hasattr(sparse.diags(x), "matvec")),
    "special": lambda x: (special.erf(x * 1j), special.zeta(x + 1)),
    "options": lambda x: (fft.dct(x, n=int(3 * x.sum())), fft.fft(x[x > 0.3])),
    "images": lambda x: (ndimage.sobel((9 * x).astype(int)), ndimage.map_coordinates(x, [x])),
    "splines": lambda x: (QUADRATIC(x), interpolate.CubicSpline(X, x).integrate(0, 1)),
    "sparse": lambda x: (
        np.abs(MATRIX * x[0]),
        MATRIX @ MATRIX,
        MATRIX[[0, 0]],
        sparse.diags(x).nnz,
    ),
    "other formats": lambda x: sparse.lil_matrix(np.diag(x)) - sparse.diags(x),
    "comparisons": lambda x: MATRIX * x[0] == None,  # noqa: E711 (SciPy leaves it to Python)
    "operators": lambda x: linalg.cg(linalg.LinearOperator((3, 3), lambda v: 2 * v), x)[0],
    "matrices": lambda x: (np.asarray(1 / MATRIX.sum(1)), type(MATRIX.todense()) is np.matrix),
    "stiff": lambda x: integrate.solve_ivp(decay, (0, 1), x, "Radau").y[:, -1],
    "events": lambda x: integrate.solve_ivp(lambda t, y: -y, (0, 1), x, events=halved).t_events[0],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_is_not_covered(name):
    agree(PROGRAMS[name], (X,), (X + 0.01,))


def test_writes_to_a_matrix_that_was_made_in_compiled_code():
    def program(x):
        a, b, c = (sparse.diags(x).tocsr() for _ in range(3))
        a.data[0] = 7
        b.setdiag(2)
        c += MATRIX
        c *= 2
        return a @ x, b @ x, c @ x

    agree(program, (X,), (X + 1,))


def test_row_sums_of_a_sparse_matrix_have_derivatives():
    def normalised(weights):
        a = sparse.diags(weights) @ MATRIX
        return sparse.diags(1 / np.asarray(a.sum(axis=0)).ravel()) @ a @ a.sum(1).A1

    check_slopes(normalised, X)


def test_a_matrix_that_the_host_makes_passes_derivatives_on():
    check_slopes(lambda x: sparse.vstack([MATRIX.T @ MATRIX, MATRIX]) @ x**2, X)


def test_assembly_in_a_long_loop_has_derivatives():
    def assemble(x):
        rows, values = [], []
        for i in range(1000):
            rows.append(i % 3)
            values.append(x[i % 3] ** 2 / 1000)
        return sparse.csr_array((values, (rows, rows)), shape=(3, 3)) @ x

    check_slopes(assemble, rand(3))


def test_a_derivative_through_what_is_not_covered_is_refused_by_name():
    with pytest.raises(rlx.Error, match=r"weibull_min.*runs in Python"):
        rlx.jit(rlx.grad(lambda x: stats.weibull_min.pdf(x, 2).sum()), device="reference")(X)
