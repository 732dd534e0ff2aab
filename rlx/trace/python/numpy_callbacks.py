"""NumPy's functions that call the program's own functions, or that it iterates with."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlx.ir.types import BOOL
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.flow import branches, combinators, indexed_iterables, loops
from rlx.trace.numpy import creation, flat, ranges, shapes
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sizes import listed
from rlx.trace.python import calls


@implements(np.fromfunction, creates=True, exact_order=True)
def fromfunction(
    function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return calls.callee(function)(*operations.asarray(ranges.indices(shape, dtype)), **kwargs)


@implements(np.ndenumerate, itemises=True)
def ndenumerate(arr: Array) -> Any:
    x = as_ndarray(arr)
    return (
        combinators.make_zip(combinators.make_ndindex(x.shape), flat.line(x))
        if x.ndim
        else [((), x[()])]
    )


@implements(np.apply_along_axis, creates=True, exact_order=True)
def apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any, **kwargs: Any) -> Tracer:
    x = shapes.moveaxis(arr, axis, -1)
    sizes, function = x.shape[:-1], calls.callee(func1d)
    message = "Cannot apply_along_axis when any iteration dimensions are 0"
    operations.check_all(math.prod(sizes) > 0, lambda: ValueError(message))

    def index(position: Any) -> tuple[Any, ...]:
        return tuple(position // math.prod(sizes[i + 1 :]) % n for i, n in enumerate(sizes))

    # The first row's result decides the shape and the dtype.
    first = operations.asarray(function(x[index(0)], *args, **kwargs))
    results = arranging.copy(arranging.broadcast_to(first, x.dims[:-1] + first.dims))

    def store(position: Any) -> None:
        key = index(position)
        branches.split(function(x[key], *args, **kwargs), lambda y: results.__setitem__(key, y))

    loops.each(indexed_iterables.make_range(1, math.prod(sizes)), store)
    added = np.arange(first.ndim)
    return shapes.moveaxis(results, added + len(sizes), added + axis % x.ndim)


@implements(np.apply_over_axes, creates=True, exact_order=True)
def apply_over_axes(func: Any, a: Array, axes: Any) -> Tracer:
    x = as_ndarray(a)
    for axis in (axis + x.ndim if axis < 0 else axis for axis in listed(axes)):
        y = operations.asarray(calls.callee(func)(x, axis))
        if y.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError("function is not returning an array of the correct shape")
        x = y if y.ndim == x.ndim else shapes.expand_dims(y, axis)
    return x


@implements(np.piecewise, creates=True, exact_order=True)
def piecewise(x: Array, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tracer:
    x, conditions = as_ndarray(x), operations.asarray(condlist, BOOL)
    if conditions.dims[:1] == (0,):
        raise IndexError("condlist is empty")
    single = not conditions.ndim or (conditions.ndim == 1 and x.ndim)
    masks = [conditions] if single else list(conditions)
    if len(funclist) == len(masks) + 1:
        masks.append(~arranging.stack(masks).any(0))
    elif len(funclist) != len(masks):
        raise ValueError(f"either {len(masks)} or {len(masks) + 1} functions are expected")
    y = creation.zeros_like(x)

    def fill(mask: Tracer, function: Any) -> None:
        chosen = x[mask]

        def call() -> None:
            y[mask] = calls.callee(function)(chosen, *args, **kw)

        branches.branch(branches.truth(chosen.size > 0), call, lambda: None)

    for mask, piece in zip(masks, funclist):
        if callable(piece):
            fill(mask, piece)
        else:
            y[mask] = piece
    return y
