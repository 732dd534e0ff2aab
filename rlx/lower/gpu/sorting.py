"""Sorts, as what the program needs of them: the order, the values, one end, or a few places.

A graph has only `argsort`. Its keys become integers here, for `merge_sort.sort_rows`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlx import ir
from rlx.ir import Constant, Graph, Node, Type, Value, ops
from rlx.ir.types import FLOAT32, HALVES, INT32, INT64, kind, limits
from rlx.lower.gpu.merge_sort import sort_rows
from rlx.lower.nests.spaces import ceiling_divide, power_of_two
from rlx.passes.axes import cut_length, sorted_axis, source_axes, underneath
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import reemit

#: Rows this short are ranked by counting, which fuses with other work.
MAX_COUNTED = 32
#: From this many elements on, it pays to sort values without their places.
MIN_BARE_SORT = 1 << 16
#: One end of a row is found without sorting the row, if that is this long, and this much longer.
MIN_PRUNED_ROW, MIN_PRUNING = 1024, 64
#: This many places of the sorted rows are found by selection, in rows and arrays this large.
MAX_SELECTED, MIN_SELECTED_ROW, MIN_SELECTION = (
    6,
    4096,
    1 << 21,
)
#: The bits of a key that each pass of a selection finds.
DIGIT_BITS = 2

Users = Mapping[Value, Sequence[Node | None]]


def with_sorts(graph: Graph) -> Graph:
    """`graph` without `argsort`."""
    sorts = [node.outputs[0] for node in graph.walk() if node.op is ops.argsort]
    if not sorts:
        return graph
    users = _users(graph)
    needed = {order: _needed(order, order.ndim - 1, users) for order in sorts}
    ends = {order: end for order in sorts if (end := _end(needed[order], order.shape[-1]))}
    bare = {node: order for order in sorts if order not in ends for node in _bare(order, users)}

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in bare:
            axis = sorted_axis(node.inputs[0], node.inputs[1:]) or 0
            x = ir.move_axis(inputs[0], axis, -1)
            values = _values(_as_matrix(x), _sorted_from(x), needed[bare[node]])
            return [ir.move_axis(ir.reshape_to(values, x.shape), -1, axis)]
        if node.op is not ops.argsort:
            return reemit(node, inputs, visit)
        (x,), (order,) = inputs, node.outputs
        if x.shape[-1] <= 1 or not x.type.size:
            return [ir.zeros(order.type)]
        keys = _as_matrix(_keys(x))
        found = _order_at_end(keys, ends[order]) if order in ends else _order(keys, _sorted_from(x))
        return [ir.reshape_to(found, x.shape)]

    rebuilt = ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)
    return eliminate_dead_code(rebuilt)


def _as_matrix(x: Value) -> Value:
    return ir.reshape_to(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _sorted_from(x: Value) -> Value | None:
    """The length of ragged rows, if their padding has been made to sort last."""
    filled, _ = underneath(x, x.ndim - 1)
    fill = ir.uniform(filled.inputs[2]) if filled.op is ops.where else None
    if fill is None or not (fill != fill if kind(x.dtype) == "f" else fill == limits(x.dtype)[1]):
        return None
    return cut_length(x, x.ndim - 1)


def _sorted(end: Value | None, *words: Value) -> Sequence[Value]:
    return sort_rows.bind(end or ir.index(words[0].shape[1]), *words)


# What the program needs


def _users(graph: Graph) -> Users:
    """The nodes that use each value. None stands for the end of its graph."""
    users: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for inner in (graph, *(x for node in graph.walk() for x in node.subgraphs.values())):
        for node in (*inner.nodes, None):
            for x in dict.fromkeys(node.inputs if node else inner.outputs):
                users[x].append(node)
    return users


def _rearranges(node: Node) -> bool:
    return node.op in (ops.permute, ops.reshape) and source_axes(node.outputs[0]) is not None


def _sorts(node: Node, order: Value) -> bool:
    """Whether `node` gives the sorted values from their `order`."""
    axis = sorted_axis(node.inputs[0], node.inputs[1:]) if node.op is ops.gather else None
    return axis is not None and node.inputs[1 + axis] is order is not node.inputs[0]


def _needed(x: Value, axis: int, users: Users) -> list[range]:
    """The places along an axis of `x` that reach any result."""
    found, whole = [], range(x.shape[axis])
    for node in users[x] if len(whole) > 1 else [None]:
        if node and _sorts(node, x):
            found += _needed(node.outputs[0], axis, users)
        elif node and _rearranges(node):
            (y,) = node.outputs
            found += _needed(y, (source_axes(y) or []).index(axis), users)
        else:
            found += (node and x not in node.inputs[1:] and _read(node, axis)) or [whole]
    return found


def _read(node: Node, axis: int) -> list[range] | None:
    """The places along an axis that a window or a gather reads, if they are fixed."""
    if node.op not in (ops.window, ops.gather) or axis >= len(node.inputs) - 1:
        return None
    length, index = node.inputs[0].shape[axis], node.inputs[1 + axis]
    index = index.inputs[0] if index.op is ops.broadcast else index
    if not isinstance(index, Constant) or node.attrs.get("overhang") or 0 in node.outputs[0].shape:
        return None
    if node.op is ops.gather:
        return [range(i, i + 1) for i in np.unique(np.clip(index.array, 0, length - 1)).tolist()]
    size, step = node.attrs["shape"][axis], node.attrs["steps"][axis]
    first = int(np.clip(index.array, *ops.start_limits(length, size, step)))
    low, high = sorted((first, first + (size - 1) * step))
    return [range(low, high + 1)]


def _end(needed: Sequence[range], length: int) -> range | None:
    """A short end of a row that holds all that is needed, if there is one."""
    first = range(max((x.stop for x in needed), default=length))
    last = range(min((x.start for x in needed), default=0), length)
    end = min(first, last, key=len)
    return end if _can_prune(length, len(end)) else None


def _can_prune(length: int, count: int) -> bool:
    return length >= max(MIN_PRUNED_ROW, MIN_PRUNING * count)


def _bare(order: Value, users: Users) -> list[Node]:
    """The gathers that give the sorted values, if nothing else uses their `order`."""
    if order.type.size < MIN_BARE_SORT or order.shape[-1] <= MAX_COUNTED:
        return []
    pending, found = [order], []
    for x in pending:
        for node in users[x]:
            if node and _rearranges(node):
                pending += node.outputs
            elif node and _sorts(node, x):
                found.append(node)
            else:
                return []
    return found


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


def _values(x: Value, end: Value | None, needed: Sequence[range]) -> Value:
    """The sorted rows, at least where they are `needed`."""
    is_large = x.shape[1] >= MIN_SELECTED_ROW and x.type.size >= MIN_SELECTION
    if not is_large or sum(map(len, set(needed))) > MAX_SELECTED:
        (keys,) = _sorted(end, _keys(x))
        values = _before(end, _from_keys(keys, x.dtype), ir.unspecified(x.type))
        return _before(end, _restored(values, x, end, lambda places: places), x)
    ranks = sorted({rank for part in needed for rank in part})

    def slot(places: Value) -> Value:
        found: Value = ir.index(-1)
        for i, rank in enumerate(ranks):
            found = ops.where(ops.equal(places, rank), i, found)
        return found

    values = _restored(_from_keys(_select(_keys(x), ranks), x.dtype), x, end, slot)
    return _before(end, _take(values, slot(ir.positions(x.shape, 1))), x)


def _before(end: Value | None, x: Value, beyond: Value) -> Value:
    return ops.where(ir.positions(x.shape, 1) < end, x, beyond) if end else x


def _restored(values: Value, x: Value, end: Value | None, slot: Callable[[Value], Value]) -> Value:
    """`values` with what their keys have lost: the signs of zeros, and the bits of NaNs.

    Few arrays have any to lose. `slot` says where `values` holds each place of the sorted `x`.
    """
    if kind(x.dtype) != "f":
        return values

    def restore() -> list[Value]:
        places = ir.zeros(Type(INT64, x.shape))
        for is_alike, before in ((ops.equal(x, 0), x < 0), (ops.not_equal(x, x), ops.equal(x, x))):
            turn = ops.scan(_ones(is_alike), combine=ops.add, axis=1)
            places = ops.where(is_alike, _count(before) + ir.astype(turn, INT64), places)
        where = ir.positions(x.shape, 0), slot(places - 1)
        return [ops.scatter(values, x, *where, combine=None, unique=True)]

    bits = np.dtype(f"i{x.dtype.itemsize}")
    given, kept = (ops.bitcast(y, dtype=bits) for y in (x, _from_keys(_keys(x), x.dtype)))
    is_lost = _before(end, ops.not_equal(given, kept), ir.FALSE)
    has_lost = ops.reduce(is_lost, combine=ops.bitwise_or, axes=(0, 1))
    return ir.cond(has_lost, restore, lambda: [values])[0]


def _select(keys: Value, ranks: Sequence[int]) -> Value:
    """The keys that would be at some places of the sorted rows, found a digit at a time."""
    bits = 8 * keys.dtype.itemsize

    def find_digit(trip: Value, *floors: Value) -> list[Value]:
        unit = ops.left_shift(1, ir.astype(bits - DIGIT_BITS * (trip + 1), keys.dtype))
        found = list(floors)
        for digit in range(1, 1 << DIGIT_BITS):
            for i, rank in enumerate(ranks):
                guess = floors[i] + unit * digit
                found[i] = ops.where(_count(keys < guess) <= rank, guess, found[i])
        return found

    least = ir.full(Type(keys.dtype, (keys.shape[0], 1)), limits(keys.dtype)[0])
    return ops.concatenate(*ir.repeat(bits // DIGIT_BITS, find_digit, [least] * len(ranks)), axis=1)


def _order_at_end(keys: Value, end: range) -> Value:
    """The order at one `end`. The greatest keys are the least of their reversed complement."""

    def reverse(x: Value) -> Value:
        return ir.slice_axis(x, 1, x.shape[1] - 1, x.shape[1], -1)

    if end.start:
        found = keys.shape[1] - 1 - reverse(_least(~reverse(keys), len(end)))
    else:
        found = _least(keys, len(end))
    corner = ir.index(0), ir.index(-end.start)
    return ops.window(found, *corner, shape=keys.shape, steps=(1, 1), overhang=True)


def _least(keys: Value, count: int) -> Value:
    """The first `count` of the order. They lie in as many groups: those with the least minima."""
    rows, length = keys.shape
    if not _can_prune(length, count):
        return ir.slice_axis(_order(keys), 1, 0, count)
    size = power_of_two(math.isqrt(length // count))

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
