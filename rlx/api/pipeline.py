"""The one way from a graph to an executable."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rlx import ir, passes
from rlx.api.hoisting import Hoisted
from rlx.runtime.device import Device, Executable


@dataclass(frozen=True)
class Options:
    precision: str | None = None


def optimized(graph: ir.Graph, options: Options) -> ir.Graph:
    graph = passes.with_precision(graph, options.precision)
    return passes.optimize(passes.inline_calls(graph))


def compile_graph(
    graph: ir.Graph,
    writes: Mapping[int, int],
    device: Device,
    options: Options,
    weights: Collection[int] = (),
) -> tuple[ir.Graph, Executable]:
    """The optimised graph that each call runs, and the executable.

    Work is hoisted from the inputs at the positions `weights`, which are always given as buffers.
    """
    graph = optimized(graph, options)
    fixed = {*weights} - {*writes.values()}
    if fixed and (split := passes.split_param_invariant(graph, fixed)):
        return split.main, Hoisted(split, writes, device)
    return graph, device.compile(graph, writes)
