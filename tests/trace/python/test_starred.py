"""Calls that spread as many arguments as the data says."""

import itertools
import math
import statistics

import numpy as np
from oracle import agree, agree_on_effects

CALLS = [(np.arange(n) * 6 % 15 - 2,) for n in (1, 2, 3, 9, 14)]


def test_built_ins_take_any_number():
    def spread(x):
        kept = [int(v) for v in x if v > 0]
        pairs = list(itertools.chain(*[[v, -v] for v in kept], [0]))
        return pairs, math.gcd(*kept), math.hypot(*kept), min(5, *kept, key=abs), max(*kept)

    assert agree(spread, *CALLS).compilations <= 4


def test_sets_are_combined():
    def spread(rows):
        sets = [set(row.tolist()) for row in rows if row[0] > 0]
        return {0}.union(*sets), set.intersection(*sets)

    agree(spread, *[(np.array([[1, 2], [a, 2], [a, 5]]) * b,) for a, b in ((1, 1), (0, 1), (0, 0))])


def test_any_function_takes_the_numbers_that_come():
    def mix(a, b=2, c=3):
        return a * b - c

    given = [(np.array(x),) for x in ([1, 0, 0, 0], [1, 5, 7, 0], [0, 4, 0, 0], [1, 1, 1, 1])]
    assert agree(lambda x: mix(*x[x > 0]), *given).compilations == 4


def test_a_generator_of_a_fixed_number_of_items_is_spread():
    def spread(x):
        firsts, seconds = zip(*((v, -v) for v in (1, x.sum())))
        return np.add(*(x * k for k in (2, 3))), firsts, seconds, list(zip(*(v for v in ())))

    agree(spread, *CALLS)


def test_items_are_taken_before_the_next_argument_changes_their_container():
    def fill(x):
        x[:] = 50
        return 0

    def spread(x):
        kept, rows = [int(v) for v in x if v > 0], np.stack([x, x], 1)[:2]
        return (
            max(0, *kept, kept.append(99) or 0),
            max(0, *kept, kept.pop() * 0),
            max(0, *x, fill(x)),
            (lambda *items: items[0] + 1)(*rows, fill(rows)),
        )

    agree(spread, *CALLS)


def test_print():
    agree_on_effects(
        lambda x: print("at", *x[x > 0], ".", sep="/"), *(lambda x=x: x for x in CALLS)
    )


def test_statistics_of_generators():
    def spread(x):
        return statistics.fmean(v for v in x if v > 0), statistics.median(map(abs, x.tolist()))

    agree(spread, *CALLS)


def test_statistics_of_a_dict_with_computed_keys():
    def typical(x):
        totals = {0: 1.0}
        for v in x:
            totals[int(v)] = totals.get(int(v), 0.0) + v
        return statistics.median(totals.values()), statistics.fmean(totals)

    agree(typical, *CALLS)
