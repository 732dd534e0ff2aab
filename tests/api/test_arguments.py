"""Arguments as users bring them give NumPy's answer, or are refused by name."""

import types

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracle import assert_same, rand

import rlx
from rlx.runtime.xla.memory import LARGE_BYTES

jit = rlx.jit(device="reference")


def unaligned(x, _):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def field(x, _):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def mapped(x, path, mode="r+"):
    np.save(path, x)
    return np.load(path, mmap_mode=mode)


WRITABLE = {
    "fortran": lambda x, _: np.asfortranarray(x),
    "strided": lambda x, _: x.repeat(2, 1)[:, ::2],
    "reversed": lambda x, _: x[::-1, ::-1],
    "swapped": lambda x, _: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field,
    "mapped": mapped,
}
READ_ONLY = {
    "broadcast": lambda x, _: np.broadcast_to(x[0], x.shape),
    "windows": lambda x, _: sliding_window_view(x.ravel(), x.shape[1])[: len(x)],
    "bytes": lambda x, _: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "mapped read-only": lambda x, path: mapped(x, path, "r"),
}
LAYOUTS = WRITABLE | READ_ONLY


def read(x):
    return x * 2, x @ x[0]


def write(x):
    x[1:] += x[:-1]
    return x[0]


def plain(tree):
    return rlx.tree.map(np.asarray, tree)


def check_layout(name, shape, device, folder):
    x, y = (LAYOUTS[name](rand(*shape), folder / f"{n}.npy") for n in "xy")
    assert_same(rlx.jit(read, device=device)(x), plain(read(y)))
    assert_same(np.asarray(rlx.device_put(x, device)), np.array(y, np.float64))
    if name in READ_ONLY:
        with pytest.raises(ValueError, match="read-only"):
            rlx.jit(write, device=device)(x)
    else:
        row = rlx.jit(write, device=device)(x)
        assert_same(plain((row, x)), plain((write(y), y)))
        assert np.shares_memory(row, x)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, device, tmp_path):
    check_layout(name, (3, 4), device, tmp_path)


@pytest.mark.parametrize("name", LAYOUTS)
def test_large_arrays_reach_the_cpu_in_other_ways(name, tmp_path):
    check_layout(name, (LARGE_BYTES // 512, 512), "cpu", tmp_path)


def test_scalars_and_lists(device):
    def f(total, scale, count, half, rows):
        total += scale
        rows[0][1] = 7
        return total * count, half * scale, np.array(rows) * scale

    def arguments():
        return np.array(1, ">f4"), np.float32(2), np.uint8(3), np.float16(4), [[1, 2], [3, 4.5]]

    ours, theirs = arguments(), arguments()
    assert_same((rlx.jit(f, device=device)(*ours), ours), (f(*theirs), theirs))


def test_device_put_copies_each_array_and_keeps_other_leaves():
    x, text = np.zeros(2), np.str_("name")
    tree = {"x": x, "again": x, "half": ml_dtypes.bfloat16(2), "others": [1, 2.5, text]}
    put = rlx.device_put(tree, "reference")
    put["x"] += put["half"]
    assert [y.tolist() for y in (put["x"], put["again"], x)] == [[2, 2], [0, 0], [0, 0]]
    assert put["others"] == [1, 2.5, text]


def test_a_write_to_elements_that_share_memory_is_refused():
    x = as_strided(np.zeros(4), (3, 2), (8, 8))
    with pytest.raises(rlx.Error, match="`x`, whose elements may share memory"):
        jit(write)(x)
    assert not x.any()


def test_an_argument_that_holds_itself():
    tree = {"x": np.ones(2)}
    tree["self"] = (tree,)
    f = jit(lambda tree: tree["self"][0]["x"].sum())
    put = rlx.device_put(tree, "reference")
    assert f(tree) == f(put) == 2 and put["self"][0] is put
    assert len(f.trace(tree).inputs) == 1


class Metres(np.ndarray):
    def __new__(cls, values, unit="m"):
        made = np.asarray(values).view(cls)
        made.unit = unit
        return made

    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)

    def in_feet(self):
        return np.asarray(self) / 0.3048 if self.unit == "m" else np.asarray(self)


def test_a_subclass_that_only_adds_is_an_array_with_more():
    def f(x):
        x += 1
        x.uses = x[1:].in_feet().sum()
        return np.sqrt(2 * x).in_feet(), Metres(np.ones(2), "ft").in_feet(), isinstance(x.T, Metres)

    compiled = jit(f)
    for unit in ("m", "ft", "m", "m"):
        ours, theirs = Metres([1.0, 2], unit), Metres([1.0, 2], unit)
        assert_same(compiled(ours), f(theirs))
        assert_same((np.asarray(ours), ours.uses), (np.asarray(theirs), theirs.uses))


@pytest.mark.parametrize(
    "x",
    [
        np.ma.masked_array([1.0, 2], [True, False]),
        np.ones((2, 2)).view(np.matrix),
        np.poly1d([1, 2]),
        np.array([1, 2.5], object),
        np.ones(2, "m8[s]"),
        np.ones(2, np.longdouble),
    ],
    ids=lambda x: type(x).__name__,
)
def test_arrays_with_rules_of_their_own_keep_them_on_the_host(x):
    assert repr(jit(lambda x: np.sum(x * 2 + x))(x)) == repr(np.sum(x * 2 + x))
    with pytest.raises(rlx.TraceError, match="not supported"):
        rlx.device_put(np.ma.masked_array([1.0]), "reference")


def test_what_is_not_computed_with_is_carried_along_and_can_be_replaced():
    def f(state, x):
        state.names, state.dates = state.dates, x + 1
        state.records["mass"] *= x

    names, dates, records = np.array(["a"]), np.zeros(1, "M8[s]"), np.ones(2, [("mass", float)])
    jit(f)(state := types.SimpleNamespace(names=names, dates=dates, records=records), np.full(2, 2))
    assert state.names is dates and state.dates.tolist() == [3, 3]
    assert records["mass"].tolist() == [2, 2]


def test_a_refusal_of_an_argument_names_its_path():
    def f(self, x):
        x[:] = self.z

    with pytest.raises(rlx.Error, match=r"does not hold numbers.* `self\.z`"):
        jit(f)(types.SimpleNamespace(z=np.ma.ones(2)), np.ones(2))


def test_a_data_frame_gives_its_columns():
    pandas = pytest.importorskip("pandas")

    def f(table):
        return table["a"].to_numpy() * table.b.mean() + np.asarray(table).sum(1)

    compiled = jit(f)
    for table in (pandas.DataFrame({"a": [1.0, k], "b": [3.0, 4]}) for k in (2.0, 5.0)):
        assert_same(compiled(table), f(table))
    assert compiled.compilations == 1


class Signal:
    def __init__(self):
        self.samples = np.ones(2)

    def __array__(self, dtype=None, copy=None):
        return self.samples


@pytest.mark.parametrize("use", [np.asarray, np.sum, np.exp, lambda x: x.samples == x])
def test_a_users_array_class_is_an_object_but_no_array(use):
    assert jit(lambda x: x.samples.sum())(Signal()) == 2
    with pytest.raises(rlx.TraceError, match="Signal` is not supported as an array"):
        jit(lambda x: use(x))(Signal())
