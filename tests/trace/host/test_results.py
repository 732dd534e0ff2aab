"""Where NumPy's result shares memory, rlx's shares it too, or is read-only."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracle import assert_same

import rlx


def positive_rows(m):
    found = []
    for row in m:
        if row[0] > 0:
            found.append(row)
    return found


def all_rows(m):
    found = []
    for i in range(len(m)):
        found.append(m[i, 1:])
    return found


def until_large(m):
    rows = [m[0]]
    while rows[-1][0] < 9:
        rows.append(m[len(rows)])
    return rows


def states(m):
    x, history = m[0] * 1, []
    while x.max() < 50:
        x = x * 2 + 1
        history.append(x)
    return x, history


def accepted(m):
    x, chain = m[0] * 1, []
    for row in m:
        if row[0] > 0:
            x = row * 2
        chain.append(x)
    return chain


def accepted_from_none(m):
    x, chain = None, []
    for row in m:
        if x is None or row[0] > 0:
            x = row * 2
        chain.append(x)
    return chain


def twice_each(m):
    found = []
    for row in m:
        if row[0] > 0:
            found.append(new := row * 2)
            found.append(new)
    return found


def repeating_the_last(m):
    found = []
    for row in m[1:]:
        found.append(row * 2 if row[0] > 0 or not found else found[-1])
    return found


def largest_row(m):
    best = m[0]
    for row in m:
        if row.sum() > best.sum():
            best = row
    return best


def rows_of_a_result(m):
    y = m * 2
    return positive_rows(y), y


SHARING = [
    *(positive_rows, all_rows, until_large, states, accepted, largest_row, rows_of_a_result),
    *(accepted_from_none, twice_each, repeating_the_last),
    lambda m: [(i, row) for i, row in enumerate(m) if row[0] > 0],
    lambda m: [{"row": row} for row in m.T if row.sum() > 0],
    lambda m: sorted(m, key=lambda row: -row[0]),
    lambda m: max(m, key=np.sum),
    lambda m: list(m)[m[:, 0].argmax()],
    lambda m: m[: m[:, 0].argmax()].reshape(-1),
    lambda m: m[: m[:, 0].argmax()].ravel(),
    lambda m: np.ascontiguousarray(m[: m[:, 0].argmax()]),
    lambda m: ((y := m * 2)[: m[:, 0].argmax()].ravel(), y),
    lambda m: (m if m[0, 0] < 0 else m.T.copy().T).ravel(),
    lambda m: np.trim_zeros(m[:, 1]),
    lambda m: np.split(m, [m[:, 0].argmax()]),
    lambda m: (np.einsum("ii->i", m[:3]), np.diagonal(m), np.rot90(m), np.real(m)),
    lambda m: (m.view(np.int64), m.astype(float, copy=False)),
    lambda m: np.nan_to_num(m, copy=False),
    lambda m: (sliding_window_view(m[0], 2), as_strided(m, (2,), (16,))),
    lambda m: np.meshgrid(m[0], m[1], copy=False),
    lambda m: np.broadcast_to(m[0] * 2, (4, 3)),
    lambda m: ((z := m * 1j).real, z.imag, z),
    lambda m: rlx.checkpoint(lambda y: y[1:])(m),
]


def table():
    return np.array([[-1.0, 0, 2], [2, 1, 0], [-3, 5, 1], [4, 2, 2], [9, 1, 7], [-6, 0, 1]])


def arrays(tree):
    return [x for x in rlx.tree.leaves(tree) if isinstance(x, np.ndarray)]


@pytest.mark.filterwarnings("ignore:future versions will not create a writeable")
@pytest.mark.parametrize("function", SHARING)
def test_no_later_write_is_lost(function, monkeypatch):
    monkeypatch.setenv("RLX_DEVICE", "reference")
    plain, traced = table(), table()
    want, got = (plain, function(plain)), (traced, rlx.jit(function)(traced))
    assert_same(got, want)
    assert traced.flags.writeable
    pairs = [*zip(arrays(want), arrays(got))]
    assert not any(ours.flags.writeable > theirs.flags.writeable for theirs, ours in pairs)
    for (a, x), (b, y) in itertools.combinations(pairs, 2):
        if x.flags.writeable and y.flags.writeable:
            assert np.shares_memory(x, y) == np.shares_memory(a, b)


def test_of_two_results_the_whole_array_stays_writable():
    assert rlx.jit(states, device="reference")(table())[0].flags.writeable
    assert rlx.jit(rows_of_a_result, device="reference")(table())[1].flags.writeable


def copied_states(m):
    x, history = m[0] * 1, []
    while x.max() < 50:
        x += 7
        history.append(x.copy())
    return x, history


@pytest.mark.parametrize(
    "function",
    [
        copied_states,
        lambda m: states(m)[1],
        lambda m: [row * 2 for row in m if row[0] > 0],
        lambda m: np.array(positive_rows(m)),
        lambda m: m[m[:, 0] > 0].ravel(),
    ],
)
def test_what_shares_nothing_is_writable(function):
    assert all(x.flags.writeable for x in arrays(rlx.jit(function, device="reference")(table())))


def test_the_arrays_in_a_list_that_the_data_reorders():
    rows = list(m := table())
    rlx.jit(lambda rows: rows.sort(key=lambda row: row[0]), device="reference")(rows)
    assert all(np.shares_memory(row, m) or not row.flags.writeable for row in rows)
