"""From a graph to Triton kernels, and from those to binaries."""

from __future__ import annotations

from collections.abc import Mapping

from rlx.ir import Graph
from rlx.kernels.assembly import assemble
from rlx.lower.gpu.prepare import plan_for_gpu
from rlx.lower.gpu.schedule import Schedule
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged

__all__ = ["compile_schedule"]


def compile_schedule(
    graph: Graph,
    writes: Mapping[int, int],
    ragged: Ragged = NOT_RAGGED,
    *,
    may_fail: bool = False,
    has_libraries: bool = False,
) -> Schedule:
    """The GPU program for `graph`. `writes` maps an output to the input that it replaces."""
    plan = plan_for_gpu(graph, writes, ragged, may_fail=may_fail, has_libraries=has_libraries)
    return assemble(plan)
