"""`0.0` and `-0.0` are equal, so which one a loop ends with depends on the order of its trips."""

import numpy as np
import pytest

import rlx


def first_and_last_of_equals(x):
    first, greatest, where, last, unbeaten = x[1], x.dtype.type(-2), -1, x[0], x.dtype.type(0)
    for i in range(len(x)):
        first = min(first, x[i])
        if -x[i] > greatest:
            greatest, where = -x[i], i
        if x[i] <= last:
            last = x[i]
        if i < 30 and -x[i] >= unbeaten:
            unbeaten = -x[i]
    return first, greatest, where, last, unbeaten


def totals_that_get_nothing(x):
    total, zeros, table = -0.0, -0.0, -np.zeros(7)
    for i in range(len(x)):
        zeros -= abs(x[i]) * 0
        if x[i] > 0.5:
            table[1 + i % 3] += np.exp(np.sin(x[i]))
        if x[i] > 5:
            total += x[i]
    return total, zeros, table


def whole_arrays(x):
    table = -np.zeros(7)
    np.add.at(table, np.arange(len(x)) % 3, np.where(np.arange(len(x)) == 4, 0, -abs(x) * 0))
    columns, ragged = np.sort(x.reshape(-1, 2), axis=0, stable=True), np.sort(x[x < 1], stable=True)
    return table, np.cumsum(-abs(x[:8]) * 0), columns, ragged


def short_sums(x):
    zeros = -abs(x) * 0
    return zeros[:1].sum(), zeros.reshape(-1, 2).sum(1), np.arctan2(zeros[:3] @ abs(x[:3]), -1)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (first_and_last_of_equals, np.float64),
        (first_and_last_of_equals, np.float32),
        (totals_that_get_nothing, np.float64),
        (whole_arrays, np.float64),
        (short_sums, np.float64),
    ],
)
@pytest.mark.native
def test_zeros_keep_their_signs(function, dtype, threaded):
    compiled, rng = rlx.jit(function, device=threaded), np.random.default_rng(0)
    for _ in range(6):
        x = rng.choice([0.0, -0.0, 1.0], 300, p=[0.05, 0.05, 0.9]).astype(dtype)
        got, want = (
            np.hstack([*map(np.ravel, compiled(x))]),
            np.hstack([*map(np.ravel, function(x))]),
        )
        np.testing.assert_allclose(got, want)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(want))
    if function is first_and_last_of_equals:
        assert "parallel" in {x.what for x in compiled.explain(x).decisions}


def sums_that_do_not_start_from_zero(x):
    with_start = sum(x, -0.0), x.sum(initial=x[0]), x[x < 1].sum(initial=-0.0), sum(x, 0.0)
    from_first = np.add.reduce(x, initial=None), *np.add.reduceat(x, [0, 3])
    return np.array([*with_start, *from_first, *np.cumsum(x)[[0, -1]], x.sum()])


def test_a_sum_of_minus_zeros_that_does_not_start_from_zero(device):
    function, x = sums_that_do_not_start_from_zero, -np.zeros(5000)
    compiled = rlx.jit(function, device=device)
    for x[-2] in -0.0, 0.0:
        np.testing.assert_array_equal(np.signbit(compiled(x)), np.signbit(function(x)))
