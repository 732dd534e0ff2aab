"""What a schedule holds, and how long each of its kernels takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlx.lower.gpu.printer import format_schedule
from rlx.lower.gpu.schedule import Island, Kernel, Launch, Schedule, Step
from rlx.runtime.device import KernelReport, Report, TimeLog
from rlx.runtime.gpu.driver import Action, Driver, Frame, Layout, walk

_IDLE_SOURCE = """import triton
import triton.language as tl

@triton.jit
def idle():
    pass
"""
_IDLE = Kernel("idle", _IDLE_SOURCE, ())
#: The timer's own cost is found from a run of this many idle kernels, timed this often.
_IDLE_RUN = _TRIES = 10


def report(schedule: Schedule, host_steps: int) -> Report:
    steps = list(walk(schedule.steps))
    return Report(
        format_schedule(schedule),
        tuple(_describe(step) for step in steps if isinstance(step, Launch)),
        schedule.arena_bytes,
        host_steps,
        tuple(_describe(step) for step in steps if isinstance(step, Island)),
        schedule.tenancies,
        loops=schedule.loops,
    )


def _describe(step: Launch | Island) -> KernelReport:
    if isinstance(step, Launch):
        kernel = step.kernel
        return KernelReport(kernel.name, kernel.source, step.lines, step.traffic, step.flops)
    nodes = step.graph.nodes
    name = ", ".join(dict.fromkeys(node.op.name for node in nodes))
    lines = dict.fromkeys(node.source for node in nodes if node.source)
    return KernelReport(name, repr(step.graph), tuple(lines))


class Stopwatch:
    """Stands in for a driver. It leaves all control flow to the host, and times each step alone."""

    def __init__(self, driver: Driver, log: TimeLog) -> None:
        self._driver, self._log = driver, log
        self._loaded = driver.load([_IDLE])
        self._idle = self._time_idle(_IDLE_RUN) / _IDLE_RUN
        #: What a launch between two events takes beyond its share of a longer run.
        self._overhead = self._time_idle(1) - self._idle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def _time_idle(self, count: int) -> float:
        action = self._driver.record([Launch(_IDLE, 1, ())] * count, Layout(0, (), ()))
        return min(self._driver.elapsed(action, ()) for _ in range(_TRIES))

    def can_record(self, step: Step) -> bool:
        return isinstance(step, Launch | Island) and self._driver.can_record(step)

    def record(self, steps: Sequence[Launch | Island], layout: Layout) -> Action:
        actions = [self._timed(step, self._driver.record([step], layout)) for step in steps]

        def run(frame: Frame) -> None:
            for action in actions:
                action(frame)

        return run

    def island(self, step: Island, layout: Layout) -> Action:
        return self._timed(step, self._driver.island(step, layout))

    def _timed(self, step: Launch | Island, action: Action) -> Action:
        described = _describe(step)
        return lambda frame: self._log(
            described, max(self._driver.elapsed(action, frame) - self._overhead, self._idle)
        )
