"""Derivatives where a guard ties exactly around work on whole arrays."""

import math

import numpy as np
import pytest
from numpy import cos, sin
from numpy.linalg import norm
from numpy.testing import assert_allclose
from oracle import rand

import rlx

pytestmark = [
    pytest.mark.usefixtures("reference_by_default"),
    pytest.mark.filterwarnings("ignore:.*has been compiled"),
]

POINT, LINE = np.array([0.3, -1, 2]), np.linspace(0.5, 2, 40)


def skew(k):
    return np.array([[0, -k[2], k[1]], [k[2], 0, -k[0]], [-k[1], k[0], 0]])


def turned(axis, angle):
    return np.eye(3) + sin(angle) * skew(axis) + (1 - cos(angle)) * skew(axis) @ skew(axis)


def rodrigues(w):
    if norm(w) == 0:
        return np.eye(3)
    return turned(w / norm(w), norm(w))


def any_axis_will_do(w):
    angle = math.sqrt(w[0] ** 2 + w[1] ** 2 + w[2] ** 2)
    return turned(w / angle if angle > 0 else np.array([1.0, 0, 0]), angle)


def all_zeros(w):
    return np.eye(3) if np.all(w == 0) else turned(w / norm(w), norm(w))


def screw(twist):
    w, v = twist[:3], twist[3:] + POINT
    if (square := w @ w) == 0:
        return v
    angle, turn = np.sqrt(square), skew(w)
    return (
        v + (1 - cos(angle)) / square * turn @ v + (angle - sin(angle)) / angle**3 * turn @ turn @ v
    )


def cayley(w):
    if not w.any():
        return np.eye(3)
    half = skew(w / norm(w) * np.tan(norm(w) / 2))
    return np.linalg.solve(np.eye(3) - half, np.eye(3) + half)


def two_rows(x):
    return x.reshape(2, 3) + np.array([[0], [0.5]])


def by_rows(x):
    angles = norm(w := two_rows(x), axis=1, keepdims=True)
    axes = w / np.where(angles == 0, 1, angles)
    along = axes * (axes @ POINT)[:, None]
    return POINT * cos(angles) + along * (1 - cos(angles)) + np.cross(axes, POINT) * sin(angles)


def without_nans(x):
    angles = norm(w := two_rows(x), axis=1)[:, None]
    with np.errstate(invalid="ignore"):
        axes = np.nan_to_num(w / angles)
    return POINT * cos(angles) + np.cross(axes, POINT) * sin(angles)


def spin(w):
    turn = np.eye(2, dtype=complex)
    if angle := norm(w):
        pauli = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
        turn = cos(angle) * turn - 1j * sin(angle) * np.tensordot(w / angle, pauli, 1)
    return turn.real + turn.imag


def chain(x):
    pose = np.eye(3)
    for w in x.reshape(-1, 3):
        pose = pose @ rlx.checkpoint(rodrigues)(w / 8)
    return pose


def short_chain(x):
    pose = np.eye(3)
    for w in x[:3], x[3:]:
        if norm(w) > 0:
            pose = pose @ turned(w / norm(w), norm(w))
    return pose


def arc(state):
    speed, heading, rate = state + np.array([2, 0.3, 0])
    if rate == 0:
        return speed * np.array([cos(heading), sin(heading)])
    end = heading + rate
    return np.array([sin(end) - sin(heading), cos(heading) - cos(end)]) * speed / rate


def box_cox(x):
    return np.log(LINE).sum() if x[0] == 0 else np.expm1(x[0] * np.log(LINE)).sum() / x[0]


def skips_zeros(x):
    total = np.zeros(40)
    if x[0] != 0:
        for j in range(40):
            total[j] += x[0] * LINE[j]
    return total


def by_columns(x):
    angles = norm(w := two_rows(x).T, axis=0)
    return np.cross(w / np.where(angles == 0, 1, angles), POINT, axis=0) * sin(angles)


def after_a_kink(w):
    return np.eye(3) if abs(w).sum() == 0 else turned(w / norm(w), norm(w))


def skips_a_zero_vector(w):
    return w @ POINT if np.count_nonzero(w) else 0.0


def summed_in_a_loop(w):
    square = 0.0
    for i in range(len(w)):
        square += w[i] ** 2
    return 0 * w if square == 0 else w / np.sqrt(square) * sin(np.sqrt(square))


def scaled_by_its_sum(w):
    size = abs(w).sum()
    return 0 * w if size == 0 else w / size * np.tanh(size)


def power_mean(x):
    return np.exp(np.log(LINE).mean()) if x[0] == 0 else np.mean(LINE ** x[0]) ** (1 / x[0])


def renyi(x):
    order, shares = 1 + x[0], (weights := LINE + x[1]) / weights.sum()
    return -shares @ np.log(shares) if order == 1 else np.log((shares**order).sum()) / (1 - order)


def all_pairs(x):
    x = x.reshape(3, 3) + np.diag(POINT)
    lengths = norm(gaps := x[:, None] - x, axis=-1, keepdims=True)
    return (gaps / np.where(lengths > 0, lengths, 1) * np.tanh(lengths)) @ POINT


def over_nonzeros(x):
    total = 0.0
    for i in np.nonzero(x)[0]:
        total += x[i] * LINE[i]
    return total


def active_columns(x):
    kept = np.flatnonzero(x := x + [0, 1, 0])
    return skew(POINT)[:, kept] @ x[kept]


def lists_its_nonzeros(x):
    return sum(sin(v) * LINE[i] for i, v in [(i, v) for i, v in enumerate(x) if v])


def solves_after_skipping(x):
    b, z = over_nonzeros(x) + 1, 0.0
    while abs(2 * z - b - sin(z) / 9) > 1e-13:
        z = (b + sin(z) / 9) / 2
    return z


@pytest.mark.parametrize(
    ("function", "size"),
    [
        *((x, 3) for x in (rodrigues, any_axis_will_do, all_zeros, cayley, arc, spin)),
        *(
            (x, 6)
            for x in (screw, by_rows, without_nans, lambda x: rlx.vmap(rodrigues)(two_rows(x)))
        ),
        *((chain, 60), (short_chain, 6), (box_cox, 1), (skips_zeros, 1), (all_pairs, 9)),
        *((summed_in_a_loop, 8), (scaled_by_its_sum, 3)),
        *((over_nonzeros, 8), (active_columns, 3), (lists_its_nonzeros, 8)),
        (solves_after_skipping, 8),
        *(
            (by_columns, 6),
            (after_a_kink, 3),
            (skips_a_zero_vector, 3),
            (power_mean, 1),
            (renyi, 2),
        ),
    ],
)
def test_a_function_that_is_smooth_at_its_guard_has_its_derivatives(function, size):
    def total(x):
        y = np.ravel(function(x))
        return (sin(y + 0.2) * cos(np.arange(y.size))).sum()

    x, v, step = np.zeros(size), rand(size), 3e-4
    after, here, before = total(step * v), total(x), total(-step * v)
    slopes = rlx.grad(total)(x) @ v, rlx.jvp(total, (x,), (v,))[1]
    assert_allclose(slopes, (after - before) / (2 * step), 1e-3)
    if function in (rodrigues, arc, by_rows, box_cox, active_columns):
        assert_allclose(rlx.hvp(total, x, v) @ v, (after - 2 * here + before) / step**2, 1e-3)


def test_the_curvature_of_a_power_mean_is_a_cumulant():
    skewness = np.mean((np.log(LINE) - np.log(LINE).mean()) ** 3)
    assert_allclose(rlx.hessian(lambda x: np.log(power_mean(x)))(np.zeros(1)), skewness / 3)


@pytest.mark.parametrize("function", [rodrigues, all_zeros])
def test_a_vector_whose_length_varies_between_calls(function):
    gradient = rlx.jit(rlx.grad(lambda w: function(w)[2, 1]))
    for size in 4, 3:
        assert_allclose(gradient(np.zeros(size)), np.eye(size)[0])


def test_a_jump_keeps_the_slope_of_the_path_taken():
    def similarity(w):
        return w.sum() if norm(w) == 0 else w @ POINT / norm(w)

    def pole(x):
        return 0.0 if x[0] == 0 else (cos(x[0] * LINE).sum() + x[1]) / x[0]

    assert_allclose(rlx.grad(similarity)(np.zeros(3)), 1)
    assert_allclose(rlx.grad(pole)(np.zeros(2)), 0)


def test_branches_that_meet_by_chance_keep_their_slopes_in_other_values():
    def pick(x):
        return (x[1] * LINE).sum() if x[0] == 0 else sin(x[2] * LINE).sum()

    assert_allclose(rlx.grad(pick)(np.zeros(3)), [0, LINE.sum(), 0])


def test_skipped_zeros_that_would_change_the_value_stay_skipped():
    def mean(x):
        return x[np.nonzero(x)].cumsum().mean()

    def chosen(x, y):
        return sum(y[i] for i in np.nonzero(x)[0])

    def walk(x):
        steps = 0
        for i in np.nonzero(x)[0]:
            gone = 0.0
            while not gone > 1:
                gone, steps = gone + x[i] * x[i] / x[i], steps + 1
        return steps * x.sum()

    x = np.array([0, 2.0, 0, 4])
    assert_allclose(rlx.grad(mean)(x), [0, 1, 0, 0.5])
    assert_allclose(rlx.grad(chosen, (0, 1))(x, 0 * x), [[0, 0, 0, 0], [0, 1, 0, 1]])
    assert_allclose(rlx.grad(walk)(x), 2)


def test_a_slope_that_a_loop_hides_is_nan():
    def halve(b):
        x = np.zeros(3)
        if norm(b) != 0:
            while norm(b - 2 * x) > 1e-12 * norm(b):
                x += (b - 2 * x) / 3
        return x.sum()

    assert np.isnan(rlx.grad(halve)(np.zeros(3))).all()
    assert_allclose(rlx.grad(halve)(POINT), 0.5)
    assert rlx.grad(lambda x: halve(x - x[::1]) + x[0])(POINT).tolist() == [1, 0, 0]


def test_a_guard_that_no_derivative_passes_adds_no_code():
    def loss(w):
        return (rlx.stop_gradient(rodrigues(w)) @ w).sum()

    counts = rlx.grad(loss).explain(POINT).graph.op_counts()
    assert counts["sin"] == counts["cos"] == 1


def test_an_elimination_that_skips_zeros():
    def determinant(a):
        a = a.copy()
        for k in range(len(a)):
            for i in range(k + 1, len(a)):
                if a[i, k] != 0:
                    a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
        return np.prod(np.diag(a))

    a = np.triu(rand(6, 6)) + 3 * np.eye(6)
    assert_allclose(rlx.grad(determinant)(a), np.linalg.det(a) * np.linalg.inv(a).T, atol=1e-9)
