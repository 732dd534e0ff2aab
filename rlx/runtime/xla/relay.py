"""Making an XLA program's host calls on the thread that called it.

XLA calls back from threads of its own, but a host call may hold a lock, draw a figure or read the
caller's context. So the program is launched from a second thread, while the caller serves it.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


class Relay:
    """Serves one compiled program, one run at a time."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        #: The requests and the replies of each run in progress. A host call may start another.
        self._runs: list[tuple[queue.SimpleQueue[Any], queue.SimpleQueue[Any]]] = []

    def __call__(
        self, call: Callable[..., Any], operands: Sequence[np.ndarray]
    ) -> Sequence[Any] | None:
        """The call's results, or None if the program is to stop."""
        requests, replies = self._runs[-1]
        requests.put((call, operands))
        return replies.get()

    def run(self, launch: Callable[[], T]) -> tuple[T, BaseException | None]:
        """What `launch` gives, and the exception with which a host call stopped it, if one did."""
        requests, replies = channels = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        outcome: list[Any] = []

        def work() -> None:
            try:
                outcome.append(jax.block_until_ready(launch()))
                jax.effects_barrier()
            except Exception as error:
                outcome[:] = [error]
            requests.put(None)

        with self._turn:
            self._runs.append(channels)
            threading.Thread(target=work, daemon=True).start()
            stopped = _serve(requests, replies)
            self._runs.pop()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0], stopped


def _serve(requests: queue.SimpleQueue[Any], replies: queue.SimpleQueue[Any]) -> Any:
    stopped = None
    while True:
        try:
            if (request := requests.get()) is None:
                return stopped
            replies.put(None if stopped else request[0](*request[1]) or ())
        except BaseException as error:  # Ctrl-C too, which the program hears at its next request.
            stopped = stopped or error
            replies.put(None)
