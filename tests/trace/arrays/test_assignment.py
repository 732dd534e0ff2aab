"""The value that an assignment to elements stores, and the error that comes first."""

import numpy as np
from oracle import agree, rand

from tests.trace.lines import agreeing, failing
from tests.trace.vectors import agrees


@agrees
def test_scalar_too_large_for_its_array(x):
    small = np.zeros(3, np.int8)
    small[0] = x[0] * 100
    return small


@agrees
def test_bad_value_at_a_bad_index(x):
    x[x.astype(int) + 9] = x[x > 0]


@agrees
def test_value_with_one_ragged_row(x):
    x[:] = np.outer(x, x)[x > 3]


@agrees
def test_negative_zero_plus_padding(x):
    padded = np.zeros(7)
    padded[:1] = x[0]
    return np.signbit(x * 0 + padded)


def test_an_index_that_a_reduction_finds_in_the_same_array(device):
    def pivot(m):
        best = np.argmax(abs(m[:, 0]))
        m[[0, best]] = m[[best, 0]]
        m[m[:, 1].argmin(), :2] = 7
        m[np.array([0, 1]) + (m.sum() > 0), 2] += 1

    agree(pivot, (rand(5, 5),), device=device)


def test_an_array_of_one_element_as_a_number():
    def store(x):
        x[0] = x[1:2]

    agree(store, (np.arange(3.0),))


test_unusual_calls = agreeing("""
x[w:], x[:w], x[k:2**70], x[np.zeros(0, bool)]
""")


test_unusual_calls_that_raise = failing("""
x[0] = [1.0]; x
x[x > 0] = x[x > 0][None]; x
""")
