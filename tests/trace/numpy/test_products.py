import ml_dtypes
import numpy as np
import pytest
from oracle import agree

import rlx
from tests.trace.lines import agreeing, failing, refusing
from tests.trace.numpy.calls import DTYPES, INF, NAN, call, data, matching, raising

A, B, V, S, T = data(3, 4), data(4, 5), data(4), data(4, 4), data(2, 3, 4)
MASK = np.array([True, False, True, True])
SPECIAL = np.array([[NAN, 1, 0, 2], [INF, 0, 1, 1], [-INF, INF, 1, 0]])


def every_product(a, b):
    pairs = a @ b, a[0] @ b, a @ b[:, 0], a[0] @ b[:, 0], np.dot(a, b), np.inner(a, b.T)
    return pairs, np.vdot(a, a), np.vecdot(a, b.T[0]), np.outer(a, b), np.kron(a, b), np.trace(a)


def into(function):
    def with_out(out, *args):
        return function(*args, out=out) is out

    return with_out


def in_place(a, b):
    a @= b


def results_are_in_c_order(a, b):
    products = [a.T.T @ b, np.dot(b.T, a.T), np.outer(a.T, b), np.tensordot(b.T, a.T, 1)]
    for product in products:
        product.reshape(-1)[1] = 0
    return products


test_products = matching(
    *(call(every_product, data(3, 4, dtype=t), data(4, 2, dtype=t)) for t in DTYPES),
    *(call(every_product, data(3, 4, dtype=t), data(4, 2, dtype="f4")) for t in ("i1", "i8", "c8")),
    *(call(every_product, data(m, k), data(k, n)) for m, k, n in [(1, 1, 1), (2, 0, 3), (1, 3, 1)]),
    call(every_product, SPECIAL, B),
    *(
        call(function, data(*a), data(*b))
        for function in (np.matmul, np.dot)
        for a in [(4,), (0, 4), (2, 3, 4), (5, 1, 3, 4)]
        for b in [(4,), (4, 2), (2, 4, 3)]
    ),
    call(np.dot, data(3, dtype="f4"), 2.0),
    call(np.dot, np.float32(2), np.float32(3)),
    call(lambda a: (a.dot([1, 2, 3, 4]), [1, 2, 3] @ a, a.trace(1)), A),
    call(np.inner, T, A),
    call(np.inner, T, 2),
    call(np.matmul, data(3, 4, dtype="i1"), data(4, dtype="i1"), dtype="f4"),
    *(call(np.tensordot, T, data(3, 4, 2), axes=k) for k in (0, 2, (1, 0), ([2, 0], [1, -1]))),
    call(np.tensordot, A, A),
    call(np.linalg.tensordot, A, B, axes=1),
    call(np.vecdot, T, data(3, 1), axis=-2),
    call(np.vecdot, T, V, keepdims=True),
    *(call(getattr(np, "matvec", np.matmul), data(2, 3, 4, dtype=t), V) for t in ("f4", "c16")),
    call(getattr(np, "vecmat", np.matmul), data(3, dtype="c16"), T),
    call(lambda a: (np.linalg.vecdot(a, a), np.linalg.matmul(a, a.T), np.linalg.trace(a)), A),
    call(np.linalg.outer, V, V[:2]),
    call(np.kron, T, V),
    call(np.kron, np.float64(2), A),
    call(np.cross, data(5, 3), data(3, dtype="i4")),
    call(np.cross, data(3, 5), data(3, 5, seed=1), axis=0),
    call(np.cross, data(3, 2), data(4, 1, 3), axisa=0, axisc=1),
    call(np.linalg.cross, data(3), data(3, seed=1)),
    call(np.trace, T, offset=-1, axis1=2, axis2=1, dtype="f4"),
    call(into(np.matmul), np.zeros((3, 5), "f4"), A, B),
    call(into(np.dot), np.zeros((3, 5)), A, B),
    call(into(np.outer), np.zeros((4, 4)), V, V),
    call(in_place, A, S),
    call(results_are_in_c_order, A, B),
    *(
        call(lambda a, b, m: every_product(a[:, m], b[m]), SPECIAL, B, mask)
        for mask in (MASK, ~MASK, MASK & False)
    ),
    call(lambda a, m: (a[m] @ a[m].T, np.tensordot(a[m], a[m])), S, MASK),
)

test_bad_products = raising(
    *(call(f, A, A) for f in (np.matmul, np.dot, np.cross, np.linalg.outer, np.linalg.cross)),
    *(call(f, V, V[:1]) for f in (np.matmul, np.dot, np.vdot, np.inner, np.vecdot)),
    call(np.matmul, A, 2.0),
    call(np.matmul, T, data(3, 4, 2)),
    call(np.tensordot, A, A.T),
    call(np.trace, V),
    call(into(np.dot), np.zeros((3, 5), "f4"), A, B),
    call(into(np.dot), np.zeros((2, 3, 5)), A, B),
    call(into(np.matmul), np.zeros((3, 5)), A[:1], B),
    call(in_place, A, B),
    call(in_place, A, B[:, :1]),
    call(lambda v, m: v[m] @ v, V, MASK),
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("sizes", [(2, 2), (2, 3), (3, 2)])
@pytest.mark.parametrize("batch", [(), (4,)])
def test_vectors_in_the_plane_are_as_this_numpy_has_them(sizes, batch):
    agree(lambda a, b: np.cross(a, b), tuple(data(*batch, n, seed=i) for i, n in enumerate(sizes)))


def einsum(text, *operands, **options):
    return call(lambda *operands: np.einsum(text, *operands, **options), *operands)


def writes_through_a_diagonal(a):
    np.einsum("ii->i", a)[:] += 1
    np.einsum("ij->ji", a)[0] = 5


test_einsum = matching(
    *(einsum("ij,jk", data(3, 4, dtype=t), data(4, 2, dtype=t)) for t in DTYPES),
    *(einsum("ij->j", data(3, 4, dtype=t)) for t in ("?", "i1", "f2")),
    *(einsum(text, S) for text in ("ii", "ii->i", "ij->", "ji", "ij", "i...", "...", "Ba", "aB")),
    *(einsum(text, S, S.T + 1) for text in ("ij,ij", "ij,ij->i", "ij,kl", "ii,ij->j", "ij,kl->li")),
    einsum("ij, ij -> ij", SPECIAL, A),
    einsum("bij,bkj->kib", T, T + 1),
    einsum("...j,...j", T, A),
    einsum("i...j,j...->...i", T, data(4, 5, 1)),
    einsum("ij,ij->i", A, data(3, 1)),
    einsum("ij,jk", data(3, 0), data(0, 2)),
    einsum("ij,jk", data(1, 1), data(1, 1)),
    einsum(",i", 2.0, data(3, dtype="f4")),
    einsum("", np.array(2.0)),
    einsum("i,ij,j", V, S, V),
    einsum("ij,jk,kl,l->i", A, S, B, data(5), optimize=True),
    einsum("bi,bj,bk->bijk", A, A, A),
    einsum("i,i,i->", *[data(4, dtype="f2")] * 3),
    einsum("ij,jk", A, B, dtype="f4", casting="same_kind", order="F"),
    call(lambda a, b: np.einsum(a, [0, 1], b, [1, 2], [2, 0]), A, B),
    call(lambda t, v: np.einsum(t, [..., 30], v, [30]), T, V),
    call(into(lambda a, b, out: np.einsum("ij,jk", a, b, out=out)), np.zeros((3, 5)), A, B),
    call(writes_through_a_diagonal, S),
    call(lambda a, m: np.einsum("ij,ik,i->jk", a[m], a[m], a[m, 0]), S, MASK),
    call(lambda a, b: np.einsum_path("ij,jk,kl", a, b, b.T)[0], A, B),
)

test_bad_einsum = raising(
    *(einsum(text, A) for text in ("ii", "i", "ijk", "ij->k", "ij->ii", "i1", "ij,j", "i..->i")),
    einsum("...j->j", A),
    einsum("ij,jk", A, A),
    einsum("ij,jk", A, B, dtype="f4"),
    call(lambda a: np.einsum(a, [0, 52]), A),
)


def test_bfloat16_products_accumulate_in_float32():
    ones = np.ones((2, 1000), ml_dtypes.bfloat16)
    products = rlx.jit(lambda a: (a @ a.T, a[0] @ a[0], np.einsum("ij,ij->i", a, a)), device="cpu")
    for product in products(ones):
        assert product.dtype == ones.dtype and np.all(product == 1000)


def test_products_on_each_device(device):
    def program(a, b, t, mask):
        chain = np.einsum("bij,jk,ik->b", t, b, a @ b)
        return a @ b, a[0] @ a[1], chain, a[:, mask] @ b[mask], np.cross(a[:, :3], a[0, 1:])

    agree(program, (*(x.astype("f4") for x in (A, B, T)), MASK), device=device)


test_unusual_calls = agreeing("""
np.matmul(m, m, out=np.zeros((3, 3), int), casting='unsafe')
np.cross(x[:k], h), np.linalg.cross(h, x[:k])
np.cross(m, m[::-1], axis=0).ravel('K')
np.einsum('ij->ji', m, dtype=np.int8)
np.trace(m, out=np.zeros((), int)), np.take(p, [0], out=np.zeros(1, 'i1')).tolist()
""")


test_unusual_calls_that_raise = failing("""
np.tensordot(m, m, (1, 0, 2))
np.dot(h, h[0], out=x[:3])
np.linalg.multi_dot([m, m], out=m.T)
""")


test_unusual_calls_that_are_refused = refusing("""
np.cross(x[:k - 1], h)
""")


def test_einsum_does_not_overflow_a_sum_over_one_half_precision_operand():
    weights, x = np.float16([0, 2**-10]), np.full(1000, 200, np.float16)
    found = rlx.jit(lambda weights, x: np.einsum("i,j->i", weights, x))(weights, x)
    np.testing.assert_array_equal(found, np.float16([0, 200_000 / 1024]))
