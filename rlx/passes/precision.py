"""Matrix products at the lower precision that a user has asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import Error
from rlx.ir import Graph, Value, attention, ops
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, HALVES, kind
from rlx.passes.rewrite import Replacement, rewrite, rewrites

#: The dtype in which each precision multiplies.
PRECISIONS = {"tf32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}


def with_precision(graph: Graph, precision: str | None) -> Graph:
    """Multiply float32 and float64 matrices at `precision`, and accumulate in float32.

    Every value keeps its dtype. None leaves the graph as it is.
    """
    if precision is None:
        return graph
    if precision not in PRECISIONS:
        raise Error(
            f"There is no precision {precision!r}.",
            hint=f"Use one of {', '.join(map(repr, PRECISIONS))}, or None for full precision.",
        )
    narrow = PRECISIONS[precision]
    mode = None if narrow in HALVES else precision

    @rewrites(ops.matmul)
    def narrow_product(a: Value, b: Value, *, dtype: np.dtype, **_: object) -> Replacement:
        if kind(a.dtype) != "f" or a.dtype in HALVES:
            return None
        operands = ir.astype(a, narrow), ir.astype(b, narrow)
        return ir.astype(ops.matmul(*operands, dtype=FLOAT32, precision=mode), dtype)

    @rewrites(ops.call)
    def narrow_attention(*operands: Value, body: Graph, tag: str, **details: Any) -> Replacement:
        if tag not in attention.CALLS:
            return None
        arrays = (x if x.dtype in HALVES else ir.astype(x, narrow) for x in operands[:3])
        form = details["form"]._replace(precision=mode)
        results = attention.CALLS[tag](*arrays, *operands[3:], form=form)
        return [ir.astype(x, old.dtype) for x, old in zip(results, body.outputs)]

    return rewrite(graph, [narrow_product, narrow_attention])
