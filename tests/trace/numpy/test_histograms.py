import numpy as np
from oracle import agree

from tests.trace.numpy.calls import INF, NAN, call, data, matching, raising

X, Y, COUNTS = data(40), data(40, seed=1), data(40, dtype="u1").astype("i8")
#: Values that lie on edges, where the last bit decides the bin.
GRID = np.arange(-7, 24) / 10
SPECIAL = np.array([NAN, INF, -INF, 0, 1, 0.5])

test_bincount = matching(
    *(call(np.bincount, COUNTS.astype(t)) for t in ("?", "i1", "u1", "i4", "i8")),
    call(np.bincount, COUNTS, X.astype("f4")),
    call(np.bincount, COUNTS, minlength=20),
    call(np.bincount, COUNTS.astype("u1"), minlength=2),
    call(np.bincount, COUNTS[:0]),
    call(np.bincount, COUNTS[:0], X[:0], 3),
    call(lambda x: np.bincount(x % 7, minlength=2), COUNTS),
    call(lambda x: np.bincount(x, minlength=x.max() + 3), COUNTS),
    call(lambda x, w: np.bincount(x[w > 0], w[w > 0], 12), COUNTS, X),
    call(lambda x: np.bincount(x).argmax(), COUNTS),
)

test_histograms = matching(
    *(call(np.histogram, data(40, dtype=t)) for t in ("?", "i1", "u1", "i8", "f2", "f4", "f8")),
    *(call(np.histogram, GRID.astype(t), n) for t in ("f4", "f8") for n in (1, 6, 15, 30)),
    *(call(np.histogram, GRID.astype(t), 20, range=(-0.3, 1.7)) for t in ("f4", "f8")),
    *(call(np.histogram, x) for x in (X[:0], X[:1], COUNTS[:1], X.reshape(5, 8))),
    call(np.histogram, SPECIAL, 4, range=(0, 1)),
    call(np.histogram, X, 4, range=(1, 1)),
    *(call(np.histogram, x, np.array([0, 0.5, 0.5, 1, INF])) for x in (GRID, SPECIAL)),
    call(np.histogram, COUNTS, bins=[0, 1, 4], density=True),
    *(call(lambda x, w: np.histogram(x, weights=w), X, data(40, dtype=t)) for t in "ifD"),
    call(lambda x, w: np.histogram(x, 5, density=True, weights=w), X, abs(Y)),
    call(lambda x, y: np.histogram(x, 5, (y.min(), y.max())), X, Y),
    *(call(lambda x, low: np.histogram(x[x > low], 4), X, np.float64(low)) for low in (0, 9)),
    call(np.histogram_bin_edges, X, 3),
    *(call(np.histogram2d, X, Y, bins=b) for b in (3, (2, 4), [-1, 0, 2], [2, [-1, 0, 1]])),
    call(np.histogram2d, GRID, GRID[::-1], 10, range=[(0, 1), (-0.5, 1.5)], density=True),
    call(lambda x, y: np.histogram2d(x[y > 0], y[y > 0], 3, weights=x[y > 0]), X, Y),
    *(call(np.histogramdd, data(30, 3, dtype=t), bins=(2, 3, 1)) for t in ("i4", "f4")),
    call(np.histogramdd, X, 4, density=True),
    call(np.histogramdd, data(0, 2), 2),
)

test_bad_counts = raising(
    call(np.bincount, COUNTS - 1),
    call(np.bincount, X),
    call(np.bincount, COUNTS.reshape(5, 8)),
    call(np.bincount, COUNTS, X[1:]),
    call(np.bincount, COUNTS, minlength=-1),
    call(np.histogram, SPECIAL),
    call(np.histogram, X, 0),
    call(np.histogram, X, 2.5),
    call(np.histogram, X, np.array([1, 0])),
    call(np.histogram, X, range=(1, 0)),
    call(np.histogram, X, weights=np.ones(3)),
    call(np.histogram, np.array([1, 1 + 2e-16])),
    call(np.histogram2d, X, Y[1:]),
    call(np.histogramdd, data(5, 2), bins=(1, 2, 3)),
)


def test_estimating_the_bins_is_left_to_numpy():
    agree(lambda x: np.histogram(x, "auto"), (X,), (X**3,))


def test_counting_on_each_device(device):
    def program(x, counts):
        exact = [np.histogram(x, n)[0] for n in (6, 15, 30)]
        return exact, np.bincount(counts, minlength=12), np.histogram2d(x, x * x, 3)

    agree(program, (GRID, COUNTS), (GRID * 3, COUNTS), device=device)


def test_bins_with_a_nan():
    x = np.arange(4.0)
    agree(lambda x, bins: np.digitize(x, bins), (x, np.array([1, np.nan])), (x, x * np.nan))
