"""What every device offers: buffers that stay on it, and executables made from graphs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlx.errors import Source
from rlx.ir import Graph, Type
from rlx.ir.types import MOST_PADDING, Shape
from rlx.lower.nests.arena import Tenancy
from rlx.lower.nests.plan import Verdict
from rlx.lower.nests.unpadded import Ragged


class DeviceBuffer(ABC):
    """A row-major array in a device's memory, which is given back when the buffer is dropped."""

    device: Device
    type: Type
    #: Bumped by every write, so that what was computed from the buffer can tell it is stale.
    version: int = 0
    #: For the caller's use: the errors of the calls that wrote the buffer, until they are checked.
    pending: Any = None
    #: Whether another library can read and write the memory, unseen. See `rlx.runtime.sharing`.
    shared: bool = False

    @abstractmethod
    def read(self) -> np.ndarray:
        """Wait for the contents, and return a writable copy that the caller owns."""

    @abstractmethod
    def wait(self) -> None:
        """Wait until the contents have been computed."""

    def shrink(self, shape: Shape) -> None:
        """Become the array of `shape` that lies at the start, if the device `takes_unpadded`."""
        self.type = Type(self.type.dtype, shape)


def leading(room: np.ndarray, shape: Shape) -> np.ndarray:
    """The array of `shape` that lies at the start of `room`, and keeps little else alive."""
    x = room.ravel()[: math.prod(shape)].reshape(shape)
    return x if MOST_PADDING * x.size >= room.size else x.copy()


class Lent(NamedTuple):
    """A NumPy array that an executable which `can_write` it is to update where it lies."""

    array: np.ndarray


#: An operand or a result. A NumPy operand has any strides, and the input's type unless `Ragged`.
Data = np.ndarray | DeviceBuffer


def on_host(x: Data) -> np.ndarray:
    return x.read() if isinstance(x, DeviceBuffer) else x


@dataclass(frozen=True)
class KernelReport:
    """One generated kernel or library call."""

    name: str
    source: str
    lines: tuple[Source, ...] = ()
    #: About how many bytes a launch reads and writes, and its products' floating-point operations.
    traffic: int = 0
    flops: int = 0


#: Is told how many seconds a kernel or an island has just taken.
TimeLog = Callable[[KernelReport, float], None]


@dataclass(frozen=True)
class Report:
    """What a graph was compiled to."""

    #: The schedule or the lowered program, for people to read.
    text: str
    #: One entry for each launch in the schedule; one in a loop counts once.
    kernels: tuple[KernelReport, ...] = ()
    arena_bytes: int = 0
    #: How many steps need the host while the call runs: islands, prints, and loops around them.
    host_steps: int = 0
    #: What has no kernel, and so needs the host. The source of each is its graph.
    islands: tuple[KernelReport, ...] = ()
    tenancies: tuple[Tenancy, ...] = ()
    #: The work that is done only when a parameter changes.
    hoisted: Graph | None = None
    #: "native" or "xla", if one of those compiled it.
    backend: str = ""
    #: Which loops are parallel, and why, if the backend tries to make them so.
    loops: tuple[Verdict, ...] = ()


class Executable(ABC):
    """A compiled graph. Any thread may run it."""

    @abstractmethod
    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        """The graph's outputs: buffers if `resident`, without waiting, else NumPy arrays.

        Each output has memory of its own, and NumPy operands are never written. The exception is
        an output in `writes` whose operand is a buffer: that buffer is updated and returned.
        """

    def can_write(self, position: int, *, contested: bool) -> bool:
        """Whether the operand at `position` may be `Lent`, to be returned as a buffer would be.

        If it is `contested`, others may be writing the elements that this call does not.
        """
        return False

    @abstractmethod
    def report(self) -> Report: ...

    def timed(self, log: TimeLog) -> Executable:
        """A slower twin that tells `log` about each kernel it runs, if the report lists any."""
        return self


class Device(ABC):
    name: str
    #: The tags of the calls that it has kernels for. Other calls reach it inlined.
    fused_tags: frozenset[str] = frozenset()

    #: Whether taking a branch costs less than a few divisions.
    has_cheap_branches = False
    #: Whether `compile_checked` may be told of inputs and outputs that have no padding.
    takes_unpadded = False
    #: The bound of an axis whose length varies is this much more than a power of two.
    stagger = 0

    @property
    def owner(self) -> Device:
        """The device to which its buffers belong: itself, unless it shares another's."""
        return self

    @abstractmethod
    def put(self, array: np.ndarray) -> DeviceBuffer:
        """A copy of `array` on this device."""

    @abstractmethod
    def compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        """Compile an optimised graph. `writes` maps an output to the input that it replaces."""

    def compile_checked(
        self, graph: Graph, writes: Mapping[int, int], errors: int, ragged: Ragged
    ) -> Executable:
        """Likewise, where the last `errors` outputs describe a run-time error.

        The very last is its code. If that is zero the others do not matter, and if it is not, only
        they do.
        """
        return self.compile(graph, writes)

    def clear_caches(self) -> None:  # noqa: B027 (a device need not keep anything)
        """Give back the memory that is kept only to be reused."""
