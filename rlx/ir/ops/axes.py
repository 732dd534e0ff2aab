"""Ops that look along an axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlx.ir.op import Op, op, require
from rlx.ir.ops.pointwise import (
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    maximum,
    minimum,
    multiply,
    widened,
)
from rlx.ir.types import FLOAT32, HALVES, INT64, Type, kind, limits

#: The associative ops that `reduce`, `scan` and `scatter` combine elements with.
COMBINERS = (add, multiply, maximum, minimum, bitwise_and, bitwise_or, bitwise_xor)


def identity(combine: Op, dtype: np.dtype) -> np.ndarray:
    """The element that `combine` leaves its other operand unchanged with."""
    if combine in (maximum, minimum):
        return np.array(limits(dtype)[combine is minimum], dtype)
    if combine is bitwise_and:
        return np.asarray(~np.zeros((), dtype))
    return np.array(combine is multiply, dtype)


def neutral(combine: Op, dtype: np.dtype) -> np.ndarray:
    """The identity, but minus zero for a sum, since adding zero turns `-0.0` into `0.0`."""
    return np.array(-0.0, dtype) if combine is add else identity(combine, dtype)


def _check_combiner(x: Type, combine: Op) -> None:
    require(combine in COMBINERS, f"{combine} is not associative")
    combine.infer(x, x)


def _reduce(x: np.ndarray, *, combine: Op, axes: tuple[int, ...]) -> Any:
    x = widened(x)
    initial = identity(combine, x.dtype)[()]
    return getattr(np, combine.name).reduce(x, axes, x.dtype, initial=initial)


@op(_reduce)
def reduce(x: Type, *, combine: Op, axes: tuple[int, ...]) -> Type:
    """Combine the elements along `axes`, in any order, and drop those axes.

    No elements give the `identity`. Half precision accumulates in float32.
    """
    _check_combiner(x, combine)
    require(list(axes) == sorted(set(axes) & set(range(x.ndim))), f"bad axes {axes}")
    return Type(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


def _scan(x: np.ndarray, *, combine: Op, axis: int) -> Any:
    x = widened(x)
    return getattr(np, combine.name).accumulate(x, axis, x.dtype)


@op(_scan)
def scan(x: Type, *, combine: Op, axis: int) -> Type:
    """Running results along `axis`: element `i` combines elements `0` to `i`."""
    _check_combiner(x, combine)
    require(0 <= axis < x.ndim, f"bad axis {axis}")
    return x


@op(lambda x: np.argsort(widened(x), axis=-1, stable=True))
def argsort(x: Type) -> Type:
    """The stable ascending order along the last axis. NaNs come last, and -0.0 equals 0.0."""
    require(x.ndim and kind(x.dtype) != "c", "needs a real array with an axis")
    return Type(INT64, x.shape)


def sorts_last(dtype: np.dtype) -> Any:
    return math.nan if kind(dtype) == "f" else limits(dtype)[1]


def sort_into(result: np.ndarray, x: np.ndarray, axis: int) -> None:
    """Fill `result` with `x` in the order of `argsort`, which is much quicker than finding that."""
    result[...] = x
    result.sort(axis)
    if x.dtype.kind == "f" and (is_zero := x == 0).any():
        # NumPy's quick sort is not stable, which shows only in the order of `0.0` and `-0.0`.
        result, x, is_zero = (np.moveaxis(y, axis, -1) for y in (result, x, is_zero))
        result[result == 0] = x[is_zero]


@op(lambda a, b, *, dtype, precision: widened(a) @ widened(b))
def matmul(a: Type, b: Type, *, dtype: np.dtype, precision: str | None) -> Type:
    """`[..., m, k] @ [..., k, n]` with equal leading axes.

    Half precision accumulates in float32, and `dtype` may keep that. Otherwise `dtype` is the
    operands'. `precision` is None, for full precision, or "tf32", which a device may ignore.
    """
    require(a.dtype == b.dtype and kind(a.dtype) != "b", "needs one numeric dtype")
    require(dtype == a.dtype or (a.dtype in HALVES and dtype == FLOAT32), f"cannot give {dtype}")
    require(a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2], "leading axes differ")
    require(a.shape[-1] == b.shape[-2], "inner sizes differ")
    return Type(dtype, (*a.shape[:-1], b.shape[-1]))
