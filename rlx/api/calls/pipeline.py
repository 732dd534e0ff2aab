"""The one way from a graph to an executable."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rlx import ir, passes
from rlx.api.calls.bundles import Bundled, Bundling, bundling
from rlx.api.calls.constants import WithConstants, constants_as_inputs
from rlx.api.calls.hoisting import Hoisted
from rlx.ir import attention
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged
from rlx.runtime.device import Device, Executable


@dataclass(frozen=True)
class Options:
    precision: str | None = None


def optimized(
    graph: ir.Graph,
    options: Options,
    tags: frozenset[str] = frozenset(),
    cheap_branches: bool = False,
) -> ir.Graph:
    """`graph` ready to be lowered by a device that has kernels for the calls with `tags`."""
    graph = passes.with_precision(graph, options.precision)
    graph = passes.optimize(passes.inline_calls(graph, tags), cheap_branches=cheap_branches)
    graph = passes.with_old_rows_aside(graph)
    return passes.recognise_attention(graph) if attention.FORWARD in tags else graph


def compile_graph(
    graph: ir.Graph,
    writes: Mapping[int, int],
    device: Device,
    options: Options,
    weights: Collection[int] = (),
    errors: int = 0,
    ragged: Ragged = NOT_RAGGED,
    *,
    is_on_host: bool = False,
) -> tuple[ir.Graph, Executable]:
    """The optimised graph that each call runs, and the executable.

    Work is hoisted from the inputs at the positions `weights`, which are always given as buffers.
    The last `errors` outputs describe a run-time error. If it `is_on_host`, calls give and take
    only NumPy arrays.
    """
    graph = passes.tabulate(optimized(graph, options, device.fused_tags, device.has_cheap_branches))
    if is_on_host and (bundled := _bundling(graph, writes, errors, ragged)):
        writes, ragged = bundled.writes(writes), bundled.ragged(ragged)
        graph, executable = _compile(bundled.graph, writes, device, (), errors, ragged)
        return graph, Bundled(executable, bundled, device)
    return _compile(graph, writes, device, weights, errors, ragged)


def _bundling(
    graph: ir.Graph, writes: Mapping[int, int], errors: int, ragged: Ragged
) -> Bundling | None:
    """What is written or ragged, or describes an error, keeps a place of its own."""
    own_inputs, own_outputs = ({x for i, lengths in y for x in (i, *lengths)} for y in ragged)
    own_inputs |= {~x for x in own_outputs if x and x < 0}
    inputs = {*range(len(graph.inputs))}.difference(writes.values(), own_inputs)
    outputs = {*range(len(graph.outputs) - errors)}.difference(writes, own_outputs)
    return bundling(graph, inputs, sorted(outputs))


def _compile(
    graph: ir.Graph,
    writes: Mapping[int, int],
    device: Device,
    weights: Collection[int],
    errors: int,
    ragged: Ragged,
) -> tuple[ir.Graph, Executable]:
    graph, constants = constants_as_inputs(graph)
    fixed = {*weights, *range(len(graph.inputs) - len(constants), len(graph.inputs))}
    fixed -= {*writes.values()}
    executable: Executable
    if fixed and (split := passes.split_param_invariant(graph, fixed)):
        graph, executable = split.main, Hoisted(split, writes, device, errors, ragged)
    else:
        executable = device.compile_checked(graph, writes, errors, ragged)
    if constants:
        executable = WithConstants(executable, [device.put(x.array) for x in constants])
    return graph, executable
