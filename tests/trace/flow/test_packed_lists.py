"""Long lists, and lists of lists, under indices that are not known when compiling."""

import itertools

import numpy as np
import pytest
from oracle import agree, rand

import rlx


def digits(n, seed=0):
    return np.random.default_rng([seed, n]).integers(0, 10, n)


def best_totals(x):
    best = [0] * (len(x) + 2)
    for i in range(len(x)):
        best[i + 2] = max(best[i + 1], best[i] + x[i] / 2)
    return best[-1], np.array(best), best


def edit_distance(x):
    a, b = x[::2], x[1::2]
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in range(len(a) + 1):
        for j in range(len(b) + 1):
            if i == 0 or j == 0:
                table[i][j] = i + j
            else:
                change = table[i - 1][j - 1] + (0 if a[i - 1] == b[j - 1] else 1)
                table[i][j] = min(change, table[i - 1][j] + 1, table[i][j - 1] + 1)
    return table[-1][-1], np.array(table), table


def two_rows(x):
    previous = [0] * len(x)
    for value in x:
        row = [0] * len(x)
        for j in range(1, len(x)):
            row[j] = previous[j - 1] + 1 if x[j] == value else max(row[j - 1], previous[j])
        previous = row
    return previous


def buckets(x):
    found = [[] for _ in range(len(x))]
    for i, value in enumerate(x):
        found[value * 7 % len(x)].append((i, value * 0.5))
    for bucket in found:
        if len(bucket) > 2:
            bucket.pop(0)
    return found, [len(bucket) for bucket in found]


def breadth_first(x):
    neighbours = [[] for _ in range(len(x))]
    for a, b in enumerate(x):
        neighbours[a].append(int(a + b) % len(x))
        neighbours[int(a + b) % len(x)].append(a)
    parent, queue = [None] * len(x), [0]
    parent[0] = 0
    for node in queue:
        for other in neighbours[node]:
            if parent[other] is None:
                parent[other] = node
                queue.append(other)
    return parent, queue


def rows_by_name(x):
    grid = [[0.0] * 9 for _ in range(9)]
    for value in x:
        row = grid[value % 9]
        row[value // 2] += 1
        grid[value % 9][0] += row[value // 2]
    return grid, sum(map(sum, grid))


def in_place_under_a_loop(x):
    squares = [0.5] * len(x)
    for i, old in enumerate(squares):
        squares[i] = old + x[i] ** 2
    return squares


def with_itertools(x):
    total = 0.0
    for rate in itertools.repeat(0.5, 40 * len(x)):
        total = total * rate + x[0]
    for signs in itertools.product((-1, 1), repeat=6):
        total = max(total, np.array(signs) @ x[:6] * 1.0)
    total += sum(a * b for a, b in itertools.combinations(x, 2))
    total += sum(abs(a - b) for a, b in itertools.pairwise(x))
    total += max(itertools.accumulate(itertools.islice(x, 3, None, 2)))
    return total + sum(map(min, x, x[::-1])), sum(map(max, x, x[1:]))


def as_long_as_the_data_says(x):
    seen = [False] * (x.max() + 1)
    rows = [[0] * int(x[0] + 2) for _ in range(x[1] + 1)]
    for value in x:
        seen[value] = True
        rows[value % len(rows)][-1] += 1
    return seen, rows


def distances(x):
    return np.array([[abs(a - b) / 2 for b in x] for a in x])


def triangle(x):
    rows = []
    for i in range(len(x)):
        rows.append([v for v in x[:i] if v > x[i]])
    return rows


POINTS = [(i * 0.5, i % 3, "odd" if i % 2 else "even") for i in range(300)]
LINKS = [list(range(i % 4)) for i in range(100)]


def reads_the_callers_lists(x):
    total = 0.0
    for weight, place, name in POINTS:
        total += weight * x[place] * (name == "odd")
    for value in x:
        total += sum(LINKS[value * 9]) + POINTS[value][0]
    return total


def groups_made_anew_on_each_trip(x):
    middles = np.array([1.0, 5.0, 8.0])
    for _ in range(300):
        groups = [[] for _ in range(3)]
        for i, value in enumerate(x):
            groups[np.argmin(abs(middles - value))].append(i)
        middles, before = np.array([x[group].mean() for group in groups]), middles
        if (middles == before).all():
            break
    return groups


def short_lists_under_long_loops(x):
    route, sums, rows = list(range(14)), [0.0] * 3, [x[:2], x[2:4] * 2]
    for i, j in itertools.combinations(range(1, 14), 2):
        if x[route[i - 1]] < x[route[j]]:
            route[i : j + 1] = reversed(route[i : j + 1])
    for i in range(1000):
        sums[i % 3] += rows[i % 2][0] * x[i % 70]
    return route, sums


PROGRAMS = [
    short_lists_under_long_loops,
    best_totals,
    edit_distance,
    two_rows,
    buckets,
    breadth_first,
    rows_by_name,
]
PROGRAMS += [
    groups_made_anew_on_each_trip,
    as_long_as_the_data_says,
    in_place_under_a_loop,
    with_itertools,
    distances,
    triangle,
    reads_the_callers_lists,
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_the_program_does_not_grow_with_the_lists(function):
    f = agree(function, (digits(70),), device="cpu")
    assert f.compilations <= 2
    assert len(list(f.explain(digits(70)).graph.walk())) < 1000


@pytest.mark.parametrize("function", [edit_distance, buckets])
def test_lists_of_lists_on_a_gpu(function, device):
    if device not in ("reference", "cpu"):
        agree(function, (digits(16 if function is edit_distance else 32),), device=device)


def aliased_rows(x):
    grid = [[0] * 8] * 8
    for value in x[:6]:
        grid[value % 8][value % 3] += 1
    return grid


def row_outlives_its_place(x):
    grid = [[0] * 8 for _ in range(8)]
    first, old = grid[0], grid[x[0] % 8]
    grid[x[1] % 8][x[2] % 8] = 5
    grid[x[0] % 8] = [1] * 8
    grid[x[0] % 8][0] = 2
    return first[x[2] % 8], old[0], grid


def exact_integers(x):
    factorials = [1] * 40
    for i in range(1, 40):
        factorials[i] = factorials[i - 1] * i
    return x * float(factorials[-1])


def used_as_a_plain_list(x):
    squares = [0.0] * 40
    for i in range(40):
        squares[i] = x[i] ** 2
    return (*squares, "end")


@pytest.mark.parametrize(
    "function", [aliased_rows, row_outlives_its_place, exact_integers, used_as_a_plain_list]
)
def test_what_arrays_could_not_follow_is_right_or_refused(function):
    for x in digits(40), np.zeros(40, int):
        try:
            agree(function, (x,))
        except rlx.Error:
            assert function is row_outlives_its_place


def test_a_long_list_of_like_layers_is_one_loop():
    def loss(layers, x):
        for layer in layers:
            x = x + np.tanh(x @ layer["w"]) / 50
        return x.sum()

    layers = [{"w": rand(3, 3, seed=i)} for i in range(260)]
    assert agree(loss, (layers, rand(3))).trace(layers, rand(3)).op_counts()["tanh"] == 1


def test_a_loop_over_the_letters_of_strings_stays_a_loop():
    def matches(a, b):
        same = np.zeros((len(a), len(b)), int)
        for i in range(len(a)):
            for j in range(len(b)):
                same[i, j] = (a[i] == b[-j]) + 2 * (a[i] != "é")
        return same

    texts = "gattaca é" * 9, "the cat ée" * 8
    assert agree(matches, texts).explain(*texts).graph.op_counts()["if"] == 0


def reverse_stretches(x):
    order = list(range(len(x)))
    for i in range(1, len(x) - 1):
        for j in range(i + 1, len(x)):
            if x[order[i]] > x[order[j]]:
                order[i : j + 1] = reversed(order[i : j + 1])
    return order


def krylov_basis(x):
    basis = [x / 9]
    for k in range(len(x)):
        v = np.sin(basis[k])
        for q in basis:
            v = v - 0.01 * (q @ v) * q
        basis.append(v)
        if v[0] > 5:
            break
    return np.array(basis)


@pytest.mark.parametrize("function", [reverse_stretches, krylov_basis])
def test_short_lists_under_long_nests_stay_loops(function):
    x = rand(40)
    assert len(list(agree(function, (x,)).explain(x).graph.walk())) < 2000


def test_a_long_list_of_numbers_is_data_from_the_first_call():
    def commonest_pair(ids):
        counts = {}
        for pair in itertools.pairwise(ids):
            counts[pair] = counts.get(pair, 0) + 1
        return max(counts, key=counts.get)

    calls = [(digits(600, seed).tolist(),) for seed in range(2)]
    assert agree(commonest_pair, *calls).compilations == 1
