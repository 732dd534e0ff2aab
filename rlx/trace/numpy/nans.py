"""The reductions that skip NaNs. Each hides them from its ordinary counterpart."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.ir.types import kind, real_dtype
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.numpy import calculus, reductions
from rlx.trace.numpy.folds import for_out
from rlx.trace.numpy.registry import Array, as_mask, implements


def _filled(a: Array, fill: float) -> Array:
    a = operations.asarray(a)
    return np.where(np.isnan(a), fill, a) if kind(a.dtype) in "fc" else a


def _filling(function: Any, ordinary: Callable[..., Tracer], fill: float) -> None:
    @implements(function)
    @functools.wraps(ordinary)
    def implementation(a: Array, *args: Any, **options: Any) -> Tracer:
        return ordinary(_filled(a, fill), *args, **options)


_filling(np.nansum, reductions.sum_, 0)
_filling(np.nanprod, reductions.prod, 1)
_filling(np.nancumsum, calculus.cumsum, 0)
_filling(np.nancumprod, calculus.cumprod, 1)
implements(np.nanmax)(reductions.extreme_by(np.fmax))
implements(np.nanmin)(reductions.extreme_by(np.fmin))


def _position(
    ordinary: Callable[..., Tracer],
    worst: float,
    a: Array,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: bool = False,
) -> Tracer:
    found = ordinary(_filled(a, worst), axis, out, keepdims=keepdims)
    present = np.any(~np.isnan(operations.asarray(a)), axis)
    operations.check_all(present, lambda: ValueError("All-NaN slice encountered"))
    return found


implements(np.nanargmax)(functools.partial(_position, reductions.argmax, -math.inf))
implements(np.nanargmin)(functools.partial(_position, reductions.argmin, math.inf))


def _present(a: Tracer, where: Any, dtype: Any, out: Any) -> Any:
    if kind(a.dtype) not in "fc":
        return where
    for wanted in (dtype, getattr(out, "dtype", None)):
        if wanted is not None and kind(np.dtype(wanted)) not in "fc":
            raise TypeError("If a is inexact, then dtype and out must be inexact")
    return ~np.isnan(a) if where is True else ~np.isnan(a) & as_mask(where)


@implements(np.nanmean)
def nanmean(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    a = operations.asarray(a)
    return reductions.mean(a, axis, dtype, out, keepdims, where=_present(a, where, dtype, out))


def _spread(
    ordinary: Callable[..., Tracer],
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Array = None,
    correction: Any = None,
) -> Tracer:
    a = operations.asarray(a)
    where = _present(a, where, dtype, out)
    found = ordinary(
        a, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction
    )
    if kind(a.dtype) not in "fc":
        return found
    count = np.count_nonzero(where, axis, keepdims=keepdims)
    enough = count > (ddof if correction is None else correction)
    narrow = real_dtype(a.dtype) if dtype is None else None  # Whatever the dtype of `mean`.
    return for_out(np.where(enough, found, math.nan)[()], out, narrow)


implements(np.nanvar)(functools.partial(_spread, reductions.var))
implements(np.nanstd)(functools.partial(_spread, reductions.std))
