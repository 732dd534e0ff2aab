"""The debugging modes that are on. They share one variable, so that a call looks only once."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator

PLAIN, NANS = "plain Python", "watch for NaNs"

modes = contextvars.ContextVar(
    "modes", default=frozenset([PLAIN] if os.environ.get("RLX_DISABLE_JIT") == "1" else [])
)


@contextlib.contextmanager
def switched(mode: str, on: bool) -> Iterator[None]:
    token = modes.set(modes.get() | {mode} if on else modes.get() - {mode})
    try:
        yield
    finally:
        modes.reset(token)
