"""A CPU, as the planner sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rlx.ir import OPS, Node, ops
from rlx.lower.cpu import host
from rlx.lower.nests.block import Block
from rlx.lower.nests.lowering import lower_control
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Term
from rlx.passes.fourier import transform


def _lower_loop(block: Block, node: Node) -> Sequence[Term]:
    """A transposed matrix that every trip multiplies by is put in row-major order once."""
    body = node.attrs["body"]
    factors = {x.inputs[1] for x in body.nodes if x.op is ops.matmul}
    for inner, x in list(zip(body.inputs[1:], node.inputs[2:]))[len(node.outputs) :]:
        if inner in factors and x.op is ops.permute and x.type.size:
            block.buffer(x)
    return lower_control(block, node)


CPU = Target(
    # Most arrays come from a cache.
    instructions_per_byte=1,
    instructions_per_kernel=64,
    threads=1,
    elements_per_thread=1 << 10,
    max_scalar_work=32,
    kernel_bound_size=1,
    max_selected_parts=2,
    max_fused_instructions=3000,
    max_unrolled=4,
    max_inline_reduction=0,
    max_accumulated_row=0,
    # Reductions are cut into tasks after they have been fused.
    chunk=lambda space, *_: space.columns,
    # A product copies its operands a block at a time in any case.
    is_streamed=lambda *_: False,
    min_load_of_double_factor=1,
    vector_bytes=16,
    min_swapped_bytes=1 << 12,
    min_recycled_bytes=1 << 14,
    has_counted_loops=True,
    has_atomics=False,
    rules={
        **{
            op: host.lower_call
            for op in (*(x for x in OPS.values() if x.library), transform, ops.argsort, ops.call)
        },
        ops.matmul: host.lower_product,
        ops.while_: _lower_loop,
        ops.host: host.lower_effect,
    },
    streamed=lambda node: (),
)
_lower_product = partial(host.lower_product, least=host.MIN_BLAS_PRODUCT_BESIDE_LOOP)
#: For a function that has both loops and products.
CPU_WITH_LOOPS = replace(CPU, rules={**CPU.rules, ops.matmul: _lower_product})
