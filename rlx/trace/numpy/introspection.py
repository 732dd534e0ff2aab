"""What a program can ask about an array, and its elements as Python numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rlx.ir.types import kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.tracer import Tracer, number, size_of
from rlx.trace.core.known import peek
from rlx.trace.core.state import current
from rlx.trace.flow import loops
from rlx.trace.flow.list_growth import FEWEST_PACKED
from rlx.trace.numpy import shapes
from rlx.trace.numpy.registry import Array, attribute, implements
from rlx.trace.numpy.sizes import check_device


@implements(np.shape)
def shape(a: Array) -> tuple[Any, ...]:
    return operations.asarray(a).shape


@implements(np.ndim)
def ndim(a: Array) -> int:
    return operations.asarray(a).ndim


@implements(np.size)
def size(a: Array, axis: Any = None) -> Any:
    x = operations.asarray(a)
    counted = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return size_of(axes.product([x.dims[i] for i in counted]))


def _stand_in(x: Any) -> Any:
    """A real object of the type, dtype and padded shape of a tracer. It takes no memory."""
    if type(x) in (list, tuple):
        return type(x)(map(_stand_in, x))
    if not isinstance(x, Tracer):
        return x
    return x.host(np.broadcast_to(np.zeros((), x.dtype), axes.padded(x.dims)))


def _ask_stand_ins(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*_stand_in(args), **{key: _stand_in(x) for key, x in kwargs.items()})


for _function in (
    *(np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.isscalar, np.iterable),
    *(np.finfo, np.iinfo, ml_dtypes.finfo, ml_dtypes.iinfo),
):
    implements(_function)(functools.partial(_ask_stand_ins, _function))


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    given = _stand_in(arrays_and_dtypes)
    types = [dtypes.operand_type(x) if dtypes.is_python(x) else np.result_type(x) for x in given]
    return dtypes.promote(*types)


@implements(np.min_scalar_type)
def min_scalar_type(a: Array, /) -> np.dtype:
    x = operations.asarray(a)
    return x.dtype if x.ndim else np.min_scalar_type(x.concrete("to choose a dtype"))


attribute("itemsize")(lambda x: x.dtype.itemsize)
attribute("nbytes")(lambda x: x.size * x.dtype.itemsize)
attribute("device")(lambda x: np.empty(0).device)


@implements(method="to_device")
def to_device(a: Tracer, device: Any, /) -> Tracer:
    check_device(device)
    return a


@implements(method="item")
def item(a: Tracer, *args: Any) -> Any:
    if not args:
        message = "can only convert an array of size 1 to a Python scalar"
        operations.check_all(a.size == 1, lambda: ValueError(message))
    key = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
    if len(key) > 1 and len(key) != a.ndim:
        raise ValueError("incorrect number of indices for array")
    x = a[key] if len(key) > 1 else shapes.flatten(a)[key or 0] if a.ndim or key else a
    if x.dtype == np.uint64:
        return number(operations.to_integer(x.value))
    wide = {"b": bool, "f": float, "c": complex}.get(kind(x.dtype), int)
    return number(operations.convert(x, np.dtype(wide)))


@implements(method="tolist")
def tolist(a: Tracer) -> Any:
    if not axes.is_ragged(a.dims) and (known := peek(a.value)) is not None:
        return known.tolist()
    is_long = a.ndim and axes.bound(a.dims[0]) >= FEWEST_PACKED and current().packs(math.inf)
    if is_long or axes.is_ragged(a.dims[:1]):
        loops.extend(items := current().made([]), a, tolist)
        return items
    return current().made(list(map(tolist, a))) if a.ndim else item(a)
