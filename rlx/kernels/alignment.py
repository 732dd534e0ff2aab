"""A second copy of a kernel, for calls in which the rows of ragged arrays are whole vectors.

Triton moves vectors only where it can see that, and it cannot see it of a length in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rlx.kernels.writer import Writer
from rlx.lower.gpu.target import VECTOR_BYTES
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import is_given
from rlx.lower.nests.index import Atom, Dynamic, of, stride
from rlx.lower.nests.plan import Nest, Store, map_terms
from rlx.lower.nests.scalars import Load, Negative
from rlx.lower.nests.substitute import replace_terms
from rlx.lower.nests.terms import Term, walk

#: The copy is worth compiling for at least this many points, and at most this many terms.
MIN_POINTS, MAX_TERMS = 1 << 20, 256


def copies(writer: Writer, nest: Nest, points: int) -> Iterator[Nest]:
    """The versions of `nest` to write, each while its own branch of the kernel is open."""
    is_worthwhile = points >= MIN_POINTS and len(walk(nest.terms)) <= MAX_TERMS
    if not (widths := _widths(nest) if is_worthwhile else {}):
        yield nest
        return
    test = scalars.all_of(scalars.negative(of(x) % lanes - 1) for x, lanes in widths.items())
    whole: dict[Term, Term] = {x: of(x) // lanes * lanes for x, lanes in widths.items()}
    with writer.scope(f"if {writer.value(test)}:"):
        yield replace(nest, stores=(*map_terms(nest.stores, partial(replace_terms, new=whole)),))
    with writer.scope("else:"):
        yield nest


def _widths(nest: Nest) -> dict[Atom, int]:
    """The lengths at which rows end, each with how many of their elements make a vector."""
    accesses: list[Load | Store] = [*costs.loads(*nest.terms), *nest.stores]
    widths: dict[Atom, int] = {}
    for access in (x for x in accesses if len(x.offset.free) > 1):
        lanes = VECTOR_BYTES // access.buffer.element.itemsize
        along = [x for x in access.offset.free if stride(access.offset, x) == 1]
        tests = (x for x in scalars.parts(access.mask, "bitwise_and") if isinstance(x, Negative))
        for weights in (x.index.weights for x in tests if x.index.weights.keys() & along):
            for length in (x for x in weights if _is_length(x) and weights[x] % lanes):
                widths[length] = max(widths.get(length, 1), lanes)
    return widths


def _is_length(x: Term) -> bool:
    return isinstance(x, Dynamic) and not x.free and is_given(x)
