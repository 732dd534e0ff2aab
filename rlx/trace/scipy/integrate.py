"""`scipy.integrate`: rules for samples, and initial value problems."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.integrate

from rlx.ir import integers
from rlx.ir.types import COMPLEX128, FLOAT64
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays.dims import bound, length
from rlx.trace.core import containers
from rlx.trace.core.coverage import NotCovered
from rlx.trace.core.guesses import Site
from rlx.trace.core.state import current
from rlx.trace.flow import branches
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.shapes import moveaxis
from rlx.trace.scipy import runge_kutta
from rlx.trace.scipy.objects import call
from rlx.trace.scipy.routines import assume, fixed_shape, require

#: A result from SciPy itself, for its class, its keys and the message of success.
_SOLVED = scipy.integrate.solve_ivp(lambda t, y: y, (0, 0), [0])
_FAILURE = "Required step size is less than spacing between numbers."
_LEAST_RTOL = 100 * float(np.finfo(FLOAT64).eps)
#: Until a run needs more, there is room for this many steps, or numbers if those are fewer.
_FIRST_STEPS, _FIRST_ELEMENTS, _SAVED_SPARE = 1 << 9, 1 << 18, 64

containers.CONTAINERS[type(_SOLVED)] = containers.CONTAINERS[dict]


def _samples(name: str, y: Array, x: Array, dx: Array, axis: int) -> tuple[Array, Array]:
    """The values with `axis` last, and the widths of the intervals between them."""
    y, given = operations.asarray(y), operations.asarray(dx if x is None else x)
    fits = not given.ndim if x is None else given.ndim in (1, y.ndim) and given.ndim
    if not fits or not y.ndim or 0 in y.dims or "b" in (y.dtype.kind, given.dtype.kind):
        raise NotCovered(f"scipy.integrate.{name}", "booleans, or arrays of these shapes")
    y = moveaxis(y, axis, -1)
    if x is None:
        return y, dx
    x = given if given.ndim == 1 else moveaxis(given, axis, -1)
    message = "If given, length of x along axis must be the same as y."
    require(x.shape[-1] == y.shape[-1], message)
    return y, np.diff(x)


@implements("scipy.integrate.trapezoid")
def trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    if x is not None and not np.ndim(x):
        raise NotCovered("scipy.integrate.trapezoid", "an `x` of no axes")
    return np.trapezoid(operations.asarray(y), x, dx, axis)


@implements("scipy.integrate.cumulative_trapezoid")
def cumulative_trapezoid(
    y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1, initial: Any = None
) -> Array:
    y, widths = _samples("cumulative_trapezoid", y, x, dx, axis)
    if initial is not None and initial != 0:
        raise ValueError("`initial` must be `None` or `0`.")
    areas = widths * (y[..., 1:] + y[..., :-1]) / 2.0
    sums = np.cumulative_sum(areas, axis=-1, include_initial=initial is not None)
    return np.moveaxis(sums, -1, axis)


def _over(a: Array, b: Array) -> Array:
    """An interval of no width adds nothing."""
    return np.where(b == 0, 0, a / b)


@implements("scipy.integrate.simpson")
def simpson(y: Array, x: Array = None, *, dx: Array = 1.0, axis: int = -1) -> Array:
    """A parabola through each three samples. An odd interval takes that of the last three."""
    y, widths = _samples("simpson", y, x, dx, axis)
    count = fixed_shape(y, "scipy.integrate.simpson")[-1]
    if y.dtype.char not in "dDl" or operations.asarray(widths).dtype.char not in "dl":
        raise NotCovered("scipy.integrate.simpson", "narrow dtypes")
    widths = operations.asarray(widths, FLOAT64)
    widths = np.broadcast_to(widths, (*widths.shape[:-1], count - 1))
    if count == 2:
        return widths[..., 0] * (y[..., 0] + y[..., 1]) / 2
    end = (count - 1) // 2 * 2
    a, b = widths[..., 0:end:2], widths[..., 1:end:2]
    weights = 2 - _over(b, a), (a + b) * _over(a + b, a * b), 2 - _over(a, b)
    weights = (1, 4, 1) if x is None else weights
    total = ((a + b) / 6 * sum(w * y[..., i : end + i : 2] for i, w in enumerate(weights))).sum(-1)
    if count % 2:
        return total
    a, b = widths[..., -2], widths[..., -1]
    last = (
        _over(2 * b * b + 3 * a * b, a + b) * y[..., -1] + _over(b * b + 3 * a * b, a) * y[..., -2]
    )
    return total + (last - _over(b**3, a * (a + b)) * y[..., -3]) / 6


def _real(x: Array) -> Array:
    return operations.asarray(x, FLOAT64)


@implements("scipy.integrate.solve_ivp", creates=True, exact_order=True)
def solve_ivp(
    fun: Any,
    t_span: Any,
    y0: Array,
    method: Any = "RK45",
    t_eval: Array = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    *,
    rtol: Array = 1e-3,
    atol: Array = 1e-6,
    max_step: Array = math.inf,
    first_step: Array = None,
    **others: Any,
) -> Any:
    name = "scipy.integrate.solve_ivp"
    if method not in ("RK45", scipy.integrate.RK45):
        raise NotCovered(name, f"the method {method}")
    if dense_output or events is not None or vectorized or others:
        raise NotCovered(name, "`dense_output`, `events`, `vectorized` or an unknown option")
    y, atol = operations.asarray(y0), _real(atol)
    times = None if t_eval is None else operations.asarray(t_eval)
    shapes = [x.dims for x in (y, times) if x is not None]
    are_vectors = all(len(x) == 1 and integers.bounds(length(*x))[0] > 0 for x in shapes)
    if not are_vectors or atol.dims not in ((), y.dims):
        raise NotCovered(name, "arrays of these shapes")
    y = arranging.copy(operations.asarray(y, COMPLEX128 if y.dtype.kind == "c" else FLOAT64))
    start, end = (_real(t)[()] for t in t_span)
    if times is not None:
        is_inside = (times >= np.minimum(start, end)) & (times <= np.maximum(start, end))
        require(is_inside, "Values in `t_eval` are not within `t_span`.")
        is_sorted = (np.diff(_real(times)) * np.sign(end - start) > 0) | (start == end)
        require(is_sorted, "Values in `t_eval` are not properly sorted.")
    require(np.isfinite(y), "All components of the initial state `y0` must be finite.")
    require(~(_real(max_step) <= 0), "`max_step` must be positive.")
    require(~(atol < 0), "`atol` must be positive.")
    if first_step is not None:
        require((first_step := _real(first_step)) > 0, "`first_step` must be positive.")
        require(first_step <= abs(end - start), "`first_step` exceeds bounds.")
    extra = () if args is None else tuple(args)
    tolerances = np.maximum(_real(rtol), _LEAST_RTOL), atol, _real(max_step), first_step
    state = call(runge_kutta.stepper, fun, extra, (start, end), y, *tolerances)
    if times is None:
        site = Site("the number of steps of `solve_ivp`")
        # A saved function gets no second try.
        spare = _SAVED_SPARE if current().world.closed_to else 1
        room = site.guess or spare * min(max(_FIRST_ELEMENTS // bound(*y.dims), 16), _FIRST_STEPS)
        times, states, count = call(runge_kutta.every_step, state, room)
        needed = operations.asarray(count).value
        site.check(needed <= room, lambda seen: 2 * int(seen), needed)
        times, states = times[:count], states[:count]
    else:
        states, reached = call(runge_kutta.at_times, state, _real(times))
        times = arranging.copy(times)
        # Only a failure makes the result shorter, and most programs would rather know its size.
        if not assume(operations.asarray(reached >= times.size).value, "the end of `solve_ivp`"):
            times, states = times[:reached], states[:reached]
    has_failed = state.has_failed
    found = {
        "t": times,
        "y": states.T,
        "nfev": state.evaluations,
        "status": -1 * has_failed,
        "success": has_failed == 0,
        "message": branches.branch(
            branches.truth(has_failed), lambda: _FAILURE, lambda: _SOLVED.message
        ),
    }
    return current().made(type(_SOLVED)(_SOLVED | found))
