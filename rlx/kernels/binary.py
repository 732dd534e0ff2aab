"""From a kernel's source to a Triton function, and on to a binary. Neither needs a GPU."""

from __future__ import annotations

import hashlib
import linecache
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rlx.errors import DeviceError
from rlx.ir.types import DTYPES, real_dtype
from rlx.lower.gpu.schedule import Kernel

#: The interpreter patches `triton.language` while it runs, so it and the compiler take turns.
LANGUAGE_LOCK = threading.RLock()
#: The widest load or store, in bytes. Slots are aligned to more than this.
VECTOR_BYTES = 16

SM_90 = GPUTarget("cuda", 90, 32)
GFX942 = GPUTarget("hip", "gfx942", 64)


class Binary(NamedTuple):
    """A cubin or an hsaco. Its function takes the kernel's pointers, then two null ones."""

    name: str
    image: bytes
    threads: int
    shared_bytes: int
    #: Whether it waits for the kernel before it by itself (`gdc_wait`), and so may start early.
    waits: bool = False


_binaries: dict[tuple[Kernel, GPUTarget], Binary] = {}


def pointer_type(dtype: np.dtype) -> str:
    """Triton's name for a pointer to `dtype`."""
    name = DTYPES[real_dtype(dtype)]
    return "*" + {"bool": "i1", "f16": "fp16", "f32": "fp32", "f64": "fp64"}.get(name, name)


def define(kernel: Kernel, **names: Any) -> triton.JITFunction:
    """Run the kernel's module, with `names` among its globals, and return its function."""
    # Triton reads source through `inspect`, which is content with an entry in the line cache.
    path = f"<rlx kernel {hashlib.sha256(kernel.source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(kernel.source), None, kernel.source.splitlines(True), path)
    module = {"__name__": "rlx_kernel", **names}
    exec(compile(kernel.source, path, "exec", dont_inherit=True), module)
    return module[kernel.name]


def _compile(kernel: Kernel, target: GPUTarget) -> Binary:
    function = define(kernel)
    signature = dict(zip(function.arg_names, map(pointer_type, kernel.pointers), strict=True))
    hints = {(i,): [["tt.divisibility", VECTOR_BYTES]] for i in range(len(signature))}
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    compiled = triton.compile(ASTSource(function, signature, attrs=hints), target, options)
    facts = compiled.metadata
    if getattr(facts, "global_scratch_size", 0):
        raise DeviceError(f"The kernel {kernel.name} needs scratch memory outside its slots.")
    threads, waits = (
        facts.num_warps * target.warp_size,
        "griddepcontrol.wait" in compiled.asm.get("ptx", ""),
    )
    return Binary(facts.name, compiled.kernel, threads, facts.shared, waits)


def compile_kernels(kernels: Iterable[Kernel], target: GPUTarget) -> dict[Kernel, Binary]:
    """The binary of each kernel. Equal kernels compile once, and the others in parallel."""
    distinct = dict.fromkeys(kernels)
    with LANGUAGE_LOCK, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        new = [kernel for kernel in distinct if (kernel, target) not in _binaries]
        for kernel, binary in zip(new, threads.map(_compile, new, [target] * len(new))):
            _binaries[kernel, target] = binary
    return {kernel: _binaries[kernel, target] for kernel in distinct}
