"""Following one axis back through the ops that only rearrange elements."""

from __future__ import annotations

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
