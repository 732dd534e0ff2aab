"""Derivatives of the products, factorisations and searches, against central differences."""

import numpy as np
import pytest
from numpy import linalg as la
from oracle import rand

import rlx

sl = pytest.importorskip("scipy.linalg")

STEP = 1e-6
KNOTS = np.array([-1.0, 0.0, 0.5, 1.0])

FUNCTIONS = {
    "einsum": lambda a: np.einsum("ii,ij,kj->k", a, a, a),
    "cross": lambda a: np.cross(a[:, :3], a[0, 1:]),
    "ragged product": lambda a: np.log(a[a > 0]) @ np.sqrt(a[a > 0]),
    "solve": lambda a: la.solve(a, a[0] ** 2),
    "ragged solve": lambda a: la.solve(a[a[0] > 0][:, a[0] > 0], a[1, a[0] > 0]),
    "det": lambda a: la.det(a) + la.slogdet(a).logabsdet,
    "singular det": lambda a: la.det(
        a - a[3] * np.array([0, 0, 0, 1.0])[:, None] + (a - rand(4, 4))
    ),
    "cholesky": lambda a: sl.cho_solve(sl.cho_factor(a @ a.T + np.eye(4)), a),
    "eigvalsh": lambda a: la.eigvalsh(a),
    "spectral radius": lambda a: abs(la.eigvals(a)).max(),
    "lstsq": lambda a: la.lstsq(a[:, :2], a[:, 3])[0] + la.pinv(a)[0, :2],
    "norms": lambda a: la.norm(a) + la.norm(a, 2) + la.norm(a, 3, axis=0) + sl.norm(a[0]),
    "expm": lambda a: sl.expm(4 * (a - a.T)),
    "fft": lambda a: np.fft.irfft2(np.fft.rfft2(a) ** 2) + abs(np.fft.fft(a)),
    "sort": lambda a: np.sort(a, axis=0) * KNOTS + np.unique(a)[3],
    "bincount": lambda a: np.bincount((a[0] > 0) * 2, a[1], minlength=3),
    "histogram": lambda a: np.histogram(a, KNOTS, weights=a**2)[0],
    "interp": lambda a: np.interp(2 * a, KNOTS + a[0] / 20, a[1]),
    "convolve": lambda a: np.convolve(np.tile(a.ravel(), 3), np.tile(a[0], 9), "same") / 9,
    "polyfit": lambda a: np.polyval(np.polyfit(a[0], a[1], 2), a[2]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradient(name):
    function = FUNCTIONS[name]

    def loss(a):
        return np.sin(function(a)).sum()

    a, direction = rand(4, 4), rand(4, 4, seed=1)
    slope = (loss(a + STEP * direction) - loss(a - STEP * direction)) / (2 * STEP)
    gradient = rlx.jit(rlx.grad(loss), device="reference")(a)
    np.testing.assert_allclose(np.vdot(gradient, direction), slope, rtol=1e-5)
