"""Running the part of a graph that depends only on weights once, and again when they change."""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlx.lower.nests.unpadded import Ragged
from rlx.passes import ParamSplit
from rlx.runtime.device import Data, Device, DeviceBuffer, Executable, Report, TimeLog


class _Prepared(NamedTuple):
    #: The position of each operand that `prepare` read, the buffer there, and its version then.
    sources: list[tuple[int, weakref.ref[DeviceBuffer], int]]
    boundary: list[Data]


class Hoisted(Executable):
    """Both parts of a split graph, as one executable. What `prepare` reads must be buffers."""

    def __init__(
        self,
        split: ParamSplit,
        writes: Mapping[int, int],
        device: Device,
        errors: int,
        ragged: Ragged,
    ) -> None:
        self.split = split
        new = {old: place for place, old in enumerate(split.main_positions)}
        moved = {output: new[place] for output, place in writes.items()}
        ragged = ragged.renumbered(new, range(len(split.main.outputs)))
        self.prepare = device.compile(split.prepare, {})
        self.main = device.compile_checked(split.main, moved, errors, ragged)
        self._prepared: _Prepared | None = None
        self._lock = threading.Lock()

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        boundary = self._current(operands) or self._refresh(operands)
        kept = [operands[position] for position in self.split.main_positions]
        return self.main.run(kept + boundary, resident=resident)

    def _current(self, operands: Sequence[Any]) -> list[Data] | None:
        if (prepared := self._prepared) is None:
            return None
        for position, source, version in prepared.sources:
            buffer = operands[position]
            if buffer.version != version or buffer is not source():
                return None
        return prepared.boundary

    def _refresh(self, operands: Sequence[Any]) -> list[Data]:
        with self._lock:
            if boundary := self._current(operands):
                return boundary
            self._prepared = None  # Its memory can hold the new values.
            owner = weakref.ref(self)

            def forget(_: object) -> None:
                if hoisted := owner():
                    hoisted._prepared = None

            # Versions are read first, so that a write by another thread meanwhile counts as later.
            weights = {position: operands[position] for position in self.split.prepare_positions}
            sources = [(i, weakref.ref(x, forget), x.version) for i, x in weights.items()]
            boundary = self.prepare.run(list(weights.values()), resident=True)
            self._prepared = _Prepared(sources, boundary)
            return boundary

    def can_write(self, position: int, *, contested: bool) -> bool:
        return self.main.can_write(self.split.main_positions.index(position), contested=contested)

    def report(self) -> Report:
        """The figures are those of a call whose weights have not changed."""
        report, names = self.main.report(), ", ".join(self.split.prepare_params)
        title = f"Only when a parameter changes ({names}):"
        parts = report.text, title, repr(self.split.prepare), self.prepare.report().text
        return dataclasses.replace(report, text="\n\n".join(parts), hoisted=self.split.prepare)

    def timed(self, log: TimeLog) -> Executable:
        twin = copy.copy(self)
        twin.main = self.main.timed(log)
        return twin
