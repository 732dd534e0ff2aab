"""The names that `rlx` itself offers."""

# ruff: noqa: F401
from rlx.api.array import Array, block_until_ready, device_put
from rlx.api.debugging.checking import check
from rlx.api.debugging.nans import debug_nans
from rlx.api.export.jax_bridge import to_jax
from rlx.api.export.loading import load
from rlx.api.export.saving import save, up_to
from rlx.api.export.stablehlo import export_stablehlo
from rlx.api.export.torch_bridge import to_torch
from rlx.api.graphs.builder import GraphBuilder
from rlx.api.graphs.devices import GraphDevices
from rlx.api.graphs.session import Session
from rlx.api.graphs.standalone import grad_with_loss
from rlx.api.host import host
from rlx.api.jit import disable_jit, jit
from rlx.api.reports.arena_plan import arena_plan
from rlx.api.transforms.batching import vmap
from rlx.api.transforms.control_flow import cond, scan, while_loop
from rlx.api.transforms.custom import checkpoint, custom_jvp, custom_vjp
from rlx.api.transforms.derivatives import (
    grad,
    hessian,
    hvp,
    jacobian,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
)
from rlx.cache import clear_caches
from rlx.errors import DeviceError, Error, TraceError
from rlx.runtime.registry import devices, is_available
