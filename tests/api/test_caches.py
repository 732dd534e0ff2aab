"""Compiled code that is kept on disk, and memory that is given back."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from oracle import assert_same, rand

import rlx
from rlx import cache
from rlx.runtime.cpu import through_xla
from rlx.runtime.xla import stored


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Gets an item for each time that XLA compiles, with an empty cache that stores everything."""
    monkeypatch.setenv("RLX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(stored, "WORTHWHILE_SECONDS", 0)
    found, original = [], jax.stages.Lowered.compile

    def counting(lowered, *options):
        found.extend(options)
        return original(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", counting)
    return found


def on_cpu(f):
    return rlx.jit(f, device="cpu", backend="xla")


def test_a_stored_executable_calls_back_prints_and_writes(compiles, capsys):
    def f(matrix, x, label):
        for i in range(1, 100):
            x[i] += x[i - 1]
        print(label, x[0])
        return np.sort(matrix @ x), np.argsort(x)

    for label in ("first", "second"):
        matrix, x, y = rand(600, 600, seed=len(label)), rand(600), rand(600)
        assert_same(on_cpu(f)(matrix, x, label), f(matrix, y, label))
        assert_same(x, y)
        assert capsys.readouterr().out == f"{label} {x[0]}\n" * 2
    assert on_cpu(f).explain(matrix, x, "").kernels is not None
    assert len(compiles) == 1


def test_a_second_process_compiles_nothing(compiles):
    code = """import jax, numpy as np, rlx
ordered = rlx.jit(np.sort, device="cpu", backend="xla")
assert (ordered(-np.arange(1000.0)) == np.arange(-999, 1)).all()"""
    exec(code, {})
    (entry,) = set(cache.folder().iterdir()) - {cache.folder() / "ledger"}
    before = entry.stat()
    subprocess.run([sys.executable, "-c", code], check=True)
    after = entry.stat()
    assert after.st_ino == before.st_ino and after.st_mtime_ns > before.st_mtime_ns


def test_other_constants_and_flags_miss(compiles, monkeypatch):
    for last in (1.0, 2.0, 1.0):
        f = on_cpu(lambda x, last: x / np.array([49.0] * 999 + [last]))
        assert f(np.full(1000, 49.0), last)[-2:].tolist() == [1, 49 / last]
    before = len(compiles)
    assert before <= 2  # From 0.12 on jax passes constants as arguments, and one executable serves.
    monkeypatch.setenv("XLA_FLAGS", " ")
    f = on_cpu(f.__wrapped__)
    assert f(np.full(1000, 49.0), 1.0)[0] == 1 and len(compiles) == before + 1


def test_an_entry_that_xla_cannot_load_is_compiled_again(compiles, monkeypatch):
    monkeypatch.setattr(cache, "load", lambda *key: b"no executable")
    assert on_cpu(lambda x: x + 1)(np.ones(1)) == 2
    assert len(compiles) == 1


def test_large_constants_stay_out_of_the_cache(compiles):
    for seed in (0, 1):
        builder, table = rlx.GraphBuilder("lookup"), rand(1 << 18, seed=seed)
        graph = builder.finish([builder.constant(table) * builder.input("x", (), "float64")])
        assert_same(rlx.Session("cpu", backend="xla").compile(graph).run({"x": 2.0}), [table * 2])
    assert len(compiles) == 1
    assert sum(path.stat().st_size for path in cache.folder().iterdir()) < table.nbytes / 10


def test_clearing_gives_back_pools_and_compiled_code():
    f, x, pool = on_cpu(lambda x: x + 1), rand(1 << 16), through_xla.pool()
    kept = f(x)
    f(x)
    assert pool.nbytes
    rlx.clear_caches()
    assert not pool.nbytes
    assert_same(f(x), kept)
    assert f.compilations == 2
