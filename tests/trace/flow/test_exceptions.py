"""`try`, `except` and `finally` around code that fails on some paths."""

import collections
import sys

import numpy as np
import pytest
from oracle import agree, assert_same

import rlx
from tests.trace.vectors import agrees, refused


@agrees
def test_finally_under_a_handler(x):
    try:
        try:
            return x[int(x[0] * 5)]
        finally:
            x[1] = 9
    except IndexError:
        return -1.0


@agrees
def test_finally_that_leaves(x):
    for i in range(9):
        try:
            x[0] += x[i]
        finally:
            if x[1] > 0:
                break  # noqa: B012
    return i


@agrees
def test_assignment_after_a_loop_that_failed(x):
    finished, total = False, 0.0
    with_stride = int(x[0] > 0)
    try:
        for i in range(9):
            total += x[i * with_stride]
        finished = True
    except IndexError:
        pass
    return finished, total


@agrees
def test_handler_reads_the_exception(x):
    try:
        for i in range(7):
            if x[i] < 0:
                raise KeyError(i) if i else ValueError(x[i])
    except (KeyError, ValueError) as error:
        return error.args[0] * 2


@agrees
def test_exit_on_a_path_not_taken(x):
    if x[0] > 5:
        sys.exit("too large")
    return x


@agrees
def test_nonlocal_whose_new_value_fails(x):
    total = x[0]

    def add():
        nonlocal total
        total += x[x > 3].min()

    try:
        add()
    except ValueError:
        pass
    return total


@pytest.mark.parametrize("factorise", [np.linalg.cholesky, np.linalg.inv])
def test_gradient_after_a_failed_factorisation(factorise):
    def fallback(a):
        try:
            return factorise(a).sum()
        except np.linalg.LinAlgError:
            return a.sum()

    assert_same(rlx.jit(rlx.grad(fallback), device="reference")(np.ones((2, 2))), np.ones((2, 2)))


@refused("read-only")
def test_written_through_an_exception(x):
    y = x * 2
    try:
        if x[0] > 0:
            raise ValueError(y)
    except ValueError as error:
        error.args[0][0] = 5
    return y


def test_finally_after_errors_of_one_class_with_other_arguments():
    def pick(x, i):
        try:
            if x[i] > 0:
                raise IndexError
        finally:
            x[0] += 1

    agree(pick, *[(np.array([-1.0, 1]), np.int64(i)) for i in range(3)])


@agrees
def test_a_dict_of_lists_gets_its_first_key_inside_try(x):
    followers = collections.defaultdict(list)
    for i, v in enumerate(x):
        try:
            followers[int(v)].append(x[i + 1])
        except IndexError:
            break
    return dict(followers)
