"""Which loops roll and which unroll, and what they leave either way."""

import collections
import contextlib
import copy
import fractions
import io
import unittest.mock

import numpy as np
from oracle import agree

from rlx.trace.flow import loops
from tests.trace.vectors import CALLS, agrees


@agrees
def test_dict_changed_in_a_loop_over_it(x):
    table, ordered = dict.fromkeys("abcd", 1.0), collections.OrderedDict(a=1.0, b=2.0)
    del table["a"]
    for items in (table, ordered):
        for key in items:
            if x[0] > 0:
                items[key] *= 2
    return table, dict(ordered)


@agrees
def test_text_built_in_a_loop(x):
    text = io.StringIO()
    for i in range(9):
        text.write("a")
        x += 1
    return text.getvalue()


@agrees
def test_exact_ints_in_short_loops(x):
    factorial = 1
    for i in range(1, 30):
        factorial *= i
        x += 1 / factorial
    for i in range(-3, 70):
        x += 1 / 2**i


@agrees
def test_range_as_an_index(x):
    for i in range(1, 7):
        x[range(i)] += np.array(range(i))


def test_a_loop_that_padding_would_inflate_unrolls():
    def butterflies(y):
        for i in range(8):
            pairs, out = y.reshape(2**i, 2, 2 ** (7 - i)), np.empty((2, 2**i, 2 ** (7 - i)))
            out[0], out[1] = pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]
            y = out.reshape(256)
        return y

    x = np.arange(256.0)
    assert "while" not in agree(butterflies, (x,)).trace(x).op_counts()


@agrees
def test_long_lists_of_numbers(x):
    values, total = np.tile(x, 6).tolist(), 0
    for i, value in enumerate(values):
        total = total / 2 + value * i
    for i, value in enumerate(values):
        values[i - 41] += value
    return total, values


@agrees
def test_a_library_value_that_each_trip_replaces(x):
    share = fractions.Fraction(1)
    for i in range(len(x)):
        share /= 2
        x[i] *= float(share)
    return share


def test_a_loop_that_keeps_a_deep_copy_rolls():
    def search(x):
        state, best = {"losses": [x[0]], "weights": {"w": x * 1}}, None
        for i in range(500):
            state["losses"][0] = x[i % len(x)]
            state["weights"]["w"] += 1
            if state["losses"][0] > 0:
                best = copy.deepcopy(state)
        return best

    assert len(list(agree(search, *CALLS).explain(*CALLS[0]).graph.walk())) < 200


def test_a_loop_over_a_long_list_rolls():
    compiled = agree(lambda x: sum(x * t for t in [i / 7 for i in range(999)]), *CALLS)
    assert len(list(compiled.trace(*CALLS[0]).walk())) < 50


@agrees
def test_the_program_cannot_catch_the_decision_to_unroll(x):
    total, factorial = 0, 1
    for k in range(1, 26):
        try:
            with contextlib.suppress(BaseException):
                factorial *= k
        except BaseException:
            factorial = -1
        finally:
            total = total + x**k / factorial
    return total, factorial


@agrees
def test_a_loop_unrolls_for_the_sake_of_one_inside_it_that_cannot(x):
    for i in range(8):
        for _ in range(int(abs(x[i % 7])) % 3):
            x[0] += 1 / 7 ** (5 * i)


def test_a_comprehension_with_a_closure_rolls():
    def f(x):
        return [max(range(8), key=lambda j: np.sin(row[j] * i)) for i, row in enumerate(x)]

    x = np.random.default_rng(0).random((300, 8))
    assert str(agree(f, (x,)).explain(x).graph).count("sin(") < 10


def test_closures_that_leave_a_comprehension_see_its_last_trip():
    def f(x):
        late = [lambda: v + w for v in x for w in (1, 2)]  # noqa: B023
        lazy = [(v * k for k in (1, 2)) for v in x]
        x = [lambda x=x: x for x in x]
        return late[0](), sum(lazy[0]), x[3]()

    agree(f, (np.arange(20.0),))


def test_a_least_value_that_starts_as_a_python_float_is_compared_directly():
    def f(x):
        best = np.inf
        for value in x:
            if value < best:
                best = value
        return best

    x = np.arange(50, 0, -1, dtype=np.float32)
    assert "equal(" not in str(agree(f, (x,), (x * np.inf,)).explain(x).graph)


def test_a_comprehension_may_reuse_the_name_of_a_loop_variable():
    def first_fit(weights):
        bins = []
        for weight in sorted(weights, reverse=True):
            for load in bins:
                if sum(load) + weight <= 15:
                    load.append(weight)
                    break
            else:
                bins.append([weight])
        return len(bins), max(len(load) for load in bins)

    agree(first_fit, *((np.arange(n) * 7 % 11.0,) for n in (800, 900)), device="cpu")


def test_a_comprehension_reads_its_first_iterable_from_outside():
    def last_row(m):
        for row in m:
            if row[0] > 20:
                break
        return [row for row in row], (lambda m=m[0]: m)()

    agree(last_row, (np.arange(60.0).reshape(20, 3),))


def test_the_lists_of_a_loop_without_data_are_left_to_python(monkeypatch):
    def count_factors(n):
        primes, counts = [], {}
        for k in range(2, n):
            rest, factors = k, collections.Counter()
            for p in primes:
                while rest % p == 0:
                    factors[p] += 1
                    rest //= p
            if rest == k:
                primes.append(k)
            counts[k] = len(factors)
        return counts

    monkeypatch.setattr(loops, "roll", roll := unittest.mock.Mock(wraps=loops.roll))
    agree(count_factors, (200,))
    assert roll.call_count < 20
