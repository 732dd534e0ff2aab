"""Starting jax without a trace in the user's process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterator

import numpy as np

#: Whether jax claims most of a GPU's memory. It reads this variable once, as it starts.
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
#: jax sets the last two itself, and TensorFlow or a child process would heed them too.
_READ_AT_START = (PREALLOCATE, "TF_CPP_MIN_LOG_LEVEL", "TPU_SKIP_MDS_QUERY")

_lock = threading.RLock()
_forked_after_start = False


@functools.cache
def import_jax() -> None:
    """Importing jax calls `np.random.rand`, which would shift the numbers of a seeded script.

    Those draws come from another stream. Rewinding the global one afterwards would repeat what
    other threads have drawn meanwhile.
    """
    with _lock:
        shared, importer = np.random.rand, threading.get_ident()

        @functools.wraps(shared)
        def rand(*shape: int) -> object:
            is_jax = threading.get_ident() == importer and np.random.rand is rand
            return np.random.default_rng().random(shape or None) if is_jax else shared(*shape)

        try:
            vars(np.random)["rand"] = rand
            importlib.import_module("jax")
        finally:
            np.random.rand = shared


@contextlib.contextmanager
def starting_jax() -> Iterator[None]:
    """For the block that opens jax's devices. jax is told to leave GPU memory for rlx's pool."""
    unset = [name for name in _READ_AT_START if name not in os.environ]
    try:
        os.environ.setdefault(PREALLOCATE, "false")
        import_jax()
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def has_lost_threads() -> bool:
    """Whether this process was forked from one in which jax had started. It would hang here."""
    return _forked_after_start


def _note_fork() -> None:
    global _forked_after_start
    _forked_after_start = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
