"""Lists and dicts whose length the data decides, of arrays that differ in length."""

import numpy as np
import pytest
from oracle import agree, assert_same, latest_form, rand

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


JOINS = [
    np.concatenate,
    np.vstack,
    lambda parts: np.hstack([x.T for x in parts]),
    lambda parts: np.hstack([x[:, 0] for x in parts]),
    lambda parts: np.column_stack([x.T * 1j for x in parts]),
    lambda parts: np.concatenate([x.T[None] for x in parts], -1, dtype=np.float32),
    lambda parts: np.concatenate(parts, None),
    lambda parts: np.concatenate(parts, 1),
    lambda parts: np.concatenate([np.ones((2, 2), int), *parts]),
    lambda parts: np.concatenate([x[:, : 1 + (len(x) > 6)] for x in parts]),
    lambda parts: np.vstack([x[:, 0] for x in parts]),
]


@pytest.mark.parametrize("join", JOINS)
def test_chunks_are_joined(join):
    def in_chunks(x):
        return join([np.tanh(x[i : i + 4]) for i in range(0, len(x), 4)])

    def in_groups(x):
        return join([x[x[:, 0] // 1 == k] for k in np.unique(x[:, 0] // 1)])

    for function in in_chunks, in_groups:
        agree(function, *((rand(n, 2),) for n in (9, 14, 16, 3, 0, 70)), device="cpu")


def test_chunks_are_placed_without_a_loop_and_pass_on_a_derivative(device):
    def predict(x, w):
        return np.vstack([np.tanh(x[i : i + 8] @ w) for i in range(0, len(x), 8)])

    w = rand(3, 2)
    compiled = agree(predict, *((rand(n, 3), w) for n in (19, 30, 41)), device=device)
    assert latest_form(compiled).graph.op_counts()["while"] == 1
    gradient = rlx.jit(rlx.grad(lambda w, x: (predict(x, w) ** 2).sum()), device=device)
    for x in (rand(n, 3) for n in (19, 30, 41)):
        y = np.tanh(x @ w)
        assert_same(gradient(w, x), x.T @ (2 * y * (1 - y * y)))


def test_a_stack_of_index_arrays_that_a_search_splits():
    def fit_tree(x, y):
        cuts, todo = [], [(np.arange(len(x)), 0)]
        while todo:
            rows, depth = todo.pop()
            if depth == 2:
                continue
            best = np.inf, 0, 0.0
            for column in range(x.shape[1]):
                for cut in np.quantile(x[rows, column], [0.25, 0.5, 0.75]):
                    is_low = x[rows, column] <= cut
                    if (error := y[rows][is_low].var() * is_low.sum()) < best[0]:
                        best = error, column, cut
            _, column, cut = best
            cuts.append((column, cut))
            is_low = x[rows, column] <= cut
            todo += [(rows[~is_low], depth + 1), (rows[is_low], depth + 1)]
        return cuts

    agree(fit_tree, (rand(400, 4), rand(400)), device="cpu")
