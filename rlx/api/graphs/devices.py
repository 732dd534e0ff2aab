"""One graph on whichever devices it is asked to run on."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlx import ir
from rlx.api.graphs.feeds import Bindings
from rlx.api.graphs.session import CompiledGraph, Pass, Session, transformed
from rlx.api.tracebacks import methods_hide_frames
from rlx.errors import DeviceError
from rlx.runtime.device import Data


@methods_hide_frames
class GraphDevices(Bindings):
    """Compiles a graph for each device when it is first used. The options are `Session.compile`'s.

    Parameters and bound inputs are copied, and reach each device before its next run.
    """

    def __init__(
        self,
        graph: ir.Graph,
        *,
        cache_param_invariant: bool = False,
        passes: Iterable[Pass] = (),
        precision: str | None = None,
    ) -> None:
        self._graph = transformed(graph, passes)
        super().__init__(self._graph)
        self._hoist, self._precision = cache_param_invariant, precision
        #: For each device, the compiled graph and the bound values that it has been sent.
        self._compiled: dict[str, tuple[CompiledGraph, dict[str, Data]]] = {}
        self._lock = threading.Lock()

    @property
    def compiled_for(self) -> list[str]:
        """The devices for which the graph has been compiled so far."""
        return list(self._compiled)

    def run(self, device: str, feeds: Mapping[str, Any] | None = None) -> list[np.ndarray]:
        """The outputs, computed on `device`."""
        return self._on(device).run(feeds)

    def run_try(
        self, devices: Iterable[str], feeds: Mapping[str, Any] | None = None
    ) -> tuple[str, list[np.ndarray]]:
        """The first of `devices` that can run the graph, and the outputs."""
        self._operands(feeds)  # A mistake in these is the same on every device.
        reasons = []
        for device in [devices] if isinstance(devices, str) else devices:
            try:
                return device, self.run(device, feeds)
            except DeviceError as error:
                reasons.append(f"\n  {device}: {error.what} {error.hint}".rstrip())
        raise DeviceError(
            f"No device can run the graph.{''.join(reasons)}",
            hint="`rlx.devices()` lists those of this machine.",
        )

    def _on(self, device: str) -> CompiledGraph:
        session = Session(device)
        with self._lock:
            if session.device not in self._compiled:
                compiled = session.compile(
                    self._graph, cache_param_invariant=self._hoist, precision=self._precision
                )
                self._compiled[session.device] = compiled, {}
            compiled, sent = self._compiled[session.device]
            for name, array in self._bound.copy().items():
                if sent.get(name) is not array:
                    is_param = isinstance(self._inputs[name], ir.Param)
                    (compiled.set_param if is_param else compiled.bind_handle)(name, array)
                    sent[name] = array
        return compiled
