"""Giving BLAS and LAPACK only those parts of ragged matrices that exist."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir, lapack
from rlx.ir import Value, ops
from rlx.lower.cpu import host
from rlx.lower.nests.factorisations import MAX_COLUMNS
from rlx.passes import fourier
from rlx.passes.axes import cut_length
from rlx.passes.corners import (
    Lengths,
    corner_of,
    on_corners,
    padded,
    row_order,
    seen_through,
    within,
    zeros_from,
)
from rlx.passes.expand import ragged_depth
from rlx.passes.rewrite import Replacement, rewrites


def call(
    routine: Callable[..., object],
    compute: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    corners: Sequence[Lengths],
    tag: str = ops.ROUTINE,
) -> Sequence[Value]:
    """`on_corners`, for which no more of an operand is stored than its corner."""

    def stored(x: Value, corner: Lengths) -> Value:
        is_computed = x.op and x.op not in (ops.call, ops.reshape, ops.permute)
        return within(corner, x, ir.unspecified(x.type)) if is_computed else x

    given = [*map(stored, operands, corners[-len(operands) :])]
    return on_corners(routine, compute, given, corners, tag)


def _large_corner(a: Value) -> Lengths:
    return corner_of(a) if a.shape[-1] > MAX_COLUMNS else {}


def _unpadded(a: Value) -> Value:
    """A factor is padded when it is made, and again when it is used."""
    return _unpadded(a.inputs[1]) if corner_of(a.inputs[1]) == corner_of(a) else a.inputs[1]


@rewrites(ops.cholesky)
def _cholesky(a: Value) -> Replacement:
    def routine(factor: np.ndarray, a: np.ndarray) -> None:
        (factor[...],) = ops.cholesky.reference(a)

    if not (corner := _large_corner(a)):
        return None
    return padded(
        corner, call(routine, lambda a, *_: ops.cholesky.bind(a), [_unpadded(a)], [corner] * 2)[0]
    )


@rewrites(ops.lu)
def _lu(a: Value) -> Replacement:
    if not (corner := _large_corner(a)):
        return None
    packed, rows = call(lapack.lu, lambda a, *_: ops.lu.bind(a), [_unpadded(a)], [corner] * 3)
    return padded(corner, packed), row_order(corner, rows)


@rewrites(ops.triangular_solve)
def _triangular_solve(a: Value, b: Value, *, lower: bool) -> Replacement:
    source, is_transposed, is_unit = seen_through(a)
    if not (corner := _large_corner(source)):
        return None
    last = b.ndim - 1
    sides = {axis: x for axis, x in corner.items() if axis != last}
    sides |= {axis: x for axis, x in zeros_from(b).items() if axis == last}

    def routine(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        lapack.triangular_solve(x, a.mT if is_transposed else a, b, lower=lower, unit=is_unit)

    def compute(a: Value, b: Value, *_: Value) -> Sequence[Value]:
        a = ir.move_axis(a, -1, -2) if is_transposed else a
        return ops.triangular_solve.bind(a, b, lower=lower)

    (x,) = call(routine, compute, (_unpadded(source), b), (sides, corner, sides))
    return within(sides, x, 0 if zeros_from(b) == sides else b)


@rewrites(ops.svd)
def _svd(a: Value, *, full: bool) -> Replacement:
    """Past the rank of the corner, the values are zero and the vectors do not matter."""
    if full or not (corner := zeros_from(a)):
        return None
    rows, columns = a.ndim - 2, a.ndim - 1
    sides = [corner.get(axis, ir.index(a.shape[axis])) for axis in (rows, columns)]
    rank, batch = ops.minimum(*sides), {axis: x for axis, x in corner.items() if axis < rows}
    parts = [
        batch | {rows: sides[0], columns: rank},
        batch | {rows: rank},
        batch | {rows: rank, columns: sides[1]},
    ]

    def routine(u: np.ndarray, s: np.ndarray, vh: np.ndarray, a: np.ndarray) -> None:
        u[...], s[...], vh[...] = ops.svd.reference(a, full=False)

    def compute(a: Value, *_: Value) -> Sequence[Value]:
        return ops.svd.bind(a, full=False)

    factors = call(routine, compute, [a.inputs[1]], [*parts, corner])
    return [within(part, x, 0) for part, x in zip(parts, factors)]


@rewrites(ops.matmul)
def deep_product(a: Value, b: Value, **attrs: Any) -> Replacement:
    """Generated code could stop at the length too, but has few tasks for its threads."""
    if not host.is_deep(a, b) or (length := ragged_depth(a, b)) is None:
        return None
    # NumPy does half the work if it sees that one operand is the other transposed.
    turned = [x.inputs[1].op is ops.permute for x in (a, b)]
    left, right = (x.inputs[1].inputs[0] if y else x.inputs[1] for x, y in zip((a, b), turned))
    corners = [{int(not turned[0]): length}, {int(turned[1]): length}]
    operands = [left] if left is right and corners[0] == corners[1] else [left, right]

    def routine(result: np.ndarray, *arrays: np.ndarray) -> None:
        a, b = (x.T if y else x for x, y in zip((arrays[0], arrays[-1]), turned))
        np.matmul(a, b, out=result)

    def compute(*given: Value) -> Sequence[Value]:
        pairs = zip((given[0], given[-2]), turned)
        a, b = (ir.transpose(x, (1, 0)) if y else x for x, y in pairs)
        return ops.matmul.bind(within({1: given[-1]}, a, 0), within({0: given[-1]}, b, 0), **attrs)

    return call(routine, compute, operands, [{}, *corners[: len(operands)]])


@rewrites(fourier.transform)
def transform_rows(x: Value, **attrs: Any) -> Replacement:
    batch = (axis for axis in range(x.ndim) if axis not in attrs["axes"])
    if not (corner := {axis: end for axis in batch if (end := cut_length(x, axis))}):
        return None
    routine = functools.partial(fourier.transform_into, **attrs, norm="backward")
    (y,) = call(routine, lambda x, *_: [fourier.arranged(x, **attrs)], [x], [corner] * 2)
    return within(corner, y, 0)


FACTORISATIONS = _cholesky, _lu, _triangular_solve, _svd
