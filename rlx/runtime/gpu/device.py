"""A GPU's buffers and executables, whichever driver is underneath."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.ir import Graph, Type, attention
from rlx.kernels import compile_schedule
from rlx.lower.gpu.schedule import Branch, Island, Kernel, Launch, Loop, Schedule, Slot, Step
from rlx.lower.gpu.target import VECTOR_BYTES
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged, foreseen_shapes, shape_in
from rlx.passes.repeatable import scatter_in_order
from rlx.runtime.device import Data, Device, DeviceBuffer, Executable, Report, TimeLog, on_host
from rlx.runtime.faults import OutOfMemory, call_does_not_fit
from rlx.runtime.gpu.driver import Action, Driver, Frame, Layout, walk
from rlx.runtime.gpu.pool import Block, Pool, block_size
from rlx.runtime.gpu.report import Stopwatch, report
from rlx.runtime.gpu.tuning import tuned_schedule

BYTE, WORD_BITS = np.dtype(np.uint8), 32


class GpuBuffer(Block, DeviceBuffer):
    device: GpuDevice

    def __init__(self, device: GpuDevice, type: Type, size: int, address: int) -> None:
        Block.__init__(self, device.pool, size, address)
        self.device, self.type = device, type

    def read(self) -> np.ndarray:
        with self.device.driver.lock, self.device.driver:
            return self.device.fetch([self])[0]

    def wait(self) -> None:
        with self.device.driver.lock, self.device.driver:
            self.device.driver.wait()


class GpuDevice(Device):
    fused_tags = frozenset(attention.CALLS)
    takes_unpadded = True

    def __init__(self, name: str, driver: Driver) -> None:
        self.name, self.driver, self.pool = name, driver, Pool(driver)

    def put(self, array: np.ndarray) -> GpuBuffer:
        with self.driver.lock, self.driver:
            return self.stage(array)

    def compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        return self.compile_checked(graph, writes, 0, NOT_RAGGED)

    def compile_checked(
        self, graph: Graph, writes: Mapping[int, int], errors: int, ragged: Ragged
    ) -> Executable:
        if os.environ.get("RLX_DETERMINISTIC") != "1":
            schedule = tuned_schedule(graph, writes, self.pool, errors > 0, ragged)
        else:
            # Timings vary, and with them the kernels that tuning picks and the order of their sums.
            options = {"may_fail": errors > 0, "has_libraries": self.driver.has_libraries}
            schedule = compile_schedule(scatter_in_order(graph), writes, ragged, **options)
        return GpuExecutable(self, schedule, ragged)

    def clear_caches(self) -> None:
        with self.driver.lock, self.driver:
            self.driver.load(())
            self.pool.release()

    # The methods below are for use inside `with self.driver.lock, self.driver:`.

    def empty(self, type: Type) -> GpuBuffer:
        size = block_size(type.nbytes)
        return GpuBuffer(self, type, size, self.pool.take(size))

    def stage(self, array: np.ndarray) -> GpuBuffer:
        buffer = self.empty(Type(array.dtype, array.shape))
        self.driver.upload(buffer.address, array)
        return buffer

    def fetch(self, buffers: Sequence[GpuBuffer]) -> list[np.ndarray]:
        arrays = [np.empty(x.type.shape, x.type.dtype) for x in buffers]
        self.driver.download([x.address for x in buffers], arrays)
        return arrays


class _Cell(NamedTuple):
    """Where a number lies among the others, and on the device."""

    span: slice
    device: GpuDevice
    address: int


class _Numbers:
    """The inputs that are single numbers, such as lengths, which are uploaded together."""

    def __init__(self, device: GpuDevice, types: Mapping[int, Type]) -> None:
        self._given = bytearray(VECTOR_BYTES * len(types))
        self._array = np.frombuffer(self._given, BYTE)
        self._memory = memory = device.stage(self._array)
        #: What the device has, as the bits of one integer.
        self._sent: int | None = 0
        self._cells = [
            (place, _Cell(slice(start, start + type.nbytes), device, memory.address + start))
            for (place, type), start in zip(types.items(), itertools.count(0, VECTOR_BYTES))
        ]

    def sent(self, operands: Sequence[Any]) -> list[Any]:
        """The `operands`, with a cell for each number that comes from the host."""
        operands, given = [*operands], self._given
        for place, cell in self._cells:
            if type(number := operands[place]) is np.ndarray:
                given[cell.span], operands[place] = number.tobytes(), cell
        if (bits := int.from_bytes(given, "little")) != (before := self._sent):
            self._sent = None  # Ctrl-C may come in between.
            driver, address = self._memory.device.driver, self._memory.address
            # A new length mostly changes just one word, which is the quicker to set.
            changed = 0 if before is None else bits ^ before
            word = max(changed.bit_length() - 1, 0) // WORD_BITS
            if changed and not changed % (1 << word * WORD_BITS):
                driver.set_word(address + 4 * word, (bits >> word * WORD_BITS) % (1 << WORD_BITS))
            else:
                driver.upload(address, self._array)
            self._sent = bits
        return operands


class GpuExecutable(Executable):
    """A schedule, as actions: what the driver can record, joined by steps that the host drives."""

    def __init__(self, device: GpuDevice, schedule: Schedule, ragged: Ragged = NOT_RAGGED) -> None:
        self.device, self.schedule, self._driver = device, schedule, device.driver
        outputs, count = schedule.outputs, len(schedule.inputs)
        self._launches = [step for step in walk(schedule.steps) if isinstance(step, Launch)]
        # The arena is borrowed from the pool for each call, so executables share its memory.
        fresh = [
            Type(BYTE, (schedule.arena_bytes,)),
            *(x.type for x in outputs if x.space == "output"),
        ]
        self._fresh = [(type, block_size(type.nbytes)) for type in fresh]
        self._written = [x.place for x in outputs if x.space == "input"]
        # The host's code may call the same function again, while this run still needs its numbers.
        calls_host = any(isinstance(x, Island) for x in walk(schedule.steps))
        with self._driver.lock, self._driver:
            kernels = [x.kernel for x in self._launches if isinstance(x.kernel, Kernel)]
            self._loaded = self._driver.load(kernels)
            self._constants = [device.stage(array) for array in schedule.constants]
            numbers = {
                place: type
                for place, type in enumerate(schedule.inputs)
                if not (type.shape or place in self._written or calls_host)
            }
            self._numbers = _Numbers(device, numbers) if numbers else None
            constants = [buffer.address for buffer in self._constants]
            self._layout = Layout(count, outputs, constants)
            self._actions = list(_prepare(schedule.steps, self._driver, self._layout))
        self._results = [self._layout.position(slot) for slot in outputs]
        shapes = foreseen_shapes(ragged, [x.type for x in outputs])
        self._foreseen = [(self._results[place], shape) for place, shape in shapes.items()]

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        device = self.device
        with self._driver.lock, self._driver:
            try:
                buffers = self._allocate(operands)
            except OutOfMemory as error:
                error.__traceback__ = None  # Its frames hold the blocks that did fit.
                raise self._does_not_fit() from None
            if self._driver.poison is not None:
                self._poison(buffers[len(operands) :], self._driver.poison)
            frame = tuple([buffer.address for buffer in buffers])
            for action in self._actions:
                action(frame)
            for place, shape in self._foreseen:
                buffers[place].shrink(shape_in(operands, shape))
            if not resident:
                kept = {i for i in self._written if buffers[i] is operands[i]}
                wanted = [i for i in self._results if i not in kept]
                for i, array in zip(wanted, device.fetch([buffers[i] for i in wanted])):
                    buffers[i] = array
        return [buffers[i] for i in self._results]

    def _allocate(self, operands: Sequence[Data]) -> list[Any]:
        """The buffers of a call's frame."""
        device, take = self.device, self.device.pool.take
        given = self._numbers.sent(operands) if self._numbers else operands
        buffers: list[Any] = [x if x.device is device else device.stage(on_host(x)) for x in given]
        for place in self._written:
            self._claim(buffers, place)
        return buffers + [GpuBuffer(device, type, size, take(size)) for type, size in self._fresh]

    def _does_not_fit(self) -> OutOfMemory:
        schedule = self.schedule
        results = {slot: x.lines for x in reversed(self._launches) for slot in x.slots}
        arrays = [
            *((x.type, x.lines) for x in schedule.tenancies),
            *((x.type, results.get(x, ())) for x in schedule.outputs if x.space == "output"),
            *((type, ()) for type in schedule.inputs),
        ]
        needed = sum(x.nbytes for x in schedule.inputs) + sum(size for _, size in self._fresh)
        made = ((type, lines[-1] if lines else None) for type, lines in arrays)
        return call_does_not_fit(self.device.name, needed, made)

    def _claim(self, buffers: list[GpuBuffer], place: int) -> None:
        """Prepare to write an input. Other inputs that are the same buffer keep the old values."""
        target = buffers[place]
        target.version += 1
        if buffers.count(target) > 1:
            for other in [i for i, x in enumerate(buffers) if x is target and i != place]:
                buffers[other] = self.device.empty(target.type)
                self._driver.copy(buffers[other].address, target.address, target.type.nbytes)

    def _poison(self, buffers: Sequence[GpuBuffer], byte: int) -> None:
        for buffer in buffers:
            self._driver.upload(buffer.address, np.full(buffer.type.nbytes, byte, BYTE))

    @property
    def host_steps(self) -> int:
        return sum(not self._driver.can_record(step) for step in walk(self.schedule.steps))

    def report(self) -> Report:
        return report(self.schedule, self.host_steps)

    def timed(self, log: TimeLog) -> Executable:
        twin = copy.copy(self)
        with self._driver.lock, self._driver:
            stopwatch: Any = Stopwatch(self._driver, log)
            twin._actions = list(_prepare(self.schedule.steps, stopwatch, self._layout))
        return twin


def _prepare(steps: Sequence[Step], driver: Driver, layout: Layout) -> Iterator[Action]:
    """One action for each run of steps that the driver can record, and one for each other step."""
    for recordable, run in itertools.groupby(steps, driver.can_record):
        if recordable:
            yield driver.record(tuple(run), layout)
        else:
            yield from (_host_step(step, driver, layout) for step in run)


def _host_step(step: Step, driver: Driver, layout: Layout) -> Action:
    def is_set(slot: Slot, frame: Frame) -> bool:
        flag = np.empty((), BYTE)
        driver.download([layout.address(slot, frame)], [flag])
        return bool(flag)

    def branch(frame: Frame) -> None:
        for action in bodies[0] if is_set(flag, frame) else bodies[1]:
            action(frame)

    def loop(frame: Frame) -> None:
        for _ in iter(lambda: is_set(flag, frame), False) if trips is None else range(trips):
            for action in body:
                action(frame)

    if isinstance(step, Branch):
        flag = step.predicate
        bodies = [list(_prepare(steps, driver, layout)) for steps in (step.then, step.otherwise)]
        return branch
    if isinstance(step, Loop):
        flag, trips, body = step.go, step.trips, list(_prepare(step.body, driver, layout))
        return loop
    assert isinstance(step, Island)
    return driver.island(step, layout)
