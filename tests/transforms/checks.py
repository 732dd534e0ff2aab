"""Checking transformed graphs against finite differences and Python loops."""

from types import SimpleNamespace

import numpy as np

from rlx import ir, transforms
from rlx.ir import Type, ops
from rlx.ir.types import kind
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms.common import dense, pick, unpack
from rlx.transforms.dependence import is_inexact
from rlx.transforms.singular import Care

STEP = 1e-6


def random(*shape, seed=0, dtype=float):
    generator = np.random.default_rng([seed, *shape])
    x = generator.normal(size=shape) + 1j * generator.normal(size=shape)
    return np.asarray(x if kind(np.dtype(dtype)) == "c" else x.real).astype(dtype)


def total(x):
    return ops.reduce(x, combine=ops.add, axes=tuple(range(x.ndim)))


def build(function, like):
    """The verified graph of `function`, for inputs like these arrays or values."""

    def outputs(*inputs):
        results = function(*inputs)
        return [results] if isinstance(results, ir.Value) else list(results)

    like = [x if isinstance(x, ir.Value) else np.asarray(x) for x in like]
    graph = ir.verify(ir.build(outputs, [Type(x.dtype, x.shape) for x in like]))
    return ir.verify(eliminate_dead_code(graph))


def inexact(values):
    return [is_inexact(x) for x in values]


#: As in a user's first call, tangled ties give NaN.
NO_TIES = SimpleNamespace(care=lambda: Care.WATCH)


def forward(graph, wrt=None):
    """From the inputs and the tangents of those in `wrt`, to the outputs and their tangents."""
    wrt, count = wrt or inexact(graph.inputs), len(graph.inputs)

    def run(*inputs):
        outputs, tangents = transforms.jvp(graph, inputs[:count], unpack(inputs[count:], wrt))
        return [*outputs, *pick(map(dense, tangents, outputs), inexact(outputs))]

    return build(run, [*graph.inputs, *pick(graph.inputs, wrt)])


def reverse(graph, wrt=None):
    """From the inputs and the outputs' cotangents, to the outputs and the inputs' cotangents."""
    wrt, count, seeded = wrt or inexact(graph.inputs), len(graph.inputs), inexact(graph.outputs)

    def run(*inputs):
        outputs, pullback = transforms.vjp(graph, inputs[:count], wrt, seeded)
        return [*outputs, *pick(map(dense, pullback(unpack(inputs[count:], seeded)), inputs), wrt)]

    return build(run, [*graph.inputs, *pick(graph.outputs, seeded)])


def gradient(graph):
    """From the inputs to the gradient of the only output with respect to the first of them."""
    wrt = [i == 0 for i in range(len(graph.inputs))]

    def run(*inputs):
        (loss,), pullback = transforms.vjp(graph, inputs, wrt, [True], hope=NO_TIES)
        return dense(pullback([ir.full(loss.type, 1)])[0], inputs[0])

    return build(run, graph.inputs)


def batched(graph, flags, size):
    """`graph` for a batch, with a batch axis on every output."""

    def run(*inputs):
        outputs, _ = transforms.batch(graph, inputs, flags, size)
        return [ir.broadcast_to(x, (size, *old.shape)) for x, old in zip(outputs, graph.outputs)]

    shapes = [(size,) * flag + x.shape for x, flag in zip(graph.inputs, flags)]
    return build(run, [np.empty(shape, x.dtype) for shape, x in zip(shapes, graph.inputs)])


def assert_close(got, expected, tolerance=1e-10):
    for position, (a, b) in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"output {position}")


def pairing(first, second):
    return sum(np.sum(a * b).real for a, b in zip(first, second, strict=True))


def check_derivatives(graph, arguments, order=2, wrt=None):
    """Check both modes, then both modes of each of them, and so on up to `order`."""
    wrt, count = wrt or inexact(graph.inputs), len(graph.outputs)
    smooth = inexact(graph.outputs)

    def directions(values, seed):
        return [random(*x.shape, seed=seed + i, dtype=x.dtype) for i, x in enumerate(values)]

    tangents = directions(pick(graph.inputs, wrt), 100 * order)
    cotangents = directions(pick(graph.outputs, smooth), 1000 * order)

    def nudged(step):
        moved = zip(arguments, unpack(tangents, wrt))
        return pick(
            ir.evaluate(graph, [x if t is None else x + step * t for x, t in moved]), smooth
        )

    expected = ir.evaluate(graph, arguments)
    differences = [(a - b) / (2 * STEP) for a, b in zip(nudged(STEP), nudged(-STEP))]
    assert all(np.isfinite(x).all() for x in differences)
    modes = [
        (forward(graph, wrt), [*arguments, *tangents]),
        (reverse(graph, wrt), [*arguments, *cotangents]),
    ]
    pushed, pulled = (ir.evaluate(*mode) for mode in modes)
    assert_close(pushed[:count] + pulled[:count], expected * 2)
    assert_close(pushed[count:], differences, 1e-6)
    assert_close([pairing(pulled[count:], tangents)], [pairing(pushed[count:], cotangents)], 1e-9)
    if order > 1:
        for mode in modes:
            check_derivatives(*mode, order - 1)


def check_batching(graph, elements, flags):
    """Check a batch of argument lists, in which those not in `flags` are the first element's."""
    elements = [[x if f else y for x, y, f in zip(one, elements[0], flags)] for one in elements]
    stacked = [np.stack(xs) if flag else xs[0] for xs, flag in zip(zip(*elements), flags)]
    expected = map(np.stack, zip(*(ir.evaluate(graph, one) for one in elements)))
    assert_close(ir.evaluate(batched(graph, flags, len(elements)), stacked), list(expected))
