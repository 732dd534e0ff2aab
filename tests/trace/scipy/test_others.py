import itertools

import numpy as np
import pytest
from oracle import agree, rand
from scipy import signal, stats
from scipy.spatial.distance import cdist

import rlx
from tests.trace.lines import agreeing


def test_normal_distribution():
    def normal(x, scale):
        methods = stats.norm.pdf, stats.norm.logpdf, stats.norm.cdf, stats.norm.sf, stats.norm.ppf
        return [(method(x[3]), method(x, 1, scale=scale)) for method in methods]

    agree(normal, (np.array([-np.inf, -3, 0, 0.3, 1, np.nan]), np.array([[2.0], [0], [-1]])))


def test_other_distributions_are_refused_by_name():
    with pytest.raises(rlx.Error, match=r"scipy\.stats\.expon\.cdf"):
        rlx.jit(lambda x: stats.expon.cdf(x), device="reference")(rand(3))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock"])
def test_distances(metric):
    calls = (rand(4, 3), rand(2, 3, dtype=np.float32)), (rand(4, 3), rand(4, 1))
    agree(lambda a, b: cdist(a, b, metric), *calls)


@pytest.mark.parametrize(
    "options", list(itertools.product(["full", "same", "valid"], ["fill", "wrap", "symm"]))
)
def test_convolution(options):
    calls = (rand(5, 6), rand(3, 2)), (np.arange(20).reshape(4, 5), np.arange(12).reshape(4, 3))
    agree(lambda a, b: signal.convolve2d(a, b, *options), *calls)


test_unusual_calls = agreeing("""
[scipy.spatial.distance.cdist(m, m[:, :k], name) for name in ('chebyshev', 'cosine')]
scipy.signal.convolve2d(m, m, fillvalue=k), np.vectorize(lambda v: (v, v > 0))(x)
scipy.stats.norm.pdf(u, u[::-1]), scipy.stats.norm.cdf(h)
""")
