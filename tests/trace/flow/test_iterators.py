"""Iterators and generators, whose position the data may decide."""

import collections
import itertools
import math

import numpy as np
import pytest
from oracle import agree

import rlx
from tests.trace.vectors import agrees, refused


@agrees
def test_one_iterator_zipped_twice(x):
    pairs = enumerate(x)
    return [a[0] + b[0] for a, b in zip(pairs, pairs)]


@agrees
def test_product_reads_its_items_first(x):
    for a, b in itertools.product(x, x):
        x[-1] += (a + b) / 64


@agrees
def test_iterators_inside_iterators(x):
    return [len(list(group)) * x for _, group in itertools.groupby([1, 1, 2])]


@agrees
def test_flat_keeps_its_position(x):
    items = x[:4].flat
    first = next(items)
    for second in items:
        break
    return first, second, [a * b for a, b in zip(items, x)], sum(items), items[1], max(items)


@refused("iterator is advanced")
def test_delegating_generator_in_a_branch(x):
    def relay():
        yield from numbers

    numbers = iter([1, 2])
    if x[0] > 0:
        next(relay())
    return next(numbers)


@refused("iterator")
def test_flat_after_a_long_loop(x):
    items = x.flat
    for item in items:
        if item < 0:
            break
    return list(items)


@agrees
def test_generators_whose_yields_the_data_decides(x):
    def positive(count):
        for i in range(count):
            if x[i % 7] > 0:
                yield i
        yield from (0, 1)

    total = 0
    for i in positive(50):
        if i == 3:
            continue
        total += x[i % 7]
        if total > 19:
            break
    return total, i, list(positive(9)), math.prod(v for v in x if v > 0)


@agrees
def test_endless_generator_is_closed(x):
    def roots(estimate):
        try:
            while True:
                yield estimate
                estimate = (estimate + abs(x[0]) / estimate) / 2
        finally:
            closed.append(True)

    closed = []
    for root in roots(5.0):
        if abs(root**2 - abs(x[0])) < 1e-12:
            break
    return root, closed


@agrees
def test_counting_in_floats(x):
    return [t for t, _ in zip(itertools.count(0.0, 0.1), range(30))][-1] == 2.9000000000000012


@agrees
def test_iterator_inside_one_that_the_data_stops(x):
    numbers = iter([1, 2, 3])
    for _, value in zip(numbers, x):
        if value > 0:
            break
    return list(numbers)


@refused("length of a Python sequence")
def test_comparing_ranges(x):
    return range(x.argmax()) == range(6)


def test_wrapped_generators_roll():
    def positive(x):
        for v in x:
            if v > 0:
                yield v

    def f(x):
        ranked = [i * v for i, v in enumerate(map(abs, (v for v in x if v < 0.5)), 1)]
        late = list(itertools.dropwhile(lambda v: v < 0.9, positive(x)))
        return ranked, late, list(itertools.compress(x, x > 0))

    assert agree(f, *[(np.sin(np.arange(n)),) for n in (20, 25, 30)]).compilations == 2


def test_series_of_unlike_lengths_roll():
    def f(x):
        pairs = itertools.zip_longest(x, x[5:], fillvalue=1.0)
        return [a * b * sign for (a, b), sign in zip(pairs, itertools.cycle([1, -1]))]

    assert agree(f, *[(np.sin(np.arange(n)),) for n in (20, 25, 30)]).compilations == 2


@agrees
def test_a_function_that_is_only_named_like_one_that_uses_up_a_generator(x):
    def sum(items):
        return next(items)

    return sum(map(abs, (v for v in x))), next(enumerate(k for k in itertools.count(3)))


def inserted_in_order(x):
    items = []
    for v in x.tolist():
        for i, item in enumerate(items):
            if v < item:
                items.insert(i, v)
                break
        else:
            items.append(v)
    return items


def removed_in_step(x):
    a, b = [int(v) for v in x if v > 0], [2 * int(v) for v in x if v > 0]
    for u, w in zip(a, b):
        if u % 3 == 0:
            a.remove(u)
            b.remove(w)
    return a, b


def shrunk_from_behind(x):
    items, seen = [int(v) for v in x if v > 0], []
    for v in reversed(items):
        seen.append(v)
        if v % 2:
            items.pop(0)
        if v > 6 and items:
            items.pop()
    return items, seen


def grown_by_the_last_trip(x):
    items, total = list(range(40)), 0
    for i, v in enumerate(items):
        total += v
        if i == 39:
            items.append(7)
    return total, items


def grown_under_islice(x):
    items, total = list(range(40)), 0
    for v in itertools.islice(items, 45):
        total += v
        if v == 39:
            items.append(7)
    return total


def written_under_a_product(x):
    items, counts, seen = [*(int(v) for v in x if v > 3), 1], {int(v): 1 for v in x}, []
    for v, key in itertools.product(items, counts):
        seen.append(v + key)
        items[-1], counts[key + 20] = 50, 2
    return seen


@pytest.mark.parametrize(
    "function",
    [
        *(inserted_in_order, removed_in_step, shrunk_from_behind, grown_by_the_last_trip),
        *(grown_under_islice, written_under_a_product),
    ],
)
def test_an_iterator_follows_a_list_that_its_loop_changes(function):
    calls = [(np.arange(n) * 7 % 11 - 2,) for n in (4, 6, 13)]
    assert agree(function, *calls).compilations == 2


@pytest.mark.parametrize("packs", [False, True])
def test_pairwise_never_reads_an_item_again_after_a_write(packs):
    def firsts(x):
        items, seen = [int(v) for v in x if v > 0] if packs else list(range(40)), []
        for i, (first, _) in enumerate(itertools.pairwise(items)):
            seen.append(first)
            items[i + 1] = 60
        return seen

    if not packs:
        agree(firsts, (np.arange(5),))
        return
    with pytest.raises(rlx.Error, match="`pairwise` runs over changes"):
        rlx.jit(firsts)(np.arange(5))


def test_a_deque_that_grows_on_a_path_not_taken_raises_no_error_of_pythons():
    def total(x):
        queue, found = collections.deque([1, 2, 3]), 0
        for v in queue:
            found += v
            if x[0] > v:
                queue.append(9)
                break
        return found, list(queue)

    with pytest.raises(rlx.Error, match="changes while an iterator"):
        rlx.jit(total)(np.array([0]))
