"""Lists and dicts whose length the data decides, of arrays that differ in length."""

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx


def labelled(count, classes=3):
    return rand(count, 2), np.arange(count) ** 2 % classes


def groups(x, y):
    listed = [x[y == label] for label in np.unique(y)]
    named = {label: (x[y == label].T, len(y)) for label in np.unique(y)}
    for group in listed:
        group -= group.mean(0)
    return listed, named


def joined_again(x, y):
    parts = []
    for label in np.unique(y):
        parts.append(x[y == label, 0] * 2 if label else np.zeros(2))
    parts.sort(key=len)
    return np.concatenate(parts), np.array([part[:1] for part in parts])


def runs(x, y):
    starts = np.flatnonzero(np.diff(y)) + 1
    even = np.array_split(x, len(x) // 3 + 1)
    return [part.sum() for part in np.split(x, starts)], np.vstack([part[::-1] for part in even])


@pytest.mark.parametrize("function", [groups, joined_again, runs])
def test_one_form_serves_any_number_of_parts(function):
    assert agree(function, labelled(9), labelled(14, 5), labelled(11, 7)).compilations == 2


def test_no_parts_and_parts_that_outgrow_their_room(device):
    def longest(x, y):
        return np.concatenate([x[y == label] + label for label in np.unique(y)])

    agree(longest, labelled(0), labelled(2500, 2), device=device)


def test_parts_of_unlike_lengths_make_no_array():
    agree(lambda x, y: np.array([x[y == c] for c in np.unique(y)]), labelled(4, 2), labelled(4, 3))


def test_a_derivative_passes_through_the_parts():
    def loss(x, y):
        return sum(len(part) * (part**2).sum() for part in [x[y == c] for c in np.unique(y)])

    x, y = labelled(9)
    gradient = rlx.jit(rlx.grad(loss), device="reference")(x, y)
    assert_same(gradient, 2 * x * np.bincount(y)[y, None])


def test_a_write_that_a_copied_part_would_miss_is_refused():
    def centre(x, y):
        for part in np.split(x, np.flatnonzero(y)):
            part -= part.sum()

    with pytest.raises(rlx.Error, match="may or may not reach"):
        rlx.jit(centre)(*labelled(9))
