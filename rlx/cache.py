"""What is kept to save work: entries on disk, for later processes, and caches in memory.

An entry is one file, named by the hash of its key, that holds a checksum and then the data. The
cache only ever saves time, so whatever goes wrong with it counts as a miss.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from rlx.errors import Error

#: The size limit, unless `RLX_CACHE_MB` gives another.
DEFAULT_MEGABYTES = 2048
#: Old entries are looked for each time that this share of the limit has been written.
_SWEEP_SHARE = 1 / 8
#: What the smallest file takes up.
_BLOCK_BYTES = 4096
_LIBRARIES = ("numpy", "ml_dtypes", "jax", "jaxlib", "triton", "llvmlite")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger("rlx")
_clearers: list[Callable[[], object]] = []
Clear = TypeVar("Clear", bound=Callable[[], object])


def load(*key: str | bytes) -> bytes | None:
    """What this installation last stored under `key`, if that is still there and intact."""
    if not _limit():
        return None
    name = _name(key)
    try:
        path = folder() / name
        with path.open("rb") as file:
            # Entries hold machine code, so another user's are not trusted.
            if os.name == "posix" and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _hash([name, data]):
        _log.info("The cache entry %s is damaged.", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def store(data: bytes, *key: str | bytes) -> None:
    """Keep `data` for `load`, if there is room and permission."""
    blocks = (_CHECKSUM_BYTES + len(data)) // _BLOCK_BYTES + 1
    between_sweeps = _limit() * _SWEEP_SHARE
    if blocks * _BLOCK_BYTES > between_sweeps:
        return
    name, root = _name(key), folder()
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        # The ledger has a byte for each block that any process has written since the last sweep.
        with (root / "ledger").open("ab", buffering=0) as ledger:
            if (ledger.tell() + blocks) * _BLOCK_BYTES > between_sweeps:
                ledger.truncate(0)
                _sweep(root, _limit() - between_sweeps)
            ledger.write(bytes(blocks))
        with replacing(root / name) as file:
            file.writelines([_hash([name, data]), data])
    except OSError as error:
        _log.info("Nothing was added to the cache: %s", error)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it has been written whole."""
    partial = path.with_name(f"{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def on_clear(clear: Clear) -> Clear:
    """Have `rlx.clear_caches()` call `clear`, which empties a cache in memory."""
    _clearers.append(clear)
    return clear


def clear_caches() -> None:
    """Forget all compiled code, and give back the memory of every device's buffer pool.

    Arrays stay valid, and functions compile again when they are next called. The disk cache stays.
    """
    for clear in _clearers:
        clear()
    # Executables refer to themselves, and what they hold goes back to a pool when they are freed.
    gc.collect()
    for clear in _clearers:
        clear()


def folder() -> Path:
    """Where the entries are."""
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    own = os.path.join(os.environ.get("XDG_CACHE_HOME") or usual, "rlx")
    # A folder of its own, so that a sweep never meets the user's files.
    return Path(os.path.expanduser(os.environ.get("RLX_CACHE_DIR") or own), "rlx-entries")


def _limit() -> int:
    text = os.environ.get("RLX_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        hint = "Give a whole number of megabytes, or 0 to do without the disk cache."
        raise Error(f"RLX_CACHE_MB is {text!r}.", hint=hint)
    return int(text) << 20


def _sweep(root: Path, room: float) -> None:
    """Delete all but the most recently used files that fit in `room` bytes."""
    found = []
    for path in root.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process is sweeping too.
            if path.name != "ledger":
                found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
        room -= (status.st_size // _BLOCK_BYTES + 1) * _BLOCK_BYTES
        if room < 0:
            path.unlink(missing_ok=True)


def _hash(parts: Iterable[str | bytes]) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8))
        state.update(data)
    return state.digest()


def _name(key: Iterable[str | bytes]) -> str:
    return _hash([_SOURCE, _installed(), *key]).hex()


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{path} {status.st_size} {status.st_mtime_ns}"


@functools.cache
def _installed() -> bytes:
    """The libraries' versions, and their files too, as forks install under other names."""
    from importlib.metadata import distributions

    names = "rlx", *_LIBRARIES
    versions = [found.version for name in names for found in distributions(name=name)]
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return _hash([sys.version, *versions, *(_stamp(x.origin) for x in specs if x.origin)])


def _source_stamps() -> Iterator[str]:
    for parent, subfolders, names in os.walk(os.path.dirname(__file__)):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # An editor's passing file.
                yield _stamp(os.path.join(parent, name))


#: Taken on import: after a later edit, this process still runs the code that it has loaded.
_SOURCE = _hash(sorted(_source_stamps()))
