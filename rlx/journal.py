"""What one call of a compiled function has done to the world, so that nothing happens twice.

A call may run its program more than once: after a wrong guess, or to find out what an error was.
The nth host call from one place is made only the first time. A later run gets the same answer from
the journal, and draws the same random numbers, as the generators are rewound. A pure call is made
again, on that run's own operands.
"""

from __future__ import annotations

import collections
import contextvars
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rlx import generators
from rlx.errors import Error

#: A call that has had more from the host than this can no longer start over.
MOST_BYTES = 256 << 20

_current = contextvars.ContextVar["Journal | None"]("journal", default=None)
current = _current.get


class Log:
    """The host calls from one place: how many were made, how many this run has come to."""

    __slots__ = ("answers", "made", "reached")

    def __init__(self) -> None:
        self.made = self.reached = 0
        #: By the number of the call. One that gave nothing has no entry.
        self.answers: dict[int, Any] = {}


class Journal:
    """A context for all the runs of one call."""

    def __init__(self) -> None:
        self.logs: dict[Hashable, Log] = collections.defaultdict(Log)
        #: The memory that the logs hold, roughly, and whether they still hold all that they should.
        self.weight, self.is_complete = 0, True
        #: Whether every call so far has been harmless, and whether this run is a rehearsal.
        self.is_harmless, self.is_rehearsing = True, False
        #: The caller's objects, and by their handles those that host calls have given in this run.
        self.given: Sequence[Any] = ()
        self.objects: dict[int, Any] = {}
        self._handles = 0
        #: By address, the caller's generators that the program draws from, and those it holds.
        self.generators: dict[int, Any] = {}
        self.held_generators: dict[int, Any] = {}
        #: By `id`, all that it has had, with their first states.
        self._rewinds: dict[int, tuple[Any, Any]] = {}
        self._left: list[Any] = []
        #: The answers that a gradient will ask for again, by their positions.
        self.recorded: dict[Hashable, Any] = {}
        #: The arrays and functions that libraries have kept, which later writes must reach; and by
        #: `id` of an object, where those are that it keeps.
        self.kept: dict[Hashable, Any] = collections.defaultdict(weakref.WeakValueDictionary)
        self._keepers: dict[int, list[tuple[Hashable, int]]] = {}
        #: The `__exit__` of each open `with`, and what must be checked when the call ends.
        self.exits: list[Callable[..., Any]] = []
        self.last_checks: dict[Hashable, Callable[[], None]] = {}
        #: If the call is being profiled: by host call, how many seconds each took.
        self.times: collections.defaultdict[Any, list[float]] | None = None

    def __enter__(self) -> Journal:
        self._token = _current.set(self)
        return self

    def __exit__(self, cls: Any, error: BaseException | None, traceback: Any) -> None:
        _current.reset(self._token)
        while self.exits:
            if self.exits.pop()(cls, error, traceback) and error:
                raise Error(
                    "An exception that depends on the data reaches a context manager.",
                    hint="Catch it with `try` and `except` where it arises.",
                ) from error
        for check in () if error else self.last_checks.values():
            check()

    def hold(self, thing: Any) -> int:
        """A new handle for `thing`. That of a generator is its address."""
        handle = self._handles = self._handles + 1
        if type(thing) in generators.CLASSES:
            self.held_generators[handle := self._note_first_state(thing)] = thing
        self.objects[handle] = thing
        return handle

    def release(self, since: int, live: Sequence[int]) -> None:
        """Drop the objects after the first `since`, but for those that are `live`."""
        newer = [self.objects.popitem() for _ in range(len(self.objects) - since)]
        for handle, thing in reversed(newer):
            if handle in live:
                self.objects[handle] = thing
            else:
                self.held_generators.pop(handle, None)
                for key, identity in self._keepers.pop(id(thing), ()):
                    self.kept[key].pop(identity, None)

    def keep(self, key: Hashable, thing: Any, keeper: Any) -> None:
        """`thing` counts as kept for as long as it lives, or until the `keeper` is released."""
        self.kept[key][id(thing)] = thing
        self._keepers.setdefault(id(keeper), []).append((key, id(thing)))

    def draw_from(self, generator: Any) -> None:
        """Call before a run that draws from a generator of the caller's."""
        self.generators[self._note_first_state(generator)] = generator

    def _note_first_state(self, generator: Any) -> int:
        if id(generator) not in self._rewinds and self.is_complete:
            self._rewinds[id(generator)] = generator, generators.state_of(generator)
        return generators.address_of(generator)

    def has_room(self, nbytes: int, *, is_needed: bool) -> bool:
        """Whether to keep an answer. If one that `is_needed` has no room, all are forgotten."""
        if self.weight + nbytes <= MOST_BYTES:
            self.weight += nbytes
            return True
        if is_needed and self.is_complete:
            self.weight, self.is_complete = MOST_BYTES, False
            for log in self.logs.values():
                log.answers.clear()
        return False

    def pause(self) -> None:
        """Call when a run has ended that another will repeat."""
        self._left = [generators.state_of(x) for x, _ in self._rewinds.values()]

    def start_over(self) -> None:
        """Call before each run."""
        if not self.is_complete:
            raise Error(
                "This call must start over, and has had too much from the host to repeat it all.",
                hint="Call it again, or first on a smaller problem.",
            )
        rewinds, left, self._left = self._rewinds.values(), self._left, []
        if any(generators.state_of(x) != state for (x, _), state in zip(rewinds, left)):
            if self.logs:
                raise Error(
                    "This call must start over, but another thread has drawn from its generator.",
                    hint="Give each thread its own `np.random.default_rng`.",
                )
            self._rewinds = {i: (x, generators.state_of(x)) for i, (x, _) in self._rewinds.items()}
        for generator, state in self._rewinds.values():
            generators.restore(generator, state)
        for log in self.logs.values():
            log.reached = 0
        self.is_rehearsing = False
        self.objects.clear()
        self.held_generators.clear()
