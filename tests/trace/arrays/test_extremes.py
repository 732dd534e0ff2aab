"""Arrays of indices whose extremes follow from run-time lengths."""

import random

import numpy as np
import pytest
from fuzz.judge import load
from oracle import agree, latest_form, rand


def calls(*sizes):
    return [(rand(n), np.arange(-9, 30, 4)) for n in sizes]


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[np.clip(i, 0, len(x) - 1)],
        lambda x, i: x[(np.arange(len(x)) + 3) % len(x)],
        lambda x, i: x[np.arange(4) + 2 * np.arange((len(x) - 4) // 2 + 1)[:, None]],
        lambda x, i: x[np.arange(2 * len(x)) // 2],
        lambda x, i: x[np.arange(len(x)) - 1],
    ],
)
def test_indices_that_must_be_inside_are_not_checked(pick):
    f = agree(pick, *calls(9, 12, 20, 7))
    assert f.compilations == 2 and latest_form(f).program.error is None


def test_indices_that_are_inside_at_some_sizes_raise_at_others(device):
    agree(lambda x, i: x[3 * np.arange(len(x) // 2) - 4], *calls(5, 6, 8, 30, 2, 7), device=device)


def expression(draw, depth):
    size = draw.choice(["n", "n - 1", "n // 2", "m", "1", "3", "n + 1"])
    if not depth:
        column = f"np.arange({size})[:, None]"
        return draw.choice(["np.arange(n)", "np.arange(n)[::-1]", column, f"{column}.T.T", "i[:1]"])
    a, b = (expression(draw, draw.randrange(depth)) for _ in range(2))
    b = draw.choice([b, f"({size})", f"({size})", "-2"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "np.minimum({}, {})", "np.maximum({}, {})"]
    forms += [f"({{}} // ({size}))", f"({{}} % ({size}))", "np.where({0} > 2, {0}, {1})"]
    return draw.choice(forms).format(a, b)


@pytest.mark.parametrize("seed", range(40))
def test_random_indices(seed):
    index = expression(random.Random(seed), 3)
    source = f"def f(x, i):\n    n, m = len(x), len(i)\n    return x[{index}]"
    sizes = (9, 3), (12, 5), (20, 2), (4, 11), (7, 7), (2, 4)
    agree(load(source, np=np)["f"], *[(rand(n), np.arange(m) - 3) for n, m in sizes])
