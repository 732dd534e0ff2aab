"""A seeded sample of random programs. `python -m fuzz` runs as many more as wanted."""

from random import Random

from fuzz.judge import check, shrink
from fuzz.programs import generate
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from rlx.trace.storage import Storage

#: How many programs each device gets, of each kind. Compiling is what takes the time.
SAMPLES = {"reference": 25, "cpu": 3, "emulator": 5, "cuda": 3}


def run_sample(device, smooth):
    verdicts = []

    @settings(
        max_examples=SAMPLES[device],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=False))
    def sample(random):
        case = generate(random, smooth)
        note(case.body)
        verdicts.append(check(case, device))

    sample()
    assert "agreed" in verdicts


def test_results_exceptions_and_writes(device):
    run_sample(device, smooth=False)


def test_gradients(device):
    run_sample(device, smooth=True)


def test_a_planted_fault_is_found_and_cut_down(monkeypatch):
    def fails(case):
        try:
            check(case, "reference")
        except AssertionError:
            return True
        return False

    # Writes stop travelling between an array and the one that a branch may have made it.
    monkeypatch.setattr(Storage, "latest", lambda storage: storage.contents)
    cases = (generate(Random(seed)) for seed in range(300))
    smallest = shrink(next(filter(fails, cases)), fails)
    assert len(smallest.body.splitlines()) <= 6
