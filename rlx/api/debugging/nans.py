"""`rlx.debug_nans`: when a call hands back a NaN, run it again on the host to find its origin."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from rlx import passes, progress
from rlx.api.array import block_until_ready
from rlx.api.calls.compiled import Compiled
from rlx.api.debugging import paths
from rlx.api.debugging.modes import NANS, switched
from rlx.api.debugging.origins import Origin, Origins, is_nan
from rlx.runtime.device import Data, on_host
from rlx.trace.core import containers
from rlx.trace.host.arguments import Flat
from rlx.trace.program import Call, raise_at


def debug_nans(debug: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this context and thread, a compiled call that gives a NaN raises FloatingPointError.

    The error names the line that first made the NaN, or the argument that brought it in. NaNs that
    reach no result and no written array, such as those that `np.where` discards, do not count.
    """
    return switched(NANS, debug)


def call_watched(compiled: Compiled, flat: Flat, call: Call) -> Any:
    block_until_ready(flat.leaves)  # What an earlier call's error has left is not this one's fault.
    twin = copy.copy(compiled)
    twin.executable = _Watcher(compiled, flat, call)  # type: ignore[assignment]
    twin.lendable = []
    return twin(flat)


@dataclass
class _Watcher:
    """Stands in for the executable, so that it raises before any NumPy argument is written."""

    compiled: Compiled
    flat: Flat
    call: Call

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        program = self.compiled.program
        before = {id(operands[i]): on_host(operands[i]) for i in program.writes.values()}
        results = self.compiled.executable.run(operands, resident=resident)
        outputs = list(map(on_host, results))
        if program.error is not None and outputs[program.error]:
            return results
        faults = list(map(is_nan, outputs))
        for output, position in program.writes.items():
            faults[output] &= ~is_nan(before[id(operands[position])])
        if self._shows(outputs, faults):
            with progress.stage("following a NaN"):
                inputs = [on_host(before.get(id(x), x)) for x in operands]
                origin = self._origin(inputs, outputs, faults)
            self._raise(origin)
        return results

    def _shows(self, outputs: list[np.ndarray], faults: list[np.ndarray]) -> bool:
        """Whether the caller would see any of these elements. Padding, for one, is cut off."""
        program = self.compiled.program
        if not any(x.any() for x in faults):
            return False

        def count(kept: bool) -> int:
            values = [x.copy() for x in outputs]
            for x, fault in zip(values, faults):
                x[is_nan(x) & ~(fault & kept)] = 0
            leaves = containers.leaves(program.template.build(values, self.flat.objects))
            numbers = np.ndarray | np.generic | float | complex
            return sum(is_nan(np.asarray(x)).sum() for x in leaves if isinstance(x, numbers))

        # The result may also hold arguments, whose NaNs are in both counts.
        return any(faults[i].any() for i in program.writes) or count(True) > count(False)

    def _origin(
        self, inputs: list[np.ndarray], outputs: list[np.ndarray], faults: list[np.ndarray]
    ) -> Origin | None:
        graph = passes.with_precision(self.compiled.program.graph, self.compiled.options.precision)
        origins = Origins()
        if self.compiled.program.needs_journal:
            self.compiled.program.begin_run(self.flat)
        found = origins.evaluate(passes.eliminate_dead_code(graph), inputs)
        faults = [fault & is_nan(x.array) for fault, x in zip(faults, found)]
        marks = [np.zeros(x.array.shape, int) if x.marks is None else x.marks for x in found]
        candidates = {int(y) for x, fault in zip(marks, faults) for y in np.unique(x[fault])}
        for mark in sorted(candidates, reverse=True):
            if self._shows(outputs, [fault & (x == mark) for x, fault in zip(marks, faults)]):
                return origins.found.get(mark, Origin())
        return None

    def _raise(self, origin: Origin | None) -> NoReturn:
        if origin is None:
            raise FloatingPointError(
                "The call gave a NaN on its device, but does not when NumPy takes it step by "
                "step. Rounding, the order of a sum, or tiny numbers flushed to zero may be why."
            )
        text = f"The call gave a NaN that {self._story(origin)}"
        if origin.cause:
            text += f"\nThe infinity in that {self._story(origin.cause)}"
        raise_at(FloatingPointError(text), origin.source)

    def _story(self, origin: Origin) -> str:
        program = self.compiled.program
        named = list(paths.reachable(self.call, program.roots))
        if origin.position is not None:
            leaf = self.flat.leaves[program.feeds[origin.position]]
            name = program.graph.inputs[origin.position].name
            return f"came in with `{next((path for path, x in named if x is leaf), name)}`."
        how = f"was made by {origin.operation}"
        if not origin.operation:
            # A Python number is compiled in, and then looks like any other constant.
            numbers = [path for path, x in named if type(x) is float and not math.isfinite(x)]
            how = " or ".join(["is a constant", *(f"came in with `{x}`" for x in numbers)])
        return f"{how}:\n{origin.source}" if origin.source else f"{how}."
