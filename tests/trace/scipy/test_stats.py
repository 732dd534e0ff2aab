import numpy as np
import pytest
from oracle import agree, rand
from scipy import stats

import rlx
from tests.trace.scipy.slopes import check_slopes

INF, NAN = np.inf, np.nan
POINTS = np.array([-INF, -30, -1, 0, 1e-5, 0.3, 0.5, 0.99, 1, 2, 2.5, 7, 30, 170, NAN])
SIZES, SHARES = np.array([-1, 0, 1e-3, 0.5, 1, 2, 7, 300, NAN]), np.array([-1, 0, 1e-4, 0.3, 1, 2])
SHAPES = {
    **dict.fromkeys(["norm", "uniform", "expon", "laplace", "logistic", "cauchy"], ()),
    **dict.fromkeys(["lognorm", "chi2", "gamma", "poisson"], (SIZES[:, None],)),
    "t": (np.r_[SIZES, INF][:, None],),
    "beta": (SIZES[:, None, None], SIZES[:, None]),
    **dict.fromkeys(["binom", "nbinom"], (SIZES[:, None, None], SHARES[:, None])),
    "bernoulli": (SHARES[:, None],),
}


def methods(name):
    density = "pdf" if hasattr(getattr(stats, name), "pdf") else "pmf"
    return [density, f"log{density}", "cdf", "sf", "logcdf", "logsf"]


def compiled(function):
    return rlx.jit(function, device="reference")


@pytest.mark.parametrize("name", SHAPES)
def test_each_method_in_the_tails_at_the_edges_and_for_bad_parameters(name):
    dist = getattr(stats, name)

    def evaluate(x, *shapes):
        return [getattr(dist, method)(x, *shapes) for method in methods(name)]

    found = compiled(evaluate)(POINTS, *SHAPES[name])
    for method, got, want in zip(methods(name), found, evaluate(POINTS, *SHAPES[name])):
        slack = 1e-12 if method.startswith("log") else 1e-290
        np.testing.assert_allclose(got, want, 1e-10, slack, err_msg=method)


@pytest.mark.parametrize("name", [x for x in SHAPES if "pdf" in methods(x) and x != "t"])
def test_quantiles(name):
    shapes = [np.array([[0.5], [3], [-1]])] * len(SHAPES[name])
    agree(lambda p: getattr(stats, name).ppf(p, *shapes, 1, 2), (np.r_[SHARES, 0.5, 0.9, NAN],))


def test_location_scale_and_dtypes():
    def evaluate(x, scale):
        return (
            stats.norm.logpdf(x[0], 1, scale=scale),
            stats.gamma.pdf(x=x, a=2, scale=scale),
            stats.expon(loc=x[1], scale=scale).sf(x),
            stats.poisson.logpmf(x, mu=scale, loc=1),
        )

    scales = np.array([[2.0], [0], [-1]])
    agree(evaluate, (POINTS, scales), (np.float32([1, 2.5]), 2), (np.uint8([0, 3]), np.int64(2)))
    agree(lambda x: stats.t.logpdf(x[x > 0], 3).sum(), (rand(9),))
    agree(lambda x, p: stats.bernoulli.logpmf(x > 0, p), (rand(4), 0.3))
    agree(lambda x: stats.gamma.pdf(x), (rand(2),))


@pytest.mark.parametrize("name", SHAPES)
def test_second_derivatives(name):
    dist, (_, log_density, *_) = getattr(stats, name), methods(name)
    if log_density == "logpdf":
        args = [1.3, 1.9, 2.5], *[2.5, 1.5][: len(SHAPES[name])], 0.2, 3
        tail = dist.pdf if name in ("t", "beta", "chi2") else dist.logsf  # Those are slow.
        check_slopes(lambda *x: dist.logpdf(*x) + tail(*x), *args)
    else:
        k, fixed = np.array([0, 1, 0 if name == "bernoulli" else 4]), [9] * (name == "binom")
        args = [2.5, 0.4][-len(SHAPES[name]) + len(fixed) :]
        check_slopes(lambda *x: dist.logpmf(k, *fixed, *x) + dist.pmf(k, *fixed, *x), *args)


def test_slopes_at_the_middle_and_at_the_edge():
    check_slopes(lambda x: stats.logistic.logpdf(x) + stats.t.cdf(x, 3) + stats.norm.logcdf(x), 0)
    slope = compiled(rlx.grad(lambda p: stats.binom.pmf(np.arange(3), 2, p) @ [1.0, 10, 100]))
    np.testing.assert_allclose(slope(np.float64(0)), -2 + 20)


def test_a_frozen_argument_is_traced_and_comes_back_as_scipys_own():
    def shift(dist, x):
        return dist.logpdf(x), stats.gamma(*dist.args, loc=x[0], **dist.kwds)

    function = compiled(shift)
    for shape in rand(3, 2) ** 2:
        dist, x = stats.gamma(shape, scale=np.float64(2)), np.array([1.0, 3])
        (got, made), (want, expected) = function(dist, x), shift(dist, x)
        np.testing.assert_allclose(got, want)
        np.testing.assert_allclose(made.mean(), expected.mean())
    assert function.compilations == 1


def test_a_captured_distribution_follows_its_arrays():
    means = np.zeros(2)
    prior = stats.norm(means, 2)
    function = compiled(lambda x: prior.logpdf(x))
    for _ in range(2):
        means += 1
        np.testing.assert_allclose(function(np.ones(2)), prior.logpdf(np.ones(2)))


def test_setting_a_frozen_distributions_generator_is_refused():
    def seeded(x):
        stats.norm(x).random_state = 3

    with pytest.raises(rlx.Error, match="`random_state` of this"):
        compiled(seeded)(rand(2))


COV = np.array([[2.0, 9, 9], [0.5, 1, 9], [0.1, -0.3, 3]])


def test_multivariate_normal():
    normal = stats.multivariate_normal
    singular, negative = np.ones((3, 3)), np.diag([1.0, -1, 1])
    covariances = COV, singular, negative, COV * NAN, np.diag([1, 1, 3e-10]), np.diag([1, 1, 2e-10])
    agree(lambda x, cov: normal.logpdf(x, x[0], cov), *((rand(4, 3), cov) for cov in covariances))
    calls = (
        (rand(3), rand(3), COV),
        (rand(2, 1, 3), rand(3), 2.0),
        (rand(4), 1.0, 3),
        (1.0, None, COV),
    )
    agree(lambda x, mean, cov: normal(mean, cov).pdf(x), *calls, (rand(3), [0, 1, 2], [1, 2, 3]))
    check_slopes(normal.logpdf, rand(4, 3), rand(3), np.eye(3))
    frozen = normal(rand(3), COV)
    agree(lambda x: (frozen.logpdf(x), frozen.mean, frozen.cov), (rand(2, 3),))
    assert compiled(lambda x: normal(x, COV))(frozen.mean).entropy() == frozen.entropy()


def test_dirichlet():
    alpha, x = np.array([0.5, 2, 3]), np.array([0.2, 0.3, 0.5])
    points = x, x[:2], np.stack([x, x[::-1]], 1), x + 0.1, x - 0.3, np.array([0, 0.5, 0.5])
    agree(lambda x, a: stats.dirichlet.logpdf(x, a), *((y, alpha) for y in points), (x, -alpha))
    agree(lambda x: stats.dirichlet([1, 2, 3]).pdf(x), (x,))
    check_slopes(stats.dirichlet.logpdf, x[:2], alpha)


def test_a_likelihood_on_each_device(device):
    def likelihood(x, scale):
        return stats.norm.logpdf(x, 1, scale).sum() + stats.gamma(2, scale=3).logpdf(scale)

    agree(likelihood, (rand(5), np.float64(1.5)), device=device)
