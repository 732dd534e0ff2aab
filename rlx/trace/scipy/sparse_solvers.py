"""`scipy.sparse.linalg`: solving systems, with derivatives in the matrix and the right side."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import FLOAT64, INT64, real_dtype
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array, number
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy import sparse, sparse_parts
from rlx.trace.scipy.routines import along_all
from rlx.trace.scipy.sparse_parts import Part
from rlx.trace.scipy.systems import System
from rlx.transforms.common import conjugate, held

#: The solves of a derivative are as exact as the one that it is of, within these bounds.
_LOOSEST, _TIGHTEST_IN_ULPS = 1e-5, 100


class _Operator:
    """A square matrix, sparse or dense, as operands of a `System`."""

    def __init__(self, a: Any, dtype: np.dtype) -> None:
        self.parts = sparse.numeric_parts(a, dtype) if sparse.is_sparse(a) else []
        stored = [x for part in self.parts for x in (part.data, *part.places)]
        self.operands = stored or [operations.asarray(a, dtype).value]

    def with_operands(self, operands: Sequence[Value]) -> list[Part]:
        rest = iter(operands)
        return [part.holding(next(rest), *(next(rest) for _ in part.places)) for part in self.parts]

    def multiply(self, x: Value, *operands: Value) -> Value:
        if self.parts:
            return sparse_parts.product(self.with_operands(operands), x)
        return ir.reshape_to(operands[0] @ ir.reshape_to(x, (*x.shape, 1)), x.shape)


def _dtype_of_square(name: str, a: Any, size: axes.Dim) -> np.dtype:
    if sparse.is_sparse(a) and sparse.shape_of(a) == (size, size):
        return sparse.dtype_of(a)
    if type(a) in (Tracer, np.ndarray) and operations.asarray(a).dims == (size, size):
        return a.dtype
    raise NotCovered(f"scipy.sparse.linalg.{name}", "an operator, or shapes that do not match")


def _inner(a: Value, b: Value) -> Value:
    return along_all(ops.add, conjugate(a) * b)


def _norm(x: Value) -> Value:
    return ops.sqrt(ir.astype(_inner(x, x), real_dtype(x.dtype)))


def _conjugate_gradients(
    multiply: Callable[[Value], Value],
    precondition: Callable[[Value], Value],
    b: Value,
    start: Value | None,
    tolerance: Value,
    most: Value,
) -> tuple[Value, Value]:
    """The solution, and whether it came within the tolerance with a step to spare."""

    def step(trip: Value, _: Value, x: Value, r: Value, p: Value, old: Value) -> list[Value]:
        z = precondition(r)
        rho = _inner(r, z)
        p = z + ops.where(trip > 0, rho / old, 0) * p
        q = multiply(p)
        alpha = rho / _inner(p, q)
        r = r - alpha * q
        return [~(_norm(r) < tolerance), trip + 1, x + alpha * p, r, p, rho]

    zeros, is_zero = ir.zeros(b.type), ops.equal(_norm(b), 0)
    r = b if start is None else b - multiply(start)
    state = [ir.index(0), start or zeros, r, zeros, _inner(zeros, zeros)]
    steps, x, *_ = ir.loop(step, state, limit=most, go=~(_norm(r) < tolerance) & ~is_zero)
    return ops.where(is_zero, b, x), is_zero | (steps < most)


@implements("scipy.sparse.linalg.cg")
def cg(
    A: Any,
    b: Array,
    x0: Array = None,
    *,
    rtol: Array = 1e-5,
    atol: Array = 0.0,
    maxiter: Array = None,
    M: Any = None,
    callback: Any = None,
) -> tuple[Tracer, Any]:
    """Its derivative is that of the exact solution, and NaN unless the iteration has converged."""
    vectors = [operations.asarray(x) for x in ([b] if x0 is None or type(x0) is str else [b, x0])]
    size = vectors[0].dims[0] if vectors[0].ndim else 0
    is_plain = all(x.dims in ((size,), (size, 1)) for x in vectors) and type(size) is int
    if callback is not None or type(x0) is str or atol is None or not (is_plain and size):
        raise NotCovered("scipy.sparse.linalg.cg", "a callback, or these vectors or options")
    given = [_dtype_of_square("cg", x, size) for x in (A, M) if x is not None]
    dtype = dtypes.promote(*(dtypes.inexact(x) for x in (given[0], vectors[0].dtype)))
    if dtype.char not in "fdFD" or dtypes.promote(dtype, *given) != dtype:
        raise NotCovered("scipy.sparse.linalg.cg", "these dtypes")
    operations.check_all(~(operations.asarray(atol) < 0), lambda: ValueError("`atol` is negative"))
    a, m = _Operator(A, dtype), None if M is None else _Operator(M, dtype)
    b, *starts = (operations.asarray(x.reshape(-1), dtype).value for x in vectors)
    most = operations.asarray(10 * vectors[0].size if maxiter is None else maxiter, INT64).value
    relative, absolute = (held(operations.asarray(x, FLOAT64).value) for x in (rtol, atol))
    length, count = ir.astype(_norm(held(b)), FLOAT64), len(a.operands)
    tolerance = ops.maximum(absolute, relative * length)

    def iterate(
        operands: Sequence[Value], b: Value, start: Any, tolerance: Value, most: Value
    ) -> Any:
        return _conjugate_gradients(
            lambda x: a.multiply(x, *operands[:count]),
            lambda r: m.multiply(r, *operands[count:]) if m else r,
            b,
            start,
            ir.astype(tolerance, real_dtype(dtype)),
            most,
        )

    def solve(is_transposed: bool, b: Value, *rest: Value) -> Value:
        *operands, share, most, is_solution = rest
        flip = conjugate if is_transposed else lambda x: x
        x, is_done = iterate(operands, flip(b), None, share * ir.astype(_norm(b), FLOAT64), most)
        return ops.where(is_done & is_solution, flip(x), math.nan)

    operands = [*a.operands, *map(held, m.operands if m else [])]
    x, is_done = iterate(
        [*map(held, operands)], held(b), next(map(held, starts), None), tolerance, most
    )
    share = ops.minimum(ops.where(length > 0, tolerance / length, relative), _LOOSEST)
    share = ops.maximum(share, _TIGHTEST_IN_ULPS * float(np.finfo(dtype).eps))
    settings = share, ops.maximum(most, 10 * b.shape[0]), is_done
    system = System(lambda x, *rest: a.multiply(x, *rest[:count]), solve)
    x = system.solution(b, *operands, *settings, known=x)
    return new_array(x), number(ops.where(is_done, 0, most))
