import numpy as np
from numpy import linalg as la
from oracle import agree

import rlx
from tests.trace.lines import agreeing
from tests.trace.numpy.calls import INF, NAN, call, data, matching, raising

A, TALL, STACK, V = data(4, 4), data(5, 3), data(2, 3, 3), data(4)
SINGULAR = np.array([[1.0, 2], [2, 4]])
MASK = np.array([True, False, True, True])
SQUARES = [*(data(3, 3, dtype=t) for t in ("i4", "f4", "f8", "c8", "c16")), STACK]
SQUARES += [data(1, 1), data(0, 0), data(0, 2, 2)]
MATRICES = [*SQUARES, TALL, TALL.T, data(2, 3, 4, dtype="c16"), data(0, 3)]


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def positive(a):
    return a @ adjoint(a) + np.eye(a.shape[-1], dtype=a.dtype)


def solves(a):
    ones = np.ones(a.shape[-1], a.dtype)
    return la.solve(a, ones), la.solve(a, adjoint(a)), la.inv(a), la.det(a), la.slogdet(a)


def choleskys(a):
    return la.cholesky(np.tril(positive(a))), la.cholesky(np.triu(positive(a)), upper=True)


def eighs(a):
    """Vectors are compared in size, as their signs are arbitrary."""
    lower, upper = la.eigh(a), la.eigh(a, "U")
    rebuilt = upper.eigenvectors * upper.eigenvalues[..., None, :] @ adjoint(upper.eigenvectors)
    return lower.eigenvalues, abs(lower.eigenvectors), rebuilt, la.eigvalsh(a, UPLO="U")


def eigs(a):
    values, vectors = la.eig(a)
    return np.sort(la.eigvals(a)), vectors * values[..., None, :] @ la.inv(vectors)


def qrs(a):
    (q, r), full = la.qr(a), la.qr(a, "complete")
    return q @ r, abs(q), full.Q @ full.R, full.Q.shape, abs(la.qr(a, "r"))


def svds(a):
    (u, s, vh), full = la.svd(a, full_matrices=False), la.svd(a)
    shapes = full.U.shape, full.Vh.shape
    return u * s[..., None, :] @ vh, shapes, la.svd(a, compute_uv=False), la.svdvals(a), la.pinv(a)


def hermitian_svds(a):
    u, s, vh = la.svd(a, hermitian=True)
    return (
        s,
        u * s[..., None, :] @ vh,
        la.pinv(a, hermitian=True),
        la.matrix_rank(a, hermitian=True),
    )


def of_ragged(a, b, mask):
    a, tall, b = a[mask][:, mask], a[mask][:, :2], b[mask]
    factors = la.solve(a, b), la.inv(a), la.det(a), la.cholesky(a @ a.T), la.svdvals(a)
    return (
        factors,
        la.pinv(tall),
        la.lstsq(tall, b),
        la.norm(tall, 2),
        la.norm(b),
        la.matrix_rank(a),
    )


test_factorisations = matching(
    *(call(f, a) for f in (solves, choleskys, eighs) for a in SQUARES),
    *(call(f, a) for f in (qrs, svds) for a in MATRICES),
    *(call(eigs, a) for a in (positive(A), positive(STACK).astype("f4"), A + 0j * A + 1j * A.T)),
    *(call(hermitian_svds, a + adjoint(a)) for a in (A, data(2, 3, 3, dtype="c16"))),
    call(la.solve, STACK, data(4, 1, 3, 2, dtype="f4")),
    call(la.solve, A.astype("f4"), data(4, dtype="i1")),
    call(la.solve, (1 / (np.arange(5)[:, None] + np.arange(5) + 1)).astype("f4"), np.ones(5, "f4")),
    *(call(f, a) for f in (la.det, la.slogdet) for a in (SINGULAR, SINGULAR + 0j, A * NAN)),
    call(la.det, np.diag([1e200, 1e200, -1e-300])),
    call(la.inv, A * NAN),
    call(lambda a: np.isnan(la.cholesky(a)[-1, -1]), A * NAN),
    *(call(la.matrix_rank, a) for a in (TALL, STACK, SINGULAR, SINGULAR.astype("f4"), V, V * 0)),
    call(la.matrix_rank, STACK, np.array([0.5, 1])),
    call(la.matrix_rank, A, rtol=0.5),
    *(
        call(la.pinv, SINGULAR + 1e-3 * A[:2, :2], **cut)
        for cut in ({"rcond": 0.1}, {"rtol": None})
    ),
    *(call(la.lstsq, a, data(len(a), *k)) for a in (TALL, TALL.T, A) for k in ((), (2,))),
    call(la.lstsq, TALL[:, [0, 0, 1]], data(5)),
    call(la.lstsq, TALL.astype("f4"), data(5, dtype="c8"), rcond=0.7),
    call(la.lstsq, TALL, data(5), rcond=-1),
    *(call(la.matrix_power, a, n) for a in (STACK, data(3, 3, dtype="i4")) for n in (0, 1, 5, -2)),
    call(lambda a, v: (la.multi_dot([a, a.T, a]), la.multi_dot([v, a.T, a, v])), TALL, V[:3]),
    call(lambda a, v: (la.multi_dot([a, v]), la.multi_dot([a, a, v])), A, V),
    call(la.tensorinv, data(6, 2, 3), ind=1),
    call(la.tensorsolve, data(2, 3, 6), data(2, 3)),
    call(la.tensorsolve, data(2, 6, 3), data(6), axes=(0, 2)),
    call(of_ragged, A, V, MASK),
    call(of_ragged, A, V, ~MASK),
)

VECTOR_ORDERS = (None, 0, 1, 2, 3, -1, 0.5, INF, -INF)
MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, INF, -INF)


def norms(orders, x, function=la.norm, **options):
    return call(lambda x: [function(x, ord=order, **options) for order in orders], x)


test_norms = matching(
    *(norms(VECTOR_ORDERS, data(5, dtype=t)) for t in ("?", "i1", "f2", "f4", "f8", "c8")),
    *(norms(VECTOR_ORDERS, np.array(x)) for x in ([NAN, 1], [INF, 0], [-2.0])),
    *(norms(MATRIX_ORDERS, data(3, 4, dtype=t)) for t in ("i4", "f4", "c16")),
    norms(VECTOR_ORDERS, STACK, axis=1, keepdims=True),
    norms(MATRIX_ORDERS, STACK, axis=(2, 0), keepdims=True),
    *(norms([None], x, keepdims=k) for x in (STACK, V[:0], np.float64(-2)) for k in (False, True)),
    *(norms(VECTOR_ORDERS[1:], STACK, la.vector_norm, axis=axis) for axis in (None, 0, (0, 2))),
    norms(MATRIX_ORDERS[1:], STACK, la.matrix_norm),
    *(call(lambda a: [la.cond(a, p) for p in MATRIX_ORDERS], a) for a in (A.astype("f4"), STACK)),
    call(lambda a: (la.cond(a, 1), la.cond(a * 0)), SINGULAR),
)

test_bad_matrices = raising(
    *(call(f, x) for f in (la.inv, la.det, la.cholesky, la.eigh, la.eig) for x in (V, TALL)),
    *(call(f, V) for f in (la.qr, la.svd, la.pinv, la.cond)),
    *(call(f, A * NAN) for f in (la.svd, la.eig, la.eigh, la.pinv)),
    call(la.inv, SINGULAR),
    call(la.inv, np.stack([np.eye(2), SINGULAR])),
    call(la.solve, SINGULAR, V[:2]),
    call(la.solve, A, V[:3]),
    call(la.cholesky, -positive(A)),
    call(la.inv, A.astype("f2")),
    call(la.eigh, A, "X"),
    call(la.qr, A, "thin"),
    call(la.lstsq, TALL, V),
    call(la.matrix_power, A, 0.5),
    call(la.norm, STACK, 2),
    call(la.norm, V, "fro"),
    call(la.norm, A, 3),
    call(la.norm, A, axis=(0, 0)),
    call(lambda a, m: la.inv(a[m]), A, MASK),
    call(lambda a: la.multi_dot([a, a, a]), TALL),
)


def test_what_is_not_covered_is_left_to_numpy():
    agree(lambda a: la.qr(a, "raw"), (A,))
    agree(lambda a, m: la.qr(a[m]), (A, MASK))


def test_eigenvalues_are_real_or_complex_as_numpys_are(device):
    def program(a):
        return eigs(a), np.abs(la.eigvals(a)).max()

    rotation = np.array([[0.0, -1], [1, 0]])
    assert agree(program, (rotation,), (SINGULAR,), device=device).compilations == 1


def test_linalg_on_each_device(device):
    def program(a, v):
        return solves(a), choleskys(a), eighs(a), svds(a), qrs(a), la.lstsq(a[:, :2], v), la.norm(v)

    agree(program, (A, V), (A * [1, 1, 0, 1], V), device=device)


def test_a_failed_factorisation_can_be_caught(device):
    def is_positive(a):
        try:
            la.cholesky(a)
        except la.LinAlgError:
            return False
        return True

    agree(is_positive, (positive(A),), (-positive(A),), device=device)


def test_a_matrix_of_nans_is_not_singular(device):
    agree(lambda a: (la.det(a), la.inv(a)), (A * NAN,), device=device)
    agree(lambda a: la.eigvals(a), (A * NAN,), device=device)


test_unusual_calls = agreeing("""
np.linalg.pinv(p[:0, None]), np.indices((2,), None), np.arange(0, 1, inf), np.fft.fftn(x[0])
""")


def test_the_gradient_of_a_solve_does_no_more_work_on_whole_matrices():
    def loss(a, b):
        return np.linalg.solve(a, b).sum()

    a, b = np.eye(9) + np.arange(81).reshape(9, 9) / 99, np.arange(9.0)
    gradient = rlx.jit(rlx.grad(loss), device="reference")
    want = -np.outer(np.linalg.solve(a.T, np.ones(9)), np.linalg.solve(a, b))
    np.testing.assert_allclose(gradient(a, b), want, atol=1e-12)
    steps = (
        x for x in gradient.explain(a, b).graph.walk() if x.op.library or x.op.name == "matmul"
    )
    assert [x.op.name for x in steps if all(y.shape == a.shape for y in x.inputs)] == ["lu"]
