import numpy as np
import pytest
from oracle import agree

import rlx
from rlx import random

stats = pytest.importorskip("scipy.stats")

KEY = random.key(2024)
DRAWS = 100_000
#: The keys are fixed, so a test of a right distribution passes or fails for good.
SIGNIFICANCE = 1e-3


def test_bits_are_those_of_threefry():
    # The generator's published answer for a key and a counter of zero.
    assert random.bits(random.key(0), (), np.uint64) == 0x6B200159_99BA4EFE


def test_keys_and_bits_match_jax():
    jax = pytest.importorskip("jax")
    theirs = jax.random.PRNGKey(2024)
    np.testing.assert_array_equal(random.split(KEY, 3), jax.random.split(theirs, 3))
    np.testing.assert_array_equal(random.fold_in(KEY, 7), jax.random.fold_in(theirs, 7))
    np.testing.assert_array_equal(random.bits(KEY, (2, 5)), jax.random.bits(theirs, (2, 5)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_distributions(dtype):
    uniform, normal = random.uniform(KEY, DRAWS, dtype, -1, 3), random.normal(KEY, DRAWS, dtype)
    assert uniform.dtype == normal.dtype == dtype
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > SIGNIFICANCE
    assert stats.kstest(normal, stats.norm.cdf).pvalue > SIGNIFICANCE
    assert stats.pearsonr(normal[1:], normal[:-1]).pvalue > SIGNIFICANCE


def test_half_precision_stays_below_one():
    assert random.uniform(KEY, DRAWS, np.float16).max() < 1


def fits(draws, probabilities):
    counts = np.bincount(draws, minlength=len(probabilities))
    return stats.chisquare(counts, np.multiply(probabilities, len(draws))).pvalue > SIGNIFICANCE


def test_discrete_distributions():
    assert fits(random.integers(KEY, DRAWS, -3, 4) + 3, [1 / 7] * 7)
    assert fits(random.bernoulli(KEY, 0.2, DRAWS), [0.8, 0.2])
    assert fits(random.categorical(KEY, np.log([1, 6, 3]), shape=DRAWS), [0.1, 0.6, 0.3])
    assert set(random.categorical(KEY, [[-np.inf], [0]], axis=0, shape=DRAWS)) == {1}


def test_every_permutation_is_as_likely():
    orders = [random.permutation(key, 3) for key in random.split(KEY, 600)]
    assert fits(np.unique(orders, axis=0, return_inverse=True)[1].ravel(), [1 / 6] * 6)


def test_split_keys_are_independent():
    first, second = (random.uniform(key, DRAWS) for key in random.split(KEY))
    assert stats.pearsonr(first, second).pvalue > SIGNIFICANCE


def test_every_device_draws_the_same(device):
    def program(seed):
        first, second = random.split(random.key(seed))
        return random.uniform(first, (2, 3), np.float32), random.integers(second, 5, -2, 9)

    for got, want in zip(rlx.jit(program, device=device)(np.int64(-5)), program(np.int64(-5))):
        np.testing.assert_array_equal(got, want, strict=True)


def test_every_function_compiles():
    def program(key, x):
        choices = (
            random.categorical(key, x),
            random.permutation(key, x, 1),
            random.permutation(key, 5),
        )
        return choices, random.normal(key), random.bernoulli(key, x), random.bits(key, 3, np.uint8)

    agree(program, (KEY, random.uniform(KEY, (3, 4))))


def test_a_loop_draws_afresh_on_each_trip():
    def walk(key):
        position, steps = 0.0, 0
        while abs(position) < 2:
            position, steps = position + random.normal(random.fold_in(key, steps)), steps + 1
        return position, steps

    agree(walk, (KEY,), (random.key(1),))


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        (lambda key: random.uniform(key[:1]), TypeError),
        (lambda key: random.fold_in(key, 1.5), TypeError),
        (lambda key: random.normal(key, 3, np.int32), TypeError),
        (lambda key: random.bits(key, -1), ValueError),
        (lambda key: random.integers(key, 3, 5, 5), ValueError),
        (lambda key: random.integers(key, 3, 0, 300, np.uint8), ValueError),
        (lambda key: random.bernoulli(key, np.full(4, 0.5), ()), ValueError),
    ],
)
def test_bad_input(draw, error):
    for function in (draw, rlx.jit(draw, device="reference")):
        with pytest.raises(error):
            function(KEY)
