"""Islands run by XLA on the same GPU. Their data never visits the host."""

from __future__ import annotations

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from rlx.ir import Type
from rlx.ir.types import BFLOAT16
from rlx.lower.gpu.schedule import Island
from rlx.runtime.device import Device
from rlx.runtime.gpu.driver import Action, Driver, Frame, Layout
from rlx.runtime.xla.executable import XlaBuffer
from rlx.runtime.xla.settings import own_settings


def through_xla(driver: Driver, device: Device, step: Island, layout: Layout) -> Action:
    executable, types = device.compile(step.graph, {}), step.graph.input_types

    @own_settings
    def run(frame: Frame) -> None:
        # XLA has a stream of its own, so each side waits for the other.
        driver.wait()
        operands = [
            XlaBuffer(device, _view(layout.address(slot, frame), type))
            if type.size
            else np.empty(type.shape, type.dtype)
            for slot, type in zip(step.inputs, types, strict=True)
        ]
        results = executable.run(operands, resident=True)
        for slot, result in zip(step.outputs, results, strict=True):
            assert isinstance(result, XlaBuffer)
            source = result.array.block_until_ready().unsafe_buffer_pointer()
            driver.copy(layout.address(slot, frame), source, slot.type.nbytes)
        driver.wait()

    return run


def _view(address: int, type: Type) -> jax.Array:
    """The memory at `address` as a jax array, without a copy."""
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
