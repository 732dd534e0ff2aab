"""Attention in reverse mode and in a batch: keeping it whole, and its padding rows out of it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Node, Value, attention, ops
from rlx.ir.types import INT64
from rlx.transforms.batch_rules import Operand
from rlx.transforms.batching import Batch
from rlx.transforms.common import Tangent, insert_axes, plus
from rlx.transforms.reverse import Flow, Recorded, record, record_primitive

#: How many values behind the operand of a product are searched for a softmax and a mask.
_SEARCHED = 64
#: A mask with more elements than this is not worked out.
_KNOWN_SIZE = 1 << 24
_LAYOUT = (ops.broadcast, ops.reshape, ops.permute, ops.cast)


def record_attention(node: Node, operands: Sequence[Value], flow: Flow) -> Recorded:
    # A bias has a cotangent as large as the scores, and the log-sum-exp has one at higher orders.
    if any(flow.wanted[3:]) or any(flow.seeded[1:]):
        return record(node.attrs["body"], operands, flow)
    results = ir.copy_node(node, operands)

    def pullback(cotangents: Sequence[Tangent], totals: Sequence[Tangent]) -> list[Tangent]:
        assert cotangents[0]
        given = (*operands[:3], *results, cotangents[0], *operands[3:])
        parts = attention.backward(*given, form=node.attrs["form"])
        return [plus(totals[i], parts[i]) if x else None for i, x in enumerate(flow.wanted)]

    return results, pullback


def batch_attention(batch: Batch, node: Node, operands: Sequence[Operand]) -> Sequence[Value]:
    """The batch is one more leading axis, unless idle elements must be kept out of gradients."""
    lengths = [x for x in operands if x.value.dtype == INT64]
    if (batch.active and not batch.length) or any(batched for _, batched in lengths):
        return batch.run(node.attrs["body"], [x.value for x in operands])
    tag = node.attrs["tag"]
    values = [x.spread(batch.size) for x in operands[: attention.FIRST_MASK[tag]]]
    rest = operands[len(values) : len(operands) - len(lengths)]
    masks = [x if batched else insert_axes(x, [0]) for x, batched in rest]
    ends = [x.value for x in lengths]
    if batch.length:
        sizes = values[1].shape[-2], *reversed(values[0].shape[1:-1])
        ends += [*map(ir.index, sizes[len(ends) :]), batch.length]
    return attention.CALLS[tag](*values, *masks, *ends, form=node.attrs["form"])


def record_product(node: Node, operands: Sequence[Value], flow: Flow) -> Recorded:
    """A softmax over a row that is all masked gives NaNs, which a product with zero would spread.

    So in attention that is not one call, weights whose results have no cotangent count as zero.
    """
    outputs, plain = record_primitive(node, operands, flow)
    side = next((i for i in (0, 1) if flow.wanted[1 - i] and _may_be_blind(node.inputs[i])), None)
    if side is None:
        return outputs, plain

    def pullback(cotangents: Sequence[Tangent], totals: Sequence[Tangent]) -> Sequence[Tangent]:
        assert cotangents[0]
        given, axis = list(operands), outputs[0].ndim - 1 - side
        used = ops.reduce(ops.not_equal(cotangents[0], 0), combine=ops.bitwise_or, axes=(axis,))
        kept = insert_axes(used, [axis]) | ops.equal(given[side], given[side])
        given[side] = ops.where(kept, given[side], 0)
        return record_primitive(node, given, flow)[1](cotangents, totals)

    return outputs, pullback


def _may_be_blind(weights: Value) -> bool:
    """Whether `weights` are a softmax of scores of which a whole row may be minus infinity."""
    found = [weights]
    for x in found:
        follows = x.op and (x.op.pointwise or x.op in (*_LAYOUT, ops.update, ops.scatter))
        if follows and len(found) < _SEARCHED:
            found += [y for y in dict.fromkeys(x.inputs) if y not in found]
    return {ops.exp, ops.reduce} <= {x.op for x in found} and any(map(_may_hide_a_row, found))


def _may_hide_a_row(scores: Value) -> bool:
    if scores.op in (ops.update, ops.scatter):
        return bool(ir.uniform(scores.inputs[1]) == -np.inf)
    if scores.op is ops.where:
        mask, *arms = scores.inputs
        hides = [ir.uniform(arm) == -np.inf for arm in arms]
        return any(hides) and _may_fill_a_line(mask, hides[0])
    masks = map(_source, scores.inputs) if scores.op is ops.add else ()
    return any(x.ndim > 1 and not x.node and _may_fill_a_line(x, -np.inf) for x in masks)


def _source(x: Value) -> Value:
    return _source(x.inputs[0]) if x.op in _LAYOUT else x


def _may_fill_a_line(mask: Value, hiding: float) -> bool:
    if (known := ir.known(_source(mask), _KNOWN_SIZE)) is None:
        return True
    hidden = np.atleast_2d(known == hiding)
    return bool(hidden.all(-1).any() or hidden.all(-2).any())
