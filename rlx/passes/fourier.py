"""Fourier transforms as libraries take them: real or complex, and along up to three axes at once.

A graph spells them all with the complex transform of a last axis, so they are pieced together.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Graph, Op, Type, Value, ops
from rlx.ir.types import Shape, complex_dtype, kind, real_dtype
from rlx.passes.rewrite import Replacement, Rule, rewrite, rewrites
from rlx.passes.views import merge_permutes, simplify_window

#: The most axes that one plan transforms.
MAX_RANK = 3


def _reference(x: np.ndarray, *, axes: Shape, inverse: bool, length: int) -> np.ndarray:
    if not inverse:
        return (np.fft.rfftn if length else np.fft.fftn)(x, axes=axes)
    sizes = [*(x.shape[axis] for axis in axes[:-1]), length or x.shape[axes[-1]]]
    return (np.fft.irfftn if length else np.fft.ifftn)(x, sizes, axes, "forward")


def _type(x: Type, *, axes: Shape, inverse: bool, length: int) -> Type:
    """A transform that divides by nothing. cuFFT takes only the last axes, in order.

    With a `length`, the signal is real and that long in the last of `axes`, and only the first half
    of the spectrum is kept there.
    """
    if not length:
        return x
    shape = list(x.shape)
    shape[axes[-1]] = length if inverse else length // 2 + 1
    return Type((real_dtype if inverse else complex_dtype)(x.dtype), tuple(shape))


#: Only lowering makes it, so no saved graph has one.
transform = Op("transform", _type, _reference, library=True, is_listed=False)


def transform_into(
    result: np.ndarray,
    x: np.ndarray,
    *,
    axes: Shape,
    inverse: bool,
    length: int,
    norm: Any = "forward",
) -> None:
    if inverse:
        sizes = [result.shape[axis] for axis in axes]
        (np.fft.irfftn if length else np.fft.ifftn)(x, sizes, axes, norm, result)
    else:
        (np.fft.rfftn if length else np.fft.fftn)(x, axes=axes, out=result)


def with_transforms(graph: Graph, *own: Rule) -> Graph:
    """`graph` with a `transform` in place of each group of `fft`s, unless a device's `own` rule,
    which comes between the two sweeps, takes it."""
    if not any(node.op is ops.fft for node in graph.walk()):
        return graph
    # Between the two sweeps, an inverse stands for one that divides by its size.
    rules = _of_one_axis, _from_real, _to_real, _join, merge_permutes, simplify_window
    return rewrite(rewrite(graph, rules, repeat=True), [*own, rewrites(transform)(arranged)])


@rewrites(ops.fft)
def _of_one_axis(x: Value, *, inverse: bool) -> Replacement:
    if x.shape[-1] == 1 or not x.type.size:
        return x
    return transform(x, axes=(x.ndim - 1,), inverse=inverse, length=0)


def _is_plain(x: Value, *, inverse: bool) -> bool:
    """Whether `x` is a complex transform of the last axis alone."""
    return x.op is transform and x.attrs == {"axes": (x.ndim - 1,), "inverse": inverse, "length": 0}


def _unscaled(x: Value) -> tuple[Value, Any]:
    """`x` without the real factor that a `norm` has given it, and that factor."""
    factor = ir.uniform(x.inputs[1]) if x.op is ops.multiply else None
    return (x, 1) if factor is None or factor.imag else (x.inputs[0], factor.real)


def _scaled(x: Value, factor: Any) -> Value:
    return x if factor == 1 else x * factor


@rewrites(ops.window)
def _from_real(x: Value, *starts: Value, shape: Shape, steps: Shape, overhang: bool) -> Replacement:
    """A part of the first half of the spectrum of a real signal."""
    x, factor = _unscaled(x)
    if overhang or not _is_plain(x, inverse=False) or x.inputs[0].op is not ops.cast:
        return None
    signal, start, length = x.inputs[0].inputs[0], ir.uniform(starts[-1]), x.shape[-1]
    if start is None or kind(signal.dtype) == "c":
        return None
    low, high = ops.start_limits(length // 2 + 1, shape[-1], steps[-1])
    if not low <= start <= high:
        return None
    half = transform(ir.astype(signal, real_dtype(x.dtype)), **x.attrs | {"length": length})
    return _scaled(ops.window(half, *starts, shape=shape, steps=steps, overhang=False), factor)


@rewrites(ops.real)
def _to_real(z: Value) -> Replacement:
    """The inverse transform of half a spectrum, followed by its conjugate in reverse."""
    z, factor = _unscaled(z)
    if not _is_plain(z, inverse=True):
        return None
    whole, last, length = z.inputs[0], z.ndim - 1, z.shape[-1]
    if whole.op is not ops.concatenate or whole.attrs["axis"] != last or len(whole.inputs) != 2:
        return None
    half, rest = whole.inputs
    if half.shape[-1] != length // 2 + 1:
        return None
    # Equal nodes are emitted once, so spelling the mirror again shows whether `rest` is it.
    mirror = ir.slice_axis(half, last, rest.shape[-1], rest.shape[-1], -1)
    if rest is not ops.complex_(ops.real(mirror), -ops.imag(mirror)):
        return None
    return _scaled(transform(half, axes=(last,), inverse=True, length=length), factor)


@rewrites(transform)
def _join(x: Value, *, axes: Shape, inverse: bool, length: int) -> Replacement:
    """Transposes and factors move out of the way, so that transforms of several axes meet."""
    if x.op is ops.permute:
        order = x.attrs["axes"]
        moved = tuple(order[axis] for axis in axes)
        return ir.transpose(
            transform(x.inputs[0], axes=moved, inverse=inverse, length=length), order
        )
    inner, factor = _unscaled(x)
    if inner is not x and transform in (inner.op, *(y.op for y in inner.inputs)):
        return _scaled(transform(inner, axes=axes, inverse=inverse, length=length), factor)
    if x.op is not transform or x.attrs["inverse"] != inverse:
        return None
    # A real transform comes first on the way to the spectrum, and last on the way back.
    first, second = (x.attrs["axes"], x.attrs["length"]), (axes, length)
    (others, is_real), (own, length) = (first, second) if inverse else (second, first)
    if is_real or not len({*others, *own}) == len(others + own) <= MAX_RANK:
        return None
    return transform(x.inputs[0], axes=others + own, inverse=inverse, length=length)


def arranged(
    x: Value, op: Callable[..., Value] = transform, *, axes: Shape, inverse: bool, length: int
) -> Value:
    along = (*sorted(axes[:-1]), axes[-1]) if length else sorted(axes)
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *along]
    size = math.prod(x.shape[axis] for axis in along[:-1]) * (length or x.shape[along[-1]])
    # The division joins the kernel that computes the operand, if there is sure to be one.
    is_early = inverse and (length or (x.op and x.op.pointwise))
    last = tuple(range(x.ndim - len(axes), x.ndim))
    x = ir.transpose(_divided(x, size) if is_early else x, order)
    y = op(x, axes=last, inverse=inverse, length=length)
    y = _divided(y, size) if inverse and not is_early else y
    return ir.transpose(y, map(order.index, range(x.ndim)))


def _divided(z: Value, size: int) -> Value:
    return ops.complex_(ops.real(z) * (1 / size), ops.imag(z) * (1 / size))
