"""Lists whose length, or whose order, depends on the data."""

import collections
import copy
import itertools

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx

CALLS = [
    (np.array(x, float),)
    for x in ([1, -2, 3, 0.5, -1, 2, 4], [-1, 2, -3, 1.5, 1, -2, 0], [-2, -2, -1, -5, -3, -2, -1])
]
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def appends_in_branches(x):
    found = [x[6]]
    if x[0] > 0:
        found.append(x[0])
        if x[1] < 0:
            found.append(x[1])
    elif x[1] > 0:
        found += [x[2], x[3]]
    found.append(x[4])
    return found, np.mean(found)


@program
def appends_in_an_unrolled_loop_that_may_break(x):
    def batches():
        total = 0
        for i in (0, 1, 2, 3):
            total, drawn[0] = total + x[i], i
            yield total

    history, drawn = collections.defaultdict(list), [0]
    for step in range(6):
        history["steps"].append(x[step])
        if x[step] > 2:
            break
    for total in batches():
        history["totals"].append(total)
        if total < 0:
            break
    return dict(history), drawn


@program
def grows_and_shrinks_while_a_loop_runs_over_it(x):
    queue, stack, trips = [0], [0, 1, 2, 3, 4], 0
    for node in queue:
        if node < 3 and x[node] > -2:
            queue += [node + 1, node + 3]
    for _ in stack:
        trips += 1
        if x[trips] > 0:
            stack.pop()
    return queue, trips


@program
def appends_after_a_return(x):
    parts = []
    if x[0] > 0:
        return x
    parts.append(x * 2)
    parts.append(x + 1)
    return np.stack(parts).sum(0)


@program
def long_loop_after_a_branch(x):
    found = []
    if x[0] > 0:
        found.append(x[0])
    for i in range(1500):
        found.append(x[i % 7])
    return sum(found), len(found)


@program
def endless_loop_that_appends(x):
    found, i = [], 0
    while True:
        if x[i % 7] < 0:
            found.append(i)
        i += 1
        if i > 999 + x[0]:
            return len(found), found[-1]


@program
def floats_keep_their_types(x):
    found, t, latest = [], 0.0, 0.0
    for v in x:
        found.append(t)
        latest = found[len(found) // 2]
        if v > 0:
            t = t + v
        elif v < -1.5:
            t = 1.0
    return found, latest, [type(v) is float for v in found]


@program
def slices_and_sums(x):
    found = [9.0] + [v for v in x if v > 0]
    more = found.copy()
    more.extend(found[1:])
    return found[::-1], found[-2:], list(more) + [1.0], 2.0 in found, 7 not in found


@program
def pairs_of_neighbours(x):
    found = [v for v in x if v > 0]
    steps = [(i, b - a) for i, (a, b) in enumerate(zip(found, found[1:]))]  # noqa: RUF007
    return steps, list(reversed(found))


@program
def as_an_index(x):
    places = [i for i in range(7) if x[i] > 0]
    y = np.outer(x, x)
    y[0, places] = 0
    return y[:, places].sum(), x[places]


@program
def as_a_stack(x):
    seen, order, stack = np.zeros(7, bool), [], [0]
    while stack:
        i = stack.pop()
        order.append(i)
        seen[i] = True
        for j in range(7):
            if not seen[j] and x[i] * x[j] < 0:
                seen[j] = True
                stack.append(j)
    return order


@program
def pop_from_what_may_be_empty(x):
    found = [v for v in x if v > 0]
    last = found.pop()
    found.append(x[0])
    return last, found


@program
def looked_up(x):
    values = list(x)
    return values.index(min(values)), [v for v in x if v < 2].index(-1.0)


@program
def in_order(x):
    pairs = [(abs(v), i, x * i) for i, v in enumerate(list(x))]
    pairs.sort(key=lambda pair: pair[0], reverse=True)
    ranks = sorted(range(7), key=lambda i: (x[i] > 0, -abs(x[i])))
    return pairs[:4], ranks, sorted(x), sorted([1.0, x[0], x[1]])


@program
def best_so_far(x):
    best = {"cost": np.inf, "at": None}
    for v in x[x > 0]:
        if (v - 2) ** 2 < best["cost"]:
            best = {"cost": (v - 2) ** 2, "at": v}
    return best


@program
def closed_positions(x):
    position, gains = None, []
    for t in range(7):
        if position is None and x[t] > 0:
            position = {"entry": x[t]}
        elif position is not None and x[t] < 0:
            gains.append(x[t] - position["entry"])
            position = None
    return gains


@program
def edited_everywhere(x):
    found = [0, x[0]]
    for v in x:
        if v > 0:
            found.insert(-1, v)
        elif len(found) > 1:
            found[0] = found.pop(1)
    found.reverse()
    return found, np.array(found), sorted(found, reverse=True)


@program
def rows_that_are_read_before_a_pop(x):
    hull, total = [], 0.0
    for point in np.stack([np.arange(7), x], 1):
        while len(hull) > 1 and hull[-1][1] > point[1]:
            top = hull[-1]
            hull.pop()
            hull.append(top * 0)
            total += hull.pop()[0] + top[0]
        hull.append(point)
    return total, np.vstack(hull), np.concatenate(hull)


@program
def nearest_first(x):
    left, tour = [1, 2, 3, 4], [0]
    while left:
        tour.append(min(left, key=lambda i: abs(x[i] - x[tour[-1]])))
        left.remove(tour[-1])
    return tour


@program
def appends_in_both_arms(x):
    found = []
    if x[0] > 0:
        if x[1] < 0:
            found.append(x[1])
    elif x[1] > 0:
        found.append(x[2])
    return found


@program
def ints_among_floats(x):
    found = [max(0, v) for v in x if v != 1]
    return found, np.array([0.5] + found), sum(found)


@program
def runs(x):
    found, start = [], None
    for i, v in enumerate(x):
        if v > 0 and start is None:
            start = i
        elif v <= 0 and start is not None:
            found.append((start, i))
            start = None
    return found, np.array(found), sorted(found, key=lambda run: run[0] - run[1])


@program
def generators(x):
    kept = list(v for v in x if v < 0)
    return next((i for i, v in enumerate(x) if v > 1), -1), kept, sorted(-v for v in kept)


@program
def dict_filled_after_a_return(x):
    found = {}
    if x[0] > 0:
        return None
    found["rate"] = {-1: 0.5, 3: 0.25}.get(int(x[0]), 0.0)
    return found


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_program(function):
    agree(function, *CALLS)


def grows_under_its_loop(x):
    queue = [v for v in x if v > 0]
    for v, _ in itertools.zip_longest(queue, range(2)):
        if v is not None and v > 1:
            queue.append(v - 1)
    return queue


def writes_what_was_sorted(x):
    parts = [x * 1, x * -1]
    sorted(parts, key=lambda part: part[0])[0][1] = 9
    return parts


def writes_a_repeated_row(x):
    found, y = [], x * 2
    for v in x:
        if v > 0:
            found.append(y)
    found[0][0] = 9
    return found


def writes_a_list_that_one_path_has_changed(x):
    found = [x * v for v in x if v > 0]
    first = found[0]
    if x[0] > 0:
        found.pop()
    found[0][0] = 9
    return first


def writes_an_item_of_a_list_that_one_path_has_changed(x):
    found = [x * v for v in x if v > 0]
    first = found[0]
    if x[0] > 0:
        found[1] = x * 2
    first[0] = 9
    return found


def writes_an_item_that_it_has_appended_again(x):
    found = [x * v for v in x if v > 0]
    first = found[0]
    found.append(found[0][::-1])
    first += 1
    return found


def sorts_a_nan(x):
    return sorted(np.sqrt(x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (grows_under_its_loop, "changes while"),
        (sorts_a_nan, "NaN"),
        (writes_what_was_sorted, "may or may not"),
        (writes_a_repeated_row, "may or may not"),
        (writes_an_item_that_it_has_appended_again, "may or may not"),
        (writes_a_list_that_one_path_has_changed, "may or may not"),
        (writes_an_item_of_a_list_that_one_path_has_changed, "may or may not"),
    ],
)
def test_refusal(function, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(function, device="reference")(*CALLS[0])


def left_by_return(x):
    while True:
        if abs(x).max() < 1:
            return x.sum()
        x = x / 2


def counted_for_ever(x):
    for steps in itertools.count():
        if abs(x).max() < 2**steps:
            return x.sum() * steps


def local_history(x):
    history = collections.defaultdict(list)
    for epoch in range(6):
        history["loss"].append(np.mean(x * epoch))
    return history["loss"][-1]


@pytest.mark.parametrize("function", [left_by_return, counted_for_ever, local_history])
def test_batched(function):
    rows = np.stack([x for (x,) in CALLS])
    batched = rlx.jit(rlx.vmap(function), device="reference")
    assert_same(batched(rows), np.array(list(map(function, rows))))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 2)])
def test_joining_the_items_along_any_axis(shape):
    x = np.random.default_rng(0).normal(size=(5, *shape))
    joins = [np.hstack, np.dstack, np.column_stack, np.vstack, np.stack, np.concatenate]
    joins += [lambda rows: np.concatenate(rows, -1), lambda rows: np.concatenate(rows, None)]
    for join in joins:
        agree(lambda x, join=join: join([row for row in x if row.sum() > 0]), (x,), (x - 9,))


def test_unpacking_an_array_of_a_list_that_may_be_empty():
    def columns(points):
        x, y = np.array([p for p in points if p[0] > 0]).T
        return x @ y

    points = abs(np.arange(12.0).reshape(6, 2))
    agree(columns, (points,), (-points,))


def test_the_columns_of_a_list_of_tuples():
    def unzipped(x):
        rows = [(i, 2 * v) for i, v in enumerate(x) if v > 0]
        places, values = both = zip(*rows)
        return places, np.mean(values), list(both)

    compiled = agree(unzipped, (np.array([1.0, -1, 3, 0, 5]),))
    with pytest.raises(rlx.Error, match="no rows"):
        compiled(np.zeros(5))


@pytest.mark.parametrize("maxlen", [None, 3])
def test_a_deque_is_rotated_and_copied(maxlen):
    def circle(x):
        ring = collections.deque((int(v) for v in x if v > 0), maxlen)
        before = ring.copy()
        for v in x:
            ring.rotate(v)
            ring.append(9)
        ring.rotate()
        return before, ring

    agree(circle, *[(np.array(x),) for x in ([0, -1, 0, -7, 0], [5, -2, 1, 3, 12])])


def test_a_deep_copy_of_a_deque_keeps_its_maxlen():
    def latest(x):
        window = copy.deepcopy(collections.deque((int(v) for v in x if v > 0), 3))
        window.append(9)
        return list(window), window.maxlen

    agree(latest, (np.arange(9),), (np.arange(9) - 7,))


def test_an_array_is_of_ints_on_the_calls_that_have_no_floats():
    def clipped(x):
        return np.array([max(0, v) for v in x if v != 1]), np.array(
            [(2, max(0, v)) for v in x if v]
        )

    agree(clipped, *CALLS, CALLS[0])


def pursuit(a, y):
    rest, support = y, []
    while len(support) < 4 and np.linalg.norm(rest) > 1e-9:
        support.append(int(np.argmax(abs(a.T @ rest))))
        rest = y - a[:, support] @ np.linalg.lstsq(a[:, support], y)[0]
    return rest, support


def distances_of_kept(x):
    kept, i = [], 0
    while x[i] < 2:
        kept.append(x[i])
        i += 1
    return abs(np.subtract.outer(kept, kept)).sum()


def test_a_list_that_becomes_a_side_of_a_matrix_gets_little_room():
    compiled = agree(pursuit, (rand(9, 7), rand(9)), device="cpu")
    assert compiled.explain(rand(9, 7), rand(9)).arena_bytes < 1 << 20
    calls = [(np.where(np.arange(400) == n, 2, np.sin(np.arange(400))),) for n in (5, 300, 0)]
    assert agree(distances_of_kept, *calls, device="cpu").compilations == 2


def test_a_returned_list_of_numbers_needs_no_fixed_sizes():
    def best_path(scores):
        beams = [([], 0.0)]
        for row in scores:
            longer = [([*path, j], total + row[j]) for path, total in beams for j in range(2)]
            beams = sorted(longer, key=lambda beam: -beam[1])[:2]
        return beams[0]

    assert agree(best_path, *((rand(n, 2),) for n in (7, 8, 10, 9))).compilations == 2
