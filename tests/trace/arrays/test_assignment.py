"""The value that an assignment to elements stores, and the error that comes first."""

import numpy as np
from oracle import agree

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
