"""The arithmetic of sparse matrices.

A matrix is a sum of *parts*, each in one of SciPy's storage formats. An element may be stored more
than once. So sums and changes of format move no data, and only the host sorts.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import INT64
from rlx.trace.scipy.routines import along_all, with_routine, with_rule
from rlx.transforms.common import align_left, sum_over
from rlx.transforms.dependence import is_inexact

#: With this many products to add up, SciPy's loop repays the cost of calling it.
_LEAST_FOR_SCIPY = 1 << 12
#: The most passes that a product makes over all the rows.
_MOST_PASSES = 4


class Part(NamedTuple):
    """`shape` is that of the format's own matrix, of which this may be the transpose."""

    format: str
    shape: tuple[int, int]
    data: Value
    places: tuple[Value, ...]
    is_transposed: bool = False

    @property
    def outer_shape(self) -> tuple[int, ...]:
        return self.shape[:: -1 if self.is_transposed else 1]

    def transposed(self) -> Part:
        return self._replace(is_transposed=not self.is_transposed)

    def cast(self, dtype: np.dtype) -> Part:
        return self._replace(data=ir.astype(self.data, dtype))

    def coordinates(self) -> tuple[Value, ...]:
        """The row and the column of each of `data`. What is not an element is outside the shape."""
        first, *others = (ir.astype(x, INT64) for x in self.places)
        if self.format == "dia":
            columns = ir.positions(self.data.shape, 1)
            found = columns - align_left(first, 2), columns
        else:
            found = (first, others[0]) if self.format == "coo" else (_rows(others[0], first), first)
        return found[:: -1 if self.is_transposed else 1]

    def is_element(self) -> Value:
        (rows, columns), (height, width) = self.coordinates(), self.outer_shape
        return (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)


def _rows(starts: Value, indices: Value) -> Value:
    """For each stored value, how many rows end before it."""
    ends = ir.slice_axis(starts, 0, 1, starts.shape[0] - 1)
    counts = _added(ir.zeros(indices.type), ir.full(ends.type, 1), ends)
    return ops.scan(counts, combine=ops.add, axis=0)


def _added(total: Value, terms: Value, *places: Value) -> Value:
    return ops.scatter(total, terms, *places, combine=ops.add, unique=False)


def _terms(data: Value, x: Value, columns: Value) -> Value:
    return align_left(data, columns.ndim + x.ndim - 1) * ops.gather(x, columns)


def by_scattering(part: Part, x: Value) -> Value:
    rows, columns = part.coordinates()
    zeros = ir.zeros(ir.Type(x.dtype, (part.outer_shape[0], *x.shape[1:])))
    rows = ops.where(part.is_element(), rows, -1) if part.format != "coo" else rows
    return _added(zeros, _terms(part.data, x, columns), rows)


def _sum_of_terms(data: Value, x: Value, columns: Value, is_there: Value, axis: int) -> Value:
    terms = _terms(data, x, columns)
    return sum_over(ops.where(align_left(is_there, terms.ndim), terms, 0), [axis])


def _by_diagonals(part: Part, x: Value) -> Value:
    (height, width), (count, stored) = part.outer_shape, part.data.shape
    offsets = align_left(ir.astype(part.places[0], INT64), 2)
    diagonals, rows = (ir.positions((count, height), axis) for axis in range(2))
    columns = rows - offsets if part.is_transposed else rows + offsets
    own = rows if part.is_transposed else columns
    is_there = (columns >= 0) & (columns < width) & (own < stored)
    return _sum_of_terms(ops.gather(part.data, diagonals, own), x, columns, is_there, 0)


def _by_rows(part: Part, x: Value) -> Value:
    """A pass sums as many values of each row as rows have on average, with no atomic addition.

    What a few passes leave of the longest rows is scattered (Bell and Garland, 2009).
    """
    (indices, indptr), height = part.places, part.shape[0]
    width = math.ceil(indices.shape[0] / height)
    starts, ends = (ir.astype(ir.slice_axis(indptr, 0, i, height), INT64) for i in (0, 1))
    longest, rows = along_all(ops.maximum, ends - starts), part.coordinates()[0]
    is_late = ops.iota(size=indices.shape[0]) - ops.gather(starts, rows) >= _MOST_PASSES * width
    late_rows = ops.where(is_late, rows, -1)

    def one_pass(number: Value | int) -> Value:
        places = align_left(starts, 2) + ir.positions((height, width), 1) + number * width
        is_there = places < align_left(ends, 2)
        places = ops.where(is_there, places, -1)
        columns = ir.astype(ops.gather(indices, places), INT64)
        return _sum_of_terms(ops.gather(part.data, places), x, columns, is_there, 1)

    def add_the_rest() -> Sequence[Value]:
        passes = ops.minimum((longest - 1) // width, _MOST_PASSES - 1)
        (total,) = ir.repeat(passes, lambda trip, total: [total + one_pass(trip + 1)], [first])
        return ir.cond(
            longest > _MOST_PASSES * width,
            lambda: [_added(total, _terms(part.data, x, ir.astype(indices, INT64)), late_rows)],
            lambda: [total],
        )

    first = one_pass(0)
    return ir.cond(longest > width, add_the_rest, lambda: [first])[0]


def _composed(part: Part, x: Value) -> Value:
    return (by_scattering if part.is_transposed else _by_rows)(part, x)


def _routine(part: Part) -> Callable[..., None]:
    """SciPy's product. Filling in a copy of an empty matrix is far quicker than making one."""
    format = "csc" if part.is_transposed else "csr"
    empty = getattr(scipy.sparse, f"{format}_array")(part.outer_shape)

    def multiply(out: np.ndarray, x: np.ndarray, *arrays: np.ndarray) -> None:
        matrix = copy.copy(empty)
        matrix.data, matrix.indices, matrix.indptr = arrays
        out[...] = matrix @ x

    return multiply


def _product(part: Part, x: Value) -> Value:
    if part.format == "dia":
        return _by_diagonals(part, x)
    if part.format == "coo" or part.data.type.size * math.prod(x.shape[1:]) < _LEAST_FOR_SCIPY:
        return by_scattering(part, x)

    def compute(x: Value, data: Value, *places: Value) -> Value:
        return _composed(part._replace(data=data, places=places), x)

    def tangent(tangents: Sequence[Value], _: Value, operands: Sequence[Value]) -> Value:
        (dx, ddata), (x, data, *places) = tangents, operands
        given = part._replace(data=data, places=tuple(places))
        return by_scattering(given, dx) + by_scattering(given._replace(data=ddata), x)

    value = functools.partial(with_routine, _routine(part), compute)
    return (with_rule(value, tangent) if is_inexact(x) else value)(x, part.data, *part.places)


def product(parts: Sequence[Part], x: Value) -> Value:
    """The matrix times a vector or a dense matrix, in the dtype of that."""
    return functools.reduce(ops.add, (_product(part.cast(x.dtype), x) for part in parts))


def dense(parts: Sequence[Part]) -> Value:
    total = ir.zeros(ir.Type(parts[0].data.dtype, parts[0].outer_shape))
    for part in parts:
        total = _added(total, part.data, *part.coordinates())
    return total


def diagonal(parts: Sequence[Part], offset: int) -> Value:
    height, width = parts[0].outer_shape
    length = max(min(height + min(offset, 0), width - max(offset, 0)), 0)
    total = ir.zeros(ir.Type(parts[0].data.dtype, (length,)))
    for part in parts:
        rows, columns = part.coordinates()
        places = ops.where(ops.equal(columns - rows, offset), ops.minimum(rows, columns), -1)
        total = _added(total, part.data, places)
    return total


def times_elements(part: Part, factors: Value) -> Part:
    """Multiply element by element with a dense matrix, either of whose sides may be one."""
    places = (
        x if side > 1 else ir.zeros(x.type) for x, side in zip(part.coordinates(), factors.shape)
    )
    return part._replace(data=part.data * ops.gather(factors, *places))
