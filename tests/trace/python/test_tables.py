"""Dicts and sets whose keys the data decides."""

import collections
import copy
import functools
import heapq
import itertools

import numpy as np
import pytest
from oracle import agree

import rlx


def digits(n, seed=0):
    return np.random.default_rng([seed, n]).integers(0, 10, n)


def counts(x):
    found, totals = {}, collections.defaultdict(int)
    for value in x:
        found[value] = found.get(value, 0) + 1
        totals[value % 3, value > 4] += value / 2
    return found, totals, max(found, key=found.get), sorted(found.items()), sum(totals.values())


def counter(x):
    found = collections.Counter(x.tolist())
    found.update(x[:5] + 100)
    return found.most_common(3), found[77], found


def equal_numbers_are_one_key(x):
    found = {0: -1.0}
    for value in x:
        found[value / 2] = float(value)
        found[int(value)] = 0.5
    return found, 1 in found, 0.5 in found, "a" in found, None in found


def groups(x):
    members, sums = collections.defaultdict(list), {}
    for i, value in enumerate(x):
        members[value % 4].append(i)
        sums.setdefault(value, []).append(i * 0.5)
    return members, {key: sum(items) for key, items in sums.items()}


def known_keys_with_lists(x):
    links = {(i, i % 2): [] for i in range(50)}
    for i, value in enumerate(x):
        links[value * 4, 0].append(i)
    return [a + b + len(items) for (a, b), items in links.items()]


def arrays_as_values(x):
    table, last = {}, {}
    for i, value in enumerate(x):
        if value not in table:
            table[value] = np.zeros(3)
        table[value][i % 3] += 1
        table[value] *= 0.5
        last[value % 2] = last.get(value % 2, np.zeros(2)) + [i, 1]
    return table, last


def shortest_path(x):
    walls, start, goal = x.reshape(8, -1) > 7, (0, 0), (7, int(x[0]) % 5)
    came_from, cost, frontier, done = {start: None}, {start: 0}, [(0, start)], set()
    while frontier:
        _, here = heapq.heappop(frontier)
        if here in done:
            continue
        done.add(here)
        for row, column in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            there = here[0] + row, here[1] + column
            if not (0 <= there[0] < 8 and 0 <= there[1] < walls.shape[1]) or walls[there]:
                continue
            if there not in cost or cost[here] + 1 < cost[there]:
                cost[there], came_from[there] = cost[here] + 1, here
                heapq.heappush(frontier, (cost[there], there))
    path, node = [], goal if goal in came_from else None
    while node is not None:
        path.append(node)
        node = came_from[node]
    return path, len(done)


def least_recently_used(x):
    cache, hits = collections.OrderedDict(), 0
    for i, value in enumerate(x):
        if value in cache:
            cache.move_to_end(value)
            hits += 1
        else:
            cache[value] = i
            if len(cache) > 4:
                cache.popitem(last=False)
    return hits, cache, cache.pop(x[-1]), cache.pop(99, None), cache.popitem()


def sets(x):
    a, b = set(x[:6]), {int(v) + 3 for v in x[6:12] if v != 4}
    a.discard(x[0])
    b |= {1, 2}
    return a | b, a & b, a - b, a ^ b, a <= b, a == b, {1, 2} - a, sorted(a), len(set(x)), bool(a)


def replaced_on_each_trip(x):
    reachable = {0}
    for value in x[:70]:
        reachable = {(total + step) % 50 for total in reachable for step in (value * 5, 10)}
    return reachable


def some_keys(x):
    report = {"total": x.sum()}
    for name, value in zip(["a", "b", "c", "a"], x):
        if value > 3:
            report[name] = x[:2] * value
    if x[5] > 5:
        del report["total"]
    return report, list(report), len(report), "b" in report, report.get("c")


SQUARES = {(i, i % 3): i * i * 0.5 for i in range(100)}


def long_lookup(x):
    return sum(SQUARES.get((value * 7, value % 3), -1.0) for value in x)


def missing_key(x):
    return dict(zip(x, x * 2))[x[0] + 5]


def grows_under_a_loop(x):
    found = set(x[:3])
    for value in found:
        if x[0] > 4:
            found.add(value + 10)


def spread(x):
    found, large = {value: 1 for value in x}, [value for value in x if value > 4]
    return {**found, x[0] + 10: 2, **{x[1]: 3}}, sorted({*large, -1}), [x[0], *large, *found]


def neighbours(x):
    near = collections.defaultdict(set)
    for a, b in itertools.pairwise(x):
        near[a].add(b)
        near[b] |= {a}
    near[x[0]].discard(x[1])
    return near, sum(len(near[a] & near[b]) for a in near for b in near[a]), x[2] in near[x[3]]


def transitions(x):
    counts, values = collections.defaultdict(collections.Counter), {}
    for a, b, c in zip(x, x[1:], x[2:]):
        counts[a, b % 2][c] += 1
        values.setdefault(a, {}).setdefault(b, []).append(c / 2)
    del values[x[0]][x[1]]
    best = {key: max(row, key=row.get) for key, row in counts.items()}
    return counts, values, best, [list(row) for row in values.values()], counts[x[0], x[1] % 2]


def values_are_shared(x):
    found = {}
    for value in x:
        if value not in found:
            found[value] = row = {value: 0.5}
            row[value + 1] = 1.0
        found[value % 3 + 20] = found[value]
        found[value % 3 + 20][value] += 1
    return found, [found[key] == found[x[-1]] for key in found]


def made_empty_first(x):
    near = {node: set() for node in range(10)}
    scores = collections.defaultdict(lambda: collections.defaultdict(lambda: np.zeros(2)))
    for a, b in itertools.pairwise(x):
        near[a].add(b)
        scores[a][b][a % 2] += b
    return near, sum(row[key] for row in scores.values() for key in row)


def one_of_two(x):
    odd, even, first = {}, {}, {x[0]: 1}
    for a, b in itertools.pairwise(x):
        if a % 2:
            odd.setdefault(a, set()).add(b)
        else:
            even.setdefault(a, set()).add(b)
        first = first.copy() if a > b else {**first, a: b}
    return len(odd.get(x[0], ()) if x[1] > 4 else even.get(x[0], ())), first


def operators(x):
    a, b = collections.Counter(x[:6]), collections.Counter(x[3:9])
    both, first, second = a & b, set(a), dict.fromkeys(b, 0.5)
    a.subtract(x[:2])
    b += both
    first &= second.keys()
    return both, a | b, a.total(), a == b, second | {x[0]: 1.0}, first < a.keys() - {x[0]}


def means_of_groups(x):
    groups = {}
    for value in x:
        groups.setdefault(value % 3, []).append(np.array([value, 0.5]))
    return np.array([np.mean(rows, axis=0) for rows in groups.values()])


def rows_that_stay_empty(x):
    found = {value: {} for value in x}
    return found, len(found[x[0]]), found[x[1]].get(3), [key for key in found[x[2]]]


@pytest.mark.parametrize(
    "function",
    [
        *(counts, counter, equal_numbers_are_one_key, groups, arrays_as_values, shortest_path),
        *(least_recently_used, sets, replaced_on_each_trip, some_keys, long_lookup, missing_key),
        *(
            grows_under_a_loop,
            known_keys_with_lists,
            spread,
            one_of_two,
            operators,
            means_of_groups,
        ),
        *(neighbours, transitions, values_are_shared, made_empty_first, rows_that_stay_empty),
    ],
)
def test_programs(function):
    calls = [(digits(40, seed),) for seed in range(2)] + [(np.full(40, 9),)]
    assert agree(function, *calls).compilations <= 3


def test_a_set_that_has_only_been_added_to_has_cpythons_order():
    def f(x):
        return list(set(x)), [v for v in {v / 8 for v in x}], list({(v, (v % 5, 0.5)) for v in x})

    calls = [(np.random.default_rng(n).integers(-n, 9 * n, 400),) for n in (1, 2, 9, 50, 10**12)]
    agree(f, *calls, (np.arange(400) % 5 * 8,), device="cpu")


def test_a_set_display_adds_its_items_in_order():
    def f(x):
        return list({x[0], *x[1:4]}), list({*x[:2], x[2], *[v for v in x[3:] if v > 8]})

    # Multiples of eight want the same slot, so their order is that in which they came.
    agree(f, (np.array([8, 0, 16, 24]),), (np.array([16, 24, 0, 8]),))


def test_the_standard_library_takes_a_table():
    def f(x):
        found = collections.Counter(x.tolist())
        keys, more = iter(found), collections.defaultdict(int, found)
        more[77] += 1
        return (
            (next(keys), next(keys, None), f"{found}"),
            (dict(sorted(found.items())), collections.OrderedDict(found), copy.copy(found), more),
            functools.reduce(lambda a, b: 2 * a + b, found),
            list(itertools.chain(found, more.values())),
            np.fromiter(found.values(), float),
        )

    assert agree(f, (digits(7),), (np.full(7, 3),)).compilations == 1


def test_a_short_loop_of_lookups_is_not_unrolled():
    def f(x):
        seen = set()
        for node in range(40):
            if node not in seen:
                seen.add(node)
                seen.update(x[x > node][:2] + node)
        return len(seen)

    assert agree(f, (digits(40),)).trace(digits(40)).op_counts()["while"] < 20


def test_each_device(device):
    agree(lambda x: collections.Counter(x), (digits(6),), device=device)


def test_a_table_outgrows_its_room():
    agree(lambda x: len({v: 1 for v in x}), (np.arange(3000) % 2500,), device="cpu")


def test_the_callers_own_dict_and_set_get_the_keys():
    def f(seen, totals, x):
        for value in x:
            seen.add(value)
            totals[value] += 1

    agree(f, ({3, 77}, collections.Counter({5: 2}), digits(9)))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: {x[0] * np.nan}, "NaN"),
        (lambda x: {x[0]: {x[1]}, x[2]: {x[1]: 1}}, "of another kind"),
        (lambda x: {x[0]: 1}.keys(), "cannot be used in this way"),
        (lambda x: {x[0]: 1, (x[1], 2): 3}, "not like the others"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(function, device="reference")(digits(4))


def test_a_table_that_each_trip_replaces_and_changes():
    def f(x):
        ways = collections.defaultdict(int)
        for value in x:
            ways[value] += 1
        first = ways
        for value in x[x > 6]:
            later = collections.defaultdict(int)
            for total in list(ways):
                later[(total + value) % 7] += ways[total] + ways[total + 20]
            del ways[total]
            ways = later
        ways[-1] = 5
        return first, ways

    agree(f, (digits(12),), (digits(12, 1) % 6,))


def test_a_table_that_is_another_on_some_paths():
    def f(x):
        a, b = (collections.Counter(part) for part in (x[:6], x[6:]))
        picked = a if x[0] > 4 else b
        picked[x[1] + 50] = 3
        a[x[2] + 70] += len(picked)
        return sorted(picked.items()), a, b

    agree(f, (digits(12) | 8,), (digits(12) % 4,))


def test_update_draws_on_a_generator_of_run_time_length():
    def f(x):
        pairs = collections.Counter()
        pairs.update(itertools.combinations([value for value in x if value > 5], 2))
        return pairs

    agree(f, (digits(12),))


def test_a_key_that_has_been_read_is_not_looked_up_again_and_one_that_failed_is_added():
    def counts(x):
        seen, caught = collections.defaultdict(int), {}
        for v in x:
            seen[v] += 1
            try:
                caught[v] += 1
            except KeyError:
                caught[v] = 1
            if seen[v] == 3:
                del seen[v]
                seen[v] = -1
        return seen, caught

    agree(counts, (np.array([3, 1, 3, 3, 2, 1, 3, 1]),))

    def tally(x):
        found = {}
        for v in x:
            found[v] = found.get(v, 0) + 1
        return found

    assert rlx.jit(tally).explain(np.arange(50)).graph.op_counts()["while"] == 2


def test_a_counter_forgets_a_key_that_it_may_lack():
    def counted(keys):
        counts = collections.Counter(int(k) for k in keys)
        del counts[3], counts[int(keys[0]) + 1]
        counts |= collections.Counter([7, 7])
        return counts

    agree(counted, (np.array([1, 2, 3, 1]),), (np.array([4, 4, 7, 9]),))


def test_an_ordered_dict_is_built_merged_and_turned():
    def turned(keys):
        seen = collections.OrderedDict((int(k), i) for i, k in enumerate(keys) if k > 1)
        seen |= [(int(keys[0]), -1)]
        seen.move_to_end(int(keys[2]), last=False)
        return seen

    agree(turned, *((np.array(x),) for x in ([1, 2, 3, 5], [4, 6, 7, 4], [4, 6, 0, 4])))


def test_lists_of_the_callers_rows_get_computed_keys():
    def tracks(points):
        active, done, count = {}, [], 0
        for p in points:
            best = min(active, key=lambda k: abs(active[k][-1] - p).sum(), default=None)
            if best is not None and abs(active[best][-1] - p).sum() < 0.5:
                active[best].append(p)
            else:
                active[count], count = [p], count + 1
            for k in list(active):
                if len(active[k]) == 3:
                    done.append(np.mean(active.pop(k), axis=0))
        return done, len(active)

    agree(tracks, *((np.random.default_rng(n).random((n, 2)),) for n in (12, 17, 23)))


def test_counters_are_compared_and_negated():
    def f(x):
        a, b = collections.Counter(x[::2].tolist()), collections.Counter(x[1::2].tolist())
        c = a.copy()
        c.subtract(b)
        return +c, -c, a >= b, a <= a + b, a < a + b, a > a, a + b > a, a != b, a == dict(a)

    agree(f, (digits(30),), (digits(30, 1),))


def test_ordered_dicts_are_merged_and_compared():
    def f(x):
        a, b = collections.OrderedDict(), collections.OrderedDict()
        for i, v in enumerate(x):
            a[int(v)] = i
            b[int(v) % 3] = -i
        c = a.copy()
        c.move_to_end(int(x[0]))
        return (
            a | b,
            a | {9: 1},
            dict(a) | b,
            a == c,
            a == a.copy(),
            dict(a) == c,
            c != a,
            collections.defaultdict(int, a) | b,
            b | collections.defaultdict(int, a),
            collections.Counter(a) | b,
        )

    agree(f, (digits(30),), (digits(30, 1),))
