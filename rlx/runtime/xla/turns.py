"""Keeping buffers whole while XLA writes them.

A write hands a buffer's array to XLA and puts the result in its place. In between, the buffer has
no contents, so no other thread may look at it, and Ctrl-C must wait.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx.runtime.device import Data, DeviceBuffer
from rlx.runtime.faults import uninterrupted

#: Held by whatever uses the array of a buffer.
BUFFERS_LOCK = threading.RLock()


def takes_turns(run: Callable[..., list[Data]]) -> Callable[..., list[Data]]:
    """For the `run` method of an executable that has `writes`."""

    @functools.wraps(run)
    def in_turn(self: Any, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        if {*map(type, operands)} <= {np.ndarray}:
            return run(self, operands, resident=resident)
        with BUFFERS_LOCK:
            if not any(isinstance(operands[i], DeviceBuffer) for i in self.writes.values()):
                return run(self, operands, resident=resident)
            with uninterrupted():
                return run(self, operands, resident=resident)

    return in_turn
