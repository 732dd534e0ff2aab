"""Tuples and frozensets whose items the data decides."""

import collections

import numpy as np
import pytest
from oracle import agree

import rlx


def digits(seed):
    return (np.random.default_rng(seed).integers(0, 10, 40),)


def read(x):
    large = tuple([v for v in x if v > 4])
    parts = len(large), large[0], large[1:], 7 in large, sum(large), large.count(5)
    return large, parts, isinstance(large, tuple), np.array(large), tuple(x[x > 7])


def joined_and_compared(x):
    odd, large = tuple(v for v in x if v % 2), tuple(v for v in x if v > 4)
    large += (1,)
    return large + odd, odd == (1, 2), odd == odd[:], odd < large, list(odd) >= list(large)


def one_length(x):
    tokens = [int(v) for v in x if v > 1]
    return collections.Counter(tuple(tokens[i : i + 2]) for i in range(len(tokens) - 1))


def many_lengths(x):
    return [tuple(x[i : i + x[i] % 3]) for i in range(30)]


@pytest.mark.parametrize("function", [read, joined_and_compared, one_length, many_lengths])
def test_programs(function):
    assert agree(function, digits(0), digits(1)).compilations <= 3


def test_one_cannot_be_changed():
    def f(x):
        large = tuple(x[x > 4])
        large[0] = 1

    with pytest.raises(rlx.Error, match="tuple's length depends on the data"):
        rlx.jit(f, device="reference")(*digits(0))


def lzw(x):
    table, word, codes = {(i,): i for i in range(2)}, (), []
    for value in x % 2:
        if (longer := (*word, int(value))) in table:
            word = longer
        else:
            codes.append(table[word])
            table[longer], word = len(table), (int(value),)
    return codes, word, table


def n_grams(x):
    counts = collections.Counter()
    for n in range(3):
        for i in range(len(x) - n):
            counts[tuple(x[i : i + n] % 3)] += 1
    return counts, counts[0, 1.0], counts[((0,), (1,))], counts[0]


def long_keys_that_are_deleted(x):
    found = {}
    for i, value in enumerate(x[:30]):
        found[value % 2, tuple(x[: i // 3 + value])] = i
        if len(found) > 3:
            oldest = next(iter(found))
            del found[oldest]
            found[2, oldest[1] + (0.5,)] = len(oldest[1])
    return found


def a_vocabulary(x):
    known = {(1,): 0, (2, 3): 1, (0, 0, 1): 2, (1, 1): 3, (): 4}
    return [known.get(tuple(x[i : i + x[i] % 4] % 4), -1) for i in range(30)]


def paths_in_a_queue(x):
    queue, ends = collections.deque([(x[0], ())]), []
    while queue:
        node, path = queue.popleft()
        if len(path) == 3:
            ends.append(path)
        elif node:
            queue.extend([(x[node], path + (node,)), (x[node + 9], path + (-node,))])
    return ends


def unordered_pairs(x):
    weights = {}
    for pair in map(frozenset, x.reshape(-1, 2) % 4):
        weights[pair] = weights.get(pair, 0) + 1
    return weights, weights.get(frozenset({1, 2.0})), [len(pair) for pair in weights]


def frozensets_in_states(x):
    held, seen = frozenset(), set()
    for value in x[:20]:
        held = held - {value % 3} if value > 5 else held.union([value % 3])
        seen.add((value % 2, held))
    before = held
    held |= {7}
    return seen, before, held, before < held, 7 in held, isinstance(held, frozenset)


@pytest.mark.parametrize(
    "function",
    [
        lzw,
        n_grams,
        long_keys_that_are_deleted,
        a_vocabulary,
        paths_in_a_queue,
        unordered_pairs,
        frozensets_in_states,
    ],
)
def test_keys_and_items_of_many_lengths(function):
    agree(function, digits(0), digits(1))


def test_unpacking_settles_the_length():
    def f(x):
        return sum(a * b for a, b in {frozenset(pair) for pair in x.reshape(-1, 2)})

    agree(f, (np.arange(12),), (np.arange(12) // 3,))


def test_a_handler_cannot_read_one_from_an_exception():
    def f(x):
        try:
            return {(1,): 2, (1, 2): 3}[tuple(x[x > 7])]
        except KeyError as error:
            return error.args[0]

    with pytest.raises(rlx.Error, match="handler reads a container"):
        rlx.jit(f, device="reference")(*digits(0))


def test_a_run_that_reads_the_padding_of_a_short_tuple_goes_on_to_its_miss():
    def distinct(x):
        found = [i for i, v in enumerate(x) if v > 0]
        return set(tuple([i + 1 for i in found])) if found else None

    agree(distinct, (np.ones(1),), device="cpu")


def test_one_miss_widens_every_room_that_a_long_tuple_is_copied_to():
    def prefixes(x):
        prefix, first, second, kept = (), {}, set(), []
        for v in x:
            prefix += (int(v),)
            first[prefix] = v
            second.add(prefix)
            kept.append((v, prefix))
        return first, len(second), kept

    assert agree(prefixes, (digits(0)[0][:20],)).compilations <= 3
