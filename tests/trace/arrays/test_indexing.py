"""Random keys, read and written, against NumPy."""

import random

import numpy as np
import pytest
from oracle import agree, rand

SHAPES = [(5,), (4, 3), (3, 4, 2), (2, 1, 3, 2), (3, 0, 2)]
#: How many integers of each kind a call supplies as data.
SUPPLY = 8


class Keys:
    """Draws programs as functions of the data, so that one program can meet many calls."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def number(self, low, high, data):
        if self.random.random() < 0.5:
            constant = self.random.randint(low, high)
            return lambda numbers: constant
        place = self.random.randrange(SUPPLY)
        return lambda numbers: data(numbers, place)

    def end(self):
        if self.random.random() < 0.3:
            return lambda numbers: None
        return self.number(-6, 6, lambda numbers, place: numbers[0, place])

    def slice(self):
        start, stop = self.end(), self.end()
        step = self.random.choice([None, None, 1, 2, -1, -1, -2, 3, "data"])
        if step == "data":
            return lambda numbers: slice(start(numbers), stop(numbers), numbers[0, 0] % 4 * 2 - 3)
        return lambda numbers: slice(start(numbers), stop(numbers), step)

    def integer(self):
        return self.number(-1, 1, lambda numbers, place: numbers[1, place])

    def array(self):
        shape = self.random.choice([(2,), (2,), (1,), (2, 1), (3, 2)])
        first = self.random.randrange(3)
        return lambda numbers: numbers[1, first : first + np.prod(shape)].reshape(shape)

    def key(self, rank, advanced):
        makers = [self.slice] * 3 + [self.integer] + [self.array] * 2 * advanced
        parts = [self.random.choice(makers)() for _ in range(self.random.randint(1, rank))]
        for extra in (None, None, Ellipsis):
            if self.random.random() < 0.25:
                parts.insert(self.random.randint(0, len(parts)), lambda numbers, x=extra: x)
        return lambda numbers: tuple(part(numbers) for part in parts)

    def view(self, rank):
        key = self.key(rank, advanced=False)
        return self.random.choice(
            [
                lambda x, numbers: x,
                lambda x, numbers: x.T,
                lambda x, numbers: x[..., None][(*key(numbers), None)],
                lambda x, numbers: np.flip(x).swapaxes(0, -1),
                lambda x, numbers: x.reshape(x.shape[::-1])[::-1],
            ]
        )


def calls(shape, seed):
    """Slice ends in the first row, and in the second indices that are mostly in range."""
    generator = np.random.default_rng(seed)
    rows = [
        (generator.integers(-6, 7, SUPPLY), generator.integers(-n, 1, SUPPLY)) for n in (1, 1, 2, 3)
    ]
    return [(rand(*shape), np.array(numbers)) for numbers in rows]


@pytest.mark.parametrize("seed", range(150))
def test_random_reads_and_writes(seed):
    keys, shape = Keys(seed), SHAPES[seed % len(SHAPES)]
    view, key = keys.view(len(shape)), keys.key(len(shape), advanced=seed % 3 > 0)

    def read(x, numbers):
        picked = view(x, numbers)[key(numbers)]
        x *= 2
        return picked + 0

    def write(x, numbers):
        target = view(x, numbers)
        target[key(numbers)] = view(x[::-1] * 3, numbers)[key(numbers)] + 1
        target[key(numbers)] += 10

    agree(read, *calls(shape, seed))
    agree(write, *calls(shape, seed))


MASKS = [
    lambda x: x > 0,
    lambda x: x[..., 0] > 0,
    lambda x: x[:, 0, 0] > 0,
    lambda x: (slice(None), x[0] > 0),
    lambda x: (..., x[0, 0] > 0),
    lambda x: (x[:, 0, 0] > 0, 1),
    lambda x: (x[:, 0, 0] > 0, slice(None, None, -1), -1),
    lambda x: (None, x[:, 0, 0] > 0, None, slice(1, None)),
    lambda x: (1, slice(None), x[0, 0] > 0),
    lambda x: (x[:, 0, 0] > 0, np.array([[0], [2]])),
    lambda x: x[0, 0, 0] > 0,
    lambda x: (0, True, ...),
    lambda x: np.nonzero(x > 0),
    lambda x: [True, False, True],
    lambda x: x[0] > 0,
]


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask):
    def read(x):
        return x[mask(x)]

    def write(x):
        key, y = mask(x), x.copy()
        x[key] = y[key] * 2 + 1
        y[key] = 7
        return y

    for function in (read, write):
        agree(function, (rand(3, 4, 2),), (np.ones((3, 4, 2)),), (-np.ones((3, 4, 2)),))


@pytest.mark.parametrize(
    "key",
    [(), ..., None, [], [[]], [0, -1], ([0], [[1], [2]]), range(2), np.uint8(1), np.array(1)]
    + [1.0, "a", [0.5], (..., ...), (0, 0, 0), 3, [0, 3], ([0, 1], [0, 1, 2]), slice(0, 1, 0)]
    + [slice(0.5), (np.array(1), slice(None)), True, (False, 1), np.array([], int)],
    ids=str,
)
def test_unusual_and_bad_keys(key):
    def read(x):
        picked = x[key]
        x += 1
        return picked * 1

    def write(x):
        x[key] = 5

    agree(read, (rand(3, 4),))
    agree(write, (rand(3, 4),))


def test_a_step_that_is_data():
    def strided(x, numbers):
        start, stop, step = numbers
        y = x.copy()
        y[start:stop:step] += 10
        y[::step] = 1 - y[::step]
        return y, x[start::step] * 1, x[:, :stop:step].sum()

    ends = [(0, 9, 1), (1, -1, 2), (-1, 0, -2), (9, -9, -3), (2, 2, 1), (0, 5, 7), (0, 1, 0)]
    assert agree(strided, *[(rand(6, 3), np.array(n)) for n in ends]).compilations == 1


def test_a_loop_over_steps_stays_a_loop():
    def sieve(is_prime):
        for i in range(2, 12):
            if is_prime[i]:
                is_prime[i * i :: i] = False
        return np.flatnonzero(is_prime)

    flags = np.ones(130, bool)
    assert agree(sieve, (flags,)).trace(flags).op_counts()["while"] == 1


def test_on_each_device(device):
    def program(x, numbers):
        i, j, k = numbers
        x.T[::-1, i:j] += 1
        x.reshape(-1)[k::3][::-1][:2] = 0
        x[numbers % 4, 1:] = x[:3, :-1] * 2
        x[1, :: k + 3] -= 1
        x[x < 0] *= x[x < 0]
        return x[j:i:-1, None, numbers % 3], x[i, ..., k:] * 1

    ends = [(0, 3, 1), (-3, 9, -2), (2, 1, 0), (4, 0, 0)]
    agree(program, *[(rand(4, 5), np.array(n)) for n in ends], device=device)
