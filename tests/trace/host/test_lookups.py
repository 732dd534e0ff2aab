"""A lookup is made again before each call, whether it found something or not."""

import abc
import builtins
import enum
import functools
import inspect
import math
import operator
import sys
import threading
import types

import numpy as np
import pytest
from oracle import assert_same

import rlx

X = np.array([1.0, 2.0, 3.0])


def world():
    class Meta(type):
        scale = 2.0

    class Base(metaclass=Meta):
        gain = 2.0

        def step(self, x):
            return x + 1

        @classmethod
        def rate(cls):
            return cls.gain

    class Middle(Base):
        pass

    class Layer(Middle):
        def __init__(self):
            self.w = 3.0

        def parent_step(self, x):
            return super().step(x) * super().gain

        def __class_getitem__(cls, key):
            return Base.gain

        def __add__(self, x):
            return x + 1

    class Other:
        gain = 9.0

    class Handle:
        """rlx makes no copy of an object that has a finaliser."""

        def __del__(self):
            pass

        def step(self, x):
            return x + 1

    class Slotted:
        __slots__ = ("gain",)
        __del__ = Handle.__del__

    class Doubling:
        def __getattribute__(self, name):
            found = super().__getattribute__(name)
            return found * Base.gain if name in ("a", "b") else found

        a = 1.0

    class Mode(enum.Enum):
        FAST = 1

    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: Base.gain if name == "gain" else getattr(object, name)
    helper = rlx.jit(lambda x: x)
    w = types.SimpleNamespace(**locals(), module=types.ModuleType("settings"), layer=Layer())
    w.handle, w.slotted, w.doubling, w.local = Handle(), Slotted(), Doubling(), threading.local()
    w.handle.act, w.slotted.gain, w.doubling.b = np.sin, 2.0, 3.0
    return w


def attribute_or_one(x):
    try:
        return x.gain
    except AttributeError:
        return 1.0


def matched(x):
    match x:
        case object(extra=extra):
            return extra
    return 1.0


def two_bases(w):
    return w.Other, w.Base


def namespace(cls):
    return types.SimpleNamespace(gain=1)


#: How the world is used, and then who gets which attribute.
CASES = {
    "module gains": (lambda w: attribute_or_one(w.module), "module.gain", 5.0),
    "module's getattr": (lambda w: w.lazy.gain, "Base.gain", 5.0),
    "module hides its getattr": (lambda w: w.lazy.gain, "lazy.gain", 5.0),
    "module's dir": (lambda w: len(dir(w.module)), "module.gain", 5.0),
    "base gains": (lambda w: getattr(w.layer, "extra", 1.0), "Base.extra", 5.0),
    "class gains": (lambda w: hasattr(w.Layer, "extra"), "Middle.extra", 5.0),
    "pattern": (lambda w: matched(w.layer), "Middle.extra", 5.0),
    "value overridden": (lambda w: w.layer.gain, "Middle.gain", 5.0),
    "through a classmethod": (lambda w: w.Layer.rate(), "Layer.gain", 5.0),
    "method overridden": (lambda w: w.layer.step(X), "Layer.step", lambda self, x: -x),
    "on the instance": (lambda w: w.layer.step(X), "layer.step", lambda x: -x),
    "property hides": (lambda w: w.layer.w, "Base.w", property(lambda self: 8.0)),
    "super's method": (lambda w: w.layer.parent_step(X), "Base.step", lambda self, x: -x),
    "super's overridden": (lambda w: w.layer.parent_step(X), "Middle.step", lambda self, x: -x),
    "super's value": (lambda w: w.layer.parent_step(X), "Base.gain", 5.0),
    "bases": (lambda w: w.layer.gain, "Layer.__bases__", two_bases),
    "truth": (lambda w: 1 if w.layer else 2, "Base.__bool__", lambda self: False),
    "in place": (lambda w: operator.iadd(w.layer, X), "Base.__iadd__", lambda self, x: -x),
    "getattr": (lambda w: getattr(w.layer, "z", 1), "Base.__getattr__", lambda self, name: 4),
    "init": (lambda w: w.Middle().gain, "Middle.__init__", lambda s: setattr(s, "gain", 6.0)),
    "new": (lambda w: w.Other().gain, "Other.__new__", namespace),
    "metaclass": (lambda w: w.Layer.scale, "Meta.scale", 5.0),
    "metaclass's call": (lambda w: w.Base().gain, "Meta.__call__", namespace),
    "attrgetter": (lambda w: operator.attrgetter("layer.gain")(w), "Base.gain", 5.0),
    "methodcaller": (lambda w: operator.methodcaller("rate")(w.layer), "Base.gain", 5.0),
    "subclasses": (lambda w: len(w.Other.__subclasses__()), "Layer.__bases__", two_bases),
    "getmembers": (lambda w: len(inspect.getmembers(w.Layer)), "Base.extra", 5.0),
    "format": (lambda w: float("{0.gain}".format(w.Layer)), "Base.gain", 5.0),  # noqa: UP030, UP032
    "callable": (lambda w: callable(w.layer), "Base.__call__", lambda self: 1),
    "subscript": (lambda w: w.Layer[int], "Base.gain", 5.0),
    "handle gains": (lambda w: attribute_or_one(w.handle), "handle.gain", 5.0),
    "handle's function": (lambda w: w.handle.act(X), "handle.act", np.cos),
    "handle hides a method": (lambda w: w.handle.step(X), "handle.step", np.cos),
    "handle's slot": (lambda w: w.slotted.gain, "slotted.gain", 5.0),
    "thread's own": (lambda w: attribute_or_one(w.local), "local.gain", 5.0),
    "getattribute": (lambda w: w.doubling.a + w.doubling.b, "Base.gain", 5.0),
    "enum member": (lambda w: attribute_or_one(w.Mode.FAST), "Mode.gain", 5.0),
    "compiled function": (lambda w: attribute_or_one(w.helper), "helper.gain", 5.0),
}


@pytest.mark.parametrize("calls", [1, 4], ids=["cold", "warm"])
@pytest.mark.parametrize(("use", "target", "value"), CASES.values(), ids=CASES)
def test_an_attribute_that_is_set_later(use, target, value, calls):
    w, compiled = world(), rlx.jit(lambda w, x: x * use(w), device="reference")
    before, (owner, name) = X * use(w), target.split(".")
    for _ in range(calls):
        assert_same(compiled(w, X), before)
    assert compiled.compilations == 1
    setattr(getattr(w, owner), name, value(w) if name == "__bases__" else value)
    assert not np.array_equal(X * use(w), before)
    assert_same(compiled(w, X), X * use(w))


def test_an_attribute_that_is_deleted_later():
    w, compiled = world(), rlx.jit(lambda w, x: x * w.layer.gain, device="reference")
    w.Layer.gain = 5.0
    for _ in range(4):
        compiled(w, X)
    del w.Layer.gain
    assert_same(compiled(w, X), X * 2)
    del w.Base.gain
    with pytest.raises(AttributeError, match="gain"):
        compiled(w, X)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(np, "sinc", np.cos), (math, "tau", 3.0), (builtins, "ascii", lambda x: "other")],
)
def test_a_library_that_is_patched_later(owner, name, value, monkeypatch):
    def f(x):
        return np.sinc(x / 4) * math.tau * len(ascii(1))

    compiled = rlx.jit(f, device="reference")
    for _ in range(4):
        compiled(X)
    monkeypatch.setattr(owner, name, value)
    assert_same(compiled(X), f(X))


def test_what_is_registered_later(monkeypatch):
    class Kind(abc.ABC):  # noqa: B024
        pass

    def f(x):
        return generic(x) * (1 + isinstance(x, Kind)) * len(sys.argv)

    monkeypatch.setattr(sys, "argv", ["program"])
    generic, compiled = functools.singledispatch(np.sin), rlx.jit(f, device="reference")
    for change in (
        lambda: Kind.register(np.ndarray),
        lambda: generic.register(np.ndarray, np.cos),
        lambda: sys.argv.append("--more"),
    ):
        for _ in range(4):
            compiled(X)
        change()
        assert_same(compiled(X), f(X))


def test_a_class_that_gains_an_attribute_in_the_call():
    def f(cls, x):
        if not hasattr(cls, "total"):
            cls.total = 0.0
        cls.total += x.sum()

    cls, compiled = world().Other, rlx.jit(f, device="reference")
    for _ in range(5):
        compiled(cls, X)
    assert cls.total == 30


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.Base.__dict__["gain"],
        lambda w: w.module.__dict__.get("gain"),
        lambda w: delattr(w.Base, "gain"),
        lambda w: setattr(w.helper, "calls", 1),
    ],
)
def test_what_cannot_be_followed_is_refused(use):
    with pytest.raises(rlx.Error):
        rlx.jit(use, device="reference")(world())
