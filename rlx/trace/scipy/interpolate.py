"""`scipy.interpolate`: `interp1d`, cubic splines, and linear interpolation on a grid."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from typing import Any

import numpy as np
import scipy.interpolate
from numpy.lib.array_utils import normalize_axis_index
from scipy.interpolate import CubicSpline, PchipInterpolator, PPoly, RegularGridInterpolator

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import FLOAT64, INT64
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy.conversion import as_ndarray
from rlx.trace.numpy.registry import FUNCTIONS, Array, implements
from rlx.trace.numpy.sorting import pick, searchsorted
from rlx.trace.scipy import banded, objects
from rlx.trace.scipy.objects import Recipe
from rlx.trace.scipy.routines import fixed_shape, require

#: Among this many points, a binary search is quick whatever the order of what it looks for.
_FEW_POINTS = 8
#: The order of the derivative that a named end fixes at zero.
_ENDS = {"clamped": 1, "natural": 2}


def _wide(name: str, x: Array, kinds: str = "dl") -> Array:
    """`x` in double precision. SciPy's narrower results depend on the path through its code."""
    if (x := operations.asarray(x)).dtype.char not in kinds:
        raise NotCovered(f"scipy.interpolate.{name}", f"an array of {x.dtype}")
    return operations.asarray(x, dtypes.promote(x.dtype, FLOAT64))


def _samples(name: str, x: Array, y: Array, axis: int) -> tuple[Array, Array, int]:
    """The points, the values with `axis` first, and that axis."""
    x, y = _wide(name, x, "dli"), _wide(name, y, "dDli")
    points, values = (fixed_shape(z, f"scipy.interpolate.{name}") for z in (x, y))
    axis = normalize_axis_index(operator.index(axis), max(y.ndim, 1))
    if points != values[axis : axis + 1] or len(points) != 1 or points[0] < 2 or 0 in values:
        raise NotCovered(f"scipy.interpolate.{name}", "arrays of these shapes")
    return x, np.moveaxis(y, axis, 0), axis


def _interval(points: Array, x: Array, side: Any = "right") -> Array:
    """For each of `x`, the number of its interval. The outer ones go on without end."""
    inner = operations.asarray(points)[1:-1]

    def search() -> list[Value]:
        return [searchsorted(inner, x, side).value]

    def count() -> list[Value]:
        """Where `x` is in order, it is quicker to find the few points among it."""
        places = searchsorted(x, inner, "left" if side == "right" else "right").value
        zeros, ones = ir.zeros(ir.Type(INT64, x.shape)), ir.full(places.type, 1)
        marks = ops.scatter(zeros, ones, places, combine=ops.add, unique=False)
        return [ops.scan(marks, combine=ops.add, axis=0)]

    is_line = x.ndim == 1 and not axes.is_ragged(x.dims + inner.dims)
    if not is_line or not _FEW_POINTS < inner.size < x.size // 4:
        return searchsorted(inner, x, side)
    return new_array(ir.cond((x[1:] >= x[:-1]).all().value, count, search)[0])


def _before(x: Array, y: Array, count: int = 1) -> Array:
    """`x`, to broadcast over the axes of `y` after its first `count`."""
    return np.reshape(x, (*x.shape, *[1] * (y.ndim - count)))


def _placed(found: Array, x: Array, axis: int) -> Tracer:
    """The result, with the axes of `x` where the samples lay."""
    return as_ndarray(np.moveaxis(found, list(range(x.ndim)), list(range(axis, axis + x.ndim))))


def _end_equation(end: Any, h: Array, slopes: Array, other: Any, sign: int) -> tuple[Array, ...]:
    """The factors of the slopes at an end and next to it, and the right side.

    `h` and `slopes` are the intervals' widths and chords from that end on.
    """
    if end != "not-a-knot":
        order, value = (_ENDS[end], 0) if isinstance(end, str) else end
        return (
            (1, 0, value + 0 * slopes[0])
            if order == 1
            else (2, 1, 3 * slopes[0] - sign * value * h[0] / 2)
        )
    if len(h) == 1:
        return 1, 0, slopes[0]
    if len(h) == 2 and other == end:  # One parabola.
        return 1, 1, 2 * slopes[0]
    both = h[0] + h[1]
    return h[1], both, ((h[0] + 2 * both) * h[1] * slopes[0] + h[0] ** 2 * slopes[1]) / both


def _spline(x: Array, y: Array, ends: Any = ("not-a-knot",) * 2) -> Array:
    """The coefficients, highest first. The slopes that join the curvatures are a banded system."""
    h = np.diff(x)
    widths = _before(h, y)
    chords = np.diff(y, axis=0) / widths
    first = _end_equation(ends[0], h, chords, ends[1], 1)
    last = _end_equation(ends[1], h[::-1], chords[::-1], ends[0], -1)
    rows = (0, first[1], h[:-1]), (first[0], 2 * (h[:-1] + h[1:]), last[0]), (h[1:], last[1], 0)
    band = np.stack([np.hstack(row) for row in rows], dtype=y.dtype)
    inner = 3 * (widths[1:] * chords[:-1] + widths[:-1] * chords[1:])
    right = np.concatenate([first[2][None], inner, last[2][None]], dtype=y.dtype)
    operands = (operations.asarray(z).value for z in (band, right.reshape(len(x), -1)))
    slopes = new_array(banded.solve(1, *operands)).reshape(y.shape)
    excess = (slopes[:-1] + slopes[1:] - 2 * chords) / widths
    return np.stack(
        [excess / widths, (chords - slopes[:-1]) / widths - excess, slopes[:-1], y[:-1]]
    )


def _derived(c: Array, order: int) -> Array:
    factors = [math.perm(power, order) for power in range(len(c) - 1, order - 1, -1)]
    return c[: len(factors)] * _before(np.array(factors), c) if factors else np.zeros_like(c[:1])


def _piecewise(c: Array, points: Array, x: Array) -> Array:
    interval = _interval(points, x)
    offset = _before(x - pick(points, interval), c, 2)
    terms = (pick(row, interval) for row in c)
    found = functools.reduce(lambda total, term: total * offset + term, terms)
    return found if len(c) > 1 else np.where(np.isnan(offset), math.nan, found)


@implements("scipy.interpolate.CubicSpline")
def cubic_spline(
    x: Array, y: Array, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> CubicSpline:
    x, y, axis = _samples("CubicSpline", x, y, axis)
    ends = [bc_type] * 2 if isinstance(bc_type, str) else list(bc_type)
    for end in ends:
        is_named = isinstance(end, str)
        if len(ends) != 2 or not (
            end in (*_ENDS, "not-a-knot")
            if is_named
            else end[0] in (1, 2) and _wide("CubicSpline", end[1]).dims == y.dims[1:]
        ):
            raise NotCovered("scipy.interpolate.CubicSpline", "this `bc_type`")
    require(np.isfinite(x), "`x` must contain only finite values.")
    require(np.isfinite(y), "`y` must contain only finite values.")
    require(np.diff(x) > 0, "`x` must be strictly increasing sequence.")
    outside = (
        True
        if extrapolate is None
        else extrapolate
        if extrapolate == "periodic"
        else bool(extrapolate)
    )
    args = _spline(x, y, ends), arranging.copy(x), outside, axis
    return objects.from_recipe(CubicSpline, Recipe(CubicSpline.construct_fast, args))


def _polynomials(spline: Any) -> Any:
    return objects.covered_recipe(spline).args


def _evaluate_spline(spline: Any, x: Array, nu: int = 0, extrapolate: Any = None) -> Tracer:
    c, points, outside, axis = _polynomials(spline)
    c, points, x = operations.asarray(c), operations.asarray(points), _wide("PPoly", x, "fdli")
    if (nu := operator.index(nu)) < 0:
        raise NotCovered("scipy.interpolate.PPoly", "a negative order")
    outside = outside if extrapolate is None else extrapolate
    if outside == "periodic":
        x = points[0] + (x - points[0]) % (points[-1] - points[0])
    found = _piecewise(_derived(c, nu) if nu else c, points, x)
    if not outside:
        found = np.where(_before((x >= points[0]) & (x <= points[-1]), c, 2), found, math.nan)
    return _placed(found, x, operator.index(axis))


def _derivative(spline: Any, nu: int = 1) -> Any:
    if (nu := operator.index(nu)) < 0:
        raise NotCovered("scipy.interpolate.PPoly.derivative", "a negative order")
    c, *rest = _polynomials(spline)
    args = _derived(operations.asarray(c), nu), *rest
    return objects.from_recipe(type(spline), Recipe(type(spline).construct_fast, args))


def _spline_recipe(spline: Any) -> Recipe | None:
    args = spline.c, spline.x, spline.extrapolate, spline.axis
    return Recipe(type(spline).construct_fast, args) if spline.x[0] < spline.x[-1] else None


for _class in (CubicSpline, PchipInterpolator, PPoly):
    _names = enumerate(("c", "x", "extrapolate", "axis"))
    _members: dict[str, Any] = {name: lambda x, i=i: _polynomials(x)[i] for i, name in _names}
    _members |= {"__call__": _evaluate_spline, "derivative": _derivative}
    objects.cover(_class, _members, _spline_recipe)


def _make_line(x: Array, y: Array, coefficients: Array, **options: Any) -> Any:
    """The coefficients are only for the graph."""
    return scipy.interpolate.interp1d(x, y, copy=False, assume_sorted=True, **options)


def _fills(fill_value: Any) -> tuple[Any, Any] | None:
    """What stands in below the samples and above them, or None to extrapolate."""
    if isinstance(fill_value, str):
        return None
    return fill_value if type(fill_value) is tuple and len(fill_value) == 2 else (fill_value,) * 2


@implements("scipy.interpolate.interp1d")
def interp1d(
    x: Array,
    y: Array,
    kind: Any = "linear",
    axis: int = -1,
    copy: bool = True,
    bounds_error: bool | None = None,
    fill_value: Any = math.nan,
    assume_sorted: bool = False,
) -> Any:
    points, values, axis = _samples("interp1d", x, y, axis)
    fills = _fills(fill_value)
    is_plain = (
        not any(map(np.ndim, fills)) if fills else fill_value == "extrapolate" and not bounds_error
    )
    if (
        kind not in ("linear", "nearest", "cubic")
        or not is_plain
        or (kind == "cubic" and len(points) < 4)
    ):
        raise NotCovered("scipy.interpolate.interp1d", "this `kind` or `fill_value`")
    x = operations.asarray(x)
    if not assume_sorted:
        order = np.argsort(x, kind="stable")
        x, values = pick(x, order), pick(values, order)
    elif copy:
        x, values = arranging.copy(x), arranging.copy(values)
    coefficients = None
    if kind == "cubic":
        require(~(np.diff(x) <= 0), "Expect x to not have duplicates")
        coefficients = _spline(operations.asarray(x, FLOAT64), values)
    raises = bool(fills) if bounds_error is None else bounds_error
    options = {"kind": kind, "axis": axis, "bounds_error": raises, "fill_value": fill_value}
    recipe = Recipe(_make_line, (x, np.moveaxis(values, 0, axis), coefficients), options)
    return objects.from_recipe(scipy.interpolate.interp1d, recipe)


#: The coefficients of SciPy's own cubic lines, which it fixes when it makes them.
_PIECES = weakref.WeakKeyDictionary[Any, np.ndarray]()


def _line_recipe(line: Any) -> Recipe | None:
    # SciPy has no public name for the kind.
    kind = "cubic" if line._kind == "spline" and getattr(line._spline, "k", 0) == 3 else line._kind
    if kind not in ("linear", "nearest", "cubic") or any(
        map(np.ndim, _fills(line.fill_value) or ())
    ):
        return None
    options = {name: getattr(line, name) for name in ("axis", "bounds_error", "fill_value")}
    if kind == "cubic" and line not in _PIECES:
        pieces = [line._spline(line.x[:-1], k) / math.factorial(k) for k in (3, 2, 1, 0)]
        _PIECES[line] = np.reshape(pieces, (4, -1, *np.delete(line.y.shape, line.axis)))
    return Recipe(_make_line, (line.x, line.y, _PIECES.get(line)), {"kind": kind, **options})


def _evaluate_line(line: Any, x: Array) -> Tracer:
    _, (points, values, coefficients), options = objects.covered_recipe(line)
    points, values, axis = _samples("interp1d", points, values, options["axis"])
    x, fills = _wide("interp1d", x, "fdli"), _fills(options["fill_value"])
    if options["kind"] == "cubic":
        found = _piecewise(operations.asarray(coefficients), points, x)
    elif options["kind"] == "nearest":
        found = pick(values, np.searchsorted(points[1:] / 2 + points[:-1] / 2, x))
    else:
        interval = _interval(points, x, "left")
        low, high = (_before(pick(points, interval + i), values) for i in range(2))
        (below, above), new = (pick(values, interval + i) for i in range(2)), _before(x, values)
        share = (new - low) / (high - low)
        found = share * above + (1 - share) * below
        if fills and values.ndim == 1 and values.dtype == FLOAT64:
            # Here SciPy calls `np.interp`, which has rules for infinite or repeated samples.
            is_plain = np.isfinite(values).all() & (np.diff(points) > 0).all()
            arms = lambda: [found.value], lambda: [FUNCTIONS[np.interp](x, points, values).value]
            found = new_array(ir.cond(is_plain.value, *arms)[0], x.dims)
    sides = ("below", x < points[0]), ("above", x > points[-1])
    for (side, is_outside), fill in zip(sides, fills or ()):
        if options["bounds_error"]:
            require(~is_outside, f"A value in x_new is {side} the interpolation range.")
        else:
            found = np.where(
                _before(is_outside, values), operations.asarray(fill, found.dtype), found
            )
    return _placed(found, x, axis)


objects.cover(
    scipy.interpolate.interp1d,
    {
        **dict.fromkeys(("axis", "bounds_error", "copy", "dtype")),
        "__call__": _evaluate_line,
        "x": lambda line: objects.covered_recipe(line).args[0],
        "y": lambda line: objects.covered_recipe(line).args[1],
    },
    _line_recipe,
)


@implements("scipy.interpolate.RegularGridInterpolator")
def grid_interpolator(
    points: Any,
    values: Array,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Array = math.nan,
) -> RegularGridInterpolator:
    name = "RegularGridInterpolator"
    grid, values = tuple(_wide(name, x, "fdli") for x in points), _wide(name, values, "dDl")
    shapes = [fixed_shape(x, name) for x in (values, *grid)]
    fits = shapes[1:] == [(n,) for n in shapes[0][: len(grid)]] and min(shapes[0], default=0) > 1
    if method != "linear" or not fits or np.ndim(fill_value):
        raise NotCovered(f"scipy.interpolate.{name}", "a method but 'linear', or these shapes")
    for axis, steps in enumerate(map(np.diff, grid)):
        message = f"The points in dimension {axis} must be strictly ascending or descending"
        require((steps > 0).all() | (steps < 0).all(), message)
    recipe = Recipe(RegularGridInterpolator, (grid, values, method, bounds_error, fill_value))
    return objects.from_recipe(RegularGridInterpolator, recipe)


def _grid_recipe(grid: Any) -> Recipe | None:
    args = grid.grid, grid.values, grid.method, grid.bounds_error, grid.fill_value
    is_plain = grid.method == "linear" and min(grid.values.shape) > 1
    return Recipe(RegularGridInterpolator, args) if is_plain else None


def _evaluate_grid(interpolator: Any, xi: Array, method: str | None = None) -> Array:
    name = "RegularGridInterpolator"
    grid, values, _, raises, fill = objects.covered_recipe(interpolator).args
    values, count = _wide(name, values, "dDl"), len(grid)
    if type(xi) is tuple:
        xi = (
            xi[0]
            if len(xi) == 1
            else np.stack(np.broadcast_arrays(*map(operations.asarray, xi)), -1)
        )
        is_listed = count > 1
    else:
        is_listed = False
    xi = _wide(name, xi, "fdli")
    xi = xi.reshape(-1, count) if xi.ndim == 1 and not is_listed else xi
    if method not in (None, "linear") or xi.dims[-1:] != (count,):
        raise NotCovered(f"scipy.interpolate.{name}", "a method but 'linear', or this shape")
    corners, is_outside = [], np.False_
    for axis, (points, x) in enumerate(zip(map(operations.asarray, grid), np.moveaxis(xi, -1, 0))):
        sign = np.sign(points[-1] - points[0])
        points, x = sign * points, sign * x
        if raises:
            message = f"One of the requested xi is out of bounds in dimension {axis}"
            require((x >= points[0]) & (x <= points[-1]), message)
        is_outside = is_outside | (x < points[0]) | (x > points[-1])
        low, high = (pick(points, (interval := _interval(points, x)) + i) for i in range(2))
        share = (x - low) / (high - low)
        corners.append([(interval, 1 - share), (interval + 1, share)])
    found: Array = 0
    for corner in itertools.product(*corners):
        indices, weights = zip(*corner)
        found = found + values[indices] * _before(math.prod(weights), values, count)
    if fill is None or raises:
        return as_ndarray(found)
    is_outside = _before(is_outside & ~np.isnan(xi).any(-1), values, count)
    return np.where(is_outside, operations.asarray(fill, values.dtype), found)


objects.cover(
    RegularGridInterpolator,
    {
        **dict.fromkeys(("method", "bounds_error", "fill_value")),
        "__call__": _evaluate_grid,
        "values": lambda grid: objects.covered_recipe(grid).args[1],
    },
    _grid_recipe,
)
