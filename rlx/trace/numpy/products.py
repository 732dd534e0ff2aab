"""Matrix products and their relatives. Each is a transposition and one contraction."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import kind
from rlx.trace.arrays import arranging, dtypes, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim, Dims
from rlx.trace.arrays.tracer import Tracer, new_array, result, supported_dtype
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.numpy.conversion import flat
from rlx.trace.numpy.registry import Array, implements, since


def promoted(*operands: Array, dtype: Any = None, casting: str = "same_kind") -> list[Tracer]:
    """The operands as arrays of one dtype. Python numbers count at their full width."""
    tracers = [operations.asarray(x) for x in operands]
    given = [x.dtype for x in tracers]
    common = dtypes.promote(*given) if dtype is None else supported_dtype(dtype)
    for source in given:
        if not dtypes.can_cast(source, common, casting):
            raise TypeError(f"Cannot cast {source!r} to {common!r} with casting rule {casting!r}")
    return [operations.asarray(x, common) for x in tracers]


def conjugate(x: Tracer) -> Array:
    return np.conjugate(x) if kind(x.dtype) == "c" else x


def swap(x: Tracer) -> Tracer:
    """Each matrix of a stack, transposed."""
    return arranging.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def sum_along(x: Tracer, along: Iterable[int]) -> Tracer:
    """A sum that keeps the dtype, as those inside products do."""
    return operations.reduce(x, ops.add, list(along))


def _summed_product(a: Tracer, b: Tracer, count: int = 1) -> Tracer:
    """Multiply, and sum over the last `count` axes. Pointwise work fuses, unlike a matmul."""
    product = operations.widened(a) * operations.widened(b)
    return operations.asarray(
        sum_along(product, range(product.ndim - count, product.ndim)), a.dtype
    )


def _check_inner(a: Tracer, b: Tracer, pairs: Iterable[tuple[int, int]]) -> None:
    message = f"shapes {axes.describe(a.dims)} and {axes.describe(b.dims)} not aligned"
    for i, j in pairs:
        axes.agree(a.dims[i], b.dims[j], message)


def contract(a: Tracer, b: Tracer, inner: int, batch: int = 0) -> Tracer:
    """`[*batch, *rows, *inner]` times `[*batch, *inner, *columns]`; the ints count axes."""
    split = a.ndim - inner
    _check_inner(a, b, ((split + i, batch + i) for i in range(inner)))
    rows, columns = a.dims[batch:split], b.dims[batch + inner :]
    if not rows and not columns:
        return _summed_product(a, b, inner)
    if not inner:
        left = arranging.reshape(a, (*a.dims, *[1] * len(columns)))
        return left * arranging.reshape(b, (*b.dims[:batch], *[1] * len(rows), *columns))
    if _is_better_stacked(rows, a.dims[split:], columns):
        return contract(a, b[(slice(None),) * batch + (None,)], inner, batch + 1)
    common = tuple(map(_lesser, a.dims[split:], b.dims[batch : batch + inner]))
    product = operations.matmul(_as_matrices(a, rows, common), _as_matrices(b, common, columns))
    stacks, order = product.dims[:batch], _merging_order(batch, rows, columns)
    dims = (*stacks, *rows, *columns)
    value = ir.reshape_to(product.value, axes.padded(dims[axis] for axis in order))
    return new_array(ir.transpose(value, map(order.index, range(len(dims)))), dims)


def _lesser(a: Dim, b: Dim) -> Dim:
    return axes.agree(a, b, "the axes that are summed over differ")


def _is_better_stacked(rows: Dims, inner: Dims, columns: Dims) -> bool:
    """Whether the first of two ragged `rows` had best be a stacking axis, so that both end early.

    A gradient then has a matrix of `inner` by `columns` for each, which must not dwarf the rest.
    """
    if not (axes.is_ragged(rows[:1]) and axes.is_ragged(rows[1:])):
        return False
    tall, deep, wide = (math.prod(axes.padded(x)) for x in (rows[1:], inner, columns))
    return min(deep, wide) <= tall


def _merging_order(start: int, *groups: Dims) -> list[int]:
    """The axes, with the first ragged one of each group leading it, so its padding comes last."""
    order = [*range(start)]
    for dims in groups:
        first = next((axis for axis, dim in enumerate(dims) if axes.is_ragged([dim])), 0)
        order += [len(order) + axis for axis in sorted(range(len(dims)), key=first.__ne__)]
    return order


def _as_matrices(x: Tracer, rows: Dims, columns: Dims) -> Tracer:
    """`x`, with its last axes merged into two. What padding is left inside them holds zeros."""
    batch = x.ndim - len(rows) - len(columns)
    dims, order = (*x.dims[:batch], *rows, *columns), _merging_order(batch, rows, columns)
    groups = order[batch : batch + len(rows)], order[batch + len(rows) :]
    merged = [
        axes.product([*(dims[i] for i in y[:1]), math.prod(axes.padded(dims[i] for i in y[1:]))])
        for y in groups
    ]
    fitted = new_array(axes.fit(x.value, x.dims, dims), dims)
    value = ir.transpose(operations.masked(fitted, 0, groups[0][1:] + groups[1][1:]), order)
    matrices = (*dims[:batch], *merged)
    return new_array(ir.reshape_to(value, axes.padded(matrices)), matrices)


def _require_axes(name: str, *operands: tuple[Tracer, int]) -> None:
    for position, (x, least) in enumerate(operands):
        if x.ndim < least:
            raise ValueError(
                f"{name}: Input operand {position} does not have enough dimensions "
                f"(has {x.ndim}, requires {least})"
            )


@implements(np.matmul, np.linalg.matmul, exact_order=True)
def matmul(
    x1: Array, x2: Array, out: Array = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Tracer:
    a, b = promoted(x1, x2, dtype=dtype, casting=casting)
    _require_axes("matmul", (a, 1), (b, 1))
    if a.ndim == b.ndim == 1:
        return contract(a, b, 1)
    if a.ndim > b.ndim == 2 and axes.is_ragged(a.dims[:-1]):
        product = contract(a, b, 1)
    else:
        product = operations.matmul(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    product = product[..., 0] if b.ndim == 1 else product[..., 0, :] if a.ndim == 1 else product
    if isinstance(out, Tracer):  # Only the stacking axes may broadcast into it.
        core = (a.ndim > 1) + (b.ndim > 1)
        _require_axes("matmul", (out, core))
        _check_inner(out, product, ((axis, axis) for axis in range(-core, 0)))
    # Each matrix is in C order, but several stacking axes keep the order of the operands'.
    plain = all(x.ndim < 4 or views.is_row_major(x.map) for x in (a, b))
    return new_array(product.value, product.dims, "C" if plain else None)


def _without(x: Tracer, along: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in along]


def _over_axes(a: Tracer, b: Tracer, left: Sequence[int], right: Sequence[int]) -> Tracer:
    _check_inner(a, b, zip(left, right))
    a = arranging.transpose(a, [*_without(a, left), *left])
    product = contract(a, arranging.transpose(b, [*right, *_without(b, right)]), len(left))
    return result(product.value, product.dims)


def check_out(out: Array, outcome: Tracer) -> Tracer:
    """Insist on an `out` of the outcome's own shape, as functions other than ufuncs do."""
    if isinstance(out, Tracer):
        if out.ndim != outcome.ndim:
            raise ValueError("output array has the wrong number of dimensions")
        _check_inner(out, outcome, zip(range(out.ndim), range(out.ndim)))
    return outcome


@implements(np.dot, method="dot", exact_order=True)
def dot(a: Array, b: Array, out: Array = None) -> Tracer:
    # Here alone, an empty list has no dtype of its own.
    given = [x for x in (a, b) if isinstance(x, Tracer)]
    blank = any(isinstance(x, list | tuple) and not x for x in (a, b))
    a, b = promoted(a, b, dtype=given[0].dtype if given and blank else None, casting="unsafe")
    # With a scalar, only what NumPy hands to BLAS is strict about `out`.
    strict = (a.ndim and b.ndim) or (a.dtype.char in "fdFD" and max(a.ndim, b.ndim) < 3)
    if strict and out is not None and (out.dtype != a.dtype or arranging.has_gaps(out)):
        raise ValueError("output array must have the result's dtype and be a C-Array")
    if not a.ndim or not b.ndim:
        return check_out(out if strict else None, a * b)
    return check_out(out, _over_axes(a, b, [a.ndim - 1], [max(b.ndim - 2, 0)]))


@implements(np.inner, exact_order=True)
def inner(a: Array, b: Array) -> Tracer:
    a, b = promoted(a, b)
    return _over_axes(a, b, [a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else a * b


@implements(np.tensordot, np.linalg.tensordot, exact_order=True)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Tracer:
    a, b = promoted(a, b)
    if not isinstance(axes, Sequence) and not np.ndim(axes):
        axes = range(-operator.index(axes), 0), range(axes)
    pairs = zip(axes, (a, b), strict=True)
    left, right = (normalize_axis_tuple(given, x.ndim) for given, x in pairs)
    if len(left) != len(right):
        raise ValueError("shape-mismatch for sum")
    return arranging.copy(_over_axes(a, b, left, right))


@implements(np.vdot)
def vdot(a: Array, b: Array) -> Tracer:
    a, b = promoted(a, b)
    return contract(conjugate(flat(a)), flat(b), 1)


def to_last(x: Tracer, axis: int) -> Tracer:
    axis = normalize_axis_index(operator.index(axis), x.ndim)
    return arranging.transpose(x, [*_without(x, [axis]), axis])


def from_last(x: Tracer, axis: int) -> Tracer:
    order = list(range(x.ndim - 1))
    order.insert(normalize_axis_index(operator.index(axis), x.ndim), x.ndim - 1)
    return arranging.transpose(x, order)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(
    x1: Array,
    x2: Array,
    out: Array = None,
    *,
    axis: int = -1,
    keepdims: bool = False,
    dtype: Any = None,
) -> Tracer:
    a, b = promoted(x1, x2, dtype=dtype)
    _require_axes("vecdot", (a, 1), (b, 1))
    a, b = to_last(a, axis), to_last(b, axis)
    _check_inner(a, b, [(-1, -1)])
    total = _summed_product(conjugate(a), b)
    return from_last(total[..., None], axis) if keepdims else total


@implements("numpy.matvec")
def matvec(x1: Array, x2: Array, out: Array = None, *, dtype: Any = None) -> Tracer:
    a, b = promoted(x1, x2, dtype=dtype)
    _require_axes("matvec", (a, 2), (b, 1))
    return operations.matmul(b[..., None, :], swap(a))[..., 0, :]


@implements("numpy.vecmat")
def vecmat(x1: Array, x2: Array, out: Array = None, *, dtype: Any = None) -> Tracer:
    a, b = promoted(x1, x2, dtype=dtype)
    _require_axes("vecmat", (a, 1), (b, 2))
    return operations.matmul(conjugate(a)[..., None, :], b)[..., 0, :]


@implements(np.outer, exact_order=True)
def outer(a: Array, b: Array, out: Array = None) -> Tracer:
    return arranging.copy(flat(a)[:, None] * flat(b))


@implements(np.linalg.outer, exact_order=True)
def vector_outer(x1: Array, x2: Array) -> Tracer:
    a, b = promoted(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"Input arrays must be one-dimensional, not {a.ndim} and {b.ndim}")
    return outer(a, b)


@implements(np.kron)
def kron(a: Array, b: Array) -> Tracer:
    a, b = promoted(a, b)
    count = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (count - x.ndim) + x.dims for x in (a, b))))
    left = arranging.reshape(a, tuple(size for dim, _ in pairs for size in (dim, 1)))
    product = left * arranging.reshape(b, tuple(size for _, dim in pairs for size in (1, dim)))
    return arranging.reshape(product, tuple(map(axes.product, pairs))) if count else product


#: NumPy took a vector of two elements to lie in the plane, until version 2.5.
_CROSS_LENGTHS = (3,) if since("2.5") else (2, 3)


def _vectors(x: Tracer, axis: int) -> Tracer:
    """`axis` moved last. If its length depends on the data, that is taken to be three."""
    x = to_last(x, axis)
    if not isinstance(dim := x.dims[-1], axes.Extent):
        return x
    what = "A cross product is compiled for three components here, and there is another number."
    refuse_unless(ops.equal(dim.length, 3), what, "Give the vectors a fixed length.")
    dims = (*x.dims[:-1], 3)
    return new_array(axes.fit(x.value, x.dims, dims), dims)


@implements(np.cross, exact_order=True)
def cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tracer:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = map(_vectors, promoted(a, b), (axisa, axisb))
    if a.dims[-1] not in _CROSS_LENGTHS or b.dims[-1] not in _CROSS_LENGTHS:
        raise ValueError("incompatible dimensions for cross product")

    def term(i: int, j: int) -> Any:
        return a[..., i] * b[..., j] if i < a.shape[-1] and j < b.shape[-1] else 0

    if a.dims[-1] == b.dims[-1] == 2:
        return arranging.copy(term(0, 1) - term(1, 0))
    parts = [(term(i, j) - term(j, i))[..., None] for i, j in ((1, 2), (2, 0), (0, 1))]
    return from_last(arranging.copy(arranging.concatenate(parts, parts[0].ndim - 1)), axisc)


@implements(np.linalg.cross, exact_order=True)
def spatial_cross(x1: Array, x2: Array, *, axis: int = -1) -> Tracer:
    a, b = promoted(x1, x2)
    axis = -1 if axis is None and since("2.5") else axis
    if any(_vectors(x, axis).dims[-1] != 3 for x in (a, b)):
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return cross(a, b, axis=axis)


@implements(np.trace, method="trace")
def trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Array = None
) -> Tracer:
    return np.diagonal(operations.asarray(a), offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.linalg.trace)
def stacked_trace(x: Array, *, offset: int = 0, dtype: Any = None) -> Tracer:
    return trace(x, offset, -2, -1, dtype)
