"""A ufunc's `reduce` and `accumulate`, which all reductions and running totals go through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rlx import ir
from rlx.ir import Value, integers, ops
from rlx.ir.compose import continued
from rlx.ir.types import kind
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array, result, supported_dtype
from rlx.trace.core.known import peek
from rlx.trace.core.runtime_errors import check
from rlx.trace.numpy import ufuncs
from rlx.trace.numpy.registry import Array, as_mask

#: NumPy's mark for an argument that was not given, where None means something else.
MISSING: Any = np._NoValue  # type: ignore[attr-defined]

_COMBINERS: dict[np.ufunc, ir.Op] = {
    **{getattr(np, op.name): op for op in ops.COMBINERS},
    np.logical_and: ops.bitwise_and,
    np.logical_or: ops.bitwise_or,
    np.logical_xor: ops.bitwise_xor,
}
_SKIPPING_NAN = {np.fmax: np.maximum, np.fmin: np.minimum}
_EXTREMES = {*_SKIPPING_NAN, *_SKIPPING_NAN.values()}
_LOGARITHMS = {np.logaddexp: (np.exp, np.log), np.logaddexp2: (np.exp2, np.log2)}


def combiner(function: np.ufunc, dtype: np.dtype) -> ir.Op | None:
    """The op that reduces, scans and scatters as `function` does, if there is one."""
    found = _COMBINERS.get(function)
    if found in (ops.maximum, ops.minimum) and kind(dtype) == "c":
        return None
    return found and operations.logical(found, dtype)


def for_out(x: Array, out: Any, dtype: np.dtype | None = None) -> Tracer:
    """A result in `dtype`; or in that of `out`, which must have its very shape."""
    if not isinstance(out, Tracer):
        return operations.asarray(x, dtype)
    message = f"output has shape {axes.describe(out.dims)}, not {axes.describe(x.dims)}"
    for a, b in zip((out.ndim, *out.dims), (x.ndim, *x.dims)):
        axes.agree(a, b, message)
    return operations.asarray(x, out.dtype)


def require_elements(x: Tracer, along: Sequence[int], message: str) -> None:
    for length in (axes.length(x.dims[axis]) for axis in along):
        if integers.bounds(length)[0] < 1:
            check(ir.index(length) > 0, lambda: ValueError(message))


def operand(function: np.ufunc, array: Array, dtype: Any, out: Any) -> Tracer:
    """The array in the dtype in which NumPy would reduce it."""
    x = operations.asarray(array)

    def rule(types: list[Any]) -> Sequence[np.dtype]:
        given, wanted, stored = types
        return function.resolve_dtypes(
            (stored, given, None), signature=(wanted, None, None), casting="unsafe", reduction=True
        )

    wanted = None if dtype is None else supported_dtype(dtype)
    found = dtypes.as_float16(rule, [x.dtype, wanted, getattr(out, "dtype", None)])
    return operations.asarray(x, found[0])


def fold(
    function: np.ufunc,
    array: Array,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Tracer:
    """`function.reduce`, short of storing to `out`."""
    mask, x = as_mask(where), operand(function, array, dtype, out)
    if isinstance(axis, list):
        raise TypeError("'list' object cannot be interpreted as an integer")
    whole = axis is None or (not x.ndim and axis in (0, -1))
    along = tuple(range(x.ndim)) if whole else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))
    name = function.__name__
    if len(along) > 1 and function.identity is None and function not in _EXTREMES:
        raise ValueError(f"reduction operation {name!r} is not reorderable: give it one axis")
    if starts_with_first := initial is None or (initial is MISSING and function.identity is None):
        if where is not True:
            raise ValueError(f"reduction operation {name!r} needs `initial` to use a `where` mask")
        message = f"zero-size array to reduction operation {name} which has no identity"
        require_elements(x, along, message)
        initial = MISSING
    start = (
        None if initial is MISSING else arranging.reshape(operations.asarray(initial, x.dtype), ())
    )
    mask = None if mask is None else arranging.broadcast_to(mask, x.dims)
    is_continued = function is np.add and kind(x.dtype) in "fc" and along
    if is_continued and (starts_with_first or (start is not None and may_be_minus_zero(start))):
        total = _continued_sum(x, along, mask)
    else:
        total = _in_parallel(function, x, along, mask)
    if total is None:
        total = _in_order(function, x, along, mask, start)
    elif start is not None:
        total = function(total, start)
    dims = tuple(1 if a in along else d for a, d in enumerate(x.dims) if keepdims or a not in along)
    return for_out(result(ir.reshape_to(total.value, axes.padded(dims)), dims), out)


def may_be_minus_zero(x: Tracer) -> bool:
    if kind(x.dtype) not in "fc" or (known := peek(x.value)) is None:
        return kind(x.dtype) in "fc"
    return bool(np.signbit([known.real, known.imag]).any())


def _continued_sum(x: Array, along: tuple[int, ...], mask: Array) -> Tracer:
    """A sum without the zero that NumPy starts from by default."""
    nothing = -np.zeros((), x.dtype)
    x = x if mask is None else np.where(mask, x, nothing)
    dims = tuple(dim for axis, dim in enumerate(x.dims) if axis not in along)
    return result(continued(operations.masked(x, nothing, along), ops.add, along), dims)


def _in_parallel(function: np.ufunc, x: Array, along: Sequence[int], mask: Array) -> Array:
    """The reduction by the IR's own op, or None if the ufunc cannot be written so."""
    if (combine := combiner(function, x.dtype)) is not None:
        x = x if mask is None else np.where(mask, x, ops.identity(combine, x.dtype))
        return operations.reduce(x, combine, along)
    if function in _SKIPPING_NAN and kind(x.dtype) != "c":
        if kind(x.dtype) != "f":
            return _in_parallel(_SKIPPING_NAN[function], x, along, mask)
        present: Array = ~np.isnan(x) if mask is None else ~np.isnan(x) & mask
        extreme = _in_parallel(_SKIPPING_NAN[function], x, along, present)
        return np.where(operations.reduce(present, ops.bitwise_or, along), extreme, np.nan)
    if function in _LOGARITHMS:
        exp, log = _LOGARITHMS[function]
        x = x if mask is None else np.where(mask, x, -np.inf)
        wide = operations.widened(x)
        offset = finite_peak(wide, along)
        total: Array = log(operations.reduce(exp(wide - offset), ops.add, along))
        return operations.asarray(total + arranging.reshape(offset, total.dims), x.dtype)
    return None


def finite_peak(x: Tracer, along: Sequence[int]) -> Array:
    """What to subtract before exponentiating. It cancels in the end, so it has no derivative."""
    peak = operations.pointwise(ops.stop_gradient, operations.reduce(x, ops.maximum, along, True))
    return np.where(np.isfinite(peak), peak, 0)


def merged_first(x: Tracer, along: Sequence[int]) -> Tracer:
    """`x` with the axes `along` as one, in front."""
    moved = arranging.transpose(x, [*along, *(axis for axis in range(x.ndim) if axis not in along)])
    return arranging.reshape(
        moved, (axes.product(moved.dims[: len(along)]), *moved.dims[len(along) :])
    )


def _row(x: Value, position: Value | int) -> Value:
    return ir.reshape_to(ir.slice_axis(x, 0, position, 1), x.shape[1:])


def _in_order(
    function: np.ufunc, x: Tracer, along: Sequence[int], mask: Tracer | None, start: Tracer | None
) -> Tracer:
    """The reduction as a loop over the elements."""
    x = merged_first(x, along)
    if start is None and function.identity is not None:
        start = operations.asarray(function.identity, x.dtype)
    ufuncs.check_operands(function, x, x[1:] if start is None else x)
    rows, skipped = x.value, int(start is None)
    flags = None if mask is None else merged_first(mask, along).value

    def step(trip: Value, total: Value) -> list[Value]:
        new = ufuncs.closed(function, total, _row(rows, trip + skipped))
        return [new if flags is None else ops.where(_row(flags, trip), new, total)]

    total = _row(rows, 0) if start is None else ir.broadcast_to(start.value, rows.shape[1:])
    if rows.shape[0] > skipped:
        (total,) = ir.repeat(axes.length(x.dims[0]) - skipped, step, [total])
    return new_array(total, x.dims[1:])


def accumulate(
    function: np.ufunc, array: Array, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Tracer:
    """`function.accumulate`, short of storing to `out`."""
    x = operand(function, array, dtype, out)
    axis = single_axis(x, axis, "accumulate")
    if (combine := combiner(function, x.dtype)) is not None:
        return for_out(operations.scan(x, combine, axis), out)
    moved = merged_first(x, [axis])
    ufuncs.check_operands(function, moved, moved[1:])
    rows = totals = moved.value

    def step(trip: Value, total: Value, totals: Value) -> list[Value]:
        total = ufuncs.closed(function, total, _row(rows, trip + 1))
        return [total, ir.update_axis(totals, ir.reshape_to(total, (1, *total.shape)), 0, trip + 1)]

    if rows.shape[0] > 1:
        _, totals = ir.repeat(axes.length(moved.dims[0]) - 1, step, [_row(rows, 0), rows])
    return for_out(new_array(ir.move_axis(totals, 0, axis), x.dims), out)


def single_axis(x: Tracer, axis: Any, method: str) -> int:
    if not x.ndim:
        raise TypeError(f"cannot {method} on a scalar")
    along = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    if len(along) != 1:
        raise ValueError(f"{method} does not allow multiple axes")
    return normalize_axis_index(along[0], x.ndim)
