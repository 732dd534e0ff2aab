import numpy as np
import pytest
from oracle import agree, assert_same, rand
from scipy import sparse
from scipy.sparse import linalg

import rlx
from tests.trace.scipy.slopes import check_slopes

DENSE = rand(5, 4) * (rand(5, 4, seed=1) > -0.3) * np.array([[1], [1], [0], [1], [1]])
CLASSES = [f"{x}_{y}" for x in ("csr", "csc", "coo", "dia") for y in ("array", "matrix")]
ROWS, COLUMNS = np.array([0, 2, 1, 0, 2, 0]), np.array([0, 2, 1, 1, 0, 0])
STIFFNESS = sparse.diags_array([-1, 2.5, -1], offsets=[-1, 0, 1], shape=(6, 6)).tocsr()


def compiled(function, device="reference"):
    return rlx.jit(function, device=device)


@pytest.mark.parametrize("name", CLASSES)
def test_products_and_reductions(name):
    def program(a, x, y):
        products = a @ x, a.dot(x[:, 0]), y @ a, a.T @ y, (2 * a / 3).T.T @ x, (a - 3 * a) @ x
        sums = (a.sum(0), a.sum(axis=-1), a + DENSE) if "array" in name else (a * x, y * a)
        return products, sums, a.sum(), a.toarray(), a.diagonal(-1), a.shape, a.dtype, a.format

    cls = getattr(sparse, name)
    whole = cls((3 * DENSE).astype(np.int32)), np.arange(8).reshape(4, 2), rand(5, dtype="f4")
    agree(program, (cls(DENSE), rand(4, 2), rand(5)), whole, (cls(DENSE), rand(5, 2), rand(5)))


@pytest.mark.parametrize("name", CLASSES[::3])
def test_matrices_come_back_as_scipys_own(name):
    def program(a, y):
        scaled = sparse.diags(y) @ a, a.multiply(y[:, None]), a * y[0], -a, a.astype(complex)
        return *scaled, a.T, a.tocsc(), a.tocoo().T.tocsr(), a + a, a - a, a.copy()

    agree(
        lambda *args: [(x, x.toarray()) for x in program(*args)],
        (getattr(sparse, name)(DENSE), rand(5)),
    )


def test_a_captured_matrix_never_goes_stale_and_writes_reach_it():
    a = sparse.csr_array(DENSE)

    @compiled
    def program(x):
        before = a * 1.0
        a.data *= 2
        return a @ x, before @ x, a.nnz

    for scale in (1, 6):
        assert_same(program(np.ones(4)), (2 * scale * DENSE.sum(1), scale * DENSE.sum(1), a.nnz))
        a.data *= 3
    assert program.compilations == 1


def test_making_matrices_of_traced_values():
    def program(values, rows):
        made = [
            cls((values, (rows, COLUMNS)), shape=(3, 3))
            for cls in (sparse.coo_matrix, sparse.csc_array)
        ]
        made.append(sparse.csr_array((values, COLUMNS, [0, 2, 2, 6]), shape=(3, 3)))
        made.append(sparse.diags([values[:2], 1.5, values[3:5]], [-1, 0, 1], format="csr"))
        made.append(sparse.spdiags(values.reshape(2, 3), [-1, 2], 3, 3))
        return [*made, sparse.eye(3) - sparse.diags_array(values[:1], offsets=1, shape=(3, 3))]

    calls = [(rand(6), rows) for rows in (ROWS, ROWS + 1, ROWS - 1)]
    agree(lambda *args: [(x, x @ np.arange(3)) for x in program(*args)], *calls)

    def selected(values):
        kept = values > 0
        return sparse.coo_array((values[kept], (ROWS[kept], COLUMNS[kept])), shape=(3, 3)).toarray()

    agree(selected, (rand(6),))


def test_a_sum_keeps_the_derivative_of_an_element_that_is_zero():
    def program(values, x):
        extra = sparse.coo_array((values, (ROWS, COLUMNS + 3)), shape=(6, 6))
        return (STIFFNESS + extra).tocsc() @ x

    check_slopes(program, np.zeros(6), rand(6))


def uneven(rows=300):
    """Most rows are short, and a few are far longer, of which two are neighbours."""
    lengths = np.r_[270, np.arange(rows - 5) % 25, 129, 128, 280, 0]
    indptr = np.r_[0, lengths.cumsum()]
    return sparse.csr_array((rand(indptr[-1]), np.arange(indptr[-1]) % 280, indptr), (rows, 280))


def test_a_large_product_on_each_device(device):
    agree(lambda a, x: (a.T @ (a @ x), a.diagonal(2)), (uneven(), rand(280)), device=device)


@pytest.mark.parametrize("format", ["csc", "coo"])
def test_large_products_of_other_formats_on_the_cpu(format):
    def program(a, x):
        return a.T @ (a @ x), a @ x[:, 0], (a @ x[:, 1]) @ a, a.diagonal(-3)

    agree(program, (uneven().asformat(format), rand(280, 2)), device="cpu")


@pytest.mark.parametrize("dtype", [np.float32, np.int64, complex])
def test_a_large_product_by_rows(dtype, device):
    a = (uneven() * 9).astype(dtype)
    a.indices, a.indptr = a.indices.astype(np.int64), a.indptr.astype(np.int64)
    x = (rand(280, 3) * 3).round().astype(dtype)
    a.data = a.data.round()
    agree(lambda a, x: (a @ x, a @ x[:, 0]), (a, x), device=device)


def test_a_matrix_can_be_kept_on_a_device():
    kept = rlx.device_put(STIFFNESS, "reference")
    assert isinstance(kept.data, rlx.Array)
    assert_same(np.asarray(compiled(lambda a: a @ np.ones(6))(kept)), STIFFNESS.sum(1))


def test_many_diagonals():
    agree(lambda a, x: a.T @ (a @ x), (sparse.dia_array(rand(7, 6)), rand(6, 2)))


def test_a_large_products_derivatives():
    a = uneven()
    check_slopes(
        lambda data, x: sparse.csr_array((data, a.indices, a.indptr), a.shape) @ x,
        a.data,
        rand(280),
    )


def test_conjugate_gradients():
    def solve(a, b, most):
        jacobi = sparse.diags(1 / a.diagonal())
        return linalg.cg(a, b, maxiter=most), linalg.cg(a, b, b + 1, rtol=1e-9, M=jacobi)

    calls = [(STIFFNESS, b, most) for b in (rand(6), np.zeros(6)) for most in (2, 6, 50)]
    agree(solve, *calls, (STIFFNESS.toarray(), rand(6) + 1j, 50))


def test_the_derivative_of_conjugate_gradients_is_that_of_the_solution():
    def solve(extra, b):
        return linalg.cg(STIFFNESS + sparse.diags(extra), b, rtol=1e-13)[0]

    check_slopes(solve, rand(6) ** 2, rand(6))
    check_slopes(solve, np.zeros(6), np.zeros(6))
    cut_short = compiled(rlx.grad(lambda b: linalg.cg(STIFFNESS, b, maxiter=1)[0].sum()))
    assert np.isnan(cut_short(rand(6))).all()
