"""`heapq`, `bisect`, `itertools` and their like, on values that depend on the data."""

import bisect
import collections
import dataclasses
import functools
import heapq
import itertools

import numpy as np
from oracle import agree

from tests.trace.vectors import agrees


@dataclasses.dataclass(order=True)
class Event:
    time: float
    kind: str = dataclasses.field(default="", compare=False)


@functools.total_ordering
class Ranked:
    def __init__(self, rank):
        self.rank = rank

    def __eq__(self, other):
        return self.rank == other.rank

    def __lt__(self, other):
        return self.rank < other.rank


@agrees
def test_heaps(x):
    heap = []
    for value in x[:3]:
        heapq.heappush(heap, Event(value, "up" if value > 0 else "down"))
    return heapq.heappop(heap), heap, heapq.nlargest(2, x), heapq.nsmallest(2, range(7), x.item)


@agrees
def test_bisection(x):
    ordered = []
    for value in x[:4]:
        bisect.insort(ordered, value)
    return ordered, bisect.bisect_left(np.sort(x), 0.5), "CBA"[bisect.bisect([-1, 0.5], x[0])]


@agrees
def test_comparisons_of_objects(x):
    a, b = Ranked(float(x[0])), Ranked(float(x[1]))
    return a >= b, a != b, Event(x[0]) in [Event(x[1], "other")], min(map(Event, x))


@agrees
def test_filters(x):
    kept = []
    kept.extend(v for v in x if v < 0)
    return kept, list(filter(lambda v: v > 0, x)), sum(itertools.takewhile(lambda v: v < 2, x))


@agrees
def test_missing_keys(x):
    return collections.Counter({1: 5})[int(x[0])]


@agrees
def test_new_key_of_a_defaultdict(x):
    return collections.defaultdict(int)[int(x[0])]


def test_itertools_on_a_list_whose_length_the_data_decides():
    def f(x):
        large = [v for v in x if v > 6]
        pairs = [*itertools.combinations(range(3), 2)], list(itertools.combinations(large, 2))
        runs = [(key, len(list(run))) for key, run in itertools.groupby(large)]
        return pairs, sum(a * b - c for a, b, c in itertools.permutations(large, 3)), runs

    agree(f, (np.array([7, 7, 1, 9, 8, 8, 2]),), (np.arange(7),))


def test_sorting_by_labels_and_by_lists():
    def f(x):
        labelled = sorted((v % 2, "b" if v > 4 else "a") for v in x if v)
        return labelled, sorted([[u for u in x[:v] if u > 1] for v in x if v < 9], reverse=True)

    agree(f, (np.array([3, 7, 1, 9, 0, 8, 2]),))
