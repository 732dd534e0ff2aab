"""Reshapes of a ragged array after which its padding lies elsewhere."""

from __future__ import annotations

import math
import operator
from typing import Any

from rlx import ir
from rlx.ir import integers, ops
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim, Dims, Extent
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.state import current

#: Rows of fewer elements are not worth a division each.
SHORT_ROW = 16


def moves_padding(old: Dims, new: Dims) -> bool:
    # If only the first axes that change are ragged, a reshape leaves their padding at the end.
    kept = next((i for i, (a, b) in enumerate(zip(old, new)) if a != b), 0)
    trailing = not axes.is_ragged(old[kept + 1 :] + new[kept + 1 :])
    same_room = math.prod(axes.padded(old)) == math.prod(axes.padded(new))
    if _runs(old) == _runs(new) or (trailing and same_room):
        return False
    return not (_are_regrouped(old, new) and _rooms(old) == _rooms(new))


def _stretches(dims: Dims) -> Dims:
    """The axes, with each ragged one made to include the static ones after it."""
    first, *rest = _runs(dims)
    return first, *map(axes.product, zip(rest[::2], rest[1::2]))


def _rooms(dims: Dims) -> list[int]:
    first, *rest = axes.padded(_runs(dims))
    return [first, *map(operator.mul, rest[::2], rest[1::2])]


def _are_regrouped(old: Dims, new: Dims) -> bool:
    """Whether each of several stretches keeps its length, as when an image is cut into blocks."""
    before, after = _stretches(old), _stretches(new)
    if not len(before) == len(after) > 2 or before[0] != after[0]:
        return False
    pairs = zip(map(axes.length, before), map(axes.length, after))
    return all(
        integers.same(a, b) or current().guards.decide(ops.equal(ir.index(a), ir.index(b)))
        for a, b in pairs
    )


def _runs(dims: Dims) -> list[Dim]:
    """The ragged axes, with the number of elements in the static axes around them."""
    runs: list[Any] = [1]
    for dim in dims:
        runs[-1:] = [runs[-1], dim, 1] if isinstance(dim, Extent) else [runs[-1] * dim]
    return runs


def _in_rows(dims: Dims, row: int) -> Dims:
    """The fewest axes that go through an array's rows of `row` elements."""
    *outer, last = _runs(dims)
    return tuple(x for x in (*outer, axes.bound(last) // row) if x != 1) or (1,)


def flat_positions(dims: Dims) -> ir.Value:
    """The place of each element in row-major order, if padding is not counted."""
    shape = axes.padded(dims)
    flat = ir.positions(shape, 0)
    for axis, dim in enumerate(dims[1:], 1):
        flat = flat * axes.length(dim) + ir.positions(shape, axis)
    return flat


def reshaped(x: Tracer, dims: Dims) -> Tracer:
    """A copy, which is linked to `x` as NumPy's view would be."""
    value = _regrouped(x, dims) if _are_regrouped(x.dims, dims) else _gathered(x, dims)
    twin = new_array(ir.reshape_to(value, axes.padded(dims)), dims, None if len(dims) > 1 else "C")
    entangle(twin.storage, x.storage)
    return twin


def _regrouped(x: Tracer, dims: Dims) -> ir.Value:
    old, new = (tuple(_rooms(y)) for y in (x.dims, dims))
    return axes.fit(ir.reshape_to(x.value, old), old, new)


def _gathered(x: Tracer, dims: Dims) -> ir.Value:
    """It takes the longest rows that stay whole."""
    row = math.gcd(*(axes.bound(_runs(y)[-1]) for y in (x.dims, dims))) or 1
    old, new = (_in_rows(y, row) for y in (x.dims, dims))
    rows = ir.reshape_to(x.value, (*axes.padded(old), row))
    if row < SHORT_ROW and axes.is_ragged(old[1:]):
        rows, old = _packed(rows, old), (axes.product(old),)
    flat, indices = flat_positions(new) if old[1:] else _places(new), list[ir.Value]()
    for dim in reversed(old[1:]):
        indices.insert(0, flat % axes.length(dim))
        flat = flat // axes.length(dim)
    if axes.padded(old) != axes.padded(new) or old[1:] or new[1:]:
        return ops.gather(rows, flat, *indices)
    return rows


def _packed(rows: ir.Value, dims: Dims) -> ir.Value:
    """The rows along one axis. Sending each to its place takes no division, as fetching it does."""
    room = ir.unspecified(ir.Type(rows.dtype, (axes.bound(axes.product(dims)), rows.shape[-1])))
    return ops.scatter(room, rows, _places(dims), combine=None, unique=True)


def _places(dims: Dims) -> ir.Value:
    """`flat_positions`, but for padding, whose places would be those of the next row."""
    exists = axes.mask(dims)
    return flat_positions(dims) if exists is None else ops.where(exists, flat_positions(dims), -1)
