"""Objects that rlx cannot look inside never go stale, and neither do bound methods."""

import collections
import configparser
import io
import queue
import types

import numpy as np
import pytest
import scipy.interpolate
import scipy.sparse
import scipy.stats
from oracle import assert_same

import rlx

X = np.arange(3.0)


def parser():
    made = configparser.ConfigParser()
    made["fit"] = {"rate": "2"}
    return made


def sparse():
    return scipy.sparse.csr_array(np.eye(3))


def spline():
    return scipy.interpolate.CubicSpline(X, X**2)


TABLE = {"a": 1.0}
#: How each is made, how it is used, and how it is changed between calls.
OBJECTS = {
    "method": (parser, lambda o: float(o.get("fit", "rate")), lambda o: o.set("fit", "rate", "3")),
    "item": (parser, lambda o: float(o["fit"]["rate"]), lambda o: o.set("fit", "rate", "3")),
    "membership": (parser, lambda o: "new" in o, lambda o: o.add_section("new")),
    "length": (parser, len, lambda o: o.add_section("new")),
    "iteration": (parser, lambda o: sum(len(x) for x in o), lambda o: o.add_section("new")),
    "call": (spline, lambda o: o(0.5), lambda o: o.c.fill(1)),
    "sparse": (sparse, lambda o: o.toarray(), lambda o: o.data.fill(2)),
    "operator": (sparse, lambda o: (o * 2).sum(), lambda o: o.data.fill(2)),
    "distribution": (
        lambda: scipy.stats.norm(loc=1),
        lambda o: o.ppf(0.9),
        lambda o: o.kwds.update(loc=5),
    ),
    "polynomial": (
        lambda: np.polynomial.Polynomial([1.0, 2.0]),
        lambda o: o(2.0),
        lambda o: o.coef.fill(3),
    ),
    "truth": (collections.UserList, lambda o: 1 if o else 2, lambda o: o.append(0)),
    "proxy": (
        lambda: types.MappingProxyType(TABLE),
        lambda o: o["a"],
        lambda o: TABLE.update(a=TABLE["a"] + 1),
    ),
    "view": (TABLE.values, sum, lambda o: TABLE.update(a=TABLE["a"] + 1)),
    "lock": (queue.Queue, lambda o: o.qsize(), lambda o: o.put(0)),
    "dot": (lambda: np.eye(3).dot, lambda o: o(X), lambda o: o.__self__.fill(2)),
    "get": (lambda: {"a": 1.0}.get, lambda o: o("b", 2.0), lambda o: o.__self__.update(b=5.0)),
}


@pytest.mark.parametrize(("make", "use", "change"), OBJECTS.values(), ids=OBJECTS)
def test_a_change_between_calls_is_seen(make, use, change):
    def f(x, thing):
        return x * use(thing)

    compiled, thing = rlx.jit(f, device="reference"), make()
    before = f(X, thing)
    for _ in range(4):
        assert_same(compiled(X, thing), before)
    assert compiled.compilations <= 2  # Its first use may fill a cache.
    change(thing)
    assert not np.array_equal(f(X, thing), before)
    assert_same(compiled(X, thing), f(X, thing))


def test_an_object_that_is_only_held_is_not_watched():
    state = types.SimpleNamespace(scale=X, matrix=sparse(), fit=spline())
    compiled = rlx.jit(lambda s: s.scale * s.matrix.data, device="reference")
    for value in range(3):
        state.fit.c[...] = state.matrix.data[...] = value
        assert_same(compiled(state), X * value)
    assert compiled.compilations == 1


def test_a_use_that_changes_the_object_happens_on_every_call():
    @rlx.jit(device="reference")
    def f(x, waiting, log):
        log.put("once")
        return x * waiting.get()

    waiting, log = queue.Queue(), queue.Queue()
    for value in range(3):
        waiting.put(value)
    assert_same([f(X, waiting, log) for _ in range(3)], [X * value for value in range(3)])
    assert list(log.queue) == ["once"] * 3


def test_such_a_use_happens_only_on_the_path_taken():
    @rlx.jit(device="reference")
    def f(x, log):
        if x[0] > 0:
            log.put("positive")

    f(X, log := queue.Queue()), f(X + 1, log)
    assert list(log.queue) == ["positive"]


def test_printing_to_an_object_compiles_once():
    compiled, log = rlx.jit(lambda x, log: print(x[1], file=log), device="reference"), io.StringIO()
    compiled(X, log), compiled(X * 2, log)
    assert (log.getvalue(), compiled.compilations) == ("1.0\n2.0\n", 1)


def test_a_bound_method_changes_the_callers_container():
    compiled, log = rlx.jit(lambda x, append: append(x.sum()), device="reference"), []
    compiled(X, log.append), compiled(X * 2, log.append)
    assert log == [3, 6]
