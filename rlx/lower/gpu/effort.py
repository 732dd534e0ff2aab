"""How much a kernel has to move and to multiply, against which its time can be judged."""

from __future__ import annotations

import math
from collections import Counter

from rlx.lower.gpu.schedule import Gemm
from rlx.lower.nests import costs
from rlx.lower.nests.plan import Nest, Template
from rlx.lower.nests.scalars import TRUE, Dot, Load
from rlx.lower.nests.terms import Buffer, walk

#: How many products of a query and a key, and of a weight and a value, each kernel makes.
_ATTENTION_PRODUCTS = {"attention": (1, 1), "attention_queries": (2, 1), "attention_keys": (2, 2)}


def traffic(step: Nest | Template) -> int:
    """The bytes read and written, counting each once however often it is read."""
    if isinstance(step, Nest):
        read, written = step.terms, [Load(x.buffer, x.offset, TRUE) for x in step.stores]
    else:
        read, written = [*step.operands.values()], [*step.results.values()]
    return _touched([x for x in walk(read) if isinstance(x, Load)]) + _touched(written)


def _touched(accesses: list[Load]) -> int:
    sizes: Counter[Buffer] = Counter()
    for access in accesses:
        sizes[access.buffer] += costs.footprint(access)
    return sum(min(size, buffer.type.nbytes) for buffer, size in sizes.items())


def flops(step: Nest | Template) -> int:
    """The floating-point operations of the matrix products."""
    if isinstance(step, Nest):
        depth = sum(x.depths[0].size for x in walk(step.terms) if isinstance(x, Dot))
        return 2 * step.space.size * depth
    if isinstance(gemm := step.details, Gemm):
        return 2 * gemm.batches * gemm.rows * gemm.columns * gemm.depth
    *rows, depth = step.shapes["q"]
    *_, keys, features = step.shapes["v"]
    with_keys, with_values = _ATTENTION_PRODUCTS[step.name]
    full = 2 * math.prod(rows) * keys * (with_keys * depth + with_values * features)
    return full if step.details.diagonal is None else full // 2
