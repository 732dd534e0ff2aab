"""Tables of calls, each of which becomes one test against NumPy."""

import copy

import numpy as np
import pytest
from oracle import agree, rand

import rlx

NAN, INF = np.nan, np.inf
DTYPES = "? i1 u1 i4 i8 u8 f2 f4 f8 c8 c16".split()


def data(*shape, dtype="f8", seed=0):
    """Random values of any dtype. The integers are small, so they repeat."""
    x, kind = rand(*shape, seed=seed), np.dtype(dtype).kind
    if kind == "c":
        return (x + 1j * rand(*shape, seed=seed + 100)).astype(dtype)
    return {"b": x > 0, "u": abs(3 * x), "i": 3 * x}.get(kind, x).astype(dtype)


def call(function, *args, **options):
    """One row of a table. The arguments are traced, and the options are constants."""
    return pytest.param(lambda *args: function(*args, **options), args, id=function.__name__)


def matching(*rows):
    """A test that each call gives NumPy's result."""

    @pytest.mark.parametrize(("function", "args"), rows)
    def test(function, args):
        function(*copy.deepcopy(args))  # A mistaken row must not pass by raising both ways.
        agree(function, args)

    return test


def raising(*rows):
    """A test that each call raises NumPy's exception."""

    @pytest.mark.parametrize(("function", "args"), rows)
    def test(function, args):
        with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)):
            function(*copy.deepcopy(args))
        agree(function, args)

    return test


def refused(function, *args, saying):
    with pytest.raises(rlx.Error, match=saying):
        rlx.jit(function, device="reference")(*args)
