"""Loops that pass arrays from one variable to another."""

import numpy as np
from oracle import assert_same

import rlx
from tests.trace.vectors import agrees


@agrees
def test_buffers_swapped_on_some_trips(x):
    a, b = x, x * 2
    for i in range(7):
        if b[i] > 0:
            a, b = b, a
        a[i] -= 1
    return a, b


@agrees
def test_swap_in_a_loop_that_must_fail(x):
    a, b = x * 1, x * 2
    for _ in range(int(x[0])):
        a, b = b, a
        a += np.ones(3)
    return a


def test_gradient_of_swapped_arguments():
    def swap(a, b):
        for _ in range(7):
            a[0] = 0
            a, b = b, a
        return a.sum()

    gradient = rlx.jit(rlx.grad(swap, (0, 1)), device="reference")
    assert_same(gradient(np.ones(3), np.ones(3)), (np.zeros(3), np.array([0.0, 1, 1])))
