"""NVIDIA's libraries, each call of which is captured as a small graph for a larger one to hold."""

from __future__ import annotations

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from rlx.errors import DeviceError
from rlx.lower.gpu.schedule import Routine
from rlx.runtime.gpu.cuda.context import Context, check
from rlx.runtime.gpu.pool import block_size


class Library:
    def __init__(self, context: Context, name: str, purpose: str) -> None:
        from cuda import pathfinder

        try:
            self.functions = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name.lower()).abs_path)
        except pathfinder.DynamicLibNotFoundError as error:
            hint = 'In a checkout of rlx, run `pip install ".[cuda]"`.'
            raise DeviceError(f"{purpose} need {name}.", hint=hint) from error
        self.context = context
        #: The stream that calls must be made on, to be captured.
        self.stream = ctypes.c_void_p(int(context.capturing))

    def reason(self, status: int) -> str:
        return f"status {status}"

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.functions, name)(*arguments):
            raise DeviceError(f"{name} reported {self.reason(status)}.")

    def made(self, name: str) -> ctypes.c_void_p:
        """The handle that a function gives through its one argument."""
        self.call(name, ctypes.byref(handle := ctypes.c_void_p()))
        return handle


class Workspace:
    """Memory that a call may use while it runs."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, (address := int(check(cu.cuMemAlloc(nbytes))))
        context.when_dropped(self, lambda: check(cu.cuMemFree(address)))


_workspaces = weakref.WeakValueDictionary[Context, Workspace]()


def workspace(context: Context, nbytes: int) -> Workspace:
    """Steps run one at a time, so they share the latest workspace for as long as it will do."""
    found = _workspaces.get(context)
    if not found or found.nbytes < nbytes:
        found = _workspaces[context] = Workspace(context, block_size(nbytes))
    return found


class Plan(ABC):
    """A routine that is ready to be captured. It owns whatever its graphs use."""

    def __init__(self, context: Context, routine: Routine) -> None:
        self.context, self.routine, self.settings = context, routine, dict(routine.settings)

    @abstractmethod
    def queue(self, *addresses: int) -> None:
        """Put the work on the capturing stream."""

    def capture(self, addresses: Sequence[int]) -> cu.CUgraph:
        return self.context.captured(lambda: self.queue(*addresses))
