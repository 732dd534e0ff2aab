"""Running a graph on the CPU's buffers by way of XLA."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx import cache
from rlx.ir import Graph
from rlx.runtime.cpu import memory
from rlx.runtime.cpu.memory import HostBuffer
from rlx.runtime.device import Data, Device, Executable, Report
from rlx.runtime.jax_start import has_lost_threads, starting_jax

if TYPE_CHECKING:
    from rlx.runtime.xla.memory import Pool


@functools.cache
def pool() -> Pool:
    with starting_jax():
        from rlx.runtime.xla.device import find_device
        from rlx.runtime.xla.memory import Pool

        made = Pool(find_device("cpu", 0))
    cache.on_clear(made.clear)
    return made


class ThroughXla(Executable):
    """XLA's threads do not survive a fork, so a forked child runs what `native` compiles."""

    def __init__(
        self,
        device: Device,
        graph: Graph,
        writes: Mapping[int, int],
        native: Callable[[], Executable],
    ) -> None:
        self.device, self.writes, self._native = device, dict(writes), functools.cache(native)
        if not has_lost_threads():
            arrays = pool()  # This is what may start jax.
            from rlx.runtime.xla.cpu import CpuExecutable

            self._inner = CpuExecutable(device, graph, arrays.device, arrays)

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        if has_lost_threads():
            return self._native().run(operands, resident=resident)
        given: list[Any] = list(operands)
        with memory.turns if resident else contextlib.nullcontext():
            arrays: list[Any] = self._inner.run(
                [x if isinstance(x, np.ndarray) else x.array for x in given]
            )
            results = [HostBuffer(self.device, x) for x in arrays] if resident else list(arrays)
            for output, place in self.writes.items():
                if isinstance(buffer := given[place], HostBuffer):
                    buffer.version += 1
                    buffer.array[...], results[output] = arrays[output], buffer
        return results

    def report(self) -> Report:
        return (self._native() if has_lost_threads() else self._inner).report()
