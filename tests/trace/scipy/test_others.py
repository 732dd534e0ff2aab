import itertools

import numpy as np
import pytest
from oracle import agree, rand
from scipy import signal
from scipy.spatial.distance import cdist

from tests.trace.lines import agreeing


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
