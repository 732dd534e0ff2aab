"""Large reductions and products with a vector, which the CPU lowering rearranges."""

import ml_dtypes
import numpy as np
import pytest

import rlx
from rlx.ir import Type
from rlx.ir.types import FLOAT64
from rlx.runtime.xla.memory import empty_at


def on_cpu(function):
    return rlx.jit(function, device="cpu")


@pytest.mark.parametrize(
    "shape, axes",
    [
        ((603, 21), 0),
        ((3, 2000), 0),
        ((2, 5003, 60), 1),
        ((37, 1003, 70), (0, 1)),
        ((5, 7, 11, 1, 12), (0, 2, 3)),
        ((9001, 3), 0),
        ((2, 10_000), 1),
        ((101, 2, 130), (0, 2)),
        ((3, 5, 1500), None),
    ],
)
def test_every_element_counts_once(shape, axes):
    def function(n, x):
        extremes = x.max(axes), np.minimum(x, 9).min(axes)
        return (n * 3).sum(axes), np.bitwise_xor.reduce(n, axes), (n > 998).any(axes), *extremes

    generator = np.random.default_rng(0)
    n, x = generator.integers(0, 1000, shape), generator.normal(size=shape)
    x.flat[1234] = np.nan
    for got, want in zip(on_cpu(function)(n, x), function(n, x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_transposed_arrays():
    def function(x):
        centred = x[0] - x[0].T.mean(1)
        return x.transpose(2, 0, 1).sum(2), centred @ centred.T, centred.T @ centred

    x = np.random.default_rng(0).integers(0, 99, (2, 512, 300)).astype(np.float64)
    for got, want in zip(on_cpu(function)(x), function(x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.native
def test_long_scans():
    def function(x, n):
        parity = np.logical_xor.accumulate(n > 0)
        return x.cumsum(1), np.maximum.accumulate(x[0]), n.cumsum(dtype=np.int8), parity

    generator = np.random.default_rng(0)
    arguments = generator.normal(size=(2, 9000)), generator.integers(-99, 99, 9000)
    for got, want in zip(on_cpu(function)(*arguments), function(*arguments), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_long_sums_stay_accurate():
    def function(x):
        return x.sum(), x[1:].reshape(-1, 2).sum(0), x[:70_000].astype(np.float16).sum()

    x = np.full(9_000_001, 0.1, np.float32)
    whole, columns, half = on_cpu(function)(x)
    np.testing.assert_allclose(whole, 900_000, rtol=2e-6)
    np.testing.assert_allclose(columns, 450_000, rtol=1e-4)  # NumPy's are off by several percent.
    np.testing.assert_allclose(half, 7000, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
@pytest.mark.native
def test_a_computed_matrix_is_never_stored(dtype):
    def function(w, left, right):
        return left @ w, w @ right, w.T @ left, (2 * w).astype(np.float32) @ right

    generator = np.random.default_rng(0)
    w = generator.integers(-9, 9, (701, 900)).astype(dtype)
    arguments = w, *(generator.integers(-9, 9, size).astype(np.float32) for size in w.shape)
    for got, want in zip(on_cpu(function)(*arguments), function(*arguments), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert on_cpu(function).explain(*arguments).arena_bytes < w.size


def test_products_with_a_ragged_block_of_columns():
    def function(a):
        products = np.zeros((a.shape[1],) * 2)
        for i in range(a.shape[1]):
            products[i, i:] = a[:, i] @ a[:, i:]
        return products

    a = np.random.default_rng(0).random((70, 150))
    np.testing.assert_allclose(on_cpu(function)(a), function(a), rtol=1e-13)


@pytest.mark.native
def test_a_loop_reads_an_unaligned_array_where_it_lies():
    rows = np.array([7, 0, 199])

    def function(a):
        found = np.zeros((len(a), 4))
        for i in range(len(a)):
            found[i] = a[i, i], a[i, i:].sum(), a[i, ::-2][5], a[rows - i, rows].sum()
        return found

    a = np.random.default_rng(0).random(200 * 200 + 1)[1:].reshape(200, 200)
    np.testing.assert_allclose(on_cpu(function)(a), function(a), rtol=1e-13)
    report = on_cpu(function).explain(a)
    assert report.arena_bytes < a.nbytes // 4


@pytest.mark.parametrize("offset", [0, 1, 8])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.native
def test_one_matrix_serves_a_library_a_gather_and_a_loop(offset, order):
    def function(w, rows):
        x = (w[rows] @ w.T)[0] % 3
        for _ in range(20):
            x = (x @ w % 3) @ w.T % 3
        return x

    w = empty_at(8 * offset, Type(FLOAT64, (1003 * 600,))).reshape(1003, 600, order=order)
    w[...] = np.random.default_rng(0).integers(-9, 9, w.shape)
    rows = np.array([5, 1002])
    np.testing.assert_array_equal(on_cpu(function)(w, rows), function(w, rows))
    assert on_cpu(function).explain(w, rows).arena_bytes < w.nbytes // 2
