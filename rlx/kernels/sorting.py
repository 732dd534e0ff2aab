"""Writing the passes of a merge sort. Each program puts one tile in order, by a bitonic network."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from rlx.ir.types import limits
from rlx.kernels.tiles import taking_turns
from rlx.kernels.writer import MAX_NARROW_INDEX, Span, Writer
from rlx.lower.gpu.merge_sort import PROBES, Pass
from rlx.lower.nests import scalars
from rlx.lower.nests.block import at
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.plan import Store, Template
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.spaces import ceiling_divide

#: A warp holds at least this many elements, and a program has at most this many warps.
PER_WARP, MAX_WARPS = 256, 4
#: With every step spelled out, a tile sorts three times as fast, and takes seconds to compile. That
#: pays from this many elements on.
MIN_SPELLED_OUT = 1 << 19


def write_sort(step: Template) -> tuple[Writer, int, int]:
    """The kernel, its grid and its warps."""
    kernel = _Kernel(step)
    with kernel.each_tile():
        (kernel.merge_runs if "run" in step.operands else kernel.sort_tile)()
    return kernel.writer, kernel.grid, min(max(kernel.size // PER_WARP, 1), MAX_WARPS)


class _Kernel:
    """An element is one or two words, of which the first counts most. A tile is held flat."""

    def __init__(self, step: Template) -> None:
        form: Pass = step.details
        self.step, self.height, self.width = step, form.height, form.width
        self.shape = rows, self.length = step.shapes["words"]
        self.row, self.column = Variable("row", rows), Variable("column", self.length)
        self.words, self.size = range(len(step.results)), self.height * self.width
        self.levels = self.width.bit_length() - 1
        self.down = ceiling_divide(rows, self.height)
        self.grid = self.down * ceiling_divide(self.length, self.width)
        sizes = (2 * math.prod(self.shape), *(x.length for x in step.reads))
        self.writer = Writer(wide=max(sizes) > MAX_NARROW_INDEX)
        self.line = self.writer.line
        end = step.operands["end"]
        assert isinstance(end, Index)
        self.end = end
        if end.weights:
            self.grid = taking_turns(self.grid)

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[None]:
        """Go through this program's tiles. None lies past a run-time end."""
        writer = self.writer
        tiles = writer.value((self.end + self.width - 1) // self.width)
        self.line(f"program = tl.program_id(0).to({writer.index_type})")
        turns = f"for turn in range(program, {self.down} * {tiles}, {self.grid}):"
        with writer.scope(turns if self.end.weights else ""):
            tile = "turn" if self.end.weights else "program"
            self.line(f"first = {tile} % {tiles} * {self.width}")
            writer.spread(self.row, f"{tile} // {tiles} * {self.height}", self.height, 0)
            self.line(f"across = tl.arange(0, {self.width})[None, :]")
            yield

    def sort_tile(self) -> None:
        self._load("own", "first + across", self.writer.value(self.end))
        self.line(f"place = tl.arange(0, {self.size})")
        if math.prod(self.shape) >= MIN_SPELLED_OUT:
            self._sort_in_registers()
        else:
            self._sort_in_loops()
        self._store()

    def _sort_in_registers(self) -> None:
        for level in range(self.levels):
            # Every other block must fall, so that two make one that rises and falls. It is sorted
            # as its complement, which the next level undoes.
            falling = f"(place % {self.width} >> {level + 1})" + f" ^ (place >> {level})" * (
                level > 0
            )
            for i in self.words:
                self.line(f"own{i} ^= -(({falling}) & 1).to(own{i}.dtype)")
            self._sort_blocks(level + 1)

    def _sort_in_loops(self) -> None:
        self.line("size = 2")
        with self.writer.scope(f"while size <= {self.width}:"):
            # Comparing with mirror images first lets every comparison put the lesser on the left.
            self._compare("size - 1")
            self.line("gap = size // 4")
            with self.writer.scope("while gap > 0:"):
                self._compare("gap")
                self.line("gap //= 2")
            self.line("size *= 2")

    def _compare(self, bits: str) -> None:
        """Put in order each two elements whose places differ in those `bits`."""
        self.line(f"other = place ^ ({bits})")
        for i in self.words:
            self.line(f"new{i} = tl.gather(own{i}, other, 0)")
        self._take(f"{self._less('new', 'own')} == (place < other)")

    def _take(self, condition: str) -> None:
        self.line(f"takes = {condition}")
        for i in self.words:
            self.line(f"own{i} = tl.where(takes, new{i}, own{i})")

    def merge_runs(self) -> None:
        """Make one tile of what two neighbouring sorted runs give when they are merged."""
        writer, operands = self.writer, self.step.operands
        run, step = (f"{writer.value(operands[x])}.to(first.dtype)" for x in ("run", "step"))
        self.line(f"run = {run}")
        self.line("left = first // (2 * run) * (2 * run)")
        self.line(f"middle = tl.minimum(left + run, {writer.value(self.end)})")
        self.line(f"right = tl.minimum(middle + run, {writer.value(self.end)})")
        # The tile takes the left run from `start` on, and the right from `both - start`.
        self.line("both = first + middle")
        self.line("start = tl.maximum(left, both - right)")
        self.line(f"step = {step}")
        with writer.scope("while step > 0:"):
            self.line(f"probe = start + (tl.arange(0, {PROBES}) + 1) * step - 1")
            self.line("is_open = probe < tl.minimum(first, middle)")
            self._load("a", "tl.where(is_open, probe, middle)[None, :]", "middle")
            self._load("b", "tl.where(is_open, both - 1 - probe, right)[None, :]", "right")
            self.line(f"start += step * tl.sum((is_open & ~{self._less('b', 'a')}).to(tl.int32))")
            self.line(f"step //= {PROBES}")
        # With the right run reversed, the lesser of each pair make the tile, rising then falling.
        self._load("own", "start + across", "middle")
        self._load("new", f"both - start + {self.width - 1} - across", "right")
        self._take(self._less("new", "own"))
        self._sort_blocks(self.levels)
        self._store()

    def _sort_blocks(self, bits: int) -> None:
        """Sort each block of `2 ** bits` elements that rise and then fall, or fall and rise."""
        for bit in reversed(range(bits)):
            self._exchange(bit)

    def _exchange(self, bit: int) -> None:
        """Put in order each two elements whose places differ in that bit alone."""
        size = self.size
        for i in self.words:
            pairs = f"tl.reshape(own{i}, [{size >> bit + 1}, 2, {1 << bit}])"
            self.line(f"low{i}, high{i} = tl.split(tl.permute({pairs}, [0, 2, 1]))")
        swaps = self.writer.let(self._less("high", "low"), "m")
        for i in self.words:
            a, b = f"low{i}", f"high{i}"
            pairs = f"tl.join(tl.where({swaps}, {b}, {a}), tl.where({swaps}, {a}, {b}))"
            self.line(f"own{i} = tl.reshape(tl.permute({pairs}, [0, 2, 1]), [{size}])")

    def _less(self, a: str, b: str) -> str:
        first = f"({a}0 < {b}0)"
        return first if len(self.words) == 1 else f"({first} | ({a}0 == {b}0) & ({a}1 < {b}1))"

    def _load(self, name: str, columns: str, end: str) -> None:
        """Load the elements at `columns`. From `end` on, they are the greatest there can be."""
        writer = self.writer
        with writer.scope():
            writer.names[self.column] = column = writer.let(columns, "column")
            writer.spans[self.column] = Span(1, self.width, writer.let(f"{column} < {end}", "m"))
            for i in self.words:
                x = at(self.step.operands[str(i)], self.shape, [of(self.row), of(self.column)])
                greatest = scalars.literal(limits(x.dtype)[1], x.dtype)
                tile = writer.padded(x, self.column, greatest)
                if self.height > 1:
                    tile = writer.filled(tile, x.free | {self.column}, [self.row, self.column])
                self.line(f"{name}{i} = tl.ravel({tile})")

    def _store(self) -> None:
        writer, stores = self.writer, []
        writer.spread(self.column, "first", self.width, 1)
        for i in self.words:
            place = at(self.step.results[str(i)], self.shape, [of(self.row), of(self.column)])
            assert isinstance(place, Load)
            writer.names[place] = writer.let(f"tl.reshape(own{i}, {[self.height, self.width]})")
            stores.append(
                Store(place.buffer, place.offset, place, frozenset([self.row, self.column]))
            )
        writer.store(stores, after_barrier=False)
