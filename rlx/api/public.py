"""The names that `rlx` itself offers."""

# ruff: noqa: F401
from rlx.api.arena_plan import arena_plan
from rlx.api.array import Array, block_until_ready, device_put
from rlx.api.batching import vmap
from rlx.api.caches import clear_caches
from rlx.api.checking import check
from rlx.api.control_flow import cond, scan, while_loop
from rlx.api.custom import checkpoint, custom_jvp, custom_vjp
from rlx.api.derivatives import (
    grad,
    hessian,
    hvp,
    jacobian,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
)
from rlx.api.graph_builder import GraphBuilder
from rlx.api.graph_devices import GraphDevices
from rlx.api.graphs import grad_with_loss
from rlx.api.jax_bridge import to_jax
from rlx.api.jit import disable_jit, jit
from rlx.api.loading import load
from rlx.api.nans import debug_nans
from rlx.api.saving import save
from rlx.api.session import Session
from rlx.api.stablehlo import export_stablehlo
from rlx.api.torch_bridge import to_torch
from rlx.errors import DeviceError, Error, TraceError
from rlx.runtime.registry import devices, is_available
