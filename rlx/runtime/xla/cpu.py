"""Running on the CPU, where large operands and results cross with no copy or through the pool."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from rlx.errors import DeviceError
from rlx.ir import Graph, Type
from rlx.ir.types import INT64
from rlx.lower.xla import EXACT_OPTIONS, host
from rlx.lower.xla.cpu import CpuLowering
from rlx.lower.xla.tuning import streamed_inputs, tune_for_cpu
from rlx.runtime.device import Data, Device
from rlx.runtime.xla.executable import XlaBuffer, XlaExecutable, to_numpy
from rlx.runtime.xla.memory import (
    LARGE_BYTES,
    Pool,
    is_aligned,
    surroundings,
    surroundings_type,
    view,
)

_NUMBER = Type(INT64)


class PooledBuffer(XlaBuffer):
    """A large buffer. Every call that uses one waits for its results, so it is idle if dropped."""

    def __init__(self, device: Device, array: jax.Array, pool: Pool) -> None:
        super().__init__(device, array)
        self.pool = pool

    def __del__(self) -> None:
        if not self.array.is_deleted():
            self.pool.give(self.array)


class CpuExecutable(XlaExecutable):
    """The program takes the graph's inputs, arrays for its large results, then one number for each
    input that is *shifted*: passed with the memory around it, as that is aligned. An input that is
    *borrowed* is not passed at all. Other large ones are copied, unless they are aligned.
    """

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
        self.large = _large(graph.input_types)
        only_read = set(self.large) - self.written
        self.borrowed = sorted(only_read.intersection(host.can_borrow(graph)))
        self.shifted = sorted(only_read.intersection(streamed_inputs(graph)) - {*self.borrowed})
        self.pooled = [i for i in _large(graph.output_types) if i not in writes]
        #: The borrowed operands of the calls in progress.
        self.loans: dict[int, dict[int, np.ndarray]] = {}
        self.tickets = itertools.count()
        super().__init__(device, graph, writes, target)

    def _build(self) -> None:
        types = list(self.graph.input_types)
        donors = self.writes | {output: len(types) + i for i, output in enumerate(self.pooled)}
        for position in self.borrowed:
            types[position] = _NUMBER
        for position in self.shifted:
            types[position] = surroundings_type(types[position])
        types += [self.graph.outputs[i].type for i in self.pooled] + [_NUMBER] * len(self.shifted)
        try:
            self._compile(
                functools.partial(self._trace, CpuLowering()), types, donors, EXACT_OPTIONS
            )
        except DeviceError:  # What a native loop may hold differs between versions of XLA.
            plain = CpuLowering(native_loops=False)
            self._compile(functools.partial(self._trace, plain), types, donors, EXACT_OPTIONS)

    def _trace(self, lowering: CpuLowering, *arrays: jax.Array) -> list[jax.Array]:
        inputs: list[Any] = list(arrays[: len(self.graph.inputs)])
        for position in self.borrowed:
            find = functools.partial(_find_loan, self.loans, position)
            inputs[position] = host.Borrowed(find, [arrays[position]])
        for position, shift in zip(self.shifted, arrays[len(inputs) + len(self.pooled) :]):
            type = self.graph.inputs[position].type
            flat = lax.dynamic_slice(arrays[position], [shift], [type.size])
            inputs[position] = lax.reshape(flat, type.shape)
        return lowering.run(self.graph, *inputs)

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        if not (self.large or self.pooled):
            return super().run(operands, resident=resident)
        arrays: list[Any] = [x.array if isinstance(x, XlaBuffer) else x for x in operands]
        arrays += [self.pool.take(self.graph.outputs[i].type) for i in self.pooled]
        ticket, loans, staged = next(self.tickets), {}, []
        for position in self.large:
            x = arrays[position]
            if position in self.borrowed:
                loans[position], arrays[position] = np.asarray(x), np.array(ticket)
            elif position in self.shifted:
                if (found := surroundings(np.asarray(x))) is None:
                    staged.append(self.pool.stage(np.asarray(x), padded=True))
                arrays[position], shift = found or (staged[-1], 0)
                arrays.append(np.array(shift))
            elif isinstance(x, np.ndarray) and position in self.written:
                arrays[position] = self.pool.stage(x)
            elif isinstance(x, np.ndarray) and not is_aligned(x):
                arrays[position] = self.pool.stage(x)
                staged.append(arrays[position])
        self.loans[ticket] = loans
        try:
            results = self._call(arrays, operands)
            # Waiting lets the pool and the caller reuse their memory.
            for x in results:
                (x.array if isinstance(x, XlaBuffer) else x).block_until_ready()
        finally:
            del self.loans[ticket]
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


def _find_loan(
    loans: Mapping[int, Mapping[int, np.ndarray]], position: int, contents: Iterator[np.ndarray]
) -> np.ndarray:
    return loans[int(next(contents))][position]
