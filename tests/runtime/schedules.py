"""Small schedules written by hand, and the devices that run them."""

import textwrap

import numpy as np
import pytest

from rlx.ir import Type
from rlx.lower.gpu.schedule import Kernel, Launch, Schedule, Slot
from rlx.lower.nests.arena import ALIGNMENT
from rlx.runtime.gpu.device import GpuExecutable
from rlx.runtime.registry import get_device, is_available

GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not is_available(name), reason=f"needs {name}"))
    for name in ("emulator", "cuda", "rocm")
]
HEADER = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)


def slot(space, place, dtype, *shape):
    """In the arena, `place` counts aligned blocks."""
    return Slot(space, place * (ALIGNMENT if space == "arena" else 1), Type(np.dtype(dtype), shape))


def launch(body, *, grid=1, helpers="", **slots):
    """A launch of `body`, which knows each slot by its keyword."""
    code = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    source = (
        f"{HEADER}{textwrap.dedent(helpers)}\n@triton.jit\ndef k({', '.join(slots)}):\n{code}\n"
    )
    pointers = tuple(x.type.dtype for x in slots.values())
    return Launch(Kernel("k", source, pointers), grid, tuple(slots.values()))


def executable(device, steps, inputs, outputs, constants=()):
    types = tuple(x.type for x in inputs)
    schedule = Schedule(tuple(steps), types, tuple(outputs), tuple(constants), 16 * ALIGNMENT)
    return GpuExecutable(get_device(device), schedule)


def apply(device, body, x, like, **options):
    """Run one kernel from `x` to `y`, which has the type of `like`."""
    source, target = slot("input", 0, x.dtype, *x.shape), slot("output", 0, like.dtype, *like.shape)
    steps = [launch(body, x=source, y=target, **options)]
    return executable(device, steps, [source], [target]).run([x], resident=False)[0]
