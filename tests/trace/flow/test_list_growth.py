"""Loops that fill, replace or slide over a list."""

import collections

import numpy as np

import rlx
from tests.trace.vectors import CALLS, agrees


@agrees
def test_lists_that_each_trip_replaces(x):
    node, path, frontier = int(x.argmax()), [], list(x)
    while node:
        node, path = node // 2, [node] + path
    while len(frontier) > 2 and max(frontier) > 0:
        frontier = [v - 1 for v in frontier if v > -1]
    return path, frontier


@agrees
def test_a_list_that_grows_after_a_path_has_chosen_it(x):
    seen = []
    for i in range(3):
        if x[i] > -1:
            seen = seen[-2:]
            seen.append(x[i])
    return seen


@agrees
def test_a_window_of_recent_values(x):
    window, means = collections.deque([x[0]], maxlen=3), np.zeros(len(x))
    for i, value in enumerate(x):
        if value > -1:
            window.append(value)
        means[i] = sum(window) / len(window)
    return means, window, window.maxlen


@agrees
def test_a_window_that_is_always_filled(x):
    window = collections.deque(maxlen=2)
    for i in range(40):
        window.append(x * i)
    return np.column_stack(window), tuple(window)


def test_a_loop_that_collects_prints_once(capsys):
    @rlx.jit(device="reference")
    def descend(x):
        history = collections.defaultdict(list)
        for step in range(20):
            history["loss"].append(x[0] * step)
            print(step, end=" ")
            if x[2] < step:
                break
        return history["loss"]

    assert descend(*CALLS[0]) == [0, 1, 2, 3, 4]
    assert capsys.readouterr().out == "0 1 2 3 4 "
