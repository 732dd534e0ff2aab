"""Where the true elements of a mask are."""

from __future__ import annotations

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import BOOL, INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.extremes import assume_positions
from rlx.trace.arrays.operations import masked
from rlx.trace.arrays.tracer import Tracer, lift, new_array

#: How much work `nonzero` spends on a mask that follows from constants, so that its result has a
#: fixed size and is not ragged.
CONSTANT_MASK_EFFORT = 1 << 26


def nonzero(x: Tracer) -> tuple[Tracer, ...]:
    """The indices of the true elements, one ragged array for each axis."""
    flags = ir.astype(masked(x, 0), BOOL)
    if (known := ir.known(flags, CONSTANT_MASK_EFFORT)) is not None:
        return tuple(lift(np.ascontiguousarray(found)) for found in np.nonzero(known))
    shape, size = flags.shape, flags.type.size
    # A running count gives each true element its place. The false ones go out of range.
    # `passes/masks.py` looks for just this spelling.
    flags = ir.reshape_to(flags, (size,))
    ones = ir.astype(flags, INT64)
    count = axes.extent(ops.reduce(ones, combine=ops.add, axes=(0,)), size)
    places = ops.where(flags, ops.scan(ones, combine=ops.add, axis=0) - 1, size)
    start = ir.unspecified(ones.type) if axes.is_ragged(x.dims) else ir.zeros(ones.type)
    flat = ops.scatter(start, ops.iota(size=size), places, combine=None, unique=True)
    integers.assume(flat, 0, max(size - 1, 0))
    strides = views.dense_strides(shape)
    found = [flat] if x.ndim == 1 else [flat // step % n for step, n in zip(strides, shape)]
    found = [assume_positions(value, (count,), dim) for value, dim in zip(found, x.dims)]
    return tuple(new_array(value, (count,)) for value in found)
