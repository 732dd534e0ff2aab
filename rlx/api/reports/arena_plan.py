"""Where a graph's intermediate arrays lie in the arena, as a table and as a picture."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

from rlx import ir
from rlx.api.calls.pipeline import Options, optimized
from rlx.api.graphs.checks import checks_as_outputs
from rlx.api.reports.figures import places, printable
from rlx.lower.nests.arena import Tenancy
from rlx.runtime.gpu.device import GpuDevice

#: The picture's plot, the margin around it and a line of text, in pixels.
_WIDTH, _HEIGHT, _MARGIN, _LINE = 640, 320, 40, 14
#: An array is labelled if it takes this share of the plot's width.
_LABELLED_WIDTH = 0.1
_COLOURS = ("#9ecae1", "#fdd0a2", "#a1d99b", "#dadaeb", "#fcbba1")


@dataclass(frozen=True, repr=False)
class ArenaPlan:
    """What `rlx.arena_plan` returns. Print it, or draw it with `svg()`."""

    name: str
    arena_bytes: int
    #: Each has the `offset` and `type` of an array, and the `first` and `last` step that use it.
    arrays: tuple[Tenancy, ...]

    @property
    def _title(self) -> str:
        total = sum(x.type.nbytes for x in self.arrays)
        return (
            f"{self.name or 'graph'}: {len(self.arrays)} arrays of {total:,} bytes "
            f"in an arena of {self.arena_bytes:,} bytes"
        )

    def __repr__(self) -> str:
        return "\n".join([self._title, *(f"  {_describe(x)}" for x in self.arrays)])

    def svg(self) -> str:
        """An SVG document, in which steps run to the right and addresses downwards."""
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH + 2 * _MARGIN}" '
            f'height="{_HEIGHT + 2 * _MARGIN}" font-family="monospace" font-size="12">'
            '<rect width="100%" height="100%" fill="white"/>'
            f'<g transform="translate({_MARGIN} {_MARGIN})">'
            f'<text y="{-_LINE}">{html.escape(printable(self._title))}</text>'
            f'<text y="{_HEIGHT + _LINE}">steps &#8594;, bytes &#8595;</text>'
            f"{plot(self.arrays, self.arena_bytes, str(_WIDTH))}</g></svg>"
        )

    #: Notebooks draw what has this method.
    _repr_svg_ = svg


def plot(arrays: Sequence[Tenancy], arena_bytes: int, width: str) -> str:
    """An SVG element with a box for each array. The boxes stretch to any `width`."""
    steps, down = max((x.last for x in arrays), default=1), _HEIGHT / max(arena_bytes, 1)
    parts = [f'<svg width="{width}" height="{_HEIGHT}" font-family="monospace" font-size="11">']
    for i, x in enumerate(arrays):
        share, height = (x.last - x.first + 1) / steps, max(x.type.nbytes * down, 1)
        label = f'<text x="4" y="{_LINE - 2}" fill="black">{x.type}</text>'
        parts.append(
            f'<svg x="{(x.first - 1) / steps:.3%}" y="{x.offset * down:.1f}" width="{share:.3%}" '
            f'height="{height:.1f}"><title>{html.escape(_describe(x))}</title>'
            f'<rect width="100%" height="100%" fill="{_COLOURS[i % len(_COLOURS)]}" '
            f'stroke="black" stroke-opacity=".35"/>'
            f"{label * (height >= _LINE and share >= _LABELLED_WIDTH)}</svg>"
        )
    return "\n".join([*parts, '<rect width="100%" height="100%" fill="none" stroke="gray"/></svg>'])


def _describe(x: Tenancy) -> str:
    span = f"arena[{x.offset}:{x.offset + x.type.nbytes}]: {x.type}, steps {x.first} to {x.last}"
    return f"{span}, from {printable(places(x.lines))}" if x.lines else span


def arena_plan(graph: ir.Graph) -> ArenaPlan:
    """The memory that the generated GPU kernels of `graph` would share. It needs no GPU."""
    from rlx.kernels import compile_schedule

    lowered = optimized(checks_as_outputs(graph)[0], Options(), GpuDevice.fused_tags)
    schedule = compile_schedule(lowered, {})
    return ArenaPlan(graph.name, schedule.arena_bytes, schedule.tenancies)
