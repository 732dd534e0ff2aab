"""Functions of matrices whose eigenvalues or singular values are repeated."""

import numpy as np
import pytest
from numpy import linalg as la
from oracle import rand

import rlx

EYE, WEIGHTS, VECTOR = np.eye(3), rand(3, 3), rand(3)
ROTATION = la.qr(rand(3, 3, seed=1))[0]
PAIR = ROTATION @ np.diag([1.0, 1, 2]) @ ROTATION.T


@pytest.fixture(autouse=True)
def default_device(monkeypatch):
    monkeypatch.setenv("RLX_DEVICE", "reference")


def spectral(combine):
    return lambda a: np.sum(WEIGHTS * combine(*la.eigh((a + a.T) / 2)))


def singular(combine):
    def loss(a):
        return np.sum(WEIGHTS[:, : a.shape[1]] * combine(*la.svd(a, full_matrices=False)))

    return loss


def outer_products(w, v):
    total = np.zeros((3, 3))
    for i in range(len(w)):
        total += np.sqrt(w[i]) * np.outer(v[:, i], v[:, i])
    return total


def hermitian_log(a):
    w, v = la.eigh(a + a.T + 1j * (a - a.T))
    return np.sum(WEIGHTS * ((v * np.log(w)) @ v.conj().T).imag)


logarithm = spectral(lambda w, v: (v * np.log(w)) @ v.T)
exponential = spectral(lambda w, v: v @ np.diag(np.exp(w)) @ v.T)
polar = singular(lambda u, s, vh: u @ vh)
rebuilt = singular(lambda u, s, vh: (u * s) @ vh)

CASES = {
    "log": (logarithm, [EYE, ROTATION @ ROTATION.T, PAIR]),
    "exp": (exponential, [0 * EYE, np.outer(VECTOR, VECTOR)]),
    "loop": (spectral(outer_products), [EYE, PAIR]),
    "form": (spectral(lambda w, v: np.sum((VECTOR @ v) ** 2 / w)), [EYE]),
    "projection": (spectral(lambda w, v: (v * np.maximum(w, 0)) @ v.T), [PAIR - 1.5 * EYE]),
    "single vector": (spectral(lambda w, v: v[:, -1] ** 2), [PAIR]),
    "hermitian": (hermitian_log, [EYE]),
    "polar": (polar, [EYE, ROTATION, np.eye(3, 2)]),
    "rebuilt": (rebuilt, [EYE, np.outer(VECTOR, VECTOR), np.zeros((3, 2))]),
}


@pytest.mark.parametrize("name", CASES)
def test_first_derivatives(name):
    f, matrices = CASES[name]
    for a in matrices:
        da = rand(*a.shape, seed=2)
        expected = (f(a + 1e-5 * da) - f(a - 1e-5 * da)) / 2e-5
        value, gradient = rlx.value_and_grad(f)(a)
        found = np.vdot(gradient, da), rlx.jvp(f, (a,), (da,))[1], value
        np.testing.assert_allclose(found, [expected, expected, f(a)], 1e-6, 1e-9)


def test_a_batch_in_which_only_some_values_are_repeated():
    batch = np.float32([EYE, np.diag([1, 2, 3])])
    found = rlx.jit(rlx.vmap(rlx.grad(polar)), device="cpu")(batch)
    sums = batch.sum(1)[:, None] + batch.sum(1)[..., None]
    np.testing.assert_allclose(found, (WEIGHTS - WEIGHTS.T) / sums, atol=1e-5)


@pytest.mark.parametrize("a", [EYE, ROTATION, np.zeros((3, 2))])
def test_second_derivatives_of_the_singular_values(a):
    found = rlx.hessian(lambda a: np.sum(la.svd(a, compute_uv=False) ** 2))(a)
    np.testing.assert_allclose(found.reshape(a.size, -1), 2 * np.eye(a.size), atol=1e-9)


def test_what_is_not_worked_out_is_not_finite():
    def through_eig(a):
        w, v = la.eig(a)
        return np.sum(WEIGHTS * ((v * np.log(w)) @ la.inv(v)).real)

    assert np.isnan(rlx.grad(through_eig)(EYE)).all()
    for f, a in ((logarithm, EYE), (exponential, np.outer(VECTOR, VECTOR))):
        assert np.isnan(rlx.hessian(f)(a)).all()
