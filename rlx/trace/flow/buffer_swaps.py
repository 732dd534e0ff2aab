"""The strategy for rolling a loop that swaps buffers, as in `u, u_next = u_next, u`.

Traced as it stands, each name would be one array on some trips and another on the rest, and every
write would need a select over both. So the loop works on private arrays, one for each name, and
they exchange their *contents* after each trip, which costs nothing in the graph. Afterwards the
real arrays get the contents back, and each name gets the real array that Python would leave it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from rlx import ir
from rlx.errors import Error, TraceError
from rlx.ir import ops
from rlx.trace.arrays.storage import Doubt
from rlx.trace.arrays.tracer import Kind, Tracer, new_array
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.python_state import Cell, Entry
from rlx.trace.core.state import Place, Register, current, now
from rlx.trace.flow import branches
from rlx.trace.flow.loop_passes import Changes, Diagnosis, Retry, Rolled, TripEnd
from rlx.trace.flow.signals import Signal

#: For each variable, the variable whose array it gets.
Permutation = dict[Place, Place]


def swap_contents(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    loop = diagnosis.loop
    if not diagnosis.is_first_pass or swap_contents in loop.applied:
        return None
    if swap := _swap_in(diagnosis.changes):
        # This is only for speed, so after any refusal the loop is rolled as it stands.
        with contextlib.suppress(Error), branches.tentatively(loop.variables):
            return Rolled(_roll_on_private_arrays(diagnosis, swap, retry))
    return None


def _swap_in(changes: Changes) -> Permutation:
    """How a trip permutes the arrays of some variables, if those are alike and share no memory."""
    holders: dict[int, Place] = {
        id(before): place
        for place, (before, after) in changes.items()
        if isinstance(place, Cell | Entry) and isinstance(before, Tracer) and after is not before
    }
    swap = {
        place: holders[id(after)]
        for place in holders.values()
        if id(after := changes[place][1]) in holders
    }
    given = [changes[place][0] for place in swap]
    simple = all(
        x.kind is Kind.ARRAY and x.writeable and not x.storage.links and not x.storage.twins
        for x in given
    )
    alike = len({(x.dtype, x.dims, x.map.strides) for x in given}) == 1
    distinct = len({x.storage for x in given}) == len(given)
    return swap if simple and alike and distinct and set(swap) == set(swap.values()) else {}


def _refers_to(value: Any, given: Iterable[Tracer]) -> bool:
    """Whether `value` may keep a view of one of the arrays, which would not follow their swaps."""
    storages = {x.storage for x in given}
    if isinstance(value, Either):
        return _refers_to(options_of(value), given)
    if isinstance(value, Tracer):
        return value.storage in storages or bool(value.storage.links or value.storage.twins)
    return containers.container_of(value) is not None and any(
        _refers_to(x, given) for x in containers.leaves(value)
    )


def _roll_on_private_arrays(diagnosis: Diagnosis, swap: Permutation, retry: Retry) -> Signal:
    trace, loop, variables = current(), diagnosis.loop, diagnosis.loop.variables
    real = {place: place.get() for place in swap}
    private = {place: new_array(x.value, x.dims, x.map.strides) for place, x in real.items()}
    contents = {x.storage: x.storage.read() for x in real.values()}
    # `cycle[k]` is the effect of `k` trips, and `phase` counts the trips modulo its length.
    cycle = [{place: place for place in swap}]
    while (order := {place: cycle[-1][source] for place, source in swap.items()}) != cycle[0]:
        cycle.append(order)
    phase, born = Register(ir.index(0)), now()
    refusal = TraceError("The buffers that this loop swaps are used in other ways too.")

    def assign(arrays: dict[Place, Tracer]) -> None:
        for place, array in arrays.items():
            variables.assign(place, array)

    def swapping_trip(i: Start) -> TripEnd:
        written = trace.regions[-1].journal
        end = loop.trip(i)
        unread = variables.dead(variables.places(), None)
        kept = [place.get() for place in written if place not in swap and place not in unread]
        swapped = all(place.get() is private[source] for place, source in swap.items())
        if not swapped or _refers_to([end.signal, kept], private.values()):
            raise refusal
        values = {place: place.get().value for place in swap}
        for place, array in private.items():
            array.storage.replace(values[place])
        assign(private)
        trace.assign(phase, (phase.value + 1) % len(cycle), born)
        return end

    def give_back(first: int) -> None:
        """Branch on the final phase, which is known to be at least `first`."""

        def restore() -> None:
            for place, source in cycle[first].items():
                real[source].store(private[place].value)
            assign({place: real[source] for place, source in cycle[first].items()})

        reached = first + 1 == len(cycle) or ops.equal(final, first)
        branches.branch(reached, restore, lambda: give_back(first + 1), variables)

    assign(private)
    for storage in contents:  # While the loop runs, any use of the real arrays is refused.
        storage.replace(Doubt(refusal))
    signal = retry(loop._replace(trip=swapping_trip))
    for storage, value in contents.items():
        storage.replace(value)
    final = ir.index(loop.trips % len(cycle)) if diagnosis.makes_every_trip else phase.value
    give_back(0)
    return signal
