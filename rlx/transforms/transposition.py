"""Running linear ops backwards.

A rule is `rule(cotangent, *operands, **attrs)`, where an operand that carries the tangent appears
as its `Type`. It gives cotangents for the leading operands. As in JAX, complex maps are transposed
without conjugation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Constant, Op, Scope, Type, Value, ops
from rlx.passes.axes import cut_length
from rlx.passes.corners import within
from rlx.passes.expand import last_occurrences
from rlx.transforms.common import Tangent, flip, insert_axes, plus, sum_over, swap
from rlx.transforms.sums import FEW_TERMS, wide

Operand = Value | Type

#: A fixed window that covers this much of its base is padded and added rather than added in place:
#: the shifted windows of a stencil then fuse into one pass.
_PADDED_FRACTION = 0.5


def transpose(
    scope: Scope,
    outputs: Sequence[Tangent],
    cotangents: Sequence[Tangent],
    totals: Sequence[Tangent],
) -> list[Tangent]:
    """Emit `totals` plus the cotangents of the inputs of `scope`, in which `outputs` are linear."""
    linear: set[Value] = set(scope.inputs)
    known: dict[Value, Value] = {}
    for node in scope.nodes:
        if linear.isdisjoint(node.inputs):
            inputs = [known.get(x, x) for x in node.inputs]
            known.update(zip(node.outputs, ir.copy_node(node, inputs)))
        else:
            linear.update(node.outputs)

    sums: dict[Tangent, Tangent] = dict(zip(scope.inputs, totals, strict=True))
    for out, cotangent in zip(outputs, cotangents, strict=True):
        if out in linear:
            sums[out] = plus(sums.get(out), cotangent)
    for node in reversed(scope.nodes):
        if cotangent := sums.get(node.outputs[0]):
            operands = [x.type if x in linear else known.get(x, x) for x in node.inputs]
            if node.op in READS:
                base = node.inputs[0]
                sums[base] = READS[node.op](sums.get(base), cotangent, *operands, **node.attrs)
                continue
            for x, part in zip(
                node.inputs, TRANSPOSES[node.op](cotangent, *operands, **node.attrs)
            ):
                if x in linear:
                    sums[x] = plus(sums.get(x), part)
    return [sums[x] for x in scope.inputs]


def _window(
    total: Tangent,
    cotangent: Value,
    x: Type,
    *starts: Value,
    shape: tuple[int, ...],
    steps: tuple[int, ...],
    overhang: bool,
) -> Tangent:
    fixed = [int(start.array) for start in starts if isinstance(start, Constant)]
    large = 0 < _PADDED_FRACTION * x.size <= cotangent.type.size
    if large and len(fixed) == len(starts) and set(steps) == {1}:
        if not overhang:
            fixed = np.clip(fixed, 0, np.subtract(x.shape, shape)).tolist()
        back = [ir.index(-start) for start in fixed]
        return plus(total, ops.window(cotangent, *back, shape=x.shape, steps=steps, overhang=True))
    if total:
        old = ops.window(total, *starts, shape=shape, steps=steps, overhang=overhang)
        cotangent = old + ir.astype(cotangent, total.dtype)
    return ops.update(total or ir.zeros(x), cotangent, *starts, steps=steps, overhang=overhang)


def _gather(total: Tangent, cotangent: Value, x: Type, *indices: Value) -> Value:
    total = total or ir.zeros(x)
    base = wide(total) if indices[0].type.size > FEW_TERMS else total
    new = ir.astype(cotangent, base.dtype)
    return ir.astype(ops.scatter(base, new, *indices, combine=ops.add, unique=False), total.dtype)


#: Reads of a part of an array add to that part of its total, and cost no more than the part.
READS: dict[Op, Callable[..., Tangent]] = {ops.window: _window, ops.gather: _gather}


def _update(
    cotangent: Value, x: Operand, new: Operand, *starts: Value, **attrs: Any
) -> list[Value]:
    written = ops.window(cotangent, *starts, shape=new.shape, **attrs)
    return [ops.update(cotangent, ir.zeros(written.type), *starts, **attrs), written]


def _scatter(
    cotangent: Value, x: Operand, new: Operand, *indices: Value, combine: Op | None, unique: bool
) -> list[Value]:
    if combine is ops.add:
        return [cotangent, ops.gather(cotangent, *indices)]
    alone = unique or indices[0].type.size < 2
    written = ops.gather(cotangent, *(indices if alone else last_occurrences(x.shape, indices)))
    blank = ir.zeros(written.type)
    return [ops.scatter(cotangent, blank, *indices, combine=None, unique=unique), written]


def _broadcast(cotangent: Value, x: Type, *, shape: tuple[int, ...]) -> list[Value]:
    padded = (None,) * (len(shape) - x.ndim) + x.shape
    axes = [axis for axis, size in enumerate(padded) if size != shape[axis]]
    return [ir.reshape_to(sum_over(cotangent, axes), x.shape)]


def _concatenate(cotangent: Value, *parts: Operand, axis: int) -> list[Value]:
    sizes = [part.shape[axis] for part in parts]
    starts = itertools.accumulate(sizes, initial=0)
    return [ir.slice_axis(cotangent, axis, start, size) for start, size in zip(starts, sizes)]


def _matmul(cotangent: Value, a: Any, b: Any, *, dtype: np.dtype, precision: Any) -> list[Tangent]:
    cotangent = ir.astype(cotangent, a.dtype)

    def cut_like(x: Value, axis: int) -> Value:
        """The cotangent, with zeros where `x` has them past a length, so that sums end there."""
        length = cut_length(x, axis)
        return within({axis: length}, cotangent, 0) if length else cotangent

    if isinstance(a, Type):
        product = ops.matmul(cut_like(b, b.ndim - 1), swap(b), dtype=a.dtype, precision=precision)
        return [product, None]
    return [None, ops.matmul(swap(a), cut_like(a, a.ndim - 2), dtype=a.dtype, precision=precision)]


TRANSPOSES: dict[Op, Callable[..., Sequence[Tangent]]] = {
    ops.add: lambda ct, a, b: [ct, ct],
    ops.subtract: lambda ct, a, b: [ct, -ct],
    ops.negative: lambda ct, x: [-ct],
    ops.scale: lambda ct, a, b: (
        [ops.scale(ct, b), None] if isinstance(a, Type) else [None, ops.scale(ct, a)]
    ),
    ops.where: lambda ct, mask, a, b: [None, ops.where(mask, ct, 0), ops.where(mask, 0, ct)],
    ops.cast: lambda ct, x, dtype: [ir.astype(ct, x.dtype)],
    ops.real: lambda ct, x: [ops.complex_(ct, 0)],
    ops.imag: lambda ct, x: [ops.complex_(0, -ct)],
    ops.complex_: lambda ct, a, b: [ir.astype(x, a.dtype) for x in (ops.real(ct), -ops.imag(ct))],
    ops.broadcast: _broadcast,
    ops.reshape: lambda ct, x, shape: [ir.reshape_to(ct, x.shape)],
    ops.permute: lambda ct, x, axes: [ir.transpose(ct, map(int, np.argsort(axes)))],
    ops.concatenate: _concatenate,
    ops.update: _update,
    ops.scatter: _scatter,
    ops.reduce: lambda ct, x, combine, axes: [ir.broadcast_to(insert_axes(ct, axes), x.shape)],
    ops.scan: lambda ct, x, combine, axis: [
        flip(ops.scan(flip(ct, axis), combine=combine, axis=axis), axis)
    ],
    ops.matmul: _matmul,
    ops.fft: lambda ct, x, inverse: [ops.fft(ct, inverse=inverse)],
    ops.triangular_solve: lambda ct, a, b, lower: [
        None,
        ops.triangular_solve(swap(a), ct, lower=not lower),
    ],
}
