"""Generated kernels compute what the reference device does."""

import numpy as np
import pytest
from ir.samples import SAMPLES, assert_matches
from kernels.checks import assert_exact, graph_of, run, shrink_thresholds
from kernels.programs import gelu, kept, layer_norm, softmax, stencil_step, total
from kernels.random_graphs import random_program
from oracle import agree
from runtime.schedules import GPUS

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rlx.lower.gpu import prepare

pytestmark = pytest.mark.parametrize("device", GPUS)


@pytest.fixture(params=["full", "miniature"])
def thresholds(request, monkeypatch):
    if request.param == "miniature":
        shrink_thresholds(monkeypatch)


def whole(dtype, *shape):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(FLOAT32)


def assert_close(device, function, *arguments):
    graph = graph_of(function, *arguments)
    for got, want in zip(run(graph, arguments, device=device), ir.evaluate(graph, arguments)):
        assert_matches(got, want)


def assert_same(device, function, *arguments, writes=None):
    assert_exact(graph_of(function, *arguments), arguments, writes, device)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_op(device, name):
    sample = SAMPLES[name]
    sample.check(run(sample.graph, sample.arguments, device=device))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(device, seed, monkeypatch):
    if seed % 4:
        shrink_thresholds(monkeypatch)
    graph, arguments, writes = random_program(seed)
    assert_exact(graph, arguments, writes, device)


@pytest.mark.parametrize("shape", [(5, 70), (1, 90), (33, 9), (3, 7, 12)])
def test_dependent_reductions(device, thresholds, shape):
    assert_close(device, lambda x: [softmax(x), softmax(x, 0), gelu(layer_norm(x))], normal(*shape))


@pytest.mark.parametrize("shape", [(70, 40), (3, 700), (1, 90)])
def test_rows_with_lengths_of_their_own(device, thresholds, shape):
    def sums(x, lengths):
        columns = np.arange(x.shape[1])
        is_there, is_below = columns < lengths[:, None], columns <= np.arange(len(x))[:, None]
        most = np.where(is_there, x, -np.inf).max(1)
        return np.where(is_there, x, 0).sum(1), most, np.where(is_below, x, 1).prod(1)

    lengths = np.arange(shape[0]) * 37 % (shape[1] + 9) - 3
    agree(sums, (normal(*shape).astype(FLOAT64), lengths), device=device)


@pytest.mark.parametrize("shape", [(40_000,), (2, 20_001), (5000, 3), (4200, 64)])
def test_long_axes(device, shape):
    def along_each(x):
        yield from (x - kept(x, axis) for axis in range(x.ndim))
        yield ops.scan(x, combine=ops.add, axis=int(np.argmax(shape)))

    assert_same(device, along_each, whole(FLOAT32, *shape))


def test_row_and_column_sums_in_one_pass(device, thresholds):
    assert_same(device, lambda x: [(y := x * kept(x, 1)), total(y, 0)], whole(FLOAT32, 45, 12))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("sizes", [(70, 50, 45), (9, 2100, 20), (300, 17, 33)], ids=str)
def test_products_on_tensor_cores(device, dtype, sizes):
    m, k, n = sizes

    def fused(a, b, bias):
        wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
        product = ops.matmul(a + 1, ir.move_axis(b, 1, 2), dtype=wide, precision=None)
        return ops.maximum(product + ir.astype(bias, wide), 0)

    assert_same(device, fused, whole(dtype, 2, m, k), whole(dtype, 2, n, k), whole(dtype, n))


def test_unaligned_half_products(device, monkeypatch):
    shrink_thresholds(monkeypatch)
    arrays = whole(BFLOAT16, 21, 19), whole(BFLOAT16, 21, 27)
    assert_same(device, lambda a, b: ir.transpose(a, (1, 0)) @ b, *arrays)


def test_float32_products_keep_every_bit(device):
    a = (1 + np.arange(64 * 64).reshape(64, 64) * 2.0**-23).astype(FLOAT32)
    assert_same(device, lambda a, b: a @ b, a, np.eye(64, dtype=FLOAT32))


@pytest.mark.parametrize("extent", [-1, 0, 37, 1 << 40])
def test_ragged_products(device, thresholds, extent):
    def ragged(a, b, n):
        a, b = (
            ops.where(ir.positions(a.shape, 1) < n, a, 0),
            ops.where(ir.positions(b.shape, 0) < n, b, 0),
        )
        return a @ b, a @ ir.slice_axis(b, 1, 0, 1)

    assert_same(device, ragged, whole(FLOAT32, 20, 200), whole(FLOAT32, 200, 20), np.array(extent))


@pytest.mark.parametrize("shape", [(3, 129), (700,)])
def test_long_sorts_are_stable(device, shape):
    x = whole(FLOAT32, *shape)
    x[..., ::7], x[..., 1::9] = np.nan, -0.0
    assert_same(device, ops.argsort, x)


@pytest.mark.parametrize("trips", [0, 1, 4, 5])
@pytest.mark.parametrize("is_counted", [True, False])
def test_loops_that_swap_buffers(device, thresholds, trips, is_counted):
    def loops(a, b, n):
        def rotate(trip, a, b):
            return b, stencil_step(trip, a - b)[0]

        limit = trips if is_counted else n
        return *ir.repeat(limit, rotate, [a, b]), *ir.repeat(limit, stencil_step, [a])

    arrays = whole(FLOAT64, 9, 8), whole(FLOAT64, 9, 8)[::-1]
    assert_same(device, loops, *arrays, np.array(trips), writes={0: 0})


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_a_recomputed_value_equals_its_own_maximum(device, dtype):
    def hits(x):
        y = x * x + x / kept(x * x, 0)
        return total(ops.equal(y, kept(y, 0, ops.maximum)), 0, ops.bitwise_or)

    for size in (3000, 30_000):
        x = normal(size).astype(dtype)
        assert run(graph_of(hits, x), [x], device=device)[0]


@pytest.mark.parametrize("op", [ops.tanh, ops.exp], ids=str)
def test_own_transcendentals_are_within_a_few_ulp(device, op):
    tame = np.concatenate([np.geomspace(1e-30, 1, 5000), np.linspace(0, 87, 20_000)])
    x = np.concatenate([tame, [200, 1e10, 3e38, np.inf, np.nan]]).astype(FLOAT32)
    x = np.concatenate([x, -x])
    (got,) = run(graph_of(op, x), [x], device=device)
    np.testing.assert_array_max_ulp(got, op.reference(x.astype(FLOAT64)).astype(FLOAT32), 3)


@pytest.mark.parametrize("shape", [(768, 40), (200, 50), (3000, 16)])
def test_a_vector_times_a_matrix(device, shape):
    assert_same(
        device, lambda x, w: (x - 1) @ w, whole(FLOAT32, 1, shape[0]), whole(FLOAT32, *shape)
    )


def test_division_by_a_shared_number_is_exact(device):
    x, y = normal(64, 500), normal(64, 1)
    x[:, :4], y[:4, 0] = [0, -np.inf, np.nan, 1e30], [0, np.inf, np.nan, -1e-30]
    assert_same(device, lambda x, y: [x / y, x / 49], x, y)


def test_zero_beats_nan_in_a_long_sum(device, thresholds):
    a, b = whole(FLOAT32, 6, 5000), whole(FLOAT32, 5000)
    a[1, b == 0], a[2, :] = np.inf, np.nan

    def sums(a, b):
        return total(-ops.scale(a, b), 1), total(ops.scale(ir.slice_axis(a, 0, 1, 1), b), 1)

    assert_same(device, sums, a, b)


def test_carries_that_start_equal_stay_apart(device):
    def previous_trip(n):
        return ir.repeat(4, lambda trip, before, now: [now, trip], [n, n])

    assert_same(device, previous_trip, np.array(-4))


@pytest.mark.parametrize("combine", [ops.add, ops.maximum, ops.minimum])
@pytest.mark.parametrize("dtype", [FLOAT32, np.dtype("i1"), np.dtype("i8")])
def test_many_updates_of_a_small_table(device, thresholds, combine, dtype):
    def update(table, rows, places):
        return ops.scatter(table, rows, places, combine=combine, unique=False)

    count = 200 if prepare.MIN_UPDATES < 200 else prepare.MIN_UPDATES
    places = np.random.default_rng(0).integers(-1, 6, (2, count // 2))
    assert_same(device, update, whole(dtype, 5, 2), whole(dtype, *places.shape, 2), places)


def test_reading_places_before_one_value_is_stored_to_them(device, thresholds):
    def visit(seen, numbers):
        places = numbers % 7
        mark = ir.full(ir.Type(seen.dtype, places.shape), 9)
        return ops.gather(seen, places), ops.scatter(seen, mark, places, combine=None, unique=False)

    assert_same(device, visit, whole(FLOAT32, 7), np.arange(3000), writes={1: 0})


def test_narrow_integers_and_indices(device):
    """On Hopper they are added and compared in pairs."""

    def function(a, b):
        padded = np.pad(a + a.sum(0, keepdims=True), (1, 2))
        return (
            padded,
            np.sort(np.sign(a), 2),
            np.maximum(np.minimum(b, 2), 0) - 1,
            np.maximum(b, -b),
        )

    agree(function, (whole(np.int8, 1, 7, 5), whole(np.int16, 64, 64)), device=device)
