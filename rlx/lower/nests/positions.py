"""Finding the element of an array again from its offset."""

from __future__ import annotations

from rlx.lower.nests import scalars
from rlx.lower.nests.facts import Facts
from rlx.lower.nests.index import Index, linear, of
from rlx.lower.nests.terms import Buffer, Term


def position_in(buffer: Buffer, offset: Index, mask: Term) -> list[Index]:
    """The element at `offset`, where `mask` holds. It may lie outside along the first axis."""
    shape = buffer.type.shape
    if not (shape and buffer.length):
        return [of(0)] * len(shape)
    rest, inner = offset // (buffer.length // buffer.type.size), list[Index]()
    for size in reversed(shape[1:]):
        rest, index = _divided(rest, size, mask)
        inner.insert(0, index)
    return [rest, *inner]


def _divided(offset: Index, size: int, mask: Term) -> tuple[Index, Index]:
    """`divmod`. Only `mask` may show that the place in a window is within its row."""
    if not (remainder := offset % size).weights.keys() <= offset.weights.keys():
        facts = Facts().where(mask)
        # On a diagonal, one variable moves along both axes.
        reduced = linear(
            [*((x, w % size) for x, w in offset.weights.items()), (offset.offset % size, 1)]
        )
        for index in (reduced, *(y for x in facts.negative for y in (x + size, x * -1 - 1))):
            ends = scalars.negative(index - size), scalars.negative(index * -1 - 1)
            if (offset - index) % size is of(0) and all(map(facts.prove, ends)):
                return (offset - index) // size, index
    return offset // size, remainder
