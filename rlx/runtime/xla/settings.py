"""Keeping the user's jax settings out of rlx's work, and leaving them as the user had them.

Where it can, this uses `set_local` rather than jax's contexts. Those are slower, Ctrl-C can stop
one half way, and leaving `jax.debug_nans(False)` turns a global one off for the thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax._src import config

P = ParamSpec("P")
R = TypeVar("R")

#: What rlx's programs are lowered and run under.
_OWN: dict[Any, object] = {
    config.enable_x64: True,
    config.disable_jit: False,
    config.no_tracing: False,
    config.no_execution: False,
    config.debug_nans: False,
    config.debug_infs: False,
    config.default_matmul_precision: None,
    config.numpy_rank_promotion: "allow",
}


def own_settings(function: Callable[P, R]) -> Callable[P, R]:
    """`function` under rlx's settings, outside any mesh or `jax.jit` that the caller is in."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        before = [setting.get_local() for setting in _OWN]
        try:
            for setting, value in _OWN.items():
                setting.set_local(value)
            with jax.core.eval_context(), jax.set_mesh(None), jax.transfer_guard("allow"):
                return function(*args, **kwargs)
        finally:
            [*map(config.State.set_local, _OWN, before)]  # One step, which Ctrl-C cannot split.

    return call


def quick_own_settings(function: Callable[P, R]) -> Callable[P, R]:
    """`own_settings` for a launch or a transfer, which few settings reach. It costs far less."""
    thorough, x64 = own_settings(function), config.enable_x64
    no_jit, no_execution = config.disable_jit, config.no_execution
    nans, infs = config.debug_nans, config.debug_infs
    inward, outward = config.transfer_guard_host_to_device, config.transfer_guard_device_to_host

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        is_debugged = no_jit.value or no_execution.value or nans.value or infs.value
        if is_debugged or inward.value or outward.value:
            return thorough(*args, **kwargs)
        before = x64.get_local()
        try:
            x64.set_local(True)
            return function(*args, **kwargs)
        finally:
            x64.set_local(before)

    return call
