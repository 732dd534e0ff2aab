"""Code without source gives what Python does, or is refused."""

import textwrap
import types

import numpy as np
import pytest
from oracle import assert_same

import rlx

X = np.array([1.0, 2.0, 3.0])
PRELUDE = """
import random, types
import numpy as np, rlx, scipy.interpolate

rate, table, log, calls = 2.0, np.arange(3.0), [], 0
rng = np.random.default_rng(0)
config = types.ModuleType("config")
config.gain = 2.0
spline = scipy.interpolate.make_interp_spline([0, 1, 2], [0, 1, 4], k=2)
cubic = scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4])

class Settings:
    rate, sizes, weights = 2.0, [1, 2], np.ones(3)

class Base:
    def __call__(self, x):
        return self.scale(x) + self.offset

    def __add__(self, x):
        return x * rate

    def scale(self, x):
        return helper(x)

    @property
    def offset(self):
        return table

    @classmethod
    def make(cls):
        return cls()

    def shared(self):
        return model.w

    def count(self):
        global calls
        calls += 1

    def note(self, x):
        log.append(1)

    def is_array(self, x):
        return isinstance(x, np.ndarray)

class Model(Base):
    def __init__(self):
        self.w = np.ones(3) * rate

def helper(x, by=1.0):
    return x * rate * by

def make(k):
    return lambda self, x: x * k

Model.closed = make(2.0)
model = Model()
"""


def session(source):
    scope = {}
    exec(PRELUDE + textwrap.dedent(source), scope)
    return scope


READS = [
    ("x * Settings.rate", "Settings.rate = 5.0"),
    ("x * sum(Settings.sizes)", "Settings.sizes.append(4)"),
    ("x * Settings.weights", "Settings.weights[1] = 7"),
    ("x * Settings().rate", "Settings.rate = 5.0"),
    ("x * getattr(Settings, 'ra' + str('te'))", "Settings.rate = 5.0"),
    ("x * getattr(Settings, 'later', 1)", "Settings.later = 5.0"),
    ("x * config.gain", "config.gain = 5.0"),
    ("x + hasattr(config, 'bias')", "config.bias = 0"),
    ("x * spline(0.5)", "spline.c[...] = 1"),
    ("model(x)", "rate = 5.0"),
    ("model(x)", "table[0] = 9"),
    ("model(x)", "helper.__defaults__ = (3.0,)"),
    ("model(x)", "def helper(x): return -x"),
    ("model(x)", "Model.scale = lambda self, x: x"),
    ("model(x)", "Base.scale.__code__ = (lambda self, x: x).__code__"),
    ("model + x", "rate = 5.0"),
    ("x * model.w", "model.w += 1"),
    ("x * Base().shared()", "model.w += 1"),
    ("x * Model.make().w", "rate = 5.0"),
    ("model.closed(x)", "Model.closed.__closure__[0].cell_contents = 4.0"),
    ("sum(x * Settings.rate for _ in range(2))", "Settings.rate = 5.0"),
    ("x * isinstance(x, np.ndarray) * rate", "rate = 5.0"),
    ("x * (type(x[0]) is np.float64) * rate", "rate = 5.0"),
    ("x * isinstance(Model, type) * rate", "rate = 5.0"),
    ("rlx.grad(lambda m: (m.w * m(x)).sum())(model).w", "rate = 5.0"),
    ("rlx.cond(x[0] > 0, model, np.negative, x)", "rate = 5.0"),
    ("rlx.grad(lambda y: model(y).sum())(x)", "rate = 5.0"),
]


@pytest.mark.parametrize(("expression", "change"), READS)
def test_a_change_between_calls_is_seen(expression, change, monkeypatch):
    monkeypatch.setenv("RLX_DEVICE", "reference")
    scope = session(f"f = lambda x: {expression}")
    compiled, before = rlx.jit(scope["f"]), scope["f"](X)
    for _ in range(4):
        assert_same(compiled(X), before)
    assert compiled.compilations == 1
    exec(change, scope)
    assert not np.array_equal(scope["f"](X), before)
    assert_same(compiled(X), scope["f"](X))


def test_a_scipy_object_that_rlx_compiles_needs_source():
    with pytest.raises(rlx.TraceError, match=r"has no source.*uses a `CubicSpline`"):
        rlx.jit(session("f = lambda x: x * cubic(0.5)")["f"])(X)


def test_under_a_caller_that_has_source():
    scope = session("")
    model, compiled = scope["model"], rlx.jit(lambda m, x: m(x) + (m + x), device="reference")
    for scope["rate"] in 2.0, 2.0, 2.0, 2.0, 7.0:
        assert_same(compiled(model, X), model(X) + (model + X))


def test_what_a_helper_with_source_returns():
    class Defaults:
        gain = 2.0

    scope = session("f = lambda x: x * defaults().gain")
    scope["defaults"] = lambda: Defaults()
    compiled = rlx.jit(scope["f"], device="reference")
    for Defaults.gain in 2.0, 3.0:
        assert_same(compiled(X), X * Defaults.gain)


def test_a_function_that_uses_locals():
    settings = types.ModuleType("settings")
    compiled = rlx.jit(lambda x: locals()["x"] * settings.gain, device="reference")
    for settings.gain in 2.0, 3.0:
        assert_same(compiled(X), X * settings.gain)


def test_its_own_writes_and_prints_happen_on_each_call(capsys):
    scope = session("""
        def f(x):
            global last, calls
            last, calls = x.sum(), calls + 1
            model.w = model.w + x
            print(x[0])
    """)
    compiled = rlx.jit(scope["f"], device="reference")
    for k in 1, 2, 3:
        compiled(X * k)
    assert_same([scope["last"], scope["calls"], scope["model"].w], [X.sum() * 3, 3, 2 + 6 * X])
    assert capsys.readouterr().out == "1.0\n2.0\n3.0\n"


def test_writes_happen_only_on_the_path_taken():
    scope = session("""
        def f(x, seen):
            trips = 0
            def yes():
                seen["yes"] += 1
            def body(y):
                global calls
                nonlocal trips
                trips, calls = trips + 1, calls + 2
                return y * 2
            rlx.cond(x[0] > 0, yes, lambda: None)
            return rlx.while_loop(lambda y: y < 10, body, abs(x[0])), trips
    """)
    compiled, seen = rlx.jit(scope["f"], device="reference"), {"yes": 0}
    assert [compiled(x, seen) for x in (X, -3 * X)] == [(16, 4), (12, 2)]
    assert (seen, scope["calls"]) == ({"yes": 1}, 12)


@pytest.mark.parametrize(
    ("body", "saying"),
    [
        ("model.count()", "changes `calls`"),
        ("model.note(x)", "changes `log`"),
        ("Settings.rate += 1", "changes `rate`"),
        ("config.last = 1", "another attribute"),
        ("global rate; rate = 3.0; return model(x)", "would not see"),
        ("table[0] = x[0]; return model(x)", "would not see"),
        ("return x * model.is_array(x)", "tests the type"),
        ("return x + np.random.rand()", "a random generator"),
        ("return x + random.random()", "a random generator"),
        ("np.save('never', x)", "calls `save`"),
        ("open('never')", "calls `open`"),
        ("global rate; del rate", "deletes the global"),
        ("y = np.zeros(2); rlx.cond(x[0] < 0, lambda: y.fill(1), lambda: None)", "a plain array"),
    ],
)
def test_what_cannot_be_followed_is_refused(body, saying):
    with pytest.raises(rlx.Error, match=saying):
        rlx.jit(session(f"def f(x): {body}")["f"], device="reference")(X)
