"""A seeded sample of random programs. `python -m fuzz` runs as many more as wanted."""

from random import Random

import numpy as np
import pytest
from fuzz import containers, effects, nests, routes, signatures, sizes, tables, transformed, trips
from fuzz.judge import check, generate, run, verdict
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from kernels import checks
from lower.cpu import stress

#: How many programs each device gets. Compiling is what takes the time.
SAMPLES = {"reference": 250, "cpu": 70, "emulator": 70, "cuda": 40}
#: Each device gets one call of every so many covered functions.
STRIDES = {"reference": 1, "cpu": 20, "emulator": 20, "cuda": 20}
#: How many programs each device gets of each other kind.
VARIANTS = {"reference": 100, "cpu": 8, "emulator": 8, "cuda": 8}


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


def assert_right(cases, device, compare=None):
    verdicts = [verdict(case, device, compare) for case in cases]
    assert not [(case, *x) for case, x in zip(cases, verdicts) if x[0].startswith("WRONG")]
    assert verdicts.count(("agreed", "")) > len(verdicts) / 2


def test_lists_deques_and_heaps(device):
    assert_right([containers.generate(Random(seed)) for seed in range(VARIANTS[device])], device)


def test_loops_that_are_parallel_or_nearly(device, monkeypatch):
    (stress if device == "cpu" else checks).shrink_thresholds(monkeypatch)
    count = 40 if device == "cpu" else 5
    assert_right([trips.generate(Random(seed)) for seed in range(count)], device, trips.compare)


def test_native_code_stays_within_its_arrays(monkeypatch):
    stress.shrink_thresholds(monkeypatch)
    stress.guard_every_array(monkeypatch)
    assert_right([generate(Random(seed)) for seed in range(40)], "cpu")


def test_calls_of_covered_functions(device):
    functions = signatures.functions()[:: STRIDES[device]]
    assert_right([signatures.generate(Random(x), x) for x in functions], device)


def test_dicts_sets_and_lists_of_lists():
    assert_right([tables.generate(Random(seed)) for seed in range(20)], "reference")


def test_one_function_at_many_sizes(device):
    cases = [sizes.generate(Random(seed)) for seed in range(VARIANTS[device] // 4)]
    assert_right(cases, device, sizes.compare)


def test_nested_containers_at_many_sizes():
    assert_right([nests.generate(Random(seed)) for seed in range(10)], "reference", sizes.compare)


MANY_CHAINS_OF_LINKS = """\
    for i, row in near.items():
        out.append([len(e) + s for e in rows])
        for j, t in ps[:9]:
            try:
                row = grid[0]
                c = c + (vs[j] + a[0] if grid[i] is grid[i] else np.array(vs)[-1])
            except ValueError:
                rows[j][:] = list(ROWS[-1])
    return t, out
"""


def test_an_array_that_may_be_an_earlier_one_in_exponentially_many_ways():
    case = nests.Case(MANY_CHAINS_OF_LINKS, 5, ("float64",) * 3, 560, False)
    assert_right([case], "reference", sizes.compare)


@pytest.mark.parametrize(("steps", "is_chaotic"), [(3, False), (60, True)])
def test_only_chaos_excuses_a_mismatch(steps, is_chaotic):
    def logistic(x):
        for _ in range(steps):
            x = 4 * x * (1 - x)
        return x

    inputs = (np.array([0.2, 0.3]),), {}
    want = run(logistic, {}, inputs)
    assert sizes.is_ill_conditioned(logistic, {}, inputs, want) == is_chaotic


def test_the_order_of_effects_and_draws(device):
    cases = [effects.generate(Random(seed)) for seed in range(VARIANTS[device] // 4)]
    assert_right(cases, device, effects.compare)


@pytest.mark.parametrize("kind", [transformed, routes], ids=["transforms", "routes"])
def test_other_ways_to_run_a_program(kind, device):
    cases = [kind.generate(Random(seed)) for seed in range(VARIANTS[device])]
    assert_right(cases, device, kind.compare)
