"""Running a graph as native code, on arrays that stay where they are."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx import journal
from rlx.ir import Graph, Value, ops
from rlx.ir.types import Shape, real_dtype
from rlx.lower.cpu.checks import assuming_no_error
from rlx.lower.nests.unpadded import Ragged, shape_in
from rlx.runtime.cpu import memory
from rlx.runtime.cpu.code import Code, Variant
from rlx.runtime.cpu.memory import HostBuffer
from rlx.runtime.cpu.support import OTHER_ORDER
from rlx.runtime.device import Data, Device, Executable, Lent, Report, TimeLog, leading
from rlx.runtime.faults import call_does_not_fit

#: An array this small that is not in C order is copied, which spares a compilation.
MAX_REORDERED_BYTES = 1 << 16
#: So is a larger one, once a function has been compiled for this many layouts.
MAX_LAYOUTS = 8


class NativeExecutable(Executable):
    """The last `errors` outputs of the graph describe a run-time error, the very last by a code."""

    def __init__(
        self, device: Device, graph: Graph, writes: Mapping[int, int], errors: int, ragged: Ragged
    ) -> None:
        self.device, self.graph, self.writes, self.errors = device, graph, dict(writes), errors
        self.written = sorted(self.writes.values())
        self._hopeful = assuming_no_error(graph, errors) if errors else graph
        self._no_error = [
            np.zeros(x.shape, x.dtype) for x in graph.outputs[len(graph.outputs) - errors :]
        ]
        self._variant = Variant(ragged=ragged)
        self._codes: dict[tuple[Graph, Variant], Code] = {}
        self._usual = self._code(self._hopeful, self._variant)

    def _code(self, graph: Graph, variant: Variant) -> Code:
        if (graph, variant) not in self._codes:
            self._codes[graph, variant] = Code(graph, self.writes, variant)
        return self._codes[graph, variant]

    def can_write(self, position: int, *, contested: bool) -> bool:
        return not contested or (position in self._usual.slight and not self._rewrites_old_values)

    @functools.cached_property
    def _rewrites_old_values(self) -> bool:
        """Whether a write may keep an element by storing what it has read there."""

        def choices(x: Value) -> list[Value]:
            while x.op is ops.reshape:
                x = x.inputs[0]
            return [y for arm in x.inputs[1:] for y in choices(arm)] if x.op is ops.where else [x]

        writes = (x.inputs[1] for x in self._hopeful.walk() if x.op in (ops.update, ops.scatter))
        chosen = (found for found in map(choices, writes) if len(found) > 1)
        return any(x.op in (ops.window, ops.gather, None) for found in chosen for x in found)

    def run(self, operands: Sequence[Any], *, resident: bool) -> list[Data]:
        if not resident and not self.written and _ONLY_ARRAYS.issuperset(map(type, operands)):
            return self._run(operands)
        arrays: list[Any] = [x if isinstance(x, np.ndarray) else x.array for x in operands]
        for place in self.written:
            if isinstance(operands[place], np.ndarray):
                arrays[place] = arrays[place].copy()
            elif isinstance(buffer := operands[place], HostBuffer):
                buffer.version += 1
                # Other inputs that are the same buffer keep the old values.
                arrays = [
                    y.copy() if x is buffer and i != place else y
                    for i, (x, y) in enumerate(zip(operands, arrays))
                ]
        with memory.turns if resident else contextlib.nullcontext():
            results = self._run(arrays, [i for i in self.written if isinstance(operands[i], Lent)])
        if resident:
            results = [HostBuffer(self.device, x) for x in results]
        for output, place in self.writes.items():
            if not isinstance(operands[place], np.ndarray):
                results[output] = operands[place]
        return results

    def _run(self, given: Sequence[np.ndarray], lent: Sequence[int] = ()) -> list[Any]:
        """The outputs. The arrays at the positions `lent` are left as they were by an error."""
        code = self._usual
        status, arrays = self._try(code, given)
        if not status:
            return [*map(arrays.__getitem__, code.results), *self._no_error]
        inputs, variant = (
            self._laid_out(given) if status == OTHER_ORDER else (list(given), self._variant)
        )
        journaled = code.journals
        if status == OTHER_ORDER:
            code = self._code(self._hopeful, variant)
            status, arrays = self._try(code, inputs)
        no_error = self._no_error
        if status:
            # An error, a wrong guess or a full journal. The graph as it was given can tell which.
            if (opened := journal.current()) and self.graph.has_effects:
                opened.pause()
                opened.start_over()
            code, no_error = (
                self._code(self.graph, variant._replace(journals=False, guesses=False)),
                [],
            )
            saved = {i: inputs[i].copy() for i in lent}
            _, arrays = self._try(code, inputs)
            if self.errors and arrays[code.results[-1]]:
                for place, old in saved.items():
                    inputs[place][...] = old
            else:
                self._variant = self._variant._replace(
                    journals=False, guesses=bool(journaled) and variant.guesses
                )
                self._usual = self._code(self._hopeful, self._variant)
        for place in self.written:
            if inputs[place] is not given[place]:
                given[place][...] = inputs[place]
        return [*[arrays[i] for i in code.results], *no_error]

    def _try(self, code: Code, inputs: Sequence[np.ndarray]) -> tuple[int, list[Any]]:
        """Run `code`. Unless its status is zero, the inputs are then as they were."""
        try:
            arena = memory.take_arena(code.needed_bytes) if code.needed_bytes else _NO_ARENA
            scratch = arena[code.scratch_start :] if code.scratch_start else arena
            host = code.host_function() if code.islands or code.variant.log else None
            if code.foreseen:
                new: Any = [np.empty(shape_in(inputs, x), dtype) for x, dtype in code.new]
            else:
                new = itertools.starmap(np.empty, code.new)
            arrays: list[Any] = [*inputs, *new, *code.constants, arena, scratch, host]
        except MemoryError:
            raise self._does_not_fit(code) from None
        status = code.enter(arrays)
        if status and status != OTHER_ORDER:
            code.undo(arrays)
        if code.needed_bytes:
            memory.give_back(arena)
        for place, shape in code.trimmed:
            arrays[place] = leading(arrays[place], shape_in(inputs, shape))
        return status, arrays

    def _laid_out(self, given: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Variant]:
        """The arrays to run on, of which some are copies, and the variant for their strides."""
        found = {i: _strides(x) for i, x in enumerate(given) if not x.flags.c_contiguous}
        strides = {i: x for i, x in found.items() if x and given[i].nbytes > MAX_REORDERED_BYTES}
        variant = self._variant._replace(strides=tuple(strides.items()))
        if (self._hopeful, variant) not in self._codes and len(self._codes) >= MAX_LAYOUTS:
            strides, variant = {}, self._variant
        return [
            x.copy() if i in found and i not in strides else x for i, x in enumerate(given)
        ], variant

    def _does_not_fit(self, code: Code) -> MemoryError:
        outputs = [
            (x.type, x.node.source if x.node else None)
            for i, x in enumerate(self.graph.outputs)
            if i not in self.writes
        ]
        planned = [(x.type, x.lines[-1] if x.lines else None) for x in code.program.tenancies]
        needed = code.needed_bytes + sum(type.nbytes for type, _ in outputs)
        return call_does_not_fit(self.device.name, needed, [*outputs, *planned])

    def report(self) -> Report:
        return self._usual.report()

    def timed(self, log: TimeLog) -> Executable:
        twin = copy.copy(self)
        twin._codes, twin._variant = {}, self._variant._replace(log=log)
        twin._usual = twin._code(self._hopeful, twin._variant)
        return twin


_ONLY_ARRAYS, _NO_ARENA = {np.ndarray}, np.empty(0, memory.BYTE)


def _strides(x: np.ndarray) -> Shape | None:
    """In elements, of which a complex number is two. A field of a record may have no such."""
    itemsize = real_dtype(x.dtype).itemsize
    steps = [step if size > 1 else 0 for step, size in zip(x.strides, x.shape)]
    return None if any(step % itemsize for step in steps) else tuple(x // itemsize for x in steps)
