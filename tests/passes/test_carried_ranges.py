"""Checks that a loop's integers can never fail are dropped, and no others."""

import numpy as np
import pytest
from oracle import agree

import rlx
from rlx.ir import ops

KEYS = np.linspace(0, 1, 37)


def bisect(keys, wanted, beyond=0):
    low, high = 0, len(keys) + beyond
    while low < high:
        middle = (low + high) // 2
        if keys[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


def find(keys, wanted):
    low, high = 0, len(keys) - 1
    while low <= high:
        middle = (low + high) // 2
        if keys[middle] < wanted:
            low = middle + 1
        else:
            high = middle - 1
    return low


def walk(keys, wanted, beyond=0):
    place, total = 0, 0.0
    while place < len(keys) + beyond:
        total += keys[place]
        place += 1 if total < wanted else 3
    return total


def ring(keys, wanted, beyond=0):
    place, total = 0, 0.0
    while total < wanted:
        total += keys[place] / 50
        place = (place + 5) % (len(keys) + beyond)
    return place


def walk_back(keys, wanted):
    place = len(keys) - 1
    while keys[place] < wanted:
        place -= 1
    return place


def doubling(keys, wanted):
    count = 1
    while keys[0] < wanted:
        count, wanted = count * 2, wanted - 0.01
    return count


@pytest.mark.parametrize("function", [bisect, find, walk, ring])
def test_no_check_is_left(function):
    for wanted in np.array([-1, 0, 0.3, 1, 2]):
        agree(function, (KEYS, wanted), device="cpu")
    graph = rlx.jit(function, device="reference").explain(KEYS, np.float64(0.3)).graph
    bodies = [x.attrs["body"] for x in graph.nodes if x.op is ops.while_]
    assert bodies and not any(x.dtype == np.int32 for body in bodies for x in body.outputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda keys, wanted: bisect(keys, wanted, beyond=1),
        lambda keys, wanted: walk(keys, wanted * 100, beyond=1),
        lambda keys, wanted: ring(keys, wanted, beyond=1),
        walk_back,
    ],
)
def test_an_index_that_is_one_too_far_is_still_checked(function, device):
    with pytest.raises(IndexError):
        rlx.jit(function, device=device)(KEYS, np.float64(2))


def test_an_integer_that_keeps_growing_is_still_checked():
    assert rlx.jit(doubling)(KEYS, np.float64(0.095)) == 1024
    with pytest.raises(rlx.Error, match="64 bits"):
        rlx.jit(doubling)(KEYS, np.float64(0.8))
