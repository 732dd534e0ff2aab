"""A wrong guess costs a compilation, and nothing else that the caller can see."""

import contextlib

import numpy as np
import pytest

import rlx
from rlx.trace.core import guesses
from rlx.trace.python.calls import STAND_INS


@pytest.fixture(autouse=True)
def guessed_room(monkeypatch):
    """`np.base_repr` stands for a function that needs a bound on its argument."""
    monkeypatch.setitem(STAND_INS, np.base_repr, lambda n: guesses.bound(n.value, 4))


def count_up(total, n, log):
    total += 1
    log.append(1)
    try:
        with contextlib.nullcontext():
            room = np.base_repr(n[0])
    except Exception:
        room = 0
    return np.zeros(room)


@pytest.mark.parametrize("device", ["reference", "cpu", "emulator"])
@pytest.mark.parametrize("resident", [False, True])
def test_a_miss_widens_the_bound_and_writes_once(device, resident):
    f, total, log = rlx.jit(count_up, device=device), np.zeros(3), []
    total = rlx.device_put(total, device) if resident else total
    assert [len(f(total, np.array([n]), log)) for n in (3, 5, 100, 2)] == [4, 8, 128, 128]
    assert np.asarray(total).tolist() == [4, 4, 4]
    assert (log, f.compilations) == ([1] * 4, 2 + 2)  # The second leaves the list open.


def test_each_place_has_its_own_guess_and_trips_share_it():
    def f(n):
        total = 0
        for i in range(len(n)):
            total += np.base_repr(n[i])
        return total, np.base_repr(n[0]), np.base_repr(n[1])

    assert rlx.jit(f, device="reference")(np.array([1, 20, 3])) == (96, 4, 32)


def test_a_guess_that_never_settles_is_refused_at_its_line():
    def f(n):
        room = 4
        for _ in (1, 2):
            room = np.base_repr(n[0] + room)

    with pytest.raises(rlx.TraceError, match=r"(?s)keeps changing.*guesses\.bound"):
        rlx.jit(f, device="reference")(np.array([1]))
