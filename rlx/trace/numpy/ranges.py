"""Evenly spaced numbers, and grids of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import FLOAT32, FLOAT64, HALVES, INT64, kind
from rlx.trace.arrays import arranging, dtypes, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer, new_array, size_of, supported_dtype
from rlx.trace.core.known import peek
from rlx.trace.core.runtime_errors import check
from rlx.trace.numpy import joining, shapes
from rlx.trace.numpy.conversion import with_axes
from rlx.trace.numpy.registry import Array, evaluate, implements, since, unsupported
from rlx.trace.numpy.sizes import check_device, checked_dim, checked_dims, dim_of
from rlx.trace.numpy.ufuncs import operand


def _integer_range(start: Any, stop: Any, step: Any) -> Tracer:
    narrow = dtypes.promote(*(dtypes.operand_type(operand(x)) for x in (start, stop))) != INT64
    # NumPy subtracts in the operands' own dtype, in which the distance may wrap around.
    distance = indexing.integer(stop - start) if narrow else None
    start, stop, step = map(indexing.integer, (start, stop, step))
    stop = stop if distance is None else integers.linear((1, start), (1, distance))
    check(ops.not_equal(ir.index(step), 0), lambda: ZeroDivisionError("division by zero"))
    if isinstance(step, int):
        length = indexing.range_length(start, stop, step)
    else:
        span = integers.linear((1, stop), (-1, start))
        reach = max(map(abs, integers.bounds(span)))
        length = integers.clamp(-(-ir.index(span) // step), 0, min(reach, ops.NO_LIMIT))
    dim = dim_of((1, length))
    value = operations.arange(dim).value
    value = value if step == 1 else value * step
    return new_array(value if start == 0 else value + start, (dim,))


def _count(steps: Any) -> Dim:
    """The length of a range of floats that is this many `steps` long."""
    if _is_known(steps):
        return max(math.ceil(float(steps)), 0)
    value = ops.ceil(operations.asarray(steps, FLOAT64).value)
    check(ops.equal(value, value), lambda: ValueError("arange: cannot compute length"))
    check(ops.absolute(value) < 2.0**63, lambda: ValueError("Maximum allowed size exceeded"))
    return dim_of((1, ir.astype(value, INT64)))


def _is_known(x: Any) -> bool:
    return not isinstance(x, Tracer) or peek(x.value) is not None


@implements(np.arange, creates=True)
def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Tracer:
    check_device(device)
    if stop is None:
        start, stop = None, start
    given = start, stop, step = 0 if start is None else start, stop, 1 if step is None else step
    natural = dtypes.promote(INT64, *(operations.asarray(x).dtype for x in given))
    dtype = natural if dtype is None else supported_dtype(dtype)
    if natural == INT64 == dtype:
        return _integer_range(*given)
    # A device may fuse `first + i * delta` and so round it otherwise, unless `first` is zero.
    inexact = kind(dtype) == "f" and all(map(_is_known, given)) and (start or abs(step) == math.inf)
    if inexact or kind(natural) == "c" or kind(dtype) in "bc":
        return evaluate(np.arange, given, {"dtype": dtype})
    if natural == INT64:
        (dim,) = _integer_range(*given).dims
    else:
        dim = _count((stop - start) / step)
    wide = FLOAT32 if dtype in HALVES else dtype
    first, second = (
        operations.asarray(operations.asarray(x if axes.bound(dim) > i else 0, dtype), wide)
        for i, x in enumerate((start, start + step))
    )
    return operations.astype(
        first + operations.astype(operations.arange(dim), wide) * (second - first), dtype
    )


def _floating(*operands: Any) -> np.dtype:
    return dtypes.promote(*(dtypes.operand_type(operand(x)) for x in operands), float)


@implements(np.linspace, exact_order=True)
def linspace(
    start: Array,
    stop: Array,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    check_device(device)
    dim, wide = checked_dim(num, "Number of samples must be non-negative."), _floating(start, stop)
    start, stop = operations.asarray(start, wide), operations.asarray(stop, wide)
    delta, gaps = stop - start, size_of(dim) - bool(endpoint)
    delta = np.where(start == stop, 0, delta) if since("2.6") else delta
    index = arranging.reshape(operations.arange(dim), (dim, *[1] * delta.ndim))
    step = delta / operations.asarray(np.maximum(gaps, 1), wide)
    y: Any = operations.astype(index, wide) * step + start
    if endpoint:
        y = np.where((index == gaps) & (index > 0), stop, y)
    if dtype is not None:
        y = operations.astype(np.floor(y) if kind(np.dtype(dtype)) in "iu" else y, np.dtype(dtype))
    y = shapes.moveaxis(y, 0, axis)
    return (y, step if gaps > 0 else math.nan) if retstep else y


@implements(np.logspace, exact_order=True)
def logspace(
    start: Array,
    stop: Array,
    num: Any = 50,
    endpoint: bool = True,
    base: Array = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tracer:
    if not dtypes.is_python(base) and (base := operations.asarray(base)).ndim:
        rank = max(operations.asarray(x).ndim for x in (start, stop, base))
        start, stop, base = (with_axes(operations.asarray(x), rank) for x in (start, stop, base))
        base = shapes.expand_dims(base, axis)
    return operations.asarray(
        np.power(base, linspace(start, stop, num, endpoint, axis=axis)), dtype
    )


@implements(np.geomspace, exact_order=True)
def geomspace(
    start: Array,
    stop: Array,
    num: Any = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Tracer:
    start, stop = operations.asarray(start), operations.asarray(stop)
    message = "Geometric sequence cannot include zero"
    operations.check_all((start != 0) & (stop != 0), lambda: ValueError(message))
    wide = dtypes.promote(start.dtype, stop.dtype, np.dtype(dtype), float)
    start, stop = operations.astype(start, wide), operations.astype(stop, wide)
    sign = np.sign(start)
    start, stop = start / sign, stop / sign
    y: Any = logspace(np.log10(start), np.log10(stop), num, endpoint)
    index = arranging.reshape(operations.arange(y.dims[0]), (y.dims[0], *[1] * (y.ndim - 1)))
    if endpoint:
        y = np.where(index == y.shape[0] - 1, stop, y)
    return operations.asarray(
        shapes.moveaxis(sign * np.where(index == 0, start, y), 0, axis), dtype
    )


def open_grid(lines: list[Tracer]) -> list[Tracer]:
    """Views of one-dimensional arrays, each along an axis of its own."""
    return [
        arranging.reshape(line, tuple(line.dims[0] if i == axis else 1 for i in range(len(lines))))
        for axis, line in enumerate(lines)
    ]


@implements(np.meshgrid, creates=True, exact_order=True)
def meshgrid(*xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    grid: Any = open_grid([shapes.reshape(x, -1) for x in xi])
    if indexing == "xy" and len(xi) > 1:
        grid = [shapes.swapaxes(x, 0, 1) for x in grid]
    if grid and not sparse:
        grid = shapes.broadcast_arrays(*grid)
    grid = tuple(grid) if since("2.5") else grid
    return tuple(map(arranging.copy, grid)) if copy or not xi else grid


@implements(np.indices, creates=True)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    dtype = dtype if sparse else np.dtype(dtype)
    lines = [
        operations.asarray(operations.arange(dim), dtype) for dim in checked_dims(tuple(dimensions))
    ]
    grid = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grid if sparse else arranging.stack(grid) if grid else np.empty(0, dtype)


def _from_slice(key: slice) -> Tracer:
    """What a slice stands for in `np.r_` and `np.mgrid`: an imaginary step counts the points."""
    start = 0 if key.start is None else key.start
    if key.step is not None and kind(operations.asarray(key.step).dtype) == "c":
        return linspace(start, key.stop, int(abs(key.step)))
    return arange(start, key.stop, key.step)


def _grid(sparse: bool) -> Callable[[Any], Any]:
    def subscript(key: Any) -> Any:
        if isinstance(key, slice):
            return _from_slice(key)
        lines = list(map(_from_slice, key))
        dtype = dtypes.promote(*(line.dtype for line in lines))
        grid = meshgrid(*(operations.astype(x, dtype) for x in lines), sparse=sparse, indexing="ij")
        return grid if sparse else arranging.stack(grid)

    return subscript


def _joiner(prepare: Callable[[Tracer], Tracer], axis: int) -> Callable[[Any], Tracer]:
    def subscript(key: Any) -> Tracer:
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, str) for item in items):
            raise unsupported("A string directive of `np.r_` or `np.c_`")
        parts = [_from_slice(x) if isinstance(x, slice) else operand(x) for x in items]
        dtype = dtypes.promote(*map(dtypes.operand_type, parts))
        return joining.concatenate([prepare(operations.asarray(x, dtype)) for x in parts], axis)

    return subscript


implements(np.mgrid)(_grid(sparse=False))
implements(np.ogrid)(_grid(sparse=True))
implements(np.r_, exact_order=True)(_joiner(lambda x: with_axes(x, 1), 0))
implements(np.c_, exact_order=True)(_joiner(joining.as_column, -1))


@implements(np.vander)
def vander(x: Array, N: Any = None, increasing: bool = False) -> Tracer:
    if (x := operations.asarray(x)).ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    columns: Dim = x.dims[0] if N is None else checked_dim(N)
    x = operations.asarray(x, dtypes.promote(x.dtype, INT64))
    factors: Any = np.where(operations.arange(columns) == 0, 1, x[:, None])
    powers = operations.scan(factors, ops.multiply, 1)
    return powers if increasing else powers[:, ::-1]
