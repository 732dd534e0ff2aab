"""Sliding windows: the gathers that `sliding_window_view` makes, and their gradients' scatters.

A *tap* is the same element of every window. It makes a strided block of the base.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx import ir
from rlx.ir import Op, Value, ops
from rlx.ir.types import INT64, Shape
from rlx.passes.axes import source_axes
from rlx.passes.rewrite import Replacement, rewrites

#: Windows of up to this many elements are taken a tap at a time.
MAX_TAPS = 64
#: Fewer elements than this are gathered or scattered sooner than those passes are compiled.
MIN_SIZE = 1 << 14


def affine(x: Value) -> np.ndarray | None:
    """How far integers move along each axis, then where they start, if they follow such a rule."""
    if x.dtype != INT64:
        return None
    if (number := ir.uniform(x)) is not None:
        return np.array([*[0] * x.ndim, number])
    if x.op is ops.iota:
        return np.array([1, 0])
    if (axes := source_axes(x)) is not None:
        if (inner := affine(x.inputs[0])) is None:
            return None
        return np.array([*(0 if axis is None else inner[axis] for axis in axes), inner[-1]])
    if x.op not in (ops.add, ops.subtract, ops.multiply):
        return None
    if (a := affine(x.inputs[0])) is None or (b := affine(x.inputs[1])) is None:
        return None
    if x.op is not ops.multiply:
        return x.op.reference(a, b)
    return a * b[-1] if not b[:-1].any() else None if a[:-1].any() else b * a[-1]


@dataclass(frozen=True)
class Windows:
    """An array of `shape`, each of whose long axes moves forwards along one axis of a base."""

    shape: Shape
    starts: tuple[int, ...]
    #: For each axis of the base, the axes that move along it: at most two, the longer first.
    movers: tuple[tuple[int, ...], ...]
    #: How far each axis moves.
    steps: tuple[int, ...]

    @property
    def extents(self) -> Shape:
        """The shape of the block of the base that the windows cover."""
        return tuple(1 + sum((self.shape[i] - 1) * self.steps[i] for i in x) for x in self.movers)

    @property
    def pairs(self) -> list[tuple[int, ...]]:
        return [axes for axes in self.movers if len(axes) == 2]

    def block(self) -> tuple[Shape, Shape]:
        """The shape and the steps of a tap, as a window of the base."""
        sizes, steps = zip(
            *((self.shape[x[0]], self.steps[x[0]]) if x else (1, 1) for x in self.movers)
        )
        return sizes, steps

    def corners(self) -> list[tuple[int, ...]]:
        """Where each tap starts in the base."""
        taps = ((self.shape[x[1]], self.steps[x[1]]) if x[1:] else (1, 1) for x in self.movers)
        places = (range(at, at + n * step, step) for at, (n, step) in zip(self.starts, taps))
        return list(itertools.product(*places))

    def stacking(self) -> tuple[list[int], int]:
        """The order of the axes in a stack of the taps, and which axis of a tap it lies before."""
        place = self.movers.index(self.pairs[0])
        before, after = (
            [x[0] for x in part if x] for part in (self.movers[:place], self.movers[place:])
        )
        order = [*before, *(tap for _, tap in self.pairs), *after]
        return [axis for axis, size in enumerate(self.shape) if size == 1] + order, place


def windows_of(base: Shape, indices: Sequence[Value]) -> Windows | None:
    """What `indices` pick from an array of shape `base`, if that is sliding windows inside it."""
    shape = (*indices[0].shape, *base[len(indices) :])
    moves = np.zeros((len(base), len(shape) + 1), INT64)
    moves[len(indices) :, indices[0].ndim : -1] = np.eye(len(base) - len(indices))
    for row, index in zip(moves, indices):
        if (rule := affine(index)) is None:
            return None
        row[: index.ndim], row[-1] = rule[:-1], rule[-1]
    is_long = np.array(shape, INT64) > 1
    steps, starts = moves[:, :-1] * is_long, moves[:, -1]
    if 0 in shape or (moves < 0).any() or ((steps != 0).sum(0) != is_long).any():
        return None
    movers = (sorted(np.flatnonzero(row).tolist(), key=lambda i: -shape[i]) for row in steps)
    found = Windows(shape, (*starts.tolist(),), (*map(tuple, movers),), (*steps.sum(0).tolist(),))
    is_inside = (starts + found.extents <= base).all()
    return found if is_inside and max(map(len, found.movers)) == 2 else None


def add_block(total: Value, block: Value, starts: Sequence[int], steps: Sequence[int]) -> Value:
    """`total` with `block` added to a window of it, in a form that fuses with further additions."""
    if set(steps) == {1}:
        back = (ir.index(-start) for start in starts)
        return total + ops.window(block, *back, shape=total.shape, steps=(*steps,), overhang=True)
    corner = map(ir.index, starts)
    return total + ops.update(ir.zeros(total.type), block, *corner, steps=(*steps,), overhang=False)


def _by_taps(base: Value, indices: Sequence[Value]) -> Windows | None:
    """The windows, if they are better taken a tap at a time."""
    found = windows_of(base.shape, indices) if indices[0].type.size >= MIN_SIZE else None
    is_short = found and math.prod(found.shape[tap] for _, tap in found.pairs) <= MAX_TAPS
    return found if is_short else None


@rewrites(ops.gather)
def stack_windows_by_taps(base: Value, *indices: Value) -> Replacement:
    """For a backend that copies a strided block faster than it gathers."""
    if not (found := _by_taps(base, indices)):
        return None
    order, place = found.stacking()
    shape, steps = found.block()
    blocks = (
        ops.window(base, *map(ir.index, corner), shape=shape, steps=steps, overhang=False)
        for corner in found.corners()
    )
    lifted = (ir.reshape_to(x, (*shape[:place], 1, *shape[place:])) for x in blocks)
    stack = ir.reshape_to(ops.concatenate(*lifted, axis=place), (found.shape[i] for i in order))
    return ir.transpose(stack, map(order.index, range(len(order))))


@rewrites(ops.scatter)
def add_windows_by_taps(
    total: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    if combine is not ops.add or not (found := _by_taps(total, indices)):
        return None
    order, place = found.stacking()
    (shape, steps), corners = found.block(), found.corners()
    stack = ir.reshape_to(ir.transpose(new, order), (*shape[:place], len(corners), *shape[place:]))
    for tap, corner in enumerate(corners):
        block = ir.reshape_to(ir.slice_axis(stack, place, tap, 1), shape)
        total = add_block(total, block, corner, steps)
    return total
