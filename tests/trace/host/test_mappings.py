"""Any mapping may be an argument."""

import collections
import io
import types
from collections.abc import Mapping

import numpy as np
import pytest
from oracle import assert_same

import rlx

X = np.array([1.0, 2.0, 3.0])


class Frozen(Mapping):
    def __init__(self, table):
        self.table = table

    def __getitem__(self, key):
        return self.table[key]

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return len(self.table)


def in_a_loop(m, x):
    while x.sum() < 100:
        x = x + m["w"]
    return x


def affine(x, w, b):
    return x * w + b


USES = {
    "item": lambda m, x: m["w"] * x + m["b"],
    "get": lambda m, x: m.get("w") * x + m.get("other", 1),
    "in": lambda m, x: x * len(m) + ("w" in m) + ("other" in m),
    "items": lambda m, x: {name: value * x for name, value in m.items()},
    "values": lambda m, x: sum(value @ x for value in m.values()),
    "keys": lambda m, x: [m[name] + x for name in sorted(m)],
    "dict": lambda m, x: dict(m)["w"][x > 1],
    "keywords": lambda m, x: affine(x, **m),
    "traced index": lambda m, x: m["w"][x.argmax()],
    "loop": in_a_loop,
}
MAPPINGS = [types.MappingProxyType, collections.ChainMap, collections.UserDict, Frozen]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("cls", MAPPINGS)
def test_the_arrays_of_a_mapping_are_arguments(cls, use):
    compiled = rlx.jit(use, device="reference")
    for k in range(1, 5):
        mapping = cls({"w": X * k, "b": X + k})
        assert_same(compiled(mapping, X), use(mapping, X))
    assert compiled.compilations == 1


@pytest.mark.parametrize("cls", MAPPINGS)
def test_a_write_to_an_array_in_a_mapping_reaches_it(cls):
    mapping = cls({"w": np.zeros(3)})
    rlx.jit(lambda m, x: np.copyto(m["w"], x), device="reference")(mapping, X)
    assert_same(mapping["w"], X)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_open_npz(use, tmp_path):
    compiled = rlx.jit(use, device="reference")
    for k, file in enumerate([tmp_path / "model.npz", tmp_path / "model.npz", io.BytesIO()], 1):
        np.savez_compressed(file, w=X * k, b=X + k)
        with np.load(io.BytesIO(file.getvalue()) if k == 3 else file) as model:
            for _ in range(4):
                assert_same(compiled(model, X), use(model, X))
        assert compiled.compilations == 1


def test_an_npz_gives_a_new_array_each_time_and_nothing_once_closed(tmp_path):
    @rlx.jit(device="reference")
    def f(model, x):
        w = model["w"]
        w += x
        return w + model["w"] * len(model.files)

    np.savez(tmp_path / "model.npz", w=X, unused=np.array([None]))
    with np.load(tmp_path / "model.npz") as model:
        for _ in range(4):
            assert_same(f(model, X), 4 * X)
    with pytest.raises(AttributeError):
        f(model, X)


@pytest.mark.parametrize("cls", MAPPINGS)
def test_a_missing_key(cls):
    with pytest.raises(KeyError):
        rlx.jit(lambda m: m["other"], device="reference")(cls({"w": X}))


def test_a_gradient_with_respect_to_an_npz_is_refused(tmp_path):
    np.savez(tmp_path / "model.npz", w=X)
    slope = rlx.grad(rlx.jit(lambda m: m["w"] @ X, device="reference"))
    with np.load(tmp_path / "model.npz") as model:
        with pytest.raises(rlx.Error, match="in a dict"):
            slope(model)
        assert_same(slope(dict(model)), {"w": X})
