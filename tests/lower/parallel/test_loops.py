"""Plain loops run in parallel where that gives the serial answer, and only there."""

import math

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx

N = 70


def verdict(compiled, *arguments):
    """That on the function's first loop."""
    found = [x for x in compiled.explain(*arguments).decisions if x.what in ("parallel", "serial")]
    own = (x for x in found if x.lines[0].function == compiled.__name__)
    return min(own, key=lambda x: x.lines[0].line)


def picks(high, count=N):
    return np.random.default_rng(high).integers(0, high, count)


def escape_time(c):
    z, count = 0.0, 0
    while count < 20:
        z, count = z * z + c, count + 1
        if abs(z) > 2:
            break
    return count


def with_a_helper(x):
    out = np.zeros(len(x), int)
    for i in range(len(x)):
        out[i] = escape_time(x[i])
    return out


def most_steps(x):
    roots, most = np.zeros(len(x)), 0
    for i in range(len(x)):
        root = 1.0
        for step in range(30):
            change = (root * root - math.exp(x[i])) / (2 * root)
            root -= change
            if abs(change) < 1e-6:
                break
        roots[i], most = root, max(most, step)
    return roots, most


def window_means(image):
    out = np.empty_like(image)
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            total, count = 0.0, 0
            for k in range(max(0, j - 2), min(image.shape[1], j + 3)):
                total, count = total + math.exp(-image[i, k]), count + 1
            out[i, j] = total / count
    return out


def totals(x):
    total, product, least, count, seen = 0.0, 1.0, np.inf, 0, False
    for value in x:
        total -= value
        product *= 1 + value / 8
        least = min(least, value)
        if value > 1:
            count, seen = count + 1, True
    return total, product, least, count, seen


def first_best(points):
    best, where = np.inf, -1
    for i in range(len(points)):
        distance = (points[i] ** 2).sum()
        if distance < best:
            best, where = distance, i
    return best, where


def histogram(x, bins):
    table = np.zeros(7)
    for i in range(len(x)):
        table[bins[i]] += x[i]
    return table


def triangular_update(a, u):
    for i in range(len(a)):
        a[i, :i] -= u[i] * u[:i]


def sparse_product(starts, columns, values):
    out = np.zeros(len(starts) - 1)
    for i in range(len(out)):
        begin, end = starts[i], starts[i + 1]
        out[i] = values[begin:end] @ values[columns[begin:end]]
    return out


def bin_means(x, labels):
    out = np.zeros(9)
    for i in range(9):
        out[i] = x[labels == i].mean()
    return out


def small_solves(a, b):
    out = np.empty_like(b)
    for i in range(len(b)):
        out[i] = np.linalg.solve(a[i] + 5 * np.eye(3), b[i])
    return out


def scratch_arrays(m):
    for row in m:
        running = np.cumsum(row)
        row[:] = running[::-1] - running.max()


PARALLEL = {
    with_a_helper: (rand(N),),
    window_means: (rand(9, 20),),
    most_steps: (rand(N),),
    totals: (rand(N),),
    first_best: (picks(2, (N, 3)) + 1.0,),
    histogram: (rand(N), picks(7)),
    triangular_update: (rand(20, 20), rand(20)),
    sparse_product: (np.cumsum(picks(4)), picks(200, 200), rand(200)),
    bin_means: (rand(N), np.arange(N) % 9),
    small_solves: (rand(N, 3, 3), rand(N, 3)),
    scratch_arrays: (rand(12, 40),),
}


@pytest.mark.parametrize("function", PARALLEL)
@pytest.mark.native
def test_independent_trips(function, threaded):
    arguments = PARALLEL[function]
    assert verdict(agree(function, arguments, device=threaded), *arguments).what == "parallel"


def reads_the_last(x, _):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


def reads_the_next(x, _):
    for i in range(len(x) - 1):
        x[i] = 2 * x[i + 1]


def places_may_repeat(x, places):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[places[i]] = x[i]
    return out


def compensated_sum(x, _):
    total = lost = 0.0
    for value in x:
        new = total + (value - lost)
        lost, total = (new - total) - (value - lost), new
    return total


def running_best(x, _):
    best = -np.inf
    for i in range(len(x)):
        x[i] = best = max(best, x[i])


@pytest.mark.parametrize(
    "function", [reads_the_last, reads_the_next, places_may_repeat, compensated_sum, running_best]
)
@pytest.mark.native
def test_trips_that_depend_on_each_other(function, threaded):
    arguments = rand(N), picks(N)
    assert verdict(agree(function, arguments, device=threaded), *arguments).what == "serial"


def best_of_two_arrays(x, places):
    best, y = np.inf, places - 5.0
    for i in range(len(x)):
        if x[i] < best:
            best = x[i]
        elif y[i] < best:
            best = y[i]
    return best


def position_under_a_guard(x, places):
    best, at = np.inf, -1
    for i in range(len(x)):
        at = (i if x[i] < best else at) if places[i] % 2 else at
        best = min(best, x[i])
    return best, at


def best_under_a_guard(x, places):
    best, at = np.inf, -1
    for i in range(len(x)):
        if x[i] < best:
            at = i
        if places[i] % 2:
            best = min(best, x[i])
    return best, at


def beats_an_older_best(x, _):
    best = np.inf
    for i in range(len(x)):
        old = best
        for j in range(len(x)):
            if x[i] * x[j] < old:
                best = x[i] * x[j]
    return best


@pytest.mark.parametrize(
    "function",
    [best_of_two_arrays, position_under_a_guard, best_under_a_guard, beats_an_older_best],
)
@pytest.mark.native
def test_a_best_that_depends_on_the_order_of_trips(function, threaded):
    arguments = rand(N), picks(N)
    assert verdict(agree(function, arguments, device=threaded), *arguments).what == "serial"


@pytest.mark.native
def test_the_closest_pair_is_found_in_parallel(threaded):
    def closest(x):
        best, pair = np.inf, (-1, -1)
        for i in range(len(x)):
            for j in range(i):
                if x[j] > 0 and abs(x[i] - x[j]) < best:
                    best, pair = abs(x[i] - x[j]), (i, j)
        return best, pair

    assert verdict(agree(closest, (rand(N),), device=threaded), rand(N)).what == "parallel"


@pytest.mark.parametrize("width", [1, 2])
def test_a_small_array_outlives_an_inner_loop_that_its_lane_has_left(width, threaded):
    def iterate(x, counts):
        out = np.zeros(len(x))
        for i in range(len(x)):
            p, total = x[i].copy(), 0.0
            for _ in range(50):
                for _ in range(counts[i]):
                    p = p * 0.9 + 1
                    total += p[0] * p[-1]
            out[i] = total
        return out

    agree(iterate, (rand(200, width), picks(4, 200)), device=threaded)


@pytest.mark.native
def test_the_reason_names_the_write_and_the_read(threaded):
    why = verdict(rlx.jit(reads_the_last, device=threaded), rand(N), 0).why
    line = f"test_loops.py:{reads_the_last.__code__.co_firstlineno + 2}"
    assert why == f"{line} writes an element of `x` that {line} may read on another trip"


def test_arguments_that_overlap(threaded):
    def shift(source, target):
        for i in range(len(source)):
            target[i] = source[i] + 1

    got, want = np.zeros((2, N))
    rlx.jit(shift, device=threaded)(got[:-1], got[1:])
    shift(want[:-1], want[1:])
    assert_same(got, want)


@pytest.mark.native
def test_the_earliest_error_is_raised(threaded):
    def look_up(table, places):
        out = np.zeros(len(places))
        for i in range(len(places)):
            if table[places[i]] > 9:
                raise ValueError(f"trip {i}")
            out[i] = table[places[i]]
        return out

    compiled, table, places = rlx.jit(look_up, device=threaded), np.arange(11.0), picks(9)
    places[[33, 64, 69]] = 10, 40, 10
    with pytest.raises(ValueError, match="trip 33"):
        compiled(table, places)
    places[[17, 18]] = 12, 13
    with pytest.raises(IndexError, match="index 12 is"):
        compiled(table, places)
    assert verdict(compiled, table, places).what == "parallel"


def test_a_message_may_use_what_the_trips_add_up(threaded):
    def too_much(x):
        last = 0.0
        for i in range(len(x)):
            if x[i] < 0:
                last = x[i]
        raise ValueError(f"{last}")

    with pytest.raises(ValueError, match=str(rand(N)[rand(N) < 0][-1])):
        rlx.jit(too_much, device=threaded)(rand(N))


def test_a_python_int_still_cannot_overflow(threaded):
    def add_up(x):
        total = 0
        for value in x:
            total += int(value)
        return total

    compiled = agree(add_up, (picks(9),), device=threaded)
    with pytest.raises(rlx.Error, match="64 bits"):
        compiled(np.full(N, 1 << 58))


@pytest.mark.native
def test_time_steps_stay_on_the_device(threaded):
    def diffuse(u, steps):
        new = u.copy()
        for _ in range(steps[0]):
            for i in range(1, len(u) - 1):
                new[i] = (u[i - 1] + u[i + 1]) / 2
            u[:] = new

    arguments = rand(N), np.array([3])
    decisions = agree(diffuse, arguments, device=threaded).explain(*arguments).decisions
    assert [x.what for x in decisions].count("parallel") == 1
    if threaded != "emulator":  # That has no recorded loops.
        assert not rlx.jit(diffuse, device=threaded).explain(*arguments).host_steps


@pytest.mark.native
def test_a_gradient_is_parallel_and_stores_no_trips(threaded):
    def energy(x):
        total = 0.0
        for i in range(len(x)):
            for j in range(len(x)):
                if j != i:
                    total += 1 / np.sqrt(1 + (x[i] - x[j]) ** 2)
        return total

    x, gradient = rand(20), rlx.jit(rlx.grad(energy), device=threaded)
    gaps = x[:, None] - x
    assert_same(gradient(x), -2 * (gaps * (1 + gaps**2) ** -1.5).sum(1))
    report = gradient.explain(rand(1000))
    assert {x.what for x in report.decisions} >= {"parallel"}
    assert "serial" not in {x.what for x in report.decisions}
    assert report.arena_bytes < 1000 * 1000


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    def results(threads):
        monkeypatch.setenv("RLX_NUM_THREADS", threads)
        x, bins = rand(300_000), picks(7, 300_000)
        sums = rlx.jit(lambda x: (x.sum(), np.exp(x).reshape(300, -1).sum(0)), device="cpu")
        found = rlx.jit(totals, device="cpu")(x), rlx.jit(histogram, device="cpu")(x, bins), sums(x)
        return [np.asarray(x).tobytes() for x in rlx.tree.leaves(found)]

    assert results("1") == results("2") == results("5")


def test_an_inner_loop_may_start_from_a_number_of_any_range(threaded):
    def fill(b, v, k):
        c = np.ones(())
        for i in range(k, len(b)):
            for _ in range(max(i - 1, 0), len(b)):
                c[()] += v[0]
            b[i - 1] += v[0]
        return c

    agree(fill, (rand(5, 5), rand(5), np.int64(1)), device=threaded)
