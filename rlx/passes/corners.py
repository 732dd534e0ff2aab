"""Ragged matrices, which fill a corner of their arrays, as the operands of library routines.

The tracer pads a square one with the identity, and a right-hand side with zeros. Padding a matrix
to twice its order makes its factors eight times as dear, so backends work on the corner alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import INT64
from rlx.passes.axes import is_zeroed, prefix_lengths
from rlx.passes.windows import affine

#: The run-time lengths of some axes.
Lengths = Mapping[int, Value]


class Matrix(NamedTuple):
    """A stack of square matrices, as the array that it comes from and what is done to that."""

    source: Value
    is_transposed: bool = False
    #: Whether ones take the place of the diagonal.
    is_unit: bool = False


def seen_through(a: Value) -> Matrix:
    found, swapped = Matrix(a), (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    while True:
        if (x := found.source).op is ops.permute and x.attrs["axes"] == swapped:
            found = found._replace(source=x.inputs[0], is_transposed=not found.is_transposed)
        elif x.op is ops.where and _is_diagonal(x.inputs[0]) and ir.uniform(x.inputs[1]) == 1:
            found = found._replace(source=x.inputs[2], is_unit=True)
        else:
            return found


def corner_of(a: Value) -> Lengths:
    """The lengths past which a `where` has made a stack of square matrices the identity."""
    lengths = prefix_lengths(a.inputs[0]) if a.op is ops.where and _is_identity(a.inputs[2]) else {}
    return lengths if lengths.get(a.ndim - 2) is lengths.get(a.ndim - 1) else {}


def zeros_from(x: Value) -> Lengths:
    """The lengths past which a `where` has made `x` zero, if it does no more."""
    return prefix_lengths(x.inputs[0]) if is_zeroed(x) else {}


def within(lengths: Lengths, x: Value, beyond: Value | int) -> Value:
    tests = [ir.positions(x.shape, axis) < length for axis, length in lengths.items()]
    return ops.where(functools.reduce(ops.bitwise_and, tests), x, beyond) if tests else x


def padded(lengths: Lengths, a: Value) -> Value:
    """The matrices `a`, with the identity past some `lengths`."""
    if not lengths:
        return a
    diagonal = ops.equal(*(ir.positions(a.shape[-2:], axis) for axis in range(2)))
    return within(lengths, a, ir.astype(diagonal, a.dtype))


def row_order(lengths: Lengths, rows: Value) -> Value:
    """The order of the `rows` of an LU factorisation, in which those past `lengths` stay put."""
    own = {axis: x for axis, x in lengths.items() if axis < rows.ndim}
    return within(own, rows, ir.positions(rows.shape, rows.ndim - 1))


def on_corners(
    routine: Callable[..., object],
    compute: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    corners: Sequence[Lengths],
    tag: str = ops.ROUTINE,
) -> Sequence[Value]:
    """`compute(*operands, *lengths)`, in whose place a CPU runs `routine(*results, *operands)`.

    The routine gets each array cut to its own of the `corners`. The lengths are those of all the
    corners, each once. Past them, the results may hold anything.
    """
    lengths = [*dict.fromkeys(x for corner in corners for x in corner.values())]
    # The routine outlives the trace, so it holds none of its values.
    numbers = [{axis: lengths.index(x) for axis, x in corner.items()} for corner in corners]

    def cut(x: np.ndarray, own: Mapping[int, int], ends: Sequence[np.ndarray]) -> np.ndarray:
        return x[*(slice(max(int(ends[own[i]]), 0) if i in own else None) for i in range(x.ndim))]

    def on_parts(*arrays: np.ndarray) -> None:
        routine(*(cut(x, own, arrays[len(numbers) :]) for x, own in zip(arrays, numbers)))

    given = [*operands, *lengths]
    details = {"routine": on_parts, "pointwise": False, "slices": True}
    body = ir.build(compute, [x.type for x in given])
    return ops.call.bind(*given, body=body, tag=tag, **details)


def _is_diagonal(mask: Value) -> bool:
    mask = mask.inputs[0] if mask.op is ops.broadcast else mask
    if mask.op is not ops.equal or mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    gap = affine(ops.subtract(*mask.inputs)) if mask.inputs[0].dtype == INT64 else None
    return gap is not None and gap[-2] == -gap[-3] != 0 and np.count_nonzero(gap) == 2


def _is_identity(x: Value) -> bool:
    while x.op in (ops.broadcast, ops.cast) or (
        x.op is ops.complex_ and ir.uniform(x.inputs[1]) == 0
    ):
        x = x.inputs[0]
    return _is_diagonal(x)
