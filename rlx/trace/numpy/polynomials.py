"""Polynomials as arrays of coefficients: the highest power first, but last in `np.polynomial`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from rlx import ir
from rlx.ir.types import FLOAT64, kind
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array, result
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.numpy import linalg
from rlx.trace.numpy.products import promoted
from rlx.trace.numpy.registry import Array, implements, unsupported
from rlx.trace.numpy.signals import convolve
from rlx.trace.numpy.sorting import pick, sort

#: Up to this many coefficients, Horner's rule is written out, so that it fuses into one pass.
_LONGEST_UNROLLED = 32


def _coefficients(p: Array) -> Tracer:
    if isinstance(p, np.poly1d):
        raise unsupported("Arithmetic on a `numpy.poly1d`, rather than on its `.coeffs`,")
    p = operations.asarray(p)
    return p if p.ndim else p[None]


def _horner(p: Tracer, x: Any, start: Tracer) -> Tracer:
    """`start`, taken through one step of Horner's rule for each coefficient."""
    if isinstance(p.dims[0], int) and p.dims[0] <= _LONGEST_UNROLLED:
        for coefficient in p:
            start = start * x + coefficient
        return start
    first = start * x + pick(p, operations.asarray(0))

    def step(trip: ir.Value, value: ir.Value) -> list[ir.Value]:
        return [(new_array(value, first.dims) * x + pick(p, result(trip))).value]

    zero = arranging.broadcast_to(operations.asarray(start, first.dtype), first.dims)
    return result(ir.repeat(axes.length(p.dims[0]), step, [zero.value])[0], first.dims)


@implements(np.polyval)
def polyval(p: Array, x: Array) -> Tracer:
    x = _coefficients(x) if isinstance(x, np.poly1d) else operations.asarray(x)
    p = operations.asarray(p)
    if not p.ndim:
        raise TypeError("iteration over a 0-d array")
    found = _horner(p, x, operations.full(x.dims, 0, x.dtype))
    if (found.dtype, found.dims) != (x.dtype, x.dims) and p.dims[0] != 0:
        what = "`numpy.polyval` has no coefficients here, which changes the type of its result."
        refuse_unless(ir.index(axes.length(p.dims[0])) > 0, what, "Give it at least one.")
    return found


@implements(polynomial.polyval)
def ascending_polyval(x: Array, c: Array, tensor: bool = True) -> Tracer:
    c, x = _coefficients(c), x if dtypes.is_python(x) else operations.asarray(x)
    c = operations.asarray(c, dtypes.inexact(c.dtype))
    if tensor:
        c = arranging.reshape(c, (*c.dims, *[1] * operations.asarray(x).ndim))
    return _horner(c[-2::-1], x, c[-1] + x * 0)


@implements(polynomial.polyval2d)
def polyval2d(x: Array, y: Array, c: Array) -> Tracer:
    x, y = operations.asarray(x), operations.asarray(y)
    for a, b in zip((x.ndim, *x.dims), (y.ndim, *y.dims)):
        axes.agree(a, b, "x, y are incompatible")
    return ascending_polyval(y, ascending_polyval(x, c), tensor=False)


@implements(polynomial.polygrid2d)
def polygrid2d(x: Array, y: Array, c: Array) -> Tracer:
    return ascending_polyval(y, ascending_polyval(x, c))


def _aligned(*polynomials: Array) -> list[Array]:
    """The coefficients, with zeros in front of the shorter ones."""
    tracers = promoted(*map(_coefficients, polynomials))
    size = max(operations.static(p, "numpy.polyadd").shape[0] for p in tracers)
    return [
        np.append(np.zeros(size - len(p), p.dtype), p, 0) if len(p) < size else p for p in tracers
    ]


@implements(np.polyadd)
def polyadd(a1: Array, a2: Array) -> Tracer:
    return operator.add(*_aligned(a1, a2))


@implements(np.polysub)
def polysub(a1: Array, a2: Array) -> Tracer:
    return operator.sub(*_aligned(a1, a2))


def _from_first(p: Tracer, counts: Array) -> Tracer:
    """The coefficients from the first that `counts` on, and in any case the last."""
    return p[np.where(counts, operations.arange(p.dims[0]), p.size - 1).min() :]


@implements(np.polymul)
def polymul(a1: Array, a2: Array) -> Tracer:
    # One more leading zero makes a polynomial of no coefficients.
    given = map(_coefficients, (a1, a2))
    factors = (arranging.concatenate([operations.full((1,), 0, p.dtype), p], 0) for p in given)
    return convolve(*(_from_first(p, p != 0) for p in factors))


@implements(np.polydiv)
def polydiv(u: Array, v: Array) -> tuple[Tracer, Tracer]:
    v = _coefficients(v) + 0.0
    scale, (rest, v) = 1 / v[0], promoted(_coefficients(u) + 0.0, v)
    rest, steps = arranging.copy(rest), len(rest) - len(v) + 1
    quotient = operations.full((max(steps, 1),), 0, rest.dtype)
    for k in range(steps):
        quotient[k] = scale * rest[k]
        rest[k : k + len(v)] -= quotient[k] * v
    return quotient, _from_first(rest, ~np.isclose(rest, 0))


def _order(m: int) -> int:
    if (m := int(m)) < 0:
        raise ValueError("The order must not be negative")
    return m


@implements(np.polyder)
def polyder(p: Array, m: int = 1) -> Tracer:
    p = _coefficients(p)
    for _ in range(_order(m)):
        p = p[:-1] * operations.arange(p.dims[0])[:0:-1]
    return p


@implements(np.polyint)
def polyint(p: Array, m: int = 1, k: Array = None) -> Tracer:
    p, m = _coefficients(p), _order(m)
    k = _coefficients(0.0 if k is None else k)
    if 1 != len(k) < m:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    if len(k) == 1 and m > 1:
        k = k * operations.full((m,), 1, FLOAT64)
    for step in range(m):
        p = arranging.concatenate(
            [p / (operations.arange(p.dims[0])[::-1] + 1), k[step : step + 1]], 0
        )
    return p


@implements(np.polyfit)
def polyfit(
    x: Array,
    y: Array,
    deg: int,
    rcond: Array = None,
    full: bool = False,
    w: Array = None,
    cov: bool | str = False,
) -> Any:
    x, y, count = operations.asarray(x) + 0.0, operations.asarray(y) + 0.0, _order(deg) + 1
    w = None if w is None else operations.asarray(w) + 0.0
    if x.ndim != 1 or y.ndim not in (1, 2) or (w is not None and w.ndim != 1):
        raise TypeError("expected a vector for x and for w, and a vector or a matrix for y")
    matching = (x.size > 0) & (y.shape[0] == x.size) & (w is None or w.size == x.size)
    operations.check_all(matching, lambda: TypeError("expected x, y and w of one, non-zero length"))
    rcond = x.size * np.finfo(x.dtype).eps if rcond is None else rcond
    design: Array = np.vander(x, count)
    per_row = (slice(None), *[None] * (y.ndim - 1))
    if w is not None:
        design, y = operations.asarray(design * w[:, None], design.dtype), y * w[per_row]
    scale = np.sqrt((design * design).sum(axis=0))
    design = design / scale
    scaled, residuals, rank, values = linalg.lstsq(design, y, rcond)
    fit = scaled / scale[per_row]
    if full or not cov:
        return (fit, residuals, rank, values, rcond) if full else fit
    covariance = linalg.inv(design.T @ design) / np.outer(scale, scale)
    covariance = covariance if y.ndim == 1 else covariance[:, :, None]
    if cov == "unscaled":
        return fit, covariance
    message = "the number of data points must exceed order to scale the covariance matrix"
    operations.check_all(x.size > count, lambda: ValueError(message))
    variances = residuals[operations.arange(1 if y.ndim == 1 else y.dims[1])] / (x.size - count)
    return fit, covariance * variances


@implements(np.poly)
def poly(seq_of_zeros: Array) -> Any:
    given = _coefficients(seq_of_zeros)
    if given.ndim > 2 or (given.ndim == 2 and not 0 < given.shape[0] == given.shape[1]):
        raise ValueError("input must be 1d or non-empty square 2d array.")
    zeros = linalg.complex_eig(given)[0] if given.ndim == 2 else given
    if not len(zeros):
        return 1.0
    zeros = operations.asarray(zeros, np.mintypecode(zeros.dtype.char))
    p = operations.full((1,), 1, zeros.dtype)
    for zero in zeros:
        p = convolve(p, [operations.asarray(1, zeros.dtype), -zero])
    if kind(given.dtype) != "c":
        return p.real
    return linalg.real_if((sort(zeros) == sort(zeros.conj())).all(), p)[0]


@implements(np.roots)
def roots(p: Array) -> Array:
    p = _coefficients(p)
    if p.ndim != 1:
        raise ValueError("Input must be a rank-1 array.")
    if len(p) < 2:
        return operations.full((0,), 0, FLOAT64)
    refuse_unless(
        (p[0] != 0).value,
        "The leading coefficient is zero here, so `numpy.roots` would find fewer roots.",
        "Leave out the leading zeros.",
    )
    p = operations.asarray(p, dtypes.inexact(p.dtype))
    below = operations.asarray(np.eye(len(p) - 2, len(p) - 1, dtype=p.dtype))
    found = linalg.complex_eig(arranging.concatenate([-p[None, 1:] / p[0], below], 0))[0]
    return found if kind(p.dtype) == "c" else linalg.real_if((found.imag == 0).all(), found)[0]
