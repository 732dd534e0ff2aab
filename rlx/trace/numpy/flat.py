"""Reads and writes by position in row-major order."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import BOOL, INT64
from rlx.trace.arrays import arranging, dtypes, indexing, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.overlapping_writes import refuse_crossing, refuse_reading_back
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, number
from rlx.trace.core.state import owned
from rlx.trace.flow.indexed_iterables import Series, SeriesIterator
from rlx.trace.numpy import shapes
from rlx.trace.numpy.conversion import as_ndarray, check_cast
from rlx.trace.numpy.registry import Array, as_mask, attribute, implements
from rlx.trace.numpy.selection import as_indices, within
from rlx.trace.numpy.sizes import checked_dims


def line(x: Tracer) -> Tracer:
    """All the elements as one axis. Unlike `ravel`, this is a view whatever the memory order."""
    dims = (axes.product(x.dims),)
    if x.ndim < 2 or axes.is_ragged(x.dims[1:]):
        return arranging.reshape(x, dims)
    return x.viewed(x.map.through(views.whole(dims, None)))


def cycled(values: Array, dim: Dim, dtype: Any = None) -> Tracer:
    """The first `dim` elements of `values` repeated end to end, or zeros if it has none."""
    source = shapes.flatten(operations.asarray(values, dtype))
    (have,) = source.dims
    if have in (1, dim):
        return arranging.broadcast_to(source, (dim,))
    places = ops.iota(size=axes.bound(dim)) % ops.maximum(ir.index(axes.length(have)), 1)
    return new_array(ops.gather(operations.masked(source, 0), places), (dim,))


def store_cycled(target: Tracer, key: Any, values: Array) -> None:
    """`target[key] = values`, which are repeated or cut to fit. No values change nothing."""
    old = indexing.getitem(target, key)
    values = operations.asarray(values, target.dtype)
    refuse_reading_back(target, key, values)
    new = arranging.reshape(cycled(values, axes.product(old.dims)), old.dims)
    if 0 in values.dims or axes.is_ragged(values.dims):
        new = operations.asarray(np.where(values.size > 0, new, old))
    indexing.setitem(target, key, new)


class FlatIterator(Tracer):
    """`ndarray.flat`: reads are copies, and writes repeat their values."""

    __slots__ = ("cursor",)

    def rewound(self) -> FlatIterator:
        plain = Tracer(self.storage, self.map)
        self.cursor = SeriesIterator(Series(axes.length(self.dims[0]), lambda i: plain[number(i)]))
        return self

    def __iter__(self) -> SeriesIterator:
        return self.cursor

    @property
    def python_type(self) -> type:
        return np.flatiter

    @owned
    def __getitem__(self, key: Any) -> Tracer:
        picked = indexing.getitem(self.rewound(), key)
        return arranging.copy(picked) if picked.kind is Kind.ARRAY else picked

    @owned
    def __setitem__(self, key: Any, value: Array) -> None:
        store_cycled(self.rewound(), key, value)


@attribute("flat")
def flat(x: Tracer) -> FlatIterator:
    view = line(as_ndarray(x))
    return FlatIterator(view.storage, view.map, writeable=view.writeable).rewound()


def written(x: Array) -> Tracer:
    """The array that a function is to change in place."""
    if not isinstance(x, Tracer) or x.kind is not Kind.ARRAY:
        raise TypeError("the argument to write to must be a numpy.ndarray")
    return x


@implements(method="fill")
def fill(a: Tracer, value: Array) -> None:
    if operations.asarray(value).ndim:
        raise ValueError("setting an array element with a sequence.")
    as_ndarray(a)[...] = value


@implements(np.put)
def put(a: Array, ind: Array, v: Array, mode: str = "raise") -> None:
    target, values = line(written(a)), arranging.copy(operations.asarray(v, a.dtype))
    store_cycled(target, within(shapes.flatten(as_indices(ind)), target.dims[0], mode), values)


@implements(method="put")
def put_method(a: Tracer, indices: Array, values: Array, mode: str = "raise") -> None:
    put(a, indices, values, mode)


def _mask_for(x: Tracer, mask: Array) -> Tracer:
    flags = shapes.flatten(operations.asarray(mask, BOOL))
    axes.agree(flags.dims[0], axes.product(x.dims), "mask and data must be the same size")
    return flags


def _values_for(x: Tracer, values: Array) -> Tracer:
    if isinstance(values, Tracer) and values.kind is Kind.ARRAY:
        check_cast(values.dtype, x.dtype, "safe")
    return operations.asarray(values, x.dtype)


@implements(np.putmask)
def putmask(a: Array, /, mask: Array, values: Array) -> None:
    flags, values = _mask_for(written(a), mask), _values_for(a, values)
    new = arranging.reshape(cycled(values, axes.product(a.dims)), a.dims)
    copyto(a, new, where=arranging.reshape(flags & (values.size > 0), a.dims))


@implements(np.place)
def place(arr: Array, mask: Array, vals: Array) -> None:
    flags, values = _mask_for(written(arr), mask), _values_for(arr, vals)
    message = "Cannot insert from an empty array!"
    operations.check_all(~flags | (values.size > 0), lambda: ValueError(message))
    earlier = operations.scan(operations.astype(flags, INT64), ops.add, 0) - 1
    new = ops.gather(cycled(values, flags.dims[0]).value, earlier.value)
    new_values, only = (arranging.reshape(x, arr.dims) for x in (new_array(new, flags.dims), flags))
    copyto(arr, new_values, where=only)


@implements(np.copyto)
def copyto(dst: Array, src: Array, casting: str = "same_kind", where: Array = True) -> None:
    target = written(dst)
    if dtypes.is_python(src):
        own = dtypes.operand_type(src)
        taken = np.dtype(own) if casting == "equiv" else dtypes.promote(own, target.dtype)
        check_cast(taken, target.dtype, casting)
    else:
        check_cast((src := operations.asarray(src)).dtype, target.dtype, casting)
    only = (
        None
        if (mask := as_mask(where)) is None
        else arranging.broadcast_to(mask, target.dims).value
    )
    new = indexing.fitted(src, target.dtype, target.dims)
    refuse_crossing(target, src)
    target.store(new, only)


@implements(np.resize)
def resize(a: Array, new_shape: Any) -> Tracer:
    dims = checked_dims(new_shape)
    return arranging.copy(arranging.reshape(cycled(a, axes.product(dims)), dims))
