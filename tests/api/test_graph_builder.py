"""Building graphs, and their control flow, native and lowered."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx import passes

TABLE = np.array([2, 0, 7, 1])


def graph_of(function, *examples):
    b = rlx.GraphBuilder()
    inputs = (b.input(f"x{i}", np.shape(x), np.asarray(x).dtype) for i, x in enumerate(examples))
    return b.finish(function(*inputs))


def runner(graph, device="reference"):
    compiled = rlx.Session(device).compile(graph)
    return lambda *arrays: compiled.run({f"x{i}": x for i, x in enumerate(arrays)})


def loop_of(condition, body, *examples, limit=None):
    b = rlx.GraphBuilder()
    carries = [b.input(f"x{i}", np.shape(x), np.asarray(x).dtype) for i, x in enumerate(examples)]
    graphs = graph_of(condition, *examples), graph_of(body, *examples)
    return b.finish(b.while_loop(*graphs, carries, max_iterations=limit))


def choice_of(then, otherwise, predicate, example):
    b, predicate, example = rlx.GraphBuilder(), np.asarray(predicate), np.asarray(example)
    pred, x = (b.input(f"x{i}", y.shape, y.dtype) for i, y in enumerate([predicate, example]))
    return b.finish(b.cond(pred, graph_of(then, example), graph_of(otherwise, example), [x]))


def both_forms(graph, device):
    lowered = passes.lower_control_flow(graph)
    assert not {"if", "while"} & set(lowered.op_counts())
    return runner(graph, device), runner(lowered, device)


def test_operators_methods_and_numpy_work_on_values(device):
    def program(x):
        y = 2 - np.ones(3) * x.T.reshape(2, 3)
        y[0, 1:] += x.flat[4]
        y.flat[0] = len(x) + x.size
        return [y, np.concatenate([y, -y]).max(axis=0), np.where(x > 2, x, 0), x[x > 1].mean()]

    x = np.arange(6.0).reshape(2, 3)
    for found, wanted in zip(runner(graph_of(program, x), device)(x), program(x), strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_call_traces_python_with_the_builders_values():
    b, shift = rlx.GraphBuilder(), np.arange(3.0)
    x = b.input("x0", 3, "float64")

    def halve(y):
        while y.sum() > 1:
            y = y / 2
        return y + shift

    slope = rlx.grad(lambda y: (y * y).sum())
    graph = b.finish([b.call(halve, x), b.call(lambda: rlx.nn.softmax(x)), b.call(slope, x)])
    assert_allclose(runner(graph)(shift), [halve(shift), rlx.nn.softmax(shift), 2 * shift])
    with pytest.raises(rlx.TraceError, match=r"b\.call"):
        slope(x)
    with pytest.raises(rlx.TraceError, match="depends on the data"):
        bool(x.sum() > 0)


def test_builders_interleave_with_each_other_and_with_compiled_calls():
    a, b, abandoned = rlx.GraphBuilder(), rlx.GraphBuilder(), rlx.GraphBuilder()
    x, y = a.input("x0", (), "int64") + 1, b.input("x0", (), "int64") * 2
    abandoned.input("x0", 2, "float32").sum()
    assert rlx.jit(lambda z: z + 1, device="reference")(np.ones(1)) == 2
    x, y = x * 10, y - 3
    assert runner(a.finish([x]))(1) == [20]
    with pytest.raises(ValueError, match="reshape"):
        y.reshape(5)
    for mixed in (lambda: x + y, lambda: b.finish([x])):
        with pytest.raises(rlx.TraceError, match="stay in that builder"):
            mixed()
    assert (runner(b.finish([y + 1]))(5), runner(a.finish([x, x + 1]))(2)) == ([8], [30, 31])


def test_a_constant_is_a_copy():
    b, array = rlx.GraphBuilder(), np.ones(2)
    constant = b.constant(array)
    array[0] = 5
    constant[1] += 1
    assert runner(b.finish([constant]))()[0].tolist() == [1, 2] and array.tolist() == [5, 1]


def test_mistakes_in_building_are_named():
    b = rlx.GraphBuilder()
    x = b.input("x", 2, "float64")
    same, other = graph_of(lambda x: [x], [1.0, 2.0]), graph_of(lambda x: [x.sum()], [1.0, 2.0])
    for message, mistake in {
        "'x' cannot be the name": lambda: b.param("x", 2, "float64"),
        r"shape \(-1,\)": lambda: b.input("y", (-1,), "float64"),
        r"inputs of `then_graph` are \(f64\[2\]\), but": lambda: b.cond(1, same, same, []),
        r"outputs of `else_graph` are \(f64\[\]\)": lambda: b.cond(1, same, other, [x]),
        r"shape \(3,\) cannot choose": lambda: b.cond([1, 0, 1], same, same, [x]),
        r"outputs of `body_graph` are \(f64\[\]\)": lambda: b.while_loop(same, other, [x]),
        "`max_iterations` is -1": lambda: b.while_loop(same, same, [x], -1),
    }.items():
        with pytest.raises(rlx.Error, match=message):
            mistake()


def test_any_predicate_that_is_not_zero_is_true(device):
    x = np.array([1.0, 2.0])
    graph = choice_of(lambda x: [x + 1, x], lambda x: [-x, x * 3], [0.0], x)
    assert (graph.op_counts()["if"], passes.inline_if(graph).op_counts()["where"]) == (1, 2)
    for run in both_forms(graph, device):
        for pred in (0.25, -1, np.nan):
            assert_array_equal(run([pred], x), [x + 1, x])
        assert_array_equal(run([-0.0], x), [-x, x * 3])


def test_an_array_predicate_chooses_each_element(device):
    x, pred = np.arange(6.0).reshape(2, 3), np.array([2, 0, -1], np.int8)
    for run in both_forms(choice_of(lambda x: [x + 1], lambda x: [-x], pred, x), device):
        assert_array_equal(run(pred, x)[0], np.where(pred, x + 1, -x))


def test_a_loop_squares_its_carry_up_to_the_bound(device):
    x = np.array([2, 3], np.float32)
    for run in both_forms(loop_of(lambda x: [x], lambda x: [x * x], x, limit=3), device):
        assert run(x)[0].tolist() == [256, 6561]
        assert run([0, 3])[0].tolist() == [0, 6561]


def test_each_element_stops_for_good_on_its_own(device):
    # The first row's condition would hold again once the second row has moved on.
    def condition(n, total):
        return [n != n[::-1] * np.array([[1], [0]])]

    n, total = np.array([[3], [3]]), np.zeros((2, 2))
    graph = loop_of(condition, lambda n, total: [n - 1, total + n], n, total, limit=5)
    for run in both_forms(graph, device):
        assert [x.tolist() for x in run(n, total)] == [[[3], [0]], [[0, 0], [6, 6]]]


def test_unrolling_takes_one_where_for_each_carry_and_trip(device):
    def count(limit):
        return loop_of(lambda n, x: [n], lambda n, x: [n - 1, x * 2], 0, 1.0, limit=limit)

    assert passes.unroll_while(count(4)).op_counts()["where"] == 2 * 4
    for run in both_forms(count(4), device):
        assert [run(n, 1) for n in (0, 2, 9)] == [[0, 1], [0, 4], [5, 16]]
    assert runner(count(0), device)(3, 1) == [3, 1]
    assert runner(count(None), device)(9, 1) == [0, 512]
    with pytest.raises(rlx.Error, match=r"(?s)no bound.*max_iterations="):
        passes.unroll_while(count(None))


def test_unrolling_a_loop_by_element_takes_one_where_for_each_carry_and_trip(device):
    x, b = np.array([1.0, 3.0, 9.0]), rlx.GraphBuilder()
    start = b.input("x0", 3, "float64")
    chosen = b.cond(start < 5, graph_of(lambda x: [x], x), graph_of(lambda x: [x + 1], x), [start])
    halves = graph_of(lambda x: [x < 10], x), graph_of(lambda x: [x * 2], x)
    graph = b.finish(b.while_loop(*halves, chosen, max_iterations=3))
    assert passes.lower_control_flow(graph).op_counts()["where"] == 1 + 3
    for run in both_forms(graph, device):
        assert [run(y)[0].tolist() for y in (x, x + 9)] == [[8, 12, 10], [11, 13, 19]]


def collatz(limit):
    body = rlx.GraphBuilder()
    n = body.input("n", (), "int64")
    odd, even = graph_of(lambda n: [3 * n + 1], 0), graph_of(lambda n: [n // 2], 0)
    body_graph = body.finish(body.cond(n % 2, odd, even, [n]))
    b = rlx.GraphBuilder()
    start = b.input("x0", (), "int64")
    return b.finish(b.while_loop(graph_of(lambda n: [n - 1], 0), body_graph, [start], limit))


def test_nested_subgraphs_are_lowered(device):
    for run in both_forms(collatz(4), device):
        assert [run(n) for n in (4, 3)] == [[1], [8]]


def test_a_gradient_passes_through_a_loop_by_element(device):
    x = np.array([2.0, 20.0])
    loop = loop_of(lambda x: [x < 10], lambda x: [x * x], x, limit=5)
    for graph in (loop, passes.lower_control_flow(loop)):
        compiled = rlx.Session(device).compile(rlx.grad_with_loss(graph, ["x0"]))
        assert_allclose(compiled.run({"x0": x, "d_output": [1, 1]}), [[16, 20], [32, 1]])


def look_up(i):
    return [np.full_like(i, TABLE, shape=4)[i]]


def test_the_first_failed_check_raises(device):
    run = runner(graph_of(lambda x, i: [x[i], x[:2][i]], TABLE, 0), device)
    assert run(TABLE, 1) == [0, 0]
    for i, size in ((9, 4), (3, 2)):
        with pytest.raises(IndexError, match=f"index {i} is out of bounds .* size {size}"):
            run(TABLE, i)


def test_only_the_branch_taken_can_fail(device):
    for run in both_forms(choice_of(lambda i: [-i], look_up, True, 0), device):
        assert (run(True, 9), run(False, 2)) == ([-9], [7])
        with pytest.raises(IndexError, match="index 9"):
            run(False, 9)


def test_a_branch_that_no_element_takes_cannot_fail(device):
    run = runner(choice_of(lambda i: [-i], lambda i: [i[i]], [True, True], [0, 0]), device)
    assert run([True, True], [5, 6])[0].tolist() == [-5, -6]
    with pytest.raises(IndexError):
        run([True, False], [5, 6])


def test_a_failure_ends_a_loop(device):
    with pytest.raises(IndexError, match="index 7"):
        runner(loop_of(lambda i: [True], look_up, 0), device)(3)
    for run in both_forms(loop_of(lambda i: [look_up(i)[0] >= 0], look_up, 0, limit=2), device):
        assert run(0) == [7]  # The condition is not asked again once the bound is reached.
        with pytest.raises(IndexError, match="index 7"):
            run(2)


def test_nothing_prints_or_loops_after_a_failure(device, capsys):
    def forever(i):
        print("reached")
        while i != 0:
            i = i | 1
        return i

    b = rlx.GraphBuilder()
    i = b.input("x0", (), "int64")
    run = runner(b.finish([b.constant(TABLE)[i], b.call(forever, i)]), device)
    with pytest.raises(IndexError):
        run(9)
    assert run(0) == [2, 0] and capsys.readouterr().out == "reached\n"
