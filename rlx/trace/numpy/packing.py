"""The bits of an array, read another way."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import BOOL, kind, real_dtype
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, result, supported_dtype
from rlx.trace.numpy import padding, shapes
from rlx.trace.numpy.conversion import as_ndarray, with_axes
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.selection import with_axis

_BYTE = np.dtype(np.uint8)


def _grouped(x: Tracer, count: int) -> Tracer:
    """The last axis split into groups of `count`."""
    return shapes.reshape(x, (*x.dims[:-1], x.shape[-1] // count, count))


def _ungrouped(x: Tracer) -> Tracer:
    return arranging.reshape(x, (*x.dims[:-2], axes.product(x.dims[-2:])))


def _shifts(count: int, width: int, dtype: np.dtype, order: str) -> Tracer:
    """Where each of `count` fields of `width` bits lies in a word."""
    if order not in ("big", "little"):
        raise ValueError("'order' must be either 'little' or 'big'")
    shifts = operations.astype(operations.arange(count) * width, dtype)
    return shifts[::-1] if order == "big" else shifts


def _packed(x: Tracer, count: int, width: int, order: str = "little") -> Tracer:
    """Words of `count` fields each, from along the last axis. `x` has the words' dtype."""
    fields = _grouped(x, count) << _shifts(count, width, x.dtype, order)
    return operations.reduce(fields, ops.add, [x.ndim])


def _unpacked(x: Tracer, count: int, width: int, order: str = "little") -> Tracer:
    fields = x[..., None] >> _shifts(count, width, x.dtype, order)
    return _ungrouped(fields & ((1 << width) - 1))


@implements(np.packbits)
def packbits(a: Array, /, axis: int | None = None, bitorder: str = "big") -> Tracer:
    x, axis = with_axis(a, axis)
    if kind(x.dtype) not in "biu":
        raise TypeError("Expected an input array of integer or boolean data type")
    x = shapes.moveaxis(operations.astype(operations.astype(x, BOOL), _BYTE), axis, -1)
    x = padding.pad(x, {-1: (0, -x.shape[-1] % 8)})
    return arranging.copy(shapes.moveaxis(_packed(x, 8, 1, bitorder), -1, axis))


@implements(np.unpackbits)
def unpackbits(
    a: Array, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Tracer:
    x, axis = with_axis(a, axis)
    if x.dtype != _BYTE:
        raise TypeError("Expected an input array of unsigned byte data type")
    bits = _unpacked(shapes.moveaxis(x, axis, -1), 8, 1, bitorder)
    if count is not None:
        operations.check_all(-count <= bits.shape[-1], lambda: ValueError("-count is too large"))
        bits = padding.pad(bits, {-1: (0, max(count, 0))})[..., :count]
    return arranging.copy(shapes.moveaxis(bits, -1, axis))


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _bitcast(x: Tracer, dtype: np.dtype) -> Tracer:
    if x.dtype == dtype or BOOL in (x.dtype, dtype):
        return operations.astype(x, dtype)
    return operations.pointwise(lambda value: ops.bitcast(value, dtype=dtype), x)


def _reinterpreted(x: Tracer, dtype: np.dtype) -> Tracer:
    """The bytes along the last axis as elements of `dtype`, least significant first."""
    if x.dtype == dtype:
        return x
    if kind(x.dtype) == "c":
        parts = [operations.pointwise(part, x)[..., None] for part in (ops.real, ops.imag)]
        return _reinterpreted(_ungrouped(arranging.concatenate(parts, x.ndim)), dtype)
    if kind(dtype) == "c":
        pairs = _grouped(_reinterpreted(x, real_dtype(dtype)), 2)
        return operations.pointwise(ops.complex_, pairs[..., 0], pairs[..., 1])
    old, new, words = x.dtype.itemsize, dtype.itemsize, _bitcast(x, _unsigned(x.dtype))
    if old > new:
        words = operations.astype(_unpacked(words, old // new, 8 * new), _unsigned(dtype))
    elif old < new:
        words = _packed(operations.astype(words, _unsigned(dtype)), new // old, 8 * old)
    return _bitcast(words, dtype)


@implements(method="view", exact_order=True)
def view(a: Tracer, dtype: Any = np.ndarray, type: Any = np.ndarray) -> Tracer:
    if type is not np.ndarray:
        raise unsupported("`ndarray.view` as a subclass")
    dtype = a.dtype if dtype is np.ndarray else supported_dtype(dtype)
    if dtype == a.dtype:
        return a.viewed(a.map) if a.kind is Kind.ARRAY else a
    resized = dtype.itemsize != a.dtype.itemsize
    if resized and (not a.ndim or arranging.has_gaps(_last_axis(a))):
        raise ValueError("To change to a dtype of another size, the last axis must be contiguous")
    bits = _reinterpreted(with_axes(as_ndarray(a), 1), dtype)
    dims = bits.dims if a.ndim else ()
    value = ir.reshape_to(bits.value, axes.padded(dims))
    if a.kind is not Kind.ARRAY:
        return result(value)
    strides = a.map.strides if not resized else "C" if arranging.is_contiguous(a) else None
    twin = new_array(value, dims, strides)
    twin.writeable = a.writeable
    entangle(twin.storage, a.storage)
    return twin


def _last_axis(x: Tracer) -> Tracer:
    return x if 0 in x.dims else arranging.transpose(x, [x.ndim - 1])


@implements(method="byteswap", exact_order=True)
def byteswap(a: Tracer, inplace: bool = False) -> Tracer:
    if inplace:
        a[...] = byteswap(a)
        return a
    numbers = _grouped(
        _reinterpreted(as_ndarray(a)[..., None], _BYTE), real_dtype(a.dtype).itemsize
    )
    swapped = _reinterpreted(_ungrouped(numbers[..., ::-1]), a.dtype)[..., 0]
    found = new_array(swapped.value, a.dims, arranging.strides_like(a, "A", a.dims))
    return found if a.kind is Kind.ARRAY else found[()]
