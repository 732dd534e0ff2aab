import numpy as np
import pytest
from oracle import agree, rand
from scipy.spatial.distance import cdist

from tests.trace.lines import agreeing


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock"])
def test_distances(metric):
    calls = (rand(4, 3), rand(2, 3, dtype=np.float32)), (rand(4, 3), rand(4, 1))
    agree(lambda a, b: cdist(a, b, metric), *calls)


test_unusual_calls = agreeing("""
[scipy.spatial.distance.cdist(m, m[:, :k], name) for name in ('chebyshev', 'cosine')]
""")
