"""Assignments whose two sides overlap give NumPy's result, or are refused."""

import itertools

import numpy as np
import pytest
from oracle import agree

import rlx
from tests.trace.lines import agreeing, refusing


def test_mirroring_a_matrix_needs_no_check():
    def mirror(m):
        for i in range(len(m)):
            m[i + 1 :, i] = m[i, i + 1 :]

    m = np.arange(1600.0).reshape(40, 40)
    assert "reduce" not in str(agree(mirror, (m,)).trace(m))


LINES = {
    "row": lambda m, i: m[i],
    "column": lambda m, i: m[:, i],
    "reversed row": lambda m, i: m[i, ::-1],
    "reversed column": lambda m, i: m[::-1, i],
    "run of a block": lambda m, i: m[1:3].ravel()[i : i + 4],
}


@pytest.mark.parametrize(("left", "right"), list(itertools.permutations(LINES, 2)))
def test_crossing_lines_are_refused_just_where_numpy_reads_what_it_wrote(left, right):
    target, source = LINES[left], LINES[right]

    def assign(m, i, j):
        target(m, i)[...] = source(m, j)

    compiled = rlx.jit(assign, device="reference")
    for i, j in itertools.product(np.arange(4), repeat=2):
        plain, copied, traced = (np.arange(16.0).reshape(4, 4) for _ in range(3))
        assign(plain, i, j)
        target(copied, i)[...] = source(copied, j).copy()
        if (plain == copied).all():
            compiled(traced, i, j)
            np.testing.assert_array_equal(traced, plain)
        else:
            with pytest.raises(rlx.Error, match="overlap"):
                compiled(traced, i, j)


test_unusual_calls = agreeing("""
x[x < 1] = x[3:]; x.flat[:5] = x[1:]; np.put(x, p, x[:4]); np.fill_diagonal(m, m[0]); x
m[:, 2] = (m + 1 if k else m)[1]; m
""")


test_unusual_calls_that_are_refused = refusing("""
m[:, 2] = (m if k else m + 1)[1]; m
v = m if k else m + 1; v[:, 2] = m[1]; m
x[x > 0] = x[:4]; x
x.flat[1:] = x[:5]; x
np.fill_diagonal(m, m[0, ::-1]); m
np.copyto(x[::2], x[:3]); x
""")
