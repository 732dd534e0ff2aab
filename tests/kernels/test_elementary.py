"""The CPU's own elementary functions: within a few ulp everywhere, and exact where it matters."""

import numpy as np
import pytest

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


def assert_close(function, *operands, most=MAX_ULP):
    got = rlx.jit(function, device="cpu", backend="native")(*operands)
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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["power", "arctan2", "hypot", "fmod"])
def test_functions_of_two(name, dtype):
    x, y = numbers(dtype), np.random.default_rng(0).permutation(numbers(dtype, 1))
    special = [z.ravel() for z in np.meshgrid(*[np.concatenate([x[:10], -x[:10]])] * 2)]
    x, y = map(np.concatenate, zip(special, (x, y)))
    assert_close(lambda x, y: getattr(np, name)(x, y), x, y, most=MAX_ULP * (name != "fmod"))


def test_whole_answers_are_exact():
    def whole_answers(n):
        small = n[:16]
        return np.log10(10.0**small), np.log2(2.0**n), 3.0**small, np.cbrt(n * n * n)

    n = np.arange(300.0)
    tens, twos, threes, roots = rlx.jit(whole_answers, device="cpu", backend="native")(n)
    assert [*tens] == [*n[:16]] and [*twos] == [*roots] == [*n]
    assert [*threes] == [3**i for i in range(16)]
