"""How a loop nest is shared out among programs, and how much of it each holds at once."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rlx.lower.gpu.target import (
    GPU,
    PROCESSORS,
    VECTOR_ALIGNMENT,
    WARP,
    is_pairwise,
    is_row_to_a_thread,
)
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.block import MAX_CACHED_SIZE
from rlx.lower.nests.bounds import Stops, extent_of_total, extreme, is_given, stops
from rlx.lower.nests.index import (
    Index,
    Quotient,
    Remainder,
    Variable,
    axis_variables,
    of,
    stride,
    unravel,
)
from rlx.lower.nests.plan import Nest, map_terms, move
from rlx.lower.nests.scalars import TRUE, Load, Reduce, Scan
from rlx.lower.nests.spaces import Elements, Rows, ceiling_divide, power_of_two
from rlx.lower.nests.substitute import replace_terms, substitute
from rlx.lower.nests.terms import Buffer, Term, walk

MAX_WARPS = 16
#: The programs of a kernel with run-time bounds take turns. The fewer number all run at once, and
#: beyond the greater, starting those that find nothing to do would cost more than it balances.
RESIDENT_PROGRAMS, MAX_RAGGED_PROGRAMS = 16 * PROCESSORS, 64 * PROCESSORS
#: The width of a tile of ragged rows. The last of a row is partly idle, and two have its borders.
RAGGED_WIDTH = 128
#: The elements in a tile of a pointwise kernel, and in one whose loads are transposed.
POINTWISE_TILE, TRANSPOSING_TILE = 1024, 4096
#: Smaller tiles than this gain nothing, however idle the GPU is.
LEAST_POINTWISE_TILE = 256
#: The elements in a tile of a reduction, at most and, while that keeps the GPU busy, at least.
REDUCTION_TILE, MIN_REDUCTION_TILE = 4096, 1024
#: Each thread repeats the work that a row needs once, so it had better hold many elements.
PER_THREAD = 32
#: Fewer do if each has a mask and a store of its own.
FEW_PER_THREAD = 4
#: In a long ragged row that is stored, a thread does best with what one instruction can move.
RAGGED_THREAD_BYTES = 16
#: Bounds on a loop that is spelled out.
MAX_UNROLLED_STEPS, MAX_UNROLLED_TERMS = 32, 2048
MAX_UNROLLED_PROGRAMS, MAX_UNROLLED_WARPS, MAX_BYTES_PER_THREAD = 160, 8, 512
#: The bytes of a row that stay in registers between dependent reductions.
MAX_RESIDENT_BYTES = 1 << 16
#: The most bytes of a ragged row that a program takes at a time.
RAGGED_TILE_BYTES = 1 << 14
#: A masked reduction takes this many steps, to stop near its extent, if none is shorter than this.
RAGGED_STEPS, LEAST_RAGGED_STEP = 16, 512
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
#: The tile of a pointwise kernel on all pairs, in which a thread keeps one column's data.
PAIRS_TILE = 16, 128
#: The most bytes that a thread of a pointwise kernel loads: from the cache, and from memory, which
#: needs more loads in flight.
MAX_LOADED_BYTES = 128, 512
#: The most instructions for a thread of one that does not fill the GPU.
MAX_IDLE_WORK = 128
#: Loading an element counts as this many.
LOAD_WORK = 8
#: The most for a thread of any kernel. The assembler spills far longer code to memory.
MAX_THREAD_WORK = 2048
#: Rows picked at random from more bytes than stay in the cache are taken a strip at a time.
CACHED_BYTES, STRIP_BYTES = 32 << 20, 128
#: The share of a row's tiles that may be padding.
MAX_PADDING = 0.03


@dataclass(frozen=True)
class Tiling:
    """A nest over `space`, of which a program holds `height` rows and `width` columns at once."""

    nest: Nest
    space: Rows
    height: int
    width: int
    warps: int
    #: Run-time bounds on the rows, and on columns that programs share without summing along them.
    stops: Stops = field(default_factory=dict)
    #: Whether programs finish one part of every row before they start on the next.
    in_strips: bool = False
    #: How many registers a thread should use, if the assembler is not to choose.
    registers: int | None = None

    @property
    def grid(self) -> int:
        if self.space.shared == "rows":
            return self.space.part.size
        return ceiling_divide(self.space.rows, self.height) * self.space.part.size

    @property
    def reach(self) -> tuple[Index, Index]:
        """How many blocks of rows, and how many parts of each, hold points within the bounds."""
        space = self.space
        if space.shared == "rows":
            return of(1), of(self.grid)
        down = tiles_within(self.stops, space.row, self.height)
        if space.column not in self.stops:
            return down, of(space.part.size)
        return down, tiles_within(self.stops, space.column, self.width)

    @functools.cached_property
    def has_passes(self) -> bool:
        """Whether programs loop over their columns, as they do to share out a run-time length."""
        is_cut = self.space.shared and _along_rows(self.nest, self.space)
        return self.steps > 1 or bool(is_cut and self.space.column in stops(self.nest.stores))

    @property
    def steps(self) -> int:
        """How many tiles one program goes through in each pass."""
        space = self.space
        if space.shared == "rows":
            return space.chunk // self.height
        return ceiling_divide(space.chunk or space.columns, self.width)


def taking_turns(tiles: int) -> int:
    """How many programs share up to that many `tiles`, of which a run decides how many exist."""
    return min(tiles, max(RESIDENT_PROGRAMS, tiles // 4), MAX_RAGGED_PROGRAMS)


def tiles_within(ends: Stops, variable: Variable, length: int) -> Index:
    """How many tiles reach the end of `variable`. There is always one, which stores the scalars."""
    if variable not in ends:
        return of(ceiling_divide(variable.size, length))
    return extreme("maximum", [(ends[variable] + length - 1) // length, of(1)])


def tile(nest: Nest, *, is_alone: bool = False) -> Tiling:
    """A nest that `is_alone` in its kernel has the whole GPU to fill."""
    if isinstance(nest.space, Elements):
        tiling = _tile_elements(nest, nest.space, is_alone)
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


def _warps(elements: int, per_thread: int) -> int:
    """Enough warps for `per_thread` elements each, and four as soon as all have one."""
    return max(min(elements // (WARP * per_thread), MAX_WARPS), min(elements // WARP, 4), 1)


def _snug(length: int, most: int) -> int:
    """The widest tile up to `most` that covers `length` without much padding."""
    width = min(power_of_two(length), most)
    while ceiling_divide(length, width) * width > (1 + MAX_PADDING) * length:
        width //= 2
    return width


def _accesses(nest: Nest) -> list[Load]:
    """The loads, and the stores as if they were loads."""
    return costs.loads(*nest.terms) + [Load(x.buffer, x.offset, TRUE) for x in nest.stores]


def tapes(nest: Nest) -> set[Buffer]:
    """The arrays beyond the cache's size of which `nest` passes once over a part that moves."""
    accesses = _accesses(nest)
    counts = Counter(x.buffer for x in accesses)
    return {
        x.buffer
        for x in accesses
        if counts[x.buffer] == 1 and x.buffer.type.nbytes > CACHED_BYTES
        if x.offset.buffers and not costs.loads(x.offset)
        if 2 * costs.footprint(x) <= x.buffer.type.nbytes
        if costs.footprint(x) == nest.space.size * x.dtype.itemsize
    }


def _as_rows(nest: Nest, space: Elements, columns: int) -> tuple[Nest, Rows]:
    rows = Rows(space.size // columns, columns, of(0))
    position = unravel(of(rows.row) * columns + of(rows.column), space.shape)
    stores = move(nest.stores, dict(zip(axis_variables(space.shape), position)))
    return Nest(rows, tuple(stores), nest.lines), rows


def _tile_elements(nest: Nest, space: Elements, is_alone: bool) -> Tiling:
    """One long row, unless shorter ones spare a division or suit a transposed array."""
    flat, rows = _as_rows(nest, space, space.size)
    elements = _pointwise_tile(flat)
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
    if columns < space.size and space.size % columns == 0:
        folded, grid = _as_rows(nest, space, columns)
        if any(costs.is_contiguous_across([x], grid.row, grid.column) for x in _accesses(folded)):
            flat, rows = folded, grid
            height = min(power_of_two(rows.rows), math.isqrt(TRANSPOSING_TILE))
            width = min(power_of_two(columns), TRANSPOSING_TILE // height)
            height = min(power_of_two(rows.rows), TRANSPOSING_TILE // width)
        elif long[-1] in ragged and columns == long[-1].size >= 2 * WARP:
            flat, rows, width = folded, grid, min(power_of_two(columns), RAGGED_WIDTH)
            height = min(power_of_two(rows.rows), elements // width)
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
    return Tiling(flat, shared, height, width, _warps(height * width, 16), bounds, in_strips)


def _pointwise_tile(nest: Nest) -> int:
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
    return min(elements, threads * _most_each(nest))


def _spread_tile(nest: Nest) -> int:
    """Tiles small enough that each processor gets some."""
    elements = power_of_two(nest.space.size // (2 * PROCESSORS) + 1) // 2
    if stops(nest.stores) and nest.space.size <= MAX_CACHED_SIZE:
        widest = max(x.buffer.element.itemsize for x in nest.stores if x.lanes)
        elements = min(elements, 4 * WARP * RAGGED_THREAD_BYTES // widest)
    return max(elements, LEAST_POINTWISE_TILE)


def _most_each(nest: Nest) -> int:
    """How many elements a thread can take before its code gets too long."""
    work = costs.instructions(*(x.value for x in nest.stores))
    return max(power_of_two(int(MAX_THREAD_WORK / max(work, 1)) + 1) // 2, 1)


def _strip(nest: Nest, space: Rows) -> int | None:
    """How many columns to take at a time, if rows of large arrays are picked again and again."""
    picked = {
        x.buffer
        for x in _accesses(nest)
        if stride(x.offset, space.row) == math.inf and stride(x.offset, space.column) == 1
    }
    is_repeated = all(2 * x.length <= space.size for x in picked)
    if sum(x.type.nbytes for x in picked) <= CACHED_BYTES or not is_repeated:
        return None
    width = STRIP_BYTES // max(x.element.itemsize for x in picked)
    return width if space.columns > width else None


def _along_rows(nest: Nest, space: Rows) -> list[Reduce | Scan]:
    found = (x for x in walk(nest.terms) if isinstance(x, Reduce | Scan))
    return [x for x in found if x.variable is space.column]


def reduces_in_one_pass(nest: Nest) -> bool:
    """Whether all that a nest does with the elements of its rows is independent reductions."""
    space = nest.space
    if not isinstance(space, Rows) or any(space.column in x.lanes for x in nest.stores):
        return False
    along = _along_rows(nest, space)
    return not any(x in along for x in walk(total.body for total in along))


def _tile_rows(nest: Nest, space: Rows) -> Tiling:
    if space.shared == "rows":
        width = power_of_two(space.columns)
        height = max(min(REDUCTION_TILE // 2 // width, _alignment(space)), 1)
        return Tiling(nest, space, height, width, _warps(height * width, PER_THREAD))
    along, is_one_pass = _along_rows(nest, space), reduces_in_one_pass(nest)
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
            return Tiling(nest, space, 1, width, 2 * _warps(width, PER_THREAD))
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
    each, most = _most_each(nest), REDUCTION_TILE // 2
    if is_one_pass:
        most = min(REDUCTION_TILE, each * WARP * MAX_WARPS // 2)
        width = min(width, most)
    height = _height(space, max(most // width, 1), max(MIN_REDUCTION_TILE // width, 1))
    return Tiling(
        nest, space, height, width, _warps(height * width, min(PER_THREAD // crowding, each))
    )


def _few_each(nest: Nest, space: Rows) -> int | None:
    """The elements for a thread, if a long row that is stored would crowd its registers."""
    if space.column in stops(nest.stores):
        stored = (x.value.dtype.itemsize for x in nest.stores if space.column in x.lanes)
        return min(FEW_PER_THREAD, RAGGED_THREAD_BYTES // max(stored, default=1))
    tile = _pointwise_tile(nest)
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
    tallest = max(RUN_BYTES // itemsize, REDUCTION_TILE // 2 // _alignment(space))
    height = _height(space, tallest, SECTOR_BYTES // itemsize)
    width = min(_alignment(space), max(elements // height, 1))
    return Tiling(nest, space, height, width, _warps(height * width, PER_THREAD))


def _unrolled(tiling: Tiling, totals: Sequence[Reduce | Scan], itemsize: int) -> Tiling | None:
    """`tiling` with its loop spelled out, so that a few programs have all their loads in flight.

    Tiles are half as wide as a program has threads, and then Triton lets each thread load what
    varies only along the row for itself, rather than through shared memory.
    """
    old = tiling.space
    height, width, warps = _unrolled_tile(old, tiling.height, itemsize)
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


def _unrolled_tile(space: Rows, height: int, itemsize: int) -> tuple[int, int, int]:
    """The height, width and warps that leave registers free for the next kernel to start in."""
    if ceiling_divide(space.rows, height) > MAX_UNROLLED_PROGRAMS:
        height *= 2
    threads = height * space.columns * itemsize / MAX_BYTES_PER_THREAD
    warps = max(power_of_two(math.ceil(threads / WARP)), 4)
    return height, warps * WARP // 2, warps
