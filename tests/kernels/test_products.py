"""Every form of a large product gives the same answer, and tuning chooses among them."""

import numpy as np
import pytest
from kernels.checks import assert_exact, graph_of
from runtime.schedules import GPUS

import rlx
from rlx import ir
from rlx.errors import DeviceError
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rlx.kernels import streaming
from rlx.kernels.binary import SM_90
from rlx.lower.gpu import blocking, products, target
from rlx.runtime.gpu import tuning
from rlx.runtime.registry import get_device

pytestmark = pytest.mark.parametrize("device", GPUS)


@pytest.fixture(autouse=True)
def small_products_count_as_large(monkeypatch, tmp_path):
    monkeypatch.setenv("RLX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(target, "MAX_FUSED_PRODUCT", 500)
    monkeypatch.setattr(target, "ONE_TILE", 4)
    monkeypatch.setattr(streaming, "PROCESSORS", 1)
    monkeypatch.setattr(products, "best_blocking", lambda *_: blocking.STREAMING["wide"])


def insist_on(name, monkeypatch):
    def only(nest, has_copy_engine):
        found = forms(nest, has_copy_engine=name in blocking.STREAMING)
        return {name: found[name]}

    forms = products.forms
    monkeypatch.setattr(products, "forms", only)


def whole(dtype, *shape):
    """Numbers whose products have exact sums, even in half precision."""
    return np.random.default_rng(sum(shape)).integers(-1, 2, shape).astype(dtype)


def assert_agrees(device, function, *arguments):
    """Also returns the names of the kernels."""
    compiled = rlx.jit(function, device=device)
    copies = [x.copy() for x in arguments]
    expected = rlx.jit(function, device="reference")(*copies)
    np.testing.assert_equal([compiled(*arguments), *arguments], [expected, *copies])
    return [kernel.name for kernel in compiled.explain(*arguments).kernels]


def accumulate(a, b, c):
    c += a @ b
    return c[0, 0] + 1


EPILOGUES = {
    "bias": (lambda a, b, c: np.maximum(a @ b + c[0], 0), (136, 72), (72, 320)),
    "transposed": (lambda a, b, c: a.T @ b.T * c, (72, 136), (320, 72)),
    "slices": (lambda a, b, c: a[2:, 8:] @ b[:72, :320] - c, (138, 80), (75, 328)),
    "both kept": (lambda a, b, c: (a @ b, a @ b + c), (136, 72), (72, 320)),
    "in place": (accumulate, (136, 72), (72, 320)),
}


@pytest.mark.parametrize("form", ["cublas", "fused", *blocking.STREAMING])
@pytest.mark.parametrize("name", EPILOGUES)
def test_forms(device, name, form, monkeypatch):
    insist_on(form, monkeypatch)
    function, *shapes = EPILOGUES[name]
    dtype = FLOAT16 if name == "slices" else BFLOAT16
    names = assert_agrees(device, function, *(whole(dtype, *x) for x in (*shapes, (136, 320))))
    assert ("cublas" if form == "cublas" else "matmul") in names


def over_layers(x, weights):
    for i in range(len(weights)):
        x = np.sign(x @ weights[i])
    return x


def until_large(x, w):
    while np.abs(x).max() < 100:
        x = x @ w
    return x


LAYOUTS = {
    "plain": (lambda a, b: a @ b, (50, 41), (41, 37)),
    "itself": (lambda a: (a.T @ a, a @ a.T), (50, 41)),
    "transposed result": (lambda a, b: (a @ b).T.copy(), (50, 41), (41, 37)),
    "batched": (lambda a, b: a @ b.swapaxes(1, 2), (3, 50, 41), (3, 37, 41)),
    "shared left": (lambda a, b: a @ b, (50, 41), (3, 41, 37)),
    "heads": (lambda a, b: a.swapaxes(1, 2) @ b, (2, 50, 3, 40), (2, 3, 40, 36)),
    "strided": (lambda a, b: a[::-1, ::2] @ b[::3], (50, 80), (120, 36)),
    "then softmax": (lambda a, b: (x := a @ b + 1) - x.max(1, keepdims=True), (50, 41), (41, 37)),
    "rolled loop": (over_layers, (48, 40), (70, 40, 40)),
    "while": (until_large, (48, 44), (44, 44)),
}


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
@pytest.mark.parametrize("name", LAYOUTS)
def test_library_layouts(device, name, dtype, monkeypatch):
    insist_on("cublas", monkeypatch)
    function, *shapes = LAYOUTS[name]
    names = assert_agrees(device, function, *(whole(dtype, *x) for x in shapes))
    assert "cublas" in names and "matmul" not in names


def test_a_freed_epilogue_joins_the_next_kernel(device, monkeypatch):
    insist_on("cublas", monkeypatch)
    function, *shapes = LAYOUTS["then softmax"]
    names = assert_agrees(device, function, *(whole(FLOAT32, *x) for x in shapes))
    assert names == ["cublas", "reduce"]


def test_half_operands_with_a_wide_result(device):
    a, b = whole(BFLOAT16, 48, 1024) * 3 + 1, whole(BFLOAT16, 1024, 40) + 2
    graph = graph_of(lambda a, b: ir.ops.matmul(a, b, dtype=FLOAT32, precision=None), a, b)
    assert_exact(graph, [a, b], device=device)


def test_library_calls_follow_their_arrays(device):
    compiled, w = rlx.jit(lambda a, b: a @ b), whole(FLOAT32, 41, 37)
    batches = [whole(FLOAT32, 50, 41) * scale for scale in range(12)]
    on_device, weights = rlx.device_put((batches, w), device)
    results = [compiled(x, weights) for x in on_device]
    np.testing.assert_array_equal([np.asarray(x) for x in results], [x @ w for x in batches])


def test_choices_and_schedules_are_remembered(device, monkeypatch):
    def race(options, pool):
        raced.extend(options)
        return real(options, pool)

    raced, real = [], tuning._race
    monkeypatch.setattr(tuning, "_race", race)
    monkeypatch.setattr(tuning, "ROUNDS", 1)
    driver = get_device(device).driver
    monkeypatch.setattr(driver, "target", driver.target or SM_90)
    a, b = whole(BFLOAT16, 48, 40), whole(BFLOAT16, 40, 40)
    for last in (np.negative, np.abs):

        def program(a, b, f=last):
            return f(np.sign(np.sign(a @ b) @ b) @ b @ b)

        assert_agrees(device, program, a, b)
    # Two products are alike, one has no epilogue, and only the last differs between the programs.
    assert len(raced) == 3
    monkeypatch.delattr(tuning, "plan_for_gpu")
    assert_agrees(device, program, a, b)


def test_a_form_that_does_not_fit_the_gpu_drops_out(device, monkeypatch):
    def load(kernels):
        if any(kernel.name == "matmul" for kernel in kernels):
            raise DeviceError("Too little shared memory.")
        return real(kernels)

    driver = get_device(device).driver
    real = driver.load
    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr(driver, "target", driver.target or SM_90)
    a, b = whole(BFLOAT16, 48, 40), whole(BFLOAT16, 40, 40)
    assert assert_agrees(device, lambda a, b: np.abs(a @ b), a, b) == ["cublas", "pointwise"]
