"""Short compositions of ops that every layer needs. Each emits nothing if it would do nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rlx.ir import ops
from rlx.ir.builder import Scope, build
from rlx.ir.graph import Constant, Node, Unspecified, Value, constant
from rlx.ir.op import Op
from rlx.ir.ops.layout import broadcast_to
from rlx.ir.types import BOOL, INT64, Shape, Type, kind

TRUE, FALSE = constant(True), constant(False)


def index(x: Value | int) -> Value:
    """An int64 scalar."""
    return x if isinstance(x, Value) else constant(x, INT64)


def full(type: Type, fill: Any) -> Value:
    return broadcast_to(constant(fill, type.dtype), type.shape)


def zeros(type: Type) -> Value:
    return full(type, 0)


def unspecified(type: Type) -> Value:
    """An array that may hold anything."""
    return broadcast_to(_unspecified(type.dtype), type.shape)


_unspecified = functools.cache(lambda dtype: Unspecified(np.zeros((), dtype)))


def is_unspecified(x: Value) -> bool:
    return isinstance(_repeated(x), Unspecified)


def uniform(x: Value) -> np.ndarray | None:
    """The scalar that `x` is, or repeats, if that is a constant."""
    x = _repeated(x)
    return x.array.reshape(()) if type(x) is Constant and x.array.size == 1 else None


def _repeated(x: Value) -> Value:
    while x.op in (ops.broadcast, ops.reshape):
        x = x.inputs[0]
    return x


def astype(x: Value, dtype: np.dtype) -> Value:
    """Convert as NumPy does; complex values lose their imaginary part in a real dtype."""
    if x.dtype == dtype:
        return x
    if kind(x.dtype) in "fc" and dtype == BOOL:
        return ops.not_equal(x, 0)
    if kind(x.dtype) == "c" and kind(dtype) != "c":
        return astype(ops.real(x), dtype)
    return ops.cast(x, dtype=dtype)


def reshape_to(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(shape)
    return x if x.shape == shape else ops.reshape(x, shape=shape)


def transpose(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return x if axes == tuple(range(x.ndim)) else ops.permute(x, axes=axes)


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return transpose(x, axes)


def positions(shape: Shape, axis: int) -> Value:
    """An array of `shape` that holds each element's position along `axis`."""
    size = shape[axis]
    line = reshape_to(ops.iota(size=size), (size, *[1] * len(shape[axis:][1:])))
    return broadcast_to(line, shape)


def slice_axis(x: Value, axis: int, start: Value | int, size: int, step: int = 1) -> Value:
    """`size` elements along one axis, which must lie within it."""
    starts, shape, steps = [index(0)] * x.ndim, list(x.shape), [1] * x.ndim
    starts[axis], shape[axis], steps[axis] = index(start), size, step
    return ops.window(x, *starts, shape=tuple(shape), steps=tuple(steps), overhang=False)


def update_axis(x: Value, new: Value, axis: int, start: Value | int) -> Value:
    """`x` with `new` written from `start` on along one axis."""
    starts = [index(0)] * x.ndim
    starts[axis] = index(start)
    return ops.update(x, new, *starts, steps=(1,) * x.ndim, overhang=False)


def continued(x: Value, combine: Op, axes: tuple[int, ...]) -> Value:
    """A reduction that starts from its first term. A sum from zero makes `0.0` of `-0.0`."""
    if combine is ops.add and kind(x.dtype) == "c":
        return ops.complex_(*(continued(part(x), combine, axes) for part in (ops.real, ops.imag)))
    total = ops.reduce(x, combine=combine, axes=axes)
    if combine is not ops.add or kind(x.dtype) != "f":
        return total
    bits = np.dtype(f"i{x.dtype.itemsize}")
    is_minus_zero = ops.equal(ops.bitcast(x, dtype=bits), np.iinfo(bits).min)
    all_are = ops.reduce(is_minus_zero, combine=ops.bitwise_and, axes=axes)
    return ops.where(all_are, -(0 - total), total)  # Unlike a constant, this keeps the derivative.


def both(a: Value, b: Value) -> Value:
    """`a and b`, for boolean scalars."""
    return b if a is TRUE or b is FALSE else a if b is TRUE or a is FALSE else a & b


def select(predicate: Value, a: Value, b: Value) -> Value:
    """`a if predicate else b`, with both computed."""
    if predicate is TRUE or a is b:
        return a
    return b if predicate is FALSE else ops.where(predicate, a, b)


def close_if(
    predicate: Value, scopes: Sequence[Scope], outputs: Sequence[Sequence[Value]]
) -> tuple[Value, ...]:
    """Emit an If whose two branches were built in `scopes`."""
    used = [x for scope, results in zip(scopes, outputs) for x in scope.captures(results)]
    captures = list(dict.fromkeys(used))
    then, otherwise = (scope.close(results, captures) for scope, results in zip(scopes, outputs))
    return ops.if_.bind(predicate, *captures, then=then, otherwise=otherwise)


def cond(predicate: Value, *branches: Callable[[], Sequence[Value]]) -> tuple[Value, ...]:
    """Emit an If from two functions, which may use any value in scope."""
    scopes, outputs = [Scope(), Scope()], []
    for scope, branch in zip(scopes, branches, strict=True):
        with scope:
            outputs.append(branch())
    return close_if(predicate, scopes, outputs)


def close_while(
    limit: Value, go: Value, carries: Sequence[Value], scope: Scope, outputs: Sequence[Value]
) -> tuple[Value, ...]:
    """Emit a While whose body was built in `scope`."""
    captures = scope.captures(outputs)
    return ops.while_.bind(limit, go, *carries, *captures, body=scope.close(outputs, captures))


def loop(
    body: Callable[..., Sequence[Value]],
    carries: Sequence[Value],
    *,
    limit: Value | int = ops.NO_LIMIT,
    go: Value = TRUE,
) -> tuple[Value, ...]:
    """Emit a While from `body(trip, *carries) -> (go, *carries)`; it may use any value in scope."""
    with Scope() as scope:
        outputs = body(scope.input(Type(INT64)), *(scope.input(x.type) for x in carries))
    return close_while(index(limit), go, carries, scope, outputs)


def repeat(
    count: Value | int, body: Callable[..., Sequence[Value]], carries: Sequence[Value]
) -> tuple[Value, ...]:
    """Emit a counted While from `body(trip, *carries) -> carries`."""
    return loop(lambda *inputs: (TRUE, *body(*inputs)), carries, limit=count)


def is_counted(node: Node) -> bool:
    """Whether a While runs for exactly its limit."""
    return all(uniform(go) for go in (node.inputs[1], node.attrs["body"].outputs[0]))


def with_loops(
    loops: Callable[..., Value], compute: Callable[..., Value], *operands: Value
) -> Value:
    """`compute(*operands)`, in whose place a CPU compiles `loops(*operands)`."""
    body = build(lambda *inputs: [compute(*inputs)], [x.type for x in operands])
    return ops.call(*operands, body=body, tag=ops.LOOPS, loops=loops)


def with_routine(
    routine: Callable[..., Any],
    compute: Callable[..., Value],
    *operands: Value,
    pointwise: bool = False,
) -> Value:
    """`compute(*operands)`, in whose place a CPU runs `routine(result, *operands)`.

    The formula serves the other devices, saved files and derivatives.
    """
    body = build(lambda *inputs: [compute(*inputs)], [x.type for x in operands])
    details = {"routine": routine, "pointwise": pointwise, "slices": False}
    return ops.call(*operands, body=body, tag=ops.ROUTINE, **details)
