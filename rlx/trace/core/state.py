"""The trace in progress, and the journal through which branches and loops observe writes.

Both arms of a branch have to be traced, each from the same state. So an arm runs in a `Region`.
Before anything is overwritten there, the region's journal notes the `Place` and what it held. The
journal then tells what the arm changed, and lets that be undone. Things that were made inside the
region need no journal, so each object has a time of birth, from the clock `now`.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rlx import ir
from rlx.errors import Error, Source, is_library_file, user_source
from rlx.ir import builder
from rlx.trace.core.budget import Budget
from rlx.trace.core.guards import Guards

if TYPE_CHECKING:
    from rlx.trace.arrays.arranging import Twin
    from rlx.trace.arrays.rooms import Copies, Room
    from rlx.trace.core.guesses import Guesses
    from rlx.trace.core.identities import Identities, Originals
    from rlx.trace.core.runtime_errors import Failure
    from rlx.trace.core.world import World
    from rlx.trace.flow.loop_passes import Draft, Ending
    from rlx.trace.flow.row_formats import RowFormat
    from rlx.trace.flow.spans import Span
    from rlx.trace.host.captures import Outside
    from rlx.trace.packed_arguments import Packed

#: The values of `Trace.packs_from` that are tried in turn: long lists, all lists, none.
PACKINGS = (32, 0, math.inf)
#: A note for later traces, that they are to begin with the second of those.
PACK_ALL = "all lists are kept as arrays"
#: Another, that no way of keeping containers has let a refused loop stay one.
MUST_UNROLL = "long loops may unroll"

#: A clock that ticks on each call. What came from outside the function has the time zero.
now = itertools.count(1).__next__
#: The order of a derivative that is taken now: one more for each that is being traced around it.
derivative_order = contextvars.ContextVar("order", default=1)


class Marker:
    """A sentinel with a readable name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


#: What a variable or an attribute holds while it has no value.
UNBOUND = Marker("unset")


class Place(Protocol):
    """Something that a program can overwrite: a variable, an attribute, an array's contents."""

    def get(self) -> Any: ...

    def set(self, value: Any) -> None: ...


@dataclass(eq=False)
class Region:
    """A stretch of the program whose writes can be listed and undone: a branch or a loop body."""

    start: int = field(default_factory=now)
    #: What each written place held on entry.
    journal: dict[Place, Any] = field(default_factory=dict)
    #: The local variables that the region may assign. They are in the journal from the start.
    variables: tuple[Place, ...] = ()
    #: By `id`, containers that must not change here: a branch has merged them into a new one, which
    #: would not see the change.
    frozen: dict[int, Any] = field(default_factory=dict)
    #: The predicates whose outcome is known here, as that of a branch is in its arms.
    facts: dict[ir.Value, bool] = field(default_factory=dict)
    #: Whether the data decides how often the region runs.
    conditional: bool = False
    is_loop: bool = False
    #: Whether it is the body of a loop that is short enough to be unrolled instead.
    is_short: bool = False
    is_undone: bool = False
    #: Set for the first pass over a loop's body, in which inner loops may be only sketched.
    draft: Draft | None = None
    #: In a loop's body: by its owner, what is to free unused rows at the end of the trip.
    sweeps: dict[Hashable, Callable[[Ending], None]] = field(default_factory=dict)

    def undo(self) -> None:
        self.is_undone = True
        # Backwards, as an attribute and the whole of its object may both be in the journal.
        for place, value in reversed(self.journal.items()):
            place.set(value)


class Register:
    """A place for a value of the tracer's own, such as the error code."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def get(self) -> Any:
        return self.value

    def set(self, value: Any) -> None:
        self.value = value


class NeedsValues(BaseException):
    """The trace must start again, with these scalar inputs *pinned*: made constants."""

    def __init__(self, inputs: set[ir.Value], *, always: bool = True) -> None:
        """Without `always`, other values of those inputs may do."""
        self.inputs, self.always, self.where = inputs, always, user_source()


class Retrace(BaseException):
    """Not a refusal: a part of the program is to be undone, and traced in another way."""


class Unroll(Retrace):
    """The loop being rolled is better run in Python. Raise it only under a loop that can be."""

    def __init__(self, what: str, *, hint: str = "") -> None:
        """`explain` shows `what`. So does the refusal, with the `hint`, if the loop is too long."""
        self.what, self.hint, self.where = what, hint, user_source()


class HasNoData(Unroll):
    """The loop being rolled works on known values alone."""

    def __init__(self) -> None:
        super().__init__("It involves no data.", hint="Compute it outside the function.")


class Convert(Retrace):
    """A container is to be kept as arrays from before the branch or the loop being traced."""

    def __init__(self, container: Any, change: Callable[[], object]) -> None:
        self.container, self.change = container, change

    def make(self) -> None:
        """Call where a branch or a loop has been undone. This raises if that is not far enough."""
        convert(self.container, self.change)


class Mark(NamedTuple):
    """How long the trace's lists were at some moment."""

    failures: int
    loops: int


class LoopDecision(NamedTuple):
    """Whether a loop became a While or ran in Python, and why, for `explain`."""

    source: Source | None
    rolled: bool
    reason: str


class Trace:
    """Everything that tracing one call needs to remember."""

    outside: Outside
    world: World
    #: A `GraphBuilder`'s trace is active only during an operation. It sets this to a context
    #: manager that activates the trace again.
    owner: Callable[[], contextlib.AbstractContextManager[None]] | None = None

    #: The frame that calls the user's function, while that runs.
    first_frame: FrameType | None = None

    def __init__(self, scope: ir.Scope, guesses: Guesses) -> None:
        self.scope, self.guesses, self.budget = scope, guesses, Budget()
        scope.rewriter = self.budget.count_operation
        self.guards = Guards()
        #: A list of this many like items may be kept as arrays; and what `packs` has answered.
        self.packs_from: float = PACKINGS[0]
        self.packed: set[bool] = set()
        #: By kind, the pools of records; and the records whose kinds may need one.
        self.record_pools: dict[Hashable, Any] = {}
        self.suspect_records: list[Any] = []
        #: Whether rows and branches are to hold containers themselves, and whether any holds one.
        self.by_reference = self.has_stand_ins = False
        #: Whether to try the other ways of keeping containers before a size is fixed for a loop,
        #: and whether a loop has been refused for that.
        self.keeps_sizes = self.has_kept_a_size = False
        #: Whether a refusal has been let stand, although its loop could have unrolled.
        self.has_kept_a_loop = False
        self.list_pools: dict[Hashable, Any] = {}
        #: By `id`, the containers that paths are not to merge, each with the region it was made in.
        self.kept_apart: dict[int, tuple[Any, Region]] = {}
        #: How many lookups in tables have been traced.
        self.lookups = 0
        #: The formats that containers share, and by `id` the packed copies of lists of constants.
        self.formats: dict[Hashable, Any] = {}
        self.copies: dict[int, tuple[list[Any], RowFormat, list[ir.Constant]]] = {}
        #: By their bounds, the rooms of the arrays that the open loops make longer.
        self.rooms: dict[int, Room] = {}
        self.room_copies: Copies = {}
        #: The rooms of the lists that have been made arrays, each with the bound of such an array.
        self.listed_rooms: dict[Room, int] = {}
        #: Whether a refusal may be met by tracing again with more of the arguments fixed.
        self.can_repeat = True
        #: The open regions, outermost first. The first is the whole function.
        self.regions = [Region(start=0)]
        #: The code of the first failure on the path taken, or zero.
        self.error = Register(ir.constant(0, np.int32))
        self.failures: list[Failure] = []
        self.loops: list[LoopDecision] = []
        #: The values that a failure's message shows, by type and by position among that type.
        self.details: dict[tuple[ir.Type, int], Register] = {}
        #: How many `try` statements with handlers are open.
        self.catching = 0
        #: How many calls of the user's `__next__` are open, each for a loop that Python runs.
        self.awaits_an_end = 0
        #: The product of the trip counts of the loops being unrolled.
        self.unrolling = 1
        #: Whether one of them `HasNoData`, so that no list in it is worth packing.
        self.is_plain_python = False
        #: The scalar inputs that `NeedsValues` can turn into constants.
        self.pinnable: set[ir.Value] = set()
        #: The trip counters of the loops being rolled that could be unrolled instead.
        self.trips: set[ir.Value] = set()
        #: By `id`, containers that stand in for others, on some paths or on all. Each comes with
        #: itself and those others. They must not change, as the others would not follow.
        self.doubles: dict[int, tuple[Any, ...]] = {}
        #: For such a container in a variable: that variable's name, how deep it lies, and itself.
        self.holders: dict[int, tuple[str, int, Any]] = {}
        #: What each arm of a branch calls at its end, with its journal.
        self.before_meeting: Callable[[Mapping[Place, Any]], None] = lambda _: None
        #: The formats with a row that may stand for the same container as another row or object.
        self.shared_rows: set[RowFormat] = set()
        #: Whether a branch or a loop has given a copy of a container that it put in a row.
        self.has_copied_a_row = False
        self.identities: Identities | None = None
        #: What was made anew where paths met, or from a row, and so has lost its `id`.
        self.rebuilt: dict[int, Any] = {}
        #: By its storage, how NumPy would make a copy that may be a view.
        self.twins_made: dict[Any, Twin] = {}
        #: Counts the writes to storages that others are linked to, so that those can cache reads.
        self.hub_writes = 0
        #: Each time that a `RowFormat` learns something, its time of birth is added here.
        self.revised_formats: list[int] = []
        #: By `id`, the caller's lists and arrays that have been read from rows.
        self.spans: dict[int, tuple[Any, Span]] = {}
        #: By the `id` of its copy, each of the caller's containers that is kept as arrays.
        self.packed_arguments: dict[int, Packed] = {}
        #: For each of their columns of arrays or containers, how the host finds those again.
        self.originals: list[Originals] = []
        #: By `id`, the arrays whose class is the user's own.
        self.subclassed: dict[int, Any] = {}
        #: The results of functions with a `functools.cache`, and of lookups in tables.
        self.remembered: dict[tuple[Any, ...], Any] = {}
        #: Whether the generator about to be started is to give its loops, and not its first item.
        self.wants_loops = False
        #: When the program last used a traced number as the size of an axis.
        self.last_traced_size = 0
        #: By `id`, iterators that cannot be used again, as their position depends on the data.
        self.spent: dict[int, Any] = {}
        self._births: dict[int, tuple[int, Any, CodeType | None, int]] = {}
        self._labels: dict[Hashable, ir.Constant] = {}

    def label(self, key: Hashable) -> ir.Constant:
        """A small integer that stands for `key` at run time. None has zero."""
        if key not in self._labels:
            self._labels[key] = ir.constant(0 if key is None else len(self._labels) + 1, np.int32)
        return self._labels[key]

    def decide(self, *, rolled: bool, reason: str) -> None:
        self.loops.append(LoopDecision(user_source(), rolled, reason))

    def mark(self) -> Mark:
        return Mark(len(self.failures), len(self.loops))

    def rewind(self, mark: Mark) -> None:
        """Forget what has been listed since `mark`, by code that will be traced again."""
        del self.failures[mark.failures :], self.loops[mark.loops :]

    def made(self, thing: Any) -> Any:
        """Note that the program has just made a mutable Python object."""
        if id(thing) not in self._births:
            self._births[id(thing)] = now(), thing, *_user_position()
        return thing

    def is_made(self, thing: Any) -> bool:
        return id(thing) in self._births

    def succeeds(self, new: Any, old: Any) -> None:
        """Note that a container which has just been `made` takes the place of another."""
        self._births[id(new)] = *self._births[id(new)][:2], *self._births[id(old)][2:]
        self.rebuilt[id(new)] = new
        if self.identities:
            self.identities.give(new, self.identities.of(old))

    def birth(self, thing: Any) -> int:
        """When `made` was told of `thing`, or zero if it never was."""
        return self._births.get(id(thing), (0,))[0]

    def origin(self, thing: Any) -> Hashable:
        """Where in the user's code `thing` was made."""
        return self._births.get(id(thing), ())[2:]

    def packs(self, length: float) -> bool:
        """Whether to keep a list of this length as arrays. After a refusal, the answers change."""
        self.packed.add(answer := length >= self.packs_from != math.inf)
        return answer

    def try_other_ways(self, refusal: Error) -> None:
        """Rather than unroll a refused loop at length, keep its containers in the other ways."""
        has_others = self.has_stand_ins or False in self.packed
        if has_others and self.can_repeat and MUST_UNROLL not in self.guesses.by_site:
            self.has_kept_a_loop = True
            self.budget.refuse(refusal)

    def try_packing_all(self) -> None:
        """Start again with all lists kept as arrays, if that is untried and would differ."""
        if (
            False in self.packed
            and self.packs_from == PACKINGS[0]
            and PACK_ALL not in self.guesses.by_site
        ):
            self.guesses.by_site[PACK_ALL] = True
            raise NeedsValues(set())

    @property
    def conditional(self) -> Region:
        """The innermost branch or loop body, or else the region of the whole function."""
        return next((x for x in reversed(self.regions) if x.conditional), self.regions[0])

    @property
    def can_unroll(self) -> bool:
        """Whether a refusal here would make a short loop unroll, and its numbers known."""
        return any(x.is_short for x in self.regions)

    def outcome(self, predicate: ir.Value) -> bool | None:
        """What `predicate` is on the path being traced, if the open regions tell."""
        predicate, holds = fact(predicate, True)
        found = (x.facts[predicate] == holds for x in self.regions if predicate in x.facts)
        return next(found, None)

    def is_carried(self, thing: Any) -> bool:
        """Whether `thing` is older than a While whose body is being traced."""
        return any(x.is_loop and self.birth(thing) < x.start for x in self.regions)

    def touch(self, place: Place, born: int = 0) -> None:
        """Call before writing to `place`, which has existed since the time `born`."""
        for region in reversed(self.regions):
            if born >= region.start or place in region.journal:
                break
            region.journal[place] = place.get()

    def assign(self, place: Place, value: Any, born: int = 0) -> None:
        """Write to `place`, through the journal."""
        self.touch(place, born)
        place.set(value)

    @contextlib.contextmanager
    def region(self, region: Region) -> Iterator[Region]:
        """Open `region`. Leaving it does not undo it."""
        depth = len(self.regions)
        region.journal.update((place, place.get()) for place in region.variables)
        self.regions.append(region)
        try:
            nested = [x.is_loop for x in self.regions if x.conditional]
            self.budget.check_nesting(len(nested), sum(nested))
            yield region
        finally:
            del self.regions[depth:]


def fact(predicate: ir.Value, outcome: bool) -> tuple[ir.Value, bool]:
    """An entry of `Region.facts`, which is the same for `p` and for `not p`."""
    is_negation = predicate.op is ir.ops.invert
    return fact(predicate.inputs[0], not outcome) if is_negation else (predicate, outcome)


def _user_position() -> tuple[CodeType | None, int]:
    frame: FrameType | None = sys._getframe(2)
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame else (None, 0)


class _Active(threading.local):
    trace: Trace | None = None


_active = _Active()


def is_tracing() -> bool:
    return _active.trace is not None


def current() -> Trace:
    if _active.trace is None:
        raise builder.leak_error()
    return _active.trace


class activate:
    """A context in which `trace` is this thread's current one.

    It is not written as a generator: Ctrl-C could leave that suspended, and its clean-up would run
    later, in the middle of another trace.
    """

    def __init__(self, trace: Trace | None) -> None:
        self._trace, self._outer = trace, _active.trace

    def __enter__(self) -> None:
        _active.trace = self._trace

    def __exit__(self, *exception: object) -> None:
        _active.trace = self._outer


def abandon() -> None:
    """Forget this thread's trace, after a Ctrl-C that may have skipped an exit."""
    _active.trace = None
    builder.abandon()


def may_be_differentiated() -> bool:
    """Whether a derivative may be taken of what is being traced, now or of its graph later."""
    return derivative_order.get() > 1 or bool(current().world.closed_to)


def current_owner() -> Callable[[], contextlib.AbstractContextManager[None]] | None:
    return None if _active.trace is None else _active.trace.owner


def owned(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tracer's method, so that it activates the trace of the tracer's `GraphBuilder`."""

    def call(tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tracer.owner is None or is_tracing():
            return method(tracer, *args, **kwargs)
        with tracer.owner():
            return method(tracer, *args, **kwargs)

    return call


def convert(container: Any, change: Callable[[], object]) -> None:
    """Call `change` on a container, at a point that every path to a use of it goes through."""
    if current().birth(container) < current().conditional.start:
        raise Convert(container, change)
    change()
