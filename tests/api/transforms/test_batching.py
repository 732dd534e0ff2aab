"""`vmap` of functions that write, or whose results depend on the path."""

import numpy as np
import pytest
from oracle import assert_same, rand

import rlx

pytestmark = pytest.mark.usefixtures("reference_by_default")


def write_then_read(row, other):
    row[0] = 5
    return other.sum()


def test_vmap_refuses_to_write_what_it_reads_by_another_name():
    x = np.ones((2, 4))
    for axes in (0, (0, None)):
        with pytest.raises(rlx.Error, match="`row` is written"):
            rlx.vmap(write_then_read, axes)(x, x)
    halves = rlx.jit(lambda x: rlx.vmap(write_then_read)(x[:, :2], x[:, 2:]))
    assert halves(x).tolist() == [2, 2]
    assert rlx.jit(lambda x: rlx.vmap(write_then_read, (0, None))(x, x.copy()))(x)[0] == 16


def test_vmap_changes_shared_containers_once():
    def count(x, state):
        state["calls"] += 1
        return x

    state = {"calls": 0}
    rlx.vmap(count, (0, None))(np.ones(3), state)
    assert state == {"calls": 1}
    with pytest.raises(rlx.Error, match="all share"):
        rlx.vmap(lambda x, log: log.append(x))(np.ones(3), [])


def test_elements_have_the_memory_order_of_rows():
    x = rand(2, 2, 3).swapaxes(1, 2)
    assert_same(rlx.vmap(lambda row: row.ravel("K"))(x), np.stack([row.ravel("K") for row in x]))


def test_a_result_may_be_an_int_on_some_paths():
    def relu(x):
        return x if x > 0 else 0

    x = np.float32([-1, 2])
    assert_same((rlx.vmap(relu)(x), rlx.vmap(rlx.grad(relu))(x)), (x.clip(0), x.clip(0, 1)))
