"""Where the true elements of a mask are."""

from __future__ import annotations

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import BOOL, INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.operations import masked
from rlx.trace.arrays.tracer import Tracer, lift, new_array

#: How much work `nonzero` spends on a mask that follows from constants, so that its result has a
#: fixed size and is not ragged.
CONSTANT_MASK_EFFORT = 1 << 26
#: Ragged rows with this much room are counted one by one, so that their padding takes no work.
LONG_ROW = 32


def nonzero(x: Tracer) -> tuple[Tracer, ...]:
    """The indices of the true elements, one ragged array for each axis."""
    flags = ir.astype(masked(x, 0), BOOL)
    if (known := ir.known(flags, CONSTANT_MASK_EFFORT)) is not None:
        return tuple(lift(np.ascontiguousarray(found)) for found in np.nonzero(known))
    shape, size = flags.shape, flags.type.size
    by_rows = size and x.ndim > 1 and axes.is_ragged(x.dims[-1:]) and shape[-1] >= LONG_ROW
    flags = flags if by_rows else ir.reshape_to(flags, (size,))
    # A running count gives each true element its place. The false ones go out of range.
    total, running = _counts(ir.astype(flags, INT64), x.dims if by_rows else (size,))
    places = ops.where(flags, running - 1, size)
    start = (ir.unspecified if axes.is_ragged(x.dims) else ir.zeros)(ir.Type(INT64, (size,)))
    numbers = ir.reshape_to(ops.iota(size=size), flags.shape)
    flat = ops.scatter(start, numbers, places, combine=None, unique=True)
    integers.assume(flat, 0, max(size - 1, 0))
    count, strides = axes.extent(total, size), views.dense_strides(shape)
    found = [flat] if x.ndim == 1 else [flat // step % n for step, n in zip(strides, shape)]
    return tuple(new_array(value, (count,)) for value in found)


def _counts(ones: ir.Value, dims: axes.Dims) -> tuple[ir.Value, ir.Value]:
    """The sum of all, and the running sums in row-major order."""
    totals = ops.reduce(ones, combine=ops.add, axes=(ones.ndim - 1,))
    running = ops.scan(ones, combine=ops.add, axis=ones.ndim - 1)
    if not totals.ndim:
        return totals, running
    rows = ir.reshape_to(masked(new_array(totals, dims[:-1]), 0), (totals.type.size,))
    total, ends = _counts(rows, rows.shape)
    return total, running + ir.reshape_to(ends - rows, (*totals.shape, 1))
