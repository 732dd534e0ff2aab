"""Work that depends only on weights is done once, and is never stale."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlx
from rlx.api.calls.hoisting import Hoisted

X = np.arange(8, dtype=np.float32).reshape(2, 4)
W = np.arange(12, dtype=np.float32).reshape(4, 3)
SCALE = np.full((4, 3), 0.5, np.float32)


def scaled(w, scale, x):
    return x @ (w * scale)


def double(w):
    w *= 2


@pytest.fixture
def prepared(monkeypatch):
    """A weak reference to the first result of each run of a `prepare` graph."""
    runs, create = [], Hoisted.__init__

    def watch(self, *args):
        create(self, *args)
        run = self.prepare.run

        def counted(operands, resident):
            results = run(operands, resident=resident)
            runs.append(weakref.ref(results[0]))
            return results

        self.prepare.run = counted

    monkeypatch.setattr(Hoisted, "__init__", watch)
    return runs


def test_jit_prepares_again_only_after_a_write_or_another_weight(device, prepared):
    f = rlx.jit(scaled, params=(0, "scale"))
    w, scale = rlx.device_put((W, SCALE), device)
    for x in (X, X + 1, X):
        np.testing.assert_array_equal(f(w, scale, x), scaled(W, SCALE, x))
    assert len(prepared) == 1
    rlx.jit(double)(w)
    for _ in range(2):
        np.testing.assert_array_equal(f(w, scale, X), scaled(2 * W, SCALE, X))
    assert len(prepared) == 2
    np.testing.assert_array_equal(f(rlx.device_put(-W, device), scale, X), scaled(-W, SCALE, X))
    assert (len(prepared), f.compilations) == (3, 1)


def test_a_new_weight_at_an_old_address_is_new(device):
    f, scale = rlx.jit(scaled, params=(0, 1)), rlx.device_put(SCALE, device)
    for i in range(6):
        found = np.asarray(f(rlx.device_put(W + i, device), scale, X))
        np.testing.assert_array_equal(found, scaled(W + i, SCALE, X))


def test_dropping_a_weight_frees_it_and_what_was_prepared(device, prepared):
    f = rlx.jit(scaled, params=(0, 1))
    w, scale = rlx.device_put((W, SCALE), device)
    f(w, scale, X)
    weight = weakref.ref(w.buffer)
    assert prepared[0]() is not None
    del w
    gc.collect(1)
    assert weight() is None and prepared[0]() is None


def test_nothing_is_hoisted_from_a_weight_that_the_call_writes(device, prepared):
    def step(scale, w, x):
        y = x @ (w * np.sqrt(scale))
        w += 1
        return y

    f, plain = rlx.jit(step, params=(0, 1)), W.copy()
    scale, w = rlx.device_put((SCALE * 8, W), device)
    for _ in range(3):
        np.testing.assert_array_equal(f(scale, w, X), step(SCALE * 8, plain, X))
    np.testing.assert_array_equal(w, plain)
    assert len(prepared) == 1


def test_numpy_weights_are_never_cached_and_explain_says_so(device, prepared):
    f, w = rlx.jit(scaled, device=device, params=(0, 1)), W.copy()
    f(w, SCALE, X)
    w += 1
    np.testing.assert_array_equal(f(w, SCALE, X), scaled(w, SCALE, X))
    assert not prepared
    assert "`rlx.device_put` `w`, `scale`" in str(f.explain(w, SCALE, X))
    report = f.explain(*rlx.device_put((w, SCALE), device), X)
    assert not report.advice and "multiply" not in report.graph.op_counts()
    assert "Only when a parameter changes (w, scale)" in report.lowered


def test_no_advice_is_given_where_nothing_could_be_hoisted():
    assert not rlx.jit(lambda w, x: x @ w, device="reference", params=0).explain(W, X).advice


def test_threads_with_their_own_weights_get_their_own_answers(device):
    f, scale = rlx.jit(scaled, params=(0, 1)), rlx.device_put(SCALE, device)

    def work(i):
        w = rlx.device_put(W + i, device)
        return [np.asarray(f(w, scale, X)) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        for i, found in enumerate(pool.map(work, range(4))):
            np.testing.assert_array_equal(found, [scaled(W + i, SCALE, X)] * 5)


def test_a_weight_listed_by_position_may_be_passed_by_keyword(prepared):
    w, scale = rlx.device_put((W, SCALE), "reference")
    rlx.jit(scaled, params=(0, 1))(x=X, w=w, scale=scale)
    assert len(prepared) == 1


@pytest.mark.parametrize("params", ["weights", 3, -1, (0, "scales")])
def test_params_must_be_arguments_of_the_function(params):
    with pytest.raises(rlx.Error, match=r"(?s)`params` lists .*no such argument.*\(w, scale, x\)"):
        rlx.jit(scaled, params=params)
