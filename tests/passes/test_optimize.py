import random

import numpy as np
import pytest
from ir.samples import PRINTED, SAMPLES, assert_matches

from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from rlx.passes import optimize
from rlx.transforms.common import plus

MATRIX, ROW = Type(FLOAT32, (40, 3)), Type(FLOAT32, (3,))
INDEX, FLAG = Type(INT64), Type(BOOL)


def optimized(function, *types):
    """The optimised graph, once it has agreed with the plain one on a few arguments."""
    graph = ir.build(function, types)
    result = ir.verify(optimize(graph))
    generator = np.random.default_rng(0)
    for _ in range(6):
        arguments = [generator.integers(-1, 5, x.shape).astype(x.dtype) for x in types]
        for got, want in zip(ir.evaluate(result, arguments), ir.evaluate(graph, arguments)):
            assert_matches(got, want, label=f"{graph}\n{result}")
    return result


def body_of(graph):
    return next(node.attrs["body"] for node in graph.nodes if node.op is ops.while_)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_keep_their_meaning(name):
    sample = SAMPLES[name]
    sample.check(ir.evaluate(ir.verify(optimize(sample.graph)), sample.arguments))


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_keep_their_meaning_on_constants(name):
    sample = SAMPLES[name]
    graph = ir.build(lambda: ir.inline(sample.graph, [*map(ir.constant, sample.arguments)]), [])
    sample.check(ir.evaluate(ir.verify(optimize(graph)), []))


def test_prints_stay_in_order():
    sample, shown = SAMPLES["prints"], []
    for graph in (sample.graph, optimize(sample.graph)):
        PRINTED.clear()
        ir.evaluate(graph, sample.arguments)
        shown.append(list(PRINTED))
    assert shown[0] == shown[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x * 1 / 1 - 0 + -0.0,
        lambda x, i: ir.transpose(ir.transpose(x, (1, 0)), (1, 0)),
        lambda x, i: ir.reshape_to(ir.reshape_to(x, (120,)), (40, 3)),
        lambda x, i: ir.astype(ir.astype(x, FLOAT64), FLOAT32),
        lambda x, i: ir.update_axis(x, ir.slice_axis(x, 0, i + 1 - 1, 2), 0, i),
        lambda x, i: ir.update_axis(-x, x, 0, i),
        lambda x, i: ops.where(i % 4 < 4, x, -x),
        lambda x, i: ops.scale(x, 1),
        lambda x, i: ir.cond(i > 0, lambda: [x], lambda: [x])[0],
        lambda x, i: ir.cond(ir.index(1) > 2, lambda: [-x], lambda: [x])[0],
        lambda x, i: ir.repeat(0, lambda trip, x: [-x], [x])[0],
        lambda x, i: ir.repeat(i, lambda trip, x, n: [x * 1, n + 1], [x, i])[0],
    ],
)
def test_roundabout_identities_vanish(function):
    assert not optimized(lambda x, i: [function(x, i)], MATRIX, INDEX).nodes


def test_inexact_identities_stay():
    def function(x):
        return [
            x * 0,
            x + 0,
            x - x,
            ir.astype(ir.astype(x, FLOAT16), FLOAT32),
            ops.stop_gradient(x),
        ]

    expected = {"multiply": 1, "add": 1, "subtract": 1, "cast": 2, "stop_gradient": 1}
    assert optimized(function, Type(FLOAT32)).op_counts() == expected


def test_folding_neither_inflates_nor_loops():
    def function():
        big = ir.full(Type(FLOAT32, (100, 100)), 2) * 3
        return [big, ops.iota(size=1000) + 1, *ir.repeat(5, lambda i, n: [n + i], [ir.index(0)])]

    graph = optimized(function)
    assert ir.uniform(graph.outputs[0]) == 6
    assert [x.op for x in graph.outputs] == [ops.broadcast, ops.add, ops.while_]


def test_pointwise_ops_run_before_broadcasts():
    graph = optimized(lambda row: [ops.exp(ir.broadcast_to(row, (40, 3))) * 2], ROW)
    assert graph.outputs[0].op is ops.broadcast
    assert all(node.outputs[0].shape == (3,) for node in graph.nodes[:-1])


def test_adding_rows_among_zeros_costs_the_rows():
    def function(total, row, i):
        row, zeros = ir.reshape_to(row, (1, 3)), ir.zeros(MATRIX)
        rows = ir.update_axis(zeros, row, 0, i), ir.update_axis(zeros, -row * row, 0, i * i)
        picked = ops.scatter(zeros, row, ir.reshape_to(i, (1,)), combine=ops.add, unique=False)
        return [plus(picked, plus(total, plus(*rows)))]

    graph = optimized(function, MATRIX, ROW, INDEX)
    whole = {node.op for node in graph.nodes if node.outputs[0].type == MATRIX}
    assert whole == {ops.update, ops.scatter}


def test_tiny_branches_become_selects_and_masked_writes():
    def function(x, i):
        def write(place):
            return ir.update_axis(x, ir.slice_axis(x, 0, i, 1) + 1, 0, place)

        return ir.cond(i > 1, lambda: [write(i + 1), i * 2], lambda: [write(0), i - 1])

    graph = optimized(function, MATRIX, INDEX)
    assert {node.op for node in graph.nodes if node.outputs[0].type == MATRIX} == {ops.update}


def test_large_branches_stay_and_lose_their_bookkeeping():
    def function(x, flag):
        x, chosen = ir.cond(flag, lambda: [x * 2, ir.index(1)], lambda: [x, ir.index(2)])
        return [x, ops.equal(chosen, 1)]

    graph = optimized(function, MATRIX, FLAG)
    assert [node.op for node in graph.nodes] == [ops.if_]
    assert graph.outputs[1] is graph.inputs[1]


def test_checks_that_cannot_fail_leave_a_counted_loop():
    def function(x):
        def step(trip, x, code):
            code = ops.where((trip >= 0) & (trip < 40), code, 7)
            return (
                ops.equal(code, 0),
                ir.update_axis(x, -ir.slice_axis(x, 0, trip, 1), 0, trip),
                code,
            )

        return ir.loop(step, [x, ir.constant(0, np.int32)], limit=40)

    (loop,) = optimized(function, MATRIX).nodes
    assert ir.is_counted(loop) and len(loop.outputs) == 1


def test_invariants_leave_loops_unless_they_inflate():
    def function(x, row):
        wide = ir.broadcast_to(row, (40, 3))

        def step(trip, y):
            outer = ir.slice_axis(x, 1, 0, 1) * row
            return [y * ops.sin(x) + outer + wide]

        return ir.repeat(3, step, [x])

    body = body_of(optimized(function, MATRIX, ROW))
    assert body.op_counts()["sin"] == 0 and body.op_counts()["multiply"] == 2
    assert body.op_counts()["broadcast"] == 2


def test_long_graphs_need_no_deep_recursion():
    def function(x, i):
        for _ in range(1500):
            x, i = ir.update_axis(x, ir.slice_axis(x, 0, i, 1) + 1, 0, i), (i * 3 + 1) % 40
        return [x]

    assert optimize(ir.build(function, [MATRIX, INDEX])).op_counts()["update"] == 1500


def random_program(choose, x, i, depth):
    """Some steps over arrays, indices and flags, with control flow nested `depth` deep."""
    arrays, numbers = [x, ir.zeros(MATRIX)], [i, ir.index(0), ir.index(1), ir.index(3)]
    flags = [ir.TRUE, i > 1]

    def place():
        attrs = {"steps": (choose([1, 1, -1, 2]), 1), "overhang": choose([False, True])}
        return (choose(numbers), ir.index(0)), attrs

    def move():
        (starts, attrs), (others, more) = [choose([place(), here]) for _ in range(2)]
        block = ops.window(choose(arrays), *starts, shape=(5, 3), **attrs)
        if choose([False, True]):
            block = ops.window(block, *others, shape=(2, 3), **more)
        return ops.update(choose(arrays), block + choose([-0.0, 1]), *others, **more)

    def nested(x, i):
        return random_program(choose, choose([x, *arrays]), choose([i, *numbers]), depth - 1)

    here = place()
    for _ in range(choose([0, 2, 6])):
        a, b, x, flag = choose(numbers), choose(numbers), choose(arrays), choose(flags)
        integer = choose([ops.add, ops.subtract, ops.multiply, ops.maximum, ops.remainder])
        numbers.append(choose([integer(a, b), ops.where(flag, a, b)]))
        flags.append(choose([a < b, ops.equal(a, b), ~flag, flag & choose(flags), flag | (a <= b)]))
        arrays.append(choose([move(), x + choose(arrays)]))
        results = []
        if depth and choose([False, True]):
            results = ir.cond(flag, *[lambda x=x, a=a: nested(x, a)] * 2)
        elif depth:
            start = [flag, x, a]
            results = ir.loop(
                lambda trip, _, x, a: (choose(flags), *nested(x, choose([a, trip]))),
                start,
                limit=b % 3,
                go=choose(flags),
            )
        for values, result in zip((flags, arrays, numbers), results):
            values.append(result)
    return [choose(values[-2:]) for values in (flags, arrays, numbers)]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_keep_their_meaning(seed):
    choose = random.Random(seed).choice
    optimized(lambda x, i: random_program(choose, x, i, 2), MATRIX, INDEX)
