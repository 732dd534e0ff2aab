"""Reads and writes at computed positions. Every index is safe: none reaches other memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.ir.op import Op, op, require
from rlx.ir.types import INT64, Shape, Type

Steps = tuple[int, ...]


def start_limits(length: int, size: int, step: int) -> tuple[int, int]:
    """The least and greatest start at which `size` elements, `step` apart, fit in `length`."""
    span = max(size - 1, 0) * step
    return max(-span, 0), length - 1 - max(span, 0)


def overlap(
    base: Shape, starts: Sequence[np.ndarray], shape: Shape, steps: Steps, overhang: bool
) -> tuple[Any, Any]:
    """Where a window meets its base: the index into the base, and into the window."""
    in_base, in_window = [], []
    for length, start, size, step in zip(base, map(int, starts), shape, steps):
        if not overhang:
            low, high = start_limits(length, size, step)
            start = min(max(start, low), high)
        edges = (-start, length - 1 - start) if step > 0 else (start - length + 1, start)
        first, stop = max(-(-edges[0] // abs(step)), 0), min(edges[1] // abs(step) + 1, size)
        if first >= stop:
            return (slice(0),) * len(base), (slice(0),) * len(base)
        end = start + stop * step
        in_base.append(slice(start + first * step, end if end >= 0 else None, step))
        in_window.append(slice(first, stop))
    return tuple(in_base), tuple(in_window)


def _check_window(
    x: Type, starts: Sequence[Type], shape: Shape, steps: Steps, overhang: bool
) -> None:
    require(x.ndim == len(starts) == len(shape) == len(steps), "needs one start for each axis")
    require(all(start == Type(INT64) for start in starts), "starts must be int64 scalars")
    require(all(steps), "a step cannot be zero")
    limits = map(start_limits, x.shape, shape, steps)
    require(overhang or 0 in shape or all(a <= b for a, b in limits), f"{shape} does not fit")


def _window(x: np.ndarray, *starts: np.ndarray, shape: Shape, steps: Steps, overhang: bool) -> Any:
    in_base, in_window = overlap(x.shape, starts, shape, steps, overhang)
    result = np.zeros(shape, x.dtype)
    result[in_window] = x[in_base]
    return result


@op(_window)
def window(x: Type, *starts: Type, shape: Shape, steps: Steps, overhang: bool) -> Type:
    """A strided block: along each axis, element `i` is `x[start + i * step]`.

    With `overhang`, elements outside `x` are zero. Without, each start is first clamped to its
    `start_limits`. Steps may be negative.
    """
    _check_window(x, starts, shape, steps, overhang)
    return Type(x.dtype, shape)


def _update(x: np.ndarray, new: np.ndarray, *starts: Any, steps: Steps, overhang: bool) -> Any:
    in_base, in_window = overlap(x.shape, starts, new.shape, steps, overhang)
    result = x.copy()
    result[in_base] = new[in_window]
    return result


@op(_update)
def update(x: Type, new: Type, *starts: Type, steps: Steps, overhang: bool) -> Type:
    """`x` with `new` in place of the matching `window`. Elements that overhang are dropped."""
    require(new.dtype == x.dtype, "operands must have one dtype")
    _check_window(x, starts, new.shape, steps, overhang)
    return x


def _inside(shape: Shape, indices: Sequence[np.ndarray]) -> np.ndarray:
    return np.all([(i >= 0) & (i < length) for i, length in zip(indices, shape)], axis=0)


def _picked(x: Type, indices: Sequence[Type]) -> Type:
    require(0 < len(indices) <= x.ndim, "needs one index for each leading axis")
    require(set(indices) == {Type(INT64, indices[0].shape)}, "indices must be int64, of one shape")
    return Type(x.dtype, indices[0].shape + x.shape[len(indices) :])


def _gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    inside = _inside(x.shape, indices)
    result = np.zeros(inside.shape + x.shape[len(indices) :], x.dtype)
    result[inside] = x[tuple(i[inside] for i in indices)]
    return result


@op(_gather)
def gather(x: Type, *indices: Type) -> Type:
    """`x[*indices]`, over the leading axes. An index outside `0 <= i < length` reads zero."""
    return _picked(x, indices)


def _scatter(x: Any, new: Any, *indices: Any, combine: Op | None, unique: bool) -> np.ndarray:
    inside = _inside(x.shape, indices)
    result, places = x.copy(), tuple(i[inside] for i in indices)
    if combine is None:
        result[places] = new[inside]
    else:
        getattr(np, combine.name).at(result, places, new[inside])
    return result


@op(_scatter)
def scatter(x: Type, new: Type, *indices: Type, combine: Op | None, unique: bool) -> Type:
    """`x` after `x[*indices] = new`, the last duplicate winning, or after `combine.at`.

    Stores outside `x` are dropped. `unique` promises that the others go to distinct places.
    `combine` is one of the ops that `reduce` takes.
    """
    require(new == _picked(x, indices), "the new values do not match the indices")
    return x
