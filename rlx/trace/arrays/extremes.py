"""The least and the greatest of an array of integers, in terms of run-time lengths.

A range of plain numbers knows only the bounds of the lengths, so it cannot show that
`np.clip(i, 0, len(x) - 1)`, or the frames of a signal, stay within `x`.
"""

from __future__ import annotations

import functools

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import INT64
from rlx.trace.arrays.dims import Dim, Dims, length
from rlx.trace.arrays.views import Start

Ends = tuple[Start, Start]

#: How far back operands are followed.
_DEPTH = 12
#: Numbers below this can be added or multiplied without wrapping round.
_TAME = 1 << 31


def assume_positions(x: ir.Value, dims: Dims, along: Dim) -> ir.Value:
    """Record that the elements of `x` within `dims` are positions `along` some axis."""
    x.cache["positions"] = tuple(map(length, dims)), length(along)
    return x


def extremes(x: ir.Value, lengths: tuple[Start, ...]) -> Ends:
    """What no element of `x` is below or above, as far as the `lengths` of its axes go."""

    @functools.cache
    def of(x: ir.Value, lengths: tuple[Start, ...], depth: int) -> Ends:
        if x.dtype != INT64 or not depth or isinstance(x, ir.Constant):
            return integers.bounds(x)
        if not x.ndim:
            return x, x
        if (known := x.cache.get("positions")) and known[0] == lengths:
            return 0, integers.linear((1, known[1]), (1, -1))
        if x.op is ops.iota:
            return 0, integers.linear((1, lengths[0]), (1, -1))
        if x.op in (ops.broadcast, ops.reshape, ops.permute):
            return of(x.inputs[0], _of_source(x, lengths), depth - 1)
        if x.op in (ops.window, ops.gather):  # Outside its operand, either gives zeros.
            whole = of(x.inputs[0], x.inputs[0].shape, depth - 1)
            return _either(whole, (0, 0))
        if x.op and x.op.pointwise and len(x.inputs) > 1:
            a, b = (of(y, lengths, depth - 1) for y in x.inputs[-2:])
            return _combined(x.op, a, b) or integers.bounds(x)
        return integers.bounds(x)

    return of(x, lengths, _DEPTH)


def _of_source(x: ir.Value, lengths: tuple[Start, ...]) -> tuple[Start, ...]:
    """The lengths of the part of its operand that a rearrangement shows within `lengths`."""
    shape = x.inputs[0].shape
    if x.op is ops.permute:
        return tuple(lengths[x.attrs["axes"].index(axis)] for axis in range(x.ndim))
    if x.op is ops.broadcast:
        return tuple(
            1 if size == 1 else y for size, y in zip(shape, lengths[x.ndim - len(shape) :])
        )
    if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
        return shape
    long = (length for length, size in zip(lengths, x.shape) if size != 1)
    return tuple(1 if size == 1 else next(long) for size in shape)


def _either(a: Ends, b: Ends) -> Ends:
    return integers.clamp(a[0], None, b[0]), integers.clamp(a[1], b[1], None)


def _combined(op: ir.Op, a: Ends, b: Ends) -> Ends | None:
    if op is ops.where:
        return _either(a, b)
    if op is ops.minimum:
        return integers.clamp(a[0], None, b[0]), integers.clamp(a[1], None, b[1])
    if op is ops.maximum:
        return integers.clamp(a[0], b[0], None), integers.clamp(a[1], b[1], None)
    is_positive = integers.bounds(b[0])[0] > 0
    if op is ops.remainder and is_positive:
        return 0, integers.linear((1, b[1]), (1, -1))
    if any(abs(end) >= _TAME for x in (*a, *b) for end in integers.bounds(x)):
        return None
    if op is ops.add:
        return integers.linear((1, a[0]), (1, b[0])), integers.linear((1, a[1]), (1, b[1]))
    if op is ops.subtract:
        return integers.linear((1, a[0]), (-1, b[1])), integers.linear((1, a[1]), (-1, b[0]))
    if min(integers.bounds(x[0])[0] for x in (a, b)) < 0:
        return None
    if op is ops.multiply:
        return ir.index(a[0]) * b[0], ir.index(a[1]) * b[1]
    if op is ops.floor_divide and is_positive:
        return ir.index(a[0]) // b[1], ir.index(a[1]) // b[0]
    return None
