"""How each primitive applies to a batch.

A rule is `rule(size, *operands, **attrs)`, and its results have the batch axis first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlx import ir
from rlx.ir import Node, Op, Value, ops
from rlx.ir.types import Shape
from rlx.passes import corners
from rlx.transforms.common import align_left, insert_axes, swap


class Operand(NamedTuple):
    """A value that has a leading batch axis, or else is the same for every element."""

    value: Value
    batched: bool

    @property
    def shape(self) -> Shape:
        """The shape that one element sees."""
        return self.value.shape[self.batched :]

    def spread(self, size: int) -> Value:
        """The value with a batch axis."""
        return ir.broadcast_to(self.value, (size, *self.shape))


def batch_primitive(node: Node, size: int, operands: Sequence[Operand]) -> Sequence[Value]:
    if node.op not in BATCH_RULES and (node.op.pointwise or node.op.library):
        return ir.copy_node(node, [x.spread(size) for x in operands])
    return [BATCH_RULES[node.op](size, *operands, **node.attrs)]


def _later(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _broadcast(size: int, x: Operand, *, shape: Shape) -> Value:
    padded = insert_axes(x.value, range(1, 1 + len(shape) - len(x.shape)))
    return ir.broadcast_to(padded, (size, *shape))


def _as_rows(product: Callable[[Value], Value], a: Value) -> Value:
    """Apply a map of rows to a batch of matrices, by making one tall matrix of them."""
    size, *leading, rows, columns = a.shape
    shape, cut = (*leading, size * rows, columns), corners.zeros_from(a)
    tall = ir.reshape_to(ir.move_axis(a.inputs[1] if [*cut] == [0] else a, 0, -3), shape)
    if 0 in cut:  # The rows of a ragged batch still end at one length.
        count = ops.minimum(ops.maximum(cut[0], 0), size)  # A user's own limit may be huge.
        tall = corners.within({len(leading): count * rows}, tall, 0)
    tall = product(tall)
    return ir.move_axis(ir.reshape_to(tall, [*leading, size, rows, tall.shape[-1]]), -3, 0)


def _matmul(size: int, a: Operand, b: Operand, **attrs: Any) -> Value:
    if not b.batched:
        return _as_rows(lambda tall: ops.matmul(tall, b.value, **attrs), a.value)
    if not a.batched:
        return swap(_as_rows(lambda tall: ops.matmul(tall, swap(a.value), **attrs), swap(b.value)))
    return ops.matmul(a.value, b.value, **attrs)


def _triangular_solve(size: int, a: Operand, b: Operand, *, lower: bool) -> Value:
    if a.batched:
        return ops.triangular_solve(a.value, b.spread(size), lower=lower)

    def solve(tall: Value) -> Value:
        return swap(ops.triangular_solve(a.value, swap(tall), lower=lower))

    return swap(_as_rows(solve, swap(b.value)))


def _with_element(size: int, indices: Sequence[Operand]) -> list[Value]:
    """Indices into a batch of arrays, in which each element addresses its own."""
    spread = [index.spread(size) for index in indices]
    return [ir.positions(spread[0].shape, 0), *spread]


def _gather(size: int, x: Operand, *indices: Operand) -> Value:
    return ops.gather(x.value, *_with_element(size, indices)[not x.batched :])


def _scatter(size: int, x: Operand, new: Operand, *indices: Operand, **attrs: Any) -> Value:
    return ops.scatter(x.spread(size), new.spread(size), *_with_element(size, indices), **attrs)


def _window_indices(
    size: int, base: Shape, starts: Sequence[Operand], shape: Shape, steps: Shape, overhang: bool
) -> list[Operand]:
    """A window as index arrays, which leave out the trailing axes that it takes whole."""

    def is_whole(axis: int) -> bool:
        at_zero = not overhang or ir.uniform(starts[axis].value) == 0
        return at_zero and steps[axis] == 1 and shape[axis] == base[axis]

    count = 1 + max((axis for axis in range(len(base)) if not is_whole(axis)), default=0)
    grid, indices = (size, *shape[:count]), []
    for axis in range(count):
        start = starts[axis].spread(size)
        if not overhang:
            low, high = ops.start_limits(base[axis], shape[axis], steps[axis])
            start = ops.minimum(ops.maximum(start, low), high)
        offsets = ir.positions(grid, 1 + axis) * steps[axis]
        indices.append(Operand(align_left(start, len(grid)) + offsets, True))
    return indices


def _window(
    size: int, x: Operand, *starts: Operand, shape: Shape, steps: Shape, overhang: bool
) -> Value:
    if any(start.batched for start in starts):
        return _gather(size, x, *_window_indices(size, x.shape, starts, shape, steps, overhang))
    place = [ir.index(0), *(start.value for start in starts)]
    return ops.window(x.value, *place, shape=(size, *shape), steps=(1, *steps), overhang=overhang)


def _update(
    size: int, x: Operand, new: Operand, *starts: Operand, steps: Shape, overhang: bool
) -> Value:
    if any(start.batched for start in starts):
        indices = _window_indices(size, x.shape, starts, new.shape, steps, overhang)
        return _scatter(size, x, new, *indices, combine=None, unique=True)
    place = [ir.index(0), *(start.value for start in starts)]
    return ops.update(
        x.spread(size), new.spread(size), *place, steps=(1, *steps), overhang=overhang
    )


#: Pointwise and library ops need no entry: they treat leading axes as a batch already.
BATCH_RULES: dict[Op, Callable[..., Value]] = {
    ops.broadcast: _broadcast,
    ops.reshape: lambda size, x, shape: ops.reshape(x.value, shape=(size, *shape)),
    ops.permute: lambda size, x, axes: ops.permute(x.value, axes=(0, *_later(axes))),
    ops.concatenate: lambda size, *parts, axis: ops.concatenate(
        *(part.spread(size) for part in parts), axis=axis + 1
    ),
    ops.reduce: lambda size, x, combine, axes: ops.reduce(
        x.value, combine=combine, axes=_later(axes)
    ),
    ops.scan: lambda size, x, combine, axis: ops.scan(x.value, combine=combine, axis=axis + 1),
    ops.argsort: lambda size, x: ops.argsort(x.value),
    ops.matmul: _matmul,
    ops.triangular_solve: _triangular_solve,
    ops.gather: _gather,
    ops.scatter: _scatter,
    ops.window: _window,
    ops.update: _update,
}
