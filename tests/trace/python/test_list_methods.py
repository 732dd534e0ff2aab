"""Lists and deques whose length depends on the data, in Python's usual idioms."""

import collections
import enum

import numpy as np

import rlx
from tests.trace.vectors import agrees, refused


@agrees
def test_memory_order_of_appended_arrays(x):
    squares = []
    for i in range(20):
        squares.append((np.outer(x, x + i)).T)
    squares[3].ravel()[0] = 99
    return squares[3]


@agrees
def test_ragged_list_inside_a_list(x):
    return np.array([[value for value in x if value > 0]])


@agrees
def test_breadth_first(x):
    depth, queue = np.full(7, -1), collections.deque(i for i in range(7) if x[i] > 2)
    while queue:
        node = queue.popleft()
        for other in np.flatnonzero(abs(x - x[node]) < 1.6):
            if depth[other] < 0:
                depth[other] = depth[node] + 1
                queue.append(int(other))
    return depth


@agrees
def test_both_ends_of_a_deque(x):
    queue = collections.deque([9.0])
    for value in x.tolist():
        if value > 1:
            queue.append(value)
        elif value < -1:
            queue.appendleft(value)
        elif queue:
            queue.popleft()
    return queue, sum(queue), np.array(queue), queue.pop()


@agrees
def test_queue_that_wraps_around(x):
    queue, total = [0.0, 1.0], 0.0
    if x[0] > 0:
        queue.append(2.0)
        for value in np.tile(x, 40).tolist():
            queue.append(value)
            total = total / 2 + queue.pop(0)
    queue.insert(1, total)
    return queue, np.mean(queue), np.mean(collections.deque(x, maxlen=3))


class Side(enum.Enum):
    BUY, SELL = 1, 2


@agrees
def test_labels_in_ragged_lists(x):
    trades = [(Side.BUY if v > 1 else Side.SELL, f"at {v:.1f}") for v in x if v > 0]
    signs = ["+" if v > 0 else "-" for v in x]
    return trades, signs, signs.count("+")


@agrees
def test_one_of_two_ragged_lists(x):
    chosen = [v for v in x if v > 0] if x[0] > 0 else [v for v in x if v < -2]
    weighted = x[: len(chosen)].dot(chosen) + np.average(x[: len(chosen)], weights=chosen)
    return len(chosen), chosen == [], weighted


@agrees
def test_unpacking_a_ragged_list(x):
    best, second = sorted(v for v in x if v > 0)[-2:]
    return best - second


@agrees
def test_adding_to_a_ragged_list_in_place(x):
    kept = [v for v in x if v > 0]
    kept += kept
    shifted = kept
    shifted += x[:1]
    return kept, shifted


@agrees
def test_slices_of_ragged_lists(x):
    kept = [v for v in x if v > 0]
    kept[1:2] = [v for v in x if v < 0]
    del kept[: int(x[0])]
    if x[1] > 0:
        _, *kept = [x[0], x[1], x[2]]
    return kept


@agrees
def test_sorting_a_list_that_is_empty_on_this_path(x):
    pairs = [(x[0], 0)]
    if x[0] > 0:
        pairs.pop()
        pairs.sort()
    return pairs


@agrees
def test_unpacked_twice(x):
    items = (first, *_) = [v for v in x if v > 0]
    return items, first


@refused("How many items")
def test_comparing_a_dict_of_ragged_lists(x):
    return {"a": [v for v in x if v > 9]} == {"a": []}


@refused("How many items")
def test_leaves_of_a_ragged_list(x):
    return rlx.tree.leaves([v for v in x if v > 0])


@agrees
def test_a_list_is_repeated_in_place(x):
    found, pair, times = [v for v in x if v > 0], [1, 2], int(x[0]) + 1
    same = found, pair
    found *= times
    pair *= (x > 1).sum()
    return same, [0.5, 1.5] * times


@agrees
def test_a_list_is_extended_in_place_by_any_iterable(x):
    same = found = [0.5]
    found += (2 * v for v in x if v > 0)
    places = [9]
    places += range(int(x[0]))
    places += {int(v): v for v in x}
    return same, places


@agrees
def test_slices_with_steps_are_assigned_and_deleted(x):
    flags = [True] * 30
    step = int(abs(x[0])) + 1
    flags[step::step] = [False] * len(range(step, 30, step))
    found = [v for v in x if v > -2]
    found[::2] = found[::2][::-1]
    del found[step::-2]
    found[::3] = [0.5] * step
    return flags, found


@agrees
def test_an_item_is_looked_for_in_a_part_of_a_list(x):
    signs = [int(v > 0) for v in x if v != 3]
    return signs.index(1, 2), signs.index(signs[-2], -3, -1)


@agrees
def test_a_window_is_filled_from_both_ends(x):
    window, firsts = collections.deque([0.0], maxlen=3), []
    for v in x:
        if v > 1:
            window.appendleft(v)
        elif v > 0:
            window.extendleft([v, -v])
        else:
            window += [v]
        firsts.append(window[0])
    del window[int(x[0] > 0)]
    return firsts, window, window == collections.deque(firsts[-2:])


@agrees
def test_enumerate_follows_a_list_that_the_data_has_picked(x):
    up, down = [v for v in x if v > 0], [-v for v in x if v <= 0]
    heavy, light = (up, down) if sum(up) > sum(down) else (down, up)
    for i, v in enumerate(heavy):
        if sum(heavy) - v > sum(light) + v:
            light.append(heavy.pop(i))
        elif i == len(heavy) - 1 and v < 9:
            heavy.append(v * 4 + 1)
    return up, down


@agrees
def test_deques_are_joined_and_repeated(x):
    q = collections.deque(v for v in x if v > 0)
    w = collections.deque(maxlen=4)
    for v in x:
        if v < 0:
            w.append(v)
    z = q.copy()
    z *= 2
    w2 = w.copy()
    w2 *= 2
    return (
        q + q,
        q + w,
        w + q,
        q * 2,
        2 * w,
        collections.deque([1]) * int(abs(x[0])),
        z,
        w2,
        q + collections.deque([x[0]]),
    )
