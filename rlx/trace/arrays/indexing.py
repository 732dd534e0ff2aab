"""`x[key]` and `x[key] = value`, for every kind of key."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import BOOL, INT64, kind, limits
from rlx.trace.arrays import arranging, compaction, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim, Dims, Extent
from rlx.trace.arrays.extremes import extremes
from rlx.trace.arrays.overlapping_writes import refuse_crossing, refuse_reading_back
from rlx.trace.arrays.tracer import METHODS, Kind, Tracer, new_array, result
from rlx.trace.arrays.views import Start
from rlx.trace.core.known import peek, varies
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current

_FAR = limits(INT64)[1]
_BAD_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
    "boolean arrays are valid indices"
)


def integer(x: Any) -> Start:
    """An integer that the program gave: an int if it is known, else an int64 scalar."""
    if isinstance(x, Tracer) and not x.ndim and kind(x.dtype) in "biu":
        if (known := peek(value := x.value)) is not None:
            return int(known)
        # A huge unsigned integer stays too large for any axis, rather than turn negative.
        return ir.astype(ops.minimum(value, _FAR) if x.dtype == np.uint64 else value, INT64)
    return range(x).stop  # `range` raises Python's own TypeError for what is not an integer.


def _wrapped(index: Start, size: Start) -> Start:
    """A negative index counts from the end."""
    is_scalar = isinstance(index, int) or not index.ndim
    low, high = integers.gap(index, 0) if is_scalar else integers.bounds(index)
    if low >= 0:
        return index
    if isinstance(index, int) or (high < 0 and not index.ndim):
        return integers.linear((1, index), (1, size))
    return ops.where(index < 0, index + size, index)


def _furthest(indices: ir.Value, exists: ir.Value | None) -> ir.Value:
    """The index that needs the longest axis, so that only this one has to be checked.

    One maximum finds it, over the indices mapped from 0, -1, 1, -2, ... to 0, 1, 2, 3, ...
    """
    folded = ops.bitcast((indices << 1) ^ (indices >> 63), dtype=np.dtype(np.uint64))
    folded = folded if exists is None else ops.where(exists, folded, 0)
    top = ops.reduce(folded, combine=ops.maximum, axes=tuple(range(folded.ndim)))
    return ir.astype(top >> 1, INT64) ^ -ir.astype(top & 1, INT64)


def _checked(index: Start, dim: Dim, axis: int, exists: ir.Value | None = None) -> Start:
    """An index, or an array of them, made non-negative and checked against its axis.

    `exists` masks out the padding of a ragged array of indices.
    """
    size = axes.length(dim)
    least = integers.bounds(size)[0]
    if integers.bounds(index)[0] < -least or integers.gap(index, size)[1] >= 0:
        value, limit = ir.index(index), ir.index(size)
        if value.ndim:
            value = _furthest(value, exists)
        bad = (value >= limit) | (value < -limit)
        if exists is not None and not least:  # With no elements, zero is the furthest index.
            first = ir.slice_axis(ir.reshape_to(exists, (exists.type.size,)), 0, 0, 1)
            bad = bad & ir.reshape_to(first, ())
        message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
        check(~bad, lambda *numbers: IndexError(message.format(*numbers)), value, limit)
    return _wrapped(index, size)


def range_length(start: Start, stop: Start, step: int) -> Start:
    """`len(range(start, stop, step))`."""
    sign = 1 if step > 0 else -1
    span = integers.linear((sign, stop), (-sign, start))
    return integers.clamp(span if step == sign else (span + (abs(step) - 1)) // abs(step), 0, None)


def _sliced(key: slice, dim: Dim) -> tuple[Start, int, Dim]:
    """The start, step and size of a slice of an axis."""
    step = 1 if key.step is None else range(key.step).stop
    if step == 0:
        raise ValueError("slice step cannot be zero")
    given: list[Any] = [None if end is None else integer(end) for end in (key.start, key.stop)]
    if not isinstance(dim, Extent) and not any(isinstance(end, ir.Value) for end in given):
        chosen = range(dim)[given[0] : given[1] : step]
        return chosen.start if chosen else 0, step, len(chosen)
    size, simplified = axes.length(dim), current().guards.simplified
    given = [max(min(end, _FAR), -_FAR) if isinstance(end, int) else end for end in given]
    first, last = (0, size) if step > 0 else (-1, integers.linear((1, size), (1, -1)))
    start, stop = (
        default if end is None else simplified(integers.clamp(_wrapped(end, size), first, last))
        for end, default in zip(given, (first, last) if step > 0 else (last, first))
    )
    span = axes.bound(dim)
    if given[0] is not None and given[1] is not None:
        # However the ends wrap or are cut, `x[i : i + 3]` has at most three elements.
        sign = 1 if step > 0 else -1
        low, high = integers.bounds(integers.linear((sign, given[1]), (-sign, given[0])))
        span = min(span, high) if low >= 0 else span
    return start, step, axes.extent(range_length(start, stop, step), -(-span // abs(step)))


def _has_traced_step(key: slice) -> bool:
    return isinstance(key.step, Tracer) and varies(ir.index(integer(key.step)))


def _strided(x: Tracer, axis: int, key: slice) -> Tracer:
    """The view for a slice of one axis whose step depends on the data."""
    step, size = ir.index(integer(key.step)), ir.index(axes.length(x.dims[axis]))
    check(ops.not_equal(step, 0), lambda: ValueError("slice step cannot be zero"))
    low, high = integers.bounds(step)
    # A longer step than this picks at most one element as well, and might overflow.
    reach = axes.bound(x.dims[axis]) + 1
    step = ops.where(step < 0, ops.maximum(step, -reach), ir.index(integers.clamp(step, 1, reach)))
    first = -ir.astype(step < 0, INT64)
    ends = [ops.where(step < 0, a, b) for a, b in ((size - 1, first), (first, size))]
    start, stop = (
        default
        if end is None
        else integers.clamp(_wrapped(integer(end), size), first, size + first)
        for end, default in zip((key.start, key.stop), ends)
    )
    length = ops.maximum(-((ir.index(start) - stop) // step), 0)
    dim = axes.extent(length, -(-axes.bound(x.dims[axis]) // max(low, -high, 1)))
    moves = [(start, step, dim) if i == axis else (0, 1, old) for i, old in enumerate(x.dims)]
    starts, scales, dims = zip(*moves)
    return x.viewed(x.map.scaled(starts, scales, dims))


def _entry(item: Any) -> Any:
    """One part of a key as None, Ellipsis, a slice, an integer, or an integer or boolean array."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, str | float | dict):
        raise IndexError(_BAD_INDEX)
    array = operations.asarray(item, INT64 if isinstance(item, operations.TracedRange) else None)
    if isinstance(item, list | tuple) and 0 in array.dims:
        array = operations.astype(array, INT64)
    if kind(array.dtype) not in "biu":
        raise IndexError(_BAD_INDEX)
    return array if array.ndim or array.dtype == BOOL else integer(array)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tracer) and entry.dtype == BOOL


def _entries(x: Tracer, key: Any) -> list[Any]:
    """The parts of a key, with slices added for the axes that it leaves out.

    An Ellipsis stays in, as it separates index arrays, and makes `x[0, ...]` an array.
    """
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in entries)
    if used > x.ndim:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed"
        )
    at = dots[0] + 1 if dots else len(entries)
    return [*entries[:at], *[slice(None)] * (x.ndim - used), *entries[at:]]


class _Selection(NamedTuple):
    """A key taken apart: a view, and index arrays for that view's leading axes."""

    source: Tracer
    indices: list[Tracer]
    #: The axis of the source array that each index array applies to, for messages.
    named: list[int]
    #: Where the axes of the index arrays go in the result.
    place: int
    #: Whether the indices come from one mask, and so are distinct and in range.
    from_mask: bool


def _check_mask(mask: Tracer, dims: Dims) -> None:
    for a, b in zip(mask.dims, dims):
        message = "boolean index did not match indexed array: the axis has size {}, the index {}"
        sizes = ir.index(axes.length(b)), ir.index(axes.length(a))
        if a != 0 and not integers.same(*sizes):  # NumPy lets an empty mask pass.
            check(ops.equal(*sizes), lambda *n, text=message: IndexError(text.format(*n)), *sizes)


def _select(x: Tracer, entries: list[Any]) -> _Selection:
    """Apply the slices and integers of a key, and move the axes with index arrays to the front."""
    starts: list[Start] = []
    moves: list[tuple[int | None, int, Dim]] = []  # For each axis of the view: source, step, size.
    indexed: dict[int, Tracer] = {}
    advanced, place = [], None
    for position, entry in enumerate(entries):
        axis = len(starts)
        if not (entry is None or entry is Ellipsis or isinstance(entry, slice)):
            advanced.append(position)
            place = len(moves) if place is None else place
        if entry is None:
            moves.append((None, 0, 1))
        elif isinstance(entry, slice):
            if _has_traced_step(entry):
                x, entry = _strided(x, axis, entry), slice(None)
            start, step, size = _sliced(entry, x.dims[axis])
            starts.append(start)
            moves.append((axis, step, size))
        elif _is_mask(entry) and not entry.ndim:
            (indexed[len(moves)],) = compaction.nonzero(arranging.reshape(entry, (1,)))
            moves.append((None, 0, 1))
        elif isinstance(entry, Tracer):
            if _is_mask(entry):
                _check_mask(entry, x.dims[axis:])
            for array in compaction.nonzero(entry) if _is_mask(entry) else [entry]:
                indexed[len(moves)] = array
                moves.append((len(starts), 1, x.dims[len(starts)]))
                starts.append(0)
        elif entry is not Ellipsis:
            starts.append(_checked(entry, x.dims[axis], axis))
    named = [moves[i][0] or 0 for i in indexed]
    moves = [moves[i] for i in indexed] + [m for i, m in enumerate(moves) if i not in indexed]
    steps = ([step * (source == axis) for source, step, _ in moves] for axis in range(x.ndim))
    source = x.viewed(x.map.mapped(starts, steps, tuple(size for _, _, size in moves)))
    adjacent = bool(advanced) and advanced[-1] - advanced[0] == len(advanced) - 1
    given = [entry for entry in entries if isinstance(entry, Tracer)]
    from_mask = len(given) == 1 and _is_mask(given[0])
    return _Selection(source, list(indexed.values()), named, (place or 0) * adjacent, from_mask)


def _picked(selection: _Selection) -> tuple[Dims, list[int]]:
    """The axes of what the index arrays pick, and the order of those in the result."""
    source, indices, _, place, _ = selection
    try:
        dims = axes.broadcast_dims(*(index.dims for index in indices))
    except ValueError:
        shapes = " ".join(axes.describe(index.dims) for index in indices)
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    picked = (*dims, *source.dims[len(indices) :])
    order, front = list(range(len(picked))), len(dims)
    return picked, order[front : front + place] + order[:front] + order[front + place :]


def _checked_array(index: Tracer, dim: Dim, axis: int) -> ir.Value:
    """As `_checked`, but with no pass over the indices if their extremes follow from the sizes."""
    value, size = ir.astype(index.value, INT64), axes.length(dim)
    if any(isinstance(x, Extent) for x in (dim, *index.dims)):
        low, high = extremes(value, tuple(map(axes.length, index.dims)))
        if _is_below(high, size):
            if _is_below(-1, low):
                return value
            if _is_below(integers.linear((-1, size), (1, -1)), low):
                return ir.index(_wrapped(value, size))
    return ir.index(_checked(value, dim, axis, axes.mask(index.dims)))


def are_positions(x: Tracer, size: Start) -> bool:
    """Whether the sizes show that the integers `x` all lie from zero up to `size`."""
    low, high = extremes(x.value, tuple(map(axes.length, x.dims)))
    return _is_below(high, size) and _is_below(-1, low)


def _is_below(a: Start, b: Start) -> bool:
    return integers.gap(a, b)[1] < 0 or current().guards.assure(ir.index(a) < b)


def _positions(selection: _Selection, picked: Dims) -> list[ir.Value]:
    """The index arrays, checked and broadcast. Padding gets -1, which a write skips."""
    source, indices, named, _, from_mask = selection
    dims, values = picked[: len(picked) - source.ndim + len(indices)], []
    for index, dim, axis in zip(indices, source.dims, named):
        is_safe = from_mask or 0 in dims
        value = ir.astype(index.value, INT64) if is_safe else _checked_array(index, dim, axis)
        values.append(axes.fit(value, index.dims, dims))
    if (exists := axes.mask(dims)) is not None:
        values[0] = ops.where(exists, values[0], -1)
    return values


def getitem(x: Tracer, key: Any) -> Tracer:
    if x.kind is Kind.PYTHON:
        raise TypeError(f"{x.python_type.__name__!r} object is not subscriptable")
    entries = _entries(x, key)
    selection = _select(x, entries)
    source = selection.source
    if not selection.indices:
        if not source.ndim and not any(e is Ellipsis for e in entries):
            # Unmasked, all the padding of an array that is computed would seem to be needed.
            if axes.is_ragged(x.dims) and not axes.is_stored(x.storage.read()):
                source = _select(new_array(operations.masked(x, 0), x.dims), entries).source
            return result(source.value)
        # A 0-d array as an index picks as an integer does, but gives a copy, not a view.
        parts = key if isinstance(key, tuple) else (key,)
        copies = any(isinstance(part, Tracer) and part.kind is Kind.ARRAY for part in parts)
        return arranging.copy(source, "K") if copies else source
    dims, order = _picked(selection)
    indices = _positions(selection, dims)
    value = ir.transpose(ops.gather(operations.to_pick_from(source), *indices), order)
    # NumPy lays the result out with the index arrays' axes first, and then moves them.
    rest = arranging.transpose(source, range(len(indices), source.ndim))
    plain = all(views.is_dense_order(array.map) for array in (rest, *selection.indices))
    dense = views.dense_strides(axes.padded(dims))
    strides = tuple(dense[axis] for axis in order) if len(dims) < 2 or plain else None
    return new_array(value, tuple(dims[axis] for axis in order), strides)


def fitted(value: Any, dtype: np.dtype, dims: Dims) -> ir.Value:
    """The right-hand side of an assignment, in the target's dtype and padded shape."""
    array = operations.asarray(value, dtype)
    while array.ndim > len(dims):
        shapes = axes.describe(array.dims), axes.describe(dims)
        axes.agree(array.dims[0], 1, "could not broadcast from shape {} into {}".format(*shapes))
        array = getitem(array, (0, ...))
    return arranging.broadcast_to(array, dims).value


def _check_element(value: Any, dtype: np.dtype) -> None:
    """Raise what NumPy does for `x[i] = sequence`. That depends on its version, so ask it."""
    if isinstance(value, list | tuple):
        np.empty(1, dtype)[0] = [0] * len(value)
    elif isinstance(value, Tracer) and value.ndim:
        np.empty(1, dtype)[0] = np.zeros(1)


def setitem(x: Tracer, key: Any, value: Any, combine: ir.Op | None = None) -> None:
    """`x[key] = value`; with `combine`, what that ufunc's `at` does."""
    if x.kind is not Kind.ARRAY:
        raise TypeError(f"{x.python_type.__name__!r} object does not support item assignment")
    entries = _entries(x, key)
    if combine is None and _fill_masked(x, entries, value):
        return
    selection = _select(x, entries)
    target = selection.source
    if not selection.indices:
        if not (target.ndim or combine or any(e is Ellipsis for e in entries)):
            _check_element(value, x.dtype)
        new = fitted(
            value if combine else operations.as_assigned(value, x.dtype), x.dtype, target.dims
        )
        refuse_crossing(target, value)
        target.store(new if combine is None else combine(target.value, new))
        return
    dims, order = _picked(selection)
    if selection.from_mask and len(entries) == 1 and combine is None:
        if (rank := operations.asarray(value, x.dtype).ndim) > 1:
            raise TypeError(f"assignment through a mask needs 0 or 1 dimensions, not {rank}")
        refuse_reading_back(x, key, value)
    new = fitted(value, x.dtype, tuple(dims[axis] for axis in order))
    indices = _positions(selection, dims)  # NumPy complains of the value first.
    new = ir.transpose(new, map(order.index, range(len(order))))
    unique = selection.from_mask or _distinct(indices)
    # A scatter needs its array in memory. One through a mask may yet become a `where`.
    old = target.value if selection.from_mask else axes.without_padding(target.value, target.dims)
    target.store(ops.scatter(old, new, *indices, combine=combine, unique=unique))


def _distinct(indices: list[ir.Value]) -> bool:
    """Whether one of the index arrays is known to have no repeats."""
    known = (array for array in map(peek, indices) if array is not None)
    return any(np.unique(array).size == array.size for array in known)


def _fill_masked(x: Tracer, entries: list[Any], value: Any) -> bool:
    """Do `x[mask] = scalar` as a select, which needs no count of the true elements."""
    mask, *rest = entries or [None]
    whole = all(isinstance(e, slice) and e.start is e.stop is e.step is None for e in rest)
    if not (_is_mask(mask) and whole and np.ndim(value) == 0) or 0 in mask.dims:
        return False
    _check_mask(mask, x.dims)
    mask = arranging.reshape(mask, (*mask.dims, *[1] * len(rest)))
    x.store(fitted(value, x.dtype, x.dims), axes.fit(mask.value, mask.dims, x.dims))
    return True


METHODS.update(getitem=getitem, setitem=setitem)
