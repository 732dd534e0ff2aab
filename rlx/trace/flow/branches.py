"""Branches on a condition that is not known when compiling.

`branch` traces both arms, each in a region whose writes are then undone. The states that the arms
left are joined into the results of one If, and those are *installed* in the places that either arm
wrote. `split` and its kin branch on what an `Either` is.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from rlx import ir
from rlx.errors import Error, Source, TraceError, is_library_file, user_source
from rlx.ir import integers
from rlx.ir.builder import current_scope
from rlx.ir.compose import close_if
from rlx.ir.types import INT64
from rlx.trace.arrays import operations
from rlx.trace.arrays.storage import Storage
from rlx.trace.arrays.tracer import Tracer, number
from rlx.trace.core import containers, coverage, moves
from rlx.trace.core.handles import Handle, has_state
from rlx.trace.core.known import peek
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, MovedAway, refuse_growing_list
from rlx.trace.core.python_state import DEAD, Cell, Contents, Entry, is_variable, will_change
from rlx.trace.core.runtime_errors import Aftermath, may_have_failed, record
from rlx.trace.core.state import UNBOUND, Convert, Place, Region, Register, Retrace, current, fact
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.joins import Path, Snapshot, StateLayout
from rlx.trace.flow.list_room import MOST_LISTS, GrowthError, let_keys_differ, make_room
from rlx.trace.flow.rebuilding import Rebuilder
from rlx.trace.flow.row_items import decided, undecided
from rlx.trace.flow.signals import NO_VARIABLES, Block, Signal, Variables, jumped, ran_to_end
from rlx.trace.host.results import TreeTemplate
from rlx.trace.syntax.source import in_python

Thunk = Callable[[], Any]

#: The root under which a region's own result is joined.
RESULT = "result"


class Unreachable(BaseException):
    """Every path to this point has failed, so there is nothing more to trace."""


def fail(error: BaseException) -> None:
    """Turn an exception that tracing met into one that is raised when this path is taken."""
    traceback, source = error.__traceback__, None
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not is_library_file(code.co_filename):
            source = Source(code.co_filename, traceback.tb_lineno, code.co_name)
        traceback = traceback.tb_next
    if isinstance(error, StopIteration) and not current().catching:
        # Python might take it for the end of a loop, and not let it through.
        what, hint = "The data decides where an iterator ends.", "Give `next` a default."
        if current().awaits_an_end:
            raise TraceError(what, hint="Use `while` or `break`.")
        return record(ir.TRUE, lambda: Error(what, hint=hint, where=source), (), source)
    template = TreeTemplate(error)
    record(ir.TRUE, template, template.values, source)


def run_path(thunk: Thunk) -> Any:
    """What `thunk` returns in the region just opened, or DEAD if it is certain to fail."""
    trace = current()
    depth = len(trace.regions)
    try:
        outcome = thunk()
    except (Error, RecursionError):
        raise
    except (Exception, SystemExit) as error:
        fail(error)
        outcome = DEAD
    except Unreachable:
        outcome = DEAD
    return discard_aftermaths(outcome, depth)


def discard_aftermaths(outcome: Any, depth: int) -> Any:
    """Inside `try`, put the state back to where it was at the first check that failed."""
    regions = current().regions
    while len(regions) > depth:
        aftermath = regions.pop()
        assert isinstance(aftermath, Aftermath)
        kept = {
            place: x for place, x in aftermath.journal.items() if not isinstance(place, Register)
        }
        arms = Region(journal=kept).undo, functools.partial(lambda x: x, outcome)
        outcome = _join(aftermath.failed, arms, tuple(kept), None, ignore_first=True)
    return outcome


@contextlib.contextmanager
def tentatively(variables: Variables) -> Iterator[None]:
    """Undo all that is traced inside, if it ends in a refusal or a `Retrace`."""
    trace, scope, own = current(), current_scope(), variables.places()
    region = Region(journal={place: place.get() for place in own}, variables=own)
    depth, nodes = len(trace.regions), len(scope.nodes)
    mark, remembered = trace.mark(), dict(trace.remembered)
    trace.regions.append(region)
    try:
        yield
    except (Error, Retrace):
        region.undo()
        scope.truncate(nodes)
        trace.remembered = remembered
        trace.rewind(mark)
        del trace.regions[depth + 1 :]
        raise
    finally:
        del trace.regions[depth]


def state_of(places: Iterable[Place], outcome: Any, dead: Collection[Place] = ()) -> dict[Any, Any]:
    """The roots to take a snapshot of. After a certain failure, only the error itself matters."""
    failed = outcome is DEAD and not current().catching
    roots: dict[Any, Any] = {}
    for place in places:
        if isinstance(place, Register):
            roots[place] = place.value or DEAD
        elif failed or place in dead or moved_away(place):
            roots[place] = DEAD
        else:
            roots[place] = place if isinstance(place, Storage) else place.get()
    return roots | {RESULT: outcome}


def moved_away(place: Place) -> MovedAway | None:
    """The marker in a container whose contents have been moved, if `place` is those."""
    children = place.get().children[:2] if isinstance(place, Contents) else ()
    return next((x for x in children if type(x) is MovedAway), None)


def _moved_already(places: Iterable[Place]) -> dict[int, tuple[Any, str]]:
    """The entries of `Mover.old` for what an inner branch has moved."""
    markers = ((x.owner, moved_away(x)) for x in places if isinstance(x, Contents))
    return {id(x): (x, marker.variable) for x, marker in markers if marker}


def move_containers(
    places: Iterable[Place], start: int, variables: Variables | None = None
) -> moves.Mover:
    """Give variables new containers for those older than `start`, where a note asks for that.

    Unless the statement's `variables` are given, no journal is told.
    """
    mover = moves.Mover(start, will_change)
    for place in places:
        if is_variable(place) and (count := moves.levels(place.name)):
            value = mover.moved(place.name, place.get(), count)
            variables.assign(place, value) if variables else place.set(value)
    mover.empty_the_old()
    return mover


def install(layout: StateLayout, values: dict[Path, ir.Value]) -> Any:
    """Put a joined state in its places, given `values` for its varying slots.

    Returns the joined result of the paths, which is DEAD if they all fail.
    """
    rebuilder, outcome = Rebuilder(layout, values), DEAD
    # Hubs are older than the storages linked to them, and must have their contents first.
    for storage in sorted(
        (x for x in layout.forms if isinstance(x, Storage)), key=lambda x: x.born
    ):
        if (contents := rebuilder.root(storage)) is not DEAD:
            storage.replace(contents)
    place: Any
    for place in layout.forms:
        if isinstance(place, Storage):
            continue
        value = rebuilder.root(place)
        if place is RESULT:
            outcome = value
        elif isinstance(place, Contents) and isinstance(value, Either):
            raise GrowthError(place, options_of(value))
        elif value is not DEAD:
            place.set(value)
            if is_variable(place):
                moves.note_holder(place.name, value)
        elif isinstance(place, Cell):
            place.set(UNBOUND)
    rebuilder.finish()
    return outcome


def _join(
    predicate: ir.Value,
    arms: Sequence[Thunk],
    own: tuple[Place, ...],
    variables: Variables | None,
    *,
    ignore_first: bool = False,
) -> Any:
    """Emit an If of the two `arms`, and return their joined result.

    `own` are the variables that they may assign. `variables` tells which of those are dead, or is
    None to keep them all. With `ignore_first`, the result of the first arm does not count.
    """
    trace = current()
    scopes, start = [ir.Scope(), ir.Scope()], Region().start
    ends = []
    for scope, arm, holds in zip(scopes, arms, (True, False)):
        region = Region(start, {}, own, facts=dict([fact(predicate, holds)]), conditional=True)
        with scope, trace.region(region):
            try:
                outcome = run_path(arm)
                if outcome is not DEAD:
                    trace.before_meeting(region.journal)
                ends.append((outcome, {place: place.get() for place in region.journal}))
            finally:
                region.undo()
    # Each snapshot must cover the places that either arm wrote, which are known only now. So each
    # arm's writes are put back for it, by undoing a journal that holds their new values.
    places = list(dict.fromkeys(place for _, written in ends for place in written))
    before, snapshots = Region(journal={place: place.get() for place in places}), []
    first, second = (before.journal | written for _, written in ends)
    rebound = [x for x in places if first[x] is not second[x]]
    name, gone = f"the result at {user_source()!r}", moves.Mover(start, will_change)
    outcomes = [x for x, _ in ends]
    is_chosen = outcomes[0] is not outcomes[1] and not any(x is DEAD for x in outcomes)
    for scope, (outcome, written) in zip(scopes, ends):
        Region(journal=written).undo()
        dead, result = (
            variables.dead(own, outcome) if variables else (),
            Entry({name: outcome}, name),
        )
        with scope, trace.region(Region()) as moving:
            live = [x for x in rebound if x not in dead and outcome is not DEAD]
            gone.old |= move_containers([*live, *[result] * is_chosen], start).old
            gone.old |= _moved_already(places)
            roots = state_of(places, result.get(), dead)
            if ignore_first and scope is scopes[0]:
                roots[RESULT] = DEAD
            snapshots.append(Snapshot(roots, start))
        moving.undo()
        before.undo()
    layout = snapshots[0].layout.unify(snapshots[1].layout)
    for place in places:
        if isinstance(place, Contents) and len(layout.forms[place]) > 1:
            raise GrowthError(place, [written.get(place) or place.get() for _, written in ends])
    if variables:  # An aftermath cannot be traced again.
        layout.offer_merged_containers()
    outputs = []
    for scope, snapshot in zip(scopes, snapshots):
        with scope:
            outputs.append(snapshot.outputs(layout))
    ranges = [
        [integers.bounds(x) for x in pair] if pair[0].type == ir.Type(INT64) else None
        for pair in zip(*outputs)
    ]
    results = close_if(predicate, scopes, outputs)
    for value, found in zip(results, ranges):
        if found:
            integers.assume(value, min(found[0][0], found[1][0]), max(found[0][1], found[1][1]))
    outcome = install(layout, dict(zip(layout.varying, results)))
    moves.note_holder(name, outcome, is_lasting=False)
    gone.empty_the_old()
    return outcome


def branch(
    predicate: ir.Value | bool, then: Thunk, otherwise: Thunk, variables: Variables = NO_VARIABLES
) -> Any:
    """`then() if predicate else otherwise()`. An arm may be traced more than once."""
    known = peek(predicate) if isinstance(predicate, ir.Value) else predicate
    if known is None:
        known = current().outcome(predicate)  # type: ignore[arg-type]
    if known is None:
        known = current().guards.decide(predicate)  # type: ignore[arg-type]
    if known is not None:
        return then() if known else otherwise()
    assert isinstance(predicate, ir.Value)
    trace = current()
    error, mark = trace.error.value, trace.mark()
    for attempt in itertools.count():
        try:
            outcome = _join(predicate, (then, otherwise), variables.places(), variables)
        except GrowthError as growth:
            trace.rewind(mark)
            if attempt > MOST_LISTS or not (let_keys_differ(growth) or make_room(growth)):
                raise
        except Convert as request:
            trace.rewind(mark)
            request.make()
        else:
            break
    return arrived(outcome, error, mark.failures)


def arrived(outcome: Any, error_before: ir.Value, failures_before: int = 0) -> Any:
    """Call after a join. Returns its `outcome`, or raises `Unreachable` if every path failed."""
    if outcome is DEAD:
        raise Unreachable
    trace = current()
    # No handler sees a miss, so none needs the state that came before one.
    is_watched = trace.catching and not all(x.is_miss for x in trace.failures[failures_before:])
    if is_watched and trace.error.value is not error_before:
        may_have_failed()
    return outcome


def split(x: Any, function: Callable[[Any], Any], variables: Variables = NO_VARIABLES) -> Any:
    """`function(x)`, traced once for each thing that `x` may be."""
    if not isinstance(x, Either):
        return function(x)
    first = options_of(x)[0]
    rest = x.only(lambda option: option is not first)
    return branch(
        x.holds(lambda option: option is first),
        lambda: function(first),
        lambda: split(rest, function, variables),
        variables,
    )


def merge_containers(place: Place, variables: Variables) -> None:
    """Have the things that a variable may be meet again, now that its containers move."""

    def assign(value: Any) -> None:
        if (part := undecided(value)) is None:
            return variables.assign(place, value)
        return split(part, lambda x: assign(decided(value, part, x)), variables)

    if undecided(place.get()) is not None:
        assign(place.get())


def splitting(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, traced once for each combination of the things that its arguments may be."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for i, x in enumerate(args):
            if isinstance(x, Either):
                return split(x, lambda y, i=i: wrapper(*args[:i], y, *args[i + 1 :], **kwargs))  # type: ignore[misc]
        for key, x in kwargs.items():
            if isinstance(x, Either):
                return split(x, lambda y, key=key: wrapper(*args, **kwargs | {key: y}))  # type: ignore[misc]
        return function(*args, **kwargs)

    return wrapper


def split_inside(
    data: Any, function: Callable[[Any], Any], wanted: Callable[[Either], bool] = lambda x: True
) -> Any:
    """`function(data)`, traced once for each thing that a `wanted` part of the data may be."""
    found: list[Any] = []
    containers.map_data(found.append, data)
    part = next((x for x in found if isinstance(x, Either) and wanted(x)), None)
    if part is None:
        return function(data)

    def settled(option: Any) -> Any:
        return split_inside(
            containers.map_data(lambda x: option if x is part else x, data), function, wanted
        )

    return split(part, settled)


def special(x: Any, name: str) -> Callable[..., Any] | None:
    """A special method that the user wrote for `x`, bound, and ready to be traced."""
    if keyed := Keyed.of(x):
        return keyed.special(x, name)
    refuse_growing_list(x)
    if isinstance(x, Tracer):
        return None
    if (members := coverage.members_of(x)) is not None:  # The library's code cannot take tracers.
        if name == "__setattr__" and name in members:
            return functools.partial(members[name], x)
        is_python = isinstance(getattr(type(x), name, None), types.FunctionType)
        return current().outside.hooks.callee(getattr(x, name)) if is_python else None
    if isinstance(x, Handle):
        return Handle.special(x, name)
    if is_builtin_type(type(x)):
        return None
    method = current().outside.class_attribute(type(x), name)
    if not isinstance(method, types.FunctionType):
        return Handle.special(x, name) if is_callers_object(x) else None
    derived = method.__globals__ is vars(functools) and not method.__closure__  # `total_ordering`
    if derived:
        method = current().outside.converted(in_python(functools)[method.__code__.co_name])
    return types.MethodType(current().outside.followed(method), x)


def is_callers_object(x: Any) -> bool:
    """Whether `x` is a real object from outside, whose state only a host call may read."""
    return current().outside.is_opaque(x) and has_state(x)


def is_builtin_type(cls: type) -> bool:
    return cls.__module__ in ("builtins", "numpy") and not containers.is_user_class(cls)


@splitting
def boolean(x: Any) -> Any:
    """Python's `bool(x)`, which may be traced."""
    if growing := GrowingList.of(x):
        return True if growing.fixed_count else boolean(number(growing.row_count()))
    if method := special(x, "__bool__") or special(x, "__len__"):
        return boolean(method())
    return number(operations.truth(x))


def truth(x: Any) -> ir.Value | bool:
    """`boolean(x)`, as a predicate for `branch`."""
    outcome = boolean(x)
    return outcome.value if isinstance(outcome, Tracer) else outcome


def then(signal: Signal, rest: Block, variables: Variables = NO_VARIABLES) -> Signal:
    """Run the `rest` of a block on the paths where the statement before it ran through."""
    if not isinstance(signal, Either):
        return rest() if signal is None else signal
    return branch(ran_to_end(signal), rest, lambda: jumped(signal), variables)


def returned(signal: Signal) -> Any:
    """What a function returns, given how its body ended."""
    return split(signal, lambda x: None if x is None else x.value)
