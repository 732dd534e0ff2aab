import numpy as np
import pytest
from oracle import agree

from tests.trace.lines import agreeing
from tests.trace.numpy.calls import NAN, call, data, matching, raising

sl = pytest.importorskip("scipy.linalg")

A, V = data(4, 4), data(4)
SYSTEMS = [(data(4, 4, dtype=t), data(4, *k, dtype=t)) for t in "fdD" for k in ((), (2,))]
SYSTEMS += [
    (data(4, 4, dtype="i4") + 9 * np.eye(4, dtype="i4"), V.astype("f4")),
    (A[:1, :1], V[:1]),
]
STRUCTURES = [None, "gen", "sym", "her", "pos", "diagonal", "upper triangular", "tridiagonal"]


def positive(a):
    return a @ a.conj().T + np.eye(len(a), dtype=a.dtype)


def triangular(a, b):
    a = positive(a)
    plain = [sl.solve_triangular(a, b, trans, lower) for trans in (0, "T", 2) for lower in (0, 1)]
    return plain, sl.solve_triangular(a, b, unit_diagonal=True)


def choleskys(a, b):
    a = positive(a)
    solved = [sl.cho_solve(sl.cho_factor(a, lower), b) for lower in (False, True)]
    return solved, sl.cholesky(np.triu(a)), sl.cholesky(np.tril(a), lower=True)


def general(a, b):
    factors = sl.lu_factor(a)
    solved = [sl.lu_solve(factors, b, trans) for trans in (0, 1, 2)]
    # A determinant comes as a double, though it is only as exact as the factors.
    det = sl.det(a)
    return factors, solved, sl.solve(a, b), sl.inv(a), det.dtype, det.astype(factors[0].dtype)


def spectral(a, b):
    values, vectors = sl.eigh(a, positive(a))
    some = sl.eigh(a, lower=False, subset_by_index=[0, 0])
    return values, abs(vectors), some[0], abs(some[1]), sl.eigvalsh(a), sl.expm(a / 4)


test_scipy_linalg = matching(
    *(call(f, *system) for f in (triangular, choleskys, general, spectral) for system in SYSTEMS),
    *(
        call(sl.solve, positive(A) + np.tri(4, k=-1), V, assume_a=structure, lower=lower)
        for structure in STRUCTURES
        for lower in (False, True)
    ),
    call(sl.solve, A, V, transposed=True),
    call(sl.solve, data(2, 3, 3), data(2, 3, 2)),
    call(sl.solve_triangular, A * NAN, V, check_finite=False),
    call(lambda a, b, m: sl.solve_triangular(a[m][:, m], b[m]), A, V, V > V.min()),
    *(call(sl.expm, a) for a in (A * 0, 10 * (A - A.T), data(2, 3, 3) * [[[0.1]], [[4]]])),
    *(call(sl.norm, x) for x in (A, V, V.astype("f4"), V * 1e200, data(3, dtype="i4"))),
    call(sl.norm, A, 1, axis=0),
)

test_bad_scipy_linalg = raising(
    *(call(f, a) for f in (sl.cholesky, sl.inv, sl.det, sl.eigh) for a in (A * NAN, A[:3])),
    call(sl.cho_factor, -positive(A)),
    call(sl.solve_triangular, A * 0, V),
    call(sl.solve_triangular, A, V[:3]),
    call(sl.solve, A * 0, V),
    call(sl.solve, A, V, assume_a="round"),
    call(sl.eigh, A, subset_by_index=[2, 9]),
)


def test_other_arguments_are_left_to_scipy():
    agree(lambda a: sl.eigh(a, subset_by_value=(0, 9)), (A,))


def test_scipy_linalg_on_each_device(device):
    def program(a, b):
        return choleskys(a, b), sl.lu_solve(sl.lu_factor(a), b), sl.expm(a * 3)

    agree(program, (A, V), device=device)


test_unusual_calls = agreeing("""
scipy.linalg.expm(p.reshape(2, 2).astype('i1')), scipy.linalg.solve(m[:1, :1], x[0])
scipy.linalg.norm(m, 1), scipy.linalg.norm(m[::2], inf), np.vectorize(lambda a, b: a * b)(p, u[1])
scipy.linalg.solve(m.astype('f4'), u), scipy.linalg.solve(m.astype('i1'), u)
""")
