"""Containers that a variable drops on some paths, and changes afterwards."""

import collections

import numpy as np
import pytest
from oracle import agree, latest_form

import rlx

CALLS = [(2 * np.sin(np.arange(n) * 1.7 + n),) for n in (70, 83, 101)]
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def resets_a_dict(x):
    st = {"n": 0, "s": 0.0}
    best = 0.0
    for v in x:
        if v < -1:
            st = {"n": 0, "s": 0.0}
        st["n"] += 1
        st["s"] += v
        best = max(best, st["s"])
    return st, best


@program
def resets_counts(x):
    c = [0, 0, 0]
    m = 0
    for v in x:
        if v < -1:
            c = [0, 0, 0]
        c[int(v > 0) + int(v > 1)] += 1
        m = max(m, c[1])
    return c, m


@program
def resets_a_set(x):
    c = set()
    m = 0
    for v in x:
        if int(v * 3) in c:
            c = set()
        c.add(int(v * 3))
        m = max(m, len(c))
    return m


@program
def resets_a_deque(x):
    c = collections.deque()
    m = 0
    for v in x:
        if v < -1:
            c = collections.deque()
        c.append(v)
        m = max(m, len(c))
    return m


@program
def flushes_a_batch_of_arrays(x):
    buf = []
    out = []
    for v in x:
        buf.append(np.ones(3) * v)
        if len(buf) == 5 or v > 1.5:
            out.append(np.mean(buf, axis=0))
            buf = []
    return np.array(out)


@program
def picks_settings(x):
    cfg = {"lr": 0.1, "k": 1}
    if x[0] > 0:
        cfg = {"lr": 0.2, "k": 2}
    cfg["lr"] *= x[1]
    return cfg


@program
def keeps_the_longest_run(x):
    best = []
    cur = []
    for v in x:
        if v > -1:
            cur.append(v)
        else:
            if len(cur) > len(best):
                best = cur
            cur = []
    return best


@program
def picks_by_an_expression(x):
    best = [x[0]]
    s = 0
    for v in x:
        new = best[-4:] + [v]
        best = new if v > 0 else best
        s += len(best)
    return best, s


@program
def shares_a_list_that_it_never_changes(x):
    cur = [float(v) for v in x if v > 2]
    best = cur
    e = 9.0
    for i, v in enumerate(x):
        new = cur[:]
        new[i % len(new)] = v
        if v > 0.5:
            cur = new
        if v < e - 0.1:
            best = cur
            e = v
    return best


@program
def swaps_two_lists(x):
    a, b = [x[0]], []
    s = 0.0
    for v in x:
        b = [u * 0.5 for u in a[:5]]
        b.append(v)
        a, b = b, a
        s += sum(a) + len(b)
    return s


@program
def breeds_a_population(x):
    population = [np.array([v, 1.0]) for v in x[:6]]
    for v in x:
        population.sort(key=lambda p: abs(p[0] - v))
        population = population[:3]
        while len(population) < 5 + (v > 0):
            population.append(population[-1] / 2 + v)
    return population


@program
def shrinks_a_simplex(x):
    simplex = [[np.array([v, 1.0]), v] for v in x[:3]]
    for v in x:
        simplex.sort(key=lambda p: p[1])
        if v > 0:
            simplex[-1] = [simplex[0][0] + v, simplex[0][1] - v]
        else:
            simplex = [[point / 2, value + point[0]] for point, value in simplex]
    return np.array([point for point, _ in simplex])


@program
def resets_a_dict_of_lists(x):
    episode, returns = {"seen": [], "rewards": []}, []
    for v in x:
        episode["seen"].append(np.full(2, v))
        episode["rewards"].append(v)
        if v > 1.2:
            returns.append(sum(episode["rewards"]) * np.mean(episode["seen"]))
            episode = {"seen": [], "rewards": []}
    return np.array(returns)


@program
def resets_a_list_in_a_dict(x):
    episode, total = {"rewards": [], "count": 0}, 0.0
    for v in x:
        episode["rewards"].append(v)
        episode["count"] += 1
        if v > 1.2:
            total += max(episode["rewards"]) / episode["count"]
            episode["rewards"] = []
    return episode, total


@program
def changes_what_a_function_has_picked(x):
    def pruned(items, v):
        if v > 1:
            return [u for u in items if u > 0]
        return items

    items, total = [], 0
    for v in x:
        items = pruned(items[-9:], v)
        items.append(v)
        total += len(items)
    return items, total


@program
def keeps_a_list_in_a_tuple(x):
    state, longest = ([], 0.0), 0
    for v in x:
        state = ([], 0.0) if v < -1 else ([*state[0], v], state[1] + v)
        longest = max(longest, len(state[0]))
    return state, longest


class Buffer:
    def __init__(self):
        self.state, self.total = {"count": 0, "last": [0.0, 0.0]}, 0.0

    def add(self, v):
        if v > 1:
            self.total += self.state["last"][0]
            self.state = {"count": 0, "last": [v, v]}
        self.state["count"] += 1
        self.state["last"][0] += v


@program
def resets_an_attribute_with_a_list_in_it(x):
    buffer = Buffer()
    for v in x:
        buffer.add(v)
    return buffer.state, buffer.total


@pytest.mark.parametrize("function", PROGRAMS)
def test_one_form_serves_every_length(function):
    compiled = agree(function, *CALLS, device="cpu")
    assert latest_form(compiled).program.sizes


def test_on_each_device(device):
    agree(keeps_the_longest_run, (CALLS[0][0][:20],), device=device)


def test_a_gradient_passes_through():
    def f(x):
        return flushes_a_batch_of_arrays(x).sum() + resets_a_dict(x)[1]

    x = CALLS[0][0]
    step = 1e-6 * np.cos(np.arange(len(x)))
    np.testing.assert_allclose(rlx.grad(f)(x) @ step, (f(x + step) - f(x - step)) / 2, 1e-6)


@pytest.mark.parametrize(
    ("keeps", "look"),
    [
        (lambda old: old, lambda kept, new: kept),
        (lambda old: old, lambda kept, new: kept["a"]),
        (lambda old: old, lambda kept, new: kept is new),
        (lambda old: [old], lambda kept, new: str(kept)),
        (lambda old: old.get, lambda kept, new: kept("a")),
        (dict.values, lambda kept, new: list(kept)),
        (lambda old: enumerate(old.items()), lambda kept, new: list(kept)),
    ],
)
def test_another_name_for_the_old_container_is_refused(look, keeps):
    def f(x):
        new = {"a": 1.0}
        kept = keeps(new)
        if x[0] > 0:
            new = {"a": 2.0}
        new["a"] += 1
        return look(kept, new)

    with pytest.raises(rlx.Error, match="whether another variable refers to it"):
        rlx.jit(f, device="reference")(np.ones(1))
