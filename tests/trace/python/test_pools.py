"""Dicts and sets in lists and in other dicts, where the data decides which one is used."""

import collections
import copy
import itertools
import json

import numpy as np
import pytest
from oracle import agree, agree_on_sharing

import rlx


def digits(seed):
    return np.random.default_rng(seed).integers(0, 10, 40)


def successors(x):
    found = collections.defaultdict(set)
    for a, b in itertools.pairwise(x):
        found[a].add(b)
    return found


def copies(x):
    found = successors(x)
    plain, same, spread = dict(found), found.copy(), {**found}
    plain[x[0]].add(77)
    same[99].add(3)
    del spread[x[1]]
    return found, plain, same, spread, sorted(found.items(), key=lambda pair: len(pair[1]))


def deep_copy(x):
    found = successors(x)
    other = copy.deepcopy(found)
    other[x[0]].add(77)
    return found, other, other[x[0]]


def list_of_sets(x):
    near = [set() for _ in range(10)]
    for a, b in itertools.pairwise(x):
        near[a].add(b)
    return near, [len(near[a] & near[b]) for a, b in itertools.pairwise(x)]


def list_of_dicts(x):
    weights = [{} for _ in x]
    for i, (a, b) in enumerate(itertools.pairwise(x)):
        weights[a][b] = weights[a].get(b, 0) + i / 2
    return weights


def kept_if_large(x):
    sets, lists = [], []
    for least in x:
        members, items = {v for v in x if v > least}, [v for v in x[:9] if v > least]
        if len(members) > 3:
            sets.append(members)
            lists.append(items)
    return sets, lists


def three_deep(x):
    counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    for a, b, c in zip(x, x[1:], x[2:]):
        counts[a][b % 3][c] += 1
    return counts, counts[x[0]], counts[x[0]][x[1] % 3]


def fetched_and_put_back(x):
    sets, lists = {}, {}
    for a, b in itertools.pairwise(x):
        members = sets.get(a, set())
        members.add(b)
        sets[a], lists[a] = members, lists.get(a, []) + [b]
    return sets, lists


def read_on_the_next_trip(x):
    last = {}
    for k in range(6):
        new = {}
        for a, b in itertools.pairwise(x[:9]):
            new.setdefault((a + k) % 7, set()).add(b + len(last.get(a, ())))
        last = new
    return last


@pytest.mark.parametrize(
    "function",
    [
        *(copies, deep_copy, list_of_sets, list_of_dicts, kept_if_large, three_deep),
        *(fetched_and_put_back, read_on_the_next_trip),
    ],
)
def test_programs(function):
    agree_on_sharing(function, (digits(0)[:24],))


def test_each_device(device):
    agree(
        lambda x: [{a, b} for a, b in itertools.pairwise(x) if a < b],
        (digits(0)[:5],),
        device=device,
    )


@pytest.mark.parametrize("size", [10, 200])
def test_the_callers_graph(size):
    def f(graph, x):
        total = 0.0
        for node in x:
            edges = graph[node]
            for other, weight in edges.items():
                total += weight * len(graph[other]) + graph[other].get(node, 0.5)
        return total, graph[x[0]]

    graph = {i: {(i * 7 + j) % size: j / 4 for j in range(i % 4)} for i in range(size)}
    assert agree_on_sharing(f, (graph, digits(0)), (graph, digits(1))).compilations == 1


def test_the_callers_defaultdict_gains_the_keys_that_it_lacks():
    graph = collections.defaultdict(list, {i: list(range(i % 4)) for i in range(99)})
    agree(lambda graph, x: [sum(graph[v]) for v in x], (graph, digits(0)), (graph, digits(0) + 95))


def test_a_host_call_gets_real_dicts():
    def f(x):
        found = collections.defaultdict(dict)
        for a, b in itertools.pairwise(x):
            found[int(a)][int(b)] = 1
        return json.dumps(found)

    agree(f, (digits(0),))


def test_a_run_that_outgrows_a_pool_soon_ends():
    def f(edges):
        near = [set() for _ in range(5000)]
        for a, b in edges:
            near[a].add(b)
        return sum(len(near[a] - near[b]) for a, b in edges)

    agree(f, (np.random.default_rng(0).integers(0, 5000, (40_000, 2)),), device="cpu")


def test_sets_that_last_one_trip_take_no_more_room_on_the_next():
    def f(x):
        return sum(len(successors((x + k) % 9)[k % 9]) for k in range(2000))

    assert agree(f, (digits(0),), device="cpu").compilations == 1


def test_a_factory_comes_back_as_a_real_function():
    def f(x, size):
        found = collections.defaultdict(lambda: np.zeros(size))
        found[x[0]][0] += 1
        return found

    assert rlx.jit(f, device="reference")(digits(0), 3)["new"].tolist() == [0, 0, 0]


def tree(x):
    node = root = {}
    for value in x:
        node = node.setdefault(value, {})
    return root


def used_after_setdefault(x):
    found, members = {}, set()
    found.setdefault(x[0], members).add(1)
    return len(members)


def changes_the_callers(x, graph={i: {i} for i in range(99)}):  # noqa: B006
    graph[x[0]].add(x[1])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (tree, "nest too deeply"),
        (used_after_setdefault, "after `setdefault`"),
        (changes_the_callers, "picked by the data"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(function, device="reference")(np.tile(digits(0), 9))
