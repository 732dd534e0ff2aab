"""Picking and placing elements by index or by condition."""

import numpy as np
import pytest
from oracle import agree, rand
from tables import agree_on_memory, agree_when_ragged, agree_widely, each, sample

import rlx
from tests.trace.lines import agreeing, failing

READS = [
    lambda x: np.take(x, [[0, -1], [2, 2]]),
    lambda x: np.take(x, 1, axis=1),
    lambda x: x.take(2),
    lambda x: x.take([-7, 1, 9], axis=0, mode="wrap"),
    lambda x: x.take([-7, 1, 9], axis=-1, mode="clip"),
    lambda x: np.take_along_axis(x, (x[:, :2] != 0) * 2, axis=1),
    lambda x: np.take_along_axis(x, np.array([[0, -1, 1]]), axis=0),
    lambda x: np.take_along_axis(x, np.array([4, 0]), axis=None),
    lambda x: np.compress(x[:, 0] != 0, x, axis=0),
    lambda x: x.compress([True, False, True]),
    lambda x: np.compress([0, 1, 0, 0, 0], x, axis=1),
    lambda x: np.extract(x, x * 2),
    lambda x: np.choose(x != 0, [1, x]),
    lambda x: np.choose([0, 5, -1], [x, x * 2], mode="wrap"),
    lambda x: np.array([0, 5, -1]).choose(x, x * 2, mode="clip"),
    lambda x: np.choose([0, 1, 0], np.stack([x, x * 2])),
    lambda x: np.select([x == 0, x[:, :1] == x], [True, x * 2]),
    lambda x: np.select([x != 0], [x], default=0.5),
    lambda x: np.piecewise(x, [x == 0, x != x], [1, lambda v: v * 2, lambda v: v * v]),
    lambda x: np.piecewise(x, [x != 0], [lambda v, k: v[::-1] * k + v[0]], True),
    lambda x: x.nonzero(),
    lambda x: np.flatnonzero(x),
    lambda x: np.argwhere(x),
    lambda x: x[np.ix_(x[:, 0] != 0, [2, 0])],
    lambda x: np.unravel_index(np.flatnonzero(x), x.shape),
    lambda x: np.unravel_index(np.flatnonzero(x), (2, 3, 2), order="F"),
    lambda x: np.ravel_multi_index(x.nonzero(), (2, 2), mode=("wrap", "clip"), order="F"),
    lambda x: np.apply_along_axis(lambda row: row[::-1] * row[0], 1, x),
    lambda x: np.apply_along_axis(lambda row, k: (row != 0).sum() * k, -1, x, k=2),
    lambda x: np.apply_along_axis(lambda row: np.stack([row, row]), 1, x[..., None]),
    lambda x: np.apply_over_axes(np.any, x, [0, -1]),
    lambda x: np.packbits(x != 0),
    lambda x: np.packbits(x != 0, axis=0, bitorder="little"),
    lambda x: np.unpackbits((x != 0) * np.uint8(77), axis=0),
    lambda x: np.unpackbits((x != 0) * np.uint8(201), axis=1, count=-3, bitorder="little"),
    lambda x: np.unpackbits(np.uint8([[201, x[0, 0] != 0]]), axis=1, count=30),
    lambda x: x.flat[1],
    lambda x: x.T.flat[::2],
    lambda x: x.flat[[[1, -1]]],
    lambda x: np.array(x[::-1].flat),
]


def assign_flat(x, key, values):
    x.flat[key] = values


def add_to_diagonal(x):
    x.flat[:: x.shape[1] + 1] += x.dtype.type(1)


def set_flat(x):
    x.flat = [1, 0]


WRITES = [
    lambda x: x.fill(3),
    lambda x: x.T[::2].fill(x[0, 0]),
    lambda x: np.put(x, [0, -1, 0], [7, 8]),
    lambda x: x[:, ::-1].put([[1, 20]], 5, mode="clip"),
    lambda x: x.put([-20, 3], x[0], mode="wrap"),
    lambda x: np.put(x, [1], []),
    lambda x: np.put_along_axis(x, (x[:, :2] != 0) * 2, 9, axis=1),
    lambda x: np.put_along_axis(x, np.array([3, 1]), [8, 9], axis=None),
    lambda x: np.putmask(x, x != 0, [7, 8, 9, 10, 11]),
    lambda x: np.putmask(x.T, x.T, x[::-1].T.copy()),
    lambda x: np.place(x, x != 0, [7, 8]),
    lambda x: np.place(x, x != x, []),
    lambda x: np.copyto(x, x[::-1]),
    lambda x: np.copyto(x, 1, where=x[:, :1] != 0),
    lambda x: np.copyto(x, 2.5),
    lambda x: np.take(x, [2, 0, 1], axis=1, out=x[:, 2::-1]) if x.shape[1] == 3 else x,
    lambda x: assign_flat(x[::-1], slice(1, None, 2), [5, 6]),
    lambda x: assign_flat(x[:, ::2], [0, -1], 4),
    lambda x: assign_flat(x, 2, 4),
    lambda x: add_to_diagonal(x),
    lambda x: set_flat(x),
]


@each(*READS, *WRITES)
def test_values(function):
    agree_widely(function, 4, 3)


@each(*READS)
def test_memory(function):
    agree_on_memory(function, 4, 3)


@each(*READS, *WRITES)
def test_ragged(function):
    agree_when_ragged(function, 4, 3)


@each(
    lambda x: np.take(x, 0),
    lambda x: np.choose(1, [x, x * 2]),
    lambda x: np.select([x > 0], [x]),
    lambda x: np.piecewise(x, [x < 0, x > 0], [-1, lambda v: v * 2]),
    lambda x: np.argwhere(x),
    lambda x: np.nonzero(x),
    lambda x: np.unravel_index(np.int64(x), (2, 3)),
    lambda x: np.ravel_multi_index((1, np.int64(x)), (2, 3)),
)
def test_scalars(function):
    agree(function, (np.array(2.0),), (np.float32(0),), (np.float32(7),))


@each(
    lambda x: np.take(x, [12]),
    lambda x: np.take(x, x),
    lambda x: np.take(x, [0], mode="fold"),
    lambda x: np.take_along_axis(x, x, 0),
    lambda x: np.take_along_axis(x, np.array([0]), 0),
    lambda x: np.compress([0, 0, 0, 1], x, axis=0),
    lambda x: np.compress(x > 0, x),
    lambda x: np.choose((x > 0) * 2, [x, x]),
    lambda x: np.choose(x, [x, x]),
    lambda x: np.select([x], [x]),
    lambda x: np.select([x > 0], [x, x]),
    lambda x: np.piecewise(x, [x > 0], [1, 2, 3]),
    lambda x: np.ix_(x),
    lambda x: np.unravel_index(x, (3, 4)),
    lambda x: np.ravel_multi_index(x.nonzero(), (3,)),
    lambda x: np.packbits(x),
    lambda x: np.unpackbits(x),
    lambda x: np.put(x, [12], 0),
    lambda x: np.putmask(x, x[0] > 0, 0),
    lambda x: np.place(x, x > 0, []),
    lambda x: np.copyto(x.astype(int), x),
    lambda x: np.copyto(x, x.T),
    lambda x: x.fill([1, 2]),
    lambda x: x.flat[12],
    lambda x: np.piecewise(x, [], []),
)
def test_bad_input(function):
    agree(function, (rand(3, 4),))


@each(
    lambda x: x.T.put([1, 5], [7, 8]),
    lambda x: assign_flat(x.T, slice(1, None, 2), [5, 6]),
    lambda x: np.piecewise(x[0], x[0] > 0, [np.sqrt, np.negative]),
)
def test_other_forms(function):
    agree(function, (rand(3, 4),))


def test_iterating_over_flat():
    def weighted(x):
        total = 0.0
        for position, value in enumerate(x.T.flat):
            total += position * value
        for (row, column), value in np.ndenumerate(x):
            total += row * value - column
        return total, len(x.flat)

    agree(weighted, (rand(2, 3),), (rand(20, 30),))


def test_apply_along_axis_is_one_loop():
    def clipped(row):
        if row.sum() > 0:
            return row / row.max()
        return row * 0

    def program(x):
        return np.apply_along_axis(clipped, 1, x)

    agree(program, (rand(20, 3, 4),))
    small, large = (rlx.jit(program).trace(rand(n, 3)).op_counts() for n in (100, 1000))
    assert small == large


def test_on_each_device(device):
    def program(x, index):
        np.put(x, index, [5, 6])
        np.place(x, x < 0, [1, 2, 3])
        picked = np.take_along_axis(x, index[None] % 3, 1), x.take(index, 0, mode="clip")
        return picked, np.argwhere(x > 2), np.packbits(x > 0), np.select([x > 3], [-x], x)

    agree(
        program, *[(sample(4, 3), np.array(i)) for i in ([0, 7], [-1, -1], [3, 12])], device=device
    )


@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
@pytest.mark.parametrize("shape", [(0, 0, 2), (0, 3, 2), (1, 0, 2)])
def test_take_checks_no_index_after_an_empty_axis(shape, mode):
    agree(lambda x, places: x.take(places, 1, mode=mode), (np.zeros(shape), np.array([5, 0])))


test_unusual_calls = agreeing("""
np.ravel_multi_index((0, p[:0]), (0, 0)), np.asfortranarray(m[:, :1].copy()[:k]).flags.c_contiguous
""")


test_unusual_calls_that_raise = failing("""
np.take(x, p[:3], out=m)
np.choose(p[:3] % 2, [h, h], out=m)
""")
