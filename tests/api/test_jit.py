"""A compiled function as an object: its results, its warnings, and being copied or pickled."""

import pickle

import numpy as np
import pytest
from api.networks import Network
from oracle import assert_same

import rlx

X = np.arange(3.0)


def pick(x, i):
    return x[i]


@pytest.mark.usefixtures("reference_by_default")
def test_a_compiled_function_in_a_tree_keeps_its_device_and_its_code():
    class Model:
        def __init__(self):
            self.calls, self.f = 0, rlx.jit(lambda x: x + 1, device="cpu")

        @rlx.jit
        def step(self, x):
            self.calls += 1
            return self.f(x)

    model = Model()
    model.f(X)
    model.step(X)
    for f in model.f, rlx.device_put(model).f:
        assert f.compilations == 1 and f.explain(X).device == "cpu" and f.compilations == 1


@pytest.mark.usefixtures("reference_by_default")
def test_results_have_numpys_memory_order():
    def results(x):
        return (x + 1).T, np.asfortranarray(x * 2), (x + 2).transpose(1, 0, 2), (x + 3).T[None]

    x = np.arange(24.0).reshape(2, 3, 4)
    for got, want in zip(rlx.jit(results)(x), results(x)):
        assert_same(got, want)
        assert got.squeeze().strides == want.squeeze().strides


@pytest.mark.usefixtures("reference_by_default")
def test_the_warning_names_the_part_that_keeps_changing():
    @rlx.jit
    def log(state):
        state["model"].mask.append(np.zeros((1,) * len(state["model"].mask)))

    model = Network(X, mask=[])
    with pytest.warns(UserWarning, match=r"structure of `state\['model'\].mask` ") as caught:
        for _ in range(12):
            log({"model": model})
    assert caught[0].filename == __file__

    zeros = rlx.jit(lambda model: (0,) * model.heads)
    with pytest.warns(UserWarning, match=r"value of `model\.heads` "):
        for model.heads in range(12):
            zeros(model)


@rlx.custom_jvp
def double(x):
    return 2 * x


@pytest.mark.usefixtures("reference_by_default")
def test_what_a_process_pool_sends_can_be_pickled():
    rlx.save(pick, "f.rlx", X, 0)
    loaded = rlx.load("f.rlx")
    assert pickle.loads(pickle.dumps(rlx.grad(loaded)))(X, i=1).tolist() == [0, 1, 0]
    assert pickle.loads(pickle.dumps(double)) is double

    x = np.ones(4)
    with pytest.raises(rlx.Error, match="shares memory") as caught:
        rlx.jit(lambda parts: parts[0].fill(0))([x[1:], x[:2]])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is caught.type and str(copy) == str(caught.value)
