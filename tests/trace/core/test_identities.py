"""Where Python hands back one container in two places, so does a compiled call."""

import collections
import itertools
import types

import numpy as np
import pytest
from oracle import agree, agree_on_sharing


def digits(seed):
    return np.random.default_rng(seed).integers(0, 10, 40)


def a_dict_and_its_values(x):
    sets, lists = collections.defaultdict(set), collections.defaultdict(list)
    for a, b in itertools.pairwise(x):
        sets[a].add(b)
        lists[a].append(b)
    return sets, sets[x[0]], lists[x[0]], lists, lists[x[1]]


def one_value_under_many_keys(x):
    members, items = set(), []
    return {v: members for v in x}, {v: items for v in x}, members


def a_grid_and_its_rows(x):
    grid = [[0] * 5 for _ in range(40)]
    for i, value in enumerate(x):
        grid[value][i % 5] += 1
    return grid, grid[x[3]], grid[2]


def picked_by_a_branch(x):
    a, b = [1], [2]
    return a, b, (a if x[0] > 4 else b), (a if x[0] > 4 else None)


def best_record(x):
    history, best = [], None
    for i, value in enumerate(x):
        history.append(record := {"step": i, "value": value})
        if best is None or value > best["value"]:
            best = record
    return history, best, sorted(history, key=lambda record: record["value"])


def made_in_an_inner_loop(x):
    found, last = [], None
    for a in x[: x[0] + 2]:
        for b in x[: a + 1]:
            found.append(last := [a, b])
            if b > 5:
                found.append(last)
    return found, last


@pytest.mark.parametrize(
    "function",
    [
        *(a_dict_and_its_values, one_value_under_many_keys, a_grid_and_its_rows),
        *(picked_by_a_branch, best_record, made_in_an_inner_loop),
    ],
)
def test_results(function):
    agree_on_sharing(function, (digits(0),), (digits(1),))


def test_each_device(device):
    agree_on_sharing(picked_by_a_branch, (digits(0),), (digits(1),), device=device)


def test_the_callers_own_containers_come_back():
    def f(x, a, b, rows):
        return (a if x[0] > 4 else b), rows[x[0]], [rows[v] for v in x]

    rows = [[i, i + 1] for i in range(100)]
    agree_on_sharing(f, *((digits(seed), [1], [2], rows) for seed in range(2)))


def test_attributes_and_results():
    def f(model, x):
        model.groups = {}
        for i, value in enumerate(x):
            model.groups.setdefault(value, []).append(i)
        model.largest = max(model.groups.values(), key=len)
        return model.largest

    agree_on_sharing(f, (types.SimpleNamespace(), digits(0)))


def test_is_and_the_equality_of_plain_objects():
    class Item:
        def __init__(self, value):
            self.value = value

    def f(x):
        items, rows = [Item(v) for v in x if v > 2], [[v] for v in x if v > 2]
        best = max(items, key=lambda item: item.value)
        items.remove(best)
        return best in items, items[1] in items, [rows[v] is rows[x[0]] for v in x]

    agree(f, (digits(0),))


def test_text_shows_a_list_of_lists_as_it_was():
    def f(x):
        grid = a_grid_and_its_rows(x)[0]
        text = f"{grid}"
        grid[x[0]][0] = 99
        return text

    agree(f, (digits(0),))


def test_what_a_branch_gives_is_one_container_wherever_it_is_returned():
    def twice(x):
        found = [v for v in x if v > 4] if x[0] > 4 else None
        first, second = [x[0]], {1: 2}
        return found, found, first if x[0] > 4 else second, first if x[1] > 4 else second

    agree_on_sharing(twice, *((digits(seed),) for seed in range(6)))
