"""Updates and scatters: stores in place if the old array is dead, else selections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rlx import ir
from rlx.ir import Op, Type, Value
from rlx.ir.types import BOOL, Shape
from rlx.lower.nests import scalars, views
from rlx.lower.nests.block import Block, Cut, assign, at, read
from rlx.lower.nests.bounds import is_by_lengths, stops
from rlx.lower.nests.index import Index, axes, axis_variables, of
from rlx.lower.nests.merge import racing_loads
from rlx.lower.nests.plan import Nest, Store, map_terms
from rlx.lower.nests.scalars import FALSE, TRUE, Apply, Load, Reduce
from rlx.lower.nests.spaces import Elements
from rlx.lower.nests.substitute import replace_terms
from rlx.lower.nests.terms import Buffer, Term, walk

#: A write of at least this fraction of an array is not worth two passes just to stay in place.
MOST_OF_AN_ARRAY = 0.5

_WRITES = ir.ops.update, ir.ops.scatter, ir.ops.where


def _offset(place: Load, shape: Shape, position: Sequence[Index]) -> Index:
    return at(place.offset, shape, position)  # type: ignore[return-value]


def _write(block: Block, nest: Nest) -> None:
    """Add a nest with one store, having set aside what it reads and other points of it write."""
    (store,), space = nest.stores, nest.space
    assert isinstance(space, Elements)

    def set_aside(terms: Sequence[Term]) -> Store:
        copies = {x: _copy(block, x, space.shape) for x in terms}
        return map_terms([store], lambda roots: replace_terms(roots, copies))[0]

    # A row or a column that the whole nest reads is less to copy than the new values.
    if all(x.free < store.lanes for x in racing_loads(store)):
        store = set_aside(racing_loads(store))
    elif store.buffer in store.value.buffers:
        store = set_aside([store.value])
    # A load within a reduction, as in `x[[0, x.argmax()]] = y`, cannot be copied by itself.
    if racing := {x for x in racing_loads(store) if not x.free <= store.lanes}:
        totals = (x for x in walk(store.terms) if isinstance(x, Reduce))
        store = set_aside([x for x in totals if not racing.isdisjoint(walk([x]))])
    block.add(replace(nest, stores=(set_aside(racing_loads(store)),)))


def _whole(buffer: Buffer) -> Load:
    place = read(buffer, buffer.type.shape)
    assert isinstance(place, Load)
    return place


def _copy(block: Block, x: Term, shape: Shape) -> Term:
    """`x`, read from a new array that has only those axes of `shape` along which it varies."""
    needed = tuple(axis.size if axis in x.free else 1 for axis in axis_variables(shape))
    narrow = scalars.narrowest(x)
    return scalars.cast(read(block.copy(narrow, Type(narrow.dtype, needed)), needed), x.dtype)


def where(block: Block, mask: Value, new: Value, x: Value) -> Term:
    """A choice that keeps all of `x` past a run-time length is a write, and costs that length."""

    def in_place(place: Load) -> Nest:
        return assign(place.buffer, x.shape, block.term(new), place.offset, block.term(mask))

    test = block.term(mask)
    is_given = all(y.space == "input" and y not in block.owned for y in test.buffers)
    if views.is_blank(x) and is_by_lengths(test) and is_given:
        block.cuts[block.nodes[block.now].outputs[0]] = Cut(x.shape, test)
    written = new.inputs[0] if new.op is ir.ops.reshape else new
    if views.is_blank(x) and written.op in _WRITES and block.home(new):
        return block.term(new)  # It has been written in place.
    if views.is_blank(x) and stops(in_place(_whole(Buffer(x.type))).stores):
        nest = in_place(blank := _whole(block.allocate(x.type)))
        block.add(replace(nest, stores=tuple(replace(y, omits_padding=True) for y in nest.stores)))
        return blank
    old = block.term(x)
    is_ragged = isinstance(old, Load) and old.buffer in block.owned and stops(in_place(old).stores)
    if is_ragged and (place := block.claim(x)):
        _write(block, in_place(place))
        return place
    kept = block.term(new)
    if old is scalars.literal(0, x.dtype) and is_by_lengths(test):
        return scalars.only_where(test, kept)
    return scalars.where(test, kept, old)


def update(
    block: Block, x: Value, new: Value, *starts: Value, steps: Shape, overhang: bool
) -> Term:
    if not new.type.size:
        return block.term(x)

    def origin() -> list[Index]:
        return views.window_origin(block, x.shape, starts, new.shape, steps, overhang)

    def in_place(place: Load) -> Nest:
        position = views.window_position(origin(), new.shape, steps)
        inside = views.all_within(position, x.shape) if overhang else TRUE
        offset = _offset(place, x.shape, position)
        value, wanted = _changes(block.term(new), old := Load(place.buffer, offset, inside))
        if is_by_lengths(wanted):  # The mask shows which other writes the old values may pass.
            (value,) = replace_terms([value], {old: scalars.only_where(wanted, old)})
        return assign(place.buffer, new.shape, value, offset, scalars.both(inside, wanted))

    place = block.claim(x) if new.type.size < x.type.size or overhang else None
    if views.is_blank(x) and new.type.size < MOST_OF_AN_ARRAY * x.type.size:
        place = _whole(block.allocate(x.type))
    if place:
        nest = in_place(place)
        is_whole = not stops(nest.stores) or _is_cut_next(block)
        is_most = new.type.size >= MOST_OF_AN_ARRAY * x.type.size and is_whole
        if not (
            is_most and any(x.free == nest.stores[0].lanes for x in racing_loads(*nest.stores))
        ):
            _write(block, nest)
            return place
    position, inside = [], TRUE
    for index, start, size, step in zip(axes(x.shape), origin(), new.shape, steps):
        distance = (index - start) * (1 if step > 0 else -1)
        position.append(distance // abs(step))
        inside = scalars.both(inside, scalars.within(distance, (size - 1) * abs(step) + 1))
        inside = scalars.both(inside, scalars.negative(distance % abs(step) - 1))
    term = views.repeated(block, new, x.type.size - new.type.size)
    place_before = views.window(block, x, *starts, shape=new.shape, steps=steps, overhang=overhang)
    if block.term(x) is FALSE:  # The passes spell a choice between booleans as logic.
        parts = scalars.parts(term, "bitwise_and")
        if len(rest := [y for y in parts if not is_by_lengths(y)]) == 1:
            term = scalars.only_where(scalars.all_of(filter(is_by_lengths, parts)), *rest)
    if isinstance(term, Apply) and term.name == "where" and term.operands[2] is place_before:
        wanted, term, _ = term.operands
        inside = scalars.both(inside, at(wanted, new.shape, position, inside))
    return scalars.where(inside, at(term, new.shape, position, inside), block.term(x))


def _is_cut_next(block: Block) -> bool:
    """Whether all that uses the current node is a `where` that drops its padding."""
    (x,) = block.nodes[block.now].outputs
    user = block.last_user(x) if block.users[x] == 1 else None
    return bool(user and user.op is ir.ops.where and views.is_blank(user.inputs[2]))


def _changes(value: Term, old: Term) -> tuple[Term, Term]:
    """The value to store and where to store it, without the points that keep what they have."""
    is_mask = old.dtype == BOOL
    match value:
        case Apply(name="where", operands=(condition, changed, kept)) if kept is old:
            return changed, condition
        # The passes spell a choice between booleans as logic.
        case Apply(name="bitwise_or", operands=(condition, kept)) if kept is old and is_mask:
            return TRUE, condition
        case Apply(name="bitwise_and", operands=(condition, kept)) if kept is old and is_mask:
            return FALSE, scalars.apply("invert", BOOL, condition)
    return value, TRUE


def scatter(
    block: Block, x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Term:
    if not new.type.size:
        return block.term(x)

    def combined(old: Term, term: Term) -> Term:
        return scalars.apply(combine.name, x.dtype, old, term) if combine else term

    def in_place(place: Load) -> Nest:
        position, inside = views.picked(block, x.shape, indices, new.shape)
        offset, value = _offset(place, x.shape, position), block.term(new)
        if not unique:
            nest = assign(place.buffer, new.shape, value, offset, inside)
            return replace(nest, stores=(replace(*nest.stores, combine=combine, repeats=True),))
        old = scalars.load(place.buffer, offset, views.all_within(position, x.shape))
        value, wanted = _changes(combined(old, value), scalars.or_zero(inside, old))
        return assign(place.buffer, new.shape, value, offset, scalars.both(inside, wanted))

    place = _whole(block.allocate(x.type)) if views.is_blank(x) else block.claim(x)
    if not place:
        if found := _one_per_element(block, x, new, indices):
            hit, term = found
            return scalars.where(hit, combined(block.term(x), term), block.term(x))
        copy = read(block.copy(block.term(x), x.type, x), x.shape)
        assert isinstance(copy, Load)
        place = copy
    _write(block, in_place(place))
    return place


def _one_per_element(
    block: Block, x: Value, new: Value, indices: Sequence[Value]
) -> tuple[Term, Term] | None:
    """Whether each element of `x` is hit, and by what, if its position says what could hit it.

    That is so for `x[arange(n), labels]`, where only one new value can land in each row.
    """
    (exists, *_), terms = zip(*(views.without_padding(block.term(y)) for y in indices))
    target = axes(x.shape)
    source = []
    for size, axis in zip(indices[0].shape, axes(indices[0].shape)):
        follows = [i for i, term in enumerate(terms) if scalars.as_index(term) is axis]
        if size > 1 and not (follows and x.shape[follows[0]] == size):
            return None
        source.append(target[follows[0]] if size > 1 else of(0))
    hit = at(exists, indices[0].shape, source)
    for index, goal in zip(indices, target):
        term = views.repeated(block, index, x.type.size)
        term = views.without_padding(term)[1] if index is indices[0] else term
        chosen = at(term, index.shape, source)
        if chosen is not scalars.position(goal):
            hit = scalars.both(hit, scalars.apply("equal", BOOL, chosen, scalars.position(goal)))
    term = views.repeated(block, new, x.type.size)
    return hit, at(term, new.shape, source + target[len(indices) :])
