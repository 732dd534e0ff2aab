"""Marking each loop of a plan as parallel or serial, and saying why."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from rlx.errors import Source
from rlx.lower.nests.facts import Facts, without_idle_clamps
from rlx.lower.nests.plan import (
    Choice,
    Count,
    Nest,
    Opaque,
    Repeat,
    Step,
    Template,
    Verdict,
    flatten,
)
from rlx.lower.nests.terms import Buffer
from rlx.lower.parallel.independence import collision
from rlx.lower.parallel.ranges import with_checks_before
from rlx.lower.parallel.totals import find_totals

TAKES_TURNS = "its trips take turns in two arrays"
ENDS_BY_TEST = "it cannot tell beforehand how many trips it will make"


def mark_loops(
    steps: Sequence[Step], names: Sequence[str], *, guesses: bool
) -> tuple[tuple[Step, ...], list[Verdict]]:
    """`names` are those of the inputs. With `guesses`, checks are added that need not be errors."""
    verdicts = []

    def marked(step: Step) -> list[Step]:
        checks: Sequence[Step] = []
        if isinstance(step, Repeat):
            why = TAKES_TURNS if step.trips else ENDS_BY_TEST
            verdicts.append(Verdict(step.source, False, why))
        if isinstance(step, Count):
            checks, step = with_checks_before(step) if guesses else ([], step)
            step, why = judged(step, names, guesses)
            verdicts.append(Verdict(step.source, step.totals is not None, why))
        if isinstance(step, Choice | Repeat | Count):
            step = replace(step, blocks=tuple(map(block, step.blocks)))
        return [*checks, step]

    def block(steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(new for step in steps for new in marked(step))

    return block(steps), verdicts


def judged(loop: Count, names: Sequence[str], guesses: bool) -> tuple[Count, str]:
    """`loop`, with its totals if it is parallel, and why it is or is not."""
    for step in flatten(loop.blocks[0]):
        if isinstance(step, Template | Opaque):
            line = _line(step.lines[-1] if step.lines else None)
            return loop, f"{line} draws, prints or calls a library"
    if loop.stop.buffers:  # A clamp hides how an index follows the trip.
        loop = replace(loop, blocks=(without_idle_clamps(loop.blocks[0], Facts().inside(loop)),))
    written = dict.fromkeys(x for step in flatten(loop.blocks[0]) for x in _stored(step))
    shared = (x for x in written if x not in loop.private)
    collisions = {x: found for x in shared if (found := collision(loop, x))}
    totals = find_totals(loop, collisions, guesses=guesses)
    for buffer in (x for total in totals for x in total.buffers):
        del collisions[buffer]
    # An array's collision says more than that of a number, which the compiler may have made up.
    for buffer, (write, other) in sorted(collisions.items(), key=lambda x: x[0].length == 1)[:1]:
        does = "write too" if other.writes else "read"
        writes = f"{_line(write.source)} writes {_what(buffer, names)}"
        return loop, f"{writes} that {_line(other.source)} may {does} on another trip"
    why = "no trip touches what another writes" + ", but for totals" * bool(totals)
    return replace(loop, totals=tuple(totals)), why


def _stored(step: Step) -> list[Buffer]:
    return [x.buffer for x in step.stores] if isinstance(step, Nest) else []


def _what(buffer: Buffer, names: Sequence[str]) -> str:
    if buffer.space == "input":
        return f"an element of `{names[buffer.place]}`"
    return "a variable" if buffer.length == 1 else "an element of an array"


def _line(source: Source | None) -> str:
    return f"{os.path.basename(source.file)}:{source.line}" if source else "its body"
