"""Arrays that stay on a device."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rlx.api import eager, exchange
from rlx.api.calls.pending import raise_pending
from rlx.api.tracebacks import hides_frames, methods_hide_frames
from rlx.ir.types import BFLOAT16
from rlx.runtime import dlpack
from rlx.runtime.device import Device, DeviceBuffer
from rlx.runtime.registry import get_device
from rlx.runtime.sharing import place_of
from rlx.trace.arrays import views
from rlx.trace.arrays.tracer import Kind, Tracer, supported_dtype
from rlx.trace.core import containers
from rlx.trace.core.state import current, is_tracing
from rlx.trace.host.arguments import Resident, borrowed

if TYPE_CHECKING:
    from jax.sharding import Sharding

#: What `ndarray` has for the sake of memory on the host.
_HOST_ONLY = {"base", "ctypes", "data", "flags", "resize", "setflags", "to_device"}


@methods_hide_frames
class Array(Resident, NDArrayOperatorsMixin):
    """An array in a device's memory. Make one with `rlx.device_put`; read it with `np.asarray`.

    Operators, indexing and NumPy's functions and methods work on it, and run on its device.
    """

    __slots__ = ()

    def __init__(
        self, buffer: DeviceBuffer, view: views.View | None = None, writeable: bool = True
    ) -> None:
        if not hasattr(buffer, "pending"):  # Quicker than `isinstance`, for an abstract class.
            raise TypeError("Make an rlx.Array with `rlx.device_put`.")
        self.buffer, self.map, self.writeable = buffer, view, writeable

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.type.shape if self.map is None else self.map.stages[-1].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Any:
        """The name of its device, or the sharding of the array that it is or is a view of."""
        return getattr(self.buffer, "sharding", self.buffer.device.name)

    def viewed(self, view: views.View) -> Array:
        """A view of the whole buffer."""
        whole = view.stages == (views.identity(self.buffer.type.shape),)
        if view == self.map or (whole and self.map is None):
            return self
        return Array(self.buffer, None if whole else view, self.writeable)

    def read_only(self) -> Array:
        return Array(self.buffer, self.map, False) if self.writeable else self

    def block_until_ready(self) -> Array:
        """Wait for the contents, and raise the error of any call that they come from."""
        raise_pending(self.buffer)  # Its read is queued behind the work, so both take one wait.
        self.buffer.wait()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An rlx.Array cannot become a NumPy array without a copy.")
        raise_pending(self.buffer)
        array = self.buffer.read()
        return np.asarray(array if self.map is None else self.map.apply(array), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return eager.call(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return eager.call(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _HOST_ONLY or not hasattr(np.ndarray, name):
            raise AttributeError(f"'rlx.Array' object has no attribute {name!r}")
        return eager.attribute(self, name)

    # Unlike the ufuncs, these take anything, None and text included.
    def __eq__(self, other: object) -> Any:
        return eager.on_device(operator.eq, self, other)

    def __ne__(self, other: object) -> Any:
        return eager.on_device(operator.ne, self, other)

    def __getitem__(self, index: Any) -> Any:
        return eager.subscript(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        eager.subscript(operator.setitem, self, index, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def item(self, *index: Any) -> Any:
        return self.__array__().item(*index)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __index__(self) -> int:
        return self.__array__().__index__()

    def __float__(self) -> float:
        return float(self.__array__())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __complex__(self) -> complex:
        return complex(self.__array__())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __format__(self, spec: str) -> str:
        return format(self.__array__(), spec)

    def __str__(self) -> str:
        return str(self.__array__())

    def __repr__(self) -> str:
        contents = np.array2string(self.__array__(), separator=", ", prefix="rlx.Array(")
        return f"rlx.Array({contents}, dtype={self.dtype}, device={self.device!r})"

    def __copy__(self, memo: Any = None) -> Array:
        return self.copy()

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A sharding names this process's devices, so it cannot be pickled."""
        return device_put, (self.__array__(), self.device if isinstance(self.device, str) else None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return place_of(self.buffer.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Every stream is made to wait for the contents, so it does not matter which is named."""
        if dl_device is None or tuple(dl_device) == self.__dlpack_device__():
            place = self.__dlpack_device__()
            return exchange.exported(self.copy() if copy else self).capsule(place, max_version)
        if dl_device[0] != dlpack.CPU or copy is False:
            raise BufferError(f"An array on {self.device!r} can only be copied to the host.")
        return dlpack.Memory.of_array(self.__array__()).capsule(max_version=max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.buffer.device.name.startswith("cuda") or self.dtype == BFLOAT16:
            raise AttributeError("The interface is only for NumPy's own dtypes, on 'cuda'.")
        return exchange.exported(self).interface()


Resident.imported = functools.partial(exchange.imported, resident=Array)


@hides_frames
def device_put(tree: Any, device: str | Sharding | None = None) -> Any:
    """`tree` with a copy of each array on `device`. Python numbers and other leaves are kept.

    `device` is a name, or a jax sharding to spread each array over several devices. An
    `rlx.Array` that is already on the named device is not copied.
    """
    if is_tracing():
        return containers.map_tree(_put_traced, tree)
    target = get_device(device) if device is None or isinstance(device, str) else device
    return containers.map_tree(functools.partial(_put, target), tree)


def _put_traced(x: Any) -> Any:
    """Compiled code is on one device, so all that is left to do is to copy what would be copied."""
    if not isinstance(x, Tracer):
        return x
    outside = current().outside
    position = outside.arguments.get(x.storage)
    is_there = position is not None and isinstance(outside.flat.objects[position], Array)
    return x if is_there or x.kind is not Kind.ARRAY else x.__copy__()


def _put(target: Device | Sharding, leaf: Any) -> Any:
    x = borrowed(leaf)
    if not isinstance(x, np.ndarray | np.generic | Array) or isinstance(x, str | bytes):
        return x
    if isinstance(x, Array) and x.buffer.device is target:
        return x if x is leaf else x.copy()
    if isinstance(target, Device):
        return Array(target.put(np.asarray(x, supported_dtype(x.dtype))))
    from rlx.runtime.xla.mesh import MeshBuffer, sharded

    if isinstance(x, Array) and isinstance(x.buffer, MeshBuffer):
        whole = (x.copy() if x.map else x).block_until_ready()
        return Array(sharded(whole.buffer.array, target))
    return Array(sharded(np.asarray(x, supported_dtype(x.dtype)), target))


@hides_frames
def block_until_ready(tree: Any) -> Any:
    """Wait for every `rlx.Array` in `tree`, raise any error that is pending, and return `tree`."""
    for leaf in containers.leaves(tree):
        if isinstance(leaf, Array):
            leaf.block_until_ready()
    return tree
