"""The XLA devices, their buffers, and what each can and cannot run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from rlx.errors import DeviceError, Source
from rlx.ir import Graph
from rlx.ir.types import COMPLEX128, FLOAT64
from rlx.runtime.device import Device, DeviceBuffer, Executable
from rlx.runtime.xla.doubles import with_doubles_on_host
from rlx.runtime.xla.executable import XlaBuffer, XlaExecutable
from rlx.runtime.xla.memory import device_put

#: The names under which jax may know each platform.
_PLATFORMS = {"metal": ("mps", "METAL")}
#: What the hardware has no arithmetic for.
_MISSING_DTYPES = {"tpu": (FLOAT64, COMPLEX128), "metal": (FLOAT64, COMPLEX128)}


def find_device(platform: str, number: int) -> jax.Device:
    reasons = []
    for name in _PLATFORMS.get(platform, (platform,)):
        try:
            devices = jax.local_devices(backend=name)
        except RuntimeError as error:
            reasons.append(str(error))
            continue
        if number >= len(devices):
            last = f"{platform}:{len(devices) - 1}"
            raise DeviceError(f"There is no '{platform}:{number}': the last one is {last!r}.")
        return devices[number]
    raise DeviceError(
        f"jax finds no {platform!r} device: {' '.join(reasons)}",
        hint=f'In a checkout of rlx, run `pip install ".[{platform}]"`.'
        if platform != "cpu"
        else "Add cpu to JAX_PLATFORMS, or unset it.",
    )


def refuse_missing_dtype(platform: str, dtype: np.dtype, source: Source | None = None) -> None:
    if dtype in _MISSING_DTYPES.get(platform, ()):
        raise DeviceError(
            f"The device {platform!r} has no {dtype}.",
            hint='Use float32 or complex64 arrays, or device="cpu".',
            where=source,
        )


def within_dtypes(
    platform: str,
    compile: Callable[[Graph, Mapping[int, int]], Executable],
    graph: Graph,
    writes: Mapping[int, int],
) -> Executable:
    """`compile(graph, writes)`, unless that needs a dtype which the platform lacks."""

    def checked(graph: Graph, writes: Mapping[int, int]) -> Executable:
        for x in (*graph.inputs, *graph.outputs):
            refuse_missing_dtype(platform, x.dtype)
        for node in graph.walk():
            for x in node.outputs:
                refuse_missing_dtype(platform, x.dtype, node.source)
        return compile(graph, writes)

    if platform not in _MISSING_DTYPES:
        return compile(graph, writes)
    return with_doubles_on_host(platform, checked, graph, writes)


class XlaDevice(Device):
    def __init__(self, name: str) -> None:
        self.name = name
        self.platform, _, number = name.partition(":")
        self.jax_device = find_device(self.platform, int(number or 0))

    def put(self, array: np.ndarray) -> DeviceBuffer:
        refuse_missing_dtype(self.platform, array.dtype)
        # jax may read the array after this returns, when the caller is free to change it.
        return XlaBuffer(self, device_put(np.array(array, order="C"), self.jax_device))

    def compile(self, graph: Graph, writes: Mapping[int, int]) -> Executable:
        compile = functools.partial(XlaExecutable, self, target=self.jax_device)
        return within_dtypes(self.platform, compile, graph, writes)
