"""An array's place in memory: its strides and flags, and views that overlap themselves."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib import stride_tricks
from numpy.lib.array_utils import normalize_axis_tuple

from rlx import ir
from rlx.ir import integers
from rlx.ir.types import BOOL
from rlx.trace.arrays import arranging, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, number
from rlx.trace.core.known import peek
from rlx.trace.core.state import current
from rlx.trace.numpy import shapes
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.registry import Array, attribute, implements, unsupported
from rlx.trace.numpy.sizes import check_not_negative, checked_dims, listed


@attribute("strides")
def strides(x: Tracer) -> tuple[int, ...]:
    if x.map.strides is None or x.map.padded_strides or arranging.padded_strides(x):
        raise unsupported("Reading the strides of an array whose memory order is not known")
    return tuple(stride * x.dtype.itemsize for stride in x.map.strides)


@attribute("flags")
class Flags:
    """Those of `ndarray.flags` that tracing keeps track of."""

    array: Tracer

    def __init__(self, array: Tracer) -> None:
        vars(self)["array"] = array

    def __setitem__(self, name: str, value: bool) -> None:
        raise unsupported(f"Setting the flag `{name}`")

    __setattr__ = __setitem__

    def __getitem__(self, name: str) -> bool:
        if name in ("W", "WRITEABLE"):
            return self.array.kind is Kind.ARRAY and self.array.is_writeable()
        if name not in ("C", "CONTIGUOUS", "C_CONTIGUOUS", "F", "FORTRAN", "F_CONTIGUOUS"):
            raise unsupported(f"The flag `{name}`")
        contiguous = arranging.is_contiguous(self.array, name[0])
        # Whatever its strides, a ragged array is contiguous when it is short enough.
        if contiguous is None or (not contiguous and axes.is_ragged(self.array.dims)):
            raise unsupported(f"The flag `{name}` of an array whose memory order is not known")
        return contiguous

    def __getattr__(self, name: str) -> bool:
        if name.startswith("_") or not hasattr(np.empty(0).flags, name):
            raise AttributeError(name)
        return self[name.upper()]


@implements(stride_tricks.sliding_window_view, exact_order=True)
def sliding_window_view(
    x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tracer:
    if writeable:
        raise unsupported("`sliding_window_view` with `writeable=True`")
    x, windows = as_ndarray(x), checked_dims(window_shape)
    chosen = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    if len(chosen) != len(windows):
        raise ValueError("Must provide matching length window_shape and axis")
    dims = list(x.dims)
    for i, window in zip(chosen, windows):
        room = integers.linear((1, axes.length(dims[i])), (-1, axes.length(window)))
        check_not_negative(room, "window shape cannot be larger than input array shape")
        count = integers.clamp(integers.linear((1, room), (1, 1)), 0, None)
        dims[i] = axes.extent(
            count, axes.bound(dims[i]) + 1 - integers.bounds(axes.length(window))[0]
        )
    steps = ([int(i == source) for source in (*range(x.ndim), *chosen)] for i in range(x.ndim))
    return x.viewed(x.map.mapped([0] * x.ndim, steps, (*dims, *windows)), writeable=False)


def _overlaps(shape: tuple[int, ...], steps: list[int]) -> bool:
    """Whether two indices may reach one element."""
    reach = 0
    for step, size in sorted((abs(step), size) for step, size in zip(steps, shape) if size > 1):
        if step <= reach:
            return True
        reach += step * (size - 1)
    return False


@implements(stride_tricks.as_strided, exact_order=True)
def as_strided(
    x: Array, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Tracer:
    x = as_ndarray(x)
    dims = x.dims if shape is None else checked_dims(tuple(shape))
    if strides is None and not arranging.is_contiguous(x):
        strides = x.strides
    if strides is None:
        operations.static(operations.full(dims[1:], 0, x.dtype), "as_strided")
        strides = [step * x.dtype.itemsize for step in views.dense_strides(axes.padded(dims))]
    if len(dims) != len(strides := listed(strides)):
        raise ValueError("mismatch in length of strides and shape")
    line = x if x.ndim == 1 else shapes.ravel(x, "K")
    unit = (line.strides[0] if line.dims[0] not in (0, 1) else 0) or x.dtype.itemsize
    steps = [range(stride).stop // unit for stride in strides]
    moving = [(step, axes.length(dim)) for step, dim in zip(steps, dims) if dim != 1]
    last = integers.linear(*moving, (-1, sum(step for step, _ in moving)))
    is_inside = ir.index(last) < ir.index(axes.length(line.dims[0]))
    verdict = peek(is_inside) or current().guards.decide(is_inside)
    inside = 0 in dims or (verdict and all(step >= 0 for step, _ in moving))
    if line.storage is not x.storage or not inside or any(stride % unit for stride in strides):
        raise unsupported("An `as_strided` that may reach memory outside the array's own elements")
    is_unsure = writeable and _overlaps(axes.padded(dims), steps)
    return x.viewed(line.map.mapped([0], [steps], dims), writeable=None if is_unsure else writeable)


def _sharing(a: Array, b: Array, name: str) -> Any:
    """Whether two arrays have an element in common."""
    a, b = as_ndarray(a), as_ndarray(b)
    storages = a.storage, b.storage
    if a.storage is not b.storage:
        given = all(storage in current().outside.arguments for storage in storages)
        if given or any(storage.links or storage.twins for storage in storages):
            raise unsupported(f"`{name}` of two arguments, or of arrays that only may be views,")
        return False
    marks = new_array(ir.zeros(ir.Type(BOOL, a.storage.type.shape)))
    marks.viewed(a.map)[...] = True
    return number(marks.viewed(b.map).any().value)


@implements(np.shares_memory)
def shares_memory(a: Array, b: Array, /) -> Any:
    return _sharing(a, b, "shares_memory")


@implements(np.may_share_memory)
def may_share_memory(a: Array, b: Array, /) -> bool:
    a, b = as_ndarray(a), as_ndarray(b)
    if _sharing(a, b, "may_share_memory"):
        return True
    if a.storage is b.storage and 0 not in a.dims + b.dims:
        raise unsupported("`may_share_memory` of two separate parts of one array")
    return False
