"""Arrays to and from other libraries without a copy, as views of the memory that they span."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.api.calls.pending import raise_pending
from rlx.errors import TraceError
from rlx.ir import Type
from rlx.runtime import dlpack
from rlx.runtime.device import DeviceBuffer
from rlx.runtime.dlpack import Memory
from rlx.runtime.registry import get_device
from rlx.runtime.sharing import ForeignGpuBuffer, share
from rlx.trace.arrays import views
from rlx.trace.arrays.views import View
from rlx.trace.host.arguments import Resident

#: What an `rlx.Array` is made of.
Parts = tuple[DeviceBuffer, View | None, bool]


def exported(x: Resident) -> Memory:
    """Where the elements of `x` are. From now on its buffer is shared."""
    raise_pending(x.buffer)
    dtype, shape = x.buffer.type.dtype, x.buffer.type.shape
    start, strides = 0, views.dense_strides(shape)
    for stage in x.map.stages if x.map else ():
        if (base := views.reshaped_strides(views.whole(shape, strides), stage.base)) is None:
            raise BufferError("No strides describe this view: share a copy of it.")
        start += sum(map(operator.mul, base, stage.starts))
        steps = np.reshape(stage.steps, (len(base), len(stage.shape))) * (stage.scales or 1)
        shape, strides = stage.shape, tuple(map(int, np.dot(base, steps)))
    address = share(x.buffer) + start * dtype.itemsize
    return Memory(address, dtype, shape, strides, x.writeable, x.buffer)


def imported(x: Any, resident: Callable[..., Resident]) -> np.ndarray | Resident:
    """Another library's array: a NumPy array if it is on the host, and else a `resident` one."""
    try:
        found = _library(x)(x)
    except (BufferError, TypeError, ValueError) as error:
        raise TraceError(
            f"This `{type(x).__module__}.{type(x).__name__}` cannot be read: {error}",
            hint="Pass a dense array of numbers.",
        ) from None
    return found if isinstance(found, np.ndarray) else resident(*found)


def _library(x: Any) -> Callable[[Any], np.ndarray | Parts]:
    # No array can be a library's unless that is loaded already.
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return _from_jax
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return _from_torch
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        # Like tensors, these are always writeable, though older releases cannot say so.
        return functools.partial(_from_dlpack, writeable=True)
    return _from_dlpack


def _from_jax(x: Any) -> np.ndarray | Parts:
    import jax

    from rlx.runtime.xla.mesh import sharded

    if isinstance(x, jax.core.Tracer):
        raise TraceError(
            "This function was given an array that jax is tracing.",
            hint="Under `jax.jit`, `jax.grad` or `jax.vmap`, call `rlx.to_jax(f)`.",
        )
    device, *others = x.sharding.device_set
    if others:
        return sharded(x, x.sharding, copy=False), None, False
    on_cuda = device.platform == "gpu" and x.__dlpack_device__()[0] == dlpack.CUDA
    return _from_dlpack(x, writeable=False) if on_cuda else np.asarray(x)


def _from_torch(x: Any) -> np.ndarray | Parts:
    import torch

    if x.requires_grad and torch.is_grad_enabled():
        raise TraceError(
            "This tensor requires a gradient, which would not pass through the function.",
            hint="Call `rlx.to_torch(f)`, or pass `x.detach()`, or use `torch.no_grad()`.",
        )
    # torch exports a tensor only from the current GPU. A negative number changes nothing.
    with torch.cuda.device(x.get_device() if x.is_cuda else -1):
        if x.is_conj() or x.is_neg():  # Its memory does not hold its values.
            return _from_dlpack(x.detach().resolve_conj().resolve_neg(), writeable=False)
        return _from_dlpack(x.detach(), writeable=True)


def _from_dlpack(x: Any, *, writeable: bool | None = None) -> np.ndarray | Parts:
    kind, number = x.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.CUDA_PINNED):
        return Memory.of_exporter(x, writeable).on_host()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise BufferError("it is neither on the host nor on an NVIDIA GPU")
    device: Any = get_device(f"cuda:{number}")
    stream = int(device.driver.context.stream)
    return on_gpu(Memory.of_exporter(x, writeable, stream=stream), device)


def on_gpu(memory: Memory, device: Any) -> Parts:
    """The buffer that runs from an array's lowest element to its highest, and the view of that."""
    address, dtype, shape, strides, writeable, owner = memory
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    dense = views.dense_strides(shape)
    if 0 in shape or all(strides[axis] == dense[axis] for axis in moving):
        return ForeignGpuBuffer(device, Type(dtype, shape), address, owner), None, writeable
    order = sorted((axis for axis in moving if strides[axis]), key=lambda axis: -strides[axis])
    base = tuple(shape[axis] for axis in order)
    if views.dense_strides(base) == tuple(strides[axis] for axis in order):
        # Transposed or broadcast. Kernels can walk it in the order of its memory.
        sources = [order.index(axis) if axis in order else None for axis in range(len(shape))]
        view = views.whole(base, views.dense_strides(base)).picked(sources, shape)
    else:
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
        base, start = (1 + sum(map(abs, reaches)),), -sum(min(reach, 0) for reach in reaches)
        view = views.whole(base, (1,)).mapped([start], [strides], shape)
        address -= start * dtype.itemsize
    return ForeignGpuBuffer(device, Type(dtype, base), address, owner), view, writeable
