"""Making an array of something else, or of an array in another dtype or memory order."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlx.ir.types import DTYPES
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, result, supported_dtype
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.sizes import check_device, memory_order


def as_ndarray(x: Array, dtype: Any = None) -> Tracer:
    """Anything array-like as an array, never a scalar."""
    x = operations.asarray(x, dtype)
    return x if x.kind is Kind.ARRAY else new_array(x.value)


def with_axes(x: Tracer, count: int) -> Tracer:
    """A view with leading axes of size one, so that it has at least `count`."""
    return x if x.ndim >= count else arranging.reshape(x, (1,) * (count - x.ndim) + x.dims)


def flat(x: Array) -> Tracer:
    """The elements along one axis, as `reshape(-1)` gives them."""
    x = operations.asarray(x)
    return arranging.reshape(x, (axes.product(x.dims),))


def in_order(x: Tracer, order: str) -> Tracer:
    """`x` itself if it is contiguous in `order`, and else a copy that is."""
    contiguous = order in "AK" or arranging.is_contiguous(x, order)
    if contiguous is None:
        twin = arranging.maybe_copy(x, order)
        return arranging.noted(twin, x, lambda real, _: np.asarray(real, order=order))  # type: ignore[call-overload]
    if contiguous:
        return x
    return arranging.unless_one_row(
        x,
        arranging.copy(x, order),
        lambda row: row if arranging.is_contiguous(row, order) else None,
    )


@implements(np.array, exact_order=True)
def array(
    object: Array,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Tracer:
    x, order = as_ndarray(object, dtype), memory_order(order, "K")
    if x.python_type is np.flatiter and not copy:
        return with_axes(arranging.maybe_copy(x), ndmin)
    if copy or x is not object:
        model = object if isinstance(object, Tracer) else x
        x = new_array(x.value, x.dims, arranging.strides_like(model, order, x.dims))
    else:
        x = in_order(x, order)
    if copy is not None and not copy and x is not object:
        if x.storage.twins:
            raise unsupported("`copy=False` for an array whose memory order is not known")
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return with_axes(x, ndmin)


@implements(np.asarray, np.asanyarray, exact_order=True)
def asarray(
    a: Array,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Tracer:
    check_device(device)
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray, exact_order=True)
def ascontiguousarray(a: Array, dtype: Any = None, *, like: Any = None) -> Tracer:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray, exact_order=True)
def asfortranarray(a: Array, dtype: Any = None, *, like: Any = None) -> Tracer:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite, exact_order=True)
def asarray_chkfinite(a: Array, dtype: Any = None, order: Any = None) -> Tracer:
    x: Any = asarray(a, dtype, order)
    operations.check_all(np.isfinite(x), lambda: ValueError("array must not contain infs or NaNs"))
    return x


@implements(np.require, exact_order=True)
def require(a: Array, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Tracer:
    np.require(np.empty(0), requirements=requirements)  # NumPy's own complaints.
    wanted = {flag[0].upper() for flag in requirements or ()}
    if "O" in wanted:
        raise unsupported("The requirement `OWNDATA` of `numpy.require`")
    order = next((letter for letter in "CF" if letter in wanted), "A")
    x = asarray(a, dtype, order)
    return arranging.copy(x, order) if "W" in wanted and not x.is_writeable() else x


@implements(np.copy, exact_order=True)
def copy(a: Array, order: Any = "K", subok: bool = False) -> Tracer:
    return array(a, order=order)


@implements(method="copy", exact_order=True)
def copy_method(a: Tracer, order: Any = "C") -> Tracer:
    return arranging.copy(a, memory_order(order, "C")) if a.kind is Kind.ARRAY else a


@implements(method="astype", exact_order=True)
def astype_method(
    a: Tracer,
    dtype: Any,
    order: Any = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tracer:
    dtype = supported_dtype(dtype)
    if casting == "same_value":
        raise unsupported("`casting='same_value'`")
    check_cast(a.dtype, dtype, casting)
    if a.kind is not Kind.ARRAY:
        return operations.astype(a, dtype)
    return array(a, dtype, copy=copy or None, order=order)


def check_cast(source: np.dtype, target: np.dtype, casting: str) -> None:
    if not dtypes.can_cast(source, target, casting):
        raise TypeError(
            f"Cannot cast array data from {source!r} to {target!r} "
            f"according to the rule {casting!r}"
        )


@implements(np.astype, exact_order=True)
def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tracer:
    check_device(device)
    if not isinstance(x, Tracer) or x.kind is Kind.PYTHON:
        raise TypeError("Input should be a NumPy array or scalar.")
    return astype_method(x, dtype, copy=copy)


def _as_scalar_type(dtype: np.dtype, x: Array, /) -> Tracer:
    converted = operations.asarray(x, dtype)
    return converted if converted.ndim else result(converted.value)


for _type in {*(dtype.type for dtype in DTYPES), np.longlong, np.ulonglong}:
    implements(_type, exact_order=True)(functools.partial(_as_scalar_type, np.dtype(_type)))
