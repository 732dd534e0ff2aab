"""What a program does that is slower than its author is likely to mean."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlx import ir, passes
from rlx.api.calls.compiled import Compiled
from rlx.api.calls.pipeline import optimized
from rlx.api.reports.figures import place, size
from rlx.ir import ops
from rlx.ir.types import FLOAT64, kind, real_dtype
from rlx.trace.host.arguments import Flat

#: Copying this much to a device takes longer than the rest of a small call.
_MANY_BYTES = 1 << 20


def about(compiled: Compiled, flat: Flat) -> Iterator[str]:
    # Those after the first mostly follow from it.
    if cast := next(_widenings(compiled.program.graph), None):
        (x,) = cast.inputs
        yield (
            f"{place(cast.source)} widens {x.dtype} to {cast.outputs[0].dtype}, and what follows "
            "stays wide, which is slower. If that is not meant, look there for a NumPy scalar "
            "such as `np.sqrt(d)` (`math.sqrt(d)` does not widen), or for an array without a "
            "`dtype`, such as `np.zeros(n)`."
        )
    leaves = [flat.leaves[position] for position in compiled.program.feeds]
    copied = sum(x.nbytes for x in leaves if isinstance(x, np.ndarray))
    if copied >= _MANY_BYTES and compiled.device.name not in ("cpu", "reference"):
        yield (
            f"Every call copies {size(copied)} of NumPy arrays to the device. "
            "Keep those that several calls use there, with `rlx.device_put`."
        )
    if names := ", ".join(f"`{name}`" for name in _unhoisted(compiled)):
        yield (
            "Work that depends only on parameters is repeated on every call, as rlx cannot see "
            f"writes to NumPy arrays. To have it done once, `rlx.device_put` {names}."
        )


def _unhoisted(compiled: Compiled) -> list[str]:
    """The parameters that would save work on each call if they were on the device."""
    fixed = compiled.params - {*compiled.program.writes.values()}
    if fixed.isdisjoint(compiled.on_host):
        return []
    graph = optimized(compiled.program.graph, compiled.options)
    split = passes.split_param_invariant(graph, fixed)
    read = split.prepare_positions if split else ()
    return [graph.inputs[i].name for i in read if i in compiled.on_host]


def _is_wide(x: ir.Value) -> bool:
    return real_dtype(x.dtype) == FLOAT64 and x.type.size > 1


def _widenings(graph: ir.Graph) -> Iterator[ir.Node]:
    """The casts of arrays to double precision whose effect outlasts their line."""
    causes: dict[ir.Value, ir.Node] = {}
    for node in graph.nodes:
        found = [causes[x] for x in node.inputs if x in causes]
        yield from (cast for cast in found if cast.source != node.source)
        for subgraph in node.subgraphs.values():
            yield from _widenings(subgraph)
        if node.op is ops.cast and kind((x := node.inputs[0]).dtype) in "fc" and not _is_wide(x):
            found = [node]
        causes.update((x, found[0]) for x in node.outputs if found and _is_wide(x))
    yield from (causes[x] for x in graph.outputs if x in causes)
