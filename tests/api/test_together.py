"""What happens where two features meet."""

import dataclasses
import os
import pickle
import threading
import traceback
import types
import warnings

import numpy as np
import pytest
from oracle import assert_same

import rlx

X = np.arange(3.0)


@pytest.fixture(autouse=True)
def on_the_reference_device(monkeypatch, tmp_path):
    monkeypatch.setenv("RLX_DEVICE", "reference")
    monkeypatch.chdir(tmp_path)


def pick(x, i):
    return x[i]


def test_equal_callables_keep_their_own_gradients():
    @dataclasses.dataclass(frozen=True)
    class Layer:
        name: str
        w: np.ndarray = dataclasses.field(compare=False)

        def __call__(self, x):
            return (self.w * x).sum()

    for scale in range(3):
        assert_same(rlx.grad(Layer("first", scale * X))(X), scale * X)


def test_nested_transforms_of_a_new_lambda_compile_once():
    for _ in range(3):
        slopes = rlx.vmap(rlx.grad(lambda x: x * x), in_axes=[0])
        assert_same(slopes(X), 2 * X)
    assert slopes.compilations == 1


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


@pytest.mark.parametrize("copy", [rlx.device_put, rlx.stop_gradient])
@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("place", [np.array, rlx.device_put])
def test_what_copies_in_python_copies_in_compiled_code(copy, dtype, place):
    def bump(x):
        y = copy(x)
        y += 1

    plain, compiled = place(X.astype(dtype)), place(X.astype(dtype))
    bump(plain)
    rlx.jit(bump)(compiled)
    assert compiled.tolist() == plain.tolist()
    assert plain[0] == (copy is place)


def test_an_array_outlives_the_failure_of_a_call_that_wrote_it(device):
    @rlx.jit
    def step(w, i):
        w[0] += 1
        return w[i]

    w = rlx.device_put(X, device)
    bad = step(w, np.int64(7))
    for unreadable in (bad, bad, w, bad + 1):
        with pytest.raises(IndexError):
            np.asarray(unreadable)
    assert w.tolist() == [1, 1, 2]

    with pytest.raises(IndexError):
        float(step(w, np.int64(7)))
    assert float(step(w, np.int64(0))) == 3


def test_results_have_numpys_memory_order():
    def results(x):
        return (x + 1).T, np.asfortranarray(x * 2), (x + 2).transpose(1, 0, 2), (x + 3).T[None]

    x = np.arange(24.0).reshape(2, 3, 4)
    for got, want in zip(rlx.jit(results)(x), results(x)):
        assert_same(got, want)
        assert got.squeeze().strides == want.squeeze().strides


@dataclasses.dataclass
class Model:
    w: np.ndarray
    heads: int = 2
    mask: np.ndarray = None
    steps: int = 0

    def loss(self):
        self.steps += 1
        return (self.w[: self.heads].reshape(self.heads) ** 3).sum()


def test_the_integers_of_a_model_have_no_gradient():
    model = Model(X + 1, mask=X > 0)
    for _ in range(3):
        assert_same(rlx.grad(Model.loss)(model), Model(np.array([3.0, 12, 0]), None, None, None))
    assert model.steps == 3
    direction = Model(np.ones(3), None, None, None)
    assert rlx.jvp(Model.loss, (model,), (direction,)) == (9, 15)
    assert rlx.hvp(Model.loss, model, direction).w.tolist() == [6, 12, 0]
    with pytest.raises(rlx.Error, match="no derivative"):
        rlx.grad(Model.loss)(Model(np.arange(3)))


def test_jax_sees_an_object_change():
    f, model = rlx.to_jax(lambda model: model.w[: model.heads].sum()), Model(X)
    assert f(model) == 1
    model.w = X + 1
    assert f(model) == 3
    model.heads = 3
    assert f(model) == 6


def test_the_warning_names_the_part_that_keeps_changing():
    @rlx.jit
    def log(state):
        state["model"].mask.append(np.zeros(state["model"].heads))

    model = Model(X, mask=[])
    with pytest.warns(UserWarning, match=r"structure of `state\['model'\].mask` ") as caught:
        for _ in range(12):
            log({"model": model})
    assert caught[0].filename == __file__

    zeros = rlx.jit(lambda model: np.zeros(model.heads))
    with pytest.warns(UserWarning, match=r"value of `model\.heads` "):
        for model.heads in range(12):
            zeros(model)


def failed():
    return rlx.jit(pick)(rlx.device_put(X), np.int64(7))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: float(failed()), IndexError, "7"),
        (lambda: repr(failed()), IndexError, "7"),
        (lambda: rlx.block_until_ready(failed()), IndexError, "7"),
        (lambda: rlx.device_put(X)[7], IndexError, "7"),
        (lambda: rlx.device_put(X) + np.ones(4), ValueError, "broadcast"),
        (lambda: rlx.Array(X), TypeError, "device_put"),
        (lambda: rlx.jit(pick).trace(X, 7), IndexError, "7"),
        (lambda: rlx.jit(pick).explain(X, 7), IndexError, "7"),
        (lambda: rlx.jit(pick).profile(X, np.int64(7)), IndexError, "7"),
        (lambda: rlx.jit(lambda x: rlx.jit(abs).explain(x))(X), rlx.Error, "outside"),
        (lambda: rlx.jit(lambda x: x.reshape)(X), rlx.Error, "cannot leave"),
        (lambda: rlx.Session().compile(rlx.jit(abs).trace(X)).run(), rlx.Error, "not been fed"),
        (lambda: rlx.save(abs, "absent/f.rlx", X), FileNotFoundError, "absent/f.rlx"),
        (lambda: rlx.load("absent.rlx"), FileNotFoundError, "absent.rlx"),
        (lambda: rlx.vmap(pick)(X, 2), np.exceptions.AxisError, "`i`.*in_axes"),
        (lambda: rlx.vmap(pick)(X, i=[X[1:]]), ValueError, r"3 in `x` and 2 in `i\[0\]`"),
    ],
)
def test_errors_are_clear_and_show_only_the_users_frames(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert set(files[: -1 if error is TypeError else None]) == {__file__}


def test_what_could_not_be_loaded_is_not_saved():
    def warns(x):
        if x[0] < 0:
            warnings.warn("negative", stacklevel=1)

    model = Model(X)
    model.mask = [model]
    with pytest.raises(rlx.Error, match=r"(?s)warning.*negative"):
        rlx.save(warns, "f.rlx", X)
    with pytest.raises(rlx.Error, match="holds itself"):
        rlx.save(Model.loss, "f.rlx", model)
    for name in ("a-b", "class", "arg0"):
        with pytest.raises(rlx.Error, match=f"called '{name}'"):
            rlx.save(lambda *args, **kwargs: args[0], "f.rlx", X, **{name: X})
    assert not os.listdir()


def test_saving_again_keeps_a_files_permissions_and_links():
    rlx.save(np.sin, "f.rlx", X)
    os.chmod("f.rlx", 0o600)
    os.symlink("f.rlx", "latest é")
    rlx.save(np.cos, "latest é", X)
    assert os.stat("f.rlx").st_mode & 0o777 == 0o600
    assert_same(rlx.load("f.rlx")(X), np.cos(X))


@rlx.custom_jvp
def double(x):
    return 2 * x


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


def test_caches_are_cleared_while_threads_compile():
    shared, results = rlx.jit(lambda x: x + 1), []

    def work():
        for size in range(20):
            results.append(rlx.jit(np.sum)(shared(np.ones(size % 4))) == size % 4 * 2)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    rlx.clear_caches()
    for thread in threads:
        thread.join()
    assert results == [True] * 60


def test_standard_error_may_be_any_object_that_writes(monkeypatch):
    monkeypatch.setattr("sys.stderr", types.SimpleNamespace(write=len))
    assert_same(rlx.jit(np.sin)(X), np.sin(X))


def test_a_check_looks_inside_an_object_that_converts_to_an_array():
    class Field(Model):
        def __array__(self, dtype=None, copy=None):
            return self.w

    assert rlx.check(lambda field: field.w.sum(), Field(X)) == 3
