"""cuBLAS's matrix products."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rlx.lower.gpu.schedule import Gemm
from rlx.runtime.gpu.cuda.context import Context, check
from rlx.runtime.gpu.cuda.library import Library

#: What NVIDIA advises for Hopper. Without it, a captured call would allocate each time it runs.
WORKSPACE_BYTES = 32 << 20

# From library_types.h and cublas_api.h.
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1


class Blas(Library):
    """Steps run one at a time, so they share one workspace."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, "cuBLAS", "Large matrix products and solves")
        self.functions.cublasGetStatusName.restype = ctypes.c_char_p
        self.handle = handle = ctypes.c_void_p()
        workspace = ctypes.c_void_p(int(check(cu.cuMemAlloc(WORKSPACE_BYTES))))
        self.call("cublasCreate_v2", ctypes.byref(handle))
        self.call("cublasSetMathMode", handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        # In this order, as setting the stream forgets the workspace.
        self.call("cublasSetStream_v2", handle, self.stream)
        self.call("cublasSetWorkspace_v2", handle, workspace, ctypes.c_size_t(WORKSPACE_BYTES))

    def reason(self, status: int) -> str:
        return self.functions.cublasGetStatusName(status).decode()

    def capture(self, gemm: Gemm, addresses: Sequence[int]) -> cu.CUgraph:
        arguments = _arguments(gemm, addresses)
        name = "cublasGemmStridedBatchedEx_64"
        return self.context.captured(lambda: self.call(name, self.handle, *arguments))


#: The library is loaded when a GPU first needs it.
blas = functools.cache(Blas)


def _arguments(gemm: Gemm, addresses: Sequence[int]) -> list[Any]:
    """cuBLAS makes column-major results. A row-major one is `b.T @ a.T` to it."""
    matrices = list(zip(addresses, gemm.pointers, gemm.strides))
    sizes = [gemm.rows, gemm.columns]
    if gemm.strides[2].row != 1:
        flipped = [(address, dtype, strides.transposed()) for address, dtype, strides in matrices]
        matrices, sizes = [flipped[1], flipped[0], flipped[2]], sizes[::-1]
    a, b, c = (
        [
            ctypes.c_void_p(address + x.start * dtype.itemsize),
            _DATA_TYPES[dtype],
            *map(ctypes.c_int64, (max(x.row, x.column), x.batch)),
        ]
        for address, dtype, x in matrices
    )
    transposes = [int(strides.row != 1) for _, _, strides in matrices[:2]]
    number, compute = ctypes.c_float, _COMPUTE_32F
    if gemm.pointers[0] == FLOAT64:
        number, compute = ctypes.c_double, _COMPUTE_64F  # type: ignore[assignment]
    elif gemm.pointers[0] == FLOAT32 and gemm.precision == "tf32":
        compute = _COMPUTE_32F_FAST_TF32
    one, zero = ctypes.pointer(number(1)), ctypes.pointer(number(0))
    *lengths, batches = map(ctypes.c_int64, (*sizes, gemm.depth, gemm.batches))
    return [*transposes, *lengths, one, *a, *b, zero, *c, batches, compute, _DEFAULT_ALGORITHM]
