"""Working on `x[mask]` where it lies, without first packing its elements together.

Packing costs a scan, a scatter and a gather. None is needed if the packed elements are only
combined one by one, and then reduced or stored back through the same mask.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Op, Type, Value, ops
from rlx.ir.types import BOOL, Shape
from rlx.passes.axes import prefix_length, source_axes
from rlx.passes.rewrite import Replacement, rewrites

#: How many ops may lie between packing elements and using them.
_DEPTH = 48


class _NeedsPacking(Exception):
    pass


def _counted_flags(mask: Value, axis: int) -> Value | None:
    """The flags, if `mask` marks as many places along `axis` as there are true ones."""
    count = prefix_length(mask, axis)
    if count is None or count.op is not ops.reduce or count.attrs["combine"] is not ops.add:
        return None
    (ones,) = count.inputs
    flags = ones.inputs[0] if ones.op is ops.cast else ones
    return flags if flags.type == Type(BOOL, (mask.shape[axis],)) else None


def _is_packing(x: Value, flags: Value) -> bool:
    """Whether `x` lists the positions of the true flags."""
    if x.op is not ops.scatter or x.attrs["combine"] or x.inputs[1].op is not ops.iota:
        return False
    ranks = ops.scan(ir.astype(flags, x.dtype), combine=ops.add, axis=0) - 1
    return x.inputs[2:] == (ops.where(flags, ranks, flags.shape[0]),)


def _is_every_place(indices: Sequence[Value], shape: Shape) -> bool:
    """Whether `indices` go through the leading axes of `shape` in order."""
    shape = shape[: len(indices)]
    if indices[0].shape != (math.prod(shape),):
        return False
    flat = ops.iota(size=math.prod(shape))
    places = [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return list(indices) in ([flat], places)


class _Unpacker:
    """Gives the array that has, at each true flag, what a packed array has at that flag's rank."""

    def __init__(self, flags: Value) -> None:
        self.flags = flags
        self.known: dict[tuple[Value, int], Value] = {}

    def __call__(self, x: Value, axis: int = 0, depth: int = _DEPTH) -> Value:
        if (x, axis) not in self.known:
            self.known[x, axis] = self._unpack(x, axis, depth - 1)
        return self.known[x, axis]

    def _unpack(self, x: Value, axis: int, depth: int) -> Value:
        if x.op is None or not depth:
            raise _NeedsPacking
        if _counted_flags(x, axis) is self.flags:
            return ir.full(x.type, True)
        if _is_packing(x, self.flags):
            return ops.iota(size=x.shape[0])
        if axes := source_axes(x):
            source = axes[axis]
            return x if source is None else x.op(self(x.inputs[0], source, depth), **x.attrs)
        if x.op.pointwise:
            return x.op(*(self(operand, axis, depth) for operand in x.inputs), **x.attrs)
        if x.op is ops.reduce:
            kept = [a for a in range(x.inputs[0].ndim) if a not in x.attrs["axes"]]
            return x.op(self(x.inputs[0], kept[axis], depth), **x.attrs)
        if x.op is ops.gather and axis < x.inputs[1].ndim:
            table, indices = x.inputs[0], [self(i, axis, depth) for i in x.inputs[1:]]
            whole = _is_every_place(indices, table.shape)
            return ir.reshape_to(table, x.shape) if whole else ops.gather(table, *indices)
        raise _NeedsPacking

    def choose(self, chosen: Value, otherwise: Value, axis: int) -> Value:
        flags = ir.reshape_to(self.flags, (*self.flags.shape, *[1] * (chosen.ndim - axis - 1)))
        return ops.where(flags, chosen, otherwise)


@rewrites(ops.reduce)
def reduce_unpacked(x: Value, *, combine: Op, axes: tuple[int, ...]) -> Replacement:
    if x.op is not ops.where or ir.uniform(x.inputs[2]) is None:
        return None
    mask, chosen, padding = x.inputs
    for axis in axes:
        if flags := _counted_flags(mask, axis):
            unpack = _Unpacker(flags)
            with contextlib.suppress(_NeedsPacking):
                spread = unpack.choose(unpack(chosen, axis), padding, axis)
                return ops.reduce(spread, combine=combine, axes=axes)
    return None


@rewrites(ops.scatter)
def store_unpacked(
    x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    first = indices[0]
    if first.ndim != 1 or first.op is not ops.where or ir.uniform(first.inputs[2]) != -1:
        return None
    if flags := _counted_flags(first.inputs[0], 0):
        unpack = _Unpacker(flags)
        with contextlib.suppress(_NeedsPacking):
            if _is_every_place([*map(unpack, indices)], x.shape):
                old, spread = ir.reshape_to(x, new.shape), unpack(new)
                stored = unpack.choose(combine(old, spread) if combine else spread, old, 0)
                return ir.reshape_to(stored, x.shape)
    return None


@rewrites(ops.scatter)
def store_only_changes(
    x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    """A masked write to a diagonal keeps old values, and reading those would have `x` stored."""
    first, *others = indices
    if combine or not unique or first.op is not ops.iota or new.op is not ops.where or new.ndim > 1:
        return None
    mask, changed, kept = new.inputs
    if kept.op is not ops.gather or kept.inputs != (x, *indices) or prefix_length(mask, 0) is None:
        return None
    return ops.scatter(x, changed, ops.where(mask, first, -1), *others, combine=None, unique=True)


RULES = (reduce_unpacked, store_unpacked, store_only_changes)
