"""A compiler for plain NumPy."""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Array",
    "DeviceError",
    "Error",
    "GraphBuilder",
    "GraphDevices",
    "Session",
    "TraceError",
    "arena_plan",
    "block_until_ready",
    "check",
    "checkpoint",
    "clear_caches",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug_nans",
    "device_put",
    "devices",
    "disable_jit",
    "export_stablehlo",
    "grad",
    "grad_with_loss",
    "hessian",
    "host",
    "hvp",
    "ir",
    "is_available",
    "jacobian",
    "jit",
    "jvp",
    "load",
    "nn",
    "passes",
    "random",
    "save",
    "scan",
    "stop_gradient",
    "to_jax",
    "to_torch",
    "tree",
    "up_to",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

if TYPE_CHECKING:
    from rlx import ir, nn, passes, random, tree
    from rlx.api.public import *  # noqa: F403
else:
    # The compiler, and ml_dtypes with it, is loaded by the first use of a name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'rlx' has no attribute {name!r}")
        if name in ("ir", "nn", "passes", "random", "tree"):
            return importlib.import_module(f"rlx.{name}")
        globals()[name] = found = getattr(importlib.import_module("rlx.api.public"), name)
        return found

    def __dir__() -> list[str]:
        return __all__
