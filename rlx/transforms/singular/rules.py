"""Giving a step, or a value, another derivative than its own."""

from __future__ import annotations

import functools
from collections.abc import Callable

from rlx import ir
from rlx.ir import Node, Value
from rlx.transforms.calls import custom_jvp
from rlx.transforms.common import types_of
from rlx.transforms.dependence import is_inexact
from rlx.transforms.singular.kinks import Kink, Values, values_of


def with_rule(
    operands: Values, body: Callable[..., Values], rule: Callable[[Values, Values], Values]
) -> Values:
    """`body(*operands)`. Under a derivative, `rule` gives that, and then its tangents."""
    types, count = types_of(operands), len(operands)
    both = [*types, *types_of(filter(is_inexact, operands))]
    build = functools.partial(ir.build, lambda *xs: rule(xs[:count], xs[count:]), both)
    return custom_jvp(ir.build(body, types), functools.cache(build), operands)


def with_slope_of(x: Value, other: Value) -> Value:
    return with_rule([x, other], lambda x, _: [x], lambda xs, slopes: [xs[0], slopes[1]])[0]


def ruled_kink(node: Node, inputs: Values, rule: Callable[[Kink], Values]) -> Values:
    """A kink's result and a count of zero. Under a derivative, `rule` gives both and a tangent."""
    return with_rule(
        values_of(*ir.copy_node(node, inputs)),
        lambda out, *_: [out, ir.index(0)],
        lambda values, tangents: rule(Kink.of(node, values, tangents)),
    )
