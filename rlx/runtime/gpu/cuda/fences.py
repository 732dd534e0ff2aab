"""Ordering rlx's stream against those of other libraries, without making the host wait.

They all use the GPU's primary context, so a fence covers the whole of that. It therefore holds for
streams that rlx was never told of, and keeps no handle to one that its owner may destroy.
"""

from __future__ import annotations

from cuda.bindings import driver as cu

from rlx.runtime.gpu.cuda.context import check
from rlx.runtime.gpu.cuda.driver import CudaDriver


class Fences:
    """They take no lock, as finalisers use them: an event that is recorded again covers more."""

    def __init__(self, driver: CudaDriver) -> None:
        self.driver, self.context = driver, driver.context
        with driver:
            flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._theirs, self._ours = (check(cu.cuEventCreate(flags)) for _ in range(2))

    def follow_others(self) -> None:
        """What rlx queues from now on waits for all that any stream has queued so far."""
        with self.driver:
            check(cu.cuCtxRecordEvent(self.context.handle, self._theirs))
            check(cu.cuStreamWaitEvent(self.context.stream, self._theirs, 0))

    def precede_others(self) -> None:
        """What any stream queues from now on waits for all that rlx has queued so far."""
        with self.driver:
            check(cu.cuEventRecord(self._ours, self.context.stream))
            check(cu.cuCtxWaitEvent(self.context.handle, self._ours))
