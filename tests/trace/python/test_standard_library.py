"""`heapq`, `bisect`, `itertools` and their like, on values that depend on the data."""

import bisect
import collections
import dataclasses
import functools
import heapq
import itertools

import numpy as np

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
