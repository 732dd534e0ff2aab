"""Attention as steps of a plan. Operands stay expressions, so views and masks cost no memory."""

from __future__ import annotations

from collections.abc import Sequence

from rlx.ir import Node, Type, Value, attention
from rlx.ir.types import BOOL
from rlx.lower.gpu.block import Block
from rlx.lower.gpu.index import axes, axis_variables, ravel, stride
from rlx.lower.gpu.plan import Template
from rlx.lower.gpu.scalars import TRUE, Load
from rlx.lower.gpu.terms import Term

TAGS = frozenset(attention.CALLS)


def streamed(node: Node) -> Sequence[Value]:
    """The operands of a call that tensor cores read again and again."""
    return node.inputs[: attention.FIRST_MASK[node.attrs["tag"]]]


def lower_call(block: Block, node: Node) -> list[Term]:
    tag, (q, k, v, *rest) = node.attrs["tag"], node.inputs
    masks = node.inputs[attention.FIRST_MASK[tag] :]
    operands = {"q": q, "k": k, "v": v} | {"keep" if x.dtype == BOOL else "bias": x for x in masks}
    operands |= dict(zip(("out", "log_sum", "lost", "d_out"), rest[: len(rest) - len(masks)]))
    given = {name: block.term(x) for name, x in operands.items()}
    shapes = {name: x.shape for name, x in operands.items()}

    def result(name: str, type: Type, like: str) -> dict[str, Load]:
        shapes[name] = type.shape
        return {name: _allocate(block, type, given[like], shapes[like])}

    def add(name: str, reads: dict[str, Term], writes: dict[str, Load]) -> None:
        block.steps.append(
            Template(name, node.attrs["form"], shapes, reads, writes, block.sources())
        )

    first, second, third = (x.type for x in node.outputs)
    if tag == attention.FORWARD:
        results = result("out", first, "q") | result("log_sum", second, "q")
        results |= result("lost", third, "q")
        add("attention", given, results)
        return [*results.values()]
    # Each kernel sums along one axis of the scores, so neither needs atomics.
    dq, mean = result("dq", first, "q"), result("mean", operands["lost"].type, "q")
    others = result("dk", second, "k") | result("dv", third, "v")
    add("attention_queries", given, dq | mean)
    add("attention_keys", {name: x for name, x in given.items() if name != "out"} | mean, others)
    return [*dq.values(), *others.values()]


def _allocate(block: Block, type: Type, like: Term, shape: tuple[int, ...]) -> Load:
    """A new array. If it has as many axes as `like` they lie in the same order in memory, so that
    undoing the transpose that split the heads moves nothing."""
    order = list(range(type.ndim))
    if isinstance(like, Load) and len(shape) == type.ndim:
        strides = [abs(stride(like.offset, x)) for x in axis_variables(shape)]
        moving = [axis for axis in order[:-1] if strides[axis]]
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis])):
            order[place] = axis
    stored = tuple(type.shape[axis] for axis in order)
    offset = ravel([axes(type.shape)[axis] for axis in order], stored)
    load = Load(block.allocate(Type(type.dtype, stored)), offset, TRUE)
    block.rearranged.add(load)
    return load
