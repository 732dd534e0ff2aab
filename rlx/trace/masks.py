"""Work on `x[mask]` without moving the selected elements together.

What is computed element by element from the selections of one mask can as well be computed in
place, for all elements. A reduction or a store through that mask then needs only a select.
"""

from __future__ import annotations

from rlx import ir
from rlx.ir import ops
from rlx.trace.dims import Dim, Extent

#: How far back an expression is followed; Python's stack is shallow.
_DEPTH = 100


def note_mask(count: Dim, flags: ir.Value) -> None:
    """Record that `count` is the number of true elements in the flat array `flags`."""
    if isinstance(count, Extent) and count.bound == flags.shape[0]:
        count.length.cache["flags"] = flags


def flags_of(dim: Dim) -> ir.Value | None:
    return dim.length.cache.get("flags") if isinstance(dim, Extent) else None


def note_selection(selected: ir.Value, source: ir.Value, count: Dim) -> None:
    """Record that the rows of `selected` are those that a mask picks from `source`."""
    if flags_of(count) is not None and source.type.size == selected.type.size:
        selected.cache["selection"] = count, source


def in_place(value: ir.Value, count: Dim) -> ir.Value | None:
    """`value`, whose first axis is `count`, with each row back where the mask took it from.

    The other rows hold anything, and a test for padding becomes the mask. None if that fails.
    """
    if (flags := flags_of(count)) is None or not isinstance(count, Extent):
        return None
    done: dict[ir.Value, ir.Value | None] = {}

    def spread(x: ir.Value, depth: int) -> ir.Value | None:
        if x not in done:
            done[x] = derive(x, depth - 1) if depth else None
        return done[x]

    def derive(x: ir.Value, depth: int) -> ir.Value | None:
        node, (selection, source) = x.node, x.cache.get("selection", (None, None))
        if selection == count:
            return ir.reshape_to(source, x.shape)
        if node is None:
            return None
        first = x.inputs[0] if x.inputs else x
        rows_kept = first.shape[:1] == x.shape[:1]
        if x.op is ops.broadcast and (first.ndim < x.ndim or not rows_kept):
            return x
        if x.op is ops.less and _unwrapped(x.inputs[1]) is count.length and _is_row_number(first):
            return ir.broadcast_to(
                ir.reshape_to(flags, (count.bound, *[1] * (x.ndim - 1))), x.shape
            )
        across = x.op is ops.reduce and 0 not in x.attrs["axes"]
        if node.op.pointwise or across or (x.op in (ops.broadcast, ops.reshape) and rows_kept):
            inputs = [y for operand in x.inputs if (y := spread(operand, depth)) is not None]
            return ir.copy_node(node, inputs)[0] if len(inputs) == len(x.inputs) else None
        return None

    return spread(value, _DEPTH)


def _unwrapped(x: ir.Value) -> ir.Value:
    return x.inputs[0] if x.op is ops.broadcast else x


def _is_row_number(x: ir.Value) -> bool:
    line = _unwrapped(x)
    column = line.shape == (x.shape[0], *[1] * (x.ndim - 1))
    return column and (line.inputs[0] if line.op is ops.reshape else line).op is ops.iota
