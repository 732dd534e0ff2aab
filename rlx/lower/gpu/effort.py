"""The arithmetic of attention kernels and of cuBLAS calls, against which their time is judged."""

from __future__ import annotations

import math

from rlx.lower.gpu.schedule import Gemm
from rlx.lower.nests import effort
from rlx.lower.nests.plan import Nest, Template

#: How many products of a query and a key, and of a weight and a value, each kernel makes.
_ATTENTION_PRODUCTS = {"attention": (1, 1), "attention_queries": (2, 1), "attention_keys": (2, 2)}


def flops(step: Nest | Template) -> int:
    """The floating-point operations of the matrix products."""
    if isinstance(step, Nest):
        return effort.flops(step)
    if isinstance(gemm := step.details, Gemm):
        return 2 * gemm.batches * gemm.rows * gemm.columns * gemm.depth
    if step.name not in _ATTENTION_PRODUCTS:
        return 0
    *rows, depth = step.shapes["q"]
    *_, keys, features = step.shapes["v"]
    with_keys, with_values = _ATTENTION_PRODUCTS[step.name]
    full = 2 * math.prod(rows) * keys * (with_keys * depth + with_values * features)
    return full if step.details.diagonal is None else full // 2
