"""Where the axes of an atom lie in the values that follow from it."""

from __future__ import annotations

import math

from rlx.ir import Node, Value, ops

#: For each axis of the atom that has several elements, its place among those of a value.
Axes = tuple[int, ...]


def long_axes(x: Value) -> Axes:
    return tuple(axis for axis, size in enumerate(x.shape) if size != 1)


def axes_after(node: Node, position: int, axes: Axes) -> Axes | None:
    """Where the `axes` of one operand lie in the result, or None if `node` mixes their elements."""
    found = [_axis_after(node, position, axis) for axis in axes]
    before, after = node.inputs[position].shape, node.outputs[0].shape
    kept = [new for old, new in zip(axes, found) if new is not None and before[old] == after[new]]
    return tuple(kept) if len(kept) == len(axes) else None


def _axis_after(node: Node, position: int, axis: int) -> int | None:
    op, attrs, x, out = node.op, node.attrs, node.inputs[position], node.outputs[0]
    if op is ops.broadcast:
        return axis + out.ndim - x.ndim
    if op is ops.permute:
        return attrs["axes"].index(axis)
    if op is ops.reshape:
        outer = math.prod(x.shape[:axis])
        return next((i for i in long_axes(out) if math.prod(out.shape[:i]) == outer), None)
    if op is ops.reduce:
        return None if axis in attrs["axes"] else axis - sum(i < axis for i in attrs["axes"])
    if op is ops.gather:
        return None if position or axis < len(node.inputs) - 1 else axis + out.ndim - x.ndim
    if op in (ops.window, ops.update):
        return axis if attrs["steps"][axis] == 1 and not attrs["overhang"] else None
    if op is ops.matmul:
        return None if axis == x.ndim - 1 - position else axis
    # A loop or a library's routine is taken to work on the elements of a batch one by one.
    return axis if op is ops.concatenate or x.shape[: axis + 1] == out.shape[: axis + 1] else None
