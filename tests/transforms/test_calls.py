"""Checkpoints, custom rules, and calls with other tags."""

import functools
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
from rlx.errors import Error
from rlx.ir import ops


def thunk(function, like):
    return functools.cache(lambda: build(function, like))


def wave(x, w, n):
    return ops.sin(x * w), n + 1


def opaque(x, w, n):
    """A body whose own derivative is wrong, so that only a custom rule passes."""
    y, n = wave(x, w, n)
    return ops.stop_gradient(y), n


def with_jvp(x, w, n):
    def rule(x, w, n, dx, dw):
        return *with_jvp(x, w, n), ops.cos(x * w) * (dx * w + x * dw)

    return transforms.custom_jvp(build(opaque, [x, w, n]), thunk(rule, [x, w, n, x, w]), [x, w, n])


def with_vjp(x, w, n):
    def ahead(x, w, n):
        return *with_vjp(x, w, n), x, w

    def back(x, w, cotangent):
        slope = ops.cos(x * w) * cotangent
        return slope * w, total(slope * x)

    rules = thunk(ahead, [x, w, n]), thunk(back, [x, w, x])
    return transforms.custom_vjp(build(opaque, [x, w, n]), *rules, [x, w, n])


def with_checkpoint(*operands):
    return transforms.checkpoint(build(with_jvp, operands), operands)


def with_unknown_tag(*operands):
    return ops.call.bind(*operands, body=build(wave, operands), tag="other")


def in_loop(call):
    def program(x, w, n):
        def step(i, x):
            return ir.cond(i < 2, lambda: call(x, w, i)[:1], lambda: [x * x])

        return ir.repeat(n, step, [x])

    program.__name__ = f"{call.__name__}_in_loop"
    return program


CALLS = [with_jvp, with_vjp, with_checkpoint, with_unknown_tag]
PROGRAMS = [*CALLS, *map(in_loop, CALLS)]
ELEMENTS = [[random(2, seed=n), random(seed=n), np.array(n)] for n in (3, 0, 1)]


@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives(program):
    graph = build(program, ELEMENTS[0])
    check_derivatives(graph, ELEMENTS[0], order=3 if program in CALLS else 2)
    check_derivatives(graph, ELEMENTS[0], 1, [False, True, False])


@pytest.mark.parametrize("program", PROGRAMS)
def test_rules_survive_batching(program):
    graph = build(program, ELEMENTS[0])
    for flags in itertools.product((False, True), repeat=3):
        check_batching(graph, ELEMENTS, flags)
        stacked = [np.stack(xs) if flag else xs[0] for xs, flag in zip(zip(*ELEMENTS), flags)]
        check_derivatives(batched(graph, flags, 3), stacked, order=1)


def test_rules_are_traced_only_when_differentiated():
    def never():
        raise AssertionError

    def program(x, y):
        body = build(ops.sin, [y])
        return (
            x
            * transforms.custom_vjp(body, never, never, transforms.custom_jvp(body, never, [y]))[0]
        )

    graph = batched(build(program, [1.0, 1.0]), [True, True], 2)
    check_derivatives(graph, [random(2), random(2, seed=1)], 1, [True, False])


def test_a_linear_function_may_be_its_own_rule():
    def double(x):
        rule = thunk(lambda x, dx: [*double(x), *double(dx)], [x, x])
        return transforms.custom_jvp(build(lambda x: x * 2, [x]), rule, [x])

    check_derivatives(build(double, [1.0]), [1.0])


def scaled_jvp(x, c):
    rule = thunk(lambda x, dx, c: [x * c, dx * c], [x, x, c])
    return transforms.custom_jvp(build(ops.multiply, [x, c]), rule, [x, c], captures=1)


def scaled_vjp(x, c):
    product = thunk(ops.multiply, [x, c])
    return transforms.custom_vjp(product(), product, product, [x, c], captures=1)


@pytest.mark.parametrize("program", [scaled_jvp, scaled_vjp])
def test_captures_have_no_derivatives(program):
    graph = build(program, [2.0, 3.0])
    check_derivatives(graph, [2.0, 3.0], 1, [True, False])
    check_derivatives(batched(graph, [False, True], 2), [2.0, random(2)], 1, [True, False])
    for mode in (forward, reverse):
        with pytest.raises(Error, match="closes over a value that is being differentiated"):
            mode(graph)


def test_a_checkpoint_keeps_only_its_operands_and_prints_once():
    shown = []

    def body(x):
        ops.host.bind(ir.TRUE, x, call=shown.append, types=())
        return total(ops.exp(ops.exp(x * ir.constant(np.ones(9)))))

    def program(x):
        return ir.repeat(2, lambda i, y: transforms.checkpoint(build(body, [y]), [y * 0.1]), [x])

    graph = gradient(build(program, [1.0]))
    carried = [x.shape for node in graph.nodes if node.op is ops.while_ for x in node.outputs]
    assert set(carried) <= {(), (2,)}
    ir.evaluate(graph, [1.0])
    assert_close(shown, [0.1, 0.9 * np.exp(np.exp(0.1))])
