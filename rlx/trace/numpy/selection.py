"""Picking elements by index or by condition."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import BOOL, INT64, kind
from rlx.trace.arrays import arranging, compaction, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, size_of
from rlx.trace.numpy import shapes
from rlx.trace.numpy.conversion import as_ndarray, check_cast, with_axes
from rlx.trace.numpy.folds import for_out
from rlx.trace.numpy.ranges import open_grid
from rlx.trace.numpy.registry import INDEX_CASTING, Array, implements
from rlx.trace.numpy.sizes import along, checked_dims, listed, memory_order, replaced
from rlx.trace.numpy.ufuncs import operand


def as_indices(indices: Array) -> Tracer:
    """Indices as int64. Numbers and lists are converted, but an array of floats is an error."""
    if isinstance(indices, Tracer) and indices.kind is Kind.ARRAY:
        check_cast(indices.dtype, INT64, "same_kind")
    return operations.asarray(indices, INT64)


def within(indices: Tracer, dim: Dim, mode: str) -> Any:
    """Indices brought into an axis by `mode`. Under "raise", the caller is to check them."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    if mode == "clip":
        return np.maximum(np.minimum(indices, size_of(dim) - 1), 0)
    return indices % size_of(dim) if mode == "wrap" else indices


def gathered(x: Tracer, indices: Tracer, axis: int) -> Tracer:
    """`np.take` of one row of indices that are known to be in range."""
    value = ops.gather(ir.move_axis(operations.to_pick_from(x), axis, 0), indices.value)
    return new_array(ir.move_axis(value, 0, axis), replaced(x.dims, axis, *indices.dims))


def with_axis(a: Array, axis: int | None) -> tuple[Tracer, int]:
    """An array and an axis that is not negative, where None means the flattened array's."""
    x = shapes.flatten(a) if axis is None else with_axes(as_ndarray(a), 1)
    return x, normalize_axis_index(0 if axis is None else axis, x.ndim)


def _taken(x: Tracer, out: Array) -> Tracer:
    found = for_out(x, out)
    np.zeros(1, x.dtype).take([0], out=np.zeros(1, found.dtype))  # NumPy checks the cast.
    return found


@implements(np.take, method="take", exact_order=True)
def take(
    a: Array, indices: Array, axis: int | None = None, out: Array = None, mode: str = "raise"
) -> Tracer:
    x, axis = with_axis(a, axis)
    places = within(as_indices(indices), x.dims[axis], mode)
    if 0 in x.dims[:axis]:  # NumPy then looks at no index.
        return _taken(operations.full(replaced(x.dims, axis, *places.dims), 0, x.dtype), out)
    picked = along(x, axis, places)
    return _taken(arranging.copy(picked) if picked.ndim else picked, out)


def _key_along(x: Tracer, indices: Array, axis: int) -> tuple[Tracer, ...]:
    if kind((indices := operations.asarray(indices)).dtype) not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    grid = open_grid(list(map(operations.arange, x.dims)))
    return (*grid[:axis], indices, *grid[axis + 1 :])


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Tracer:
    x, axis = with_axis(arr, axis)
    return x[_key_along(x, indices, axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Tracer, indices: Array, values: Array, axis: int | None) -> None:
    if axis is None:  # A plain view of `flat`, as these values broadcast and do not repeat.
        line = arr.flat
        arr, axis = line.viewed(line.map), 0
    arr[_key_along(arr, indices, normalize_axis_index(axis, arr.ndim))] = values


@implements(np.compress, exact_order=True)
def compress(condition: Array, a: Array, axis: int | None = None, out: Array = None) -> Tracer:
    if (flags := operations.asarray(condition)).ndim != 1:
        raise ValueError("condition must be a 1-d array")
    x, axis = with_axis(a, axis)
    (places,) = compaction.nonzero(flags)
    fits = flags.dims[0] == x.dims[axis]
    return _taken(gathered(x, places, axis) if fits else take(x, places, axis), out)


@implements(method="compress", exact_order=True)
def compress_method(a: Tracer, condition: Array, axis: Any = None, out: Array = None) -> Tracer:
    return compress(condition, a, axis, out)


@implements(np.extract)
def extract(condition: Array, arr: Array) -> Tracer:
    return compress(shapes.flatten(condition), arr)


def _in_common_dtype(choices: list[Array]) -> list[Tracer]:
    operands = list(map(operand, choices))
    dtype = dtypes.promote(*map(dtypes.operand_type, operands))
    return [operations.astype(operations.asarray(x), dtype) for x in operands]


@implements(np.choose)
def choose(a: Array, choices: Any, out: Array = None, mode: str = "raise") -> Tracer:
    if not len(choices):
        raise ValueError("0-length sequence.")
    check_cast((index := operations.asarray(a)).dtype, INT64, INDEX_CASTING)
    index = within(operations.asarray(index, INT64), len(choices), mode)
    if mode == "raise":
        valid = (index >= 0) & (index < len(choices))
        operations.check_all(valid, lambda: ValueError("invalid entry in choice array"))
    if isinstance(choices, Tracer):
        grid = open_grid(list(map(operations.arange, choices.dims[1:])))
        chosen: Any = choices[shapes.broadcast_arrays(index, *grid)]
    else:
        chosen = select([index == i for i in range(len(choices))], choices, False)
    try:
        return for_out(chosen if chosen.ndim else chosen[()], out)
    except ValueError as error:
        raise TypeError(f"choose: {error}") from None


@implements(method="choose")
def choose_method(a: Tracer, *choices: Any, out: Array = None, mode: str = "raise") -> Tracer:
    return choose(a, choices[0] if len(choices) == 1 else choices, out, mode)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Array = 0) -> Tracer:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    if not len(condlist):
        raise ValueError("select with an empty condition list is not possible")
    conditions = list(map(operations.asarray, condlist))
    if any(condition.dtype != BOOL for condition in conditions):
        raise TypeError("invalid entry in condlist: should be boolean ndarray")
    *choices, chosen = _in_common_dtype([*choicelist, default])
    for condition, choice in zip(reversed(conditions), reversed(choices)):
        chosen = operations.pointwise(ops.where, condition, choice, chosen)
    return as_ndarray(chosen)


@implements(np.nonzero, method="nonzero")
def nonzero(a: Array) -> tuple[Tracer, ...]:
    if not (x := operations.asarray(a)).ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    return compaction.nonzero(x)


@implements(np.flatnonzero)
def flatnonzero(a: Array) -> Tracer:
    return compaction.nonzero(shapes.flatten(a))[0]


@implements(np.argwhere, exact_order=True)
def argwhere(a: Array) -> Tracer:
    x = as_ndarray(a)
    return shapes.transpose(arranging.stack(compaction.nonzero(with_axes(x, 1))))[:, : x.ndim]


@implements(np.ix_, exact_order=True)
def ix_(*args: Array) -> tuple[Tracer, ...]:
    lines = [operations.asarray(x, INT64 if isinstance(x, list) and not x else None) for x in args]
    if any(line.ndim != 1 for line in lines):
        raise ValueError("Cross index must be 1 dimensional")
    return tuple(open_grid([compaction.nonzero(x)[0] if x.dtype == BOOL else x for x in lines]))


def _coordinates(indices: Array) -> Tracer:
    check_cast((x := operations.asarray(indices)).dtype, INT64, "same_kind")
    return operations.astype(x, INT64)


def _steps(sizes: list[Any], order: Any) -> list[Any]:
    """How far a flat index moves for one step along each axis."""
    row_major = memory_order(order, "C", "CF") == "C"
    return [math.prod(sizes[i + 1 :] if row_major else sizes[:i]) for i in range(len(sizes))]


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: Any = "C") -> tuple[Tracer, ...]:
    dims, flat = checked_dims(shape), _coordinates(indices)
    valid = (flat >= 0) & (flat < size_of(axes.product(dims)))
    operations.check_all(
        valid, lambda: ValueError("an index is out of bounds for the array's size")
    )
    sizes = list(map(size_of, dims))
    return tuple(flat // step % size for step, size in zip(_steps(sizes, order), sizes))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Tracer:
    sizes = listed(dims)
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(sizes):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(sizes)}")
    flat: Any = 0
    coordinates = shapes.broadcast_arrays(*map(_coordinates, multi_index))
    for given, size, step, rule in zip(coordinates, sizes, _steps(sizes, order), modes):
        index = within(given, size, rule)
        valid = (index >= 0) & (index < size)
        operations.check_all(valid, lambda: ValueError("invalid entry in coordinates array"))
        flat = flat + index * step
    return flat
