"""XLA on the CPU, where large operands and results cross with no copy, or through the pool."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from rlx.errors import Source
from rlx.ir import Graph, Type, ops
from rlx.ir.types import INT64
from rlx.lower.xla.cpu import CPU_OPTIONS, to_jax_on_cpu
from rlx.runtime.device import Data, Device
from rlx.runtime.faults import call_does_not_fit
from rlx.runtime.xla.executable import XlaExecutable, to_numpy
from rlx.runtime.xla.memory import LARGE_BYTES, Pool, surroundings, surroundings_type, view

#: A call that needs more memory than this first finds out whether it can have it.
_PROBED_BYTES = 1 << 28


class CpuExecutable(XlaExecutable):
    """It takes NumPy arrays, writes none of them, and gives NumPy arrays.

    XLA copies an array that is not aligned, so a large input comes as the aligned memory around it.
    The program takes the inputs, then arrays for its large results, then where each large input
    starts in its memory.
    """

    def __init__(self, device: Device, graph: Graph, target: jax.Device, pool: Pool) -> None:
        self.pool = pool
        self.large, self.pooled = _large(graph.input_types), _large(graph.output_types)
        super().__init__(device, graph, {}, target)
        memory: Any = self.compiled.memory_analysis()
        self.needed = memory.temp_size_in_bytes + memory.output_size_in_bytes

    def _build(self) -> None:
        given, function = (
            self.graph.input_types,
            to_jax_on_cpu(self.graph, self.relay),
        )

        def program(*arrays: jax.Array) -> list[jax.Array]:
            inputs = list(arrays[: len(given)])
            for i, start in zip(self.large, arrays[len(given) + len(self.pooled) :]):
                flat = lax.dynamic_slice(
                    inputs[i], [start], [given[i].size], allow_negative_indices=False
                )
                inputs[i] = flat.reshape(given[i].shape).view(given[i].dtype)
            return function(*inputs)

        types = [surroundings_type(x) if i in self.large else x for i, x in enumerate(given)]
        types += [self.graph.outputs[i].type for i in self.pooled] + [Type(INT64)] * len(self.large)
        donors = {output: len(given) + i for i, output in enumerate(self.pooled)}
        self._compile(program, types, donors, CPU_OPTIONS)

    def run(self, operands: Sequence[Data], *, resident: bool = False) -> list[Data]:
        if self.needed > _PROBED_BYTES:
            try:
                np.empty(self.needed, np.uint8)  # Its pages are never touched.
            except MemoryError:
                raise call_does_not_fit(
                    self.device.name, self.needed, _arrays(self.graph)
                ) from None
        arrays: list[Any] = [
            *operands,
            *(self.pool.take(self.graph.outputs[i].type) for i in self.pooled),
        ]
        staged = []
        for i in self.large:
            if (found := surroundings(arrays[i])) is None:
                staged.append(self.pool.stage(arrays[i]))
            arrays[i], start = found or (staged[-1], 0)
            arrays.append(np.array(start))
        # Waiting lets the pool and the caller reuse their memory.
        results = [x.block_until_ready() for x in self._call(arrays, operands)]
        for array in staged:
            self.pool.give(array)
        return [to_numpy(x) if x.nbytes < LARGE_BYTES else view(x, self.pool.give) for x in results]


def _arrays(graph: Graph) -> Iterator[tuple[Type, Source | None]]:
    """The arrays that a graph may store, and the lines that compute them."""
    nodes = (node for node in graph.walk() if node.op is not ops.broadcast)
    return ((x.type, node.source) for node in nodes for x in node.outputs)


def _large(types: Sequence[Type]) -> list[int]:
    return [i for i, type in enumerate(types) if type.nbytes >= LARGE_BYTES]
