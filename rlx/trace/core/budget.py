"""How large a program may be. Past these limits, compiling would take minutes or all the memory."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from rlx.errors import Error, Source, TraceError, is_library_file

if TYPE_CHECKING:
    from rlx.trace.core.state import Unroll

#: The operations that one trace may emit, those of a loop's body counted each time it is traced.
MOST_OPERATIONS = 500_000
#: Once an unrolled loop has emitted this many, its total is estimated, to refuse it early.
SAMPLED_OPERATIONS = 20_000
#: A short loop that could as well be rolled is unrolled to at most this many.
REPEATED_OPERATIONS = 1000
#: How many branches and loops may be open at once.
DEEPEST_NESTING, DEEPEST_LOOPS = 100, 12
#: The recursion limit while compiling. One call in the user's code takes several of rlx's frames.
STACK_FRAMES = 5000
#: The garbage collector's threshold while compiling. At the usual one, it spends a fifth of a long
#: trace going over the graph.
_YOUNG_OBJECTS = 100_000


class Budget:
    """What one trace has used.

    Its first refusal is raised again by every later operation. Otherwise each loop around would
    catch it, and spend as long again on unrolling.
    """

    def __init__(self) -> None:
        self.operations = 0
        self.refusal: Error | None = None
        #: How often the loops that are being unrolled will trace the code in hand.
        self._copies = 1

    @contextlib.contextmanager
    def repeating(self, trips: int) -> Iterator[None]:
        outer, self._copies = self._copies, self._copies * max(trips, 1)
        try:
            yield
        finally:
            self._copies = outer

    def can_repeat(self, operations: float) -> bool:
        """Whether a short loop that unrolls to this many is cheap, with all the copies of it."""
        return operations * self._copies <= REPEATED_OPERATIONS

    def refuse(self, refusal: Error) -> NoReturn:
        self.refusal = self.refusal or refusal
        raise self.refusal

    def count_operation(self, *node: object) -> None:
        self.operations += 1
        if self.refusal or self.operations > MOST_OPERATIONS:
            what = f"This function unrolls to more than {MOST_OPERATIONS:,} operations."
            self.refuse(TraceError(what, hint="Repeat work in loops over a `range` or an array."))

    def check_unrolling(
        self, start: int, done: int, trips: int, reason: Unroll | Error | None
    ) -> None:
        """Refuse a loop that is `done` with some of its `trips`, if the rest will not fit.

        `start` is the count of operations before it, and `reason` is why it was not rolled.
        """
        emitted = self.operations - start
        if emitted > SAMPLED_OPERATIONS and emitted * trips > MOST_OPERATIONS * done:
            why = f" It cannot stay a loop: {reason.what}" if reason else ""
            refusal = TraceError(
                f"This loop would unroll to more than {MOST_OPERATIONS:,} operations.{why}",
                hint=reason.hint if reason else "Loop over a `range` or an array.",
                where=reason.where if reason else None,
            )
            self.refuse(refusal)

    def check_nesting(self, depth: int, loops: int) -> None:
        if depth > DEEPEST_NESTING or loops > DEEPEST_LOOPS:
            refusal = TraceError(
                f"More than {DEEPEST_NESTING} branches and loops, or {DEEPEST_LOOPS} loops, are "
                "nested here. This may be a recursion whose end the data decides.",
                hint="Write recursion as a `while` loop, and a long `elif` as an array to index.",
            )
            self.refuse(refusal)


_lock = threading.RLock()
#: Python's settings before each of the compilations in progress. The first are the user's.
_settings: list[tuple[int, tuple[int, int, int]]] = []


@contextlib.contextmanager
def deep_stack() -> Iterator[None]:
    """Raise the recursion limit while compiling, and turn a `RecursionError` into a refusal."""
    with _lock:
        _settings.append((sys.getrecursionlimit(), gc.get_threshold()))
        sys.setrecursionlimit(max(STACK_FRAMES, sys.getrecursionlimit()))
        gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    except RecursionError as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = (Source(x.f_code.co_filename, line, x.f_code.co_name) for x, line in frames)
        raise TraceError(
            f"This recursion takes more than {sys.getrecursionlimit():,} frames to compile.",
            hint="Write it as a loop.",
            where=[None, *(x for x in lines if not is_library_file(x.file))][-1],
        ) from None
    finally:
        with _lock:
            frames_before, thresholds = _settings.pop()
            sys.setrecursionlimit(frames_before)
            gc.set_threshold(*thresholds)
