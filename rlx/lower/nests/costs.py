"""What an expression costs, and so whether to store it or to compute it again where it is used."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rlx.ir import ops
from rlx.ir.types import FLOAT64, kind
from rlx.lower.nests.index import Index, Quotient, Remainder, Variable, stride
from rlx.lower.nests.scalars import Apply, Load, Negative, Reduce, narrowest
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Buffer, Term, walk

#: An expression with more terms is stored, which bounds the work of every later rewrite.
MAX_TERMS = 192
#: Work this slight is repeated for any number of elements.
SLIGHT_WORK = 4
#: A second load from an array mostly hits a cache, and costs this fraction of the first.
CACHED_LOAD = 0.25
#: How many more bytes than a value holds may be read to recompute it.
RECOMPUTE_BYTES = 1.25

_CHEAP = {"fma", "cast", "bitcast", "where", "complex", "scale", "absolute", "negative", "invert"}
_CHEAP |= {"subtract", "equal", "not_equal", "less", "less_equal", "left_shift", "right_shift"}
_CHEAP |= {combine.name for combine in ops.COMBINERS}
_DEAR_INSTRUCTIONS = 12
_DOUBLE_PRECISION_FACTOR = 2


def instructions_of(term: Term) -> float:
    if isinstance(term, Reduce):
        return _DEAR_INSTRUCTIONS
    if not isinstance(term, Apply):
        return isinstance(term, Quotient | Remainder)
    count = 1 if term.name in _CHEAP else _DEAR_INSTRUCTIONS
    return count * _DOUBLE_PRECISION_FACTOR if term.dtype == FLOAT64 else count


def instructions(*terms: Term) -> float:
    """Roughly how many it takes to compute `terms` once."""
    return sum(map(instructions_of, walk(terms)))


def work(target: Target, *terms: Term) -> float:
    """Roughly how many instructions one element takes."""
    varying = frozenset().union(*(term.free for term in terms))
    total = 0.0
    for x in walk(terms):
        if x.free & varying:
            total += instructions_of(x)
        else:
            repeats = max(1, math.prod(variable.size for variable in x.free) / target.threads)
            total += instructions_of(x) * repeats / target.elements_per_thread
    return total


def footprint(load: Load) -> int:
    """How many bytes a load touches over all its loop variables."""
    points = math.prod(variable.size for variable in load.offset.free)
    return min(points, load.buffer.length) * load.dtype.itemsize


def loads(*terms: Term) -> list[Load]:
    """The loads that are made for each element, rather than once."""
    return [x for x in walk(terms, lambda x: not x.free) if isinstance(x, Load)]


def traffic(term: Term) -> float:
    """Roughly how many bytes all the elements read."""
    seen: set[Buffer] = set()
    total = 0.0
    for load in loads(term):
        total += footprint(load) * (CACHED_LOAD if load.buffer in seen else 1)
        seen.add(load.buffer)
    return total


def size(term: Term) -> int:
    return len(walk([term]))


def is_worth_sharing(target: Target, term: Term, elements: int) -> bool:
    """Whether a value with several users is cheaper to store than to recompute for each."""
    if elements == 1:
        totals = (x for x in walk([term]) if isinstance(x, Reduce))
        passes = sum(x.variable.size * instructions(x.body) for x in totals)
        repeated = passes / (target.threads * target.elements_per_thread)
        return instructions(term) + repeated > target.max_scalar_work
    # A mask is as good as the numbers it selects among, which its users load anyway.
    stored = narrowest(term).dtype
    width = stored.itemsize if kind(stored) != "b" else 4
    too_slow = work(target, term) > 2 * width * target.instructions_per_byte
    return too_slow or traffic(term) > RECOMPUTE_BYTES * width * elements


def can_repeat(target: Target, term: Term, times: int, kernels: int = 1, size: int = 0) -> bool:
    """Whether evaluating `term` this many times is cheaper than `kernels` to store `size` of it."""
    instructions = work(target, term) + max(len(loads(term)) - 1, 0) * SLIGHT_WORK
    storing = size * term.dtype.itemsize * target.instructions_per_byte
    affordable = kernels * (target.instructions_per_kernel + storing)
    return instructions <= SLIGHT_WORK or instructions * times <= affordable


def is_aligned(term: Term, vector_bytes: int) -> bool:
    """Whether `term` is a load that can be made in whole, aligned vectors."""
    if not isinstance(term, Load):
        return False
    lanes = vector_bytes // term.dtype.itemsize
    along = [x for x in term.offset.free if stride(term.offset, x) == 1]
    for x in walk(term.operands, lambda x: x.free.isdisjoint(along)):
        if isinstance(x, Index):
            sizes = [x.offset, *(w for atom, w in x.weights.items() if atom.free.isdisjoint(along))]
            if any(size % lanes for size in sizes):
                return False
    return any(x.size % lanes == 0 for x in along)


def is_contiguous_across(loaded: Iterable[Load], across: Variable, along: Variable) -> bool:
    """Whether most of the bytes that vary with both variables are adjacent `across`."""
    balance = 0
    for load in loaded:
        if {across, along} <= load.offset.free:
            adjacent = [abs(stride(load.offset, x)) == 1 for x in (across, along)]
            balance += footprint(load) * (adjacent[0] - adjacent[1])
    return balance > 0


def excluded_share(mask: Term) -> float:
    """At most about what share of the points `mask` excludes; all, if data decides."""
    if isinstance(mask, Apply) and mask.name == "bitwise_and":
        return sum(map(excluded_share, mask.operands))
    is_inverted = isinstance(mask, Apply) and mask.name == "invert"
    test = mask.operands[0] if is_inverted else mask
    if not isinstance(test, Negative) or test.buffers:
        return 1
    below = -test.index.low / (test.index.high - test.index.low + 1)
    return below if is_inverted else 1 - below
