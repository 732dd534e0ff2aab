"""Derivatives of NumPy's functions, against central differences."""

import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as la
from oracle import rand

import rlx

STEP = 1e-6
KNOTS = np.array([-1.0, 0.0, 0.5, 1.0])
STARTS = np.array([0, 2, 3])

COMPOSITIONS = {
    "extremes": lambda x: np.fmax(x, 0.1) + np.clip(x, -0.5, 0.5) + np.ptp(x) + np.nanmin(x),
    "remainders": lambda x: x % 0.7 + np.fmod(x, 0.9) + np.modf(x)[0] + np.copysign(x, -1),
    "exponents": lambda x: np.frexp(x)[0] + np.ldexp(x, 3) + np.exp2(x) + np.logaddexp2(x, 1),
    "complex inverses": lambda x: abs(np.arcsin(x + 0.5j) + np.arccosh(x * 1j) + np.arctan(x + 0j)),
    "complex parts": lambda x: np.angle(x + 1j) + np.sign(x + 1j).imag + np.var(x * (1 + 2j)),
    "moments": lambda x: x.std(0, ddof=1) + np.average(x, 0, abs(x)) + x[x > 0].var(),
    "skipping nan": lambda x: np.nanstd(np.where(x > 1, np.nan, x), 1) + np.nansum(np.log(x)),
    "order": lambda x: np.median(x, 1) + np.quantile(x, abs(x[0, 0]) / 9) + np.median(x[x > 0]),
    "correlation": lambda x: np.corrcoef(x)[0, 1:] + np.cov(x, aweights=x[0] ** 2)[0, :2],
    "differences": lambda x: (
        np.gradient(x, np.exp(x[0]).cumsum(), axis=1) + np.trapezoid(x[0], x[1])
    ),
    "folds": lambda x: np.logaddexp.reduce(x) + np.hypot.reduce(x) + np.logaddexp.accumulate(x),
    "segments": lambda x: np.add.reduceat(x, STARTS, 1) + np.subtract.reduceat(x, STARTS, 1),
}

PRODUCTS_AND_SEARCHES = {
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


def check_gradient(function, shape, rtol):
    def loss(a):
        return np.sin(function(a)).sum()

    a, direction = rand(*shape), rand(*shape, seed=1)
    slope = (loss(a + STEP * direction) - loss(a - STEP * direction)) / (2 * STEP)
    gradient = rlx.jit(rlx.grad(loss), device="reference")(a)
    np.testing.assert_allclose(np.vdot(gradient, direction), slope, rtol=rtol)


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_a_composition_has_the_derivative_of_what_it_stands_for(name):
    check_gradient(COMPOSITIONS[name], (3, 4), rtol=1e-6)


@pytest.mark.parametrize("name", PRODUCTS_AND_SEARCHES)
def test_products_factorisations_and_searches(name):
    check_gradient(PRODUCTS_AND_SEARCHES[name], (4, 4), rtol=1e-5)
