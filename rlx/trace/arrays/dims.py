"""The sizes of axes.

Shapes in the graph are fixed. An axis whose length the data decides, as in `x[x > 0]`, is *ragged*:
the array has room for a fixed *bound*, and the elements past the length are *padding*, which may
hold anything. Other modules import this one as `axes`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import Shape
from rlx.trace.core.known import peek
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.core.state import current

#: The share of an axis that a write may leave out, and still count as a write to all of it.
THIN_BORDER = 1 / 8


class Extent(NamedTuple):
    """A ragged axis: room for `bound` elements, of which the first `length` exist."""

    bound: int
    length: ir.Value


Dim = int | Extent
Dims = tuple[Dim, ...]


def extent(length: ir.Value | int, bound: int) -> Dim:
    """An axis whose `length` lies between zero and `bound`. It is a plain int if that is known."""
    if isinstance(length, ir.Value) and current().guards.example(length) is not None:
        length = current().guards.as_length(length, bound)
    if not isinstance(length, ir.Value):
        return length
    if (known := peek(length)) is not None:
        return int(known)
    low, high = integers.bounds(length)
    bound = max(min(bound, high), 0)
    return bound if low >= bound or not bound else Extent(bound, length)


def length(dim: Dim) -> ir.Value | int:
    return dim.length if isinstance(dim, Extent) else dim


def bound(dim: Dim) -> int:
    return dim.bound if isinstance(dim, Extent) else dim


def padded(dims: Iterable[Dim]) -> Shape:
    return tuple(map(bound, dims))


def is_ragged(dims: Iterable[Dim]) -> bool:
    return Extent in map(type, dims)


def product(dims: Sequence[Dim]) -> Dim:
    """How many elements the axes have together."""
    total: Dim = 1
    for dim in dims:
        a, b = length(total), length(dim)
        size = b if total == 1 else a if dim == 1 else a * b  # type: ignore[operator]
        total = extent(size, bound(total) * bound(dim))
    return total


def mask(dims: Dims, axes: Iterable[int] | None = None) -> ir.Value | None:
    """Which elements of the padded array exist, as far as `axes` go; None if all do."""
    shape = padded(dims)
    chosen = [(axis, dims[axis]) for axis in (range(len(dims)) if axes is None else axes)]
    inside = [ir.positions(shape, a) < dim.length for a, dim in chosen if isinstance(dim, Extent)]
    return functools.reduce(ops.bitwise_and, inside) if inside else None


def without_padding(value: ir.Value, dims: Dims) -> ir.Value:
    """`value`, about to be stored: its padding is left unspecified, so that it takes no work."""
    return cut_to(value, dims) if is_ragged(dims) and not is_stored(value) else value


def is_stored(value: ir.Value) -> bool:
    first = value
    while first.op in (ops.update, ops.scatter):
        first = first.inputs[0]
    return first.op in (None, ops.if_, ops.while_)


def cut_to(value: ir.Value, dims: Dims) -> ir.Value:
    exists = mask(dims)
    return value if exists is None else ops.where(exists, value, ir.unspecified(value.type))


def is_nearly_all(part: Dims, whole: Dims) -> bool:
    """Whether a `part` of a ragged array lacks only a thin border, whatever the lengths are."""

    def is_close(a: Dim, b: Dim) -> bool:
        gap = integers.affine(integers.linear((1, length(b)), (-1, length(a))))
        return not gap.terms and gap.offset <= THIN_BORDER * bound(b)

    return is_ragged(whole) and len(part) == len(whole) and all(map(is_close, part, whole))


def describe(dims: Iterable[Dim]) -> str:
    """A shape as NumPy's messages print it."""
    sizes = [f"<={dim.bound}" if isinstance(dim, Extent) else str(dim) for dim in dims]
    return f"({','.join(sizes)}{',' * (len(sizes) == 1)})"


def agree(a: Dim, b: Dim, message: str, *, broadcasting: bool = False) -> Dim:
    """The size of two axes that must be equal. If either is ragged, that is checked at run time."""
    if not isinstance(a, Extent) and not isinstance(b, Extent):
        if a != b:
            raise ValueError(message)
        return a
    if not integers.same(length(a), length(b)):
        x, y = ir.index(length(a)), ir.index(length(b))
        equal = ops.equal(x, y)
        stretched = ops.equal(x, 1) | ops.equal(y, 1) if broadcasting else ir.FALSE
        check(equal | stretched, lambda x, y: ValueError(f"{message}: {x} against {y}"), x, y)
        if broadcasting:
            refuse_unless(
                equal,
                "An axis whose length depends on the data has length one, and would broadcast.",
                "Index that axis, as in `x[0]`, where it is meant to hold one element.",
            )
    return min(a, b, key=lambda dim: (isinstance(dim, Extent), bound(dim)))


def broadcast_dims(*shapes: Dims) -> Dims:
    """The shape that NumPy broadcasts all of `shapes` to."""
    result = max(shapes, key=len)
    if all(not shape or shape == result for shape in shapes):
        return result
    listed = " ".join(map(describe, shapes))
    message = f"operands could not be broadcast together with shapes {listed}"
    sizes: list[Dim] = []
    for axis in range(-len(result), 0):
        size, *others = [s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1] or [1]
        for other in others:
            size = agree(size, other, message, broadcasting=True)
        sizes.append(size)
    return tuple(sizes)


def fit(value: ir.Value, dims: Dims, target: Dims) -> ir.Value:
    """`value`, whose axes are `dims`, with the padded shape of the `target` it broadcasts to."""
    shape = padded(target)
    sizes = tuple(
        1 if dim == 1 else size for dim, size in zip(dims, shape[len(shape) - len(dims) :])
    )
    return ir.broadcast_to(resized(value, sizes), shape)


def resized(value: ir.Value, shape: Shape) -> ir.Value:
    """`value` with each axis cut short, or filled up with zeros."""
    if shape == value.shape:
        return value
    if not value.type.size or 0 in shape:
        return ir.zeros(ir.Type(value.dtype, shape))
    starts, grows = [ir.index(0)] * value.ndim, any(map(int.__gt__, shape, value.shape))
    return ops.window(value, *starts, shape=shape, steps=(1,) * value.ndim, overhang=grows)
