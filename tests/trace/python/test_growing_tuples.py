"""`tuple` of something whose length the data decides."""

import collections

import numpy as np
import pytest
from oracle import agree

import rlx


def digits(seed):
    return (np.random.default_rng(seed).integers(0, 10, 40),)


def read(x):
    large = tuple([v for v in x if v > 4])
    parts = len(large), large[0], large[1:], 7 in large, sum(large), large.count(5)
    return large, parts, isinstance(large, tuple), np.array(large), tuple(x[x > 7])


def joined_and_compared(x):
    odd, large = tuple(v for v in x if v % 2), tuple(v for v in x if v > 4)
    large += (1,)
    return large + odd, odd == (1, 2), odd == odd[:], odd < large, list(odd) >= list(large)


def one_length(x):
    tokens = [int(v) for v in x if v > 1]
    return collections.Counter(tuple(tokens[i : i + 2]) for i in range(len(tokens) - 1))


def many_lengths(x):
    return [tuple(x[i : i + x[i] % 3]) for i in range(30)]


@pytest.mark.parametrize("function", [read, joined_and_compared, one_length, many_lengths])
def test_programs(function):
    assert agree(function, digits(0), digits(1)).compilations <= 3


def test_one_cannot_be_changed():
    def f(x):
        large = tuple(x[x > 4])
        large[0] = 1

    with pytest.raises(rlx.Error, match="tuple's length depends on the data"):
        rlx.jit(f, device="reference")(*digits(0))
