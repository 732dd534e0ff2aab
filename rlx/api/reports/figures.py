"""Quantities, source lines and tables, as reports write them."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Iterable, Sequence

from rlx.errors import Source

#: A table has at most this many rows, and only its last column may be wider than this.
MOST_ROWS, WIDEST_CELL = 20, 40

_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1.0, "m": 1e-3, "u": 1e-6}


def quantity(value: float, unit: str) -> str:
    """Three digits and a prefix, as in "1.25 ms"."""
    value = float(f"{value:.3g}")
    prefix = next((x for x, scale in _PREFIXES.items() if value >= scale), "u" if value else "")
    return f"{value / _PREFIXES[prefix]:.3g} {prefix}{unit}"


def size(nbytes: float) -> str:
    return quantity(nbytes, "B")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def code(source: Source) -> str:
    return linecache.getline(source.file, source.line).rstrip()


def place(source: Source | None) -> str:
    return places([source]) if source else "A line"


def places(sources: Iterable[Source]) -> str:
    """Several lines, as in "model.py:3-5,9"."""
    texts = []
    for file, found in itertools.groupby(sorted({x[:2] for x in sources}), lambda x: x[0]):
        runs = itertools.groupby(enumerate(line for _, line in found), lambda x: x[1] - x[0])
        spans = [[str(line) for _, line in run] for _, run in runs]
        numbers = ("-".join(dict.fromkeys([span[0], span[-1]])) for span in spans)
        texts.append(f"{os.path.basename(file)}:{','.join(numbers)}")
    return " ".join(texts)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns under their headings. One whose heading starts with ">" is aligned to the right."""
    cells = [
        [x.lstrip(">") for x in header],
        *([*map(_cell, row[:-1]), printable(row[-1])] for row in rows[:MOST_ROWS]),
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligns = [str.rjust if x.startswith(">") else str.ljust for x in header]
    lines = ["  ".join(align(x, n) for x, n, align in zip(row, widths, aligns)) for row in cells]
    more = [f"and {len(rows) - MOST_ROWS:,} more"] * (len(rows) > MOST_ROWS)
    return "\n".join(line.rstrip() for line in [*lines, *more])


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def _cell(text: str) -> str:
    text = printable(text)
    return text if len(text) <= WIDEST_CELL else f"{text[: WIDEST_CELL - 3]}..."
