"""A seeded sample of random programs. `python -m fuzz` runs as many more as wanted."""

from fuzz.judge import check, generate
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

#: How many programs each device gets. Compiling is what takes the time.
SAMPLES = {"reference": 250, "cpu": 70, "emulator": 70, "cuda": 40}


def test_results_exceptions_writes_and_gradients(device):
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
        case = generate(random)
        note(case.body)
        verdicts.append(check(case, device))

    sample()
    assert verdicts.count("agreed") > len(verdicts) / 2
