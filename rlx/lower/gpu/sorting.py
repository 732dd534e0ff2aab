"""Sorting with reductions, gathers and scatters: each element works out its own rank.

Short runs are ranked by counting the smaller elements. Pairs of sorted runs are then merged, an
element finding its place in the other run by binary search.
"""

from __future__ import annotations

import numpy as np

from rlx import ir
from rlx.ir import Type, Value, ops
from rlx.ir.types import FLOAT32, HALVES, INT32, INT64, kind, limits
from rlx.passes.rewrite import Replacement, rewrites

#: Counting takes this many comparisons an element, about what the merges that it saves would.
RUN = 128


def ordered(x: Value, *, nan_first: bool = False) -> Value:
    """Integers in the same order as the floats `x`, with NaNs at one end."""
    bits = ops.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
    least, greatest = limits(bits.dtype)
    return ops.where(ops.not_equal(x, x), least if nan_first else greatest, _mirror(bits))


def from_ordered(keys: Value, dtype: np.dtype) -> Value:
    return ops.bitcast(_mirror(keys), dtype=dtype)


def _mirror(bits: Value) -> Value:
    """Reverse the order of the negative numbers."""
    return ops.where(bits < 0, bits ^ limits(bits.dtype)[1], bits)


def _keys(x: Value) -> Value:
    if kind(x.dtype) != "f":
        return ir.astype(x, INT32) if x.dtype.itemsize < INT32.itemsize else x
    x = ir.astype(x, FLOAT32) if x.dtype in HALVES else x
    return ordered(ops.where(ops.equal(x, 0), 0, x))


@rewrites(ops.argsort)
def sort_by_ranks(x: Value) -> Replacement:
    length = x.shape[-1]
    if length <= 1 or not x.type.size:
        return ir.zeros(Type(INT64, x.shape))
    shape = (x.type.size // length, length)
    row, column = ir.positions(shape, 0), ir.positions(shape, 1)

    def moved(values: Value, ranks: Value) -> Value:
        return ops.scatter(ir.zeros(values.type), values, row, ranks, combine=None, unique=True)

    keys, order = ir.reshape_to(_keys(x), shape), column
    ranks, run = _rank_in_runs(keys, min(RUN, length)), RUN
    while run < length:
        keys, order = moved(keys, ranks), moved(order, ranks)
        ranks, run = _rank_in_pairs(keys, run), 2 * run
    return ir.reshape_to(moved(order, ranks), x.shape)


def _rank_in_runs(keys: Value, run: int) -> Value:
    """The place of each element once every `run` neighbours are sorted."""
    shape = (*keys.shape, run)
    column = ir.positions(shape, 1)
    other = column // run * run + ir.positions(shape, 2)
    mine = ir.reshape_to(keys, (*keys.shape, 1))
    theirs = ops.gather(keys, ir.positions(shape, 0), other)
    before = ops.where(other < column, theirs <= mine, theirs < mine) & (other < keys.shape[1])
    count = ops.reduce(ir.astype(before, INT32), combine=ops.add, axes=(2,))
    return ir.positions(keys.shape, 1) // run * run + ir.astype(count, INT64)


def _rank_in_pairs(keys: Value, run: int) -> Value:
    """The place of each element once each pair of sorted runs is merged."""
    row, column = ir.positions(keys.shape, 0), ir.positions(keys.shape, 1)
    pair = column // (2 * run) * (2 * run)
    is_second = column - pair >= run
    start = ops.where(is_second, pair, pair + run)
    end = ops.minimum(start + run, keys.shape[1])
    found = start
    for bit in reversed(range(run.bit_length())):
        probe = found + (1 << bit)
        theirs = ops.gather(keys, row, probe - 1)
        before = ops.where(is_second, theirs <= keys, theirs < keys)
        found = ops.where(before & (probe <= end), probe, found)
    return pair + column % run + (found - start)
