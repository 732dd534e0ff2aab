"""Where the time of a call goes: by stage on every device, and by kernel and line on a GPU."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlx import ir, progress
from rlx.api.array import Array, block_until_ready
from rlx.api.calls.compiled import Compiled
from rlx.api.debugging.modes import NANS, switched
from rlx.api.reports.figures import code, places, quantity, table
from rlx.errors import Source
from rlx.journal import Journal
from rlx.runtime.device import Data, DeviceBuffer, Executable, KernelReport, on_host
from rlx.runtime.sharing import Sharing
from rlx.trace.host.arguments import Flat

#: After a first run to warm up, each measurement is made this often, or for this many seconds.
_RUNS, _SECONDS = 15, 1.0

T = TypeVar("T")


class KernelTime(NamedTuple):
    """All of one call's launches of a kernel, or runs of an island."""

    name: str
    source: str
    lines: tuple[Source, ...]
    launches: int
    seconds: float
    #: The bytes read and written, and the floating-point operations of matrix products.
    traffic: int
    flops: int


class HostTime(NamedTuple):
    """All of one call's host calls from one line, and their share of the time that it runs."""

    name: str
    line: Source | None
    calls: int
    seconds: float
    share: float


@dataclass(frozen=True, repr=False)
class Profile:
    """What `f.profile(*args)` returns. Print it. Times are in seconds."""

    name: str
    device: str
    #: Spent once, when the function was compiled for such arguments.
    tracing: float
    compiling: float
    #: What a call takes longer because its arguments and results are NumPy's.
    copying: float
    #: What a call takes when they are on the device.
    running: float
    #: The slowest first.
    kernels: tuple[KernelTime, ...]
    host_calls: tuple[HostTime, ...]
    _compiling_parts: dict[str, float]

    @property
    def lines(self) -> dict[Source, float]:
        """The time of the kernels that each line went into. Lines that were fused share it."""
        seconds: defaultdict[Source, float] = defaultdict(float)
        for kernel in self.kernels:
            for line in kernel.lines:
                seconds[line] += kernel.seconds
        return dict(sorted(seconds.items(), key=lambda item: (-item[1], item[0])))

    def __repr__(self) -> str:
        stages = [
            ("tracing", self.tracing, "once"),
            ("compiling", self.compiling, "once"),
            *((f"  {name}", seconds, "") for name, seconds in self._compiling_parts.items()),
            ("copying", self.copying, "every call"),
            ("running", self.running, "every call"),
        ]
        rows = [(name, quantity(seconds, "s"), when) for name, seconds, when in stages]
        tables = [table((f"{self.name} on {self.device}", ">time", ""), rows)]
        total = sum(kernel.seconds for kernel in self.kernels)

        def spent(seconds: float) -> tuple[str, str]:
            return quantity(seconds, "s"), f"{seconds / total:.0%}"

        if total:
            header = "kernel", ">launches", ">time", ">share", ">memory", ">products", "lines"
            kernels = [
                (x.name, f"{x.launches:,}", *spent(x.seconds), *_rates(x), places(x.lines))
                for x in self.kernels
            ]
            lines = [(places([x]), *spent(y), code(x).strip()) for x, y in self.lines.items()]
            tables += [table(header, kernels), table(("line", ">time", ">share", ""), lines)]
        if self.host_calls:
            calls = [
                (
                    x.name,
                    f"{x.calls:,}",
                    quantity(x.seconds, "s"),
                    f"{x.share:.0%}",
                    places([x.line] if x.line else []),
                )
                for x in self.host_calls
            ]
            tables.append(table(("host call", ">calls", ">time", ">share", "line"), calls))
        return "\n\n".join(tables)


def _rates(kernel: KernelTime) -> Iterator[str]:
    for amount, unit in (kernel.traffic, "B/s"), (kernel.flops, "FLOP/s"):
        yield quantity(amount / kernel.seconds, unit) if amount else ""


def profile(compiled: Compiled, flat: Flat) -> Profile:
    program, executable, device = compiled.program, compiled.executable, compiled.device
    tracing, compiling = compiled.stages
    leaves = block_until_ready([flat.leaves[position] for position in program.feeds])
    given: list[Data] = [
        x.buffer if isinstance(x, Array) else np.asarray(x, value.dtype)
        for x, value in zip(leaves, program.graph.inputs)
    ]

    if isinstance(executable, Sharing):  # Copies are shared with no other library.
        given = [_copy(x) if i in executable.shared else x for i, x in enumerate(given)]
        executable = executable.inner
    resident = any(isinstance(x, Array) for x in leaves)

    def seconds_of(
        executable: Executable, operands: Sequence[Data], resident: bool, times: Any = None
    ) -> float:
        operands = list(operands)
        for position in program.writes.values():
            operands[position] = _copy(operands[position])
        _wait(operands)
        with Journal() as opened:
            opened.times = times
            program.begin_run(flat)
            start = time.perf_counter()
            outputs = executable.run(operands, resident=resident)
            _wait(outputs[-1:])
            seconds = time.perf_counter() - start
            if program.error is not None and (failure := int(on_host(outputs[program.error]))):
                program.raise_failure(failure, lambda position: on_host(outputs[position]))
        return seconds

    with progress.stage(f"profiling {program.graph.name}"):
        # A number is sent with every call, wherever the arrays are.
        placed = [
            device.put(on_host(y)) if isinstance(x, np.ndarray) else y
            for x, y in zip(leaves, given)
        ]
        running = whole = statistics.median(_repeat(lambda: seconds_of(executable, placed, True)))
        if any(isinstance(x, np.ndarray) for x in leaves):
            whole = statistics.median(_repeat(lambda: seconds_of(executable, given, resident)))
        kernels = _time_kernels(executable, lambda timed: seconds_of(timed, placed, True))
        calls: defaultdict[Any, list[float]] = defaultdict(list)
        timed = seconds_of(executable, placed, True, calls) if program.needs_journal else 0
    host_calls = _host_times(program.graph, calls, timed)
    parts: defaultdict[str, float] = defaultdict(float)
    for part in compiling.parts:
        parts[part.name] += part.seconds or 0
    once = tracing.seconds or 0, compiling.seconds or 0
    copying = max(whole - running, 0)
    return Profile(
        program.graph.name, device.name, *once, copying, running, kernels, host_calls, parts
    )


def _host_times(
    graph: ir.Graph, calls: dict[Any, list[float]], whole: float
) -> tuple[HostTime, ...]:
    times: defaultdict[tuple[str, Source | None], list[float]] = defaultdict(list)
    for node in graph.walk():
        if node.op is ir.ops.host and (found := calls.pop(node.attrs["call"], None)):
            times[repr(node.attrs["call"]), node.source] += found
    listed = (HostTime(*key, len(x), sum(x), sum(x) / whole) for key, x in times.items())
    return tuple(sorted(listed, key=lambda x: -x.seconds))


def _copy(x: Data) -> Data:
    """An executable never writes to a NumPy operand, so that needs none."""
    with switched(NANS, False):
        return Array(x).copy().buffer if isinstance(x, DeviceBuffer) else x


def _wait(data: Sequence[Data]) -> None:
    for x in data:
        if isinstance(x, DeviceBuffer):
            x.wait()


def _repeat(measure: Callable[[], T]) -> list[T]:
    measure()
    found, end = [measure()], time.perf_counter() + _SECONDS
    while len(found) < _RUNS and time.perf_counter() < end:
        found.append(measure())
    return found


def _time_kernels(
    executable: Executable, run: Callable[[Executable], Any]
) -> tuple[KernelTime, ...]:
    log: defaultdict[KernelReport, list[float]] = defaultdict(list)
    timed = executable.timed(lambda kernel, seconds: log[kernel].append(seconds))

    def measure() -> dict[KernelReport, list[float]]:
        log.clear()
        run(timed)
        return dict(log)

    if not measure():  # The device does not time its kernels.
        return ()
    runs, times = _repeat(measure), []
    for x, launches in runs[0].items():
        count, seconds = len(launches), statistics.median(sum(run[x]) for run in runs if x in run)
        effort = count * x.traffic, count * x.flops
        times.append(KernelTime(x.name, x.source, x.lines, count, seconds, *effort))
    return tuple(sorted(times, key=lambda x: -x.seconds))
