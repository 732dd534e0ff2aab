"""Joining arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rlx.trace.arrays import arranging, dtypes, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations as core
from rlx.trace.arrays.tracer import Tracer, new_array, supported_dtype
from rlx.trace.numpy import shapes
from rlx.trace.numpy.conversion import as_ndarray, check_cast, with_axes
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sizes import along


def _parts(sequence: Any, prepare: Callable[[Tracer], Tracer] = lambda x: x) -> list[Tracer]:
    if not hasattr(sequence, "__getitem__"):
        raise TypeError('arrays to join must be passed as a "sequence" type such as list or tuple.')
    if not (parts := [prepare(core.asarray(x)) for x in sequence]):
        raise ValueError("need at least one array to concatenate")
    return parts


def _is_ragged_list(sequence: Any) -> bool:
    """Whether the data decides how many arrays there are to join, of which there must be some."""
    if ragged := isinstance(sequence, Tracer) and axes.is_ragged(sequence.dims[:1]):
        message = "need at least one array to concatenate"
        core.check_all(sequence.shape[0] > 0, lambda: ValueError(message))
    return ragged


@implements(np.concatenate, exact_order=True)
def concatenate(
    arrays: Any,
    /,
    axis: int | None = 0,
    out: Array = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Tracer:
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but not both.")
    if _is_ragged_list(arrays):
        rows = arranging.copy(arrays)
        if axis is not None:
            if arrays.ndim == 1:
                raise ValueError("zero-dimensional arrays cannot be concatenated")
            axis = normalize_axis_index(axis, arrays.ndim - 1)
            rows = shapes.moveaxis(rows, 0, axis)
            merged = axes.product(rows.dims[axis : axis + 2])
            rows = arranging.reshape(rows, (*rows.dims[:axis], merged, *rows.dims[axis + 2 :]))
        arrays = [rows]
    parts = _parts(arrays)
    dtype = dtype if out is None else out.dtype
    if axis is None:
        # Only here can a part be a Python number, which is weakly typed.
        types = [
            dtypes.operand_type(x if dtypes.is_python(x) else y) for x, y in zip(arrays, parts)
        ]
        if dtype is None:
            dtype, casting = dtypes.promote(*types), "unsafe"
        parts, axis = list(map(shapes.flatten, parts)), 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    dtype = dtypes.promote(*(x.dtype for x in parts)) if dtype is None else supported_dtype(dtype)
    for part in parts:
        check_cast(part.dtype, dtype, casting)
    axis = normalize_axis_index(axis, parts[0].ndim)
    joined = arranging.concatenate(parts, axis, dtype)
    if out is None:
        return joined
    if out.ndim != joined.ndim:
        raise ValueError("Output array has wrong dimensionality")
    for given, needed in zip(out.dims, joined.dims):
        axes.agree(given, needed, "Output array is the wrong shape")
    # The parts are written in turn, which shows if they are views of `out`.
    cuts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    for part, ends in zip(parts, itertools.pairwise(cuts)):
        along(out, axis, slice(*ends))[...] = part
    return out


@implements(np.stack, exact_order=True)
def stack(
    arrays: Any, axis: int = 0, out: Array = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Tracer:
    if isinstance(arrays, Tracer) and arrays.ndim and arrays.dims[0] != 0:
        moved = arranging.copy(shapes.moveaxis(arrays, 0, axis))  # Its first axis may be ragged.
        return concatenate([moved], 0, out, dtype=dtype, casting=casting)
    parts = _parts(arrays, lambda x: shapes.expand_dims(x, axis))
    return concatenate(parts, axis, out, dtype=dtype, casting=casting)


@implements(np.vstack, exact_order=True)
def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    if _is_ragged_list(tup):
        rows = tup[:, *[None] * (3 - tup.ndim)]
        return concatenate(rows, dtype=dtype, casting=casting)
    return concatenate(_parts(tup, lambda x: with_axes(x, 2)), dtype=dtype, casting=casting)


@implements(np.hstack, exact_order=True)
def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    if _is_ragged_list(tup):
        rows = tup if tup.ndim > 1 else tup[:, None]
        return concatenate(rows, int(rows.ndim > 2), dtype=dtype, casting=casting)
    parts = _parts(tup, lambda x: with_axes(x, 1))
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype, casting=casting)


@implements(np.dstack, exact_order=True)
def dstack(tup: Any) -> Tracer:
    if _is_ragged_list(tup):
        rows = tup if tup.ndim > 2 else tup[:, *[None] * (3 - tup.ndim)]
        return concatenate(rows if rows.ndim > 3 else rows[..., None], 2)
    return concatenate(_parts(tup, shapes.at_least_3d), 2)


def as_column(x: Tracer) -> Tracer:
    return x if x.ndim > 1 else shapes.transpose(with_axes(x, 2))


@implements(np.column_stack, exact_order=True)
def column_stack(tup: Any) -> Tracer:
    if _is_ragged_list(tup):
        return concatenate(tup[..., *[None] * (3 - tup.ndim)], 1)
    return concatenate(_parts(tup, as_column), 1)


@implements(np.append, exact_order=True)
def append(arr: Array, values: Array, axis: int | None = None) -> Tracer:
    return concatenate(_parts([arr, values]), axis)


def _blocks(nest: Any, depth: int = 0) -> Iterable[tuple[int, Tracer]]:
    """The arrays in nested lists, each with its depth."""
    if isinstance(nest, tuple):
        raise TypeError("Only lists can be used to arrange blocks.")
    if not isinstance(nest, list):
        return [(depth, core.asarray(nest))]
    if not nest:
        raise ValueError("A list of blocks cannot be empty.")
    return [block for item in nest for block in _blocks(item, depth + 1)]


@implements(np.block, exact_order=True)
def block(arrays: Any) -> Tracer:
    depths, parts = zip(*_blocks(arrays))
    if len(set(depths)) > 1:
        raise ValueError("List depths are mismatched.")
    rank = max(depths[0], *(part.ndim for part in parts))

    def join(nest: Any, depth: int) -> Tracer:
        if not depth:
            return with_axes(core.asarray(nest), rank)
        return concatenate([join(item, depth - 1) for item in nest], -depth)

    joined = as_ndarray(join(arrays, depths[0]))
    # For other orders, NumPy's choice depends on the size of the result.
    plain = all(views.is_dense_order(part.map) for part in parts)
    return new_array(joined.value, joined.dims, "C" if plain else None)
