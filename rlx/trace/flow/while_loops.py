"""Rolling a Python loop into a While.

What a While must carry from trip to trip shows only once its body has been traced. So the body is
traced in passes. Each starts from a layout wide enough for the state before the loop and for all
that earlier passes left, until a pass leaves nothing new. Where widening would never end, or would
give slow code, one of the `STRATEGIES` changes the loop instead.
"""

from __future__ import annotations

import math

from rlx import ir
from rlx.errors import Error, TraceError
from rlx.ir.types import DTYPES
from rlx.trace.arrays import dims as axes
from rlx.trace.core import members, moves
from rlx.trace.core.python_state import Contents
from rlx.trace.core.state import UNBOUND, Convert, Place, Region, Unroll, current, now
from rlx.trace.flow import (
    array_growth,
    branches,
    buffer_swaps,
    list_growth,
    list_room,
    replaced_lists,
)
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.joins import Form, Snapshot, StateLayout
from rlx.trace.flow.list_room import GrowthError
from rlx.trace.flow.loop_passes import (
    Diagnosis,
    Draft,
    Pass,
    PendingLoop,
    Retry,
    Rolled,
    Strategy,
    emit_while,
    sketch,
    trace_pass,
)
from rlx.trace.flow.signals import Signal
from rlx.trace.flow.signatures import ArraySignature, ContentsSignature, TreeSignature, signature_of

#: The most passes that a body gets, before or after any one strategy.
PASSES = 12
#: The most shapes that one variable may have, and the most things of any kind that it may be.
SHAPES, VARIANTS = 3, 40
#: A body of fewer operations costs too little to be worth a sketch.
SKETCHED_OPERATIONS = 100


def roll(loop: PendingLoop) -> Signal:
    """Emit a While, and return the signal that it ends with.

    Raises `Unroll` if the loop is better run in Python, and an `Error` if its body is refused.
    Either way, nothing of the attempt is left behind.
    """
    with branches.tentatively(loop.variables):
        return _roll(loop)


def _roll(loop: PendingLoop, *, drafts: bool = True) -> Signal:
    trace, own = current(), loop.variables.places()
    error, mark = trace.error.value, trace.mark()
    written: dict[Place, None] = dict.fromkeys(own)
    layout: StateLayout | None = None
    # All passes share one start. Otherwise objects from an earlier pass would seem to predate it.
    start = now()

    def snapshot() -> Snapshot:
        roots = branches.state_of(written, loop.signal, loop.variables.dead(own, None))
        return Snapshot(roots, start, inside=False)

    for attempt in range(PASSES):
        if branches.move_containers(written, start, loop.variables).old:
            written, layout = {x: None for x in written if not branches.moved_away(x)}, None
        region = Region(start, {p: p.get() for p in written}, own, conditional=True, is_loop=True)
        region.is_short = loop.is_short
        draft = region.draft = Draft() if drafts and not attempt else None
        entry = snapshot()
        layout = entry.layout.unify(layout) if layout else entry.layout
        revisions, spent = len(trace.revised_formats), trace.budget.operations
        try:
            layout.offer_merged_containers()
            body = trace_pass(loop, layout, region)
        except Convert as request:
            trace.rewind(mark)
            request.make()
            return _roll(loop._replace(packs=True))
        except GrowthError as growth:
            trace.rewind(mark)
            if trace.birth(growth.container) < start:
                if list_room.let_keys_differ(growth):
                    return _roll(loop._replace(packs=True))
                extension = growth.extension()
                if rolled := _treat(Diagnosis(loop, [extension] if extension else [], growth)):
                    return rolled.signal
            raise
        except (Error, Unroll):
            if not (draft and draft.has_sketches):
                raise
            trace.rewind(mark)  # It may be about a value that only a sketch made unknown.
            return _roll(loop, drafts=False)
        # No trip reads how an earlier one ended, so that need not settle.
        wider = layout.unify(body.end.layout.without(branches.RESULT))
        # If an older list's format has learnt a variant, the pass may have read its rows wrongly.
        is_sound = all(born > start for born in trace.revised_formats[revisions:])
        if wider == layout and is_sound and not (draft and draft.has_sketches):
            if body.moved_away:  # The next trip might use that container.
                body.moved_away.need()
            return branches.arrived(emit_while(loop, layout, entry, body), error, mark.failures)
        trace.rewind(mark)
        operations = trace.budget.operations - spent
        if rolled := _treat(_diagnose(loop, entry, body, operations, is_first_pass=not attempt)):
            return rolled.signal
        written |= dict.fromkeys(body.changes)
        layout = wider
        _refuse_endless_widening(layout, loop)
        around = next((x.draft for x in reversed(trace.regions) if x.is_loop), None)
        is_long = operations > SKETCHED_OPERATIONS
        if around and is_long and _will_stay_as_it_is(loop, layout, body, start):
            layout = snapshot().layout.unify(layout).unify(body.end.layout)
            return branches.arrived(sketch(loop, layout, body, around), error, mark.failures)
    raise TraceError(
        "What this loop's variables hold keeps changing in kind from trip to trip.",
        hint="Keep numbers and arrays in the variables that one trip passes to the next.",
    )


def _will_stay_as_it_is(loop: PendingLoop, layout: StateLayout, body: Pass, start: int) -> bool:
    """Whether later passes seem sure to give a While, and no shapes that a sketch would lack."""

    def has_one_shape(form: Form) -> bool:
        shapes = sum(
            isinstance(x, ArraySignature | TreeSignature | ContentsSignature) for x in form
        )
        return shapes < 2 and all(has_one_shape(y) for x in form.values() for y in x.children)

    has_data = any(x.effort == math.inf for x in body.scope.captures(()))
    may_unroll = loop.is_static and (loop.applied or current().last_traced_size > start)
    return has_data and not may_unroll and all(map(has_one_shape, layout.forms.values()))


def _diagnose(
    loop: PendingLoop, entry: Snapshot, body: Pass, operations: int, *, is_first_pass: bool
) -> Diagnosis:
    extensions = list_room.extensions(body.changes.items())
    return Diagnosis(
        loop,
        [] if any(GrowingList.of(x.items) for x in extensions) else extensions,
        changes=body.changes,
        is_first_pass=is_first_pass,
        makes_every_trip=loop.is_static and body.going is ir.TRUE,
        entry_differs=is_first_pass and _entry_differs(entry.layout, body.end.layout),
        start=entry.start,
        operations=operations,
    )


def _treat(diagnosis: Diagnosis) -> Rolled | None:
    """Roll the loop by the first strategy that applies."""
    for strategy in STRATEGIES:

        def retry(loop: PendingLoop, strategy: Strategy = strategy) -> Signal:
            return _roll(loop._replace(applied=(*loop.applied, strategy)))

        if rolled := strategy(diagnosis, retry):
            return rolled
    return None


def peel_first_append(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    """A loop's first item is often unlike the rest. Run it apart, so that the rest can be even."""
    return _peel(diagnosis.loop, retry) if list_growth.seems_even(diagnosis) else None


def peel_first_trip(diagnosis: Diagnosis, retry: Retry) -> Rolled | None:
    """Run the first trip apart, so that the While need not carry what only that trip sees."""
    return _peel(diagnosis.loop, retry) if diagnosis.entry_differs else None


def _peel(loop: PendingLoop, retry: Retry) -> Rolled | None:
    if loop.first:
        return None

    def run() -> Signal:
        signal, going = loop.trip(0)
        if going is False:
            return signal
        return retry(loop._replace(go=ir.TRUE if going is True else going, signal=signal, first=1))

    entered = loop.go if isinstance(loop.limit, int) else ir.both(loop.go, loop.limit > 0)
    return Rolled(branches.branch(entered, run, lambda: loop.signal, loop.variables))


#: Tried in this order on each pass that does not settle. If none applies, the layout is widened.
STRATEGIES: tuple[Strategy, ...] = (
    peel_first_append,
    list_growth.collect_appends,
    list_growth.slide_window,
    list_growth.absorb_fixed_items,
    list_growth.enlarge_lists,
    peel_first_trip,
    array_growth.pad_changing_arrays,
    buffer_swaps.swap_contents,
    replaced_lists.carry_replaced_lists,
)


def _entry_differs(entry: StateLayout, end: StateLayout) -> bool:
    def differs(before: Form, after: Form) -> bool:
        if not before or not after or signature_of(UNBOUND) in before:
            return False
        shared = [signature for signature in before if signature in after]
        if not shared:  # Scalars of two kinds are cheap to carry side by side.
            return any(isinstance(x, ArraySignature | TreeSignature) for x in after)
        return any(any(map(differs, before[s].children, after[s].children)) for s in shared)

    return any(
        differs(form, end.forms[key])
        for key, form in entry.forms.items()
        if key is not branches.RESULT
    )


def _refuse_endless_widening(layout: StateLayout, loop: PendingLoop) -> None:
    """Name the variable that takes a new shape, or holds a new object, on every pass."""

    def visit(form: Form, name: str) -> None:
        arrays = [x for x in form if isinstance(x, ArraySignature)]
        if len(arrays) > SHAPES or sum(isinstance(x, TreeSignature) for x in form) > SHAPES:
            if any(isinstance(x, TreeSignature) and x.cls in members.CLASSES for x in form):
                moves.try_moving_those_of(name)
            if not arrays and loop.most_trips > list_growth.FEWEST_ROWS:
                # Packed lists have one format on every pass, which spares a long unrolling.
                current().try_packing_all()
            shapes = ", ".join(f"{DTYPES[x.dtype]}{axes.describe(x.dims)}" for x in arrays)
            raise TraceError(
                f"`{name}` changes its size from trip to trip of this loop"
                + (f": {shapes}, ..." if arrays else "."),
                hint="Allocate an array at its full size before the loop, and assign into it.",
            )
        if len(form) > VARIANTS:
            raise TraceError(
                f"`{name}` is another Python object on each trip of this loop.",
                hint="Keep numbers and arrays in the variables that one trip passes to the next.",
            )
        for option in form.values():
            for child in option.children:
                visit(child, name)

    for key, form in layout.forms.items():
        if isinstance(key, Contents) and len(form) > 1:
            return  # The next pass raises `GrowthError` for it, which a strategy may treat.
        visit(form, getattr(key, "name", "the result"))
