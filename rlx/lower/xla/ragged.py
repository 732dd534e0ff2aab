"""Masked work in a loop, made to cost its length rather than its bound.

A ragged array is padded to its bound and masked by `iota < length`. Reducing, multiplying or
writing one becomes an inner loop that stops at the length, and computes its operand block by block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rlx import ir
from rlx.ir import Graph, Node, Op, Type, Value, integers, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import BOOL, HALVES, Shape
from rlx.lower.xla.blocks import Block, Blocks, all_of, read, whole
from rlx.passes.axes import mask_length, underneath
from rlx.passes.rewrite import reemit
from rlx.passes.views import is_at

#: How many positions a trip covers, in loops that each take up where the one before stopped.
#: LLVM vectorises a write only in chunks that are too long for it to unroll.
_READ_CHUNKS, _WRITE_CHUNKS = (8, 1), (64, 8, 1)
#: A shorter axis is cheaper to mask than to loop over.
LEAST_BOUND = 64

#: How far each ragged axis goes.
Lengths = dict[int, Value]
#: Gives the next carry from a way to compute blocks, a block and the carry.
Step = Callable[[Blocks, Block, Value], Value]


def loop_to_lengths(graph: Graph) -> Graph:
    if not any(node.op is ops.iota and node.attrs["size"] >= LEAST_BOUND for node in graph.walk()):
        return graph
    outside = functools.partial(_visit, False)
    return ir.build(lambda *inputs: ir.inline(graph, inputs, outside), graph.inputs, graph.name)


def _visit(in_loop: bool, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    rule = _RULES.get(node.op) if in_loop else None
    if rule and all(x.type.size for x in inputs) and (found := rule(*inputs, **node.attrs)):
        return [found]
    return reemit(node, inputs, functools.partial(_visit, in_loop or node.op is ops.while_))


def _sweep(shape: Shape, lengths: Lengths, step: Step, first: Value, sizes: Sequence[int]) -> Value:
    """Run `step` over blocks that cover `shape` up to its lengths: chunks, then single places."""
    scope = current_scope()
    *outer, last = sorted(lengths)
    ends = {axis: ir.index(integers.clamp(n, 0, shape[axis])) for axis, n in lengths.items()}

    def chunks(size: int, block: Block, done: Value, carry: Value) -> tuple[Value, Value]:
        """Cover as many whole chunks from `done` on as do not overhang, unless they are single."""

        def chunk(trip: Value, carry: Value) -> tuple[Value, list[Value]]:
            part = block.along(last, integers.linear((size, trip), (1, done)), size)
            within = {part.starts[axis]: length for axis, length in lengths.items()}
            blocks = Blocks(scope, within, hopeful=size > 1)
            return step(blocks, part, carry), blocks.assumptions

        count = (ends[last] - done) // size
        # Places are linear in the trip, so what holds for the first and the last holds for all.
        needs = [need for trip in (ir.index(0), count - 1) for need in chunk(trip, carry)[1]]
        count = ir.select(all_of(needs), count, ir.index(0))
        (carry,) = ir.repeat(count, lambda trip, carry: chunk(trip, carry)[:1], [carry])
        return done + count * size, carry

    def along_last(block: Block, carry: Value) -> Value:
        done = ir.index(0)
        for size in sizes:
            done, carry = chunks(size, block, done, carry)
        return carry

    def along(axes: Sequence[int], block: Block, carry: Value) -> Value:
        def one(trip: Value, carry: Value) -> list[Value]:
            return [along(axes[1:], block.along(axes[0], trip, 1), carry)]

        return ir.repeat(ends[axes[0]], one, [carry])[0] if axes else along_last(block, carry)

    return along(outer, whole(shape), first)


def _padding(x: Value, axis: int) -> tuple[Value, Any] | None:
    """A position along `axis`, and the one number that `x` holds from there on."""
    if x.shape[axis] < LEAST_BOUND or x.dtype in HALVES:
        return None
    x, axis = underneath(x, axis)
    if x.op is ops.where and (fill := ir.uniform(x.inputs[2])) is not None:
        length = mask_length(x.inputs[0], axis)
        return (length, fill) if length else None
    if x.op is ops.window and ir.uniform(x.inputs[1 + axis]) == 0 and x.attrs["steps"][axis] == 1:
        found = _padding(x.inputs[0], axis)
        return found if found and found[1] == 0 else None
    if x.op in (ops.invert, ops.cast) and x.inputs[0].dtype == BOOL:
        length = mask_length(x.inputs[0], axis)
        return (length, x.op is ops.invert) if length else None
    if x.op is ops.bitwise_or and (found := _padding(x.inputs[0], axis)) and x.dtype == BOOL:
        return found if found[1] else None
    length = mask_length(x, axis)
    return (length, False) if length else None


def _zero_from(x: Value, axis: int) -> Value | None:
    found = _padding(x, axis)
    return found[0] if found and found[1] == 0 else None


def _accumulate(
    x: Value, combine: Op, axes: tuple[int, ...], lengths: Lengths, first: Value
) -> Value:
    """`first` combined with the reduction of `x`, as far as the lengths go."""

    def step(blocks: Blocks, block: Block, total: Value) -> Value:
        part = ops.reduce(blocks.of(x, block), combine=combine, axes=axes)
        starts = tuple(start for axis, start in enumerate(block.starts) if axis not in axes)
        part = combine(read(total, Block(starts, part.shape)), part)
        steps = (1,) * total.ndim
        return ops.update(total, part, *map(ir.index, starts), steps=steps, overhang=False)

    is_row = x.ndim - 1 in lengths.keys() - axes
    return _sweep(x.shape, lengths, step, first, _WRITE_CHUNKS if is_row else _READ_CHUNKS)


def _reduce(x: Value, *, combine: Op, axes: tuple[int, ...]) -> Value | None:
    identity = ops.identity(combine, x.dtype)
    (type,) = ops.reduce.infer(x.type, combine=combine, axes=axes)
    first, lengths = ir.full(type, identity), {}
    for axis in axes:
        length, fill = _padding(x, axis) or (None, None)
        if length and fill == identity:
            lengths[axis] = length
        elif length and combine in (ops.maximum, ops.minimum):
            lengths[axis] = length
            first = ops.where(length < x.shape[axis], combine(first, fill), first)
    return _accumulate(x, combine, axes, lengths, first) if lengths else None


def _matmul(a: Value, b: Value, **_: Any) -> Value | None:
    """Only products with a vector: for two matrices, a library's speed outweighs the padding."""
    if 1 not in (a.shape[-2], b.shape[-1]):
        return None
    rows, columns = a.ndim - 2, a.ndim - 1
    matrix, vector, kept, inner = (
        (a, b, rows, columns) if b.shape[-1] == 1 else (b, a, columns, rows)
    )
    vector = ir.move_axis(vector, -1, -2)
    height, ends = _zero_from(matrix, kept), (_zero_from(matrix, inner), _zero_from(vector, inner))
    # Zero times infinity is not zero, so both factors must have ended.
    lengths = {inner: ends[0]} if ends[0] and ends[0] is ends[1] else {}
    if not (height or lengths):
        return None
    first = ir.zeros(Type(a.dtype, (*a.shape[:-2], matrix.shape[kept])))
    if height:
        blank = ops.reduce(vector * 0, combine=ops.add, axes=(inner,))
        first = ops.where(ir.positions(first.shape, rows) < height, first, blank)
        lengths[kept] = height
    product = _accumulate(matrix * vector, ops.add, (inner,), lengths, first)
    return ir.reshape_to(product, (*a.shape[:-1], b.shape[-1]))


def _update(x: Value, new: Value, *starts: Value, **attrs: Any) -> Value | None:
    lengths: Lengths = {}
    for axis, size in enumerate(new.shape):
        if size == 1:
            continue
        choice, inner = underneath(new, axis)
        if choice.op is not ops.where:
            return None
        old, place = underneath(choice.inputs[2], inner)
        if (
            place != axis
            or not is_at(old, ops.window, starts, new.shape, **attrs)
            or old.inputs[0] is not x
        ):
            return None
        if size >= LEAST_BOUND and (length := mask_length(choice.inputs[0], inner)):
            lengths[axis] = length

    def step(blocks: Blocks, block: Block, carry: Value) -> Value:
        target, overhang = blocks.place(x.shape, starts, new.shape, block, **attrs)
        places, how = list(map(ir.index, target.starts)), attrs | {"overhang": overhang}
        blocks.written = x
        blocks.known[old, block] = ops.window(carry, *places, shape=block.shape, **how)
        return ops.update(carry, blocks.of(new, block), *places, **how)

    return _sweep(new.shape, lengths, step, x, _WRITE_CHUNKS) if lengths else None


_RULES: dict[Op, Callable[..., Value | None]] = {
    ops.reduce: _reduce,
    ops.matmul: _matmul,
    ops.update: _update,
}
