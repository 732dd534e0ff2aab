"""Rewrites that leave only ops with a loop nest: each form of an op that has none is composed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Op, Type, Value, ops
from rlx.ir.compose import continued
from rlx.ir.types import FLOAT32, FLOAT64, HALVES, INT32, kind
from rlx.lower.gpu import attention
from rlx.lower.gpu.blocking import best_split, ragged_split
from rlx.lower.gpu.compact import without_gaps
from rlx.lower.gpu.libraries import fourier, solvers
from rlx.lower.gpu.libraries.convolutions import with_convolutions
from rlx.lower.gpu.loops import Loops
from rlx.lower.gpu.sorting import from_ordered, ordered, with_sorts
from rlx.lower.gpu.target import GPU, MAX_UNSPLIT_ROW, PROCESSORS, VECTOR_BYTES, is_large
from rlx.lower.nests import costs, factorisations, reductions
from rlx.lower.nests.block import Block
from rlx.lower.nests.index import axis_variables
from rlx.lower.nests.lowering import lower
from rlx.lower.nests.plan import Plan, each_step
from rlx.lower.nests.spaces import Tiles, ceiling_divide
from rlx.lower.nests.terms import Term
from rlx.lower.nests.unpadded import NOT_RAGGED, Ragged, without_padding
from rlx.lower.parallel.failures import error_carries
from rlx.passes import rolls
from rlx.passes.axes import cut_length
from rlx.passes.complex import split_complex
from rlx.passes.delays import delay_scalings
from rlx.passes.expand import inline_calls, multiply_and_add, resolve_duplicates
from rlx.passes.fourier import with_transforms
from rlx.passes.recurrences import move_products
from rlx.passes.rewrite import Replacement, Rule, rewrite, rewrites

#: A product of this few multiplications is quicker as a reduction, which fuses more freely.
MAX_TINY_PRODUCT = 1 << 16
#: With sides this long, a batch of them fills tiles, and counts as one product.
MIN_BATCHED_SIDE = 16
#: The parts of a split product are multiples of this deep, so that tiles divide them.
SPLIT_GRANULE = 64
#: A ragged product stores a float64 operand of more instructions first, and turns a float32 one
#: round if it has room for more rows than this.
MAX_DOUBLE_OPERAND_WORK, MIN_TURNING_ROWS = 40, 512
#: Rows that straddle sectors of memory are padded to whole cache lines. On an H100 that takes a
#: product of 6000 x 3000 x 3000 from 360 to 305 us, and one of 8000 x 1000 x 1000 from 56 to 45.
#: cuBLAS needs only whole vectors.
SECTOR_BYTES, LINE_BYTES = 32, 128
#: A long scan runs as scans of pieces this long, and a scan of their totals.
SCAN_PIECE = 4096
#: Atomics on one cache line take turns, so a small table is copied until it has about this many
#: elements, if each of them still gets this many updates.
SPREAD_ELEMENTS, UPDATES_EACH = 1 << 17, 4
#: Fewer copies, or fewer updates, do not pay for the kernels that clear and combine the tables.
MIN_COPIES, MIN_UPDATES = 8, 1 << 14


def plan_for_gpu(
    graph: Graph,
    replaced: Mapping[int, int],
    ragged: Ragged = NOT_RAGGED,
    *,
    may_fail: bool = False,
    has_libraries: bool = False,
    tunes: bool = False,
) -> Plan:
    """The plan of `graph`, with calls of NVIDIA's libraries if the device `has_libraries`.

    If the caller also `tunes`, it puts speed before bits that repeat: convolutions go to cuDNN,
    and large products are left whole, for `products.with_forms`. If the graph `may_fail`, its last
    output is the code of an error.
    """
    graph = _prepare(graph, has_libraries, has_libraries and tunes)
    errors = error_carries(graph, graph.outputs[-1]) if may_fail else {}
    loops = Loops([x.name for x in graph.inputs], errors, is_repeatable=not tunes)
    rules = {**GPU.rules, ops.while_: loops.lower, ops.matmul: _lower_product}
    plan = lower(graph, replaced, replace(GPU, rules=rules))
    plan = without_padding(plan, ragged)
    steps = each_step(plan.steps, lambda step: [without_gaps(step)])
    return replace(plan, steps=steps, loops=tuple(loops.verdicts.values()))


def _prepare(graph: Graph, has_libraries: bool, has_blas: bool) -> Graph:
    graph = inline_calls(graph, attention.TAGS)
    used = {node.op for node in graph.walk()}
    if {ops.while_, ops.matmul} <= used:
        graph = rewrite(graph, [move_products])
    if ops.while_ in used:
        graph = rewrite(graph, [delay_scalings])
    if ops.window in used:
        graph = rewrite(graph, rolls.RULES, repeat=True)
    if has_blas:
        graph = with_convolutions(graph)
    if has_libraries:
        graph = with_transforms(graph, fourier.cut_ragged_batch)
    if any(op.library for op in used):
        graph = rewrite(graph, [*factorisations.RULES, *(solvers.RULES if has_libraries else ())])
    graph = with_sorts(resolve_duplicates(split_complex(graph, keeps_spectra=True)))

    def for_device(op: Op, rule: Callable[..., Replacement]) -> Rule:
        return rewrites(op)(update_wrapper(partial(rule, has_blas), rule))

    products = _multiply_and_add, *(for_device(ops.matmul, x) for x in (_align, _split_depth))
    rules = *products, _split_scan, _fit_atomics, _spread_atomics
    return rewrite(graph, rules, repeat=True)


def _pad(x: Value, axis: int, length: int) -> Value:
    """`x` followed by zeros along `axis`."""
    if x.shape[axis] == length:
        return x
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    starts = [ir.index(0)] * x.ndim
    return ops.window(x, *starts, shape=shape, steps=(1,) * x.ndim, overhang=True)


def _in_pieces(x: Value, axis: int, length: int) -> Value:
    """`x` with `axis` padded and cut in two: which piece, and where in it."""
    count = ceiling_divide(x.shape[axis], length)
    shape = (*x.shape[:axis], count, length, *x.shape[axis + 1 :])
    return ir.reshape_to(_pad(x, axis, count * length), shape)


@rewrites(ops.matmul)
def _multiply_and_add(a: Value, b: Value, *, dtype: np.dtype, precision: str | None) -> Replacement:
    rows, depth, columns = a.shape[-2], *b.shape[-2:]
    is_small = rows * columns <= MIN_BATCHED_SIDE  # It would fill a sixteenth of the least tile.
    is_thin = min(rows, columns) == 1 or depth <= GPU.max_unrolled or is_small
    count = math.prod(a.shape[:-2]) if min(rows, depth, columns) >= MIN_BATCHED_SIDE else 1
    if kind(dtype) == "f" and not is_thin and count * rows * columns * depth > MAX_TINY_PRODUCT:
        return None
    return multiply_and_add(a, b, dtype)


def _tiles(a: Value, b: Value) -> Tiles:
    return Tiles(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1])


def _align(has_blas: bool, a: Value, b: Value, **attrs: Any) -> Replacement:
    """Pad the rows of a large half-precision product, which only stream if they are aligned."""
    depth, columns = b.shape[-2:]
    needed = VECTOR_BYTES if has_blas else SECTOR_BYTES
    least, lanes = (size // a.dtype.itemsize for size in (needed, LINE_BYTES))
    is_aligned = depth % least == columns % least == 0
    if a.dtype not in HALVES or is_aligned or not is_large(_tiles(a, b), depth):
        return None
    deep, wide = (ceiling_divide(size, lanes) * lanes for size in (depth, columns))
    product = ops.matmul(
        _pad(a, a.ndim - 1, deep), _pad(_pad(b, b.ndim - 2, deep), b.ndim - 1, wide), **attrs
    )
    return product if wide == columns else ir.slice_axis(product, a.ndim - 1, 0, columns)


def _split_depth(
    has_blas: bool, a: Value, b: Value, *, dtype: np.dtype, precision: str | None
) -> Replacement:
    space, depth = _tiles(a, b), a.shape[-1]
    parts = best_split(space, depth, a.dtype, precision)
    if parts == 1 or any(_ragged_sides(a, b)) or (has_blas and is_large(space, depth)):
        return None
    length = ceiling_divide(depth, parts * SPLIT_GRANULE) * SPLIT_GRANULE
    left = ir.move_axis(_in_pieces(a, a.ndim - 1, length), -2, -3)
    wide = FLOAT32 if a.dtype in HALVES else a.dtype
    sums = ops.matmul(left, _in_pieces(b, b.ndim - 2, length), dtype=wide, precision=precision)
    return ir.astype(ops.reduce(sums, combine=ops.add, axes=(a.ndim - 2,)), dtype)


def _ragged_sides(a: Value, b: Value) -> list[bool]:
    """Whether the rows, the columns and the depth of a product have run-time lengths."""
    sides = (a, a.ndim - 2), (b, b.ndim - 1), (a, a.ndim - 1)
    return [cut_length(*side) is not None for side in sides]


def _is_slow_operand(block: Block, product: Node, x: Value) -> bool:
    """Whether a generated product is the quicker for having `x` stored first, as rows."""
    (a, b), term = product.inputs, block.term(x)
    if x.dtype == FLOAT64:
        return costs.work(GPU, term) > MAX_DOUBLE_OPERAND_WORK
    # Without tensor cores, columns that lie along the depth take twice as long.
    is_plain = x.dtype == FLOAT32 and not product.attrs["precision"]
    is_turned = costs.is_contiguous_across(costs.loads(term), *axis_variables(x.shape)[-2:])
    return x is b and is_plain and is_turned and a.shape[-2] > MIN_TURNING_ROWS


def _lower_product(block: Block, node: Node) -> list[Term]:
    """A ragged product is split here, as its parts share whatever depth a call has."""
    a, b = node.inputs
    space, parts, (down, across, deep) = _tiles(a, b), 1, _ragged_sides(a, b)
    if (user := block.last_user(node.outputs[0])) and user.op is ops.where:
        # In a gradient it may be only the result that is masked.
        down |= cut_length(user.outputs[0], a.ndim - 2) is not None
    if down or across or deep:
        # A ragged axis may be only half full, and the GPU must be busy even then.
        least = Tiles(space.batches, space.rows >> down, space.columns >> across)
        parts = ragged_split(least, a.shape[-1] >> deep, a.dtype, node.attrs["precision"])
        for x in (x for x in (a, b) if _is_slow_operand(block, node, x)):
            block.buffer(x)
    return [reductions.matmul(block, a, b, parts=parts, **node.attrs)]


@rewrites(ops.scan)
def _split_scan(x: Value, *, combine: Op, axis: int) -> Replacement:
    length = x.shape[axis]
    if length <= MAX_UNSPLIT_ROW or not 0 < x.type.size < PROCESSORS * length:
        return None
    # The padding comes last, so it reaches no result that is kept.
    pieces = _in_pieces(ir.astype(x, FLOAT32) if x.dtype in HALVES else x, axis, SCAN_PIECE)
    count = pieces.shape[axis]
    totals = ops.scan(continued(pieces, combine, (axis + 1,)), combine=combine, axis=axis)
    first = Type(totals.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    start = ir.full(first, ops.neutral(combine, totals.dtype))
    before = ops.concatenate(start, ir.slice_axis(totals, axis, 0, count - 1), axis=axis)
    before = ir.reshape_to(before, (*x.shape[:axis], count, 1, *x.shape[axis + 1 :]))
    scanned = combine(before, ops.scan(pieces, combine=combine, axis=axis + 1))
    joined = ir.reshape_to(scanned, (*x.shape[:axis], count * SCAN_PIECE, *x.shape[axis + 1 :]))
    return ir.astype(ir.slice_axis(joined, axis, 0, length), x.dtype)


@rewrites(ops.scatter)
def _fit_atomics(
    x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    """Atomics take 32 or 64 bits, do not multiply, and do not order NaNs."""
    if unique or not combine:
        return None

    def scatter(x: Value, new: Value) -> Value:
        return ops.scatter(x, new, *indices, combine=combine, unique=False)

    count = indices[0].type.size
    if count <= 1:
        return ops.scatter(x, new, *indices, combine=combine, unique=True)
    if combine is ops.multiply:
        return _one_at_a_time(x, new, indices, combine)
    if x.dtype.itemsize < INT32.itemsize:
        wide = FLOAT32 if x.dtype in HALVES else INT32
        return ir.astype(scatter(ir.astype(x, wide), ir.astype(new, wide)), x.dtype)
    if kind(x.dtype) == "f" and combine is not ops.add:
        keys = (ordered(y, nan_first=combine is ops.minimum) for y in (x, new))
        return from_ordered(scatter(*keys), x.dtype)
    return None


@rewrites(ops.scatter)
def _spread_atomics(
    x: Value, new: Value, *indices: Value, combine: Op | None, unique: bool
) -> Replacement:
    """Neighbouring updates go to different copies of a small table, which are then combined."""
    room = min(SPREAD_ELEMENTS, new.type.size // UPDATES_EACH)
    copies = min(room // max(x.type.size, 1), indices[0].type.size)
    if unique or not combine or copies < MIN_COPIES or new.type.size < MIN_UPDATES:
        return None
    copy = ir.reshape_to(ops.iota(size=indices[0].type.size), indices[0].shape) % copies
    blank = ir.full(Type(x.dtype, (copies, *x.shape)), ops.neutral(combine, x.dtype))
    tables = ops.scatter(blank, new, copy, *indices, combine=combine, unique=False)
    change = ops.reduce(tables, combine=combine, axes=(0,))
    if combine is ops.add and kind(x.dtype) == "f":  # A reduction never gives minus zero.
        is_signed = ops.bitcast(tables, dtype=np.dtype(f"i{x.dtype.itemsize}")) < 0
        all_signed = ops.reduce(is_signed, combine=ops.bitwise_and, axes=(0,))
        change = ops.where(all_signed, -ops.absolute(change), change)
    return combine(x, change)


def _one_at_a_time(x: Value, new: Value, indices: tuple[Value, ...], combine: Op) -> Value:
    count = indices[0].type.size
    rows = [ir.reshape_to(y, (count, *y.shape[indices[0].ndim :])) for y in (new, *indices)]

    def step(trip: Value, x: Value) -> list[Value]:
        return [ops.scatter(x, *(ops.gather(y, trip) for y in rows), combine=combine, unique=True)]

    return ir.repeat(count, step, [x])[0]
