"""The "reference" device: the graph evaluated op by op with NumPy."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from rlx.ir import Graph, Type, evaluate
from rlx.runtime.device import Data, Device, DeviceBuffer, Executable, Report

#: A write replaces a buffer's whole array, so calls take turns.
_lock = threading.RLock()


class ReferenceBuffer(DeviceBuffer):
    def __init__(self, device: Device, array: np.ndarray) -> None:
        self.device, self.type, self.array = device, Type(array.dtype, array.shape), array

    def read(self) -> np.ndarray:
        return self.array.copy()

    def wait(self) -> None:
        """Evaluation is synchronous, so the contents are always there."""


class ReferenceExecutable(Executable):
    def __init__(self, device: Device, graph: Graph, writes: Mapping[int, int]) -> None:
        self.device, self.graph, self.writes = device, graph, writes

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        with _lock:
            arrays = [x.array if isinstance(x, ReferenceBuffer) else x for x in operands]
            results: list[Data] = []
            for position, array in enumerate(evaluate(self.graph, arrays)):
                target = operands[self.writes[position]] if position in self.writes else None
                if isinstance(target, ReferenceBuffer):
                    target.array = array.copy()
                    target.version += 1
                    results.append(target)
                else:
                    results.append(self.device.put(array) if resident else array.copy())
        return results

    def report(self) -> Report:
        return Report("Evaluated op by op with NumPy.")


class ReferenceDevice(Device):
    name = "reference"

    def put(self, array: np.ndarray) -> DeviceBuffer:
        return ReferenceBuffer(self, array.copy())

    def compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        return ReferenceExecutable(self, graph, writes)
