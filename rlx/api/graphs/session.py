"""Compiling a graph for a device, and running it with inputs by name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rlx import ir
from rlx.api.calls.pending import raise_pending
from rlx.api.calls.pipeline import Options, compile_graph
from rlx.api.graphs.checks import checks_as_outputs, raise_first
from rlx.api.graphs.feeds import Bindings
from rlx.api.graphs.standalone import named_inputs
from rlx.api.reports.explain import Explanation, explain
from rlx.api.tracebacks import methods_hide_frames
from rlx.errors import Error
from rlx.journal import Journal
from rlx.runtime.device import Data, Device, DeviceBuffer
from rlx.runtime.registry import get_device

Pass = Callable[[ir.Graph], ir.Graph]


@methods_hide_frames
class Session:
    """Compiles graphs for one device: by default that in `RLX_DEVICE`, else the best there is."""

    def __init__(self, device: str | None = None, *, backend: str | None = None) -> None:
        self._device = get_device(device, backend)

    @property
    def device(self) -> str:
        return self._device.name

    def compile(
        self,
        graph: ir.Graph,
        *,
        cache_param_invariant: bool = False,
        passes: Iterable[Pass] = (),
        precision: str | None = None,
    ) -> CompiledGraph:
        """Compile `graph`.

        Args:
            cache_param_invariant: do the work that depends only on parameters once, and again
                only after one that it reads has been set or written.
            passes: functions from a graph to a graph, which run in order before rlx's own.
            precision: as for `rlx.jit`.
        """
        graph = transformed(graph, passes)
        return CompiledGraph(graph, self._device, Options(precision), cache_param_invariant)


def transformed(graph: ir.Graph, passes: Iterable[Pass]) -> ir.Graph:
    named_inputs(graph)
    ir.verify(graph)
    for step in passes:
        if not isinstance(graph := step(graph), ir.Graph):
            name = getattr(step, "__name__", step)
            raise Error(
                f"The pass `{name}` returned {type(graph).__name__!r}.",
                hint="A pass returns a graph: the one it was given, if it has nothing to do.",
            )
        ir.verify(graph)
    return graph


@methods_hide_frames
class CompiledGraph(Bindings):
    """A graph on a device, where its parameters and bound inputs stay. Any thread may run it.

    An `rlx.Array` of the right type that is already there is shared, so later writes to it count.
    """

    def __init__(self, graph: ir.Graph, device: Device, options: Options, hoist: bool) -> None:
        super().__init__(graph)
        self._device = device
        weights = [i for i, x in enumerate(graph.inputs) if hoist and isinstance(x, ir.Param)]
        graph, self._checks = checks_as_outputs(graph)
        self._graph, self._executable = compile_graph(graph, {}, device, options, weights)

    def run(self, feeds: Mapping[str, Any] | None = None) -> list[np.ndarray]:
        """The outputs, as new arrays. A feed is an array-like of the input's shape, or flat."""
        operands = list(map(self._usable, self._operands(feeds).values()))
        with Journal() if self._graph.has_effects else contextlib.nullcontext():
            return raise_first(self._checks, self._executable.run(operands, resident=False))

    def run_typed(
        self, feeds: Mapping[str, tuple[Any, Any]] | None = None
    ) -> list[tuple[bytes, np.dtype]]:
        """`run`, where each feed and each output is little-endian bytes and their dtype."""
        arrays = {}
        for name, feed in (feeds or {}).items():
            if not isinstance(feed, tuple | list) or len(feed) != 2:
                raise Error(f"The feed {name!r} is not a pair.", hint="Give `(bytes, dtype)`.")
            arrays[name] = self._decoded(name, feed[0], feed[1], ir.Input)
        return [(x.tobytes(), x.dtype) for x in self.run(arrays)]

    def explain(self) -> Explanation:
        """What the graph was compiled to."""
        return explain(self._device.name, self._graph, self._executable)

    def _usable(self, data: Data) -> Data:
        """`data` on this device or the host, unless the call that made it has failed."""
        if not isinstance(data, DeviceBuffer):
            return data
        raise_pending(data)
        return data if data.device is self._device.owner else data.read()

    def _kept(self, data: Data) -> Data:
        data = self._usable(data)
        return data if isinstance(data, DeviceBuffer) else self._device.put(data)
