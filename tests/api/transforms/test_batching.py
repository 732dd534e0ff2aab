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
    with pytest.raises(rlx.Error, match="`row` is written"):
        rlx.vmap(write_then_read, (0, None))(x, x)
    assert rlx.vmap(write_then_read)(x, x).tolist() == [8, 8]
    x[:] = 1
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


def twice(x):
    row = x * 2
    inner = [row, 1.0]
    outer = {"inner": inner}
    return inner, outer, (outer, row), [x * 2]


@pytest.mark.parametrize(
    "transformed",
    [
        rlx.vmap(twice),
        lambda x: rlx.jvp(twice, (x,), (x,))[0],
        lambda x: rlx.jvp(twice, (x,), (x,))[1],
        lambda x: rlx.vjp(twice, x)[0],
    ],
)
def test_what_is_returned_twice_is_one_object(transformed):
    inner, outer, (again, row), other = transformed(rand(2, 3))
    assert outer["inner"] is inner
    assert again is outer
    assert row is inner[0]
    assert not np.shares_memory(row, other[0])


def test_a_result_that_is_stacked_along_two_axes_is_two_objects():
    rows, columns = rlx.vmap(lambda x: [[x * 2]] * 2, out_axes=[0, 1])(x := rand(2, 3))
    assert_same((rows, columns), ([2 * x], [2 * x.T]))


def double_then_read(first, second):
    first["w"] = first["w"] * 2
    return second["w"].sum()


def test_a_container_that_is_given_twice_is_changed_for_both_names_or_refused():
    given = {"w": np.ones((2, 3))}
    assert rlx.vmap(double_then_read)(given, given).tolist() == [6, 6]
    for argnums in 0, (0, 1):
        with pytest.raises(rlx.Error, match="another name"):
            rlx.grad(double_then_read, argnums)(given, given)
    gradients = rlx.grad(lambda a, b: double_then_read(a, a), (0, 1))(given, given)
    assert [x["w"][0, 0] for x in gradients] == [2, 0]
