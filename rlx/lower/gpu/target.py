"""A large GPU, as the planner sees it. The numbers were measured on an H100."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlx.ir import Value, ops
from rlx.lower.gpu import attention, merge_sort, powers
from rlx.lower.gpu.libraries import convolutions, fourier, routines, solvers
from rlx.lower.nests import costs
from rlx.lower.nests.index import Variable, stride
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.spaces import Rows, Tiles, ceiling_divide, power_of_two
from rlx.lower.nests.target import Target

#: Its multiprocessors. Fewer programs than this leave some of it idle.
PROCESSORS = 132
#: The threads that take each step together.
WARP = 32
#: The widest load that a thread makes.
VECTOR_BYTES = 16
#: Triton loads vectors only from rows whose length it knows to be a multiple of this.
VECTOR_ALIGNMENT = 16
#: One program gets through a row this long sooner than two launches get through its parts, unless
#: an element takes many loads.
MAX_UNSPLIT_ROW = 16384
#: Reductions down the columns of an array this small are not split either.
MAX_UNSPLIT_SIZE, MAX_UNSPLIT_COLUMN = 1 << 22, 4096
#: The fewest elements, and the fewest of one row, that are worth a program and a partial result.
MIN_CHUNK, MIN_CHUNK_OF_COLUMN = 1024, 32
#: Chunks down a column are multiples of this, so that tiles divide them.
COLUMN_GRANULE = 8
#: About how many adjacent rows a program takes, and how many keep one busy if it takes them all.
ROWS_PER_PROGRAM, NARROW_ROWS = 128, 512
#: Beyond two parts of a column for each processor, each has at least this many elements.
ELEMENTS_PER_PART = 1 << 15
#: A product of more multiplications than this needs its operands in memory, so that tensor cores
#: can stream them, unless it reads an operand only once: along a side of at most one tile.
MAX_FUSED_PRODUCT, ONE_TILE = 1 << 27, 64
#: Work on all pairs gives each thread rows of its own, from this many rows and pairs on.
MIN_PAIRWISE_ROWS, MIN_PAIRS = 512, 1 << 22
#: Its columns are split until the partial results of one total take this many bytes, or a part is
#: this short.
PARTIAL_BYTES, MIN_CHUNK_OF_PAIRS = 1 << 22, 64


def _chunk(space: Rows, loads: Sequence[Load], is_crossed: bool) -> int:
    if is_row_to_a_thread(space, loads):
        parts = PARTIAL_BYTES // (space.rows * max(x.dtype.itemsize for x in loads))
        return max(ceiling_divide(space.columns, max(parts, 1)), MIN_CHUNK_OF_PAIRS)
    if costs.is_contiguous_across(loads, space.row, space.column):
        return _column_chunk(space, is_crossed)
    return _row_chunk(space, len(loads))


def is_pairwise(space: Rows, loads: Sequence[Load], along: Sequence[Variable]) -> bool:
    """Whether each load is of a row's data or a column's, which is a short vector `along` one."""
    reads_pairs = any(stride(x.offset, space.row) and space.column in x.free for x in loads)
    has_vectors = any(1 < abs(stride(x.offset, axis)) < math.inf for x in loads for axis in along)
    return space.size >= MIN_PAIRS and has_vectors and not reads_pairs


def is_row_to_a_thread(space: Rows, loads: Sequence[Load]) -> bool:
    """Whether each thread had best keep some rows' data in registers, and walk the columns."""
    return space.rows >= MIN_PAIRWISE_ROWS and is_pairwise(space, loads, [space.row, space.column])


def _row_chunk(space: Rows, loads: int) -> int:
    """How many columns one program reduces, where they are adjacent in memory."""
    if space.rows >= PROCESSORS or space.columns * max(loads // 4, 1) <= MAX_UNSPLIT_ROW:
        return space.columns
    parts = ceiling_divide(4 * PROCESSORS, space.rows)
    return ceiling_divide(space.columns, parts * MIN_CHUNK) * MIN_CHUNK


def _column_chunk(space: Rows, is_crossed: bool) -> int:
    """How many columns one program reduces, where it is the rows that are adjacent in memory."""
    is_small = space.size <= MAX_UNSPLIT_SIZE and space.columns <= MAX_UNSPLIT_COLUMN
    if is_small or space.columns <= 2 * PROCESSORS:
        return space.columns
    if is_crossed and space.rows <= GPU.max_accumulated_row:
        # It may join a kernel that works the other way, in which each part is one program.
        parts = 2 * PROCESSORS * max(NARROW_ROWS // space.rows, 1)
    else:
        parts = ceiling_divide(8 * PROCESSORS, ceiling_divide(space.rows, ROWS_PER_PROGRAM))
        # The second stage takes longer for each part, which only a large array makes up for.
        parts = min(parts, max(space.size // ELEMENTS_PER_PART, 2 * PROCESSORS))
        if space.rows <= WARP:  # These are quickest if all start at once, and so load ahead.
            parts = min(parts, 4 * PROCESSORS)
    least = max(ceiling_divide(space.columns, min(parts, MAX_UNSPLIT_COLUMN)), MIN_CHUNK_OF_COLUMN)
    granule = max(COLUMN_GRANULE, 2 * MIN_CHUNK // power_of_two(space.rows))
    granule = max(granule, power_of_two(least) // COLUMN_GRANULE)
    return ceiling_divide(least, granule) * granule


def _is_streamed(operand: Value, other_side: int) -> bool:
    return other_side > ONE_TILE and operand.type.size * other_side > MAX_FUSED_PRODUCT


def is_large(space: Tiles, depth: int) -> bool:
    """Whether a product streams both its operands."""
    return min(space.rows, space.columns) > ONE_TILE and space.size * depth > MAX_FUSED_PRODUCT


GPU = Target(
    instructions_per_byte=10,
    # A launch takes as long as 4e7 instructions, and a thread computes four repeats only once.
    instructions_per_kernel=4 * 4e7,
    threads=128,
    elements_per_thread=8,
    max_scalar_work=96,
    kernel_bound_size=1 << 20,
    max_selected_parts=4,
    max_fused_instructions=math.inf,
    max_unrolled=4,
    max_inline_reduction=4096,
    max_accumulated_row=8192,
    chunk=_chunk,
    is_streamed=_is_streamed,
    # Triton 3.6 packs an operand as the narrowest load behind it, which float64 cores cannot take.
    min_load_of_double_factor=4,
    vector_bytes=VECTOR_BYTES,
    min_swapped_bytes=1 << 14,
    # Writing in place takes a barrier, which only a large array is worth.
    min_recycled_bytes=1 << 25,
    has_counted_loops=False,
    max_short_axis=32,
    processors=PROCESSORS,
    bytes_per_branch=1 << 21,
    mask_granule=VECTOR_ALIGNMENT,
    rules={
        ops.call: attention.lower_call,
        ops.power: powers.lower_power,
        ops.divide: powers.lower_divide,
        merge_sort.sort_rows: merge_sort.lower_sort,
        fourier.transform: fourier.lower_transform,
        fourier.transform_rows: fourier.lower_transform,
        convolutions.cudnn: routines.lower_routine,
        **dict.fromkeys(solvers.ROUTINES, routines.lower_in_place),
    },
    streamed=lambda node: attention.streamed(node) if node.op is ops.call else (),
)
