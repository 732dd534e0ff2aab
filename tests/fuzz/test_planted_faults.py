"""Random programs find a fault that is planted in each layer, and cut its program down."""

from random import Random

import pytest
from fuzz import trips
from fuzz.judge import generate, shrink, verdict
from lower.cpu import stress

import rlx
from rlx.kernels import spelling
from rlx.lower.nests import arena
from rlx.lower.parallel import independence
from rlx.passes import algebra
from rlx.trace.arrays import views

#: How many programs it may take to find a fault, and how many lines to show it.
PROGRAMS, LINES = 400, 5
#: Shrinking runs a program many times, which is slow with larger arrays or with sorts.
SMALL_ELEMENTS = 100


def reshaping_always_copies(patch):
    patch.setattr(views, "reshaped_strides", lambda view, shape: None)


def ranges_are_off_by_one(patch):
    difference = algebra._difference
    patch.setattr(algebra, "_difference", lambda *x: tuple(end + 1 for end in difference(*x)))


def buffers_are_reused_too_soon(patch):
    """This also replaces the labelled plan that `arena_check` reads, so only answers can tell."""

    def place(lifetimes):
        sizes = (buffer.type.nbytes for buffer in lifetimes.first)
        size = (max(sizes, default=0) // arena.ALIGNMENT + 1) * arena.ALIGNMENT
        return {buffer: i % 3 * size for i, buffer in enumerate(lifetimes.first)}, 3 * size

    patch.setattr(arena, "place", place)


def remainders_truncate(patch):
    patch.setitem(spelling._TEMPLATES, "remainder", "{0} % {1}")


@pytest.mark.parametrize(
    ("device", "plant"),
    [
        ("reference", reshaping_always_copies),
        ("reference", ranges_are_off_by_one),
        ("emulator", buffers_are_reused_too_soon),
        ("emulator", remainders_truncate),
    ],
    indirect=["device"],
)
def test_fault_is_found(device, plant):
    def fails(case):
        return verdict(case, device)[0] == "WRONG: answer"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLX_CACHE_MB", "0")
        plant(patch)
        cases = (generate(Random(seed)) for seed in range(PROGRAMS))
        small = (
            x for x in cases if x.inputs(0)[0][2].size < SMALL_ELEMENTS and "sort" not in x.body
        )
        smallest = shrink(next(filter(fails, small)), fails)
    rlx.clear_caches()
    assert len(smallest.body.splitlines()) <= LINES
    assert not fails(smallest)


@pytest.mark.native
def test_a_fault_in_the_proof_of_independence_is_found(monkeypatch):
    """This proof overlooks neighbouring trips."""
    may_cancel = independence._may_cancel

    def careless(parts, constant):
        return may_cancel([(w, 2 if low == 1 else low, high) for w, low, high in parts], constant)

    monkeypatch.setattr(independence, "_may_cancel", careless)
    stress.shrink_thresholds(monkeypatch)
    cases = (trips.generate(Random(seed)) for seed in range(PROGRAMS))
    near_misses = (x for x in cases if "out[i + 1] = out[i]" in x.body and x.length > 30)
    assert any(verdict(x, "cpu", trips.compare)[0] == "WRONG: answer" for x in near_misses)
