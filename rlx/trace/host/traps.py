"""Refusing to run where NumPy has been asked to trap floating-point errors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy._core.umath import _extobj_contextvar  # type: ignore[attr-defined]

from rlx.errors import TraceError

#: The actions that a program can notice. The others only warn.
_TRAPS = ("raise", "call", "log")

#: Gives an object that stands for NumPy's settings in this thread, 30 times as fast as `np.geterr`.
numpy_settings = _extobj_contextvar.get


@functools.lru_cache(maxsize=16)
def is_trapping(settings: object) -> bool:
    """`settings` must be those that hold now."""
    return any(action in _TRAPS for action in np.geterr().values())


def refuse_traps(actions: Sequence[object] = ()) -> None:
    """Refuse the settings that hold now, or the `actions` that are about to."""
    if is_trapping(numpy_settings()) or (actions and any(str(x) in _TRAPS for x in actions)):
        raise TraceError(
            "Compiled code does not trap floating-point errors, as `np.errstate` or `np.seterr` "
            "asks here.",
            hint='Call it under `np.errstate(all="warn")`, and test the result with `np.isfinite`.',
        )
