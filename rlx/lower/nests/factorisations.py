"""Factorisations of small matrices as loops over their columns.

A library would cost a visit to the host, on every trip of any loop around it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import BOOL
from rlx.passes.corners import Lengths, within, zeros_from
from rlx.passes.rewrite import Replacement, rewrites

#: Each column takes a pass over the matrices. A few passes always beat the library, and more do
#: while they touch no more than this many elements in all.
FEW_COLUMNS, MAX_COLUMNS, MAX_WORK = 4, 16, 1 << 24


def _is_small(x: Value) -> bool:
    order = x.shape[-2]
    is_quick = order <= FEW_COLUMNS or (order <= MAX_COLUMNS and order * x.type.size <= MAX_WORK)
    return is_quick and x.type.size > 0 and x.dtype.kind == "f"


def _row(x: Value, k: Value) -> Value:
    return ir.slice_axis(x, x.ndim - 2, k, 1)


def _column(x: Value, k: Value) -> Value:
    return ir.slice_axis(x, x.ndim - 1, k, 1)


def _grid(x: Value) -> tuple[Value, Value]:
    return ir.positions(x.shape, x.ndim - 2), ir.positions(x.shape, x.ndim - 1)


def _less(x: Value, product: Value, where: Value) -> Value:
    """The product is rounded by itself, as in LAPACK, so that dependent rows cancel exactly."""
    return x - ops.where(where, product, 0)


@rewrites(ops.lu)
def _lu(given: Value) -> Replacement:
    if not _is_small(given):
        return None
    order = given.shape[-1]
    shape = math.prod(given.shape[:-2]), order

    def eliminate(k: Value, a: Value, rows: Value) -> Sequence[Value]:
        matrix, row = ir.positions(shape, 0), ir.positions(shape, 1)
        size = ops.absolute(ir.reshape_to(_column(a, k), shape))
        size = ops.where(row < k, -1, ops.where(ops.equal(size, size), size, np.inf))
        largest = ir.reshape_to(ops.reduce(size, combine=ops.maximum, axes=(1,)), (shape[0], 1))
        pivot = ops.where(ops.equal(size, largest), row, order - 1)
        pivot = ir.reshape_to(ops.reduce(pivot, combine=ops.minimum, axes=(1,)), (shape[0], 1))
        source = ops.where(ops.equal(row, k), pivot, ops.where(ops.equal(row, pivot), k, row))
        a, rows = (ops.gather(x, matrix, source) for x in (a, rows))
        (i, j), corner = _grid(a), _row(_column(a, k), k)
        factors = _column(a, k) / ops.where(ops.equal(corner, 0), 1, corner)
        rest = _less(a, factors * _row(a, k), (i > k) & (j > k))
        return ops.where((i > k) & ops.equal(j, k), factors, rest), rows

    first = ir.reshape_to(given, (*shape, order)), ir.positions(shape, 1)
    factors, rows = ir.repeat(order, eliminate, first)
    return [ir.reshape_to(factors, given.shape), ir.reshape_to(rows, given.shape[:-1])]


@rewrites(ops.cholesky)
def _cholesky(given: Value) -> Replacement:
    def eliminate(k: Value, a: Value, has_failed: Value) -> Sequence[Value]:
        (i, j), corner = _grid(a), _row(_column(a, k), k)
        factors = _column(a, k) / (root := ops.sqrt(corner))
        rest = _less(a, factors * ir.move_axis(factors, -1, -2), j > k)
        column = ops.where(ops.equal(i, k), root, factors)
        # As in NumPy's LAPACK, a NaN is no failure, and only spreads to what follows it.
        return ops.where(ops.equal(j, k), column, rest), has_failed | (corner <= 0)

    if not _is_small(given):
        return None
    no_failure = ir.zeros(ir.Type(BOOL, (*given.shape[:-2], 1, 1)))
    lower, has_failed = ir.repeat(given.shape[-1], eliminate, [given, no_failure])
    i, j = _grid(lower)
    return ops.where(has_failed, np.nan, ops.where(i >= j, lower, 0))


@rewrites(ops.triangular_solve)
def _triangular_solve(a: Value, given: Value, *, lower: bool) -> Replacement:
    def substitute(trip: Value, b: Value) -> Sequence[Value]:
        (i, _), k = _grid(b), trip if lower else a.shape[-1] - 1 - trip
        found = _row(b, k) / _row(_column(a, k), k)
        rest = _less(b, _column(a, k) * found, i > k if lower else i < k)
        return [within(sides, ops.where(ops.equal(i, k), found, rest), b)]

    if not _is_small(given):
        return None
    sides = _ragged_sides(given)
    return within(sides, ir.repeat(a.shape[-1], substitute, [given])[0], 0)


def _ragged_sides(b: Value) -> Lengths:
    """How many right-hand sides there are, if those after them are zeros."""
    is_reordered = b.op is ops.gather and len(b.inputs) == b.ndim == b.inputs[0].ndim
    lengths = zeros_from(b.inputs[0] if is_reordered else b)
    return {axis: x for axis, x in lengths.items() if axis == b.ndim - 1}


RULES = _lu, _cholesky, _triangular_solve
