"""Schedules as text, in a stable form for people to read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from rlx.lower.gpu.schedule import Branch, Launch, Loop, Schedule, Slot, Step


def format_schedule(schedule: Schedule) -> str:
    """The steps in order. An arena slot shows as the range of bytes that it takes."""
    inputs = ", ".join(f"input{place}: {type}" for place, type in enumerate(schedule.inputs))
    header = f"schedule({inputs}), arena of {schedule.arena_bytes} bytes:"
    ending = f"  return {_slots(schedule.outputs)}".rstrip()
    return "\n".join([header, *_lines(schedule.steps, "  "), ending])


def _slot(slot: Slot) -> str:
    if slot.space == "arena":
        return f"arena[{slot.place}:{slot.place + slot.type.nbytes}]: {slot.type}"
    return f"{slot.space}{slot.place}"


def _slots(slots: Iterable[Slot]) -> str:
    return ", ".join(map(_slot, slots))


def _lines(steps: Iterable[Step], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Launch):
            lines = dict.fromkeys(f"{os.path.basename(x.file)}:{x.line}" for x in step.lines)
            where = f"  # {', '.join(lines)}" if lines else ""
            yield f"{indent}{step.kernel.name}[{step.grid}]({_slots(step.slots)}){where}"
        elif isinstance(step, Branch):
            yield f"{indent}if {_slot(step.predicate)}"
            yield from _lines(step.then, indent + "  ")
            if step.otherwise:
                yield f"{indent}else"
                yield from _lines(step.otherwise, indent + "  ")
        elif isinstance(step, Loop):
            count = "" if step.trips is None else f", {step.trips} times"
            yield f"{indent}while {_slot(step.go)}{count}"
            yield from _lines(step.body, indent + "  ")
        else:
            names = ", ".join(node.op.name for node in step.graph.nodes)
            results = f" -> {_slots(step.outputs)}" if step.outputs else ""
            yield f"{indent}island {names}({_slots(step.inputs)}){results}"
