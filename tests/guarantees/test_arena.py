"""The proof that runs on every schedule does catch a planner's mistakes."""

import numpy as np
import pytest
from kernels.checks import shrink_thresholds

import rlx
from rlx.lower.nests import arena

pytestmark = pytest.mark.skipif(not rlx.is_available("emulator"), reason="needs Triton")


def smooth(x, trips):
    """`weights` is last used early in a trip, and the next trip needs it again."""
    weights = np.sort(x, axis=0)
    for _ in range(trips):
        x = np.cumsum(np.cumsum(np.cumsum(x @ weights, 0), 1), 0)
        if x.sum() > 1:
            x = np.cumsum(np.cumsum(x, 1), 0)
    return x


def forget_the_next_trip(lifetimes, start, buffers):
    lifetimes.use([])


def forget_the_last_use(lifetimes, buffers, *details, use=arena.Lifetimes.use):
    use(lifetimes, buffers, *details)
    lifetimes.last = {x: min(last, lifetimes.now - 1) for x, last in lifetimes.last.items()}


@pytest.mark.parametrize(
    ("method", "fault"), [("repeat", forget_the_next_trip), ("use", forget_the_last_use)]
)
def test_a_planted_fault_is_found(monkeypatch, method, fault):
    shrink_thresholds(monkeypatch)
    monkeypatch.setenv("RLX_CACHE_MB", "0")
    arguments = np.ones((16, 16)), np.int64(3)
    assert rlx.jit(smooth, device="emulator").explain(*arguments).arena_bytes
    monkeypatch.setattr(arena.Lifetimes, method, fault)
    with pytest.raises(AssertionError, match=r"overwritten|overlap"):
        rlx.jit(smooth, device="emulator").explain(*arguments)
