"""Islands run by XLA on the same GPU. Their data never visits the host."""

from __future__ import annotations

import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from rlx.errors import DeviceError
from rlx.ir import Type
from rlx.ir.types import BFLOAT16
from rlx.lower.gpu.schedule import Island
from rlx.lower.xla import to_jax
from rlx.runtime.gpu.driver import Action, Driver, Frame, Layout

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def through_xla(driver: Driver, step: Island, layout: Layout) -> Action:
    device, function = _jax_device(driver.number), jax.jit(to_jax(step.graph))

    def run(frame: Frame) -> None:
        # XLA has a stream of its own, so each side waits for the other.
        driver.wait()
        with jax.enable_x64(True), jax.default_device(device):
            addresses = [layout.address(slot, frame) for slot in step.inputs]
            results = jax.block_until_ready(
                function(*map(_view, addresses, step.graph.input_types))
            )
        for slot, result in zip(step.outputs, results, strict=True):
            if result.size:
                driver.copy(
                    layout.address(slot, frame), result.unsafe_buffer_pointer(), result.nbytes
                )
        driver.wait()

    return run


def _jax_device(number: int) -> jax.Device:
    """If this is what starts jax, it is told not to claim most of the GPU's memory."""
    unset = PREALLOCATE not in os.environ
    os.environ.setdefault(PREALLOCATE, "false")
    try:
        return jax.devices("cuda")[number]
    except RuntimeError as error:
        raise DeviceError(
            f"FFTs and factorisations on 'cuda' run through jax, which finds no GPU: {error}",
            hint='In a checkout of rlx, run `pip install ".[cuda]"`.',
        ) from None
    finally:
        if unset:
            del os.environ[PREALLOCATE]


def _view(address: int, type: Type) -> jax.Array:
    """The memory at `address` as a jax array, without a copy."""
    if not type.size:
        return jnp.zeros(type.shape, type.dtype)
    if type.dtype == BFLOAT16:
        # The interface has no name for this dtype.
        return _view(address, Type(np.dtype(np.uint16), type.shape)).view(BFLOAT16)
    interface = {
        "shape": type.shape,
        "typestr": type.dtype.str,
        "data": (address, False),
        "version": 3,
    }
    return jnp.asarray(SimpleNamespace(__cuda_array_interface__=interface))
