"""Several devices as one: arrays are sharded over a jax mesh, and XLA partitions the programs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from rlx import ir
from rlx.errors import DeviceError
from rlx.ir import Graph, Op, Value, ops
from rlx.ir.types import kind
from rlx.lower.xla import EXACT_OPTIONS, to_jax
from rlx.passes import split_complex
from rlx.passes.rewrite import Rule, rewrite, rewrites, rewrites_any
from rlx.runtime.device import Data, Device, Executable, Report
from rlx.runtime.xla.device import refuse_missing_dtype, within_dtypes
from rlx.runtime.xla.executable import XlaBuffer, unwrap
from rlx.runtime.xla.relay import Relay
from rlx.runtime.xla.settings import own_settings, quick_own_settings
from rlx.runtime.xla.turns import BUFFERS_LOCK, takes_turns

_MOVES = (ops.window, ops.update, ops.gather, ops.scatter, ops.concatenate)


class MeshBuffer(XlaBuffer):
    @property
    def sharding(self) -> Sharding:
        return self.array.sharding

    def read(self) -> np.ndarray:
        if not (self.array.is_fully_addressable or self.array.is_fully_replicated):
            raise DeviceError(
                "Parts of this array are in other processes.",
                hint="In every process, `rlx.device_put` it with a sharding that replicates it.",
            )
        return super().read()


class MeshDevice(Device):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.platform = mesh, mesh.devices.flat[0].platform
        self.name = f"{self.platform} mesh {dict(mesh.shape)}"
        self.everywhere = NamedSharding(mesh, PartitionSpec())

    def put(self, array: np.ndarray) -> MeshBuffer:
        return sharded(array, self.everywhere)

    def compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        return within_dtypes(self.platform, self._compile, graph, writes)

    def _compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        rules = *map(_keeping_nans, (ops.reduce, ops.scatter)), _moving_bits
        return MeshExecutable(self, rewrite(split_complex(graph), rules), writes)


_device_of = functools.cache(MeshDevice)


@own_settings
def sharded(array: np.ndarray | jax.Array, sharding: Any, *, copy: bool = True) -> MeshBuffer:
    """`array`, laid out as `sharding` says. Without `copy`, the buffer must never be written."""
    if not isinstance(sharding, NamedSharding) and len(getattr(sharding, "device_set", ())) == 1:
        sharding = NamedSharding(Mesh([*sharding.device_set], "device"), PartitionSpec())
    if not isinstance(sharding, NamedSharding):
        raise DeviceError(
            f"Arrays cannot be put on a {type(sharding).__name__!r}.",
            hint="Give the name of a device, or a `jax.sharding.NamedSharding`.",
        )
    # `jax.make_mesh` has explicit axes, over which each op must be told how to shard its result.
    device = _device_of(Mesh(sharding.mesh.devices, sharding.mesh.axis_names))
    refuse_missing_dtype(device.platform, array.dtype)
    target = NamedSharding(device.mesh, sharding.spec)
    # On a CPU, jax may go on using the memory of a NumPy array.
    source = array.copy() if isinstance(array, np.ndarray) else array
    try:
        with BUFFERS_LOCK, jax.set_mesh(device.mesh):
            return MeshBuffer(device, jax.device_put(source, target, may_alias=not copy))
    except ValueError as error:
        raise DeviceError(
            f"An array of shape {array.shape} cannot be sharded as {sharding.spec}: {error}",
            hint="Each axis that is split must be there, and divide evenly among its devices.",
        ) from None


def _keeping_nans(op: Op) -> Rule:
    """The maximum or minimum that devices agree on may skip a NaN, so those are tracked apart."""

    @rewrites(op)
    def rule(*inputs: Value, combine: Op | None, **attrs: Any) -> Value | None:
        if combine not in (ops.maximum, ops.minimum) or kind(inputs[0].dtype) != "f":
            return None
        flags = (ops.not_equal(x, x) if kind(x.dtype) == "f" else x for x in inputs)
        found = op(*inputs, combine=combine, **attrs)
        spoiled = op(*flags, combine=ops.bitwise_or, **attrs)
        return ops.where(spoiled, ir.full(found.type, np.nan), found)

    return rule


@rewrites_any(lambda op: op in _MOVES)
def _moving_bits(op: Op, *inputs: Value, **attrs: Any) -> Value | None:
    """Devices may pass a number on by adding it to zeros, which loses the sign of -0.0."""
    dtype = inputs[0].dtype
    if kind(dtype) != "f" or attrs.get("combine"):
        return None
    bits = np.dtype(f"i{dtype.itemsize}")
    moved = op(*(ops.bitcast(x, dtype=bits) if x.dtype == dtype else x for x in inputs), **attrs)
    return ops.bitcast(moved, dtype=dtype)


class MeshExecutable(Executable):
    """Partitioned anew for each way in which the operands are sharded. NumPy's are replicated."""

    def __init__(self, device: MeshDevice, graph: Graph, writes: Mapping[int, int]) -> None:
        self.device, self.graph, self.writes = device, graph, writes
        self.relay = Relay() if graph.has_effects else None
        self._partitions: dict[tuple[Sharding, ...], jax.stages.Compiled] = {}

    @quick_own_settings
    @takes_turns
    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        device = self.device
        with jax.set_mesh(device.mesh):
            # XLA may read an operand after this returns, when the caller is free to change it.
            arrays = [x.copy() if isinstance(x, np.ndarray) else x for x in unwrap(operands)]
            shardings = tuple(getattr(x, "sharding", device.everywhere) for x in arrays)
            if shardings not in self._partitions:
                self._partitions[shardings] = self._partition(shardings)
            launch = quick_own_settings(functools.partial(self._partitions[shardings], *arrays))
            found, stopped = self.relay.run(launch) if self.relay else (launch(), None)
            results = [MeshBuffer(device, x) for x in found]
            for output, position in self.writes.items():
                if isinstance(buffer := operands[position], MeshBuffer):
                    buffer.array, results[output] = results[output].array, buffer
                    buffer.version += 1
        if stopped:
            raise stopped
        return [x if resident or any(x is y for y in operands) else x.read() for x in results]

    @own_settings
    def _partition(self, shardings: Sequence[Sharding]) -> jax.stages.Compiled:
        """What is written keeps its sharding. XLA chooses those of the other results."""
        kept = {output: shardings[position] for output, position in self.writes.items()}
        exact = self.device.platform in ("cpu", "gpu")  # Plug-ins need not know XLA's options.
        jitted = jax.jit(
            to_jax(self.graph, barriers=not exact, ask=self.relay),
            donate_argnums=tuple(self.writes.values()),
            out_shardings=[kept.get(i) for i in range(len(self.graph.outputs))],
            keep_unused=True,
        )
        arguments = (
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            for x, sharding in zip(self.graph.inputs, shardings, strict=True)
        )
        try:
            with jax.set_mesh(self.device.mesh):
                return jitted.lower(*arguments).compile(EXACT_OPTIONS if exact else {})
        except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
            raise DeviceError(
                f"XLA cannot partition this function over the {self.device.name}: {error}",
                hint="Try it on one device.",
            ) from error

    def report(self) -> Report:
        """What each device runs, for the shardings that were last new."""
        if not self._partitions:
            return Report("XLA partitions this when it is first called.")
        *_, latest = self._partitions.values()
        memory = latest.memory_analysis()
        return Report(
            latest.as_text() or "", arena_bytes=memory.temp_size_in_bytes if memory else 0
        )
