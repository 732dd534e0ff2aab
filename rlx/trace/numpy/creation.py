"""New arrays of one value throughout."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlx.trace.arrays import arranging, dtypes, indexing, operations
from rlx.trace.arrays.dims import Dims
from rlx.trace.arrays.tracer import Tracer, new_array, supported_dtype
from rlx.trace.arrays.views import Strides
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.sizes import check_device, checked_dims, memory_order, new_strides


def _filled(dims: Dims, fill: Array, dtype: Any, strides: Strides) -> Tracer:
    # A Python int must fit, but a float is cast as an array of floats would be.
    if not (dtypes.is_python(fill) and dtypes.python_type(fill) is int):
        fill = operations.asarray(fill)
    return new_array(indexing.fitted(fill, supported_dtype(dtype), dims), dims, strides)


@implements(np.full, creates=True, exact_order=True)
def full(
    shape: Any,
    fill_value: Array,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Tracer:
    check_device(device)
    dims = checked_dims(shape)
    dtype = operations.asarray(fill_value).dtype if dtype is None else dtype
    return _filled(dims, fill_value, dtype, new_strides(dims, order))


@implements(np.zeros, np.empty, creates=True, exact_order=True)
def zeros(
    shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    return full(shape, 0, np.dtype(dtype), order, device=device)


@implements(np.ones, creates=True, exact_order=True)
def ones(
    shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    return full(shape, 1, np.dtype(dtype), order, device=device)


@implements(np.ndarray, creates=True, exact_order=True)
def ndarray(
    shape: Any,
    dtype: Any = None,
    buffer: Any = None,
    offset: int = 0,
    strides: Any = None,
    order: Any = None,
) -> Tracer:
    if buffer is not None or strides is not None:
        raise unsupported("`numpy.ndarray` with `buffer` or `strides`")
    return zeros(shape, dtype, order)


@implements(np.full_like, creates=True, exact_order=True)
def full_like(
    a: Array,
    fill_value: Array,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    check_device(device)
    a = operations.asarray(a)
    dims = a.dims if shape is None else checked_dims(shape)
    strides = arranging.strides_like(a, memory_order(order, "K"), dims)
    return _filled(dims, fill_value, a.dtype if dtype is None else dtype, strides)


@implements(np.zeros_like, np.empty_like, creates=True, exact_order=True)
def zeros_like(
    a: Array,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    return full_like(a, 0, dtype, order, subok, shape, device=device)


@implements(np.ones_like, creates=True, exact_order=True)
def ones_like(
    a: Array,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    return full_like(a, 1, dtype, order, subok, shape, device=device)
