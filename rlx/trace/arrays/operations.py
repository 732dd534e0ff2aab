"""The operations on tracers that NumPy's functions are written over.

They follow views, memory order and ragged lengths, so whatever is composed of them does too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.ir.types import BOOL, FLOAT32, HALVES, INT64, kind, limits
from rlx.trace.arrays import arranging, dtypes, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim, Dims
from rlx.trace.arrays.extremes import assume_positions
from rlx.trace.arrays.tracer import Kind, Tracer, lift, new_array, number, result, supported_dtype
from rlx.trace.core.containers import refuse_array_like
from rlx.trace.core.coverage import Uncovered, members_of
from rlx.trace.core.handles import Handle
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import refuse_growing_list
from rlx.trace.core.runtime_errors import check, refuse_unless


class TracedRange:
    """A `range` with traced ends, which NumPy takes for an array."""

    as_array: Callable[[], Tracer]


def has_tracer(x: Any) -> bool:
    """Whether `x`, or anything in its lists and tuples, is traced."""
    if isinstance(x, list | tuple):
        refuse_growing_list(x)
        return any(map(has_tracer, x))
    return isinstance(x, Tracer | Either | TracedRange)


def asarray(x: Any, dtype: Any = None) -> Tracer:
    """Anything array-like as a tracer that is not a Python number. It may be a NumPy scalar."""
    dtype = None if dtype is None else supported_dtype(dtype)
    if isinstance(x, Either):
        return _collapsed(x, dtype)
    if isinstance(x, Tracer):
        if x.kind is Kind.PYTHON:
            unchanged = dtype is None or dtype == x.dtype
            return Tracer(x.storage, x.map, Kind.SCALAR) if unchanged else result(convert(x, dtype))
        return x if dtype is None or dtype == x.dtype else astype(x, dtype)
    if isinstance(x, TracedRange):
        values = x.as_array()
        if dtype is None:
            what = "This range is empty, and NumPy would make an array of floats of it."
            refuse_unless(ir.index(axes.length(values.dims[0])) > 0, what, "Use `np.arange`.")
        return asarray(values, dtype)
    if isinstance(x, Handle):
        return Handle.as_array(x, dtype)
    if not has_tracer(x):
        refuse_array_like(x)
        if members_of(x) is not None:
            raise Uncovered(f"A `{type(x).__name__}` is not an array.", hint="Use its methods.")
        if isinstance(x, np.ma.MaskedArray | np.matrix):
            raise TraceError(f"`{type(x).__name__}` is not supported.", hint="Use plain arrays.")
        array = np.asarray(x, dtype)
        supported_dtype(array.dtype)
        return lift(array if array.ndim or isinstance(x, np.ndarray) else array[()])
    if dtype is None and any(isinstance(item, Either) for item in x):
        dtype = _common_dtype(x)
    parts = [asarray(item if dtype is None else as_assigned(item, dtype), dtype) for item in x]
    if len({axes.padded(part.dims) for part in parts}) > 1 and not any(
        axes.is_ragged(part.dims) for part in parts
    ):
        raise ValueError("setting an array element with a sequence: the shape is inhomogeneous")
    return arranging.stack(parts)


def _common_dtype(items: Sequence[Any]) -> np.dtype:
    """The dtype of an array made of `items`, whose own dtypes may depend on the path taken.

    It is the widest of those. A call on whose path NumPy would give a narrower one is refused.
    """
    dtype = dtypes.promote(*(asarray(x).dtype for item in items for x in options_of(item)))
    widest = [
        item.holds(lambda x: asarray(x).dtype == dtype)
        if isinstance(item, Either)
        else ir.constant(asarray(item).dtype == dtype)
        for item in items
    ]
    if ir.TRUE not in widest:
        refuse_unless(
            functools.reduce(ops.bitwise_or, widest),
            f"On some paths this array is of dtype {dtype}, and on the path taken it is not.",
            "Start the variable with the type that it ends with: `0.0`, say, rather than `0`.",
        )
    return dtype


def _collapsed(x: Either, dtype: np.dtype | None) -> Tracer:
    """One array for a value whose options are numbers or arrays of one shape."""
    options = options_of(x)
    if not all(isinstance(option, Tracer | np.generic | int | float) for option in options):
        x.refuse()
    if len({dims := asarray(option).dims for option in options}) > 1:
        x.refuse()
    dtype = _common_dtype([x]) if dtype is None else dtype
    if x.merged and x.merged.dtype == dtype:
        return result(x.merged)
    return result(x.select(lambda option: ir.astype(asarray(option).value, dtype)), dims)


def convert(x: Any, dtype: np.dtype) -> ir.Value:
    """The contents of a tracer or a number in `dtype`. A Python int must fit in it."""
    if not isinstance(x, Tracer):
        return ir.constant(x, dtype)
    value = x.value
    if x.kind is Kind.PYTHON and kind(x.dtype) == "c" and kind(dtype) not in "bc":
        raise TypeError(f"can't convert complex to {dtype}")
    if x.kind is Kind.PYTHON and kind(dtype) in "iu" and x.dtype != BOOL:
        value = to_integer(value)
        (low, high), (least, greatest) = limits(dtype), integers.bounds(value)
        if least < low or greatest > high:
            message = f"Python integer {{}} out of bounds for {dtype}"
            fits = (value >= low) & (value <= min(high, greatest))
            check(fits, lambda n: OverflowError(message.format(n)), value)
    return ir.astype(value, dtype)


def as_assigned(x: Any, dtype: np.dtype) -> Any:
    """`x`, about to be stored in an array of `dtype`.

    NumPy stores a scalar in a signed integer array by way of a Python int. So one that does not fit
    raises, where a cast would wrap around.
    """
    scalar = isinstance(x, Tracer) and x.kind is Kind.SCALAR and kind(x.dtype) in "iuf"
    if not scalar or kind(dtype) != "i" or np.can_cast(x.dtype, dtype):
        return x
    return number(to_integer(x.value))


def to_integer(value: ir.Value) -> ir.Value:
    """A real scalar as Python's `int` makes it."""
    if kind(value.dtype) == "f":
        value = ir.astype(value, np.dtype(np.float64))
        check(ops.equal(value, value), lambda: ValueError("cannot convert float NaN to integer"))
        size = ops.absolute(value)
        check(size < math.inf, lambda: OverflowError("cannot convert float infinity to integer"))
        require_64_bits(size < 2.0**63)
    elif value.dtype == np.uint64:
        require_64_bits(value <= limits(INT64)[1])
    return ir.astype(value, INT64)


def require_64_bits(ok: ir.Value) -> None:
    refuse_unless(
        ok,
        "A Python int that is computed at run time does not fit in 64 bits.",
        "Use floats, or NumPy integers, which wrap around.",
    )


def pointwise(function: Callable[..., Any], *operands: Any, dtypes: Sequence[Any] = ()) -> Any:
    """Broadcast the operands and apply `function` to their values, each first made of its dtype.

    `function` returns a value or a tuple of them, and this returns tracers to match.
    """
    wanted = dtypes or [None] * len(operands)
    tracers = [asarray(x, dtype) for x, dtype in zip(operands, wanted, strict=True)]
    dims = axes.broadcast_dims(*(x.dims for x in tracers))
    shape = axes.padded(dims)
    # The memory order follows the operands as given: a ufunc casts without making a copy.
    given = (x if isinstance(x, Tracer) else cast for x, cast in zip(operands, tracers))
    strides = views.kept_strides(shape, (x.map for x in given))
    values = function(*(axes.fit(x.value, x.dims, dims) for x in tracers))
    if isinstance(values, tuple):
        return tuple(result(ir.broadcast_to(x, shape), dims, strides) for x in values)
    return result(ir.broadcast_to(values, shape), dims, strides)


def check_all(ok: Any, make: Callable[[], BaseException]) -> None:
    """Raise `make()` when the program runs, unless all of the array `ok` is true."""
    check(masked(asarray(ok), True), make)


def truth(x: Any) -> ir.Value | bool:
    """Python's `bool(x)` for a tracer or an ordinary object; a boolean scalar if not known."""
    if not isinstance(x, Tracer):
        return bool(x)
    message = (
        "The truth value of an array with more than one element, or none, is ambiguous. "
        "Use a.any() or a.all()"
    )
    if x.ndim:
        check_all(x.size == 1, lambda: ValueError(message))
        x = x[(0,) * x.ndim]
    outcome = number(ir.astype(x.value, BOOL))
    return outcome.value if isinstance(outcome, Tracer) else outcome


def astype(x: Tracer, dtype: np.dtype) -> Tracer:
    """A copy in `dtype`, of the same kind and memory order."""
    make = new_array if x.kind is Kind.ARRAY else result
    return make(ir.astype(x.value, dtype), x.dims, arranging.strides_like(x, "K", x.dims))


def full(dims: Dims, fill: Any, dtype: np.dtype) -> Tracer:
    return new_array(ir.full(ir.Type(dtype, axes.padded(dims)), fill), dims)


def arange(dim: Dim) -> Tracer:
    """The positions along an axis, as int64."""
    return new_array(ops.iota(size=axes.bound(dim)), (dim,))


def masked(x: Tracer, fill: Any, along: Iterable[int] | None = None) -> ir.Value:
    """The contents with `fill` in the padding of the ragged axes, or of those among `along`."""
    inside = axes.mask(x.dims, along)
    return x.value if inside is None else ops.where(inside, x.value, ir.constant(fill, x.dtype))


def to_pick_from(x: Tracer) -> ir.Value:
    """The contents for a gather, which would make all the padding seem to be needed."""
    value = x.value
    is_cut = value.op is ops.where and ir.is_unspecified(value.inputs[2])
    return value if is_cut or axes.is_stored(value) else masked(x, 0)


def static(x: Tracer, function: str) -> ir.Value:
    """The contents of an array that `function` cannot take if it is ragged."""
    if axes.is_ragged(x.dims):
        raise Uncovered(
            f"`{function}` cannot take an array whose size depends on the data.",
            hint="Keep the array at its full size, and mask it with `np.where`.",
        )
    return x.value


def logical(combine: ir.Op, dtype: np.dtype) -> ir.Op:
    """Booleans add as `or` and multiply as `and`."""
    on_booleans: dict[ir.Op, ir.Op] = {ops.add: ops.bitwise_or, ops.multiply: ops.bitwise_and}
    return on_booleans.get(combine, combine) if dtype == BOOL else combine


def reduce(x: Tracer, combine: ir.Op, along: Sequence[int], keepdims: bool = False) -> Tracer:
    """Combine the elements along some axes, in `x`'s dtype. No elements give the identity."""
    combine, along = logical(combine, x.dtype), tuple(sorted(along))
    value = masked(x, ops.identity(combine, x.dtype), along)
    if along:
        value = ops.reduce(value, combine=combine, axes=along)
    dims = tuple(1 if a in along else d for a, d in enumerate(x.dims) if keepdims or a not in along)
    return result(ir.reshape_to(value, axes.padded(dims)), dims)


def scan(x: Tracer, combine: ir.Op, axis: int) -> Tracer:
    """Running results along an axis, in `x`'s dtype."""
    combine = logical(combine, x.dtype)
    value = masked(x, ops.identity(combine, x.dtype), [axis])
    return new_array(ops.scan(value, combine=combine, axis=axis), x.dims)


def padded_to_sort(x: Tracer, axis: int) -> ir.Value:
    """The contents of a real array, with padding that comes last along `axis`."""
    rows = masked(x, 0, (i for i in range(x.ndim) if i != axis))
    return masked(result(rows, x.dims), ops.sorts_last(x.dtype), [axis])


def argsort(x: Tracer, axis: int) -> Tracer:
    """The stable order along an axis of a real array."""
    order = ops.argsort(ir.move_axis(padded_to_sort(x, axis), axis, -1))
    return new_array(assume_positions(ir.move_axis(order, -1, axis), x.dims, x.dims[axis]), x.dims)


def matmul(a: Tracer, b: Tracer) -> Tracer:
    """`a @ b`, for arrays of one dtype and two or more axes."""
    if a.dtype == BOOL:
        return astype(matmul(astype(a, FLOAT32), astype(b, FLOAT32)), BOOL)
    shapes = f"shapes {axes.describe(a.dims)} and {axes.describe(b.dims)}"
    inner = axes.agree(
        a.dims[-1], b.dims[-2], f"matmul: mismatch in the core dimension of {shapes}"
    )
    batch = axes.broadcast_dims(a.dims[:-2], b.dims[:-2])
    dims = (*batch, a.dims[-2], b.dims[-1])
    # Zeros in all the padding, so that none of it can reach a gradient either.
    left = axes.fit(masked(a, 0), a.dims, (*batch, dims[-2], inner))
    if b.ndim == 2:  # One tall product instead of many that share their right operand.
        left, batch = ir.reshape_to(left, (math.prod(left.shape[:-1]), left.shape[-1])), ()
    right = axes.fit(masked(b, 0), b.dims, (*batch, inner, dims[-1]))
    return new_array(ir.reshape_to(left @ right, axes.padded(dims)), dims)


def widened(x: Tracer) -> Tracer:
    """Half precision as float32, in which it accumulates."""
    return astype(x, FLOAT32) if x.dtype in HALVES else x
