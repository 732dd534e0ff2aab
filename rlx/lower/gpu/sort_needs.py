"""What a program needs of a sort: the order or only the values, and at which places."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from rlx.ir import Constant, Graph, Node, Value, integers, ops
from rlx.passes.axes import sorted_axis, source_axes

#: One end of a row is found without sorting the row, if that is this long, and this much longer.
MIN_PRUNED_ROW, MIN_PRUNING = 1024, 64
#: This many places of the sorted rows can be found by selection.
MAX_SELECTED = 6

Users = Mapping[Value, Sequence[Node | None]]
#: Stretches of a row, and small arrays of places that only a run knows. As in Python, negative
#: places count back from the end, which is then that of a ragged row.
Needed = list[range | Value]


def users_in(graph: Graph) -> Users:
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


def places_needed(x: Value, axis: int, users: Users, end: Value | None) -> Needed:
    """The places along an axis of `x` that reach any result. A ragged one has that `end`."""
    found: Needed = []
    whole = range(x.shape[axis])
    for node in users[x] if len(whole) > 1 else [None]:
        if node and (_sorts(node, x) or (node.op is ops.where and x is not node.inputs[0])):
            found += places_needed(node.outputs[0], axis, users, end)
        elif node and _rearranges(node):
            (y,) = node.outputs
            found += places_needed(y, (source_axes(y) or []).index(axis), users, end)
        else:
            found += (node and x not in node.inputs[1:] and _read(node, axis, end)) or [whole]
    return found


def _read(node: Node, axis: int, end: Value | None) -> Needed | None:
    """The places along an axis that a window or a gather reads, if they are fixed or few."""
    if node.op not in (ops.window, ops.gather) or axis >= len(node.inputs) - 1:
        return None
    length, index = node.inputs[0].shape[axis], node.inputs[1 + axis]
    index = index.inputs[0] if index.op is ops.broadcast else index
    if node.op is ops.gather and not isinstance(index, Constant):
        return [index] if 0 < index.type.size <= MAX_SELECTED else None
    if node.attrs.get("overhang") or 0 in node.outputs[0].shape:
        return None
    if node.op is ops.gather and isinstance(index, Constant):
        return [range(i, i + 1) for i in np.unique(np.clip(index.array, 0, length - 1)).tolist()]
    size, step = node.attrs["shape"][axis], node.attrs["steps"][axis]
    low, high = sorted((0, (size - 1) * step))
    if isinstance(index, Constant):
        first = int(np.clip(index.array, *ops.start_limits(length, size, step)))
        return [range(first + low, first + high + 1)]
    if end is None or (back := integers.affine(index).plus(integers.affine(end), -1)).terms:
        return None
    shortest, longest = integers.bounds(end)
    places = range(back.offset + low, back.offset + high + 1)
    return [places] if -shortest <= places.start < places.stop <= 0 and longest <= length else None


def end_needed(needed: Needed, length: int) -> range | None:
    """A short end of a row that holds all that is needed, if there is one."""
    fixed = [x if isinstance(x, range) else range(length) for x in needed]
    if fixed and all(x.start < 0 for x in fixed):
        last = range(min(x.start for x in fixed), 0)
        return last if can_prune(length, len(last)) else None
    fixed = [x if x.start >= 0 else range(length) for x in fixed]
    first = range(max((x.stop for x in fixed), default=length))
    last = range(min((x.start for x in fixed), default=0), length)
    end = min(first, last, key=len)
    return end if can_prune(length, len(end)) else None


def can_prune(length: int, count: int) -> bool:
    return length >= max(MIN_PRUNED_ROW, MIN_PRUNING * count)


def bare_gathers(order: Value, users: Users) -> list[Node]:
    """The gathers that give the sorted values, if nothing else uses their `order`."""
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
