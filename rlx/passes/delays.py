"""Sparing a loop the store of an array that is only another carry, a trip late and scaled.

The gradient of a leapfrog step has one: the adjoint of the state before is minus that of the state.
"""

from __future__ import annotations

from collections.abc import Mapping

from rlx import ir
from rlx.ir import Constant, Graph, Value, integers, ops
from rlx.passes.rewrite import Replacement, rewrites, split_operands

#: A smaller array costs less to store than the loop's extra copies of its body cost to compile.
MIN_DELAYED_SIZE = 1 << 16

_SCALINGS = (ops.negative, ops.multiply, ops.scale)


@rewrites(ops.while_)
def delay_scalings(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    """Carry such an array unscaled, so that buffers merely swap, and scale it where it is read."""
    if integers.bounds(limit)[0] < 1 or not ir.uniform(go):
        return None
    carries, captures = split_operands(operands, body)
    inputs, results = body.inputs[1 : len(body.outputs)], body.outputs[1:]
    outside: dict[Value, Value] = dict(zip(body.inputs[len(body.outputs) :], captures))
    sources = {
        place: inputs.index(source)
        for place, x in enumerate(results)
        if x.op in _SCALINGS and x.type.size >= MIN_DELAYED_SIZE
        if (source := _scaled(x, outside)) in inputs and source is not inputs[place]
    }
    if not sources:
        return None

    def scaled(place: int, x: Value) -> Value:
        return _copied(results[place], {**outside, inputs[sources[place]]: x})

    def step(trip: Value, *values: Value) -> list[Value]:
        trip = integers.assume_trip(trip, limit)
        given = [
            ops.where(trip < 1, x, scaled(i, x)) if i in sources else x
            for i, x in enumerate(values)
        ]
        go, *new = ir.inline(body, [trip, *given, *captures])
        return [go, *(given[sources[i]] if i in sources else x for i, x in enumerate(new))]

    last = ir.loop(step, carries, limit=limit, go=go)
    return [scaled(i, x) if i in sources else x for i, x in enumerate(last)]


def _scaled(x: Value, outside: Mapping[Value, Value]) -> Value | None:
    """The array that `x` is a multiple of, by numbers that no trip changes."""

    def is_fixed(y: Value) -> bool:
        number = y.inputs[0] if y.op is ops.broadcast else y
        return not number.shape and (number in outside or isinstance(number, Constant))

    while x.op in _SCALINGS:
        varying = [y for y in x.inputs if not is_fixed(y)]
        if len(varying) != 1:
            return None
        (x,) = varying
    return x


def _copied(x: Value, given: Mapping[Value, Value]) -> Value:
    if not x.node:
        return given.get(x, x)
    return ir.copy_node(x.node, [_copied(y, given) for y in x.inputs])[0]
