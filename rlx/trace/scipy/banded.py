"""`scipy.linalg`: banded systems. Element `[i, j]` of a matrix is `band[upper + i - j, j]`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import where
from rlx.ir.types import real_dtype
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy.linalg import require_finite, require_solved
from rlx.trace.scipy.routines import Formula, along_all, fixed_shape, writing
from rlx.trace.scipy.systems import System
from rlx.transforms.common import align_left, conjugate, get_row, set_row, shift, sum_over

#: With a band of this many elements, LAPACK repays the cost of calling it.
_LEAST_FOR_SCIPY = 1 << 11


def _transposed(band: Value, lower: int) -> Value:
    diagonals, columns = (ir.positions(band.shape, axis) for axis in range(2))
    return ops.gather(band, band.shape[0] - 1 - diagonals, columns + diagonals - lower)


def _multiply(lower: int, x: Value, band: Value) -> Value:
    places = ir.positions(band.shape, 1) + ir.positions(band.shape, 0) - lower
    return sum_over(align_left(_transposed(band, lower), 3) * ops.gather(x, places), [0])


def _eliminate(lower: int, is_definite: bool, b: Value, band: Value) -> Value:
    """Gauss's method, on a window of the rows that reach the current column.

    A row holds its elements from that column on, and then its right sides. A definite matrix needs
    no exchanges, and has positive pivots. A failure gives infinities or NaNs.
    """
    width, size = band.shape
    rows = ops.concatenate(ir.transpose(_transposed(band, lower), (1, 0)), b, axis=1)
    shape = (lower + 1, rows.shape[1])
    places, columns = ir.positions(shape, 0), ir.positions(shape, 1)

    def moved_left(window: Value, distance: Value | int) -> Value:
        sources = where(columns < width, columns + distance, columns)
        is_kept = (columns >= width) | (sources < width)
        return where(is_kept, ops.gather(window, places, sources), 0)

    def forward(trip: Value, window: Value, upper: Value) -> list[Value]:
        window = where(places < lower, window, ops.gather(rows, trip + lower))
        leading = ir.slice_axis(window, 1, 0, 1)
        sizes, order = ops.absolute(leading), ir.positions(leading.shape, 0)
        largest = where(sizes < along_all(ops.maximum, sizes), lower, order)
        best = ir.index(0) if is_definite else along_all(ops.minimum, largest)
        pivot = get_row(window, best)
        if is_definite:
            is_positive = ir.astype(get_row(pivot, 0), real_dtype(b.dtype)) > 0
            pivot = where(is_positive, pivot, math.nan)
        others = shift(where(ops.equal(places, best), get_row(window, 0), window), 0, -1)
        others -= ir.slice_axis(others, 1, 0, 1) / get_row(pivot, 0) * pivot
        return [moved_left(others, 1), set_row(upper, trip, pivot)]

    first = moved_left(ops.gather(rows, ops.iota(size=lower + 1)), lower - places)
    _, upper = ir.repeat(size, forward, [first, ir.zeros(rows.type)])

    def backward(trip: Value, x: Value) -> list[Value]:
        row = get_row(upper, place := size - 1 - trip)
        factors = align_left(ir.slice_axis(row, 0, 1, width - 1), 2)
        known = sum_over(factors * ir.slice_axis(x, 0, place + 1, width - 1), [0])
        found = (ir.slice_axis(row, 0, width, b.shape[1]) - known) / get_row(row, 0)
        return [set_row(x, place, found)]

    (x,) = ir.repeat(size, backward, [ir.zeros(ir.Type(b.dtype, (size + width, b.shape[1])))])
    return ir.slice_axis(x, 0, 0, size)


def _by_size(on_host: Callable[..., np.ndarray], compute: Formula, b: Value, band: Value) -> Value:
    if band.type.size < _LEAST_FOR_SCIPY:
        return compute(b, band)
    return ir.with_routine(
        writing(lambda b, band: on_host(band, b, check_finite=False)), compute, b, band
    )


def solve(lower: int, band: Value, b: Value) -> Value:
    """For a matrix of right sides."""

    def solver(is_transposed: bool, b: Value, band: Value) -> Value:
        sides = (lower, band.shape[0] - 1 - lower)[:: -1 if is_transposed else 1]
        on_host = functools.partial(scipy.linalg.solve_banded, sides)
        compute = functools.partial(_eliminate, sides[0], False)
        return _by_size(on_host, compute, b, _transposed(band, lower) if is_transposed else band)

    return System(functools.partial(_multiply, lower), solver).solution(b, band)


def _solve_definite(is_lower: bool, half: Value, b: Value) -> Value:
    side = half.shape[0] - 1

    def whole(half: Value) -> Value:
        mirror = conjugate(_transposed(half, side if is_lower else 0))
        above, below = map(new_array, (mirror, half) if is_lower else (half, mirror))
        return arranging.concatenate([above[:-1], below[:1].real, below[1:]], 0).value

    def solver(is_transposed: bool, b: Value, half: Value) -> Value:
        return _by_size(
            functools.partial(scipy.linalg.solveh_banded, lower=is_lower),
            lambda b, half: _eliminate(side, True, b, whole(half)),
            b,
            conjugate(half) if is_transposed else half,
        )

    return System(lambda x, half: _multiply(side, x, whole(half)), solver).solution(b, half)


def _operands(name: str, ab: Array, b: Array, check_finite: bool) -> tuple[Tracer, Tracer]:
    ab, b = operations.asarray(ab), operations.asarray(b)
    band, right = (fixed_shape(x, f"scipy.linalg.{name}") for x in (ab, b))
    fits = len(band) == 2 and len(right) in (1, 2) and band[1] == right[0] > 1
    if not fits or 0 in band + right or any(x.dtype.char not in "fdFDl" for x in (ab, b)):
        raise NotCovered(f"scipy.linalg.{name}", "these shapes or dtypes")
    if check_finite:
        require_finite(ab, b)
    dtype = dtypes.promote(*(dtypes.inexact(x.dtype) for x in (ab, b)))
    return operations.asarray(ab, dtype), operations.asarray(b, dtype)


def _solved(solver: Formula, ab: Tracer, b: Tracer, is_checked: bool, failure: str) -> Tracer:
    columns = ir.reshape_to(b.value, (len(b), b.size // len(b)))
    x = new_array(ir.reshape_to(solver(ab.value, columns), b.shape), None, None)
    require_solved(x, failure, *() if is_checked else (ab, b))
    return x if x.ndim > 1 else arranging.copy(x)


@implements("scipy.linalg.solve_banded", exact_order=True)
def solve_banded(
    l_and_u: Any,
    ab: Array,
    b: Array,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    lower, upper = map(operator.index, l_and_u)
    ab, b = _operands("solve_banded", ab, b, check_finite)
    if lower + upper + 1 != len(ab) or min(lower, upper) < 0:
        raise ValueError("invalid values for the number of lower and upper diagonals")
    return _solved(functools.partial(solve, lower), ab, b, check_finite, "singular matrix")


@implements("scipy.linalg.solveh_banded", exact_order=True)
def solveh_banded(
    ab: Array,
    b: Array,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Tracer:
    ab, b = _operands("solveh_banded", ab, b, check_finite)
    solver = functools.partial(_solve_definite, bool(lower))
    return _solved(solver, ab, b, check_finite, "leading minor not positive definite")
