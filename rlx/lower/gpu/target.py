"""A large GPU, as the planner sees it. The numbers were measured on an H100."""

from __future__ import annotations

from rlx.ir import Value, ops
from rlx.lower.gpu import attention
from rlx.lower.nests.spaces import Rows, Tiles, ceiling_divide, power_of_two
from rlx.lower.nests.target import Target

#: Its multiprocessors. Fewer programs than this leave some of it idle.
PROCESSORS = 132
#: The widest load that a thread makes.
VECTOR_BYTES = 16
#: One program gets through a row this long sooner than two launches get through its parts.
MAX_UNSPLIT_ROW = 16384
#: Reductions down the columns of an array this small are not split either.
MAX_UNSPLIT_SIZE, MAX_UNSPLIT_COLUMN = 1 << 22, 4096
#: The fewest elements, and the fewest of one row, that are worth a program and a partial result.
MIN_CHUNK, MIN_CHUNK_OF_COLUMN = 1024, 32
#: Chunks down a column are multiples of this, so that tiles divide them.
COLUMN_GRANULE = 8
#: About how many adjacent rows a program takes, and how many keep one busy if it takes them all.
ROWS_PER_PROGRAM, NARROW_ROWS = 128, 512
#: A product of more multiplications than this needs its operands in memory, so that tensor cores
#: can stream them, unless it reads an operand only once: along a side of at most one tile.
MAX_FUSED_PRODUCT, ONE_TILE = 1 << 27, 64


def _chunk(space: Rows, down_columns: bool, is_crossed: bool) -> int:
    return _column_chunk(space, is_crossed) if down_columns else _row_chunk(space)


def _row_chunk(space: Rows) -> int:
    """How many columns one program reduces, where they are adjacent in memory."""
    if space.rows >= PROCESSORS or space.columns <= MAX_UNSPLIT_ROW:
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
    max_unrolled=4,
    max_inline_reduction=4096,
    max_accumulated_row=8192,
    chunk=_chunk,
    is_streamed=_is_streamed,
    vector_bytes=VECTOR_BYTES,
    min_swapped_bytes=1 << 14,
    # Writing in place takes a barrier, which only a large array is worth.
    min_recycled_bytes=1 << 25,
    has_counted_loops=False,
    rules={ops.call: attention.lower_call},
    streamed=attention.streamed,
)
