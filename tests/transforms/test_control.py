"""Derivatives and batches of branches and loops."""

import itertools

import numpy as np
import pytest
from transforms.checks import (
    assert_close,
    batched,
    build,
    check_batching,
    check_derivatives,
    forward,
    gradient,
    random,
    reverse,
    total,
)

from rlx import ir, transforms
from rlx.ir import ops
from rlx.ir.types import BFLOAT16
from rlx.transforms import checkpoints, reverse_while
from rlx.transforms.common import get_row, set_row


def branch(x, w, n):
    def untaken_nan():
        return [ops.sqrt(n_float - 3) * ops.exp(w), x]

    n_float = ir.astype(n, w.dtype)
    return ir.cond(n > 3, untaken_nan, lambda: [ops.sin(get_row(x, n) * w), x * x])


def nested_branches(x, w, n):
    def inner():
        return ir.cond(total(w) > 0, lambda: [ops.tanh(w * w)], lambda: [get_row(x, 0) / w])

    return ir.cond(n > 2, inner, lambda: [w])[0] * get_row(x, 1)


def recurrent(x, w, n):
    def step(i, h, out):
        h = ops.tanh(h * w + get_row(x, i))
        return h, set_row(out, i, h * h)

    return ir.repeat(5, step, [w, ir.zeros(x.type)])


def rotating(x, w, n):
    """A derivative reaches each carry a trip later than the one before."""
    blank = ir.zeros(w.type)
    return ir.repeat(
        n, lambda i, a, b, c, k: (ops.sin(c), a * a, b + 1, k + i), [w, blank, blank, n]
    )


def converging(x, w, n):
    def step(i, y):
        y = 0.6 * y + 0.1 * ops.sin(y * w)
        return total(y * y) > 0.5, y

    return ir.loop(step, [x], go=n > 0)


def breaking(x, w, n):
    return ir.loop(lambda i, y: (total(y) < 4, y + ops.exp(get_row(x, i) * 0.3)), [w], limit=6)


def rolled_back(x, w, n):
    def step(i, x, norm):
        x = set_row(x, i + 1, ops.sin(get_row(x, i)) * w)
        return x, norm + total(x * x)

    return ir.repeat(n, step, [x, total(w)])


def scattered(x, w, n):
    def step(i, x):
        places = ir.constant([0, 2, 0]) + i
        line = ops.reshape(x, shape=(x.type.size,))
        line = ops.scatter(line, w * total(x * x) * 0.1, places, combine=ops.add, unique=False)
        return [ops.reshape(line, shape=x.shape)]

    return ir.repeat(3, step, [x])


def triangular(x, w, n):
    def outer(i, x):
        def inner(j, x):
            def write():
                return [set_row(x, i, ops.sin(get_row(x, i) * get_row(x, j)) + w)]

            return ir.cond(ops.not_equal(j, n - 2), write, lambda: [x])

        return ir.repeat(i, inner, [x])

    return ir.repeat(3, outer, [x])


def nested_unbounded(x, w, n):
    def outer(i, y):
        (y,) = ir.loop(lambda j, y: (total(y * y) > 2, ops.tanh(y) * w * 0.5), [y + get_row(x, i)])
        return i + 2 < n, y

    return ir.cond(n > 1, lambda: ir.loop(outer, [w]), lambda: [w * w])


PROGRAMS = [
    *(branch, nested_branches, recurrent, rotating, converging, breaking),
    *(rolled_back, scattered, triangular, nested_unbounded),
]


def arguments(n, seed=0):
    return [random(5, 3, seed=seed), random(3, seed=seed), np.array(n)]


@pytest.fixture(params=["roomy", "tight"])
def memory(request, monkeypatch):
    if request.param == "tight":
        monkeypatch.setattr(reverse_while, "BUDGET_BYTES", 100)
        monkeypatch.setattr(reverse_while, "FEWEST_CHECKPOINTS", 2)


@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives(program, memory):
    graph = build(program, arguments(0))
    check_derivatives(graph, arguments(3))
    check_derivatives(graph, arguments(0), 1, [True, False, False])
    check_derivatives(graph, arguments(4, seed=1), 1, [False, True, False])


@pytest.mark.parametrize("program", PROGRAMS)
def test_batching(program):
    graph = build(program, arguments(0))
    elements = [arguments(n, seed) for seed, n in enumerate([3, 0, 4, 2])]
    for flags in itertools.product((False, True), repeat=3):
        check_batching(graph, elements, flags)


@pytest.mark.parametrize("program", PROGRAMS)
def test_batching_and_derivatives_compose(program, memory):
    graph = build(program, arguments(0))
    elements = [arguments(n, seed) for seed, n in enumerate([3, 0, 4])]
    seeds = [random(*x.shape) for x in graph.outputs if x.dtype == float]
    check_batching(
        reverse(graph), [one + seeds for one in elements], [True] * 3 + [False] * len(seeds)
    )
    x, w, n = map(np.stack, zip(*elements))
    check_derivatives(batched(graph, [True, False, True], 3), [x, w[0], n], order=1)


def test_batches_of_batches():
    inner = batched(build(nested_unbounded, arguments(0)), [False, False, True], 2)
    elements = [[*arguments(0, seed)[:2], np.array([seed, 4 - seed])] for seed in range(3)]
    check_batching(inner, elements, [True, False, True])


def test_third_derivative_of_an_unbounded_loop():
    graph = build(lambda x: ir.loop(lambda i, y: (y < 20, y * x), [x]), [2.0])
    for expected in (6 * 2**5, 30 * 2**4, 120 * 2**3):
        graph = gradient(graph)
        assert ir.evaluate(graph, [2.0]) == [expected]


@pytest.mark.parametrize(
    ("slots", "count", "most_steps"),
    [(1, 0, 0), (1, 1, 0), (1, 40, 780), (3, 10, 15), (4, 35, 84), (8, 165, 440), (64, 65, 64)],
)
def test_checkpoints_visit_every_state_in_the_fewest_steps(slots, count, most_steps):
    seen, steps = [], []

    def advance(position, stride, state):
        ops.host.bind(ir.TRUE, stride, call=steps.append, types=())
        return [state[0] + 10 * stride]

    def visit(position, state, results):
        return ops.host.bind(
            ir.TRUE, position, *state, call=lambda *pair: seen.append(pair), types=()
        )

    graph = build(
        lambda n: checkpoints.visit_backwards(n, [ir.index(7)], advance, visit, [], slots), [count]
    )
    ir.evaluate(graph, [count])
    assert seen == [(i, 7 + 10 * i) for i in reversed(range(count))]
    assert sum(steps) == most_steps


def test_one_graph_serves_every_trip_count(monkeypatch):
    monkeypatch.setattr(reverse_while, "SMALL_BLOCK_BYTES", 0)
    graph = build(lambda x, n: ir.repeat(n, lambda i, y: [y * x], [ir.constant(1.0)]), [1.0, 0])
    slope = gradient(graph)
    for n in (-3, 0, 1, 63, 64, 65, 128, 500):
        assert_close(ir.evaluate(slope, [1.001, n]), [max(n, 0) * 1.001 ** (n - 1)])


def test_half_precision_totals_keep_growing():
    def loss(w):
        def step(i, y):
            return ir.cond(i < 1000, lambda: [y + ir.astype(w * w, y.dtype)], lambda: [y])

        return ir.repeat(1024, step, [ir.constant(0, np.float32)])

    w = np.array(0.5, BFLOAT16)
    assert ir.evaluate(gradient(build(loss, [w])), [w]) == [1000]


def loops(graph):
    return [node for node in graph.walk() if node.op is ops.while_]


def whole_array_work(graph, rows):
    """The ops in loops that make an array of `rows` rows, other than by writing into one."""
    free = (ops.update, ops.scatter, ops.reshape, ops.if_, ops.while_)
    inside = (node for loop in loops(graph) for node in loop.attrs["body"].walk())
    return [
        n.op for n in inside if n.op not in free and any(x.type.size >= rows for x in n.outputs)
    ]


def test_row_accesses_cost_a_row():
    def loss(x):
        def step(i, out):
            def write():
                flat = ops.reshape(x, shape=(2000,))
                row = ir.slice_axis(flat, 0, 2 * i, 2) * ops.gather(x, i) * get_row(out, i - 1)
                return [set_row(out, i, ops.sin(row))]

            return ir.cond(total(get_row(x, i)) > 0, write, lambda: [out])

        return total(ir.repeat(1000, step, [x])[0])

    graph = gradient(build(loss, [np.zeros((1000, 2))]))
    assert whole_array_work(graph, 1000) == []
    assert max(x.type.size for node in graph.walk() for x in node.outputs) == 2000


def test_a_partly_written_carry_is_rolled_back():
    like = [np.zeros((50, 3)), np.zeros(3)]
    graph = reverse(build(lambda x, w: rolled_back(x, w, ir.index(49)), like))
    assert max(x.type.size for node in graph.walk() for x in node.outputs) == 150


def test_invariant_and_cheap_values_are_not_stacked():
    def loss(w, x):
        def step(i, h):
            return [ops.tanh(h * (ops.exp(w) * get_row(x, i)))]

        return total(ir.repeat(7, step, [w])[0])

    stacking = loops(gradient(build(loss, [np.zeros(3), np.zeros((7, 3))])))[0]
    assert [x.shape for x in stacking.outputs].count((7, 3)) == 1


def test_finished_elements_cost_a_row():
    def fill(out, n):
        def step(_, i, out):
            return i + 1 < n, i + 1, set_row(out, i, ir.constant(1.0))

        return ir.loop(step, [ir.index(0), out])

    graph = batched(build(fill, [np.zeros(100), 0]), [True, True], 2)
    assert whole_array_work(graph, 100) == []
    assert "scatter" not in graph.op_counts()


def test_idle_elements_do_not_loop_forever():
    def countdown(n, m):
        def count(start):
            return ir.loop(lambda i, k: (ops.not_equal(k, 1), k - 1), [start])

        return *ir.cond(n > 0, lambda: count(n), lambda: [n]), *ir.cond(
            n > 5, lambda: count(m), lambda: [n]
        )

    elements = [[np.array(n), np.array(-1)] for n in (3, -2)]
    check_batching(build(countdown, elements[0]), elements, [True, False])


def test_idle_elements_keep_their_nans_out_of_products():
    def layer(x, w):
        return ir.cond(total(x) > 0, lambda: [ops.log(x) @ w], lambda: [x])

    x, w = np.array([[[1.0, 2]], [[-1, -2]]]), random(2, 2)
    check_derivatives(batched(build(layer, [x[0], w]), [True, False], 2), [x, w], order=1)


def test_unbatched_values_stay_unbatched():
    graph = build(
        lambda x, w, n: ir.repeat(n, lambda i, a, b: (a * b, b + 1), [x, w]), [1.0, 1.0, 2]
    )

    def run(x, w, n):
        outputs, flags = transforms.batch(graph, [x, w, n], [True, False, False], 4)
        assert flags == [True, False]
        return outputs

    assert [x.shape for x in build(run, [np.ones(4), 1.0, 2]).outputs] == [(4,), ()]


def printing(shown):
    def program(x, n):
        def step(i, y):
            def show():
                return ops.host.bind(
                    ir.TRUE, i, y, call=lambda *values: shown.append(values), types=()
                )

            ir.cond(y > 2, show, lambda: [])
            return [y * x]

        return ir.repeat(n, step, [x])

    return build(program, [2.0, 3])


@pytest.mark.parametrize("modes", [[forward], [reverse], [reverse, reverse], [reverse, forward]])
def test_prints_happen_once(modes):
    shown = []
    graph = printing(shown)
    for mode in modes:
        graph = mode(graph)
    ir.evaluate(graph, [2.0, 3, *[1.0] * (len(graph.inputs) - 2)])
    assert shown == [(1, 4), (2, 8)]


def test_each_element_prints_on_its_own_path():
    shown = []
    ir.evaluate(batched(printing(shown), [True, True], 3), [[2.0, 3.0, 1.0], [3, 1, 3]])
    assert shown == [(0, 3), (1, 4), (2, 8)]


def test_a_pullback_runs_again_in_a_nested_scope():
    graph = build(converging, arguments(1))

    def twice(x, w, n):
        _, pullback = transforms.vjp(graph, [x, w, n], [True, False, False], [True])
        return ir.repeat(2, lambda i, seed: pullback([seed])[:1], [x])

    x, w, n = arguments(1)
    pulled = x
    for _ in range(2):
        pulled = ir.evaluate(reverse(graph), [x, w, n, pulled])[1]
    assert_close(ir.evaluate(build(twice, [x, w, n]), [x, w, n]), [pulled])
