"""The disk cache's entries: whatever happens to them, a load is right or is a miss."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlx
from rlx import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RLX_CACHE_DIR", str(tmp_path))
    return tmp_path / "rlx-entries"


def entries(folder):
    return [path for path in folder.iterdir() if path.name != "ledger"]


def test_an_entry_is_found_by_its_whole_key(folder):
    cache.store(b"data", "ab", b"c")
    assert cache.load("ab", b"c") == b"data"
    assert cache.load("a", b"bc") is None
    assert folder.stat().st_mode & 0o777 == 0o700


def test_an_edited_rlx_misses(monkeypatch):
    cache.store(b"data", "key")
    monkeypatch.setattr(cache, "_SOURCE", b"edited")
    assert cache.load("key") is None


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_misses_and_is_replaced(folder, damage):
    cache.store(b"data", "key")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("key") is None
    cache.store(b"data", "key")
    assert cache.load("key") == b"data"


def test_an_entry_under_another_name_misses(folder):
    cache.store(b"one", "1")
    cache.store(b"two", "2")
    first, second = entries(folder)
    first.replace(second)
    assert cache.load("1") is cache.load("2") is None


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("in the way")
    cache.store(b"data", "key")
    assert cache.load("key") is None


def test_a_failed_write_keeps_the_old_entry_and_leaves_nothing_behind(folder):
    cache.store(b"old", "key")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        cache.store(bytes(100_000), "key")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert cache.load("key") == b"old"
    assert len(entries(folder)) == 1


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("RLX_CACHE_MB", "1")
    (folder.parent / "mine.txt").write_text("the user's")
    cache.store(bytes(50_000), "favourite")
    for i in range(60):
        for path in entries(folder):  # A file system's clock may be coarse.
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.load("favourite")
        cache.store(bytes(50_000), str(i))
        assert sum(path.stat().st_size for path in entries(folder)) <= 1 << 20
    assert cache.load("0") is None and cache.load("59")
    assert (folder.parent / "mine.txt").exists()


def test_writers_readers_and_sweeps_at_once(monkeypatch):
    monkeypatch.setenv("RLX_CACHE_MB", "1")

    def work(i):
        data = bytes([i % 20]) * 100_000
        cache.store(data, str(i % 20))
        return cache.load(str(i % 20)) in (data, None)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))


def test_the_limit_is_zero_or_a_number(folder, monkeypatch):
    monkeypatch.setenv("RLX_CACHE_MB", "0")
    cache.store(b"data", "key")
    assert not folder.exists()
    monkeypatch.setenv("RLX_CACHE_MB", "1G")
    with pytest.raises(rlx.Error, match="RLX_CACHE_MB is '1G'"):
        cache.load("key")
