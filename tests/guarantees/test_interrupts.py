"""Ctrl-C at any moment, an error in the user's code and a fork all leave the process usable.

`python -m guarantees.test_interrupts DEVICE COUNT` interrupts at more moments than the suite does.
"""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import warnings

import jax
import numpy as np
import pytest
from oracle import assert_same

import rlx

TOTALS = np.zeros(3)
pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs signals and fork"),
    # Python drops an exception that is raised in a finaliser.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(autouse=True)
def heeding_ctrl_c():
    """A shell has the jobs that it starts in the background ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(action, moment, watched):
    """Press Ctrl-C as `action` reaches that `moment`. Returns how many moments it passed.

    A moment is where Python looks for signals in the `watched` files: as a function starts, and as
    a built-in one returns.
    """
    passed = 0

    def tick(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and watched(frame.f_code):
            passed += 1
            if passed == moment:
                signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(tick)
        action()
    except KeyboardInterrupt as error:
        interrupt.last = error  # A prompt keeps it too, with all that its frames hold.
    finally:
        sys.setprofile(None)
    return passed


def in_rlx(code):
    return code.co_filename.startswith(tuple(rlx.__path__))


def enters_or_exits(code):
    return code.co_name in ("__enter__", "__exit__")


def settings():
    python = gc.isenabled(), signal.getsignal(signal.SIGINT), list(warnings.filters)
    return python, dict(os.environ), jax.config.jax_enable_x64


def in_another_thread(action):
    """It would wait for ever for a lock that an interrupt had left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(120)
    return results.pop()


def halve(x):
    TOTALS[:] = 0
    while x.max() > 1:
        x /= 2
        TOTALS[:] += x
    return x.sum()


def check_halve(compiled):
    x = np.arange(3.0) * 2
    assert compiled(x) == 1.5
    assert_same((x, TOTALS), (np.arange(3.0) / 2, np.arange(3.0) * 1.5))


def spread(total, count):
    """About `count` moments out of `total`, with the first and the last few."""
    ends = itertools.chain(range(1, count // 4), range(total - count // 4, total + 1))
    return sorted({*range(1, total, total // count + 1), *ends} & {*range(1, total + 1)})


@pytest.mark.parametrize("watched", [in_rlx, enters_or_exits])
def test_interrupting_a_compilation(device, watched, count=8):
    def attempt(moment):
        compiled, x = rlx.jit(halve, device=device), np.arange(3.0)
        return interrupt(lambda: compiled(x), moment, watched), compiled

    check_halve(attempt(0)[1])
    before = settings()
    for moment in spread(attempt(0)[0], count):
        compiled = attempt(moment)[1]
        assert settings() == before, moment
        check_halve(compiled)
        assert in_another_thread(lambda: compiled(np.ones(3))) == 3  # noqa: B023
    assert compiled.trace(np.ones(3)).nodes[-1].source.function == "halve"


@pytest.mark.parametrize("size", [3, 1 << 15])
def test_interrupting_a_call_that_writes_a_device_array(device, size, count=300):
    if device == "emulator":
        if size > 3:
            pytest.skip("too slow to interpret")
        count //= 10

    @rlx.jit
    def step(weights, change):
        weights += change
        return weights * 2

    weights, change = rlx.device_put(np.zeros(size), device), np.ones(size)
    call = lambda: np.asarray(step(weights, change))  # noqa: E731
    call()
    before = settings()
    for moment in spread(interrupt(call, 0, in_rlx), count):
        steps = np.asarray(weights)[0]
        interrupt(call, moment, in_rlx)
        assert settings() == before, moment
        result = in_another_thread(call)
        assert (result == 2 * steps + 2).all() or (result == 2 * steps + 4).all(), moment
    assert (change == 1).all()


def test_an_error_while_tracing_changes_nothing(device):
    @rlx.jit(device=device)
    def fill(x, log, options):
        x[:] = TOTALS[:] = 7
        log.append(x.sum())
        if x.sum() > 0:
            return x * options["scale"]
        return x

    x, log, TOTALS[:] = np.ones(3), [], 0
    with pytest.raises(KeyError):
        fill(x, log, {})
    assert_same((x, log, TOTALS), (np.ones(3), [], np.zeros(3)))
    assert_same(fill(x, log, {"scale": 2}), np.full(3, 14.0))


USES = [
    "leaked + 1",
    "np.sum(leaked)",
    "np.asarray(leaked)",
    "float(leaked[0])",
    "bool(leaked.sum())",
    "leaked.tolist()",
    "list(leaked)",
    "np.ones(3) * leaked",
    "leaked.__setitem__(0, 1)",
    "rlx.jit(lambda x: x + 1, device='reference')(leaked)",
    "rlx.jit(lambda: leaked * 2, device='reference')()",
    "rlx.jit(lambda: leaked, device='reference')()",
    "rlx.grad(np.sum)(leaked)",
]


@pytest.mark.parametrize("use", USES)
def test_a_leaked_tracer_is_refused(use):
    def fail(x):
        error = ValueError()
        error.value = x * 2
        raise error

    with pytest.raises(ValueError) as caught:
        rlx.jit(rlx.checkpoint(fail), device="reference").trace(np.ones(3))
    with pytest.raises(rlx.Error, match="used outside the function"):
        eval(use, {"np": np, "rlx": rlx, "leaked": caught.value.value})


@pytest.mark.parametrize("transform", [rlx.checkpoint, rlx.grad, rlx.vmap, rlx.hessian])
def test_an_exception_carries_real_values_out_of_a_transform(transform):
    def fail(x):
        raise ValueError(f"the sum is {x.sum()}")

    with pytest.raises(ValueError, match=r"the sum is 3\.0"):
        rlx.jit(transform(fail), device="reference")(np.ones((1, 3)))


FORKING = """
import multiprocessing, sys, numpy as np, rlx

def child():
    for function, x in [(double, np.ones(2)), (double, np.ones(1 << 20))]:
        try:
            function(x)
        except rlx.Error as error:
            print(error.hint, flush=True)

double = rlx.jit(lambda x: x * 2, device=sys.argv[1])
double(np.ones(2))
process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(60)
print(double(np.ones(2)))
"""


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_forked_process_is_told_what_to_do(device):
    output = subprocess.check_output([sys.executable, "-c", FORKING, device], text=True)
    assert output.count('get_context("spawn")') == 2
    assert output.endswith("[2. 2.]\n")


if __name__ == "__main__":
    for watch in (in_rlx, enters_or_exits):
        test_interrupting_a_compilation(sys.argv[1], watch, int(sys.argv[2]))
    print("The process stayed usable.")
