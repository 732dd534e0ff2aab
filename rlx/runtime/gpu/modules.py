"""The kernels that are loaded on a GPU. Equal ones are loaded once, and unused ones unloaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlx.kernels.binary import Binary, Target, compile_kernels
from rlx.lower.gpu.schedule import Kernel


@dataclass(frozen=True, eq=False)
class Function:
    """A loaded binary, and what launching it takes."""

    module: Any
    handle: Any
    threads: int
    shared_bytes: int
    waits: bool


class Modules:
    """`unload` must first wait for the GPU, as a kernel can be dropped while it is queued."""

    def __init__(
        self, target: Target, load: Callable[[Binary], Function], unload: Callable[[Any], None]
    ) -> None:
        self._target, self._load, self._unload = target, load, unload
        self.functions: weakref.WeakValueDictionary[Kernel, Function] = (
            weakref.WeakValueDictionary()
        )
        # A finaliser runs on any thread at any moment, so it only notes the module here.
        self._unused: list[Any] = []

    def load(self, kernels: Sequence[Kernel]) -> list[Function | None]:
        """The kernels are in `functions` for as long as the result is kept."""
        while self._unused:
            self._unload(self._unused.pop())
        found = {kernel: self.functions.get(kernel) for kernel in kernels}
        new = [kernel for kernel, function in found.items() if function is None]
        for kernel, binary in compile_kernels(new, self._target).items() if new else ():
            found[kernel] = self.functions[kernel] = function = self._load(binary)
            weakref.finalize(function, self._unused.append, function.module)
        return list(found.values())
