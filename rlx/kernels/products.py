"""Writing a matrix product on tensor cores, with what feeds it and what follows it fused in."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rlx.ir.types import FLOAT32
from rlx.kernels import spelling
from rlx.kernels.rows import write_once
from rlx.kernels.tiles import taking_turns, tiles_within
from rlx.kernels.writer import Writer
from rlx.lower.gpu.blocking import Blocking, best_blocking
from rlx.lower.gpu.products import dot_of
from rlx.lower.gpu.target import GPU
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import extent_of_product, likely_size, stops
from rlx.lower.nests.index import Index, Variable, of, stride
from rlx.lower.nests.plan import Nest, Store
from rlx.lower.nests.scalars import Dot, Load
from rlx.lower.nests.spaces import Tiles, power_of_two
from rlx.lower.nests.terms import Term, walk

#: The shortest side that `tl.dot` takes.
MIN_SIDE = 16
#: The shared memory that the stages of a pipeline may take.
PIPELINE_BYTES = 200_000
#: A tile that an epilogue transposes goes through shared memory whole. Every GPU has this much.
TURNED_BYTES = 64 << 10
#: Programs go down this many tiles before moving right, so that neighbours share cached operands.
BAND = 16
#: The compiler unrolls a loop of this many steps, which leaves too few registers for an epilogue
#: of more instructions than this.
MAX_UNROLLED_STEPS, MAX_UNROLLED_EPILOGUE = 32, 12


@dataclass(frozen=True)
class Product:
    nest: Nest
    space: Tiles
    dot: Dot
    shape: Blocking

    @functools.cached_property
    def reach(self) -> tuple[Index, ...]:
        """How many batches, and how many tiles down and across each, hold points that exist."""
        space, ends = self.space, stops(self.nest.stores)
        sides = (space.batch, 1), (space.row, self.shape.height), (space.column, self.shape.width)
        return tuple(tiles_within(ends, *side) for side in sides)

    @property
    def grid(self) -> int:
        count = self.shape.programs(self.space)
        return taking_turns(count) if any(x.weights for x in self.reach) else count


def tile_product(nest: Nest, space: Tiles) -> Product:
    """The best blocking, cut down to the product's size and to what shared memory holds."""
    dot = dot_of(nest)
    ends = stops(nest.stores)
    likely = Tiles(space.batches, likely_size(space.row, ends), likely_size(space.column, ends))
    best = best_blocking(likely, dot.left.dtype, dot.precision)
    lengths = space.rows, space.columns, dot.depths[0].size
    height, width, depth = (
        min(x, max(power_of_two(y), MIN_SIDE)) for x, y in zip(best[:3], lengths)
    )
    while height * width * _turned_bytes(nest, space) > TURNED_BYTES:
        height, width = (height // 2, width) if height > width else (height, width // 2)
    sides = (dot.left, height), (dot.right, width)
    per_depth = sum(side * max(_loaded_bytes(x), x.dtype.itemsize) for x, side in sides)
    while depth > MIN_SIDE and (best.stages + 1) * per_depth * depth > PIPELINE_BYTES:
        depth //= 2
    stages = max(min(best.stages, PIPELINE_BYTES // (per_depth * depth) - 1), 1)
    return Product(nest, space, dot, Blocking(height, width, depth, best.warps, stages, best.speed))


def _turned_bytes(nest: Nest, space: Tiles) -> int:
    """The widest element that the epilogue reads or writes other than along the rows."""
    epilogue = walk(nest.terms, lambda x: isinstance(x, Dot))
    accesses: list[Load | Store] = [*(x for x in epilogue if isinstance(x, Load)), *nest.stores]
    whole = (x for x in accesses if {space.row, space.column} <= x.offset.free)
    turned = (x for x in whole if stride(x.offset, space.column) != 1)
    return max((max(x.buffer.element.itemsize, FLOAT32.itemsize) for x in turned), default=0)


def _loaded_bytes(operand: Term) -> int:
    return sum(x.dtype.itemsize for x in costs.loads(operand) if len(x.free) > 1)


def write_product(writer: Writer, product: Product, program: str, *, barrier: bool) -> None:
    """Write what one `program` does. It takes no tile that lies past a run-time bound."""
    if not any(x.weights for x in product.reach):
        return _write_tile(writer, product, program, barrier=barrier)
    count, turn = " * ".join(map(writer.value, product.reach)), writer.fresh("turn")
    with writer.scope(f"for {turn} in range({program}, {count}, {product.grid}):"):
        _write_tile(writer, product, turn, barrier=barrier)


def _write_tile(writer: Writer, product: Product, program: str, *, barrier: bool) -> None:
    space, dot, shape = product.space, product.dot, product.shape
    _place_tile(writer, product, program)
    writer.hoist(dot.operands, *dot.depths)
    type = spelling.type_name(dot.dtype)
    total = writer.let(f"tl.zeros([{shape.height}, {shape.width}], {type})", "total")
    start = writer.fresh("start")
    with writer.scope(f"for {start} in range({_depth_range(writer, product)}, {shape.depth}):"):
        writer.spread(dot.depths[0], start, shape.depth, 1)
        writer.spread(dot.depths[1], start, shape.depth, 0)
        left = _operand(writer, dot.left, dot.depths[0], space.row)
        right = _operand(writer, dot.right, dot.depths[1], space.column)
        options = f'input_precision="{dot.precision}", out_dtype={type}'
        writer.line(f"{total} = tl.dot({left}, {right}, {total}, {options})")
    writer.names[dot] = total
    writer.store([x for x in product.nest.stores if x.lanes], after_barrier=barrier)
    write_once(writer, [x for x in product.nest.stores if not x.lanes], program, barrier=barrier)


def _depth_range(writer: Writer, product: Product) -> str:
    """The start and the stop of a tile's share of the depth that exists."""
    dot, batch, step = product.dot, product.space.batch, product.shape.depth
    end, length = extent_of_product(dot, frozenset([batch])), dot.depths[0].size
    stop = writer.value(end or of(length))
    if dot.parts > 1:
        share = ((end or of(length)) + dot.parts * step - 1) // (dot.parts * step) * step
        first = scalars.times(of(batch) % dot.parts, share)
        return f"{writer.value(first)}, tl.minimum({writer.value(first + share)}, {stop})"
    is_dear = costs.work(GPU, *(x.value for x in product.nest.stores)) > MAX_UNROLLED_EPILOGUE
    if is_dear and not end and length <= MAX_UNROLLED_STEPS * step:
        # Adding a zero that the compiler cannot see keeps it from unrolling the loop.
        return f"0, {length} + tl.program_id(1)"
    return f"0, {stop}"


def _place_tile(writer: Writer, product: Product, program: str) -> None:
    space, shape, tile = product.space, product.shape, program
    _, down, across = product.reach
    if space.batches > 1:
        each = f"({writer.value(down)} * {writer.value(across)})"
        writer.bind(space.batch, f"{program} // {each}")
        tile = writer.let(f"{program} % {each}", "tile")
    top, left = corner(writer, down, across, shape, tile)
    writer.spread(space.row, top, shape.height, 0)
    writer.spread(space.column, left, shape.width, 1)


def corner(writer: Writer, down: Index, across: Index, shape: Blocking, tile: str) -> list[str]:
    """The first row and the first column of a numbered tile, of those of one product."""
    each, band = writer.value(across * BAND), str(BAND)
    first = writer.let(f"{tile} // {each} * {BAND}", "first")
    if down % BAND is not of(0):
        band = writer.let(f"tl.minimum({writer.value(down)} - {first}, {BAND})", "band")
    inside = writer.let(f"{tile} % {each}", "tile")
    top = writer.let(f"({first} + {inside} % {band}) * {shape.height}", "top")
    return [top, writer.let(f"{inside} // {band} * {shape.width}", "left")]


def _operand(writer: Writer, x: Term, depth: Variable, side: Variable) -> str:
    """A whole tile of `x`, with zeros past the end of `depth`."""
    is_padded = isinstance(x, Load) and depth in x.free
    name = writer.value(x) if is_padded else writer.padded(x, depth, scalars.literal(0, x.dtype))
    return writer.filled(name, x.free | {depth}, {depth, side})
