import numpy as np
import pytest
from oracle import agree, assert_same, rand
from scipy.interpolate import CubicSpline, RegularGridInterpolator, interp1d

import rlx
from tests.trace.scipy.slopes import check_slopes

X = np.array([0, 0.5, 1.75, 2, 4])
NEW = np.array([[-1, 0, 0.25, 0.5], [1.9, 4, 4.5, np.nan]])


@pytest.mark.parametrize("kind", ["linear", "nearest", "cubic"])
def test_interp1d(kind):
    def program(x, y, new):
        fills = "extrapolate", (1, 2), np.nan
        lines = [interp1d(x, y, kind, bounds_error=False, fill_value=fill) for fill in fills]
        return [line(new) for line in lines], interp1d(x, y.T, kind, axis=0)(new[1, 0])

    agree(program, (X, rand(5), NEW), (X[::-1], rand(3, 5), NEW), (X, rand(5), NEW + 3))


def test_derivatives_of_interp1d():
    check_slopes(lambda x, y, new: interp1d(x, y)(new), X, rand(5), [0.2, 3.3])


@pytest.mark.parametrize(
    "ends", ["not-a-knot", "natural", ((2, 1.5), "clamped"), ("not-a-knot", (1, 3))]
)
def test_cubic_splines(ends):
    def program(x, y):
        spline = CubicSpline(x, y, bc_type=ends)
        return spline.c, spline(NEW), spline(0.3, 2), spline.derivative()(NEW, extrapolate=False)

    agree(program, *((X[:n], rand(n)) for n in (2, 3, 5)), (X[::-1], rand(5)))


@pytest.mark.parametrize("make", [interp1d, CubicSpline])
def test_many_points_in_order_or_not(make):
    knots, new = np.arange(12.0), np.linspace(0, 11, 45)
    agree(lambda y, new: make(knots, y)(new), (rand(12), new), (rand(12), new[::-1].copy()))


def test_a_spline_of_vectors_and_its_derivatives():
    agree(lambda y: CubicSpline(X, y, axis=1)(NEW), (rand(2, 5, 3) * 1j,))
    check_slopes(lambda x, y, new: CubicSpline(x, y)(new), X, rand(5, 2), [-0.5, 1, 3])


def test_regular_grids():
    def program(x, values, points):
        grid = x, np.array([1.0, 2, 4])
        inside = RegularGridInterpolator(grid, values)
        fills = [RegularGridInterpolator(grid, values, "linear", False, fill) for fill in (None, 7)]
        return [f((NEW, 1.5)) for f in fills], inside(points), inside(points[0]), inside((1, 2))

    points = np.array([[0, 4], [1.2, 2.5]])
    agree(
        program, (X, rand(5, 3), points), (X[::-1], rand(5, 3, 2), points), (X, rand(5, 3), -points)
    )
    check_slopes(lambda x, v, p: RegularGridInterpolator((x, X), v)(p), X, rand(5, 5), [1.2, 3.1])


MAKERS = [
    lambda y: interp1d(X, y),
    lambda y: interp1d(X, y, "cubic", fill_value="extrapolate"),
    lambda y: CubicSpline(X, y),
    lambda y: RegularGridInterpolator((X,), y),
]


@pytest.mark.parametrize("make", MAKERS)
def test_an_interpolator_goes_in_and_comes_out(make):
    program = rlx.jit(lambda f, x: (f(x), make(2 * f(X))), device="reference")
    for y in rand(2, 5):
        found, made = program(make(y), X / 2)
        assert type(made) is type(make(y))
        assert_same([found, made(X / 2)], [make(y)(X / 2), make(2 * y)(X / 2)])
    assert program.compilations == 1


def test_a_captured_cubic_line_of_vectors():
    line = interp1d(X, rand(2, 5, 3), "cubic", axis=1)
    agree(lambda x: line(x), (X / 2,))


def test_on_each_device(device):
    agree(lambda y: CubicSpline(X, y)(NEW), (rand(5),), device=device)
