"""The Bessel functions J, Y, I and K, of real orders and arguments.

Each starts from an integral over the whole line whose integrand has one peak and does not
oscillate. The trapezoid rule converges geometrically on those (Trefethen and Weideman, 2014).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.ops import absolute, cos, cosh, equal, exp, floor, lgamma, log, sin, sinh, sqrt, where
from rlx.ir.types import FLOAT64, INT64
from rlx.trace.numpy.bessel import bessel
from rlx.trace.numpy.elementary import isfinite, isinf, isnan
from rlx.trace.scipy.routines import (
    Formula,
    along_all,
    any_of,
    special_function,
    without_derivative,
)
from rlx.trace.scipy.special import special

#: The step of the trapezoid rule is at most this, and at most this share of the peak's width.
_STEP, _STEP_IN_WIDTHS = 0.16, 0.5
#: A term this much smaller than the sum changes nothing.
_NEGLIGIBLE = 1e-18
#: The widest integrand is that of the least argument, and has fallen after this many steps.
_MOST_STEPS = 6000


def _trapezoid(terms: Callable[[Value], Sequence[Value]], curvature: Value) -> list[Value]:
    """The integrals of `terms(t)`, summed outwards from zero until the first has died away."""
    step = 1 / sqrt(_STEP**-2 + curvature / _STEP_IN_WIDTHS**2)

    def add_pair(trip: Value, *totals: Value) -> list[Value]:
        t = ir.astype(trip + 1, FLOAT64) * step
        added = [a + b for a, b in zip(terms(t), terms(-t))]
        return [any_of(added[0] > _NEGLIGIBLE * totals[0]), *map(ops.add, totals, added)]

    totals = ir.loop(add_pair, terms(ir.zeros(step.type)), limit=_MOST_STEPS)
    return [total * step for total in totals]


def _scaled_k(v: Value, x: Value, log_scale: Value) -> Value:
    """`exp(x + log_scale)` times half the integral of `exp(v * t - x * cosh(t))`."""
    v = absolute(v)
    radius = ops.hypot(v, x)
    gap = x * (x / (radius + v))

    def term(t: Value) -> list[Value]:  # Here `t` counts from the peak, at `arcsinh(v / x)`.
        half = sinh(t / 2)
        return [exp(-(2 * half * gap) * half - ops.scale(v, ops.expm1(t) - t))]

    (total,) = _trapezoid(term, where(x > 0, radius, math.nan))
    peak = v * where(isfinite(v / x), ops.arcsinh(v / x), log(2 * v) - log(x)) - v * v / (
        radius + x
    )
    found = where(equal(x, 0), math.inf, exp(peak + log_scale + log(total / 2)))
    return where(x < 0, math.nan, found)


def _scaled_i(v: Value, x: Value, log_scale: Value) -> Value:
    """`exp(log_scale - x)` times Poisson's integral, over `u` where its variable is `tanh(u)`."""
    power = v + 0.5
    radius = ops.hypot(power, x)
    # The peak is where `tanh(u)` is `middle`, which is `rest` short of one.
    middle = x / (radius + power)
    rest = (power + power * power / (radius + x)) / (radius + power)

    def term(t: Value) -> list[Value]:
        spread = ops.expm1(2 * t)
        growth = spread * (1 + middle) / 2
        moved = where(isinf(growth), 1, growth / (1 + growth))
        return [exp(x * rest * moved + 2 * power * (t - ops.log1p(growth)))]

    (total,) = _trapezoid(term, 4 * power)
    peak = power * log(x / 2 * rest * (1 + middle)) - log(x / 2) / 2 - x * rest - lgamma(power)
    found = exp(peak + log_scale + log(total / math.sqrt(math.pi)))
    return where(equal(x, 0) & ~isnan(v), ir.astype(equal(v, 0), FLOAT64), found)


def _hankel(v: Value, x: Value) -> list[Value]:
    """J and Y of the orders `v - 1` and `v`, for `0 <= v < 1`.

    They are the parts of Hankel's integral, along the path of steepest descent for order zero.
    """

    def terms(t: Value) -> list[Value]:
        angle, slope = math.pi / 2 + ops.arctan(sinh(t)), 1 / cosh(t)
        fall = -x * sinh(t) * ops.tanh(t)
        heights = [exp(fall - order * t) for order in (v - 1, v)]
        parts = [heights[0] + heights[1]]
        for height, order in zip(heights, (v - 1, v)):
            cosine, sine = height * cos(order * angle), height * sin(order * angle)
            parts += [cosine + sine * slope, cosine * slope - sine]
        return parts

    _, *parts = _trapezoid(terms, 2 * x)
    cosine, sine, found = cos(x) / math.pi, sin(x) / math.pi, []
    for real, imaginary in (parts[:2], parts[2:]):
        found += [sine * real + cosine * imaginary, sine * imaginary - cosine * real]
    return found


def _ratio(v: Value, x: Value, is_needed: Value) -> Value:
    """`J(v + 1) / J(v)` by its continued fraction, which converges slowest where `x` is `v`."""
    depth = 25 + 10 * ops.cbrt(along_all(ops.maximum, where(is_needed & isfinite(x), x, 0)))
    count = ir.astype(ops.maximum(depth, 0), INT64)

    def deepen(trip: Value, ratio: Value) -> list[Value]:
        return [x / (2 * (v + ir.astype(count - trip, FLOAT64)) - x * ratio)]

    return ir.repeat(count, deepen, [ir.zeros(x.type)])[0]


def _j_and_y(v: Value, x: Value) -> tuple[Value, Value]:
    """For `v >= 0` and `x >= 0`. Recurring upwards is stable for Y, and for J while `v < x`."""
    count = floor(v)

    def is_rising(k: Value | int, y: Value) -> Value:
        return (count > k) & isfinite(y)

    def rise(trip: Value, *pairs: Value) -> list[Value]:
        k = ir.astype(trip, FLOAT64)
        factor, rising = 2 * (v - count + k) / x, is_rising(k, pairs[3])
        risen = [*pairs[2:], *(factor * now - old for old, now in zip(pairs, pairs[2:]))]
        pairs = tuple(where(rising, new, old) for new, old in zip(risen, pairs))
        return [any_of(is_rising(k + 1, pairs[3])), *pairs]

    # At zero the integrand never falls. That case is settled below.
    start = _hankel(v - count, where(equal(x, 0), 1, x))
    _, y_before, j, y = ir.loop(rise, start, go=any_of(is_rising(0, start[3])))
    # Past that point J follows from Y by the Wronskian.
    is_small = x < v + 0.5
    small = (2 / math.pi) / ((x * _ratio(v, x, is_small) - 2 * v) * y + x * y_before)
    j = where(isinf(y), 0, where(is_small, small, j))
    at_zero = equal(x, 0) & ~isnan(v)
    return where(at_zero, ir.astype(equal(v, 0), FLOAT64), j), where(at_zero, -math.inf, y)


def _half_turns(v: Value) -> tuple[Value, Value]:
    """The cosine and the sine of `pi * v`, with their zeros exact."""
    whole = ops.rint(v)
    sign, part = 1 - 2 * ops.fmod(absolute(whole), 2), v - whole
    return sign * sin(math.pi * (0.5 - absolute(part))), sign * sin(math.pi * part)


def _with_parity(v: Value, x: Value, found: Value) -> Value:
    """J or I at `x`, from `found` at `abs(x)`. Left of zero only whole orders are real."""
    return where(x < 0, where(equal(v, floor(v)), _half_turns(v)[0] * found, math.nan), found)


def _j(v: Value, x: Value) -> Value:
    (j, y), (cosine, sine) = _j_and_y(absolute(v), absolute(x)), _half_turns(v)
    return _with_parity(v, x, where(v < 0, ops.scale(cosine, j) + ops.scale(sine, y), j))


def _y(v: Value, x: Value) -> Value:
    (j, y), (cosine, sine) = _j_and_y(absolute(v), absolute(x)), _half_turns(v)
    return where(x < 0, math.nan, where(v < 0, ops.scale(cosine, y) - ops.scale(sine, j), y))


def _i(is_scaled: bool, v: Value, x: Value) -> Value:
    size = absolute(x)
    log_scale = ir.zeros(x.type) if is_scaled else size
    found = _scaled_i(absolute(v), size, log_scale)
    share = where(v < 0, _half_turns(v)[1] * (-2 / math.pi), 0)
    (reflected,) = ir.cond(
        any_of(absolute(share) > 0),
        lambda: [ops.scale(share, _scaled_k(v, size, log_scale - 2 * size))],
        lambda: [ir.zeros(x.type)],
    )
    return _with_parity(v, x, found + reflected)


def _k(is_scaled: bool, v: Value, x: Value) -> Value:
    return _scaled_k(v, x, ir.zeros(x.type) if is_scaled else -x)


def _plain_k(v: Value, x: Value) -> Value:
    return where(equal(x, math.inf) & isfinite(v), 0, _k(False, v, x))


def _scaled(v: Value, x: Value) -> Value:
    """SciPy's `k0e` and `k1e` have a limit at infinity, where its `kve` has none."""
    return where(equal(x, math.inf), 0, _k(True, v, x))


def _register(name: str, compute: Formula, below: float, above: float, own: Formula) -> Formula:
    """The slope is made of the functions of the orders `below` and `above`, and `own(x)` of it."""

    def slope(out: Value, v: Value, x: Value) -> Value:
        return below * family(v - 1, x) + above * family(v + 1, x) + ops.scale(own(x), out)

    def of_fixed_order(v: Value, x: Value) -> Value:
        return family(without_derivative(v, f"the order of `scipy.special.{name}`"), x)

    family: Formula = special_function(name, compute, lambda out, v, x: _zero(x), slope)
    special(name, double=True)(of_fixed_order)
    return of_fixed_order


def _zero(x: Value) -> Value:
    return ir.zeros(x.type)


def _minus_sign(x: Value) -> Value:
    return ir.astype(x < 0, FLOAT64) - ir.astype(x > 0, FLOAT64)


_jv = _register("jv", _j, 0.5, -0.5, _zero)
_yv = _register("yv", _y, 0.5, -0.5, _zero)
_register("iv", functools.partial(_i, False), 0.5, 0.5, _zero)
_register("ive", functools.partial(_i, True), 0.5, 0.5, _minus_sign)
_kv = _register("kv", _plain_k, -0.5, -0.5, _zero)
_register("kve", functools.partial(_k, True), -0.5, -0.5, lambda x: _zero(x) + 1)
special("yn", double=True)(lambda n, x: _yv(ops.trunc(n), x))
special("kn", double=True)(lambda n, x: _kv(ops.trunc(n), x))


def _register_order(name: str, compute: Formula, order: int, slope: Formula) -> Formula:
    """SciPy has much quicker code for the orders zero and one."""
    function = special_function(name, lambda x: compute(ir.full(x.type, order), x), slope)
    return special(name, double=True)(function)


_j0: Formula = _register_order("j0", _j, 0, lambda out, x: -_j1(x))
_j1: Formula = _register_order("j1", _j, 1, lambda out, x: (_j0(x) - _jv(_zero(x) + 2, x)) / 2)
_y0: Formula = _register_order("y0", _y, 0, lambda out, x: -_y1(x))
_y1: Formula = _register_order("y1", _y, 1, lambda out, x: _y0(x) - out / x)
_k0: Formula = _register_order("k0", _plain_k, 0, lambda out, x: -_k1(x))
_k1: Formula = _register_order("k1", _plain_k, 1, lambda out, x: -_k0(x) - out / x)
_k0e: Formula = _register_order("k0e", _scaled, 0, lambda out, x: out - _k1e(x))
_k1e: Formula = _register_order("k1e", _scaled, 1, lambda out, x: out - _k0e(x) - out / x)
for _order in (0, 1):
    special(f"i{_order}", double=True)(functools.partial(bessel, _order, False))
    special(f"i{_order}e", double=True)(functools.partial(bessel, _order, True))
