"""The functions that are compositions have the derivatives of what they stand for."""

import numpy as np
import pytest
from oracle import rand

import rlx

STARTS = np.array([0, 2, 3])

FUNCTIONS = {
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


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_finite_differences(name):
    def loss(x):
        return np.sin(FUNCTIONS[name](x)).sum()

    x, direction, step = rand(3, 4), rand(3, 4, seed=1), 1e-6
    slope = (loss(x + step * direction) - loss(x - step * direction)) / (2 * step)
    gradient = rlx.jit(rlx.grad(loss), device="reference")(x)
    np.testing.assert_allclose(np.vdot(gradient, direction), slope, rtol=1e-6)
