"""The same elements under another shape or order of axes: views, wherever NumPy's are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rlx import ir
from rlx.ir import integers, ops
from rlx.trace.arrays import arranging, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim, Dims, Extent
from rlx.trace.arrays.tracer import Kind, Tracer, as_dim, size_of
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.numpy.conversion import as_ndarray, flat, in_order, with_axes
from rlx.trace.numpy.registry import Array, attribute, implements, unsupported
from rlx.trace.numpy.sizes import check_not_negative, checked_dims, listed, memory_order


def _scalar_stays(given: Array, view: Tracer) -> Tracer:
    """A NumPy scalar's methods give a new scalar, where an array's give one with no axes."""
    stays = isinstance(given, Tracer) and given.kind is Kind.SCALAR and not view.ndim
    return Tracer(given.storage, given.map, given.kind) if stays else view


def _permuted(a: Array, function: Callable[..., Any], *args: Any) -> Tracer:
    """Reorder the axes as NumPy's `function` does those of an array whose sizes number them."""
    x = operations.asarray(a)
    order = function(np.empty(range(x.ndim)), *args).shape
    return _scalar_stays(a, arranging.transpose(x, order))


@attribute("T")
@implements(np.transpose, exact_order=True)
def transpose(a: Array, axes: Any = None) -> Tracer:
    return _permuted(a, np.transpose, axes if axes is None else listed(axes))


@implements(method="transpose", exact_order=True)
def transpose_method(a: Tracer, *axes: Any) -> Tracer:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@attribute("mT")
@implements(np.matrix_transpose, np.linalg.matrix_transpose, exact_order=True)
def matrix_transpose(x: Array, /) -> Tracer:
    return _permuted(x, np.matrix_transpose)


@implements(np.swapaxes, method="swapaxes", exact_order=True)
def swapaxes(a: Array, axis1: int, axis2: int) -> Tracer:
    return _permuted(a, np.swapaxes, axis1, axis2)


@implements(np.moveaxis, exact_order=True)
def moveaxis(a: Array, source: Any, destination: Any) -> Tracer:
    return _permuted(a, np.moveaxis, listed(source), listed(destination))


@implements(np.rollaxis, exact_order=True)
def rollaxis(a: Array, axis: int, start: int = 0) -> Tracer:
    return _permuted(a, np.rollaxis, axis, range(start).stop)


def _missing_dim(old: Dims, given: Sequence[Dim]) -> Dim:
    """What `-1` stands for beside the `given` axes. Ragged axes that both sides have cancel."""
    message = f"cannot reshape array of shape {axes.describe(old)} with an unknown size"
    check_not_negative(integers.linear((1, axes.length(axes.product(given))), (1, -1)), message)
    above, below = list(old), []
    for dim in given:
        above.remove(dim) if isinstance(dim, Extent) and dim in above else below.append(dim)
    ragged = [dim for dim in above if isinstance(dim, Extent)]
    fixed = axes.bound(axes.product([dim for dim in above if dim not in ragged]))
    divisor = axes.product(below)
    if not isinstance(divisor, Extent) and not fixed % divisor:
        return axes.product([*ragged, fixed // divisor])
    total = axes.product(above)
    quotient = ir.index(axes.length(total)) // ops.maximum(ir.index(axes.length(divisor)), 1)
    return axes.extent(quotient, axes.bound(total))


def _new_dims(old: Dims, shape: Any) -> Dims:
    dims = [as_dim(size) for size in listed(shape)]
    for axis, dim in enumerate(dims):
        if isinstance(dim, Extent):
            same = (x for x in old if integers.same(axes.length(x), dim.length))
            dims[axis] = next(same, dim)
    unknown = [axis for axis, dim in enumerate(dims) if axes.bound(dim) < 0]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    for axis in unknown:
        dims[axis] = _missing_dim(old, dims[:axis] + dims[axis + 1 :])
    return tuple(dims)


def _index_order(x: Tracer, order: str) -> str:
    """`order`, with "A" settled as "C" or "F" by how `x` lies in memory."""
    if order != "A":
        return order
    if sum(dim != 1 for dim in x.dims) < 2 or views.is_row_major(x.map):
        return "C"
    if (fortran := arranging.is_contiguous(x, "F")) is None:
        raise unsupported("`order='A'` for an array whose memory order is not known")
    return "F" if fortran else "C"


@implements(np.reshape, exact_order=True)
def reshape(a: Array, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tracer:
    x = as_ndarray(a)
    dims, order = _new_dims(x.dims, shape), _index_order(x, memory_order(order, "C", "CFA"))
    x = arranging.copy(x, order) if copy else x
    if order == "C":
        view = arranging.reshape(x, dims)
    else:
        view = transpose(arranging.reshape(transpose(x), dims[::-1]))
    if copy is False and view.storage is not x.storage:
        if view.storage.twins:
            raise unsupported("`copy=False` for an array whose memory order is not known")
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return _scalar_stays(a, view)


@implements(method="reshape", exact_order=True)
def reshape_method(
    a: Tracer, first: Any, /, *rest: Any, order: Any = "C", copy: bool | None = None
) -> Tracer:
    return reshape(a, (first, *rest) if rest else first, order, copy=copy)


def _in_reading_order(x: Tracer, order: Any) -> Tracer:
    """The view whose row-major order is `x`'s `order`."""
    order = _index_order(x, memory_order(order, "C"))
    if order != "K":
        return x if order == "C" else transpose(x)
    if sum(dim != 1 for dim in x.dims) < 2 or views.is_row_major(x.map):
        return x
    single = [axis for axis, dim in enumerate(x.dims) if dim == 1]
    if x.map.order is None or len(x.map.order) + len(single) < x.ndim:
        raise unsupported("`order='K'` for an array whose memory order is not known")
    return arranging.transpose(x, [*single, *x.map.order])


@implements(np.ravel, method="ravel", exact_order=True)
def ravel(a: Array, order: Any = "C") -> Tracer:
    x = _in_reading_order(as_ndarray(a), order)
    if arranging.is_contiguous(x) is not False:
        return flat(in_order(x, "C"))
    return arranging.unless_one_row(
        x, flatten(x), lambda row: flat(row) if arranging.is_contiguous(row) else None
    )


@implements(method="flatten", exact_order=True)
def flatten(a: Array, order: Any = "C") -> Tracer:
    x = arranging.copy(_in_reading_order(as_ndarray(a), order))
    return arranging.copy(arranging.reshape(x, (axes.product(x.dims),)))


@implements(np.squeeze, method="squeeze", exact_order=True)
def squeeze(a: Array, axis: Any = None) -> Tracer:
    x = as_ndarray(a)
    if axis is None:
        dropped = tuple(axis for axis, dim in enumerate(x.dims) if dim == 1)
        what = "`squeeze` meets an axis whose length depends on the data, and is one here."
        for dim in x.dims:
            if isinstance(dim, Extent):
                refuse_unless(ops.not_equal(dim.length, 1), what, "Name the axes to remove.")
    else:
        dropped = () if not x.ndim and axis in (0, -1) else normalize_axis_tuple(axis, x.ndim)
    message = "cannot select an axis to squeeze out which has size not equal to one"
    for length in (axes.length(x.dims[axis]) for axis in dropped):
        check(ops.equal(ir.index(length), 1), lambda: ValueError(message))
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    return _scalar_stays(a, arranging.transpose(x, kept) if dropped else x)


@implements(np.expand_dims, exact_order=True)
def expand_dims(a: Array, axis: Any) -> Tracer:
    x, added = as_ndarray(a), listed(axis)
    rank, old = x.ndim + len(added), iter(x.dims)
    places = normalize_axis_tuple(added, rank)
    return arranging.reshape(x, tuple(1 if i in places else next(old) for i in range(rank)))


def at_least_3d(x: Tracer) -> Tracer:
    return x if x.ndim >= 3 else expand_dims(with_axes(x, 2), -1)


def _each(function: Callable[[Tracer], Tracer]) -> Callable[..., Any]:
    def apply(*arys: Array) -> Any:
        results = tuple(function(as_ndarray(a)) for a in arys)
        return results[0] if len(results) == 1 else results

    return apply


implements(np.atleast_1d, exact_order=True)(_each(lambda x: with_axes(x, 1)))
implements(np.atleast_2d, exact_order=True)(_each(lambda x: with_axes(x, 2)))
implements(np.atleast_3d, exact_order=True)(_each(at_least_3d))


@implements(np.broadcast_to, exact_order=True)
def broadcast_to(array: Array, shape: Any, subok: bool = False) -> Tracer:
    return arranging.broadcast_to(operations.asarray(array), checked_dims(shape))


@implements(np.broadcast_arrays, exact_order=True)
def broadcast_arrays(*args: Array, subok: bool = False) -> tuple[Tracer, ...]:
    given = list(map(as_ndarray, args))
    dims = axes.broadcast_dims(*(x.dims for x in given))
    spread = (arranging.broadcast_to(x, dims).map for x in given)
    # NumPy warns of a write to the overlapping elements, but allows it.
    return tuple(
        x if x.dims == dims else x.viewed(y, writeable=None) for x, y in zip(given, spread)
    )


@implements(np.broadcast_shapes)
def broadcast_shapes(*args: Any) -> tuple[Any, ...]:
    return tuple(map(size_of, axes.broadcast_dims(*map(checked_dims, args))))


@implements(np.flip, exact_order=True)
def flip(m: Array, axis: Any = None) -> Tracer:
    x = operations.asarray(m)
    flipped = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in flipped else 1) for i in range(x.ndim))]


@implements(np.flipud, exact_order=True)
def flipud(m: Array) -> Tracer:
    return flip(m, 0)


@implements(np.fliplr, exact_order=True)
def fliplr(m: Array) -> Tracer:
    return flip(m, 1)


@implements(np.rot90, exact_order=True)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Tracer:
    x = operations.asarray(m)
    first, second = normalize_axis_tuple(axes, x.ndim)
    turns = range(k % 4).stop
    x = flip(x, [(), second, (first, second), first][turns])
    return swapaxes(x, first, second) if turns % 2 else x
