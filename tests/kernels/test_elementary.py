"""rlx's own elementary functions: within a few ulp everywhere, and exact where it matters."""

import numpy as np
import pytest
from runtime.schedules import GPUS

import rlx

MAX_ULP = 4
ONE_OPERAND = """exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh arcsin arccos arctan
arcsinh arccosh arctanh cbrt""".split()

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="no finer oracle")


def numbers(dtype, seed=0):
    """Of every size and near the usual ones, with all the special values."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    special = [
        0,
        1,
        2,
        0.5,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        np.pi / 2,
    ]
    bits = rng.integers(0, 1 << info.bits - 1, 5000).astype(f"i{info.bits // 8}").view(dtype)
    near_one = 1 + rng.normal(size=2000) * 10.0 ** rng.uniform(-8, 0, 2000)
    usual = np.concatenate([special, rng.uniform(0, 10, 5000), rng.uniform(0, 800, 2000), near_one])
    x = np.concatenate([usual.astype(dtype), bits])
    return np.concatenate([x, -x])


def run(function, *operands, device="cpu"):
    options = {"backend": "native"} if device == "cpu" else {}
    return np.asarray(rlx.jit(function, device=device, **options)(*operands))


def assert_close(function, *operands, most=MAX_ULP, device="cpu"):
    got = run(function, *operands, device=device)
    exact = function(*(x.astype(np.longdouble) for x in operands))
    want = exact.astype(got.dtype)
    is_special = ~np.isfinite(want) | (exact == 0)
    np.testing.assert_array_equal(got[is_special], want[is_special])
    assert (np.signbit(got) == np.signbit(want))[exact == 0].all()
    ulp = (
        abs(got - exact)[~is_special]
        / np.spacing(np.minimum(abs(want), np.finfo(want.dtype).max / 2))[~is_special]
    )
    assert ulp.max() <= most, [x[~is_special][ulp.argmax()] for x in operands]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ONE_OPERAND)
def test_functions_of_one_number(name, dtype):
    assert_close(lambda x: getattr(np, name)(x), numbers(dtype))


def pairs(dtype):
    x, y = numbers(dtype), np.random.default_rng(0).permutation(numbers(dtype, 1))
    special = [z.ravel() for z in np.meshgrid(*[np.concatenate([x[:10], -x[:10]])] * 2)]
    return map(np.concatenate, zip(special, (x, y)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["power", "arctan2", "hypot", "fmod"])
def test_functions_of_two(name, dtype):
    most = MAX_ULP * (name != "fmod")
    assert_close(lambda x, y: getattr(np, name)(x, y), *pairs(dtype), most=most)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.power, np.hypot, np.log2, np.log10])
def test_those_that_a_gpu_shares(function, dtype, device):
    operands = [x[:3000] for x in pairs(dtype)][: function.nin]
    assert_close(lambda *x: function(*x), *operands, device=device)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_answers_are_exact(dtype, device):
    def check(function, rows):
        *operands, want = np.array([row for row in rows if max(row) < limit], dtype).T.copy()
        got = run(lambda *x: function(*x), *operands, device=device)
        np.testing.assert_array_equal(got, want)

    limit = 2 << np.finfo(dtype).nmant
    check(np.power, ((b, k, b**k) for b in range(2, 2000) for k in range(54)))
    check(np.power, ((b * b, 0.5, b) for b in range(300)))
    check(np.exp2, ((k, 2.0**k) for k in range(-120, 54)))
    check(np.log2, ((2.0**k, k) for k in range(-120, 54)))
    check(np.log10, ((float(f"1e{k}"), k) for k in range(-37, 16)))
    check(np.cbrt, ((b**3, b) for b in range(300)))
    check(np.hypot, ((3 * b, 4 * b, 5 * b) for b in range(300)))


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_logarithms_and_roots_undo_whole_powers(device):
    def whole_answers(n):
        small = n[:16]
        return np.log10(10.0**small), np.log2(2.0**n), 3.0**small, np.cbrt(n * n * n)

    n, options = np.arange(300.0), {"backend": "native"} if device == "cpu" else {}
    found = rlx.jit(whole_answers, device=device, **options)(n)
    tens, twos, threes, roots = map(np.asarray, found)
    assert [*tens] == [*n[:16]] and [*twos] == [*roots] == [*n]
    assert [*threes] == [3**i for i in range(16)]


@pytest.mark.parametrize("device", ["cpu", GPUS[1]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_whole_answers_are_exact_under_xla(dtype, device):
    def whole_answers(n):
        return 2**n, np.log2(2**-n), n[:, None] ** n[:4], np.log10(10 ** n[:6])

    n = np.arange(100, dtype=dtype)
    twos, counts, table, digits = rlx.jit(whole_answers, device=device, backend="xla")(n)
    assert [*np.asarray(twos)] == [2.0**k for k in range(100)]
    assert [*np.asarray(counts)] == [*-n] and [*np.asarray(digits)] == [*n[:6]]
    assert np.asarray(table).tolist() == [[b**k for k in range(4)] for b in range(100)]
