"""Working out a pure call while tracing, if all that it is given is known."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import generators, ir
from rlx.errors import Error
from rlx.ir import integers
from rlx.ir.types import kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers, coverage
from rlx.trace.core.coverage import Uncovered
from rlx.trace.core.guesses import Site
from rlx.trace.core.handles import Handle, has_state
from rlx.trace.core.known import NotKnown, inputs_of, insist, require
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Tail
from rlx.trace.core.python_state import BUFFERS
from rlx.trace.core.state import NeedsValues, Unroll, current
from rlx.trace.core.world import is_noted, start_again
from rlx.trace.flow import branches
from rlx.trace.flow.signals import NO_VARIABLES
from rlx.trace.host.arguments import is_foreign
from rlx.trace.host.results import TreeTemplate
from rlx.trace.numpy import registry
from rlx.trace.world import sharing
from rlx.trace.world.calls import HostFunction

#: A loop of up to this many trips is unrolled, if that makes a call's arguments known.
UNROLLED_TRIPS = 64


def _is_known(value: ir.Value, *, insists: bool = False) -> bool:
    """An integer argument is pinned, as it may decide a shape. A float is left to the host."""
    if ir.known(value) is not None:
        return True
    trace, inputs = current(), inputs_of(value)
    insists |= trace.world.recording is not None  # A host call would have no derivative.
    if not inputs <= trace.trips | trace.pinnable:
        return False
    if not insists and any(kind(x.dtype) in "fc" for x in inputs):
        return False
    if not (trips := inputs & trace.trips):
        return insist(value) is not None
    if insists or all(integers.bounds(x)[1] < UNROLLED_TRIPS for x in trips):
        raise Unroll("A library's function is given its index.")
    return False


def fix_sizes(given: list[Any]) -> None:
    """Start again, or unroll a loop, if that fixes a size without which a call is not covered."""
    for x in (x for x in containers.reachable(given) if isinstance(x, Tracer)):
        for size in (ir.index(axes.length(dim)) for dim in x.dims):
            _is_known(size, insists=True)


def spares_compilations(function: Any, needed: NeedsValues) -> bool:
    """Whether a host call is better than a compilation for each of the sizes that are `needed`.

    A derivative through it is refused, and then the sizes are fixed after all.
    """
    trace = current()
    are_sizes = needed.always and set() < needed.inputs <= trace.guards.sizes.keys()
    return are_sizes and not trace.world.closed_to and function not in registry.ITEMISERS


def needs_the_host(x: Any) -> bool:
    """Whether `x` is an object whose state is known only when the function runs."""
    return isinstance(x, Handle) or branches.is_callers_object(x)


def _can_be_known(things: list[Any]) -> bool:
    is_late = (isinstance(x, Either | Tail | containers.Text) for x in things)
    # A library would call such an object as it is, and not traced.
    is_callable = (callable(x) and containers.is_user_class(type(x)) for x in things)
    if any(is_late) or any(is_callable) or any(map(needs_the_host, things)):
        return False
    tracers = [x for x in things if isinstance(x, Tracer)]
    lengths = [ir.index(axes.length(dim)) for x in tracers for dim in x.dims]
    return all(map(_is_known, [*(x.value for x in tracers), *lengths]))


def folded(host: HostFunction, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`evaluate(*args, **kwargs)` now if that is possible, and otherwise the host call."""
    world, site = current().world, Site("made while tracing", host.name).key
    things = containers.reachable([host.function, args, kwargs])
    callbacks = [x for x in things if sharing.is_copy(x)]
    things += containers.reachable(cell for x in callbacks for cell in x.__closure__ or ())
    if world.closed_to and not any(map(needs_the_host, things)):
        pass  # A refusal may yet make the arguments known.
    elif is_noted(site) or not _can_be_known(things):
        return host(*args, **kwargs)
    global_generator = np.random.mtrand._rand
    state = generators.state_of(global_generator)
    try:
        with branches.tentatively(NO_VARIABLES):
            outcome = evaluate(*args, **kwargs)
    except Error as refusal:
        if world.closed_to or not (callbacks or isinstance(refusal, Uncovered)):
            raise
        return host(*args, **kwargs)
    if host.name.startswith("scipy") and generators.state_of(global_generator) != state:
        generators.restore(global_generator, state)
        if world.closed_to:
            return host(*args, **kwargs)
        start_again(site)
    note_origin(outcome, site)
    return outcome


def with_real_objects(call: Any) -> Any:
    """A known call, with SciPy's own objects for those of which the trace has only recipes."""
    if not any(map(sharing.is_recipe, containers.reachable(call))):
        return call
    template = TreeTemplate(call)
    return template.build([np.array(require(x, "by SciPy's own code")) for x in template.values])


def remade(
    host: HostFunction, implementation: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A traced call that may give an object which only SciPy can change, and must then make."""
    if is_noted(site := Site("made while tracing", host.name).key):
        return host(*args, **kwargs)
    try:
        outcome = implementation(*args, **kwargs)
    except NotKnown as refusal:  # An option, which SciPy itself can be given at run time.
        raise Uncovered(refusal.what, hint=refusal.hint, where=refusal.where) from None
    if coverage.members_of(outcome) is not None:
        current().world.makers.setdefault(id(outcome), (outcome, site))
    return outcome


def note_origin(outcome: Any, site: Any) -> None:
    """The library objects in `outcome` will do for as long as they are only read while tracing."""
    for x in containers.reachable([outcome]):
        if coverage.members_of(x) is not None:
            current().world.makers.setdefault(id(x), (current().made(x), site))
        is_data = containers.container_of(x) or (isinstance(x, np.ndarray) and not is_foreign(x))
        is_iterator = hasattr(type(x), "__next__") and type(x) not in BUFFERS
        if not is_data and has_state(x) and not is_iterator:
            current().world.origins.setdefault(id(x), (current().made(x), site))


def note_attribute(owner: Any, found: Any) -> None:
    """Call with what was found in an object that is not the program's own."""
    if origin := current().world.origins.get(id(owner)):
        note_origin(found, origin[1])
        if containers.is_mutable(found):
            current().world.origins[id(found)] = found, origin[1]
        if isinstance(found, Tracer):
            found.storage.on_write[None] = lambda _: start_again(origin[1])
    is_object = not containers.container_of(found) and has_state(found)
    if is_object and isinstance(owner, types.ModuleType | type) and not current().birth(found):
        current().outside.note_opaque(found)
