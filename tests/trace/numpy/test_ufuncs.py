import ml_dtypes
import numpy as np
import pytest
from numpy.testing.overrides import get_overridable_numpy_ufuncs
from oracle import agree, assert_same, rand

import rlx
from tests.trace.lines import agreeing, failing, refusing

NUMERIC = sorted(
    (
        ufunc
        for ufunc in get_overridable_numpy_ufuncs()
        if getattr(np, ufunc.__name__, None) is ufunc
        and not ufunc.signature
        and ufunc is not np.isnat
    ),
    key=lambda ufunc: ufunc.__name__,
)
REALS = [0.0, -0.0, 0.3, -0.5, 1.0, -1.0, 2.0, -2.5, 7.0, np.inf, -np.inf, np.nan]
COMPLEX = [0.3 + 0.4j, -0.5 + 2j, 3 - 1j, -2 - 0.25j, 0.5, 2, -2, 2j, -2j, complex(2, -0.0)]


def samples(dtype):
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, 3, 6, 9, -1, -4, info.min]).astype(dtype, casting="unsafe")
    return np.array({"b": [False, True], "c": COMPLEX}.get(dtype.kind, REALS), dtype)


def operands(ufunc, dtype):
    """Every pair of samples, for a binary ufunc."""
    x = samples(np.dtype(dtype))
    if ufunc is np.ldexp:
        return x[:, None], np.array([0, 1, -3, 100, 1100, -5000])
    return (x,) if ufunc.nin == 1 else (x[:, None], x)


@pytest.mark.parametrize("ufunc", NUMERIC, ids=lambda ufunc: ufunc.__name__)
def test_every_ufunc_over_dtypes(ufunc):
    dtypes = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex128"]
    calls = [operands(ufunc, dtype) for dtype in dtypes]
    empty = tuple(x[:0] for x in operands(ufunc, "int32"))
    agree(lambda *arrays: ufunc(*arrays), *calls, empty)


SIGN_KEEPING = """negative floor ceil trunc rint sqrt sign copysign fmod remainder floor_divide modf
frexp ldexp nextafter spacing arctan2 heaviside reciprocal"""


@pytest.mark.parametrize("name", SIGN_KEEPING.split())
def test_exact_results_and_signs_of_zero(name):
    ufunc = getattr(np, name)
    given = operands(ufunc, "float64")
    got, want = np.array(rlx.jit(lambda *x: ufunc(*x), device="reference")(*given)), ufunc(*given)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(got))


@pytest.mark.parametrize("name", ["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"])
def test_complex_inverses_near_cuts_and_far_out(name):
    ufunc, parts = getattr(np, name), np.array([0.0, -0.0, 1e-9, -0.7, 1.5, -3, 1e200, -np.inf])
    z = np.zeros((8, 8), complex)
    z.real, z.imag = parts[:, None], parts
    z[-1, -1] = 0
    got = rlx.jit(lambda z: ufunc(z), device="reference")(z)
    np.testing.assert_allclose(got.view(float), ufunc(z).view(float), rtol=1e-13)


def test_bfloat16_stays_bfloat16():
    x = rand(6).astype(ml_dtypes.bfloat16)
    agree(lambda x: (np.exp(x), np.maximum(x, x[::-1]), np.nextafter(x, -x), np.sign(x)), (x,))
    assert rlx.jit(lambda x: np.tanh(2.0 * x + 1), device="reference")(x).dtype == x.dtype


def test_promotion():
    def program(a, b):
        return a + b, a < b, np.maximum(a, b), np.hypot(a, b), np.logical_and(a, b), a == b

    small, big = np.array([1, -2], np.int8), np.array([2**63 + 1, 3], np.uint64)
    single = np.float32([1.5, -2])
    pairs = [(small, 3), (small, 2.5), (single, 2.5), (single, np.float64(2)), (small, True)]
    agree(program, *pairs, (small.astype(np.int64), big), (small, single))
    agree(lambda x: (x**2, x**3, x**0.5), (small > 0,), (-np.inf * single,))
    agree(lambda x: x + 300, (small,))
    agree(lambda x: (x < 300, x == -(2**70), x > 2**63), (small,), (big,))


def test_out_where_and_dtype():
    def program(x, out, whole):
        np.exp(x, out=out[0])
        np.multiply(x, 2, out=out[1], where=x > 0)
        np.divmod(x, 0.3, out=(out[2], out[3]))
        np.add(x, 1, out=whole, casting="unsafe")
        np.power(whole, -whole, out=whole, where=whole <= 0)
        return np.sqrt(abs(x), dtype=np.float32), np.add(whole, whole, dtype=float)

    agree(program, (rand(5), np.ones((4, 5)), np.zeros(5, int)))
    agree(lambda x, out: np.sin(x, out=out), (rand(3), np.zeros(2)))
    with pytest.raises(TypeError, match="Cannot cast"):
        rlx.jit(lambda x, out: np.sin(x, out=out), device="reference")(rand(3), np.zeros(3, int))


def test_integer_power_checks_its_exponent(device):
    bases = np.array([2, -3, 0])
    agree(lambda a, b: a**b, (bases, np.array([5, 3, 0])), (bases, -bases), device=device)


FOLDING = """add multiply maximum minimum fmax fmin logaddexp logaddexp2 hypot subtract divide
logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor gcd lcm not_equal power"""
TABLES = [
    np.where(rand(3, 5) > 1, np.nan, rand(3, 5)),
    np.arange(1, 16, dtype=np.int8).reshape(3, 5) % 4 + 1,
    rand(3, 5) > 0,
    rand(3, 5) + 1j * rand(3, 5, seed=1),
]


@pytest.mark.parametrize("name", FOLDING.split())
def test_methods(name):
    ufunc = getattr(np, name)

    def program(x, starts):
        parts = ufunc.reduce(x), ufunc.reduce(x, 1, keepdims=True), ufunc.outer(x[0], x[:, 1])
        return *parts, ufunc.accumulate(x, 1), ufunc.reduce(x[:, :1], -1)

    agree(program, *[(x, np.array([0, 2])) for x in TABLES])
    agree(lambda x: ufunc.reduce(x, None), (TABLES[1],), (TABLES[1][:0],))
    agree(lambda x: ufunc.reduce(x, 1, initial=2, where=x != 2), (TABLES[1],))
    agree(lambda x: ufunc.accumulate(x[x != 3]), (TABLES[1],))


@pytest.mark.parametrize("ufunc", [np.add, np.maximum, np.subtract, np.logical_or])
def test_reduceat(ufunc):
    starts = [[0, 1, 3], [1, 1, 4], [3, 0, 2], [0, 0, 5], [-1, 0, 1]]
    calls = [(x, np.array(indices)) for x in TABLES[:2] for indices in starts]
    agree(lambda x, starts: ufunc.reduceat(x, starts, axis=1), *calls)
    agree(lambda x, s: ufunc.reduceat(x[x < 4], s[s < 4]), (TABLES[1], np.array([1, 2, 9])))


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f8", "c16"])
def test_reduceat_of_many_uneven_segments(dtype):
    rng = np.random.default_rng(0)
    x, starts = rng.integers(0, 3, (900, 2)).astype(dtype), rng.integers(0, 900, 70)
    agree(np.add.reduceat, (x, starts), (x, np.sort(starts)), (x, starts[:0]), (x[:, :0], starts))


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum", "divide", "logaddexp"])
def test_at(name):
    ufunc = getattr(np, name)

    def program(x, index, values):
        ufunc.at(x, (index, slice(1, 3)), values)
        ufunc.at(x[1], index, 2)
        np.negative.at(x, index[1:])

    repeats, values = np.array([0, 2, 0, -1]), 2 + abs(rand(4, 2))
    calls = [(x, repeats, values) for x in (rand(3, 5), rand(3, 5, dtype=np.float32), TABLES[1])]
    agree(program, *calls, (rand(3, 5), repeats + 3, values))


def test_many_ufuncs_together(device):
    def program(x, n, z):
        floats = np.logaddexp(x, 1), np.sign(x), np.fmax(x, 0), np.exp2(x), x // 0.4, x % 0.4
        apart = *np.frexp(x), *np.modf(x), np.ldexp(x, n), np.nextafter(x + 9, 0), np.isfinite(x)
        whole = np.gcd(n, 12), np.bitwise_count(n), np.fmod(n, 4), np.reciprocal(n)
        folded = np.add.reduceat(x[1:], n[:2] % 5), np.subtract.accumulate(n), np.fmin.reduce(x)
        return floats, apart, whole, folded, np.arcsin(z), np.arctanh(z), np.sign(z), np.log10(z)

    x = np.array([np.nan, -1.5, 0.0, 0.7, 3.0, -6.25], np.float32)
    agree(program, (x, np.array([1, 8, -9, 6, 30, -1]), np.array(COMPLEX)), device=device)


def test_slopes_where_formulas_branch():
    def curvature(function, x):
        return rlx.jit(rlx.grad(rlx.grad(function)), device="reference")(np.float64(x))

    assert_same(curvature(lambda x: np.logaddexp(x, 0.0), 0), np.float64(0.25))
    assert_same(curvature(lambda x: np.sinc(x), 0), np.float64(-(np.pi**2) / 3))
    assert_same(curvature(lambda x: np.i0(x), 0), np.float64(0.5))


test_unusual_calls = agreeing("""
np.add(x, 1.5, casting='equiv')
np.add(x[0], 1, where=x > -9)
np.power(p[:0], -k)
np.add(m.T, 1, order='A').ravel()
np.maximum.reduce((x, -x)), np.add.reduce([1, 2], initial=k)
r = np.broadcast_to(h, (3, 3)) * m[0]; r.ravel()[1] = 7; r, r.flags.c_contiguous
np.add.outer(u, 3), np.add.outer(2.5, h), np.add.outer(1, 2), np.unwrap(u), np.linspace(n, n, 3)
""")


test_unusual_calls_that_raise = failing("""
np.add(h, 1.5, casting='equiv')
np.subtract(p, m, out=p)
np.subtract(p > 0, p > 1, out=np.broadcast_to(p, 4))
np.add(x, x, out=x, where=x)
np.add(x, x, out=x, where=(x > 0)[None])
np.modf(h, out=(h, m))
""")


test_unusual_calls_that_are_refused = refusing("""
np.vectorize(lambda a, b: a * b)(np.broadcast_to(p, (4, 4)), p).flags.c_contiguous
np.add.accumulate(m.T, 1).ravel('K')
np.vectorize(abs)(m.T).ravel('K')
""")


def test_vectorize_hands_on_the_numpy_scalars_of_a_list():
    agree(lambda z: np.vectorize(lambda u: u < 2j)([z[0], z[1]]), (np.array([1j, 3j]),))
    agree(lambda n: np.vectorize(lambda u: u * u > 0)([n[0], n[1]]), (np.int8([12, 3]),))


def test_reduceat_over_the_runs_of_keys_of_any_length(device):
    def group_sums(keys, x):
        return np.add.reduceat(x, np.r_[0, np.flatnonzero(np.diff(keys)) + 1])

    calls = [(np.arange(n) ** 2 // 50, np.arange(n) / 3) for n in (20, 31, 64, 2)]
    assert agree(group_sums, *calls, device=device).compilations == 2
