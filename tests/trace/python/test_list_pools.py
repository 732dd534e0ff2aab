"""Lists that are changed after the data has moved them, or has picked one of several."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest
from oracle import agree, agree_on_effects, agree_on_sharing, rand

import rlx

SQUARES = [(abs(rand(n, n, seed=n)) % 1,) for n in (3, 5)]
DIGITS = [(np.array(x),) for x in ([0, 0, 0, 0], [5, 1, 7, 2], [8, 8, 0, 3])]


def determinant(m):
    rows, product = [[v for v in row] for row in m], 1.0
    for k in range(len(rows)):
        p = max(range(k, len(rows)), key=lambda i: abs(rows[i][k]))
        if p != k:
            rows[k], rows[p], product = rows[p], rows[k], -product
        for i in range(k + 1, len(rows)):
            factor = rows[i][k] / rows[k][k]
            for j in range(k, len(rows)):
                rows[i][j] -= factor * rows[k][j]
        product *= rows[k][k]
    return product, np.array(rows)


def test_pivoting(device):
    agree(determinant, *SQUARES, device=device)


def test_the_slope_of_pivoting():
    (m,) = SQUARES[0]
    slope = rlx.jit(rlx.grad(lambda m: determinant(m)[0]), device="reference")(m)
    np.testing.assert_allclose(slope, np.linalg.det(m) * np.linalg.inv(m).T)


def swapped(x):
    rows = [[int(v), 1] for v in x]
    p = int(x.sum()) % len(rows)
    rows[0], rows[p] = rows[p], rows[0]
    rows[p][1] = 7
    return rows, p


def picked_by_a_condition(x):
    low, high = [], []
    for v in x:
        (low if v < 3 else high).append(int(v))
    return low, high


def picked_by_a_key(x):
    queues = [[0], [0], [0]]
    for v in x:
        min(queues, key=sum).append(int(v))
    return queues


def rotated(x):
    rows = [[0], [1], [2]]
    for v in x:
        if v > 4:
            rows.append(rows.pop(0))
            rows[-1][0] += 1
    return rows


def held_while_it_moves(x):
    rows, p = swapped(x)
    held = rows[1]
    rows[1], rows[p] = rows[p], rows[1]
    held[0], rows[1][1] = 9, 8
    return rows, held, [row is held for row in rows]


def one_row_many_times(x):
    rows = [[0] * 4] * 4
    rows[x[0] % 4][x[1] % 4] = 3
    return rows


def components(x):
    groups = [[i] for i in range(len(x))]
    for i, v in enumerate(x):
        a, b = groups[i], groups[v % len(x)]
        if a is not b:
            a.extend(b)
            for k in b:
                groups[k] = a
    return groups


def tree(x):
    nodes = [[]]
    for v in x:
        nodes[v % len(nodes)].append(child := [])
        nodes.append(child)
    return [len(node) for node in nodes]


def extended_by_itself(x):
    rows, p = swapped(x)
    rows[0].extend(rows[p])
    rows[p] += rows[0]
    return rows, rows[p] * 2


def sorted_and_zipped(x):
    rows, _ = swapped(x)
    return sorted(rows), list(zip(*rows))


def in_a_dict(x):
    found = collections.defaultdict(list)
    for i, v in enumerate(x):
        found[int(v) % 3].append(i)
        if v > 6:
            found[0], found[1] = found[1], found[0]
    return dict(found)


@dataclasses.dataclass
class Node:
    items: list


def in_objects(x):
    nodes = [Node([i]) for i in range(len(x))]
    for i, v in enumerate(x % len(x)):
        nodes[i].items, nodes[v].items = nodes[v].items, nodes[i].items
        nodes[v].items.append(i)
    return [node.items for node in nodes]


def never_filled(x):
    (rows, p), empties = swapped(x), [[] for _ in range(40)]
    empties[p].sort()
    return rows, empties[p][:4]


@pytest.mark.parametrize(
    "function",
    [
        *(picked_by_a_condition, picked_by_a_key, rotated, held_while_it_moves, one_row_many_times),
        *(components, tree, extended_by_itself, sorted_and_zipped, in_a_dict, in_objects),
        never_filled,
    ],
)
def test_a_change_shows_wherever_the_list_is(function):
    agree_on_sharing(function, *DIGITS)


def test_text_shows_a_list_as_it_was():
    def shown(x):
        rows, p = swapped(x)
        before = f"{rows[0]}"
        rows[p][0] = 99
        print(before, rows)

    agree_on_effects(shown, *(lambda x=x: x for x in DIGITS))


def test_text_shows_what_a_branch_gave_as_it_was():
    def shown(x):
        a, b, y = [1], [2, 3], x + 1
        before = f"{a if x[0] > 2 else b} {y if x[1] else None}"
        a[0] = b[0] = y[0] = 0
        print(before)

    agree_on_effects(shown, *(lambda x=x: x for x in DIGITS))


def turns(x):
    me, you, seen = {"life": 50}, {"life": 40}, []
    for v in x:
        you["life"] -= int(v)
        seen.append(me["life"])
        if v > 2:
            me, you = you, me
    return me, you, seen


def one_of_each_kind(x):
    sets, queues = (set(), set()), (collections.deque(), collections.deque())
    arrays, nodes = ([], []), (Node([]), Node([]))
    for v in x:
        (sets[0] if v > 2 else sets[1]).add(int(v))
        (queues[0] if v > 3 else queues[1]).append(int(v))
        (arrays[0] if v > 4 else arrays[1]).append(np.full(2, v))
        (nodes[0] if v > 5 else nodes[1]).items.append(int(v))
    return sets, queues, arrays, [node.items for node in nodes]


def runs(x):
    found = [latest := []]
    for v in x:
        if v > 6:
            found.append(latest := [])
        latest.append(int(v))
    return found


def first_fit(x):
    bins = []
    for v in x.tolist():
        for items in bins:
            if sum(items) + v <= 10:
                items.append(v)
                break
        else:
            bins.append([v])
    return bins


@pytest.mark.parametrize("function", [turns, one_of_each_kind, runs, first_fit])
def test_one_form_serves_loops_that_pick_containers(function):
    calls = [(np.arange(n) * 7 % 9,) for n in (4, 6, 9, 13)]
    assert agree_on_sharing(function, *calls).compilations == 2


def test_the_callers_own_are_picked():
    def dealt(x, low, high):
        for v in x:
            (low if v < 3 else high).append(int(v))

    agree_on_sharing(dealt, *[(*x, [1], [2]) for x in DIGITS])


def test_a_host_call_gets_one_object_for_a_list_and_what_stands_for_it():
    def pickled(x):
        a, b = [1, 2], [3, 4]
        first, second, picked = pickle.loads(pickle.dumps([a, b, a if x[0] > 2 else b]))
        return picked is first, picked is second

    agree(pickled, *DIGITS)


def copied_with_its_stand_in(x):
    a, b = [1], [2]
    copies = copy.deepcopy([a, b, a if x[0] > 2 else b])
    copies[2].append(9)
    return copies


def copied_with_its_row(x):
    rows = [[int(v)] for v in x if v >= 0]
    row, rows = copy.deepcopy([rows[x[0] % 4], rows])
    row.append(9)
    return rows


def copied_arrays(x):
    a, b = x + 1, x + 2
    copies = copy.deepcopy([a, b, a if x[0] > 2 else b])
    copies[2][0] = -1
    return copies


def identity_of_a_row(x):
    rows = [[int(v)] for v in x if v >= 0]
    return id(rows[x[0] % 4]) == id(rows[x[0] % 4])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (copied_with_its_stand_in, "one object twice"),
        (copied_with_its_row, "one object twice"),
        (copied_arrays, "may or may not reach"),
        (identity_of_a_row, "has no `id`"),
    ],
)
def test_one_object_is_never_taken_for_two(function, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(function, device="reference")(*DIGITS[1])


def test_a_long_list_whose_item_has_two_types_is_looped_over():
    def filled(x):
        items = [0] * 40
        for _ in range(x[0]):
            items[3] = 0.5
        return [item + 1 for item in items]

    agree(filled, *DIGITS)


def test_a_short_loop_whose_lists_need_a_pool_stays_a_loop():
    def isotonic(y):
        blocks = []
        for v in y:
            blocks.append([v, 1])
            while len(blocks) > 1 and blocks[-2][0] > blocks[-1][0]:
                mean, count = blocks.pop()
                last = blocks[-1]
                last[0] = (last[0] * last[1] + mean * count) / (last[1] + count)
                last[1] += count
        return np.repeat([x[0] for x in blocks], [x[1] for x in blocks])

    y = np.sin(np.arange(40.0))
    assert sum(1 for _ in agree(isotonic, (y,)).explain(y).graph.walk()) < 3000
