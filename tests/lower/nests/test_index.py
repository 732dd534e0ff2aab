"""Index arithmetic simplifies, and keeps its value while doing so."""

import itertools
import random

import pytest

from rlx.lower.nests.index import Variable, axes, disjoint, of, ravel, stride, unravel
from rlx.lower.nests.substitute import substitute

I, J = Variable("i", 6), Variable("j", 8)  # noqa: E741


def value(index, i, j):
    (result,) = substitute([index], {I: of(i), J: of(j)})
    assert not result.weights
    return result.offset


def random_arithmetic(rng, depth):
    """A function that works on ints and on indices alike."""
    if not depth:
        return rng.choice([lambda i, j: i, lambda i, j: j, lambda i, j: i * 8 + j])
    a, b = (random_arithmetic(rng, rng.randrange(depth)) for _ in range(2))
    n = rng.choice([1, 2, 3, 4, 6, 8, 12, 24])
    return rng.choice(
        [
            lambda i, j: a(i, j) // n,
            lambda i, j: a(i, j) % n,
            lambda i, j: a(i, j) * n + b(i, j),
            lambda i, j: a(i, j) - b(i, j) - n,
            lambda i, j: a(i, j) // n * n + a(i, j) % n,
            lambda i, j: a(i, j) // n % 2 * n + a(i, j) % n,
        ]
    )


def test_simplifying_keeps_values_and_bounds():
    rng = random.Random(0)
    for _ in range(300):
        function = random_arithmetic(rng, 6)
        index = function(of(I), of(J))
        for i, j in itertools.product(range(6), range(8)):
            assert index.low <= function(i, j) == value(index, i, j) <= index.high


@pytest.mark.parametrize("other", [(120,), (6, 20), (5, 24), (3, 2, 10, 2), (8, 15)])
def test_a_reshape_and_its_inverse_cancel(other):
    shape = (2, 3, 4, 5)
    there = unravel(ravel(axes(shape), shape), other)
    assert unravel(ravel(there, other), shape) == axes(shape)


def test_strides_look_through_remainders():
    assert stride(of(I) % 3 * 5 + of(I) // 3, I) == 5


def test_rows_and_columns_are_told_apart():
    assert disjoint(of(J), of(J) + 8)
    assert disjoint(of(I) * 8, of(I) * 8 + 3)
    assert not disjoint(of(J), of(J) + 7)
    assert not disjoint(of(I) * 8, of(I) * 8 + 16)
