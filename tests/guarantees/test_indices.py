"""Indices never reach other memory, the last duplicate wins, and sums can be made to repeat."""

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx
from rlx.ir.types import BFLOAT16

#: Just outside, far outside, and those that would land inside if cut to 32 bits or scaled.
STRAYS = [64, -65, 100, -100, 2**31, 2**32 + 1, 2**61 + 1, 2**63 - 1, -(2**63)]


def store(x, i):
    x[i] = 9


def accumulate(x, i):
    np.add.at(x, i, 9)


def store_one(x, i):
    x[i[1]] = 9


def load(x, i):
    return x[i]


@pytest.mark.parametrize("access", [store, accumulate, store_one, load])
def test_a_stray_index_raises_and_touches_no_neighbour(device, access):
    compiled = rlx.jit(access)
    arrays = rlx.device_put([np.zeros((64, 2), np.float32) for _ in range(9)], device)
    for stray in STRAYS:
        x = rlx.device_put(np.zeros((64, 2), np.float32), device)
        arrays.append(rlx.device_put(np.zeros((64, 2), np.float32), device))
        with pytest.raises(IndexError, match=f"index {stray} is out of bounds"):
            rlx.block_until_ready([compiled(x, np.array([3, stray])), x])
    assert not np.any([np.asarray(x) for x in arrays])


def many(device):
    return 1 << 20 if device == "cuda" else 300


def test_the_last_duplicate_wins(device):
    def assign(x, rows, columns, values):
        x[rows, columns] = values

    rows, columns = np.random.default_rng(0).integers(-5, 5, (2, many(device)))
    agree(assign, (np.zeros((5, 7)), rows, columns, rand(len(rows))), device=device)


def sums(table, rows, values):
    gradient = rlx.grad(lambda table: (table[rows] * values).sum())(table)
    np.add.at(table, rows, values)
    return table, gradient, np.bincount(rows, values[:, 0], len(table))[: len(table)]


@pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)
def test_sums_of_duplicates_repeat_on_request(device, monkeypatch):
    monkeypatch.setenv("RLX_DETERMINISTIC", "1")
    count = 1 << 14 if device == "cuda" else 21
    rows, values = np.random.default_rng(0).integers(0, 5, count), rand(count, 3)
    compiled = rlx.jit(sums, device=device)
    runs = [compiled(np.ones((6, 3)), rows, values) for _ in range(10 if device == "cuda" else 2)]
    assert_same(runs[0], rlx.jit(sums, device="reference")(np.ones((6, 3)), rows, values))
    assert len({b"".join(x.tobytes() for x in run) for run in runs}) == 1
    kernels = compiled.explain(np.ones((6, 3)), rows, values).kernels
    assert not any("atomic_add" in kernel.source for kernel in kernels)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, BFLOAT16])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2), (0, 3)])
def test_sums_in_order_mean_the_same(dtype, shape):
    from rlx import ir
    from rlx.passes.repeatable import scatter_in_order

    def scatter(*operands):
        return [ir.ops.scatter(*operands, combine=ir.ops.add, unique=False)]

    random = np.random.default_rng(0)
    new = random.integers(-4, 5, (7, 9, *shape[2:])).astype(dtype)
    indices = random.integers(-1, 5, (2, 7, 9))
    new[0, :2], indices[:, 0, :2] = np.inf, 1
    arguments = [np.ones(shape, dtype), new, *indices]
    graph = ir.build(scatter, [ir.Type(x.dtype, x.shape) for x in arguments])
    ordered = ir.verify(scatter_in_order(graph))
    assert all(node.attrs["unique"] for node in ordered.nodes if node.op is ir.ops.scatter)
    np.testing.assert_array_equal(*(ir.evaluate(x, arguments)[0] for x in (ordered, graph)))


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_everything_else_repeats_anyway(device):
    def mixture(x, rows):
        table, counts = np.zeros_like(x), np.zeros(5, int)
        table[rows] = x
        np.maximum.at(table, rows, x * 2)
        np.add.at(counts, rows, 1)
        return table, counts, x.sum(), x.std(0), np.cumsum(x), x.T @ x, np.sort(x[:, 0])

    x, rows = rand(1 << 14, 64, dtype=np.float32), np.random.default_rng(0).integers(0, 5, 1 << 14)
    compiled = rlx.jit(mixture, device=device)
    # Each copy of `x` lies at another distance from an aligned address.
    copies = (np.insert(x, 0, np.zeros(n))[n:].reshape(x.shape) for n in range(16))
    assert len({b"".join(y.tobytes() for y in compiled(x, rows)) for x in copies}) == 1
