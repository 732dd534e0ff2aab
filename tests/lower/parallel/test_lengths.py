"""Loops over run-time lengths are parallel where those over fixed ones are, and only there."""

import itertools

import numpy as np
import pytest
from oracle import agree, latest_form, rand
from runtime.schedules import GPUS

from rlx.ir import ops

pytestmark = pytest.mark.native
on_each_device = pytest.mark.parametrize("device", ["cpu", *GPUS])


def appended(a):
    found, place = [a[0, 0]], 7
    for row in a:
        found.append(row[0] + place)
        place -= 2
    return np.array(found), place


def backwards(a):
    out = np.empty(len(a))
    for i in range(len(a)):
        out[len(a) - 1 - i] = a[i, 1]
    return out


def halves(a):
    half, out = len(a) // 2, np.zeros(len(a))
    for i in range(half):
        out[i], out[half + i] = a[2 * i, 0], a[2 * i + 1, 0]
    return out


def flat(a):
    (n, m), out = a.shape, np.zeros(a.size)
    for i in range(n):
        for j in range(m):
            out[i * m + j] = a[i, j]
    return out


def every_place(a):
    out = np.zeros_like(a)
    for i, j in np.ndindex(a.shape):
        out[i, j] = a[i, j] + i - 2 * j
    return out


def halves_that_meet(a):
    half, out = len(a) // 2, np.zeros(len(a))
    for i in range(half):
        out[i], out[half + i - 1] = a[2 * i, 0], a[2 * i + 1, 0]
    return out


def rows_that_meet(a):
    (n, m), out = a.shape, np.zeros(a.size + 1)
    for i in range(n):
        for j in range(m + 1):
            out[i * m + j] = a[i, 0]
    return out


def verdicts(function, device):
    f = agree(function, *[(rand(*x),) for x in [(9, 3), (12, 5), (17, 2)]], device=device)
    return [x.is_parallel for x in latest_form(f).executable.report().loops]


@on_each_device
@pytest.mark.parametrize("function", [appended, backwards, halves, flat, every_place])
def test_trips_that_keep_apart(function, device):
    assert {*verdicts(function, device)} == {True}


@on_each_device
@pytest.mark.parametrize("function", [halves_that_meet, rows_that_meet])
def test_trips_that_meet(function, device):
    assert False in verdicts(function, device)


def cube(a):
    out = np.zeros((*a.shape, 7))
    for i, j, k in np.ndindex(a.shape[0] - 1, a.shape[1] - 1, 6):
        out[i + 1, j + 1, k] = a[i, j + 1] * k
    return out


def pixels(a):
    out = np.zeros((*a.shape, 4))
    for k in range(3 * a.size):
        y, x = divmod(k // 3, a.shape[1])
        out[y, x, k % 3] = a[y, x] + k
    return out


@on_each_device
@pytest.mark.parametrize("function", [cube, pixels])
def test_the_places_of_a_grid_keep_apart_at_fixed_sizes_too(function, device):
    assert {*verdicts(function, device)} == {True}
    f = agree(function, (rand(9, 6),), device=device)
    assert {x.is_parallel for x in latest_form(f).executable.report().loops} == {True}


def test_halves_of_a_quotient_need_no_check():
    def butterfly(x):
        half = len(x) // 2
        out = np.zeros(2 * half)
        for i in range(half):
            out[i], out[half + i] = x[2 * i] + x[2 * i + 1], x[2 * i] - x[2 * i + 1]
        return out

    f = agree(butterfly, *[(rand(n),) for n in (9, 12, 17, 3)])
    (loop,) = (x for x in latest_form(f).graph.walk() if x.op is ops.while_)
    assert len(loop.outputs) == 1  # It carries no error's code.


def test_a_nest_over_given_lengths_gets_threads_and_lanes_along_its_rows():
    def table(x):
        out = np.zeros((len(x), len(x)))
        for i in range(len(x)):
            for j in range(len(x)):
                out[i, j] = np.exp(x[i] - x[j])
        return out

    f = agree(table, (rand(301),), (rand(300),), device="cpu")
    source = latest_form(f).executable.report().kernels[-1].source
    assert "@rlx_share" in source
    assert "masked.scatter" not in source


def test_a_product_of_many_short_ranges_is_not_unrolled_whole():
    def ground_state(couplings):
        spins = itertools.product((-1.0, 1.0), repeat=len(couplings))
        return min(np.array(s) @ couplings @ np.array(s) for s in spins)

    small, large = (latest_form(agree(ground_state, (rand(n, n),))).graph for n in (6, 10))
    assert len([*large.walk()]) < 3 * len([*small.walk()])


@on_each_device
def test_idle_lanes_may_count_past_32_bits(device):
    def tagged(x):
        tags, rows = np.zeros(len(x), np.int64), np.zeros((len(x), 4))
        for i in range(len(x)):
            tags[i], rows[i] = i * 2**24, x[i]
        return tags, rows, np.arange(300) * x[0]

    agree(tagged, (rand(60),), (rand(61),), device=device)
