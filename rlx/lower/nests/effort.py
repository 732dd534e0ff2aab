"""How much a kernel has to move and to multiply, against which its time can be judged."""

from __future__ import annotations

from collections import Counter

from rlx.lower.nests import costs
from rlx.lower.nests.plan import Nest, Template
from rlx.lower.nests.scalars import TRUE, Dot, Load
from rlx.lower.nests.terms import Buffer, walk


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


def flops(nest: Nest) -> int:
    """The floating-point operations of the matrix products."""
    dots = (x for x in walk(nest.terms) if isinstance(x, Dot))
    return 2 * sum(nest.space.size // x.parts * x.depths[0].size for x in dots)
