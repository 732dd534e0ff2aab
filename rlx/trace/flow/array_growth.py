"""The strategy for rolling a loop that gives an array another shape on each trip.

Before the loop and after each trip, the variable gets a ragged view of its array, under one bound.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from rlx import ir
from rlx.errors import Error
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Dim, Extent
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.guards import room_for
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.python_state import Contents, SavedContents
from rlx.trace.core.state import current
from rlx.trace.flow import branches
from rlx.trace.flow.loop_passes import Diagnosis, Retry, Rolled, TripEnd

#: With fewer shapes than this, a variable may yet settle on being one of them.
_FEWEST_SHAPES = 3
#: An array that every trip makes longer gets room for all the trips at once, up to this size.
_MOST_PLANNED_BYTES = 1 << 28

#: A place, and the way down to an array among the containers that it holds.
Spot = tuple[Hashable, ...]


class _Axis(NamedTuple):
    room: Room
    bound: int


def pad_changing_arrays(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    trace, loop = current(), diagnosis.loop
    changing = dict(_changing_arrays(diagnosis))
    if not changing or (loop.is_short and all(map(_has_known_shapes, changing.values()))):
        return None  # Unrolling keeps the shapes known.
    plans = {spot: _plan(diagnosis, arrays) for spot, arrays in changing.items()}
    places: list[Any] = [*dict.fromkeys(spot[0] for spot in plans)]

    def pad(spot: Spot, x: Any) -> Any:
        return branches.split(x, functools.partial(_padded, plans[spot])) if spot in plans else x

    def pad_all() -> None:
        for place in places:
            loop.variables.assign(place, _mapped(pad, (place,), place.get()))

    def padding_trip(i: Start) -> TripEnd:
        end = loop.trip(i)
        pad_all()
        return end

    outer = trace.rooms
    trace.rooms = outer | {x.bound: x.room for plan in plans.values() for x in plan if x}
    try:
        with contextlib.suppress(*[Error] * loop.is_short), branches.tentatively(loop.variables):
            pad_all()
            return Rolled(retry(loop._replace(trip=padding_trip)))
    finally:
        trace.rooms = outer
    return None


def _has_known_shapes(arrays: list[Tracer]) -> bool:
    return len(arrays) == _FEWEST_SHAPES and not any(axes.is_ragged(x.dims) for x in arrays)


def _changing_arrays(diagnosis: Diagnosis) -> Iterator[tuple[Spot, list[Tracer]]]:
    """Each live array that has had many shapes, with what it was before the loop and after."""
    variables, found = diagnosis.loop.variables, dict[Spot, list[Tracer]]()
    dead = variables.dead(variables.places(), None)

    def note(spot: Spot, x: Any) -> Any:
        arrays = (y for y in options_of(x) if isinstance(y, Tracer) and y.kind is Kind.ARRAY)
        found.setdefault(spot, []).extend(arrays)
        return x

    place: Any
    for place, states in diagnosis.changes.items():
        for state in states if place not in dead else ():
            _mapped(note, (place,), state)
    for spot, options in found.items():
        # `np.array` of a list of rows may also be that of no rows, which has one axis.
        has_rows = any(x.ndim > 1 for x in options)
        arrays = [x for x in options if not (has_rows and x.dims == (0,))]
        shapes = {x.map.outline().dims for x in arrays}
        # Sizes that differ from path to path have been merged into one that stands for them all.
        is_merged = not diagnosis.is_first_pass and any(map(axes.is_ragged, shapes))
        if len(shapes) + is_merged >= _FEWEST_SHAPES and len(set(map(len, shapes))) == 1:
            yield spot, arrays


def _mapped(function: Callable[[Spot, Any], Any], spot: Spot, x: Any) -> Any:
    """`x` with `function` of the arrays in it, in its tuples and in the contents that it is."""
    if isinstance(x, Tracer | Either):
        return function(spot, x)
    if isinstance(x, SavedContents) and isinstance(spot[-1], Contents):
        return x._replace(children=_mapped(function, spot, x.children))
    if isinstance(x, tuple) and (container := containers.container_of(x)):
        parts = [_mapped(function, (*spot, i), part) for i, part in enumerate(x)]
        return container.build(type(x), None, parts)
    return x


def _plan(diagnosis: Diagnosis, arrays: list[Tracer]) -> list[_Axis | None]:
    """The room of each axis that changes."""
    first, plan = arrays[0], list[_Axis | None]()
    for axis in range(first.ndim):
        sizes = sorted({axes.bound(x.dims[axis]) for x in arrays})
        if len({x.map.outline().dims[axis] for x in arrays}) == 1:
            plan.append(None)
            continue
        others = math.prod(axes.bound(dim) for i, dim in enumerate(first.dims) if i != axis)
        row_bytes = max(others, 1) * first.dtype.itemsize
        least = sizes[-1] if sizes[-1] == axes.bound(first.dims[axis]) else room_for(sizes[-1])
        if diagnosis.makes_every_trip and _has_known_shapes(arrays) and len(sizes) > 1:
            planned = sizes[0] + (sizes[1] - sizes[0]) * diagnosis.loop.most_trips
            grows = sizes[0] == first.dims[axis]
            least = max(least, planned * (grows and planned * row_bytes <= _MOST_PLANNED_BYTES))
        room = Room("the size of an array in this loop", row_bytes, *sizes)  # Like ones share it.
        plan.append(_Axis(room, room.rows(max(least, 1))))
    return plan


def _padded(plan: list[_Axis | None], x: Any) -> Any:
    if not isinstance(x, Tracer) or x.ndim != len(plan):
        return x

    def fitted(dim: Dim, axis: _Axis | None) -> Dim:
        if not axis or (isinstance(dim, Extent) and dim.bound == axis.bound):
            return dim
        return Extent(axis.bound, ir.index(axis.room.fitted(axes.length(dim), axis.bound)))

    if (dims := tuple(map(fitted, x.dims, plan))) == x.dims:
        return x
    view = x.map.picked(range(x.ndim), dims)
    if views.is_dense_order(x.map) and x.map.stages == (views.identity(x.storage.type.shape),):
        view = view._replace(strides=views.dense_strides(axes.padded(dims)))
    return x.viewed(view)
