"""Running on the CPU, where large operands and results cross with no copy or through the pool."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rlx.errors import DeviceError
from rlx.ir import Graph, Type
from rlx.lower.xla import EXACT_OPTIONS, host
from rlx.lower.xla.cpu import CpuLowering
from rlx.lower.xla.tuning import tune_for_cpu
from rlx.runtime.device import Data, Device
from rlx.runtime.xla.executable import XlaBuffer, XlaExecutable, to_numpy
from rlx.runtime.xla.memory import LARGE_BYTES, Pool, is_aligned, view

#: What the program gets in place of a borrowed operand: the number of the call that lent it.
_TICKET = Type(np.dtype(np.int64))


class PooledBuffer(XlaBuffer):
    """A large buffer. Every call that uses one waits for its results, so it is idle if dropped."""

    def __init__(self, device: Device, array: jax.Array, pool: Pool) -> None:
        super().__init__(device, array)
        self.pool = pool

    def __del__(self) -> None:
        if not self.array.is_deleted():
            self.pool.give(self.array)


class CpuExecutable(XlaExecutable):
    def __init__(
        self,
        device: Device,
        graph: Graph,
        writes: Mapping[int, int],
        target: jax.Device,
        pool: Pool,
    ) -> None:
        graph = tune_for_cpu(graph)
        self.pool, self.written = pool, set(writes.values())
        #: Inputs that NumPy reads where they lie, and the other large ones.
        self.borrowed = [i for i in host.can_borrow(graph) if i not in self.written]
        self.large = [i for i in _large(graph.input_types) if i not in self.borrowed]
        #: Outputs that take over an array from the pool, passed after the graph's inputs.
        self.pooled = [i for i in _large(graph.output_types) if i not in writes]
        self.loans: dict[int, dict[int, np.ndarray]] = {}
        self.tickets = itertools.count()
        super().__init__(device, graph, writes, target)

    def _build(self) -> None:
        graph, count = self.graph, len(self.graph.inputs)
        types = [_TICKET if i in self.borrowed else x.type for i, x in enumerate(graph.inputs)]
        types += [graph.outputs[i].type for i in self.pooled]
        donors = self.writes | {output: count + i for i, output in enumerate(self.pooled)}

        def compile_with(lowering: CpuLowering) -> None:
            def function(*arrays: Any) -> list[jax.Array]:
                return lowering.run(graph, *map(self._argument, range(count), arrays))

            self._compile(function, types, donors, EXACT_OPTIONS)

        try:
            compile_with(CpuLowering())
        except DeviceError:  # What a native loop may hold differs between versions of XLA.
            compile_with(CpuLowering(native_loops=False))

    def _argument(self, position: int, array: jax.Array) -> Any:
        loans = self.loans

        def find(contents: Iterator[np.ndarray]) -> np.ndarray:
            return loans[int(next(contents))][position]

        return host.Borrowed(find, [array]) if position in self.borrowed else array

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        if not (self.large or self.pooled or self.borrowed):
            return super().run(operands, resident=resident)
        arrays: list[Any] = [x.array if isinstance(x, XlaBuffer) else x for x in operands]
        staged = []
        for position in self.large:
            x = arrays[position]
            if isinstance(x, np.ndarray) and (position in self.written or not is_aligned(x)):
                arrays[position] = self.pool.stage(x)
                if position not in self.written:
                    staged.append(arrays[position])
        arrays += [self.pool.take(self.graph.outputs[i].type) for i in self.pooled]
        ticket = np.array(next(self.tickets))
        self.loans[int(ticket)] = {i: np.asarray(arrays[i]) for i in self.borrowed}
        for position in self.borrowed:
            arrays[position] = ticket
        try:
            results = self._call(arrays, operands)
            # Waiting lets the pool and the caller reuse their memory.
            for x in results:
                (x.array if isinstance(x, XlaBuffer) else x).block_until_ready()
        finally:
            del self.loans[int(ticket)]
        for array in staged:
            self.pool.give(array)
        return [self._wrap(x, resident) for x in results]

    def _wrap(self, x: Any, resident: bool) -> Data:
        if isinstance(x, XlaBuffer):
            return x
        if x.nbytes < LARGE_BYTES:
            return XlaBuffer(self.device, x) if resident else to_numpy(x)
        return PooledBuffer(self.device, x, self.pool) if resident else view(x, self.pool.give)


def _large(types: Sequence[Type]) -> list[int]:
    return [i for i, type in enumerate(types) if type.nbytes >= LARGE_BYTES]
