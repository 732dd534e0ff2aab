"""Sorts, as what the program needs of them: the order, the values, one end, or a few places.

A graph has only `argsort`. Its keys become integers here, for `merge_sort.sort_rows`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Constant, Graph, Node, Type, Value, ops
from rlx.ir.types import FLOAT32, HALVES, INT32, INT64, Shape, kind, limits
from rlx.lower.gpu.merge_sort import sort_rows
from rlx.lower.gpu.sort_needs import (
    MAX_SELECTED,
    Needed,
    bare_gathers,
    can_prune,
    end_needed,
    places_needed,
    users_in,
)
from rlx.lower.nests.spaces import ceiling_divide, power_of_two
from rlx.passes.axes import sorted_axis, sorted_length, underneath
from rlx.passes.corners import within
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import reemit

#: Rows this short are ranked by counting, which fuses with other work.
MAX_COUNTED = 32
#: From this many elements on, it pays to sort values without their places.
MIN_BARE_SORT = 1 << 16
#: Places are found by selection only in rows and arrays this large.
MIN_SELECTED_ROW, MIN_SELECTION = 4096, 1 << 21
#: The bits of a key that each pass of a selection finds.
DIGIT_BITS = 2
#: How many ops may lie between a run-time place and what is known when its sort begins.
MAX_LOOKAHEAD = 32
_BEFORE_SORTS = (ops.broadcast, ops.reshape, ops.reduce)


def with_sorts(graph: Graph) -> Graph:
    """`graph` without `argsort`."""
    sorts = [node.outputs[0] for node in graph.walk() if node.op is ops.argsort]
    if not sorts:
        return graph
    users = users_in(graph)
    needed = {x: places_needed(x, x.ndim - 1, users, _end(x.inputs[0])) for x in sorts}
    ends = {order: end for order in sorts if (end := end_needed(needed[order], order.shape[-1]))}
    large = (x for x in sorts if x.type.size >= MIN_BARE_SORT and x.shape[-1] > MAX_COUNTED)
    bare = {node: x for x in large if x not in ends for node in bare_gathers(x, users)}

    def visit(known: dict[Value, Value], node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """`known` has what the values of the same graph have become so far."""
        known.update(zip(node.inputs, inputs))
        if node in bare:
            axis = sorted_axis(node.inputs[0], node.inputs[1:]) or 0
            x = ir.move_axis(inputs[0], axis, -1)
            values = _values(_rows(inputs[0], axis), _ranks(needed[bare[node]], known))
            return [ir.move_axis(ir.reshape_to(values, x.shape), -1, axis)]
        if node.op is not ops.argsort:
            return reemit(node, inputs, functools.partial(visit, {}))
        (x,), (order,) = inputs, node.outputs
        if x.shape[-1] <= 1 or not x.type.size:
            return [ir.zeros(order.type)]
        keys, end = _as_matrix(_keys(x)), _end(x)
        found = _order_at_end(keys, ends[order], end) if order in ends else _order(keys, end)
        return [ir.reshape_to(found, x.shape)]

    def rebuilt(*inputs: Value) -> list[Value]:
        return ir.inline(graph, inputs, functools.partial(visit, {}))

    return eliminate_dead_code(ir.build(rebuilt, graph.inputs, graph.name))


class _Rows(NamedTuple):
    """A matrix. If its rows are ragged, `fill`, which sorts last, takes over from their `end`."""

    given: Value
    end: Value | None = None
    fill: Value = ir.FALSE

    def then(self, x: Value, beyond: Value) -> Value:
        return within({1: self.end}, x, beyond) if self.end else x


def _rows(x: Value, axis: int) -> _Rows:
    if end := sorted_length(x, axis):
        fill = ir.constant(ops.sorts_last(x.dtype), x.dtype)
        return _Rows(_as_matrix(ir.move_axis(x.inputs[1], axis, -1)), end, fill)
    return _Rows(_as_matrix(ir.move_axis(x, axis, -1)))


def _end(x: Value) -> Value | None:
    """The length of the rows that `x` has for a sort, if they are ragged."""
    return sorted_length(*underneath(x, x.ndim - 1))


def _as_matrix(x: Value) -> Value:
    return ir.reshape_to(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _ranks(needed: Needed, known: Mapping[Value, Value]) -> list[Value] | None:
    """The places that are `needed`, if they are few, and can be worked out before the sort."""

    @functools.cache
    def early(x: Value, depth: int) -> Value | None:
        if x in known or isinstance(x, Constant):
            return known.get(x, x)
        if not (x.node and depth and (x.node.op.pointwise or x.op in _BEFORE_SORTS)):
            return None
        inputs = [*filter(None, (early(y, depth - 1) for y in x.inputs))]
        return ir.copy_node(x.node, inputs)[0] if len(inputs) == len(x.inputs) else None

    if sum(len(x) if isinstance(x, range) else x.type.size for x in {*needed}) > MAX_SELECTED:
        return None
    if any(isinstance(x, range) and x.start < 0 for x in needed):
        return None
    ranks: list[Value] = []
    for part in dict.fromkeys(needed):
        if isinstance(part, range):
            ranks += map(ir.index, part)
        elif places := early(part, MAX_LOOKAHEAD):
            places = ir.reshape_to(places, (places.type.size,))
            ranks += (ops.gather(places, ir.index(i)) for i in range(places.type.size))
        else:
            return None
    return ranks


def _sorted(end: Value | None, *words: Value) -> Sequence[Value]:
    return sort_rows.bind(end or ir.index(words[0].shape[1]), *words)


# Keys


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
    """Signed integers of 32 or 64 bits that sort as `x` does."""
    if kind(x.dtype) == "f":
        x = ir.astype(x, FLOAT32) if x.dtype in HALVES else x
        return ordered(ops.where(ops.equal(x, 0), 0, x))
    if x.dtype.itemsize < INT32.itemsize:
        return ir.astype(x, INT32)
    if kind(x.dtype) == "i":
        return x
    signed = np.dtype(f"i{x.dtype.itemsize}")
    return ops.bitcast(x, dtype=signed) ^ limits(signed)[0]


def _from_keys(keys: Value, dtype: np.dtype) -> Value:
    if kind(dtype) == "f":
        return ir.astype(from_ordered(keys, np.dtype(f"f{keys.dtype.itemsize}")), dtype)
    is_shifted = kind(dtype) == "u" and dtype.itemsize == keys.dtype.itemsize
    if is_shifted:
        return ops.bitcast(keys ^ limits(keys.dtype)[0], dtype=dtype)
    return ir.astype(keys, dtype)


# Sorting the rows of a matrix of keys


def _take(x: Value, columns: Value) -> Value:
    return ops.gather(x, ir.positions(columns.shape, 0), columns)


def _ones(mask: Value) -> Value:
    return ir.astype(mask, INT32 if mask.shape[-1] <= limits(INT32)[1] else INT64)


def _count(mask: Value) -> Value:
    """How many are true in each row, with the last axis kept."""
    count = ops.reduce(_ones(mask), combine=ops.add, axes=(mask.ndim - 1,))
    return ir.astype(ir.reshape_to(count, (*count.shape, 1)), INT64)


def _order(keys: Value, end: Value | None = None) -> Value:
    """A key with its place is unlike any other, which makes the order stable."""
    (rows, length), column = keys.shape, ir.positions(keys.shape, 1)
    if length <= MAX_COUNTED:
        mine, theirs = (ir.reshape_to(keys, x) for x in ((rows, length, 1), (rows, 1, length)))
        is_earlier = ir.positions((length, length), 1) < ir.positions((length, length), 0)
        ranks = _count(ops.where(is_earlier, theirs <= mine, theirs < mine))
        places = ir.positions(keys.shape, 0), ir.reshape_to(ranks, keys.shape)
        return ops.scatter(ir.zeros(column.type), column, *places, combine=None, unique=True)
    if length > limits(INT32)[1]:
        return _sorted(end, keys, column)[1]
    if keys.dtype == INT32:
        return _sorted(end, (ir.astype(keys, INT64) << 32) | column)[0] & 0xFFFFFFFF
    return ir.astype(_sorted(end, keys, ir.astype(column, INT32))[1], INT64)


def _values(rows: _Rows, ranks: Sequence[Value] | None) -> Value:
    """The sorted rows, at least at their `ranks` if those are given."""
    x = rows.given
    if not ranks or x.shape[1] < MIN_SELECTED_ROW or x.type.size < MIN_SELECTION:
        (keys,) = _sorted(rows.end, _keys(rows.then(x, rows.fill)))
        values = rows.then(_from_keys(keys, x.dtype), ir.unspecified(x.type))
        return rows.then(_restored(values, rows, lambda places: places), rows.fill)
    inside = [ops.minimum(ops.maximum(rank, 0), x.shape[1] - 1) for rank in ranks]

    def slot(places: Value) -> Value:
        found: Value = ir.index(-1)
        for i, rank in enumerate(inside):
            found = ops.where(ops.equal(places, rank), i, found)
        return found

    values = _restored(_from_keys(_select(rows, inside), x.dtype), rows, slot)
    return rows.then(_take(values, slot(ir.positions(x.shape, 1))), rows.fill)


def _restored(values: Value, rows: _Rows, slot: Callable[[Value], Value]) -> Value:
    """`values` with what their keys have lost: the signs of zeros, and the bits of NaNs.

    Few arrays have any to lose. `slot` says where `values` holds each place of the sorted `rows`.
    """
    if kind(values.dtype) != "f":
        return values

    def restore() -> list[Value]:
        x, places = rows.then(rows.given, rows.fill), ir.zeros(Type(INT64, rows.given.shape))
        for is_alike, before in ((ops.equal(x, 0), x < 0), (ops.not_equal(x, x), ops.equal(x, x))):
            turn = ops.scan(_ones(is_alike), combine=ops.add, axis=1)
            places = ops.where(is_alike, _count(before) + ir.astype(turn, INT64), places)
        where = ir.positions(x.shape, 0), slot(places - 1)
        return [ops.scatter(values, x, *where, combine=None, unique=True)]

    x, bits = rows.given, np.dtype(f"i{values.dtype.itemsize}")
    given, kept = (ops.bitcast(y, dtype=bits) for y in (x, _from_keys(_keys(x), x.dtype)))
    is_lost = rows.then(ops.not_equal(given, kept), ir.FALSE)
    has_lost = ops.reduce(is_lost, combine=ops.bitwise_or, axes=(0, 1))
    return ir.cond(has_lost, restore, lambda: [values])[0]


def _select(rows: _Rows, ranks: Sequence[Value]) -> Value:
    """The keys that would be at some places of the sorted rows, found a digit at a time."""
    keys = _keys(rows.given)
    keys, bits = rows.then(keys, ir.unspecified(keys.type)), 8 * keys.dtype.itemsize

    def find_digit(trip: Value, *floors: Value) -> list[Value]:
        unit = ops.left_shift(1, ir.astype(bits - DIGIT_BITS * (trip + 1), keys.dtype))
        found = list(floors)
        for digit in range(1, 1 << DIGIT_BITS):
            for i, rank in enumerate(ranks):
                guess = floors[i] + unit * digit
                count = _count(rows.then(keys < guess, ir.FALSE))
                found[i] = ops.where(count <= rank, guess, found[i])
        return found

    least = ir.full(Type(keys.dtype, (keys.shape[0], 1)), limits(keys.dtype)[0])
    return ops.concatenate(*ir.repeat(bits // DIGIT_BITS, find_digit, [least] * len(ranks)), axis=1)


def _order_at_end(keys: Value, end: range, length: Value | None) -> Value:
    """The order at one `end`. The greatest keys are the least of their reversed complement."""

    def moved(x: Value, start: Value | int, shape: Shape, step: int = 1) -> Value:
        return ops.window(
            x, ir.index(0), ir.index(start), shape=shape, steps=(1, step), overhang=True
        )

    if not end.start:
        return moved(_least(keys, len(end)), 0, keys.shape)
    size: Value | int = length if length and end.start < 0 else keys.shape[1]
    turned = ~moved(keys, size - 1, keys.shape, -1)
    if isinstance(size, Value):
        turned = within({1: size}, turned, limits(keys.dtype)[1])
    return moved(size - 1 - _least(turned, len(end)), size - 1, keys.shape, -1)


def _least(keys: Value, count: int) -> Value:
    """The first `count` of the order. They lie in as many groups: those with the least minima."""
    rows, length = keys.shape
    if not can_prune(length, count):
        return ir.slice_axis(_order(keys), 1, 0, count)
    size = power_of_two(math.isqrt(length // count // 2))  # So that both sorts are about as long.

    def padded(columns: Value) -> Value:
        return ops.where(columns < length, _take(keys, columns), limits(keys.dtype)[1])

    shape = rows, ceiling_divide(length, size), size
    groups = padded(ir.positions(shape, 1) * size + ir.positions(shape, 2))
    chosen = _least(ops.reduce(groups, combine=ops.minimum, axes=(2,)), count)
    # In their old order, so that ties still go to the earlier place.
    chosen = _sorted(None, chosen)[0] if count > 1 else chosen
    columns = ir.reshape_to(chosen, (rows, count, 1)) * size + ops.iota(size=size)
    columns = ir.reshape_to(columns, (rows, count * size))
    return _take(columns, ir.slice_axis(_order(padded(columns)), 1, 0, count))
