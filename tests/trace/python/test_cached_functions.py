"""Functions with a `functools.cache` give what the cache holds, or are refused."""

import functools

import numpy as np
import pytest
from oracle import agree, assert_same

import rlx

X = np.array([1.0, -2.0, 3.0])
SCALE, CALLS = 1.0, 0


@functools.cache
def table(size):
    return np.arange(size) * SCALE


@functools.cache
def triangle(n):
    return np.full(2, sum(range(n)))


@functools.cache
def counted(n):
    global CALLS
    CALLS += 1
    return n


class Filter:
    def __init__(self, width):
        self.width = width

    @functools.cache  # noqa: B019
    def kernel(self, size):
        return np.full(size, self.width)


@pytest.fixture(autouse=True)
def empty_caches():
    table.cache_clear()
    counted.cache_clear()


def test_a_write_to_a_cached_array_lasts():
    @rlx.jit(device="reference")
    def accumulate(x):
        table(3)[:] += x
        return table(3).sum()

    assert [accumulate(X), accumulate(X)] == [5, 7]
    assert_same(table(3), np.arange(3) + 2 * X)


def test_a_result_keeps_the_global_that_it_was_made_from(monkeypatch):
    compiled = rlx.jit(lambda x: x * table(3), device="reference")
    before = compiled(X)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_same(compiled(X), before)
    table.cache_clear()
    assert_same(compiled(X), 2 * before)


def test_each_object_has_its_own_entries():
    compiled = rlx.jit(lambda f, x: x * f.kernel(3) * Filter(x[0]).kernel(3), device="reference")
    first, second = Filter(2.0), Filter(3.0)
    assert_same(compiled(first, X), 2 * X)
    first.width = 5.0
    assert_same((compiled(second, X), compiled(first, X)), (3 * X, 2 * X))


def test_keys_that_are_traced():
    agree(lambda x: triangle(int(x[2])) * 1, (X,), (2 * X,))
    agree(lambda x: triangle(x), (X,))


def test_a_cache_made_by_the_call():
    def distance(x, y):
        @functools.cache
        def between(i, j):
            visits.append((i, j))
            if not (i and j):
                return np.int64(i + j)
            changed = between(i - 1, j - 1) + (x[i - 1] != y[j - 1])
            return np.minimum(np.minimum(between(i - 1, j), between(i, j - 1)) + 1, changed)

        visits = []
        return between(len(x), len(y)), len(visits)

    agree(distance, (np.arange(9) % 3, np.arange(9) % 4))


def test_an_entry_outlasts_a_change_in_a_loop():
    def total(x):
        first, found = functools.cache(lambda: x[0] * 1), 0
        for _ in range(9):
            found += first()
            x[0] += 1
        return found

    agree(total, (X,))


def filled_on_one_path(x):
    first = functools.cache(lambda: x[0] * 1)
    if x[1] > 0:
        first()
    x[0] += 1
    return first()


def rescaled(x):
    global SCALE
    SCALE = x[0]
    return table(3)


def written(x):
    triangle(int(x[2]))[0] = 1


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (rescaled, "state that this call changes"),
        (lambda x: (CALLS, counted(1)), "state that this call changes"),
        (lambda x: table(int(x[2])), "older than this call"),
        (lambda x: table.cache_clear(), "cache_clear"),
        (filled_on_one_path, "the path taken"),
        (written, "read-only"),
    ],
)
def test_refusal(function, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(function, device="reference")(X)
