"""Loading native programs into this process, beside the code and the threads that they share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.resources
import itertools
import math
import os
import string
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from rlx.errors import Error
from rlx.kernels.llvm import binary

#: What a program returns if one of its inputs is not in C order.
OTHER_ORDER = 3
MAX_THREADS, SEAT_BYTES = 256, 128
#: A long loop looks for Ctrl-C this often.
TICK_MICROSECONDS = 50_000
#: An idle worker looks for a job this many times, for about a microsecond, before it offers its
#: core to other threads. After so many such offers it goes to sleep.
LOOKS, PATIENCE = 2000, 300

#: Takes a list of arrays, and then the function that runs host steps. It gives a status.
Entry = Callable[[list[Any]], int]

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_names = (f"rlx{n}" for n in itertools.count())


def support_text(*, windows: bool = os.name == "nt") -> str:
    text = importlib.resources.files(__package__).joinpath("support.ll").read_text()
    # NumPy's C interface fixes where an array keeps its address, and six fields later its flags.
    data = object.__basicsize__
    system = (
        {"yield": "SwitchToThread", "ident": "i32"}
        if windows
        else {"yield": "sched_yield", "ident": "i64"}
    )
    waits = {"tick": TICK_MICROSECONDS, "looks": LOOKS, "patience": PATIENCE}
    return string.Template(text).substitute(
        system | waits, data=data, flags=data + 6 * _POINTER, seats=MAX_THREADS
    )


def thread_count() -> int:
    """`RLX_NUM_THREADS`, or else as many cores as the process may use."""
    if text := os.environ.get("RLX_NUM_THREADS"):
        if not text.isdecimal() or not int(text):
            raise Error(
                f"RLX_NUM_THREADS is {text!r}.", hint="Give a whole number from 1 up, or unset it."
            )
        return min(int(text), MAX_THREADS)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return math.ceil(min(cores, cpu_quota(), MAX_THREADS))


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' time Linux's control groups allow this process."""
    least, groups = math.inf, root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for group in (Path(path[1:]), *Path(path[1:]).parents):
                with contextlib.suppress(OSError, ValueError):  # No such limit, or "max".
                    folder = groups / controllers / group
                    quota, period = map(
                        int, " ".join((folder / x).read_text() for x in files).split()
                    )
                    least = min(least, quota / period) if quota > 0 else least
    return least


def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of CPython's own. `ctypes.pythonapi` is shared, so its types stay as they are."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Support:
    def __init__(self) -> None:
        code = binary.object_code(support_text(), binary.this_processor())
        # LLVM's older linker may put a program's constants too far from its code to be reached.
        self.jit, self.name = llvm.create_lljit_compiler(use_jit_link=True), next(_names)
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in ("method", "seats", "busy", "main_thread", "serve", "tick"):
            library.export_symbol(f"rlx_{symbol}")
        self.library = library.link(self.jit, self.name)
        #: How many threads have been started. The first only keeps time.
        self.started = 0
        self.restart()

    def restart(self) -> None:
        """Forget the threads and their job, none of which a forked child has, and start anew."""
        ctypes.memset(self.library["rlx_seats"], 0, MAX_THREADS * SEAT_BYTES)
        ctypes.c_int32.from_address(self.library["rlx_busy"]).value = 0
        ctypes.c_ulong.from_address(self.library["rlx_main_thread"]).value = (
            threading.main_thread().ident or 0
        )
        wanted, self.started = self.started, 0
        self.start(wanted)

    def start(self, count: int) -> None:
        pointer = ctypes.c_void_p
        for number in range(self.started, count):
            seat = self.library["rlx_seats"] + number * SEAT_BYTES
            lock = _c_function("PyThread_allocate_lock", pointer)()
            _c_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
            pointer.from_address(seat + 2 * _POINTER).value = lock
            # If the system has no thread to give, the others take over that one's tasks.
            start = _c_function("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)
            self.started = number + 1
            start(self.library["rlx_serve" if number else "rlx_tick"], seat)


@functools.cache
def _support() -> _Support:
    support = _Support()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=support.restart)
    return support


class Loaded:
    """A program in this process's memory, for as long as this object lives."""

    def __init__(
        self,
        text: str,
        *,
        ordered: int,
        is_brief: bool,
        threads: int,
        scratch_bytes: int,
        imports: Mapping[str, int],
    ) -> None:
        """Its first `ordered` arrays must be in C order."""
        with binary.lock:
            support, code = _support(), binary.object_code(text, binary.this_processor())
            library = llvm.JITLibraryBuilder().add_object_img(code).add_jit_library(support.name)
            for name, address in imports.items():
                library.import_symbol(name, address)
            self._library = (
                library.add_current_process().export_symbol("main").link(support.jit, next(_names))
            )
            support.start(0 if is_brief else threads)
        settings = np.array(
            [self._library["main"], ordered, is_brief, threads, scratch_bytes], np.int64
        )
        method = _c_function(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        self.enter: Entry = method(support.library["rlx_method"], settings, None)
