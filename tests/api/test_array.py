"""`rlx.Array` outside compiled code, against NumPy."""

import copy
import io
import operator
import pickle

import numpy as np
import pytest
from oracle import assert_same, rand

import rlx
from rlx.api import eager

X = np.arange(3.0)

jit = rlx.jit(device="reference")


def host(tree):
    return rlx.tree.map(lambda x: np.asarray(x) if hasattr(x, "dtype") else x, tree)


def behaves(program, device="reference"):
    plain = rand(3, 4, dtype=np.float32)
    resident = rlx.device_put(plain, device)
    want, got = program(plain), program(resident)
    assert_same(host((got, resident)), host((want, plain)))
    arrays = (x for x in rlx.tree.leaves(got) if hasattr(x, "dtype"))
    assert all(isinstance(x, rlx.Array) and x.device == device for x in arrays)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x + 1, 2.5 * x, -x, abs(x) ** 0.5, x @ x.T, x > 0, ~(x == x), divmod(x, 2)),
        lambda x: (np.any(x == None), np.all(x != "auto"), round(x.sum())),  # noqa: E711
        lambda x: (np.ones(4) - x, np.float32(2) * x, x + [1, 2, 3, 4]),
        lambda x: (x[1], x[-1, 2], x[:, 1:3], x[::-1, None], x[..., 0], x[1:][0][1:], x[3:]),
        lambda x: (x[[2, 0]], x[x > 0], x[x.argmax(0), np.arange(4)], x[x[:, 0].argmin()]),
        lambda x: (x.sum(), x.mean(axis=0), x.astype(np.int8), x.reshape(2, -1), x.T.ravel()),
        lambda x: (np.exp(x), np.add.reduce(x), np.concatenate([x, x]), np.linalg.norm(x)),
        lambda x: (np.where(x > 0, x, 0), np.unique(x.round()), np.split(x, 2, axis=1)),
        lambda x: (np.shape(x), x.itemsize, x.real, x.flat[5], x[0, 0] in x, 7 in x),
        lambda x: ([row.sum() for row in x], list(x[0]), list(reversed(x))),
        lambda x: (np.zeros_like(x), np.apply_along_axis(lambda r: r * 2, 0, x)),
        lambda x: (copy.deepcopy(x[1]), pickle.loads(pickle.dumps(x))),
    ],
)
def test_expressions(program):
    behaves(program)


def writes(x):
    x[0] = 1
    x[1:, ::2] *= 3
    x[x < 0] = 0
    x[[0, 2], 1] = [5, 6]
    x[1:] = x[:-1]
    x.T[3].fill(-1)
    np.add.at(x, (0, [0, 0]), 1)
    x.sort()
    assert np.negative(x, out=x) is x


def writes_through_rows(x):
    last = x[-1]
    for i, row in enumerate(x):
        row += i
    for i in range(3):
        x[i, i : i + 2] = last[i]
    return last


def test_writes():
    behaves(writes)


def test_writes_through_rows(device):
    behaves(writes_through_rows, device)


def test_a_numpy_array_is_written_from_the_device():
    total = np.ones(2)
    alias = total
    total += rlx.device_put(np.ones(2), "reference")
    assert total is alias and total.tolist() == [2, 2]


def test_new_indices_and_views_are_not_compiled_again():
    plain = rand(40, 3)
    x, total = rlx.device_put(plain, "reference"), jit(lambda rows: rows.sum())

    def visit(positions):
        for i in positions:
            x[i, -1] = plain[i, -1] = i
            assert_same(
                host([total(x[i]), total(x[i : i + 2])]),
                host([plain[i].sum(), plain[i : i + 2].sum()]),
            )
        accesses = map(eager._compiled, (operator.getitem, operator.setitem))
        return [f.compilations for f in (total, *accesses)]

    assert visit(range(3)) == visit(range(3, 30))


def test_a_bad_index_raises_at_once_and_harms_nothing():
    x = rlx.device_put(np.zeros(3), "reference")
    for i in range(3):
        x[i] = i
    with pytest.raises(IndexError, match="out of bounds"):
        x[3] = 7
    with pytest.raises(IndexError, match="out of bounds"):
        x[-4]
    with pytest.raises(IndexError, match="out of bounds"):
        x[rlx.device_put(np.array([5]), "reference")].tolist()
    with pytest.raises(ValueError, match="broadcast"):
        x + np.ones(2)
    with pytest.raises(AttributeError, match="no attribute 'summ'"):
        x.summ()
    assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "view", [lambda z: z.real, lambda z: z.view(float), lambda z: np.broadcast_to(z, (2, 2))[1]]
)
def test_a_write_that_would_be_lost_is_refused(view):
    z = rlx.device_put(np.array([1 + 2j, 3]), "reference")
    assert view(z).tolist() == view(np.asarray(z)).tolist()
    with pytest.raises(ValueError, match="read-only"):
        view(z)[0] = 0


def test_what_does_not_compile_runs_on_a_copy():
    x, file = rlx.device_put(np.arange(3.0), "reference"), io.BytesIO()
    np.savetxt(file, x, "%d")
    assert file.getvalue() == b"0\n1\n2\n"
    assert x.tobytes() == np.arange(3.0).tobytes()
    with pytest.raises(ValueError, match="read-only"):
        x.setfield(0, np.int32)


@pytest.mark.usefixtures("reference_by_default")
@pytest.mark.parametrize("copy", [rlx.device_put, rlx.stop_gradient])
@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("place", [np.array, rlx.device_put])
def test_what_copies_in_python_copies_in_compiled_code(copy, dtype, place):
    def bump(x):
        y = copy(x)
        y += 1

    plain, compiled = place(X.astype(dtype)), place(X.astype(dtype))
    bump(plain)
    rlx.jit(bump)(compiled)
    assert compiled.tolist() == plain.tolist()
    assert plain[0] == (copy is place)


@pytest.mark.usefixtures("reference_by_default")
def test_an_array_outlives_the_failure_of_a_call_that_wrote_it(device):
    @rlx.jit
    def step(w, i):
        w[0] += 1
        return w[i]

    w = rlx.device_put(X, device)
    bad = step(w, np.int64(7))
    for unreadable in (bad, bad, w, bad + 1):
        with pytest.raises(IndexError):
            np.asarray(unreadable)
    assert w.tolist() == [1, 1, 2]

    with pytest.raises(IndexError):
        float(step(w, np.int64(7)))
    assert float(step(w, np.int64(0))) == 3


@pytest.mark.parametrize("returns", [lambda x: None, lambda x: x, lambda x: x[1:], len])
def test_an_error_that_no_result_could_carry_is_raised_at_once(device, returns):
    @rlx.jit
    def validate(x):
        assert (x > 0).all(), "not positive"
        return returns(x)

    validate(rlx.device_put(np.ones(3), device))
    with pytest.raises(AssertionError, match="not positive"):
        validate(rlx.device_put(np.zeros(3), device))
