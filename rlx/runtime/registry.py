"""Devices by name."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import pkgutil
import re
import threading

from rlx import cache
from rlx.errors import DeviceError
from rlx.runtime.device import Device
from rlx.runtime.gpu.device import GpuDevice
from rlx.runtime.gpu.driver import Driver
from rlx.runtime.jax_start import starting_jax
from rlx.runtime.reference import ReferenceDevice

#: The devices, best first, each with the backends that reach it, the usual one first; "cpu" picks
#: one for each graph. Every machine has "cpu", so those after it are never the default.
BACKENDS = {
    "cuda": ("triton", "xla"),
    "rocm": ("triton", "xla"),
    "tpu": ("xla",),
    "metal": ("xla",),
    "cpu": ("native", "xla"),
    "emulator": ("triton",),
    "reference": ("numpy",),
}
#: The devices of which a machine may have several: "cuda:1".
NUMBERED = ("cuda", "rocm")
#: The modules that each Triton device needs. The extra of the same name installs them.
MODULES = {"cuda": ("cuda.bindings", "triton"), "rocm": ("hip", "triton"), "emulator": ("triton",)}
DRIVERS = {
    "cuda": "rlx.runtime.gpu.cuda:CudaDriver",
    "rocm": "rlx.runtime.gpu.hip:HipDriver",
    "emulator": "rlx.runtime.gpu.emulator:EmulatorDriver",
}
#: The PJRT plug-ins, one of which a device needs. Looking for them is far quicker than asking jax.
PLUGINS = {"tpu": ("libtpu",), "metal": ("jax_plugins.mps", "jax_plugins.metal_plugin")}

_lock = threading.RLock()


def get_device(name: str | None = None, backend: str | None = None) -> Device:
    """The device called `name`, else the one in RLX_DEVICE, else the best. Each is made once."""
    return _find(name or os.environ.get("RLX_DEVICE") or _best(), backend)


def is_available(name: str) -> bool:
    """Whether this machine has the device. Asking takes no memory on a GPU."""
    try:
        kind, number = _parse(name)
        if kind in DRIVERS:
            _driver(kind, number)
        elif kind in PLUGINS:
            return any(map(_is_installed, PLUGINS[kind])) and bool(_find(name, None))
    except DeviceError:
        return False
    return True


def devices() -> list[str]:
    """The names of this machine's devices, best first."""
    names = []
    for kind in filter(is_available, BACKENDS):
        names += [
            kind,
            *itertools.takewhile(is_available, (f"{kind}:{n}" for n in itertools.count(1))),
        ]
    return names


@functools.cache
def _best() -> str:
    return next(filter(is_available, BACKENDS))


def _parse(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(name))
    kind, number = (match[1], int(match[2] or 0)) if match else ("", 0)
    if kind not in BACKENDS or (number and kind not in NUMBERED):
        raise DeviceError(
            f"There is no device called {name!r}.",
            hint=f"The names are {', '.join(map(repr, BACKENDS))}; 'cuda:1' is a second card.",
        )
    return kind, number


@functools.cache
def _find(name: str, backend: str | None) -> Device:
    kind, number = _parse(name)
    if backend not in (None, *BACKENDS[kind]):
        raise DeviceError(
            f"The device {name!r} has no backend {backend!r}.",
            hint=f"Leave `backend` out, or use {' or '.join(map(repr, BACKENDS[kind]))}.",
        )
    with _lock:
        return _open(kind, number, backend if kind == "cpu" else backend or BACKENDS[kind][0])


@functools.cache
def _open(kind: str, number: int, backend: str | None) -> Device:
    name = f"{kind}:{number}" if number else kind
    if backend == "triton":
        device: Device = GpuDevice(name, _driver(kind, number)(number))
    elif kind == "cpu":
        from rlx.runtime.cpu.device import CpuDevice

        device = CpuDevice(backend, _open(kind, 0, None) if backend else None)
    else:
        device = _open_xla(name) if backend == "xla" else ReferenceDevice()
    cache.on_clear(device.clear_caches)
    return device


def _open_xla(name: str) -> Device:
    with starting_jax():
        from rlx.runtime.xla import XlaDevice

        return XlaDevice(name)


def _driver(kind: str, number: int) -> type[Driver]:
    """The driver for a GPU, if that GPU is there and will do."""
    hint = f'In a checkout of rlx, run `pip install ".[{kind}]"`. This device is Linux only.'
    if missing := [module for module in MODULES[kind] if not _is_installed(module)]:
        raise DeviceError(f"The device {kind!r} needs {' and '.join(missing)}.", hint=hint)
    try:
        driver = pkgutil.resolve_name(DRIVERS[kind])
    except ImportError as error:
        raise DeviceError(f"The device {kind!r} cannot load: {error}.", hint=hint) from error
    if number >= (count := driver.count()):
        raise DeviceError(f"There is no '{kind}:{number}': the last one is '{kind}:{count - 1}'.")
    driver.check_supported(number)
    return driver


def _is_installed(module: str) -> bool:
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.util.find_spec(module) is not None
    return False
