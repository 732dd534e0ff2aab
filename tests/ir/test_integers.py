import itertools
import operator
import random

import pytest

from rlx import ir
from rlx.ir import Type, integers, ops
from rlx.ir.types import INT64, limits


@pytest.fixture
def scope():
    with ir.Scope() as scope:
        yield scope


def bounded(scope, low, high):
    return integers.assume(scope.input(Type(INT64)), low, high)


def test_terms_cancel(scope):
    i, j = scope.input(Type(INT64)), scope.input(Type(INT64))
    assert integers.linear((1, i + 3), (-1, i)) == 3
    assert integers.same(2 * (i + j) - j, j + i + i)
    assert not integers.same(i * j, i)


def test_a_sum_that_may_wrap_is_unbounded(scope):
    assert integers.bounds(scope.input(Type(INT64)) + 1) == limits(INT64)
    assert integers.bounds(bounded(scope, 0, 1 << 62) * 4) == limits(INT64)


def test_clamp_skips_what_it_can_prove(scope):
    i = bounded(scope, 0, 9)
    assert integers.clamp(i, 0, 9) is i
    assert integers.clamp(i, 10, None) == 10
    assert integers.clamp(i, None, i + 1) is i
    assert integers.bounds(integers.clamp(i, 2, 5)) == (2, 5)


def test_a_trip_stays_before_the_limit_of_its_loop(scope):
    n = bounded(scope, 0, 64)
    i = integers.assume_trip(scope.input(Type(INT64)), n)
    j = integers.assume_trip(scope.input(Type(INT64)), ops.maximum(i - 1, ir.index(0)))
    pair = integers.assume_trip(scope.input(Type(INT64)), (n + 1) // 2)
    assert [integers.gap(x, n)[1] for x in (i, j, 2 * pair)] == [-1, -3, -1]


@pytest.mark.parametrize("seed", range(30))
def test_bounds_hold(scope, seed):
    choose = random.Random(seed).choice
    steps = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    values = [bounded(scope, -3, 2), bounded(scope, 1, 4), ir.index(3), ir.index(-2)]
    for _ in range(12):
        values.append(choose([*steps, ops.maximum, ops.minimum])(choose(values), choose(values)))
    ranges = [integers.bounds(x) for x in values]
    graph = scope.close(values)
    for arguments in itertools.product(range(-3, 3), range(1, 5)):
        for found, (low, high) in zip(ir.evaluate(graph, arguments), ranges):
            assert low <= found <= high
