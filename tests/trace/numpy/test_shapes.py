"""Views of another shape, and joining and splitting."""

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracle import agree, rand
from tables import agree_on_memory, agree_when_ragged, agree_widely, each, refused, sample

from tests.trace.lines import failing, refusing

VIEWS = [
    lambda x: x.T,
    lambda x: x.mT,
    lambda x: x.transpose(1, 2, 0),
    lambda x: x.transpose((2, 0, -2)),
    lambda x: np.transpose(x, [0, 2, 1]),
    lambda x: np.linalg.matrix_transpose(x),
    lambda x: x.swapaxes(0, -1),
    lambda x: np.moveaxis(x, [0, 1], [-1, 0]),
    lambda x: np.rollaxis(x, 2, 1),
    lambda x: x.reshape(-1),
    lambda x: x.reshape(-1, 4),
    lambda x: x.reshape(x.shape[0], -1),
    lambda x: x.reshape(x.shape[0], x.shape[1], 2, 2),
    lambda x: x.reshape((2, -1), order="F"),
    lambda x: np.reshape(x, (-1, 2), order="A"),
    lambda x: np.reshape(x, -1, copy=True),
    lambda x: x.ravel(),
    lambda x: x.ravel("F"),
    lambda x: np.ravel(x.transpose(1, 0, 2), "K"),
    lambda x: x.flatten(),
    lambda x: x.T.flatten("F"),
    lambda x: x[:, :1].squeeze(1),
    lambda x: np.expand_dims(x, (0, -1)),
    lambda x: np.atleast_1d(x[..., 0], x),
    lambda x: np.atleast_2d(x[:, 0, 0]),
    lambda x: np.atleast_3d(x[:, 0], x[:, 0, 0]),
    lambda x: np.broadcast_to(x[:, :1], (2, x.shape[0], 5, x.shape[2])),
    lambda x: np.flip(x),
    lambda x: np.flip(x, (0, -1)),
    lambda x: (np.flipud(x), np.fliplr(x)),
    lambda x: [np.rot90(x, k, (0, 2)) for k in (-1, 0, 1, 2)],
    lambda x: x.diagonal(),
    lambda x: np.diagonal(x, 1, 2, 0),
    lambda x: np.linalg.diagonal(x, offset=-1),
    lambda x: np.diagonal(x, 7),
    lambda x: sliding_window_view(x, 2, axis=0),
    lambda x: sliding_window_view(x, (2, 2, 3), axis=(0, 2, 2)),
    lambda x: sliding_window_view(x[:, 0], (2, 3))[::2],
    lambda x: np.split(x, 2, axis=-1),
    lambda x: np.split(x, [1, 9, -1]),
    lambda x: np.array_split(x, 3),
    lambda x: np.hsplit(x, [1]) + np.vsplit(x, 2) + np.dsplit(x, 4),
    lambda x: np.unstack(x, axis=1),
    lambda x: x.view(),
]
JOINS = [
    lambda x: np.concatenate([x, x[:1], x[::-1]]),
    lambda x: np.concatenate((x, x > 0), axis=-1),
    lambda x: np.concatenate([x, x[..., 0], 2], axis=None),
    lambda x: np.concatenate([x, x], dtype=np.complex128),
    lambda x: np.stack([x, x[::-1]]),
    lambda x: np.stack([x, x, x], axis=-2),
    lambda x: np.vstack([x[:, 0], x[:, 0], [1, 2, 3, 4]]),
    lambda x: np.hstack([x, x]),
    lambda x: np.hstack([1, x[:, 0, 0], 2.5]),
    lambda x: np.dstack([x[:, 0], x[:, 0]]),
    lambda x: np.column_stack([x[:, 0, 0], x[:, 0]]),
    lambda x: np.append(x, [7, 8]),
    lambda x: np.append(x, x, axis=1),
    lambda x: np.block([[x, x], [x[::-1], x]]),
    lambda x: np.block([x[:, 0, 0], 5]),
    lambda x: np.r_[0, x[:, 0, 0], 1:3, [4]],
    lambda x: np.r_[x[:, 0, 0], 1],
    lambda x: np.c_[x[:, 0, 0], x[:, 0]],
]


@each(*VIEWS, *JOINS)
def test_values(function):
    agree_widely(function, 4, 3, 4)


@each(*VIEWS, *JOINS)
def test_memory(function):
    agree_on_memory(function, 4, 3, 4)


@each(*VIEWS, *JOINS)
def test_ragged(function):
    agree_when_ragged(function, 4, 3, 4)


@each(
    lambda x: x.reshape(-1),
    lambda x: x.reshape(2, -1),
    lambda x: x.reshape(-1, x.shape[1]),
    lambda x: x.T.ravel(),
    lambda x: np.concatenate([x, x], axis=1),
    lambda x: np.diagonal(x, -1),
    lambda x: sliding_window_view(x, 2, axis=1).sum(-1),
)
def test_ragged_inner_axis(function):
    agree_when_ragged(function, 3, 4, axis=1)


@each(
    lambda x: x.reshape(()),
    lambda x: np.reshape(x, (1, 1)),
    lambda x: np.transpose(x),
    lambda x: np.squeeze(x),
    lambda x: np.ravel(x),
    lambda x: np.flip(x),
    lambda x: np.expand_dims(x, 0),
    lambda x: np.atleast_3d(x),
    lambda x: np.broadcast_to(x, 3),
    lambda x: np.stack([x, x]),
    lambda x: np.block(x),
    lambda x: np.concatenate([x, x]),
)
def test_scalars_and_arrays_without_axes(function):
    agree(function, (np.array(2.0),), (np.float32(3),))


@each(
    lambda x: x.reshape(5, -1),
    lambda x: x.reshape(-1, -1),
    lambda x: x.reshape(7),
    lambda x: x.reshape(2.0, 6),
    lambda x: x.T.reshape(-1, copy=False),
    lambda x: x.ravel("Z"),
    lambda x: x.transpose(0, 0),
    lambda x: x.swapaxes(0, 2),
    lambda x: x[0].mT,
    lambda x: x.squeeze(0),
    lambda x: np.expand_dims(x, 3),
    lambda x: np.broadcast_to(x, (3, 5)),
    lambda x: np.broadcast_to(x, (2, 3, 4)).fill(0),
    lambda x: np.diagonal(x).fill(0),
    lambda x: np.diagonal(x, 0, 1, 1),
    lambda x: np.fliplr(x[0]),
    lambda x: np.rot90(x, 1, (0, 0)),
    lambda x: sliding_window_view(x, 2),
    lambda x: sliding_window_view(x, (4, 1)),
    lambda x: np.concatenate([x, x.T]),
    lambda x: np.concatenate([x, x[0]]),
    lambda x: np.concatenate([x, x], 2),
    lambda x: np.concatenate([x, x], dtype=int),
    lambda x: np.stack([x, x[1:]]),
    lambda x: np.block([[x], x]),
    lambda x: np.block([(x, x)]),
    lambda x: np.split(x, 2),
    lambda x: np.array_split(x, 0),
    lambda x: np.dsplit(x, 1),
)
def test_bad_input(function):
    agree(function, (rand(3, 4),))


@each(
    lambda x: np.squeeze(x[:1, None]),
    lambda x: np.concatenate(x),
    lambda x: np.stack(x, axis=1),
    lambda x: np.broadcast_arrays(x[:, :1], x[0], 1),
    lambda x: np.concatenate([x[:1], x[1:] * 2], out=x),
    lambda x: np.stack([x[1], x[2], x[0]], out=x),
    lambda x: as_strided(x, (5, 3), (16, 8)) * 1,
    lambda x: as_strided(x[0, ::2], (2, 2), (0, 16)) * 1,
    lambda x: as_strided(x, (3,), (sum(x.strides),)).fill(0),
    lambda x: (x.strides, x.T.strides, x[::-1, ::2].strides),
)
def test_other_forms(function):
    agree(function, (rand(3, 4),))


@each(
    lambda x: x[:, [1, 0]],
    lambda x: x[np.array([[1, 0], [0, 0]]).T, 0],
    lambda x: x[[1, 0], :, [0, 1]],
    lambda x: np.stack([np.broadcast_to(x, (2, *x.shape))] * 2, -1),
    lambda x: np.broadcast_to(x[0, 0], (2, 4)).astype(np.float32, order="A"),
    lambda x: np.tile(x.T, 1),
    lambda x: np.delete(x, [0, 1], -1)[0].reshape(3, 2, 1),
)
def test_memory_order_of_copies(function):
    agree_on_memory(function, 4, 3, 4)


def test_splitting_where_the_data_says():
    def sums(x, cuts):
        return [part.sum() for part in np.split(x, cuts)], np.diagonal(np.outer(x, x), cuts[0]) * 1

    compiled = agree(sums, *[(rand(6), np.array(cuts)) for cuts in ([1, 4], [0, 9], [-2, 3])])
    assert compiled.compilations == 1


def test_refusals():
    refused(lambda x: as_strided(x[:2], (4,)), rand(4), match="outside")
    refused(lambda x: sliding_window_view(x, 2, writeable=True).fill(0), rand(4), match="may not")
    refused(lambda x: x[x > 0].squeeze(), np.array([1.0, -1]), match="squeeze")
    refused(lambda x: np.r_["r", x], rand(4), match="directive")


def test_on_each_device(device):
    def program(x, n):
        tiles = x.reshape(2, 2, 3, 2).swapaxes(1, 2)
        tiles[0, ::-1] += 1
        head = x[: n[0]]
        windows = sliding_window_view(x, (2, 3)).sum((2, 3))
        return np.vstack([head, x[::-1]]), head.ravel() * 2, windows, np.rot90(x).diagonal(1) * 1

    agree(program, *[(sample(4, 6), np.array([n])) for n in (0, 3)], device=device)


test_unusual_calls_that_raise = failing("""
np.vstack([p, p > 0], casting='no')
""")


test_unusual_calls_that_are_refused = refusing("""
np.broadcast_arrays(h, m)[0][0] = 1; h
""")
