import dataclasses

import numpy as np
import pytest
from ir.samples import PRINTED, SAMPLES

from rlx import ir
from rlx.errors import Error
from rlx.ir import Graph, Input, Node, Param, Type, Value, ops
from rlx.ir.types import FLOAT32, INT64

VECTOR = Type(FLOAT32, (3,))


def test_every_op_has_a_sample():
    sampled = {name for sample in SAMPLES.values() for name in sample.graph.op_counts()}
    assert sampled == set(ir.OPS)


def test_equal_nodes_are_one_and_prints_are_not():
    assert ir.build(lambda x: [x * 2, x * 2], [VECTOR]).op_counts()["multiply"] == 1
    sample = SAMPLES["prints"]
    PRINTED.clear()
    ir.evaluate(sample.graph, sample.arguments)
    assert PRINTED == [[], [0, [1.5, 2]], [2, [6, 8]], [1 << 40], []]


def test_printer():
    def function(x, w):
        with ir.at(None):
            return ir.repeat(4, lambda trip, x: [x * w + ir.constant(np.ones(3), FLOAT32)], [x])

    graph = ir.build(function, [Input(VECTOR, "x"), Param(VECTOR, "w")], "affine")
    assert str(graph).splitlines() == [
        "graph affine(%x: f32[3], param %w: f32[3]):",
        "  %2: f32[3] = while(4, True, %x, %w)",
        "    body(%3: i64[], %4: f32[3], %5: f32[3]):",
        "      %6: f32[3] = multiply(%4, %5)",
        "      %7: f32[3] = add(%6, [1.0, 1.0, 1.0])",
        "      return True, %7",
        "  return %2",
    ]


def test_printer_shows_source_lines():
    assert "# test_graphs.py:" in str(ir.build(lambda x: [-x], [VECTOR]))


def test_ops_check_their_operands():
    with pytest.raises(TypeError, match=r"add\(f32\[3\], i64\[3\]\)"):
        ir.build(lambda a, b: [a + b], [VECTOR, Type(INT64, (3,))])


def test_values_cannot_leave_their_scope():
    leaked = []
    with pytest.raises(Error, match="outside"):
        ir.build(
            lambda x: [ir.repeat(2, lambda i, y: leaked.append(y) or [y], [x]), -leaked[0]],
            [VECTOR],
        )


def test_verifier_finds_misplaced_values():
    graph = ir.build(lambda x: [ops.exp(-x)], [VECTOR])
    with pytest.raises(Error, match="used before it is defined"):
        ir.verify(dataclasses.replace(graph, nodes=graph.nodes[::-1]))
    with pytest.raises(Error, match="defined twice"):
        ir.verify(dataclasses.replace(graph, nodes=graph.nodes * 2))


def test_verifier_finds_wrong_types():
    x = Input(VECTOR)
    node = Node(ops.negative, (x,), {}, None)
    node.outputs = (Value(Type(INT64), node, None, 0),)
    with pytest.raises(Error, match="wrong types"):
        ir.verify(Graph((x,), (node,), node.outputs))


def test_known_follows_constants_only():
    with ir.Scope() as scope:
        assert ir.known(ops.iota(size=3) * 2).tolist() == [0, 2, 4]
        assert ir.known(ops.iota(size=3) * 2, effort=3) is None
        assert ir.known(scope.input(VECTOR) * 2) is None
