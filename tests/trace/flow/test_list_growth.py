"""Loops that fill, replace or slide over a list."""

import collections
import itertools

import numpy as np
import pytest
from oracle import agree, latest_form, rand

import rlx
from tests.trace.vectors import CALLS, agrees


@agrees
def test_lists_that_each_trip_replaces(x):
    node, path, frontier = int(x.argmax()), [], list(x)
    while node:
        node, path = node // 2, [node] + path
    while len(frontier) > 2 and max(frontier) > 0:
        frontier = [v - 1 for v in frontier if v > -1]
    return path, frontier


@agrees
def test_a_list_that_grows_after_a_path_has_chosen_it(x):
    seen = []
    for i in range(3):
        if x[i] > -1:
            seen = seen[-2:]
            seen.append(x[i])
    return seen


@agrees
def test_a_window_of_recent_values(x):
    window, means = collections.deque([x[0]], maxlen=3), np.zeros(len(x))
    for i, value in enumerate(x):
        if value > -1:
            window.append(value)
        means[i] = sum(window) / len(window)
    return means, window, window.maxlen


@agrees
def test_a_window_that_is_always_filled(x):
    window = collections.deque(maxlen=2)
    for i in range(40):
        window.append(x * i)
    return np.column_stack(window), tuple(window)


def test_a_loop_that_collects_prints_once(capsys):
    @rlx.jit(device="reference")
    def descend(x):
        history = collections.defaultdict(list)
        for step in range(20):
            history["loss"].append(x[0] * step)
            print(step, end=" ")
            if x[2] < step:
                break
        return history["loss"]

    assert descend(*CALLS[0]) == [0, 1, 2, 3, 4]
    assert capsys.readouterr().out == "0 1 2 3 4 "


def test_a_list_that_each_trip_replaces_and_uses_up():
    def f(x):
        first = level = [x[0], x[1]]
        sizes = []
        while level and x[2]:
            sizes.append(len(level))
            below = []
            while level:
                if (n := level.pop()) > 2:
                    below += [n // 2, n // 3]
            level = below
        level.append(7)
        return sizes, first, level

    agree(f, (np.array([40, 9, 1]),), (np.array([40, 9, 0]),))


def test_lists_in_a_replaced_list_get_longer():
    def beam_search(scores):
        beams = [([], 0.0)]
        for row in scores:
            longer = [([*path, j], total + row[j]) for path, total in beams for j in range(5)]
            beams = sorted(longer, key=lambda beam: -beam[1])[:3]
        return beams

    scores = np.random.default_rng(0).random((12, 5))
    assert (
        len(list(agree(beam_search, (scores,), device="cpu").explain(scores).graph.walk())) < 1500
    )


def test_counts_that_the_data_gives_are_collected_by_a_loop():
    def f(x):
        return [int(np.count_nonzero(np.sin(row) > 0.5)) for row in x]

    x = np.random.default_rng(0).random((40, 5))
    assert str(agree(f, (x,)).explain(x).graph).count("sin(") <= 2


def test_buckets_are_chained_and_compared_with_none():
    def f(x):
        buckets = [[] for _ in range(6)]
        for value in x:
            buckets[value % 6].append(value)
        flat = list(itertools.chain.from_iterable(buckets))
        return flat, (x[0], flat) == (x[0], None)

    agree(f, (np.arange(20) * 7,))


def test_two_lists_that_each_trip_swaps():
    def f(x):
        todo, later = [x[0]], []
        while todo and len(todo) < 9:
            while todo:
                if n := todo.pop():
                    later += [n - 1, n // 2]
            todo, later = later, todo
        return todo, later

    agree(f, (np.array([2]),), (np.array([12]),))


def test_a_loop_returns_a_list_that_its_last_trip_makes():
    def f(x):
        queue = [value for value in x if value > 1]
        while queue:
            first, *queue, last = queue
            if first > 7:
                path = []
                while last > 0:
                    path.append(last)
                    last //= 2
                return first, path[::-1]
        return None

    agree(f, *[(np.array(x),) for x in ([2, 9, 0, 50, 3], [2, 3, 1, 4, 5], [2, 3, 4, 5, 6])])


def rising_runs(x, goes_on):
    runs, run = [], []
    for value in x[x > 0]:
        if run and value < run[-1]:
            runs.append(run)
            if not goes_on[0]:
                run = []
        run.append(value)
    return [*runs, run], run


def test_a_list_is_stored_and_started_again():
    x = np.random.default_rng(0).integers(0, 9, 30)
    compiled = agree(rising_runs, (x, np.array([False])), (np.sort(x), np.array([True])))
    with pytest.raises(rlx.Error, match="changed after it has been put"):
        compiled(x, np.array([True]))


def test_the_longest_run_is_kept():
    def f(x):
        best, run = [], []
        for value in x:
            if run and value <= run[-1]:
                run = []
            run.append(value)
            if len(run) > len(best):
                best = run[:]
        return best

    agree(f, (np.random.default_rng(0).integers(0, 30, 30),))


def test_positions_that_end_in_none_are_followed():
    def f(x):
        parents = [None] + [int(x[i]) % i for i in range(1, len(x))]
        node, values = x[0] + 10, []
        while node is not None:
            values.append(x[node])
            node = parents[node]
        return values

    agree(f, (np.random.default_rng(0).integers(0, 9, 20),))


def test_an_empty_list_is_replaced_on_some_trips_before_it_is_appended_to():
    def f(x):
        first = batch = []
        for value in x:
            if value > 6:
                batch = []
            batch.append(value)
        return first, batch

    agree(f, (np.arange(20) * 3 % 10,), (np.arange(20) % 5,))


def test_a_list_that_a_trip_makes_may_be_read_by_closures():
    def score(m):
        total = 0.0
        for row in m:
            kept = [v for v in row if v > 0]
            total += sum(kept[i] for i in range(len(kept)))
        for row in m:
            large = [v for v in row if v > 0.5]

            def twice(i):
                return 2 * large[i]  # noqa: B023

            total += twice(0) if large else 0
        return total, large

    calls = [(np.sin(np.arange(n * 7.0)).reshape(n, 7),) for n in (70, 80, 90)]
    assert agree(score, *calls).compilations == 2


def test_the_host_knows_how_many_items_even_trips_append(device):
    def steps(x):
        found = [0.0]
        for i in range(1, len(x)):
            found += [x[i] - x[i - 1], x[i]]
        return np.array(found)

    compiled = agree(steps, *((rand(n),) for n in (20, 30, 25)), device=device)
    assert compiled.compilations == 2
    assert len(latest_form(compiled).program.template.values) == 1


def ends_early(x, found, v):
    found.append(v)
    return v > 1


def drops_some(x, found, v):
    found.append(v)
    if v > 1:
        found.pop()


def starts_again(x, found, v):
    if v > 1:
        found.clear()
    found.append(v)


def keeps_the_last(x, found, v):
    found += [v, -v]
    del found[:-3]


def takes_the_front(x, found, v):
    found += [v, -v]
    found.pop(0)


def adds_more_at_first(x, found, v):
    if len(found) < 2:
        found.append(0.0)
    found.append(v)


def may_fail(x, found, v):
    found.append(x[int(v * 12)])


@pytest.mark.parametrize(
    "trip",
    [
        ends_early,
        drops_some,
        starts_again,
        keeps_the_last,
        takes_the_front,
        adds_more_at_first,
        may_fail,
    ],
)
@pytest.mark.parametrize("catches", [False, True])
def test_uneven_trips_are_counted_as_they_run(trip, catches):
    def collect(x, found):
        for v in x:
            if trip(x, found, v):
                break

    def collected(x):
        found = [1.5]
        if catches:
            with_error = False
            try:
                collect(x, found)
            except IndexError:
                with_error = True
            return found, with_error
        collect(x, found)
        return found

    agree(collected, *((rand(n, seed=n),) for n in (20, 30, 25, 50, 2)))


def products(x, n):
    return np.array([x[i] * x[j] + x[k] for i in range(n) for j in range(n) for k in range(n)])


def two_lists(x, n):
    sums, rows = [], []
    for i in range(n):
        for j in range(n):
            terms = []
            for k in range(20):
                terms.append(x[j] + k)
                rows.append(x[:2] * x[i])
            sums.append(sum(terms))
    return np.array(sums), np.array(rows)


def triplets(x, n):
    rows, columns, values = [], [], []
    for i, j in itertools.product(range(n), range(n)):
        for k in range(n):
            rows.append(i * n + j), columns.append(k), values.append(x[i] * x[k])
    matrix = np.zeros((n * n, n))
    matrix[rows, columns] = values
    return matrix


def grid_search(x, n):
    rates, losses = [0.1 * i for i in range(n)], []
    for a in rates:
        for b in rates:
            for c in rates:
                losses.append((((a * x + b) * x + c) ** 2).mean())
    return losses


def all_pairs(x, n):
    points = [(x[i], x[i % 3]) for i in range(n)] * 2
    return sum(np.hypot(a - c, b - d) for a, b in points for c, d in points)


@pytest.mark.parametrize("function", [products, two_lists, triplets, grid_search, all_pairs])
def test_a_nest_of_short_loops_is_not_unrolled(function):
    compiled = agree(function, (rand(15), 14), device="cpu")
    assert sum(1 for _ in latest_form(compiled).program.graph.walk()) < 14**3


def test_a_short_list_of_numbers_is_followed_after_its_loop_has_been_rolled():
    def worked_off(x):
        queue, y = [0.5, 1.5, 0.25, 2.0, 0.75, 3.0, 0.125], x
        for v in queue:
            for f in [np.sin, np.cos] * 100:
                y = f(y * v)
            if v > 1 and len(queue) < 12:
                queue.append(v / 2)
            if y[0] > 0.999:
                break
        else:
            v = -1.0
        return y, v, queue

    agree(worked_off, (rand(3),), (rand(3, seed=1),))


def test_a_list_that_many_loops_extend_keeps_a_known_length():
    def sampled(x):
        found = []
        for f in [np.sin, np.cos] * 10:
            for v in x:
                found.append(f(v))
        return np.array(found).reshape(20, -1), np.unstack(np.zeros(len(found) // 100))

    agree(sampled, (rand(20),))
