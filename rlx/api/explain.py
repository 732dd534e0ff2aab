"""What a function was compiled to, for people to read."""

from __future__ import annotations

from dataclasses import dataclass

from rlx import ir
from rlx.runtime.device import KernelReport


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `f.explain(*args)` returns. Print it."""

    device: str
    #: The graph after the passes.
    graph: ir.Graph
    #: The generated kernels in launch order, each with `.name`, `.source` and `.lines`.
    kernels: tuple[KernelReport, ...]
    #: The memory planned for intermediate arrays.
    arena_bytes: int
    #: How many steps need the host while a call runs.
    host_steps: int
    #: The schedule, or the program given to XLA.
    lowered: str
    advice: tuple[str, ...] = ()

    def __repr__(self) -> str:
        summary = (
            f"{self.graph.name or 'graph'} on {self.device}: {len(self.kernels)} kernels, "
            f"{self.arena_bytes:,} bytes of arena, {self.host_steps} host steps"
        )
        sources = dict.fromkeys(kernel.source for kernel in self.kernels)
        return "\n\n".join([summary, *self.advice, repr(self.graph), self.lowered, *sources])
