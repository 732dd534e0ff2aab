"""Decorators that make a test of a program whose argument is a vector of seven floats."""

import numpy as np
import pytest
from oracle import agree

import rlx

#: Their signs and sizes differ, so that they take different paths.
CALLS = [
    (np.array(x, float),)
    for x in (
        [1, -2, 3, 0.5, -1, 2, 4],
        [-1, 2, -3, 1.5, 1, -2, 0],
        [2, 2, 1, 0.5, 3, 2, 1],
        [-2, -2, -1, -5, -3, -2, -1],
    )
]


def agrees(program):
    """The program does the same compiled as plain, on each of the `CALLS`."""

    def test():
        agree(program, *CALLS)

    return test


def refused(words):
    """The program is refused with these words."""

    def decorate(program):
        def test():
            with pytest.raises(rlx.Error, match=words):
                rlx.jit(program, device="reference")(*CALLS[0])

        return test

    return decorate
