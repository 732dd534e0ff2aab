"""Making one loop nest out of two, where the result is the same."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlx.lower.nests.bounds import is_by_lengths
from rlx.lower.nests.facts import Facts
from rlx.lower.nests.index import Index, axis_variables, disjoint, of, stride, unravel
from rlx.lower.nests.plan import Nest, Store, map_terms, move
from rlx.lower.nests.scalars import TRUE, Load, Negative, Reduce, implies, negative, or_zero, within
from rlx.lower.nests.spaces import Elements, Rows, Space
from rlx.lower.nests.substitute import replace_loads, substitute
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Term, walk

#: A loop space, and the stores of two nests over its variables.
Alignment = tuple[Space, Sequence[Store], Sequence[Store]]


def merge(first: Nest, second: Nest, target: Target) -> Nest | None:
    """One nest that does `first` and then `second`, if there is one."""
    if any(store.is_ordered for store in first.stores + second.stores):
        return None
    for space, earlier, later in _alignments(first, second, target):
        forwarded = _forward(earlier, later)
        if forwarded is not None:
            stores = [x for x in earlier if not any(_covers(y, x) for y in forwarded)] + forwarded
            if not has_race(stores, len(stores) - len(forwarded), target.has_atomics):
                return Nest(space, tuple(stores), tuple(dict.fromkeys(first.lines + second.lines)))
    return None


def has_race(stores: Sequence[Store], checked: int = 0, has_atomics: bool = True) -> bool:
    """Whether one point of a nest may write an element that another reads or writes.

    The first `checked` stores are known to have no race among themselves.
    """
    old, new = stores[:checked], stores[checked:]
    for writer, other in (*itertools.product(stores, new), *itertools.product(new, old)):
        if other is not writer and other.buffer is writer.buffer:
            commute = has_atomics and writer.combine and writer.combine is other.combine
            if not commute and not _are_apart(writer, other):
                return True
        # One program makes all the stores that happen once, and it loads first.
        if writer.lanes or other.lanes:
            loads = (x for x in other.loads if x.buffer is writer.buffer)
            if not all(_is_safe(x, other, writer) for x in loads):
                return True
    return False


def racing_loads(store: Store) -> list[Load]:
    """The loads of `store` that may read what it writes at another point."""
    loads = (x for x in store.loads if x.buffer is store.buffer and store.lanes)
    return [x for x in loads if not _is_safe(x, store, store)]


def _is_safe(load: Load, reader: Store, writer: Store) -> bool:
    """Whether `load` is sure to see what was there before `writer`."""
    # A point whose store is masked off may have the offset of one whose store is not.
    is_with_it = is_by_lengths(writer.mask) and implies(reader.mask, writer.mask)
    is_with_it |= writer.mask is TRUE or reader is writer or _is_one_to_one(writer)
    own = writer.lanes and not writer.repeats and is_with_it
    return bool(own and load.offset is writer.offset) or _are_apart(load, writer)


def _are_apart(a: Load | Store, b: Load | Store) -> bool:
    """Whether they share no element. A mask may show it, as of a ragged `u[:-1]` and `u[-1]`."""
    if disjoint(a.offset, b.offset):
        return True
    moving = [x for x in (a, b) if x.offset.free]
    if len(moving) != 1 or not moving[0].mask.buffers:
        return False
    facts, gap = Facts().where(moving[0].mask), a.offset - b.offset
    return any(facts.prove(negative(gap * sign)) for sign in (1, -1))


def _is_one_to_one(store: Store) -> bool:
    """Whether each point has an offset of its own, even without the mask."""
    reach = 0
    for variable, weight in sorted(store.offset.weights.items(), key=lambda x: abs(x[1])):
        if variable not in store.lanes or abs(weight) <= reach:
            return False
        reach += abs(weight) * variable.high
    return store.offset.free == store.lanes


def _is_plain(store: Store) -> bool:
    return store.mask is TRUE and not store.combine


def _covers(later: Store, earlier: Store) -> bool:
    return later.buffer is earlier.buffer and later.offset is earlier.offset and _is_plain(later)


def _forward(earlier: Sequence[Store], later: Sequence[Store]) -> list[Store] | None:
    """`later`, using the values of `earlier` in place of loading them, if all of them can."""
    blocked = []

    def stored_value(load: Load) -> Term:
        for store in earlier:
            if store.buffer is load.buffer:
                if store.offset is load.offset and (_is_plain(store) or store.omits_padding):
                    return or_zero(load.mask, store.value)
                if not _are_apart(store, load):
                    blocked.append(load)
        return load

    written = {store.buffer for store in earlier}
    forwarded = map_terms(later, lambda terms: replace_loads(terms, written, stored_value))
    return None if blocked else forwarded


def _alignments(first: Nest, second: Nest, target: Target) -> Iterator[Alignment]:
    """Ways to run both nests over the loop space of one."""
    for host, guest in ((first, second), (second, first)):
        for space, placed in _placements(host, guest, target):
            yield (space, host.stores, placed) if host is first else (space, placed, host.stores)


def _placements(host: Nest, guest: Nest, target: Target) -> Iterator[tuple[Space, Sequence[Store]]]:
    space, other = host.space, guest.space
    if isinstance(other, Elements):
        if other.size == 1:
            yield space, guest.stores
        elif other.size == space.size:
            keeps_ends = space == other or (isinstance(space, Rows) and _pass_on(host, guest))
            for placed in _spread(guest, other, space.position, host):
                if keeps_ends or _mixed_ends(placed) <= _mixed_ends(guest.stores):
                    yield space, placed
        elif isinstance(space, Rows) and space.shared != "columns" and other.size == space.rows:
            yield from ((space, x) for x in _spread(guest, other, of(space.row), host))
        elif isinstance(space, Rows) and not space.shared and other.size < space.rows:
            yield from ((space, x) for x in _within_slice(guest, other, of(space.row), host))
    elif isinstance(space, Rows) and isinstance(other, Rows):
        if (space.rows, space.columns) == (other.rows, other.columns) and (
            (space.shared, space.chunk) == (other.shared, other.chunk)
            or (space.shared, other.shared) == ("rows", None)
        ):
            yield space, guest.stores
        elif _can_cross(space, other, target):
            yield replace(space, shared="rows", chunk=other.chunk), _cross(guest, other, space)


def _pass_on(a: Nest, b: Nest) -> bool:
    """Whether one reads what the other writes, so that merging them spares more than a loop."""
    return bool(a.reads & b.writes or b.reads & a.writes)


def _mixed_ends(stores: Sequence[Store]) -> int:
    """How many lengths are tested against several loops at once, none of which can stop there."""
    terms = walk((x for store in stores for x in store.terms), lambda x: not x.buffers)
    return sum(isinstance(x, Negative) and len(x.free) > 1 and is_by_lengths(x) for x in terms)


def _spread(guest: Nest, space: Elements, position: Index, host: Nest) -> Iterator[list[Store]]:
    """The stores of `guest` with its elements in their own order, then in that of what it reads."""
    variables = [x for x in axis_variables(space.shape) if x.size > 1]
    orders = [tuple(variables)]
    for store in guest.stores:
        for load in store.loads:
            if load.buffer in host.writes and load.offset.free == set(variables):
                strides = {x: -stride(load.offset, x) for x in variables}
                orders.append(tuple(sorted(variables, key=strides.__getitem__)))
    for order in dict.fromkeys(orders):
        yield move(guest.stores, dict(zip(order, unravel(position, tuple(x.size for x in order)))))


def _within_slice(guest: Nest, space: Elements, row: Index, host: Nest) -> Iterator[list[Store]]:
    """The stores of `guest`, if it reads a slice of the results of `host`, masked to those rows."""
    loads = (x for store in guest.stores for x in store.loads if x.buffer in host.writes)
    starts = {x.offset - space.position for x in loads}
    start = starts.pop() if len(starts) == 1 else None
    if start and not start.weights and 0 <= start.offset <= row.high + 1 - space.size:
        position = row - start
        indices = dict(zip(axis_variables(space.shape), unravel(position, space.shape)))
        # Without a remainder on the slowest axis, the indices add up to the position again.
        slowest = next(x for x in indices if x.size > 1)
        indices[slowest] = position // (space.size // slowest.size)
        yield move(guest.stores, indices, within(position, space.size))


def _can_cross(rows: Rows, columns: Rows, target: Target) -> bool:
    """Whether a program can sum down the columns of its `rows` while it works along them.

    Each part is then one program, so there must be enough of them.
    """
    return (
        (rows.rows, rows.columns) == (columns.columns, columns.rows)
        and rows.columns <= target.max_accumulated_row
        and 2 * columns.part.size >= target.processors
        and columns.shared == "columns"
        and (rows.shared, rows.chunk) in ((None, 0), ("rows", columns.chunk))
        and stride(columns.position, columns.row) == stride(rows.position, rows.column) == 1
    )


def _cross(guest: Nest, old: Rows, new: Rows) -> list[Store]:
    """The stores of `guest` with its rows and columns exchanged."""
    exchange = {old.row: of(new.column), old.column: of(new.row)}
    stores = []
    for before, after in zip(guest.stores, move(guest.stores, exchange)):
        total = before.value
        if isinstance(total, Reduce) and total.part:
            (body,) = substitute([total.body], exchange)
            after = replace(after, value=Reduce(total.combine, body, new.row, total.part))
        stores.append(after)
    return stores
