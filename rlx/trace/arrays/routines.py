"""Work on tracers that a CPU leaves to a library's own code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlx import ir
from rlx.ir import Value, integers
from rlx.passes.corners import on_corners
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.arrays.dims import Dims, Extent
from rlx.trace.arrays.tracer import Tracer, new_array, result


def with_routine(
    routine: Callable[..., Any], compute: Callable[..., Any], *operands: Tracer, dims: Dims = ()
) -> Tracer:
    """`compute(*operands)`, in whose place a CPU runs `routine(result, *operands)`.

    `compute` must make no run-time check. A ragged result needs its `dims`, and the routine gets
    no padding.
    """
    shapes = dims, *(x.dims for x in operands)
    corners = [{i: x.length for i, x in enumerate(y) if isinstance(x, Extent)} for y in shapes]
    lengths = [*dict.fromkeys(x for corner in corners for x in corner.values())]
    # An argument is handed over where it lies. Of anything else, only what exists is stored.
    values = [axes.without_padding(x.value, x.dims) for x in operands]

    def on_values(*inputs: Value) -> Value:
        inner = dict(zip(lengths, inputs[len(operands) :]))
        for old, new in inner.items():
            integers.assume(new, *integers.bounds(old))

        def moved(dims: Dims) -> Dims:
            return tuple(
                Extent(x.bound, inner[x.length]) if isinstance(x, Extent) else x for x in dims
            )

        found = operations.asarray(compute(*map(result, inputs, map(moved, shapes[1:]))))
        return axes.fit(found.value, found.dims, dims) if lengths else found.value

    if not lengths:
        return new_array(ir.with_routine(routine, on_values, *values))
    return new_array(on_corners(routine, lambda *x: [on_values(*x)], values, corners)[0], dims)
