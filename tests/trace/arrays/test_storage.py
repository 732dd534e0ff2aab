"""Arrays that share memory on some paths only."""

import numpy as np
import pytest
from oracle import agree, rand

import rlx
from tests.trace.vectors import agrees, refused


@agrees
def test_many_ways_to_one_array(x):
    a, b, c = x * 1, x * 2, x * 3
    for i in (0, 1, 2, 3, 4, 5, 6) * 3:
        if x[i] > 0:
            a, b, c = b, c, a
    a += 1
    b[0] = c[1]
    return a + 2 * b + 3 * c


@refused("may or may not reach")
def test_copy_or_view_of_what_a_branch_chose(x):
    square = np.outer(x, x)
    chosen = square if x[0] > 0 else square.T + 1
    line = chosen.ravel()
    square[0, 0] = 7
    return line[0]


@refused("may or may not reach")
def test_an_array_itself_on_one_path_and_a_copy_or_view_of_it_on_the_other(x):
    square = np.outer(x, x)
    chosen = square if x[0] > 0 else square.T + 1
    line = chosen[0] if x[1] > 0 else chosen.ravel()[:7]
    line[0] = 7
    return chosen


@refused("read-only on some paths")
def test_read_only_on_some_paths(x):
    y = x * 2 if x[0] > 0 else np.broadcast_to(x[0], 7)
    y[0] = 1


@refused("elements overlap")
def test_overlapping_strides(x):
    np.lib.stride_tricks.as_strided(x, (3, 3), (8, 8))[0] = 1


@agrees
def test_new_arrays_that_are_one_on_some_paths(x):
    best = current = x * 2
    for i in range(7):
        current = current + 1
        if x[i] > 1:
            best = current
    current[0] = 9
    best[1] = 8
    return best, current


@pytest.mark.parametrize(
    "part",
    [
        lambda m, n: m[:n, :2].ravel(),
        lambda m, n: m[:n, 0].ravel(),
        lambda m, n: m[:n, ::2].ravel(),
        lambda m, n: m[:n, ::2].reshape(-1),
        lambda m, n: np.ascontiguousarray(m[:n, 1:]),
    ],
)
def test_a_slice_has_no_gaps_when_the_data_gives_it_one_row(part):
    def double(m, count):
        y = part(m, count[0])
        m[0, :2] += 1
        y *= 2
        return y.sum()

    agree(double, *((rand(3, 5), np.array([n])) for n in range(4)))
    returned, m = rlx.jit(lambda m, count: part(m, count[0]), device="reference"), rand(3, 5)
    for n in 1, 2:
        assert np.shares_memory(returned(m, np.array([n])), m) == np.shares_memory(part(m, n), m)
