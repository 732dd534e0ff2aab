"""Views: maps from an array's indices to those of its storage, which can be read and written.

Slicing, transposing and broadcasting are affine maps, and any chain of them is one `Stage`. A
reshape is not affine, so it starts another stage. A `View` is a sequence of stages.

A view also has the strides that NumPy would have given it. They say nothing of where compiled code
keeps the data. They decide what NumPy would do: whether `reshape` copies, or what order "K" means.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import Shape
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dims

#: An index, a length or a count: an int if it is known, else an int64 scalar of the graph.
Start = ir.Value | int
#: One row for each axis of the base, and in it one entry for each axis of the view.
Steps = tuple[tuple[int, ...], ...]
#: Where NumPy would have put the elements, in units of one element; None if that is not known.
Strides = tuple[int, ...] | None


class Stage(NamedTuple):
    """Reshape to `base`; element `i` of the result is then at `starts + steps @ i`."""

    base: Shape
    starts: tuple[Start, ...]
    steps: Steps
    shape: Shape
    #: Whether the padding of a ragged axis may reach outside the base.
    ragged: bool = False
    #: If given, `i` is first multiplied by these: the steps of a slice that depend on the data.
    scales: tuple[Start, ...] = ()

    def then(self, inner: Stage) -> Stage:
        """One stage that does this one and then `inner`, whose base is this one's result."""
        starts = tuple(
            integers.linear((1, start), *zip(row, inner.starts))
            for start, row in zip(self.starts, self.steps)
        )
        columns = [[row[axis] for row in inner.steps] for axis in range(len(inner.shape))]
        steps = tuple(
            tuple(sum(map(int.__mul__, row, column)) for column in columns) for row in self.steps
        )
        return Stage(self.base, starts, steps, inner.shape, self.ragged or inner.ragged)

    def _block(self) -> tuple[list[int], Shape, dict[str, Any]] | None:
        """The stage as a strided window of its base, transposed and broadcast; or else None.

        That is much cheaper than a gather. Returns the view's axes in the order in which the window
        has them, the window's shape, and the attributes of `ops.window`.
        """
        moving = [
            [a for a, step in enumerate(row) if step and self.shape[a] > 1] for row in self.steps
        ]
        used = [axis for found in moving for axis in found]
        if self.scales or any(len(found) > 1 for found in moving) or len(set(used)) < len(used):
            return None
        shape = tuple(self.shape[found[0]] if found else 1 for found in moving)
        steps = tuple(row[found[0]] if found else 1 for row, found in zip(self.steps, moving))
        limits = map(ops.start_limits, self.base, shape, steps)
        overhang = self.ragged and not all(
            low <= first and last <= high
            for (low, high), (first, last) in zip(limits, map(integers.bounds, self.starts))
        )
        return used, shape, {"steps": steps, "overhang": overhang}

    def _indices(self) -> list[ir.Value]:
        """For each axis of the base, where along it each element of the view lies."""
        grid = [ir.positions(self.shape, axis) for axis in range(len(self.shape))]
        grid = [i * scale for i, scale in zip(grid, self.scales)] or grid
        indices = []
        for start, row in zip(self.starts, self.steps):
            terms = (i * step for i, step in zip(grid, row) if step)
            indices.append(sum(terms, ir.broadcast_to(ir.index(start), self.shape)))
        return indices

    def _is_injective(self) -> bool:
        """True if no two elements coincide, since each axis has an axis of the base to itself."""
        moving = ([axis for axis, step in enumerate(row) if step] for row in self.steps)
        alone = {found[0] for found in moving if len(found) == 1}
        return all(size == 1 or axis in alone for axis, size in enumerate(self.shape))

    def read(self, value: ir.Value) -> ir.Value:
        if 0 in self.shape or 0 in self.base:
            return ir.zeros(ir.Type(value.dtype, self.shape))
        value = ir.reshape_to(value, self.base)
        if self == identity(self.base):
            return value
        if not (block := self._block()):
            return ops.gather(value, *self._indices())
        used, shape, attrs = block
        if shape != self.base or attrs["overhang"] or min(attrs["steps"], default=1) < 0:
            value = ops.window(value, *map(ir.index, self.starts), shape=shape, **attrs)
        if used != sorted(used):
            value = ir.reshape_to(value, (self.shape[axis] for axis in used))
            value = ir.transpose(value, map(used.index, sorted(used)))
        sizes = (size if axis in used else 1 for axis, size in enumerate(self.shape))
        return ir.broadcast_to(ir.reshape_to(value, sizes), self.shape)

    def write(self, value: ir.Value, new: ir.Value) -> ir.Value:
        """`value` with `new` in this stage's place."""
        if 0 in self.shape or 0 in self.base:
            return value
        if self == identity(self.base):
            return ir.reshape_to(new, value.shape)
        base, block = ir.reshape_to(value, self.base), self._block()
        if block and math.prod(block[1]) == new.type.size:
            used, shape, attrs = block
            if used != sorted(used):
                new = ir.reshape_to(new, (self.shape[axis] for axis in sorted(used)))
                new = ir.transpose(new, map(sorted(used).index, used))
            base = ops.update(base, ir.reshape_to(new, shape), *map(ir.index, self.starts), **attrs)
        else:
            base = ops.scatter(
                base, new, *self._indices(), combine=None, unique=self._is_injective()
            )
        return ir.reshape_to(base, value.shape)

    def apply(self, array: np.ndarray) -> np.ndarray:
        """The same view of a real array. The starts must be numbers."""
        base = array.reshape(self.base)
        if 0 in self.shape:
            return np.empty(self.shape, array.dtype)
        index: Any = (*(slice(start, None) for start in self.starts), ...)
        corner = base[index]
        scales: Any = self.scales or 1
        return as_strided(corner, self.shape, np.multiply(_map_strides(base.strides, self), scales))


@functools.lru_cache(maxsize=4096)
def identity(shape: Shape) -> Stage:
    rank = range(len(shape))
    return Stage(
        shape, (0,) * len(shape), tuple(tuple(int(i == j) for j in rank) for i in rank), shape
    )


def _map_strides(strides: Sequence[int], stage: Stage) -> tuple[int, ...]:
    return tuple(
        sum(stride * row[axis] for stride, row in zip(strides, stage.steps))
        for axis in range(len(stage.shape))
    )


class View(NamedTuple):
    """Which elements of a storage an array has, and in what arrangement."""

    stages: tuple[Stage, ...]
    dims: Dims
    strides: Strides
    #: "real" or "imag" if this is the view in the link from `z.real` or `z.imag` to `z`'s storage.
    part: str = ""

    def mapped(self, starts: Iterable[Start], steps: Iterable[Iterable[int]], dims: Dims) -> View:
        """The view whose element `i` is this one's at `starts + steps @ i`."""
        last, rows = self.stages[-1], tuple(map(tuple, steps))
        stage = Stage(last.shape, tuple(starts), rows, axes.padded(dims), axes.is_ragged(dims))
        strides = None if self.strides is None else _map_strides(self.strides, stage)
        return View((*self.stages[:-1], last.then(stage)), dims, strides)

    def scaled(self, starts: Iterable[Start], scales: Iterable[Start], dims: Dims) -> View:
        """The view whose element `i` is this one's at `starts + scales * i`. No scale is zero."""
        base, shape = self.stages[-1].shape, axes.padded(dims)
        stage = Stage(base, tuple(starts), identity(base).steps, shape, True, tuple(scales))
        # `mapped` merges into the last stage, which must not be a scaled one, so add a plain one.
        return View((*self.stages, stage, identity(shape)), dims, None)

    def picked(self, sources: Sequence[int | None], dims: Dims) -> View:
        """The view whose axis `i` is this one's axis `sources[i]`, or is broadcast for None."""
        steps = ([int(source == axis) for source in sources] for axis in range(len(self.dims)))
        return self.mapped([0] * len(self.dims), steps, dims)

    def through(self, inner: View) -> View:
        """`inner`, a view of this view's result, as a view of the storage."""
        *outer, last = self.stages
        first, *rest = inner.stages
        if last == identity(last.base):
            joint = [first]
        else:
            joint = [last.then(first)] if first.base == last.shape else [last, first]
        return inner._replace(stages=(*outer, *joint, *rest), part=self.part or inner.part)

    def read(self, value: ir.Value) -> ir.Value:
        for stage in self.stages:
            value = stage.read(value)
        return ir.OPS[self.part](value) if self.part else value

    def write(self, value: ir.Value, new: ir.Value, only: ir.Value | None = None) -> ir.Value:
        """`value` with `new` in this view's place; with `only`, just where that holds."""
        if self.part:
            parts = {"real": ops.real(value), "imag": ops.imag(value)}
            parts[self.part] = self._replace(part="").write(parts[self.part], new, only)
            return ops.complex_(*parts.values())
        bases = [value]
        for stage in self.stages[:-1]:
            bases.append(stage.read(bases[-1]))
        for condition in (only, axes.mask(self.dims)):
            if condition is not None:
                new = ir.select(condition, new, self.stages[-1].read(bases[-1]))
        for stage, base in zip(reversed(self.stages), reversed(bases)):
            new = stage.write(base, new)
        return new

    def apply(self, array: np.ndarray) -> np.ndarray:
        """The same view of a real array. The starts and lengths must be numbers."""
        for stage in self.stages:
            if stage != identity(array.shape):
                array = stage.apply(array)
        return getattr(array, self.part) if self.part else array

    def numbers(self) -> list[Start]:
        """The starts, scales and ragged lengths: what can differ between views of one `outline`."""
        lengths = [dim.length for dim in self.dims if isinstance(dim, axes.Extent)]
        return [*(x for stage in self.stages for x in stage.starts + stage.scales), *lengths]

    def outline(self) -> View:
        """The view with zero for all its `numbers`: what is fixed about it when compiling."""
        return self.filled([0] * len(self.numbers()))

    def filled(self, numbers: Iterable[Any]) -> View:
        """This view with other `numbers`."""
        rest = iter(numbers)
        stages = tuple(
            stage._replace(
                starts=tuple(next(rest) for _ in stage.starts),
                scales=tuple(next(rest) for _ in stage.scales),
            )
            for stage in self.stages
        )
        dims = (
            d._replace(length=next(rest)) if isinstance(d, axes.Extent) else d for d in self.dims
        )
        return self._replace(stages=stages, dims=tuple(dims))

    def trimmed(self) -> View:
        """Without its padding, for a view whose lengths have been `filled` in with real numbers."""
        sizes: Any = tuple(map(axes.length, self.dims))
        last = self.stages[-1]._replace(shape=sizes, ragged=False)
        return self._replace(stages=(*self.stages[:-1], last), dims=sizes)

    @property
    def order(self) -> tuple[int, ...] | None:
        """The axes along which elements differ, from the slowest in memory to the fastest."""
        if (strides := self.strides) is None:
            return None
        moving = (axis for axis, dim in enumerate(self.dims) if dim != 1 and strides[axis])
        return tuple(sorted(moving, key=lambda axis: -abs(strides[axis])))

    @property
    def padded_strides(self) -> int:
        """How many ragged axes are stepped over, by their bounds instead of their lengths."""
        inner = (self.order or ())[1:] if axes.is_ragged(self.dims) else ()
        return sum(isinstance(self.dims[axis], axes.Extent) for axis in inner)


def dense_strides(shape: Shape, order: Iterable[int] | None = None) -> tuple[int, ...]:
    """The strides of a new array whose axes lie in `order`, which by default is row-major."""
    strides, stride = [1] * len(shape), 1
    for axis in reversed(list(range(len(shape)) if order is None else order)):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


def whole(dims: Dims, strides: Strides) -> View:
    """The view of all of a storage."""
    return View((identity(axes.padded(dims)),), dims, strides)


def is_row_major(view: View) -> bool:
    """Whether the axes lie in C order, with or without gaps."""
    return (order := view.order) is not None and list(order) == sorted(order)


def is_dense_order(view: View) -> bool:
    """`is_row_major`, and with no broadcast axis, which NumPy would take to be the fastest."""
    moving = sum(dim != 1 for dim in view.dims)
    return moving < 2 or (is_row_major(view) and len(view.order or ()) == moving)


def kept_strides(shape: Shape, operands: Iterable[View]) -> Strides:
    """The strides that NumPy's `order="K"` gives a result, or None if the operands disagree."""
    operands = [view for view in operands if len(view.dims) > 1]
    if all(map(is_row_major, operands)):
        return dense_strides(shape)
    orders = {view.order if len(view.dims) == len(shape) else None for view in operands}
    order = orders.pop()
    if orders or order is None or len(order) < sum(size != 1 for size in shape):
        return None
    return dense_strides(shape, order)


def reshaped_strides(view: View, shape: Shape) -> Strides:
    """The strides of NumPy's reshape of a view of known order, or None if it has to copy."""
    model = as_strided(np.zeros(1, np.int8), axes.padded(view.dims), view.strides)
    try:
        return model.reshape(shape, copy=False).strides
    except ValueError:
        return None
