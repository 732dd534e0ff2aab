"""Containers of like items that change between calls share one compilation."""

import collections
import copy
import dataclasses
import heapq
import operator

import numpy as np
import pytest
from oracle import agree, agree_on_effects, agree_on_sharing, assert_same

import rlx

SIZES = (9, 10, 13, 17, 22, 31)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Body:
    mass: float
    speed: np.ndarray
    parent: object = None


def numbers(n, seed=0):
    return np.random.default_rng([n, seed]).integers(0, n, n).tolist()


def uneven(n):
    """Lists of up to five numbers below `n`, of which some are empty."""
    return [numbers(n, i)[: i * 7 % 6] for i in range(n)]


def worth(x):
    if isinstance(x, Body):
        return x.mass * x.speed.sum()
    if isinstance(x, dict):
        return x["count"] * x["price"]
    if isinstance(x, list | tuple):
        return sum(worth(y) for y in x)
    if isinstance(x, str):
        return 2.0 if x == "#" else 0.5
    return np.sum(x) + 0.0


def total(items):
    return sum((i + 1.0) * worth(x) for i, x in enumerate(items))


LISTS = {
    "mixed numbers": lambda n: [x if x % 2 else x / 4 for x in [0, 1, *numbers(n)]],
    "named tuples": lambda n: [Point(x, x / 2) for x in numbers(n)],
    "short lists": lambda n: [[x, x / 2] for x in numbers(n)],
    "grid": lambda n: [numbers(n + 1, i) for i in range(n)],
    "labels": lambda n: [["#.."[x % 3] for x in numbers(n, i)] for i in range(n)],
    "uneven lists": lambda n: [[1, *x] for x in uneven(n)],
    "nested lists": lambda n: [[[1.0] * (y % 3 + 1) for y in [0, *x]] for x in uneven(n)],
    "arrays": lambda n: [np.full((2, 3), x / 3) for x in numbers(n)],
    "uneven arrays": lambda n: [np.array(x, float) for x in uneven(n)],
    "tuples with arrays": lambda n: [(x, np.arange(3.0) + x) for x in numbers(n)],
    "dicts": lambda n: [{"count": x, "price": x / 7} for x in numbers(n)],
    "objects": lambda n: [Body(x / 2, np.ones(2) * x) for x in numbers(n)],
    "deque": lambda n: collections.deque(np.ones(2) * x for x in numbers(n)),
}


def calls(make, *more):
    return [(make(n), *more) for n in SIZES]


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_that_is_read(kind):
    assert agree(total, *calls(LISTS[kind])).compilations <= 3


def breadth_first(neighbours, start):
    distances, queue = [-1] * len(neighbours), collections.deque([start])
    distances[start] = 0
    while queue:
        node = queue.popleft()
        for other in neighbours[node]:
            if distances[other] < 0:
                distances[other] = distances[node] + 1
                queue.append(other)
    return distances


def dijkstra(edges, start):
    best, heap = {start: 0.0}, [(0.0, start)]
    while heap:
        distance, node = heapq.heappop(heap)
        for other, weight in edges[node]:
            if distance + weight < best.get(other, np.inf):
                best[other] = distance + weight
                heapq.heappush(heap, (distance + weight, other))
    return best


def test_graphs(device):
    assert agree(breadth_first, *calls(uneven, 1)[:4], device=device).compilations <= 3

    def weighted(n):
        return {i: [(x, 1.0 + x % 3) for x in row] for i, row in enumerate(uneven(n))}

    assert agree(dijkstra, *calls(weighted, 1)).compilations <= 3


def test_only_the_inner_lengths_change():
    graphs = [[row[:k] + row for row in uneven(12)] for k in range(6)]
    assert agree(breadth_first, *[(x, 1) for x in graphs]).compilations <= 3


def test_only_the_numbers_of_a_long_list_change():
    compiled = agree(total, *[(numbers(500, seed),) for seed in range(40)])
    assert compiled.compilations == 2


def test_a_large_container_is_packed_at_once_and_stays_so():
    compiled = agree(breadth_first, *[(uneven(300), 1)] * 40, (uneven(301), 1), device="cpu")
    assert compiled.compilations == 1


def test_a_large_container_is_not_refused_after_an_effect():
    def shifted(parts):
        print(len(parts))
        return (parts[1] + np.ones(3)).sum()

    agree_on_effects(shifted, lambda: ([np.ones(i % 2 or 3) for i in range(600)],))


def test_one_long_list_among_many_takes_no_more_room_than_its_items():
    def star(n):
        return [list(range(1, n)), *([0] for _ in range(1, n))]

    agree(breadth_first, (star(9), 1), (star(100_000), 1), device="cpu")


@pytest.mark.parametrize("kind", ["short lists", "grid", "arrays", "uneven lists"])
def test_as_an_array(kind):
    compiled = agree(lambda rows: np.array(rows).sum(0), *calls(LISTS[kind]))
    assert compiled.compilations <= 3


@pytest.mark.parametrize("kind", ["grid", "uneven lists", "short lists"])
def test_transposed_by_zip(kind):
    def products(rows):
        return [[sum(a * b for a, b in zip(x, y)) for y in zip(*rows)] for x in rows]

    compiled = agree(products, *calls(LISTS[kind])[:4])
    before = compiled.compilations
    for rows in map(LISTS[kind], (11, 19, 23)):
        assert_same(compiled(rows), products(rows))
    assert compiled.compilations == before
    agree(lambda rows: [list(x) for x in zip(*rows)], *calls(LISTS[kind])[:3])


def test_short_lists_beside_lists_that_are_changed():
    def merged(intervals):
        found = []
        for low, high in sorted(intervals):
            if found and low <= found[-1][1]:
                found[-1][1] = max(found[-1][1], high)
            else:
                found.append([low, high])
        return found

    intervals = calls(lambda n: [[3 * x, 3 * x + x % 5] for x in numbers(n)])
    assert agree(merged, *intervals[:4]).compilations == 2


def test_arrays_of_unlike_lengths_are_joined():
    compiled = agree(lambda parts: np.concatenate(parts), *calls(LISTS["uneven arrays"]))
    assert compiled.compilations <= 3


class Attention:
    def __init__(self):
        self.keys = []

    def step(self, x):
        self.keys.append(key := np.tanh(x))
        keys = np.stack(self.keys)
        return (keys @ x) @ keys, key


def test_a_cache_that_is_a_list_of_arrays(device):
    plain, traced, step = Attention(), Attention(), rlx.jit(Attention.step, device=device)
    for x in np.linspace(-1, 1, 120).reshape(40, 3):
        before = list(traced.keys)
        outcome, key = step(traced, x)
        assert_same(outcome, plain.step(x)[0])
        assert all(a is b for a, b in zip(traced.keys, [*before, key], strict=True))
    assert step.compilations <= 4


TABLE = []


def test_a_global_that_is_first_read_in_a_loop():
    def weigh(x):
        while x < 100:
            x += sum(len(row) for row in TABLE)
        return x + TABLE[1][0]

    compiled = rlx.jit(weigh, device="reference")
    for n in SIZES:
        TABLE[:] = uneven(n)
        assert compiled(np.int64(n)) == weigh(n)
    assert compiled.compilations <= 3


def test_under_a_derivative():
    def loss(w, batch):
        return sum((x @ w - y) ** 2 for y, x in batch)

    slope = rlx.jit(lambda w, batch: rlx.grad(lambda w: loss(w, batch))(w), device="reference")
    for (batch,) in calls(LISTS["tuples with arrays"]):
        w = np.arange(3.0)
        assert_same(slope(w, batch), sum(2 * (x @ w - y) * x for y, x in batch))
    assert slope.compilations == 2


def halve_the_diagonal(grid):
    for i, row in enumerate(grid):
        row[i] = row[i] / 2 if row[i] > 2 else -0.0
    return grid[1][1]


def change_a_copy(grid):
    own = copy.deepcopy(grid)
    own[1][2] = -1
    return own, grid[1][2]


@pytest.mark.parametrize("function", [halve_the_diagonal, change_a_copy])
def test_writes_to_inner_lists(function, device):
    compiled = agree_on_sharing(function, *calls(LISTS["grid"])[:4], device=device)
    assert compiled.compilations <= 3


def largest(items):
    best = items[0]
    for x in items:
        if worth(x) > worth(best):
            best = x
    return best


def rotate(items):
    items.append(items[0])
    del items[0]


def change_one(items):
    if isinstance(x := items[1], Body):
        x.mass += 1
    elif isinstance(x, list):
        x.reverse()
        x.append(x[0])
    else:
        x += 1
    return total(items)


def count_others(items):
    return sum(1 for x in items if x is not items[1])


@pytest.mark.parametrize("function", [largest, list, rotate, change_one, count_others])
@pytest.mark.parametrize("kind", ["short lists", "uneven lists", "uneven arrays", "objects"])
def test_the_items_are_the_callers_own(function, kind):
    agree_on_sharing(lambda items: function(items), *calls(LISTS[kind])[:2])


def prune(items):
    items.sort(key=worth)
    return items.pop(), [x for x in items if worth(x) > 2]


@pytest.mark.parametrize("kind", ["short lists", "uneven lists", "uneven arrays", "dicts"])
def test_items_are_moved_and_handed_back_at_any_size(kind):
    def function(items):
        return prune(items)[kind == "uneven arrays" :]

    assert agree_on_sharing(function, *calls(LISTS[kind])[:4]).compilations == 2


def test_a_history_gains_and_loses_arrays(device):
    def remember(history, x):
        if x.sum() > history[-1].sum():
            history.append(2 * x)
        history.pop(0)
        return np.mean(history, 0)

    given = calls(LISTS["arrays"], np.full((2, 3), 2.5))[:4]
    compiled = agree_on_sharing(remember, *given, device=device)
    before = [*(history := LISTS["arrays"](12))]
    compiled(history, np.full((2, 3), 9.0))
    assert all(map(operator.is_, history, before[1:])) and history[-1].flags.writeable
    assert history[-1].base.size == 6 and compiled.compilations == 2


@pytest.mark.parametrize("maxlen", [6, 500])
def test_a_window_fills_and_then_slides(maxlen):
    def remember(window, x):
        window.append((2 * x, float(x.sum())))
        return sum(row * weight for row, weight in window)

    compiled = rlx.jit(remember, device="reference")
    plain, traced = (collections.deque(maxlen=maxlen) for _ in range(2))
    for x in np.linspace(0, 1, 36).reshape(12, 3):
        assert_same((compiled(traced, x), traced), (remember(plain, x), plain))
    assert compiled.compilations <= 4


def test_graphs_of_dicts_and_sets():
    def survey(weights, near):
        ways = sum(w * weights[v].get(u, 0.5) for u in weights for v, w in weights[u].items())
        return ways, [len(x & near[1]) for x in near], weights[1], max(near, key=len)

    def graphs(n):
        return {i: {x: x / 2 for x in row} for i, row in enumerate(uneven(n))}, [
            *map(set, uneven(n))
        ]

    assert agree_on_sharing(survey, *map(graphs, SIZES[1:5])).compilations == 2


def test_an_inner_dict_that_is_changed():
    def touch(rows):
        rows[1][50] = rows[2][7]

    agree_on_sharing(touch, *calls(lambda n: [{n % 2: 1.0, 7: 2.0} for _ in range(n)])[:3])


def test_a_long_tuple():
    def summary(x):
        return x, x[1:], np.dot(np.ones(len(x)), x), sum(a * b for a, b in zip(x, x[::-1]))

    assert agree(summary, *calls(lambda n: tuple(numbers(n)))).compilations == 2


def test_an_array_that_is_returned_is_the_original():
    compiled = rlx.jit(lambda items: items[-1], device="reference")
    assert all(compiled(items) is items[-1] for (items,) in calls(LISTS["arrays"]))

    def grow(items, x):
        if x > 0:
            items.append(items[1] + x)
        return items[0]

    compiled = rlx.jit(grow, device="reference")
    assert all(compiled(items, np.int8(1)) is items[0] for (items,) in calls(LISTS["arrays"])[:3])


def test_an_array_with_another_name():
    both = [(items, items[-1]) for (items,) in calls(LISTS["arrays"])]
    assert agree(lambda items, last: np.stack(items) - last, *both).compilations == 2
    agree(lambda items, last: [x is last for x in items], *both[:3])


def test_an_item_with_another_name():
    def write_then_read(rows, other):
        other[0] += 5
        return total(rows)

    def shared(n):
        rows = LISTS["grid"](n)
        return rows, rows[2]

    apart = [(LISTS["grid"](n), [0]) for n in SIZES[:2]]
    agree_on_sharing(write_then_read, *apart, shared(11))
    twice = [([numbers(n)] * n,) for n in SIZES[:3]]
    agree_on_sharing(halve_the_diagonal, *calls(LISTS["grid"])[:2], *twice)
    compiled = rlx.jit(write_then_read, device="reference")
    for n in SIZES[:2]:
        compiled(list(np.ones((n, 2))), np.ones((n, 2)))
    with pytest.raises(rlx.Error, match="shares memory"):
        compiled(list(matrix := np.ones((11, 2))), matrix)


def test_an_item_that_is_printed():
    makers = [lambda n=n: (uneven(n),) for n in SIZES[:3]]
    agree_on_effects(lambda rows: print(rows[1], rows[2][0]), *makers)


@pytest.mark.parametrize("odd", [None, "text", [1], 2**70, 2**60 + 1, np.float32(1), True])
def test_an_item_that_does_not_fit(odd):
    make = LISTS["mixed numbers"]
    agree(lambda items: (items[-1], len(items)), *calls(make)[:3], ([*make(11), odd],))


def test_errors_are_pythons():
    agree(lambda rows, i: rows[i[0]][i[1]], *calls(uneven, np.array([1, 0])))
    for place in [0, 0], [1, 1], [1, -2], [40, 0]:
        agree(lambda rows, i: rows[i[0]][i[1]], *calls(uneven, np.array(place))[:2])


TABLES = {
    "dict": lambda n: {3 * x: x / 2 for x in range(n)},
    "counter": lambda n: collections.Counter({3 * x: x for x in range(n)}),
    "default": lambda n: collections.defaultdict(float, {3 * x: x / 2 for x in range(n)}),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_dict_that_is_read_and_changed(kind):
    def count(table, keys):
        for key in keys:
            table[int(key)] = table.get(int(key), 0) + table[3]
        return len(table), max(table, key=table.get)

    assert agree(count, *calls(TABLES[kind], np.arange(5))).compilations <= 3


def test_a_set_and_tuples_as_keys():
    def hits(seen, path):
        return sum(1 for x, y in path if (x, y) in seen)

    path = np.array([[1, 2], [3, 6], [20, 40]])
    assert agree(hits, *calls(lambda n: {(x, 2 * x) for x in range(n)}, path)).compilations == 2


def test_a_defaultdict_of_lists_gains_a_key():
    def graph(n):
        return collections.defaultdict(list, enumerate(uneven(n)))

    assert agree(breadth_first, *calls(graph, 1)).compilations <= 3
    gains = agree_on_sharing(
        lambda edges, i: (edges[i[0]], edges[i[1]]), *calls(graph, np.array([40, 41]))
    )
    assert gains.compilations <= 3


def test_a_branch_picks_one_of_two_lists():
    def length(a, b, x):
        return len(a if x.sum() > 0 else b)

    agree(length, *[([1.0] * n, [2.0] * 2 * n, np.ones(2)) for n in SIZES])


def test_deep_copies_of_objects_in_a_loop():
    agree(lambda points: copy.deepcopy(points)[1].y, *calls(LISTS["named tuples"])[:3])
