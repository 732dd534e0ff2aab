"""The "cpu" device, which gives each graph to one of its two backends."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rlx.ir import Graph, Type, ops
from rlx.ir.types import FLOAT32, FLOAT64, kind
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged
from rlx.runtime.cpu import memory, through_xla
from rlx.runtime.cpu.executable import NativeExecutable
from rlx.runtime.device import Device, DeviceBuffer, Executable

#: XLA takes a graph that has at least this many steps on arrays of at least this many elements.
MIN_XLA_STEPS, MIN_XLA_SIZE = 4, 1 << 22
#: What XLA computes as vectors, and reads straight from the caller's arrays.
_XLA_OPS = {
    *(ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative, ops.absolute, ops.sqrt),
    *(ops.maximum, ops.minimum, ops.exp, ops.tanh, ops.where, ops.cast, ops.scale),
    *(ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.bitwise_and, ops.bitwise_or),
    *(ops.invert, ops.broadcast, ops.reshape),
}


def suits_xla(graph: Graph, writes: Mapping[int, int]) -> bool:
    """Whether `graph` is only arithmetic on large, whole arrays, and writes no argument."""
    results = [x for node in graph.nodes if node.op.pointwise for x in node.outputs]
    floats = {x.dtype for x in (*graph.inputs, *results) if kind(x.dtype) in "fc"}
    return (
        not writes
        and all(node.op in _XLA_OPS for node in graph.nodes)
        and floats <= {FLOAT32, FLOAT64}
        and sum(x.type.size >= MIN_XLA_SIZE for x in results) >= MIN_XLA_STEPS
    )


class CpuDevice(Device):
    """With no `backend`, it picks one for each graph. All share the buffers of that one."""

    name = "cpu"
    # Rows that are a power of two apart all compete for the same few lines of a cache.
    stagger = 16

    def __init__(self, backend: str | None = None, owner: Device | None = None) -> None:
        self.backend, self._owner = backend, owner
        self.has_cheap_branches = self.takes_unpadded = backend != "xla"
        self.fused_tags = frozenset() if backend == "xla" else ops.CPU_TAGS

    @property
    def owner(self) -> Device:
        return self._owner or self

    def put(self, array: np.ndarray) -> DeviceBuffer:
        copy = memory.aligned_empty(Type(array.dtype, array.shape))
        copy[...] = array
        return memory.HostBuffer(self.owner, copy)

    def compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        return self.compile_checked(graph, writes, 0, NOT_RAGGED)

    def compile_checked(
        self, graph: Graph, writes: Mapping[int, int], errors: int, ragged: Ragged
    ) -> Executable:
        def native() -> Executable:
            return NativeExecutable(self.owner, graph, writes, errors, ragged)

        is_xlas = not any(ragged) and suits_xla(graph, writes)
        if self.backend == "native" or not (self.backend or is_xlas):
            return native()
        return through_xla.ThroughXla(self.owner, graph, writes, native)

    def clear_caches(self) -> None:
        memory.idle.clear()
