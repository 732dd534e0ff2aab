"""The little that the GPU runtime asks of a driver."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlx.ir import evaluate
from rlx.kernels.binary import Target
from rlx.lower.gpu.schedule import Branch, Island, Kernel, Launch, Loop, Slot, Step

#: The addresses of one call's inputs, its arena and its outputs.
Frame = tuple[int, ...]
#: Steps that are ready to run on any frame.
Action = Callable[[Frame], None]


class Layout:
    """Where a schedule's slots lie. All but the constants may move from call to call."""

    def __init__(self, inputs: int, outputs: Sequence[Slot], constants: Sequence[int]) -> None:
        fresh = [slot.place for slot in outputs if slot.space == "output"]
        self._arena, self._constants = inputs, constants
        self._outputs = {place: position for position, place in enumerate(fresh, inputs + 1)}
        self._written = {slot.place for slot in outputs if slot.space == "input"}

    def position(self, slot: Slot) -> int:
        """Which address in a frame the slot moves with. It is not a constant."""
        if slot.space == "arena":
            return self._arena
        return slot.place if slot.space == "input" else self._outputs[slot.place]

    def address(self, slot: Slot, frame: Frame) -> int:
        if slot.space == "constant":
            return self._constants[slot.place]
        return frame[self.position(slot)] + (slot.place if slot.space == "arena" else 0)

    def is_writable(self, slot: Slot) -> bool:
        return slot.place in self._written if slot.space == "input" else slot.space != "constant"


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, those inside branches and loops included."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk(step.then + step.otherwise)
        elif isinstance(step, Loop):
            yield from walk(step.body)


class Driver(ABC):
    """One queue of work on one GPU, in order. Use it only inside `with driver.lock, driver:`.

    Entering it makes its GPU the thread's current one. The lock is taken apart from that because
    Ctrl-C can cut short an `__enter__` or `__exit__` written in Python, but not the lock's own.
    """

    #: How much memory the GPU has.
    capacity: int
    #: The kind of GPU and what it is called. None where kernels are only interpreted.
    target: Target | None = None
    model = ""
    #: Whether it can launch a `Gemm` and a `Routine`.
    has_libraries = False
    #: A byte to fill the arena and the outputs with before each call, to expose stray reads.
    poison: int | None = None

    def __init__(self, number: int) -> None:
        self.number, self.lock = number, threading.RLock()

    @staticmethod
    @abstractmethod
    def count() -> int:
        """How many such GPUs there are, without opening any. Raises DeviceError if none."""

    @staticmethod  # noqa: B027 (every GPU of a kind may do)
    def check_supported(number: int) -> None:
        """Raise DeviceError if that GPU cannot run rlx's kernels, without opening it."""

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(self, *exception: Any) -> None: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address of new memory. Raises MemoryError if there is not enough."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Give back memory that no queued work uses."""

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """Queue a row-major copy of `array`, which the caller is free to change afterwards."""

    @abstractmethod
    def download(self, addresses: Sequence[int], arrays: Sequence[np.ndarray]) -> None:
        """Wait for the queue, and fill each row-major array from its address."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy within the GPU."""

    @abstractmethod
    def wait(self) -> None:
        """Wait until the queue is empty."""

    @abstractmethod
    def load(self, kernels: Sequence[Kernel]) -> object:
        """Make kernels ready to launch, for as long as the result is kept, and unload others."""

    @abstractmethod
    def record(self, steps: Sequence[Step], layout: Layout) -> Action:
        """An action that queues `steps`, each of which `can_record`."""

    @abstractmethod
    def can_record(self, step: Step) -> bool:
        """Whether the step can be queued whole. The host drives those that cannot."""

    def set_word(self, address: int, value: int) -> None:
        """Queue a write of 32 bits."""
        self.upload(address, np.array(value, np.uint32))

    def follow_others(self) -> None:  # noqa: B027 (only memory that can be shared needs these)
        """What is queued from now on waits for all that other libraries have queued so far."""

    def precede_others(self) -> None:  # noqa: B027
        """What other libraries queue from now on waits for all that is queued so far."""

    def elapsed(self, action: Action, frame: Frame) -> float:
        """Run an action, and return how many seconds the GPU spent on it."""
        self.wait()
        start = time.perf_counter()
        action(frame)
        self.wait()
        return time.perf_counter() - start

    def island(self, step: Island, layout: Layout) -> Action:
        """An action that runs an island; by default with NumPy, on the host."""

        def run(frame: Frame) -> None:
            arrays = [np.empty(x.shape, x.dtype) for x in step.graph.input_types]
            self.download([layout.address(slot, frame) for slot in step.inputs], arrays)
            for slot, array in zip(step.outputs, evaluate(step.graph, arrays), strict=True):
                self.upload(layout.address(slot, frame), array)

        return run


class HostDriver(Driver):
    """A driver that queues kernels one by one, and leaves control flow to the host."""

    @abstractmethod
    def launch(self, step: Launch, layout: Layout, frame: Frame) -> None:
        """Queue a loaded kernel."""

    def can_record(self, step: Step) -> bool:
        return isinstance(step, Launch)

    def record(self, steps: Sequence[Any], layout: Layout) -> Action:
        def run(frame: Frame) -> None:
            for step in steps:
                self.launch(step, layout, frame)

        return run
