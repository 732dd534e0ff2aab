"""Floating-point errors are never passed over where NumPy has been asked to trap them."""

import contextlib
import threading

import numpy as np
import pytest
from oracle import agree, assert_same

import rlx

X = np.array([0.0, 2.0])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@contextlib.contextmanager
def seterr(**actions):
    before = np.seterr(**actions)
    yield
    np.seterr(**before)


@pytest.mark.parametrize("calls", [0, 1, 4])
@pytest.mark.parametrize("setting", [np.errstate, seterr])
@pytest.mark.parametrize("action", ["raise", "call", "log"])
def test_the_callers_traps_are_refused(action, setting, calls):
    inverse = rlx.jit(lambda x: 1 / x, device="reference")
    for _ in range(calls):
        inverse(X)
    with setting(divide=action), pytest.raises(rlx.Error, match="does not trap"):
        inverse(X)
    with setting(all=action), np.errstate(all="ignore"):
        assert_same(inverse(X), np.array([np.inf, 0.5]))


def test_transforms_and_device_arrays_too():
    x = rlx.device_put(X, "reference")
    for run in lambda: rlx.grad(lambda x: np.log(x).sum())(x), lambda: 1 / x:
        with np.errstate(divide="raise"), pytest.raises(rlx.Error, match="does not trap"):
            run()


def test_another_threads_traps_do_not_count():
    inverse, found = rlx.jit(lambda x: 1 / x, device="reference"), []
    with np.errstate(all="raise"):
        (thread := threading.Thread(target=lambda: found.append(inverse(X)))).start()
        thread.join()
    assert found[0][0] == np.inf


@np.errstate(divide="raise")
def decorated(x):
    return 1 / x


def saved(x, state):
    with state:
        return 1 / x


@pytest.mark.parametrize(
    "function",
    [lambda x, _: decorated(x), saved, lambda x, _: (np.seterr("raise"), 1 / x)],
)
def test_traps_inside_are_refused(function):
    before = np.geterr()
    with pytest.raises(rlx.Error, match="does not trap"):
        rlx.jit(function, device="reference")(X, np.errstate(all="raise"))
    assert np.geterr() == before


def test_a_helper_that_ignores_errors_is_compiled():
    @np.errstate(divide="ignore")
    def inverse(x):
        return 1 / x if x[1] > 0 else x

    agree(lambda x: inverse(x), (X,), (-X,))
