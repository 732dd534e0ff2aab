import numpy as np
import pytest
from ir.samples import SAMPLES, assert_matches

from rlx import ir
from rlx.ir import Type, ops
from rlx.passes.complex import split_complex
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.expand import inline_calls, resolve_duplicates


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    "transform", [eliminate_dead_code, inline_calls, resolve_duplicates, split_complex]
)
def test_meaning_is_kept(transform, name):
    sample = SAMPLES[name]
    sample.check(ir.evaluate(ir.verify(transform(sample.graph)), sample.arguments))


def test_calls_are_inlined_unless_kept():
    graph = SAMPLES["calls-f32"].graph
    assert inline_calls(graph).op_counts()["call"] == 0
    kept = inline_calls(graph, frozenset({"inner"}))
    assert [node.attrs["tag"] for node in kept.walk() if node.op is ops.call] == ["inner"]


def test_only_combining_scatters_keep_duplicates():
    graph = resolve_duplicates(SAMPLES["scatters-f32"].graph)
    scatters = [node.attrs for node in graph.walk() if node.op is ops.scatter]
    assert all(attrs["unique"] or attrs["combine"] for attrs in scatters)


@pytest.mark.parametrize("name", SAMPLES)
def test_complex_values_stay_at_the_edges(name):
    edges = (ops.complex_, ops.real, ops.imag, ops.call, ops.host)
    for node in split_complex(SAMPLES[name].graph).walk():
        if not (node.op.library or node.op in edges):
            assert all(x.dtype.kind != "c" for x in (*node.inputs, *node.outputs)), node.op


@pytest.mark.parametrize(
    ("op", "values"),
    [
        (ops.sqrt, [complex(np.inf, 1), complex(-np.inf, 1), complex(1, np.inf), 1e-300j, -0.0]),
        (ops.exp, [np.inf, -np.inf, 1000]),
        (ops.log, [0, -1, 1e-200j]),
        (ops.tanh, [1000 + 1j, -1000, np.pi / 2 * 1j]),
        (lambda z: 1 / z, [0, 1e300 + 1e300j, 1e-300j]),
    ],
)
def test_extreme_complex_arguments(op, values):
    z = np.array(values, complex)
    graph = ir.build(lambda z: [op(z)], [Type(z.dtype, z.shape)])
    (got,), (want,) = ir.evaluate(split_complex(graph), [z]), ir.evaluate(graph, [z])
    assert_matches(got.real, want.real)
    assert_matches(got.imag, want.imag)
