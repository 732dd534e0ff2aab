import numpy as np
import pytest
from ir.samples import PRINTED, SAMPLES, assert_matches, random

from rlx import ir, passes
from rlx.errors import Error
from rlx.ir import Input, Param, Type, ops
from rlx.ir.types import BOOL, FLOAT32, FLOAT64, INT64

SQUARE = Type(FLOAT32, (4, 4))
X, W, SCALE = Input(SQUARE, "x"), Param(SQUARE, "w"), Param(SQUARE, "scale")


def arguments_for(graph):
    return [random(x.dtype, *x.shape, seed=i) for i, x in enumerate(graph.inputs)]


def check_split(graph):
    split, arguments = passes.split_param_invariant(graph), arguments_for(graph)
    prepared = ir.evaluate(
        ir.verify(split.prepare), [arguments[i] for i in split.prepare_positions]
    )
    given = [arguments[i] for i in split.main_positions]
    results = ir.evaluate(ir.verify(split.main), [*given, *prepared])
    for got, want in zip(results, ir.evaluate(graph, arguments), strict=True):
        assert_matches(got, want, exact=True)
    return split


def test_weights_are_prepared_once():
    split = check_split(ir.build(lambda x, w, scale: [x @ (w * scale)], [X, W, SCALE]))
    assert split.prepare.op_counts() == {"multiply": 1} and split.main.op_counts() == {"matmul": 1}
    assert (split.prepare_params, split.main_params) == (("w", "scale"), ())
    assert [x.name for x in split.main.inputs] == ["x", *split.boundary]


def test_hoisting_reaches_into_control_flow():
    def function(x, w, scale, flag):
        def step(trip, x):
            return ir.cond(flag, lambda: [x @ ops.tanh(ops.sin(w))], lambda: [x * scale])

        return ir.repeat(3, step, [x])

    split = check_split(ir.build(function, [X, W, SCALE, Type(BOOL)]))
    assert split.prepare.op_counts() == {"sin": 1, "tanh": 1} and len(split.boundary) == 1
    assert (split.prepare_params, split.main_params) == (("w",), ("scale",))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, row, small: x + row,
        lambda x, row, small: x @ (ir.astype(small, FLOAT32) * row),
        lambda x, row, small: x @ ir.astype(ir.transpose(small, (1, 0)), FLOAT32),
    ],
)
def test_nothing_is_prepared_that_would_take_more_memory(function):
    inputs = [X, Param(Type(FLOAT32, (4,)), "row"), Param(Type(np.dtype("i1"), (4, 4)), "small")]
    graph = ir.build(lambda *values: [function(*values)], inputs)
    assert passes.split_param_invariant(graph) is None


def test_a_loop_that_may_not_run_is_not_prepared():
    def function(flag, w):
        return ir.cond(flag, lambda: ir.loop(lambda i, w: (ir.TRUE, -w), [w]), lambda: [w])

    assert passes.split_param_invariant(ir.build(function, [Type(BOOL), W])) is None


@pytest.mark.parametrize("name", ["branches-f32", "nested_control-f32", "calls-f32", "prints"])
def test_inline_if(name):
    sample = SAMPLES[name]
    graph = ir.verify(passes.inline_if(sample.graph))
    assert graph.op_counts()["if"] == 0
    sample.check(ir.evaluate(graph, sample.arguments))


def test_lowered_code_prints_only_what_would_have_run():
    sample, shown = SAMPLES["prints"], []
    for graph in (sample.graph, passes.lower_control_flow(sample.graph)):
        PRINTED.clear()
        ir.evaluate(graph, sample.arguments)
        shown.append(list(PRINTED))
    assert shown[0] == shown[1]


def test_a_loop_in_a_branch_not_taken_does_not_run():
    def function(flag, n):
        return ir.cond(flag, lambda: ir.loop(lambda i, n: (ir.TRUE, n + 1), [n]), lambda: [n])

    graph = passes.inline_if(ir.build(function, [Type(BOOL), Type(INT64)]))
    assert ir.evaluate(graph, [False, 5]) == [5]


@pytest.mark.parametrize("start", range(5))
def test_unrolled_carries_freeze_for_good(start):
    def function(n):
        def step(trip, n, total):
            (total,) = ir.repeat(n % 3, lambda i, total: [total + i + trip], [total])
            return ops.not_equal(n, 2), *ir.cond(
                n > 3, lambda: [n * 2, total], lambda: [n + 1, -total]
            )

        return ir.loop(step, [n, n], limit=4, go=n > 0)

    graph = ir.build(function, [Type(INT64)])
    flat = ir.verify(passes.lower_control_flow(graph))
    assert not any(node.subgraphs for node in flat.nodes)
    assert ir.evaluate(flat, [start]) == ir.evaluate(graph, [start])


def test_unrolling_needs_a_bound():
    with pytest.raises(Error, match=r"(?s)no bound.*samples\.py.*max_iterations"):
        passes.unroll_while(SAMPLES["conditional_loops-f64"].graph)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_precision_changes_only_products(precision, dtype):
    graph = ir.build(lambda x: ir.repeat(2, lambda i, y: [y @ x + 1], [x]), [Type(dtype, (4, 4))])
    lowered = ir.verify(passes.with_precision(graph, precision))
    (product,) = (node for node in lowered.walk() if node.op is ops.matmul)
    assert precision in (product.attrs["precision"], product.inputs[0].dtype.name)
    assert product.attrs["dtype"] == FLOAT32 and lowered.output_types == graph.output_types
    got, want = (ir.evaluate(x, arguments_for(graph)) for x in (lowered, graph))
    np.testing.assert_allclose(got, want, atol=0.1)


def test_an_unknown_precision_is_refused():
    with pytest.raises(Error, match="'tf32'"):
        passes.with_precision(SAMPLES["matmul_tf32"].graph, "half")


def test_a_users_pass_reaches_into_loops_and_keeps_lines_and_names():
    @passes.rewrites(ops.add)
    def swap_operands(a, b):
        return b + a

    graph = ir.build(lambda x, w: ir.repeat(2, lambda i, x: [x + w], [x]), [X, W], "sum")
    result = passes.rewrite(graph, [swap_operands])
    before, after = (x.nodes[0].attrs["body"] for x in (graph, result))
    assert after.nodes[0].inputs == after.inputs[:0:-1]
    assert after.nodes[0].source == before.nodes[0].source
    assert str(result).startswith("graph sum(%x: f32[4,4], param %w: f32[4,4])")


def test_a_rule_of_the_wrong_type_is_named():
    @passes.rewrites(ops.negative)
    def compare_instead(x):
        return x < 0

    with pytest.raises(Error, match="compare_instead"):
        passes.rewrite(ir.build(lambda x: [-x], [X]), [compare_instead])


def test_dead_results_carries_and_captures_are_pruned():
    def function(x, w, flag):
        def step(trip, a, b, dead):
            return b, *ir.cond(flag, lambda: [-a, dead * w], lambda: [a, w])

        return ir.repeat(3, step, [x, x, x])[:1]

    (loop,) = passes.eliminate_dead_code(ir.build(function, [X, W, Type(BOOL)])).nodes
    assert len(loop.outputs) == 2 and len(loop.inputs) == 5
    assert loop.attrs["body"].op_counts() == {"if": 1, "negative": 1}
