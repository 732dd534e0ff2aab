"""An array's memory as libraries describe it to each other, and DLPack's capsules for that."""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rlx.ir.types import BFLOAT16, DTYPES

#: DLPack's kinds of memory.
CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13

_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_CODES = {dtype: 4 if dtype == BFLOAT16 else _KINDS[dtype.kind] for dtype in DTYPES}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}
#: The version to ask for. Only a versioned capsule can say that its memory is read-only.
_VERSION = (1, 0)
_READ_ONLY = 1

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("place", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags. As in NumPy, having none counts as read-only."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), _READ_ONLY
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned.flags


class Memory(NamedTuple):
    """Where an array's elements are, for as long as `owner` lives. Strides count elements."""

    address: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writeable: bool
    owner: Any

    @classmethod
    def of_array(cls, x: np.ndarray) -> Memory:
        strides = tuple(stride // x.itemsize for stride in x.strides)
        return cls(x.ctypes.data, x.dtype, x.shape, strides, x.flags.writeable, x)

    @classmethod
    def of_exporter(cls, x: Any, writeable: bool | None, **options: int) -> Memory:
        """The capsule is not consumed, so it releases the memory itself once it is dropped.

        If `writeable` is None, the capsule decides.
        """
        try:
            capsule = x.__dlpack__(max_version=_VERSION, **options)
        except TypeError:  # This is how the protocol tells of an exporter without versions.
            capsule = x.__dlpack__(**options)
        tensor, flags = _contents(capsule)
        if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
            raise BufferError("rlx has no such dtype")
        shape = tuple(tensor.shape[: tensor.ndim])
        dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        given = tensor.strides[: tensor.ndim] if tensor.strides else dense
        # CuPy divides a negative stride in bytes as if it had no sign.
        strides = tuple(ctypes.c_int64(x * dtype.itemsize).value // dtype.itemsize for x in given)
        address = (tensor.data or 0) + tensor.byte_offset
        writeable = not flags & _READ_ONLY if writeable is None else writeable
        return cls(address, dtype, shape, strides, writeable, capsule)

    def interface(self) -> dict[str, Any]:
        """NumPy's array interface, which CUDA's follows."""
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            "data": (self.address, not self.writeable),
        }

    def on_host(self) -> np.ndarray:
        if not self.address:  # An empty array need not be anywhere.
            return np.empty(self.shape, self.dtype)
        base = SimpleNamespace(__array_interface__=self.interface(), owner=self.owner)
        return np.asarray(base).view(self.dtype)

    def capsule(self, place: tuple[int, int] = (CPU, 0), max_version: Any = None) -> Any:
        """NumPy makes it, as its deleter is safe on any thread. It never looks at the elements."""
        nameable = self._replace(dtype=np.dtype(np.uint16)) if self.dtype == BFLOAT16 else self
        capsule = nameable.on_host().__dlpack__(max_version=max_version)
        tensor, _ = _contents(capsule)
        tensor.code, tensor.place[:] = _CODES[self.dtype], place
        return capsule
