"""Keeping attention whole in reverse mode and in a batch. Anything else goes through its body."""

from __future__ import annotations

from collections.abc import Sequence

from rlx import ir
from rlx.ir import Node, Value, attention
from rlx.transforms.batch_rules import Operand
from rlx.transforms.batching import Batch
from rlx.transforms.common import Tangent, insert_axes, plus
from rlx.transforms.reverse import Flow, Recorded, record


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
    if batch.active:
        return batch.run(node.attrs["body"], [x.value for x in operands])
    tag = node.attrs["tag"]
    values = [x.spread(batch.size) for x in operands[: attention.FIRST_MASK[tag]]]
    masks = [x if batched else insert_axes(x, [0]) for x, batched in operands[len(values) :]]
    return attention.CALLS[tag](*values, *masks, form=node.attrs["form"])
