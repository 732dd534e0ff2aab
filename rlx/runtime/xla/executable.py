"""Compiled XLA programs, and how operands reach them and results leave them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rlx.errors import DeviceError
from rlx.ir import Graph, Type
from rlx.lower.xla import EXACT_OPTIONS, to_jax
from rlx.runtime.device import Buffer, Data, Device, Executable, Report
from rlx.runtime.xla.memory import LARGE_BYTES, Pool, is_aligned, view


class XlaBuffer(Buffer):
    def __init__(self, device: Device, array: jax.Array) -> None:
        self.device, self.type, self.array = device, Type(array.dtype, array.shape), array

    def read(self) -> np.ndarray:
        return np.array(self.array, order="C")

    def wait(self) -> None:
        self.array.block_until_ready()


class XlaExecutable(Executable):
    """Some outputs have a *donor*, an argument whose memory they take over."""

    def __init__(
        self, device: Device, graph: Graph, writes: Mapping[int, int], target: jax.Device
    ) -> None:
        self.device, self.graph, self.writes, self.target = device, graph, dict(writes), target
        self.has_effects = graph.has_effects
        self.blanks = self._blanks()
        self.compiled = self._compile()

    def _blanks(self) -> list[int]:
        """The outputs whose donors are extra arguments, after the graph's inputs."""
        return []

    def _function(self, barriers: bool) -> Any:
        return to_jax(self.graph, barriers=barriers)

    def _compile(self) -> Any:
        types = [*self.graph.input_types, *(self.graph.outputs[i].type for i in self.blanks)]
        count = len(self.graph.inputs)
        donors = self.writes | {output: count + i for i, output in enumerate(self.blanks)}
        # jax pairs donors with outputs of their type in order, so both must come in one order.
        others = [i for i in range(len(self.graph.outputs)) if i not in donors]
        order = [*sorted(donors, key=donors.__getitem__), *others]
        self.places = np.argsort(order).tolist()
        # Plug-ins from other makers need not know XLA's options.
        has_options = self.target.platform in ("cpu", "gpu")
        function = self._function(barriers=not has_options)

        def program(*arrays: jax.Array) -> list[jax.Array]:
            results = function(*arrays[:count])
            return [results[i] for i in order]

        here = jax.sharding.SingleDeviceSharding(self.target)
        jitted = jax.jit(
            program, donate_argnums=tuple(donors.values()), keep_unused=True, out_shardings=here
        )
        arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for x in types]
        try:
            with jax.enable_x64(True):
                return jitted.lower(*arguments).compile(EXACT_OPTIONS if has_options else None)
        except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
            raise DeviceError(
                f"XLA cannot compile this function for {self.device.name!r}: {error}",
                hint="Try another device.",
            ) from error

    def _call(self, arrays: Sequence[Any], operands: Sequence[Data]) -> list[Any]:
        """The outputs as jax arrays, or as the buffers that they have been written to."""
        with jax.enable_x64(True):
            found = self.compiled(*arrays)
        results = [found[place] for place in self.places]
        for output, position in self.writes.items():
            if isinstance(buffer := operands[position], XlaBuffer):
                buffer.array, results[output] = results[output], buffer
                buffer.version += 1
        if self.has_effects:
            jax.effects_barrier()
        return results

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        # XLA may read an operand after this returns, when the caller is free to change it.
        arrays = [
            x.array if isinstance(x, XlaBuffer) else np.array(x) if resident else x
            for x in operands
        ]
        wrap: Any = functools.partial(XlaBuffer, self.device) if resident else _to_numpy
        return [x if isinstance(x, XlaBuffer) else wrap(x) for x in self._call(arrays, operands)]

    def report(self) -> Report:
        memory = self.compiled.memory_analysis()
        return Report(
            self.compiled.as_text(),
            arena_bytes=memory.temp_size_in_bytes if memory else 0,
            host_steps=self.graph.op_counts()["print"],
        )


def _to_numpy(array: jax.Array) -> np.ndarray:
    return np.array(array, order="C")


class HostExecutable(XlaExecutable):
    """On the CPU, large operands and results cross with no copy, or through the pool."""

    def __init__(
        self,
        device: Device,
        graph: Graph,
        writes: Mapping[int, int],
        target: jax.Device,
        pool: Pool,
    ) -> None:
        super().__init__(device, graph, writes, target)
        self.pool = pool
        self.large = [i for i, x in enumerate(graph.inputs) if x.type.nbytes >= LARGE_BYTES]
        self.written = set(writes.values())

    def _blanks(self) -> list[int]:
        outputs = enumerate(self.graph.outputs)
        return [i for i, x in outputs if x.type.nbytes >= LARGE_BYTES and i not in self.writes]

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        if not (self.large or self.blanks):
            return super().run(operands, resident=resident)
        arrays: list[Any] = [x.array if isinstance(x, XlaBuffer) else x for x in operands]
        borrowed = []
        for position in self.large:
            x = arrays[position]
            if isinstance(x, np.ndarray) and (position in self.written or not is_aligned(x)):
                arrays[position] = self.pool.stage(x)
                if position not in self.written:
                    borrowed.append(arrays[position])
        arrays += [self.pool.take(self.graph.outputs[i].type) for i in self.blanks]
        results = self._call(arrays, operands)
        # Waiting lets the pool and the caller reuse their memory, and a CPU has no queue to fill.
        for x in results:
            (x.array if isinstance(x, XlaBuffer) else x).block_until_ready()
        for array in borrowed:
            self.pool.give(array)
        return [self._wrap(x, resident) for x in results]

    def _wrap(self, x: Any, resident: bool) -> Data:
        if isinstance(x, XlaBuffer):
            return x
        if x.nbytes < LARGE_BYTES:
            return XlaBuffer(self.device, x) if resident else _to_numpy(x)
        return PooledBuffer(self.device, x, self.pool) if resident else view(x, self.pool.give)


class PooledBuffer(XlaBuffer):
    """A large buffer on the CPU. Every call that uses one waits, so it is idle when dropped."""

    def __init__(self, device: Device, array: jax.Array, pool: Pool) -> None:
        super().__init__(device, array)
        self.pool = pool

    def __del__(self) -> None:
        if not self.array.is_deleted():
            self.pool.give(self.array)
