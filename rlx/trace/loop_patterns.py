"""Two habits of NumPy loops that are worth seeing through: appending, and swapping buffers.

Each wraps the loop's trip in one that leaves the Python state as it found it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import ops
from rlx.trace import arrays, control, trees
from rlx.trace import dims as axes
from rlx.trace.either import Either, options_of
from rlx.trace.joins import signature_of
from rlx.trace.places import Contents, Entry, Variable, will_change
from rlx.trace.staging import is_numeric, refill
from rlx.trace.state import Place, Register, current, now
from rlx.trace.storage import Doubt, entangle
from rlx.trace.tracer import Kind, Tracer, new_array
from rlx.trace.views import Start

#: Runs trip number `i`, and returns the body's signal and whether another trip may follow.
Trip = Callable[[Start], tuple[Any, Any]]
#: What each place that a trip wrote held before it and after it.
Changes = dict[Place, tuple[Any, Any]]

#: A list of fewer rows is better built by unrolling, which keeps known values known.
FEWEST_ROWS = 16


def appended(changes: Changes) -> list[tuple[list[Any], list[Any]]]:
    """The lists that a trip did nothing to but extend, each with its new items."""
    found = []
    for place, (before, after) in changes.items():
        if isinstance(place, Contents) and type(place.owner) is list:
            count = len(before.children)
            start = after._replace(children=after.children[:count])
            if len(after.children) > count and start.are(before):
                found.append((place.owner, list(after.children[count:])))
    return found


def _outline(items: Any) -> list[Any]:
    if any(isinstance(x, Either) for x in trees.leaves(items)):
        raise TraceError("What is appended to a list depends on the path taken.")
    return list(map(signature_of, trees.nodes(items)))


def _row(stack: Tracer, i: Start, kind: Kind = Kind.ARRAY) -> Tracer:
    rank = stack.ndim - 1
    steps = ([int(axis == source - 1) for axis in range(rank)] for source in range(rank + 1))
    return Tracer(stack.storage, stack.map.mapped([i, *[0] * rank], steps, stack.dims[1:]), kind)


def _kind(x: Any) -> Kind:
    return Kind.ARRAY if (signature := signature_of(x))[0] == "array" else signature[1]


@contextlib.contextmanager
def collecting(
    lists: list[tuple[list[Any], list[Any]]], trip: Trip, trips: range
) -> Iterator[Trip]:
    """A trip that stores what it appends in the rows of arrays. The lists get views of those."""
    trace, models = current(), [items for _, items in lists]
    leaves, outline = list(filter(is_numeric, trees.leaves(models))), _outline(models)
    traced = [x for x in leaves if isinstance(x, Tracer)]
    if len(trips) < FEWEST_ROWS or any(axes.is_ragged(x.dims) for x in traced) or _plain(leaves):
        raise TraceError("A list grows in this loop.", hint="Assign into an array instead.")
    arrays_like = [x if isinstance(x, Tracer) else arrays.asarray(x) for x in leaves]
    stacks = [arrays.full((len(trips), *x.dims), 0, x.dtype) for x in arrays_like]

    def collect(i: Any) -> tuple[Any, Any]:
        lengths = [len(grown) for grown, _ in lists]
        with trace.hiding(grown for grown, _ in lists):
            outcome = trip(i)
        items = [grown[length:] for (grown, _), length in zip(lists, lengths)]
        if _outline(items) != outline:
            raise TraceError("What is appended to a list changes its type from trip to trip.")
        for stack, x in zip(stacks, filter(is_numeric, trees.leaves(items))):
            # Not an ordinary write, which would put the stack's twins in doubt.
            row, value = _row(stack, i - trips.start).map, arrays.asarray(x).value
            stack.storage.replace(row.write(stack.storage.read(), value))
            if _kind(x) is Kind.ARRAY:
                for storage in (x.storage, *(link.hub for link in x.storage.links)):
                    entangle(stack.storage, storage)
        for (grown, _), length in zip(lists, lengths):
            del grown[length:]
        return outcome

    yield collect
    for stack in stacks:
        stack.storage.read()  # It is in doubt if an array was written after it was appended.
    for grown, _ in lists:
        will_change(grown)
    kinds = list(map(_kind, leaves))
    for i in range(len(trips)):
        rows = refill(models, [_row(stack, i, kind) for stack, kind in zip(stacks, kinds)])
        for (grown, _), items in zip(lists, rows):
            grown += items


def _plain(leaves: list[Any]) -> bool:
    """Whether a list is more likely to be a table of sizes or indices than a series of results."""
    return all(
        signature_of(x)[1] is Kind.PYTHON and signature_of(x)[2].kind in "bi" for x in leaves
    )


def rotation(changes: Changes) -> dict[Place, Place]:
    """If a trip only permutes some variables' arrays: for each, the one whose array it gets."""
    holders: dict[int, Place] = {
        id(before): place
        for place, (before, after) in changes.items()
        if isinstance(place, Variable | Entry)
        and isinstance(before, Tracer)
        and after is not before
    }
    turn = {
        place: holders[id(after)]
        for place in holders.values()
        if id(after := changes[place][1]) in holders
    }
    given = [changes[place][0] for place in turn]
    simple = all(
        x.kind is Kind.ARRAY and x.writeable and not x.storage.links and not x.storage.twins
        for x in given
    )
    alike = len({(x.dtype, x.dims, x.map.strides) for x in given}) == 1
    distinct = len({x.storage for x in given}) == len(given)
    return turn if simple and alike and distinct and set(turn) == set(turn.values()) else {}


def _refers_to(value: Any, given: Iterable[Tracer]) -> bool:
    """Whether `value` may keep a view of one of the arrays, which would not follow their swaps."""
    storages = {x.storage for x in given}
    if isinstance(value, Either):
        return _refers_to(options_of(value), given)
    if isinstance(value, Tracer):
        return value.storage in storages or bool(value.storage.links or value.storage.twins)
    return trees.container_of(value) is not None and any(
        _refers_to(x, given) for x in trees.leaves(value)
    )


@contextlib.contextmanager
def rotating(
    turn: dict[Place, Place], trip: Trip, count: Start | None, variables: control.Variables
) -> Iterator[Trip]:
    """A trip that swaps the contents of private arrays, which costs nothing, in place of the names.

    The real arrays are out of bounds meanwhile, and get their contents back at the end.
    """
    trace, real = current(), {place: place.get() for place in turn}
    private = {place: new_array(x.value, x.dims, x.map.strides) for place, x in real.items()}
    contents = {x.storage: x.storage.read() for x in real.values()}
    orders = [{place: place for place in turn}]
    while (order := {place: orders[-1][source] for place, source in turn.items()}) != orders[0]:
        orders.append(order)
    turns, born = Register(ir.index(0)), now()
    refusal = TraceError("The buffers that this loop swaps are used in other ways too.")

    def assign(arrays: dict[Place, Any]) -> None:
        for place, array in arrays.items():
            place.set(array)

    def rotate(i: Start) -> tuple[Any, Any]:
        written = trace.regions[-1].journal
        outcome = trip(i)
        unread = control.dead_variables(variables.places(), variables, None)
        kept = [place.get() for place in written if place not in turn and place not in unread]
        swapped = all(place.get() is private[source] for place, source in turn.items())
        if not swapped or _refers_to([outcome[0], kept], private.values()):
            raise refusal
        values = {place: place.get().value for place in turn}
        for place, array in private.items():
            array.storage.replace(values[place])
        assign(private)
        trace.assign(turns, (turns.value + 1) % len(orders), born)
        return outcome

    def restore(position: int) -> None:
        if position + 1 < len(orders):
            later = lambda: restore(position + 1)  # noqa: E731
            return control.branch(
                ops.equal(final, position), lambda: settle(position), later, variables
            )
        return settle(position)

    def settle(position: int) -> None:
        for place, source in orders[position].items():
            real[source].store(private[place].value)
            if place not in variables.places():
                trace.touch(place)
            place.set(real[source])

    for place in set(turn) - set(variables.places()):
        trace.touch(place)
    assign(private)
    for storage in contents:
        storage.replace(Doubt(refusal))
    yield rotate
    for storage, value in contents.items():
        storage.replace(value)
    final = turns.value if count is None else ir.index(count % len(orders))
    restore(0)
