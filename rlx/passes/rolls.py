"""Finding `np.roll`, and its gradient, among the blocks that they are spelled with.

For a backend that computes indices, a roll is then one load, where it was a choice among several.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rlx import ir
from rlx.ir import Op, Value, integers, ops
from rlx.passes.rewrite import Replacement, rewrites, rewrites_any
from rlx.passes.views import is_at


def _is_block(x: Value, *, overhang: bool) -> bool:
    return x.op is ops.window and x.attrs["overhang"] == overhang and set(x.attrs["steps"]) == {1}


@rewrites(ops.concatenate)
def _gather_roll(*parts: Value, axis: int) -> Replacement:
    """The end of a block, and then its beginning."""
    if len(parts) != 2 or not all(_is_block(x, overhang=False) for x in parts):
        return None
    (base, *ends), (other, *starts) = (x.inputs for x in parts)
    end, start = ir.uniform(ends.pop(axis)), ir.uniform(starts[axis])
    shift, length = parts[1].shape[axis], sum(x.shape[axis] for x in parts)
    is_level = all(map(integers.same, ends, starts[:axis] + starts[axis + 1 :]))
    if base is not other or not is_level or start is None or end != start + shift:
        return None
    if not 0 <= start <= base.shape[axis] - length:
        return None
    shape = (*parts[0].shape[:axis], length, *parts[0].shape[axis + 1 :])
    if shape != base.shape:
        base = ops.window(base, *starts, shape=shape, steps=(1,) * len(shape), overhang=False)
    indices = [ir.positions(shape[: axis + 1], i) for i in range(axis)]
    moved = (ops.iota(size=length) + shift) % length
    return ops.gather(base, *indices, ir.broadcast_to(moved, shape[: axis + 1]))


class _Addition(NamedTuple):
    """`block` added to `total`, or to zeros, from `starts` on."""

    total: Value | None
    block: Value
    starts: list[Any]
    is_padded: bool


def _addition(
    op: Op | None, operands: tuple[Value, ...], attrs: dict[str, Any]
) -> _Addition | None:
    if op is ops.add and _is_block(padded := operands[1], overhang=True):
        found = _addition(padded.op, padded.inputs, padded.attrs)
        return found and found._replace(total=operands[0])
    if op not in (ops.window, ops.update) or set(attrs["steps"]) != {1}:
        return None
    starts: list[Any] = [ir.uniform(x) for x in operands[1 + (op is ops.update) :]]
    if any(x is None for x in starts) or attrs["overhang"] != (op is ops.window):
        return None
    if op is ops.window:
        return _Addition(None, operands[0], [-x for x in starts], True)
    total, new, *places = operands
    if ir.uniform(total) == 0:
        return _Addition(None, new, starts, False)
    if new.op is ops.add and is_at(new.inputs[0], ops.window, places, new.shape, **attrs):
        return (
            _Addition(total, new.inputs[1], starts, False)
            if new.inputs[0].inputs[0] is total
            else None
        )
    return None


@rewrites_any(lambda op: op in (ops.add, ops.update))
def _join_additions(op: Op, *operands: Value, **attrs: Any) -> Replacement:
    """The two halves of a roll's gradient, of which the larger was padded, are added as one.

    That spares adding the zeros of the padding, which changes at most the sign of a zero.
    """
    last = _addition(op, operands, attrs)
    if not (last and last.total):
        return None
    first, shape = _addition(last.total.op, last.total.inputs, last.total.attrs), last.total.shape
    if not (first and (first.is_padded or last.is_padded)):
        return None
    low, high = sorted((first, last), key=lambda x: sum(x.starts))
    axes = [axis for axis, start in enumerate(high.starts) if start]
    if len(axes) != 1 or any(low.starts) or not 0 < high.starts[axes[0]] < shape[axes[0]]:
        return None
    (axis,), cut = axes, high.starts[axes[0]]
    for part, size in ((low, cut), (high, shape[axis] - cut)):
        if part.block.shape != (*shape[:axis], size, *shape[axis + 1 :]):
            return None
    joined = ops.concatenate(low.block, high.block, axis=axis)
    return first.total + joined if first.total else joined


#: To be applied repeatedly.
RULES = _gather_roll, _join_additions
