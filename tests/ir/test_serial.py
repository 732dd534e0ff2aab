"""Graphs as data, and their digests."""

import json

import numpy as np
import pytest
from ir.samples import SAMPLES

from rlx import ir
from rlx.errors import Source
from rlx.ir import integers, ops, serial
from rlx.ir.types import FLOAT32, FLOAT64, INT64

ONE_OF_EACH = {name.partition("-")[0]: x for name, x in SAMPLES.items()}
# These have made-up tags and Python functions. Those of real programs are tested by saving them.
del ONE_OF_EACH["calls"], ONE_OF_EACH["prints"]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_graph_comes_back_the_same(name):
    graph = ONE_OF_EACH[name].graph
    encoder = serial.Encoder(lambda name, function: None)
    encoder.graph(graph)
    decoder = serial.Decoder([x.array for x in encoder.constants], [*encoder.sources], None)
    *_, decoded = map(decoder.add, json.loads(json.dumps(encoder.graphs)))
    assert repr(decoded) == repr(graph)
    assert ir.digest(decoded, names=True) == ir.digest(graph, names=True)


def example(dtype=FLOAT32, shape=(2, 2), axis=0, op=ops.add, last=0.0, swap=False, line=1):
    def step(trip, x):
        operands = [x, ir.constant([[1, 2], [3, last]], dtype)]
        return [ops.subtract(*operands[:: -1 if swap else 1])]

    def body(x, unused):
        with ir.at(Source("f.py", line, "f")):
            return [ops.scan(*ir.repeat(3, step, [x]), combine=op, axis=axis)]

    return ir.build(body, [ir.Type(dtype, (2, 2)), ir.Type(dtype, shape)])


def test_a_digest_covers_all_that_code_depends_on():
    changes = {"dtype": FLOAT64, "shape": (4,), "axis": 1, "op": ops.multiply, "swap": True}
    changes = [*changes.items(), ("last", -0.0), ("last", np.nan), ("line", 1)]
    assert len({ir.digest(example(**dict([change]))) for change in changes}) == len(changes)


def test_a_digest_covers_the_ranges_of_lengths():
    graphs = [ir.build(lambda n: [n], [ir.Type(INT64)]) for _ in range(2)]
    integers.assume(graphs[0].inputs[0], 2, 8)
    assert ir.digest(graphs[0]) != ir.digest(graphs[1])


def test_a_digest_covers_source_lines_on_request():
    assert ir.digest(example(line=1)) == ir.digest(example(line=2))
    assert ir.digest(example(line=1), names=True) != ir.digest(example(line=2), names=True)
