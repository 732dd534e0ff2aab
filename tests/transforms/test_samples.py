"""The transforms on every dtype, on empty arrays and at extreme indices."""

import numpy as np
import pytest
from ir.samples import SAMPLES
from transforms.checks import batched, forward, inexact, reverse

from rlx import ir
from rlx.transforms.common import pick

PURE = [name for name, sample in SAMPLES.items() if sample.arguments and name != "prints"]


@pytest.mark.parametrize("name", PURE)
def test_batching(name):
    sample = SAMPLES[name]
    for parity in (0, 1):
        flags = [i % 2 == parity for i in range(len(sample.arguments))]
        arguments = [np.stack([x, x]) if flag else x for x, flag in zip(sample.arguments, flags)]
        sample.check([x[1] for x in ir.evaluate(batched(sample.graph, flags, 2), arguments)])


@pytest.mark.parametrize("name", [name for name in PURE if any(inexact(SAMPLES[name].arguments))])
def test_zero_seeds_give_the_outputs_and_derivatives_of_the_right_types(name):
    sample = SAMPLES[name]
    inputs, outputs = sample.graph.inputs, sample.graph.outputs
    for mode, seeded, results in [(forward, inputs, outputs), (reverse, outputs, inputs)]:
        graph = mode(sample.graph)
        expected = [x.type for x in pick(results, inexact(results))]
        assert list(graph.output_types[len(outputs) :]) == expected
        seeds = [np.zeros(x.shape, x.dtype) for x in pick(seeded, inexact(seeded))]
        sample.check(ir.evaluate(graph, [*sample.arguments, *seeds])[: len(outputs)])
