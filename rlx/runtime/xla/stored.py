"""XLA's executables in the disk cache, keyed by the text of the program that jax lowered.

`jax.experimental.serialize_executable` cannot store a program that calls back into Python, as most
large ones do on a CPU. So this pickles jax's record of the executable itself, and takes the
callbacks from the loading process's own lowering, which lists them in the same order.
"""

from __future__ import annotations

import io
import logging
import os
import pickle
import platform
import time
from collections.abc import Mapping
from typing import Any

import jax
from numpy._core._multiarray_umath import __cpu_features__

from rlx import cache

#: What compiles faster than this is not worth a file.
WORTHWHILE_SECONDS = 0.05

_log = logging.getLogger("rlx")


def compiled(
    lowered: jax.stages.Lowered, options: Mapping[str, Any], target: jax.Device
) -> jax.stages.Compiled:
    """`lowered.compile(options)`, or what that gave an earlier process."""
    key = "xla", lowered.as_text(), repr(options), _machine(target)
    # Not every plug-in can store executables, and jax's records are not a public interface.
    if (data := cache.load(*key)) is not None:
        try:
            return _loaded(data, lowered, target)
        except Exception:
            _log.info("A stored XLA executable could not be loaded.", exc_info=True)
    start = time.perf_counter()
    result = lowered.compile(dict(options))
    if time.perf_counter() - start >= WORTHWHILE_SECONDS:
        try:
            cache.store(_dumped(result, lowered, target), *key)
        except Exception:
            _log.info("An XLA executable could not be stored.", exc_info=True)
    return result


def _machine(target: jax.Device) -> str:
    device = target.platform, target.id, target.device_kind, target.client.platform_version
    host = platform.machine(), os.cpu_count(), __cpu_features__
    return repr([device, host, *map(os.environ.get, ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))])


def _local_objects(lowered: Any, target: jax.Device) -> list[Any]:
    """What the record refers to that belongs to one process."""
    kinds = "host_callbacks", "keepalive", "ordered_effects", "unordered_effects"
    return [target, target.client, *(x for k in kinds for x in lowered._lowering.compile_args[k])]


def _dumped(result: Any, lowered: Any, target: jax.Device) -> bytes:
    places = {id(x): i for i, x in enumerate(_local_objects(lowered, target))}
    executable = result.runtime_executable()

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | bytes | None:
            return target.client.serialize_executable(x) if x is executable else places.get(id(x))

    Pickler(file := io.BytesIO()).dump(result._executable._unloaded_executable)
    return file.getvalue()


def _loaded(data: bytes, lowered: Any, target: jax.Device) -> jax.stages.Compiled:
    objects, lowering = _local_objects(lowered, target), lowered._lowering
    callbacks = list(lowering.compile_args["host_callbacks"])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, stored: int | bytes) -> Any:
            if isinstance(stored, int):
                return objects[stored]
            devices = lowering._device_list
            return target.client.deserialize_executable(stored, devices, None, callbacks)

    # A lowering that already has its executable only wraps it.
    lowering._executable = Unpickler(io.BytesIO(data)).load().load()
    return lowered.compile()
