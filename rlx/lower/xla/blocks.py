"""Computing one block of a value from blocks of its operands."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlx import ir
from rlx.ir import Value, integers, ops
from rlx.ir.builder import Scope
from rlx.ir.types import Shape
from rlx.passes.axes import prefix_length, source_axes

#: How many ops deep a block is computed, rather than read from a result.
_DEPTH = 24


class Block(NamedTuple):
    starts: tuple[Value | int, ...]
    shape: Shape

    def along(self, axis: int, start: Value | int, size: int) -> Block:
        return Block(
            (*self.starts[:axis], start, *self.starts[axis + 1 :]),
            (*self.shape[:axis], size, *self.shape[axis + 1 :]),
        )


def whole(shape: Shape) -> Block:
    return Block((0,) * len(shape), shape)


def read(x: Value, block: Block) -> Value:
    starts = map(ir.index, block.starts)
    return ops.window(x, *starts, shape=block.shape, steps=(1,) * x.ndim, overhang=False)


@dataclass
class Blocks:
    """Reads that may overhang are slow, so a `hopeful` instance assumes that they do not."""

    #: Only what this scope computes is computed again. The rest is in memory already.
    scope: Scope | None
    #: For the starts of some blocks, a length within which those blocks end.
    within: Mapping[Any, Value]
    hopeful: bool
    #: What must hold for the hope to be right.
    assumptions: list[Value] = field(default_factory=list)
    #: An array that is being overwritten. Reading it meanwhile would force a copy of it.
    written: Value | None = None
    known: dict[tuple[Value, Block], Value] = field(default_factory=dict)

    def of(self, x: Value, block: Block, depth: int = _DEPTH) -> Value:
        if (x, block) not in self.known:
            is_whole = block.shape == x.shape
            is_computed = depth and x.scope is self.scope and not is_whole
            found = self._compute(x, block, depth - 1) if is_computed else None
            self.known[x, block] = x if is_whole else found or read(x, block)
        return self.known[x, block]

    def _compute(self, x: Value, block: Block, depth: int) -> Value | None:
        if x.op is None or self.written in x.inputs:
            return None
        if x.op is ops.iota:
            return ops.iota(size=block.shape[0]) + ir.index(block.starts[0])
        if (axes := source_axes(x)) is not None:
            inner = whole(x.inputs[0].shape)
            for axis, start, size in zip(axes, *block):
                inner = inner if axis is None else inner.along(axis, start, size)
            attrs = x.attrs if x.op is ops.permute else {"shape": block.shape}
            # What is repeated is best computed once, unless it may be the mask of a length.
            is_stored = x.op is ops.broadcast and not self.within
            return x.op(self.of(x.inputs[0], inner, 0 if is_stored else depth), **attrs)
        if x.op is ops.window:
            return self._window(x, block, depth)
        if x.op is ops.gather:
            table, *indices = x.inputs
            rank = indices[0].ndim
            inner = Block(block.starts[:rank], block.shape[:rank])
            rows = ops.gather(table, *(self.of(index, inner, depth) for index in indices))
            return read(rows, Block((0,) * rank + block.starts[rank:], block.shape))
        if not x.op.pointwise:
            return None
        for axis, start in enumerate(block.starts):
            if start in self.within and prefix_length(x, axis) is self.within[start]:
                return ir.broadcast_to(ir.TRUE, block.shape)
        if x.op is ops.where and ir.uniform(self.of(x.inputs[0], block, depth)):
            return self.of(x.inputs[1], block, depth)
        operands = [self.of(operand, block, depth) for operand in x.inputs]
        if x.op is ops.bitwise_and and operands[0] is operands[1]:
            return operands[0]
        return x.op(*operands, **x.attrs)

    def place(
        self, base: Shape, starts: Sequence[Value], shape: Shape, block: Block, /, **attrs: Any
    ) -> tuple[Block, bool]:
        """Where a block of a window lies in the window's base, and whether it may overhang."""
        steps, overhang = attrs["steps"], attrs["overhang"]
        corner: Sequence[Value | int] = starts
        if not overhang:
            limits = map(ops.start_limits, base, shape, steps)
            corner = [integers.clamp(start, *limit) for start, limit in zip(starts, limits)]
        offsets = zip(corner, steps, block.starts)
        moved = tuple(integers.linear((1, a), (step, b)) for a, step, b in offsets)
        found = Block(moved, block.shape)
        can_fit = all(a <= b for a, b in map(ops.start_limits, base, block.shape, steps))
        if overhang and self.hopeful and can_fit:
            self.assumptions.append(_fits(base, found, steps))
            overhang = False
        return found, overhang

    def _window(self, x: Value, block: Block, depth: int) -> Value:
        (base, *starts), steps = x.inputs, x.attrs["steps"]
        inner, overhang = self.place(base.shape, starts, x.shape, block, **x.attrs)
        if all(step == 1 or size == 1 for step, size in zip(steps, block.shape)):
            if not overhang:
                return self.of(base, inner, depth)
            if base.type.size and set(block.shape) == {1}:
                return ops.where(_fits(base.shape, inner, steps), self.of(base, inner, depth), 0)
        places = map(ir.index, inner.starts)
        return ops.window(base, *places, shape=block.shape, steps=steps, overhang=overhang)


def all_of(conditions: Iterable[Value]) -> Value:
    return functools.reduce(ir.both, [ir.TRUE, *conditions])


def _fits(base: Shape, block: Block, steps: Sequence[int]) -> Value:
    limits = map(ops.start_limits, base, block.shape, steps)
    starts = map(ir.index, block.starts)
    tests = ((start >= low) & (start <= high) for start, (low, high) in zip(starts, limits))
    return all_of(tests)
