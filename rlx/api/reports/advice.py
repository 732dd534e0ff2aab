"""What a program does that is slower than its author is likely to mean."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlx import ir
from rlx.api.calls.compiled import Compiled
from rlx.api.reports.figures import place, size
from rlx.ir import ops
from rlx.ir.types import FLOAT64, kind, real_dtype
from rlx.trace.flat import Flat

#: Copying this much to a device takes longer than the rest of a small call.
_MANY_BYTES = 1 << 20


def about(compiled: Compiled, flat: Flat, device: str) -> Iterator[str]:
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
    if copied >= _MANY_BYTES and device not in ("cpu", "reference"):
        yield (
            f"Every call copies {size(copied)} of NumPy arrays to the device. "
            "Keep those that several calls use there, with `rlx.device_put`."
        )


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
