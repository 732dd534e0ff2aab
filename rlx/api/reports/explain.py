"""What a function was compiled to, for people to read."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from rlx import ir
from rlx.api.reports.figures import MOST_ROWS, places, size, table
from rlx.api.tracebacks import hides_frames
from rlx.errors import Source
from rlx.ir import ops
from rlx.lower.nests.arena import Tenancy
from rlx.runtime.device import Executable, KernelReport
from rlx.trace.program import Program
from rlx.trace.world.running import HostCall

#: Printing shows the graph, and the kernels' source, if that takes no more lines than this.
_SHORT_LISTING = 60
#: A notebook is given this many lines of a listing.
_NOTEBOOK_LISTING = 1000
#: A loop that is traced many times may have many reasons, of which this many are given.
_REASONS = 3
_PROSE_WIDTH = 100
_VIEWS = (ops.broadcast, ops.reshape, ops.permute, ops.window)


class Decision(NamedTuple):
    """Something that the compiler did to some lines, and why."""

    what: Literal["rolled", "unrolled", "hoisted", "parallel", "serial", "host call"]
    lines: tuple[Source, ...]
    why: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `f.explain(*args)` returns. Print it, show it in a notebook, or `save` it as a page."""

    device: str
    #: The graph after the passes.
    graph: ir.Graph
    #: The generated kernels in launch order, each with `.name`, `.source` and `.lines`.
    kernels: tuple[KernelReport, ...]
    #: The memory planned for intermediate arrays.
    arena_bytes: int
    #: How many steps need the host while a call runs.
    host_steps: int
    #: The plan of loop nests, the schedule, or the program given to XLA.
    lowered: str
    advice: tuple[str, ...] = ()
    decisions: tuple[Decision, ...] = ()
    #: The steps that have no kernel, which the host has XLA or NumPy run.
    islands: tuple[KernelReport, ...] = ()
    #: The arena's arrays, as in `rlx.arena_plan`.
    arrays: tuple[Tenancy, ...] = ()
    #: "native" or "xla", if one of those compiled it.
    backend: str = ""

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, self._paragraphs()))

    @hides_frames
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all of the report as one HTML file, which needs no other."""
        from rlx.api.reports.page import document

        Path(path).write_text(document(self), encoding="utf-8", errors="xmlcharrefreplace")

    def _repr_html_(self) -> str:
        from rlx.api.reports.page import fragment

        return fragment(self, _NOTEBOOK_LISTING)

    def _figures(self) -> Iterator[tuple[str, str]]:
        counts = {"operation": self.graph.op_counts().total(), "kernel": len(self.kernels)}
        for noun, count in (counts | {"host step": self.host_steps}).items():
            if count or noun != "kernel":  # XLA does not say what its kernels are.
                yield f"{count:,}", noun + "s" * (count != 1)
        yield size(self.arena_bytes), "of arena"

    def _paragraphs(self) -> Iterator[str]:
        figures = map(" ".join, self._figures())
        where = f"{self.device} ({self.backend})" if self.backend else self.device
        yield f"{self.graph.name or 'graph'} on {where}: {', '.join(figures)}"
        for text in self.advice:
            yield textwrap.fill(f"Advice: {text}", _PROSE_WIDTH, subsequent_indent="  ")
        rows: list[tuple[str, ...]]
        if rows := [(x.what, places(x.lines), x.why) for x in self.decisions]:
            yield table(("what", "lines", "why"), rows)
        for noun, steps in ("kernel", self.kernels), ("island", self.islands):
            if rows := _rows(steps):
                yield table((noun, ">count", ">moves", "lines"), rows)
        sources = "\n\n".join(dict.fromkeys(kernel.source for kernel in self.kernels))
        listings = {"the graph": repr(self.graph), "the kernels' source": sources}
        long = [name for name, text in listings.items() if text.count("\n") > _SHORT_LISTING]
        yield from (text.rstrip() for name, text in listings.items() if name not in long)
        if long:
            yield f'For {" and ".join(long)}, `.save("report.html")` and open that in a browser.'


def _rows(steps: Iterable[KernelReport]) -> list[tuple[str, ...]]:
    """One for each kind of step from the same lines. If some must go, those that move least do."""
    traffic = defaultdict(list)
    for step in steps:
        traffic[step.name, places(step.lines)].append(step.traffic)
    groups = list(traffic.items())
    if len(groups) > MOST_ROWS:
        groups.sort(key=lambda group: -sum(group[1]))
    return [(name, str(len(x)), size(sum(x)) * any(x), where) for (name, where), x in groups]


def explain(
    device: str,
    graph: ir.Graph,
    executable: Executable,
    program: Program | None = None,
    advice: tuple[str, ...] = (),
) -> Explanation:
    """The report on an optimised graph's executable. `program` is the trace that it came from."""
    report = executable.report()
    decisions = list(_loop_decisions(program, graph)) if program else []
    for source, is_parallel, why in dict.fromkeys(report.loops):
        if source:
            decisions.append(Decision("parallel" if is_parallel else "serial", (source,), why))
    decisions += _host_calls(graph)
    if report.hoisted:
        names = ", ".join(dict.fromkeys(f"`{x.name}`" for x in report.hoisted.inputs))
        why = f"depends only on {names or 'constants'}, and is kept from call to call"
        decisions.append(_hoisted(report.hoisted.walk(), why))
    return Explanation(
        device,
        graph,
        report.kernels,
        report.arena_bytes,
        report.host_steps,
        report.text,
        advice,
        tuple(decisions),
        report.islands,
        report.tenancies,
        report.backend,
    )


def _host_calls(graph: ir.Graph) -> list[Decision]:
    found: dict[Decision, None] = {}
    for node in graph.walk():
        if isinstance(call := node.attrs.get("call"), HostCall) and node.source:
            why = f"`{call}` runs in Python."
            if call.site and not call.guess.results:
                why += " What follows is compiled once a run has shown what it gives."
            found[Decision("host call", (node.source,), why)] = None
    return list(found)


def _hoisted(nodes: Iterable[ir.Node], why: str) -> Decision:
    nodes = list(nodes)
    lines = dict.fromkeys(node.source for node in nodes if node.source)
    work = [node for node in nodes if node.op not in _VIEWS] or nodes
    names = ", ".join(dict.fromkeys(node.op.name for node in work))
    return Decision("hoisted", tuple(lines), f"Some work ({names}) {why}.")


def _loop_decisions(program: Program, graph: ir.Graph) -> Iterator[Decision]:
    reasons = defaultdict(list)
    for source, rolled, reason in program.loops:
        if source:
            reasons[source, rolled].append(reason)
    for (source, rolled), why in sorted(reasons.items()):
        yield Decision("rolled" if rolled else "unrolled", (source,), " ".join(why[:_REASONS]))

    # The passes keep no record, so work has left a loop if it was only inside and is only outside.
    traced, now = _enclosing_loops(program.graph), _enclosing_loops(graph)
    loops = {node.source for node in graph.walk() if node.op is ops.while_}
    left = {x: set.intersection(*traced[x]) - set.union(*now[x]) for x in now if x in traced}
    moved = defaultdict(list)
    for node in graph.walk():
        key = node.source, node.op
        if key in left and any(x.shape for x in node.outputs):
            for loop in sorted(filter(None, left[key] & loops))[:1]:
                moved[loop].append(node)
    for loop, nodes in moved.items():
        yield _hoisted(nodes, f"is the same on every trip of the loop at {places([loop])}")


def _enclosing_loops(
    graph: ir.Graph,
) -> dict[tuple[Source | None, ir.Op], list[set[Source | None]]]:
    """For each time that a line uses an op, the lines of the loops around it."""
    found = defaultdict(list)

    def visit(graph: ir.Graph, loops: set[Source | None]) -> None:
        for node in graph.nodes:
            found[node.source, node.op].append(loops)
            for subgraph in node.subgraphs.values():
                visit(subgraph, loops | {node.source} if node.op is ops.while_ else loops)

    visit(graph, set())
    return found
