import inspect

import numpy as np
import pytest
from oracle import agree

from tests.trace.lines import agreeing, failing
from tests.trace.numpy.calls import DTYPES, INF, NAN, call, data, matching, raising

X, TABLE = data(9), data(4, 5, dtype="i4")
SPECIAL = np.array([NAN, 1, -INF, 0.0, INF, NAN, -0.0, 1, 2])
COMPLEX = np.array([complex(a, b) for a in (NAN, 1, 0) for b in (2, NAN, -1)])
MASK = np.arange(9) % 3 != 1
VECTORS = [*(data(9, dtype=t) for t in DTYPES), SPECIAL, X[:1], X[:0]]


def sorts(x):
    return np.sort(x), np.argsort(x, stable=True), x.argsort(kind="stable"), np.sort_complex(x)


def sorts_in_place(x):
    x[1:].sort(axis=0)
    x[0].partition(4)
    x[0, :4].sort()


def searches(a, v):
    a = np.sort(a)
    return np.searchsorted(a, v), a.searchsorted(v, "right"), np.searchsorted(a, a)


def partitions(x, k):
    """NumPy promises the order of neither side."""
    parted, order = np.partition(x, k), np.argpartition(x, k)
    return parted[k], np.sort(parted[:k]), x[order[k]], np.sort(x[order[k:]])


def masked(function):
    return lambda mask, *arrays: function(*(x[mask] for x in arrays))


test_sorting = matching(
    *(call(sorts, x) for x in (*VECTORS, COMPLEX, TABLE, data(2, 0, 3))),
    *(call(np.sort, data(2, 3, 4), axis=axis) for axis in (0, -2, None)),
    *(call(np.argsort, TABLE, axis=axis, stable=True) for axis in (0, None)),
    call(np.argsort, np.float64(3)),
    call(sorts_in_place, TABLE),
    call(lambda a, b: np.lexsort((a, b)), X, data(9, dtype="i1") // 3),
    *(call(np.lexsort, data(3, 4, 6, dtype="?"), axis=axis) for axis in (0, -1)),
    *(call(partitions, x, k) for x in (X, SPECIAL) for k in (0, 4, -2)),
    call(lambda x: np.partition(x, [0, 3], axis=0)[[0, 3]], TABLE),
    *(call(masked(sorts), MASK, x) for x in (SPECIAL, COMPLEX, np.full(9, 127, "i1"), X > 0)),
    call(masked(sorts), MASK[:4], TABLE),
    call(masked(lambda a, b: np.lexsort((a, b))), MASK, X, SPECIAL),
    *(call(searches, x, x[::-1]) for x in (*VECTORS, COMPLEX)),
    *(call(searches, data(n), data(2, 7)) for n in (0, 1, 2, 7, 8, 100)),
    call(searches, np.array([0.1, 0.2], "f4"), 0.1),
    call(masked(searches), MASK, SPECIAL, X),
    call(lambda a, v: np.searchsorted(a, v, sorter=np.argsort(a)), X, SPECIAL),
    *(
        call(np.digitize, SPECIAL, np.array(bins), right=right)
        for bins in ([0, 1, 1, 3], [2.0, 1, 0], [1], [1, 1], [])
        for right in (False, True)
    ),
    call(np.digitize, 0.5, np.arange(3)),
)

test_bad_sorting = raising(
    call(np.sort, X, axis=1),
    call(np.sort, np.float64(1)),
    call(np.sort, X, kind="bogus"),
    call(np.sort, X, order="field"),
    call(np.partition, X, 9),
    call(np.argpartition, X, 1.0),
    call(lambda a, b: np.lexsort((a, b)), X, X[1:]),
    call(np.searchsorted, TABLE, 1),
    call(np.searchsorted, X, 1, side="middle"),
    call(np.digitize, X, np.array([0, 2, 1])),
    call(np.digitize, COMPLEX, np.arange(2)),
)


@pytest.mark.skipif("descending" not in inspect.signature(np.sort).parameters, reason="NumPy 2.5")
@pytest.mark.parametrize("x", [*VECTORS, COMPLEX])
def test_descending(x):
    agree(lambda x: (np.sort(x, descending=True), x.argsort(stable=True, descending=True)), (x,))


def uniques(x):
    return np.unique(x), np.unique(x, True, True, True)


def named_uniques(x):
    return np.unique_all(x), np.unique_counts(x), np.unique_inverse(x), np.sort(np.unique_values(x))


def set_operations(a, b):
    members = np.isin(a, b), np.isin(b, a, invert=True)
    common = np.intersect1d(a, b, return_indices=True)
    return members, common, np.union1d(a, b), np.setdiff1d(a, b), np.setxor1d(a, b)


test_sets = matching(
    *(call(uniques, x) for x in (*VECTORS, TABLE, np.array(2.0))),
    *(call(named_uniques, x) for x in (TABLE, SPECIAL)),
    call(np.unique, COMPLEX, return_counts=True),
    call(np.unique, SPECIAL, equal_nan=False),
    *(call(np.unique, data(9, 2, 2, dtype="?"), True, True, True, axis=a) for a in (0, 1, -1)),
    call(np.unique, np.array([[NAN, 1], [0, 2], [NAN, 1], [0, 2]]), axis=0),
    call(np.unique, data(3, 0), axis=0),
    *(call(masked(uniques), mask, SPECIAL) for mask in (MASK, MASK & False)),
    call(masked(lambda x: np.unique(x, axis=0)), MASK, data(9, 2, dtype="?")),
    *(call(set_operations, x, x[::2]) for x in VECTORS),
    call(set_operations, TABLE, np.array([1.0, 2.5, -1, -1])),
    call(set_operations, TABLE, TABLE[:0]),
    call(masked(set_operations), MASK, data(9, dtype="i4"), data(9, dtype="i4", seed=1)),
    call(np.isin, np.array([2**62 + 1, -1, 5]), np.array([2**62, 2**64 - 1, 5], "u8")),
    call(lambda x: np.isin(x, [1, 2]), np.int64(2)),
    *(
        call(function, np.array([5, 1, 3]), np.array([3, 9, 5]), assume_unique=True)
        for function in (np.intersect1d, np.setdiff1d, np.setxor1d)
    ),
)


def test_sorting_on_each_device(device):
    def program(x, table):
        ordered = np.sort(x[x != 1])
        found = ordered, np.searchsorted(ordered, x), np.argsort(table, axis=0, stable=True)
        return found, np.unique(table, return_inverse=True, return_counts=True), np.isin(x, table)

    agree(program, (SPECIAL, TABLE), device=device)


test_unusual_calls = agreeing("""
np.union1d(u, 4)
np.argpartition(x[0], 0), np.bincount([], minlength=k), np.cumulative_sum(m, axis=(0,))
""")


test_unusual_calls_that_raise = failing("""
np.isin(x, x, kind='table')
np.partition(x, [[k]])
""")
