"""An explanation as HTML. It has no scripts, which notebooks strip, and refers to no other file."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources
from typing import TYPE_CHECKING

from rlx.api.reports.arena_plan import plot
from rlx.api.reports.figures import code, counted, places, quantity, size
from rlx.errors import Source
from rlx.runtime.device import KernelReport

if TYPE_CHECKING:
    from rlx.api.reports.explain import Explanation

#: This many lines are listed before each that was compiled, which shows its `def` or its loop.
_CONTEXT = 3
#: With more kernels than this, a line shows only their numbers.
_NAMED_KERNELS = 10
#: A line shows this many of its operations, where there are no kernels to show.
_LISTED_OPS = 6
#: A listing of up to this many lines is open at first.
_OPEN_LISTING = 40
_TOKENS = re.compile(
    r"(?P<i>#.*)"
    r"|\b(?P<b>def|for|if|else|while|return|import|from|graph|body|then|otherwise|island)\b"
    r"|\b(?P<em>(?:bool|b?f\d+|[iuc]\d+)\[[\d,]*\]|tl\.\w+)"
    r"|[&<>]"
)


def document(report: Explanation) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(report.graph.name)} on {escape(report.device)}</title></head>\n"
        f'<body style="margin: 1rem 1rem 3rem">{fragment(report)}</body></html>\n'
    )


def fragment(report: Explanation, longest: int | None = None) -> str:
    """The report, with each listing cut to the `longest` number of lines."""
    style = (resources.files("rlx.api.reports") / "page.css").read_text()
    body = "\n".join(_Page(report, longest).parts())
    return f'<style>{style}</style>\n<div class="rlx">\n{body}\n</div>'


def _prose(text: str) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", escape(text))


def _heading(title: str, text: str) -> str:
    return f"<h2>{title}</h2><p><small>{text}</small></p>"


def _tag(text: str, style: str = "") -> str:
    return f'<span class="tag {style}">{escape(text)}</span>'


def _line(source: Source, tags: Iterable[str] = (), *, gap: bool = False) -> str:
    text = f"<code><small>{source.line}</small>{escape(code(source))}</code>"
    return f'<div class="line{" gap" * gap}">{text}<span>{" ".join(tags)}</span></div>'


def _details(summary: str, body: str, *, is_open: bool = False, anchor: str = "") -> str:
    # A link to the inside opens it.
    inside = f'<div id="{anchor}">' if anchor else "<div>"
    return f"<details{' open' * is_open}><summary>{summary}</summary>{inside}{body}</div></details>"


def _highlighted(token: re.Match[str]) -> str:
    text, element = escape(token[0]), token.lastgroup
    return f"<{element}>{text}</{element}>" if element else text


class _Page:
    def __init__(self, report: Explanation, longest: int | None) -> None:
        self.report, self.longest = report, longest
        self.counts = Counter([*report.kernels, *report.islands])
        self.numbers = {step: number for number, step in enumerate(self.counts, 1)}
        # A notebook may show several reports on one page.
        self.prefix = f"rlx{zlib.crc32(report.lowered.encode(errors='replace')):x}-"

    def parts(self) -> Iterator[str]:
        report = self.report
        name, device = escape(report.graph.name or "graph"), escape(report.device)
        yield f"<h1>{name} <small>on {device}</small></h1>"
        tiles = (f"<div><b>{x}</b><small>{noun}</small></div>" for x, noun in report._figures())
        yield f'<div class="figures">{"".join(tiles)}</div>'
        yield from (f'<p class="advice">{_prose(text)}</p>' for text in report.advice)
        yield from self.source()
        if report.decisions:
            text = "A short loop is unrolled: written out trip by trip. Others roll if they can."
            yield _heading("Loops and hoisting", text)
        for what, lines, why in report.decisions:
            where = f"<code>{escape(places(lines))}</code>"
            yield f'<div class="decision">{_tag(what, what)}{where}<span>{_prose(why)}</span></div>'
        if report.arrays:
            total = sum(x.type.nbytes for x in report.arrays)
            text = f"{counted(len(report.arrays), 'array')}, {size(total)} in all, "
            text += f"within {size(report.arena_bytes)}. Time runs to the right and addresses "
            yield _heading("Arena", text + "downwards. Point at an array for its lines.")
            yield plot(report.arrays, report.arena_bytes, "100%")
        if report.kernels:
            yield _heading("Kernels", "In the order of launch. Open one for its Triton source.")
            yield from map(self.step, dict.fromkeys(report.kernels))
        if report.islands:
            text = "These have no kernel. The call stops while the host has XLA or NumPy run each."
            yield _heading("Islands", text)
            yield from map(self.step, dict.fromkeys(report.islands))
        yield _heading("Program", "The optimised graph, and what the device is given.")
        for title, text in ("Graph", repr(report.graph)), ("Lowered", report.lowered):
            length = text.count("\n") + 1
            summary = f"{title} <small>{counted(length, 'line')}</small>"
            short = title == "Graph" and length <= _OPEN_LISTING
            yield _details(summary, self.listing(text), is_open=short)

    def source(self) -> Iterator[str]:
        """The user's files, with what became of each line."""
        files: defaultdict[str, dict[int, list[str]]] = defaultdict(dict)
        for line, tag in dict.fromkeys((x._replace(function=""), tag) for x, tag in self.tags()):
            for number in range(max(line.line - _CONTEXT, 1), line.line + 1):
                files[line.file].setdefault(number, [])
            files[line.file][line.line].append(tag)
        if files:
            what = "kernels that it went into" if self.counts else "operations that it became"
            yield _heading("Source", f"Beside each line are the {what}.")
        for file, tags in files.items():
            lines = {x: Source(file, x, "") for x in sorted(tags)}
            lines = {x: line for x, line in lines.items() if tags[x] or code(line)}
            rows = [_line(line, tags[x], gap=x - 1 not in lines) for x, line in lines.items()]
            yield _details(escape(os.path.basename(file)), "".join(rows), is_open=True)

    def tags(self) -> Iterator[tuple[Source, str]]:
        for what, lines, _ in self.report.decisions:
            yield from ((line, _tag(what, what)) for line in lines)
        for step, number in self.numbers.items():
            label = self.label(step, named=len(self.numbers) <= _NAMED_KERNELS)
            link = f'<a href="#{self.prefix}{number}" title="{escape(step.name)}">{label}</a>'
            yield from ((line, link) for line in step.lines)
        for line, names in self.operations().items() if not self.counts else ():
            shown = names[:_LISTED_OPS] + ["..."] * (len(names) > _LISTED_OPS)
            yield from ((line, _tag(name)) for name in shown)

    def operations(self) -> dict[Source, list[str]]:
        names: defaultdict[Source, list[str]] = defaultdict(list)
        for node in self.report.graph.walk():
            if node.source and node.op.name not in names[node.source]:
                names[node.source].append(node.op.name)
        return names

    def label(self, step: KernelReport, *, named: bool = True) -> str:
        style = "island" if step in self.report.islands else "product" if step.flops else "kernel"
        return _tag(f"#{self.numbers[step]}" + f" {step.name}" * named, style)

    def step(self, step: KernelReport) -> str:
        facts = [counted(self.counts[step], "time")] * (self.counts[step] > 1)
        facts += [f"moves {size(step.traffic)}"] * bool(step.traffic)
        facts += [quantity(step.flops, "FLOP")] * bool(step.flops)
        summary = f"{self.label(step)} <code>{escape(places(step.lines))}</code> "
        summary += f'<small class="facts">{", ".join(facts)}</small>'
        body = "".join(map(_line, sorted(step.lines))) + self.listing(step.source)
        return _details(summary, body, anchor=f"{self.prefix}{self.numbers[step]}")

    def listing(self, text: str) -> str:
        lines = text.splitlines()
        shown = lines[: self.longest]
        if len(shown) < len(lines):
            shown.append(f"# And {len(lines) - len(shown):,} more lines, which `save` keeps.")
        return "<pre>" + _TOKENS.sub(_highlighted, "\n".join(shown)) + "</pre>"
