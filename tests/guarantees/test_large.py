"""Arrays of more than 2^31 elements on a GPU. NumPy checks samples, some near 2^31 and the end."""

import numpy as np
import pytest

import rlx

pytestmark = pytest.mark.skipif(not rlx.is_available("cuda"), reason="needs cuda")

#: A prime, so that an offset which has wrapped around reads another value.
PERIOD = 251
ROWS, COLUMNS = 46_400, 46_349
SIZE = ROWS * COLUMNS
PLACES = np.r_[
    :50, 2**31 - 50 : 2**31 + 50, SIZE - 50 : SIZE, np.random.default_rng(0).integers(0, SIZE, 500)
]
SOME_ROWS = np.r_[0, 2**31 // COLUMNS + np.arange(-1, 2), ROWS - 1]
SOME_COLUMNS = np.r_[0, 1, 23_456, COLUMNS - 1]


def value(places):
    return (places % PERIOD).astype(np.uint8)


def total(count):
    """The sum of the first `count` values."""
    rounds, rest = np.divmod(count, PERIOD)
    return rounds * (PERIOD * (PERIOD - 1) // 2) + rest * (rest - 1) // 2


def block(rows, columns):
    return value(rows[:, None] * COLUMNS + columns)


def run(function, *args):
    return rlx.jit(function)(*args)


def sample(x, places):
    return np.asarray(run(lambda x, places: x[places], x, places))


def assert_equal(got, want):
    np.testing.assert_array_equal(np.asarray(got), want)


def make(size):
    return run(lambda zero: value(np.arange(size) + zero), rlx.device_put(np.int64(0), "cuda"))


@pytest.fixture
def x():
    yield make(SIZE)
    rlx.clear_caches()


def test_pointwise(x):
    assert_equal(sample(x, PLACES), value(PLACES))
    got = run(lambda x: x * 3 + x[::-1], x)
    assert_equal(sample(got, PLACES), value(PLACES) * 3 + value(SIZE - 1 - PLACES))
    assert run(lambda x: (x != value(np.arange(SIZE))).sum(), x) == 0


def test_past_two_to_the_32():
    x = make(size := 2 * SIZE)
    assert_equal(sample(x, 2 * PLACES), value(2 * PLACES))
    assert run(np.sum, x) == total(size)


def test_reductions(x):
    assert run(np.sum, x) == total(SIZE)
    rows = run(lambda x: x.reshape(ROWS, COLUMNS).sum(1), x)
    assert_equal(rows, np.diff(total(np.arange(ROWS + 1) * COLUMNS)))
    columns = run(lambda x: x.reshape(ROWS, COLUMNS).sum(0), x)
    assert_equal(np.asarray(columns)[SOME_COLUMNS], block(np.arange(ROWS), SOME_COLUMNS).sum(0))
    x[SIZE - 7] = 255
    assert run(np.argmax, x) == SIZE - 7


def test_scans(x):
    got = run(lambda x: np.cumsum(x, dtype=np.int32), x)
    assert_equal(sample(got, PLACES), total(PLACES + 1).astype(np.int32))
    del got
    got = run(lambda x: np.cumsum(x.reshape(ROWS, COLUMNS), 1, np.int32), x)
    assert_equal(sample(got, SOME_ROWS), block(SOME_ROWS, np.arange(COLUMNS)).cumsum(1))
    del got
    got = run(lambda x: np.cumsum(x.reshape(ROWS, COLUMNS), 0, np.int32), x)
    assert_equal(sample(got.T, SOME_COLUMNS), block(np.arange(ROWS), SOME_COLUMNS).cumsum(0).T)


def test_transposes_and_joins(x):
    got = run(lambda x: x.reshape(ROWS, COLUMNS).T.flatten(), x)
    assert_equal(sample(got, PLACES), value(PLACES % ROWS * COLUMNS + PLACES // ROWS))
    assert_equal(sample(run(lambda x: np.roll(x, 5), x), PLACES), value((PLACES - 5) % SIZE))


def test_gathers_and_scatters(x):
    got = run(lambda x, rows: x.reshape(ROWS, COLUMNS)[rows].ravel(), x, np.arange(ROWS)[::-1])
    wanted = value((ROWS - 1 - PLACES // COLUMNS) * COLUMNS + PLACES % COLUMNS)
    assert_equal(sample(got, PLACES), wanted)
    assert run(lambda x, i: x[i], x, np.int64(-1)) == value(np.int64(SIZE - 1))

    def write(x, places):
        x[places] = 252
        np.add.at(x, np.concatenate([places, places]), 1)

    places = np.unique(PLACES)
    run(write, x, places)
    assert_equal(sample(x, places), 254)
    assert run(lambda x: (x >= PERIOD).sum(), x) == len(places)


@pytest.mark.parametrize("width", [1, 64])
def test_products_of_a_large_matrix(x, width):
    matrix = run(lambda x: (x.reshape(ROWS, COLUMNS) % 4).astype(np.float16), x)
    right, left = np.random.default_rng(0).integers(-1, 2, (2, ROWS, width))
    got = np.asarray(run(np.matmul, matrix, right[:COLUMNS].astype(np.float16)))
    assert_equal(got[SOME_ROWS], block(SOME_ROWS, np.arange(COLUMNS)) % 4 @ right[:COLUMNS])
    got = np.asarray(run(np.matmul, left.T.astype(np.float16), matrix))
    assert_equal(got[:, SOME_COLUMNS], left.T @ (block(np.arange(ROWS), SOME_COLUMNS) % 4))


def test_a_product_that_is_a_large_matrix():
    a, b = np.random.default_rng(0).integers(-2, 3, (2, ROWS, 32)).astype(np.float16)
    got = run(np.matmul, *rlx.device_put((a, b[:COLUMNS].T), "cuda"))
    assert_equal(sample(got, SOME_ROWS), a[SOME_ROWS] @ b[:COLUMNS].T)
