"""Leaving work on ragged arrays to a library, which then sees only the elements that exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rlx import ir
from rlx.ir import Value, integers, ops
from rlx.ir.types import HALVES
from rlx.trace.arrays.dims import Dims, Extent
from rlx.trace.arrays.tracer import Tracer, new_array

#: Work on no more elements than this along an axis is done in generated code, padding and all.
MAX_SHORT_BOUND = 16


def at_their_lengths(
    routine: Callable[..., object],
    compute: Callable[..., Sequence[Tracer]],
    *operands: Tracer,
) -> Sequence[Tracer]:
    """`compute(*operands)`, for which a CPU runs `routine(*results, *operands)` if they are ragged.

    `compute` must make no run-time check, and its results have only the operands' ragged axes.
    """
    extents = [*dict.fromkeys(y for x in operands for y in x.dims if isinstance(y, Extent))]
    is_long = any(x.bound > MAX_SHORT_BOUND for x in extents)
    if not is_long or any(x.dtype in HALVES for x in operands):
        return compute(*operands)
    #: Those of the results and then of the operands, each ragged axis as its number in a list.
    shapes: list[list[int | list[int]]] = []

    def numbered(dims: Dims, among: Sequence[Extent]) -> list[int | list[int]]:
        return [[among.index(x)] if isinstance(x, Extent) else x for x in dims]

    def dims_of(shape: Sequence[int | list[int]], among: Sequence[Extent]) -> Dims:
        return tuple(x if isinstance(x, int) else among[x[0]] for x in shape)

    def body(*inputs: Value) -> list[Value]:
        lengths = zip(extents, inputs[len(operands) :])
        inner = [Extent(x.bound, integers.assume(y, 0, x.bound)) for x, y in lengths]
        given = [numbered(x.dims, extents) for x in operands]
        results = compute(*(new_array(x, dims_of(y, inner)) for x, y in zip(inputs, given)))
        shapes.extend([*(numbered(x.dims, inner) for x in results), *given])
        return [x.value for x in results]

    # This outlives the trace, so it holds none of its values.
    def on_parts(*arrays: np.ndarray) -> None:
        lengths = arrays[len(shapes) :]
        ends = ([x if isinstance(x, int) else int(lengths[x[0]]) for x in y] for y in shapes)
        routine(*(x[tuple(map(slice, end))] for x, end in zip(arrays, ends)))

    values = [*(x.value for x in operands), *(x.length for x in extents)]
    graph = ir.build(body, [x.type for x in values])
    details = {"routine": on_parts, "pointwise": False, "slices": True}
    found = ops.call.bind(*values, body=graph, tag=ops.ROUTINE, **details)
    return [new_array(x, dims_of(shape, extents)) for x, shape in zip(found, shapes)]
