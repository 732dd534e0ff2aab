"""The loop spaces that a kernel can run over."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from rlx.ir.types import Shape
from rlx.lower.nests.index import Index, Variable, axes, of, ravel


def ceiling_divide(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    """The smallest power of two that is no less than `least`."""
    return 1 << max(least - 1, 0).bit_length()


@dataclass(frozen=True)
class Elements:
    """Independent points, over the axis variables of `shape`."""

    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def position(self) -> Index:
        return ravel(axes(self.shape), self.shape)


class _Grid:
    rows: int
    columns: int

    @property
    def row(self) -> Variable:
        return Variable("row", self.rows)

    @property
    def column(self) -> Variable:
        return Variable("column", self.columns)


@dataclass(frozen=True)
class Rows(_Grid):
    """Rows of columns. Reductions and scans run along the columns.

    A program has whole rows to itself, unless an axis is `shared`: that axis is cut into chunks,
    one for each `part`, and a reduction over it gives a partial result for each.
    """

    rows: int
    columns: int
    #: Where a point lies in the row-major array that these rows were taken from.
    position: Index
    shared: Literal["rows", "columns"] | None = None
    chunk: int = 0

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def part(self) -> Variable:
        length = self.rows if self.shared == "rows" else self.columns
        return Variable("part", ceiling_divide(length, self.chunk) if self.shared else 1)


@dataclass(frozen=True)
class Tiles(_Grid):
    """The result of a batch of matrix products, which a program takes one tile of."""

    batches: int
    rows: int
    columns: int
    #: The name of a streaming blocking, if tuning has found one to be the quickest.
    streaming: str = ""

    @property
    def size(self) -> int:
        return self.batches * self.rows * self.columns

    @property
    def batch(self) -> Variable:
        return Variable("batch", self.batches)

    @property
    def position(self) -> Index:
        point = [of(self.batch), of(self.row), of(self.column)]
        return ravel(point, (self.batches, self.rows, self.columns))


Space = Elements | Rows | Tiles
