"""Identities of the ops that move elements: merging them, cancelling them, and moving fewer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rlx import ir
from rlx.ir import Op, Value, integers, ops
from rlx.ir.builder import current_scope
from rlx.ir.ops.indexing import Steps
from rlx.ir.types import INT64, Shape
from rlx.passes.rewrite import Replacement, rewrites


def _aligned_source(x: Value) -> Value:
    """What the broadcast `x` repeats, with as many axes as `x`."""
    source = x.inputs[0]
    return ir.reshape_to(source, (1,) * (x.ndim - source.ndim) + source.shape)


def _long_sizes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


@rewrites(ops.iota)
def count_to_one(*, size: int) -> Replacement:
    return ir.constant([0], INT64) if size == 1 else None


@rewrites(ops.broadcast)
def merge_broadcasts(x: Value, *, shape: Shape) -> Replacement:
    if x.shape == shape:
        return x
    if x.op is ops.broadcast:
        return ops.broadcast(x.inputs[0], shape=shape)
    if x.shape[:1] == (1,):
        return ops.broadcast(ops.reshape(x, shape=x.shape[1:]), shape=shape)
    return None


@rewrites(ops.reshape)
def merge_reshapes(x: Value, *, shape: Shape) -> Replacement:
    if x.shape == shape:
        return x
    if x.op is ops.reshape:
        return ops.reshape(x.inputs[0], shape=shape)
    if x.op is ops.broadcast and x.inputs[0].type.size in (1, x.type.size):
        source = x.inputs[0]
        return ir.broadcast_to(ir.reshape_to(source, shape if source.type.size > 1 else ()), shape)
    if x.op is ops.broadcast and _long_sizes(x.shape) == _long_sizes(shape):
        source = _aligned_source(x)
        sizes = iter(old for old, size in zip(source.shape, x.shape) if size != 1)
        kept = (1 if size == 1 else next(sizes) for size in shape)
        return ops.broadcast(ir.reshape_to(source, kept), shape=shape)
    return None


@rewrites(ops.permute)
def merge_permutes(x: Value, *, axes: tuple[int, ...]) -> Replacement:
    if axes == tuple(range(x.ndim)):
        return x
    if x.op is ops.permute:
        return ops.permute(x.inputs[0], axes=tuple(x.attrs["axes"][axis] for axis in axes))
    if x.op is ops.broadcast:
        shape = tuple(x.shape[axis] for axis in axes)
        return ops.broadcast(ops.permute(_aligned_source(x), axes=axes), shape=shape)
    if len(_long_sizes(x.shape)) < 2:
        return ir.reshape_to(x, (x.shape[axis] for axis in axes))
    return None


@rewrites(ops.concatenate)
def drop_empty_parts(*parts: Value, axis: int) -> Replacement:
    filled = [part for part in parts if part.shape[axis]]
    if len(filled) == 1:
        return filled[0]
    return ops.concatenate(*filled, axis=axis) if 0 < len(filled) < len(parts) else None


@rewrites(ops.reduce)
def reduce_nothing(x: Value, *, combine: Op, axes: tuple[int, ...]) -> Replacement:
    return None if axes else x


def fits(base: Shape, starts: Sequence[Value], shape: Shape, steps: Steps) -> bool:
    """Whether a window provably lies within its base."""
    limits = map(ops.start_limits, base, shape, steps)
    return all(
        low <= least and greatest <= high
        for (low, high), (least, greatest) in zip(limits, map(integers.bounds, starts))
    )


def _is_whole(x: Value, shape: Shape, steps: Steps, overhang: bool) -> bool:
    return shape == x.shape and not overhang and all(step == 1 for step in steps)


def is_at(x: Value, op: Op, starts: Sequence[Value], shape: Shape, **attrs: Any) -> bool:
    """Whether `x` is a window or an update, as `op` says, of this very block."""
    if x.op is not op or any(x.attrs[name] != value for name, value in attrs.items()):
        return False
    block, places = (x, x.inputs[1:]) if op is ops.window else (x.inputs[1], x.inputs[2:])
    return block.shape == shape and all(map(integers.same, places, starts))


def _is_partial(update: Value) -> bool:
    """Whether a write of many elements keeps some, as a ragged one keeps the padding.

    Such a write costs only the elements that change, unless its new values are used again.
    """
    base, new = update.inputs[:2]
    kept = new.inputs[2] if new.op is ops.where and new.type.size > 1 else None
    return kept is not None and kept.op is ops.window and kept.inputs[0] is base


def _clamped(x: Value, starts: Sequence[Value], shape: Shape, steps: Steps) -> list[Value | int]:
    limits = map(ops.start_limits, x.shape, shape, steps)
    return [integers.clamp(start, *limit) for start, limit in zip(starts, limits)]


@rewrites(ops.window)
def simplify_window(
    x: Value, *starts: Value, shape: Shape, steps: Steps, overhang: bool
) -> Replacement:
    if overhang:
        inside = fits(x.shape, starts, shape, steps)
        return ops.window(x, *starts, shape=shape, steps=steps, overhang=False) if inside else None
    if _is_whole(x, shape, steps, overhang):
        return x
    if is_at(x, ops.update, starts, shape, steps=steps, overhang=False) and not _is_partial(x):
        return x.inputs[1]
    if x.op is ops.iota:
        return ops.iota(size=shape[0]) * steps[0] + ir.index(*_clamped(x, starts, shape, steps))
    if x.op is ops.broadcast:
        source = _aligned_source(x)
        axes = zip(source.shape, starts, shape, steps)
        places, sizes, strides = zip(
            *((ir.index(0), 1, 1) if n == 1 else axis for n, *axis in axes)
        )
        block = ops.window(source, *places, shape=sizes, steps=strides, overhang=False)
        return ir.broadcast_to(block, shape)
    # From inside a loop, reading the base would keep it from being updated in place meanwhile.
    if x.op is ops.window and not x.attrs["overhang"] and x.scope is current_scope():
        base, outer = x.inputs[0], x.attrs["steps"]
        corner = _clamped(base, x.inputs[1:], x.shape, outer)
        offsets = zip(corner, outer, _clamped(x, starts, shape, steps))
        merged = (ir.index(integers.linear((1, a), (step, b))) for a, step, b in offsets)
        product = tuple(a * b for a, b in zip(outer, steps))
        return ops.window(base, *merged, shape=shape, steps=product, overhang=False)
    return None


@rewrites(ops.update)
def simplify_update(
    x: Value, new: Value, *starts: Value, steps: Steps, overhang: bool
) -> Replacement:
    place = {"steps": steps, "overhang": overhang}
    if not new.type.size:
        return x
    if overhang and fits(x.shape, starts, new.shape, steps):
        return ops.update(x, new, *starts, steps=steps, overhang=False)
    if _is_whole(x, new.shape, steps, overhang):
        return new
    if is_at(new, ops.window, starts, new.shape, **place) and new.inputs[0] is x:
        return x
    # If something has read `x`, skipping it would keep two versions alive, and so copy the array.
    if is_at(x, ops.update, starts, new.shape, **place) and not _has_been_read(x):
        return ops.update(x.inputs[0], new, *starts, **place)
    return None


def _has_been_read(x: Value) -> bool:
    later = itertools.takewhile(lambda node: node is not x.node, reversed(current_scope().nodes))
    return x.scope is not current_scope() or any(x in node.inputs for node in later)


RULES = (
    count_to_one,
    merge_broadcasts,
    merge_reshapes,
    merge_permutes,
    drop_empty_parts,
    reduce_nothing,
    simplify_window,
    simplify_update,
)
