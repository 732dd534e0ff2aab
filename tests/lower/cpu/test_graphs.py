"""What the CPU lowering does for speed must change no answer."""

import numpy as np
import pytest
from ir.samples import SAMPLES, assert_matches, random
from oracle import assert_same

import rlx
from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import BFLOAT16, FLOAT32, FLOAT64, INT64
from rlx.passes import optimize
from rlx.runtime.registry import get_device


def graph_of(function, *arrays):
    return optimize(ir.build(function, [Type(x.dtype, x.shape) for x in arrays]))


def check(function, *arrays, backend="native"):
    graph = graph_of(function, *arrays)
    executable = get_device("cpu", backend).compile(graph, {})
    results = executable.run(arrays, resident=False)
    for got, want in zip(results, ir.evaluate(graph, arrays), strict=True):
        assert_matches(got, want)
    return executable


@pytest.mark.parametrize("name", ["scatters-f32", "matmuls-bf16", "scans-f64", "gathers-bool"])
def test_native_loops_run_every_kind_of_step(name):
    sample = SAMPLES[name]

    def function(count, *arguments):
        def step(trip, *_):
            # Choosing by the trip keeps the steps from being moved out of the loop.
            given = [ops.where(trip % 2 < 1, ir.zeros(x.type), x) for x in arguments]
            return ir.inline(sample.graph, given)

        return ir.repeat(count, step, list(map(ir.zeros, sample.graph.output_types)))

    executable = check(function, np.array(2), *sample.arguments)
    assert not executable.report().host_steps


@pytest.mark.parametrize("ties", [False, True])
def test_large_sorts(ties):
    x = random(FLOAT64, 30, 70)
    if ties:
        x = np.where(x > 1, np.nan, x.round(1))

    def function(x):
        rows, columns = (ir.positions(x.shape, axis) for axis in (0, 1))
        down = ir.transpose(ops.argsort(ir.transpose(x, (1, 0))), (1, 0))
        order = ops.argsort(x)
        sorts = ops.gather(x, rows, order), ops.gather(x, down, columns)
        return [order, *sorts, ops.gather(-x, rows, order)]

    assert [x.name for x in check(function, x).report().islands].count("sort") == 2


def test_large_matrices_are_read_where_they_lie():
    stack = random(FLOAT64, 2, 400, 400)[:, ::-1] / 20
    table, squared, x = (
        random(FLOAT64, 500, 400),
        random(FLOAT64, 400, 400),
        random(FLOAT64, 2, 400),
    )

    def function(stack, table, squared, x, rows):
        def layer(trip, x):
            weights = ir.reshape_to(ir.slice_axis(stack, 0, trip, 1), (400, 400))
            turned = ir.transpose(weights, (1, 0))
            (x,) = ir.cond(trip > 0, lambda: [x @ weights], lambda: [x @ turned])
            return [x @ weights + ir.slice_axis(table, 0, trip, 1)]

        return [*ir.repeat(2, layer, [x]), ops.gather(table, rows), x @ squared, squared * squared]

    executable = check(function, stack, table, squared, x, np.array([3, -1, 499]))
    assert executable.report().arena_bytes < squared.nbytes // 4


def ragged(x, start, length, step=1):
    """The rows of `x` from `start` on, padded, and which of them exist."""
    zeros, steps = [ir.index(0)] * (x.ndim - 1), (step,) + (1,) * (x.ndim - 1)
    block = ops.window(x, start, *zeros, shape=x.shape, steps=steps, overhang=True)
    return block, ir.positions(x.shape, 0) < length, ([start, *zeros], steps)


def masked_work(x, a, start, length):
    (part, inside, _), (back, _, _) = ragged(x, start, length), ragged(x, start + 60, length, -2)
    rows, present, (corner, steps) = ragged(a, start, length)
    products = ops.where(inside, ops.sin(part) * back, 0)
    yield ops.reduce(products, combine=ops.add, axes=(0,))
    yield ops.reduce(ops.where(inside, part - 9, -1), combine=ops.maximum, axes=(0,))
    yield ops.reduce(~(inside & (part > 2)), combine=ops.bitwise_and, axes=(0,))
    picked = ops.gather(x, ir.astype(part * 30, INT64))
    yield ops.reduce(ops.where(inside, picked, 0), combine=ops.add, axes=(0,))
    kept = ops.where(present, rows, 0)
    yield ir.reshape_to(products, (1, 70)) @ kept
    yield kept @ ir.constant([[1.0], [np.inf], [2.0]])
    new = ops.where(
        present, rows * 2 + ir.slice_axis(a, 0, 1, 1) + ragged(a, start + 1, length)[0], rows
    )
    yield ops.update(a, new, *corner, steps=steps, overhang=True)


def test_masked_work_in_a_loop():
    places = np.array([(0, 70), (5, 40), (60, 30), (-3, 20), (9, 0), (2, -4), (0, 900), (1, 7)])

    def function(x, a, places):
        types = ir.build(
            lambda *v: [*masked_work(*v)], [x.type, a.type, *[Type(INT64)] * 2]
        ).output_types

        def step(trip, *tables):
            start, length = (ops.gather(places, trip, ir.index(i)) for i in (0, 1))
            results = (ir.reshape_to(y, (1, *y.shape)) for y in masked_work(x, a, start, length))
            return [ir.update_axis(table, y, 0, trip) for table, y in zip(tables, results)]

        return ir.repeat(8, step, [ir.zeros(Type(t.dtype, (8, *t.shape))) for t in types])

    check(function, random(FLOAT64, 70), random(FLOAT64, 70, 3), places)


def test_dependent_reductions_store_no_large_array():
    def function(x):
        rows = ops.exp(x)
        total = ops.reduce(rows, combine=ops.add, axes=(1,))
        shares = rows / ir.reshape_to(total, (2100, 1))
        return [ops.reduce(shares, combine=ops.maximum, axes=(1,))]

    x = random(FLOAT64, 2100, 2100)
    executable = check(function, x)
    assert executable.report().arena_bytes < x.nbytes / 100
    first, again = (executable.run([x], resident=False)[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("trips", [8, 9])
def test_arrays_that_depend_on_each_other_take_turns_in_two_buffers(trips):
    def function(x, y):
        def step(trip, x, y):
            return [(x + ir.transpose(y, (1, 0))) / 2, (x - y) / 2 + ir.astype(trip, FLOAT64)]

        return ir.repeat(trips, step, [x, y])

    executable = check(function, random(FLOAT64, 300, 300), random(FLOAT64, 300, 300) * 2)
    assert executable.report().arena_bytes <= 2 * (8 * 300 * 300 + 4096)


@pytest.mark.parametrize("op", [ops.remainder, ops.floor_divide])
def test_a_divisor_that_xla_finds_to_be_zero(op):
    def function(x):
        few = ops.minimum(ops.reduce(x, combine=ops.add, axes=(0,)), 2)
        whole = ops.rint(ir.astype(few - few, FLOAT64) / 2)
        zero = ir.astype(ops.not_equal(whole, whole), np.dtype(np.int8))
        return [op(zero, zero)]

    check(function, np.ones(3, np.uint64), backend="xla")


WRITES = {
    "flat": lambda a, i: a.flat.__setitem__(i, a[i, 0] + 1),
    "same place": lambda a, i: a.ravel().__setitem__(i, a.ravel()[i] + 1),
    "strided": lambda a, i: np.add(a.ravel()[i : i + 9 : 3], 1, out=a.ravel()[i : i + 9 : 3]),
    "backwards": lambda a, i: np.copyto(a.reshape(-1, 4)[i + 1, ::-1], a[i, :4]),
    "ragged": lambda a, i: a.reshape(-1, 8)[-i - 1, i % 8 :].fill(2),
    "fancy": lambda a, i: np.add.at(a.reshape(-1, 2), [i, i, -i], 1),
    "two shapes": lambda a, i: (a.ravel()[3 * i :][:2].fill(5), a[i, 1:3].fill(a[i, 0])),
    "rows": lambda a, i: np.copyto(a[i + 1], a[i] + 1),
}


def in_a_branch(a, i):
    if a[i, 0] < 3:
        a[i + 1] = a[i] + 1
    else:
        a[i + 1, ::2] = 0


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("write", [*WRITES.values(), in_a_branch], ids=[*WRITES, "branch"])
@pytest.mark.native
def test_a_write_in_a_loop_needs_no_second_array(write, dtype):
    def fill(a):
        for i in range(200):
            write(a, i)

    got = (np.arange(48_000).reshape(3000, 16) % 7).astype(dtype)
    want, compiled = got.copy(), rlx.jit(fill, device="cpu")
    compiled(got), fill(want)
    np.testing.assert_array_equal(got, want)
    report = compiled.explain(got)
    assert report.arena_bytes < got.nbytes / 2


@pytest.mark.parametrize("seed", range(40))
def test_writes_through_reshapes_land_where_they_did(seed):
    rng = np.random.default_rng(seed)
    steps, overhang = tuple(map(int, rng.choice([-2, -1, 1, 3], 3))), bool(seed % 2)

    def function(x, new, starts, rows):
        def step(trip, x):
            at = [ir.reshape_to(ir.slice_axis(starts, 0, trip + i, 1), ()) for i in range(3)]
            view = ops.update(
                ir.reshape_to(x, (9, 8, 10)), new, *at, steps=steps, overhang=overhang
            )
            view = ir.reshape_to(view, (240, 3))
            combine, block = (None, ops.add)[seed // 2 % 2], ir.reshape_to(new, (4, 3))
            view = ops.scatter(view, block, rows * trip, combine=combine, unique=False)
            return [ir.reshape_to(view, x.shape)]

        return ir.repeat(5, step, [x])

    starts = rng.choice([*range(-4, 13), -(2**63), 2**63 - 1], 7)
    arrays = rng.random((24, 30)), rng.random((2, 2, 3)), starts, rng.integers(-20, 90, 4)
    check(function, *arrays)


def ruler(x):
    for level in list(range(16)):
        x = np.concatenate([x, [level], x])
    return x


def doubled_and_tiled(x):
    return np.tile((x * 2).reshape(-1, 4), 2), np.tile((x + x).reshape(-1, 2), 2)


@pytest.mark.parametrize(
    ("function", "x"), [(ruler, np.ones(1)), (doubled_and_tiled, np.arange(12000))]
)
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_what_would_never_compile_as_one_step(function, x, backend):
    x = x.astype(np.uint8)
    assert_same(rlx.jit(function, device="cpu", backend=backend)(x), function(x))
