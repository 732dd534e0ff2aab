"""Loops that make and drop dicts and sets in other containers, in memory that does not grow."""

import numpy as np
import pytest
from oracle import agree, assert_same

import rlx


def regrouped(x, steps):
    groups = {}
    for value in x:
        groups.setdefault(int(value) % 7, set()).add(int(value))
    for step in range(steps):
        new = {}
        for key, members in groups.items():
            for value in members:
                new.setdefault((value + key + step) % 7, set()).add(value)
        groups = new
    return groups


def some_are_kept(x, steps):
    """One is held only by a variable, one by an older list, and one from before the loop."""
    groups, kept = {int(x[0]): {1, 2}}, [{int(value)} for value in x[:9]]
    first = held = groups[int(x[0])]
    for step in range(steps):
        groups = {}
        for value in x:
            groups.setdefault(int(value + step) % 5, set()).add(int(value) * step)
        if step == 3:
            held = groups[int(x[1] + step) % 5]
        if step < 9:
            kept[step] = groups[int(x[2] + step) % 5]
    return first, held, kept, groups


def replaced_in_place(x, steps):
    near = [set() for _ in range(10)]
    for step in range(steps):
        near[step % 10] = {int(value) + step for value in x if value % 3}
        near[(step + 9) % 10].discard(int(x[step % 7]) + step - 1)
    return near


def several_at_once(x, steps):
    sides = []
    for step in range(steps):
        sides = [{step}, {7}, {-step, 3}, {9}, {1}, {2}]
        for value in x:
            sides[value % 6].add(int(value))
    return sides


@pytest.mark.parametrize("f", [regrouped, some_are_kept, replaced_in_place, several_at_once])
def test_more_trips_need_no_more_room(f):
    x = np.random.default_rng(0).permutation(60)
    compiled = agree(f, (x, np.int64(100)), device="cpu")
    before = compiled.compilations
    assert_same(compiled(x, np.int64(2000)), f(x, np.int64(2000)))
    assert compiled.compilations == before  # A room that is outgrown takes a new compilation.


def test_the_gradient_of_rebuilt_dicts_of_floats():
    def f(x):
        weights, total = {}, 0.0
        for step in range(12):
            new = {}
            for i in range(len(x)):
                old = weights[i % 3].get(i, 1.0) if i % 3 in weights else 1.0
                new.setdefault(i % 3, {})[i] = old * x[i]
            weights = new
        for row in weights.values():
            total += sum(row.values())
        return total

    x = np.linspace(0.9, 1.1, 30)
    np.testing.assert_allclose(rlx.jit(rlx.grad(f), device="cpu")(x), 12 * x**11)


def replaced_arrays(x, steps):
    totals = {value: np.zeros(3) for value in x}
    first = held = totals[x[0]]
    for step in range(steps):
        if step == 77:
            held = totals[x[1]].reshape(3, 1)[:, 0]
        totals[x[step % 5]] = totals[x[step % 5]] + step
    return list(totals.values()), first.copy(), held.copy()


class Link:
    def __init__(self, value, earlier):
        self.value, self.earlier = value, earlier


def dropped_chains(x, steps):
    last = held = Link(0.0, None)
    for step in range(steps):
        last = Link(x[step % 5] + 0.5 * step, last if step % 300 else None)
        if last.earlier is not None:
            last.earlier.value += 1
        if step == 77:
            held = last
    values = []
    while held is not None:
        values.append(held.value)
        held = held.earlier
    return values, last.value, last.earlier.value


@pytest.mark.parametrize("function", [replaced_arrays, dropped_chains])
def test_rows_of_arrays_and_of_objects_are_used_again(function):
    x = np.arange(5)
    compiled = agree(function, (x, np.int64(20_000)), device="cpu")
    before = compiled.compilations
    assert_same(compiled(x, np.int64(200_000)), function(x, 200_000))
    assert compiled.compilations == before
