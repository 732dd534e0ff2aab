"""Lanes skip the arithmetic of an `if` that none of them takes, and its derivative's too."""

import math

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx


def energies(where, cutoff):
    out, pairs = np.zeros(len(where)), np.zeros(len(where), int)
    for i in range(len(where)):
        for j in range(len(where)):
            square = ((where[i] - where[j]) ** 2).sum()
            if j != i and square < cutoff:
                out[i] += np.exp(-square) / math.sqrt(square)
                pairs[j] += 1
    return out, pairs


def energies_at_once(where, cutoff):
    squares = ((where[:, None] - where) ** 2).sum(2) + 1e9 * np.eye(len(where))
    return np.where(squares < cutoff, np.exp(-squares) / np.sqrt(squares), 0).sum(1), None


@pytest.mark.parametrize("cutoff", [0.0, 0.05, 100.0], ids=["none", "few", "all"])
def test_a_cut_off_and_its_gradient(threaded, cutoff):
    where, cutoff = rand(40, 2), np.float64(cutoff)
    agree(energies, (where, cutoff), device=threaded)

    def gradient(function, device):
        return rlx.jit(rlx.grad(lambda *x: (function(*x)[0] ** 2).sum()), device=device)

    wanted = gradient(energies_at_once, "reference")(where, cutoff)
    assert_same(gradient(energies, threaded)(where, cutoff), wanted)


def test_an_error_under_the_test_is_raised(threaded):
    where = rand(40, 2)
    where[31] = where[7]
    with pytest.raises(ZeroDivisionError):
        rlx.jit(_inverse_distances, device=threaded)(where)


def _inverse_distances(where):
    out = np.zeros(len(where))
    for i in range(len(where)):
        for j in range(i):
            square = float(((where[i] - where[j]) ** 2).sum())
            if square < 0.01:
                out[i] += 1 / math.sqrt(square)
    return out


def test_a_users_sum_of_zeros_keeps_its_sign(threaded):
    def sums(x, out):
        for i in range(len(x)):
            for j in range(len(x)):
                out[i] += np.where(x[i] > 50 + x[j], np.exp(x[j]) / np.sin(x[i]), 0.0)
        return np.signbit(out)

    assert not rlx.jit(sums, device=threaded)(rand(40), np.full(40, -0.0)).any()
