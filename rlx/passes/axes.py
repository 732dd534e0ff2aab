"""Following one axis back through the ops that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Value, ops


def source_axes(x: Value) -> list[int | None] | None:
    """If `x` only rearranges its operand: the operand's axis along each of its own, if any."""
    if x.op is ops.permute:
        return list(x.attrs["axes"])
    if x.op is ops.broadcast:
        shape = x.inputs[0].shape
        aligned = range(len(shape) - x.ndim, len(shape))
        return [axis if axis >= 0 and shape[axis] != 1 else None for axis in aligned]
    if x.op is ops.reshape:
        long = {axis: size for axis, size in enumerate(x.inputs[0].shape) if size != 1}
        if list(long.values()) == [size for size in x.shape if size != 1]:
            axes = iter(long)
            return [None if size == 1 else next(axes) for size in x.shape]
    return None


def underneath(x: Value, axis: int) -> tuple[Value, int]:
    """The value that `x` rearranges, and where an axis of `x` is in that."""
    while (axes := source_axes(x)) and (source := axes[axis]) is not None:
        x, axis = x.inputs[0], source
    return x, axis


def prefix_length(mask: Value, axis: int) -> Value | None:
    """The `length` of a mask that is `iota < length` along `axis`."""
    mask, axis = underneath(mask, axis)
    if mask.op is not ops.less:
        return None
    counter, length = mask.inputs
    is_prefix = underneath(counter, axis)[0].op is ops.iota and length.op is ops.broadcast
    return length.inputs[0] if is_prefix and not length.inputs[0].shape else None


def prefix_lengths(mask: Value) -> dict[int, Value]:
    """The run-time length of each axis that `mask` cuts short. Empty if it tests anything else."""

    def lengths(x: Value, axes: Sequence[int | None]) -> list[tuple[int, Value] | None]:
        """`axes` says which axis of `x` each of the mask's is."""
        if sources := source_axes(x):
            return lengths(x.inputs[0], [axis if axis is None else sources[axis] for axis in axes])
        if x.op is ops.bitwise_and:
            return [found for part in x.inputs for found in lengths(part, axes)]
        tried = ((i, axis is not None and prefix_length(x, axis)) for i, axis in enumerate(axes))
        return [next(((i, length) for i, length in tried if length), None)]

    found = lengths(mask, range(mask.ndim))
    by_axis = dict(filter(None, found))
    return by_axis if {*by_axis.items()} == {*found} else {}


def _masked_length(mask: Value, axis: int) -> Value | None:
    """A run-time length along `axis` from which on `mask` is false, whatever else it tests."""
    mask, axis = underneath(mask, axis)
    if mask.op is ops.bitwise_and:
        return next(filter(None, (_masked_length(x, axis) for x in mask.inputs)), None)
    length = prefix_length(mask, axis)
    return None if isinstance(length, ir.Constant) else length


def is_zeroed(x: Value) -> bool:
    """Whether `x` is a `where` that gives zero outside its mask."""
    return x.op is ops.where and ir.uniform(x.inputs[2]) == 0


def is_padding_filled(x: Value) -> bool:
    """Whether `x` is a `where` that only puts one number past some run-time lengths."""
    if x.op is not ops.where or ir.uniform(x.inputs[2]) is None:
        return False
    return any(not isinstance(y, ir.Constant) for y in prefix_lengths(x.inputs[0]).values())


def cut_length(x: Value, axis: int) -> Value | None:
    """The run-time length along `axis` from which on a `where` has made `x` zero."""
    x, axis = underneath(x, axis)
    if x.op is ops.cast:
        return cut_length(x.inputs[0], axis)
    return _masked_length(x.inputs[0], axis) if is_zeroed(x) else None


def sorted_length(x: Value, axis: int) -> Value | None:
    """The run-time length along `axis` from which on a `where` has put what sorts last."""
    fill = ir.uniform(x.inputs[2]) if x.op is ops.where else None
    is_last = fill is not None and np.array_equal(fill, ops.sorts_last(x.dtype), equal_nan=True)
    return prefix_length(x.inputs[0], axis) if is_last else None


def sorted_axis(x: Value, indices: Sequence[Value]) -> int | None:
    """The axis along which `x[*indices]` is `x` in the order of its own `argsort`."""
    if len(indices) != x.ndim or indices[0].shape != x.shape:
        return None
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    moved = [axis for axis in long if underneath(indices[axis], axis)[0].op is not ops.iota]
    if len(moved) != 1 or any(ir.uniform(indices[a]) != 0 for a in range(x.ndim) if a not in long):
        return None
    order, last = underneath(indices[moved[0]], moved[0])
    if order.op is not ops.argsort or last != order.ndim - 1:
        return None
    for axis in long:
        found, place = underneath(indices[moved[0]], axis)
        if found is not order or underneath(order.inputs[0], place) != underneath(x, axis):
            return None
    return moved[0]
