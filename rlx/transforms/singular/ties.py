"""A point that a guard singles out, and what would have to move for the guard not to tie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from fractions import Fraction
from itertools import accumulate
from typing import Any

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import BOOL, kind
from rlx.transforms.common import held, insert_axes
from rlx.transforms.singular.arrays import DEPTH, ArraySeries, can_repeat
from rlx.transforms.singular.expansion import View, is_view, viewed
from rlx.transforms.singular.points import Point
from rlx.transforms.singular.series import Series, Term, constant

#: How many ops back the elements of a guarded vector are recognised.
_ORIGINS = 10
#: Up to this many elements are compared with those of another view one by one.
_FEW = 16


class Spellings(dict[Any, int]):
    """One number for values that are computed alike, as a branch repeats what came before it."""

    def __missing__(self, x: Any) -> int:
        if not isinstance(x, Value) or not x.node or x.node.has_effects:
            return self.setdefault(x, len(self))
        spelling = x.op, *sorted(x.attrs.items()), *(self[y] for y in x.inputs)
        return self.setdefault(x, self[spelling, x.node.outputs.index(x)])


class Tie:
    """A `point` in a graph that is being built."""

    def __init__(self, point: Point, needed: Fraction, spellings: Spellings) -> None:
        """No derivative depends on a higher power of the distance from it than `needed`."""
        self.atom, self.at, self.side = point.atom, point.at, point.side
        self.is_guarded, self.bases = point.is_guarded, point.bases or (point.atom,)
        self._needed, self._spellings = needed, spellings
        #: What each value was before it was settled for this point.
        self.originals: dict[Value, Value] = {}

    def is_atom(self, x: Value) -> bool:
        return self._spellings[x] == self._spellings[self.atom]

    def is_behind(self, x: Value) -> bool:
        """Whether `x` is computed from the atom."""
        found = {x}
        for _ in range(_ORIGINS):
            found |= {z for y in found for z in y.inputs}
        return any(map(self.is_atom, found))

    def may_hide_a_length(self, x: Value) -> bool:
        """Whether `x` may hold a vector that is zero with the atom, though that has no bases."""
        is_total = unviewed(self.atom).op in (ops.reduce, ops.while_)
        return is_total and self.bases == (self.atom,) and x.type.size > self.atom.type.size

    def distance(self) -> Value:
        gap = self.atom - self.at.emit(self.atom.dtype)
        return gap if self.side > 0 else -gap

    def series(self, *, beside: bool = True) -> ArraySeries:
        terms = constant(self.at).terms | ({Fraction(1): Term(self.side)} if beside else {})
        return ArraySeries(
            *(self.is_atom, Series(terms), self.distance(), self._needed, self.originals),
            is_length=self.bases != (self.atom,),
        )

    def pinned(self, x: Value, settled: Container[Value]) -> Value:
        """`x` again, as it would be if nothing could move the atom from the point.

        What is `settled` for other points stays as it is, or each copy would hold all earlier ones.
        """
        found: dict[Value, Value] = {}
        origins = defaultdict[int, list[tuple[Value, Value]]](list)
        everywhere = ir.full(ir.Type(BOOL, self.atom.shape), True)
        for y, mask in _origins(self.atom, everywhere) if self.at.value is None else ():
            origins[self._spellings[unviewed(y)]].append((y, mask))

        def copied(x: Value, depth: int) -> Value:
            x = self.originals.get(x, x)
            is_new = depth and x not in found and x not in settled
            if is_new and x.node and not x.node.has_effects and can_repeat(x.node):
                # Only the elements that are used are held, as a trip may read one row of many.
                again = copied if is_view(x.node) else pinned
                inputs = tuple(again(y, depth - 1) for y in x.inputs)
                outputs = x.node.outputs if inputs == x.inputs else ir.copy_node(x.node, inputs)
                found.update(zip(x.node.outputs, outputs))
            return found.get(x, x)

        def pinned(x: Value, depth: int) -> Value:
            if self.at.value and self.is_atom(x):
                return self.at.emit(x.dtype)
            y = copied(x, depth)
            for origin, mask in origins.get(self._spellings[unviewed(x)], ()):
                y = ops.where(_among(x, origin, mask), held(y), y)
            return y

        return pinned(x, 2 * DEPTH)


def unviewed(x: Value) -> Value:
    return unviewed(x.inputs[0]) if x.node and is_view(x.node) else x


def _places(x: Value) -> Value:
    """Where each element of `x` lies in the array that it is a view of."""
    if x.node and is_view(x.node):
        return viewed(_places(x.inputs[0]), (View.of(x.node),))
    return ir.reshape_to(ops.iota(size=x.type.size), x.shape)


def _among(x: Value, other: Value, mask: Value) -> Value:
    """Which elements of `x` are in the `mask` of an `other` view of the same array."""
    if other.type.size > _FEW:
        return ops.gather(_spread(other, mask), _places(x))
    places, flags = (ir.reshape_to(y, (y.type.size,)) for y in (_places(other), mask))
    hits = ops.equal(insert_axes(_places(x), [x.ndim]), places) & flags
    return ops.reduce(hits, combine=ops.bitwise_or, axes=(x.ndim,))


def _spread(x: Value, mask: Value) -> Value:
    """A `mask` of `x` as a flat one of the array that `x` is a view of."""
    nothing = ir.zeros(ir.Type(BOOL, (unviewed(x).type.size,)))
    return ops.scatter(nothing, mask, _places(x), combine=ops.bitwise_or, unique=False)


def _origins(x: Value, mask: Value, depth: int = _ORIGINS) -> Iterator[tuple[Value, Value]]:
    """The arrays that the elements of `x` in `mask` come from, each with its own mask."""
    yield x, mask
    if x.node and is_view(x.node):
        x, mask = unviewed(x), ir.reshape_to(_spread(x, mask), unviewed(x).shape)
    for y, reaching in _reaching(x, mask) if depth and x.node else ():
        if kind(y.dtype) == "f" and ir.uniform(y) is None:
            yield from _origins(y, reaching, depth - 1)


def _reaching(x: Value, mask: Value) -> Iterator[tuple[Value, Value]]:
    """Only through ops that pass a change on for sure, as others may hold a tie in place."""
    op, operands = x.op, x.inputs
    if op in (ops.add, ops.subtract, ops.negative, ops.cast, ops.absolute, ops.hypot, ops.sqrt):
        yield from ((y, mask) for y in operands)
    elif op in (ops.divide, ops.power) or (op is ops.multiply and operands[0] is operands[1]):
        yield operands[0], mask
    elif op is ops.multiply:
        yield from ((y, mask & ops.not_equal(held(z), 0)) for y, z in (operands, operands[::-1]))
    elif op is ops.where:
        yield from zip(operands[1:], (mask & operands[0], mask & ~operands[0]))
    elif op is ops.reduce or (op is ops.matmul and x.shape[-2:] == (1, 1)):
        spread = insert_axes(mask, x.attrs.get("axes", ()))
        yield from ((y, ir.broadcast_to(spread, y.shape)) for y in operands)
    elif op is ops.while_ and not x.shape:  # It may sum the squares of what is zero.
        floats = (y for y in operands if kind(y.dtype) == "f")
        yield from ((y, ops.equal(held(y), 0) & mask) for y in floats)
    elif op is ops.concatenate:
        axis = x.attrs["axis"]
        for y, start in zip(operands, accumulate((y.shape[axis] for y in operands), initial=0)):
            yield y, ir.slice_axis(mask, axis, start, y.shape[axis])
