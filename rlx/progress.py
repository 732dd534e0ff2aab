"""Stages of slow work: each is timed and logged, and a long one shows on a terminal."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TextIO

#: Work shows on a terminal after this many seconds, and is then redrawn this often.
PATIENCE, REDRAW = 2.0, 0.2

logger = logging.getLogger("rlx")


@dataclass
class Stage:
    name: str
    #: How long it took, or None while it runs.
    seconds: float | None = None
    #: The stages that its thread began within it.
    parts: list[Stage] = field(default_factory=list)

    @property
    def activity(self) -> str:
        """Its name, and those of its parts that are running."""
        running = [part.activity for part in self.parts[-1:] if part.seconds is None]
        return ": ".join([self.name, *running])


_current: contextvars.ContextVar[Stage | None] = contextvars.ContextVar("stage", default=None)
#: Held by the thread whose line is on the terminal.
_terminal = threading.Lock()


@contextlib.contextmanager
def stage(name: str) -> Iterator[Stage]:
    """Do some work as a stage, such as "tuning kernels". It is too dear for a warm call."""
    outer, inner = _current.get(), Stage(name)
    if outer:
        outer.parts.append(inner)
    token, start = _current.set(inner), time.perf_counter()
    try:
        with contextlib.nullcontext() if outer else _shown(inner, sys.stderr):
            yield inner
    finally:
        inner.seconds = time.perf_counter() - start
        _current.reset(token)
    logger.log(logging.DEBUG if outer else logging.INFO, "%s took %.3f s", name, inner.seconds)


@contextlib.contextmanager
def _shown(work: Stage, stream: TextIO | None) -> Iterator[None]:
    # Programs put objects there that can do no more than write.
    if getattr(stream, "closed", True) or not getattr(stream, "isatty", bool)():
        yield
        return
    done, start = threading.Event(), time.perf_counter()

    def draw() -> None:
        line = f"rlx: {time.perf_counter() - start:.0f} s, {work.activity}"
        # A line that wrapped, or held a newline, could not be erased.
        line = "".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line}\x1b[K", end="", file=stream, flush=True)

    def show() -> None:
        done.wait(PATIENCE)
        while not done.is_set():
            if _terminal.acquire(timeout=REDRAW):
                try:
                    while not done.wait(REDRAW):
                        draw()
                    print("\r\x1b[K", end="", file=stream, flush=True)
                finally:
                    _terminal.release()

    painter = threading.Thread(target=show, name="rlx progress", daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()
