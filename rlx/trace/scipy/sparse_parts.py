"""The arithmetic of sparse matrices.

A matrix is a sum of *parts*, each in one of SciPy's storage formats. An element may be stored more
than once. So sums and changes of format move no data, and only the host sorts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import _sparsetools

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import INT64
from rlx.trace.scipy.routines import any_of, with_rule
from rlx.transforms.common import align_left, get_row, set_row, sum_over
from rlx.transforms.dependence import is_inexact

#: With this many products to add up, a loop over rows, or SciPy's, beats scattering them.
_LEAST_FOR_SCIPY = 1 << 12
#: A row is summed in one place up to about this many times the average length.
_WIDENING = 4
#: More diagonals than this are added up in a loop, and not in one kernel.
_MOST_FUSED_DIAGONALS = 9


class Part(NamedTuple):
    """`shape` is that of the format's own matrix, of which this may be the transpose."""

    format: str
    shape: tuple[int, int]
    data: Value
    places: tuple[Value, ...]
    is_transposed: bool = False
    #: Whether no place can lead outside the arrays, which SciPy's own loops do not check.
    is_safe: bool = False

    @property
    def outer_shape(self) -> tuple[int, ...]:
        return self.shape[:: -1 if self.is_transposed else 1]

    def transposed(self) -> Part:
        return self._replace(is_transposed=not self.is_transposed)

    def holding(self, data: Value, *places: Value) -> Part:
        return self._replace(data=data, places=places)

    def made_safe(self) -> Part:
        """Compressed places can be clamped. Coordinates use -1 for what is no element."""
        if self.format != "csr":
            return self
        ends = max(self.shape[1] - 1, 0), self.data.shape[0]
        places = (ops.minimum(ops.maximum(x, 0), end) for x, end in zip(self.places, ends))
        return self._replace(places=tuple(places), is_safe=self.shape[1] > 0)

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


def _by_scattering(part: Part, x: Value) -> Value:
    rows, columns = part.coordinates()
    zeros = ir.zeros(ir.Type(x.dtype, (part.outer_shape[0], *x.shape[1:])))
    rows = ops.where(part.is_element(), rows, -1) if part.format != "coo" else rows
    return _added(zeros, _terms(part.data, x, columns), rows)


def _by_diagonals(part: Part, x: Value) -> Value:
    (height, width), (count, stored) = part.outer_shape, part.data.shape
    rows, zeros = ops.iota(size=height), ir.zeros(ir.Type(x.dtype, (height, *x.shape[1:])))

    def moved(y: Value, start: Value) -> Value:
        starts, shape = [start, *[ir.index(0)] * (y.ndim - 1)], (height, *y.shape[1:])
        return ops.window(y, *starts, shape=shape, steps=(1,) * y.ndim, overhang=True)

    def add_diagonal(k: Value, total: Value) -> list[Value]:
        offset = ir.astype(get_row(part.places[0], k), INT64)
        start, own = (-offset, ir.index(0)) if part.is_transposed else (offset, offset)
        is_there = (rows + start >= 0) & (rows + start < width) & (rows + own < stored)
        terms = align_left(moved(get_row(part.data, k), own), x.ndim) * moved(x, start)
        return [total + ops.where(align_left(is_there, x.ndim), terms, 0)]

    if count > _MOST_FUSED_DIAGONALS:
        return ir.repeat(count, add_diagonal, [zeros])[0]
    return functools.reduce(lambda y, k: add_diagonal(ir.index(k), y)[0], range(count), zeros)


def _by_rows(part: Part, x: Value) -> Value:
    """Each row is summed up to a fixed width, with no atomic addition.

    For the rest, the stored values are cut into blocks of that width. Only the row in which a block
    starts can have any left in it, so each block is one more sum.
    """
    (indices, indptr), height = part.places, part.shape[0]
    width = _WIDENING << round(math.log2(max(indices.shape[0] / height, 1)))
    starts, ends = (ir.astype(ir.slice_axis(indptr, 0, i, height), INT64) for i in (0, 1))

    def sums(starts: Value, ends: Value) -> Value:
        steps = ir.positions((starts.shape[0], width), 1)
        is_there = steps < align_left(ends - starts, 2)
        places = ops.where(is_there, align_left(starts, 2) + steps, -1)
        columns = ir.astype(ops.gather(indices, places), INT64)
        terms = _terms(ops.gather(part.data, places), x, columns)
        return sum_over(ops.where(align_left(is_there, terms.ndim), terms, 0), [1])

    firsts, is_long = ops.iota(size=indices.shape[0] // width + 1) * width, ends - starts > width
    zeros = ir.zeros(firsts.type)

    def rows_of_blocks() -> list[Value]:
        blocks = ops.where(is_long, starts // width + 1, -1)
        marks = ops.scatter(zeros, ops.iota(size=height), blocks, combine=ops.maximum, unique=False)
        return [ops.scan(marks, combine=ops.maximum, axis=0)]

    # Summing empty blocks costs little more than a branch around that would.
    (rows,) = ir.cond(any_of(is_long), rows_of_blocks, lambda: [zeros])
    start = ops.maximum(firsts, ops.gather(starts, rows) + width)
    end = ops.minimum(firsts + width, ops.gather(ends, rows))
    return _added(sums(starts, ends), sums(start, end), ops.where(start < end, rows, -1))


def _row_by_row(part: Part, x: Value) -> Value:
    """A plain loop, whose trips a CPU shares among its threads."""
    (indices, indptr), row_type = part.places, ir.Type(x.dtype, x.shape[1:])

    def at_most(place: Value, last: int) -> Value:
        """Without its sign, one comparison keeps a place inside its array."""
        unsigned = ops.bitcast(place, dtype=np.dtype(f"u{place.dtype.itemsize}"))
        return ir.astype(ops.minimum(unsigned, last), INT64)

    def one_row(row: Value, out: Value) -> list[Value]:
        start, end = (at_most(get_row(indptr, i), indices.shape[0]) for i in (row, row + 1))

        def one_term(step: Value, total: Value) -> list[Value]:
            column = at_most(get_row(indices, start + step), x.shape[0] - 1)
            return [total + get_row(part.data, start + step) * get_row(x, column)]

        return [set_row(out, row, *ir.repeat(end - start, one_term, [ir.zeros(row_type)]))]

    zeros = ir.zeros(row_type._replace(shape=(part.shape[0], *x.shape[1:])))
    return ir.repeat(part.shape[0], one_row, [zeros])[0]


def _is_for_scipy(part: Part, work: int = 1) -> bool:
    return part.is_safe and part.data.type.size * work >= _LEAST_FOR_SCIPY


def _product_on_host(part: Part, out: np.ndarray, *arrays: np.ndarray) -> None:
    """SciPy's public product takes a third longer, as its new result has to be copied."""
    (data, first, second, x), sides = arrays, part.outer_shape
    out.fill(0)
    if part.format == "coo":
        places = (second, first) if part.is_transposed else (first, second)
        return _sparsetools.coo_matvec(len(data), *places, data, x, out)
    by_columns = _sparsetools.csc_matvec if x.ndim == 1 else _sparsetools.csc_matvecs
    by_columns(*sides, *x.shape[1:], second, first, data, x.ravel(), out.ravel())


def _product(part: Part, x: Value) -> Value:
    if part.format == "dia":
        return _by_diagonals(part, x)
    if not _is_for_scipy(part, math.prod(x.shape[1:])) or (part.format == "coo" and x.ndim > 1):
        return _by_scattering(part, x)

    def on_arrays(form: Callable[[Part, Value], Value]) -> Callable[..., Value]:
        return lambda data, first, second, x: form(part.holding(data, first, second), x)

    def tangent(tangents: Sequence[Value], _: Value, operands: Sequence[Value]) -> Value:
        (ddata, dx), (data, *places, x) = tangents, operands
        terms = (part.holding(data, *places), dx), (part.holding(ddata, *places), x)
        return _by_scattering(*terms[0]) + _by_scattering(*terms[1])

    if part.format == "csr" and not part.is_transposed:
        value = functools.partial(ir.with_loops, on_arrays(_row_by_row), on_arrays(_by_rows))
    else:
        on_host = functools.partial(_product_on_host, part)
        value = functools.partial(ir.with_routine, on_host, on_arrays(_by_scattering))
    return (with_rule(value, tangent) if is_inexact(x) else value)(part.data, *part.places, x)


def product(parts: Sequence[Part], x: Value) -> Value:
    """The matrix times a vector or a dense matrix, in the dtype of that."""
    return functools.reduce(ops.add, (_product(part.cast(x.dtype), x) for part in parts))


def dense(parts: Sequence[Part]) -> Value:
    total = ir.zeros(ir.Type(parts[0].data.dtype, parts[0].outer_shape))
    for part in parts:
        total = _added(total, part.data, *part.coordinates())
    return total


def _diagonal(part: Part, offset: int) -> Value:
    height, width = part.outer_shape
    length = max(min(height + min(offset, 0), width - max(offset, 0)), 0)

    def compute(data: Value, *arrays: Value) -> Value:
        rows, columns = part.holding(data, *arrays).coordinates()
        places = ops.where(ops.equal(columns - rows, offset), ops.minimum(rows, columns), -1)
        return _added(ir.zeros(ir.Type(data.dtype, (length,))), data, places)

    def on_host(out: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
        own = -offset if part.is_transposed else offset
        _sparsetools.csr_diagonal(own, *part.shape, indptr, indices, data, out)

    if part.format == "csr" and length and _is_for_scipy(part):
        return ir.with_routine(on_host, compute, part.data, *part.places)
    return compute(part.data, *part.places)


def diagonal(parts: Sequence[Part], offset: int) -> Value:
    return functools.reduce(ops.add, (_diagonal(part, offset) for part in parts))


def elements(parts: Sequence[Part]) -> list[Value]:
    """The values, the rows and the columns of all the parts. What is no element becomes a zero."""
    columns = [
        [
            ir.reshape_to(ops.where(x.is_element(), y, 0), [y.type.size])
            for y in (x.data, *x.coordinates())
        ]
        for x in parts
    ]
    return [ops.concatenate(*x, axis=0) if len(x) > 1 else x[0] for x in zip(*columns)]


def selected(part: Part, rows: Value, columns: Value, shape: tuple[int, int]) -> Part:
    """`rows` and `columns` say where each row and column goes, counting from one; zero drops it."""
    found = [ops.gather(*pair) - 1 for pair in zip((rows, columns), part.coordinates())]
    is_kept = (found[0] >= 0) & (found[1] >= 0)
    arrays = part.data, *(ops.where(is_kept, x, -1) for x in found)
    data, *places = (ir.reshape_to(x, [x.type.size]) for x in arrays)
    return Part("coo", shape, data, tuple(places))


def times_elements(part: Part, factors: Value) -> Part:
    """Multiply element by element with a dense matrix, either of whose sides may be one."""
    places = (
        x if side > 1 else ir.zeros(x.type) for x, side in zip(part.coordinates(), factors.shape)
    )
    return part._replace(data=part.data * ops.gather(factors, *places))
