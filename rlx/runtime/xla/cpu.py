"""Running on the CPU, where large operands and results cross with no copy or through the pool."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from rlx.errors import DeviceError, Source
from rlx.ir import Graph, Type, ops
from rlx.ir.types import INT64
from rlx.lower.xla import host
from rlx.lower.xla.cpu import CPU_OPTIONS, CpuLowering
from rlx.lower.xla.shifted import Shifted, streamed_inputs
from rlx.lower.xla.tuning import tune_for_cpu
from rlx.runtime.device import Data, Device, Report
from rlx.runtime.faults import call_does_not_fit, refuse_if_forked
from rlx.runtime.xla.executable import XlaBuffer, XlaExecutable, to_numpy, unwrap
from rlx.runtime.xla.memory import (
    LARGE_BYTES,
    POOL_BYTES,
    Pool,
    is_aligned,
    surroundings,
    surroundings_type,
    view,
)
from rlx.runtime.xla.turns import BUFFERS_LOCK, takes_turns

_NUMBER = Type(INT64)
#: Each argument costs jax several microseconds, in which this many bytes can be copied.
_PACKED_BYTES = 1 << 14
#: Packing fewer arrays saves no time.
_LEAST_PACKED = 4
#: A call that needs more memory than this first finds out whether it can have it.
_PROBED_BYTES = 1 << 28
#: From this size on, `malloc` gives XLA new pages for its temporaries on every call.
_FRESH_BYTES = 1 << 25
#: The most scratch arrays that a program takes.
_MOST_SCRATCH = 8


class PooledBuffer(XlaBuffer):
    """A large buffer. Every call that uses one waits for its results, so it is idle if dropped."""

    def __init__(self, device: Device, array: jax.Array, pool: Pool) -> None:
        super().__init__(device, array)
        self.pool = pool

    def read(self) -> np.ndarray:
        with BUFFERS_LOCK:
            return view(self.array).copy()

    def __del__(self) -> None:
        if not self.array.is_deleted():
            self.pool.give(self.array)


class CpuExecutable(XlaExecutable):
    """An input reaches the program in the cheapest way that its size and its uses allow.

    *Borrowed* ones stay outside, for NumPy to read. *Shifted* ones come with the memory around
    them, as that is aligned. Other large ones are copied, unless they are aligned. Many tiny ones
    are joined into a *pack*. The program takes the inputs, arrays for its large results and for
    scratch, the shifts and the packs.
    """

    def __init__(
        self,
        device: Device,
        graph: Graph,
        writes: Mapping[int, int],
        target: jax.Device,
        pool: Pool,
    ) -> None:
        refuse_if_forked(pool.process)
        graph = tune_for_cpu(graph)
        self.pool, self.written = pool, set(writes.values())
        self.large = _large(graph.input_types)
        only_read = set(self.large) - self.written
        self.borrowed = sorted(only_read.intersection(host.can_borrow(graph)))
        self.shifted = sorted(only_read.intersection(streamed_inputs(graph)) - {*self.borrowed})
        self.packs = _packs(graph.input_types, self.written)
        self.pooled = [i for i in _large(graph.output_types) if i not in writes]
        self.scratch: list[Type] = []
        #: The borrowed operands of the calls in progress.
        self.loans: dict[int, dict[int, np.ndarray]] = {}
        self.tickets = itertools.count()
        super().__init__(device, graph, writes, target)
        memory: Any = self.compiled.memory_analysis()
        self.arena_bytes = memory.temp_size_in_bytes
        self.needed = self.arena_bytes + memory.output_size_in_bytes
        self.needed -= sum(graph.outputs[i].type.nbytes for i in writes)
        self.largest = max((type.nbytes for type, _ in _arrays(graph)), default=0)
        self.scratch = _scratch(graph, self.arena_bytes)
        if self.scratch:
            self._build()
        self.is_probed = self.needed + self.largest > _PROBED_BYTES
        self.is_arranged = bool(self.large or self.pooled or self.packs or self.scratch)
        #: Whether a call on NumPy arrays is nothing but a launch.
        self.is_plain = not (self.is_probed or self.is_arranged or self.has_effects)
        # jax launches a program that may call back by a slow path, so as to wait for its effects.
        launcher: Any = self.compiled._executable
        launcher.unsafe_call.has_host_callbacks = self.has_effects

    def _build(self) -> None:
        given = self.graph.input_types
        self.taken = [*(self.graph.outputs[i].type for i in self.pooled), *self.scratch]
        types: list[Type | None] = [*given, *self.taken]
        spare = (len(self.graph.outputs) + i for i in range(len(self.scratch)))
        donors = self.writes | {x: len(given) + i for i, x in enumerate([*self.pooled, *spare])}
        for position in self.borrowed:
            types[position] = _NUMBER
        for position in self.shifted:
            types[position] = surroundings_type(given[position])
            types.append(_NUMBER)
        for pack in self.packs:
            types.append(Type(given[pack[0]].dtype, (sum(given[i].size for i in pack),)))
            for position in pack:
                types[position] = None

        def compile_with(lowering: CpuLowering) -> None:
            self._compile(functools.partial(self._trace, lowering), types, donors, CPU_OPTIONS)

        try:
            compile_with(CpuLowering())
        except DeviceError:  # What a native loop may hold differs between versions of XLA.
            compile_with(CpuLowering(native_loops=False))

    def _trace(self, lowering: CpuLowering, *arrays: jax.Array) -> list[jax.Array]:
        types = self.graph.input_types
        inputs: list[Any] = list(arrays[: len(types)])
        extras = iter(arrays[len(types) + len(self.taken) :])
        for position in self.borrowed:
            find = functools.partial(_find_loan, self.loans, position)
            inputs[position] = host.Borrowed(find, [arrays[position]])
        for position, shift in zip(self.shifted, extras):
            type = types[position]
            inputs[position] = Shifted(arrays[position], shift, type.dtype, type.shape)
        for pack, joined in zip(self.packs, extras):
            for position, flat in zip(pack, lax.split(joined, [types[i].size for i in pack])):
                inputs[position] = lax.reshape(flat, types[position].shape)
        results = host.on_calling_thread(lowering.run(self.graph, *inputs))
        return [*results, *host.blanks_after(self.scratch, results)]

    def report(self) -> Report:
        return dataclasses.replace(super().report(), arena_bytes=self.arena_bytes)

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        refuse_if_forked(self.pool.process)
        if self.is_plain and not resident and {*map(type, operands)} <= {np.ndarray}:
            found = self._launch(*operands)
            return [to_numpy(found[place]) for place in self.places]
        if self.is_probed:
            return self._run_probed(operands, resident)
        if self.is_arranged:
            return self._run_arranged(operands, resident=resident)
        return super().run(operands, resident=resident)

    def _run_probed(self, operands: Sequence[Data], resident: bool) -> list[Data]:
        # XLA would fail only after taking over the arrays to be written, and so lose them.
        self._probe(self.needed)
        try:
            return self._run_arranged(operands, resident=resident)
        except jax.errors.JaxRuntimeError:
            # Its libraries make arrays that it does not count, and do not say why they failed.
            self._probe(self.needed + self.largest)
            raise

    def _probe(self, nbytes: int) -> None:
        try:
            np.empty(nbytes, np.uint8)  # Its pages are never touched.
        except MemoryError:
            raise call_does_not_fit(self.device.name, nbytes, _arrays(self.graph)) from None

    @takes_turns
    def _run_arranged(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        arrays = unwrap(operands)
        arrays += map(self.pool.take, self.taken)
        ticket = next(self.tickets)
        self.loans[ticket] = {i: _contents(arrays[i]) for i in self.borrowed}
        try:
            staged = self._arrange(arrays, ticket)
            results = self._call(arrays, operands)
            # Waiting lets the pool and the caller reuse their memory.
            for x in results:
                (x.array if isinstance(x, XlaBuffer) else x).block_until_ready()
        finally:
            del self.loans[ticket]
        count = len(self.graph.outputs)
        for array in (*staged, *results[count:]):
            self.pool.give(array)
        return [self._wrap(x, resident) for x in results[:count]]

    def _arrange(self, arrays: list[Any], ticket: int) -> list[jax.Array]:
        """Turn operands into the program's arguments. Returns what the pool is to get back."""
        staged = []
        for position in self.large:
            x = arrays[position]
            if position in self.loans[ticket]:
                arrays[position] = np.array(ticket)
            elif position in self.shifted:
                if (found := surroundings(_contents(x))) is None:
                    staged.append(self.pool.stage(_contents(x), padded=True))
                arrays[position], shift = found or (staged[-1], 0)
                arrays.append(np.array(shift))
            elif isinstance(x, np.ndarray) and position in self.written:
                arrays[position] = self.pool.stage(x)
            elif isinstance(x, np.ndarray) and not is_aligned(x):
                arrays[position] = self.pool.stage(x)
                staged.append(arrays[position])
        for pack in self.packs:
            arrays.append(np.concatenate([arrays[position] for position in pack], axis=None))
            for position in pack:
                arrays[position] = None
        return staged

    def _wrap(self, x: Any, resident: bool) -> Data:
        if isinstance(x, XlaBuffer):
            return x
        if x.nbytes < LARGE_BYTES:
            return XlaBuffer(self.device, x) if resident else to_numpy(x)
        return PooledBuffer(self.device, x, self.pool) if resident else view(x, self.pool.give)


def _contents(x: np.ndarray | jax.Array) -> np.ndarray:
    """jax may remember what `np.asarray` gave, which the pool has since overwritten."""
    return x if isinstance(x, np.ndarray) else view(x)


def _arrays(graph: Graph) -> Iterator[tuple[Type, Source | None]]:
    """The arrays that a graph may store, and the lines that compute them."""
    nodes = (node for node in graph.walk() if node.op is not ops.broadcast)
    return ((x.type, node.source) for node in nodes for x in node.outputs)


def _scratch(graph: Graph, arena_bytes: int) -> list[Type]:
    """Arrays from the pool, in each of which XLA will keep one large temporary at a time."""
    size = max((x.nbytes for x, _ in _arrays(graph) if x.nbytes <= arena_bytes), default=0)
    if not _FRESH_BYTES <= arena_bytes <= POOL_BYTES // 2 or size * _MOST_SCRATCH * 2 < arena_bytes:
        return []
    return [Type(np.dtype(np.uint8), (size,))] * min(round(arena_bytes / size), _MOST_SCRATCH)


def _large(types: Sequence[Type]) -> list[int]:
    return [i for i, type in enumerate(types) if type.nbytes >= LARGE_BYTES]


def _packs(types: Sequence[Type], written: Collection[int]) -> list[list[int]]:
    by_dtype = collections.defaultdict(list)
    for position, type in enumerate(types):
        if type.nbytes <= _PACKED_BYTES and position not in written:
            by_dtype[type.dtype].append(position)
    return [pack for pack in by_dtype.values() if len(pack) >= _LEAST_PACKED]


def _find_loan(
    loans: Mapping[int, Mapping[int, np.ndarray]], position: int, contents: Iterator[np.ndarray]
) -> np.ndarray:
    return loans[int(next(contents))][position]
