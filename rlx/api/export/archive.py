"""The file that `rlx.save` writes: a header, a JSON document, arrays and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlx import cache
from rlx.errors import Error
from rlx.ir import serial
from rlx.ir.types import DTYPES


def _prints_as_host_calls(document: dict[str, Any]) -> dict[str, Any]:
    for node in (node for graph in document["graphs"] for node in graph["nodes"]):
        if node[0] == "print":
            node[0], node[2] = "host", {"call": node[2]["show"], "types": []}
    return document


#: A change that would give an old file another meaning adds a step here, which rewrites a document
#: of the version before. The first step is that from version 1.
UPGRADES: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_prints_as_host_calls]

#: As in PNG, these bytes also show a file that was copied as text.
_MAGIC = b"\x89rlx\r\n\x1a\n"
#: The magic bytes, the version, and the lengths of the document and of the file.
_HEADER = struct.Struct("<8sQQQ")
_ALIGNMENT = 64
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def write(path: Path, document: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    table = [[DTYPES[x.dtype], x.shape] for x in arrays]
    text = json.dumps(document | {"arrays": table}, separators=(",", ":")).encode()
    parts: list[bytes | memoryview] = [text]
    end = _HEADER.size + len(text)
    for array in arrays:
        parts += [bytes(-end % _ALIGNMENT), serial.bytes_of(array)]
        end += -end % _ALIGNMENT + array.nbytes
    header = _HEADER.pack(_MAGIC, len(UPGRADES) + 1, len(text), end + _CHECKSUM_BYTES)
    checksum = hashlib.sha256()
    if path.exists() and not path.is_file():
        raise Error(f"{str(path)!r} is not a regular file.", hint="Give the name of a file.")
    try:
        if path.exists():
            path.open("ab").close()  # Renaming would replace even a file that is read-only.
        with cache.replacing(path.resolve()) as file:
            if path.exists():
                shutil.copymode(path, file.name)
            for part in (header, *parts):
                file.write(part)
                checksum.update(part)
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # It names the temporary file.
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The document, as the latest version would have it, and its arrays."""

    def refuse(problem: str, hint: str = "Copy it again, or save it again.") -> Error:
        return Error(f"{str(path)!r} {problem}.", hint=hint)

    data = path.read_bytes()
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise refuse("is not a saved rlx function", "Give a file that `rlx.save` wrote.")
    if len(data) < _HEADER.size:
        raise refuse(f"is truncated: it has only {len(data)} bytes")
    _, version, text_bytes, file_bytes = _HEADER.unpack_from(data)
    if version > len(UPGRADES) + 1:
        problem = f"has format version {version}, but this rlx reads up to {len(UPGRADES) + 1}"
        raise refuse(problem, "Upgrade rlx.")
    if len(data) < file_bytes:
        raise refuse(f"is truncated: it has {len(data)} of its {file_bytes} bytes")
    if hashlib.sha256(memoryview(data)[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        raise refuse("has been altered or damaged: its checksum is wrong")
    end = _HEADER.size + text_bytes
    document, arrays = json.loads(data[_HEADER.size : end]), []
    for upgrade in UPGRADES[version - 1 :]:
        document = upgrade(document)
    for dtype, shape in document["arrays"]:
        type, end = serial.decode_type(dtype, shape), end + -end % _ALIGNMENT
        arrays.append(np.frombuffer(data, type.dtype, type.size, end).reshape(type.shape))
        end += type.nbytes
    return document, arrays
