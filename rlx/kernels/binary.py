"""From a kernel's source to a Triton function, and on to a binary. Neither needs a GPU."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import gc
import itertools
import linecache
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from rlx import cache, progress
from rlx.errors import DeviceError
from rlx.ir.types import DTYPES, real_dtype
from rlx.kernels.pairs import unpaired
from rlx.lower.gpu.schedule import EARLY_MARK, WAIT_MARK, Kernel

#: The interpreter patches `triton.language` while it runs, so it and the compiler take turns.
LANGUAGE_LOCK = threading.RLock()
#: The widest load or store, in bytes. Slots are aligned to more than this.
VECTOR_BYTES = 16
#: The most threads that a program can have.
MAX_THREADS = 1024
#: A binary takes these after the kernel's own pointers.
SCRATCH_POINTERS = (0, 0)
#: On CUDA the first of them has room for the tensor maps of a streaming product: this many bytes
#: for each of this many programs.
SCRATCH_SHARE, SCRATCH_PROGRAMS = 512, 512
SCRATCH_BYTES = SCRATCH_SHARE * SCRATCH_PROGRAMS
#: A kernel that has won its tuning is asked for again at once, and the disk cache may be off.
RECENT_BINARIES = 64


class Target(NamedTuple):
    """A kind of GPU, in Triton's terms."""

    backend: str
    arch: Any
    warp_size: int
    #: The shared memory that one program can have.
    shared_bytes: int

    @property
    def has_copy_engine(self) -> bool:
        """Whether it can fetch a whole tile with one instruction."""
        return self.backend == "cuda" and self.arch >= SM_90.arch

    @property
    def has_tf32(self) -> bool:
        """Of AMD's GPUs, Triton allows that precision on only one."""
        return self.backend == "cuda" or self.arch == GFX942.arch

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be set up while the one before it finishes.

        On an H200 that takes a chain of small kernels from 0.92 to 0.68 us each.
        """
        return self.has_copy_engine  # Both came with Hopper.


SM_90 = Target("cuda", 90, 32, 227 << 10)
GFX942 = Target("hip", "gfx942", 64, 64 << 10)


class Binary(NamedTuple):
    """A cubin or an hsaco, and what launching it takes."""

    name: str
    image: bytes
    threads: int
    shared_bytes: int
    #: Whether it waits for the kernel before it by itself, and so may be started early.
    waits: bool = False


_WAIT = "tl.extra.cuda.gdc_wait()"
#: Only small kernels let the next start early: it would crowd onto the processors left free.
_START_NEXT = "tl.extra.cuda.gdc_launch_dependents()"
_numbers = itertools.count()


def compile_kernels(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, Binary]:
    """The binary of each kernel. Those that are not in the disk cache compile in parallel."""
    stored = {x: cache.load("kernel", repr((x, target))) for x in dict.fromkeys(kernels)}
    binaries = {kernel: pickle.loads(data) for kernel, data in stored.items() if data}
    if new := [kernel for kernel in stored if kernel not in binaries]:
        with (
            progress.stage(f"compiling kernels ({len(new)})"),
            LANGUAGE_LOCK,
            _no_collection(),
            _no_triton_cache(),
            ThreadPoolExecutor() as threads,
        ):
            for kernel, binary in zip(new, threads.map(_compile, new, [target] * len(new))):
                binaries[kernel] = binary
                cache.store(pickle.dumps(binary), "kernel", repr((kernel, target)))
    return binaries


@contextlib.contextmanager
def _no_triton_cache() -> Iterator[None]:
    """Triton's own cache has no size limit, and fails where the user's home is read-only."""
    import triton

    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """In Python 3.11, `ast.parse` fails if a collection inside it lets another thread parse."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def pointer_type(dtype: np.dtype) -> str:
    """Triton's name for a pointer to `dtype`."""
    name = DTYPES[real_dtype(dtype)]
    return "*" + {"bool": "i1", "f16": "fp16", "f32": "fp32", "f64": "fp64"}.get(name, name)


def define(source: str, name: str, **extras: Any) -> Any:
    """Run a kernel's module, with `extras` among its globals, and return its function."""
    # Triton reads source through `inspect`, which is content with an entry in the line cache.
    path = f"<rlx kernel {next(_numbers)}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = {"__name__": "rlx_kernel", **extras}
    exec(compile(source, path, "exec", dont_inherit=True), module)
    weakref.finalize(module[name], linecache.cache.pop, path, None)
    return module[name]


def _waiting(kernel: Kernel) -> str:
    """The source, made to wait first for the kernel before it, unless it chooses where to wait."""
    marked = kernel.source.replace(WAIT_MARK, _WAIT).replace(EARLY_MARK, f"{_WAIT}; {_START_NEXT}")
    if marked != kernel.source:
        return marked
    module = ast.parse(kernel.source)
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and node.name == kernel.name:
            node.body[:0] = ast.parse(_WAIT).body
    return ast.unparse(module) + "\n"


@functools.lru_cache(RECENT_BINARIES)
def _compile(kernel: Kernel, target: Target) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    waits = target.overlaps_launches
    text = _waiting(kernel) if waits else kernel.source
    function = define(text if target.has_tf32 else text.replace('"tf32"', '"ieee"'), kernel.name)
    signature = dict(zip(function.arg_names, map(pointer_type, kernel.pointers), strict=True))
    hints = {(i,): [["tt.divisibility", VECTOR_BYTES]] for i in range(len(signature))}
    warps = min(kernel.warps, MAX_THREADS // target.warp_size)
    # Kernels spell out each fused multiply-add, so a value has the same bits in all of them.
    options = {"num_warps": warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    if kernel.registers and target.backend == "cuda":
        options["maxnreg"] = kernel.registers
    source = triton.compiler.ASTSource(function, signature, attrs=hints)
    compiled = triton.compile(source, GPUTarget(*target[:3]), options)
    facts = compiled.metadata
    if facts.shared > target.shared_bytes:
        if kernel.stages > 1:  # Tiles are sized for an H100; others buffer fewer of them.
            return _compile(dataclasses.replace(kernel, stages=kernel.stages - 1), target)
        raise DeviceError(
            f"The kernel {kernel.name} needs {facts.shared:,} bytes of shared memory, and this GPU "
            f"has {target.shared_bytes:,}.",
            hint='Pass backend="xla".',
        )
    assert target.backend != "cuda" or facts.global_scratch_size <= SCRATCH_SHARE
    threads = facts.num_warps * target.warp_size
    image, ptx = compiled.kernel, compiled.asm.get("ptx", "")
    if (safe := unpaired(ptx)) != ptx:
        backend = triton.compiler.make_backend(GPUTarget(*target[:3]))
        image = backend.make_cubin(safe, {}, backend.parse_options(options), target.arch)
    return Binary(facts.name, image, threads, facts.shared, waits)


cache.on_clear(_compile.cache_clear)
