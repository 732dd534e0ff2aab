"""The gradient of a half-precision array is rounded once, however many terms it has."""

import ml_dtypes
import numpy as np
import pytest

import rlx

TRIPS = 384  # In bfloat16, a sum of ones stops growing at 256.


def read(x):
    return x.astype(np.float32).sum()


def gathered(table, rows):
    total = np.float32(0)
    for i in rows:
        total += read(table[i[None], 0])
    return total


def in_a_branch(table, rows):
    total = np.float32(0)
    for i in rows:
        if i >= 0:
            for _ in range(i + 1):
                total += read(table.T[0, i])
    return total


def until_done(table, rows):
    total = np.float32(0)
    while total < len(rows):
        total += rlx.checkpoint(lambda: read(table[rows[0], :1]))()
    return total


def carried(table, rows):
    table, total = table.copy(), np.float32(0)
    for i in rows:
        total += read(table[i, 0])
        table[i + 1] = 0
    return total


def unrolled(table, rows):
    terms = map(lambda k: read(table[rows[k], 0]), range(TRIPS))
    return sum(list(terms))


@pytest.mark.parametrize("loss", [gathered, in_a_branch, until_done, carried, unrolled])
def test_every_read_counts(loss):
    table, rows = np.ones((9, 2), ml_dtypes.bfloat16), np.zeros(TRIPS, int)
    found = rlx.jit(rlx.grad(loss), device="reference")(table, rows)
    assert found.dtype == table.dtype and found.ravel().tolist() == [TRIPS] + [0] * 17


def test_layers_that_are_read_once_keep_their_precision():
    def loss(layers, x):
        for w in layers:
            x = np.tanh(x @ w)
        return x.sum()

    layers, x = np.ones((40, 8, 8), np.float16), np.ones((2, 8), np.float16)
    graph = rlx.jit(rlx.grad(loss), device="reference").explain(layers, x).graph
    stacks = [x for node in graph.walk() for x in node.outputs if x.shape == layers.shape]
    assert {x.dtype for x in stacks} == {layers.dtype}
