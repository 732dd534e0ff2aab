"""The methods of a ufunc: `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.compose import continued
from rlx.ir.types import FLOAT32, HALVES, INT64, kind
from rlx.trace.arrays import arranging, dtypes, indexing, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Kind, Tracer, new_array
from rlx.trace.core.state import now
from rlx.trace.numpy import folds, ufuncs
from rlx.trace.numpy.conversion import flat
from rlx.trace.numpy.registry import Array, since, store_result, unsupported, with_usual_order
from rlx.trace.numpy.ufuncs import UFUNC_METHODS


def _require_binary(function: np.ufunc, method: str) -> None:
    if function.nin != 2 or (function.nout != 1 and method != "outer"):
        raise ValueError(f"{method} is only supported for binary functions with one result")


def _storing(method: str, implementation: Callable[..., Tracer]) -> None:
    def call(function: np.ufunc, *args: Any, out: Any = None, **options: Any) -> Tracer:
        _require_binary(function, method)
        (out,) = out if isinstance(out, tuple) else (out,)
        start, found = now(), implementation(function, *args, out=out, **options)
        return (
            with_usual_order(found, start, args)
            if out is None
            else store_result(out, found, method)
        )

    UFUNC_METHODS[method] = call


def reduceat(
    function: np.ufunc,
    array: Array,
    indices: Array,
    axis: int = 0,
    dtype: Any = None,
    out: Any = None,
) -> Tracer:
    x, starts = folds.operand(function, array, dtype, out), operations.asarray(indices)
    axis = folds.single_axis(x, axis, "reduceat")
    if starts.ndim != 1:
        raise ValueError("the indices of reduceat must have one axis")
    if 0 not in starts.dims and not dtypes.can_cast(starts.dtype, INT64, "safe"):
        raise TypeError(f"Cannot cast array data from {starts.dtype!r} to {INT64!r}")
    x, starts = folds.merged_first(x, [axis]), operations.asarray(starts, INT64)
    message = f"index out-of-bounds in {function.__name__}.reduceat"
    operations.check_all((starts >= 0) & (starts < x.shape[0]), lambda: IndexError(message))
    if function in ufuncs.PRECONDITIONS and kind(x.dtype) == "i":
        raise unsupported(f"`{function.__name__}.reduceat` of signed integers")
    rows, size = operations.to_pick_from(x), ir.index(axes.length(x.dims[0]))
    edges = ops.concatenate(operations.masked(starts, 0), ir.zeros(ir.Type(INT64, (1,))), axis=0)
    edges = ops.where(ops.iota(size=edges.shape[0]) < axes.length(starts.dims[0]), edges, size)
    first, stop = (ir.slice_axis(edges, 0, shift, edges.shape[0] - 1) for shift in (0, 1))

    if (combine := folds.combiner(function, x.dtype)) is None:
        totals = _segments_in_order(function, rows, first, stop)
    else:
        totals = ir.with_loops(
            partial(_segment_by_segment, combine),
            partial(_segments_together, function, combine),
            *(rows, first, stop, size, ir.index(axes.length(starts.dims[0]))),
        )
    dims = (*x.dims[1 : axis + 1], starts.dims[0], *x.dims[axis + 1 :])
    return folds.for_out(new_array(ir.move_axis(totals, 0, axis), dims), out)


def _segment_by_segment(
    combine: ir.Op, rows: Value, first: Value, stop: Value, _: Value, count: Value
) -> Value:
    """Each trip reduces a slice, at the cost of its length."""
    if not rows.type.size or not first.type.size:
        return ops.gather(rows, first)
    first, stop = (axes.cut_to(x, (axes.Extent(x.shape[0], count),)) for x in (first, stop))
    steps, corner = (1,) * rows.ndim, [ir.index(0)] * (rows.ndim - 1)
    nothing = ir.full(rows.type, ops.neutral(combine, rows.dtype))

    def step(trip: Value, totals: Value) -> list[Value]:
        start, end = ops.gather(first, trip), ops.gather(stop, trip)
        start = ops.minimum(ops.maximum(start, 0), rows.shape[0])
        inside = ir.positions(rows.shape, 0) < ops.maximum(end - start, 1)
        segment = ops.window(rows, start, *corner, shape=rows.shape, steps=steps, overhang=True)
        total = continued(ops.where(inside, segment, nothing), combine, (0,))
        total = ir.reshape_to(total, (1, *total.shape))
        return [ops.update(totals, total, trip, *corner, steps=steps, overhang=False)]

    empty = ir.unspecified(ir.Type(rows.dtype, (*first.shape, *rows.shape[1:])))
    return ir.repeat(ops.minimum(count, first.shape[0]), step, [empty])[0]


def _segments_together(
    function: np.ufunc,
    combine: ir.Op,
    rows: Value,
    first: Value,
    stop: Value,
    size: Value,
    _: Value,
) -> Value:
    return ir.cond(
        ops.reduce(first <= stop, combine=ops.bitwise_and, axes=(0,)),
        lambda: [_segments_at_once(combine, rows, first, size)],
        lambda: [_segments_in_order(function, rows, first, stop)],
    )[0]


def _segments_in_order(function: np.ufunc, rows: Value, first: Value, stop: Value) -> Value:
    """Every segment takes in one more row on each trip."""

    def step(trip: Value, totals: Value) -> list[Value]:
        position = first + (trip + 1)
        inside = ir.reshape_to(position < stop, (*first.shape, *[1] * (rows.ndim - 1)))
        more = ufuncs.closed(function, totals, ops.gather(rows, position))
        return [ops.where(inside, more, totals)]

    longest = ops.reduce(stop - first, combine=ops.maximum, axes=(0,))
    trips = ops.minimum(ops.maximum(longest, 1) - 1, rows.shape[0])
    return ir.repeat(trips, step, [ops.gather(rows, first)])[0]


def _segments_at_once(combine: ir.Op, rows: Value, first: Value, size: Value) -> Value:
    """For segments that do not overlap: each row that does not open one is added to its own."""
    positions = ops.iota(size=rows.shape[0])
    none, ones = ir.zeros(positions.type), ir.full(first.type, 1)
    # The starts that are padding all lie at the end, where their updates would queue up.
    opened = ops.scatter(
        none, ones, ops.where(first < size, first, -1), combine=ops.add, unique=False
    )
    segment = ops.scan(opened, combine=ops.add, axis=0) - 1
    segment = ops.where(ops.equal(opened, 0) & (positions < size), segment, -1)
    wide = ir.astype(rows, FLOAT32) if rows.dtype in HALVES else rows
    totals = ops.scatter(ops.gather(wide, first), wide, segment, combine=combine, unique=False)
    return ir.astype(totals, rows.dtype)


def outer(function: np.ufunc, a: Array, b: Array, **options: Any) -> Any:
    _require_binary(function, "outer")
    a, b = (x if since("2.6") and dtypes.is_python(x) else operations.asarray(x) for x in (a, b))
    if rank := getattr(a, "ndim", 0) and getattr(b, "ndim", 0):
        a = arranging.reshape(a, (*a.dims, *[1] * rank))
    return ufuncs.call(function, a, b, **options)


def at(function: np.ufunc, a: Array, indices: Any, *others: Array) -> None:
    if isinstance(a, np.ndarray):
        raise unsupported(f"`{function.__name__}.at` on an array made outside compiled code")
    if not isinstance(a, Tracer) or a.kind is not Kind.ARRAY:
        raise TypeError("first operand must be array")
    if function.nout != 1 or function.nin != 1 + len(others):
        raise ValueError(f"`{function.__name__}.at` needs {function.nin} operands and one result")
    operands = [a, *map(operations.asarray, others)]
    *taken, given = dtypes.loop_dtypes(function, [x.dtype for x in operands], None, "unsafe")
    if function is np.subtract and kind(given) in "fc":
        function, operands[1] = np.add, -operations.asarray(operands[1], given)
    combine = folds.combiner(function, a.dtype)
    # Narrowing before combining, not after, changes only how floats round: integers wrap alike.
    narrows = kind(given) == kind(a.dtype) and (
        kind(given) in "fc" or combine not in (ops.maximum, ops.minimum)
    )
    if combine is not None and (given == a.dtype or narrows):
        indexing.setitem(a, indices, operands[1], combine)
    else:
        _one_at_a_time(function, a, indices, operands[1:], taken, given)


def _one_at_a_time(
    function: np.ufunc,
    a: Tracer,
    indices: Any,
    others: list[Tracer],
    taken: list[np.dtype],
    given: np.dtype,
) -> None:
    shape = axes.padded(a.dims)
    numbering = new_array(ir.reshape_to(ops.iota(size=a.value.type.size), shape), a.dims)
    places = numbering[indices]
    others = [
        flat(arranging.broadcast_to(operations.asarray(x, taken[1]), places.dims)) for x in others
    ]
    ufuncs.check_operands(function, operations.asarray(a, taken[0]), *others)
    places = flat(places)
    positions, rest = places.value, [x.value for x in others]

    def step(trip: Value, contents: Value) -> list[Value]:
        place = ir.reshape_to(ir.slice_axis(positions, 0, trip, 1), ())
        old = ir.astype(ir.slice_axis(contents, 0, place, 1), taken[0])
        (new,) = ufuncs.compute(function, old, *(ir.slice_axis(x, 0, trip, 1) for x in rest))
        new = ir.broadcast_to(ir.astype(ir.astype(new, given), a.dtype), (1,))
        return [ir.update_axis(contents, new, 0, place)]

    if positions.type.size and 0 not in shape:
        contents = ir.reshape_to(a.value, (a.value.type.size,))
        a.store(ir.reshape_to(ir.repeat(axes.length(places.dims[0]), step, [contents])[0], shape))


_storing("reduce", folds.fold)
_storing("accumulate", folds.accumulate)
_storing("reduceat", reduceat)
UFUNC_METHODS.update(outer=outer, at=at)
