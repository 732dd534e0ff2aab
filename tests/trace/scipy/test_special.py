import numpy as np
import pytest
from oracle import agree, rand

import rlx
from tests.trace.lines import agreeing

special = pytest.importorskip("scipy.special")

ORDINARY = [1e-12, 1e-3, 0.04, 0.3, 0.5, 0.75, 0.99, 1, 1.7, 2, 4.9, 5.5, 12, 19.5, 21, 150.25]
EDGES = [0.0, 1e-200, 800.0, np.inf]
POINTS = np.array([*ORDINARY, *EDGES, *-np.array(ORDINARY + EDGES), np.nan])
PAIRS = np.array([0, 1e-3, 0.5, 1, 3, 7.25, 40, -0.5, -2, -3.25])

UNARY = """erf erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri expit logit log_expit expm1 log1p
exprel exp2 exp10 cbrt cosm1 entr gamma rgamma gammaln gammasgn digamma i0 i1 i0e i1e
softplus factorial"""
BINARY = "xlogy xlog1py rel_entr kl_div huber pseudo_huber boxcox boxcox1p beta betaln binom"


def compiled(function):
    return rlx.jit(lambda *arrays: function(*arrays), device="reference")


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_functions_keep_their_relative_accuracy(name):
    function = getattr(special, name)
    np.testing.assert_allclose(compiled(function)(POINTS), function(POINTS), 1e-12, 1e-300)
    single = np.float32([0, 1, 3, 6] if name == "factorial" else [0.01, 0.3, 0.9, 2.5, -0.4])
    agree(lambda x: function(x), (single,), (np.arange(4),), (POINTS[:0],), (np.float64(0.3),))


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_functions(name):
    function = getattr(special, name)
    single = PAIRS[1:6].astype(np.float32)
    agree(
        lambda a, b: function(a, b),
        (PAIRS[:, None], PAIRS),
        (single, single[::-1]),
        (single, 2),
        (single, np.nan),
    )


def test_whole_results_are_exact():
    n = np.arange(16.0)
    np.testing.assert_array_equal(compiled(special.gamma)(n + 1), special.gamma(n + 1))
    np.testing.assert_array_equal(compiled(special.binom)(20.0, n), special.binom(20, n))


def test_betaln_does_not_cancel():
    got = compiled(special.betaln)(np.float64(1), np.array([1e3, 1e9, 1e15]))
    np.testing.assert_allclose(got, -np.log([1e3, 1e9, 1e15]), 1e-14)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("betaln", ([2, 1e306, -1.5], [1e308, 1e-3, 1e308])),
        ("beta", ([1e-3, -3e-308], [1.7e308, 30])),
        ("binom", ([1e308, 1e308], [1e-160, 1e308])),
        ("boxcox", ([1e-20], [1e306])),
        ("pseudo_huber", (np.float32([1e38, 1e-30]), np.float32([0.5, 1e7]))),
        ("gamma", ([-3e-308],)),
        ("i0e", ([1e308],)),
        ("i1", ([-1e308],)),
    ],
)
def test_a_subnormal_quotient_on_the_way_costs_nothing(name, arguments):
    function, arrays = getattr(special, name), list(map(np.array, arguments))
    got = rlx.jit(lambda *arrays: function(*arrays), device="cpu")(*arrays)
    np.testing.assert_allclose(got, function(*arrays), max(1e-9, 4 * np.finfo(got.dtype).eps))


SCORES = np.array([[1.0, 2, 1000], [-np.inf, 0, -3], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1]])


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_normalising_functions(name):
    function = getattr(special, name)
    arrays = [SCORES, rand(3, 4, dtype=np.float32), np.arange(6).reshape(2, 3)]
    agree(lambda x: (function(x), function(x, axis=1)), *[(x,) for x in arrays])
    agree(lambda x: function(x[x > 0]), (rand(9),), (-abs(rand(9)),))


def test_logsumexp_with_weights():
    def program(x, b):
        signed = special.logsumexp(x, 1, b, return_sign=True)
        return signed, special.logsumexp(x, 0, abs(b), keepdims=True), special.logsumexp(x, 1, b)

    agree(program, (rand(4, 3), np.array([1, -2, 0.5])), (SCORES[:2], np.array([1, 2, 3])))


def test_complex_arguments_are_left_to_scipy():
    assert (compiled(special.erf)(rand(3) + 1j) == special.erf(rand(3) + 1j)).all()


SLOPES = {
    "erfinv": ([0, 0.3, -0.99], lambda y: np.sqrt(np.pi) / 2 * np.exp(special.erfinv(y) ** 2)),
    "ndtri": ([0.5, 1e-30], lambda p: np.sqrt(2 * np.pi) * np.exp(special.ndtri(p) ** 2 / 2)),
    "expit": ([0, -1000, 1000], lambda x: special.expit(x) * special.expit(-x)),
    "log_expit": ([0, -1000, 1000], lambda x: special.expit(-x)),
    "logit": ([0.5, 0.01], lambda p: 1 / (p * (1 - p))),
    "gamma": ([1, 3, 12, -0.5], lambda x: special.gamma(x) * special.psi(x)),
    "psi": ([0.5, 20], lambda x: special.polygamma(1, x)),
    "i0": ([0, 3, -30], lambda x: special.i1(x)),
    "log_ndtr": ([0, -40], lambda x: np.exp(-x * x / 2 - special.log_ndtr(x)) / np.sqrt(2 * np.pi)),
}


@pytest.mark.parametrize("name", SLOPES)
def test_slopes(name):
    function, (points, slope) = getattr(special, name), SLOPES[name]
    x = np.array(points, float)
    got = rlx.jit(rlx.grad(lambda x: function(x).sum()), device="reference")(x)
    np.testing.assert_allclose(got, slope(x), 1e-9)


def test_many_functions_together(device):
    def program(x):
        p = special.expit(x)
        inverses = special.ndtri(p), special.logit(p), special.xlogy(p, p), special.log_ndtr(4 * x)
        gammas = special.gamma(x), special.digamma(p), special.betaln(p, 20 * p)
        return inverses, gammas, special.logsumexp(x, axis=1), special.softmax(x, axis=0)

    agree(program, (rand(3, 4, dtype=np.float32),), device=device)


test_unusual_calls = agreeing("""
scipy.special.pseudo_huber(h[0], h * 1e25)
scipy.special.beta(-p, -1), scipy.special.factorial(np.array(k))
""")
