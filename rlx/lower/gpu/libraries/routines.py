"""Ops that stand for one call of a library. Only lowering makes them, so no saved graph has one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rlx.ir import Node, Op, Type
from rlx.lower.gpu.schedule import Routine
from rlx.lower.nests.block import Block, read
from rlx.lower.nests.index import axes
from rlx.lower.nests.plan import Template
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.terms import Buffer, Term

#: Each by its name. The emulator runs its reference.
ROUTINES: dict[str, Op] = {}


def routine(reference: Callable[..., Any]) -> Callable[[Callable[..., Any]], Op]:
    """Define a routine by its type rule, as `ir.op` does an op."""

    def define(rule: Callable[..., Any]) -> Op:
        op = Op(rule.__name__, rule, reference, library=True, is_listed=False)
        return ROUTINES.setdefault(op.name, op)

    return define


def lower_routine(block: Block, node: Node) -> list[Term]:
    """For a routine that only reads its operands."""
    results = [block.allocate(x.type) for x in node.outputs]
    return add_routine(block, node, [block.buffer(x) for x in node.inputs], results)


def lower_in_place(block: Block, node: Node) -> list[Term]:
    """For a routine whose first result replaces its last operand."""
    *kept, last = node.inputs
    home = block.home(last)
    if not (home and block.claim(last, kept)):
        home = block.copy(block.term(last), last.type, last)
    results = [home, *(block.allocate(x.type) for x in node.outputs[1:])]
    return add_routine(block, node, [*map(block.buffer, kept), home], results)


def add_routine(
    block: Block, node: Node, operands: Sequence[Buffer], results: Sequence[Buffer]
) -> list[Term]:
    types = [x.type for x in (*node.inputs, *node.outputs)]
    block.steps.append(routine_step(block, node, operands, results, node.op.name, types))
    return [read(buffer, x.shape) for buffer, x in zip(results, node.outputs)]


def routine_step(
    block: Block,
    node: Node,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    name: str,
    types: Sequence[Type],
) -> Template:
    """A call on the arrays of `types` that start the `operands` and then the `results`.

    Any results beyond those are arrays that it spoils.
    """

    def whole(buffers: Sequence[Buffer]) -> dict[str, Load]:
        return {str(i): Load(x, axes((x.length,))[0], TRUE) for i, x in enumerate(buffers)}

    given, made = tuple(types[: len(operands)]), tuple(types[len(operands) :])
    call = Routine(name, given, made, tuple(node.attrs.items()))
    return Template(name, call, {}, whole(operands), whole(results), block.sources())
