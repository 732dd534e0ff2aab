"""Loops over run-time lengths are parallel where those over fixed ones are, and only there."""

import numpy as np
import pytest
from oracle import agree, latest_form, rand
from runtime.schedules import GPUS

pytestmark = [pytest.mark.native, pytest.mark.parametrize("device", ["cpu", *GPUS])]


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


@pytest.mark.parametrize("function", [appended, backwards, halves, flat, every_place])
def test_trips_that_keep_apart(function, device):
    assert {*verdicts(function, device)} == {True}


@pytest.mark.parametrize("function", [halves_that_meet, rows_that_meet])
def test_trips_that_meet(function, device):
    assert False in verdicts(function, device)
