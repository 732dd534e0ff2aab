"""Giving LAPACK only those parts of ragged matrices that exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rlx import ir, lapack
from rlx.ir import Value, ops
from rlx.lower.nests.factorisations import MAX_COLUMNS
from rlx.passes.corners import (
    Lengths,
    corner_of,
    padded,
    row_order,
    seen_through,
    within,
    zeros_from,
)
from rlx.passes.rewrite import Replacement, rewrites


def _on_corners(
    routine: Callable[..., object],
    compute: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    corners: Sequence[Lengths],
) -> Sequence[Value]:
    """`routine(*results, *operands)`, each cut to its `corners`. `compute` gives the same there."""
    lengths = [*dict.fromkeys(x for corner in corners for x in corner.values())]
    numbers = [{axis: lengths.index(x) for axis, x in corner.items()} for corner in corners]

    def on_parts(*arrays: np.ndarray) -> None:
        ends = [max(int(x), 0) for x in arrays[len(numbers) :]]
        routine(
            *(
                x[tuple(slice(ends[own[i]] if i in own else None) for i in range(x.ndim))]
                for x, own in zip(arrays, numbers)
            )
        )

    def stored(x: Value, corner: Lengths) -> Value:
        is_computed = x.op and x.op not in (ops.call, ops.reshape, ops.permute)
        return within(corner, x, ir.unspecified(x.type)) if is_computed else x

    given = [*map(stored, operands, corners[-len(operands) :]), *lengths]
    body = ir.build(lambda *xs: compute(*xs[: len(operands)]), [x.type for x in given])
    details = {"routine": on_parts, "pointwise": False, "slices": True}
    return ops.call.bind(*given, body=body, tag=ops.ROUTINE, **details)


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
    return padded(corner, _on_corners(routine, ops.cholesky.bind, [_unpadded(a)], [corner] * 2)[0])


@rewrites(ops.lu)
def _lu(a: Value) -> Replacement:
    if not (corner := _large_corner(a)):
        return None
    packed, rows = _on_corners(lapack.lu, ops.lu.bind, [_unpadded(a)], [corner] * 3)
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

    def compute(a: Value, b: Value) -> Sequence[Value]:
        return ops.triangular_solve.bind(a, b, lower=lower)

    (x,) = _on_corners(routine, compute, (_unpadded(source), b), (sides, corner, sides))
    return within(sides, x, 0 if zeros_from(b) == sides else b)


RULES = _cholesky, _lu, _triangular_solve
