"""Updates and scatters: stores in place if the old array is dead, else selections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from rlx.ir import Op, Value
from rlx.ir.types import BOOL, Shape
from rlx.lower.nests import scalars, views
from rlx.lower.nests.block import Block, assign, at, read
from rlx.lower.nests.index import Index, axes, of
from rlx.lower.nests.merge import has_race
from rlx.lower.nests.plan import Nest
from rlx.lower.nests.scalars import TRUE, Apply, Load
from rlx.lower.nests.terms import Term

#: A write of at least this fraction of an array is not worth two passes just to stay in place.
MOST_OF_AN_ARRAY = 0.5


def _offset(place: Load, shape: Shape, position: Sequence[Index]) -> Index:
    return at(place.offset, shape, position)  # type: ignore[return-value]


def _write(block: Block, operands: Sequence[Value], build: Callable[[], Nest]) -> None:
    """Add the nest that `build` gives, once no operand reads what other points of it write."""
    nest = build()
    for x in operands:
        if has_race(nest.stores) and block.term(x).buffers & nest.writes:
            block.store(x)
            nest = build()
    block.add(nest)


def update(
    block: Block, x: Value, new: Value, *starts: Value, steps: Shape, overhang: bool
) -> Term:
    if not new.type.size:
        return block.term(x)

    def origin() -> list[Index]:
        return views.window_origin(block, x.shape, starts, new.shape, steps, overhang)

    def in_place() -> Nest:
        assert place
        position = views.window_position(origin(), new.shape, steps)
        inside = views.all_within(position, x.shape) if overhang else TRUE
        offset = _offset(place, x.shape, position)
        value, wanted = _changes(block.term(new), place, offset)
        return assign(place.buffer, new.shape, value, offset, scalars.both(inside, wanted))

    place = block.claim(x) if new.type.size < x.type.size or overhang else None
    if place and not (
        new.type.size >= MOST_OF_AN_ARRAY * x.type.size and has_race(in_place().stores)
    ):
        _write(block, [*starts, new], in_place)
        return place
    position, inside = [], TRUE
    for index, start, size, step in zip(axes(x.shape), origin(), new.shape, steps):
        distance = (index - start) * (1 if step > 0 else -1)
        position.append(distance // abs(step))
        inside = scalars.both(inside, scalars.within(distance, (size - 1) * abs(step) + 1))
        inside = scalars.both(inside, scalars.negative(distance % abs(step) - 1))
    term = views.repeated(block, new, x.type.size - new.type.size)
    return scalars.where(inside, at(term, new.shape, position, inside), block.term(x))


def _changes(value: Term, place: Load, offset: Index) -> tuple[Term, Term]:
    """The value to store and where to store it, without the points that keep what they have."""
    if isinstance(value, Apply) and value.name == "where":
        condition, changed, kept = value.operands
        if kept is Load(place.buffer, offset, TRUE):
            return changed, condition
    return value, TRUE


def scatter(
    block: Block, x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Term:
    if not new.type.size:
        return block.term(x)

    def combined(old: Term, term: Term) -> Term:
        return scalars.apply(combine.name, x.dtype, old, term) if combine else term

    def in_place() -> Nest:
        assert place
        position, inside = views.picked(block, x.shape, indices, new.shape)
        offset, value = _offset(place, x.shape, position), block.term(new)
        if not unique:
            nest = assign(place.buffer, new.shape, value, offset, inside)
            return replace(nest, stores=(replace(*nest.stores, combine=combine, repeats=True),))
        value = combined(scalars.load(place.buffer, offset), value)
        return assign(place.buffer, new.shape, value, offset, inside)

    place = block.claim(x)
    if not place:
        if found := _one_per_element(block, x, new, indices):
            hit, term = found
            return scalars.where(hit, combined(block.term(x), term), block.term(x))
        copy = read(block.copy(block.term(x), x.type, x), x.shape)
        assert isinstance(copy, Load)
        place = copy
    _write(block, [*indices, new], in_place)
    return place


def _one_per_element(
    block: Block, x: Value, new: Value, indices: Sequence[Value]
) -> tuple[Term, Term] | None:
    """Whether each element of `x` is hit, and by what, if its position says what could hit it.

    That is so for `x[arange(n), labels]`, where only one new value can land in each row.
    """
    terms, target = [block.term(index) for index in indices], axes(x.shape)
    source = []
    for size, axis in zip(indices[0].shape, axes(indices[0].shape)):
        follows = [i for i, term in enumerate(terms) if scalars.as_index(term) is axis]
        if size > 1 and not (follows and x.shape[follows[0]] == size):
            return None
        source.append(target[follows[0]] if size > 1 else of(0))
    hit = TRUE
    for index, goal in zip(indices, target):
        chosen = at(views.repeated(block, index, x.type.size), index.shape, source)
        if chosen is not scalars.position(goal):
            hit = scalars.both(hit, scalars.apply("equal", BOOL, chosen, scalars.position(goal)))
    term = views.repeated(block, new, x.type.size)
    return hit, at(term, new.shape, source + target[len(indices) :])
