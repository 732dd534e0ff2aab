"""`scipy.linalg`: Sylvester's and Lyapunov's equations, and the square root of a matrix.

In Schur's basis each is solved a column at a time (Bartels and Stewart; Bjorck and Hammarling).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import absolute, where
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.linalg import real_if
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy.linalg import require_finite, require_solved
from rlx.trace.scipy.routines import (
    along_all,
    any_of,
    assume,
    fixed_shape,
    with_rule,
    writing,
)
from rlx.trace.scipy.schur import schur
from rlx.trace.scipy.systems import System
from rlx.transforms.common import align_left, swap
from rlx.transforms.factorisations import adjoint, diagonal, height


def _by_columns(start: Value, column: Callable[[Value, Value], Value]) -> Value:
    """Fill in a matrix. `column(j, matrix)` may read the columns before `j`."""

    def step(j: Value, y: Value) -> list[Value]:
        return [ir.update_axis(y, column(j, y), 1, j)]

    return ir.repeat(start.shape[1], step, [start])[0]


def _two_sided(is_discrete: bool, q: Value, a: Value, b: Value) -> Value:
    """The `x` of `a @ x + x @ b = q`, or if `is_discrete` of `x - a @ x @ b = q`."""
    (t, u), (s, v) = schur(a), schur(b)
    c, identity = (
        adjoint(u) @ ir.astype(q, t.dtype) @ v,
        ir.astype(ops.equal(height(t), 0), t.dtype),
    )

    def column(j: Value, y: Value) -> Value:
        right, known, own = (
            ir.slice_axis(c, 1, j, 1),
            y @ ir.slice_axis(s, 1, j, 1),
            ops.gather(s, j, j),
        )
        if is_discrete:
            return ops.triangular_solve(identity - own * t, right + t @ known, lower=False)
        return ops.triangular_solve(t + own * identity, right - known, lower=False)

    return ir.astype(u @ _by_columns(ir.zeros(c.type), column) @ adjoint(v), q.dtype)


def _system(on_host: Callable[..., np.ndarray], is_discrete: bool = False) -> System:
    """Given one matrix and not two, that on the right is its adjoint."""

    def sides(a: Value, *b: Value) -> tuple[Value, Value]:
        return a, b[0] if b else adjoint(a)

    def multiply(x: Value, *matrices: Value) -> Value:
        a, b = sides(*matrices)
        return x - a @ x @ b if is_discrete else a @ x + x @ b

    def solve(is_transposed: bool, q: Value, *matrices: Value) -> Value:
        return ir.with_routine(
            writing(lambda q, *matrices: on_host(*matrices, q)),
            lambda q, *matrices: _two_sided(is_discrete, q, *sides(*matrices)),
            q,
            *(map(swap, matrices) if is_transposed else matrices),
        )

    return System(multiply, solve)


_SYLVESTER = _system(scipy.linalg.solve_sylvester)


def _operands(name: str, *given: Array) -> list[Tracer]:
    """Square matrices and then a right side that fits them, all of one dtype."""
    arrays = [operations.asarray(x) for x in given]
    *squares, right = shapes = [fixed_shape(x, f"scipy.linalg.{name}") for x in arrays]
    fits = len(right) == 2 and min(right) > 0
    fits = fits and (squares * 2 or [right] * 2)[:2] == [right[:1] * 2, right[1:] * 2]
    if not fits or len({dtypes.inexact(x.dtype).char.lower() for x in arrays}) > 1:
        raise NotCovered(f"scipy.linalg.{name}", f"the shapes {shapes}, or mixed precisions")
    if any(x.dtype.char not in "fdFDl" for x in arrays):
        raise NotCovered(f"scipy.linalg.{name}", "narrow dtypes")
    dtype = dtypes.promote(*(dtypes.inexact(x.dtype) for x in arrays))
    return [operations.asarray(x, dtype) for x in arrays]


def _solved(system: System, *operands: Tracer) -> Tracer:
    *matrices, q = (x.value for x in operands)
    return new_array(system.solution(q, *matrices))


@implements("scipy.linalg.solve_sylvester")
def solve_sylvester(a: Array, b: Array, q: Array) -> Tracer:
    require_finite(*(operands := _operands("solve_sylvester", a, b, q))[:2])
    return _solved(_SYLVESTER, *operands)


@implements("scipy.linalg.solve_continuous_lyapunov")
def solve_continuous_lyapunov(a: Array, q: Array) -> Tracer:
    require_finite(*(operands := _operands("solve_continuous_lyapunov", a, q)))
    return _solved(_system(scipy.linalg.solve_continuous_lyapunov), *operands)


@implements("scipy.linalg.solve_discrete_lyapunov")
def solve_discrete_lyapunov(a: Array, q: Array, method: str | None = None) -> Tracer:
    operands = _operands("solve_discrete_lyapunov", a, q)
    if method not in (None, "direct", "bilinear") or operands[0].dtype.char not in "dD":
        raise NotCovered("scipy.linalg.solve_discrete_lyapunov", "this method or precision")
    require_finite(*operands)
    on_host = functools.partial(scipy.linalg.solve_discrete_lyapunov, method=method)
    require_solved(x := _solved(_system(on_host, True), *operands), "singular matrix")
    return x


def _root(a: Value) -> Value:
    """The principal root. Its imaginary part is exactly zero if it is real."""
    t, z = schur(a)
    values, rows = diagonal(t), ir.positions((a.shape[0], 1), 0)
    noise = along_all(ops.maximum, absolute(a)) * (a.shape[0] * float(np.finfo(a.dtype).eps))
    is_negative = (ops.real(values) < 0) & (absolute(ops.imag(values)) <= noise)
    roots = ops.sqrt(where(is_negative, ir.astype(ops.real(values), t.dtype), values))

    def column(j: Value, u: Value) -> Value:
        own, above = ops.gather(roots, j), where(rows < j, ir.slice_axis(t, 1, j, 1), 0)
        # Where two roots are zero and nothing links them, any value will do, and zero is taken.
        is_free = (rows >= j) | (ops.equal(align_left(roots, 2) + own, 0) & ops.equal(above, 0))
        matrix = where(ops.equal(height(u), 0), where(is_free, 1, u + own), u)
        return where(ops.equal(rows, j), own, ops.triangular_solve(matrix, above, lower=False))

    found = z @ _by_columns(ir.zeros(t.type), column) @ adjoint(z)
    if a.dtype.kind == "c":
        return found
    return where(any_of(is_negative), found, ir.astype(ops.real(found), t.dtype))


def _root_tangent(tangents: Sequence[Value], root: Value, _: Any) -> Value:
    return _SYLVESTER.solution(ir.astype(tangents[0], root.dtype), root, root)


@implements("scipy.linalg.sqrtm")
def sqrtm(A: Array) -> Any:
    (a,) = _operands("sqrtm", A)
    value = functools.partial(ir.with_routine, writing(scipy.linalg.sqrtm), _root)
    root = new_array(with_rule(value, _root_tangent)(a.value))
    if a.dtype.kind == "c":
        return root
    is_real = ~(abs(root.imag) > 0).any()
    if assume(is_real.value, "the dtype of `sqrtm`"):
        return arranging.copy(root.real)
    return real_if(is_real, root)[0]
