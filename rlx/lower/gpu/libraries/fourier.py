"""Fourier transforms through cuFFT."""

from __future__ import annotations

from rlx.ir import Node
from rlx.ir.types import BOOL, Shape, real_dtype
from rlx.lower.gpu.libraries.routines import ROUTINES, add_routine
from rlx.lower.nests import scalars
from rlx.lower.nests.block import Block, at
from rlx.lower.nests.index import axes as index_axes
from rlx.lower.nests.terms import Term
from rlx.passes.fourier import transform

NAME = "cufft"
ROUTINES[NAME] = transform


def lower_transform(block: Block, node: Node) -> list[Term]:
    """On the way to a real signal, cuFFT spoils its operand, and trusts that to be symmetric."""
    (x,), (y,), length = node.inputs, node.outputs, node.attrs["length"]
    signal = block.allocate(y.type)
    if not (length and node.attrs["inverse"]):
        return add_routine(block, node, [block.buffer(x)], [signal], NAME)
    spectrum = block.copy(_symmetric(block.term(x), x.shape, node.attrs["axes"], length), x.type, x)
    return add_routine(block, node, [spectrum], [signal, spectrum], NAME)


def _symmetric(z: Term, shape: Shape, along: Shape, length: int) -> Term:
    """`z` without what would make the signal imaginary, which NumPy ignores.

    That lies at the first and the middle frequency of the last axis, which are their own mirrors.
    """
    position, half = index_axes(shape), scalars.literal(0.5, real_dtype(z.dtype))
    is_first = scalars.negative(position[-1] - 1)
    is_middle = scalars.negative(position[-1] * -2 + (length - 1))
    is_own = scalars.apply("bitwise_or", BOOL, is_first, is_middle)
    for axis in along[:-1]:
        position[axis] = (position[axis] * -1 + shape[axis]) % shape[axis]
    parts = []
    for part, combine in zip(z.operands, ("add", "subtract")):
        both = part, at(part, shape, position, is_own)
        halves = (scalars.apply("multiply", half.dtype, y, half) for y in both)
        parts.append(scalars.where(is_own, scalars.apply(combine, half.dtype, *halves), part))
    return scalars.pair(*parts)
