"""The complex Schur form, by the QR algorithm (Golub and Van Loan, sections 7.4 and 7.5).

Unlike eigenvectors it is stable for every matrix. It has no derivative, so its users bring rules.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import absolute, where
from rlx.ir.types import complex_dtype
from rlx.trace.scipy.routines import along_all
from rlx.transforms.common import align_left, conjugate, sum_over

#: An eigenvalue takes two or three sweeps, so with this many each the matrix must hold a NaN.
_MOST_SWEEPS = 40
#: One sweep in so many has an arbitrary shift, which breaks any cycle.
_ODD_SWEEP = 11


def _length(x: Value) -> Value:
    return ir.astype(ops.sqrt(along_all(ops.add, absolute(x) * absolute(x))), x.dtype)


def _hessenberg(both: Value) -> Value:
    """`both` is a matrix above the identity. Reflect its columns, and the matrix's rows alike."""
    size = both.shape[1]
    places, rows = ops.iota(size=size), ops.iota(size=2 * size)

    def reflect(k: Value, both: Value) -> list[Value]:
        v = where(places > k, ops.gather(both, places, ir.broadcast_to(k, (size,))), 0)
        head = ops.gather(v, k + 1)
        phase = where(ops.equal(head, 0), 1, head / ir.astype(absolute(head), v.dtype))
        v += where(ops.equal(places, k + 1), phase * _length(v), 0)
        v = where(ops.equal(_length(v), 0), v, v / _length(v))
        column = align_left(ops.gather(v, rows), 2)
        both -= 2 * column * sum_over(conjugate(column) * both, [0])
        return [both - 2 * align_left(sum_over(both * v, [1]), 2) * conjugate(v)]

    return ir.repeat(max(size - 2, 0), reflect, [both])[0]


def _rotated(x: Value, axis: int, k: Value, cosine: Value, sine: Value) -> Value:
    a, b = (ir.slice_axis(x, axis, k + i, 1) for i in range(2))
    pair = conjugate(cosine) * a + conjugate(sine) * b, cosine * b - sine * a
    return ir.update_axis(x, ops.concatenate(*pair, axis=axis), axis, k)


def schur(a: Value) -> tuple[Value, Value]:
    """An upper triangular `t` and a unitary `z`, with `a = z @ t @ z.conj().T`."""
    size, dtype = a.shape[0], complex_dtype(a.dtype)
    rows, columns = (ir.positions(a.shape, axis) for axis in range(2))
    a, identity = ir.astype(a, dtype), ir.astype(ops.equal(rows, columns), dtype)
    if size == 1:
        return a, identity
    largest = along_all(ops.maximum, absolute(a))
    unit, places = ir.astype(where(largest > 0, largest, 1), dtype), ops.iota(size=size)

    def active_block(both: Value) -> tuple[Value, Value]:
        """The first and the last row of the lowest block that is not triangular yet."""
        is_linked = absolute(ops.gather(both, places, places - 1)) > float(np.finfo(dtype).eps)
        last = along_all(ops.maximum, where(is_linked, places, 0))
        return along_all(ops.maximum, where(~is_linked & (places < last), places, 0)), last

    def sweep(trip: Value, both: Value) -> list[Value]:
        first, last = active_block(both)
        p, q, r, s = (ops.gather(both, last - i, last - j) for i in (1, 0) for j in (1, 0))
        half = (p - s) / 2
        root = ops.sqrt(half * half + q * r)
        # Wilkinson's shift is the eigenvalue of the last 2 by 2 block that is nearer to its corner.
        offset = half - where(absolute(half - root) < absolute(half + root), root, -root)
        shift = s + where(trip % _ODD_SWEEP < _ODD_SWEEP - 1, offset, r * (0.7 + 0.4j))

        def chase(step: Value, both: Value) -> Sequence[Value]:
            k, column = first + step, first + ops.maximum(step - 1, 0)
            x = ops.gather(both, k, column) - where(step > 0, 0, shift)
            y = ops.gather(both, k + 1, column)
            radius = ir.astype(ops.hypot(absolute(x), absolute(y)), dtype)
            is_zero = ops.equal(radius, 0)
            cosine, sine = where(is_zero, 1, x / radius), where(is_zero, 0, y / radius)
            both = _rotated(both, 0, k, cosine, sine)
            return [_rotated(both, 1, k, conjugate(cosine), conjugate(sine))]

        (both,) = ir.repeat(last - first, chase, [both])
        return [active_block(both)[1] > 0, both]

    start = _hessenberg(ops.concatenate(a / unit, identity, axis=0))
    (both,) = ir.loop(sweep, [start], limit=_MOST_SWEEPS * size)
    t, z = (ir.slice_axis(both, 0, i * size, size) for i in range(2))
    return where(rows <= columns, t * unit, 0), z
