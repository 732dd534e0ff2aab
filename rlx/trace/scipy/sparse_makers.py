"""`scipy.sparse`: making matrices of traced values."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import scipy.sparse

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy import sparse
from rlx.trace.scipy.routines import fixed_shape, require
from rlx.trace.scipy.sparse import Matrix, Operation
from rlx.trace.scipy.sparse_parts import Part


def _sides(shape: Any) -> tuple[int, int]:
    if len(shape) != 2 or min(sides := tuple(map(operator.index, shape))) < 1:
        raise NotCovered("scipy.sparse", "a shape that is not two positive numbers")
    return sides[0], sides[1]


_FROM_COORDINATES = Operation(
    lambda cls, shape, data, *places: cls((data, places), shape),
    lambda cls, shape, *arrays: [sparse.stored("coo", shape, *arrays)],
)
_FROM_COMPRESSED = Operation(
    lambda cls, shape, *arrays: cls(arrays, shape),
    lambda cls, *given: [sparse.stored(cls.__name__[:3], *given).made_safe()],
)
_FROM_SPARSE = Operation(lambda cls, a: cls(a), lambda cls, a: sparse.parts_of(a))


def _check_coordinates(shape: tuple[int, int], data: Tracer, *places: Array) -> None:
    for axis, (x, side) in enumerate(zip(places, shape)):
        axes.agree(x.dims[0], data.dims[0], "all index and data arrays must have the same length")
        for ok, message in (
            (x < side, f"an axis {axis} index exceeds matrix dimension {side}"),
            (x >= 0, f"negative axis {axis} index"),
        ):
            require(ok, message)


def _check_compressed(rows: int, data: Tracer, indices: Tracer, indptr: Tracer) -> None:
    axes.agree(indptr.dims[0], rows + 1, f"index pointer size should be {rows + 1}")
    axes.agree(indices.dims[0], data.dims[0], "indices and data should have the same size")
    for ok, message in (
        (indptr[0] == 0, "index pointer should start with 0"),
        (
            indptr[-1] <= data.size,
            "Last value of index pointer should be less than the size of data",
        ),
    ):
        require(ok, message)


def _construct(
    cls: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False
) -> Matrix:
    format, name = cls.__name__[:3], f"scipy.sparse.{cls.__name__}"
    if sparse.is_sparse(arg1) and shape is None and dtype is None:
        return sparse.derived(_FROM_SPARSE, cls, arg1, shares=arg1.format == format and not copy)
    is_compressed = type(arg1) is tuple and len(arg1) == 3 and format != "coo"
    is_listed = (
        type(arg1) is tuple and len(arg1) == 2 and isinstance(arg1[1], tuple | list | Tracer)
    )
    if shape is None or not (is_compressed or is_listed):
        raise NotCovered(name, "a dense array, or no `shape`")
    data, shape = operations.asarray(arg1[0], dtype), _sides(shape)
    places = [operations.asarray(x) for x in (arg1[1:] if is_compressed else arg1[1])]
    if is_listed:  # SciPy takes floats for indices, which is what `np.kron` makes of them.
        places = [operations.asarray(x, INT64) if x.dtype.kind == "f" else x for x in places]
    is_plain = all(x.ndim == 1 and x.dtype.kind == "i" and x.dtype.itemsize > 2 for x in places)
    if len(places) != 2 or data.ndim != 1 or not is_plain or data.dtype.char in "e?":
        raise NotCovered(name, "arrays of these shapes or dtypes")
    if is_compressed:
        _check_compressed(shape[format == "csc"], data, *places)
    else:
        _check_coordinates(shape, data, *places)
    shares = not copy and (is_compressed or format == "coo")
    arrays = data if shares else sparse.snapshot(data), *sparse.snapshot(places)
    operation = _FROM_COMPRESSED if is_compressed else _FROM_COORDINATES
    return sparse.made(cls, operation, cls, shape, *arrays)


for _class in (x for x in sparse.CLASSES if not x.__name__.startswith("dia")):
    implements(f"scipy.sparse.{_class.__name__}")(functools.partial(_construct, _class))


_FROM_BANDS = Operation(
    lambda cls, shape, *arrays: cls(arrays, shape),
    lambda cls, *given: [sparse.stored("dia", *given)],
)


def _banded(cls: Any, arg1: Any, shape: Any = None) -> Matrix:
    name = f"scipy.sparse.{cls.__name__}"
    if type(arg1) is not tuple or len(arg1) != 2 or shape is None:
        raise NotCovered(name, "other than values, offsets and a `shape`")
    data: Array = np.atleast_2d(operations.asarray(arg1[0]))
    offsets: Array = np.atleast_1d(operations.asarray(arg1[1]))
    fits = data.ndim == 2 and fixed_shape(data, name)[:1] == offsets.dims and data.size
    if not fits or offsets.dtype.kind != "i" or data.dtype.char in "e?":
        raise NotCovered(name, "arrays of these shapes or dtypes")
    require(np.diff(np.sort(offsets)) != 0, "offset array contains duplicates")
    return sparse.made(cls, _FROM_BANDS, cls, _sides(shape), data, arranging.copy(offsets))


for _class in (scipy.sparse.dia_array, scipy.sparse.dia_matrix):
    implements(f"scipy.sparse.{_class.__name__}")(functools.partial(_banded, _class))


@implements("scipy.sparse.spdiags")
def spdiags(data: Array, diags: Array, m: Any = None, n: Any = None, format: Any = None) -> Matrix:
    shape = m if n is None else (m, n)
    return sparse.asformat(_banded(scipy.sparse.dia_matrix, (data, diags), shape), format)


def _length(shape: tuple[int, int], offset: int) -> int:
    return min(shape[0] + offset, shape[1] - offset, *shape)


def _diagonal_parts(make: Any, shape: Any, offsets: Any, *diagonals: Tracer) -> list[Part]:
    """The format keeps each value in the column that it has in the matrix."""
    shape, offsets, rows = _sides(shape), [*map(operator.index, offsets)], []
    for offset, x in zip(offsets, diagonals):
        row = ir.zeros(ir.Type(x.dtype, shape[1:]))
        values = np.broadcast_to(x[: _length(shape, offset)], _length(shape, offset))
        row = ir.update_axis(row, operations.asarray(values).value, 0, max(offset, 0))
        rows.append(ir.reshape_to(row, (1, shape[1])))
    data = ops.concatenate(*rows, axis=0) if len(rows) > 1 else rows[0]
    return [Part("dia", shape, data, (ir.constant(offsets, INT64),))]


_FROM_DIAGONALS = Operation(
    lambda make, shape, offsets, *diagonals: make(diagonals, offsets=offsets, shape=shape),
    _diagonal_parts,
)


def _diags(
    make: Any,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: Any = None,
    dtype: Any = None,
) -> Matrix:
    if not np.ndim(offsets):
        diagonals, offsets = [diagonals], [offsets]
    offsets = tuple(map(operator.index, offsets))
    given: list[Array] = [np.atleast_1d(operations.asarray(x)) for x in diagonals]
    if not given or len(given) != len(set(offsets)) or len(given) != len(offsets):
        raise NotCovered("scipy.sparse.diags", "other than one diagonal for each offset")
    dtype = np.result_type(*(x.dtype for x in given)) if dtype is None else np.dtype(dtype)
    lengths = [fixed_shape(x, "scipy.sparse.diags")[0] for x in given]
    shape = _sides([lengths[0] + abs(offsets[0])] * 2 if shape is None else shape)
    wanted = [_length(shape, offset) for offset in offsets]
    fits = all(0 < n <= length or (length == 1 and n > 0) for n, length in zip(wanted, lengths))
    if dtype.char not in "fdFD" or not fits or any(x.ndim != 1 for x in given):
        raise NotCovered("scipy.sparse.diags", "integers, or diagonals that do not fit")
    arrays = (arranging.copy(operations.asarray(x, dtype)) for x in given)
    matrix = sparse.made(type(make([1.0])), _FROM_DIAGONALS, make, shape, offsets, *arrays)
    return sparse.asformat(matrix, format)


def _eye(
    make: Any, m: Any, n: Any = None, k: Any = 0, dtype: Any = float, format: Any = None
) -> Matrix:
    return _diags(make, np.ones(1, dtype), k, (m, m if n is None else n), format)


for _suffix in ("", "_array"):
    _make = getattr(scipy.sparse, f"diags{_suffix}")
    implements(f"scipy.sparse.diags{_suffix}", creates=True)(functools.partial(_diags, _make))
    implements(f"scipy.sparse.eye{_suffix}", creates=True)(functools.partial(_eye, _make))


@implements("scipy.sparse.identity", creates=True)
def identity(n: Any, dtype: Any = "d", format: Any = None) -> Matrix:
    return _eye(scipy.sparse.diags, n, dtype=dtype, format=format)


implements("scipy.issparse", creates=True)(lambda x: scipy.sparse.issparse(x))
