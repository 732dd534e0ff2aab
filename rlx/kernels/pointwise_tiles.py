"""Choosing the tiles of a nest that has no reduction along its own axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlx.kernels.tiles import CACHED_BYTES, Tiling, accesses_of, most_each, warps_for
from rlx.lower.gpu.target import (
    GPU,
    PROCESSORS,
    VECTOR_ALIGNMENT,
    WARP,
    is_pairwise,
)
from rlx.lower.nests import costs
from rlx.lower.nests.block import MAX_CACHED_SIZE
from rlx.lower.nests.bounds import Stops, stops
from rlx.lower.nests.index import (
    Quotient,
    Remainder,
    Variable,
    axis_variables,
    of,
    stride,
    unravel,
)
from rlx.lower.nests.plan import Nest, move
from rlx.lower.nests.scalars import Reduce
from rlx.lower.nests.spaces import Elements, Rows, ceiling_divide, power_of_two
from rlx.lower.nests.terms import walk

#: The width of a tile of ragged rows, which is halved for numbers of eight bytes. The last of a row
#: is partly idle, and two have its borders.
RAGGED_WIDTH = 128
#: The elements in a tile of a pointwise kernel, and in one whose loads are transposed.
POINTWISE_TILE, TRANSPOSING_TILE = 1024, 4096
#: With more loads than this for each element, a kernel waits for its masks and not for memory.
FEW_LOADS = 8
#: Smaller tiles than this gain nothing, however idle the GPU is.
LEAST_POINTWISE_TILE = 256
#: In a long ragged row that is stored, a thread does best with what one instruction can move.
RAGGED_THREAD_BYTES = 16
#: The tile of a pointwise kernel on all pairs, in which a thread keeps one column's data.
PAIRS_TILE = 16, 128
#: The most bytes that a thread of a pointwise kernel loads: from the cache, and from memory, which
#: needs more loads in flight.
MAX_LOADED_BYTES = 128, 512
#: The most instructions for a thread of one that does not fill the GPU.
MAX_IDLE_WORK = 128
#: Rows picked at random from more bytes than stay in the cache are taken a strip at a time.
STRIP_BYTES = 128
#: The share of a row's tiles that may be padding.
MAX_PADDING = 0.03


def _snug(length: int, most: int) -> int:
    """The widest tile up to `most` that covers `length` without much padding."""
    width = min(power_of_two(length), most)
    while ceiling_divide(length, width) * width > (1 + MAX_PADDING) * length:
        width //= 2
    return width


def _as_rows(nest: Nest, space: Elements, columns: int) -> tuple[Nest, Rows]:
    rows = Rows(space.size // columns, columns, of(0))
    position = unravel(of(rows.row) * columns + of(rows.column), space.shape)
    stores = move(nest.stores, dict(zip(axis_variables(space.shape), position)))
    return Nest(rows, tuple(stores), nest.lines), rows


def tile_elements(nest: Nest, space: Elements, is_alone: bool) -> Tiling:
    """One long row, unless shorter ones spare a division or suit a transposed array."""
    flat, rows = _as_rows(nest, space, space.size)
    elements = pointwise_tile(flat)
    if is_alone and not any(isinstance(x, Reduce) for x in walk(nest.terms)):  # Each would redo it.
        elements = min(elements, _spread_tile(nest))
    height, width, in_strips = 1, min(power_of_two(space.size), elements), False
    divisors = [
        x.divisor
        for x in walk(flat.terms)
        if isinstance(x, Quotient | Remainder) and x.dividend is of(rows.column)
    ]
    columns = min(divisors, default=space.size)
    ragged, long = stops(nest.stores), [x for x in axis_variables(space.shape) if x.size > 1]
    if run := _ragged_run(long, ragged):
        columns = run if run > long[-1].size else columns
    if columns < space.size and space.size % columns == 0:
        folded, grid = _as_rows(nest, space, columns)
        if any(costs.is_contiguous_across([x], grid.row, grid.column) for x in accesses_of(folded)):
            flat, rows = folded, grid
            height = min(power_of_two(rows.rows), math.isqrt(TRANSPOSING_TILE))
            width = min(power_of_two(columns), TRANSPOSING_TILE // height)
            height = min(power_of_two(rows.rows), TRANSPOSING_TILE // width)
        elif columns == run >= 2 * WARP:
            is_double = all(x.dtype.itemsize >= 8 for x in accesses_of(folded))
            flat, rows, width = folded, grid, min(power_of_two(columns), RAGGED_WIDTH >> is_double)
            # Finding a tile's place takes a division, which several elements had better share.
            height = min(power_of_two(rows.rows), max(elements, LEAST_POINTWISE_TILE) // width)
        elif is_pairwise(grid, costs.loads(*folded.terms), along=[grid.column]):
            flat, rows, width = folded, grid, min(power_of_two(columns), PAIRS_TILE[1])
            height = min(power_of_two(rows.rows), math.prod(PAIRS_TILE) // width)
        elif not ragged and (strip := _strip(folded, grid)):
            flat, rows, width, height, in_strips = folded, grid, strip, elements // strip, True
        elif columns % VECTOR_ALIGNMENT == 0 and _snug(columns, elements) >= 2 * WARP:
            flat, rows, width = folded, grid, _snug(columns, elements)
            height = min(power_of_two(rows.rows), elements // width)
    shared = Rows(rows.rows, rows.columns, rows.position, "columns", width)
    bounds = {x: end for x, end in stops(flat.stores).items() if x is rows.column}
    if long and long[0] in ragged:
        points = ragged[long[0]] * (space.size // long[0].size)
        bounds |= (
            {rows.row: (points + rows.columns - 1) // rows.columns}
            if rows.rows > 1
            else {rows.column: points}
        )
    return Tiling(flat, shared, height, width, warps_for(height * width, 16), bounds, in_strips)


def _ragged_run(axes: Sequence[Variable], ragged: Stops) -> int:
    """The room in a ragged row, with any short axes after it, such as an image's channels."""
    run = 1
    for axis in reversed(axes[1:]):
        if axis in ragged:
            return run * axis.size
        if (run := run * axis.size) >= WARP:
            break
    return 0


def pointwise_tile(nest: Nest) -> int:
    """Fewer elements to a thread if they would crowd its registers, or keep the GPU half idle."""
    elements, size, threads = POINTWISE_TILE, nest.space.size, 4 * WARP
    loads = (x for x in costs.loads(*nest.terms) if 2 * x.buffer.length > size)
    loaded = sum(x.dtype.itemsize for x in loads)
    most = MAX_LOADED_BYTES[size > MAX_CACHED_SIZE]
    work = costs.work(GPU, *(x.value for x in nest.stores))
    while elements > threads and size > 4 * POINTWISE_TILE:
        is_slow = size < 4 * PROCESSORS * elements and work * elements > threads * MAX_IDLE_WORK
        if not is_slow and loaded * elements <= threads * most:
            break
        elements //= 2
    return min(elements, threads * most_each(nest))


def _spread_tile(nest: Nest) -> int:
    """Tiles small enough that each processor gets some."""
    elements = power_of_two(nest.space.size // (2 * PROCESSORS) + 1) // 2
    is_streaming = nest.space.size > MAX_CACHED_SIZE and len(costs.loads(*nest.terms)) <= FEW_LOADS
    if stops(nest.stores) and not is_streaming:
        widest = max(x.buffer.element.itemsize for x in nest.stores if x.lanes)
        elements = min(elements, 4 * WARP * RAGGED_THREAD_BYTES // widest)
    return max(elements, LEAST_POINTWISE_TILE)


def _strip(nest: Nest, space: Rows) -> int | None:
    """How many columns to take at a time, if rows of large arrays are picked again and again."""
    picked = {
        x.buffer
        for x in accesses_of(nest)
        if stride(x.offset, space.row) == math.inf and stride(x.offset, space.column) == 1
    }
    is_repeated = all(2 * x.length <= space.size for x in picked)
    if sum(x.type.nbytes for x in picked) <= CACHED_BYTES or not is_repeated:
        return None
    width = STRIP_BYTES // max(x.element.itemsize for x in picked)
    return width if space.columns > width else None
