"""What the families share: leaving a CPU's work to SciPy itself, and derivatives by formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

from rlx import ir
from rlx.errors import Error, user_source
from rlx.ir import Graph, Value, ops
from rlx.ir.types import FLOAT64, Shape
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core.guesses import Site
from rlx.trace.core.state import current
from rlx.transforms import custom_jvp, forward
from rlx.transforms.common import dense, held, plus, types_of
from rlx.transforms.singular import with_own_cases

Formula = Callable[..., Value]


def writing(function: Callable[..., np.ndarray]) -> Callable[..., None]:
    """A routine from one of SciPy's solvers. Errors are the graph's to raise, so it gives NaNs."""

    def routine(out: np.ndarray, *operands: np.ndarray) -> None:
        try:
            out[...] = function(*operands)
        except ValueError:  # This includes `LinAlgError`.
            out[...] = np.nan

    return routine


def fixed_shape(x: Tracer, function: str) -> Shape:
    """The shape of an array. If only the data can tell it, the call is left to SciPy."""
    return operations.static(x, function).shape


def decided(condition: Any) -> bool:
    """A condition on lengths. If only the data can tell it, the call is left to SciPy."""
    verdict = current().guards.decide(condition.value) if isinstance(condition, Tracer) else None
    return bool(condition) if verdict is None else verdict


def has_no_elements(x: Tracer) -> bool:
    return any(decided(size == 0) for size in x.shape)


def windowed_sum(x: Any, kernel: Any, product: Formula = ops.multiply) -> Tracer:
    """For each window of `x` that the kernel fits in, the sum of their products."""
    long = tuple(axis for axis, dim in enumerate(kernel.dims) if dim != 1)
    taps = np.reshape(kernel, [kernel.shape[axis] for axis in long])
    windows = sliding_window_view(x, taps.shape, long) if long else x
    terms = operations.pointwise(product, windows, taps)
    return operations.reduce(terms, ops.add, range(x.ndim, terms.ndim))


def with_rule(
    compute: Formula, tangent: Callable[[Sequence[Value], Value, Sequence[Value]], Value]
) -> Formula:
    """`compute`, with the derivative `tangent(tangents, result, operands)`.

    There is one tangent for each operand that is inexact.
    """

    def function(*operands: Value) -> Value:
        types, count = types_of(operands), len(operands)

        def rule(*inputs: Value) -> list[Value]:
            out = function(*inputs[:count])
            return [out, tangent(inputs[count:], out, inputs[:count])]

        inexact = [x for x in types if x.dtype.kind in "fc"]
        body = ir.build(lambda *inputs: [compute(*inputs)], types)
        return custom_jvp(body, functools.cache(lambda: ir.build(rule, types + inexact)), operands)[
            0
        ]

    return function


def special_function(name: str, compute: Formula, *slopes: Formula | None) -> Formula:
    """`scipy.special`'s function of this name, of float64 values or numbers that broadcast.

    Each of `slopes` is the derivative in one operand, as `slope(result, *operands)`. Where there is
    None, the steps of `compute` are differentiated.
    """
    ufunc = getattr(scipy.special, name)

    def value(*operands: Value) -> Value:
        return ir.with_routine(
            lambda out, *arrays: ufunc(*arrays, out=out),
            lambda *inputs: with_own_cases(compute, inputs),
            *operands,
            pointwise=True,
        )

    def tangent(tangents: Sequence[Value], out: Value, operands: Sequence[Value]) -> Value:
        terms = (
            ops.scale(dx, with_own_cases(slope, [out, *operands]))
            if slope
            else ops.scale(dx, slope_of(compute, position, *operands))
            for position, (dx, slope) in enumerate(zip(tangents, slopes, strict=True))
        )
        return dense(plus(*terms), out)

    return lambda *operands: with_rule(value, tangent)(*of_one_shape(*operands))


def of_one_shape(*operands: Value | float) -> list[Value]:
    values = [x if isinstance(x, Value) else ir.constant(x, FLOAT64) for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in values))
    return [ir.broadcast_to(x, shape) for x in values]


def slope_of(compute: Formula, position: int, *operands: Value) -> Value:
    """The derivative of a pointwise formula in one of its operands."""
    graph = ir.build(lambda *inputs: [with_own_cases(compute, inputs)], types_of(operands))
    seeds = [ir.full(x.type, 1) if i == position else None for i, x in enumerate(operands)]
    return dense(forward.push(graph, operands, seeds)[1][0], operands[0])


def without_derivative(x: Value, what: str) -> Value:
    """`x`, in which a derivative is refused. `what` names it."""
    source = user_source()

    def refuse() -> Graph:
        hint = "Wrap it in `rlx.stop_gradient`, or give the function an `rlx.custom_jvp`."
        raise Error(f"The derivative in {what} is not implemented.", hint=hint, where=source)

    return custom_jvp(ir.build(lambda x: [x], [x.type]), refuse, [x])[0]


def stop_gradient(x: Any) -> Any:
    return operations.pointwise(held, x)


def require(ok: Any, message: str) -> None:
    """Raise a ValueError when the program runs, unless all of `ok` is true."""
    operations.check_all(ok, lambda: ValueError(message))


def assume(ok: Value, what: str) -> bool:
    """Whether the code that follows may count on `ok`, as it may until a call finds it false."""
    site = Site(what)
    if site.guess is None:
        site.check(ok, lambda: True)
    return site.guess is None


def along_all(combine: ir.Op, x: Value) -> Value:
    """Combine all the elements of `x`."""
    return ops.reduce(x, combine=combine, axes=tuple(range(x.ndim))) if x.ndim else x


def any_of(mask: Value) -> Value:
    return along_all(ops.bitwise_or, mask)
