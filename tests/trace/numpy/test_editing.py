"""Repeating, rolling, padding, inserting and deleting; triangles and diagonals."""

import numpy as np
import pytest
from oracle import agree, rand
from tables import agree_on_memory, agree_when_ragged, agree_widely, each, refused, sample

import rlx
from tests.trace.lines import failing

EDITS = [
    lambda x: np.tile(x, 2),
    lambda x: np.tile(x, (2, 3, 1)),
    lambda x: np.tile(x, (1, 1)),
    lambda x: np.repeat(x, 2),
    lambda x: x.repeat(3, axis=0),
    lambda x: np.repeat(x, [2, 0, 1], axis=1),
    lambda x: np.roll(x, 2),
    lambda x: np.roll(x, -5, axis=0),
    lambda x: np.roll(x, (1, 2, 2), axis=(0, 1, 1)),
    lambda x: np.roll(x, 0, axis=1),
    lambda x: np.resize(x, (5, 3)),
    lambda x: np.resize(x, 2),
    lambda x: np.delete(x, 1, axis=0),
    lambda x: np.delete(x, -1),
    lambda x: np.delete(x, [0, -1, 0], axis=1),
    lambda x: np.delete(x, slice(None, None, 2), axis=0),
    lambda x: np.delete(x, [], axis=0),
    lambda x: np.delete(x, x[:, 0] != 0, axis=0),
    lambda x: np.insert(x, 1, 9, axis=0),
    lambda x: np.insert(x, -1, x[:, 0], axis=1),
    lambda x: np.insert(x, [1], x[:, :2], axis=1),
    lambda x: np.insert(x, [2, 0, 2], [7, 8, 9]),
    lambda x: np.insert(x, slice(2), 5, axis=1),
    lambda x: np.tril(x),
    lambda x: np.triu(x, -1),
    lambda x: np.tril(x[:, 0], 1),
    lambda x: np.diag(x, 1),
    lambda x: np.diag(x[:, 0]),
    lambda x: np.diag(x[:, 0], -2),
    lambda x: np.diagflat(x, 1),
    lambda x: np.tril_indices_from(x, 1) + np.triu_indices_from(x),
    lambda x: np.diag_indices_from(x),
    lambda x: np.pad(x, 1),
    lambda x: np.pad(x, ((0, 2), (1, 0)), constant_values=((1, 2), (3, 4))),
    lambda x: np.pad(x, (2, 1), mode="edge"),
    lambda x: np.pad(x, [[1], [2]], mode="wrap"),
    lambda x: np.pad(x, 1, mode="reflect"),
    lambda x: np.pad(x, 1, mode="symmetric"),
]


@each(*EDITS)
def test_values(function):
    agree_widely(function, 4, 3)


@each(*EDITS)
def test_memory(function):
    agree_on_memory(function, 4, 3)


@each(*EDITS)
def test_ragged(function):
    agree_when_ragged(function, 4, 3, lengths=(0, 2, 3, 4))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *[(mode, {}) for mode in ("wrap", "reflect", "symmetric", "linear_ramp", "edge")],
        *[(mode, {}) for mode in ("maximum", "minimum", "mean", "median")],
        ("reflect", {"reflect_type": "odd"}),
        ("symmetric", {"reflect_type": "odd"}),
        ("linear_ramp", {"end_values": ((5, -1), (0, 2.5))}),
        ("mean", {"stat_length": (1, 2)}),
        ("maximum", {"stat_length": 9}),
        ("constant", {"constant_values": 2.7}),
    ],
    ids=str,
)
def test_padding_wider_than_the_array(mode, options):
    arrays = rand(3, 4), rand(1, 2, dtype=np.float32), (rand(2, 3) * 9).astype(int), rand(0, 2)
    agree(lambda x: np.pad(x, ((7, 2), (0, 11)), mode, **options), *[(x,) for x in arrays])


@each(
    lambda x, n: np.roll(x, n[0], axis=1),
    lambda x, n: np.roll(x, n, axis=(0, 1)),
    lambda x, n: np.delete(x, n[0], axis=0),
    lambda x, n: np.delete(x, n, axis=1),
    lambda x, n: np.insert(x, n[0], -1, axis=0),
    lambda x, n: np.insert(x[0], n, [8, 9]),
    lambda x, n: np.repeat(x, n[0] % 3, axis=1),
    lambda x, n: np.repeat(x[:2], n % 4 - 1, axis=0),
    lambda x, n: np.tile(x[0], n[0] % 3),
    lambda x, n: np.tril(x, n[0]) - np.triu(x, n[1]),
    lambda x, n: np.pad(x, n % 3, constant_values=n[0]),
    lambda x, n: np.pad(x[0, : n[0]], (0, 3 - len(x[0, : n[0]]))),
)
def test_parameters_that_are_data(function):
    calls = [(rand(4, 3), np.array(n)) for n in ([0, 1], [2, -1], [-3, 2], [4, 3], [-9, 0])]
    assert agree(function, *calls).compilations == 1


@each(
    lambda x: np.trim_zeros(x[1]),
    lambda x: np.trim_zeros(x[1], "f"),
    lambda x: np.trim_zeros(x[1], "b"),
    lambda x: np.trim_zeros(x),
)
def test_trim_zeros(function):
    inner = np.pad([[1, 0, np.nan], [0, 2, 0]], ((1, 0), (2, 1)))
    agree(function, (inner,), (np.zeros((3, 6)),), (np.ones((3, 6)),), (np.ones((2, 0)),))


@each(
    lambda x: np.fill_diagonal(x, 7),
    lambda x: np.fill_diagonal(x.T, [1, 2]),
    lambda x: np.fill_diagonal(x[::-1], x[:, 0] * 2),
    lambda x: np.fill_diagonal(x[:, :2], 5, wrap=True),
    lambda x: np.fill_diagonal(x[:4, :2].reshape(2, 2, 2, copy=True), 1),
)
def test_fill_diagonal(function):
    agree_widely(function, 7, 3)


@each(
    lambda x: np.tile(x, -1),
    lambda x: np.repeat(x, -1),
    lambda x: np.repeat(x, [1, 2], axis=0),
    lambda x: np.roll(x, (1, 2, 3), (0, 1)),
    lambda x: np.roll(x, 1, 2),
    lambda x: np.delete(x, 3, axis=0),
    lambda x: np.delete(x, [0.5, 1]),
    lambda x: np.delete(x, [True], axis=0),
    lambda x: np.insert(x, 4, 0, axis=0),
    lambda x: np.insert(x, [[1]], 0),
    lambda x: np.resize(x, -1),
    lambda x: np.trim_zeros(x, "x"),
    lambda x: np.pad(x, -1),
    lambda x: np.pad(x, 1.5),
    lambda x: np.pad(x, (1, 2, 3)),
    lambda x: np.pad(x, 1, "mirror"),
    lambda x: np.pad(x, 1, "edge", constant_values=1),
    lambda x: np.diag(x[None]),
    lambda x: np.fill_diagonal(x[0], 1),
    lambda x: np.fill_diagonal(x[None], 1),
    lambda x: np.tril_indices_from(x[0]),
)
def test_bad_input(function):
    agree(function, (rand(3, 4),))


@each(
    lambda x: np.pad(x, (5, 2), "reflect", reflect_type="odd"),
    lambda x: np.pad(x, 2, "linear_ramp", end_values=x[0, 0]),
    lambda x: np.insert(np.roll(x, x.argmax()), [1, 1], x[0], axis=0),
    lambda x: np.tile(np.sqrt(x[x > 0]), 2),
    lambda x: np.diag(np.repeat(x[:, 0], [1, 0, 2, 1]), 1),
    lambda x: np.vander(np.append(x[0], 0)),
    lambda x: np.linspace(x[0], x[1], 4),
    lambda x: np.piecewise(x, [x > 0], [np.log, np.negative]),
    lambda x: np.apply_along_axis(lambda row: row * row[0], 0, np.tile(x, 3)),
    lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, 0),
    lambda x: x[:: x.argmin() % 2 + 1],
)
def test_gradients(function):
    def loss(x):
        y = function(x).ravel()
        return np.sin(y + np.arange(len(y))).sum()

    x, direction, step = rand(4, 3), rand(4, 3, seed=1), 1e-6
    slope = (loss(x + step * direction) - loss(x - step * direction)) / (2 * step)
    gradient = rlx.jit(rlx.grad(loss), device="reference")(x)
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-5)


def test_refusals():
    agree(lambda x, n: np.repeat(x, n), (rand(2), np.array([1, 2])), (rand(2), np.array([70, 0])))
    refused(lambda x: np.pad(x[x > 0], 3, "wrap"), np.array([1.0, 2, -1, -1]), match="wider")


def test_on_each_device(device):
    def program(x, n):
        np.fill_diagonal(x, n[0])
        rolled = np.roll(np.pad(x, 2, "reflect"), (n[0], 1), (0, 1))
        return (
            np.triu(rolled),
            np.insert(np.delete(x, n[0], 0), 1, 5, 1),
            np.tile(x.repeat(2, 0), 2),
        )

    agree(program, *[(sample(4, 3), np.array([n])) for n in (0, 3, 4)], device=device)


test_unusual_calls_that_raise = failing("""
np.pad(p, 1, constant_values=nan)
""")
