"""Putting back the device arrays that a run wrote, so that its call can start over."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.runtime.device import Data, Device, Executable
from rlx.runtime.sharing import Sharing


class Backups:
    """Copies the operands at some `positions` on their device. Those in `shared` are shared."""

    def __init__(
        self, device: Device, graph: ir.Graph, positions: Sequence[int], shared: Sequence[int]
    ) -> None:
        self.device, self.positions = device, positions
        self.types = [graph.inputs[i].type for i in positions]
        self.shared = [i for i, position in enumerate(positions) if position in shared]
        self._copier = self._compile(self.types, {})

    def _compile(self, types: Sequence[ir.Type], writes: dict[int, int]) -> Executable:
        """An executable that returns its last operands, one for each position."""
        graph = ir.build(lambda *xs: xs[-len(self.types) :], [*map(ir.Input, types)], "copy")
        executable = self.device.compile(graph, writes)
        return Sharing(executable, self.shared, writes) if self.shared else executable

    @functools.cached_property
    def _restorer(self) -> Executable:
        return self._compile(self.types * 2, {i: i for i in range(len(self.types))})

    def take(self, operands: Sequence[Data]) -> list[Data]:
        return self._copier.run([operands[i] for i in self.positions], resident=True)

    def restore(self, operands: Sequence[Data], taken: Sequence[Data]) -> None:
        self._restorer.run([*(operands[i] for i in self.positions), *taken], resident=True)
