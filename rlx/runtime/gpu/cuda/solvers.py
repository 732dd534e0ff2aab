"""Cholesky and LU factors and triangular solves, from cuSOLVER and cuBLAS."""

from __future__ import annotations

import functools
import math
from ctypes import byref, c_int, c_uint64, c_void_p
from importlib import resources

import numpy as np
from cuda.bindings import driver as cu

from rlx.ir import Type
from rlx.ir.types import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32
from rlx.kernels.binary import Binary
from rlx.lower.gpu.schedule import Routine
from rlx.lower.nests.arena import ALIGNMENT
from rlx.lower.nests.spaces import ceiling_divide
from rlx.runtime.gpu.cuda.blas import blas
from rlx.runtime.gpu.cuda.context import Context, check
from rlx.runtime.gpu.cuda.library import Library, Plan, workspace
from rlx.runtime.gpu.modules import Function

#: Matrices are taken one by one if their order is more than this many times their number.
MAX_BATCHED_ORDER = 128
#: The threads in a block of the helpers, and the bytes of an address.
THREADS, ADDRESS_BYTES = 128, 8

_LETTERS = {FLOAT32: "S", FLOAT64: "D", COMPLEX64: "C", COMPLEX128: "Z"}
# From cublas_api.h.
_LEFT, _LOWER, _UPPER = 0, 0, 1


class _Cusolver(Library):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "cuSOLVER", "Large factorisations")
        self.handle = self.made("cusolverDnCreate")
        self.call("cusolverDnSetStream", self.handle, self.stream)


_cusolver = functools.cache(_Cusolver)


@functools.cache
def _helper(context: Context, name: str) -> Function:
    image = (resources.files(__package__) / "matrices.ptx").read_bytes() + b"\0"
    return context.load(Binary(name, image, THREADS, 0))


class _OnMatrices(Plan):
    """A routine on a stack of square matrices, its first operand."""

    def __init__(self, context: Context, routine: Routine) -> None:
        super().__init__(context, routine)
        self.type = type = routine.operands[0]
        self.letter, self.order = _LETTERS[type.dtype], self.settings["order"]
        #: How far apart the columns lie. Only in a single matrix is that more than the order.
        self.pitch = type.shape[-1]
        self.count = math.prod(type.shape[:-2])
        self.is_batched = self.count > 1 and self.order <= MAX_BATCHED_ORDER * self.count

    def reserve(self, *sizes: int) -> list[int]:
        """The addresses of parts of a workspace."""
        starts = np.cumsum([0, *(ceiling_divide(size, ALIGNMENT) * ALIGNMENT for size in sizes)])
        self._workspace = workspace(self.context, int(starts[-1]))
        return [self._workspace.address + int(start) for start in starts[:-1]]

    def each(self, address: int, type: Type) -> list[c_void_p]:
        """The address of each matrix's part of an array."""
        return [c_void_p(address + i * type.nbytes // self.count) for i in range(self.count)]

    def listed(self, table: int, address: int, type: Type) -> c_void_p:
        """Fill `table` with those addresses, on the GPU, as the batched functions take them."""
        self.launch("list_addresses", self.count, table, address, type.nbytes // self.count)
        return c_void_p(table)

    def launch(self, name: str, threads: int, *arguments: int) -> None:
        shape = ceiling_divide(threads, THREADS), 1, 1, THREADS, 1, 1, 0
        values = (threads, *arguments), (c_uint64,) * (1 + len(arguments))
        function = _helper(self.context, name).handle
        check(cu.cuLaunchKernel(function, *shape, self.context.capturing, values, 0))

    def call_cusolver(self, name: str, *arguments: object) -> None:
        library = _cusolver(self.context)
        library.call(f"cusolverDn{self.letter}{name}", library.handle, *arguments)

    def call_cublas(self, name: str, *arguments: object) -> None:
        library = blas(self.context)
        library.call(f"cublas{self.letter}{name}", library.handle, *arguments)


class Cholesky(_OnMatrices):
    def __init__(self, context: Context, routine: Routine) -> None:
        super().__init__(context, routine)
        self._needed, n = c_int(), self.order
        self.call_cusolver("potrf_bufferSize", _LOWER, n, None, self.pitch, byref(self._needed))
        sizes = self._needed.value * self.type.dtype.itemsize, self.count * ADDRESS_BYTES
        self._work, self._table = self.reserve(*sizes)

    def queue(self, *addresses: int) -> None:
        (_, a, statuses), n = addresses, self.order
        if self.is_batched:
            matrices = self.listed(self._table, a, self.type)
            self.call_cusolver(
                "potrfBatched", _LOWER, n, matrices, n, c_void_p(statuses), self.count
            )
            return
        for x, status in zip(self.each(a, self.type), self.each(statuses, self.routine.results[1])):
            self.call_cusolver(
                "potrf", _LOWER, n, x, self.pitch, c_void_p(self._work), self._needed, status
            )


class Lu(_OnMatrices):
    def __init__(self, context: Context, routine: Routine) -> None:
        super().__init__(context, routine)
        needed, n = c_int(), self.order
        if self.is_batched:
            blas(context)
        else:
            self.call_cusolver("getrf_bufferSize", n, n, None, self.pitch, byref(needed))
        self._swaps_type = Type(INT32, (self.count, n))
        self._work, self._table, self._swaps, self._statuses = self.reserve(
            needed.value * self.type.dtype.itemsize,
            self.count * ADDRESS_BYTES,
            self._swaps_type.nbytes,
            self.count * INT32.itemsize,
        )

    def queue(self, *addresses: int) -> None:
        (_, a, rows), n, status = addresses, self.order, c_void_p(self._statuses)
        if self.is_batched:
            matrices, swaps = self.listed(self._table, a, self.type), c_void_p(self._swaps)
            self.call_cublas("getrfBatched", n, matrices, n, swaps, status, self.count)
        else:
            for x, swaps in zip(self.each(a, self.type), self.each(self._swaps, self._swaps_type)):
                self.call_cusolver(
                    "getrf", n, n, x, self.pitch, c_void_p(self._work), swaps, status
                )
        self.launch("follow_swaps", self.count * n, rows, self._swaps, n)


class Solve(_OnMatrices):
    def __init__(self, context: Context, routine: Routine) -> None:
        super().__init__(context, routine)
        blas(context)
        self._tables = self.reserve(*[self.count * ADDRESS_BYTES] * 2)

    def queue(self, *addresses: int) -> None:
        types, n, flip = self.routine.operands, self.order, self.settings["flip"]
        triangle, one = (
            _LOWER if self.settings["lower"] != flip else _UPPER,
            np.ones(1, self.type.dtype),
        )
        form = _LEFT, triangle, int(flip), int(self.settings["unit"]), n, types[1].shape[-2]
        if self.is_batched:
            a, b = map(self.listed, self._tables, addresses, types)
            self.call_cublas("trsmBatched", *form, one.ctypes, a, n, b, n, self.count)
            return
        for a, b in zip(*map(self.each, addresses, types)):
            self.call_cublas("trsm_v2", *form, one.ctypes, a, self.pitch, b, self.pitch)
