"""The one way from a graph to an executable."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rlx import ir, passes
from rlx.runtime.device import Device, Executable


@dataclass(frozen=True)
class Options:
    precision: str | None = None


def compile_graph(
    graph: ir.Graph, writes: Mapping[int, int], device: Device, options: Options
) -> tuple[ir.Graph, Executable]:
    """The optimised graph, and its executable."""
    if options.precision:
        graph = passes.with_precision(graph, options.precision)
    graph = passes.optimize(passes.inline_calls(graph))
    return graph, device.compile(graph, writes)
