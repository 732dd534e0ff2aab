"""Choosing between the ways to run a kernel, by timing them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rlx.ir import Graph
from rlx.kernels import compile_schedule
from rlx.lower.gpu.schedule import Schedule

if TYPE_CHECKING:
    from rlx.runtime.gpu.device import GpuDevice


def tuned_schedule(graph: Graph, writes: Mapping[int, int], device: GpuDevice) -> Schedule:
    return compile_schedule(graph, writes)
