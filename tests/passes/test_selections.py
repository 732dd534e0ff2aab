"""Work on masked selections, with and without moving them together."""

import numpy as np
import pytest
from oracle import agree, rand

import rlx


def updates(a, b):
    m = a > 0
    a[m] *= 2
    b[m] = np.log(a[m]) + b[m] - a[m].mean()
    b[~m] += 1


def reductions(a, b):
    rows = a[:, 0] > 0
    return (
        a[a > 0].sum(),
        np.sqrt(a[a > 0]).var(),
        b[rows].sum(axis=0),
        (a[rows] * b[0]).max(1).sum(),
    )


def columns(a, b):
    keep = a[0] > 0
    b[:, keep] = 3.0
    b[a[:, 0] > 0] = a[0]


def order_matters(a, b):
    m = a > 0
    b[m] = np.cumsum(a[m]) + a[m][::-1] + np.arange(m.sum())
    b.T[m.T] += a[m]
    a[:, a[0] > 0] *= b[:, :1]
    return (a[m] * (np.arange(m.sum()) < 3)).sum(), a[m][1:].sum(), (a[m][:, None] * a[m]).sum()


@pytest.mark.parametrize("function", [updates, reductions, columns, order_matters])
def test_results(function, device):
    calls = [(rand(5, 5) + shift, rand(5, 5, seed=1)) for shift in (0, 9, -9)]
    agree(function, *calls, device=device)


@pytest.mark.parametrize("function", [updates, reductions])
def test_nothing_is_moved(function):
    counts = rlx.jit(function, device="reference").explain(rand(5, 5), rand(5, 5)).graph.op_counts()
    assert not {"scan", "gather", "scatter"} & set(counts)
