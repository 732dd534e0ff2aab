"""Rebuilding expressions with other loop variables or other loads, simplifying on the way."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rlx.lower.nests import scalars
from rlx.lower.nests.index import Dynamic, Index, Quotient, Remainder, Variable, linear, of
from rlx.lower.nests.scalars import TRUE, Apply, Dot, Load, Negative, Position, Reduce, Scan
from rlx.lower.nests.terms import Buffer, Term, walk


def substitute(
    roots: Sequence[Term], indices: Mapping[Variable, Index], guard: Term = TRUE
) -> list[Any]:
    """`roots` with each variable replaced by an index.

    Where `guard` is false the indices may be out of range: the results are then arbitrary, but
    the loads are masked.
    """
    moved = {x: index for x, index in indices.items() if index is not of(x)}

    def rebuild(term: Term, operands: Sequence[Any]) -> Term:
        if isinstance(term, Variable):
            return moved[term]
        if isinstance(term, Load):
            return scalars.load(term.buffer, operands[0], scalars.both(guard, operands[1]))
        return _rebuild(term, operands)

    return _rewrite(roots, lambda term: term.free.isdisjoint(moved), rebuild)


def replace_loads(
    roots: Sequence[Term], buffers: Collection[Buffer], replace: Callable[[Load], Term]
) -> list[Any]:
    """`roots` with `replace(load)` for each load from one of `buffers`, innermost first."""

    def rebuild(term: Term, operands: Sequence[Any]) -> Term:
        new = _rebuild(term, operands)
        if isinstance(term, Load) and isinstance(new, Load) and new.buffer in buffers:
            return replace(new)
        return new

    return _rewrite(roots, lambda term: term.buffers.isdisjoint(buffers), rebuild)


def replace_terms(roots: Sequence[Term], new: Mapping[Term, Term]) -> list[Any]:
    """`roots` with some terms replaced by others."""

    def rebuild(term: Term, operands: Sequence[Any]) -> Term:
        return new.get(term) or (_rebuild(term, operands) if operands else term)

    return _rewrite(roots, lambda term: False, rebuild)


def rewrite_terms(
    roots: Sequence[Term], unaffected: Callable[[Term], bool], replace: Callable[[Term], Term]
) -> list[Any]:
    """`roots` with `replace(term)` for each term that may be affected, innermost first."""
    return _rewrite(roots, unaffected, lambda term, operands: replace(_rebuild(term, operands)))


def _rewrite(
    roots: Sequence[Term],
    unaffected: Callable[[Term], bool],
    rebuild: Callable[[Term, Sequence[Any]], Term],
) -> list[Any]:
    new: dict[Term, Term] = {}
    for term in walk(roots, unaffected):
        new[term] = rebuild(term, [new.get(x, x) for x in term.operands])
    return [new.get(root, root) for root in roots]


def _rebuild(term: Term, operands: Sequence[Any]) -> Term:
    """`term` over new operands. An atom may come back as any index."""
    match term:
        case Index():
            return linear([*zip(operands, term.weights.values()), (term.offset, 1)])
        case Apply():
            return scalars.apply(term.name, term.dtype, *operands)
        case Load():
            return scalars.load(term.buffer, *operands)
        case Quotient():
            return operands[0] // term.divisor
        case Remainder():
            return operands[0] % term.divisor
        case Dynamic():
            return scalars.bounded(operands[0], term.low, term.high)
        case Position():
            return scalars.position(operands[0])
        case Negative():
            return scalars.negative(operands[0])
        case Reduce():
            return Reduce(term.combine, operands[0], term.variable, term.part)
        case Scan():
            return Scan(term.combine, operands[0], term.variable)
        case Dot():
            return Dot(operands[0], operands[1], term.depths, term.tile, term.precision, term.parts)
    raise AssertionError(f"{term} has no operands")
