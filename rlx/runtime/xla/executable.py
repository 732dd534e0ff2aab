"""Compiled XLA programs, and how operands reach them and results leave them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rlx.errors import DeviceError
from rlx.ir import Graph, Type
from rlx.lower.xla import EXACT_OPTIONS, to_jax
from rlx.runtime.device import Data, Device, DeviceBuffer, Executable, Report
from rlx.runtime.xla import stored
from rlx.runtime.xla.relay import Relay
from rlx.runtime.xla.settings import own_settings, quick_own_settings
from rlx.runtime.xla.turns import BUFFERS_LOCK, takes_turns


class XlaBuffer(DeviceBuffer):
    def __init__(self, device: Device, array: jax.Array) -> None:
        self.device, self.type, self.array = device, Type(array.dtype, array.shape), array

    @quick_own_settings
    def read(self) -> np.ndarray:
        with BUFFERS_LOCK:
            return np.array(self.array, order="C")

    def wait(self) -> None:
        with BUFFERS_LOCK:
            self.array.block_until_ready()


class XlaExecutable(Executable):
    def __init__(
        self, device: Device, graph: Graph, writes: Mapping[int, int], target: jax.Device
    ) -> None:
        self.device, self.graph, self.writes, self.target = device, graph, dict(writes), target
        self.relay = Relay() if graph.has_effects else None
        self._build()

    def _build(self) -> None:
        # Plug-ins from other makers need not know XLA's options.
        barriers = self.target.platform != "gpu"
        function = to_jax(self.graph, barriers=barriers, ask=self.relay)
        self._compile(
            function, self.graph.input_types, self.writes, {} if barriers else EXACT_OPTIONS
        )

    @own_settings
    def _compile(
        self,
        function: Callable[..., Sequence[jax.Array]],
        types: Sequence[Type],
        donors: Mapping[int, int],
        options: dict[str, str | bool],
    ) -> None:
        """`donors` maps an output to the argument whose memory it takes over."""
        # jax pairs donors with outputs of their type in order, so both must come in one order.
        others = [i for i in range(len(self.graph.outputs)) if i not in donors]
        order = [*sorted(donors, key=donors.__getitem__), *others]
        self.places = np.argsort(order).tolist()

        def program(*arrays: jax.Array) -> list[jax.Array]:
            results = function(*arrays)
            return [results[i] for i in order]

        here = jax.sharding.make_single_device_sharding(self.target)
        jitted = jax.jit(
            program, donate_argnums=tuple(donors.values()), keep_unused=True, out_shardings=here
        )
        arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for x in types]
        try:
            self.compiled = stored.compiled(jitted.lower(*arguments), options, self.target)
        except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
            raise DeviceError(
                f"XLA cannot compile this function for {self.device.name!r}: {error}",
                hint="Try another device.",
            ) from error
        self._launch = quick_own_settings(self.compiled)

    def _call(self, arrays: Sequence[Any], operands: Sequence[Data]) -> list[Any]:
        """The outputs as jax arrays, or as the buffers that they have been written to."""
        if self.relay:
            found, stopped = self.relay.run(lambda: self._launch(*arrays))
        else:
            found, stopped = self._launch(*arrays), None
        results = [found[place] for place in self.places]
        for output, position in self.writes.items():
            if isinstance(buffer := operands[position], XlaBuffer):
                buffer.array, results[output] = results[output], buffer
                buffer.version += 1
        if stopped:
            raise stopped
        return results

    @takes_turns
    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        if not resident:
            return _on_host(self._call(unwrap(operands), operands))
        # XLA may read an operand after this returns, when the caller is free to change it.
        arrays = [x.copy() if isinstance(x, np.ndarray) else x for x in unwrap(operands)]
        results = self._call(arrays, operands)
        return [x if isinstance(x, XlaBuffer) else XlaBuffer(self.device, x) for x in results]

    def report(self) -> Report:
        memory = self.compiled.memory_analysis()
        return Report(
            self.compiled.as_text() or "",
            arena_bytes=memory.temp_size_in_bytes if memory else 0,
            host_steps=self.graph.op_counts()["host"],
            backend="xla",
        )


def unwrap(operands: Sequence[Any]) -> list[Any]:
    return [x if isinstance(x, np.ndarray) else x.array for x in operands]


@quick_own_settings
def _on_host(results: Sequence[Any]) -> list[Data]:
    return [x if isinstance(x, XlaBuffer) else to_numpy(x) for x in results]


def to_numpy(array: jax.Array) -> np.ndarray:
    return np.asarray(array).copy()
