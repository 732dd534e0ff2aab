"""rlx leaves the state of the process as the user had it, and that state does not reach rlx."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from oracle import assert_same

import rlx

FIRST_USE = """
import gc, logging, os, random, signal, sys, threading, warnings
import numpy as np

def state():
    return dict(
        numpy=repr(np.random.get_state()[1:]), python=random.getstate(), errors=np.geterr(),
        printing=np.get_printoptions(), rand=np.random.rand, filters=[*warnings.filters],
        environment=dict(os.environ), recursion=sys.getrecursionlimit(), gc=gc.get_threshold(),
        signals=[*map(signal.getsignal, range(1, signal.SIGTERM + 1))], path=[*sys.path],
        hooks=(sys.excepthook, sys.getprofile(), sys.gettrace(), threading.excepthook),
        logging=(logging.root.level, [*logging.root.handlers]),
    )

def halve(x):
    while x.max() > 1:
        x = x / 2
    return x @ x

for name in "TF_CPP_MIN_LOG_LEVEL", "XLA_PYTHON_CLIENT_PREALLOCATE":
    os.environ.pop(name, None)
before = state()
import rlx

rlx.jit(halve, device="cpu")(np.full((3, 3), 4.0))
rlx.jit(halve, device="cpu", backend="xla")(np.full((3, 3), 4.0))
rlx.devices()
print([name for name, value in state().items() if value != before[name]])
import jax

print(jax.numpy.ones(1).dtype)
"""

DRAWING_MEANWHILE = """
import threading
import numpy as np
import rlx

def draw():
    while not done.wait(0.01):
        drawn.append(np.random.rand())

np.random.seed(1)
done, drawn, thread = threading.Event(), [], threading.Thread(target=draw)
thread.start()
rlx.export_stablehlo(np.sin, np.ones(2))
done.set()
thread.join()
drawn.append(np.random.rand())
print(len(drawn) > 1, drawn == np.random.RandomState(1).rand(len(drawn)).tolist())
"""


def printed_by(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.split()


def test_the_first_use_changes_nothing():
    assert printed_by(FIRST_USE) == ["[]", "float32"]


def test_a_thread_that_draws_while_jax_loads_gets_its_seeded_stream():
    assert printed_by(DRAWING_MEANWHILE) == ["True", "True"]


def roots(x, large):
    while x.max() > 4:
        x = x / 4
    large += 1
    return np.sqrt(x), 1 / (x - x)


def check_roots():
    """Small, pooled and resident arrays each reach XLA in a way of their own."""
    compiled = rlx.jit(roots, device="cpu", backend="xla")
    x, large = np.array([-4.0, 4.0, 16.0]), np.zeros(1 << 15)
    want = np.array([np.nan, 1, 2]), np.full(3, np.inf)
    for _ in range(2):
        assert_same(compiled(x, large), want)
    assert large[0] == 2
    resident = rlx.jit(lambda x: np.log(x))(rlx.device_put(np.float32([-1, 0]), "cpu"))
    assert_same(np.asarray(resident), np.float32([np.nan, -np.inf]))


SETTINGS = {
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "no_tracing": lambda: jax.no_tracing(True),
    "no_execution": lambda: jax.no_execution(True),
    "transfer_guard": lambda: jax.transfer_guard("disallow_explicit"),
    "set_mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("data",))),
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_the_users_jax_settings_do_not_reach_a_call(setting):
    with setting():
        before = dict(jax.config.values)
        check_roots()
        assert jax.config.values == before


def test_a_call_on_numpy_arrays_inside_jax_jit():
    rlx.clear_caches()
    jax.jit(check_roots)()


def test_a_global_debug_nans_still_serves_the_users_own_jax():
    def work():
        log = jax.jit(jax.numpy.log)
        log(1.0), log(1.0)
        check_roots()
        with pytest.raises(FloatingPointError):
            log(-1.0)

    jax.config.update("jax_debug_nans", True)
    try:
        with ThreadPoolExecutor() as pool:  # In this thread, jax's own context has undone it.
            pool.submit(work).result()
    finally:
        jax.config.update("jax_debug_nans", False)
