"""Iterators that the program advances by hand, as far as the data decides."""

import heapq
import itertools

import numpy as np
import pytest
from oracle import agree, latest_form

import rlx

CALLS = [(2 * np.sin(np.arange(n) * 1.7 + n),) for n in (40, 53, 61)]
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def merges_two_runs(x):
    a, b = iter(np.sort(x[x > 0])), iter(np.sort(-x[x < 0]))
    out = []
    u, v = next(a, None), next(b, None)
    while u is not None and v is not None:
        if u < v:
            out.append(u)
            u = next(a, None)
        else:
            out.append(v)
            v = next(b, None)
    return out, list(a), sum(b)


@program
def breaks_ties_by_a_counter(x):
    c = itertools.count()
    h = []
    for v in x:
        if v > 0:
            heapq.heappush(h, (round(v), next(c), v))
    return [heapq.heappop(h) for _ in range(len(h))], next(c)


@program
def takes_pairs(x):
    it = iter(x)
    return [a * b for a, b in zip(it, it)]


@program
def takes_batches(x):
    it = iter([v for v in x if v > -1])
    out = []
    while batch := list(itertools.islice(it, 4)):
        out.append(max(batch))
    return out


@program
def reads_records_that_state_their_length(x):
    stream, found = iter((x * 9).astype(int)), []
    for tag in stream:
        found.append(tag * sum(itertools.islice(stream, next(stream, 0) % 5)))
    return found


@program
def picks_one_of_two(x):
    up, down, total = iter(x), iter(x[::-1]), 0.0
    for v in x:
        total = total / 2 + next(up if v > 0 else down)
    return total


@program
def skips_in_its_own_loop(x):
    it = iter(x)
    s = 0.0
    for v in it:
        if v > 1:
            s += next(it, 0.0) * 2
        else:
            s += v
    return s


@program
def goes_on_after_a_break(x):
    it = iter(x)
    for v in it:
        if v > 1:
            break
    return [i * v for i, v in enumerate(it)]


@program
def catches_the_end(x):
    it = iter(x[x > 0])
    s = 0.0
    while True:
        try:
            v = next(it)
        except StopIteration:
            break
        s = s * 0.5 + v
    return s


@program
def takes_first_items(x):
    found = [v for v in x if v > 0]
    return (
        next(map(np.sqrt, found)),
        next(filter(lambda v: v > 1, found), None),
        next(v for v in found if v > 0.5),
        next(iter(found)),
        next(reversed(found)),
    )


@program
def cycles_on_some_trips(x):
    signs = itertools.cycle([1.0, -1.0, 0.5])
    s = 0.0
    for v in x:
        if v > 0:
            s += next(signs) * v
    return s


class Bag:
    def __init__(self, x):
        self.items = [v * v for v in x if v > 0]

    def __iter__(self):
        return iter(self.items)


@program
def uses_an_object_that_hands_on_an_iterator(x):
    b = Bag(x)
    t = 0.0
    for v in b:
        t += v
    return t, sum(b), max(b), list(b), [i * v for i, v in enumerate(b)]


@program
def stays_at_its_end(x):
    found = [v for v in x if v > 1]
    it = iter(found)
    a = next(it)
    found.append(3.0)
    b = list(it)
    found.append(4.0)
    return a, b, next(it, -1.0)


@program
def draws_in_a_nest(x):
    z = iter(np.cos(np.arange(3 * len(x))))
    s = 0.0
    for v in x:
        for k in range(2):
            s = s * 0.9 + v * next(z)
    return s


@program
def takes_keys(x):
    d = {}
    for v in x:
        d[int(v * 3)] = v
    it = iter(d)
    k = next(it)
    return k, [j + 1 for j in it], next(iter(d.values())), dict(zip(iter(d), x))


@program
def resumes_an_enumeration(x):
    e = enumerate(x)
    next(e)
    s = 0.0
    for i, v in e:
        if v > 1.5:
            break
        s += i * v
    return s, next(e, (0, 0.0))


@program
def combines_keys(x):
    d = {}
    for v in x:
        d[int(v * 3)] = v
    return (
        list(zip(iter(d), [1, 2, 3])),
        list(zip(iter(d), x, strict=False)),
        list(itertools.pairwise(iter(d))),
        list(itertools.zip_longest(iter(d), x[:3], fillvalue=0)),
    )


@program
def skips_in_an_enumeration(x):
    e = enumerate(x)
    s = 0.0
    for i, v in e:
        if v > 1:
            next(e, None)
        s += i * v
    return s


@program
def skips_keys(x):
    d = {int(v * 9): v for v in x}
    it = iter(d)
    s = 0
    for k in it:
        s = s * 2 % 1001 + k + next(it, 0)
    return s


@program
def shares_one_between_two_loops(x):
    it = iter(x)
    out = []
    for a in it:
        t = a
        for b in it:
            if b < 0:
                break
            t += b
        out.append(t)
    return out


@program
def follows_a_list_that_grows(x):
    found = [v for v in x if v > 1]
    it = iter(found)
    next(it)
    s = 0.0
    for v in it:
        s += v
        if v > 1.2:
            found.append(v / 2)
    return s, found


@program
def adds_a_key_on_the_last_trip(x):
    d = {int(v * 9): v for v in x}
    try:
        for k in iter(d):
            if k == list(d)[-1]:
                d[1000] = 1.0
    except RuntimeError:
        return -1
    return 1


@pytest.mark.parametrize("function", PROGRAMS)
def test_two_compilations_serve_every_length(function):
    assert agree(function, *CALLS, device="cpu").compilations == 2


def test_the_program_does_not_grow_with_the_items():
    def size(count):
        compiled = agree(skips_in_its_own_loop, (np.sin(np.arange(count)) * 2,))
        return sum(1 for _ in latest_form(compiled).program.graph.walk())

    assert size(1000) == size(100)


@pytest.mark.parametrize(
    "loop", [enumerate, lambda d: zip(d, range(99)), lambda d: zip(range(99), d)]
)
def test_a_key_that_the_last_trip_adds_is_noticed_through_a_wrapper(loop):
    def f(x):
        table, trips = {int(v * 9): v for v in x}, 0
        count = len(table)
        try:
            for _ in loop(table):
                if (trips := trips + 1) == count:
                    table[1000] = 1.0
        except RuntimeError:
            return -1
        return trips

    agree(f, CALLS[0])


def test_a_key_that_zip_never_asks_for_is_not_noticed():
    def f(x):
        table = {int(v * 9): v for v in x}
        for i, _ in zip(range(6), table):
            if i == 5:
                table[1000] = 1.0
        return table

    agree(f, CALLS[0])


def test_going_past_the_end_is_refused_on_the_calls_that_do():
    compiled = rlx.jit(lambda x: next(iter(x[x > 0])), device="reference")
    assert compiled(np.array([-1.0, 2.0])) == 2
    with pytest.raises(rlx.Error, match="Give `next` a default"):
        compiled(np.array([-1.0, -2.0]))


def test_a_gradient_passes_through():
    x = CALLS[0][0]
    step = 1e-6 * np.cos(np.arange(len(x)))
    slope = (skips_in_its_own_loop(x + step) - skips_in_its_own_loop(x - step)) / 2
    np.testing.assert_allclose(rlx.grad(skips_in_its_own_loop)(x) @ step, slope, 1e-6)
