"""Writing a large half-precision product whose programs each take tile after tile.

Hopper's copy engine fetches the operands, and is already at the next tile during an epilogue.
"""

from __future__ import annotations

from rlx.kernels.binary import SCRATCH_PROGRAMS
from rlx.kernels.products import corner
from rlx.kernels.rows import write_once
from rlx.kernels.writer import Writer
from rlx.lower.gpu.blocking import STREAMING, Blocking
from rlx.lower.gpu.products import Axes, dot_of, operands, strides_of
from rlx.lower.gpu.target import PROCESSORS
from rlx.lower.nests.index import of
from rlx.lower.nests.plan import Nest
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.spaces import Tiles, ceiling_divide
from rlx.lower.nests.terms import Term

#: The elements of the result that one processor holds.
HELD = 128 * 256
#: An epilogue takes this many columns at a time, which leaves it registers to work in.
PIECE = 64


def write_streaming(
    writer: Writer, nest: Nest, space: Tiles, *, barrier: bool
) -> tuple[int, Blocking]:
    """Write the kernel, and return its grid and its blocking."""
    dot, shape = dot_of(nest), STREAMING[space.streaming]
    tiles = shape.programs(space)
    down, across = (
        of(ceiling_divide(*x)) for x in ((space.rows, shape.height), (space.columns, shape.width))
    )
    # The fewest programs that need no more turns: they stay in step, and share cached operands.
    turns = ceiling_divide(tiles, PROCESSORS * HELD // (shape.height * shape.width))
    grid = ceiling_divide(tiles, turns)
    assert grid <= SCRATCH_PROGRAMS
    blocks = (shape.height, shape.depth), (shape.depth, shape.width)
    left, right = (_describe(writer, *x, block) for x, block in zip(operands(space, dot), blocks))
    # The epilogue has its own count, or the compiler would hold it back with the loads.
    writer.line(f"finished = tl.program_id(0) - {grid}")
    with writer.scope(f"for tile in tl.range(tl.program_id(0), {tiles}, {grid}, flatten=True):"):
        row, column = corner(writer, down, across, shape, "tile")
        writer.line(f"total = tl.zeros([{shape.height}, {shape.width}], tl.float32)")
        with writer.scope(f"for start in range(0, {dot.depths[0].size}, {shape.depth}):"):
            factors = f"{left.format(row, 'start')}, {right.format('start', column)}"
            writer.line(f"total = tl.dot({factors}, total)")
        writer.line(f"finished += {grid}")
        row, column = corner(writer, down, across, shape, "finished")
        writer.spread(space.row, row, shape.height, 0)
        pieces = _cut(writer, "total", shape.height, shape.width)
        for number, piece in enumerate(pieces):
            with writer.scope():
                writer.spread(space.column, f"{column} + {number * PIECE}", PIECE, 1, len(pieces))
                writer.names[dot] = piece
                writer.store([x for x in nest.stores if x.lanes], after_barrier=barrier)
    once = [x for x in nest.stores if not x.lanes]
    write_once(writer, once, "tl.program_id(0)", barrier=barrier)
    return grid, shape


def _describe(writer: Writer, x: Term, variables: Axes, block: tuple[int, int]) -> str:
    """Make a tensor map for an operand. Returns a load, with holes for a row and a column."""
    strides = strides_of(x, variables)
    assert strides and isinstance(x, Load)
    order = 1 if strides.column == 1 else -1
    shape = [axis.size for axis in variables[1:]]
    layout = (list(y[::order]) for y in (shape, strides[2:], block))
    arguments = [f"{writer.pointer(x.buffer)} + {strides.start}", *map(str, layout)]
    name = writer.let(f"tl.make_tensor_descriptor({', '.join(arguments)})", "map")
    return name + (".load([{0}, {1}])" if order == 1 else ".load([{1}, {0}]).T")


def _cut(writer: Writer, tile: str, height: int, width: int) -> list[str]:
    """The pieces of a tile, from left to right."""
    if width <= PIECE:
        return [tile]
    halves = writer.fresh("piece"), writer.fresh("piece")
    pairs = f"tl.permute(tl.reshape({tile}, [{height}, 2, {width // 2}]), [0, 2, 1])"
    writer.line(f"{', '.join(halves)} = tl.split({pairs})")
    return [piece for half in halves for piece in _cut(writer, half, height, width // 2)]
