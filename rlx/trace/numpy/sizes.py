"""The shapes, orders and devices that NumPy's functions take as parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Dim, Dims, Extent
from rlx.trace.arrays.indexing import integer
from rlx.trace.arrays.tracer import Tracer, as_dim, number
from rlx.trace.arrays.views import Start, Strides
from rlx.trace.core.runtime_errors import check


def listed(x: Any) -> list[Any]:
    """The items of a parameter that is either one number or a sequence of them."""
    single = not x.ndim if hasattr(x, "ndim") else isinstance(x, Extent) or not np.iterable(x)
    return [x] if single else list(x)


def check_not_negative(size: Start, message: str) -> None:
    if integers.bounds(size)[0] < 0:
        check(ir.index(size) >= 0, lambda: ValueError(message))


def checked_dim(size: Any, message: str = "negative dimensions are not allowed") -> Dim:
    """The axis for a size that the program gave, which must not be negative."""
    if not isinstance(size, Extent):
        check_not_negative(integer(size), message)
    return as_dim(size)


def checked_dims(shape: Any) -> Dims:
    return tuple(map(checked_dim, listed(shape)))


def dim_of(*terms: tuple[int, Start]) -> Dim:
    """The axis whose size is the sum of `coefficient * size` over `terms`, or else empty."""
    return as_dim(number(integers.clamp(integers.linear(*terms), 0, None)))


def memory_order(order: Any, default: str, allowed: str = "CFAK") -> str:
    letter = default if order is None else order.upper()
    if letter not in tuple(allowed):
        raise ValueError(f"order must be one of {', '.join(map(repr, allowed))} (got {order!r})")
    return letter


def new_strides(dims: Dims, order: Any) -> Strides:
    """The strides of a new array in C or Fortran order."""
    step = 1 if memory_order(order, "C", "CF") == "C" else -1
    return views.dense_strides(axes.padded(dims), range(len(dims))[::step])


def check_device(device: Any) -> None:
    """NumPy knows one device, whichever one the program is compiled for."""
    np.empty(0, device=device)


def along(x: Tracer, axis: int, key: Any) -> Tracer:
    """`x[key]` along one axis, which is not negative."""
    return x[(*[slice(None)] * axis, key)]


def replaced(dims: Dims, axis: int, *new: Dim) -> Dims:
    return (*dims[:axis], *new, *dims[axis + 1 :])
