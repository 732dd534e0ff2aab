"""Dormand and Prince's method of order five, as plain NumPy that is traced like a user's code.

The coefficients, the control of the step and the interpolant are those of Hairer, Norsett and
Wanner, "Solving Ordinary Differential Equations I", sections II.4 to II.6.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace as State
from typing import Any

import numpy as np

from rlx.trace.scipy.routines import stop_gradient

__traced__ = True


def _size(x: Any) -> Any:
    return np.sqrt(np.real(x * np.conj(x)).sum() / x.size)


def stepper(
    function: Callable[..., Any],
    args: Any,
    span: Any,
    y: Any,
    rtol: Any,
    atol: Any,
    longest: Any,
    step: Any,
) -> State:
    """The solution so far, and what it takes to interpolate within the last step."""
    state = State(args=args)
    state.function, (state.t, state.end), state.y = function, span, y
    state.rtol, state.atol, state.longest = rtol, atol, longest
    state.direction = np.where(state.end < state.t, -1.0, 1.0)[()]
    state.evaluations, state.has_failed, state.was_rejected = 0, False, False
    state.k = _slope(state, state.t, y)
    state.before, state.width = state.t, np.float64(1)
    state.terms = y.copy(), np.zeros_like(y), np.zeros_like(y), np.zeros_like(y), np.zeros_like(y)
    state.step = stop_gradient(_first_step(state) if step is None else step)
    return state


def _slope(state: State, t: Any, y: Any) -> Any:
    state.evaluations += 1
    return np.broadcast_to(np.asarray(state.function(t, y, *state.args), y.dtype), y.shape).copy()


def _first_step(state: State) -> Any:
    """A step over which an estimate of the error is a hundredth of the tolerance."""
    span, scale = abs(state.end - state.t), state.atol + abs(state.y) * state.rtol
    if span == 0:
        return span
    size, speed = _size(state.y / scale), _size(state.k / scale)
    trial = np.minimum(np.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), span)
    h = trial * state.direction
    bend = _size((_slope(state, state.t + h, state.y + h * state.k) - state.k) / scale) / trial
    rate = np.fmax(speed, bend)
    step = np.where(rate <= 1e-15, np.maximum(1e-6, trial * 1e-3), (0.01 / rate) ** 0.2)
    return np.fmin(np.fmin(100 * trial, step), span)


def _is_short_of(state: State, t: Any) -> Any:
    return not state.has_failed and state.direction * stop_gradient(state.t - t) < 0


def _attempt(state: State) -> Any:
    """Try one step, and say whether it was taken."""
    t, y, k1 = state.t, state.y, state.k
    least = stop_gradient(10 * abs(np.nextafter(stop_gradient(t), state.direction * np.inf) - t))
    step = state.step
    if not state.was_rejected:
        step = np.where(step > state.longest, state.longest, np.maximum(step, least))[()]
    if not step >= least:
        state.has_failed = True
        return False
    after = t + step * state.direction
    after = np.where(state.direction * stop_gradient(after - state.end) > 0, state.end, after)[()]
    h = after - t
    k2 = _slope(state, t + 1 / 5 * h, y + 1 / 5 * k1 * h)
    k3 = _slope(state, t + 3 / 10 * h, y + (3 / 40 * k1 + 9 / 40 * k2) * h)
    k4 = _slope(state, t + 4 / 5 * h, y + (44 / 45 * k1 - 56 / 15 * k2 + 32 / 9 * k3) * h)
    mean = 19372 / 6561 * k1 - 25360 / 2187 * k2 + 64448 / 6561 * k3 - 212 / 729 * k4
    k5 = _slope(state, t + 8 / 9 * h, y + mean * h)
    mean = 9017 / 3168 * k1 - 355 / 33 * k2 + 46732 / 5247 * k3 + 49 / 176 * k4
    k6 = _slope(state, t + h, y + (mean - 5103 / 18656 * k5) * h)
    mean = 35 / 384 * k1 + 500 / 1113 * k3 + 125 / 192 * k4 - 2187 / 6784 * k5 + 11 / 84 * k6
    new = y + h * mean
    k7 = _slope(state, t + h, new)

    gap = 71 / 57600 * k1 - 71 / 16695 * k3 + 71 / 1920 * k4 - 17253 / 339200 * k5
    gap = (gap + 22 / 525 * k6 - 1 / 40 * k7) * h
    error = stop_gradient(_size(gap / (state.atol + np.maximum(abs(y), abs(new)) * state.rtol)))
    most = np.where(state.was_rejected, 1.0, 10.0)
    state.step = stop_gradient(abs(h)) * np.minimum(np.fmax(0.9 * error**-0.2, 0.2), most)
    state.was_rejected = not error < 1
    if state.was_rejected:
        return False

    bulge = -12715105075 / 11282082432 * k1 + 87487479700 / 32700410799 * k3
    bulge = bulge - 10690763975 / 1880347072 * k4 + 701980252875 / 199316789632 * k5
    bulge = bulge - 1453857185 / 822651844 * k6 + 69997945 / 29380423 * k7
    rise = h * mean
    state.terms = y.copy(), rise, h * k1 - rise, 2 * rise - h * k1 - h * k7, h * bulge
    state.before, state.width, state.t, state.y, state.k = t, h, after, new, k7
    return True


def _at(state: State, t: Any) -> Any:
    (y, rise, first, second, bulge), s = state.terms, (t - state.before) / state.width
    return y + s * (rise + (1 - s) * (first + s * (second + (1 - s) * bulge)))


def every_step(state: State, room: int) -> tuple[Any, Any, Any]:
    """The times that the steps reach, the states there, and their number, which may not fit."""
    times, states = np.zeros(room), np.zeros((room, len(state.y)), state.y.dtype)
    times[:2], states[:2] = state.t, state.y
    count = 1 + int(state.t == state.end)
    while _is_short_of(state, state.end):
        if _attempt(state):
            row = min(count, room - 1)
            times[row], states[row] = state.t, state.y
            count += 1
    return times, states, count


def at_times(state: State, times: Any) -> tuple[Any, Any]:
    """The states at these times, and how many of them were reached."""
    targets, start, reached = np.append(times, state.end), state.t, 0
    states = np.zeros((len(targets), len(state.y)), state.y.dtype)
    for i in range(len(targets)):
        # Even the start is interpolated within a step, which gives it its derivatives in time.
        while _is_short_of(state, targets[i] if state.t != start else state.end):
            _attempt(state)
        states[i] = _at(state, targets[i])
        reached += not state.has_failed
    return states[:-1], reached
