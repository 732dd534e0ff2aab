"""A traced program on a device: feeding it a call's leaves, and finishing the call."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any

import numpy as np

from rlx import ir, progress
from rlx.api.array import Array
from rlx.api.calls import overlap, write_back
from rlx.api.calls.backups import Backups
from rlx.api.calls.pending import Pending
from rlx.api.calls.pipeline import Options, compile_graph
from rlx.api.calls.rehearsal import Rehearsal
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged
from rlx.runtime.device import Device, Executable, Lent
from rlx.runtime.sharing import Sharing
from rlx.trace.call_matchers import Recogniser
from rlx.trace.core.guesses import Miss
from rlx.trace.host.arguments import Flat
from rlx.trace.program import Program


def _operand(leaf: Any, dtype: np.dtype) -> Any:
    return leaf.buffer if isinstance(leaf, Array) else np.asarray(leaf, dtype)


class Compiled:
    #: How often it has been looked up the slow way, and the quick way that it then gets.
    uses = 0
    recogniser: Recogniser
    #: Whether a run has missed one of its guesses, so that no call is to use it again.
    has_missed = False
    #: Whether it serves many sizes.
    is_flexible = False
    #: The tracing and the compiling that went into it.
    stages: tuple[progress.Stage, progress.Stage]

    def __init__(
        self,
        program: Program,
        device: Device,
        options: Options,
        flat: Flat,
        *,
        rehearses: bool = False,
        ragged: Ragged = NOT_RAGGED,
    ) -> None:
        """One that `rehearses` is not compiled at all."""
        self.program, self.device, self.options = program, device, options
        leaves = [flat.leaves[position] for position in program.feeds]
        self.dtypes = [x.dtype for x in program.graph.inputs]
        self.on_device = [isinstance(x, Array) for x in leaves]
        self.resident = any(self.on_device)
        self.on_host = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray)]
        self.converts = len(self.on_host) < len(leaves) or self.dtypes != [x.dtype for x in leaves]
        self.host_writes = {out: i for out, i in program.writes.items() if i in self.on_host}
        kept = (write_back.keeps_parts(program.graph.outputs[out]) for out in self.host_writes)
        self.partial_writes = list(itertools.compress(self.host_writes.values(), kept))
        #: Those that the executable may be left to write. Another byte order is given as a copy.
        self.lendable = [i for i in self.host_writes.values() if leaves[i].dtype == self.dtypes[i]]
        self.params = {i for i, x in enumerate(program.graph.inputs) if isinstance(x, ir.Param)}
        self.shared = [i for i, x in enumerate(leaves) if self.on_device[i] and x.buffer.shared]
        #: The operands that are written, and that can be read without asking rlx.
        self.exposed_writes = {*program.writes.values()} & {*self.on_host, *self.shared}
        for i in self.host_writes.values():
            overlap.refuse_repeats(leaves[i], program.graph.inputs[i].name)
        self.executable: Executable
        self.backups = None
        #: False too if the passes have proved all the checks, so that no code need be fetched.
        self.can_fail = program.error is not None
        if program.calls_host:  # Its exceptions and its misses end a run where it stands.
            self.lendable = []
        if rehearses:
            self.executable = Rehearsal(program.graph)
            return
        weights = [i for i in self.params if self.on_device[i] and i not in self.shared]
        errors = len(program.graph.outputs) - len(program.template.values) - len(program.writes)
        self.graph, self.executable = compile_graph(
            program.graph,
            program.writes,
            device,
            options,
            weights,
            errors,
            ragged,
            is_on_host=not self.resident,
        )
        self.can_fail = self.can_fail and ir.uniform(self.graph.outputs[-1]) != 0
        if self.shared:
            self.executable = Sharing(self.executable, self.shared, program.writes)
        at_risk = [i for i in program.writes.values() if program.can_miss and self.on_device[i]]
        self.backups = Backups(device, program.graph, at_risk, self.shared) if at_risk else None

    def __call__(self, flat: Flat) -> Any:
        program, leaves = self.program, flat.leaves
        if program.needs_journal:
            program.begin_run(flat)
        # A small call is over in a few microseconds, so it does no more than it must.
        operands = [*map(leaves.__getitem__, program.feeds)]
        if self.converts:
            operands = [*map(_operand if self.resident else np.asarray, operands, self.dtypes)]
        if self.exposed_writes:
            self._refuse_overlap([leaves[position] for position in program.feeds])
        contested = self._lend(operands) if self.host_writes else []
        outputs: Any
        if self.resident:
            outputs = self._run_resident(operands)
        else:
            outputs = self.executable.run(operands, resident=False)
            if program.error is not None and (code := int(outputs[program.error])):
                program.raise_failure(code, outputs.__getitem__)
        if self.is_flexible:
            self._add_sizes(outputs, flat)
        if program.has_changes:
            write = functools.partial(self._write_arrays, leaves, operands, outputs, contested)
            return program.finish_with_changes(outputs, flat, write)
        if self.host_writes:
            self._write_arrays(leaves, operands, outputs, contested)
        return program.template.build(outputs, flat.objects)

    def _add_sizes(self, outputs: list[Any], flat: Flat) -> None:
        """Put a call's sizes after the outputs, and give ragged ones their shapes."""

    @property
    def can_repeat(self) -> bool:
        """Whether a run leaves no mark until its results are written back."""
        only_on_host = len(self.host_writes) == len(self.program.writes)
        return only_on_host and not self.program.graph.has_effects

    def _lend(self, operands: list[Any]) -> list[int]:
        """Prepare the NumPy operands that are written. Returns those that others may write too."""
        contested = [i for i in self.partial_writes if write_back.has_other_writers(operands[i])]
        # A call that loses a race for a list or a dict starts again, so it must not have written.
        may_restart = self.program.can_conflict and threading.active_count() > 1
        for i in self.host_writes.values():
            is_lendable = i in self.lendable and not may_restart
            if is_lendable and self.executable.can_write(i, contested=i in contested):
                operands[i] = Lent(operands[i])
            elif i in contested:
                operands[i] = operands[i].copy()
        return contested

    def _write_arrays(
        self, leaves: list[Any], operands: list[Any], outputs: list[Any], contested: list[int]
    ) -> None:
        for output, operand in self.host_writes.items():
            if isinstance(operands[operand], Lent):
                continue
            target = leaves[self.program.feeds[operand]]
            if operand in contested:
                write_back.write_changes(target, operands[operand], outputs[output])
            else:
                target[...] = outputs[output]

    def _run_resident(self, operands: list[Any]) -> list[Array]:
        taken = self.backups.take(operands) if self.backups else []
        try:
            return self._attach_errors(operands, self.executable.run(operands, resident=True))
        except Miss:
            if self.backups:
                self.backups.restore(operands, taken)
            raise

    def _attach_errors(self, operands: list[Any], outputs: list[Any]) -> list[Array]:
        """Results carry the errors of this call and of those before it, to be raised when read."""
        program = self.program
        buffers = itertools.compress(operands, self.on_device)
        earlier = [x.pending for x in buffers if x.pending and x.pending.passes_on(x)]
        arrays = list(map(Array, outputs))
        if not (self.can_fail or earlier):
            return arrays
        # The code and the details come last. Holding no other output keeps them free to be reused.
        first = len(program.template.values) + len(program.writes)
        report = outputs[first:] if self.can_fail else []

        def check() -> None:
            if code := int(report[-1].read()):
                program.raise_failure(code, lambda position: report[position - first].read())

        written = outputs[len(program.template.values) : first]
        pending = Pending(check if report else None, earlier, written)
        # An error waits only if there is an array to carry it, and no effect that it would spoil.
        can_wait = first > 0 and not (
            self.exposed_writes or program.has_changes or program.can_miss
        )
        if not can_wait or pending.depth > Pending.LONGEST_CHAIN:
            pending.resolve()
        for buffer in outputs[:first]:
            buffer.pending = pending if pending.depth else None
        return arrays

    def _refuse_overlap(self, leaves: list[Any]) -> None:
        graph = self.program.graph
        if self.shared:
            exposed = {i: leaves[i] for i in self.on_host + self.shared}
            overlap.refuse_shared(exposed, self.exposed_writes, graph)
        views = [i for i in self.on_host if not leaves[i].flags.owndata]
        for written in self.host_writes.values():
            for other in self.on_host if written in views else views:
                a, b = leaves[written], leaves[other]
                if other != written and np.may_share_memory(a, b) and np.shares_memory(a, b):
                    raise overlap.Overlap(*(graph.inputs[i].name for i in (written, other)))
