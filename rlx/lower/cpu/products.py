"""A matrix product as blocks that fit the caches, with what feeds it and what follows it fused in.

Each task copies a block of either operand to memory of its own, computing it on the way if it is
an expression. A small tile of the result then stays in registers for the whole depth of the block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlx.ir import ops
from rlx.lower.cpu import axes, loops
from rlx.lower.cpu.loops import Setting, loop, span_of
from rlx.lower.cpu.sweeps import sweep
from rlx.lower.nests import bounds, costs, scalars
from rlx.lower.nests.block import local
from rlx.lower.nests.index import Index, Quotient, Remainder, Variable, of, stride, unravel
from rlx.lower.nests.plan import Store, map_terms, move
from rlx.lower.nests.scalars import Dot, Load
from rlx.lower.nests.spaces import Tiles, ceiling_divide, power_of_two
from rlx.lower.nests.statements import Assign, Share, Statement
from rlx.lower.nests.substitute import replace_terms, substitute
from rlx.lower.nests.terms import Term, walk

#: The tile in registers has from four to six rows, of this many vectors.
TILE_ROWS, TILE_VECTORS = (6, 5, 4), 2
#: The blocks, which fit a second-level cache together: rows, and bytes across and deep.
BLOCK_ROWS, BLOCK_BYTES, DEPTH_BYTES = 192, 1024, 1536
#: Blocks are halved until there are this many tasks, but not below this many rows or columns.
WANTED_TASKS, MIN_SIDE = 8, 48
#: Multiplications in a tile take no loads, so this many of them count as one instruction.
PRODUCTS_PER_INSTRUCTION = 3
LINE_BYTES = 64

#: An operand, and the variable of the result that it varies with.
Operand = tuple[Term, Variable]


@dataclass(frozen=True)
class _Side:
    """The rows, the columns or the depth of a product, cut into blocks."""

    variable: Variable
    #: Counts within a block.
    inner: Variable
    #: The run-time length, and where the block in hand starts.
    stop: Index
    start: Index

    @property
    def place(self) -> Index:
        return self.start + of(self.inner)

    @property
    def is_inside(self) -> Term:
        return scalars.negative(self.place - self.stop)

    def count(self, step: int) -> Index:
        """How many steps cover what there is of the block in hand."""
        return _steps(bounds.within_range(self.stop - self.start, self.inner), step)


def product_loops(space: Tiles, stores: Sequence[Store], setting: Setting) -> list[Statement]:
    (dot,) = (x for x in walk(axes.terms_of(stores)) if isinstance(x, Dot))
    depth, itemsize = dot.depths[0], dot.dtype.itemsize
    both = (
        (dot.left, space.row),
        (substitute([dot.right], {dot.depths[1]: of(depth)})[0], space.column),
    )
    # The tall operand is read a number at a time, and the wide one as vectors.
    lanes = setting.vector_bytes // itemsize * TILE_VECTORS
    (tall, row), (wide, column) = min(
        (both, both[::-1]), key=lambda x: _waste(x, depth, stores, lanes)
    )
    lanes = min(lanes, power_of_two(column.size))  # LLVM keeps no other width in registers.
    height = min(min(TILE_ROWS, key=lambda x: -row.size % x), row.size)
    terms = [tall, wide, *axes.terms_of(stores)]
    work = space.batches / PRODUCTS_PER_INSTRUCTION
    is_large = work * row.size * column.size * depth.size >= loops.MIN_SHARED_WORK
    # Two tasks would lose each other's updates if their tiles were scattered to one place.
    is_shared = setting.threads and is_large and not any(x.repeats for x in stores)
    wanted = ceiling_divide(WANTED_TASKS, space.batches) if is_shared else 1
    sizes = _blocks(
        {
            row: _unit(row, height, BLOCK_ROWS, terms),
            column: _unit(column, lanes, BLOCK_BYTES // itemsize, terms),
        },
        BLOCK_BYTES // itemsize,
        wanted,
    )
    sizes |= {
        space.batch: 1,
        depth: _even(
            depth, DEPTH_BYTES // itemsize, _unit(depth, 1, DEPTH_BYTES // itemsize, terms)
        ),
    }

    stops = {x: span_of(x, stores, setting)[0][1] for x in (space.batch, row, column)}
    stops[depth] = bounds.extent_of_product(dot) or of(depth.size)
    # A ragged side counts slowest, so that the tasks past its end are never run.
    order = sorted((space.batch, row, column), key=lambda x: not stops[x].weights)
    counts = tuple(ceiling_divide(x.size, sizes[x]) for x in order)
    task, layer = (
        Variable("task", math.prod(counts)),
        Variable("layer", ceiling_divide(depth.size, sizes[depth])),
    )
    numbers = dict(zip(order, unravel(of(task), counts))) | {depth: of(layer)}
    i, j, k = sides = [
        _Side(x, Variable(name, sizes[x]), stops[x], numbers[x] * sizes[x])
        for x, name in zip((row, column, depth), "ijk")
    ]
    places = {space.batch: numbers[space.batch]} | {x.variable: x.place for x in sides}
    within = replace(setting.inside(task).inside(layer), threads=False)

    def copied(x: Term, first: _Side, second: _Side) -> tuple[list[Statement], Load]:
        home, guard = _block_of(dot, first, second), scalars.both(first.is_inside, second.is_inside)
        (value,) = substitute([scalars.cast(x, dot.dtype)], places, guard)
        store = Store(home.buffer, home.offset, value, home.offset.free, guard)
        return sweep([store], [first.inner, second.inner], within), home

    is_turned = costs.is_contiguous_across(costs.loads(tall), row, depth)
    (copy_tall, a), (copy_wide, b) = (
        copied(tall, *((k, i) if is_turned else (i, k))),
        copied(wide, k, j),
    )
    sums = _block_of(dot, i, j)
    multiply = _multiply(a, b, sums, sides, (height, lanes), scalars.negative(of(layer) * -1))
    layers = bounds.extreme("maximum", [_steps(stops[depth], sizes[depth]), of(1)])
    body = loop(layer, of(0), layers, copy_tall + copy_wide + multiply)
    finished = map_terms(stores, lambda x: replace_terms(x, {dot: sums}))
    body += sweep(
        move(finished, places, scalars.both(i.is_inside, j.is_inside)), [i.inner, j.inner], within
    )

    count = _steps(stops[order[0]], sizes[order[0]]) * math.prod(counts[1:])
    if not is_shared or task.size == 1:
        return loop(task, of(0), count, body)
    return [Share(task, count, loops.is_much([x.stop for x in sides], work), body)]


def _multiply(
    a: Load, b: Load, sums: Load, sides: Sequence[_Side], shape: tuple[int, int], adds: Term
) -> list[Statement]:
    """`sums = a @ b` for the blocks in hand, a tile of `shape` at a time; `+=` if it `adds`."""
    (i, j, k), (height, lanes) = sides, shape
    down, across = (
        Variable("down", i.inner.size // height),
        Variable("across", j.inner.size // lanes),
    )
    lane, tile = Variable("lane", lanes), local(sums.dtype, height * lanes)
    begin, step, end = [], [], []
    for r in range(height):
        point = {i.inner: of(down) * height + r, j.inner: of(across) * lanes + of(lane)}
        x, y, before, home = substitute([a, b, sums, sums.offset], point)
        spot = of(lane) + r * lanes
        total, product = scalars.load(tile, spot), scalars.apply("multiply", sums.dtype, x, y)
        begin.append(Store(tile, spot, scalars.or_zero(adds, before), spot.free))
        step.append(Store(tile, spot, scalars.accumulate(ops.add, total, product), spot.free))
        end.append(Store(sums.buffer, home, total, spot.free))
    steps = loop(k.inner, of(0), k.count(1), [Assign(step, lane)])
    tiles = loop(down, of(0), i.count(height), [Assign(begin, lane), *steps, Assign(end, lane)])
    return loop(across, of(0), j.count(lanes), tiles)


def _block_of(dot: Dot, first: _Side, second: _Side) -> Load:
    """A new block. Its rows are an odd number of lines apart, to spread over all of a cache."""
    itemsize = dot.dtype.itemsize
    length = (ceiling_divide(second.inner.size * itemsize, LINE_BYTES) | 1) * LINE_BYTES // itemsize
    offset = of(first.inner) * length + of(second.inner)
    return Load(local(dot.dtype, first.inner.size * length), offset, scalars.TRUE)


def _steps(length: Index, size: int) -> Index:
    return (length + size - 1) // size


def _waste(
    operands: Sequence[Operand], depth: Variable, stores: Sequence[Store], lanes: int
) -> float:
    """The instructions lost to idle lanes, and to elements that must be moved one at a time."""
    (_, row), (wide, column) = operands
    gathered = depth.size * sum(abs(stride(x.offset, column)) > 1 for x in costs.loads(wide))
    scattered = row.size * sum(abs(stride(x.offset, column)) > 1 for x in stores)
    idle = (
        row.size
        * depth.size
        * (-column.size % min(lanes, power_of_two(column.size)))
        / PRODUCTS_PER_INSTRUCTION
    )
    moved = gathered * ceiling_divide(row.size, BLOCK_ROWS) + scattered
    return idle + axes.GATHER_COST * column.size * moved


def _unit(variable: Variable, unit: int, most: int, terms: Sequence[Term]) -> int:
    """What a block's length is a multiple of.

    Where the variable counts several axes, as a convolution's do, blocks hold whole lines of them,
    so that copying a block takes no divisions.
    """
    divisions = (x for x in walk(terms) if isinstance(x, Quotient | Remainder))
    for divisor in sorted(x.divisor for x in divisions if variable in x.dividend.weights):
        unit = math.lcm(unit, divisor) if math.lcm(unit, divisor) <= 2 * most else unit
    return unit


def _even(variable: Variable, most: int, unit: int) -> int:
    """A multiple of `unit` near `most` that cuts `variable` into nearly equal blocks."""
    return ceiling_divide(variable.size, ceiling_divide(variable.size, most) * unit) * unit


def _blocks(units: dict[Variable, int], width: int, wanted: int) -> dict[Variable, int]:
    """The rows and columns of a block, such that there are the `wanted` number if they can be."""
    most = dict(zip(units, (BLOCK_ROWS, width)))
    while True:
        sizes = {x: _even(x, most[x], unit) for x, unit in units.items()}
        large = [x for x in units if min(most[x], sizes[x]) >= 2 * max(MIN_SIDE, units[x])]
        if not large or math.prod(ceiling_divide(x.size, sizes[x]) for x in units) >= wanted:
            return sizes
        longest = max(large, key=sizes.__getitem__)
        most[longest] = sizes[longest] // 2
