import inspect
import logging
import os
import pydoc
import runpy
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest
from api.networks import Network

import rlx

X = np.arange(3.0)

jit = rlx.jit(device="reference")
calls = 0
TOTALS = np.zeros(2)


def test_disabled_functions_run_as_plain_python():
    seen = []

    @jit
    def double(x):
        seen.append(sys._getframe(1).f_code.co_name)
        return 2 * x

    with rlx.disable_jit():
        assert double(np.ones(2)).tolist() == [2, 2]
        assert (double.compilations, len(seen)) == (0, 1)
        with rlx.disable_jit(False):
            square = jit(lambda x: x * x)
            square(np.ones(2))
    square(np.ones(3))
    assert square.compilations == 2


def test_other_threads_go_on_compiling():
    square = jit(lambda x: x * x)
    with rlx.disable_jit():
        (thread := threading.Thread(target=square, args=(np.ones(2),))).start()
        thread.join()
    assert square.compilations == 1


def test_transforms_and_device_arrays_work_while_disabled():
    cube = jit(lambda x: (x**3).sum())
    step = jit(lambda x: x - rlx.grad(cube)(x))
    with rlx.disable_jit():
        assert step(np.array([1.0, 2.0])).tolist() == [-2, -10]
        assert step(rlx.device_put(np.array([1.0, 2.0]), "reference")).tolist() == [-2, -10]
        assert rlx.vmap(cube)(np.eye(2)).tolist() == [1, 1]
    assert step.compilations == 0


def test_the_environment_disables_too():
    code = "import rlx; f = rlx.jit(lambda x: -x); print(f(1), f.compilations)"
    environment = os.environ | {"RLX_DISABLE_JIT": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"-1 0\n"


@pytest.mark.parametrize("resident", [False, True])
def test_a_check_stands_in_for_one_call(resident, monkeypatch):
    monkeypatch.setitem(globals(), "calls", 0)
    monkeypatch.setitem(globals(), "TOTALS", np.zeros(2))
    log = []

    @jit
    def step(x, tail):
        global calls
        calls += 1
        tail += 1
        TOTALS[:] += x[1:]
        log.append(tail.sum())
        return x.sum()

    x = rlx.device_put(np.arange(3.0), "reference") if resident else np.arange(3.0)
    assert rlx.check(step, x, x[1:]) == 5
    assert (x.tolist(), calls, TOTALS.tolist(), log) == ([0, 2, 3], 1, [2, 3], [5])


def stale(transform):
    """A function of what `transform` makes of a number, which is 1 the second time that it runs."""
    factors = iter([2.0, 1.0] * 2)
    return jit(lambda *args: transform(next(factors), *args))


def scale_in_place(factor, x, state):
    state["out"][1] *= factor


@pytest.mark.parametrize(
    ("transform", "report"),
    [
        (lambda k, x, s: [x, x[0] * k], r"`result\[1\]`: 1.0, where Python has 2.0"),
        (lambda k, x, s: x[: int(k)], r"`result`: float64\[1\], where Python has float64\[2\]"),
        (lambda k, x, s: [x, x] if k > 1 else [x], "a list of 1, where Python has a list of 2"),
        (lambda k, x, s: x[int(2 * k)], "it returns, where Python raises IndexError"),
        (scale_in_place, r"`arg1\['out'\]`: 1 of 2 elements differ; at \[1\] it is 1.0, where"),
    ],
)
def test_a_check_says_what_differs(transform, report):
    with pytest.raises(AssertionError, match=report):
        rlx.check(stale(transform), np.ones(3), {"out": np.ones(2)})


def test_a_check_takes_a_tolerance():
    function = stale(lambda k, x, s: x + k * 1e-5)
    assert rlx.check(function, np.ones(3), {"out": np.ones(2)}, rtol=1e-4).shape == (3,)
    with pytest.raises(AssertionError, match="3 of 3"):
        rlx.check(function, np.ones(3), {"out": np.ones(2)})


def test_a_check_passes_on_the_functions_own_error_and_refuses_a_gradient():
    with pytest.raises(IndexError):
        rlx.check(jit(lambda x, i: x[i]), np.ones(2), np.array(5))
    with pytest.raises(rlx.Error, match="no plain Python"):
        rlx.check(rlx.grad(np.sum), np.ones(2))


class Model:
    def __init__(self):
        self.w = np.arange(3.0)

    @jit
    def loss(self, x):
        """A dot product."""
        return self.w @ x


def test_a_compiled_method_knows_its_instance():
    model, x = Model(), np.ones(3)
    assert [x.name for x in model.loss.trace(x).inputs] == ["self", "x"]
    assert model.loss.explain(x).device == "reference"
    assert model.loss(x) == rlx.check(model.loss, x) == jit(lambda f: f(x))(model.loss) == 3
    assert model.loss.compilations == 1
    assert (model.loss.__name__, model.loss.__doc__) == ("loss", "A dot product.")
    assert str(inspect.signature(model.loss)) == "(x)"
    assert rlx.grad(model.loss)(rlx.device_put(x, "reference")).tolist() == [0, 1, 2]
    assert rlx.grad(model.loss).compilations == 1


def test_the_module_lists_versions_and_devices(capsys):
    runpy.run_module("rlx", run_name="__main__")
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines() if line)
    assert rows["numpy"] == np.__version__
    assert rows["default"] in rlx.devices()
    for name in ("cpu", "cuda", "rocm", "tpu", "metal"):
        assert rows[name].startswith("found" if rlx.is_available(name) else "absent. ")


def pick(x, i):
    return x.reshape(3)[i]


@pytest.mark.parametrize(
    ("args", "names"),
    [
        ((np.ones(4), 0), ["pick"]),
        ((np.ones(3), np.array(7)), ["pick"]),
        ((np.array(["a"]), 0), ["pick"]),
        ((), []),
    ],
)
def test_a_traceback_has_only_the_users_frames(args, names, caplog):
    def frames():
        with pytest.raises((ValueError, IndexError, TypeError, rlx.Error)) as caught:
            jit(pick)(*args)
        return [frame.name for frame in traceback.extract_tb(caught.tb)[1:]]

    assert frames() == names
    with caplog.at_level(logging.DEBUG, "rlx"):
        assert "__call__" in frames()


def test_help_shows_the_function():
    def area(width: float, height: float = 1.0) -> float:
        """Of a rectangle."""

    text = pydoc.render_doc(jit(area), renderer=pydoc.plaintext)
    assert "area(width: float, height: float = 1.0) -> float\n    Of a rectangle." in text


@pytest.mark.usefixtures("reference_by_default")
def test_a_check_looks_inside_an_object_that_converts_to_an_array():
    class Field(Network):
        def __array__(self, dtype=None, copy=None):
            return self.w

    assert rlx.check(lambda field: field.w.sum(), Field(X)) == 3


def test_a_check_takes_another_librarys_arrays():
    import jax.numpy as jnp

    # jax would divide these in float32.
    assert rlx.check(jit(lambda x: x / 3), jnp.arange(3)).dtype == np.float64
