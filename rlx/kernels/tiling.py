"""Choosing the tiles of a nest. Most of that is for reductions and scans along rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from rlx.kernels.pointwise_tiles import (
    MAX_IDLE_WORK,
    POINTWISE_TILE,
    RAGGED_THREAD_BYTES,
    pointwise_tile,
    tile_elements,
)
from rlx.kernels.tiles import MAX_WARPS, Tiling, along_rows, most_each, warps_for
from rlx.lower.gpu.target import (
    GPU,
    PROCESSORS,
    WARP,
    is_row_to_a_thread,
)
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import extent_of_total, is_given, likely_size, stops
from rlx.lower.nests.index import (
    of,
    stride,
)
from rlx.lower.nests.plan import Nest, map_terms
from rlx.lower.nests.scalars import Load, Reduce, Scan
from rlx.lower.nests.spaces import Elements, Rows, ceiling_divide, power_of_two
from rlx.lower.nests.substitute import replace_terms, substitute
from rlx.lower.nests.terms import Term, walk

#: The elements in a tile of a reduction, at most and, while that keeps the GPU busy, at least.
REDUCTION_TILE, MIN_REDUCTION_TILE = 4096, 1024
#: Each thread repeats the work that a row needs once, so it had better hold many elements.
PER_THREAD = 32
#: Fewer do if each has a mask and a store of its own.
FEW_PER_THREAD = 4
#: Bounds on a loop that is spelled out.
MAX_UNROLLED_STEPS, MAX_UNROLLED_TERMS = 32, 2048
MAX_UNROLLED_PROGRAMS, MAX_UNROLLED_WARPS, MAX_BYTES_PER_THREAD = 160, 8, 512
#: The bytes of a row that stay in registers between dependent reductions.
MAX_RESIDENT_BYTES = 1 << 16
#: The most bytes of a ragged row that a program takes at a time.
RAGGED_TILE_BYTES = 1 << 14
#: A masked reduction takes this many steps, to stop near its extent, if none is shorter than this.
RAGGED_STEPS, LEAST_RAGGED_STEP = 16, 512
#: A part of a ragged column takes at least this many steps, if none is shorter than a warp.
PART_STEPS = 4
#: Rows whose lengths differ take steps of this share of the longest possible, within these bounds.
UNEVEN_STEPS, LEAST_UNEVEN_STEP = 4, 4
#: The elements and the warps of such a tile. More rows would mostly wait for their longest.
UNEVEN_TILE, UNEVEN_WARPS = 128, 2
#: Memory comes in sectors, and fastest in runs of several.
SECTOR_BYTES, RUN_BYTES = 32, 256
#: A thread that walks the columns holds up to this many rows, and this many bytes of their data.
MAX_HELD_ROWS, MAX_HELD_BYTES = 4, 448
#: The fewest such threads for each processor.
MIN_PAIRS_THREADS = 128
#: With this many registers each loads ahead. The assembler's own choice takes 1.7 times as long.
PAIRS_REGISTERS = 168
#: A thread wants this many instructions for each number that it loads from a column.
WORK_PER_LOAD = 16
#: Loading an element counts as this many.
LOAD_WORK = 8


def tile(nest: Nest, *, is_alone: bool = False) -> Tiling:
    """A nest that `is_alone` in its kernel has the whole GPU to fill."""
    if isinstance(nest.space, Elements):
        tiling = tile_elements(nest, nest.space, is_alone)
    else:
        assert isinstance(nest.space, Rows)
        row = nest.space.row
        bounds = {x: end for x, end in stops(nest.stores).items() if x is row}
        tiling = replace(_tile_rows(nest, nest.space), stops=bounds)
    return replace(tiling, warps=max(tiling.warps, _warps_for_totals(tiling)))


def _warps_for_totals(tiling: Tiling) -> int:
    """What a few programs need for the whole arrays that each of them reduces for itself."""
    axes = tiling.space.row, tiling.space.column
    totals = (
        x for x in walk(tiling.nest.terms) if isinstance(x, Reduce) and x.variable not in axes
    )
    work = sum(x.variable.size * max(costs.instructions(x.body), LOAD_WORK) for x in totals)
    wanted = power_of_two(math.ceil(work / (WARP * MAX_IDLE_WORK)))
    return min(wanted, MAX_WARPS) if tiling.grid <= PROCESSORS else 1


def for_one_program(nest: Nest, elements: int) -> Tiling:
    """For a program that goes through all of a nest, with at most `elements` at a time."""
    tiling = tile(nest)
    width = min(tiling.width, elements)
    height = min(tiling.height, elements // width)
    space = replace(tiling.space, chunk=width) if isinstance(nest.space, Elements) else tiling.space
    return replace(tiling, space=space, height=height, width=width, in_strips=False)


def reduces_in_one_pass(nest: Nest) -> bool:
    """Whether all that a nest does with the elements of its rows is independent reductions."""
    space = nest.space
    if not isinstance(space, Rows) or any(space.column in x.lanes for x in nest.stores):
        return False
    along = along_rows(nest, space)
    return not any(x in along for x in walk(total.body for total in along))


def _tile_rows(nest: Nest, space: Rows) -> Tiling:
    if space.shared == "rows":
        width = power_of_two(space.columns)
        height = max(min(REDUCTION_TILE // 2 // width, _alignment(space)), 1)
        return Tiling(nest, space, height, width, warps_for(height * width, PER_THREAD))
    along, is_one_pass = along_rows(nest, space), reduces_in_one_pass(nest)
    loads = costs.loads(*nest.terms)
    # A nest that has become pairwise only by fusion may have too few rows, and no parts.
    is_busy = space.rows * space.part.size >= PROCESSORS * MIN_PAIRS_THREADS
    has_totals_only = not any(space.column in x.lanes for x in nest.stores)
    if is_busy and has_totals_only and is_row_to_a_thread(space, loads):
        return _tile_pairs(nest, space, along, loads)
    if is_one_pass and along and all(_is_uneven(x, space) for x in along):
        widest = min(_alignment(space), UNEVEN_TILE)
        width = min(max(_alignment(space) // UNEVEN_STEPS, LEAST_UNEVEN_STEP), widest)
        return Tiling(nest, space, _height(space, UNEVEN_TILE // width, 1), width, UNEVEN_WARPS)
    if costs.is_contiguous_across(loads, space.row, space.column):
        itemsize = min(x.dtype.itemsize for x in loads if abs(stride(x.offset, space.row)) == 1)
        tiling = _tile_across(nest, space, itemsize, REDUCTION_TILE)
        if tiling.has_passes and len(along) > 2:  # Each element has a running total of each.
            tiling = _tile_across(nest, space, itemsize, REDUCTION_TILE // power_of_two(len(along)))
        is_short = is_one_pass and not space.shared and tiling.grid <= 2 * PROCESSORS
        return (is_short and _unrolled(tiling, along, itemsize)) or tiling
    # A thread keeps a running total of each reduction for each of its elements.
    crowding = min(power_of_two(len(along) // 2), 4) if is_one_pass else 1
    if is_one_pass and space.column in stops(nest.stores):  # And a mask for each of its loads.
        masks = len(costs.loads(*(x.body for x in along)))
        crowding = max(crowding, min(power_of_two(masks), 4))
    widest = _alignment(space)
    if not is_one_pass and space.shared and (each := _few_each(nest, space)):
        warps = MAX_WARPS if space.column in stops(nest.stores) else MAX_WARPS // 2
        width = min(widest, each * WARP * warps)
        return Tiling(nest, space, 1, width, max(width // (each * WARP), 1))
    if not is_one_pass and space.shared and widest > REDUCTION_TILE:
        width = REDUCTION_TILE // 2  # Nothing waits for a partial result, so no row need stay.
    elif not is_one_pass:
        row_bytes = widest * max((x.dtype.itemsize for x in along), default=1)
        if row_bytes > RAGGED_TILE_BYTES and space.column in stops(nest.stores):
            # Half of a last tile is wasted on average, so these are short.
            tile_bytes = min(RAGGED_TILE_BYTES, row_bytes // 8)
            warps = MAX_WARPS * tile_bytes // RAGGED_TILE_BYTES
            return Tiling(nest, space, 1, tile_bytes * widest // row_bytes, warps)
        if row_bytes > MAX_RESIDENT_BYTES:
            # Few rows are under way at once in programs this large, so later passes hit the cache.
            width = MAX_RESIDENT_BYTES * widest // row_bytes
            return Tiling(nest, space, 1, width, 2 * warps_for(width, PER_THREAD))
        width = widest
    else:
        # Given enough rows, several in a tile share the loads that vary only along the row.
        width = min(widest, MIN_REDUCTION_TILE if space.rows >= 8 * PROCESSORS else REDUCTION_TILE)
        ends = [y for x in along if isinstance(x, Reduce) and (y := extent_of_total(x))]
        # An argument fills over half of its bound, so whole steps waste little of that.
        if len(ends) == len(along) and not all(map(is_given, ends)):
            share = power_of_two((space.chunk or space.columns) // RAGGED_STEPS)
            width = min(width, max(share, LEAST_RAGGED_STEP))
        elif ends and space.shared:
            each = max(x.dtype.itemsize for x in loads or along) * crowding
            width = min(width, max(RAGGED_TILE_BYTES // each, MIN_REDUCTION_TILE))
    each, most = most_each(nest), REDUCTION_TILE // 2
    if is_one_pass:
        most = min(REDUCTION_TILE, each * WARP * MAX_WARPS // 2)
        width = min(width, most)
    height = _height(space, max(most // width, 1), max(MIN_REDUCTION_TILE // width, 1))
    return Tiling(
        nest, space, height, width, warps_for(height * width, min(PER_THREAD // crowding, each))
    )


def _few_each(nest: Nest, space: Rows) -> int | None:
    """The elements for a thread, if a long row that is stored would crowd its registers."""
    if space.column in stops(nest.stores):
        stored = (x.value.dtype.itemsize for x in nest.stores if space.column in x.lanes)
        return min(FEW_PER_THREAD, RAGGED_THREAD_BYTES // max(stored, default=1))
    tile = pointwise_tile(nest)
    return min(tile // (4 * WARP), FEW_PER_THREAD) if tile < POINTWISE_TILE else None


def _is_uneven(total: Reduce | Scan, space: Rows) -> bool:
    """Whether the data gives each row its own length."""
    end = extent_of_total(total, frozenset([space.row])) if isinstance(total, Reduce) else None
    return end is not None and any(isinstance(x, Load) and x.free for x in walk([end]))


def _tile_pairs(
    nest: Nest, space: Rows, totals: Sequence[Reduce | Scan], loads: Sequence[Load]
) -> Tiling:
    """A thread takes enough rows that loading a column's data is slight beside the work on it."""
    held = sum(x.dtype.itemsize for x in (*totals, *loads) if space.column not in x.free)
    walked = sum(space.column in x.free for x in loads)
    wanted = math.ceil(WORK_PER_LOAD * walked / max(costs.work(GPU, *(x.body for x in totals)), 1))
    fitting = power_of_two(MAX_HELD_BYTES // max(held, 1) + 1) // 2
    rows = max(min(power_of_two(wanted), fitting, MAX_HELD_ROWS), 1)
    return Tiling(
        nest, space, 4 * WARP * rows, 1, 4, registers=PAIRS_REGISTERS if fitting else None
    )


def _alignment(space: Rows) -> int:
    """The longest tile that covers a row, or that never straddles two chunks."""
    return space.chunk & -space.chunk or power_of_two(space.columns)


def _height(space: Rows, most: int, least: int) -> int:
    """As many rows to a tile as leave a program for each processor."""
    height = min(most, power_of_two(space.rows))
    while height > least and ceiling_divide(space.rows, height) * space.part.size < PROCESSORS:
        height //= 2
    return height


def _tile_across(nest: Nest, space: Rows, itemsize: int, elements: int) -> Tiling:
    """Tall tiles, for rows that lie side by side in memory."""
    widest = _alignment(space)
    if space.shared and space.column in stops(nest.stores):
        # The parts share a run-time length in whole steps, so each had better take several.
        widest = min(widest, max(power_of_two(space.chunk // PART_STEPS + 1) // 2, WARP))
    tallest = max(RUN_BYTES // itemsize, REDUCTION_TILE // 2 // widest)
    height = _height(space, tallest, SECTOR_BYTES // itemsize)
    width = min(widest, max(elements // height, 1))
    return Tiling(nest, space, height, width, warps_for(height * width, PER_THREAD))


def _unrolled(tiling: Tiling, totals: Sequence[Reduce | Scan], itemsize: int) -> Tiling | None:
    """`tiling` with its loop spelled out, so that a few programs have all their loads in flight.

    Tiles are half as wide as a program has threads, and then Triton lets each thread load what
    varies only along the row for itself, rather than through shared memory.
    """
    old = tiling.space
    rows = likely_size(old.row, stops(tiling.nest.stores))
    height, width, warps = _unrolled_tile(rows, old.columns, tiling.height, itemsize)
    steps = ceiling_divide(old.columns, width)
    terms = steps * sum(map(costs.size, totals))
    if (
        not 1 < steps <= MAX_UNROLLED_STEPS
        or warps > MAX_UNROLLED_WARPS
        or terms > MAX_UNROLLED_TERMS
    ):
        return None
    space = Rows(old.rows, width, old.position)
    new: dict[Term, Term] = {}
    for total in totals:
        combine, running = total.combine, None
        for step in range(steps):
            column = of(space.column) + step * width
            inside = scalars.within(column, old.columns)
            (term,) = substitute([total.body], {old.column: column}, inside)
            before = running or scalars.identity(combine, total.dtype)
            running = scalars.where(inside, scalars.accumulate(combine, before, term), before)
        assert running
        new[total] = Reduce(combine, running, space.column, None)
    stores = map_terms(tiling.nest.stores, lambda terms: replace_terms(terms, new))
    return Tiling(Nest(space, tuple(stores), tiling.nest.lines), space, height, width, warps)


def _unrolled_tile(rows: int, columns: int, height: int, itemsize: int) -> tuple[int, int, int]:
    """The height, width and warps that leave registers free for the next kernel to start in."""
    if ceiling_divide(rows, height) > MAX_UNROLLED_PROGRAMS:
        height *= 2
    threads = height * columns * itemsize / MAX_BYTES_PER_THREAD
    warps = max(power_of_two(math.ceil(threads / WARP)), 4)
    return height, warps * WARP // 2, warps
