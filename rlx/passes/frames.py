"""Seeing values from one fixed set of axes, a frame, however they are reshaped and transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import Shape

#: Values that follow from constants by way of larger arrays than this are not looked into.
_EFFORT = 1 << 25
#: Sums of a few positions below this cannot wrap around in 32 bits.
_MAX_POSITION = 1 << 26
#: How many pointwise ops deep to look for a triangle.
_DEPTH = 8


def row_major(shape: Shape) -> tuple[int, ...]:
    """The strides of an array, with zero for each axis of size one."""
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


class View(NamedTuple):
    """At each point of a frame, the element of `value` at the row-major offset `point · strides`.

    The axes that have a stride reach every element exactly once.
    """

    value: Value
    shape: Shape
    strides: tuple[int, ...]

    def of(self, other: Value) -> View:
        """The same elements of another value of equal size."""
        return View(other, self.shape, self.strides)

    def moved(self, target: Value, shape: Shape, steps: Sequence[int]) -> View | None:
        """A view of `target`, in which each axis of this value, as `shape`, has one of `steps`.

        None if an axis of the frame would not move through it evenly.
        """
        runs: list[tuple[int, int, int]] = []
        low = 1
        for size, step in reversed([pair for pair in zip(shape, steps) if pair[0] > 1]):
            if runs and runs[-1][2] * (low // runs[-1][0]) == step:
                runs[-1] = (runs[-1][0], low * size, runs[-1][2])
            else:
                runs.append((low, low * size, step))
            low *= size
        strides = []
        for size, stride in zip(self.shape, self.strides):
            inside = (
                stride // low * step
                for low, high, step in runs
                if stride % low == 0 and high % (stride * size) == 0
            )
            if (found := next(inside, None) if stride else 0) is None:
                return None
            strides.append(found)
        return View(target, self.shape, tuple(strides))

    def source(self) -> View | None:
        """The view of what this value merely rearranges or repeats, if there is one."""
        x = self.value
        if x.op not in (ops.reshape, ops.permute, ops.broadcast):
            return None
        (source,) = x.inputs
        if x.op is ops.reshape:
            return self.of(source)
        steps = row_major(source.shape)
        if x.op is ops.permute:
            return self.moved(source, x.shape, [steps[axis] for axis in x.attrs["axes"]])
        return self.moved(source, x.shape, (0,) * (x.ndim - source.ndim) + steps)

    def permuted(self, result: Value) -> View | None:
        """The view of `result`, which is this value with its axes in another order."""
        steps, axes = row_major(result.shape), result.attrs["axes"]
        return self.moved(result, self.value.shape, [steps[axes.index(i)] for i in sorted(axes)])

    def underneath(self) -> View:
        source = self.source()
        return source.underneath() if source else self

    def with_axis(self, size: int, stride: int) -> View:
        return View(self.value, (*self.shape, size), (*self.strides, stride))

    def order(self, axes: Sequence[int]) -> list[int]:
        """The positions in `axes`, from that of the longest stride to that of the shortest."""
        return sorted(range(len(axes)), key=lambda i: -self.strides[axes[i]])

    def emit(self, axes: Sequence[int]) -> Value:
        """An array over `axes`, which include all with a stride. The others have size one."""
        sizes = [self.shape[axis] if self.strides[axis] else 1 for axis in axes]
        order = self.order(axes)
        stored = ir.reshape_to(self.value, (sizes[i] for i in order))
        return ir.transpose(stored, map(order.index, range(len(axes))))

    def known(self, axes: Sequence[int]) -> np.ndarray | None:
        """The elements over `axes`, if they follow from constants and vary along no other axis."""
        if any(stride for axis, stride in enumerate(self.strides) if axis not in axes):
            return None
        if (array := ir.known(self.value, _EFFORT)) is None:
            return None
        return np.lib.stride_tricks.as_strided(
            np.ascontiguousarray(array).view(f"u{array.itemsize}"),
            [self.shape[axis] for axis in axes],
            [self.strides[axis] * array.itemsize for axis in axes],
        ).view(array.dtype)


class Triangle(NamedTuple):
    """Two numbers: the first wherever `column <= row + diagonal`, and the second elsewhere."""

    #: None if the numbers are the same.
    diagonal: int | None
    numbers: np.ndarray


def triangle(view: View, row: int, column: int, depth: int = _DEPTH) -> Triangle | None:
    """The triangle that `view` certainly is over two axes of its frame, if it is one."""
    view = view.underneath()
    x = view.value
    if x.dtype.kind == "c":
        return None
    if (number := ir.uniform(x)) is not None:
        return Triangle(None, np.stack([number, number]))
    if x.op in (ops.less, ops.less_equal) and (found := _compared(view, row, column)):
        return found
    if x.op and x.op.pointwise and depth:
        parts = [triangle(view.of(operand), row, column, depth - 1) for operand in x.inputs]
        diagonals = {part.diagonal for part in parts if part} - {None}
        if all(parts) and len(diagonals) == 1:
            with np.errstate(all="ignore"):
                numbers = x.op.reference(*(part.numbers for part in parts if part), **x.attrs)
                return Triangle(diagonals.pop(), np.asarray(numbers, x.dtype))
    is_matrix = view.strides[row] and view.strides[column]
    array = view.known((row, column)) if is_matrix else None
    return None if array is None else _listed(array)


def _listed(array: np.ndarray) -> Triangle | None:
    numbers = array[[-1, 0], [0, -1]]
    lower = array == numbers[0]
    diagonal = int(lower[0].sum()) - 1 if lower[0, 0] else -int((~lower[:, 0]).sum())
    expected = np.where(np.tri(len(array), array.shape[1], diagonal, bool), *numbers)
    return Triangle(diagonal, numbers) if np.array_equal(array, expected) else None


def _compared(view: View, row: int, column: int) -> Triangle | None:
    a, b = (_plane(view.of(x), row, column) for x in view.value.inputs)
    if a is None or b is None:
        return None
    # The comparison holds where this is at most zero.
    down, across, offset = map(int, a - b + [0, 0, view.value.op is ops.less])
    if (down, across) == (-1, 1):
        return Triangle(-offset, np.array([True, False]))
    return Triangle(offset - 1, np.array([False, True])) if (down, across) == (1, -1) else None


def _plane(view: View, row: int, column: int, depth: int = _DEPTH // 2) -> np.ndarray | None:
    """The weights of the row, the column and one, if the integers in `view` are such a sum."""
    view = view.underneath()
    x = view.value
    if x.dtype.kind != "i" or x.dtype.itemsize < 4:
        return None
    if x.op in (ops.add, ops.subtract) and depth:
        a, b = (_plane(view.of(operand), row, column, depth - 1) for operand in x.inputs)
        return None if a is None or b is None else x.op.reference(a, b)
    axis = row if view.strides[row] else column
    line = view.known([axis])
    if line is None or not -_MAX_POSITION < line.min() <= line.max() < _MAX_POSITION:
        return None
    step = int(line[1] - line[0])
    is_even = (np.diff(line) == step).all()
    return np.array([step * (axis == row), step * (axis == column), line[0]]) if is_even else None
