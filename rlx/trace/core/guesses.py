"""Guess, check, replay: facts that the tracer needs and that only a run can give.

The trace holds a guess, such as a bound on a size, and the program checks it. A *miss* ends the run
as any failure does, so the caller's objects are left as they were. The guess is then widened, the
function is traced again, and the call starts over.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import Error, Source, TraceError, is_library_file, user_source
from rlx.trace.core.known import peek
from rlx.trace.core.runtime_errors import record
from rlx.trace.core.state import current

#: A guess that has been widened this often is taken never to settle.
MOST_MISSES = 40


class Guesses:
    """What one function's runs have shown so far. It stays the same while a call is traced."""

    def __init__(self) -> None:
        self.by_site: dict[Hashable, Any] = {}
        self.misses: dict[Hashable, int] = {}


class Site:
    """The place in the user's program that is being traced now, and one fact that is needed there.

    It is the same in every trace, and for every trip of a loop. `what` names the fact in a refusal,
    and `details` tell apart the facts that one place may need.
    """

    def __init__(self, what: str, *details: Hashable, anywhere: bool = False) -> None:
        """With `anywhere`, only the `details` say which fact it is."""
        trace = current()
        self.what, self.source, self.guesses = what, user_source(), trace.guesses
        self.key = what, details, () if anywhere else _user_stack(trace.first_frame)
        #: None until a run has missed here.
        self.guess: Any = self.guesses.by_site.get(self.key)

    def check(self, ok: ir.Value, widen: Callable[..., Any], *seen: ir.Value) -> None:
        """Miss unless `ok`. The next guess is then `widen(*seen)`, of their run-time contents."""
        if not peek(ok):
            record(~ok, functools.partial(Miss, self, widen), seen, self.source, is_miss=True)

    def is_kin(self, key: Hashable) -> bool:
        """Whether `key` is that of this place and fact, whatever the details."""
        return type(key) is tuple and key[::2] == self.key[::2]

    def revise(self, guess: Any) -> None:
        """Set the guess for later traces, unless another run has changed it since this trace."""
        guesses = self.guesses
        if guesses.by_site.get(self.key) is not self.guess:
            return
        guesses.misses[self.key] = misses = guesses.misses.get(self.key, 0) + 1
        if misses > MOST_MISSES:
            raise TraceError(
                f"{self.what.capitalize()} keeps changing, and each change takes a compilation.",
                hint="Give it a fixed size and type, or do this outside the function.",
                where=self.source,
            )
        guesses.by_site[self.key] = guess


class Miss(Error):
    """A guess was wrong. Users see this only from a program that cannot be traced again."""

    def __init__(self, site: Site, widen: Callable[..., Any], *seen: Any) -> None:
        super().__init__(
            f"{site.what.capitalize()} is not what this program was compiled for.",
            hint="Call the `rlx.jit` function on such data first, and then make the program again.",
            where=site.source,
        )
        self.site, self.widen, self.seen = site, widen, seen

    def learn(self) -> None:
        self.site.revise(self.widen(*self.seen))


def _another() -> object:
    return object()


def end_path() -> None:
    """Call where the trace can go no further for want of a guess. A run that gets here misses."""
    Site("the result of a host call").check(ir.FALSE, _another)


def has_ended_a_path(since: int) -> bool:
    """Whether `end_path` has been called since the trace had this many failures."""
    misses: Any = (x.make for x in current().failures[since:] if x.is_miss)
    return any(_another in make.args for make in misses)


def bound(n: ir.Value, at_least: int, what: str = "this size") -> int:
    """An integer that `n` does not exceed in the code that follows. A miss at least doubles it."""
    site = Site(what)
    most = max(site.guess or 0, at_least)

    def widen(seen: np.ndarray) -> int:
        return max(2 * most, 1 << (int(seen) - 1).bit_length())

    site.check(n <= most, widen, n)
    return most


def _user_stack(first: FrameType | None) -> tuple[tuple[Source, int], ...]:
    """The position of each of the user's frames, from the innermost out to the trace's `first`."""
    positions = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not first:
        code = frame.f_code
        if not is_library_file(code.co_filename):
            source = Source(code.co_filename, frame.f_lineno, code.co_qualname)
            positions.append((source, frame.f_lasti))
        frame = frame.f_back
    return tuple(positions)
