"""How to cut a matrix product into tiles, from a model of how long each way takes on an H100."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlx.ir.types import FLOAT64, HALVES
from rlx.lower.gpu.target import PROCESSORS
from rlx.lower.nests.spaces import Tiles, ceiling_divide

#: What the second stage of a split product costs: a launch, and each partial element in memory.
LAUNCH_NANOSECONDS, PARTIAL_NANOSECONDS = 2000, 0.002
#: The least depth that gets a pipeline going, and the most parts that are considered.
MIN_SPLIT_DEPTH, MAX_PARTS = 512, 128
#: Outside half precision, a processor needs this many programs at once to keep up with cuBLAS,
#: and each may be this shallow.
WIDE_PROGRAMS_EACH, MIN_RAGGED_DEPTH = 4, 256


class Blocking(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int
    stages: int
    #: The multiplications that one processor makes in a nanosecond.
    speed: float

    def programs(self, space: Tiles) -> int:
        down = ceiling_divide(space.rows, self.height)
        return space.batches * down * ceiling_divide(space.columns, self.width)

    def duration(self, space: Tiles) -> float:
        """The nanoseconds that the busiest processor takes for each unit of depth."""
        waves = ceiling_divide(self.programs(space), PROCESSORS)
        return waves * self.height * self.width / self.speed


_HALF = (
    Blocking(128, 256, 64, 8, 3, 2700),
    Blocking(128, 128, 64, 4, 3, 2500),
    Blocking(64, 128, 64, 4, 4, 1900),
    Blocking(64, 64, 128, 4, 4, 1350),
    Blocking(32, 32, 128, 4, 4, 540),
)
_SINGLE = (
    Blocking(64, 64, 32, 4, 3, 170),
    Blocking(32, 32, 32, 4, 3, 77),
    Blocking(16, 16, 64, 4, 3, 34),
)
_DOUBLE = (Blocking(64, 64, 16, 4, 3, 200), Blocking(32, 32, 32, 4, 3, 120))
#: Programs that stay on their processor for tile after tile, fed by Hopper's copy engine. The
#: second is small enough that two share a processor, so one's epilogue hides behind the other.
STREAMING = {
    "wide": Blocking(128, 256, 64, 8, 4, 2900),
    "square": Blocking(128, 128, 64, 8, 3, 2600),
}


def best_blocking(space: Tiles, dtype: np.dtype, precision: str | None) -> Blocking:
    """The quickest for operands of `dtype`."""
    options: tuple[Blocking, ...] = _HALF if dtype in HALVES else _SINGLE
    if dtype == FLOAT64:
        options = _DOUBLE
    elif dtype not in HALVES and precision == "tf32":
        options = tuple(x._replace(depth=x.depth // 2, speed=x.speed / 2) for x in _HALF)
    return min(options, key=lambda blocking: blocking.duration(space))


def best_split(space: Tiles, depth: int, dtype: np.dtype, precision: str | None) -> int:
    """Into how many parts to cut the depth, so that few tiles still fill the GPU."""

    def duration(parts: int) -> float:
        split = replace(space, batches=space.batches * parts)
        product = best_blocking(split, dtype, precision).duration(split) * depth / parts
        return product + (LAUNCH_NANOSECONDS + split.size * PARTIAL_NANOSECONDS) * (parts > 1)

    return min(range(1, min(depth // MIN_SPLIT_DEPTH, MAX_PARTS) + 1), key=duration, default=1)


def ragged_split(space: Tiles, depth: int, dtype: np.dtype, precision: str | None) -> int:
    """Likewise, for the least sizes of a product whose tiles cannot be counted beforehand."""
    tiles = best_blocking(replace(space, batches=PROCESSORS), dtype, precision).programs(space)
    wanted = PROCESSORS * (1 if dtype in HALVES else WIDE_PROGRAMS_EACH)
    return max(min(wanted // tiles, depth // MIN_RAGGED_DEPTH), 1)
