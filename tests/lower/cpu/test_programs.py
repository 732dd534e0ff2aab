"""Users' loops on the CPU: the right answer, at a cost that follows the work done."""

import numpy as np
import pytest
from oracle import agree, latest_form, rand

import rlx
from rlx.api.reports.explain import explain
from rlx.runtime.registry import get_device

SIZE = 301


def compile_and_check(function, *arguments):
    compiled = rlx.jit(function, device="cpu")
    got, want = (f(*(x.copy() for x in arguments)) for f in (compiled, function))
    np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-12)
    return get_device("cpu").compile(rlx.passes.optimize(compiled.trace(*arguments)), {})


def swap(a):
    for i in range(SIZE - 1):
        a[i], a[-1 - i // 2] = a[-1 - i // 2], a[i]
    return a


def bubble(a):
    swaps = 0
    for i in range(SIZE - 1):
        if a[i] > a[i + 1]:
            a[i], a[i + 1] = a[i + 1], a[i]
            swaps += 1
    return a + swaps


def read_before_write(a):
    total = 0.0
    for i in range(SIZE):
        old = a[i]
        a[i] = i
        total += old
    return a + total


def insertion_sort(a):
    for i in range(1, SIZE):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key
    return a


def swap_rows(a):
    b = np.outer(a, a[:50])
    for i in range(SIZE - 1):
        if a[i] > 0.2:
            row = b[i].copy()
            b[i] = b[i + 1]
            b[i + 1] = row / 2
    return b


def relax_neighbours(a):
    count = 0
    for i in range(2, SIZE - 2):
        for j in (i + 1, i - 2):
            if a[j] > a[i] + 0.1:
                a[j] = a[i] + 0.1
                count += 1
    return a + count


@pytest.mark.parametrize(
    "function", [swap, bubble, read_before_write, insertion_sort, swap_rows, relax_neighbours]
)
def test_writes_in_loops_copy_no_array(function):
    executable = compile_and_check(function, np.random.default_rng(0).random(SIZE))
    sizes = [x.type.size for x in executable.report().tenancies]
    assert sum(size in (SIZE, 50 * SIZE) for size in sizes) <= 1


def sparse_product(starts, columns, values, x):
    y = np.zeros(starts.size - 1)
    for row in range(y.size):
        part = slice(starts[row], starts[row + 1])
        y[row] = values[part] @ x[columns[part]]
    return y


@pytest.mark.native
def test_a_row_of_a_sparse_product_costs_its_length():
    generator = np.random.default_rng(0)
    starts = np.cumsum([0, *generator.integers(0, 40, SIZE)])
    columns, values = generator.integers(-SIZE, SIZE, starts[-1]), generator.random(starts[-1])
    arguments = starts, columns, values, generator.random(SIZE)
    assert compile_and_check(sparse_product, *arguments).report().arena_bytes < values.nbytes / 10
    columns[777] = SIZE
    with pytest.raises(IndexError, match=f"index {SIZE} is out of bounds"):
        rlx.jit(sparse_product, device="cpu")(*arguments)


def factorise(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def shift_and_reverse(a):
    for k in range(1, len(a)):
        a[k, k:] = a[k, :-k] + a[k - 1, : k - 1 : -1]
        a[:k, 0] = a[:k, :k] @ a[k, :k] / (a[:k].max() * k)
    return a


@pytest.mark.parametrize("function", [factorise, shift_and_reverse])
def test_ragged_writes_see_the_old_contents(function):
    compile_and_check(function, np.random.default_rng(0).random((90, 90)) + 90 * np.eye(90))


def through_masks(x, y):
    big = x > 0.5
    y[big] = np.log(x[big] - 0.5) * y[big]
    rows = x[:, 0] < 0.7
    x[rows] += y[rows] * y[0]
    return x + y + y[big].mean() + x[rows].max(axis=0)


def test_selections_that_need_no_packing_get_none():
    x, y = np.random.default_rng(0).random((2, 9, 5))
    compile_and_check(through_masks, x, y)
    counts = rlx.passes.optimize(rlx.jit(through_masks).trace(x, y)).op_counts()
    assert counts["scan"] == counts["scatter"] == counts["gather"] == 0


def test_selections_by_different_masks_stay_packed():
    def function(x):
        x[x < np.median(x)] = x[x > np.median(x)]
        return x + (x[x > 0.6] * np.cumsum(x[x > 0.6])).sum()

    compile_and_check(function, np.random.default_rng(0).random(20))


def test_a_gradient_through_a_nest_that_starts_from_constants():
    def align(a):
        table = np.zeros((80, 80))
        for i in range(1, 80):
            for j in range(1, 80):
                before = np.logaddexp(table[i - 1, j], table[i, j - 1])
                table[i, j] = (a[i] - a[j - 1]) ** 2 + before / 2
        return table[-1, -1]

    a, step = np.random.default_rng(0).random((2, 80))
    slope = (align(a + 1e-6 * step) - align(a - 1e-6 * step)) / 2e-6
    assert rlx.jit(rlx.grad(align), device="cpu")(a) @ step == pytest.approx(slope, rel=1e-5)


def test_threads_lose_no_update_that_a_product_scatters():
    def scatter_product(a, b, rows):
        out = np.zeros((2, b.shape[1]))
        np.add.at(out, rows, a @ b)
        return out

    arguments = np.ones((20_000, 16)), np.ones((16, 64)), np.arange(20_000) % 2
    compiled = rlx.jit(scatter_product, device="cpu")
    for _ in range(20):
        np.testing.assert_array_equal(compiled(*arguments), 16 * 10_000)


@pytest.mark.parametrize("whole_rows", [False, True])
def test_threads_lose_no_update_that_a_reduction_scatters(whole_rows):
    def spread(x, places):
        out, sums = np.zeros(7), x.sum(1)
        if whole_rows:
            np.add.at(out, places, x * sums[:, None])
        else:
            np.add.at(out, places[:, 0], sums)
        return out

    places = np.arange(13 << 16).reshape(-1, 13) % 7
    x, compiled = places % 3.0, rlx.jit(spread, device="cpu")
    for _ in range(5):
        np.testing.assert_array_equal(compiled(x, places), spread(x, places))


def test_two_scatters_into_one_array_lose_no_update():
    def symmetric(rows, columns, values):
        out = np.zeros((3, 3))
        np.add.at(out, (rows, columns), values)
        np.add.at(out, (columns, rows), values)
        return out

    found = rlx.jit(symmetric, device="cpu")(np.arange(3), np.array([0, 2, 2]), np.ones(3))
    np.testing.assert_array_equal(found, [[2, 0, 0], [0, 0, 1], [0, 1, 2]])


def test_a_grown_cache_is_copied_row_by_row():
    def step(cache, row, weights):
        cache = np.concatenate([cache, row[None]])
        return weights[: len(cache)] @ cache, cache

    f = agree(step, *[(rand(n, 24), rand(24), rand(99)) for n in (5, 6)], device="cpu")
    form = latest_form(f)
    assert "// 24" not in explain("cpu", form.graph, form.executable).lowered


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "u4", "i1"])
def test_vectors_of_integers_are_divided_exactly(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    near = {s * 2**k + d for k in range(limits.bits + 1) for s in (1, -1) for d in (-1, 0, 1)}
    edges = np.array([x for x in near if limits.min <= x <= limits.max], dtype)
    a, b = random.integers(limits.min, limits.max, (2, 50_000), dtype)
    b >>= random.integers(0, limits.bits, len(b), dtype)
    with np.errstate(all="ignore"):
        calls = np.meshgrid(edges, edges), (a, b), (a // b * b, b), (a // b * b - 1, b)
        agree(lambda a, b: (a // b, a % b, a // b[-1], a % 10), *calls, device="cpu")


def test_runs_from_loaded_starts_are_cut_at_the_ends_of_the_array():
    def runs(x, starts):
        places = starts[:, None] + np.arange(40)
        return x.take(places, mode="clip"), x.take(places, mode="wrap"), x[np.abs(places) % 90]

    agree(runs, (rand(100), np.array([0, 60, 61, 99, -1, -200, 5000])), device="cpu")


def test_rows_of_small_arrays_that_swap_places():
    """The rows straddle the vectors in which the arrays are moved, which LLVM 22 gets wrong."""

    def rotate(a, b, x, y):
        u, v, w = np.sin(a) * x, np.zeros_like(a), np.sin(b) * y
        for _ in range(5):
            u, v, w = w, u, v
        first, second = (np.where(s == 0, 0, s * z).sum(1) for s, z in ((u + w, x), (v + w, y)))
        return (first + second).sum()

    agree(rotate, (*rand(2, 3, 6), *rand(2, 6, seed=1)), device="cpu")
