"""What a trace remembers about its host calls."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from rlx import ir
from rlx.errors import Source
from rlx.trace.core.state import NeedsValues, Register, current, now


class Role(enum.Enum):
    """What the code being traced is to a function with a custom derivative."""

    NONE = "It is outside any."
    FUNCTION = "It is the function, whose host calls are made once."
    BODY = "It is the function again, to be transformed, which recalls those answers."
    RULE = "It is a rule, which gets the function's answers where it makes the same calls."


@dataclass(eq=False)
class Recording:
    """Inside a transform, answers are kept by position, for a gradient that repeats the code."""

    born: int = field(default_factory=now)
    position: Register = field(default_factory=lambda: Register(ir.index(0)))
    #: A float that depends on all that library objects have been given. A handle is an integer, so
    #: a derivative that went through one would otherwise be lost without a word.
    taint: Register = field(default_factory=lambda: Register(ir.constant(0.0)))


def surroundings() -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
    """The settings that a program changes while it is traced, and that its host calls must see."""
    return dict(np.get_printoptions()), dict(np.geterr()), list(warnings.filters)


#: By their positions among a call's objects: each library object that is used after a write to the
#: caller's arrays, with the first line that does so, and those arrays.
Exposed = dict[int, tuple[Source | None, set[int]]]


class World:
    def __init__(self, *, closed_to: str = "", tries: bool = False) -> None:
        #: What is being made, such as "a saved function", if that can hold no host call.
        self.closed_to = closed_to
        #: Whether to try calls on samples, where no run has shown what they give.
        self.tries = tries
        self.surroundings = surroundings()
        #: How many calls have been traced that are more than reports.
        self.calls = 0
        #: Whether a guess is one that no run has shown.
        self.is_unsure = False
        #: By the key of a site, what trying it gave.
        self.trials: dict[Hashable, Any] = {}
        self.recording: Recording | None = None
        self.role = Role.NONE
        #: How many `with` statements are open that would see an exception.
        self.watchers = 0
        #: By `id`, the library objects that were made while tracing, and the sites that made them.
        self.origins: dict[int, tuple[Any, Hashable]] = {}
        #: Likewise those that the trace can take apart, which the host makes only to change them.
        self.makers: dict[int, tuple[Any, Hashable]] = {}
        self.exposed: Exposed = {}
        #: The arrays that are copies of ones that libraries hold.
        self.mirrors: dict[Hashable, Any] = {}
        #: Of the functions that libraries have kept: their variables, and their shared globals.
        self.kept_variables: dict[Hashable, list[tuple[Any, Any]]] = {}
        self.kept_roots: dict[str, Any] = {}
        #: The state that functions on the host can reach, and that was left to them.
        self.left_roots: dict[str, Any] = {}
        #: Whether a host call is given a library's object, and whether one may change such.
        self.uses_objects = self.changes_objects = False
        #: The sizes that host calls have kept open. They are the first to be fixed after a refusal.
        self.spared: set[ir.Value] = set()
        #: Where a lock is taken.
        self.lock: Source | None = None

    @contextlib.contextmanager
    def closed(self, to: str) -> Iterator[None]:
        before, self.closed_to = self.closed_to, to
        try:
            yield
        finally:
            self.closed_to = before

    @contextlib.contextmanager
    def recorded(self, role: Role | None = None) -> Iterator[None]:
        before = self.recording, self.role
        self.recording, self.role = self.recording or Recording(), role or self.role
        try:
            yield
        finally:
            self.recording, self.role = before


def start_again(*notes: Hashable) -> NoReturn:
    """Trace the function anew, with these among the notes that `is_noted` finds."""
    current().guesses.by_site.update(dict.fromkeys(notes, True))
    raise NeedsValues(set())


def is_noted(note: Hashable) -> bool:
    return note in current().guesses.by_site


def will_outlast_tracing(*things: Any) -> None:
    """Call before `things` are changed or used at run time, as each call must make its own."""
    origins = {} if current().world.closed_to else current().world.origins
    if sites := [origins[id(x)][1] for x in things if id(x) in origins]:
        start_again(*sites)
