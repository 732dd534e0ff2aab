"""What the transforms share: symbolic zeros, rule lookup, and a few compositions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from rlx import ir
from rlx.ir import Node, Op, Type, Value, ops
from rlx.ir.types import kind
from rlx.transforms.sums import accumulate

T = TypeVar("T")

#: A tangent or a cotangent. None is zero, at no cost.
Tangent = Value | None


def find_rule(rules: Mapping[Op | str, T], node: Node) -> T | None:
    """The rule for the tag of a call, or else for the node's op."""
    return rules.get(node.attrs.get("tag", node.op)) or rules.get(node.op)


def plus(*terms: Tangent) -> Tangent:
    present = [term for term in terms if term is not None]
    return functools.reduce(accumulate, present) if present else None


def dense(tangent: Tangent, like: Value) -> Value:
    return ir.zeros(like.type) if tangent is None else tangent


def in_dtypes_of(tangents: Iterable[Tangent], like: Iterable[Value]) -> list[Tangent]:
    return [x and ir.astype(x, model.dtype) for x, model in zip(tangents, like, strict=True)]


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def pack(tangents: Sequence[Tangent], like: Sequence[Value], flags: Iterable[bool]) -> list[Value]:
    """The marked tangents, with their zeros written out: the form that crosses into a subgraph."""
    return [dense(*pair) for pair in pick(zip(tangents, like, strict=True), flags)]


def unpack(values: Iterable[Tangent], flags: Iterable[bool]) -> list[Tangent]:
    """The next of `values` for each marked place, and None for the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def present(tangents: Iterable[Tangent]) -> tuple[bool, ...]:
    return tuple(tangent is not None for tangent in tangents)


def types_of(values: Iterable[Value]) -> list[Type]:
    return [x.type for x in values]


def held(x: Value) -> Value:
    """`x` with no derivative. Comparing that does not count as a kink."""
    return x if ir.uniform(x) is not None or kind(x.dtype) not in "fc" else ops.stop_gradient(x)


def conjugate(x: Value) -> Value:
    return ops.complex_(ops.real(x), -ops.imag(x)) if kind(x.dtype) == "c" else x


def swap(x: Value) -> Value:
    """Transpose each matrix."""
    return ir.move_axis(x, -1, -2)


def sum_over(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return ops.reduce(x, combine=ops.add, axes=axes) if axes else x


def any_of(flags: Value) -> Value:
    return ops.reduce(flags, combine=ops.bitwise_or, axes=tuple(range(flags.ndim)))


def insert_axes(x: Value, axes: Iterable[int]) -> Value:
    """`x` with new axes of size one, at these ascending positions in the result."""
    shape = list(x.shape)
    for axis in axes:
        shape.insert(axis, 1)
    return ir.reshape_to(x, shape)


def align_left(x: Value, ndim: int) -> Value:
    """`x` with trailing axes of size one, so that it broadcasts over the later axes of another."""
    return insert_axes(x, range(x.ndim, ndim))


def flip(x: Value, axis: int) -> Value:
    return ir.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def shift(x: Value, axis: int, distance: int, fill: int = 0) -> Value:
    """Move the elements `distance` places up an axis, with `fill` coming in behind them."""
    starts = [ir.index(-distance if i == axis else 0) for i in range(x.ndim)]
    moved = ops.window(x, *starts, shape=x.shape, steps=(1,) * x.ndim, overhang=True)
    return ops.where(ir.positions(x.shape, axis) < distance, fill, moved) if fill else moved


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """Gather along one axis, by `indices` whose other axes line up with those of `x`."""
    places = [indices if i == axis else ir.positions(indices.shape, i) for i in range(indices.ndim)]
    return ops.gather(x, *places)


def new_stack(type: Type, rows: int) -> Value:
    return ir.zeros(Type(type.dtype, (rows, *type.shape)))


def get_row(stack: Value, row: Value | int) -> Value:
    return ir.reshape_to(ir.slice_axis(stack, 0, row, 1), stack.shape[1:])


def set_row(stack: Value, row: Value | int, x: Value) -> Value:
    return ir.update_axis(stack, insert_axes(x, [0]), 0, row)
