"""Scatters whose rounding does not depend on the order in which threads reach memory."""

from __future__ import annotations

from rlx import ir
from rlx.ir import Graph, Op, Value, ops
from rlx.ir.types import FLOAT32, HALVES, kind
from rlx.passes.expand import flat_places
from rlx.passes.rewrite import Replacement, rewrite, rewrites


def scatter_in_order(graph: Graph) -> Graph:
    """Add up the floats that go to the same place first, so that each place gets one store."""
    return rewrite(graph, [_sum_duplicates_first])


@rewrites(ops.scatter)
def _sum_duplicates_first(
    x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    count = indices[0].type.size
    if unique or combine is not ops.add or kind(x.dtype) not in "fc" or count <= 1:
        return None
    places = flat_places(x.shape, indices)
    order, row = ops.argsort(places), x.shape[len(indices) :]
    places, wide = ops.gather(places, order), FLOAT32 if x.dtype in HALVES else x.dtype
    sums = ir.astype(ops.gather(ir.reshape_to(new, (count, *row)), order), wide)

    # Each pass doubles how far back the sums reach, within their run of equal places.
    position = ops.iota(size=count)
    for level in range((count - 1).bit_length()):
        earlier = position - (1 << level)
        joins = (earlier >= 0) & ops.equal(ops.gather(places, earlier), places)
        joins = ir.reshape_to(joins, (count, *[1] * len(row)))
        sums = ops.where(joins, ops.gather(sums, earlier) + sums, sums)

    is_last = ops.equal(position, count - 1) | ops.not_equal(
        ops.gather(places, position + 1), places
    )
    first, *rest = (ops.gather(ir.reshape_to(index, (count,)), order) for index in indices)
    targets = ops.where(is_last, first, -1), *rest
    stored = ir.astype(ir.astype(ops.gather(x, *targets), wide) + sums, x.dtype)
    return ops.scatter(x, stored, *targets, combine=None, unique=True)
