"""Checking derivatives against finite differences of SciPy's own values."""

import numpy as np
from oracle import rand

import rlx


def check_slopes(function, *args, step=1e-3, tolerance=1e-5, device="reference"):
    """The gradient of a weighted sum of the result, and its derivative along one direction."""
    args = tuple(np.asarray(x, float) for x in args)
    weights = rand(*np.shape(function(*args)), seed=1)
    direction = tuple(rand(*x.shape, seed=2 + i) for i, x in enumerate(args))

    def total(args):
        return (function(*args) * weights).sum()

    def slopes(args, direction):
        return rlx.jvp(rlx.grad(total), (args,), (direction,))

    def along(vectors):
        return sum(np.vdot(a, b) for a, b in zip(vectors, direction))

    first, second = map(along, rlx.jit(slopes, device=device)(args, direction))
    moves = step * np.arange(-2, 3)
    values = np.array([total([x + h * d for x, d in zip(args, direction)]) for h in moves])
    wanted = values @ [1, -8, 0, 8, -1] / (12 * step), values @ [-1, 16, -30, 16, -1] / 12 / step**2
    np.testing.assert_allclose(first, wanted[0], tolerance / 100, tolerance / 100)
    np.testing.assert_allclose(second, wanted[1], tolerance, tolerance)
