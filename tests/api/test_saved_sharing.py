"""A container that Python has in two places is one object after saving, and under `grad` too."""

import collections

import numpy as np
import pytest
from oracle import assert_same, sharing

import rlx

INPUTS = [np.array([2.0, 4, 5]), np.array([1.0, 3, 0]), np.array([-3.0, 2, 2])]


def twice(x, given):
    total = [x.sum(), x * 2]
    return [total], {"total": total}, total


def branched(x, given):
    a, b = [x.sum(), x + 1], [x.max(), x * 2]
    return (a if x[0] > 1 else b), [a, b]


def indexed(x, given):
    rows = [{"value": [x.sum()]}, {"value": [x.max()]}]
    return rows, rows[int(x[0]) % 2], rows[int(x[1]) % 2]["value"]


def of_two_shapes(x, given):
    a, b = [x.sum()], {"most": x.max()}
    return (a if x[0] > 1 else (b, b) if x[0] > 0 else None), a, b


def the_callers(x, given):
    given[0]["seen"] = x.sum()
    return given[0] if x[0] > 1 else given[1] if x[0] > 0 else {"seen": x.max()}


def stored(x, given):
    given.append(new := {"seen": x.sum()})
    return new


def best_so_far(x, given):
    best = last = {"seen": x[0]}
    for value in np.tile(x, 3):
        last = {"seen": value}
        if value >= best["seen"]:
            best = last
    return best, last


def records():
    return [{"seen": np.float64(1)}, {"seen": np.float64(2)}]


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(f):
        rlx.save(f, tmp_path / "f.rlx", INPUTS[0], records())
        return rlx.load(tmp_path / "f.rlx", device="reference")

    return save_and_load


def assert_shares_alike(compiled, plain):
    for x in INPUTS:
        mine, theirs = records(), records()
        got, want = (mine, compiled(x, mine)), (theirs, plain(x, theirs))
        assert_same(got, want)
        assert sharing(got) == sharing(want)


@pytest.mark.parametrize(
    "f", [twice, branched, indexed, of_two_shapes, the_callers, stored, best_so_far]
)
def test_a_loaded_function_shares_what_python_does(reloaded, f):
    assert_shares_alike(reloaded(f), f)


def test_each_call_of_a_loaded_function_makes_its_own_containers(reloaded):
    def caller(f):
        return lambda x, given: (f(x, given), f(-x, given), [f(x + v, given) for v in x])

    compiled = rlx.jit(caller(reloaded(branched)), device="reference")
    assert_shares_alike(compiled, caller(branched))


def test_a_change_to_a_loaded_result_shows_in_each_place(reloaded):
    def caller(f):
        def run(x, given):
            found = f(x, given)
            found[2].append(x[0])
            return found

        return run

    assert_shares_alike(rlx.jit(caller(reloaded(twice)), device="reference"), caller(twice))


@pytest.mark.parametrize("changed", [0, 1])
def test_a_change_to_what_may_be_in_another_place_is_refused(reloaded, changed):
    f = reloaded(the_callers)

    def run(x, given):
        found = f(x, given)
        (found, given[1])[changed]["seen"] = x[1]
        return found

    with pytest.raises(rlx.TraceError):
        rlx.jit(run, device="reference")(INPUTS[1], records())


def test_a_dict_with_computed_keys_is_refused_when_saving(reloaded):
    def groups(x, given):
        found = {}
        for value in x:
            found.setdefault(int(value) % 2, set()).add(value)
        return found, found[0]

    with pytest.raises(rlx.Error, match="keys depend on the data cannot be saved"):
        reloaded(groups)


def grouped(x, given):
    found = collections.defaultdict(set)
    for value in x:
        found[int(value) % 2].add(int(value))
    return found, found[int(x[0]) % 2]


@pytest.mark.parametrize("f", [twice, branched, grouped])
def test_auxiliary_results_share_what_python_does(f):
    gradient = rlx.grad(lambda x: (x.sum(), f(x, None)), has_aux=True)
    assert_shares_alike(rlx.jit(lambda x, given: gradient(x)[1], device="reference"), f)


WHOLE = PART = None


def test_globals_share_what_python_does():
    def keep(x):
        global WHOLE, PART
        WHOLE, PART = grouped(x, None)

    rlx.jit(keep, device="reference")(INPUTS[0])
    assert PART == {2, 4} and PART is WHOLE[0]
