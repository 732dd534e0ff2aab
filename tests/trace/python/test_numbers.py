"""Python's own ints and floats, and `math`, on values that depend on the data."""

import cmath
import math
import operator

import numpy as np
import pytest
from oracle import agree

import rlx
from tests.trace.lines import failing
from tests.trace.vectors import agrees, refused


@agrees
def test_large_ints_against_floats(x):
    step = int(x[0])
    near, top, real = 2**53 + step, 2**63 - 3 + step, float(x[0]) * 0 + 2.0**53
    tests = [near > real, real < near, near == 2.0**53, real != 2**53 + 1, real >= 2**53 + 1]
    return tests, top < real * 1024, real * 2048 < 2**64 + 1, top / 2**62


@refused("past 2\\*\\*53")
def test_large_quotient(x):
    return (2**60 + int(x[0])) / 7


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: round(n.item(), -1), [2**60 + 3, 15, 25, -15, -26, 14]),
        (lambda n: round(n.item(), 2), [7, -7]),
        (lambda x: round(x.item(), 10), [1e300, -np.inf, 0.125, 1e7 / 3]),
        (lambda n: (math.lcm(n.item(), -6, 4), math.gcd(n.item(), -6)), [0, 9, -10]),
        (lambda x: math.pow(x.item(), -2), [0.0, 1e-200, 2.0]),
        (lambda x: math.degrees(x.item()), [1e308, 1.0]),
        (lambda x: cmath.log(x.item()), [0.0, -1.0]),
        (lambda x: cmath.exp(x.item()), [1000.0, 1.0]),
    ],
)
def test_python_numbers_at_their_edges(function, values):
    agree(function, *((np.array(x),) for x in values))


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (math.lcm, 2**40 + 1, 2**40),
        (operator.mul, 89547301328687144, 103),
        (operator.floordiv, -(2**63), -1),
    ],
)
def test_python_ints_never_wrap(function, a, b):
    compiled = rlx.jit(lambda x: function(x[0].item(), x[1].item()), device="reference")
    with pytest.raises(rlx.Error, match="64 bits"):
        compiled(np.array([a, b]))


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (pow, [(3, 10**18, 2**62 + 135), (-5, -3, -77), (4, -1, 8), (2, 0, 1), (7, 5, 0)]),
        (math.isqrt, [(2**63 - 1,), (3037000499**2 - 1,), (0,), (-1,)]),
        (math.comb, [(62, 31), (3, 5), (-1, 1)]),
        (math.perm, [(20, 9), (3, 5)]),
        (math.factorial, [(20,), (0,)]),
        (lambda n: (n.bit_length(), n.bit_count()), [(0,), (-77,), (2**62,)]),
        (lambda x: (math.modf(x), math.frexp(x), x.is_integer()), [(-2.5,), (8.0,)]),
        (lambda *p: math.dist(p, (1, 2)), [(4.0, 6.0)]),
        (
            lambda *parts: math.fsum(parts) - 1e16,
            [(1e16, 1, 1e-16), (1e30, 1e16, -1e30), (np.inf, -np.inf, 1), (1e308, 1e308, -1e308)],
        ),
    ],
)
def test_functions_of_python_numbers(function, calls):
    agree(lambda x: function(*x.tolist()), *((np.array(call),) for call in calls))


test_unusual_calls_that_raise = failing("""
round(x[0] > 0)
""")


def test_a_python_complex_takes_a_float64_for_a_float():
    def phases(x, single):
        z = 2j
        z += x[0]
        return z, 1j * x[0] * single, x[0] * 1j * single, 1j / x[1]

    single = np.ones(2, np.complex64)
    agree(phases, (np.array([0.5, 2.0]), single), (np.array([0.5, 0.0]), single))
