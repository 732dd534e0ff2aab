"""What devices do about Ctrl-C, a fork, and memory that runs out."""

from __future__ import annotations

# `signal` wraps this module in enums, which would add 11 us to a call that takes 25.
import _signal as signal
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from rlx.errors import DeviceError, Source
from rlx.ir import Type

#: How many arrays an out-of-memory error lists.
LISTED_ARRAYS = 3
FORK_HINT = (
    "A process cannot use a device that was opened before it was forked. Start workers with "
    '`multiprocessing.get_context("spawn")`, or use threads.'
)


class OutOfMemory(DeviceError, MemoryError):
    """It is a MemoryError too, as that is what NumPy raises."""


def call_does_not_fit(
    device: str, needed: int, arrays: Iterable[tuple[Type, Source | None]]
) -> OutOfMemory:
    """The error for a call that needs `needed` bytes, for `arrays` that these lines compute."""
    largest = sorted(dict.fromkeys(arrays), key=lambda x: -x[0].nbytes)[:LISTED_ARRAYS]
    listed = "".join(
        f"\n{type.nbytes:,} bytes for {type}" + (f", from\n{source}" if source else "")
        for type, source in largest
    )
    return OutOfMemory(
        f"The device {device!r} is out of memory: this call needs {needed:,} bytes.{listed}\n"
        "The call is:",
        hint="Use smaller arrays, or drop those that you no longer need. In a gradient, "
        "`rlx.checkpoint` saves memory by recomputing.",
    )


def refuse_if_forked(opener: int) -> None:
    """A runtime's threads do not survive a fork, and a call would wait for them for ever."""
    if os.getpid() != opener:
        raise DeviceError("This device belongs to the parent process.", hint=FORK_HINT)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back one Ctrl-C until the block ends. A second one gets through."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []

    def hold(*details: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        held.append(details)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
